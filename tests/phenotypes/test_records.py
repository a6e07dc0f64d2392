"""Repeated records: telling them from accidental duplicates, and the adjusted means that sample-level models use."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError
from ooc.options.commands import CvOptions
from ooc.phenotypes.reading import read_phenotype_data
from tests.pedigrees import fit_oracle, simulate_herd

SAMPLES = pd.DataFrame({"FID": "", "IID": [f"s{index}" for index in range(60)], "sex": 0})
OPTIONS = {"trait": "y", "covar": "sex,year", "random": "pen", "record_weights": "weight", "pcs": 0, "threads": 1}


def read_table(repeated_count, **options):
    """Read 60 samples, of which `repeated_count` have a second row with another value, age, year and block."""
    rng = np.random.default_rng(0)
    indices = np.r_[:60, :repeated_count]
    is_repeat = np.arange(len(indices)) >= 60
    table = pd.DataFrame({"IID": SAMPLES["IID"].to_numpy()[indices], "y": rng.normal(size=len(indices))})
    table = table.assign(age=40 + indices + is_repeat, year=2020 + is_repeat, block=indices % 4 + 4 * is_repeat, w=2.0)
    return table, read_phenotype_data(CvOptions(pheno=table, trait=("y",), pcs=0, **options), SAMPLES)


@pytest.mark.parametrize(
    ("repeated_count", "options"), [(1, {}), (8, {}), (8, {"covar": ("age",)}), (1, {"covar": ("year",)})]
)
def test_read_phenotype_data_refuses_repeats_that_may_be_accidents(repeated_count, options):
    with pytest.raises(InputError, match=r"rows 1 and 61: sample 's0' is listed twice.*--random"):
        read_table(repeated_count, **options)


@pytest.mark.parametrize(
    ("repeated_count", "options"),
    [(30, {}), (8, {"covar": ("year",)}), (1, {"random": ("block",)}), (1, {"record_weights": "w"})],
)
def test_read_phenotype_data_averages_repeated_records(repeated_count, options, caplog):
    caplog.set_level("INFO")
    table, phenotypes = read_table(repeated_count, **options)
    np.testing.assert_allclose(phenotypes.values["y"], table.groupby("IID")["y"].mean()[SAMPLES["IID"]])
    assert "taken as repeated records" in caplog.text


def test_read_phenotype_data_counts_identical_rows_once():
    table, _ = read_table(0)
    assert read_phenotype_data(CvOptions(pheno=pd.concat([table] * 2), trait=("y",), pcs=0), SAMPLES).records is None


def test_read_phenotype_data_nests_random_effects_and_drops_unusable_records():
    table, _ = read_table(60)
    table = table.assign(block=table.index % 3, w=table["w"].mask(table.index == 0, 0).mask(table.index == 1))
    options = CvOptions(pheno=table, trait=("y",), pcs=0, random=("year:block",), record_weights="w")
    records = read_phenotype_data(options, SAMPLES).records
    assert len(records.sample_indices) == 118
    assert len(set(records.groups["year:block"])) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record_weights": "residual"}, r"sample 's\d+' has residual = -.*cannot be negative"),
        ({"random": ("blok",)}, "no column 'blok'"),
        ({"random": ("y",)}, "both a trait and a random effect"),
        ({"random": ("year",), "covar": ("year",)}, "both a covariate and in --random"),
    ],
)
def test_read_phenotype_data_refuses_invalid_record_options(options, message):
    table, _ = read_table(30)
    with pytest.raises(InputError, match=message):
        read_phenotype_data(CvOptions(pheno=table.assign(residual=table["y"]), trait=("y",), pcs=0, **options), SAMPLES)


@pytest.fixture(scope="module")
def herd():
    return simulate_herd(genotyped_fraction=1)


def compute_adjusted_means(herd, training_records):
    """Return each animal's weighted mean, less the year and pen effects from Henderson's equations."""
    records = herd.records
    _, sample_variance, pen_variance, residual_variance = fit_oracle(
        training_records, np.zeros((len(herd.parents),) * 2), True
    ).variances
    columns = pd.get_dummies(records[["year", "pen", "animal", "sex"]].astype(str)).astype(float)
    kinds = columns.columns.str.split("_").str[0]
    penalties = kinds.map({"year": 1e-6, "sex": 1e-6, "pen": 1 / pen_variance, "animal": 1 / sample_variance})
    design = columns.loc[training_records.index].to_numpy()
    weighted = design.T * training_records["weight"].to_numpy() / residual_variance
    effects = np.linalg.solve(weighted @ design + np.diag(penalties), weighted @ training_records["y"])
    adjusted = records["y"] - columns.to_numpy() @ (effects * kinds.isin(["year", "pen"]))
    return (adjusted * records["weight"]).groupby(records["IID"]).sum() / records.groupby("IID")["weight"].sum()


def test_gwas_tests_the_adjusted_means(herd):
    means = compute_adjusted_means(herd, herd.records).rename("y").reset_index()
    means = means.merge(herd.records[["IID", "sex"]].drop_duplicates())
    expected = ooc.gwas(herd.open(), pheno=means, trait="y", covar="sex", pcs=0, threads=1)["y"]
    actual = ooc.gwas(herd.open(), pheno=herd.records, **OPTIONS)["y"]
    np.testing.assert_allclose(actual["beta"], expected["beta"], atol=1e-3)


def test_cross_validate_observes_means_adjusted_in_the_training_set(herd):
    result = ooc.cross_validate(herd.open(), pheno=herd.records, model="lasso,mixture", folds=herd.folds, **OPTIONS)
    tested = result.predictions.query("fold == '3'")
    expected = compute_adjusted_means(herd, herd.records.query("fold != 3"))[tested["IID"]].to_numpy()
    # The variances are from three probes here. The means have a standard deviation of about 1.5.
    assert np.std(tested["observed"] - expected) < 0.03
    assert result.metrics.set_index("model")["r"]["mixture"] > 0.1


def test_cross_validate_refuses_folds_that_separate_a_samples_records(herd):
    options = OPTIONS | {"pheno": herd.records, "model": "ancestry"}
    assert len(ooc.cross_validate(herd.open(), folds=herd.records, **options).predictions) == len(herd.folds)
    with pytest.raises(InputError, match="is listed twice, with fold = "):
        ooc.cross_validate(herd.open(), folds=herd.records.assign(fold=herd.records.index % 3), **options)
