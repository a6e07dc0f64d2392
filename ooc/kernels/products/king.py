"""The counts for KING-robust kinship: one distance for all pairs by table lookup, and exact counts for selected pairs.

`words` is defined in `lookup` and `diagonal_offset` in `relationship`. Padding variants have code 0 in every sample, so
they add nothing to a distance. A vector here has ROWS_PER_PANEL integer lanes, one per row sample.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ooc.kernels.encoding.bits import LOW_BITS
from ooc.kernels.jit import kernel
from ooc.kernels.products import king_planes
from ooc.kernels.simd.targets import is_compiled_with
from ooc.kernels.simd.vectors import allocate_aligned_zeros, intrinsic, popcount

COUNTS_PER_PAIR = 5  # see `add_pair_counts`
ROWS_PER_PANEL = 64  # uint8 lanes, which suffice because the distance over one word is at most 128
# The layout of `tables`, in vectors.
_TABLE_STRIDE = 277  # odd, for the reason given in `lookup`
_NIBBLE_SUMS_OFFSET = 8 * _TABLE_STRIDE  # 16 sums for a byte's low nibble, then 16 for its high nibble
_CODE_DISTANCES_OFFSET = _NIBBLE_SUMS_OFFSET + 32  # the distance to each code, at each of a byte's four variants
_MAX_WORDS_PER_SUM = 256  # the distance over this many words fits in uint16
_MAX_TILE_COLUMNS = 5120  # the sums of this many columns fit in the L2 cache
_ONE = np.uint64(1)


def _emit_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """Emit a pointer to vector `index` of `array`."""
    ir_type = ir.VectorType(context.get_data_type(array_type.dtype), ROWS_PER_PANEL)
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, ir_type.as_pointer()), [index])


@intrinsic
def _store_sum(_: Any, tables: Any, target_index: Any, first_index: Any, second_index: Any) -> Any:
    """Set vector `target_index` of `tables` to the sum of its vectors `first_index` and `second_index`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, first, second = (
            _emit_vector_pointer(context, builder, tables, arguments[0], index) for index in arguments[1:]
        )
        builder.store(builder.add(builder.load(first, align=1), builder.load(second, align=1)), target, align=1)

    return types.void(tables, types.int64, types.int64, types.int64), emit_code


