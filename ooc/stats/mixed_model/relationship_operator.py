"""K = Z Z' / m as a linear operator: a pass over the genotypes, or a stored matrix where that is cheaper."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from ooc.engine.memory.budget import MemoryBudget
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.stats.mixed_model.covariance import MAX_SMALL_ROW_COUNT, CovarianceOperator
from ooc.stats.relatedness.grm import compute_grm_matrix

_TYPICAL_STEP_COUNT = 20
# Costs in units of one pass with `get_column_width()` columns.
_BUILD_COST = 1 / 80  # of building the matrix, times the sample count
_MULTIPLY_COST = 2.7  # of multiplying by it, times samples / variants
_MAX_MATRIX_MEMORY_FRACTION = 0.5  # of the work memory


def _add_squares(block: Block, out: np.ndarray, masks: np.ndarray) -> None:
    out += block.compute_moments(masks).squares.sum(axis=0)


class RelationshipOperator(CovarianceOperator):
    """Multiplies by K of standardized `genotypes`. With `dense`, K is computed on first use and stored."""

    def __init__(self, genotypes: Genotypes, dense: bool = False) -> None:
        self.genotypes = genotypes
        self.dense = dense
        self._cached_submatrix: tuple[np.ndarray, np.ndarray] | None = None  # a sample mask and its K

    @classmethod
    def from_column_count(cls, genotypes: Genotypes, column_count: int) -> Self:
        """Create the cheaper form of the operator for solving about `column_count` columns within the memory budget."""
        sample_count = genotypes.n_samples
        pass_count = _TYPICAL_STEP_COUNT * -(-column_count // genotypes.get_column_width())
        is_matrix_cheaper = _BUILD_COST * sample_count < pass_count * (
            1 - _MULTIPLY_COST * sample_count / genotypes.n_variants
        )
        operator = cls(genotypes, sample_count <= MAX_SMALL_ROW_COUNT or is_matrix_cheaper)
        if operator.matrix_bytes <= _MAX_MATRIX_MEMORY_FRACTION * genotypes.get_memory_budget().work_bytes:
            return operator
        return cls(genotypes)

    @property
    def row_count(self) -> int:
        return self.genotypes.n_samples

    @property
    def identity(self) -> object:
        return self.genotypes.stripes

    @property
    def column_width(self) -> int:
        return self.genotypes.get_column_width()

    def get_memory_budget(self) -> MemoryBudget:
        return self.genotypes.get_memory_budget()

    @property
    def matrix_bytes(self) -> int:
        if not self.dense:
            return 0
        sample_count = self.genotypes.n_samples
        return sample_count**2 * (8 if sample_count <= MAX_SMALL_ROW_COUNT else 4)

    @cached_property
    def _matrix(self) -> np.ndarray:
        matrix = compute_grm_matrix(self.genotypes)
        return matrix.astype(float) if len(matrix) <= MAX_SMALL_ROW_COUNT else matrix

    def release_matrix(self) -> None:
        """Free the stored matrix, so that later products are passes over the genotypes."""
        self.dense = False
        self._cached_submatrix = None
        vars(self).pop("_matrix", None)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        if self.dense:
            return self._matrix @ columns.astype(self._matrix.dtype, copy=False)
        product = self.genotypes.compute_gram_product(columns)
        product /= self.genotypes.n_variants
        return product

    def multiply_subsets(self, columns: np.ndarray, variant_mask: np.ndarray) -> np.ndarray:
        """Multiply each of `columns` (samples, k) by the K of its variants in `variant_mask`, bool (variants, k)."""
        product = self.genotypes.compute_gram_product(columns, variant_mask)
        product /= variant_mask.sum(axis=0)
        return product

    def draw_values(self, generator: np.random.Generator, draw_count: int) -> np.ndarray:
        """Draw Z w / sqrt(m), where the effects w are random signs."""
        variant_count = self.genotypes.n_variants
        effects = 2 * generator.integers(2, size=(variant_count, draw_count), dtype=np.int8) - 1
        return self.genotypes.combine(effects.astype(np.float32)) / np.sqrt(variant_count)

    def compute_matrix(self) -> np.ndarray:
        return np.asarray(self._matrix if self.dense else compute_grm_matrix(self.genotypes), float)

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Return the mean of K's diagonal over the samples in each of `masks`."""
        if self.dense:
            return np.array([self._matrix.diagonal()[mask].mean(dtype=float) for mask in masks])
        columns = np.stack(masks, axis=1, dtype=np.float32)
        squares = self.genotypes.sum_stripes(_add_squares, (len(masks),), columns)
        return squares / self.genotypes.n_variants / columns.sum(axis=0, dtype=float)

    def extract_submatrix(self, sample_mask: np.ndarray, superset_mask: np.ndarray) -> np.ndarray:
        if self.dense:
            return self._matrix[np.ix_(sample_mask, sample_mask)].astype(np.float32, copy=False)
        if self._cached_submatrix is None or not np.array_equal(self._cached_submatrix[0], superset_mask):
            self._cached_submatrix = superset_mask, compute_grm_matrix(self.genotypes.select(superset_mask))
        return self._cached_submatrix[1][np.ix_(sample_mask[superset_mask], sample_mask[superset_mask])]
