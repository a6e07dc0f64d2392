"""The code that runs on the workers of a `distributed` cluster."""

import functools
import logging
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from distributed import get_worker
from threadpoolctl import OpenBLASController

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.backends.protocol import Backend
from ooc.engine import tls  # noqa: F401
from ooc.engine.base import get_blas_controller
from ooc.engine.memory.allocator import adapt_allocator, release_memory
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.tasks import TaskContext
from ooc.errors import OocError
from ooc.version import __version__

_PROGRESS_INTERVAL_SECONDS = 1.0


class SerializedPayload:
    """A pickled value, which the scheduler forwards without unpickling and each worker unpickles once."""

    def __init__(self, pickled_bytes: np.ndarray) -> None:
        self.pickled_bytes = pickled_bytes  # uint8
        self._lock = threading.Lock()
        self._is_loaded = False
        self._value: Any = None

    @classmethod
    def from_value(cls, value: Any) -> SerializedPayload:
        # With protocol 4 every unpickled array is writable. numba would compile each kernel again for read-only ones.
        return cls(np.frombuffer(cloudpickle.dumps(value, protocol=4), np.uint8))

    def get_value(self) -> Any:
        with self._lock:
            if not self._is_loaded:
                self._value = pickle.loads(self.pickled_bytes.data)
                self._is_loaded = True
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return SerializedPayload, (self.pickled_bytes,)

    def __sizeof__(self) -> int:
        return self.pickled_bytes.nbytes


def dask_setup(worker: Any) -> None:
    """Ignore SIGINT in local workers, which preload this module: on Ctrl-C, it is the driver that stops them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def get_process_identity() -> tuple[str, int]:
    """Return the host name and the process ID."""
    return socket.gethostname(), os.getpid()


class _ThreadLimiter:
    """Limits the threads of a worker's running tasks to `thread_count`, which also limits their memory.

    The worker may have more threads than the budget allows, and may receive a task that was planned for a lost worker.
    """

    def __init__(self, thread_count: int) -> None:
        self._semaphore = threading.Semaphore(thread_count)
        self._acquire_lock = threading.Lock()  # two tasks that each held a part of their threads could deadlock

    @contextmanager
    def acquire_threads(self, thread_count: int) -> Iterator[None]:
        with self._acquire_lock:
            for _ in range(thread_count):
                self._semaphore.acquire()
        try:
            yield
        finally:
            self._semaphore.release(thread_count)


@functools.lru_cache(maxsize=8)
def _get_thread_limiter(topic: str, thread_count: int) -> _ThreadLimiter:
    """Return the limiter that all tasks of one engine share. `topic` identifies the engine."""
    return _ThreadLimiter(thread_count)


@contextmanager
def _control_openblas() -> Iterator[None]:
    """Let this thread set OpenBLAS's process-wide limit: threadpoolctl ignores all but the first thread that does."""
    OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        OpenBLASController.clear_controlling_thread()


class _ProcessSettings:
    """Sets the BLAS thread limit and ooc's log level while any task runs, then restores both for the user's tasks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._task_count = 0
        self._restore_stack = ExitStack()

    @contextmanager
    def apply_settings(self, is_driver: bool) -> Iterator[None]:
        """Apply the settings for one task. The log level is not changed if this process `is_driver`."""
        with self._lock:
            if not self._task_count:
                with _control_openblas():
                    limiter = get_blas_controller().select(threading_layer="pthreads").limit(limits=1)
                self._restore_stack.callback(_control_openblas()(limiter.restore_original_limits))
                if not is_driver:
                    logger = logging.getLogger("ooc")
                    self._restore_stack.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.INFO)
            self._task_count += 1
        try:
            with get_blas_controller().limit(limits=1):  # for the libraries whose limit is per thread
                yield
        finally:
            with self._lock:
                self._task_count -= 1
                if not self._task_count:
                    self._restore_stack.close()


_PROCESS_SETTINGS = _ProcessSettings()


@dataclass(frozen=True)
class TaskConfig:
    """The settings that the driver sends with one task."""

    topic: str  # of the events that the driver subscribes to
    driver_identity: tuple[str, int]  # from `get_process_identity`
    version: str  # of ooc on the driver
    budget: MemoryBudget
    thread_count: int
    backend: Backend
    host_rank: int  # the worker's index among the workers of its host
    host_worker_count: int
    cached_argument_indices: tuple[int, ...]  # of the shared arguments that arrive as separate payloads


class _LogForwarder(logging.Handler):
    """Passes the log records of the thread that created it to `send_event`."""

    def __init__(self, send_event: Callable[[tuple[Any, ...]], None]) -> None:
        super().__init__()
        self._send_event = send_event
        self._thread_id = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self._send_event(("log", record.levelno, record.getMessage()))


def create_cancellation_check(worker: Any) -> Callable[[], bool]:
    """Return a function that tells whether the calling task was cancelled, or `worker` is closing.

    distributed has no public API for the former. With a version that lacks `Worker.state.tasks`, tasks run to the end.
    """
    task_states = getattr(getattr(worker, "state", None), "tasks", {})
    task_state = task_states.get(worker.get_current_task())
    return lambda: getattr(task_state, "state", None) == "cancelled" or worker.status.name.startswith("clos")


def run_task(
    config: TaskConfig,
    function_payload: SerializedPayload,
    transient_payload: SerializedPayload,
    *cached_payloads: SerializedPayload,
) -> Any:
    """Run one task, and send its log records and progress to the driver.

    `function_payload` holds `run_map_task` or `run_sum_task`, bound to a function and items. `transient_payload` holds
    the list of shared arguments, except those at `config.cached_argument_indices`, which are in `cached_payloads`.
    """
    if config.version != __version__:
        raise OocError(
            f"The worker on {socket.gethostname()} has ooc {__version__}, not {config.version} like the driver."
        )
    worker = get_worker()
    task_key = worker.get_current_task()
    last_report_time = time.monotonic()

    def report_progress(completed_items: float) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            worker.log_event(config.topic, ("progress", task_key, float(completed_items)))

    task = TaskContext(config.thread_count, create_cancellation_check(worker), report_progress)
    BLOCK_CACHE.max_bytes = config.budget.block_cache_bytes
    adapt_allocator(config.budget.total_bytes)
    config.backend.select_device(config.host_rank, config.host_worker_count)
    logger = logging.getLogger("ooc")
    log_forwarder = _LogForwarder(lambda event: worker.log_event(config.topic, event))
    is_driver = config.driver_identity == get_process_identity()
    if not is_driver:
        logger.addHandler(log_forwarder)
    try:
        shared_arguments = list(transient_payload.get_value())
        for index, payload in zip(config.cached_argument_indices, cached_payloads, strict=True):
            shared_arguments[index] = payload.get_value()
        with (
            _PROCESS_SETTINGS.apply_settings(is_driver),
            _get_thread_limiter(config.topic, config.budget.thread_count).acquire_threads(config.thread_count),
        ):
            return function_payload.get_value()(shared_arguments=shared_arguments, task=task)
    finally:
        logger.removeHandler(log_forwarder)


def forward_payload(payload: SerializedPayload) -> SerializedPayload:
    """Return `payload` unchanged. As a task, this makes Dask copy it to the task's worker."""
    return payload


def sum_arrays(first: np.ndarray, second: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Return the sum as a new array. The inputs are not modified, since Dask may reuse them after a worker fails."""
    total = first + second
    for other in others:
        total += other
    return total


def clear_block_cache(backend: Backend) -> None:
    backend.clear_cache()
    release_memory()
