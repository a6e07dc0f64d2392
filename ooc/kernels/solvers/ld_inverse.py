"""The inverse P of R + d I for an LD block's correlations R, and the Gram matrix R P R.

On blocks of a few hundred variants, the sweep operator takes half the time of LAPACK's potrf and potri. It has the same
operation count, but nearly all of it is in one symmetric update. Sweeping pivot p subtracts uu' from the
matrix and 2 from its entry (p, p), where u is row p with 1 subtracted from the pivot, over the pivot's square root.
After all pivots the matrix is -P.

correlations : float32 (variants, variants), C-contiguous. Only the upper triangle is read.
"""

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.simd.sampling import multiply_add
from ooc.kernels.simd.vectors import LANES, load, splat, store
from ooc.kernels.solvers.gibbs import CORRELATION_ONE, allocate_vectors

_PANEL_LENGTH = 2 * LANES  # pivots whose updates are applied together


@kernel
def _mirror_upper_triangle(matrix: np.ndarray) -> None:
    """Copy the upper triangle of the square `matrix` to the lower one."""
    size = len(matrix)
    for start in range(0, size, LANES):
        for row in range(start + 1, size):
            for column in range(np.uint64(start), np.uint64(min(start + LANES, row))):
                matrix[np.uint64(row), column] = matrix[column, np.uint64(row)]


@kernel
def _compute_panel(matrix: np.ndarray, start: int, panel: np.ndarray) -> bool:
    """Set the rows of `panel` to u for the pivots from `start`. Return whether all those pivots are positive."""
    width, stride = matrix.shape
    for column in range(np.uint64(start + _PANEL_LENGTH)):
        for row in range(np.uint64(_PANEL_LENGTH)):
            panel[row, column] = matrix[column, np.uint64(start) + row]
    for row in range(_PANEL_LENGTH):
        pivot_index = start + row
        for column in range(np.uint64(pivot_index), np.uint64(width)):
            panel[row, column] = matrix[pivot_index, column]
        for column in range(0, width, 2 * LANES):
            first = load(panel, row * stride + column)
            second = load(panel, row * stride + column + LANES)
            for earlier in range(row):
                factor = splat(-panel[np.uint64(earlier), np.uint64(pivot_index)])
                first = multiply_add(factor, load(panel, earlier * stride + column), first)
                second = multiply_add(factor, load(panel, earlier * stride + column + LANES), second)
            store(panel, row * stride + column, first)
            store(panel, row * stride + column + LANES, second)
        pivot = panel[row, pivot_index]
        if not pivot > 0:
            return False
        panel[row, pivot_index] -= np.float32(1)
        factor = splat(np.float32(1) / np.sqrt(pivot))
        for column in range(0, width, LANES):
            store(panel, row * stride + column, load(panel, row * stride + column) * factor)
    return True


@kernel
def _subtract_panel(panel: np.ndarray, matrix: np.ndarray) -> None:
    """Subtract `panel`' `panel` from the upper triangle of `matrix`, in tiles of 4 rows and 2 vectors."""
    width, stride = matrix.shape
    values = panel.reshape(-1)
    for row in range(0, width, 4):
        for column in range(row - row % (2 * LANES), width, 2 * LANES):
            left_0 = left_1 = left_2 = left_3 = right_0 = right_1 = right_2 = right_3 = splat(0.0)
            for pivot in range(_PANEL_LENGTH):
                left = load(panel, pivot * stride + column)
                right = load(panel, pivot * stride + column + LANES)
                index = np.uint64(pivot * stride + row)
                factor = splat(values[index])
                left_0 = multiply_add(factor, left, left_0)
                right_0 = multiply_add(factor, right, right_0)
                factor = splat(values[index + np.uint64(1)])
                left_1 = multiply_add(factor, left, left_1)
                right_1 = multiply_add(factor, right, right_1)
                factor = splat(values[index + np.uint64(2)])
                left_2 = multiply_add(factor, left, left_2)
                right_2 = multiply_add(factor, right, right_2)
                factor = splat(values[index + np.uint64(3)])
                left_3 = multiply_add(factor, left, left_3)
                right_3 = multiply_add(factor, right, right_3)
            offset = row * stride + column
            for left, right in ((left_0, right_0), (left_1, right_1), (left_2, right_2), (left_3, right_3)):
                store(matrix, offset, load(matrix, offset) - left)
                store(matrix, offset + LANES, load(matrix, offset + LANES) - right)
                offset += stride


@kernel
def invert_with_ridge(correlations: np.ndarray, ridge: float, out: np.ndarray) -> bool:
    """Set `out` to the symmetric P for d = `ridge`. Return False if R + d I is not positive definite."""
    size = len(correlations)
    width = size + -size % _PANEL_LENGTH
    stride = width + LANES  # keeps the rows in different cache sets
    matrix = allocate_vectors(width * stride // LANES).reshape(width, stride)
    panel = allocate_vectors(_PANEL_LENGTH * stride // LANES).reshape(_PANEL_LENGTH, stride)
    for row in range(width):
        matrix[row, row] = 1 + ridge
        for column in range(np.uint64(row + 1), np.uint64(size)):
            matrix[row, column] = correlations[row, column]
    for start in range(0, width, _PANEL_LENGTH):
        if not _compute_panel(matrix, start, panel):
            return False
        _subtract_panel(panel, matrix)
    for row in range(size):
        for column in range(np.uint64(row), np.uint64(size)):
            out[row, column] = -matrix[row, column]
        out[row, row] += 2
    _mirror_upper_triangle(out)
    return True


@kernel
def quantize_gram(correlations: np.ndarray, precision: np.ndarray, ridge: float, out: np.ndarray) -> np.ndarray:
    """Write the correlations of G = R - d I + d^2 P to the zeroed int16 `out`. Return the square roots of diag(G).

    `precision` is P, and `out` has the layout of `gibbs`.
    """
    size = len(correlations)
    squared_ridge = np.float32(ridge**2)
    limit = np.float32(CORRELATION_ONE)
    norms = np.sqrt(np.float32(1 - ridge) + squared_ridge * np.diag(precision))
    factors = np.sqrt(limit) / norms
    for row in range(size):
        out[row, row] = CORRELATION_ONE
        row_factor = factors[row]
        for column in range(np.uint64(row + 1), np.uint64(size)):
            value = (correlations[row, column] + squared_ridge * precision[row, column]) * row_factor * factors[column]
            out[row, column] = np.int32(np.rint(min(max(value, -limit), limit)))
    _mirror_upper_triangle(out)
    return norms