@intrinsic
def _add_word_distances(_: Any, sums: Any, column: Any, tables: Any, word: Any) -> Any:
    """Add to vector `column` of the uint16 `sums` the table entries for the 8 bytes of `word`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int64 = ir.IntType(64)
        total = ir.VectorType(ir.IntType(8), ROWS_PER_PANEL)(None)
        for byte in range(8):
            byte_value = builder.and_(builder.lshr(arguments[3], int64(8 * byte)), int64(255))
            entry_index = builder.add(byte_value, int64(byte * _TABLE_STRIDE))
            entry = _emit_vector_pointer(context, builder, tables, arguments[2], entry_index)
            total = builder.add(total, builder.load(entry, align=1))
        target = _emit_vector_pointer(context, builder, sums, *arguments[:2])
        previous = builder.load(target, align=2)
        builder.store(builder.add(previous, builder.zext(total, previous.type)), target, align=2)

    return types.void(sums, types.int64, tables, types.uint64), emit_code


@kernel
def _fill_tables(row_words: np.ndarray, row_bytes: np.ndarray, tables: np.ndarray, include_calls: bool) -> None:
    """Fill `tables` with the distances from each byte of the `row_words` of one panel to all 256 byte values."""
    distances = tables[_CODE_DISTANCES_OFFSET * ROWS_PER_PANEL :]
    ibs1_distance = np.uint8(include_calls)
    ibs0_distance = np.uint8(4 * include_calls)
    for byte in range(8):
        for lane in range(row_words.size):
            row_bytes[lane] = row_words[lane] >> np.uint64(8 * byte)
        for variant in range(4):
            for lane in range(ROWS_PER_PANEL):
                code = (row_bytes[lane] >> (2 * variant)) & 3
                index = 4 * variant * ROWS_PER_PANEL + lane
                # The distances from `code` to the codes 0, 1, 2 and 3.
                distances[index] = ibs1_distance * (code == 1) + ibs0_distance * (code == 2)
                distances[index + ROWS_PER_PANEL] = ibs1_distance * (code & 1 == 0) + (code == 3)
                distances[index + 2 * ROWS_PER_PANEL] = ibs1_distance * (code == 1) + ibs0_distance * (code == 0)
                distances[index + 3 * ROWS_PER_PANEL] = code == 1
        for nibble in range(2):
            base = _CODE_DISTANCES_OFFSET + 8 * nibble
            for codes in range(16):
                sum_index = _NIBBLE_SUMS_OFFSET + 16 * nibble + codes
                _store_sum(tables, sum_index, base + (codes & 3), base + 4 + (codes >> 2))
        for byte_value in range(256):
            low_index = _NIBBLE_SUMS_OFFSET + (byte_value & 15)
            high_index = _NIBBLE_SUMS_OFFSET + 16 + (byte_value >> 4)
            _store_sum(tables, byte * _TABLE_STRIDE + byte_value, low_index, high_index)


@kernel
def _add_distances(
    row_words: np.ndarray,
    column_words: np.ndarray,
    diagonal_offset: int,
    include_calls: bool,
    tables: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    row_bytes = np.zeros(ROWS_PER_PANEL, np.uint8)
    for panel in range(len(out)):
        first_row = panel * ROWS_PER_PANEL
        column_count = min(column_words.shape[1], first_row + ROWS_PER_PANEL + diagonal_offset)
        tile_count = -(-column_count // _MAX_TILE_COLUMNS)
        tile_length = -(-column_count // tile_count)
        for start in range(0, column_count, tile_length):
            stop = min(start + tile_length, column_count)
            for first_word in range(0, len(row_words), _MAX_WORDS_PER_SUM):
                for word_index in range(first_word, min(first_word + _MAX_WORDS_PER_SUM, len(row_words))):
                    panel_words = row_words[word_index, first_row : first_row + ROWS_PER_PANEL]
                    _fill_tables(panel_words, row_bytes, tables, include_calls)
                    tile_words = column_words[word_index, start:stop]
                    for column in range(tile_words.size):
                        _add_word_distances(sums, column, tables, tile_words[column])
                target = out[panel, start * ROWS_PER_PANEL : stop * ROWS_PER_PANEL]
                for index in range(target.size):
                    target[index] += sums[index]
                    sums[index] = 0


def add_distances(
    row_words: np.ndarray, column_words: np.ndarray, diagonal_offset: int, out: np.ndarray, include_calls: bool = True
) -> None:
    """Add the sum over variants of (x_r - x_c)^2 to out[r // 64, c, r % 64], at least for c < r + `diagonal_offset`.

    x is a sample's copies of ALT. A missing call has distance 1 to a heterozygous call and 0 to any other.
    Without `include_calls`, only the distances to missing calls are added.
    `out` is int32 (ceil(rows / 64), columns, 64).
    """
    if include_calls and is_compiled_with("avx512vpopcntdq"):
        king_planes.add_distances(row_words, column_words, diagonal_offset, out)
        return
    tables = allocate_aligned_zeros((_CODE_DISTANCES_OFFSET + 16) * ROWS_PER_PANEL // 4).view(np.uint8)
    sums = allocate_aligned_zeros(_MAX_TILE_COLUMNS * ROWS_PER_PANEL // 2).view(np.uint16)
    _add_distances(row_words, column_words, diagonal_offset, include_calls, tables, sums, out.reshape(len(out), -1))


def compute_code_distances(include_calls: bool) -> np.ndarray:
    """Return the distance that `add_distances` assigns to each pair of codes: int32 (4, 4)."""
    words = np.arange(4, dtype=np.uint64)[None]
    distances = np.zeros((1, 4, ROWS_PER_PANEL), np.int32)
    add_distances(words, words, 4, distances, include_calls)
    return distances[0, :, :4]


@kernel
def build_sample_planes(words: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
    """Return the bit planes of the samples `sample_indices`: uint64 (samples, 3, variants / 64), one bit per variant.

    The planes mark heterozygous calls, homozygous calls and, among the homozygous calls, those with two copies of ALT.
    """
    planes = np.empty((len(sample_indices), 3, len(words) // 2), np.uint64)
    for start in range(0, len(sample_indices), 16):  # the planes of 16 samples fit in the L1 cache
        for block in range(planes.shape[2]):
            for row in range(start, min(start + 16, len(sample_indices))):
                first_word = words[2 * block, sample_indices[row]]
                second_word = words[2 * block + 1, sample_indices[row]]
                low = (first_word & LOW_BITS) | ((second_word & LOW_BITS) << _ONE)
                high = ((first_word >> _ONE) & LOW_BITS) | (second_word & ~LOW_BITS)
                planes[row, 0, block] = low & ~high
                planes[row, 1, block] = ~low
                planes[row, 2, block] = high
    return planes


@kernel
def add_pair_counts(
    row_planes: np.ndarray,
    column_planes: np.ndarray,
    row_indices: np.ndarray,
    column_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add five counts of variants to out[p] for each pair p of samples (row_indices[p], column_indices[p]).

    They are: missing in either sample; heterozygous in both, in the row only, in the column only; and opposite
    homozygotes (IBS0). The planes come from `build_sample_planes`.
    """
    for pair in range(len(row_indices)):
        row = row_planes[row_indices[pair]]
        column = column_planes[column_indices[pair]]
        either_missing = both_het = row_only_het = column_only_het = ibs0 = 0
        for block in range(row.shape[1]):
            either_missing += popcount(~((row[0, block] | row[1, block]) & (column[0, block] | column[1, block])))
            both_het += popcount(row[0, block] & column[0, block])
            row_only_het += popcount(row[0, block] & column[1, block])
            column_only_het += popcount(row[1, block] & column[0, block])
            ibs0 += popcount((row[2, block] ^ column[2, block]) & row[1, block] & column[1, block])
        for index, count in enumerate((either_missing, both_het, row_only_het, column_only_het, ibs0)):
            out[pair, index] += count


@kernel
def add_heterozygous_counts(words: np.ndarray, out: np.ndarray) -> None:
    """Add each sample's number of heterozygous calls in `words` to `out` (samples,)."""
    for word_index in range(words.shape[0]):
        word_row = words[word_index]
        for sample in range(word_row.size):
            out[sample] += popcount(word_row[sample] & ~(word_row[sample] >> _ONE) & LOW_BITS)
