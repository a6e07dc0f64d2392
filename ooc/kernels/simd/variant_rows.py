"""Genotypes with one row per variant, and the vector loops over the samples of a row.

rows    : uint32 with 16 calls each, or uint16 dosages. Samples are padded to whole segments of 256.
scaling : float32 (variants, 2), slope and offset such that z = slope * code + offset, or 0 for a missing call.

A segment of calls is one vector of 16 uint32. Bits 2k and 2k + 1 of lane l hold its sample 16k + l, so one shift
and one table lookup give z for 16 consecutive samples.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc.kernels.blocks import Block, CallBlock, as_float32
from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.encoding.row_transposition import transpose_calls
from ooc.kernels.products.lookup import MISSING_CODE
from ooc.kernels.simd.targets import emit_call, emit_prefetch, has_cpu_feature
from ooc.kernels.simd.vectors import LANES, VECTOR_IR_TYPE, emit_lookup, intrinsic, vector_type

SAMPLES_PER_SEGMENT = LANES * LANES
_ACCUMULATOR_COUNT = 4  # independent sums, which hide the latency of the additions
_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)


def pad_sample_count(sample_count: int) -> int:
    """Round `sample_count` up to whole segments."""
    return -(-sample_count // SAMPLES_PER_SEGMENT) * SAMPLES_PER_SEGMENT


def allocate_rows(block_type: type[Block], variant_count: int, sample_count: int) -> np.ndarray:
    """Allocate uninitialized `rows` for genotypes of `block_type`."""
    if issubclass(block_type, CallBlock):
        return np.empty((variant_count, pad_sample_count(sample_count) // LANES), np.uint32)
    return np.empty((variant_count, pad_sample_count(sample_count)), np.uint16)


def fill_rows(block: Block, variant_indices: np.ndarray, rows: np.ndarray) -> None:
    """Fill `rows` with the unscaled genotypes of `block` at the ascending `variant_indices`, padded with 0."""
    if isinstance(block, CallBlock):
        transpose_calls(block.data, variant_indices, rows)
    else:
        rows[:, : block.n_samples] = block.data[variant_indices]
        rows[:, block.n_samples :] = 0


def compute_row_scaling(rows: np.ndarray, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the `scaling` for the data type of `rows`, such that z = (copies of ALT - `center`) * `scale`."""
    units_per_copy = 1 if rows.dtype == np.uint32 else DOSAGE_ONE
    return as_float32(np.column_stack([scale / units_per_copy, -center * scale]))


def pack_excluded_samples(is_included: np.ndarray) -> np.ndarray:
    """Return a row of calls that is missing for the padding and wherever `is_included` (samples,) is False, else 0."""
    codes = np.full(pad_sample_count(len(is_included)), MISSING_CODE, np.uint32)
    codes[: len(is_included)] *= ~is_included
    shifts = np.arange(0, 2 * LANES, 2, dtype=np.uint32)[:, None]
    return np.bitwise_or.reduce(codes.reshape(-1, LANES, LANES) << shifts, axis=1).ravel()


