"""Parallel array work on the driver, between passes. Results do not depend on the thread count.

BLAS rounds differently on more threads, so work is divided by items or by fixed ranges of rows, each on one thread.
Sums over a long axis use `np.dot`: the operator @ holds the GIL if its result has at most 500 elements.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ooc.engine.base import get_blas_controller
from ooc.engine.session import get_driver_thread_count
from ooc.engine.tasks import TaskThreadPool, is_in_task
from ooc.engine.thread_pool import map_on_threads

_MIN_PARALLEL_ELEMENTS = 20_000  # of an item's arrays. With fewer, threads would mostly wait for the GIL
_ROWS_PER_SLICE = 4096


def map_on_driver[Item, T](function: Callable[[Item], T], items: Sequence[Item], element_count: int) -> list[T]:
    """Return [function(item) for item in items], where each call works on arrays of about `element_count` elements.

    `function` must not start a pass. Within a task, this uses the task's threads.
    """
    is_parallel = element_count >= _MIN_PARALLEL_ELEMENTS
    if is_in_task():
        return TaskThreadPool(parallel=is_parallel).map(function, items)
    with get_blas_controller().limit(limits=1):
        return map_on_threads(function, items, get_driver_thread_count() if is_parallel else 1)


def map_row_slices[T](function: Callable[[slice], T], matrix: np.ndarray, row_count: int = _ROWS_PER_SLICE) -> list[T]:
    """Return `function(rows)` for consecutive slices of `row_count` rows of `matrix`."""
    slices = [slice(start, start + row_count) for start in range(0, max(len(matrix), 1), row_count)]
    return map_on_driver(function, slices, matrix[:row_count].size)


def sum_row_slices(
    function: Callable[[slice], np.ndarray], matrix: np.ndarray, row_count: int = _ROWS_PER_SLICE
) -> np.ndarray:
    """Return the sum of the results of `map_row_slices`, in the order of the rows."""
    return functools.reduce(np.add, map_row_slices(function, matrix, row_count))


def stack_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the C-contiguous matrix of `columns`, which are vectors of one length and type."""
    out = np.empty((len(columns[0]), len(columns)), columns[0].dtype)
    map_row_slices(lambda rows: np.copyto(out[rows], np.array([column[rows] for column in columns]).T), out)
    return out


def multiply_tall(tall: np.ndarray, small: np.ndarray) -> np.ndarray:
    """Return `tall` @ `small`, for a matrix `tall` with a row for each sample or variant."""
    out = np.empty((len(tall), small.shape[1]), np.result_type(tall, small))
    map_row_slices(lambda rows: np.matmul(tall[rows], small, out=out[rows]), tall)
    return out


def compute_cross_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left`.T @ `right`, for matrices with a row for each sample or variant."""
    return sum_row_slices(lambda rows: np.dot(left[rows].T, right[rows]), left)
