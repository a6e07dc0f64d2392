"""The part of a GBLUP that determines its reliabilities. It includes no phenotype.

Let Z be the (samples, m) training genotypes, D the diagonal matrix of record weights, H the projection on the weighted
covariates, and B = (I - H) D^1/2 Z. With the penalty s = m ve / vg, a sample with the genotypes z has

    reliability = z'A z / z'z,    A = B'(B B' + s I)^-1 B = V diag(l / (l + s)) V',

where V and l are the eigenvectors and eigenvalues of B'B. The factors l / (l + s) are called gains.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import eigh

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.products import lookup
from ooc.stats.regression import orthonormalize_columns

_MIN_RELATIVE_EIGENVALUE = 1e-6  # smaller ones are float32 rounding errors


def decompose_symmetric(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positive eigenvalues of `matrix` in descending order, and their float32 eigenvectors."""
    eigenvalues, eigenvectors = eigh(matrix.astype(np.float32), overwrite_a=True, check_finite=False, driver="evd")
    indices = np.flatnonzero(eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max(initial=0))[::-1]
    return eigenvalues[indices].astype(float), eigenvectors[:, indices]


def _add_squared_norms(block: Block, out: np.ndarray) -> None:
    if isinstance(block, CallBlock):
        ones = np.ones((block.n_variants, 1), np.float32)
        lookup.add_product(block.data, np.square(block.compute_code_values()), ones, out)
    else:
        values = block.decode()
        out[:, 0] += np.einsum("vs,vs->s", values, values)


def compute_squared_norms(genotypes: Genotypes) -> np.ndarray:
    """Return z'z for each sample of `genotypes`, in one pass."""
    if not genotypes.n_variants:
        return np.zeros(genotypes.n_samples)
    return genotypes.sum_stripes(_add_squared_norms, (genotypes.n_samples, 1))[:, 0]


@dataclass(frozen=True, eq=False)
class TrainingDesign:
    """Defines B. A sample with the record weight 0 has a row of 0."""

    genotypes: Genotypes  # Z
    covariates: np.ndarray  # (samples, columns)
    record_weights: np.ndarray  # (samples,): ve / the sample's residual variance

    @cached_property
    def _weight_roots(self) -> np.ndarray:
        return np.sqrt(self.record_weights)[:, None]

    @cached_property
    def _covariate_basis(self) -> np.ndarray:
        return orthonormalize_columns(self.covariates * self._weight_roots)

    def _remove_covariates(self, columns: np.ndarray) -> np.ndarray:
        return columns - self._covariate_basis @ (self._covariate_basis.T @ columns)

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        """Return (I - H) D^1/2 `columns`, for `columns` (samples, k)."""
        return self._remove_covariates(columns * self._weight_roots)

    def whiten_transposed(self, columns: np.ndarray) -> np.ndarray:
        """Return D^1/2 (I - H) `columns`, for `columns` (samples, k)."""
        return self._remove_covariates(columns) * self._weight_roots

    def multiply(self, weights: np.ndarray) -> np.ndarray:
        """Return B `weights`, for `weights` (variants, k), in one pass."""
        return self.whiten(self.genotypes.combine(weights))

    def multiply_transposed(self, columns: np.ndarray) -> np.ndarray:
        """Return B' `columns`, for `columns` (samples, k), in one pass."""
        return self.genotypes.correlate(self.whiten_transposed(columns))

    def multiply_gram(self, columns: np.ndarray) -> np.ndarray:
        """Return B B' `columns`, for `columns` (samples, k), in one pass."""
        return self.whiten(self.genotypes.compute_gram_product(self.whiten_transposed(columns)))
