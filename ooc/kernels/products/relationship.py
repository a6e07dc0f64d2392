"""Sums over variants for every pair of samples in a tile: row samples against column samples.

`words` and `code_values` are defined in `lookup`. `diagonal_offset` is the first row's sample index minus the first
column's, so row r is the same sample as column r + diagonal_offset. Entries above that diagonal may be skipped.
"""

import numpy as np

from ooc.kernels.encoding.bits import LOW_BITS
from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import VARIANTS_PER_WORD, add_word_product
from ooc.kernels.simd.vectors import LANES, popcount

_ONE = np.uint64(1)
_MAX_LISTED_MISSING_RATE = 0.02  # beyond it, masks are faster than lists
_UNPACKED_COLUMNS = 128  # at a time, so that their sums stay in the L1 cache
_MASK_COLUMNS = 256  # columns whose missing calls are expanded to a uint8 mask at a time


@kernel
def add_products(
    row_words: np.ndarray,
    column_words: np.ndarray,
    code_values: np.ndarray,
    diagonal_offset: int,
    tables: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the sum over variants of z_r z_c to out[r // 16, 16 c + r % 16], for each row r and column c.

    Each panel of 16 rows is decoded into the weights of a table-lookup product with the columns.

    tables, scores : a workspace, and a panel with one vector per column.
    out            : float64 (ceil(rows / 16), 16 * columns).
    """
    weights = np.zeros(VARIANTS_PER_WORD * LANES, np.float32)
    for panel in range(out.shape[0]):
        first_row = panel * LANES
        column_count = min(column_words.shape[1], first_row + LANES + diagonal_offset)
        sums = scores[: column_count * LANES]
        target = out[panel]
        sums[:] = 0
        for word_index in range(row_words.shape[0]):
            panel_words = row_words[word_index, first_row : first_row + LANES]
            word_values = code_values[VARIANTS_PER_WORD * word_index : VARIANTS_PER_WORD * (word_index + 1)]
            for lane in range(panel_words.size):
                word = np.int64(panel_words[lane])
                for variant in range(VARIANTS_PER_WORD):
                    weights[variant * LANES + lane] = word_values[variant, (word >> (2 * variant)) & 3]
            add_word_product(column_words[word_index, :column_count], word_values, weights, tables, sums)
        for index in range(sums.size):
            target[index] += sums[index]


@kernel
def unpack_panels(sums: np.ndarray, out: np.ndarray) -> None:
    """Copy `sums`, in the layout of the `out` of `add_products`, to the float32 `out` (rows, columns)."""
    for first_row in range(0, out.shape[0], LANES):
        panel = sums[first_row // LANES]
        for start in range(0, out.shape[1], _UNPACKED_COLUMNS):
            for lane in range(min(LANES, out.shape[0] - first_row)):
                target = out[first_row + lane, start : start + _UNPACKED_COLUMNS]
                for column in range(target.size):
                    target[column] = panel[np.uint64((start + column) * LANES + lane)]


@kernel
def list_missing_calls(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (starts, variant_indices): sample i is missing at variant_indices[starts[i] : starts[i + 1]]."""
    starts = np.zeros(words.shape[1] + 1, np.int64)
    for word_index in range(words.shape[0]):
        word_row = words[word_index]
        counts = starts[1:]
        for sample in range(word_row.size):
            counts[sample] += popcount(word_row[sample] & (word_row[sample] >> _ONE) & LOW_BITS)
    starts = np.cumsum(starts)
    variant_indices = np.empty(starts[-1], np.uint32)
    stops = starts.copy()
    for word_index in range(words.shape[0]):
        for sample in range(words.shape[1]):
            missing_bits = words[word_index, sample] & (words[word_index, sample] >> _ONE) & LOW_BITS
            while missing_bits:
                trailing_zeros = popcount(~missing_bits & (missing_bits - _ONE))
                variant_indices[stops[sample]] = VARIANTS_PER_WORD * word_index + trailing_zeros // 2
                stops[sample] += 1
                missing_bits &= missing_bits - _ONE
    return starts, variant_indices


@kernel
def _count_both_missing_by_lists(
    row_missing_calls: tuple[np.ndarray, np.ndarray],
    column_missing_calls: tuple[np.ndarray, np.ndarray],
    variant_count: int,
    out: np.ndarray,
) -> None:
    """Act as `add_both_missing_counts`: each missing call of a row increments the columns that its variant lacks."""
    row_starts, row_variants = row_missing_calls
    column_starts, column_variants = column_missing_calls
    variant_starts = np.zeros(variant_count + 1, np.int64)
    for variant in column_variants:
        variant_starts[variant + 1] += 1
    variant_starts = np.cumsum(variant_starts)
    variant_stops = variant_starts.copy()
    missing_columns = np.empty(len(column_variants), np.uint32)
    for column in range(out.shape[1]):
        for index in range(column_starts[column], column_starts[column + 1]):
            missing_columns[variant_stops[column_variants[index]]] = column
            variant_stops[column_variants[index]] += 1
    for row in range(out.shape[0]):
        for variant in row_variants[row_starts[row] : row_starts[row + 1]]:
            for index in range(variant_starts[variant], variant_stops[variant]):
                out[row, missing_columns[np.uint64(index)]] += 1


@kernel
def _count_both_missing_by_masks(
    row_missing_calls: tuple[np.ndarray, np.ndarray],
    column_missing_calls: tuple[np.ndarray, np.ndarray],
    variant_count: int,
    diagonal_offset: int,
    out: np.ndarray,
) -> None:
    """Act as `add_both_missing_counts`: each missing call of a row adds its variant's mask over many columns."""
    row_starts, row_variants = row_missing_calls
    column_starts, column_variants = column_missing_calls
    is_missing = np.zeros((variant_count, _MASK_COLUMNS), np.uint8)
    counts = np.empty(_MASK_COLUMNS, np.uint16)
    for start in range(0, out.shape[1], _MASK_COLUMNS):
        stop = min(start + _MASK_COLUMNS, out.shape[1])
        for column in range(start, stop):
            for variant in column_variants[column_starts[column] : column_starts[column + 1]]:
                is_missing[variant, column - start] = 1
        for row in range(max(0, start - diagonal_offset), out.shape[0]):
            if row_starts[row + 1] > row_starts[row]:
                counts[:] = 0
                for variant in row_variants[row_starts[row] : row_starts[row + 1]]:
                    column_mask = is_missing[variant]
                    for index in range(_MASK_COLUMNS):
                        counts[index] += column_mask[index]
                target = out[row, start:stop]
                for index in range(target.size):
                    target[index] += counts[index]
        for column in range(start, stop):
            for variant in column_variants[column_starts[column] : column_starts[column + 1]]:
                is_missing[variant, column - start] = 0


def add_both_missing_counts(
    row_missing_calls: tuple[np.ndarray, np.ndarray],
    column_missing_calls: tuple[np.ndarray, np.ndarray],
    variant_count: int,
    diagonal_offset: int,
    out: np.ndarray,
) -> None:
    """Add to out[r, c] the number of variants at which both samples are missing. Requires `variant_count` < 65,536.

    The missing calls come from `list_missing_calls`.
    """
    if len(column_missing_calls[1]) <= _MAX_LISTED_MISSING_RATE * variant_count * out.shape[1]:
        _count_both_missing_by_lists(row_missing_calls, column_missing_calls, variant_count, out)
    else:
        _count_both_missing_by_masks(row_missing_calls, column_missing_calls, variant_count, diagonal_offset, out)


@kernel
def find_cross_fold_maxima(
    values: np.ndarray, row_folds: np.ndarray, column_folds: np.ndarray, diagonal_offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column maxima of the tile `values`, over the pairs of samples in different folds.

    Samples in fold -1 are ignored. The maximum over no pairs is -inf.
    """
    minus_infinity = np.float32(-np.inf)
    row_maxima = np.full(values.shape[0], minus_infinity)
    # Few values exceed a maximum, so the folds are rarely compared. No value exceeds that of an ignored column.
    column_maxima = np.where(column_folds >= 0, minus_infinity, -minus_infinity)
    for row in range(values.shape[0]):
        if row_folds[row] >= 0:
            row_values = values[row, : row + diagonal_offset]
            row_maximum = minus_infinity
            for column in range(row_values.size):
                value = row_values[column]
                if value > row_maximum or value > column_maxima[column]:  # noqa: SIM102
                    if column_folds[column] >= 0 and column_folds[column] != row_folds[row]:
                        row_maximum = max(row_maximum, value)
                        column_maxima[column] = max(column_maxima[column], value)
            row_maxima[row] = row_maximum
    return row_maxima, np.where(column_folds >= 0, column_maxima, minus_infinity)
