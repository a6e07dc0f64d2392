"""gblup and ridge against Henderson's equations, rrBLUP and glmnet."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.engine.memory.budget import MemoryBudget
from ooc.errors import InputError
from ooc.phenotypes.design import COVARIATES_TERM, Design, Trait
from ooc.predictors.blup.gblup import Gblup
from ooc.predictors.blup.ridge import Ridge
from ooc.predictors.protocol import Fit, FitBatch, Folds
from ooc.stats.mixed_model import solver
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from tests import mixed_models
from tests.cohorts import simulate_cohort, standardize_copies

DENSE = simulate_cohort(240, 320, fold_count=4)
Y = DENSE.table["y"].to_numpy()
FOLD = DENSE.table["fold"].to_numpy()
COVARIATES = DENSE.table[["sex", "age"]].assign(one=1).to_numpy(float)
Z = standardize_copies(DENSE.copies)
OPTIONS = {"trait": "y", "covar": "sex,age", "folds": DENSE.folds, "pcs": 0, "qc": False, "threads": 1}


def predict_out_of_fold(model="gblup", dense=DENSE, options=None, **settings):
    """Return the cross-validated predictions of `model` with `settings`, in the sample order of `dense`."""
    options = OPTIONS | {"pheno": dense.table, "model": model, "settings": {model: settings}} | (options or {})
    table = ooc.cross_validate(dense.open(), **options).predictions
    return table.set_index("IID")[model].reindex(dense.table["IID"]).to_numpy()


def combine_held_out(predict):
    """Return for each sample the value of `predict(train_mask)` with that sample's fold held out."""
    return np.select([fold == FOLD for fold in range(1, 5)], [predict(fold != FOLD) for fold in range(1, 5)])


def predict_dense(copies, train_mask, h2):
    """Return GBLUP's predictions in dense float64, with weight 0 for variants that are constant in `train_mask`."""
    z = standardize_copies(copies)
    penalty = (z[train_mask] ** 2).sum(axis=1).mean() * (1 - h2) / h2
    residual_z = z[train_mask] - COVARIATES[train_mask] @ np.linalg.lstsq(COVARIATES[train_mask], z[train_mask])[0]
    weights = np.linalg.solve(residual_z.T @ residual_z + penalty * np.eye(len(copies)), Y[train_mask] @ residual_z)
    score = z @ (weights * (np.nanvar(copies[:, train_mask], axis=1) > 0))
    return score + COVARIATES @ np.linalg.lstsq(COVARIATES[train_mask], (Y - score)[train_mask])[0]


def build_batch(held_out=((0,), (1, 2), ())):
    design = Design.from_intercept(240).add_term(COVARIATES_TERM, DENSE.table[["sex", "age"]])
    trait = Trait("y", Y, False, design)
    folds = Folds.from_fold_indices(FOLD - 1, list("1234"))
    genotypes = DENSE.open().standardised(np.nanmean(DENSE.copies, axis=1) / 2)
    return FitBatch(
        genotypes,
        lambda: np.arange(320),
        [Fit(trait, (0, 1, 2), held_out_folds, folds) for held_out_folds in held_out],
        0,
    )


def test_gblup_refits_reml_in_every_training_set():
    expected = combine_held_out(lambda train_mask: mixed_models.predict_dense_gblup(Z, COVARIATES, Y, train_mask))
    np.testing.assert_allclose(predict_out_of_fold(), expected, atol=2e-5)
    assert np.corrcoef(predict_out_of_fold(method="matrix-free"), expected)[0, 1] > 0.999


@pytest.mark.parametrize("method", ["exact", "matrix-free"])
@pytest.mark.parametrize("shape", ["plain", "inbred", "duplicates", "few variants"])
@pytest.mark.parametrize("h2", [0.4, 0.99])
def test_gblup_matches_dense_predictions_at_a_given_h2(method, shape, h2):
    dense = {
        "plain": DENSE,
        "inbred": replace(DENSE, copies=2 * np.floor(DENSE.copies / 2)),
        "duplicates": replace(DENSE, copies=DENSE.copies[:, np.r_[:220, :20]]),
        "few variants": replace(DENSE, copies=DENSE.copies[:20], variants=DENSE.variants[:20]),
    }[shape]
    expected = combine_held_out(lambda train_mask: predict_dense(dense.copies, train_mask, h2))
    np.testing.assert_allclose(predict_out_of_fold(dense=dense, h2=h2, method=method), expected, atol=1e-3)


