"""REML and BLUP with several components and traits, against a dense likelihood and a generic optimizer."""

import numpy as np
import pytest
from scipy.optimize import minimize

from ooc.stats.mixed_model.average_information import pack_parameters
from ooc.stats.mixed_model.covariance import CovarianceModel, GroupOperator, MatrixOperator, RecordOperator
from ooc.stats.mixed_model.dense_equations import DenseEquations
from ooc.stats.mixed_model.equation_plan import select_exact_method
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.mean_equations import MeanEquations
from ooc.stats.mixed_model.spectral_equations import SpectralEquations
from ooc.stats.mixed_model.variance_components import fit_variance_components, multiply_projection, solve_mixed_models
from tests.covariance_models import compute_restricted_deviance


def simulate_records(seed, block_deviation=0.7, animal_count=80, record_count=200):
    """Return a model with animal, permanent and block effects and weights, its dense matrices, and a problem."""
    rng = np.random.default_rng(seed)
    markers = rng.normal(size=(animal_count, 30)) / np.sqrt(30)
    animals = rng.integers(animal_count, size=record_count)
    blocks = rng.integers(15, size=record_count)
    weights = rng.uniform(0.3, 3, record_count)
    covariates = np.column_stack([np.ones(record_count), rng.normal(size=record_count)])
    response = (markers @ rng.normal(size=30) + 0.7 * rng.normal(size=animal_count))[animals] + covariates @ [50, 2]
    response += block_deviation * rng.normal(size=15)[blocks] + rng.normal(size=record_count) / np.sqrt(weights)
    response[animals < 8] = np.nan
    effects = {
        "animal": RecordOperator(MatrixOperator(markers @ markers.T), animals),
        "permanent": GroupOperator(animals),
        "block": GroupOperator(blocks),
    }
    matrices = [
        markers[animals] @ markers[animals].T,
        animals[:, None] == animals,
        blocks[:, None] == blocks,
        np.diag(1 / weights),
    ]
    return CovarianceModel(effects, weights), matrices, ComponentProblem("records", 30 * response, covariates)


@pytest.mark.parametrize(("seed", "block_deviation"), [(1, 0.7), (2, 0.0), (3, 5.0)])
def test_fit_variance_components_finds_the_maximum_of_the_dense_likelihood(seed, block_deviation):
    model, matrices, problem = simulate_records(seed, block_deviation)
    (fit,) = fit_variance_components(model, [problem], 0, "test")
    expected = minimize(
        lambda values: compute_restricted_deviance(
            matrices, 900 * values[:, None, None], problem.response, problem.covariates
        )[0],
        np.ones(4),
        bounds=[(0, None)] * 3 + [(0.01, None)],
    )
    deviance, projection = compute_restricted_deviance(matrices, fit.covariances, problem.response, problem.covariates)
    assert fit.converged
    assert deviance < expected.fun + 1e-3
    np.testing.assert_allclose(fit.variances / 900, expected.x, rtol=0.02, atol=5e-3)
    np.testing.assert_allclose(fit.coefficients, projection @ np.nan_to_num(problem.response), atol=1e-9)


@pytest.mark.parametrize("variances", [(2.0, 0.5, 3.0, 1.0), (0.0, 0.0, 0.0, 1.0), (5.0, 1.0, 0.1, 0.005)])
@pytest.mark.parametrize("first_effect_index", [0, 1, 2])  # with a genetic effect, two grouping factors, or one
def test_mean_equations_match_the_dense_projection_and_its_derivatives(variances, first_effect_index):
    model, matrices, problem = simulate_records(6)
    model = CovarianceModel(dict(list(model.effects.items())[first_effect_index:]), model.residual_weights)
    matrices = matrices[first_effect_index:]
    covariances = np.array(variances[first_effect_index:])[:, None, None]
    projection = compute_restricted_deviance(matrices, covariances, problem.response, problem.covariates)[1]
    assert select_exact_method(model, problem).equation_class is MeanEquations
    equations = MeanEquations(model, problem)
    actual_projection = equations.project_columns(covariances, np.eye(model.row_count)[:, None])[:, 0]
    np.testing.assert_allclose(actual_projection, projection, atol=1e-7)
    coefficients = projection @ np.nan_to_num(problem.response)
    variates = np.array([matrix @ coefficients for matrix in matrices])
    traces = [np.vdot(projection, matrix) for matrix in matrices]
    derivatives = equations.differentiate_likelihood(covariances)
    np.testing.assert_allclose(derivatives.gradient, (variates @ coefficients - traces) / 2, rtol=1e-6)
    np.testing.assert_allclose(derivatives.information, variates @ projection @ variates.T / 2, rtol=1e-5, atol=1e-3)


def test_select_exact_method_is_dense_if_few_records_repeat():
    model, _, problem = simulate_records(7, animal_count=3000)
    assert select_exact_method(model, problem).equation_class is DenseEquations


def test_fit_variance_components_matrix_free_is_within_its_monte_carlo_error():
    model, _, problem = simulate_records(4, animal_count=300, record_count=700)
    (exact,) = fit_variance_components(model, [problem], 0, "test", "exact")
    (actual,) = fit_variance_components(model, [problem], 0, "test", "matrix-free", probe_count=25)
    errors = np.sqrt(exact.compute_sampling_covariance().diagonal())
    assert actual.converged
    assert (np.abs(actual.variances - exact.variances) < 0.75 * errors).all()  # 3 / sqrt(25), and the tolerance
    np.testing.assert_allclose(np.sqrt(actual.compute_sampling_covariance().diagonal()), errors, rtol=0.2)


