"""Covariates from tables to GWAS results, against dense float64 regressions."""

import logging
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ooc
from ooc.errors import InputError
from ooc.formats.samples.sample_table import read_sample_table
from ooc.phenotypes.design import COVARIATES_TERM, Design
from tests.cohorts import simulate_cohort


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(sample_count=200, variant_count=20, missing_rate=0)


def compute_effects(cohort, response, covariates):
    design = np.column_stack([np.ones(len(response)), covariates])
    return [np.linalg.lstsq(np.column_stack([dosages, design]), response)[0][0] for dosages in cohort.copies]


def run_gwas(cohort, trait="y", **options):
    return ooc.gwas(cohort.open(), trait=trait, **{"pcs": 0} | options)[trait]["beta"]


@pytest.mark.parametrize(("degree", "decimal_count"), [(2, 0), (3, 0), (4, 0), (3, 1)])
def test_gwas_adjusts_for_every_power_of_an_uncentered_covariate(cohort, degree, decimal_count):
    year = np.random.default_rng(0).uniform(1940, 1970, 200).round(decimal_count)
    year_powers = {f"year{power}": year**power for power in range(1, degree + 1)}
    scaled_powers = np.vander((year - 1955) / 10, degree + 1)[:, :-1]
    table = cohort.table.assign(**year_powers, y=cohort.table["y"] + scaled_powers[:, 0])
    actual = run_gwas(cohort, pheno=table, covar=[*year_powers, "sex"])
    assert_allclose(actual, compute_effects(cohort, table["y"], np.c_[scaled_powers, table["sex"]]), atol=2e-5)


def test_predict_gives_the_same_values_for_centered_and_uncentered_powers(cohort):
    predictions = []
    for offset in (-55, 1900):
        year = cohort.table["age"] + offset
        table = cohort.table.assign(year=year + 0.5, square=(year + 0.5) ** 2, cube=(year + 0.5) ** 3)
        settings = {"gblup": {"h2": 0.5}}
        model = ooc.fit(
            cohort.open(), pheno=table, trait="y", covar="year,square,cube", model="gblup", settings=settings, pcs=0
        )
        predictions.append(ooc.predict(model, cohort.open(), pheno=table).predictions["predicted"])
    assert predictions[0].notna().all()
    assert_allclose(*predictions, atol=1e-3)


def test_design_restores_the_coefficients_of_orthogonalized_covariates():
    year = np.random.default_rng(0).integers(1940, 1970, 100).astype(float)
    covariates = pd.DataFrame({"year": year, "copy": 2 * year, "square": year**2, "cube": year**3})
    covariates.loc[0, "year"] = np.nan
    design = Design.from_intercept(100).add_term(COVARIATES_TERM, covariates)
    coefficients = np.arange(5.0)
    standardized = [
        (covariates[column.name] - column.center) / column.standard_deviation for column in design.columns[1:]
    ]
    actual = np.column_stack([np.ones(100), *standardized]) @ design.restore_coefficients(coefficients)
    assert design.basis_changes
    assert_allclose(actual[1:], design.matrix[1:] @ coefficients, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_design_does_not_amplify_rounding_errors_of_proportions(dtype):
    proportions = np.random.default_rng(0).dirichlet([1, 1, 1], 100)
    covariates = pd.DataFrame(proportions.round(6) if dtype is np.float64 else proportions.astype(dtype).astype(str))
    assert not Design.from_intercept(100).add_term(COVARIATES_TERM, covariates.astype(float)).basis_changes


@pytest.mark.parametrize("source", ["covar", "categorical only", "covar_file"])
def test_gwas_fits_categorical_codes_as_levels(cohort, source, caplog):
    batch = np.arange(200) % 4 * 7
    table = cohort.table.assign(Batch=batch, y=cohort.table["y"] + (batch == 7))
    options = {
        "covar": {"covar": "age,Batch"},
        "categorical only": {"covar": "age"},
        "covar_file": {"covar_file": table[["IID", "age", "Batch"]]},
    }[source]
    with caplog.at_level(logging.INFO, "ooc"):
        actual = run_gwas(cohort, pheno=table, categorical="batch", **options)
    indicators = batch[:, None] == [7, 14, 21]
    assert_allclose(actual, compute_effects(cohort, table["y"], np.c_[table["age"], indicators]), atol=2e-5)
    assert "atch is categorical, with 4 levels (0, 7, 14, 21)" in caplog.text
    assert "age is numeric, with 30 distinct values from 40 to 69" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"categorical": "agee"}, "Did you mean 'age'"), ({"covar": "Y"}, "both a trait and a covariate")],
)
def test_gwas_rejects_invalid_covariate_names(cohort, options, message):
    with pytest.raises(InputError, match=message):
        run_gwas(cohort, pheno=cohort.table, **options)


