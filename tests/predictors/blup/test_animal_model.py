"""Records and pedigrees through the public functions, against a dense record-level oracle."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError
from tests.pedigrees import fit_oracle, simulate_herd

COMMON_OPTIONS = {"trait": "y", "pcs": 0, "qc": False, "threads": 1}
RECORD_OPTIONS = {"covar": "sex,year", "random": "pen", "record_weights": "weight"}
MODELS = {"G": "gblup", "A": "pedigree", "H": "gblup"}
TOLERANCE = 5e-3  # REML stops within 0.005 standard errors of the maximum; the trait's SD is about 3
parametrize_models = pytest.mark.parametrize(
    ("kind", "is_repeated"), [("G", True), ("A", False), ("A", True), ("H", False), ("H", True)]
)


@pytest.fixture(scope="module")
def herd():
    return simulate_herd()


def build_inputs(herd, kind, is_repeated):
    """Return the records that the model `kind` uses, and the options that give them to ooc."""
    records = herd.records if is_repeated else herd.records.drop_duplicates("animal")
    options = COMMON_OPTIONS | (RECORD_OPTIONS if is_repeated else {"covar": "sex"}) | {"pheno": records}
    if kind == "G":
        return records[records["animal"].isin(herd.genotyped)], options
    return records, options | {"pedigree": herd.pedigree.sample(frac=1, random_state=0)}


def assert_equal_within_sex(actual, expected, sexes):
    """Compare up to a constant for each sex, since an increment is residualized on the covariates."""
    differences = pd.Series(np.asarray(actual) - expected)
    assert np.std(expected) > 0.1
    np.testing.assert_allclose(differences, differences.groupby(np.asarray(sexes)).transform("mean"), atol=TOLERANCE)


def assert_fold_matches_oracle(herd, predictions, model, training_records, kind, is_repeated):
    tested = predictions.merge(herd.records.drop_duplicates("animal")[["IID", "animal", "sex"]])
    oracle = fit_oracle(training_records, herd.compute_covariance(kind), is_repeated)
    assert_equal_within_sex(tested[model] - tested["baseline"], oracle.values[tested["animal"]], tested["sex"])


@parametrize_models
def test_cross_validate_matches_the_oracle(herd, kind, is_repeated):
    records, options = build_inputs(herd, kind, is_repeated)
    predictions = ooc.cross_validate(herd.open(), model=MODELS[kind], folds=herd.folds, **options).predictions
    assert sorted(predictions["IID"]) == sorted(set(records["IID"]))
    tested = predictions[predictions["fold"] == "2"]
    assert_fold_matches_oracle(herd, tested, MODELS[kind], records[records["fold"] != 2], kind, is_repeated)


@parametrize_models
def test_fit_and_predict_match_the_oracle(herd, kind, is_repeated):
    records, options = build_inputs(herd, kind, is_repeated)
    table = ooc.predict(ooc.fit(herd.open(), model=MODELS[kind], **options), herd.open()).predictions
    animals = table["IID"].str.removeprefix("a").astype(int).to_numpy()
    assert sorted(animals) == list(herd.genotyped if kind == "G" else range(len(herd.parents)))
    oracle = fit_oracle(records, herd.compute_covariance(kind), is_repeated)
    assert_equal_within_sex(table["genetic"], oracle.values[animals], np.zeros(len(table)))
    np.testing.assert_allclose(table["reliability"], oracle.reliabilities[animals], atol=0.02 if kind == "G" else 2e-3)


@pytest.mark.parametrize("kind", ["G", "H"])
def test_reml_matches_the_oracle(herd, kind):
    records, options = build_inputs(herd, kind, True)
    expected = fit_oracle(records, herd.compute_covariance(kind), True).variances
    row = ooc.reml(herd.open(), **options)["y"]
    np.testing.assert_allclose(row[["vg", "v_permanent", "v_pen", "ve"]].to_numpy(float), expected, atol=TOLERANCE)
    assert (row["n"], row["records"]) == (records["animal"].nunique(), len(records))
    approximate = ooc.reml(herd.open(), method="matrix-free", **options)["y"]
    assert abs(approximate["h2"] - row["h2"]) < 3 * approximate["mc_error"]


def test_cross_validate_always_trains_on_ungenotyped_animals_without_folds(herd):
    records, options = build_inputs(herd, "H", True)
    folds = herd.folds[herd.folds["IID"].isin(herd.ids[herd.genotyped])]
    predictions = ooc.cross_validate(herd.open(), model="gblup", folds=folds, **options).predictions
    assert sorted(predictions["IID"]) == sorted(folds["IID"])
    tested = predictions[predictions["fold"] == "1"]
    assert_fold_matches_oracle(herd, tested, "gblup", records[~records["IID"].isin(tested["IID"])], "H", True)


def test_cross_validate_tests_listed_ungenotyped_animals_and_omits_removed_ones(herd):
    records, options = build_inputs(herd, "H", True)
    lists = {"test": records.query("animal >= 170")[["IID"]], "remove": records.query("animal < 20")[["IID"]]}
    predictions = ooc.cross_validate(herd.open(), model="pedigree", **options | lists | {"pcs": 2}).predictions
    assert set(predictions["IID"]) == set(lists["test"]["IID"])
    assert_fold_matches_oracle(herd, predictions, "pedigree", records.query("20 <= animal < 170"), "A", True)


@pytest.mark.parametrize("kind", ["G", "H"])
def test_cross_validate_predictions_ignore_the_held_out_records(herd, kind):
    _, options = build_inputs(herd, kind, True)
    options |= {"model": "ancestry,prs,gblup,pedigree,stack", "folds": herd.folds, "pcs": 2}
    changed = herd.records.assign(y=herd.records["y"].where(herd.records["fold"] != 1, 9 - 2 * herd.records["y"]))
    before, after = (
        ooc.cross_validate(herd.open(), **options | {"pheno": table})
        .predictions.loc[:, "fold":]
        .drop(columns="observed")
        for table in (herd.records, changed)
    )
    is_held_out = before["fold"] == "1"
    pd.testing.assert_frame_equal(before[is_held_out], after[is_held_out], atol=1e-6, rtol=0)  # float32 sums
    assert (before["gblup"] - after["gblup"])[~is_held_out].abs().max() > 0.1


def test_fit_predicts_genotyped_candidates_from_records_of_ungenotyped_animals_alone(herd):
    records, options = build_inputs(herd, "H", False)
    records = records[~records["animal"].isin(herd.genotyped)]
    model = ooc.fit(herd.open(), **options | {"pheno": records, "pcs": 3})
    table = ooc.predict(model, herd.open()).predictions.set_index("IID").loc[herd.ids]
    oracle = fit_oracle(records, herd.compute_covariance("H"), False)
    assert_equal_within_sex(table["genetic"], oracle.values, np.zeros(len(table)))


def test_cross_validate_refuses_a_pedigree_of_other_animals(herd):
    _, options = build_inputs(herd, "H", False)
    with pytest.raises(InputError, match="no animal in common with the genotypes"):
        ooc.cross_validate(herd.open(), **options | {"pedigree": herd.pedigree.replace("^a", "b", regex=True)})


@pytest.mark.slow
def test_cross_validate_single_step_beats_gblup_on_pine_with_a_third_genotyped(shared):
    prefix = shared / "data/breeding/pine/pine"
    options = {"pheno": f"{prefix}.pheno.tsv", "folds": f"{prefix}.folds.tsv", "model": "gblup", "pcs": 0, "mind": 1}
    gains = []
    for start in range(3):  # the gain varies by about 0.03 between thirds
        genotypes = ooc.open(f"{prefix}.bed").select(slice(start, None, 3))
        genomic = ooc.cross_validate(genotypes, threads=1, **options).metrics
        single_step = ooc.cross_validate(genotypes, pedigree=f"{prefix}.pedigree.tsv", threads=1, **options)
        by_group = single_step.tables["group_metrics"].set_index("group")
        assert by_group["n"]["genotyped"] == genomic["n"].item()
        gains.append(by_group["r"]["genotyped"] - genomic["r"].item())
    assert np.mean(gains) > 0.04


BGLR_SCRIPT = """
library(BGLR)
set.seed(1)
y <- scan("y.txt")
terms <- list(list(K = as.matrix(read.table("K.txt")), model = "RKHS"))
write(BGLR(y = y, ETA = terms, nIter = 4000, burnIn = 500, verbose = FALSE)$yHat, "predictions.txt", 1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["A", "H"])
def test_fit_agrees_with_bglr(herd, kind, program, tmp_path):
    rscript = program("Rscript")
    records = herd.records.drop_duplicates("animal")
    records = records.assign(y=records["y"] - records.groupby("year")["y"].transform("mean"))
    np.savetxt(tmp_path / "y.txt", records.set_index("animal")["y"].reindex(range(len(herd.parents))))
    np.savetxt(tmp_path / "K.txt", herd.compute_covariance(kind))
    subprocess.run([rscript, "-e", BGLR_SCRIPT], cwd=tmp_path, check=True, capture_output=True)
    model = ooc.fit(herd.open(), pheno=records, pedigree=herd.pedigree, model=MODELS[kind], **COMMON_OPTIONS)
    actual = ooc.predict(model, herd.open()).predictions.set_index("IID")["genetic"][herd.ids]
    # BGLR averages over the variances, with a prior, where REML takes their mode.
    assert np.corrcoef(actual, np.loadtxt(tmp_path / "predictions.txt"))[0, 1] > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("genotyped_fraction", "kind"), [(0.5, "H"), (1, "H"), (1, "G")])
def test_default_models_use_the_records_and_the_pedigree(genotyped_fraction, kind):
    herd = simulate_herd(genotyped_fraction=genotyped_fraction)
    records, options = build_inputs(herd, kind, True)
    options |= {"pcs": 2, "folds": herd.folds}
    accuracy = ooc.cross_validate(herd.open(), **options).metrics.set_index("model")["r"]
    assert accuracy["stack"] > accuracy["gblup"] - 0.03
    assert ("pedigree" in accuracy) == (kind == "H")
    table = ooc.predict(ooc.fit(herd.open(), **options), herd.open(), pheno=records).predictions.set_index("IID")
    oracle = fit_oracle(records, herd.compute_covariance(kind), True)
    assert np.corrcoef(table["genetic"][herd.ids], oracle.values)[0, 1] > 0.9
