"""The `Engine` interface: parallel map and sum, on threads or on a cluster."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  # loads a second BLAS, which threadpoolctl can limit only once it is loaded
from threadpoolctl import ThreadpoolController

from ooc.backends.cpu import CpuBackend
from ooc.backends.protocol import Backend
from ooc.engine.checkpoints.storage import Checkpoint, load_or_compute_result
from ooc.engine.events import get_resumable_stage_name, track_stage
from ooc.engine.memory.budget import MemoryBudget, Workload

PassSize = tuple[float, str]  # the total work of a pass and its unit, for progress reports: (4e9, "genotypes")
ResultCallback = Callable[[int, Any], None]  # takes an item's index and its result


@functools.cache
def get_blas_controller() -> ThreadpoolController:
    """Return the controller for the thread counts of the loaded BLAS libraries."""
    return ThreadpoolController().select(user_api="blas")


def track_resumable_stage(name: str) -> AbstractContextManager[None]:
    """Track a stage of a few passes, and checkpoint their results: after each pass, and during a long `Engine.map`.

    The tasks must have no side effects, and `compute_digest` must accept their arguments.
    """
    return track_stage(name, resumable=True)


class Engine(ABC):
    """Runs a function over items in parallel.

    Functions must be importable, and items and `shared_arguments` must be picklable. `shared_arguments` are sent once
    to each worker, so large arguments belong there. Tasks must not modify them, and must not call the engine:
    `ooc.engine.tasks` has the functions that they may call.
    """

    budget: MemoryBudget  # of each process that runs tasks
    backend: Backend = CpuBackend()

    @property
    @abstractmethod
    def worker_count(self) -> int:
        """The number of processes that run tasks."""

    @property
    def slot_count(self) -> int:
        """The number of tasks that run concurrently, over all processes."""
        return self.worker_count * self.budget.thread_count

    def use_backend(self, backend: Backend) -> None:
        """Compute the products of later passes with `backend`."""
        self.backend = backend

    def plan_memory(self, workload: Workload) -> None:
        """Adapt the budget to `workload`, or raise InputError if it does not fit."""
        self.budget = self.budget.plan_workload(workload)

    def map[T](
        self, function: Callable[..., T], items: Sequence[Any], *shared_arguments: Any, size: PassSize | None = None
    ) -> list[T]:
        """Return [function(item, *shared_arguments) for item in items]. `size` only affects progress reports."""
        total_work, unit = size or (len(items), "tasks")
        stage_name = get_resumable_stage_name()

        def compute_results() -> list[T]:
            checkpoint = Checkpoint(stage_name) if stage_name else None
            results: dict[int, T] = {}
            if checkpoint:
                results = checkpoint.load_state() or {}
            pending_indices = [index for index in range(len(items)) if index not in results]

            def store_result(pending_index: int, result: T) -> None:
                results[pending_indices[pending_index]] = result
                if checkpoint and checkpoint.is_due:
                    checkpoint.save_state(results)

            if pending_indices:
                pending_items = [items[index] for index in pending_indices]
                pending_size = (total_work * len(pending_items) / len(items), unit)
                self._execute_map(function, pending_items, shared_arguments, pending_size, store_result)
            return [results[index] for index in range(len(items))]

        if stage_name:
            return load_or_compute_result(stage_name, (function, items, shared_arguments), compute_results)
        return compute_results()

    def sum(
        self,
        function: Callable[..., None],
        items: Sequence[Any],
        shape: tuple[int, ...],
        *shared_arguments: Any,
        size: PassSize | None = None,
    ) -> np.ndarray:
        """Return the float64 array of `shape` to which function(item, out, *shared_arguments) adds each item in place.

        Each slot holds one partial sum of `shape`. The partial sums are added in a fixed order.
        """
        size = size or (len(items), "tasks")
        compute_sum = functools.partial(self._execute_sum, function, items, shape, shared_arguments, size)
        if stage_name := get_resumable_stage_name():
            return load_or_compute_result(stage_name, (function, items, shape, shared_arguments), compute_sum)
        return compute_sum()

    @abstractmethod
    def _execute_map(
        self,
        function: Callable[..., Any],
        items: Sequence[Any],
        shared_arguments: tuple[Any, ...],
        size: PassSize,
        on_result: ResultCallback,
    ) -> None:
        """Run the tasks of `map`, and call `on_result` on the caller's thread as each result arrives."""

    @abstractmethod
    def _execute_sum(
        self,
        function: Callable[..., None],
        items: Sequence[Any],
        shape: tuple[int, ...],
        shared_arguments: tuple[Any, ...],
        size: PassSize,
    ) -> np.ndarray:
        """Run the tasks of `sum`, and return the total of their partial sums."""

    @abstractmethod
    def close(self) -> None:
        """Release the cached blocks, and stop any workers that the engine started."""
