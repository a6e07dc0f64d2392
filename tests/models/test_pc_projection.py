"""New samples on the PCs of others, against the populations that they were drawn from."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from tests.cohorts import simulate_cohort, standardize_copies
from tests.models.helpers import isolate_sample, read_output_table, recode_variants, select_subset

# Many variants for few samples, so that projections shrink by a quarter.
DENSE = simulate_cohort(400, 2000, fold_count=4)
PANEL = select_subset(DENSE, slice(60))
NEW = select_subset(DENSE, slice(60, None))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pca():
    return ooc.pca(PANEL.open(), pcs=2, threads=1)


def compute_population_distance(scores, dense):
    """Return the difference in mean PC1 between the two populations."""
    return np.diff(scores["PC1"].groupby(dense.table["group"]).mean())[0]


@pytest.mark.parametrize("variants", [slice(None), slice(None, None, 2)])
def test_project_corrects_shrinkage_between_populations(pca, variants):
    ratio = compute_population_distance(
        pca.project(select_subset(NEW, variants=variants).open()), NEW
    ) / compute_population_distance(pca.scores, PANEL)
    assert ratio == pytest.approx(1, abs=0.08)
    assert ratio * pca.shrinkage["PC1"] < 0.85


def test_project_matches_a_dense_svd():
    pca = ooc.pca(PANEL.open(), pcs=1, qc=False, prune=False, threads=1)
    _, singular_values, right_vectors = np.linalg.svd(standardize_copies(PANEL.copies), full_matrices=False)
    p = np.nanmean(PANEL.copies, axis=1, keepdims=True) / 2
    expected = (
        right_vectors[0]
        @ np.nan_to_num((NEW.copies - 2 * p) / np.sqrt(2 * p * (1 - p)).clip(min=1e-3))
        / singular_values[0]
    )
    actual = pca.project(recode_variants(NEW).open())["PC1"] * pca.shrinkage["PC1"]
    np.testing.assert_allclose(actual * np.sign(actual @ expected), expected, atol=1e-3)


def test_pca_panel_gives_the_same_pcs_from_genotypes_or_loadings(pca):
    PANEL.write_bed("panel")
    recode_variants(NEW).write_bed("new")
    isolate_sample(NEW, 3, "0").write_bed("one")
    for arguments in [
        "panel --out p",
        "new --panel panel.bed --out a",
        "new --panel p.loadings.tsv --out b",
        "one --panel p.loadings.tsv --out c",
    ]:
        assert run_cli(["pca", *arguments.split(), "--pcs", "2", "--threads", "1"]) == 0
    expected = pca.project(NEW.open())
    names = ["PC1", "PC2"]
    np.testing.assert_allclose(read_output_table("a.eigenvec")[names], expected[names], atol=1e-5)
    np.testing.assert_allclose(read_output_table("b.eigenvec")[names], expected[names], atol=1e-5)
    np.testing.assert_allclose(read_output_table("c.eigenvec")[names], expected[names][3:4], atol=1e-5)
    pd.testing.assert_frame_equal(read_output_table("a.panel.eigenvec"), read_output_table("p.eigenvec"))


def test_project_refuses_a_panel_on_another_build(pca):
    shifted = select_subset(NEW)
    shifted.variants = shifted.variants.assign(pos=shifted.variants["pos"] + 1, id=".")
    with pytest.raises(ooc.InputError, match="one build"):
        pca.project(shifted.open())
    with pytest.raises(ooc.InputError, match="one build"):
        ooc.pca(shifted.open(), panel=PANEL.open(), pcs=1)


OPTIONS = {"pheno": DENSE.table, "trait": "y", "model": "ancestry", "folds": 4, "threads": 1}


def test_fit_saves_the_pcs_of_a_panel(pca):
    # A model fills a missing call with its own cohort's mean, and a projection with the panel's.
    complete = replace(NEW, copies=np.nan_to_num(NEW.copies)).open()
    model = ooc.fit(complete, panel=PANEL.open(), pcs=2, **OPTIONS)
    design = np.column_stack([np.ones(340), pca.project(complete)[["PC1", "PC2"]]])
    expected = design @ np.linalg.lstsq(design, NEW.table["y"])[0]
    np.testing.assert_allclose(ooc.predict(model, complete).predictions["predicted"], expected, atol=1e-4)


def test_fit_saves_pcs_from_an_eigenvec_only_with_its_loadings():
    genotypes = NEW.open()
    ooc.pca(genotypes, pcs=1, out="p", threads=1)
    from_file, computed = (ooc.fit(genotypes, pcs=pcs, **OPTIONS) for pcs in ("p.eigenvec", 1))
    actual, expected = (ooc.predict(model, PANEL.open()).predictions for model in (from_file, computed))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    table = read_output_table("p.eigenvec")
    table.assign(PC1=table["PC1"].to_numpy()[::-1]).to_csv("p.eigenvec", sep="\t", index=False)
    with pytest.raises(ooc.InputError, match="does not give the PC1"):
        ooc.fit(genotypes, pcs="p.eigenvec", **OPTIONS)
    Path("p.loadings.tsv").unlink()
    with pytest.raises(ooc.InputError, match="without loadings"):
        ooc.fit(genotypes, pcs="p.eigenvec", **OPTIONS)
    assert ooc.fit(genotypes, pcs="p.eigenvec", **OPTIONS | {"model": "prs.adj"}).equations[0].model == "prs.adj"