def test_gblup_warns_of_rounding_beyond_the_tolerance(caplog):
    few_variants = replace(DENSE, copies=DENSE.copies[:20], variants=DENSE.variants[:20])
    with caplog.at_level(logging.WARNING):
        predict_out_of_fold(dense=few_variants, h2=0.9, method="matrix-free")
        assert "rounding" not in caplog.text
        predict_out_of_fold(dense=few_variants, h2=0.999, method="matrix-free")
    assert "rounding moves predictions" in caplog.text


def test_gblup_with_h2_0_predicts_the_baseline():
    expected = combine_held_out(
        lambda train_mask: COVARIATES @ np.linalg.lstsq(COVARIATES[train_mask], Y[train_mask])[0]
    )
    np.testing.assert_allclose(predict_out_of_fold(h2=0), expected, atol=1e-6)


@pytest.mark.parametrize("as_file", [False, True])
def test_gblup_fits_named_variants_as_fixed_effects(tmp_path, as_file):
    (tmp_path / "ids").write_text("rs3\nrs200\n")
    fixed = np.column_stack([COVARIATES, Z[:, [3, 200]]])
    random_z = np.delete(Z, [3, 200], axis=1)
    expected = combine_held_out(lambda train_mask: mixed_models.predict_dense_gblup(random_z, fixed, Y, train_mask))
    np.testing.assert_allclose(
        predict_out_of_fold(fixed=tmp_path / "ids" if as_file else "rs3,rs200"), expected, atol=2e-5
    )


def test_gblup_gives_no_effect_to_a_fixed_variant_constant_in_training():
    copies = DENSE.copies.copy()
    copies[0] = (FOLD == 1) * (np.arange(240) % 2)
    actual = predict_out_of_fold(
        dense=replace(DENSE, copies=copies, table=DENSE.table.assign(y=Y + 100)), fixed="rs0", h2=0.5
    )
    expected = mixed_models.predict_dense_gblup(Z[:, 1:], COVARIATES, Y + 100, FOLD != 1, 0.5)
    np.testing.assert_allclose(actual[FOLD == 1], expected[FOLD == 1], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed": "rs3,rs9999"}, "'rs9999' is no file, and no variant"),
        ({"fixed": list(DENSE.variants["id"])}, "leaves no variant"),
        ({"fixed": list(DENSE.variants["id"][:250])}, "too few for 253 fixed effects"),
        ({"h2": 1}, "gblup.h2 = 1: expected a number from 0 to 0.999"),
    ],
)
def test_gblup_refuses_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        predict_out_of_fold(**settings)


@pytest.mark.parametrize(
    "predictor", [Gblup(), Gblup(method="matrix-free", fixed=("rs7",)), Ridge(penalties=(1.0,), top=(30, "all"))]
)
def test_blup_weights_reproduce_the_scores(predictor):
    for step in predictor.iterate_steps(build_batch()):
        for fit, score in step.scores.items():
            expected = fit.summarize_score(Z @ step.get_weights(fit).standardized, 0)
            np.testing.assert_allclose(score.held_out, expected.held_out, atol=1e-3)
            np.testing.assert_allclose(score.moments / 240, expected.moments / 240, atol=1e-4)


@pytest.mark.parametrize("top", [5, 60, 320])
def test_ridge_solves_its_objective_on_each_fits_top_variants(top):
    batch = build_batch([(0,), (1,)])
    steps = list(Ridge(penalties=(0.05, 5.0), top=(top,)).iterate_steps(batch))
    assert [step.setting for step in steps] == [{"top": top, "lambda": 5.0}, {"top": top, "lambda": 0.05}]
    for fit in batch.fits:
        train_mask = fit.train_mask
        residuals = np.column_stack([Y, Z])[train_mask]
        residuals -= COVARIATES[train_mask] @ np.linalg.lstsq(COVARIATES[train_mask], residuals)[0]
        top_indices = np.argsort(-np.abs(np.corrcoef(residuals.T)[0, 1:]))[:top]
        for step in steps:
            score = step.scores[fit]
            offset = np.linalg.solve(
                fit.covariates[train_mask].T @ fit.covariates[train_mask],
                Y[train_mask] @ fit.covariates[train_mask] - score.moments,
            )
            expected = mixed_models.predict_dense_blup(
                Z[:, top_indices], COVARIATES, Y, train_mask, train_mask.sum() * step.setting["lambda"]
            )
            np.testing.assert_allclose(
                score.held_out + fit.covariates[fit.test_indices] @ offset, expected[fit.test_indices], atol=1e-3
            )


