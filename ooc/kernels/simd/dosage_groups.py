"""The intrinsics of `products.dosage_tiles`: loads of dosages, and a register-blocked matrix product.

A quad is four consecutive samples. An interleaved quad is four vectors that hold 16 columns for the samples of a quad,
with element 4 * column + sample. One broadcast of a quad's dosages then serves four multiply-adds, so the product is
bound by arithmetic instead of loads, and costs in proportion to its columns, four at a time.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc.kernels.encoding.dosages import DOSAGE_MISSING
from ooc.kernels.simd.targets import (
    emit_element_pointer,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_shuffle,
    emit_store,
    has_cpu_feature,
)
from ooc.kernels.simd.vectors import LANES, VECTOR_IR_TYPE, intrinsic, vector_type

QUAD = 4
QUAD_FLOATS = QUAD * LANES  # in an interleaved quad
GROUP_ROWS = 6  # interleaved quads that `multiply_group` computes
_MISSING_FLOAT_BITS = int(np.float32(DOSAGE_MISSING).view(np.int32))
_DOSAGE_VECTOR = ir.VectorType(ir.IntType(16), LANES)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_INTERLEAVED_QUAD = ir.VectorType(ir.FloatType(), QUAD_FLOATS)


@intrinsic
def load_centered(_: Any, dosages: Any, offset: Any, center: Any) -> Any:
    """Load the 16 `dosages` at `offset` less the vector `center`, with 0 for a missing call."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        codes = emit_load(builder, emit_element_pointer(context, builder, dosages, *arguments[:2]), _DOSAGE_VECTOR)
        values = builder.sitofp(builder.zext(codes, _INT32_VECTOR), VECTOR_IR_TYPE)
        # LLVM would narrow a comparison of the codes to 16 bits, and AVX2 would have to widen its mask again.
        bits = builder.bitcast(values, _INT32_VECTOR)
        is_missing = builder.icmp_signed("==", bits, _INT32_VECTOR([_MISSING_FLOAT_BITS] * LANES))
        return builder.select(is_missing, VECTOR_IR_TYPE(None), builder.fsub(values, arguments[2]))

    return vector_type(dosages, types.int64, vector_type), emit_code


@intrinsic
def load_missing_bits(_: Any, dosages: Any, offset: Any) -> Any:
    """Return a bit for each of the 16 `dosages` at `offset`, which is set for a missing call."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = emit_load(builder, emit_element_pointer(context, builder, dosages, *arguments), _DOSAGE_VECTOR)
        is_missing = builder.icmp_unsigned("==", values, _DOSAGE_VECTOR([DOSAGE_MISSING] * LANES))
        return builder.zext(builder.bitcast(is_missing, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(dosages, types.int64), emit_code


def _define_quad_permutation(array: Any, source_lanes: list[int]) -> tuple[Any, Any]:
    """Return the signature and code generator of an intrinsic that permutes the 64 floats at array[offset]."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_element_pointer(context, builder, array, *arguments)
        emit_store(
            builder, emit_shuffle(builder, emit_load(builder, pointer, _INTERLEAVED_QUAD), source_lanes), pointer
        )

    return types.void(array, types.int64), emit_code


@intrinsic
def interleave_quad(_: Any, array: Any, offset: Any) -> Any:
    """Interleave the four vectors at `offset` of `array`, one for each sample of a quad, in place."""
    return _define_quad_permutation(array, [LANES * (lane % QUAD) + lane // QUAD for lane in range(QUAD_FLOATS)])


@intrinsic
def deinterleave_quad(_: Any, array: Any, offset: Any) -> Any:
    """Invert `interleave_quad`."""
    return _define_quad_permutation(array, [QUAD * (lane % LANES) + lane // LANES for lane in range(QUAD_FLOATS)])


@intrinsic
def multiply_group(
    _: Any, tile: Any, strides: Any, panel: Any, step_count: Any, vector_count: Any, out: Any, prefetch: Any
) -> Any:
    """Add to GROUP_ROWS interleaved quads of `out` the sum over k < `step_count` of quad [row, k] times panel[k].

    tile, panel, out : pairs (array, offset). The panel has an interleaved quad for each k.
    strides          : the distances in the tile between rows and between values of k.
    vector_count     : the number of vectors in use in each interleaved quad, from 1 to 4.
    prefetch         : (dosages, offset, offsets, first). Step k prefetches dosages[offset + offsets[first + k]], so
                       that memory and arithmetic overlap.

    The sums stay in registers: AVX-512 holds all of them, and narrower instruction sets one vector of each row.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def emit_start(argument_index: int, item_index: int = 0) -> Any:
            array, offset = cgutils.unpack_tuple(builder, arguments[argument_index])[item_index : item_index + 2]
            return emit_element_pointer(context, builder, signature.args[argument_index][item_index], array, offset)

        int64 = ir.IntType(64)
        tile_start = emit_start(0)
        row_stride, step_stride = cgutils.unpack_tuple(builder, arguments[1])
        panel_vectors = builder.bitcast(emit_start(2), VECTOR_IR_TYPE.as_pointer())
        out_vectors = builder.bitcast(emit_start(5), VECTOR_IR_TYPE.as_pointer())
        prefetch_start = emit_start(6)
        prefetch_offsets = emit_start(6, 2)

        def emit_loop(vector_indices: range) -> None:
            """Emit the product for the vectors `vector_indices` of each interleaved quad."""
            targets = {
                (row, index): builder.gep(out_vectors, [int64(QUAD * row + index)])
                for row in range(GROUP_ROWS)
                for index in vector_indices
            }
            sums = {
                key: cgutils.alloca_once_value(builder, builder.load(target, align=4))
                for key, target in targets.items()
            }
            with cgutils.for_range(builder, arguments[3]) as loop:
                if not vector_indices.start:
                    offset = builder.load(builder.gep(prefetch_offsets, [loop.index]))
                    emit_prefetch(builder, builder.gep(prefetch_start, [offset]), cache_level=2)
                step_vectors = builder.gep(panel_vectors, [builder.mul(loop.index, int64(QUAD))])
                vectors = {i: builder.load(builder.gep(step_vectors, [int64(i)]), align=4) for i in vector_indices}
                step_start = builder.gep(tile_start, [builder.mul(loop.index, step_stride)])
                for row in range(GROUP_ROWS):
                    pointer = builder.gep(step_start, [builder.mul(int64(row), row_stride)])
                    quad = emit_load(builder, pointer, ir.VectorType(ir.FloatType(), QUAD))
                    quad = emit_shuffle(builder, quad, [lane % QUAD for lane in range(LANES)])
                    for index, vector in vectors.items():
                        total = sums[row, index]
                        builder.store(emit_multiply_add(builder, quad, vector, builder.load(total)), total)
            for key, target in targets.items():
                builder.store(builder.load(sums[key]), target, align=4)

        for count in range(1, QUAD + 1):
            if has_cpu_feature(context, "avx512f"):
                with builder.if_then(builder.icmp_signed("==", arguments[4], int64(count))):
                    emit_loop(range(count))
            else:
                with builder.if_then(builder.icmp_signed(">=", arguments[4], int64(count))):
                    emit_loop(range(count - 1, count))

    index = types.int64
    return types.void(tile, types.UniTuple(index, 2), panel, index, index, out, prefetch), emit_code
