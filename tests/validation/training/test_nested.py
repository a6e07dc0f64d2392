"""Nested validation against a dense implementation that fits one training set at a time."""

import gc
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ooc
from ooc.predictors.prs.thresholding import THRESHOLDS
from ooc.validation.splits.folds import assign_random_folds, build_nested_splits
from ooc.validation.training import nested
from tests.cohorts import simulate_cohort, standardize_copies


def predict_least_squares(design, values, rows):
    return design @ np.linalg.lstsq(design[rows], values[rows])[0]


def compute_dense_prs(z, y, fold, adjusted_design, added_design):
    """Return out-of-fold predictions of `y` from standardized genotypes `z`, with the threshold tuned by fold."""

    def compute_scores(train_mask):
        x, r = (values - predict_least_squares(adjusted_design, values, train_mask) for values in (z, y))
        sums_of_squares = (x[train_mask] ** 2).sum(axis=0)
        degrees_of_freedom = train_mask.sum() - adjusted_design.shape[1] - 1
        beta = r[train_mask] @ x[train_mask] / sums_of_squares
        p = 2 * stats.t.sf(
            np.abs(beta) / np.sqrt((r[train_mask] @ r[train_mask] / sums_of_squares - beta**2) / degrees_of_freedom),
            degrees_of_freedom,
        )
        score = z @ (beta[:, None] * (p[:, None] <= THRESHOLDS))
        return score - predict_least_squares(added_design, score, train_mask)

    predictions = np.empty(len(y))
    for outer_fold in np.unique(fold):
        inner = np.zeros((len(y), len(THRESHOLDS)))
        target = np.zeros(len(y))
        for inner_fold in set(fold) - {outer_fold}:
            train_mask = (fold != outer_fold) & (fold != inner_fold)
            inner[fold == inner_fold] = compute_scores(train_mask)[fold == inner_fold]
            target[fold == inner_fold] = (y - predict_least_squares(added_design, y, train_mask))[fold == inner_fold]
        slopes = np.maximum(target @ inner, 0) / np.maximum((inner**2).sum(axis=0), 1e-300)
        best_index = ((target[:, None] - inner * slopes) ** 2).sum(axis=0).argmin()
        predictions[fold == outer_fold] = (
            predict_least_squares(added_design, y, fold != outer_fold)
            + slopes[best_index] * compute_scores(fold != outer_fold)[:, best_index]
        )[fold == outer_fold]
    return predictions


def test_prs_ancestry_modes_match_dense_computation():
    cohort = simulate_cohort(250, 150)
    table = cohort.table
    pcs = ooc.pca(cohort.open(), pcs=2).scores
    options = {
        "pheno": table,
        "trait": "y",
        "covar": "sex",
        "folds": cohort.folds,
        "pcs": pcs,
        "prune": False,
        "qc": False,
    }
    actual = ooc.cross_validate(cohort.open(), model="ancestry,prs.unadj,prs.adj,prs", **options).predictions
    baseline_design = np.column_stack([np.ones(250), table["sex"]])
    y = table["y"].to_numpy()
    fold = table["fold"].to_numpy()
    pc_design = np.column_stack([baseline_design, pcs[["PC1", "PC2"]]])
    for name, design in [("baseline", baseline_design), ("ancestry", pc_design)]:
        expected = sum(predict_least_squares(design, y, fold != k) * (fold == k) for k in set(fold))
        np.testing.assert_allclose(actual[name], expected, atol=1e-5)
    for name, adjusted_design, added_design in [
        ("prs.unadj", baseline_design, baseline_design),
        ("prs.adj", pc_design, baseline_design),
        ("prs", pc_design, pc_design),
    ]:
        np.testing.assert_allclose(
            actual[name],
            compute_dense_prs(standardize_copies(cohort.copies), y, fold, adjusted_design, added_design),
            atol=1e-4,
        )


def test_cv_gives_zero_r_for_a_model_without_variants():
    cohort = simulate_cohort(100, 50)
    settings = {"prs": {"thresholds": [1e-200]}}
    result = ooc.cross_validate(
        cohort.open(), pheno=cohort.table, trait="y", pcs=0, model="ancestry,prs", settings=settings
    )
    assert result.metrics["r"].tolist() == [0, 0]


def test_assign_random_folds_is_seeded_balanced_and_stratified():
    cases = np.arange(103) < 20
    folds = assign_random_folds(10, 103, 1, cases)
    assert (folds == assign_random_folds(10, 103, 1, cases)).all()
    assert (folds != assign_random_folds(10, 103, 2, cases)).any()
    assert set(pd.Series(folds).value_counts()) == {10, 11}
    assert set(pd.Series(folds[cases]).value_counts()) == {2}


@pytest.mark.parametrize(
    ("fold_count", "iterative", "expected_fit_count"),
    [(3, True, 3), (10, False, 45), (10, True, 10), (100, False, 400)],
)
def test_build_nested_splits_holds_out_the_outer_and_inner_fold(fold_count, iterative, expected_fit_count):
    splits = build_nested_splits(list(range(fold_count)), 10_000, iterative=iterative, final=False)
    assert len(set(itertools.chain(*(split.inner.values() for split in splits)))) == expected_fit_count
    assert all(set(fit) == {*split.outer, fold} for split in splits for fold, fit in split.inner.items())


def test_train_models_frees_finished_traits_without_automatic_garbage_collection(monkeypatch):
    monkeypatch.setattr(nested, "_MIN_BYTES_FOR_GARBAGE_COLLECTION", 0)
    cohort = simulate_cohort(100, 50)
    rng = np.random.default_rng(0)
    traits = {f"d{k}": rng.integers(2, size=100) for k in range(6)}  # each has different folds, so a separate batch
    gc.disable()
    try:
        ooc.cross_validate(cohort.open(), pheno=cohort.table.assign(**traits), trait=list(traits), pcs=0, model="prs")
        assert sum(type(instance) is nested.Baselines for instance in gc.get_objects()) <= 2
    finally:
        gc.enable()


def test_train_models_tunes_identically_on_one_and_several_threads(monkeypatch):
    cohort = simulate_cohort(250, 150)
    options = {"pheno": cohort.table, "trait": "y", "folds": cohort.folds, "model": "prs", "pcs": 0}
    expected = ooc.cross_validate(cohort.open(), threads=3, **options)
    monkeypatch.setattr(nested, "_ELEMENTS_PER_TUNED_SAMPLE", 10**6)
    actual = ooc.cross_validate(cohort.open(), threads=3, **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)
    pd.testing.assert_frame_equal(actual.curves, expected.curves, check_exact=True)
