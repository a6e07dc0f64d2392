"""The Gram kernel on bytes against dense float64. It is called directly, so that it is tested on any CPU."""

import numpy as np
import pytest

from ooc.kernels.blocks import DosageBlock
from ooc.kernels.products import byte_gram
from ooc.kernels.products.weight_factors import factorize_weights


def compute_tile(calls, center, scale, rows, columns):
    """Return the kernel's sums for the sample ranges `rows` and `columns` of `calls`, in which 3 is missing."""
    dosages = np.where(calls == 3, 65535, calls * 16384).astype(np.uint16)
    block = DosageBlock.from_data(dosages, len(calls)).to_calls()
    out = np.zeros((-(-len(rows) // 16), 16 * len(columns)))
    row_words, column_words = (block.take_samples(np.array(samples)).data for samples in (rows, columns))
    byte_gram.add_products(row_words, column_words, center, scale, rows.start - columns.start, out)
    return out.reshape(-1, len(columns), 16).transpose(0, 2, 1).reshape(-1, len(columns))[: len(rows)]


@pytest.mark.parametrize(
    ("rows", "columns"), [(range(1), range(1)), (range(1500, 1601), range(1601)), (range(90, 155), range(7, 40))]
)
def test_add_products_matches_dense_arithmetic(rows, columns):
    rng = np.random.default_rng(0)
    variant_count = 2100
    frequency = np.r_[10 ** rng.uniform(-3, -1, 200), 1 - 10 ** rng.uniform(-3, -1, 200), rng.uniform(0.05, 0.95, 1700)]
    calls = rng.binomial(2, frequency[:, None], (variant_count, rows.stop))
    calls[rng.random(calls.shape) < 0.02] = 3
    scale = (2 * frequency * (1 - frequency)) ** -0.5
    scale[::100] = 0
    z = np.where(calls == 3, 0, (calls - 2 * frequency[:, None]) * scale[:, None])
    errors = compute_tile(calls, 2 * frequency, scale, rows, columns) - z[:, rows].T @ z[:, columns]
    errors = errors[np.array(rows)[:, None] >= columns] / variant_count
    # Weights are rounded by 2e-5 of their value, which averages out to 4.4e-7; rare variants give the largest errors.
    assert np.abs(errors).max() < 5e-6
    assert errors.size == 1 or np.sqrt(np.mean(errors**2)) < 6e-7


def test_add_products_gives_the_same_entry_in_any_tile():
    rng = np.random.default_rng(1)
    calls = rng.choice(4, (300, 200), p=[0.5, 0.3, 0.18, 0.02])
    center, scale = rng.uniform(0.1, 1.9, (2, 300))
    whole = compute_tile(calls, center, scale, range(200), range(200))
    np.testing.assert_array_equal(compute_tile(calls, center, scale, range(130, 200), range(9, 99)), whole[130:, 9:99])


@pytest.mark.parametrize("weights", [np.zeros(5), np.full(700, 2.5), np.geomspace(1e-9, 1e9, 999)])
def test_factorize_weights_meets_the_tolerances_with_bytes(weights):
    terms = factorize_weights(weights, 1e-6 * weights)
    term_scales = np.repeat(terms.scales.astype(float), 4 * np.diff(terms.step_offsets))
    actual = np.bincount(terms.variant_indices, term_scales * terms.first_factors * terms.second_factors, len(weights))
    np.testing.assert_allclose(actual, weights, rtol=1e-6)
    np.testing.assert_allclose(terms.weights, actual, rtol=1e-12)
    assert np.isin(terms.first_factors, range(128)).all()
    assert np.isin(terms.second_factors, range(-127, 128)).all()
