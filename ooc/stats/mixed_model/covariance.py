"""The covariance operators of a mixed model. A row is one record: a sample, or one of its repeated measurements."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from ooc.engine.base import get_blas_controller
from ooc.engine.driver_threads import map_on_driver
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import get_driver_thread_count, get_memory_budget
from ooc.stats.mixed_model.lanczos import Subspace
from ooc.stats.symmetric_eigen import diagonalize_in_place

MAX_SMALL_ROW_COUNT = 2000  # up to this size a genomic matrix is always stored, as float64
EXACT_BYTES_PER_PAIR = 24  # per pair of samples, during the eigendecomposition
_THREAD_BYTES_PER_PAIR = 8  # for each further concurrent one
_DIAGONAL_PROBE_COUNT = 16
_COLUMNS_PER_PRODUCT = 32  # when a matrix is built from products


def limit_blas_threads(row_count: int) -> AbstractContextManager[object]:
    """Use one thread for a small matrix: more gain little, and on shared cores spend most of their time waiting."""
    return get_blas_controller().limit(limits=1 if row_count <= MAX_SMALL_ROW_COUNT else None)


def _compute_projected_eigenvalues(item: tuple[np.ndarray, Subspace]) -> np.ndarray:
    """Return the eigenvalues of P C P for `item`: float32 C on its samples, which is overwritten, and a subspace."""
    matrix, subspace = item
    basis = subspace.compute_covariate_basis().astype(np.float32)
    correction = matrix @ basis
    correction -= basis @ (basis.T @ correction) / 2
    matrix -= np.hstack([basis, correction]) @ np.hstack([correction, basis]).T
    eigenvalues = diagonalize_in_place(np.ascontiguousarray(matrix), with_vectors=False)
    return eigenvalues[basis.shape[1] :].clip(min=0).astype(float)


class CovarianceOperator(ABC):
    """A symmetric positive semi-definite (rows, rows) matrix C. Only products with it are required."""

    @property
    @abstractmethod
    def row_count(self) -> int: ...

    @property
    @abstractmethod
    def identity(self) -> object:
        """The values that determine C, from which `compute_digest` derives checkpoint keys."""

    @property
    def matrix_bytes(self) -> int:
        """The work memory that the operator retains."""
        return 0

    @property
    def column_width(self) -> int:
        """The number of columns that cost as much as one."""
        return 1

    def get_memory_budget(self) -> MemoryBudget:
        return get_memory_budget()

    @abstractmethod
    def multiply(self, columns: np.ndarray) -> np.ndarray:
        """Return C `columns` as a new array, for float32 or float64 `columns` (rows, k)."""

    def draw_values(self, generator: np.random.Generator, draw_count: int) -> np.ndarray:
        """Draw (rows, `draw_count`) values with mean 0 and covariance C. Only genetic covariances implement it."""
        raise NotImplementedError(f"{type(self).__name__} cannot draw values.")

    def release_matrix(self) -> None:  # noqa: B027
        """Free any stored matrix that products can do without."""

    @cached_property
    def _estimated_diagonal(self) -> np.ndarray:
        signs = np.random.default_rng(0).integers(2, size=(self.row_count, _DIAGONAL_PROBE_COUNT), dtype=np.int8)
        probes = (2 * signs - 1).astype(np.float32)
        return np.einsum("ij,ij->i", probes, self.multiply(probes)) / _DIAGONAL_PROBE_COUNT

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Return the mean of C's diagonal over the rows in each of `masks`. By default it is estimated from probes."""
        return np.array([self._estimated_diagonal[mask].mean(dtype=float) for mask in masks])

    def compute_matrix(self) -> np.ndarray:
        """Return C as float64 (rows, rows), which the caller must not modify. By default it is built from products."""
        matrix = np.empty((self.row_count, self.row_count))
        for start in range(0, self.row_count, _COLUMNS_PER_PRODUCT):
            width = min(_COLUMNS_PER_PRODUCT, self.row_count - start)
            matrix[:, start : start + width] = self.multiply(np.eye(self.row_count, width, -start))
        return (matrix + matrix.T) / 2

    def extract_submatrix(self, sample_mask: np.ndarray, superset_mask: np.ndarray) -> np.ndarray:
        """Return a float32 copy of C on `sample_mask`. Calls with the same `superset_mask` of it may share work."""
        return self.compute_matrix()[np.ix_(sample_mask, sample_mask)].astype(np.float32)

    def compute_eigenvalues(self, subspaces: Sequence[tuple[Subspace, np.ndarray]]) -> list[np.ndarray]:
        """Return the eigenvalues of P C P in each of `subspaces`, which is paired with a superset of its sample mask.

        As many are computed concurrently as the threads and the work memory allow.
        """
        row_count = max((int(superset_mask.sum()) for _, superset_mask in subspaces), default=1)
        spare_bytes = self.get_memory_budget().work_bytes - self.matrix_bytes - EXACT_BYTES_PER_PAIR * row_count**2
        batch_size = min(
            get_driver_thread_count(), 1 + int(max(spare_bytes, 0) // (_THREAD_BYTES_PER_PAIR * row_count**2))
        )
        eigenvalues: list[np.ndarray] = []
        for batch in itertools.batched(subspaces, batch_size, strict=False):
            items = [(self.extract_submatrix(subspace.sample_mask, mask), subspace) for subspace, mask in batch]
            if len(items) > 1:
                eigenvalues += map_on_driver(_compute_projected_eigenvalues, items, row_count**2)
            else:
                with limit_blas_threads(row_count):
                    eigenvalues.append(_compute_projected_eigenvalues(items[0]))
            del items
        return eigenvalues


class MatrixOperator(CovarianceOperator):
    """C given as a dense or sparse `matrix`. Products are computed in its precision."""

    def __init__(self, matrix: np.ndarray | sparse.csr_array) -> None:
        self.matrix = matrix

    @property
    def row_count(self) -> int:
        return self.matrix.shape[0]

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        if isinstance(self.matrix, np.ndarray):
            return (self.matrix,)
        return self.matrix.data, self.matrix.indices, self.matrix.indptr

    @property
    def identity(self) -> object:
        return self._arrays

    @property
    def matrix_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        return self.matrix @ columns.astype(self.matrix.dtype, copy=False)

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        diagonal = self.matrix.diagonal()
        return np.array([diagonal[mask].mean(dtype=float) for mask in masks])

    def compute_matrix(self) -> np.ndarray:
        return np.asarray(self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray(), float)


def build_incidence_matrix(level_indices: np.ndarray, level_count: int) -> sparse.csr_array:
    """Return the 0/1 matrix (rows, `level_count`) of `level_indices` (rows,). A negative index gives a row of 0."""
    row_indices = np.flatnonzero(level_indices >= 0)
    entries = np.ones(len(row_indices), np.float32), (row_indices, level_indices[row_indices])
    return sparse.csr_array(entries, shape=(len(level_indices), level_count))


class GroupOperator(CovarianceOperator):
    """C = Z Z' of independent effects: a block, a contemporary group or a permanent environment.

    `level_indices` (rows,) has each row's level, from 0, or -1 for a row without the effect.
    """

    def __init__(self, level_indices: np.ndarray) -> None:
        self.level_indices = level_indices
        self.incidence = build_incidence_matrix(level_indices, int(level_indices.max(initial=0)) + 1)

    @property
    def row_count(self) -> int:
        return len(self.level_indices)

    @property
    def identity(self) -> object:
        return self.level_indices

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        return self.incidence @ (self.incidence.T @ columns)

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([(self.level_indices[mask] >= 0).mean() for mask in masks])


class RecordOperator(CovarianceOperator):
    """C = Z B Z': the covariance B = `levels` of samples or animals, expanded to their records.

    `level_indices` (rows,) has each record's row of B, or -1 for a record without the effect.
    """

    def __init__(self, levels: CovarianceOperator, level_indices: np.ndarray) -> None:
        self.levels = levels
        self.level_indices = level_indices
        self.incidence = build_incidence_matrix(level_indices, levels.row_count)

    @property
    def row_count(self) -> int:
        return len(self.level_indices)

    @property
    def identity(self) -> object:
        return self.levels, self.level_indices

    @property
    def matrix_bytes(self) -> int:
        return self.levels.matrix_bytes

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        return self.incidence @ self.multiply_levels(columns)

    def draw_values(self, generator: np.random.Generator, draw_count: int) -> np.ndarray:
        return self.incidence @ self.levels.draw_values(generator, draw_count)

    def release_matrix(self) -> None:
        self.levels.release_matrix()

    def multiply_levels(self, columns: np.ndarray) -> np.ndarray:
        """Return B Z' `columns` (levels, k), which covers the levels without records too."""
        return self.levels.multiply(self.incidence.T @ columns)

    def compute_matrix(self) -> np.ndarray:
        if self.levels.row_count > 2 * self.row_count:
            return super().compute_matrix()
        return self.incidence @ (self.incidence @ self.levels.compute_matrix()).T


@dataclass(frozen=True, eq=False)
class CovarianceModel:
    """V = sum of S_k (x) C_k over the `effects` and the residual, whose C is diag(1 / `residual_weights`).

    Each S_k is an unstructured (traits, traits) covariance, and a variance for one trait.
    """

    effects: Mapping[str, CovarianceOperator]
    residual_weights: np.ndarray | None = None  # (rows,), positive

    @property
    def row_count(self) -> int:
        return next(iter(self.effects.values())).row_count

    @cached_property
    def residual_diagonal(self) -> np.ndarray:
        return np.ones(self.row_count) if self.residual_weights is None else 1 / self.residual_weights

    @cached_property
    def operators(self) -> list[CovarianceOperator]:
        """The C_k of the effects, and last that of the residual."""
        return [*self.effects.values(), MatrixOperator(sparse.diags_array(self.residual_diagonal, format="csr"))]

    @cached_property
    def effect_matrices(self) -> list[np.ndarray]:
        """The C_k of the effects, as float64 (rows, rows)."""
        return [operator.compute_matrix() for operator in self.effects.values()]

    @cached_property
    def eigendecomposition(self) -> tuple[np.ndarray, np.ndarray]:
        """d and Q with Q' C Q = diag(d) for the only effect's C, and Q' C Q = I for the residual's."""
        (operator,) = self.effects.values()
        root_weights = 1 / np.sqrt(self.residual_diagonal)[:, None]
        matrix = operator.compute_matrix() * root_weights
        matrix *= root_weights.T
        eigenvalues, eigenvectors = eigh(matrix.T, overwrite_a=True, check_finite=False, driver="evd")
        return eigenvalues.clip(min=0), np.multiply(eigenvectors, root_weights, order="C")
