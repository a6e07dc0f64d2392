"""The engine on Dask's threaded scheduler: one process, no sockets."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import dask.threaded
import numpy as np

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.backends.partition import split_range
from ooc.backends.protocol import Backend
from ooc.engine.base import Engine, PassSize, ResultCallback, get_blas_controller
from ooc.engine.events import begin_pass
from ooc.engine.memory.allocator import adapt_allocator
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.tasks import TaskContext, run_map_task, run_sum_task
from ooc.engine.thread_pool import add_arrays
from ooc.run_record import create_thread_initializer


class ThreadEngine(Engine):
    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        BLOCK_CACHE.max_bytes = budget.block_cache_bytes
        adapt_allocator(budget.total_bytes)

    @property
    def worker_count(self) -> int:
        return 1

    def use_backend(self, backend: Backend) -> None:
        backend.select_device(host_rank=0, host_worker_count=1)
        super().use_backend(backend)

    def _execute_map(
        self,
        function: Callable[..., Any],
        items: Sequence[Any],
        shared_arguments: tuple[Any, ...],
        size: PassSize,
        on_result: ResultCallback,
    ) -> None:
        task_functions = [partial(run_map_task, function, [item], shared_arguments) for item in items]
        update_progress = begin_pass(len(items), *size)
        self._run_tasks(task_functions, update_progress, lambda index, results: on_result(index, results[0]))

    def _execute_sum(
        self,
        function: Callable[..., None],
        items: Sequence[Any],
        shape: tuple[int, ...],
        shared_arguments: tuple[Any, ...],
        size: PassSize,
    ) -> np.ndarray:
        task_functions = [
            partial(run_sum_task, function, items[item_slice], shared_arguments, shape)
            for item_slice in split_range(len(items), self.slot_count)
        ]
        partial_sums: dict[int, np.ndarray] = {}
        self._run_tasks(task_functions, begin_pass(len(items), *size), partial_sums.__setitem__)
        total, *terms = (partial_sums[task_index].reshape(-1) for task_index in range(len(partial_sums)))
        add_arrays(total, terms, self.slot_count)
        return partial_sums[0]

    def _run_tasks(
        self,
        task_functions: Sequence[Callable[..., Any]],
        update_progress: Callable[[int, float], None],
        on_result: ResultCallback,
    ) -> None:
        """Call each of `task_functions` with a `TaskContext`, and pass its index and result to `on_result`."""
        BLOCK_CACHE.max_bytes = self.budget.block_cache_bytes
        cancellation = threading.Event()
        threads_per_task = max(1, self.slot_count // len(task_functions))
        task_indices = itertools.count()

        def run_next_task() -> tuple[int, Any]:
            # Tasks start in index order, whatever order Dask chooses: some file formats cannot seek backward.
            task_index = next(task_indices)
            task = TaskContext(threads_per_task, cancellation.is_set, partial(update_progress, task_index))
            return task_index, task_functions[task_index](task=task)

        graph = {("ooc", index): (run_next_task,) for index in range(len(task_functions))}
        # The order of Dask's callbacks is start, start_state, pretask, posttask, finish.
        callbacks = [(None, None, None, lambda key, result, *_: on_result(*result), None)]
        pool = ThreadPoolExecutor(self.slot_count, thread_name_prefix="ooc", initializer=create_thread_initializer())
        with pool, get_blas_controller().limit(limits=1):
            try:
                dask.threaded.get(graph, list(graph), pool=pool, callbacks=callbacks)
            finally:
                cancellation.set()

    def close(self) -> None:
        self.backend.clear_cache()
