"""Regressions from fold sums against one full regression per variant."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import ooc
from ooc.phenotypes.design import COVARIATES_TERM, Design, Trait
from ooc.predictors.marginal import compute_marginal_effects
from ooc.predictors.protocol import Fit, Folds
from ooc.stats.association.gwas import compute_t_log_p
from tests.cohorts import simulate_cohort, standardize_copies


def build_fits(dense, column, held_out_fold_sets):
    design = Design.from_intercept(len(dense.table)).add_term(COVARIATES_TERM, dense.table[["sex", "age"]])
    trait = Trait(column, dense.table[column].to_numpy(float), column == "disease", design)
    folds = Folds.from_fold_indices(dense.table["fold"].to_numpy() - 1, "12345")
    return [Fit(trait, columns, held_out, folds) for columns in [(0,), (0, 1, 2)] for held_out in held_out_fold_sets]


def open_standardized(dense):
    return dense.open().standardised(np.nanmean(dense.copies, axis=1) / 2)


@pytest.mark.parametrize("dosages", [False, True])
def test_marginal_effects_match_ols_in_every_training_set(dosages):
    dense = simulate_cohort(203, 30, missing_rate=0.1, dosages=dosages)
    dense.table["y"] = (dense.table["y"] + 1e6).mask(dense.table.index % 9 == 0)  # large mean, missing values
    fits = build_fits(dense, "y", [(), (0,), (1, 3)])
    z = standardize_copies(dense.copies)
    actual = compute_marginal_effects(open_standardized(dense), fits)
    for index, fit in enumerate(fits):
        sample_mask = fit.train_mask
        results = [
            sm.OLS(fit.response[sample_mask], np.column_stack([x, fit.covariates])[sample_mask]).fit() for x in z.T
        ]
        np.testing.assert_allclose(actual.beta[:, index], [r.params[0] for r in results], atol=2e-6)
        np.testing.assert_allclose(actual.abs_t[:, index], [abs(r.tvalues[0]) for r in results], atol=3e-5)
        assert actual.degrees_of_freedom[index] == results[0].df_resid


def test_marginal_effects_use_the_score_test_for_binary_traits():
    dense = simulate_cohort(300, 20)
    fits = build_fits(dense, "disease", [(0,), (1, 3)])
    z = standardize_copies(dense.copies)
    actual = compute_marginal_effects(open_standardized(dense), fits)
    for index, fit in enumerate(fits):
        sample_mask = fit.train_mask
        null_model = sm.GLM(fit.response[sample_mask], fit.covariates[sample_mask], sm.families.Binomial()).fit()
        expected = [np.ravel(null_model.score_test(exog_extra=x[sample_mask, None])[0])[0] for x in z.T]
        np.testing.assert_allclose(actual.abs_t[:, index], np.sqrt(expected), atol=1e-3)
    np.testing.assert_allclose(actual.compute_critical_values(0.05), 1.959964, rtol=1e-6)


def test_marginal_effects_are_zero_where_a_variant_is_constant_in_training():
    dense = simulate_cohort(200, 10, missing_rate=0.2)
    dense.copies[4] = np.where(np.isnan(dense.copies[4]), np.nan, dense.table["fold"] == 1)  # imputed values vary
    for column in ("y", "disease"):
        beta = compute_marginal_effects(open_standardized(dense), build_fits(dense, column, [(0,), (1,)])).beta[4]
        assert (beta != 0).tolist() == [False, True, False, True]


def test_linear_gwas_uses_the_samples_and_means_of_each_trait():
    dense = simulate_cohort(150, 25, missing_rate=0.3)
    dense.copies[3] = 2
    dense.copies[4] = np.nan
    dense.copies[5] = dense.table["sex"]
    table = dense.table.assign(
        half=dense.table["y"].where(dense.table["group"] == "north"), twice=2 * dense.table["age"]
    )
    result = ooc.gwas(dense.open(), pcs=0, pheno=table, trait="y,half", covar="sex,age,twice")
    for trait in ("y", "half"):
        sample_mask = table[trait].notna()
        actual = result[trait]
        assert actual["beta"].isna().tolist() == [variant_index in (3, 4, 5) for variant_index in range(25)]
        for variant_index in actual.dropna(subset="beta").index:
            x = pd.Series(dense.copies[variant_index], name="x")[sample_mask]
            design = sm.add_constant(table[sample_mask][["sex", "age"]].join(x.fillna(x.mean())))
            fit = sm.OLS(table[trait][sample_mask], design).fit()
            expected = [fit.params["x"], fit.bse["x"], np.log10(fit.pvalues["x"]), x.mean() / 2]
            np.testing.assert_allclose(
                actual.loc[variant_index, ["beta", "se", "log10_p", "alt_freq"]].astype(float), expected, atol=2e-5
            )


@pytest.mark.parametrize("degrees_of_freedom", [500, 10_000, 500_000])
def test_compute_t_log_p_is_accurate_where_p_underflows(degrees_of_freedom):
    t = np.array([3.0, 45.0, 200.0])
    offsets = np.linspace(0, 1, 200_001)[:, None] ** 3 * 100
    density_ratio = np.exp(stats.t.logpdf(t + offsets, degrees_of_freedom) - stats.t.logpdf(t, degrees_of_freedom))
    expected = np.log(2 * np.trapezoid(density_ratio, offsets, axis=0)) + stats.t.logpdf(t, degrees_of_freedom)
    np.testing.assert_allclose(compute_t_log_p(t, degrees_of_freedom), expected, atol=1e-3)
