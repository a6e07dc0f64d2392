"""The products ZW and Z'V with packed calls, by table lookup.

The arrays that the kernels of this package share:

words       : uint64 (variants / 32, samples). words[w, i] holds sample i's calls at variants 32w to 32w + 31, as
              two-bit codes from the low end: 0, 1 or 2 copies of ALT, or 3 for missing. Variants are padded to whole
              blocks of 64.
code_values : float32 (variants, 4), the value of each code in the (samples, variants) matrix Z. Centering, scaling
              and the imputation of missing calls therefore cost nothing.
panel       : 16 columns of a matrix, as a flat float32 array with one SIMD vector per row.

A byte holds four variants, so it has 256 values. For ZW, a table holds the 256 possible sums of those four rows
of W, and each byte costs one vector add. For Z'V, each byte adds its sample's row of V to one of 256 buckets.
"""

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.simd.vectors import LANES, add_to_float64, allocate_aligned_zeros, load, splat, store

MISSING_CODE = 3
VARIANTS_PER_WORD = 32
VARIANTS_PER_BLOCK = 64  # two words, which are summed into buckets together
# The same few byte values are common in every table. An odd stride maps them to different cache sets.
_TABLE_STRIDE = 277 * LANES
# After the 16 tables come 32 vectors: the sums for each value of a byte's low nibble, then of its high nibble.
NIBBLE_SUMS_OFFSET = 16 * _TABLE_STRIDE
# A panel of this many samples fits in the L2 cache, and a float32 sum of this many terms keeps six digits.
_MAX_PANEL_SAMPLES = 12288


def allocate_workspace() -> np.ndarray:
    """Allocate memory for either tables or buckets. Buckets must start at zero, so the two cannot share it."""
    return allocate_aligned_zeros(NIBBLE_SUMS_OFFSET + 32 * LANES)


