"""`cv --test`, accuracy by test cohort, and fold labels that name a hold-out set."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError
from ooc.validation.splits.folds import find_invalid_fold_labels, read_folds
from tests.two_populations import simulate_two_populations

DENSE = simulate_two_populations(variant_count=400).dense
TABLE = DENSE.table
IDS = TABLE[["FID", "IID"]]
IS_TEST = (TABLE["fold"] <= 3).to_numpy()
OPTIONS = {"pheno": TABLE, "trait": "heritable", "covar": "age", "model": "prs", "pcs": 2, "folds": 4, "threads": 1}


@pytest.fixture(scope="module")
def holdout_result(tmp_path_factory):
    return ooc.cross_validate(DENSE.open(), test=IDS[IS_TEST], out=tmp_path_factory.mktemp("holdout"), **OPTIONS)


def test_holdout_equals_a_saved_model_applied_to_the_test_samples(holdout_result):
    model = ooc.fit(DENSE.open(), remove=IDS[IS_TEST], **OPTIONS)
    expected = ooc.predict(model, DENSE.open(), keep=IDS[IS_TEST], pheno=TABLE).predictions
    assert holdout_result.predictions["IID"].tolist() == expected["IID"].tolist()
    np.testing.assert_allclose(holdout_result.predictions["prs"], expected["predicted"], atol=1e-4)


def test_holdout_predictions_ignore_test_phenotypes(holdout_result):
    table = TABLE.assign(heritable=TABLE["heritable"].mask(IS_TEST, TABLE["env"]))
    result = ooc.cross_validate(DENSE.open(), test=IDS[IS_TEST], **OPTIONS | {"pheno": table})
    columns = ["baseline", "prs"]
    np.testing.assert_allclose(result.predictions[columns], holdout_result.predictions[columns], atol=1e-6)


def test_holdout_works_as_a_study_key(holdout_result):
    result = ooc.run({"genotypes": DENSE.open(), "test": IDS[IS_TEST], **OPTIONS})
    pd.testing.assert_frame_equal(result.metrics, holdout_result.metrics)


def test_holdout_needs_folds_for_training_samples_only(caplog):
    result = ooc.cross_validate(DENSE.open(), test=IDS[IS_TEST], **OPTIONS | {"folds": DENSE.folds[~IS_TEST]})
    assert result.metrics["n"].item() == IS_TEST.sum()
    assert "have no fold" not in caplog.text


@pytest.mark.parametrize(("count", "message"), [(600, "lists 600 of the 600"), (2, "for 2 test samples")])
def test_holdout_refuses_an_unusable_test_set(count, message):
    with pytest.raises(InputError, match=message):
        ooc.cross_validate(DENSE.open(), test=IDS[:count], **OPTIONS)


@pytest.mark.parametrize("train", ["first", "first,second,third"])
def test_r2_across_cohorts_ignores_a_shift_of_the_mean(train):
    """The tested cohorts are all of the minority, whose mean the PCs predict."""
    is_minority = TABLE["population"] == "minority"
    names = np.where(is_minority & (TABLE["fold"] > 3), np.where(TABLE["fold"] > 6, "third", "second"), "first")
    genotypes = DENSE.open()
    cohorts = {name: {"genotypes": genotypes, "keep": IDS[names == name]} for name in ("first", "second", "third")}
    experiments = {"one": {"train": train, "test": "second,third"}}
    result = ooc.run(OPTIONS | {"trait": "env", "cohorts": cohorts, "experiments": experiments}).experiments["one"]
    predictions = result.predictions
    assert (predictions["prs"] - predictions["baseline"]).mean() > 1
    assert result.metrics["r2"].item() < 0.05
    groups = result.tables["group_metrics"]
    assert groups[["group", "n"]].to_numpy().tolist() == [[name, (names == name).sum()] for name in ("second", "third")]
    assert (groups["r2"] <= groups["r"] ** 2).all()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("1 2 3 holdout", "holdout"),
        ("0 1 2 -1", "-1"),
        ("1 2 3 2.5", "2.5"),
        ("fold1 fold2 fold3 extra", "extra"),
        ("A B C Test", "Test"),
        ("train validation test", "train validation test"),
        ("0 1 2", ""),
        ("2019 2020 2021", ""),
        ("site1 site2 site3 Paris", ""),
        ("test1 test2 test3", ""),
    ],
)
def test_find_invalid_fold_labels_detects_labels_that_are_not_folds(labels, expected):
    assert find_invalid_fold_labels(labels.split()) == expected.split()


def test_read_folds_names_an_invalid_label():
    folds = DENSE.folds.assign(fold=TABLE["fold"].astype(str).replace("10", "holdout"))
    with pytest.raises(InputError, match=r"'holdout' in 60 rows.*--test"):
        read_folds(folds, DENSE.samples)
