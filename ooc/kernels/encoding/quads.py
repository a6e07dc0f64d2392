"""Intrinsics on quads: four uint16 lanes in a uint64, the first in the lowest bits. Offsets are not bounds-checked."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc.kernels.simd.targets import emit_call, has_cpu_feature
from ooc.kernels.simd.vectors import intrinsic

_WORD = ir.IntType(64)


def _emit_word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a pointer to a word, for `arguments` that start with (array, byte_offset)."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(builder.bitcast(data, cgutils.voidptr_t), [arguments[1]]), _WORD.as_pointer())


@intrinsic
def load_word(_: Any, array: Any, byte_offset: Any) -> Any:
    """Load the unaligned uint64 at `byte_offset` of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_word_pointer(context, builder, signature, arguments), align=1)

    return types.uint64(array, types.int64), emit_code


@intrinsic
def store_word(_: Any, array: Any, byte_offset: Any, word: Any) -> Any:
    """Store the uint64 `word` at the unaligned `byte_offset` of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_word_pointer(context, builder, signature, arguments), align=1)

    return types.void(array, types.int64, types.uint64), emit_code


def _define_lane_move(is_expansion: bool) -> tuple[Any, Any]:
    """Return the signature and code generator of `expand_lanes` or `compress_lanes`: one instruction with BMI2."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        quad, mask = arguments
        if has_cpu_feature(context, "bmi2"):
            name = f"llvm.x86.bmi.{'pdep' if is_expansion else 'pext'}.64"
            return emit_call(builder, name, _WORD, quad, mask)
        result = packed_shift = _WORD(0)
        for lane_shift in map(_WORD, range(0, 64, 16)):
            lane_mask = builder.and_(builder.lshr(mask, lane_shift), _WORD(0xFFFF))
            source_shift, target_shift = (packed_shift, lane_shift) if is_expansion else (lane_shift, packed_shift)
            lane = builder.and_(builder.lshr(quad, source_shift), lane_mask)
            result = builder.or_(result, builder.shl(lane, target_shift))
            packed_shift = builder.add(packed_shift, builder.and_(lane_mask, _WORD(16)))
        return result

    return types.uint64(types.uint64, types.uint64), emit_code


@intrinsic
def expand_lanes(_: Any, quad: Any, mask: Any) -> Any:
    """Move the first lanes of `quad` to the lanes that are all ones in `mask`. The other lanes are 0."""
    return _define_lane_move(is_expansion=True)


@intrinsic
def compress_lanes(_: Any, quad: Any, mask: Any) -> Any:
    """Move the lanes of `quad` that are all ones in `mask` to the first lanes. The other lanes are 0."""
    return _define_lane_move(is_expansion=False)
