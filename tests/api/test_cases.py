"""`score` and `cv` on each shared input case, through the command line."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ooc.cli.main import run_cli
from tests.conftest import SHARED_DIRECTORY

CASE_LIST_PATH = SHARED_DIRECTORY / "data" / "cases" / "cases.tsv"
CASES = (
    pd.read_csv(CASE_LIST_PATH, sep="\t", index_col="case")
    if CASE_LIST_PATH.exists()
    else pd.DataFrame(columns=["files"])
)
GENOTYPE_SUFFIXES = (".bed", ".pgen", ".vcf.gz", ".bcf", ".bgen")
# Substrings that each error message must contain: the file and the cause.
EXPECTED_ERRORS = {
    "bed_truncated": ["cohort.bed", "2500", "3003"],
    "weights_wrong_build": ["weights.tsv", "0 of 120", "GRCh37"],
    "weights_or_as_beta": ["weights.tsv", "odds ratios"],
    "weights_non_additive": ["weights.tsv", "dosage_0_weight", "dosage_2_weight"],
    "pheno_duplicate_sample": ["pheno.tsv", "S015", "16 and 62"],
}
CV_FLAGS = "--pheno pheno.tsv --trait height,disease --covar sex,age,site --model prs --pcs 2 --folds 3"
CASES_WITH_OTHER_CALLS = ("pgen_dosage", "vcf_dosage", "vcf_multiallelic", "small_batch")
SCORE_CASES = ["clean", *(name for name in CASES.index if not name.startswith("pheno_"))]
CV_CASES = [name for name in CASES.index if not name.startswith(("weights_", "sumstats_", *CASES_WITH_OTHER_CALLS))]


def copy_case_files(cases, name, directory):
    """Copy the clean files to `directory`, then those of the case `name`. Return the genotype and weight files."""
    case_files = CASES["files"][name].split(",") if name != "clean" else []
    for file in [*(cases / "clean").iterdir(), *(cases / name / file for file in case_files)]:
        shutil.copyfile(file, directory / file.name)
    weight_files = [
        file for file in case_files if file.startswith(("weights", "sumstats")) and not file.endswith(".yaml")
    ]
    return [file for file in case_files if file.endswith(GENOTYPE_SUFFIXES)] or ["cohort.bed"], (
        weight_files or ["weights.tsv"]
    )[0]


def read_table(path):
    return pd.read_csv(path, sep="\t", dtype={"IID": str, "#IID": str}).rename(columns={"#IID": "IID"})


def assert_refused(name, status, capsys):
    message = capsys.readouterr().err.rpartition("Error:")[2].replace(",", "")
    assert status == 2
    assert [word for word in EXPECTED_ERRORS[name] if word not in message] == []
    assert not list(Path().glob("out*"))


def test_case_list_matches_the_expected_errors_and_is_fully_covered(cases):
    assert set(CASES.index[CASES["expected"].str.startswith("refuse")]) == set(EXPECTED_ERRORS)
    assert set(CASES.index) <= {*SCORE_CASES, *CV_CASES}


@pytest.mark.parametrize("name", SCORE_CASES)
def test_score_gives_the_expected_scores_or_error(cases, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    genotypes, weights = copy_case_files(cases, name, tmp_path)
    status = run_cli(["score", *genotypes, "--weights", weights, "--out", "out", "--threads", "1"])
    if name in EXPECTED_ERRORS:
        return assert_refused(name, status, capsys)
    assert status == 0
    has_expected_table = CASES["expected"].get(name, "").endswith(".tsv")
    expected = read_table(
        cases / (CASES["expected"][name] if has_expected_table else "clean/expected_scores.tsv")
    ).set_index("IID")
    actual = read_table("out.sscore").set_index("IID")
    assert sorted(actual.index) == sorted(expected.index)
    np.testing.assert_allclose(actual["SCORE1_SUM"][expected.index], expected["score"], rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def clean_predictions(cases, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    copy_case_files(cases, "clean", directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert run_cli(["cv", "cohort.bed", *CV_FLAGS.split(), "--out", "out", "--threads", "1"]) == 0
    return read_table(directory / "out/predictions.tsv")


@pytest.mark.parametrize("name", CV_CASES)
def test_cv_gives_the_clean_predictions_or_the_expected_error(
    cases, clean_predictions, name, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    genotypes, _ = copy_case_files(cases, name, tmp_path)
    status = run_cli(["cv", *genotypes, *CV_FLAGS.split(), "--out", "out", "--threads", "1"])
    if name in EXPECTED_ERRORS:
        return assert_refused(name, status, capsys)
    assert status == 0
    actual = read_table("out/predictions.tsv")
    columns = ["fold", "observed", "baseline", "prs"]
    assert actual.query("trait == 'disease'")["prs"].between(0, 1, "neither").all()
    if name != "ids_leading_zeros":
        assert actual["IID"].tolist() == clean_predictions["IID"].tolist()
    np.testing.assert_allclose(actual[columns], clean_predictions[columns], rtol=0, atol=1e-4)
