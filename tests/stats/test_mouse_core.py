"""QC, GWAS, PCA and thresholded scores against the peers' results on the real mice."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli


@pytest.fixture(scope="module")
def mice(mouse, tmp_path_factory):
    return ooc.open(mouse / "mouse.bed", cache=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def incomplete_mice(mouse, tmp_path_factory):
    return ooc.open(mouse / "reference" / "gaps.bed", cache=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def reference(mouse):
    return lambda name: pd.read_csv(mouse / "reference" / f"{name}.tsv", sep="\t")


@pytest.fixture(scope="module")
def five_pcs(reference):
    return reference("pca_eigenvectors").iloc[:, :7]


def test_qc_matches_the_reference(mice, incomplete_mice, reference):
    for genotypes, name in [(mice, "qc_variants"), (incomplete_mice, "gaps_qc_variants")]:
        result = ooc.qc(genotypes, mind=1)
        expected = reference(name)
        actual = result.variants
        counts = actual[["n_hom_alt", "n_het", "n_hom_ref", "n_missing"]]
        np.testing.assert_array_equal(counts, expected[["n_hom_a1", "n_het", "n_hom_a2", "n_missing"]])
        np.testing.assert_allclose(actual["alt_freq"], expected["a1_freq"], atol=1e-6)
        np.testing.assert_allclose(actual["hwe_p"], expected["hwe_p"], rtol=1e-4)
    np.testing.assert_array_equal(result.samples["n_missing"], reference("gaps_qc_samples")["n_missing"])
    assert ooc.qc(mice).passed.n_variants == 10_783
    assert ooc.qc(mice, hwe=1e-6).passed.n_variants == 10_783 - 806


@pytest.mark.parametrize(("name", "suffix"), [("gwas_linear", ""), ("gaps_gwas_linear", "_meanimpute")])
def test_linear_gwas_matches_the_reference(mouse, mice, incomplete_mice, reference, five_pcs, name, suffix):
    expected = reference(name).dropna()
    result = ooc.gwas(incomplete_mice if suffix else mice, pheno=mouse / "mouse.pheno.tsv", trait="CD8", pcs=five_pcs)
    actual = result["CD8"].set_index("id").loc[expected["ID"]].reset_index()
    beta, se, p = (expected[column + suffix] for column in ("BETA", "SE", "P"))
    assert (np.abs(actual["beta"] - beta) <= 1e-3 * se).all()
    np.testing.assert_allclose(actual["se"], se, rtol=1e-4)
    np.testing.assert_allclose(actual["log10_p"], np.log10(p), atol=1e-3)


@pytest.mark.parametrize("seed", [1, 2])
def test_pca_matches_the_reference(mice, reference, seed):
    result = ooc.pca(mice, pcs=10, prune=False, seed=seed)
    np.testing.assert_allclose(result.eigenvalues, reference("pca_eigenvalues")["eigenvalue"], rtol=1e-4)
    cosines = (result.scores.filter(like="PC") * reference("pca_eigenvectors").filter(like="PC")).sum()
    assert (cosines.abs() >= 0.9999).all()


def compute_curve_errors(curves, reference, variants):
    expected = reference("pt_summary").query("variants == @variants")
    merged = curves.merge(
        expected.assign(model="prs." + expected["gwas"], threshold=expected["p_max"]), on=["model", "threshold"]
    )
    assert len(merged) == 22
    return (merged["r"] - merged["r_pooled"]).abs()


@pytest.mark.parametrize("variants", ["all", "pruned"])
def test_cross_validate_matches_the_reference_threshold_curves(mouse, mice, reference, five_pcs, variants):
    result = ooc.cross_validate(
        mice,
        pheno=mouse / "mouse.pheno.tsv",
        trait="CD8",
        folds=mouse / "mouse.folds.tsv",
        model="prs.unadj,prs.adj",
        pcs=five_pcs,
        prune=False,
        extract=mouse / "reference" / "pruned_variants.txt" if variants == "pruned" else None,
    )
    assert compute_curve_errors(result.curves, reference, variants).max() < 1e-4


def test_cv_command_ranks_the_models_and_matches_the_reference_curves(mouse, reference, tmp_path, capsys):
    command = f"cv {mouse}/mouse.bed --pheno {mouse}/mouse.pheno.tsv --trait CD8 --folds {mouse}/mouse.folds.tsv"
    models = "ancestry,prs.unadj,prs.adj,prs"
    assert run_cli([*command.split(), "--model", models, "--out", str(tmp_path / "results")]) == 0
    assert "prs.unadj" in capsys.readouterr().out
    r = pd.read_csv(tmp_path / "results" / "metrics.tsv", sep="\t").set_index("model")["r"]
    assert r["prs"] > 0.62 > r["prs.unadj"] > r["ancestry"] > 0.4
    assert (
        compute_curve_errors(pd.read_csv(tmp_path / "results" / "curves.tsv", sep="\t"), reference, "pruned").max()
        < 0.05
    )