class _SegmentEmitter:
    """Emits the code for one segment, for an intrinsic whose arguments start with (rows, start, stop)."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context = context
        self._builder = builder
        self._types = signature.args
        self._arguments = arguments
        self._has_calls = signature.args[0].dtype == types.uint32
        self._first_sample: Any = None

    def iterate_segments(self) -> Iterator[None]:
        """Yield once, while the builder is in the body of a loop over the segments from `start` to `stop`."""
        start, stop = self._arguments[1:3]
        with cgutils.for_range_slice(self._builder, start, stop, start.type(SAMPLES_PER_SEGMENT)) as (sample, _):
            self._first_sample = sample
            yield

    def _get_array(self, argument_index: int) -> Any:
        return self._context.make_array(self._types[argument_index])(
            self._context, self._builder, self._arguments[argument_index]
        )

    def get_pointer(self, argument_index: int, vector_index: int, ir_type: Any, row: Any = None) -> Any:
        """Emit a pointer to the segment's vector `vector_index` in an array argument, or in its `row`."""
        builder = self._builder
        array = self._get_array(argument_index)
        offset = builder.add(self._first_sample, self._first_sample.type(vector_index * LANES))
        if self._types[argument_index].dtype == types.uint32:
            offset = builder.lshr(offset, offset.type(4))
        if row is not None:
            offset = builder.add(offset, builder.mul(row, builder.extract_value(array.shape, 1)))
        return builder.bitcast(builder.gep(array.data, [offset]), ir_type.as_pointer())

    def load_vector(self, argument_index: int, vector_index: int) -> Any:
        return self._builder.load(self.get_pointer(argument_index, vector_index, VECTOR_IR_TYPE), align=4)

    def prefetch_row(self, row: Any) -> None:
        for vector_index in range(0, LANES, LANES if self._has_calls else 2):  # one for each cache line
            emit_prefetch(self._builder, self.get_pointer(0, vector_index, ir.IntType(8), row), cache_level=2)

    def iterate_z(self, variant: Any, excluded_index: int | None = None) -> Iterator[Any]:
        """Yield the 16 vectors of z for `variant` = (row, slope, offset).

        Argument `excluded_index` is from `pack_excluded_samples`, and applies to calls only.
        """
        builder = self._builder
        row, slope, offset = cgutils.unpack_tuple(builder, variant, 3)

        def emit_z(codes: Any, missing_code: int = MISSING_CODE) -> Any:
            values = builder.fadd(builder.fmul(builder.sitofp(codes, VECTOR_IR_TYPE), slope), offset)
            is_missing = builder.icmp_signed("==", codes, _INT32_VECTOR([missing_code] * LANES))
            return builder.select(is_missing, VECTOR_IR_TYPE(None), values)

        if not self._has_calls:
            for vector_index in range(LANES):
                pointer = self.get_pointer(0, vector_index, ir.VectorType(ir.IntType(16), LANES), row)
                yield emit_z(builder.zext(builder.load(pointer, align=2), _INT32_VECTOR), DOSAGE_MISSING)
            return
        words = builder.load(self.get_pointer(0, 0, _INT32_VECTOR, row), align=4)
        if excluded_index is not None:
            words = builder.or_(words, builder.load(self.get_pointer(excluded_index, 0, _INT32_VECTOR), align=4))
        has_avx512 = has_cpu_feature(self._context, "avx512f")
        for vector_index in range(LANES):
            if has_avx512 and vector_index % 2:  # a lookup by four bits reuses the shift of the previous vector
                table = emit_z(_INT32_VECTOR([index >> 2 for index in range(LANES)]))
                indices = builder.lshr(words, _INT32_VECTOR([2 * vector_index - 2] * LANES))
                yield emit_call(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR_IR_TYPE, table, indices)
            else:
                codes = builder.lshr(words, _INT32_VECTOR([2 * vector_index] * LANES))
                yield emit_lookup(self._context, builder, emit_z, codes)


@intrinsic
def subtract_row(_: Any, rows: Any, start: Any, stop: Any, residuals: Any, variant: Any) -> Any:
    """Subtract z of `variant` = (row, slope, offset) from residuals[start:stop]. Slope and offset are vectors."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = _SegmentEmitter(context, builder, signature, arguments)
        for _ in emitter.iterate_segments():
            for vector_index, z in enumerate(emitter.iterate_z(arguments[4])):
                difference = builder.fsub(emitter.load_vector(3, vector_index), z)
                builder.store(difference, emitter.get_pointer(3, vector_index, VECTOR_IR_TYPE), align=4)

    return types.void(rows, types.int64, types.int64, residuals, variant), emit_code


@intrinsic
def sum_row_products(
    _: Any, rows: Any, start: Any, stop: Any, residuals: Any, weighting: Any, variant: Any, update: Any, next_row: Any
) -> Any:
    """Return a vector whose lanes add up to the weighted sum of z * residuals from sample `start` to `stop`.

    residuals : float32 (padded samples,), or None for the sum of z * z.
    weighting : float32 sample weights or, for calls, the result of `pack_excluded_samples` for weights of 0 and 1.
    variant   : (row, slope, offset) of z.
    update    : None, or a variant that is first subtracted from `residuals`, as by `subtract_row`.
    next_row  : is prefetched.
    """
    has_sample_weights = weighting.dtype == types.float32

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter = _SegmentEmitter(context, builder, signature, arguments)
        sums = [cgutils.alloca_once_value(builder, VECTOR_IR_TYPE(None)) for _ in range(_ACCUMULATOR_COUNT)]
        for _ in emitter.iterate_segments():
            emitter.prefetch_row(arguments[7])
            changes = emitter.iterate_z(arguments[6])
            for vector_index, z in enumerate(emitter.iterate_z(arguments[5], None if has_sample_weights else 4)):
                factor = z if residuals == types.none else emitter.load_vector(3, vector_index)
                if update != types.none:
                    factor = builder.fsub(factor, next(changes))
                    builder.store(factor, emitter.get_pointer(3, vector_index, VECTOR_IR_TYPE), align=4)
                if has_sample_weights:
                    factor = builder.fmul(factor, emitter.load_vector(4, vector_index))
                total = sums[vector_index % _ACCUMULATOR_COUNT]
                builder.store(builder.fadd(builder.load(total), builder.fmul(z, factor)), total)
        return functools.reduce(builder.fadd, map(builder.load, sums))

    return vector_type(rows, types.int64, types.int64, residuals, weighting, variant, update, types.int64), emit_code
