"""`multitrait` against a dense float64 oracle, and what each cross-validation scheme lets it read."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.validation.splits.folds import assign_random_folds, combine_case_strata
from tests.cohorts import simulate_cohort, standardize_copies
from tests.covariance_models import compute_restricted_deviance, fit_trait_covariances, simulate_correlated_traits

COHORT = simulate_cohort(150, 80, fold_count=3)
Z = standardize_copies(COHORT.copies)
RELATIONSHIPS = Z @ Z.T / Z.shape[1]
DESIGN = np.column_stack([np.ones(150), COHORT.table["age"] - 55])
IS_FIRST_FOLD = (COHORT.table["fold"] == 1).to_numpy()


def simulate_table():
    rng = np.random.default_rng(0)
    responses = 5 + simulate_correlated_traits(Z, [[0.6, 0.35], [0.35, 0.5]], [[0.4, 0.2], [0.2, 0.5]], rng)
    responses[rng.random(150) < 0.2, 1] = np.nan
    return COHORT.table.assign(a=responses[:, 0], b=responses[:, 1])


TABLE = simulate_table()
OPTIONS = {"model": "multitrait", "trait": "a,b", "covar": "age", "pcs": 0, "qc": False, "threads": 1}


def predict_dense(responses):
    """Return the REML fit's fixed, genetic and residual values (samples, traits) for `responses` with gaps."""
    covariances = fit_trait_covariances(RELATIONSHIPS, responses, DESIGN)
    projection = compute_restricted_deviance([RELATIONSHIPS, np.eye(150)], covariances, responses, DESIGN)[1]
    solution = (projection @ np.nan_to_num(responses).ravel()).reshape(responses.shape)
    genetic = RELATIONSHIPS @ solution @ covariances[0]
    residual = solution @ covariances[1]
    effects = [
        np.linalg.lstsq(DESIGN[np.isfinite(column)], column[np.isfinite(column)])[0]
        for column in (responses - genetic - residual).T
    ]
    return DESIGN @ np.transpose(effects), genetic, residual


def cross_validate(table=TABLE, **options):
    """Return the predictions of `multitrait` as (samples, traits), NaN where the trait is missing."""
    predictions = ooc.cross_validate(
        COHORT.open(), pheno=table, **OPTIONS | {"folds": COHORT.folds} | options
    ).predictions
    return predictions.pivot(index="IID", columns="trait", values="multitrait").reindex(table["IID"]).to_numpy()


@pytest.mark.parametrize(
    ("scheme", "settings", "tolerance"),
    [("cv1", {}, 5e-3), ("cv2", {}, 5e-3), ("cv2", {"method": "matrix-free", "probes": 100}, 0.1)],
)
def test_multitrait_matches_the_dense_oracle(scheme, settings, tolerance):
    responses = TABLE[["a", "b"]].to_numpy(copy=True)
    responses[IS_FIRST_FOLD, : 2 if scheme == "cv1" else 1] = np.nan
    expected = sum(predict_dense(responses))[IS_FIRST_FOLD, 0]
    actual = cross_validate(cv_scheme=scheme, settings={"multitrait": settings})[IS_FIRST_FOLD, 0]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_multitrait_saves_weights_that_give_each_traits_genetic_values():
    model = ooc.fit(COHORT.open(), pheno=TABLE, folds=COHORT.folds, **OPTIONS)
    table = ooc.predict(model, COHORT.open(), pheno=TABLE, threads=1).predictions
    actual = table.pivot(index="IID", columns="trait", values="score").reindex(TABLE["IID"]).to_numpy()
    expected = predict_dense(TABLE[["a", "b"]].to_numpy())[1]
    assert not model.is_private
    np.testing.assert_allclose(actual - actual.mean(axis=0), expected - expected.mean(axis=0), atol=5e-3)


@pytest.mark.parametrize("folds", [3, "family"])
def test_multitrait_cv1_reads_no_trait_of_a_test_sample_with_generated_folds(folds):
    table = TABLE.assign(disease=TABLE["disease"].mask(TABLE.index % 7 == 0), family=TABLE.index // 3)
    options = OPTIONS | {"trait": "a,b,disease", "folds": folds}
    options |= {"families": "family", "family_folds": 3} if folds == "family" else {}
    before = ooc.cross_validate(COHORT.open(), pheno=table, **options).predictions
    assert (before.groupby("IID")["fold"].nunique() == 1).all()
    is_test = table["IID"].isin(before.loc[before["fold"] == "1", "IID"])
    table.loc[is_test, ["a", "b"]] *= -3
    after = ooc.cross_validate(COHORT.open(), pheno=table, **options).predictions
    changes = (after["multitrait"] - before["multitrait"]).abs().groupby(before["fold"]).max()
    assert changes["1"] < 1e-6
    assert changes["2"] > 0.01


def test_multitrait_cv2_reads_the_other_traits_of_a_test_sample_but_not_its_own():
    before = cross_validate(cv_scheme="cv2")
    after = cross_validate(TABLE.assign(a=TABLE["a"].mask(IS_FIRST_FOLD, 10 - TABLE["a"])), cv_scheme="cv2")
    changes = np.nanmax(np.abs(after - before)[IS_FIRST_FOLD], axis=0)
    assert changes[0] < 1e-6
    assert changes[1] > 0.1


def test_multitrait_does_not_depend_on_the_units_of_the_traits():
    rescaled = cross_validate(TABLE.assign(a=TABLE["a"] * 1e4, b=TABLE["b"] * -1e-3))
    np.testing.assert_allclose(rescaled / [1e4, -1e-3], cross_validate(), atol=1e-4)


def test_combine_case_strata_spreads_the_cases_of_every_trait():
    statuses = (np.random.default_rng(0).random((400, 3)) < [0.3, 0.02, 0.1]).astype(float)
    statuses[::9, 0] = np.nan
    strata = combine_case_strata(statuses)
    np.testing.assert_array_equal(strata >= 1, (statuses == 1).any(axis=1))
    case_counts = pd.DataFrame(statuses).groupby(assign_random_folds(5, 400, 0, strata).codes).sum()
    assert ((case_counts.max() - case_counts.min()).to_numpy() <= [4, 1, 2]).all()  # one for each run of cases
