"""`score`, `ancestry`, `z`, absolute risk and accuracy from `predict`, against simulated truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ooc
from tests.models.helpers import read_output_table
from tests.models.structured_cohorts import simulate_families, simulate_populations

# 120 training and 300 new samples of the minority give its mean z a standard error of 0.11.
MAX_MEAN_ERROR = 0.3
MAX_SD_ERROR = 0.13


@pytest.fixture(scope="module")
def wide_cohort():
    """Variants outnumber training samples, so in-sample scores have several times the variance of new ones."""
    return simulate_populations(600, 1500, 4000, 1000, linkage=0.3)


@pytest.fixture(scope="module")
def wide_model(wide_cohort):
    return wide_cohort.fit(model="gblup")


@pytest.fixture(scope="module")
def linked_cohort():
    return simulate_populations(600, 1500, 1000, 10, linkage=0.9)


def assert_calibrated(z, groups):
    assert z.notna().all()
    assert z.groupby(groups).mean().abs().max() < MAX_MEAN_ERROR
    assert (z.groupby(groups).std() - 1).abs().max() < MAX_SD_ERROR


@pytest.mark.parametrize(
    "options", [{"model": "gblup", "settings": {"gblup": {"h2": 0.3}}}, {"model": "ancestry,prs,gblup,stack"}]
)
def test_score_and_export_omit_an_environmental_difference(linked_cohort, options, tmp_path):
    """The populations differ by 2 in `env`. Under strong LD, adjusted GBLUP weights alone take up a fifth of that."""
    model = linked_cohort.fit(trait="env", export=tmp_path / "w.txt", **options)
    predictions = ooc.predict(model, linked_cohort.open_new()).predictions
    np.testing.assert_allclose(predictions["score"] + predictions["ancestry"], predictions["genetic"])
    if model.score_weights.any():
        scores = ooc.score(linked_cohort.open_new(), weights=tmp_path / "w.txt").scores["SCORE1_SUM"]
        assert np.ptp(scores - predictions["score"]) < 1e-3
    means = predictions[["score", "ancestry"]].groupby(linked_cohort.new_table["group"]).mean()
    assert (means.loc[1] - means.loc[0]).tolist() == [pytest.approx(0, abs=0.15), pytest.approx(2, abs=0.3)]


def test_z_is_calibrated_for_new_samples_in_each_population(wide_cohort, wide_model):
    predictions = ooc.predict(wide_model, wide_cohort.open_new()).predictions
    groups = wide_cohort.new_table["group"]
    assert_calibrated(predictions["z"], groups)
    assert (predictions["percentile"] > 90).mean() == pytest.approx(0.1, abs=0.03)
    deviations = predictions["score"].groupby(groups).std()
    assert deviations[1] < 0.9 * deviations[0]
    in_sample = ooc.predict(wide_model, wide_cohort.open_samples(slice(600))).predictions
    assert in_sample["score"].std() > 1.5 * predictions["score"].std()


@pytest.mark.parametrize("name", ["prs", "gblup.adj", "gblup.unadj"])
def test_z_is_calibrated_for_few_causal_variants(linked_cohort, name):
    predictions = ooc.predict(linked_cohort.fit(model=name), linked_cohort.open_new()).predictions
    assert_calibrated(predictions["z"], linked_cohort.new_table["group"])


def test_z_is_calibrated_with_pcs_from_a_table(linked_cohort):
    pcs = linked_cohort.table[["IID"]].assign(PC1=linked_cohort.table["group"])[5:]
    predictions = ooc.predict(linked_cohort.fit(model="prs.adj", pcs=pcs), linked_cohort.open_new()).predictions
    assert_calibrated(predictions["z"], linked_cohort.new_table["group"])


def test_z_is_calibrated_in_families():
    families = simulate_families(500, 1500, 2000, 25)
    predictions = ooc.predict(families.fit(model="gblup"), families.open_new()).predictions
    assert_calibrated(predictions["z"], np.zeros(1500))


def test_z_is_calibrated_without_half_of_the_variants(wide_cohort, wide_model):
    """Absent variants and variants without calls give the same z."""
    is_kept = np.random.default_rng(0).random(4000) < 0.5
    absent = ooc.predict(wide_model, wide_cohort.open_new(is_kept), min_matched=0).predictions
    assert_calibrated(absent["z"], wide_cohort.new_table["group"])
    uncalled_cohort = replace(wide_cohort, copies=np.where(is_kept[:, None], wide_cohort.copies, np.nan))
    uncalled = ooc.predict(wide_model, uncalled_cohort.open_new()).predictions
    np.testing.assert_allclose(uncalled["z"], absent["z"], atol=0.1)


def test_fit_prevalence_gives_absolute_risk():
    population = simulate_populations(30_000, 0, 40, 10, linkage=0)
    rng = np.random.default_rng(1)
    true_risk = expit(-3.3 + 0.4 * (population.copies[:10] - population.copies[:10].mean(axis=1)[:, None]).sum(axis=0))
    table = population.table.assign(disease=(rng.random(30_000) < true_risk).astype(int))
    is_sampled = (table["disease"] == 1) | (rng.random(30_000) < 0.05)
    genotypes = population.open_samples(slice(None))
    options = {"pheno": table[is_sampled], "trait": "disease", "model": "gblup", "pcs": 0, "hwe": 0, "threads": 1}
    model = ooc.fit(genotypes, prevalence=true_risk.mean(), **options)
    risk = ooc.predict(model, genotypes).predictions["predicted"]
    quartiles = pd.qcut(risk, 4, labels=False)
    np.testing.assert_allclose(
        risk.groupby(quartiles).mean(), pd.Series(true_risk).groupby(quartiles).mean(), rtol=0.15
    )
    metrics = ooc.predict(model, genotypes, pheno=table[is_sampled]).metrics.iloc[0]
    assert metrics["prevalence"] == pytest.approx(true_risk.mean())
    assert metrics["r2"] == pytest.approx(metrics["r"] ** 2, abs=0.01)


def test_predict_measures_accuracy_beyond_the_covariates(linked_cohort, tmp_path, caplog):
    model = linked_cohort.fit(model="prs", covar="env")
    new_table = linked_cohort.new_table
    result = ooc.predict(model, linked_cohort.open_new(), pheno=new_table, out=tmp_path / "p.tsv")
    training_table = linked_cohort.table[:600]
    baseline = np.polyval(np.polyfit(training_table["env"], training_table["y"], 1), new_table["env"])
    expected = (new_table["y"] - baseline).corr(result.predictions["predicted"] - baseline)
    (row,) = read_output_table(tmp_path / "p.tsv.metrics.tsv").itertuples()
    assert (row.trait, row.model, row.n, row.r) == ("y", "prs", 1500, pytest.approx(expected, abs=1e-4))
    assert row.r_beyond_pcs > 0.3
    assert "valid only if none of these 1,500 samples was used in training" in caplog.text

    without_covariates = ooc.predict(model, linked_cohort.open_new(), pheno=new_table[["IID", "y"]]).metrics
    assert without_covariates["r"].item() == pytest.approx(new_table["y"].corr(result.predictions["genetic"]))

    result = ooc.predict(model, linked_cohort.open_new(), pheno=new_table.assign(y=np.nan), out=tmp_path / "p.tsv")
    assert result.predictions["predicted"].notna().all()
    assert not (tmp_path / "p.tsv.metrics.tsv").exists()
