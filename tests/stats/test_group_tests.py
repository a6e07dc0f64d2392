"""Traits by group, against statsmodels and scipy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

from ooc.stats.group_tests import compare_groups

RNG = np.random.default_rng(0)
GROUPS = pd.Series(pd.Categorical(RNG.choice(list("abc"), 400, p=[0.2, 0.5, 0.3])))
PCS = pd.DataFrame({"PC1": RNG.normal(size=400)})
VALUES = RNG.normal(size=400) + 0.3 * (GROUPS == "b").to_numpy()
DESIGN = sm.add_constant(pd.get_dummies(GROUPS, dtype=float)[["a", "b"]])


def test_compare_groups_matches_ols_differences_and_wald_test():
    values = np.where(np.arange(400) < 20, np.nan, VALUES)
    table, test = compare_groups(values, False, GROUPS, PCS, "c")
    fit = sm.OLS(values, DESIGN, missing="drop").fit()
    expected = np.column_stack([fit.params, fit.conf_int(), fit.pvalues])[1:]
    np.testing.assert_allclose(table[["difference", "low", "high", "p"]][:2], expected, rtol=1e-9)
    np.testing.assert_allclose([test["statistic"], test["p"]], [2 * fit.fvalue, fit.f_pvalue], rtol=1e-9)
    assert table["PC1_sd"][0] == pytest.approx(PCS["PC1"][20:][GROUPS == "a"].std())


def test_compare_groups_matches_logit_odds_ratios_and_chi_square_test():
    cases = (VALUES > 0.6).astype(float)
    table, test = compare_groups(cases, True, GROUPS, PCS, "c")
    fit = sm.Logit(cases, DESIGN).fit(disp=False)
    expected = np.column_stack([np.exp(fit.params), np.exp(fit.conf_int()), fit.pvalues])[1:]
    np.testing.assert_allclose(table[["odds_ratio", "low", "high", "p"]][:2], expected, rtol=1e-6)
    pearson = stats.chi2_contingency(pd.crosstab(GROUPS, cases))
    np.testing.assert_allclose([test["statistic"], test["p"]], pearson[:2], rtol=1e-9)


def test_compare_groups_gives_a_finite_interval_for_a_group_without_cases():
    table, test = compare_groups(((VALUES > 0) & (GROUPS != "a")).to_numpy(float), True, GROUPS, PCS, None)
    assert test["reference"] == "b"
    assert 0 < table["low"][0] < table["high"][0] < 1