@pytest.mark.parametrize("covar", [(), "COVAR1,COVAR2"])
def test_gwas_reads_headerless_trait_and_covariate_files(cohort, tmp_path, covar):
    for name, columns in {"t.phen": ["y"], "t.qcovar": ["sex", "age"]}.items():
        cohort.table[["FID", "IID", *columns]].to_csv(tmp_path / name, sep=" ", header=False, index=False)
    actual = run_gwas(cohort, "PHENO1", pheno=tmp_path / "t.phen", covar_file=tmp_path / "t.qcovar", covar=covar)
    assert_allclose(actual, compute_effects(cohort, cohort.table["y"], cohort.table[["sex", "age"]]), atol=2e-5)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("PHENO1 ALLELE_CT NAMED_ALLELE_DOSAGE_SUM PC1_AVG PC2_AVG PC1_SUM PC2_SUM", "PC1_AVG PC2_AVG"),
        ("height ALLELE_CT SCORE1_AVG SCORE2_AVG", "SCORE1_AVG SCORE2_AVG"),
        ("height DENOM PC1_SUM PC2_SUM", "PC1_SUM PC2_SUM"),
        ("SOL C1 C2", "C1 C2"),
        ("age genetic_principal_components_1", "genetic_principal_components_1"),
    ],
)
def test_read_pcs_selects_only_pc_columns(cohort, header, expected):
    frame = cohort.samples[["FID", "IID"]].assign(**dict.fromkeys(header.split(), 0.5))
    assert list(read_sample_table(frame, cohort.samples).read_pcs()) == expected.split()


def write_many_level_cohort(directory):
    """Write 20,000 samples with a 400-level covariate, and return the arguments of a `gwas` on them."""
    cohort = simulate_cohort(sample_count=20_000, variant_count=8, missing_rate=0)
    cohort.table["site"] = [f"site{index % 400}" for index in range(20_000)]
    genotypes = cohort.write_bed(directory / "cohort")
    return ["gwas", genotypes, "--pheno", directory / "cohort.pheno.tsv", "--covar", "site", "--pcs", "0"]


def run_with_peak_memory(arguments, directory):
    """Run ooc, and return its exit status, its error output and its peak resident bytes."""
    # A direct child would report the peak that it inherits from pytest at the fork.
    launcher = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, "-m", "ooc", *arguments, "--out", directory / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stderr, 1024 * int(result.stdout.split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("trait", ["y", "disease"])
def test_gwas_with_many_levels_runs_within_the_memory_limit_that_its_error_suggests(tmp_path, trait):
    arguments = [*write_many_level_cohort(tmp_path), "--trait", trait]
    status, message, peak_bytes = run_with_peak_memory([*arguments, "--memory", "500MB"], tmp_path)
    assert status == 2
    assert peak_bytes < 500e6
    number, unit = re.search(r"design matrix.*needs\s+([\d.]+)([MG]B)", message, re.DOTALL).groups()
    status, message, peak_bytes = run_with_peak_memory([*arguments, "--memory", number + unit], tmp_path)
    assert status == 0, message
    assert peak_bytes < float(number) * {"MB": 1e6, "GB": 1e9}[unit]
