"""Dosage products against dense float64, at sizes around the boundaries of vectors, tiles, strips and panels."""

import numpy as np
import pytest

from ooc.kernels.blocks import DosageBlock


@pytest.mark.parametrize(
    ("variant_count", "sample_count", "column_count"),
    [(1, 1, 1), (13, 193, 3), (25, 4700, 16), (50, 1700, 35), (24, 192, 6), (7, 30, 27)],
)
def test_dosage_block_products_match_dense_arithmetic(variant_count, sample_count, column_count):
    rng = np.random.default_rng(0)
    dosages = rng.integers(32769, size=(variant_count, sample_count)).astype(np.uint16)
    is_missing = rng.random(dosages.shape) < 0.1
    dosages[is_missing] = 65535
    block = DosageBlock(dosages, *rng.uniform(0.5, 2, (2, variant_count)))
    z = np.where(is_missing, 0, (dosages / 16384 - block.center[:, None]) * block.scale[:, None])
    columns = rng.normal(size=(sample_count, column_count))
    weights = rng.normal(size=(variant_count, column_count))
    scores = np.ones((sample_count, column_count))
    block.combine(weights, scores)
    moments = block.compute_moments(columns)
    for actual, expected in [
        (scores, 1 + z.T @ weights),
        (block.correlate(columns), z @ columns),
        (moments.products, z @ columns),
        (moments.squares, z**2 @ columns),
        (moments.missing, is_missing @ columns),
        (block.compute_moments(columns, [column_count - 1]).squares[:, -1], z**2 @ columns[:, -1]),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())  # float32 sums
