"""Study files with repeated records or a pedigree, against `cv` and `reml` on tables that are already transformed."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError
from tests.pedigrees import simulate_herd

HERD = simulate_herd()
RECORDS = HERD.records.assign(age=np.random.default_rng(0).uniform(1, 9, len(HERD.records)))
OPTIONS = {"trait": "y", "random": "pen", "record_weights": "weight", "pcs": 0, "qc": False, "threads": 1}


@pytest.mark.parametrize("has_pedigree", [False, True])
def test_run_transforms_records_and_matches_cross_validate_and_reml(has_pedigree):
    options = OPTIONS | ({"pedigree": HERD.pedigree} if has_pedigree else {})
    training_options = {"model": "gblup", "folds": HERD.folds}
    study = {"genotypes": HERD.open(), "pheno": RECORDS.assign(y=np.exp(RECORDS["y"])), "covar": "sex,year,age"}
    study |= {"log_transform": "y", "square": "age", "heritability": True}
    actual = ooc.run(study | options | training_options)
    options |= {"pheno": RECORDS.assign(age2=RECORDS["age"] ** 2), "covar": "sex,year,age,age2"}
    expected = ooc.cross_validate(HERD.open(), **options | training_options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, atol=1e-4)
    pd.testing.assert_frame_equal(actual.tables["heritability"], ooc.reml(HERD.open(), **options).table, atol=1e-4)


def test_run_tests_listed_ungenotyped_animals():
    options = OPTIONS | {"pheno": RECORDS, "pedigree": HERD.pedigree, "model": "gblup", "pcs": 2}
    options |= {"test": RECORDS.query("animal >= 170")[["IID"]]}
    actual = ooc.run({"genotypes": HERD.open(), **options})
    pd.testing.assert_frame_equal(actual.predictions, ooc.cross_validate(HERD.open(), **options).predictions)


def test_run_refuses_a_pedigree_with_cohorts():
    with pytest.raises(InputError, match="pedigree cannot be combined with cohorts"):
        ooc.run({"cohorts": {"a": {"genotypes": HERD.open()}}, "pheno": RECORDS, "pedigree": HERD.pedigree, **OPTIONS})
