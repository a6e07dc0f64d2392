"""Every operation of each back end, against a dense float64 oracle."""

import numpy as np
import pytest

from ooc.backends.cpu import CpuBackend
from ooc.kernels.products.king import ROWS_PER_PANEL
from tests.cohorts import simulate_cohort, standardize_copies


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def backend(request):
    return CpuBackend() if request.param == "cpu" else request.getfixturevalue("gpu_backend")


@pytest.fixture(params=[False, True], ids=["calls", "dosages"])
def dosages(request):
    return request.param


def open_stripes(dense):
    return dense.open().standardised(np.nanmean(dense.copies, axis=1) / 2).stripes


def assert_close(actual, expected):
    """The CPU accumulates in float32 within a stripe, which keeps about six digits of the largest entry."""
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_backend_products_over_several_stripes_match_the_dense_matrix(backend, dosages):
    dense = simulate_cohort(37, 4300, dosages=dosages)
    stripes = open_stripes(dense)
    matrix = standardize_copies(dense.copies)
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(37, 3)).astype(np.float32)
    weights = rng.normal(size=(4300, 3)).astype(np.float32)
    variant_mask = rng.random((4300, 3)) < 0.5
    stripe_indices = range(len(stripes))
    assert len(stripes) > 1

    assert_close(backend.correlate(stripe_indices, stripes, columns), matrix.T @ columns)
    out = np.ones((37, 3))
    backend.add_product(stripe_indices, stripes, weights, out)
    assert_close(out, 1 + matrix @ weights)
    out = np.zeros((37, 3))
    backend.add_gram_product(stripe_indices, stripes, columns, variant_mask, out)
    assert_close(out, matrix @ (matrix.T @ columns * variant_mask))
    tile = backend.compute_gram_tile(((block, block) for block in stripes), 0)
    assert_close(np.tril(tile), np.tril(matrix @ matrix.T))


def test_backend_products_take_stripes_that_are_not_consecutive(backend):
    dense = simulate_cohort(20, 8300)
    stripes = open_stripes(dense)
    matrix = standardize_copies(dense.copies)[:, np.r_[stripes.get_variant_slice(0), stripes.get_variant_slice(2)]]
    columns = np.random.default_rng(1).normal(size=(20, 2)).astype(np.float32)
    weights = backend.correlate([0, 2], stripes, columns)
    assert_close(weights, matrix.T @ columns)
    out = np.zeros((20, 2))
    backend.add_product([0, 2], stripes, weights.astype(np.float32), out)
    assert_close(out, matrix @ weights)


def test_backend_products_keep_each_column_at_its_own_precision(backend, dosages):
    dense = simulate_cohort(601, 77, dosages=dosages)
    stripes = open_stripes(dense)
    matrix = standardize_copies(dense.copies)
    rng = np.random.default_rng(2)
    magnitudes = np.logspace(-12, 12, 19)
    columns = (rng.normal(size=(601, 19)) * magnitudes).astype(np.float32)
    weights = (rng.normal(size=(77, 19)) * magnitudes).astype(np.float32)
    columns[:, 4] = weights[:, 4] = 0
    assert_close(backend.correlate([0], stripes, columns) / magnitudes, matrix.T @ columns / magnitudes)
    out = np.zeros((601, 19))
    backend.add_product([0], stripes, weights, out)
    assert_close(out / magnitudes, matrix @ weights / magnitudes)


def test_backend_block_sums_match_the_dense_matrix(backend, dosages):
    dense = simulate_cohort(301, 150, dosages=dosages)
    (block,) = open_stripes(dense)
    matrix = standardize_copies(dense.copies)
    is_missing = np.isnan(dense.copies)
    assert is_missing.any()
    rng = np.random.default_rng(3)
    columns = rng.normal(size=(301, 5)).astype(np.float32)
    moments = backend.compute_moments(block, columns)
    for actual, factor in zip(moments, [matrix.T, matrix.T**2, is_missing], strict=True):
        assert_close(actual, factor @ columns)

    for variants in (np.arange(64), np.arange(64, 150)):
        gram = backend.compute_variant_gram(block.take_variants(variants))
        assert_close(gram, matrix[:, variants].T @ matrix[:, variants])

    assert_close(backend.compute_stripe_gram(0, open_stripes(dense)), matrix.T @ matrix)

    alt_weights, missing_scores = rng.normal(size=(2, 150, 3)).astype(np.float32)
    scores = np.zeros((301, 3))
    backend.add_scores([(block, alt_weights, missing_scores)] * 2, scores)
    assert_close(scores, 2 * (np.nan_to_num(dense.copies).T @ alt_weights + is_missing.T @ missing_scores))


@pytest.mark.parametrize("include_calls", [True, False])
def test_backend_king_distances_equal_the_dense_counts(backend, include_calls):
    dense = simulate_cohort(270, 150)
    (block,) = open_stripes(dense)
    first = dense.copies[:, 200:, None]
    second = dense.copies[:, None, :]
    expected = (np.isnan(first) & (second == 1) | (first == 1) & np.isnan(second)).sum(axis=0)
    expected += include_calls * np.nansum((first - second) ** 2, axis=0).astype(int)
    out = np.zeros((2, 270, ROWS_PER_PANEL), np.int32)
    backend.add_king_distances([(block.take_samples(np.arange(200, 270)), block)] * 2, 200, out, include_calls)
    actual = out.transpose(0, 2, 1).reshape(-1, 270)[:70]
    np.testing.assert_array_equal(np.tril(actual, 199), np.tril(2 * expected, 199))
