"""The CPU back end's use of the block cache."""

import numpy as np
import pytest

from ooc.genotypes.store.reading import StoreReader
from tests.cohorts import simulate_cohort


def test_block_cache_persists_between_products_without_a_job(monkeypatch):
    genotypes = simulate_cohort(40, 100, seed=5).open()
    columns = np.ones((40, 1))
    for _ in range(3):
        expected = genotypes.correlate(columns)
    monkeypatch.setattr(StoreReader, "read_stripe", lambda *_: pytest.fail("the store was read again"))
    np.testing.assert_array_equal(genotypes.correlate(columns), expected)
