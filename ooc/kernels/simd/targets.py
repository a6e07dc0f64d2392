"""The features of the CPU that kernels are compiled for, and LLVM IR that several intrinsics emit."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, registry

_INT32 = ir.IntType(32)


def has_cpu_feature(context: Any, feature: str) -> bool:
    """Return whether numba's `context` compiles for a CPU with the LLVM `feature`, such as "avx2"."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def is_compiled_with(feature: str) -> bool:
    """Return whether this process compiles kernels for a CPU with the LLVM `feature`."""
    return has_cpu_feature(registry.cpu_target.target_context, feature)


def emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit a pointer to element `offset` of the C-contiguous `array`."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def emit_pair_pointer(context: Any, builder: Any, pair_type: Any, pair: Any) -> Any:
    """Emit a pointer to array[offset], for `pair` = (array, offset)."""
    return emit_element_pointer(context, builder, pair_type[0], *cgutils.unpack_tuple(builder, pair))


def emit_load(builder: Any, pointer: Any, ir_type: Any) -> Any:
    """Emit an unaligned load of `ir_type` from `pointer`."""
    return builder.load(builder.bitcast(pointer, ir_type.as_pointer()), align=1)


def emit_store(builder: Any, value: Any, pointer: Any) -> None:
    """Emit an unaligned store of `value` to `pointer`."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_shuffle(builder: Any, vector: Any, source_lanes: Iterable[int], second_vector: Any = None) -> Any:
    """Emit the selection of `source_lanes` from the concatenation of `vector` and any `second_vector`."""
    lanes = list(source_lanes)
    return builder.shuffle_vector(vector, second_vector or vector, ir.VectorType(_INT32, len(lanes))(lanes))


def emit_call(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit left * right + addend for float32 vectors, fused where the CPU can."""
    return emit_call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def emit_prefetch(builder: Any, pointer: Any, cache_level: int) -> None:
    """Emit a prefetch of `pointer` into the cache of `cache_level`, 1 or 2. An invalid address has no effect."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(4 - cache_level), _INT32(1))
