"""Weights partitioned into bins, such as ranges of p-values.

`weights` is float32 (variants, fits) and `bins` is uint8 of the same shape. A bin index of `bin_count` or more means
that the weight is in no bin.
"""

import numpy as np

from ooc.kernels.jit import kernel


@kernel
def split_by_bin(
    weights: np.ndarray, bins: np.ndarray, fit_indices: np.ndarray, bin_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List for each bin the variants that any of the fits `fit_indices` assigns to it, with their weights in that bin.

    Returns (bin_edges, variant_indices, binned_weights). Bin b has the rows bin_edges[b] : bin_edges[b + 1] of
    `variant_indices` and of `binned_weights`, float32 (rows + 1, len(fit_indices)).
    """
    is_in_bin = np.zeros((weights.shape[0], bin_count + 1), np.bool_)
    for variant in range(weights.shape[0]):
        for fit in fit_indices:
            is_in_bin[variant, min(bins[variant, fit], bin_count)] = True
    bin_edges = np.zeros(bin_count + 1, np.int64)
    for bin_index in range(bin_count):
        bin_edges[bin_index + 1] = bin_edges[bin_index] + is_in_bin[:, bin_index].sum()
    variant_indices = np.empty(bin_edges[-1], np.int64)
    binned_weights = np.zeros((bin_edges[-1] + 1, fit_indices.size), np.float32)
    next_rows = bin_edges.copy()  # the last entry is an unused row that absorbs the weights in no bin
    for variant in range(weights.shape[0]):
        for column in range(fit_indices.size):
            fit = fit_indices[column]
            binned_weights[next_rows[min(bins[variant, fit], bin_count)], column] = weights[variant, fit]
        for bin_index in range(bin_count):
            if is_in_bin[variant, bin_index]:
                variant_indices[next_rows[bin_index]] = variant
                next_rows[bin_index] += 1
    return bin_edges, variant_indices, binned_weights


@kernel
def sum_by_bin(
    weights: np.ndarray, bins: np.ndarray, fit_indices: np.ndarray, bin_count: int, values: np.ndarray
) -> np.ndarray:
    """Sum weight times `values` (variants, columns) over each bin of each of the fits `fit_indices`.

    Returns float64 (len(fit_indices), bin_count, columns + 1). The last column counts the bin's non-zero weights.
    """
    sums = np.zeros((fit_indices.size, bin_count, values.shape[1] + 1))
    for variant in range(weights.shape[0]):
        for row in range(fit_indices.size):
            bin_index = bins[variant, fit_indices[row]]
            weight = weights[variant, fit_indices[row]]
            if bin_index < bin_count and weight != 0:
                for column in range(values.shape[1]):
                    sums[row, bin_index, column] += weight * values[variant, column]
                sums[row, bin_index, -1] += 1
    return sums