def test_ridge_when_tuned_is_as_accurate_as_gblup():
    dense = simulate_cohort(600, 300, causal_fraction=0.5)
    options = OPTIONS | {"folds": dense.folds, "pheno": dense.table, "trait": "y,disease", "model": "gblup,ridge"}
    r = ooc.cross_validate(dense.open(), **options).metrics.pivot_table("r", "trait", "model")
    assert (r["gblup"] > 0.3).all()
    np.testing.assert_allclose(r["ridge"], r["gblup"], atol=0.02)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("gblup", {"method": "matrix-free"}), pytest.param("ridge", {"top": "20,all"}, marks=pytest.mark.slow)],
)
def test_blup_predictions_do_not_depend_on_the_memory_budget(monkeypatch, model, settings):
    expected = predict_out_of_fold(model, **settings)
    monkeypatch.setattr(MemoryBudget, "work_bytes", 500_000)
    np.testing.assert_allclose(predict_out_of_fold(model, **settings), expected, atol=1e-3)


def test_gblup_probes_use_spare_lanes_without_changing_predictions(monkeypatch):
    widths = []
    multiply = RelationshipOperator.multiply
    monkeypatch.setattr(
        RelationshipOperator,
        "multiply",
        lambda *arguments: widths.append(arguments[1].shape[1]) or multiply(*arguments),
    )
    settings = {"options": {"folds": 10}, "method": "matrix-free", "probes": 1}
    expected = predict_out_of_fold(**settings)
    pass_count = len(widths)
    assert max(widths) == 16
    select_pass_columns = solver._select_pass_columns
    monkeypatch.setattr(solver, "_select_pass_columns", lambda requests, _: select_pass_columns(requests, 1))
    np.testing.assert_array_equal(predict_out_of_fold(**settings), expected)
    assert max(widths) == 20
    assert pass_count < 1.2 * (len(widths) - pass_count)


def test_gblup_is_exact_for_a_small_trait_in_a_larger_cohort(monkeypatch):
    table = DENSE.table.assign(partial=DENSE.table["y"].where(DENSE.table.index < 150))
    options = OPTIONS | {"pheno": table, "model": "gblup"}
    expected = ooc.cross_validate(DENSE.open(), **options | {"trait": "partial"}).predictions
    monkeypatch.setattr("ooc.predictors.blup.gblup._MAX_EXACT_SAMPLES", 200)
    monkeypatch.setattr(
        RelationshipOperator, "from_column_count", lambda genotypes, columns: RelationshipOperator(genotypes)
    )
    actual = ooc.cross_validate(DENSE.open(), **options | {"trait": "y,partial"}).predictions
    np.testing.assert_allclose(actual.query("trait == 'partial'")["gblup"], expected["gblup"], atol=1e-3)


@pytest.mark.parametrize("model", ["gblup", "ridge"])
def test_blup_warns_of_non_convergence(monkeypatch, caplog, model):
    monkeypatch.setattr(solver, "MAX_STEPS", 6)
    with caplog.at_level(logging.WARNING):
        predict_out_of_fold(model)
    assert f"{model} of y without fold 1: the solver did not converge" in caplog.text


@pytest.mark.parametrize(("model", "settings"), [("gblup", {"method": "matrix-free"}), ("ridge", {})])
def test_blup_resumes_from_its_last_pass(tmp_path, monkeypatch, model, settings):
    passes = []
    multiply = RelationshipOperator.multiply
    interrupted_pass = None

    def count_pass(*arguments):
        if len(passes) == interrupted_pass:
            raise KeyboardInterrupt
        passes.append(1)
        return multiply(*arguments)

    monkeypatch.setattr(RelationshipOperator, "multiply", count_pass)
    expected = predict_out_of_fold(model, **settings)
    pass_count = len(passes)
    options = {"out": tmp_path / "cv", "save_every": 0}
    interrupted_pass = pass_count + 8
    with pytest.raises(KeyboardInterrupt):
        predict_out_of_fold(model, options=options, **settings)
    interrupted_pass = None
    np.testing.assert_array_equal(predict_out_of_fold(model, options=options, **settings), expected)
    assert len(passes) == 2 * pass_count


