"""Element-wise operations on the 16-lane vectors of `vectors`, for updating one variant in 16 fits at once."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ooc.kernels.simd.vectors import LANES, VECTOR_IR_TYPE, intrinsic, vector_type

_INT32_VECTOR_TYPE = ir.VectorType(ir.IntType(32), LANES)


def _build_constant(value: float, ir_type: Any = VECTOR_IR_TYPE) -> Any:
    return ir_type([ir_type.element(value)] * LANES)


def _define_operation(emit_operation: Callable[..., Any], operand_count: int) -> tuple[Any, Any]:
    """Return the signature and code generator of an intrinsic that maps `operand_count` vectors to one."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_operation(builder, *arguments)

    return vector_type(*[vector_type] * operand_count), emit_code


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def divide(_: Any, left: Any, right: Any) -> Any:
    return _define_operation(lambda builder, numerator, denominator: builder.fdiv(numerator, denominator), 2)


@intrinsic
def select_if_positive(_: Any, condition: Any, if_positive: Any, otherwise: Any) -> Any:
    """Select `if_positive` in the lanes where `condition` > 0, and `otherwise` in the others."""

    def emit_select(builder: Any, condition: Any, if_positive: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", condition, _build_constant(0)), if_positive, otherwise)

    return _define_operation(emit_select, 3)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    def emit_sqrt(builder: Any, vector: Any) -> Any:
        function_type = ir.FunctionType(VECTOR_IR_TYPE, [VECTOR_IR_TYPE])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{LANES}f32")
        return builder.call(function, [vector])

    return _define_operation(emit_sqrt, 1)


@intrinsic
def exp2(_: Any, power: Any) -> Any:
    """Compute 2 ** `power` to five digits, for `power` < 127. It is clamped at -60 to avoid subnormal products."""

    def emit_exp2(builder: Any, vector: Any) -> Any:
        vector = _emit_maximum(builder, vector, _build_constant(-60))
        biased_exponent = builder.fptosi(builder.fadd(vector, _build_constant(127.5)), _INT32_VECTOR_TYPE)
        exponent = builder.fsub(builder.sitofp(biased_exponent, VECTOR_IR_TYPE), _build_constant(127))
        fraction = builder.fsub(vector, exponent)
        series = _build_constant(0.0013333558)
        for coefficient in (0.0096181291, 0.0555041087, 0.2402265070, 0.6931471806, 1.0):  # (ln 2) ** k / k!
            series = builder.fadd(builder.fmul(series, fraction), _build_constant(coefficient))
        exponent_bits = builder.shl(biased_exponent, _build_constant(23, _INT32_VECTOR_TYPE))
        return builder.fmul(series, builder.bitcast(exponent_bits, VECTOR_IR_TYPE))

    return _define_operation(emit_exp2, 1)