@pytest.mark.parametrize("method", ["exact", "matrix-free"])
def test_solve_mixed_models_matches_the_dense_projection(method):
    model, matrices, problem = simulate_records(5)
    variances = np.array([2.0, 0.0, 3.0, 1.0])
    projection = compute_restricted_deviance(matrices, variances[:, None, None], problem.response, problem.covariates)[
        1
    ]
    expected = projection @ np.nan_to_num(problem.response)
    (fit,) = solve_mixed_models(model, [problem], [variances], method)
    # The iteration stops at a relative residual of 1e-4.
    np.testing.assert_allclose(fit.coefficients, expected, atol=1e-3 * np.abs(expected).max())
    columns = matrices[0][:, :3]
    actual = multiply_projection(model, problem, variances, columns, method)
    np.testing.assert_allclose(actual, projection @ columns, atol=1e-4)


def simulate_traits(seed, missing_fraction, sample_count=90, genetic_correlation=0.6):
    """Return a weighted model of three traits in different units, its dense matrices, and a problem with gaps."""
    rng = np.random.default_rng(seed)
    markers = rng.normal(size=(sample_count, 40)) / np.sqrt(40)
    weights = rng.uniform(0.5, 2, sample_count)
    effects = np.sqrt(genetic_correlation) * rng.normal(size=(40, 1))
    effects = effects + np.sqrt(1 - genetic_correlation) * rng.normal(size=(40, 3))
    residuals = (rng.normal(size=(sample_count, 3)) + 0.6 * rng.normal(size=(sample_count, 1))) / np.sqrt(weights)[
        :, None
    ]
    response = (markers @ effects + residuals + 10) * [1, -3, 0.5]
    response[rng.random(response.shape) < missing_fraction] = np.nan
    response[:9] = np.nan
    covariates = np.column_stack([np.ones(sample_count), rng.normal(size=sample_count)])
    model = CovarianceModel({"genetic": MatrixOperator(markers @ markers.T)}, weights)
    return model, [markers @ markers.T, np.diag(1 / weights)], ComponentProblem("traits", response, covariates)


@pytest.mark.parametrize(
    ("missing_fraction", "genetic_correlation", "equation_class"),
    [
        (0, 0.6, SpectralEquations),
        (0.15, 0.6, SpectralEquations),
        (0.1, 1, SpectralEquations),
        (0.5, 0.6, DenseEquations),
    ],
)
def test_fit_variance_components_maximizes_the_likelihood_of_several_traits(
    missing_fraction, genetic_correlation, equation_class
):
    model, matrices, problem = simulate_traits(1, missing_fraction, 70, genetic_correlation)
    assert select_exact_method(model, problem).equation_class is equation_class
    (fit,) = fit_variance_components(model, [problem], 0, "test")
    deviance, projection = compute_restricted_deviance(matrices, fit.covariances, problem.response, problem.covariates)

    def compute_deviance(parameters):
        factors = np.zeros((2, 3, 3))
        factors[:, *np.tril_indices(3)] = parameters.reshape(2, 6)
        return compute_restricted_deviance(matrices, factors @ factors.mT, problem.response, problem.covariates)[0]

    # The optimizer starts beside the estimate, so it would find any direction of improvement.
    start = np.linalg.cholesky(fit.covariances + 0.01 * np.eye(3))[:, *np.tril_indices(3)].ravel()
    expected = minimize(compute_deviance, start, options={"maxiter": 8})
    assert fit.converged
    assert deviance < expected.fun + 0.01
    np.testing.assert_allclose(
        fit.coefficients.ravel(), projection @ np.nan_to_num(problem.response).ravel(), atol=1e-5
    )


def test_spectral_equations_match_dense_equations_where_a_trait_lacks_a_covariate_level():
    model, _, problem = simulate_traits(2, 0.1)
    is_in_level = np.arange(90) >= 80
    problem.response[is_in_level, 1] = np.nan
    problem = ComponentProblem("traits", problem.response, np.column_stack([problem.covariates, is_in_level]))
    covariances = np.array([np.eye(3) + 0.5, 2 * np.eye(3) - 0.3])
    expected = DenseEquations(model, problem).differentiate_likelihood(covariances)
    actual = SpectralEquations(model, problem).differentiate_likelihood(covariances)
    np.testing.assert_allclose(actual.gradient, expected.gradient, atol=1e-5)
    np.testing.assert_allclose(actual.information, expected.information, atol=1e-5)


def test_fit_variance_components_matrix_free_agrees_on_several_traits_with_gaps():
    model, _, problem = simulate_traits(3, 0.2, 400)
    (exact,) = fit_variance_components(model, [problem], 0, "test", "exact")
    (actual,) = fit_variance_components(model, [problem], 0, "test", "matrix-free", probe_count=25)
    errors = np.sqrt(exact.compute_sampling_covariance().diagonal())
    assert actual.converged
    assert (np.abs(pack_parameters(actual.covariances - exact.covariances)) < 0.75 * errors).all()
