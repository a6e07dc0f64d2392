"""PCs that duplicates, relatives and long-range LD do not take over."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import ooc
from ooc.stats.pca import robust
from tests.cohorts import standardize_copies
from tests.conftest import skip_or_fail
from tests.populations import build_cohort, draw_children, draw_populations

GEMMA_EXAMPLES = Path("/usr/share/doc/gemma/example")
VARIANT_COUNT = 8000


@pytest.fixture(scope="module")
def founders():
    """Populations of 140, 54 and 6 samples."""
    return draw_populations(np.random.default_rng(0), [140, 54, 6], VARIANT_COUNT)


def get_scores(result):
    return result.scores.filter(like="PC").to_numpy()


def compute_r_squared(scores, values):
    """Compute the fraction of the variance of `values` that the orthonormal `scores` explain."""
    centered = values - values.mean()
    return ((scores.T @ centered) ** 2).sum() / (centered @ centered)


def append_relatives(founders, kind):
    """Return the haplotypes with relatives appended, and the indices of each added cluster's members."""
    rng = np.random.default_rng(1)
    if kind == "duplicates":
        added = founders[:, :, :20]
        clusters = [[index, 200 + index] for index in range(20)]
    elif kind == "children":
        added = draw_children(rng, founders, [0, 2, 4], [1, 3, 5])
        clusters = [[2 * index, 2 * index + 1, 200 + index] for index in range(3)]
    else:
        added = draw_children(rng, founders, [0] * 8, [1] * 8)
        clusters = [[0, 1, *range(200, 208)]]
    return np.concatenate([founders, added], axis=2), clusters


@pytest.mark.parametrize("kind", ["duplicates", "children", "sibship"])
def test_pca_gives_no_pc_to_relatives_and_keeps_that_of_a_small_population(founders, kind):
    haplotypes, clusters = append_relatives(founders, kind)
    dense = build_cohort(haplotypes)
    sample_indices = np.arange(len(dense.samples))
    result = ooc.pca(dense.open(), pcs=5, prune=False)
    scores = get_scores(result)
    z = standardize_copies(dense.copies)[:, dense.variants["id"].isin(result.loadings["id"])]
    plain_scores = np.linalg.eigh(z @ z.T).eigenvectors[:, -5:]
    related = np.concatenate(clusters)
    assert (plain_scores[related] ** 2).sum(axis=0).max() > 0.8
    assert (scores[related] ** 2).sum(axis=0).max() < 0.5
    assert compute_r_squared(scores[:, :2], np.isin(sample_indices, range(194, 200))) > 0.9
    assert compute_r_squared(scores[:, :2], np.isin(sample_indices, range(140, 194))) > 0.9

    np.testing.assert_allclose(scores.T @ scores, np.eye(5), atol=1e-6)
    np.testing.assert_allclose(z @ result.loadings.filter(like="PC").to_numpy(), scores, atol=1e-5)
    np.testing.assert_allclose(result.eigenvalues, ((z.T @ scores) ** 2).mean(axis=0), rtol=0.25)
    projected = result.project(dense.open()).filter(like="PC") * result.shrinkage
    np.testing.assert_allclose(projected, scores, atol=1e-5)


def test_pca_gives_no_pc_to_a_single_outlier():
    dense = build_cohort(draw_populations(np.random.default_rng(0), [199, 1], VARIANT_COUNT, 0.2))
    assert (get_scores(ooc.pca(dense.open(), pcs=3, prune=False)) ** 2).max() < 0.2


def test_pca_gives_no_pc_to_replicated_inbred_lines(founders):
    dense = build_cohort(founders[[0, 0]][:, :, [*range(200), 0, 0, 1, 1]])
    scores = get_scores(ooc.pca(dense.open(), pcs=4, prune=False))
    assert (scores[[0, 1, 200, 201, 202, 203]] ** 2).sum(axis=0).max() < 0.3


@pytest.mark.parametrize(("prune", "linkage"), [(False, 0.8), (True, 0.3)])
def test_pca_leaves_out_a_long_range_ld_region(founders, prune, linkage):
    rng = np.random.default_rng(2)
    haplotypes = founders.copy()
    is_inverted = rng.random((2, 1, 200)) < 0.4
    region = slice(1000, 1300)
    haplotypes[:, region] = np.where(rng.random((2, 300, 200)) < linkage, is_inverted, rng.random((2, 300, 200)) < 0.4)
    dense = build_cohort(haplotypes)
    result = ooc.pca(dense.open(), pcs=5, prune=prune)
    scores = get_scores(result)
    assert compute_r_squared(scores, is_inverted.sum(axis=(0, 1))) < 0.15
    assert compute_r_squared(scores[:, :2], np.arange(200) < 140) > 0.9
    has_loading = dense.variants["id"].isin(result.loadings["id"])
    assert has_loading[region].mean() < 0.1
    np.testing.assert_allclose(
        standardize_copies(dense.copies)[:, has_loading] @ result.loadings.filter(like="PC").to_numpy(),
        scores,
        atol=1e-5,
    )


def test_pca_is_fitted_once_without_outliers(founders, monkeypatch):
    calls = []
    compute_components = robust.compute_components
    monkeypatch.setattr(robust, "compute_components", lambda *args: calls.append(args) or compute_components(*args))
    ooc.pca(build_cohort(founders).open(), pcs=10, prune=False)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["soynam", "pine", "maize_hybrids"])
def test_pca_of_a_breeding_panel_keeps_the_plain_pcs(shared, tmp_path, monkeypatch, name):
    genotypes = ooc.open(shared / "data" / "breeding" / name / f"{name}.bed", cache=tmp_path)
    actual = ooc.pca(genotypes, pcs=10).eigenvalues
    monkeypatch.setattr(robust, "_MAX_REFITS", 0)
    np.testing.assert_allclose(actual, ooc.pca(genotypes, pcs=10).eigenvalues, rtol=0.02)


@pytest.mark.slow
def test_pca_of_the_liver_cohort_gives_no_pc_to_its_duplicate_pairs(tmp_path):
    if not (GEMMA_EXAMPLES / "HLC.bed.gz").exists():
        skip_or_fail("Debian's gemma-doc is not installed")
    for suffix in ("bed", "bim", "fam"):
        (tmp_path / f"HLC.{suffix}").write_bytes(gzip.decompress((GEMMA_EXAMPLES / f"HLC.{suffix}.gz").read_bytes()))
    weights = np.sort(get_scores(ooc.pca(tmp_path / "HLC.bed", pcs=10, cache=tmp_path)) ** 2, axis=0)
    assert weights[-2:].sum(axis=0).max() < 0.5
    assert weights[-14:, 0].sum() > 0.8  # its small ancestry group keeps PC1
