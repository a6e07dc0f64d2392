"""Several traits with repeated records or a pedigree: genetic correlations and `multitrait`."""

import threading

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.engine import driver_threads
from ooc.predictors.blup import record_covariance
from tests.covariance_models import fit_trait_covariances
from tests.pedigrees import simulate_herd

HERD = simulate_herd()
OPTIONS = {"trait": "a,b", "pcs": 0, "qc": False, "threads": 1}


@pytest.fixture(scope="module")
def animal_table():
    """Two traits of every animal, with a genetic correlation of 0.6 and independent residuals."""
    rng = np.random.default_rng(1)
    independent = np.linalg.cholesky(HERD.compute_covariance("H")) @ rng.normal(size=(len(HERD.ids), 2))
    values = independent @ [[1, 0.6], [0, 0.8]] + rng.normal(0, 0.7, independent.shape)
    return pd.DataFrame({"IID": HERD.ids, "a": values[:, 0], "b": values[:, 1]})


def repeat_in_two_years(table):
    """Return two records of each row of `table`, whose mean is that row plus a constant."""
    noise = np.random.default_rng(2).normal(0, 0.3, (len(table), 2))
    first = table.assign(a=table["a"] + noise[:, 0] + 5, b=table["b"] + noise[:, 1], year="y1")
    second = table.assign(a=table["a"] - noise[:, 0], b=table["b"] - noise[:, 1] + 3, year="y2")
    return pd.concat([first, second], ignore_index=True)


@pytest.mark.parametrize("kind", ["G", "H"])
def test_reml_correlations_of_records_match_dense_bivariate_reml(animal_table, kind):
    animals = HERD.genotyped if kind == "G" else np.arange(len(HERD.ids))
    covariance = HERD.compute_covariance(kind)[np.ix_(animals, animals)]
    genetic, _ = fit_trait_covariances(
        covariance, animal_table[["a", "b"]].to_numpy()[animals], np.ones((len(animals), 1))
    )
    options = OPTIONS | {"pheno": repeat_in_two_years(animal_table), "covar": "year"}
    options |= {"pedigree": HERD.pedigree} if kind == "H" else {}
    (exact,) = ooc.reml(HERD.open(), **options).correlations.itertuples()
    assert (exact.n, exact.method) == (len(animals), "exact")
    assert exact.rg == pytest.approx(genetic[0, 1] / np.sqrt(genetic.diagonal().prod()), abs=3e-3)
    (moments,) = ooc.reml(HERD.open(), method="matrix-free", **options).correlations.itertuples()
    assert moments.method == "moments"
    assert abs(moments.rg - exact.rg) < exact.se


@pytest.mark.parametrize("has_pedigree", [False, True])
def test_multitrait_on_records_matches_multitrait_on_their_means(animal_table, has_pedigree):
    options = OPTIONS | {"model": "multitrait", "cv_scheme": "cv2"}
    options |= {"folds": pd.DataFrame({"IID": HERD.ids, "fold": np.arange(len(HERD.ids)) % 3}).iloc[HERD.genotyped]}
    expected = ooc.cross_validate(HERD.open(), pheno=animal_table, **options).predictions
    options |= {"pedigree": HERD.pedigree} if has_pedigree else {}
    actual = ooc.cross_validate(HERD.open(), pheno=repeat_in_two_years(animal_table), covar="year", **options)
    increments = actual.predictions["multitrait"] - actual.predictions["baseline"]
    np.testing.assert_allclose(increments, expected["multitrait"] - expected["baseline"], atol=1e-3)


def test_cv_estimates_record_effects_on_the_calling_thread(animal_table, monkeypatch):
    threads = set()
    estimate_record_effects = record_covariance.estimate_record_effects

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        return estimate_record_effects(*arguments)

    monkeypatch.setattr(record_covariance, "estimate_record_effects", record_thread)
    monkeypatch.setattr(driver_threads, "_MIN_PARALLEL_ELEMENTS", 1)
    options = OPTIONS | {"trait": "a", "threads": 2, "folds": 3, "model": "gblup", "covar": "year"}
    ooc.cross_validate(HERD.open(), pheno=repeat_in_two_years(animal_table), **options)
    assert threads == {threading.current_thread()}


def test_reml_omits_random_effects_that_the_fixed_effects_span():
    records = HERD.records.assign(a=HERD.records["y"], b=HERD.records["y"].where(HERD.records["sex"] == 1))
    options = OPTIONS | {"pheno": records.assign(site=records["year"]), "covar": "year"}
    actual = ooc.reml(HERD.open(), random="pen,site,sex", **options)
    assert np.isnan(actual["b"]["v_sex"])
    for trait, random_terms in [("a", "pen,sex"), ("b", "pen")]:
        expected = ooc.reml(HERD.open(), random=random_terms, **options | {"trait": trait})[trait]
        assert (actual[trait]["h2"], actual[trait]["se"]) == pytest.approx((expected["h2"], expected["se"]))
