"""Exact equations of one trait with repeated records, whose cubic cost is at most that of the samples.

A sample is a level of the effect with the most levels. Z maps records to samples, R is the residual's diagonal matrix,
D = Z' R^-1 Z, and A = D^-1 Z' R^-1 takes sample means. The effects of samples and the residual give V0 = Z G Z' + s R.
Means and deviations from them are independent under V0, so V0^-1 = R^-1 (I - Z A) / s + A' H^-1 A, with
H = G + s D^-1. H is diagonal without a genetic effect. The other effects, such as blocks, are added like the fixed
effects, as a low-rank correction.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack, solve_triangular

from ooc.stats.mixed_model.average_information import LikelihoodDerivatives
from ooc.stats.mixed_model.covariance import CovarianceModel, GroupOperator, RecordOperator, build_incidence_matrix
from ooc.stats.mixed_model.equations import ComponentProblem, ExactEquations, assemble_derivatives


class RecordLayout(NamedTuple):
    """The samples of a problem's training records, and how each effect enters its equations."""

    levels: list[np.ndarray]  # of each effect, (records,)
    sample_indices: np.ndarray  # (records,)
    first_indices: np.ndarray  # of each sample's first record
    low_rank_indices: list[int]  # of the effects in the correction
    rank: int  # of the correction
    is_diagonal: bool  # whether H is

    def estimate_cost(self) -> float:
        """Estimate the floating-point operations of one evaluation."""
        dense_size = 0 if self.is_diagonal else len(self.first_indices)
        return float(dense_size**3 + 8 * self.rank * dense_size**2 + 5 * self.rank**2 * len(self.sample_indices))

    def estimate_bytes(self, model: CovarianceModel) -> int:
        """Estimate the work memory of the matrices of `model` and of one evaluation."""
        matrix_size = (len(model.effects) + 1) * model.row_count**2
        dense_size = 0 if self.is_diagonal else matrix_size + (len(model.effects) + 3) * len(self.first_indices) ** 2
        return 8 * (dense_size + 8 * (self.rank + len(model.operators)) * model.row_count)


def find_record_layout(model: CovarianceModel, problem: ComponentProblem) -> RecordLayout | None:
    """Return the layout of `problem`, or None if `MeanEquations` cannot solve it or no sample has several records."""
    operators = [
        operator for operator in model.effects.values() if isinstance(operator, GroupOperator | RecordOperator)
    ]
    if problem.responses.shape[1] > 1 or len(operators) < len(model.effects):
        return None
    levels = [operator.level_indices[problem.training_mask[:, 0]] for operator in operators]
    level_counts = [np.count_nonzero(np.bincount(level_indices + 1)) for level_indices in levels]
    sample_effect_index = int(np.argmax(level_counts))
    _, first_indices, sample_indices = np.unique(levels[sample_effect_index], return_index=True, return_inverse=True)
    is_diagonal = all(isinstance(operator, GroupOperator) for operator in operators)
    low_rank_indices = [
        index
        for index, values in enumerate(levels)
        if index != sample_effect_index and (is_diagonal or (values != values[first_indices][sample_indices]).any())
    ]
    has_low_rank_form = all(isinstance(operators[index], GroupOperator) for index in low_rank_indices)
    if len(first_indices) == len(sample_indices) or not has_low_rank_form:
        return None
    rank = problem.covariates.shape[1] + sum(level_counts[index] for index in low_rank_indices)
    return RecordLayout(levels, sample_indices, first_indices, low_rank_indices, int(rank), is_diagonal)


