"""A spin barrier for threads that run one kernel on different samples without the GIL."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ooc.kernels.jit import kernel

COUNTER_STRIDE = 16  # int64 elements: two cache lines per thread, which avoids false sharing
_SPINS_BEFORE_YIELD = 2000  # about a microsecond. Yielding matters when threads share a core


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of counters[index], for `arguments` that start with (counters, index)."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _load_acquire(_: Any, counters: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_emit_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(counters, types.int64), emit_code


@intrinsic
def _store_release(_: Any, counters: Any, index: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[2], _emit_address(context, builder, signature, arguments), "release", 8)

    return types.void(counters, types.int64, types.int64), emit_code


@intrinsic
def _yield_core(_: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "sched_yield"), [])

    return types.void(), emit_code


def create_barrier(thread_count: int) -> np.ndarray:
    """Return an int64 array with one counter per thread. Its last element is an abort flag that ends all waits."""
    return np.zeros(thread_count * COUNTER_STRIDE + 1, np.int64)


@kernel
def wait_at_barrier(barrier: np.ndarray, thread_index: int) -> None:
    """Block until every thread has made as many calls as this one. All earlier writes are then visible to all."""
    generation = barrier[thread_index * COUNTER_STRIDE] + 1
    _store_release(barrier, thread_index * COUNTER_STRIDE, generation)  # type: ignore[call-arg]
    abort_index = barrier.size - 1
    for other in range(barrier.size // COUNTER_STRIDE):
        spin_count = 0
        while _load_acquire(barrier, other * COUNTER_STRIDE) < generation and not _load_acquire(barrier, abort_index):
            spin_count += 1
            if spin_count > _SPINS_BEFORE_YIELD:
                _yield_core()
