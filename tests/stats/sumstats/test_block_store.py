"""LD blocks against dense correlations, and their cache."""

import stat

import numpy as np
import pytest
import zarr

from ooc.engine.session import open_session
from ooc.kernels.products.correlation_blocks import SignPlanes, sum_r2_differences
from ooc.options.resources import ResourceOptions
from ooc.stats.ld import block_store
from ooc.stats.ld.block_boundaries import MAX_BLOCK_SIZE, VariantMap, choose_boundaries
from ooc.stats.ld.block_store import open_ld_blocks
from tests.gwas_cohorts import HOTSPOTS, VARIANT_COUNT, VARIANTS, open_copies, simulate_study

COPIES = simulate_study().reference_copies


def build_blocks(cache_directory, copies=COPIES, variants=VARIANTS):
    with open_session(ResourceOptions(threads=1), cache_directory):
        return open_ld_blocks(open_copies(copies, variants))


@pytest.mark.parametrize("missing_rate", [0, 0.02])
def test_open_ld_blocks_cuts_at_hotspots_and_stores_tapered_correlations(tmp_path, missing_rate):
    copies = COPIES.copy()
    copies[np.random.default_rng(0).random(copies.shape) < missing_rate] = np.nan
    blocks = build_blocks(tmp_path, copies)
    assert blocks.boundaries.tolist() == [0, *HOTSPOTS, VARIANT_COUNT]
    block_copies = copies[blocks.get_variant_slice(1)]
    expected = np.corrcoef(np.nan_to_num(block_copies - np.nanmean(block_copies, axis=1, keepdims=True)))
    actual = blocks.readers[1].read_correlations()
    distances = np.subtract.outer(*[np.arange(len(actual))] * 2)
    decay_rate = -np.log(np.polyfit(np.diag(expected, -10), np.diag(actual, -10), 1)[0]) / 10
    assert 0 < decay_rate < 0.02
    np.testing.assert_allclose(actual, np.tril(expected * np.exp(-decay_rate * abs(distances))), atol=1e-4)  # int16
    expected_scores = np.square(actual + np.tril(actual, -1).T).sum(axis=0)
    np.testing.assert_allclose(blocks.ld_scores[blocks.get_variant_slice(1)], expected_scores, rtol=1e-3)


def test_sum_r2_differences_matches_dense_correlations_of_imputed_calls():
    copies = COPIES[:60, :130].copy()
    copies[np.random.default_rng(0).random(copies.shape) < 0.1] = np.nan
    copies[::2] = 2 - copies[::2]
    planes = SignPlanes.from_block(open_copies(copies, VARIANTS[:60]).stripes[0])
    imputed = np.where(np.isnan(copies), np.rint(np.nanmean(copies, axis=1, keepdims=True)), copies)
    r2 = np.triu(np.tril(np.corrcoef(imputed) ** 2, 10), 1)
    r2[r2 <= 0.1] = 0
    actual = sum_r2_differences(planes, np.minimum(np.arange(60) + 11, 60), 0.1)
    np.testing.assert_allclose(actual, r2.sum(axis=1) - r2.sum(axis=0), atol=1e-5)


def test_open_ld_blocks_is_independent_of_the_order_of_variants(tmp_path):
    order = np.random.default_rng(0).permutation(VARIANT_COUNT)
    shuffled = build_blocks(tmp_path, COPIES[order], VARIANTS.iloc[order].reset_index(drop=True))
    np.testing.assert_array_equal(order[shuffled.variant_indices], np.arange(VARIANT_COUNT))
    np.testing.assert_allclose(shuffled.ld_scores, build_blocks(tmp_path).ld_scores, rtol=1e-5)


def test_open_ld_blocks_has_no_correlation_between_contigs(tmp_path):
    blocks = build_blocks(tmp_path, COPIES[:40], VARIANTS[:40].assign(chrom=np.repeat(["a", "b"], 20)))
    (reader,) = blocks.readers
    assert not reader.read_correlations()[20:, :20].any()


def test_open_ld_blocks_writes_a_private_zarr_group(tmp_path):
    blocks = build_blocks(tmp_path)
    (directory,) = tmp_path.glob("ld-*")
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    group = zarr.open_group(directory / "ld.zarr", mode="r")
    np.testing.assert_array_equal(group["boundaries"][:], blocks.boundaries)
    np.testing.assert_allclose(group["correlations"][:50] / 32767, blocks.readers[0].read_correlations()[:50, 0], 1e-6)


def test_open_ld_blocks_reuses_the_store_only_for_the_same_genotypes(tmp_path, monkeypatch):
    expected = build_blocks(tmp_path).ld_scores
    with monkeypatch.context() as patch:
        patch.setattr(block_store, "_write_store", None)
        np.testing.assert_array_equal(build_blocks(tmp_path).ld_scores, expected)
    assert not np.allclose(build_blocks(tmp_path, COPIES[:, :100]).ld_scores, expected)


@pytest.mark.parametrize("key", ["zarr.json", "correlations/c/1", "boundaries/c/0"])
def test_open_ld_blocks_rebuilds_a_store_with_a_truncated_file(tmp_path, key):
    expected = build_blocks(tmp_path).readers[1].read_correlations()
    (path,) = tmp_path.glob(f"ld-*/ld.zarr/{key}")
    path.write_bytes(path.read_bytes()[:10])
    np.testing.assert_array_equal(build_blocks(tmp_path).readers[1].read_correlations(), expected)


def test_variant_map_prefers_a_complete_genetic_map():
    variants = VARIANTS[:4].assign(cm=[0, 0.1, 0.2, 3.0])
    assert VariantMap.from_variants(variants).get_coordinates().tolist() == [0, 0.1, 0.2, 3.0]
    incomplete = variants.assign(cm=[0.1, 0, 0.2, 3.0])
    assert VariantMap.from_variants(incomplete).get_coordinates().tolist() == variants["pos"].tolist()


def test_choose_boundaries_limits_the_block_size_under_uniformly_high_ld():
    sizes = np.diff(choose_boundaries(np.full(10_001, 1e4)))
    assert sizes.sum() == 10_000
    assert MAX_BLOCK_SIZE / 2 < sizes.min() <= sizes.max() <= MAX_BLOCK_SIZE