def allocate_sample_panel(sample_count: int) -> np.ndarray:
    """Allocate a panel for one tile, with `sample_count` split into equal tiles of at most _MAX_PANEL_SAMPLES."""
    tile_count = max(1, -(-sample_count // _MAX_PANEL_SAMPLES))
    return allocate_aligned_zeros(max(1, -(-sample_count // tile_count)) * LANES)


@kernel
def fill_table(tables: np.ndarray, byte: int) -> None:
    """Fill the 256 entries of table `byte` from the nibble sums at NIBBLE_SUMS_OFFSET."""
    for high in range(16):
        high_sum = load(tables, NIBBLE_SUMS_OFFSET + (16 + high) * LANES)
        for low in range(16):
            entry_offset = byte * _TABLE_STRIDE + (16 * high + low) * LANES
            store(tables, entry_offset, high_sum + load(tables, NIBBLE_SUMS_OFFSET + low * LANES))


@kernel
def add_lookups(word_row: np.ndarray, tables: np.ndarray, scores: np.ndarray) -> None:
    """Add to each sample's vector of the panel `scores` the table entries for the 8 bytes of its word in `word_row`."""
    for sample in range(word_row.size):
        word = np.int64(word_row[sample])
        total = load(scores, sample * LANES)
        for byte in range(8):
            total = total + load(tables, byte * _TABLE_STRIDE + ((word >> (8 * byte)) & 255) * LANES)
        store(scores, sample * LANES, total)


@kernel
def add_word_product(
    word_row: np.ndarray, code_values: np.ndarray, weights: np.ndarray, tables: np.ndarray, scores: np.ndarray
) -> None:
    """Add Z `weights` to `scores` for the 32 variants of `word_row`, uint64 (samples,).

    `weights` is a panel of 32 variants, `scores` a panel of samples, and `tables` a workspace.
    """
    for byte in range(8):
        for nibble in range(2):
            variant = 4 * byte + 2 * nibble
            first_weight = load(weights, variant * LANES)
            second_weight = load(weights, (variant + 1) * LANES)
            for codes in range(16):
                first_term = first_weight * splat(code_values[variant, codes & 3])
                second_term = second_weight * splat(code_values[variant + 1, codes >> 2])
                store(tables, NIBBLE_SUMS_OFFSET + (16 * nibble + codes) * LANES, first_term + second_term)
        fill_table(tables, byte)
    add_lookups(word_row, tables, scores)


@kernel
def sum_by_code(
    first_row: np.ndarray, second_row: np.ndarray, columns: np.ndarray, buckets: np.ndarray, code_sums: np.ndarray
) -> None:
    """Set vector 4j + c of `code_sums` to the sum of the panel `columns` over the samples with code c at variant j.

    `first_row` and `second_row`, uint64 (samples,), are the words of one block of 64 variants. Interleaving two words
    hides the latency of repeated adds to one bucket. The workspace `buckets` is zero on entry and on return.
    """
    for sample in range(first_row.size):
        value = load(columns, sample * LANES)
        for word_index in range(2):
            word = np.int64(second_row[sample] if word_index else first_row[sample])
            for byte in range(8):
                bucket_offset = (8 * word_index + byte) * _TABLE_STRIDE + ((word >> (8 * byte)) & 255) * LANES
                store(buckets, bucket_offset, load(buckets, bucket_offset) + value)
    zero = splat(0.0)
    for byte in range(16):
        # Reduce the byte's 256 buckets to 16 sums per nibble.
        for high in range(16):
            total = zero
            for low in range(16):
                total = total + load(buckets, byte * _TABLE_STRIDE + (16 * high + low) * LANES)
            store(buckets, NIBBLE_SUMS_OFFSET + (16 + high) * LANES, total)
        for low in range(16):
            total = zero
            for high in range(16):
                offset = byte * _TABLE_STRIDE + (16 * high + low) * LANES
                total = total + load(buckets, offset)
                store(buckets, offset, zero)
            store(buckets, NIBBLE_SUMS_OFFSET + low * LANES, total)
        # Reduce each nibble's 16 sums to 4 sums for its even variant and 4 for its odd variant.
        for nibble in range(2):
            for code in range(4):
                even_sum = odd_sum = zero
                for other in range(4):
                    even_sum = even_sum + load(buckets, NIBBLE_SUMS_OFFSET + (16 * nibble + 4 * other + code) * LANES)
                    odd_sum = odd_sum + load(buckets, NIBBLE_SUMS_OFFSET + (16 * nibble + 4 * code + other) * LANES)
                store(code_sums, (16 * byte + 8 * nibble + code) * LANES, even_sum)
                store(code_sums, (16 * byte + 8 * nibble + 4 + code) * LANES, odd_sum)


@kernel
def apply_code_values(code_sums: np.ndarray, code_values: np.ndarray, out: np.ndarray) -> None:
    """Fill the panel `out` with Z'V for 64 variants, from the `code_sums` of `sum_by_code`."""
    for variant in range(VARIANTS_PER_BLOCK):
        total = splat(0.0)
        for code in range(4):
            total = total + load(code_sums, (4 * variant + code) * LANES) * splat(code_values[variant, code])
        store(out, variant * LANES, total)


@kernel
def _copy_panel(matrix: np.ndarray, start: int, stop: int, column: int, panel: np.ndarray) -> None:
    """Copy matrix[start:stop, column : column + 16] to `panel`. Lanes past the last column hold unused values."""
    column_count = matrix.shape[1]
    flat_matrix = matrix.reshape(-1)
    for row in range(start, stop):
        matrix_offset = row * column_count + column
        panel_offset = (row - start) * LANES
        if matrix_offset + LANES <= flat_matrix.size:
            store(panel, panel_offset, load(flat_matrix, matrix_offset))
        else:
            for lane in range(flat_matrix.size - matrix_offset):
                panel[panel_offset + lane] = flat_matrix[matrix_offset + lane]


@kernel
def add_panel(panel: np.ndarray, matrix: np.ndarray, start: int, stop: int, column: int) -> None:
    """Add `panel` to the float64 matrix[start:stop, column : column + 16], ignoring lanes past the last column."""
    column_count = matrix.shape[1]
    flat_matrix = matrix.reshape(-1)
    if column + LANES <= column_count:
        for row in range(start, stop):
            add_to_float64(flat_matrix, row * column_count + column, load(panel, (row - start) * LANES))
    else:
        for row in range(start, stop):
            # Unsigned offsets avoid numba's check for negative indices.
            panel_offset = np.uint64((row - start) * LANES)
            matrix_offset = np.uint64(row * column_count + column)
            for lane in range(np.uint64(column_count - column)):
                flat_matrix[matrix_offset + lane] += panel[panel_offset + lane]


@kernel
def _add_product(
    words: np.ndarray,
    code_values: np.ndarray,
    weights: np.ndarray,
    first_sample: int,
    stop_sample: int,
    out: np.ndarray,
    tables: np.ndarray,
    scores: np.ndarray,
) -> None:
    tile_length = scores.size // LANES
    weight_panel = np.zeros(VARIANTS_PER_WORD * LANES, np.float32)
    for start in range(first_sample, stop_sample, tile_length):
        stop = min(start + tile_length, stop_sample)
        for column in range(0, weights.shape[1], LANES):
            scores[:] = 0
            for first_variant in range(0, weights.shape[0], VARIANTS_PER_WORD):
                stop_variant = first_variant + VARIANTS_PER_WORD
                _copy_panel(weights, first_variant, min(stop_variant, weights.shape[0]), column, weight_panel)
                word_row = words[first_variant // VARIANTS_PER_WORD, start:stop]
                add_word_product(word_row, code_values[first_variant:stop_variant], weight_panel, tables, scores)
            add_panel(scores, out, start, stop, column)


@kernel
def _add_transposed_product(
    words: np.ndarray,
    code_values: np.ndarray,
    columns: np.ndarray,
    out: np.ndarray,
    buckets: np.ndarray,
    column_panel: np.ndarray,
) -> None:
    sample_count = words.shape[1]
    tile_length = column_panel.size // LANES
    code_sums = np.empty(4 * VARIANTS_PER_BLOCK * LANES, np.float32)
    products = np.empty(VARIANTS_PER_BLOCK * LANES, np.float32)
    for start in range(0, sample_count, tile_length):
        stop = min(start + tile_length, sample_count)
        for column in range(0, columns.shape[1], LANES):
            _copy_panel(columns, start, stop, column, column_panel)
            for first_variant in range(0, out.shape[1], VARIANTS_PER_BLOCK):
                stop_variant = first_variant + VARIANTS_PER_BLOCK
                word_index = first_variant // VARIANTS_PER_WORD
                sum_by_code(
                    words[word_index, start:stop], words[word_index + 1, start:stop], column_panel, buckets, code_sums
                )
                for coding in range(code_values.shape[0]):
                    apply_code_values(code_sums, code_values[coding, first_variant:stop_variant], products)
                    add_panel(products, out[coding], first_variant, min(stop_variant, out.shape[1]), column)


def add_product(words: np.ndarray, code_values: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add Z `weights` to `out`. The `code_values` of padding variants must be 0.

    weights : float32 (variants, columns).
    out     : float64 (samples, columns).
    """
    add_product_rows(words, code_values, weights, slice(0, words.shape[1]), out)


def add_product_rows(
    words: np.ndarray, code_values: np.ndarray, weights: np.ndarray, samples: slice, out: np.ndarray
) -> None:
    """Act as `add_product` on the rows `samples` of `out`, whose values do not depend on the bounds of `samples`."""
    scores = allocate_sample_panel(samples.stop - samples.start)
    _add_product(words, code_values, weights, samples.start, samples.stop, out, allocate_workspace(), scores)


def compute_transposed_product(
    words: np.ndarray, code_values: np.ndarray, columns: np.ndarray, variant_count: int
) -> np.ndarray:
    """Compute Z' `columns` for several codings of Z, at about the cost of one.

    code_values : float32 (codings, padded variants, 4).
    columns     : float32 (samples, columns).
    Returns     : float64 (codings, variant_count, columns).
    """
    out = np.zeros((len(code_values), variant_count, columns.shape[1]))
    column_panel = allocate_sample_panel(words.shape[1])
    _add_transposed_product(words, code_values, columns, out, allocate_workspace(), column_panel)
    return out
