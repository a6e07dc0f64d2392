"""Sums of z_r z_c over hard calls as exact products of bytes, which AVX-512 VNNI computes 64 at a time.

Let x be a sample's copies of a variant's minor allele, or 0 for a missing call, and M = 1 for a missing call. With c
the center in those copies and w the squared scale, z = sqrt(w) (x - c + c M), and

    z_r z_c = w x_r (x_c - 1)                                     the product of bytes
            + w (1 - c) (x_r - c) - w c (x_c - c) + w c (1 - c)   a term for each sample
            + w c (M_r t_c + t_r M_c), with t = x - c + c M / 2   sparse

`weight_factors` writes w as a scale times two integers, one for each operand. That rounds w, by at most
_RELATIVE_TOLERANCE, and all three lines use the rounded value. So the result is still a Gram matrix, and an entry of
Z Z' / m for standardized variants changes by about 2e-5 / sqrt(m).

`variant_codes` is uint32 (variants, samples / 16), with the `codes` of `simd.byte_products`.
"""

import numpy as np

from ooc.kernels.encoding.bits import LOW_BITS, transpose_to_variant_rows
from ooc.kernels.jit import kernel
from ooc.kernels.products import lookup
from ooc.kernels.products.relationship import list_missing_calls
from ooc.kernels.products.weight_factors import TERMS_PER_STEP, WeightTerms, factorize_weights
from ooc.kernels.simd.byte_products import (
    GROUP_COLUMNS,
    GROUP_VECTORS,
    decode_codes,
    multiply_steps,
    pack_step,
    prefetch,
    transpose_square,
)
from ooc.kernels.simd.targets import is_compiled_with
from ooc.kernels.simd.vectors import LANES, add_to_float64, allocate_aligned_zeros, load, popcount, splat, store

_RELATIVE_TOLERANCE = 2.0**-14
_MAX_TOLERANCE = 16 * _RELATIVE_TOLERANCE  # for a rare variant, since one shared allele adds its whole weight
_MIN_RELATIVE_TOLERANCE = 2.0**-24  # float32
_MIN_VARIANTS = 2048  # over which the rounding of weights averages out
_MAX_MISSING_RATE = 0.04  # beyond it, the sparse terms take longer than table lookup
_GROUP_ROWS = GROUP_VECTORS * LANES
_STRIP_COLUMNS = 1536  # packed at a time. Their sums with a group of rows stay in the L2 cache
_SQUARE = LANES * LANES


@kernel
def _count_missing_calls(words: np.ndarray) -> int:
    flat_words = words.reshape(-1)
    count = 0
    for index in range(len(flat_words)):
        count += popcount(flat_words[index] & (flat_words[index] >> np.uint64(1)) & LOW_BITS)
    return count


def is_faster_than_lookup(row_words: np.ndarray, column_words: np.ndarray, variant_count: int) -> bool:
    """Return whether `add_products` should replace `relationship.add_products` for these blocks on this CPU."""
    if variant_count < _MIN_VARIANTS or not is_compiled_with("avx512vnni"):
        return False
    missing_rates = [
        _count_missing_calls(words) / words.shape[1] / variant_count for words in (row_words, column_words)
    ]
    return bool(np.mean(missing_rates) <= _MAX_MISSING_RATE)


