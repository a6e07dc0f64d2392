"""Several cohorts in one study: joining them, and which phenotypes each design may read."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.options.commands import StudyOptions
from ooc.options.declare import parse_options
from ooc.study.cohorts import CohortPool, open_cohorts
from ooc.validation.splits.nesting import NestingScheme
from tests.cohorts import simulate_cohort

DENSE = simulate_cohort(360, 160, fold_count=4)
COHORT_SLICES = {"a": slice(0, 120), "b": slice(120, 240), "c": slice(240, 360)}
TABLE = DENSE.table.assign(site=np.repeat(list(COHORT_SLICES), 120))
DESIGNS = {
    "within": {"test": "a,b"},
    "added": {"train": "a,b,c", "test": "c"},
    "across": {"train": "a,b", "test": "c"},
    "tuned_there": {"train": "a,b", "test": "c", "validate": "test"},
}


def open_permuted(dense, rows, fraction=0.0):
    """Open the samples `rows` without the first 10 variants, the rest permuted, and every third one's alleles swapped.

    `fraction` is added to each genotype of 0, which makes the calls dosages.
    """
    order = np.random.default_rng(0).permutation(150) + 10
    copies = dense.copies[:, rows].copy()
    variants = dense.variants.copy()
    copies[::3] = 2 - copies[::3]
    variants.loc[::3, ["ref", "alt"]] = ["G", "A"]
    copies[copies == 0] += fraction
    return ooc.open(copies[order], samples=dense.samples[rows], variants=variants.iloc[order])


@pytest.fixture(scope="module")
def cohorts():
    genotypes = DENSE.open()
    same_source_cohorts = {
        name: {"genotypes": genotypes, "keep": DENSE.samples[["FID", "IID"]][COHORT_SLICES[name]]} for name in "ab"
    }
    return same_source_cohorts | {"c": {"genotypes": open_permuted(DENSE, COHORT_SLICES["c"])}}


def run_experiment(cohorts, design, table=TABLE, **options):
    study = {"trait": "y", "covar": "sex,age", "folds": DENSE.folds, "pcs": 0, "model": "prs", "threads": 1}
    study |= {"cohorts": cohorts, "experiments": {"one": DESIGNS[design]}, "pheno": table}
    return ooc.run(study | options).experiments["one"]


def perturb_trait(rows):
    """Return `TABLE` with unrelated values of y in the mask `rows`."""
    return TABLE.assign(y=TABLE["y"].mask(rows, 3 * TABLE["y"].to_numpy()[::-1] + 2))


@pytest.mark.parametrize("fraction", [0, 0.25])
def test_cohort_pool_joins_on_shared_variants_with_the_first_cohorts_alleles(cohorts, fraction):
    cohort_tables = cohorts | {"c": {"genotypes": open_permuted(DENSE, COHORT_SLICES["c"], fraction)}}
    pool = CohortPool.from_cohorts(list(open_cohorts(parse_options(StudyOptions, {"cohorts": cohort_tables})).values()))
    expected = DENSE.copies.copy()
    third_cohort = expected[:, COHORT_SLICES["c"]]
    is_swapped = np.arange(160)[:, None] % 3 == 0
    third_cohort += fraction * np.where(is_swapped, -1.0 * (third_cohort == 2), third_cohort == 0)
    np.testing.assert_array_equal(pool.genotypes.select(slice(1, None)).to_dask().compute(), expected[10:, 1:])


def test_study_filters_each_cohort_separately(cohorts):
    result = run_experiment(cohorts | {"c": cohorts["c"] | {"maf": 0.3}}, "added", maf=0.2)
    frequency = np.array([np.nanmean(DENSE.copies[10:, rows], axis=1) / 2 for rows in COHORT_SLICES.values()]).T
    maf = np.minimum(frequency, 1 - frequency)
    is_passing = (maf >= np.array([0.2, 0.2, 0.3]) - 1e-9).all(axis=1)
    np.testing.assert_allclose(result.tables["shared_variants"][["maf_a", "maf_b", "maf_c"]], maf[is_passing])
    assert result.run["counts"]["variants_after_qc"] == is_passing.sum()


@pytest.mark.parametrize("within", [None, "cohort"])
@pytest.mark.parametrize("design", DESIGNS)
def test_study_predictions_ignore_the_held_out_folds_phenotypes(cohorts, design, within):
    models = {"best": {"members": "prs,gblup", "combine": "best"}, "meta": {"members": "best,prs"}}
    options = {
        "adjust_within": within,
        "square": "age",
        "trim": 2.5,
        "inner_folds": 2,
        "model": "meta",
        "models": models,
    }
    is_test = TABLE["site"].isin(DESIGNS[design]["test"].split(","))
    before, after = (
        run_experiment(cohorts, design, table, **options)
        .predictions.set_index("IID")
        .drop(columns=["FID", "trait", "fold"])
        for table in (TABLE, perturb_trait(is_test & (TABLE["fold"] == 1)))
    )
    assert set(before.index) == set(TABLE["IID"][is_test])
    differences = (before - after).abs().loc[TABLE["IID"][is_test & (TABLE["fold"] == 1)]].max()
    assert differences["observed"] > 1
    assert differences.drop("observed").max() < 1e-5


def test_study_across_cohorts_equals_fit_then_predict(cohorts):
    training = DENSE.open().select(slice(0, 240), slice(10, None))
    model = ooc.fit(training, pheno=TABLE, trait="y", covar="sex,age", folds=DENSE.folds, pcs=2, model="prs", threads=1)
    expected = ooc.predict(model, cohorts["c"]["genotypes"], pheno=TABLE).predictions["predicted"]
    np.testing.assert_allclose(run_experiment(cohorts, "across", pcs=2).predictions["prs"], expected, atol=1e-4)


def test_study_tuned_in_the_test_cohort_does_not_train_on_it(cohorts):
    def compute_increments(table):
        predictions = run_experiment(cohorts, "tuned_there", table, model="gblup", covar="").predictions
        return predictions["gblup"] - predictions["baseline"]

    np.testing.assert_allclose(
        compute_increments(perturb_trait(TABLE["site"] == "c")), compute_increments(TABLE), atol=1e-6
    )
    assert (compute_increments(perturb_trait(TABLE["site"] == "a")) - compute_increments(TABLE)).abs().max() > 0.1


@pytest.mark.parametrize("design", DESIGNS)
def test_closest_relatives_include_only_training_samples(design):
    """The last cohort is made of twins in different folds."""
    twins = replace(DENSE, copies=DENSE.copies.copy())
    order = 240 + np.argsort(TABLE["fold"][240:].to_numpy(), kind="stable")
    twins.copies[:, order[:60]] = twins.copies[:, order[60:]]
    genotypes = twins.open()
    cohorts = {
        name: {"genotypes": genotypes, "keep": DENSE.samples[["FID", "IID"]][rows]}
        for name, rows in COHORT_SLICES.items()
    }
    closest = run_experiment(cohorts, design, adjust_within="cohort").tables["closest_relatives"][
        "closest_relationship"
    ]
    assert (closest > 0.7).mean() == pytest.approx(float(design == "added"), abs=0.1)


def test_study_report_names_the_best_model_and_links_each_experiment(cohorts, tmp_path):
    models = {"series": {"predictor": "prs", "vary": "thresholds", "thresholds": [0.1, 1]}}
    options = {"trait": "y,disease", "pheno": TABLE, "pcs": 0, "folds": 3, "models": models, "model": "prs,series"}
    experiments = {name: DESIGNS[name] for name in ("within", "across")}
    result = ooc.run({"cohorts": cohorts, "experiments": experiments, **options}, out=tmp_path, threads=1)
    best = result.main_metrics.query("trait == 'y'").sort_values("r").iloc[-1]
    page = (tmp_path / "report.html").read_text()
    assert f" to {best['r']:.3f} (prs, in {best['experiment']})." in page
    assert re.findall(r'href="(\w+)/report.html"', page) == list(experiments)
    page = (tmp_path / "across/report.html").read_text()
    assert "<h1>Predicting 2 traits: across</h1>" in page
    assert "Accuracy by thresholds of series" in page
    numbers = list(map(int, re.findall(r"<b>Figure (\d+)", page)))
    assert numbers == list(range(1, len(numbers) + 1))


def test_study_trains_on_an_added_cohort_without_changing_the_folds(cohorts):
    options = {"folds": 4, "model": "gblup"}
    without_added = run_experiment(cohorts, "added", experiments={"one": {"test": "c"}}, **options)
    with_added = run_experiment(cohorts, "added", **options)
    pd.testing.assert_frame_equal(without_added.predictions[["IID", "fold"]], with_added.predictions[["IID", "fold"]])
    assert with_added.metrics["r"][0] > without_added.metrics["r"][0] + 0.05


def test_adjust_within_is_invariant_to_each_cohorts_units(cohorts):
    is_second = TABLE["site"] == "b"
    rescaled = TABLE.assign(y=TABLE["y"].mask(is_second, 10 * TABLE["y"] + 5 * TABLE["age"] - 3 * TABLE["sex"]))
    original, rescaled_predictions = (
        run_experiment(cohorts, "within", table, model="gblup", adjust_within="site").predictions
        for table in (TABLE, rescaled)
    )
    expected = (original["gblup"] - original["baseline"]) * np.where(is_second[:240], 10, 1)
    np.testing.assert_allclose(
        rescaled_predictions["gblup"] - rescaled_predictions["baseline"], expected, atol=2e-3
    )  # the solver's tolerance


def test_study_applies_log_transform_square_and_remove_outliers(cohorts):
    table = TABLE.assign(y=np.exp(TABLE["y"] / 2))
    result = run_experiment(
        cohorts, "within", table, log_transform="y", square="age", remove_outliers=2, adjust_within="cohort"
    )
    by_site = table.groupby("site")["y"]
    retained = TABLE[
        ((table["y"] - by_site.transform("mean")).abs() <= 2 * by_site.transform("std")) & (table["site"] != "c")
    ]
    np.testing.assert_allclose(result.predictions["observed"], retained["y"] / 2, atol=1e-12)
    design = np.column_stack([np.ones(len(retained)), retained["sex"], retained["age"], retained["age"] ** 2])
    is_training = (retained["site"] == "b") & (retained["fold"] != 1)
    is_test = (retained["site"] == "b") & (retained["fold"] == 1)
    expected = design[is_test] @ np.linalg.lstsq(design[is_training], retained["y"][is_training] / 2)[0]
    np.testing.assert_allclose(result.predictions["baseline"][is_test.to_numpy()], expected, atol=1e-5)
    assert any("removed from testing" in note for note in result.notes)


def test_nesting_scheme_builds_inner_folds_and_shares_them_when_tuning_once():
    nesting = NestingScheme(frozenset(), False, 5, None)
    for split in nesting(list(range(10)), 1000, False):
        assert sorted([*split.outer, *split.inner]) == list(range(10))
        assert len(set(split.inner.values())) == 5
        assert all({fold, *split.outer} <= set(fit) for fold, fit in split.inner.items())
    tune_once_splits = replace(nesting, tune_once_seed=1)(list(range(10)), 1000, False)
    assert len({fit for split in tune_once_splits for fit in [split.outer, *split.inner.values()]}) == 15


def test_subfold_stack_ignores_the_predicted_samples_phenotype(cohorts):
    options = {"models": {"meta": {"members": "prs,gblup", "combine": "subfolds"}}, "model": "meta", "tune": "one-fold"}
    assert any("biases r upward" in note for note in run_experiment(cohorts, "within", **options).notes)
    options["tune"] = "every-fold"
    before, after = (
        run_experiment(cohorts, "within", table, **options).predictions
        for table in (TABLE, perturb_trait(TABLE.index == 7))
    )
    differences = (before["meta"] - after["meta"]).abs()
    assert differences[7] < 1e-6 < differences[before["fold"] == before["fold"][7]].max()
