"""Exact equations of a model with one effect, from one eigendecomposition that serves every training set.

With Q' C Q = diag(d) and Q' diag(1 / weights) Q = I over all rows, and T' S_1 T = diag(g) and T' S_2 T = I over the
traits, V^-1 is diagonal: 1 / (g d + 1). A missing or held-out value is set to 0 and given its own fixed effect, which
removes it exactly. The cost of an evaluation is thus quadratic in the values left out, and linear in the rows.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import blas, eigh, lapack

from ooc.stats.mixed_model.average_information import LikelihoodDerivatives
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.equations import ComponentProblem, ExactEquations, assemble_derivatives
from ooc.stats.mixed_model.lanczos import Subspace

# Relative. A gap's fixed effect is redundant if the gaps of its trait cover a whole level of a covariate.
_GAP_RIDGE = 1e-9


def _count_omissions(problem: ComponentProblem) -> tuple[int, int]:
    """Return the number of fixed effects that all traits share, including unused rows, and the number of gaps."""
    is_used = problem.training_mask.any(axis=1)
    return problem.covariates.shape[1] + int((~is_used).sum()), int((~problem.training_mask[is_used]).sum())


def estimate_spectral_cost(problem: ComponentProblem) -> float:
    """Estimate the floating-point operations of one evaluation."""
    shared_count, gap_count = _count_omissions(problem)
    return 2.0 * problem.training_mask.size * (shared_count + gap_count) ** 2 + gap_count**3 / 3


def estimate_spectral_bytes(problem: ComponentProblem) -> int:
    """Estimate the work memory of the eigendecomposition and of one evaluation."""
    row_count, trait_count = problem.training_mask.shape
    shared_count, gap_count = _count_omissions(problem)
    column_count = 2 * (shared_count + gap_count) + 5 * trait_count * (trait_count + 1)
    return 8 * (4 * row_count**2 + row_count * trait_count * column_count + 3 * gap_count**2)


def _whiten_rows(rows: np.ndarray, cholesky_factor: np.ndarray) -> None:
    """Replace the C-contiguous `rows` by L^-1 `rows`, for the lower triangular L = `cholesky_factor`."""
    blas.dtrsm(1.0, cholesky_factor, rows.T, side=1, lower=1, trans_a=1, overwrite_b=1)


def _factorize(matrix: np.ndarray) -> np.ndarray:
    factor, status = lapack.dpotrf(matrix.T, lower=1, overwrite_a=1)
    if status:
        raise np.linalg.LinAlgError("The fixed effects' matrix is not positive definite.")
    return factor


class _Projection:
    """P in the eigenbasis: for each canonical trait diag(w) - F'F, less J'J, which couples the traits at the gaps."""

    def __init__(self, equations: SpectralEquations, covariances: np.ndarray) -> None:
        ratios, self._transform = eigh(*covariances, check_finite=False)
        self._weights = 1 / (np.outer(ratios.clip(min=0), equations.eigenvalues) + 1)  # (traits, rows)
        self._shared_factors = equations.shared_effects * np.sqrt(self._weights[:, None])
        for factor, weights in zip(self._shared_factors, self._weights, strict=True):
            _whiten_rows(factor, _factorize(factor @ factor.T))
            factor *= np.sqrt(weights)
        self._gap_factors = np.empty((len(ratios), len(equations.gap_traits), len(equations.eigenvalues)))
        if len(equations.gap_traits):
            self._absorb_gaps(equations)

    def _absorb_gaps(self, equations: SpectralEquations) -> None:
        indices = equations.gap_row_indices
        loadings = self._transform[equations.gap_traits].T  # (canonical traits, gaps)
        precisions = ((self._weights @ equations.gap_rows.T**2)[:, indices] * loadings**2).sum(axis=0)
        gram = np.diag(_GAP_RIDGE * precisions)
        for factor, shared_factor, weights, loading in zip(
            self._gap_factors, self._shared_factors, self._weights, loadings, strict=True
        ):
            projected = equations.gap_rows * weights - (equations.gap_rows @ shared_factor.T) @ shared_factor
            gram += (projected @ equations.gap_rows.T)[indices][:, indices] * np.outer(loading, loading)
            np.multiply(projected[indices], loading[:, None], out=factor)
        cholesky_factor = _factorize(gram)
        for factor in self._gap_factors:
            _whiten_rows(factor, cholesky_factor)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        """Return P `columns`, for `columns` (rows, traits, k)."""
        canonical = np.tensordot(self._transform, columns, (0, 1))
        result = self._weights[:, :, None] * canonical
        result -= self._shared_factors.mT @ (self._shared_factors @ canonical)
        if self._gap_factors.size:
            result -= self._gap_factors.mT @ (self._gap_factors @ canonical).sum(axis=0)
        return np.tensordot(self._transform, result, 1).transpose(1, 0, 2)

    def compute_traces(self, diagonals: np.ndarray) -> np.ndarray:
        """Return tr(P_ab diag(c)) for each row c of `diagonals` and traits a and b."""
        blocks = -np.einsum("agi,bgi->abi", self._gap_factors, self._gap_factors)
        traits = np.arange(len(blocks))
        blocks[traits, traits] += self._weights - np.einsum("aci,aci->ai", self._shared_factors, self._shared_factors)
        return self._transform @ np.tensordot(diagonals, blocks, (1, 2)) @ self._transform.T


class SpectralEquations(ExactEquations):
    """The equations of `problem`, for a `model` with one effect."""

    def __init__(self, model: CovarianceModel, problem: ComponentProblem) -> None:
        super().__init__(model, problem)
        self.eigenvalues, self._eigenvectors = model.eigendecomposition
        is_used = problem.training_mask.any(axis=1)
        used_basis = Subspace(is_used, problem.covariates).compute_covariate_basis()
        covariate_basis = np.zeros((model.row_count, used_basis.shape[1]))
        covariate_basis[is_used] = used_basis
        # Fixed effects in the eigenbasis, as rows: those of all traits, and one for each row with a gap.
        self.shared_effects = np.ascontiguousarray(
            np.vstack([covariate_basis.T @ self._eigenvectors, self._eigenvectors[~is_used]])
        )
        rows, self.gap_traits = np.nonzero(~problem.training_mask & is_used[:, None])
        distinct_rows, self.gap_row_indices = np.unique(rows, return_inverse=True)
        self.gap_rows = self._eigenvectors[distinct_rows]

    @cached_property
    def _response(self) -> np.ndarray:
        return (self._eigenvectors.T @ self.problem.compute_residuals())[:, :, None]

    def project_columns(self, covariances: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rotated = np.tensordot(self._eigenvectors.T, self.problem.project(columns), 1)
        solution = np.tensordot(self._eigenvectors, _Projection(self, covariances).multiply(rotated), 1)
        return solution * self.problem.training_mask[:, :, None]

    def differentiate_likelihood(self, covariances: np.ndarray) -> LikelihoodDerivatives:
        projection = _Projection(self, covariances)
        coefficients = projection.multiply(self._response)[:, :, 0]
        diagonals = np.array([self.eigenvalues, np.ones(len(self.eigenvalues))])
        products = diagonals[:, :, None] * coefficients
        return assemble_derivatives(coefficients, products, projection.compute_traces(diagonals), projection.multiply)
