"""The process's reusable threads, for parallel sections that are too short to start threads of their own."""

import contextvars
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from ooc.engine.memory.limits import get_cpu_count

_ELEMENTS_PER_ADDITION = 2**17  # that one thread adds at a time


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    """Return the executor, which has threads to spare for nested sections."""
    return ThreadPoolExecutor(4 * get_cpu_count(), thread_name_prefix="ooc-pool")


os.register_at_fork(after_in_child=_get_executor.cache_clear)


def map_on_threads[Item, T](function: Callable[[Item], T], items: Sequence[Item], thread_count: int) -> list[T]:
    """Return [function(item) for item in items], computed on up to `thread_count` threads, including the caller's.

    Items start in order, in the caller's context, and must not wait for each other. After an exception no further item
    starts, and it is raised once the running ones have ended.
    """
    results: dict[int, T] = {}
    indices = itertools.count()
    has_failed = False

    def process_items() -> None:
        nonlocal has_failed
        try:
            while not has_failed and (index := next(indices)) < len(items):
                results[index] = function(items[index])
        except BaseException:
            has_failed = True
            raise

    futures = [
        _get_executor().submit(contextvars.copy_context().run, process_items)
        for _ in range(min(thread_count, len(items)) - 1)
    ]
    try:
        process_items()
    finally:
        futures = [future for future in futures if not future.cancel()]  # so nested sections cannot deadlock
        wait(futures)
    for future in futures:
        future.result()
    return [results[index] for index in range(len(items))]


def add_arrays(total: np.ndarray, terms: Sequence[np.ndarray], thread_count: int) -> None:
    """Add each of `terms` in turn to `total`, which has their shape, with rows divided among `thread_count` threads."""
    row_count = max(1, _ELEMENTS_PER_ADDITION // max(1, total[:1].size))

    def add_rows(start: int) -> None:
        for term in terms:
            total[start : start + row_count] += term[start : start + row_count]

    map_on_threads(add_rows, range(0, len(total) if terms else 0, row_count), thread_count)
