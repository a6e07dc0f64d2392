"""Clumping against plink's, and the LD graph against dense correlations."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ooc
from ooc.options.groups import LdWindowOptions
from ooc.predictors.prs.clump import Clump
from ooc.stats.ld.pruning import build_ld_graph
from tests.cohorts import simulate_cohort
from tests.predictors.lasso.test_lasso import build_batch, collect_path


def test_build_ld_graph_finds_every_link_across_stripes():
    dense = simulate_cohort(120, 9000, missing_rate=0.05)
    genotypes = dense.open()
    copies = np.ma.masked_invalid(dense.copies)
    assert len(genotypes.stripes) > 1
    starts, stops, predecessors = build_ld_graph(genotypes, LdWindowOptions(window_kb=50, r2=0.1))
    chrom = dense.variants["chrom"].to_numpy()
    expected = set()
    for distance in range(1, 6):
        a = (copies[distance:] + 0 * copies[:-distance]).anom(axis=1)
        b = (copies[:-distance] + 0 * copies[distance:]).anom(axis=1)
        r2 = (a * b).sum(axis=1) ** 2 / ((a * a).sum(axis=1) * (b * b).sum(axis=1))
        is_linked = (r2.filled(0) > 0.1 + 1e-12) & (chrom[distance:] == chrom[:-distance])
        expected |= {(j + distance, j) for j in np.flatnonzero(is_linked)}
    assert set(zip(np.arange(9000).repeat(stops - starts), predecessors, strict=True)) == expected


@pytest.mark.parametrize(("r2", "window", "threshold"), [(0.2, 250, 1.0), (0.05, 25, 0.05)])
def test_clump_selects_the_index_variants_of_plink(program, tmp_path, r2, window, threshold):
    """plink's r2 is of estimated haplotypes. In inbred lines that is the r2 of genotypes."""
    dense = simulate_cohort(300, 500, missing_rate=0)
    dense.copies = 2.0 * (dense.copies > np.median(dense.copies, axis=1, keepdims=True).clip(0.5, 1.5))
    dense.write_bed(tmp_path / "c")
    batch = build_batch(dense, covariates=())
    fit = batch.fits[0]
    p = stats.pearsonr(dense.copies[:, fit.train_mask], fit.response[None, fit.train_mask], axis=1).pvalue
    pd.DataFrame({"SNP": dense.variants["id"], "P": p}).to_csv(tmp_path / "p.tsv", sep="\t", index=False)
    flags = f"--bfile c --clump p.tsv --clump-p1 {threshold} --clump-p2 1 --clump-r2 {r2} --clump-kb {window} --out c"
    subprocess.run(
        [program("plink1.9"), *flags.split(), "--threads", "1"], cwd=tmp_path, check=True, capture_output=True
    )
    ((_, weights, _),) = collect_path(Clump(r2=r2, window_kb=window, thresholds=(threshold,)), batch)
    expected = set(pd.read_csv(tmp_path / "c.clumped", sep=r"\s+")["SNP"])
    assert set(dense.variants["id"][weights != 0]) == expected
    assert 10 < len(expected) < (p <= threshold).sum()


def test_clump_matches_the_accuracy_of_plink_on_mice(mouse, tmp_path):
    mice = ooc.open(mouse / "mouse.bed", cache=tmp_path)
    summary = pd.read_csv(mouse / "reference" / "pt_summary.tsv", sep="\t").query("variants == 'clumped'")
    result = ooc.cross_validate(
        mice.select(variants=mice.variants["pos"].to_numpy() > 0),
        pheno=mouse / "mouse.pheno.tsv",
        trait="CD8",
        folds=mouse / "mouse.folds.tsv",
        pcs=pd.read_csv(mouse / "reference" / "pca_eigenvectors.tsv", sep="\t").iloc[:, :7],
        model="clump.adj",
        settings={"clump": {"window_kb": 5000}},
        threads=1,
    )
    np.testing.assert_allclose(result.curves["r"], summary["r_pooled"], atol=0.02)
