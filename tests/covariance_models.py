"""Dense float64 oracles and simulations for mixed models with several traits or components. They use no ooc code."""

import numpy as np
from scipy.optimize import minimize


def compute_restricted_deviance(matrices, covariances, response, covariates):
    """Return the restricted deviance, and P on all (row, trait) values, for V = sum of `matrices` (x) `covariances`."""
    is_observed = ~np.isnan(response.ravel())
    pairs = np.ix_(is_observed, is_observed)
    total = sum(np.kron(matrix, covariance) for matrix, covariance in zip(matrices, covariances, strict=True))[pairs]
    design = np.kron(covariates, np.eye(len(covariances[0])))[is_observed]
    inverse = np.linalg.inv(total)
    solved = inverse @ design
    gram = design.T @ solved
    projection = np.zeros((len(is_observed), len(is_observed)))
    projection[pairs] = inverse - solved @ np.linalg.solve(gram, solved.T)
    values = np.nan_to_num(response.ravel())
    return np.linalg.slogdet(total)[1] + np.linalg.slogdet(gram)[1] + values @ projection @ values, projection


def fit_trait_covariances(relationships, responses, covariates):
    """Return the REML genetic and residual covariances (2, traits, traits), by BFGS on their Cholesky factors."""
    sample_count, trait_count = responses.shape
    matrices = [relationships, np.eye(sample_count)]

    def evaluate_deviance(parameters):
        factors = np.tril(parameters.reshape(2, trait_count, trait_count))
        deviance, projection = compute_restricted_deviance(matrices, factors @ factors.mT, responses, covariates)
        solution = projection @ np.nan_to_num(responses.ravel())
        difference = (projection - np.outer(solution, solution)).reshape(2 * responses.shape)
        gradients = np.array([np.einsum("iajb,ij->ab", difference, matrix) for matrix in matrices])
        return deviance, np.tril(2 * gradients @ factors).ravel()

    start = np.array([np.diag(np.nanstd(responses, axis=0) / np.sqrt(2))] * 2)
    optimum = minimize(evaluate_deviance, start.ravel(), jac=True, options={"gtol": 1e-3})
    factors = np.tril(optimum.x.reshape(start.shape))
    return factors @ factors.mT


def simulate_correlated_traits(z, genetic_covariance, residual_covariance, rng):
    """Return phenotypes (samples, traits) for the standardized genotypes `z` (samples, variants)."""
    zeros = np.zeros(len(genetic_covariance))
    effects = rng.multivariate_normal(zeros, genetic_covariance, z.shape[1]) / np.sqrt(z.shape[1])
    return z @ effects + rng.multivariate_normal(zeros, residual_covariance, len(z))
