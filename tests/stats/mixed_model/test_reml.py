"""REML against a dense implementation, gaston and simulated heritability."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ooc
from ooc.engine.memory.budget import MemoryBudget
from ooc.errors import InputError
from ooc.stats.mixed_model import solver
from tests import mixed_models
from tests.cohorts import simulate_cohort, standardize_copies

DENSE = simulate_cohort(300, 500)
METHODS = ["exact", "matrix-free"]


def run_reml(dense=DENSE, table=None, **options):
    defaults = {"trait": "y", "covar": "sex,age", "qc": False, "pcs": 0, "threads": 1}
    return ooc.reml(dense.open(), pheno=dense.table if table is None else table, **defaults | options)


def fit_reference(dense, y):
    is_observed = y.notna().to_numpy()
    z = standardize_copies(dense.copies)
    fixed = dense.table[["sex", "age"]].assign(one=1).to_numpy(float)
    return mixed_models.fit_dense_reml(z[is_observed] @ z[is_observed].T, fixed[is_observed], y[is_observed].to_numpy())


def simulate_traits(dense, h2, trait_count, seed=0):
    """Draw `trait_count` traits from the mixed model, and return them as options of `run_reml`."""
    rng = np.random.default_rng(seed)
    z = standardize_copies(dense.copies)
    genetic = z @ rng.normal(size=(z.shape[1], trait_count)) / np.sqrt((z**2).sum(axis=1).mean())
    traits = pd.DataFrame(np.sqrt(h2) * genetic + np.sqrt(1 - h2) * rng.normal(size=genetic.shape)).add_prefix("t")
    return {"table": dense.table.join(traits), "trait": list(traits)}


def build_cohort_with_duplicates():
    table = DENSE.table.copy()
    table.loc[280:, "y"] = table["y"].to_numpy()[:20] + np.random.default_rng(0).normal(0, 0.5, 20)
    return replace(DENSE, copies=DENSE.copies[:, np.r_[:280, :20]], table=table)


COHORTS = {
    "calls": lambda: DENSE,
    "dosages": lambda: simulate_cohort(200, 300, dosages=True),
    "more samples than variants": lambda: simulate_cohort(300, 40, causal_fraction=0.5),
    "three variants": lambda: simulate_cohort(200, 3, causal_fraction=1),
    "inbred": lambda: replace(DENSE, copies=2 * np.floor(DENSE.copies / 2)),
    "duplicates": build_cohort_with_duplicates,
}


@pytest.mark.parametrize("name", COHORTS)
def test_reml_methods_match_the_dense_reference(name):
    dense = COHORTS[name]()
    h2, se = fit_reference(dense, dense.table["y"])
    exact, matrix_free = (run_reml(dense, method=method)["y"] for method in METHODS)
    assert [exact["method"], matrix_free["method"]] == METHODS
    assert exact["h2"] == pytest.approx(h2, abs=1e-5)  # float32 eigenvalues
    assert exact["se"] == pytest.approx(se, rel=1e-3)
    assert abs(matrix_free["h2"] - h2) < 3 * matrix_free["mc_error"] < 0.75 * matrix_free["se"]
    assert matrix_free["mean_diagonal"] == pytest.approx(exact["mean_diagonal"], rel=1e-5)


@pytest.mark.parametrize("covariates", ["none", pytest.param("PC1-5", marks=pytest.mark.slow)])
def test_reml_matches_gaston_on_mice(mouse, tmp_path, covariates):
    reference = pd.read_csv(mouse / "reference/reml.tsv", sep="\t").query("peer == 'gaston'")
    expected = reference[reference["covariates"] == covariates].set_index("trait")
    pcs = pd.read_csv(mouse / "reference/pca_eigenvectors.tsv", sep="\t").iloc[:, :7] if covariates != "none" else 0
    options = {"pheno": mouse / "mouse.pheno.tsv", "trait": "CD8,MCH", "pcs": pcs, "cache": tmp_path, "threads": 1}
    ooc.reml(mouse / "mouse.bed", out=tmp_path / "m", **options)
    actual = pd.read_csv(tmp_path / "m.reml.tsv", sep="\t")
    assert list(actual)[:4] == ["trait", "n", "h2", "se"]
    assert list(actual["n"]) == [1410, 1580]
    np.testing.assert_allclose(actual["h2_unscaled"], expected["h2"], atol=1e-4)
    np.testing.assert_allclose(actual[["vg", "ve"]], expected[["vg", "ve"]], rtol=1e-3)
    np.testing.assert_allclose(actual["se"], expected["se_h2_numpy_ai"], rtol=0.01)
    matrix_free = ooc.reml(mouse / "mouse.bed", method="matrix-free", **options).table
    assert ((matrix_free["h2"] - actual["h2"]).abs() < 3 * matrix_free["mc_error"]).all()
    assert (matrix_free["mc_error"] < matrix_free["se"] / 4).all()


@pytest.mark.parametrize("method", METHODS)
def test_reml_handles_missing_values_per_trait(method):
    y = DENSE.table["y"]
    table = DENSE.table.assign(a=y.mask(y.index % 3 == 0), b=y.mask(y.index < 50), c=1e9 * y + 1e10)
    joint = run_reml(table=table, trait="a,y,b,c", method=method)
    assert list(joint.table["n"]) == [200, 300, 250, 300]
    assert joint["c"]["h2"] == pytest.approx(joint["y"]["h2"], abs=1e-5)
    for trait in "ab":
        separate = run_reml(table=table, trait=trait, method=method)[trait]
        assert joint[trait]["h2"] == pytest.approx(separate["h2"], abs=1e-5)
        assert abs(separate["h2"] - fit_reference(DENSE, table[trait])[0]) < 1e-5 + 3 * separate["mc_error"]


@pytest.mark.parametrize(
    ("method", "h2"),
    [("exact", 0.5), *(pytest.param("matrix-free", h2, marks=pytest.mark.slow) for h2 in (0.25, 0.5, 0.75))],
)
def test_reml_is_unbiased_with_nominal_interval_coverage(method, h2):
    dense = simulate_cohort(600, 400, seed=1)
    actual = run_reml(dense, method=method, **simulate_traits(dense, h2, 400)).table
    # The traits share their probes, so that error does not average out.
    assert abs(actual["h2"].mean() - h2) < 3 * np.hypot(actual["h2"].sem(), actual["mc_error"].mean())
    assert ((actual["h2"] - h2).abs() < 1.96 * actual["se"]).mean() == pytest.approx(0.95, abs=0.033)  # 3 binomial SDs
    assert (actual["mc_error"] < actual["se"] / 4).all()


@pytest.mark.slow
def test_reml_mc_error_is_the_standard_deviation_over_seeds():
    exact = run_reml(method="exact")["y"]["h2"]
    estimates = pd.DataFrame([run_reml(method="matrix-free", seed=seed)["y"] for seed in range(80)])
    z_scores = (estimates["h2"] - exact) / estimates["mc_error"]
    assert abs(z_scores.mean()) < 3 / np.sqrt(80)
    assert z_scores.std() == pytest.approx(1, abs=3 / np.sqrt(160))


def test_reml_increases_or_reports_an_insufficient_probe_count(monkeypatch):
    assert "raise --probes" in run_reml(method="matrix-free", probes=4)["y"]["note"]
    monkeypatch.setattr("ooc.pipeline.heritability._PROBE_COUNTS", (4, 63))
    actual = run_reml(method="matrix-free")["y"]
    assert actual["probes"] == 63
    assert pd.isna(actual["note"])


@pytest.mark.parametrize("method", METHODS)
def test_reml_warns_when_h2_is_at_a_bound(method, caplog):
    dense = simulate_cohort(300, 100)
    z = standardize_copies(dense.copies)
    rng = np.random.default_rng(2)
    noise = rng.normal(size=300)
    table = dense.table.assign(none=noise - z @ np.linalg.lstsq(z, noise)[0], all=z @ rng.normal(size=100))
    with caplog.at_level(logging.WARNING):
        actual = run_reml(dense, table, trait="none,all", method=method).table
    assert list(actual["h2"]) == [0, 0.999]
    assert np.isfinite(actual[["se", "vg", "ve"]]).all(axis=None)
    assert "none: h2 is at its lower limit" in caplog.text
    assert "all: h2 is at its upper limit" in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_reml_is_invariant_to_collinear_covariates(method):
    table = DENSE.table.assign(male=2 - DENSE.table["sex"], months=12 * DENSE.table["age"] + 3)
    actual = run_reml(table=table, covar="sex,age,male,months", method=method)["y"]
    assert actual["h2"] == pytest.approx(run_reml(method=method)["y"]["h2"], abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_reml_gives_no_estimate_if_covariates_explain_all_variants(method):
    dense = replace(DENSE, copies=np.tile(DENSE.table["sex"].to_numpy(float), (500, 1)))
    actual = run_reml(dense, method=method)["y"]
    assert np.isnan(actual["h2"])
    assert "cannot be estimated" in actual["note"]


def test_reml_converts_h2_to_the_liability_scale():
    actual = run_reml(trait="y,disease", prevalence=0.05)
    density = stats.norm.pdf(stats.norm.isf(0.05))
    factor = (0.05 * 0.95 / density) ** 2 / (0.3 * 0.7)
    assert actual["disease"]["h2_liability"] == pytest.approx(factor * actual["disease"]["h2"])
    assert actual["disease"]["se_liability"] == pytest.approx(factor * actual["disease"]["se"])
    assert np.isnan(actual["y"]["h2_liability"])


def test_reml_reports_non_convergence(monkeypatch, caplog):
    monkeypatch.setattr(solver, "MAX_STEPS", 6)
    with caplog.at_level(logging.WARNING):
        assert "did not converge" in run_reml()["y"]["note"]
    assert "y: the solver did not converge in 6 steps" in caplog.text


def test_reml_gives_the_same_estimates_with_a_small_memory_budget(monkeypatch):
    y = DENSE.table["y"]
    incomplete_traits = {f"t{k}": y.mask(y.index % 5 == k) for k in range(3)}
    options = {"table": DENSE.table.assign(**incomplete_traits), "trait": list(incomplete_traits)}
    expected = run_reml(method="matrix-free", **options).table
    monkeypatch.setattr(MemoryBudget, "work_bytes", 600_000)
    actual = run_reml(**options).table
    assert set(actual["method"]) == {"matrix-free"}
    np.testing.assert_allclose(actual["h2"], expected["h2"], atol=1e-4)


def test_reml_rejects_the_exact_method_if_it_exceeds_memory():
    with pytest.raises(InputError, match="exact REML on 4,000 samples needs"):
        run_reml(simulate_cohort(4000, 10), method="exact", memory="600MB")


def test_reml_gives_the_same_estimates_with_concurrent_eigendecompositions():
    options = simulate_traits(DENSE, 0.5, 3)
    for index, name in enumerate(options["trait"]):
        options["table"].loc[index::10, name] = np.nan
    actual = run_reml(threads=2, **options).table["h2"]
    np.testing.assert_allclose(actual, run_reml(**options).table["h2"], atol=1e-5)