def get_mouse_options(mouse, tmp_path):
    return {"pheno": mouse / "mouse.pheno.tsv", "folds": mouse / "mouse.folds.tsv", "cache": tmp_path, "threads": 1}


@pytest.mark.parametrize(
    "case",
    [
        "CD8.PC1-5.random",
        *(pytest.param(c, marks=pytest.mark.slow) for c in ["CD8.none.random", "MCH.none.random", "CD8.none.family"]),
    ],
)
def test_gblup_matches_rrblup_on_mice(mouse, tmp_path, case):
    trait, covariates, folds = case.split(".")
    reference = mouse / "reference"
    pcs = 0 if covariates == "none" else pd.read_csv(reference / "pca_eigenvectors.tsv", sep="\t").iloc[:, :7]
    options = get_mouse_options(mouse, tmp_path) | (
        {"folds": reference / "family_folds.tsv"} if folds == "family" else {}
    )
    result = ooc.cross_validate(mouse / "mouse.bed", trait=trait, pcs=pcs, model="gblup", **options)
    expected = pd.read_csv(reference / "gblup_predictions.tsv", sep="\t", index_col="IID")[f"{case}.pred"]
    np.testing.assert_allclose(result.predictions["gblup"], expected[result.predictions["IID"]], atol=1e-3)
    r = pd.read_csv(reference / "gblup_summary.tsv", sep="\t", index_col="model")["r_pooled"][case]
    assert result.metrics.set_index("model")["r_raw"]["gblup"] == pytest.approx(r, abs=1e-4)


def test_gblup_matrix_free_matches_exact_on_mice(mouse, tmp_path):
    options = get_mouse_options(mouse, tmp_path) | {"trait": "CD8", "pcs": 0, "model": "gblup"}
    expected, actual = (
        ooc.cross_validate(mouse / "mouse.bed", gblup={"h2": 0.6, "method": method}, **options).predictions["gblup"]
        for method in ("exact", "matrix-free")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_ridge_matches_glmnet_on_mice(mouse, tmp_path):
    genotypes = ooc.open(mouse / "mouse.bed", cache=tmp_path)
    y = pd.read_csv(mouse / "mouse.pheno.tsv", sep="\t")["CD8"].to_numpy()
    folds = Folds.from_fold_indices(
        pd.read_csv(mouse / "mouse.folds.tsv", sep="\t")["fold"].to_numpy() - 1, list("0123456789")
    )
    fit = Fit(Trait("CD8", y, False, Design.from_intercept(len(y))), (0,), (0,), folds)
    copies = genotypes.to_dask().compute()
    is_common = np.abs(copies.mean(axis=1) / 2 - 0.5) <= 0.49
    genotypes = genotypes.standardised(copies[:, fit.train_mask].mean(axis=1, dtype=float) / 2).select(
        variants=is_common
    )
    expected = pd.read_csv(mouse / "reference/glmnet_predictions.tsv", sep="\t", index_col="IID")
    for step in Ridge(penalties=(300, 100, 30, 10, 5, 3)).iterate_steps(FitBatch(genotypes, list, [fit], 0)):
        actual = pd.Series(
            step.scores[fit].held_out + y[fit.train_mask].mean(), genotypes.samples["IID"][fit.test_indices]
        )
        np.testing.assert_allclose(actual[expected.index], expected[f"a0_l{step.setting['lambda']}"], atol=5e-3)


def test_gblup_uses_probes_only_in_the_inner_fits_of_a_medium_cohort(monkeypatch):
    batch = build_batch()
    (expected,) = Gblup().iterate_steps(batch)
    monkeypatch.setattr("ooc.predictors.blup.gblup._MAX_EXACT_INNER_SAMPLES", 200)
    (actual,) = Gblup().iterate_steps(batch)
    outer_fit, inner_fit, _ = batch.fits
    np.testing.assert_allclose(actual.scores[outer_fit].held_out, expected.scores[outer_fit].held_out, atol=1e-5)
    assert 0.99 < np.corrcoef(actual.scores[inner_fit].held_out, expected.scores[inner_fit].held_out)[0, 1] < 1 - 1e-9
