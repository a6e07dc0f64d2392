"""The distances of `king.add_distances` by counting bits, which is faster where the CPU has a vector popcount.

The distance is 1 where exactly one call is heterozygous, and 4 between opposite homozygotes. `planes` is uint32
(groups of samples, words, 3, samples in a group): a bit per variant for the calls with 1, 0 and 2 copies of ALT.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc.kernels.jit import kernel
from ooc.kernels.simd.targets import emit_call, emit_load, emit_pair_pointer, emit_store
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros, emit_splat, intrinsic

_PLANE_COUNT = 3
_GROUP_ROWS = 2 * LANES
_GROUP_COLUMNS = 4
_STRIP_COLUMNS = 256  # whose planes stay in the L2 cache
_LOW_BITS = np.uint32(0x55555555)
_INT64 = ir.IntType(64)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)


@intrinsic
def _compute_group_distances(_: Any, rows: Any, columns: Any, word_count: Any, out: Any) -> Any:
    """Set out[column, row] for one group of each. `rows`, `columns` and `out` are pairs (array, offset)."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_start, column_start, out_start = (
            emit_pair_pointer(context, builder, signature.args[index], arguments[index]) for index in (0, 1, 3)
        )
        totals = {  # of single heterozygous calls, and of opposite homozygotes
            (column, row): [cgutils.alloca_once_value(builder, _INT32_VECTOR(None)) for _ in range(2)]
            for column in range(_GROUP_COLUMNS)
            for row in range(0, _GROUP_ROWS, LANES)
        }

        def emit_plane_pointers(start: Any, word_index: Any, group_size: int, sample: int) -> list[Any]:
            word_start = builder.gep(start, [builder.mul(word_index, _INT64(_PLANE_COUNT * group_size))])
            return [builder.gep(word_start, [_INT64(plane * group_size + sample)]) for plane in range(_PLANE_COUNT)]

        with cgutils.for_range(builder, arguments[2]) as loop:
            for (column, row), pair_totals in totals.items():
                row_het, row_ref, row_alt = (
                    emit_load(builder, pointer, _INT32_VECTOR)
                    for pointer in emit_plane_pointers(row_start, loop.index, _GROUP_ROWS, row)
                )
                column_het, column_ref, column_alt = (
                    emit_splat(builder, builder.load(pointer))
                    for pointer in emit_plane_pointers(column_start, loop.index, _GROUP_COLUMNS, column)
                )
                opposite = builder.or_(builder.and_(row_ref, column_alt), builder.and_(row_alt, column_ref))
                for total, bits in zip(pair_totals, (builder.xor(row_het, column_het), opposite), strict=True):
                    counts = emit_call(builder, f"llvm.ctpop.v{LANES}i32", _INT32_VECTOR, bits)
                    builder.store(builder.add(builder.load(total), counts), total)
        for (column, row), pair_totals in totals.items():
            single_counts, opposite_counts = map(builder.load, pair_totals)
            distances = builder.add(single_counts, builder.mul(opposite_counts, _INT32_VECTOR([4] * LANES)))
            emit_store(builder, distances, builder.gep(out_start, [_INT64(column * _GROUP_ROWS + row)]))

    return types.void(rows, columns, types.int64, out), emit_code


@kernel
def _fill_planes(words: np.ndarray, start: int, planes: np.ndarray) -> None:
    """Fill `planes` from the samples of `words` from `start`, as far as there are any."""
    group_size = planes.shape[3]
    for word_index in range(len(words)):
        for group in range(len(planes)):
            first_sample = start + group * group_size
            for lane in range(min(group_size, words.shape[1] - first_sample)):
                word = words[word_index, np.uint64(first_sample + lane)]
                first_half = np.uint32(word)
                second_half = np.uint32(word >> np.uint64(32))
                low = first_half & _LOW_BITS | (second_half & _LOW_BITS) << 1
                high = first_half >> 1 & _LOW_BITS | second_half & ~_LOW_BITS
                planes[group, word_index, 0, lane] = low & ~high
                planes[group, word_index, 1, lane] = ~(low | high)
                planes[group, word_index, 2, lane] = high & ~low


@kernel
def _add_distances(
    row_words: np.ndarray,
    column_words: np.ndarray,
    diagonal_offset: int,
    row_planes: np.ndarray,
    column_planes: np.ndarray,
    out: np.ndarray,
) -> None:
    word_count, column_count = column_words.shape
    distances = np.empty((_GROUP_COLUMNS, _GROUP_ROWS), np.int32)
    _fill_planes(row_words, 0, row_planes)
    for start in range(0, column_count, _STRIP_COLUMNS):
        _fill_planes(column_words, start, column_planes)
        for first_row in range(0, row_words.shape[1], _GROUP_ROWS):
            panel, first_lane = divmod(first_row, out.shape[2])
            stop = min(start + _STRIP_COLUMNS, column_count, first_row + _GROUP_ROWS + diagonal_offset)
            for first_column in range(start, stop, _GROUP_COLUMNS):
                _compute_group_distances(
                    (row_planes, first_row * word_count * _PLANE_COUNT),
                    (column_planes, (first_column - start) * word_count * _PLANE_COUNT),
                    word_count,
                    (distances, 0),
                )
                for column in range(min(_GROUP_COLUMNS, stop - first_column)):
                    for lane in range(_GROUP_ROWS):
                        out[panel, first_column + column, np.uint64(first_lane + lane)] += distances[column, lane]


def add_distances(row_words: np.ndarray, column_words: np.ndarray, diagonal_offset: int, out: np.ndarray) -> None:
    """Act as `king.add_distances` with `include_calls`."""
    row_planes, column_planes = (
        allocate_aligned_zeros(-(-sample_count // group_size), len(row_words), _PLANE_COUNT, group_size).view(np.uint32)
        for sample_count, group_size in [(row_words.shape[1], _GROUP_ROWS), (_STRIP_COLUMNS, _GROUP_COLUMNS)]
    )
    _add_distances(row_words, column_words, diagonal_offset, row_planes, column_planes, out)