@kernel
def _pack_steps(
    variant_codes: np.ndarray,
    term_variants: np.ndarray,
    tables: np.ndarray,
    vectors: tuple[int, int],
    strides: tuple[int, int],
    out: np.ndarray,
) -> None:
    """Fill `out` with the steps of the vectors of samples in range(*vectors), with `tables` as in `pack_step`.

    `strides` has the distances in `out` between steps and between groups of 8 samples.
    """
    step_stride, half_stride = strides
    for step in range(len(term_variants) // TERMS_PER_STEP):
        first = np.uint64(term_variants[TERMS_PER_STEP * step])
        second = np.uint64(term_variants[TERMS_PER_STEP * step + 1])
        third = np.uint64(term_variants[TERMS_PER_STEP * step + 2])
        fourth = np.uint64(term_variants[TERMS_PER_STEP * step + 3])
        for vector in range(vectors[0], vectors[1]):
            index = np.uint64(vector)
            pack_step(
                (
                    variant_codes[first, index],
                    variant_codes[second, index],
                    variant_codes[third, index],
                    variant_codes[fourth, index],
                ),
                (tables, 4 * TERMS_PER_STEP * step),
                (out, step * step_stride + 2 * (vector - vectors[0]) * half_stride),
                half_stride,
            )


@kernel
def _set_row_missing_terms(
    missing_calls: tuple[np.ndarray, np.ndarray],
    first_row: int,
    column_codes: np.ndarray,
    vectors: tuple[int, int],
    missing_tables: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Set the panel `sums` to w c M_r t_c, for 16 rows from `first_row` and the vectors of columns range(*vectors)."""
    starts, variant_indices = missing_calls
    for index in range(starts[min(first_row, len(starts) - 1)], starts[min(first_row + LANES, len(starts) - 1)]):
        for vector in range(vectors[0], vectors[1] + LANES - 1, LANES):  # a cache line at a time
            prefetch(column_codes, variant_indices[index] * column_codes.shape[1] + vector)
    for vector in range(vectors[0], vectors[1], 4):  # `variant_codes` is padded to four vectors
        offset = (vector - vectors[0]) * _SQUARE
        for lane in range(LANES):
            first = second = third = fourth = splat(0.0)
            row = min(first_row + lane, len(starts) - 2)
            for index in range(starts[row], starts[row + 1]):
                variant = np.uint64(variant_indices[np.uint64(index)])
                first = first + decode_codes(column_codes[variant, np.uint64(vector)], missing_tables, variant)
                second = second + decode_codes(column_codes[variant, np.uint64(vector + 1)], missing_tables, variant)
                third = third + decode_codes(column_codes[variant, np.uint64(vector + 2)], missing_tables, variant)
                fourth = fourth + decode_codes(column_codes[variant, np.uint64(vector + 3)], missing_tables, variant)
            store(sums, offset + lane * LANES, first)
            store(sums, offset + _SQUARE + lane * LANES, second)
            store(sums, offset + 2 * _SQUARE + lane * LANES, third)
            store(sums, offset + 3 * _SQUARE + lane * LANES, fourth)
        for square in range(4):
            transpose_square(sums, offset + square * _SQUARE)


@kernel
def _add_column_missing_terms(
    missing_calls: tuple[np.ndarray, np.ndarray],
    start: int,
    stop: int,
    row_codes: np.ndarray,
    missing_tables: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add w c t_r M_c to the three panels `sums`, for the columns range(start, stop) and one group's `row_codes`."""
    starts, variant_indices = missing_calls
    for column in range(start, stop):
        offset = (column - start) * LANES
        first = load(sums, offset)
        second = load(sums, offset + sums.shape[1])
        third = load(sums, offset + 2 * sums.shape[1])
        for index in range(starts[column], starts[column + 1]):
            variant = np.uint64(variant_indices[np.uint64(index)])
            first = first + decode_codes(row_codes[variant, 0], missing_tables, variant)
            second = second + decode_codes(row_codes[variant, 1], missing_tables, variant)
            third = third + decode_codes(row_codes[variant, 2], missing_tables, variant)
        store(sums, offset, first)
        store(sums, offset + sums.shape[1], second)
        store(sums, offset + 2 * sums.shape[1], third)


@kernel
def _add_products(
    codes: tuple[np.ndarray, np.ndarray],
    missing_calls: tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    byte_tables: np.ndarray,
    sample_terms: tuple[np.ndarray, np.ndarray],
    steps: tuple[np.ndarray, np.ndarray],
    terms: WeightTerms,
    missing_tables: np.ndarray,
    diagonal_offset: int,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the three lines of the module's formula to `out`. The first five parameters are (of rows, of columns).

    The rows' codes are (groups of rows, variants, 3). `steps` and `sums` are workspaces.
    """
    row_codes, column_codes = codes
    row_steps, column_steps = steps
    row_terms, column_terms = sample_terms
    term_variants, _, _, scales, step_offsets, _ = terms
    group_stride = GROUP_COLUMNS * step_offsets[-1]
    for start in range(0, len(column_terms), _STRIP_COLUMNS):
        strip_stop = min(start + _STRIP_COLUMNS, len(column_terms))
        vectors = start // LANES, -(-strip_stop // LANES)
        _pack_steps(column_codes, term_variants, byte_tables[1], vectors, (GROUP_COLUMNS, group_stride), column_steps)
        for row_group in range(max(0, start - diagonal_offset) // _GROUP_ROWS, len(row_codes)):
            first_row = row_group * _GROUP_ROWS
            stop = min(strip_stop, first_row + _GROUP_ROWS + diagonal_offset)
            group_codes = row_codes[row_group]
            row_strides = _GROUP_ROWS, LANES // 2
            _pack_steps(group_codes, term_variants, byte_tables[0], (0, len(sums)), row_strides, row_steps)
            for index in range(GROUP_VECTORS):
                vectors = start // LANES, -(-stop // LANES)
                panel_start = first_row + index * LANES
                _set_row_missing_terms(
                    missing_calls[0], panel_start, column_codes, vectors, missing_tables, sums[index]
                )
            _add_column_missing_terms(missing_calls[1], start, stop, group_codes, missing_tables, sums)
            for column in range(start, stop, GROUP_COLUMNS):
                column_offset = (column - start) // GROUP_COLUMNS * group_stride
                for group in range(len(scales)):
                    step = step_offsets[np.uint64(group)]
                    multiply_steps(
                        (row_steps, step * _GROUP_ROWS),
                        (column_steps, column_offset + step * GROUP_COLUMNS),
                        step_offsets[np.uint64(group + 1)] - step,
                        scales[np.uint64(group)],
                        (sums, (column - start) * LANES),
                        sums.shape[1],
                    )
                for index in range(min(GROUP_VECTORS, len(out) - first_row // LANES)):
                    panel = first_row // LANES + index
                    for sample in range(column, min(column + GROUP_COLUMNS, stop)):
                        total = load(sums, index * sums.shape[1] + (sample - start) * LANES)
                        total = total + load(row_terms, panel * LANES) + splat(column_terms[np.uint64(sample)])
                        add_to_float64(out, panel * out.shape[1] + sample * LANES, total)


def _build_byte_tables(terms: WeightTerms, copies: np.ndarray) -> np.ndarray:
    """Return the tables of `pack_step` for the rows and for the columns, given x for each code: `copies`."""
    term_copies = copies[terms.variant_indices]
    values = np.stack([term_copies * terms.first_factors[:, None], (term_copies - 1) * terms.second_factors[:, None]])
    shifts = 8 * (np.arange(len(term_copies)) % TERMS_PER_STEP)
    return ((values & 255) << shifts[:, None]).astype(np.uint32)


def _sum_sample_terms(words: np.ndarray, code_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each sample's sum of `weights` (variants,) times its `code_values` (variants, 4), as float64."""
    padded_values = np.zeros((lookup.VARIANTS_PER_WORD * len(words), 4), np.float32)
    padded_values[: len(code_values)] = code_values
    sums = np.zeros((words.shape[1], 1))
    lookup.add_product(words, padded_values, weights.astype(np.float32)[:, None].copy(), sums)
    return sums[:, 0]


def _group_row_codes(row_words: np.ndarray) -> np.ndarray:
    """Return the `variant_codes` of each group of rows: uint32 (groups, padded variants, GROUP_VECTORS)."""
    vector_count = -(-row_words.shape[1] // _GROUP_ROWS) * GROUP_VECTORS
    variant_codes = transpose_to_variant_rows(row_words).view(np.uint32)[:, :vector_count]
    variant_codes = np.pad(variant_codes, ((0, 0), (0, vector_count - variant_codes.shape[1])))
    groups = variant_codes.view(f"V{4 * GROUP_VECTORS}")
    return groups.T.copy().view(np.uint32).reshape(-1, len(variant_codes), GROUP_VECTORS)


def add_products(
    row_words: np.ndarray,
    column_words: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    diagonal_offset: int,
    out: np.ndarray,
) -> None:
    """Act as `relationship.add_products`, for z = (copies of ALT - `center`) * `scale`."""
    weights = scale**2
    tolerances = np.maximum(
        np.minimum(_RELATIVE_TOLERANCE * weights, _MAX_TOLERANCE), _MIN_RELATIVE_TOLERANCE * weights
    )
    terms = factorize_weights(weights, tolerances)
    is_flipped = center > 1
    copies = np.where(is_flipped[:, None], [2, 1, 0, 0], [0, 1, 2, 0])
    minor_center = np.where(is_flipped, 2 - center, center)
    centered_copies = copies - minor_center[:, None]
    weighted_center = terms.weights * minor_center
    missing_tables = weighted_center[:, None] * (centered_copies + np.outer(minor_center, [0, 0, 0, 0.5]))
    row_terms = _sum_sample_terms(row_words, centered_copies, terms.weights - weighted_center)
    row_terms = np.pad(row_terms + (weighted_center * (1 - minor_center)).sum(), (0, -len(row_terms) % LANES))
    column_terms = _sum_sample_terms(column_words, centered_copies, -weighted_center)
    strip_length = min(_STRIP_COLUMNS, -(-len(column_terms) // (4 * LANES)) * 4 * LANES)
    row_steps, column_steps = (
        allocate_aligned_zeros(sample_count * terms.step_offsets[-1]).view(np.uint32)
        for sample_count in (_GROUP_ROWS, strip_length)
    )
    _add_products(
        (_group_row_codes(row_words), transpose_to_variant_rows(column_words).view(np.uint32)),
        (list_missing_calls(row_words), list_missing_calls(column_words)),
        _build_byte_tables(terms, copies),
        (row_terms.astype(np.float32), column_terms.astype(np.float32)),
        (row_steps, column_steps),
        terms,
        missing_tables.astype(np.float32),
        diagonal_offset,
        allocate_aligned_zeros(GROUP_VECTORS, (strip_length + 1) * LANES),
        out,
    )
