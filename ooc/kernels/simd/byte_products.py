"""The intrinsics of `products.byte_gram`. They are fast with AVX-512 VNNI, and correct on any CPU.

`codes` is a uint32 with one variant's two-bit calls for 16 samples. A vector of steps has four bytes for each of 16
samples: the values of four terms, whose products one instruction sums.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc.kernels.simd.targets import (
    emit_call,
    emit_element_pointer,
    emit_load,
    emit_multiply_add,
    emit_pair_pointer,
    emit_prefetch,
    emit_shuffle,
    emit_store,
    has_cpu_feature,
)
from ooc.kernels.simd.vectors import LANES, VECTOR_IR_TYPE, emit_splat, intrinsic, vector_type

GROUP_VECTORS = 3  # of row samples, in the sums of `multiply_steps`
GROUP_COLUMNS = 8
_PREFETCH_STEPS = 48  # for the columns, which stream from the L3 cache
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_INT32_VECTOR = ir.VectorType(_INT32, LANES)


def _emit_decode(context: Any, builder: Any, codes: Any, table_pointer: Any) -> Any:
    """Emit the vector of the entries for `codes` in the table of four 32-bit values at `table_pointer`."""
    table = emit_load(builder, table_pointer, ir.VectorType(ir.FloatType(), 4))
    indices = builder.lshr(emit_splat(builder, codes), _INT32_VECTOR(list(range(0, 2 * LANES, 2))))
    if has_cpu_feature(context, "avx512f"):
        tables = emit_shuffle(builder, table, [lane % 4 for lane in range(LANES)])
        return emit_call(builder, "llvm.x86.avx512.vpermilvar.ps.512", VECTOR_IR_TYPE, tables, indices)
    indices = builder.and_(indices, _INT32_VECTOR([3] * LANES))
    values = VECTOR_IR_TYPE(None)
    for code in range(4):
        is_code = builder.icmp_unsigned("==", indices, _INT32_VECTOR([code] * LANES))
        values = builder.select(is_code, emit_shuffle(builder, table, [code] * LANES), values)
    return values


@intrinsic
def decode_codes(_: Any, codes: Any, tables: Any, table_index: Any) -> Any:
    """Return the vector of tables[table_index, code] for each of `codes`. `tables` is float32 (any, 4)."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_element_pointer(context, builder, tables, arguments[1], builder.mul(arguments[2], _INT64(4)))
        return _emit_decode(context, builder, arguments[0], pointer)

    return vector_type(types.uint32, tables, types.int64), emit_code


