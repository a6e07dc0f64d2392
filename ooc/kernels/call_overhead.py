"""Remove the overhead of calling a kernel from the inner loop of another."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from ooc.kernels.jit import kernel
from ooc.kernels.simd.vectors import intrinsic


def inline_kernel[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Act as `kernel`, and have LLVM inline `function` into the kernels that call it, however long it is."""
    dispatcher: Any = kernel(function)
    dispatcher.targetoptions["forceinline"] = True
    return dispatcher


@intrinsic
def borrow_arrays(_: Any, value: Any) -> Any:
    """Return `value`, an array or a tuple, with each array as a view that does not own its data.

    numba increments an array's reference count atomically in each call, and threads contend for that of a shared one.
    Use this on a kernel's arguments only, which its caller keeps alive, and do not return the result.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def emit_view(value_type: Any, ir_value: Any) -> Any:
            if isinstance(value_type, types.BaseTuple):
                element_types: Any = value_type
                elements = map(emit_view, element_types, cgutils.unpack_tuple(builder, ir_value), strict=True)
                return context.make_tuple(builder, value_type, list(elements))
            if not isinstance(value_type, types.Array):
                return ir_value
            array = context.make_array(value_type)(context, builder, ir_value)
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            return array._getvalue()

        return emit_view(value, arguments[0])

    return value(value), emit_code
