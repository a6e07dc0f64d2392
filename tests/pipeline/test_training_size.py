"""Estimating a study's cost, and refusing training that cannot fit before the first pass."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.engine.session import open_session
from ooc.predictors.prs import thresholding
from ooc.study import dry_run
from tests.cohorts import simulate_cohort
from tests.predictors.lasso.test_lasso import build_batch


def simulate_inputs(sample_count, variant_count, cache):
    """Return genotypes that are not yet converted, and a table with the trait y."""
    rng = np.random.default_rng(0)
    genotypes = ooc.open(rng.integers(3, size=(variant_count, sample_count)).astype(np.float32), cache=cache)
    return genotypes, genotypes.samples[["FID", "IID"]].assign(y=rng.normal(size=sample_count))


@pytest.mark.parametrize("command", [ooc.cross_validate, ooc.fit])
@pytest.mark.parametrize(
    ("model", "settings", "shape"),
    [("gblup", {"gblup": {"method": "exact"}}, (3000, 20)), ("enet", {}, (40, 200_000))],
)
def test_check_training_memory_refuses_before_converting(tmp_path, command, model, settings, shape):
    genotypes, table = simulate_inputs(*shape, tmp_path / "cache")
    with pytest.raises(ooc.InputError, match=rf"Raise memory=.* {model} on {shape[0]:,} samples"):
        command(genotypes, pheno=table, trait="y", model=["prs", model, "stack"], settings=settings, memory="550MB")
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "shape"),
    [
        ("prs", {"prs": {"thresholds": np.linspace(0.01, 1, 200).tolist()}}, (12_000, 8)),
        ("ridge", {"ridge": {"penalties": [1]}}, (4900, 8)),
    ],
)
def test_check_training_memory_reports_a_sufficient_limit(tmp_path, model, settings, shape):
    genotypes, table = simulate_inputs(*shape, tmp_path / "cache")
    options = {"pheno": table, "trait": "y", "model": model, "settings": settings, "pcs": 0, "threads": 1}
    with pytest.raises(ooc.InputError, match="largest training stage") as refusal:
        ooc.cross_validate(genotypes, memory="500MB", **options)
    required_memory = re.search(r"needs (\S+)\. Raise memory=", str(refusal.value))[1]
    assert len(ooc.cross_validate(genotypes, memory=required_memory, **options).predictions) == shape[0]


def test_check_training_memory_counts_only_the_samples_with_the_trait(tmp_path):
    genotypes, table = simulate_inputs(3000, 20, tmp_path / "cache")
    settings = {"gblup": {"method": "exact"}}
    model = ooc.fit(genotypes, pheno=table[:200], trait="y", model="gblup", settings=settings, pcs=0, memory="550MB")
    assert model.equations[0].samples == 200


def test_prs_divides_the_fits_of_one_trait_where_their_effects_exceed_the_budget(monkeypatch):
    batch = build_batch(simulate_cohort(100, 200), held_out=[(fold,) for fold in range(5)])
    batch = replace(batch, get_pruned_indices=lambda: np.arange(200))

    def compute_scores():
        return [[score.held_out for score in step.scores.values()] for step in thresholding.Prs().iterate_steps(batch)]

    with open_session() as engine:
        expected = compute_scores()
        monkeypatch.setattr(thresholding, "_EFFECT_BYTES", engine.budget.work_bytes // 500)  # two fits at a time
        np.testing.assert_allclose(compute_scores(), expected, atol=1e-6)


@pytest.fixture
def estimate_lasso(tmp_path, monkeypatch):
    """Return a function from lines of a study file to the lasso's row of `--dry-run`."""
    monkeypatch.setattr(dry_run, "_measure_seconds_per_genotype", lambda _: 1e-6)
    monkeypatch.setattr(dry_run, "_STEP_SECONDS", 0)
    simulate_cohort(200, 150).write_bed(tmp_path / "data")

    def estimate_stage(*lines):
        common = ['genotypes = "data.bed"', 'pheno = "data.pheno.tsv"', 'trait = ["y"]', 'model = ["lasso"]']
        (tmp_path / "study.toml").write_text("\n".join([*common, "threads = 1", *lines]))
        return ooc.run(tmp_path / "study.toml", dry_run=True).stages.set_index("stage").loc["lasso"]

    return estimate_stage


def test_estimate_counts_every_size_of_a_sweep(estimate_lasso):
    actual = estimate_lasso("[lasso]", 'top = "sweep"')
    pd.testing.assert_series_equal(actual, estimate_lasso("[lasso]", "top = [5, 10, 20, 50, 100, 150]"))
    assert actual["passes"] == 6 * estimate_lasso()["passes"]


def test_estimate_divides_the_products_among_the_workers(estimate_lasso):
    """A dry run starts no worker, so it needs no queue."""
    actual = estimate_lasso("[cluster]", 'kind = "local"', "workers = 2", "threads = 2")
    assert actual["seconds"] == pytest.approx(estimate_lasso()["seconds"] / 4)
