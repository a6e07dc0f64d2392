"""Counter-based random numbers for the 16-lane vectors of `vectors`, and the loads that the Gibbs kernel needs."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc.kernels.simd.vectors import LANES, VECTOR_IR_TYPE, intrinsic, vector_type

_INT32_VECTOR_TYPE = ir.VectorType(ir.IntType(32), LANES)


def _emit_load(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, bit_count: int) -> Any:
    """Emit a load of 16 integers of `bit_count` bits from array[offset]."""
    data = context.make_array(array_type)(context, builder, array).data
    pointer_type = ir.VectorType(ir.IntType(bit_count), LANES).as_pointer()
    return builder.load(builder.bitcast(builder.gep(data, [offset]), pointer_type), align=bit_count // 8)


def _emit_random_bits(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit 32 random bits per lane for `arguments` (keys, counter): hash(key xor hash(counter)), as in MurmurHash3."""

    def emit_hash(bits: Any) -> Any:
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = builder.xor(bits, builder.lshr(bits, _INT32_VECTOR_TYPE([shift] * LANES)))
            bits = builder.mul(bits, _INT32_VECTOR_TYPE([multiplier] * LANES))
        return bits

    keys = _emit_load(context, builder, signature.args[0], arguments[0], ir.IntType(64)(0), 32)
    first_lane = builder.insert_element(_INT32_VECTOR_TYPE(ir.Undefined), arguments[1], ir.IntType(32)(0))
    counters = builder.shuffle_vector(first_lane, first_lane, _INT32_VECTOR_TYPE(None))
    return emit_hash(builder.xor(keys, emit_hash(counters)))


def _build_constant(value: float) -> Any:
    return VECTOR_IR_TYPE([ir.FloatType()(value)] * LANES)


@intrinsic
def draw_uniform(_: Any, keys: Any, counter: Any) -> Any:
    """Return a uniform number in [0, 1) per lane: a function of `counter` and the lane's entry of the uint32 `keys`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.lshr(_emit_random_bits(context, builder, signature, arguments), _INT32_VECTOR_TYPE([8] * LANES))
        return builder.fmul(builder.sitofp(bits, VECTOR_IR_TYPE), _build_constant(2.0**-24))

    return vector_type(keys, types.uint32), emit_code


@intrinsic
def draw_normal(_: Any, keys: Any, counter: Any) -> Any:
    """Return an approximately standard normal number per lane, seeded like `draw_uniform`.

    It is a cubic in the sum of four random bytes, with the normal's first four moments and a range of +-3.95.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = _emit_random_bits(context, builder, signature, arguments)
        for shift, mask in ((8, 0x00FF00FF), (16, 0xFFFF)):
            masks = _INT32_VECTOR_TYPE([mask] * LANES)
            shifted = builder.lshr(bits, _INT32_VECTOR_TYPE([shift] * LANES))
            bits = builder.add(builder.and_(bits, masks), builder.and_(shifted, masks))
        centered = builder.fsub(builder.sitofp(bits, VECTOR_IR_TYPE), _build_constant(510))
        x = builder.fmul(centered, _build_constant(21845**-0.5))
        factor = builder.fadd(builder.fmul(builder.fmul(x, x), _build_constant(0.01557)), _build_constant(0.95753))
        return builder.fmul(x, factor)

    return vector_type(keys, types.uint32), emit_code


@intrinsic
def load_int16(_: Any, array: Any, offset: Any) -> Any:
    """Load the 16 elements at `offset` of the int16 `array` as a float32 vector."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(
            _emit_load(context, builder, signature.args[0], arguments[0], arguments[1], 16), VECTOR_IR_TYPE
        )

    return vector_type(array, types.int64), emit_code


def _emit_multiply_add(builder: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(VECTOR_IR_TYPE, [VECTOR_IR_TYPE] * 3)
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, operands)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute left * right + addend, fused where the processor can."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_multiply_add(builder, *arguments)

    return vector_type(vector_type, vector_type, vector_type), emit_code


@intrinsic
def approximate_exp2_product(_: Any, left: Any, right: Any) -> Any:
    """Compute 2 ** (left * right) within 0.3%, for a product of at most 0. It is clamped at 2 ** -60.

    The power is converted to fixed point, which read as float32 bits interpolates linearly between powers of 2. A
    quadratic in the mantissa then corrects the interpolation.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scaled = builder.fmul(arguments[1], _build_constant(2.0**23))
        fixed_point = _emit_multiply_add(builder, arguments[0], scaled, _build_constant(127 * 2.0**23))
        minimum = _build_constant((127 - 60) * 2.0**23)
        fixed_point = builder.select(builder.fcmp_ordered(">", fixed_point, minimum), fixed_point, minimum)
        bits = builder.fptosi(fixed_point, _INT32_VECTOR_TYPE)
        exponent_bits = builder.and_(bits, _INT32_VECTOR_TYPE([0x7F800000] * LANES))
        mantissa_bits = builder.and_(bits, _INT32_VECTOR_TYPE([0x007FFFFF] * LANES))
        mantissa_bits = builder.or_(mantissa_bits, _INT32_VECTOR_TYPE([0x3F800000] * LANES))
        mantissa = builder.bitcast(mantissa_bits, VECTOR_IR_TYPE)
        series = _emit_multiply_add(builder, mantissa, _build_constant(0.33976), _build_constant(-0.01928))
        series = _emit_multiply_add(builder, mantissa, series, _build_constant(0.67952))
        return builder.fmul(series, builder.bitcast(exponent_bits, VECTOR_IR_TYPE))

    return vector_type(vector_type, vector_type), emit_code


@intrinsic
def find_nonzero_lanes(_: Any, value: Any) -> Any:
    """Return an integer whose bit l is set if lane l of `value` is not 0."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_nonzero = builder.fcmp_unordered("!=", arguments[0], _build_constant(0))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(vector_type), emit_code
