"""Parallel sections on the process's reusable threads."""

import threading

import numpy as np
import pytest

from ooc.engine.thread_pool import add_arrays, map_on_threads


def test_map_on_threads_runs_items_concurrently_and_keeps_their_order():
    barrier = threading.Barrier(2, timeout=30)

    def square(item):
        barrier.wait()
        return item**2

    assert map_on_threads(square, range(6), 2) == [0, 1, 4, 9, 16, 25]


def test_map_on_threads_completes_nested_sections_with_more_threads_than_the_pool_has():
    totals = map_on_threads(lambda count: sum(map_on_threads(abs, range(count), 100)), range(300), 300)
    assert totals == [count * (count - 1) // 2 for count in range(300)]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_on_threads_raises_the_exception_of_an_item(thread_count):
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda item: 1 / item, [2, 1, 0, 3], thread_count)


@pytest.mark.parametrize("shape", [(0,), (300_001,), (20_000, 16)])
def test_add_arrays_equals_the_serial_sum(shape):
    total, *terms = np.random.default_rng(0).normal(size=(3, *shape))
    expected = total + terms[0] + terms[1]
    add_arrays(total, terms, 3)
    np.testing.assert_array_equal(total, expected)
