"""Chen et al.'s tables, against the paper's procedure written out with statsmodels."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import ooc
from tests.cohorts import simulate_cohort, standardize_copies

COHORT = simulate_cohort(240, 200, fold_count=4)
Z = standardize_copies(COHORT.copies)[:, ::10]
FOLD = COHORT.table["fold"].to_numpy()
PCS = np.linalg.svd(standardize_copies(COHORT.copies), full_matrices=False)[0][:, :3]
SEX = sm.add_constant(COHORT.table[["sex"]].to_numpy(float))
GROUP = (COHORT.table[["group"]] == "south").to_numpy(float)
STUDY = {
    "pheno": COHORT.table,
    "covar": "sex",
    "group": "group",
    "folds": COHORT.folds,
    "pcs": COHORT.samples[["FID", "IID"]].join(pd.DataFrame(PCS, columns=["PC1", "PC2", "PC3"])),
    "model": "ancestry",
    "grs": {"variants": list(COHORT.variants["id"][::10])},
    "threads": 1,
}


@pytest.fixture(scope="module")
def genotypes():
    return COHORT.open()


@pytest.fixture(scope="module")
def tables(genotypes):
    models = ["pcs vs pcs:2", "pcs + group vs pcs", "grs.adj", "grs.adj + pcs vs grs.adj"]
    table_options = {"in": {"models": models}, "out": {"design": "averaged", "models": ["grs.adj + pcs", "group"]}}
    return ooc.run(STUDY, genotypes=genotypes, trait="y,disease", prevalence=0.1, tables=table_options).tables


def get_refit_row(tables, table, trait, model):
    return tables["refits"].set_index(["table", "trait", "model"]).loc[table, trait, model]


def residualize_on_sex(values, train_mask):
    return values - SEX @ np.linalg.lstsq(SEX[train_mask], values[train_mask])[0]


def compute_adjusted_score(train_mask):
    y = COHORT.table["y"].to_numpy()
    covariates = np.column_stack([SEX, PCS])
    effects = [np.linalg.lstsq(np.column_stack([covariates, z])[train_mask], y[train_mask])[0][-1] for z in Z.T]
    return residualize_on_sex(Z @ effects, train_mask)


POOLED_SCORE = np.sum([compute_adjusted_score(fold != FOLD) * (fold == FOLD) for fold in range(1, 5)], axis=0)


@pytest.mark.parametrize(
    ("trait", "model", "null", "added"),
    [
        ("y", "pcs", [PCS[:, :2]], PCS[:, 2]),
        ("y", "pcs + group", [PCS], GROUP),
        ("disease", "pcs + group", [PCS], GROUP),
        ("y", "grs.adj", [], POOLED_SCORE),
        ("y", "grs.adj + pcs", [POOLED_SCORE], PCS),
    ],
)
def test_in_sample_r2_and_likelihood_ratio_match_statsmodels(tables, trait, model, null, added):
    y = COHORT.table[trait].to_numpy()
    null_design = np.column_stack([SEX, *null])
    full_design = np.column_stack([null_design, added])
    regression = sm.OLS if trait == "y" else sm.Logit
    statistic = 2 * (regression(y, full_design).fit().llf - regression(y, null_design).fit().llf)
    actual = get_refit_row(tables, "in", trait, model)
    assert actual["r2"] == pytest.approx(1 - sm.OLS(y, full_design).fit().ssr / sm.OLS(y, SEX).fit().ssr, abs=1e-5)
    assert (actual["chi2"], actual["df"]) == pytest.approx(
        (statistic, full_design.shape[1] - null_design.shape[1]), abs=1e-3
    )
    if trait == "y":
        assert actual["p_plain"] == pytest.approx(
            regression(y, full_design).fit().compare_lr_test(regression(y, null_design).fit())[1], rel=1e-3
        )
    if model == "grs.adj":
        assert actual["p"] > actual["p_plain"]
    else:
        assert actual["p"] == pytest.approx(actual["p_plain"])


def test_averaged_design_matches_dense_computation(tables):
    y = COHORT.table["y"].to_numpy()
    predicted = np.zeros(240)
    target = np.zeros(240)
    for test_fold, inner_fold in itertools.permutations(range(1, 5), 2):
        train_mask = ~np.isin(FOLD, [test_fold, inner_fold])
        design = np.column_stack([np.ones(240), compute_adjusted_score(train_mask), PCS])
        coefficients = np.linalg.lstsq(
            design[inner_fold == FOLD], residualize_on_sex(y, train_mask)[inner_fold == FOLD]
        )[0]
        predicted[test_fold == FOLD] += design[test_fold == FOLD] @ coefficients / 3
        target[test_fold == FOLD] = residualize_on_sex(y, test_fold != FOLD)[test_fold == FOLD]
    assert get_refit_row(tables, "out", "y", "grs.adj + pcs")["r2"] == pytest.approx(
        np.corrcoef(target, predicted)[0, 1] ** 2, 1e-4
    )


def test_scores_and_pcs_r2_matches_statsmodels(tables):
    actual = tables["scores_and_pcs"].set_index(["trait", "model"]).loc["y", "grs.adj"]
    expected = [sm.OLS(POOLED_SCORE, sm.add_constant(pcs)).fit().rsquared for pcs in (PCS[:, 0], PCS)]
    np.testing.assert_allclose(actual[["PC1", "all"]], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("binary", [False, True])
def test_refits_control_type_i_error_on_null_traits(genotypes, binary):
    noise = np.random.default_rng(2).normal(size=(240, 400))
    traits = pd.DataFrame(noise > 0.5 if binary else noise, dtype=float).add_prefix("null")
    models = ["prs.adj", "prs.adj + pcs vs prs.adj", "prs.unadj + pcs vs pcs"]
    table_options = {design: {"design": design, "models": models} for design in ("in-sample", "averaged")}
    options = {"pheno": COHORT.table.join(traits), "trait": list(traits), "prs": {"thresholds": [1]}, "group": None}
    refits = ooc.run(STUDY | options, genotypes=genotypes, tables=table_options).tables["refits"]
    rejected = (refits["p"] < 0.05).groupby([refits["table"], refits["model"]]).mean()
    assert rejected.max() <= 0.07, rejected
    intervals = refits.dropna(subset="r_low")
    assert ((intervals["r_low"] < 0) & (intervals["r_high"] > 0)).groupby(intervals["model"]).mean().min() >= 0.93