@intrinsic
def pack_step(_: Any, step_codes: Any, tables: Any, out: Any, half_stride: Any) -> Any:
    """Store a vector of steps, whose two halves are `half_stride` elements apart, at `out`.

    step_codes  : the `codes` of four terms.
    tables, out : pairs (uint32 array, offset). Each term has a table of four values, which are 0 outside its byte.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table_start = emit_pair_pointer(context, builder, tables, arguments[1])
        out_start = emit_pair_pointer(context, builder, out, arguments[2])
        steps = _INT32_VECTOR(None)
        for term, codes in enumerate(cgutils.unpack_tuple(builder, arguments[0])):
            values = _emit_decode(context, builder, codes, builder.gep(table_start, [_INT64(4 * term)]))
            steps = builder.or_(steps, builder.bitcast(values, _INT32_VECTOR))
        emit_store(builder, emit_shuffle(builder, steps, range(LANES // 2)), out_start)
        second_half = emit_shuffle(builder, steps, range(LANES // 2, LANES))
        emit_store(builder, second_half, builder.gep(out_start, [arguments[3]]))

    return types.void(types.UniTuple(types.uint32, 4), tables, out, types.int64), emit_code


def _emit_dot_product(context: Any, builder: Any, total: Any, unsigned_steps: Any, signed_steps: Any) -> Any:
    """Emit `total` plus, in each lane, the sum of the products of four unsigned and four signed bytes."""
    if has_cpu_feature(context, "avx512vnni"):
        operands = (
            builder.bitcast(steps, ir.VectorType(ir.IntType(8), 64)) for steps in (unsigned_steps, signed_steps)
        )
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", _INT32_VECTOR, total, *operands)
    top_byte_shift = _INT32_VECTOR([24] * LANES)
    for shift in (_INT32_VECTOR([bit_count] * LANES) for bit_count in range(0, 32, 8)):
        unsigned = builder.lshr(builder.shl(unsigned_steps, shift), top_byte_shift)
        signed = builder.ashr(builder.shl(signed_steps, shift), top_byte_shift)
        total = builder.add(total, builder.mul(unsigned, signed))
    return total


@intrinsic
def multiply_steps(_: Any, rows: Any, columns: Any, step_count: Any, scale: Any, sums: Any, sum_stride: Any) -> Any:
    """Add `scale` times the integer product of `step_count` steps of 48 rows and 8 columns to `sums`.

    rows    : (uint32 array, offset), unsigned bytes indexed [step, row, term].
    columns : (uint32 array, offset), signed bytes indexed [step, column, term].
    sums    : (float32 array, offset), indexed [row // 16 * sum_stride + 16 * column + row % 16].
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_start, column_start, sum_start = (
            emit_pair_pointer(context, builder, signature.args[index], arguments[index]) for index in (0, 1, 4)
        )
        totals = [
            [cgutils.alloca_once_value(builder, _INT32_VECTOR(None)) for _ in range(GROUP_COLUMNS)]
            for _ in range(GROUP_VECTORS)
        ]
        with cgutils.for_range(builder, arguments[2]) as loop:
            step_rows = builder.gep(row_start, [builder.mul(loop.index, _INT64(GROUP_VECTORS * LANES))])
            step_columns = builder.gep(column_start, [builder.mul(loop.index, _INT64(GROUP_COLUMNS))])
            emit_prefetch(builder, builder.gep(step_columns, [_INT64(_PREFETCH_STEPS * GROUP_COLUMNS)]), cache_level=1)
            row_vectors = [
                emit_load(builder, builder.gep(step_rows, [_INT64(index * LANES)]), _INT32_VECTOR)
                for index in range(GROUP_VECTORS)
            ]
            for column in range(GROUP_COLUMNS):
                column_vector = emit_splat(builder, builder.load(builder.gep(step_columns, [_INT64(column)])))
                for row_vector, row_totals in zip(row_vectors, totals, strict=True):
                    total = builder.load(row_totals[column])
                    total = _emit_dot_product(context, builder, total, row_vector, column_vector)
                    builder.store(total, row_totals[column])
        scales = emit_splat(builder, arguments[3])
        for index, row_totals in enumerate(totals):
            row_sums = builder.gep(sum_start, [builder.mul(arguments[5], _INT64(index))])
            for column, total in enumerate(row_totals):
                target = builder.gep(row_sums, [_INT64(column * LANES)])
                product = builder.sitofp(builder.load(total), VECTOR_IR_TYPE)
                previous = emit_load(builder, target, VECTOR_IR_TYPE)
                emit_store(builder, emit_multiply_add(builder, product, scales, previous), target)

    return types.void(rows, columns, types.int64, types.float32, sums, types.int64), emit_code


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch element `offset` of `array` into the L2 cache."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, emit_element_pointer(context, builder, array, *arguments), cache_level=2)

    return types.void(array, types.int64), emit_code


@intrinsic
def transpose_square(_: Any, array: Any, offset: Any) -> Any:
    """Transpose the 16 vectors at `offset` of the float32 `array`, in place."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = emit_element_pointer(context, builder, array, *arguments)
        pointers = [builder.gep(start, [_INT64(index * LANES)]) for index in range(LANES)]
        vectors = [emit_load(builder, pointer, VECTOR_IR_TYPE) for pointer in pointers]
        zipped_lanes = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        for _ in range(4):  # each perfect shuffle rotates the 8 bits of (vector, lane) by one
            vectors = [
                emit_shuffle(builder, vectors[index], lanes, vectors[index + LANES // 2])
                for index in range(LANES // 2)
                for lanes in (zipped_lanes[:LANES], zipped_lanes[LANES:])
            ]
        for vector, pointer in zip(vectors, pointers, strict=True):
            emit_store(builder, vector, pointer)

    return types.void(array, types.int64), emit_code
