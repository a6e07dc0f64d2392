"""The Lanczos process on A = P K P, where P selects samples and projects out their covariates.

After k steps from b, A is represented by a tridiagonal k x k matrix T in an orthonormal basis Q. For every ratio g,
(g A + I)^-1 b is about |b| Q (g T + I)^-1 e1, and for any f, b' f(A) b is about |b|^2 e1' f(T) e1.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from ooc.stats.regression import compute_whitening_matrix

_PRODUCT_ERROR = 3e-7  # relative rounding error of a float32 product with K
_BREAKDOWN_TOLERANCE = 1e-6  # a smaller remainder is rounding error: the Krylov space is complete


class Spectrum(NamedTuple):
    """A quadrature rule: weights @ f(nodes) approximates b' f(A) b, or the trace of f(A)."""

    nodes: np.ndarray
    weights: np.ndarray


class Subspace:
    """The range of P: vectors that are 0 outside `sample_mask` and orthogonal to possibly collinear covariates."""

    def __init__(self, sample_mask: np.ndarray, covariates: np.ndarray) -> None:
        self.sample_mask = sample_mask
        self._covariates = covariates
        selected = covariates[sample_mask]
        self._transform = compute_whitening_matrix(np.dot(selected.T, selected))
        self.degrees_of_freedom = len(selected) - len(self._transform)

    def compute_covariate_basis(self) -> np.ndarray:
        """Return an orthonormal basis of the covariates, (selected samples, rank)."""
        return self._covariates[self.sample_mask] @ self._transform.T

    def project(self, vector: np.ndarray) -> np.ndarray:
        """Return P `vector`, for `vector` (samples,) or (samples, k)."""
        mask = self.sample_mask if vector.ndim == 1 else self.sample_mask[:, None]
        vector = np.where(mask, vector, 0.0)
        vector -= self._covariates @ (self._transform.T @ (self._transform @ np.dot(self._covariates.T, vector)))
        vector *= mask
        return vector


@dataclass(eq=False)
class LanczosProcess:
    """The state of one process. Results use only the first `step_count` steps, even if more have been computed."""

    start_norm: float  # |b|
    vector: np.ndarray  # float32 (samples,): the next column of Q
    previous: np.ndarray  # the column of Q before `vector`
    # The first columns of Q, for reorthogonalization. They span the leading eigenvectors of population structure,
    # which rounding would otherwise reintroduce repeatedly.
    stored_basis: np.ndarray
    diagonal: list[float] = field(default_factory=list)
    off_diagonal: list[float] = field(default_factory=list)
    outputs: list[np.ndarray] = field(default_factory=list)  # a linear function of each column of Q

    @classmethod
    def from_vector(cls, start: np.ndarray, basis_size: int) -> Self:
        """Start from b = `start` (samples,), reorthogonalizing against the first `basis_size` columns of Q."""
        norm = float(np.linalg.norm(start))
        vector = (start / (norm or 1)).astype(np.float32)
        return cls(norm, vector, np.zeros_like(vector), np.zeros((basis_size, len(start)), np.float32))

    @property
    def is_complete(self) -> bool:
        return self.off_diagonal[-1:] == [0]

    def has_steps(self, step_count: int) -> bool:
        return len(self.off_diagonal) >= step_count or self.is_complete

    def advance(self, product: np.ndarray, subspace: Subspace) -> None:
        """Perform one step, given `product` = K `self.vector` as float64 (samples,)."""
        step_index = len(self.diagonal)
        if step_index < len(self.stored_basis):
            self.stored_basis[step_index] = self.vector
        diagonal_entry = np.dot(product, self.vector)
        coupling = np.float64(self.off_diagonal[-1] if step_index else 0)
        remainder = subspace.project(product - diagonal_entry * self.vector - coupling * self.previous).astype(
            np.float32
        )
        basis = self.stored_basis[: step_index + 1]
        remainder -= np.dot(basis, remainder) @ basis
        self.diagonal.append(float(diagonal_entry))
        norm = float(np.linalg.norm(remainder.astype(float)))
        self.off_diagonal.append(norm if norm > _BREAKDOWN_TOLERANCE * max(1, *self.diagonal) else 0.0)
        self.previous = self.vector
        self.vector = remainder / (norm or 1)

    def solve_shifted_system(self, ratio: float, step_count: int) -> tuple[np.ndarray, float]:
        """Return c such that Q c solves (`ratio` A + I) x = b, and the residual norm relative to |b|."""
        off_diagonal = ratio * np.array(self.off_diagonal[:step_count])
        diagonal = ratio * np.array(self.diagonal[:step_count]) + 1
        solution = 1 / diagonal
        if len(diagonal) > 1:  # LAPACK is called directly, as SciPy's wrappers would take most of the time
            solution = lapack.dgtsv(off_diagonal[:-1], diagonal, off_diagonal[:-1], np.eye(1, len(diagonal))[0])[3]
        return self.start_norm * solution, float(abs(off_diagonal[-1] * solution[-1]))

    def estimate_rounding_error(self, coefficients: np.ndarray) -> float:
        """Estimate the error of float32 products in K Q c, relative to |b|, for c = `coefficients`."""
        product_norms = np.hypot(self.diagonal, self.off_diagonal)[: len(coefficients)]
        return _PRODUCT_ERROR * float(np.linalg.norm(product_norms * coefficients)) / (self.start_norm or 1)

    def combine_outputs(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the output of Q c, for c = `coefficients`."""
        total = np.zeros(len(self.outputs[0]))
        for coefficient, output in zip(coefficients, self.outputs, strict=False):
            total += coefficient * output
        return total

    def compute_spectrum(self, step_count: int) -> Spectrum:
        """Return the quadrature rule after `step_count` steps, for b scaled to norm 1."""
        diagonal = self.diagonal[:step_count]
        nodes, vectors, _ = lapack.dstev(diagonal, self.off_diagonal[: max(1, len(diagonal) - 1)])
        return Spectrum(nodes.clip(min=0), vectors[0] ** 2)
