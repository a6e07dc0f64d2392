"""Task execution, and the services that a running task may use: cancellation, progress reports and idle threads."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ooc.engine.thread_pool import map_on_threads
from ooc.kernels.simd.barrier import create_barrier

_SAMPLE_ALIGNMENT = 64  # the sample slices of a `ThreadGroup` start at multiples of this


def _ignore_progress(completed_items: float) -> None:
    pass


@dataclass(frozen=True)
class TaskContext:
    """What an engine provides to one running task."""

    thread_count: int = 1  # above 1 if the pass has too few tasks to occupy every thread
    is_cancelled: Callable[[], bool] = lambda: False
    on_progress: Callable[[float], None] = _ignore_progress  # takes the number of items completed so far


_thread_state = threading.local()
_DEFAULT_TASK = TaskContext()


@contextmanager
def _activate_task(task: TaskContext) -> Iterator[None]:
    """Make `task` the context of the calling thread."""
    outer_task = _get_current_task()
    _thread_state.task = task
    try:
        yield
    finally:
        _thread_state.task = outer_task


def _get_current_task() -> TaskContext:
    return getattr(_thread_state, "task", _DEFAULT_TASK)


def run_map_task[T](
    function: Callable[..., T], items: Sequence[Any], shared_arguments: Sequence[Any], task: TaskContext
) -> list[T]:
    """Return [function(item, *shared_arguments) for item in items], with progress and cancellation through `task`."""
    results: list[T] = []

    def report_progress(completed_fraction: float) -> None:
        task.on_progress(len(results) + completed_fraction)

    with _activate_task(replace(task, on_progress=report_progress)):
        for item in items:
            send_heartbeat()
            results.append(function(item, *shared_arguments))
            send_heartbeat(0)
    return results


def run_sum_task(
    function: Callable[..., None],
    items: Sequence[Any],
    shared_arguments: Sequence[Any],
    shape: tuple[int, ...],
    task: TaskContext,
) -> np.ndarray:
    """Return the float64 array of `shape` to which function(item, out, *shared_arguments) has added each item."""
    out = np.zeros(shape)
    run_map_task(function, items, [out, *shared_arguments], task)
    return out


def send_heartbeat(completed_fraction: float | None = None) -> None:
    """Raise InterruptedError if the task is cancelled, and report the `completed_fraction` of its current item.

    Long tasks call this about once a second, so that Ctrl-C or the failure of another task stops them.
    """
    task = _get_current_task()
    if task.is_cancelled():
        raise InterruptedError
    if completed_fraction is not None:
        task.on_progress(completed_fraction)


def is_in_task() -> bool:
    return _get_current_task() is not _DEFAULT_TASK


class TaskThreadPool:
    """The threads of the running task, for independent items. Its length is the number of threads.

    Set `parallel` to False for items so small that the GIL would dominate.
    """

    def __init__(self, *, parallel: bool = True) -> None:
        self._is_parallel = parallel
        self._task = _get_current_task()

    def __len__(self) -> int:
        return self._task.thread_count

    def map[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return [function(item) for item in items]. With fewer items than threads, each item gets several threads."""
        if not self._is_parallel or min(len(self), len(items)) <= 1:
            return [function(item) for item in items]
        item_task = replace(self._task, thread_count=max(1, len(self) // len(items)), on_progress=_ignore_progress)

        def process_item(item: Any) -> T:
            with _activate_task(item_task):
                return function(item)

        return map_on_threads(process_item, items, len(self))


class ThreadGroup:
    """Threads that run concurrently, each on one slice of the samples. Its length is the number of threads."""

    def __init__(self, sample_slices: list[slice], executor: ThreadPoolExecutor) -> None:
        self.sample_slices = sample_slices
        self.barrier = create_barrier(len(sample_slices))  # for `wait_at_barrier`
        self._executor = executor

    def __len__(self) -> int:
        return len(self.sample_slices)

    def run_on_threads[T](self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Return function(thread_index, sample_slice, *arguments) from each thread. The caller is thread 0."""
        secondary_task = replace(_get_current_task(), thread_count=1, on_progress=_ignore_progress)

        def run_thread(thread_index: int) -> T:
            try:
                with _activate_task(secondary_task if thread_index else _get_current_task()):
                    return function(thread_index, self.sample_slices[thread_index], *arguments)
            except BaseException:
                self.barrier[-1] = 1  # the abort flag, which releases the threads that wait at the barrier
                raise

        futures = [self._executor.submit(run_thread, thread_index) for thread_index in range(1, len(self))]
        return [run_thread(0), *(future.result() for future in futures)]


@contextmanager
def open_thread_group(sample_count: int, min_samples_per_thread: int = 4096) -> Iterator[ThreadGroup]:
    """Yield as many of the running task's threads as can have `min_samples_per_thread` each, and at least one.

    A task has more than one thread when its pass has fewer items than the engine has slots.
    """
    max_thread_count = sample_count // max(min_samples_per_thread, _SAMPLE_ALIGNMENT)
    thread_count = max(1, min(_get_current_task().thread_count, max_thread_count))
    starts = [
        sample_count * thread_index // thread_count // _SAMPLE_ALIGNMENT * _SAMPLE_ALIGNMENT
        for thread_index in range(thread_count)
    ]
    sample_slices = [slice(start, stop) for start, stop in itertools.pairwise([*starts, sample_count])]
    with ThreadPoolExecutor(max(1, thread_count - 1), thread_name_prefix="ooc-group") as executor:
        yield ThreadGroup(sample_slices, executor)
