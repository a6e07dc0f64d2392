"""Vectors of 16 float32 lanes as numba values, and a popcount.

LLVM lowers a vector to one AVX-512 register, two AVX2 registers or four NEON registers. Offsets count elements
from the start of a C-contiguous float32 array and are not bounds-checked. Intrinsics have their usual SIMD names.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

from ooc.kernels.simd.targets import emit_call, emit_shuffle, has_cpu_feature

LANES = 16
intrinsic: Callable[[Any], Any] = extending.intrinsic  # callers omit the first parameter, numba's typing context
VECTOR_IR_TYPE = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="ooc_vector")


vector_type = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_end_type: Any) -> None:
        super().__init__(manager, front_end_type, VECTOR_IR_TYPE)


def allocate_aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros of `shape`, aligned to 64 bytes so that no vector straddles two cache lines."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + LANES, np.float32)
    offset = -buffer.ctypes.data % 64 // 4
    return buffer[offset : offset + size].reshape(shape)


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any, ir_type: Any = VECTOR_IR_TYPE) -> Any:
    """Emit a pointer to `ir_type` at array[offset], for `arguments` that start with (array, offset)."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), ir_type.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector at element `offset` of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=4)

    return vector_type(array, types.int64), emit_code


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store the vector `value` at element `offset` of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, vector_type), emit_code


@intrinsic
def add_to_float64(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Add the vector `value` to the 16 elements at `offset` of the float64 `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        float64_type = ir.VectorType(ir.DoubleType(), LANES)
        pointer = _emit_pointer(context, builder, signature, arguments, float64_type)
        total = builder.fadd(builder.load(pointer, align=8), builder.fpext(arguments[2], float64_type))
        builder.store(total, pointer, align=8)

    return types.void(array, types.int64, vector_type), emit_code


def emit_splat(builder: Any, value: Any) -> Any:
    """Emit a vector with the scalar `value` in each of its LANES lanes."""
    return emit_shuffle(builder, builder.bitcast(value, ir.VectorType(value.type, 1)), [0] * LANES)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Broadcast the scalar `value` to all lanes."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, arguments[0])

    return vector_type(types.float32), emit_code


def emit_lookup(context: Any, builder: Any, emit_function: Callable[[Any], Any], codes: Any) -> Any:
    """Emit emit_function(codes & 3) for a vector of int32 `codes`.

    With AVX this is one permutation of the function's four values, which LLVM hoists out of loops.
    """
    if not has_cpu_feature(context, "avx"):
        return emit_function(builder.and_(codes, codes.type([3] * LANES)))
    if has_cpu_feature(context, "avx512f"):
        intrinsic_name = "llvm.x86.avx512.vpermilvar.ps.512"
        register_lanes = 16
    else:
        intrinsic_name = "llvm.x86.avx.vpermilvar.ps.256"
        register_lanes = 8
    table = emit_function(codes.type([0, 1, 2, 3] * (LANES // 4)))
    table = emit_shuffle(builder, table, range(register_lanes))
    registers = []
    for start in range(0, LANES, register_lanes):
        register_codes = emit_shuffle(builder, codes, range(start, start + register_lanes))
        registers.append(emit_call(builder, intrinsic_name, table.type, table, register_codes))
    return emit_shuffle(builder, registers[0], range(LANES), registers[-1])


def _overload_operator(python_operator: Any, instruction: str) -> None:
    """Make `python_operator` on two vectors compile to the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return vector_type(vector_type, vector_type), emit_code

    @overload(python_operator)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # numba compares it with the lambda
        if left == vector_type and right == vector_type:
            return lambda left, right: apply_instruction(left, right)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    """Count the set bits of the uint64 `word`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit_code
