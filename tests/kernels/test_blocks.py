"""CallBlock and DosageBlock against dense float64 oracles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ooc.kernels.blocks import CallBlock, DosageBlock
from ooc.kernels.products.linkage import build_bit_planes, compute_correlation
from tests.cohorts import encode_bed_rows

quick_settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def build_random_block(seed, variant_count, sample_count, missing_rate, dosages):
    """Return a scaled block, its copies of ALT and its Z'. Some variants are monomorphic and some all missing."""
    rng = np.random.default_rng(seed)
    copies = rng.binomial(
        2, rng.choice([0, 0.01, 0.3, 0.5, 1], (variant_count, 1)), (variant_count, sample_count)
    ).astype(float)
    if dosages:
        copies = np.round((copies + rng.normal(0, 0.1, copies.shape)).clip(0, 2) * 16384) / 16384
    copies[(rng.random(copies.shape) < missing_rate) | (rng.random((variant_count, 1)) < 0.05)] = np.nan
    if dosages:
        block = DosageBlock.from_data(
            np.where(np.isnan(copies), 65535, copies * 16384).astype(np.uint16), variant_count
        )
    else:
        block = CallBlock.from_bed_rows(encode_bed_rows(copies), sample_count)
    center = rng.uniform(0, 2, variant_count)
    scale = rng.uniform(0.5, 3, variant_count)
    return block.with_scaling(center, scale), copies, np.nan_to_num((copies - center[:, None]) * scale[:, None])


block_cases = st.builds(
    build_random_block,
    st.integers(0, 2**32),
    st.integers(1, 200),
    st.integers(1, 150) | st.integers(2040, 2060),
    st.sampled_from([0, 0.02, 0.5]),
    st.booleans(),
)


def assert_product(actual, left, right):
    # float32 sums: a few ULPs of the sum of the terms' absolute values.
    assert (np.abs(actual - left @ right) <= 3e-6 * (np.abs(left) @ np.abs(right)) + 1e-6 * np.abs(right).sum(0)).all()


@quick_settings
@given(block_cases, st.sampled_from([1, 3, 16, 17, 40]), st.sampled_from([0.0, 0.1, 1.0]))
def test_block_products_match_the_dense_matrix(block_case, column_count, density):
    block, copies, z = block_case
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(block.n_samples, column_count))
    weights = rng.normal(size=(block.n_variants, column_count)) * (rng.random((block.n_variants, 1)) < density)
    out = np.ones((block.n_samples, column_count))
    block.combine(weights, out)
    assert_product(out - 1, z.T, weights)
    assert_product(block.correlate(columns), z, columns)
    for actual, left in zip(block.compute_moments(columns), [z, z**2, np.isnan(copies) * 1.0], strict=True):
        assert_product(actual, left, columns)


@pytest.mark.parametrize("dosages", [False, True])
def test_block_products_span_several_tiles_of_samples(dosages):
    block, _, z = build_random_block(1, 70, 25_003, 0.05, dosages)
    rng = np.random.default_rng(0)
    out = np.zeros((25_003, 18))
    columns = rng.normal(size=out.shape)
    weights = rng.normal(size=(70, 18))
    block.combine(weights, out)
    assert_product(out, z.T, weights)
    assert_product(block.correlate(columns), z, columns)


def test_correlate_does_not_propagate_nan_between_columns():
    block, _, _ = build_random_block(2, 100, 90, 0.1, False)
    columns = np.random.default_rng(0).normal(size=(90, 5))
    columns_with_nan = np.column_stack([columns[:, :1], np.full((90, 4), np.nan)])
    np.testing.assert_array_equal(block.correlate(columns)[:, 0], block.correlate(columns_with_nan)[:, 0])


@quick_settings
@given(block_cases)
def test_block_counts_and_decode_match_the_dense_matrix(block_case):
    block, copies, z = block_case
    np.testing.assert_allclose(block.decode(), z, atol=2e-6)
    np.testing.assert_array_equal(block.count_missing_by_sample(), np.isnan(copies).sum(axis=0))
    variant_mask = np.arange(len(copies)) % 3 == 1
    np.testing.assert_array_equal(
        block.count_missing_by_sample(variant_mask), np.isnan(copies[variant_mask]).sum(axis=0)
    )
    sums = [np.isfinite(copies).sum(axis=1), np.nansum(copies, axis=1), np.nansum(copies**2, axis=1)]
    np.testing.assert_allclose(block.compute_allele_sums(), np.column_stack(sums), rtol=1e-12)
    calls = np.where(np.abs(copies - np.round(copies)) <= 0.1, np.round(copies), 3)
    np.testing.assert_array_equal(block.to_calls().count_codes(), (calls[:, :, None] == np.arange(4)).sum(axis=1))


@quick_settings
@given(block_cases, st.sampled_from([0.1, 0.9]))
def test_take_variants_and_take_samples_match_dense_indexing(block_case, fraction):
    block, copies, z = block_case
    rng = np.random.default_rng(0)
    variant_indices = np.flatnonzero(rng.random(len(z)) < fraction)
    sample_indices = rng.permutation(block.n_samples)[::2]
    selection = block.take_variants(variant_indices).take_samples(sample_indices)
    np.testing.assert_allclose(selection.decode(), z[np.ix_(variant_indices, sample_indices)], atol=2e-6)
    np.testing.assert_array_equal(
        selection.count_missing_by_sample(), np.isnan(copies[np.ix_(variant_indices, sample_indices)]).sum(axis=0)
    )


@pytest.mark.parametrize(("sample_count", "missing_rate"), [(5, 0), (67, 0.5), (2100, 0.02)])
def test_compute_correlation_imputes_missing_calls_with_the_mean(sample_count, missing_rate):
    block, copies, _ = build_random_block(3, 25, sample_count, missing_rate, False)
    means = np.nansum(copies, axis=1, keepdims=True) / np.maximum(np.isfinite(copies).sum(axis=1, keepdims=True), 1)
    centered = np.nan_to_num(copies - means)
    normalized = centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-300)
    planes_and_summaries = list(zip(*build_bit_planes(block), strict=True))
    actual = [[compute_correlation(*a, *b, sample_count) for a in planes_and_summaries] for b in planes_and_summaries]
    np.testing.assert_allclose(actual, normalized @ normalized.T, atol=1e-9)
