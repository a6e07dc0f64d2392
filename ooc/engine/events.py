"""Stage timings and progress reports. A stage is a named step of a job, and a pass is one `Engine.map` or `sum`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ooc.engine.memory.allocator import release_memory
from ooc.run_record import add_timing, get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Progress:
    """The progress of one pass."""

    stage: str
    pass_number: int  # 1-based, within the stage
    completed: float  # in `unit`
    total: float  # in `unit`
    unit: str
    elapsed_seconds: float  # since the start of the pass

    @property
    def rate(self) -> float:
        """Units per second."""
        return self.completed / max(self.elapsed_seconds, 1e-9)

    @property
    def remaining_seconds(self) -> float | None:
        """An estimate at the rate so far, or None before any work is completed."""
        return (self.total - self.completed) / self.rate if self.completed else None


@dataclass
class _Stage:
    name: str
    resumable: bool = False
    pass_count: int = 0


_current_stage: ContextVar[_Stage | None] = ContextVar("stage", default=None)
_progress_callback: ContextVar[Callable[[Progress], None] | None] = ContextVar("progress_callback", default=None)


@contextmanager
def register_progress_callback(callback: Callable[[Progress], None]) -> Iterator[None]:
    """Send progress reports to `callback`, which may be called from any thread."""
    token = _progress_callback.set(callback)
    try:
        yield
    finally:
        _progress_callback.reset(token)


@contextmanager
def track_stage(name: str, *, resumable: bool = False) -> Iterator[None]:
    """Label the passes in the `with` block as the stage `name`, and log and record its duration."""
    token = _current_stage.set(_Stage(name, resumable))
    start_time = time.perf_counter()
    try:
        yield
    finally:
        _current_stage.reset(token)
    release_memory()
    elapsed_seconds = time.perf_counter() - start_time
    add_timing(name, elapsed_seconds)
    logger.info("%s: %.1f s", name, elapsed_seconds)


def get_resumable_stage_name() -> str | None:
    """Return the name of the innermost stage if it is resumable, or else None.

    Enclosing stages are ignored: a conversion may start inside any stage, and its writes must not be skipped.
    """
    stage = _current_stage.get()
    return stage.name if stage and stage.resumable else None


def begin_pass(item_count: int, total: float, unit: str) -> Callable[[int, float], None]:
    """Report the start of a pass over `item_count` items, whose work is `total` in `unit`.

    Return a thread-safe function that takes a task's index and the number of items that the task has completed so far.
    """
    stage = _current_stage.get() or _Stage("Working")
    stage.pass_count += 1
    pass_number = stage.pass_count
    callback = _progress_callback.get()
    start_time = time.perf_counter()
    completed_items_by_task: dict[int, float] = {}
    completed_items = 0.0
    lock = threading.Lock()

    def update_progress(task_index: int, task_completed_items: float) -> None:
        nonlocal completed_items
        with lock:
            completed_items += task_completed_items - completed_items_by_task.get(task_index, 0)
            completed_items_by_task[task_index] = task_completed_items
        if callback:
            completed = total * completed_items / max(item_count, 1)
            callback(Progress(stage.name, pass_number, completed, total, unit, time.perf_counter() - start_time))

    update_progress(0, 0)
    return update_progress
