"""Genetic correlations from `reml`, against a dense bivariate REML and simulated truth."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.stats.mixed_model.correlations import estimate_exact_correlations
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.moment_correlations import estimate_moment_correlations
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from tests.cohorts import simulate_cohort, standardize_copies
from tests.covariance_models import fit_trait_covariances, simulate_correlated_traits

GENETIC = np.array([[0.6, 0.25], [0.25, 0.4]])
RESIDUAL = np.array([[0.4, -0.15], [-0.15, 0.6]])
COHORT = simulate_cohort(200, 120)
Z = standardize_copies(COHORT.copies)
TRAITS = simulate_correlated_traits(Z, GENETIC, RESIDUAL, np.random.default_rng(0))


def compute_correlation(covariance):
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def run_reml(responses, **options):
    names = list("abcd")[: responses.shape[1]]
    table = COHORT.table.join(pd.DataFrame(responses, columns=names))
    return ooc.reml(COHORT.open(), pheno=table, trait=names, covar="age", pcs=0, qc=False, threads=1, **options)


def test_reml_correlations_match_dense_bivariate_reml_with_gaps():
    responses = np.where(np.random.default_rng(1).random(TRAITS.shape) < 0.15, np.nan, TRAITS)
    covariates = np.column_stack([np.ones(200), COHORT.table["age"]])
    expected = fit_trait_covariances(Z @ Z.T / Z.shape[1], responses, covariates)
    (row,) = run_reml(responses * [1e3, 1e-2]).correlations.itertuples()
    assert (row.trait1, row.trait2, row.n, row.method) == ("a", "b", np.isfinite(responses).all(axis=1).sum(), "exact")
    np.testing.assert_allclose([row.rg, row.re], list(map(compute_correlation, expected)), atol=3e-3)


@pytest.mark.parametrize("method", ["exact", "matrix-free"])
def test_reml_correlations_handle_duplicated_and_disjoint_traits(method):
    is_first_half = np.arange(200) < 100
    first = np.where(is_first_half, TRAITS[:, 0], np.nan)
    responses = np.column_stack([first, -2 * first, np.where(is_first_half, np.nan, TRAITS[:, 0])])
    table = run_reml(responses, method=method).correlations.set_index(["trait1", "trait2"])
    duplicated = table.loc["a", "b"]
    assert duplicated["rg"] == pytest.approx(-1, abs=1e-3)
    assert "limit" in duplicated["note"]
    disjoint = table.loc["a", "c"]
    assert disjoint["n"] == 0
    assert np.isnan(disjoint["re"])
    assert disjoint["rg"] > 1 - 3 * disjoint["se"]


def test_reml_writes_correlations_only_for_several_traits(tmp_path):
    path = tmp_path / "study.genetic_correlations.tsv"
    result = run_reml(TRAITS, out=tmp_path / "study")
    np.testing.assert_allclose(pd.read_csv(path, sep="\t")["rg"], result.correlations["rg"], rtol=1e-4)
    assert run_reml(TRAITS[:, :1], out=tmp_path / "study").correlations is None
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "moments"])
def test_correlation_standard_errors_are_calibrated(method):
    cohort = simulate_cohort(600, 300)
    z = standardize_copies(cohort.copies)
    operator = RelationshipOperator(cohort.open().standardised(np.nanmean(cohort.copies, axis=1) / 2), dense=True)
    model = CovarianceModel({"genetic": operator})
    intercept = np.ones((600, 1))
    rng = np.random.default_rng(2)
    results = []
    for seed in range(100):
        responses = simulate_correlated_traits(z, GENETIC, RESIDUAL, rng)
        responses[rng.random(responses.shape) < 0.1] = np.nan
        if method == "exact":
            results += estimate_exact_correlations(model, [ComponentProblem("pair", responses, intercept)])
        else:
            results += estimate_moment_correlations(operator, responses, intercept, seed)
    estimates, errors = np.array([[result.genetic, result.residual] for result in results]).T
    z_scores = (estimates.T - [compute_correlation(GENETIC), compute_correlation(RESIDUAL)]) / errors.T
    # Three standard errors of the mean and of the standard deviation of 100 normal values.
    np.testing.assert_allclose(z_scores.mean(axis=0), 0, atol=0.3)
    np.testing.assert_allclose(z_scores.std(axis=0), 1, atol=0.21)
