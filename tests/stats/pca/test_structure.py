"""Filters and PCA on small cohorts."""

import numpy as np
import pytest

import ooc
from ooc.engine.memory.budget import MemoryBudget
from tests.cohorts import simulate_cohort, standardize_copies


def test_qc_labels_each_failure_with_its_filter():
    dense = simulate_cohort(100, 40, missing_rate=0)
    dense.copies[0] = 0
    dense.copies[1] = np.arange(100) == 0
    dense.copies[2, :20] = np.nan
    dense.copies[3] = 1
    dense.copies[10:20, 99] = np.nan
    dense.variants.loc[4, "alt"] = "T"
    dense.variants.loc[39, "chrom"] = "chrX"
    result = ooc.qc(dense.open(), hwe=1e-10, ambiguous=False)
    failed = {index: cause for index, cause in result.variants["failed"].items() if cause != "."}
    assert failed == {0: "monomorphic", 1: "maf", 2: "geno", 3: "hwe", 4: "ambiguous", 39: "chromosome"}
    assert result.samples["failed"].tolist() == ["."] * 99 + ["mind"]
    unfiltered = ooc.qc(dense.open(), qc=False).passed
    assert (unfiltered.n_samples, unfiltered.n_variants) == (100, 39)


@pytest.mark.parametrize(
    ("is_haploid", "max_chromosome", "autosomes", "expected_pass_fraction"),
    [(1, 23, None, 0), (0, 23, None, 1), (1, 29, None, 1), (1, 23, 23, 1)],
)
def test_qc_reads_chromosome_23_as_x_only_with_human_numbering_and_haploid_males(
    is_haploid, max_chromosome, autosomes, expected_pass_fraction
):
    dense = simulate_cohort(100, 40, missing_rate=0)
    dense.variants.loc[30:, "chrom"] = "23"
    dense.variants.loc[39, "chrom"] = str(max_chromosome)
    if is_haploid:
        is_male = dense.samples["sex"].to_numpy() == 1
        dense.copies[30:, is_male] = 2 * (dense.copies[30:, is_male] > 1)
    variants = ooc.qc(dense.open(), autosomes=autosomes, maf=0).variants
    assert (variants["failed"][30:] == ".").mean() == expected_pass_fraction


@pytest.mark.parametrize(
    ("sample_count", "variant_count", "pcs"), [(12, 300, 11), (300, 9, 9), (200, 600, 3), (150, 400, 30)]
)
def test_pca_matches_the_svd_and_its_loadings_reproduce_its_scores(sample_count, variant_count, pcs):
    dense = simulate_cohort(sample_count, variant_count)
    result = ooc.pca(dense.open(), pcs=pcs, prune=False, qc=False)
    z = standardize_copies(dense.copies)[:, dense.variants["id"].isin(result.loadings["id"])]
    scores = result.scores.filter(like="PC").to_numpy()
    squared_singular_values = np.linalg.svd(z, compute_uv=False)[:pcs] ** 2
    np.testing.assert_allclose(scores.T @ scores, np.eye(pcs), atol=1e-6)
    np.testing.assert_allclose(z @ result.loadings.filter(like="PC").to_numpy(), scores, atol=1e-5)
    np.testing.assert_allclose(result.eigenvalues, squared_singular_values / z.shape[1], rtol=1e-3)


def test_pca_restarts_when_its_basis_fills_memory(monkeypatch):
    dense = simulate_cohort(400, 600)
    expected = ooc.pca(dense.open(), pcs=4, prune=False).eigenvalues
    monkeypatch.setattr(MemoryBudget, "work_bytes", 4 * 400 * 200)
    np.testing.assert_allclose(ooc.pca(dense.open(), pcs=4, prune=False).eigenvalues, expected, rtol=2e-3)


def test_pca_rejects_a_pc_count_above_the_rank():
    dense = simulate_cohort(40, 30)
    dense.copies[:] = dense.copies[np.arange(30) % 3]
    with pytest.raises(ooc.InputError, match="have only 3"):
        ooc.pca(dense.open(), pcs=5, prune=False, qc=False)
