"""Exact mixed-model equations from a Cholesky factorization of V, for any model with few training values."""

import itertools
from functools import cached_property

import numpy as np
from scipy.linalg import blas, block_diag, cho_factor, cho_solve, lapack

from ooc.stats.mixed_model.average_information import LikelihoodDerivatives
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.equations import ComponentProblem, ExactEquations, assemble_derivatives


def estimate_dense_cost(problem: ComponentProblem) -> float:
    """Estimate the floating-point operations of one evaluation."""
    return float(problem.training_mask.sum()) ** 3


def estimate_dense_bytes(model: CovarianceModel, problem: ComponentProblem) -> int:
    """Estimate the work memory of the model's matrices and of one evaluation."""
    value_count = int(problem.training_mask.sum())
    return 8 * ((len(model.effects) + 1) * model.row_count**2 + (len(model.effects) + 4) * value_count**2)


class _TrainingMatrices:
    """The C_k and the design on the training values of `problem`, ordered by trait and then by row."""

    def __init__(self, model: CovarianceModel, problem: ComponentProblem) -> None:
        self.traits, self.rows = np.nonzero(problem.training_mask.T)
        self.matrices = [matrix[np.ix_(self.rows, self.rows)] for matrix in model.effect_matrices]
        self.matrices.append((self.rows[:, None] == self.rows) * model.residual_diagonal[self.rows])
        self.design = block_diag(*(subspace.compute_covariate_basis() for subspace in problem.subspaces))
        boundaries = np.r_[0, problem.training_mask.sum(axis=0).cumsum()]
        self.trait_slices = list(itertools.starmap(slice, itertools.pairwise(boundaries)))


class _FactoredCovariance:
    """V on the `training` values, at `covariances`."""

    def __init__(self, training: _TrainingMatrices, covariances: np.ndarray) -> None:
        self._training = training
        traits = training.traits
        design = training.design
        total = np.zeros(2 * traits.shape)
        for covariance, matrix in zip(covariances, training.matrices, strict=True):
            total += matrix * (covariance[traits][:, traits] if len(covariance) > 1 else covariance)
        self._factor = cho_factor(total.T, lower=True, overwrite_a=True, check_finite=False)
        solved = cho_solve(self._factor, design, check_finite=False)
        # P = V^-1 - F F'
        self._fixed_factor = np.linalg.solve(np.linalg.cholesky(design.T @ solved), solved.T).T

    def multiply_projection(self, columns: np.ndarray) -> np.ndarray:
        """Return P `columns`, for `columns` (rows, traits, k)."""
        indices = self._training.rows, self._training.traits
        values = columns[indices]
        solved = cho_solve(self._factor, values, check_finite=False)
        result = np.zeros(columns.shape)
        result[indices] = solved - self._fixed_factor @ (self._fixed_factor.T @ values)
        return result

    def compute_traces(self) -> np.ndarray:
        """Return tr(P_ab C_k) for each component k and traits a and b."""
        inverse = lapack.dpotri(self._factor[0], lower=True)[0]
        # P = upper + upper'
        upper = np.triu(blas.dsyrk(-1, self._fixed_factor, beta=1, c=inverse, lower=True, overwrite_c=True).T)
        upper[np.diag_indices_from(upper)] /= 2
        slices = self._training.trait_slices
        traces = np.array(
            [
                [
                    [np.einsum("ij,ij", upper[rows, columns], matrix[rows, columns]) for columns in slices]
                    for rows in slices
                ]
                for matrix in self._training.matrices
            ]
        )
        return traces + traces.mT


class DenseEquations(ExactEquations):
    """Takes time cubic in the training values for each evaluation."""

    @cached_property
    def _training(self) -> _TrainingMatrices:
        return _TrainingMatrices(self.model, self.problem)

    def project_columns(self, covariances: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return _FactoredCovariance(self._training, covariances).multiply_projection(columns)

    def differentiate_likelihood(self, covariances: np.ndarray) -> LikelihoodDerivatives:
        factored = _FactoredCovariance(self._training, covariances)
        coefficients = factored.multiply_projection(self.problem.compute_residuals()[:, :, None])[:, :, 0]
        products = np.array(
            [matrix @ coefficients for matrix in self.model.effect_matrices]
            + [self.model.residual_diagonal[:, None] * coefficients]
        )
        return assemble_derivatives(coefficients, products, factored.compute_traces(), factored.multiply_projection)