class _Projection:
    """P = V0^-1 - F F' on the training records of `equations`, at `covariances` (components, 1, 1)."""

    def __init__(self, equations: MeanEquations, covariances: np.ndarray) -> None:
        self._equations = equations
        self._variances = covariances[:, 0, 0]
        self._is_diagonal = equations.layout.is_diagonal
        mean_variances = self._variances[-1] / equations.sample_weights
        total = mean_variances if self._is_diagonal else np.diag(mean_variances)
        for index, matrix in equations.sample_matrices.items():
            total += self._variances[index] * matrix
        # The diagonal of H, or its Cholesky factor.
        self._factor = (
            total if self._is_diagonal else cho_factor(total.T, lower=True, overwrite_a=True, check_finite=False)[0]
        )
        scaled_incidences = [np.sqrt(self._variances[index]) * matrix for index, matrix in equations.incidences.items()]
        columns = np.hstack([equations.design, *scaled_incidences])
        solved = self._solve_without_correction(columns)
        is_random = np.arange(columns.shape[1]) >= equations.design.shape[1]
        root = np.linalg.cholesky(columns.T @ solved + np.diag(is_random))
        self._correction = solve_triangular(root, solved.T, lower=True, check_finite=False).T

    def _solve_without_correction(self, columns: np.ndarray) -> np.ndarray:
        """Return V0^-1 `columns` (records, k)."""
        equations = self._equations
        weights = equations.weights[:, None]
        means = equations.transposed_incidence @ (weights * columns) / equations.sample_weights[:, None]
        if self._is_diagonal:
            solved_means = means / self._factor[:, None]
        else:
            solved_means = cho_solve((self._factor, True), means, check_finite=False)
        sample_terms = solved_means / equations.sample_weights[:, None] - means / self._variances[-1]
        return weights * (columns / self._variances[-1] + sample_terms[equations.layout.sample_indices])

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        """Return P `columns`, for `columns` (rows, 1, k)."""
        values = columns[self._equations.rows, 0]
        result = np.zeros(columns.shape)
        correction = self._correction @ (self._correction.T @ values)
        result[self._equations.rows, 0] = self._solve_without_correction(values) - correction
        return result

    def _invert_factor(self) -> np.ndarray:
        """Return H^-1 in the form of the sample matrices: as a matrix, or as its diagonal."""
        if self._is_diagonal:
            return 1 / self._factor
        inverse = lapack.dpotri(self._factor, lower=True)[0].T  # only its upper triangle is set
        return np.where(np.tri(len(inverse), dtype=bool), inverse.T, inverse)

    def compute_traces(self) -> np.ndarray:
        """Return tr(P C_k) for each component k, as (components, 1, 1)."""
        equations = self._equations
        correction = self._correction
        inverse = self._invert_factor()
        sample_correction = equations.transposed_incidence @ correction
        traces = np.empty(len(self._variances))
        for index, matrix in equations.sample_matrices.items():
            traces[index] = np.vdot(inverse, matrix)
            traces[index] -= np.vdot(sample_correction, _multiply_sample_matrix(matrix, sample_correction))
        for index, incidence in equations.incidences.items():
            traces[index] = np.vdot(incidence, self._solve_without_correction(incidence))
            traces[index] -= np.square(correction.T @ incidence).sum()
        deviation_count = len(equations.weights) - len(equations.sample_weights)
        inverse_diagonal = inverse if self._is_diagonal else inverse.diagonal()
        traces[-1] = deviation_count / self._variances[-1] + (inverse_diagonal / equations.sample_weights).sum()
        traces[-1] -= (np.square(correction).sum(axis=1) / equations.weights).sum()
        return traces[:, None, None]


def _multiply_sample_matrix(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `matrix` times `columns` (samples, k). A one-dimensional `matrix` is a diagonal."""
    return matrix[:, None] * columns if matrix.ndim == 1 else matrix @ columns


class MeanEquations(ExactEquations):
    """The equations of a `problem` for which `find_record_layout` returns a layout."""

    def __init__(self, model: CovarianceModel, problem: ComponentProblem) -> None:
        super().__init__(model, problem)
        layout = find_record_layout(model, problem)
        assert layout
        self.layout = layout
        self.rows = np.flatnonzero(problem.training_mask)
        self.weights = 1 / model.residual_diagonal[self.rows]
        self.sample_weights = np.bincount(layout.sample_indices, self.weights)
        self.transposed_incidence = build_incidence_matrix(layout.sample_indices, len(self.sample_weights)).T.tocsr()
        self.design = problem.subspaces[0].compute_covariate_basis()
        self.sample_matrices: dict[int, np.ndarray] = {}  # C_k on the samples, or its diagonal, by component index
        self.incidences: dict[int, np.ndarray] = {}  # (records, levels) of each effect in the correction
        first_rows = self.rows[layout.first_indices]
        for index, values in enumerate(layout.levels):
            if index in layout.low_rank_indices:
                self.incidences[index] = (values[:, None] == np.unique(values[values >= 0])).astype(float)
            elif layout.is_diagonal:
                self.sample_matrices[index] = (values[layout.first_indices] >= 0).astype(float)
            else:
                self.sample_matrices[index] = model.effect_matrices[index][np.ix_(first_rows, first_rows)]

    @cached_property
    def _response(self) -> np.ndarray:
        return self.problem.compute_residuals()[:, :, None]

    def _multiply_components(self, coefficients: np.ndarray) -> np.ndarray:
        """Return C_k `coefficients` (rows, 1) on the training records for each k, as (components, rows, 1)."""
        values = coefficients[self.rows]
        products = np.zeros((len(self.model.operators), *coefficients.shape))
        for index, matrix in self.sample_matrices.items():
            sample_products = _multiply_sample_matrix(matrix, self.transposed_incidence @ values)
            products[index, self.rows] = sample_products[self.layout.sample_indices]
        for index, incidence in self.incidences.items():
            products[index, self.rows] = incidence @ (incidence.T @ values)
        products[-1, self.rows] = values / self.weights[:, None]
        return products

    def project_columns(self, covariances: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return _Projection(self, covariances).multiply(columns)

    def differentiate_likelihood(self, covariances: np.ndarray) -> LikelihoodDerivatives:
        projection = _Projection(self, covariances)
        coefficients = projection.multiply(self._response)[:, :, 0]
        products = self._multiply_components(coefficients)
        return assemble_derivatives(coefficients, products, projection.compute_traces(), projection.multiply)
