"""The driver's parallel array work, against NumPy and across thread counts."""

import numpy as np

from ooc.engine.driver_threads import compute_cross_product, map_on_driver, multiply_tall
from ooc.engine.session import get_memory_budget, open_session
from ooc.options.resources import ResourceOptions


def test_tall_products_match_numpy_and_are_identical_on_any_thread_count():
    rng = np.random.default_rng(0)
    left = rng.normal(size=(10_001, 9))
    right = rng.normal(size=(10_001, 4))
    small = rng.normal(size=(9, 3))
    results = []
    for thread_count in (1, 3):
        with open_session(ResourceOptions(threads=thread_count)):
            results.append([multiply_tall(left, small), compute_cross_product(left, right)])
    for serial, parallel, expected in zip(*results, [left @ small, left.T @ right], strict=True):
        np.testing.assert_array_equal(serial, parallel)
        np.testing.assert_allclose(parallel, expected, atol=1e-10)


def test_map_on_driver_runs_in_the_context_of_the_job():
    with open_session(ResourceOptions(threads=3, memory=600 * 10**6)):
        results = map_on_driver(lambda item: (item, get_memory_budget().total_bytes), range(5), element_count=10**6)
    assert results == [(item, 600 * 10**6) for item in range(5)]
