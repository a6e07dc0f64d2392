"""The lasso and the elastic net against glmnet, scikit-learn and the conditions for optimality in dense float64."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import ooc
from ooc.engine.checkpoints.storage import enable_checkpoints
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import open_session
from ooc.genotypes.view import Genotypes
from ooc.options.resources import ResourceOptions
from ooc.phenotypes.design import Design, Trait
from ooc.predictors.lasso import path as lasso_path
from ooc.predictors.lasso import solver, working_sets
from ooc.predictors.lasso.predictor import Enet, Lasso
from ooc.predictors.lasso.working_sets import WorkingSetCache
from ooc.predictors.protocol import Fit, FitBatch, Folds
from ooc.stats.regression import fit_regression
from tests.cohorts import simulate_cohort, standardize_copies

DENSE = simulate_cohort(300, 500)
INITIALIZE_CACHE = WorkingSetCache.__init__


def build_batch(dense, trait="y", held_out=((0,),), covariates=("sex", "age")):
    """Build a batch on `dense` with a fit of `trait` for each tuple of folds in `held_out`."""
    table = dense.table
    design = Design.from_intercept(len(table)).add_term("covariates", table[list(covariates)])
    phenotype = Trait(trait, table[trait].to_numpy(float), trait == "disease", design)
    folds = Folds.from_fold_indices(table["fold"].to_numpy() - 1, list("12345"))
    genotypes = dense.open().standardised(np.nanmean(dense.copies, axis=1) / 2)
    return FitBatch(
        genotypes,
        None,
        [Fit(phenotype, design.get_column_indices(), held_out_folds, folds) for held_out_folds in held_out],
        1,
    )


def collect_path(predictor, batch):
    """Return (setting, weights, score) of the first fit at each step."""
    fit = batch.fits[0]
    with open_session():
        return [
            (step.setting, step.get_weights(fit).standardized, step.scores[fit])
            for step in predictor.iterate_steps(batch)
        ]


def compute_gradient(z, fit, weights):
    """Return the negative gradient of the loss at the optimal covariate effects, and `weights` on its scale."""
    y = fit.response[fit.train_mask]
    x = fit.covariates[fit.train_mask]
    score = z[fit.train_mask] @ weights
    if not fit.trait.is_binary:
        residual = y - score - x @ np.linalg.lstsq(x, y - score)[0]
        return residual @ z[fit.train_mask] / len(y) / y.std(), weights / y.std()
    fixed = np.zeros(x.shape[1])
    for _ in range(30):
        mean = special.expit(score + x @ fixed)
        fixed += np.linalg.lstsq((x.T * mean * (1 - mean)) @ x, (y - mean) @ x)[0]
    return (y - mean) @ z[fit.train_mask] / len(y), weights


def assert_optimal(dense, batch, steps, allowed=slice(None)):
    """Assert that each of the `steps` meets the optimality conditions on the `allowed` variants."""
    z = standardize_copies(dense.copies)
    fit = batch.fits[0]
    max_penalty = np.abs(compute_gradient(z, fit, np.zeros(z.shape[1]))[0][allowed]).max()
    for setting, weights, score in steps:
        l1 = setting["lambda_ratio"] * max_penalty
        alpha = setting.get("alpha", 1)
        gradient, scaled_weights = compute_gradient(z, fit, weights)
        zero_violations = np.abs(gradient) - l1
        nonzero_violations = np.abs(gradient - l1 * (1 / alpha - 1) * scaled_weights - l1 * np.sign(scaled_weights))
        # The default tolerance.
        assert np.where(weights == 0, zero_violations, nonzero_violations)[allowed].max() < 0.021 * l1
        expected = fit.summarize_score(z @ weights, np.count_nonzero(weights))
        np.testing.assert_allclose(score.held_out, expected.held_out, atol=1e-4)
        np.testing.assert_allclose(score.moments, expected.moments, atol=1e-4 * len(z))
        assert score.variant_count == expected.variant_count
        assert steps[0][2].variant_count == 0 < steps[-1][2].variant_count


def simulate_dense_ld():
    """Return a cohort with blocks of 50 variants that differ in a few samples each, or not at all."""
    rng = np.random.default_rng(0)
    return replace(
        DENSE, copies=np.where(rng.random(DENSE.copies.shape) < 0.005, DENSE.copies, DENSE.copies[::50].repeat(50, 0))
    )


def replace_table_columns(**columns):
    return replace(DENSE, table=DENSE.table.assign(**columns))


CASES = {
    "missing calls": lambda: simulate_cohort(300, 500, missing_rate=0.2),
    "dosages": lambda: simulate_cohort(300, 500, dosages=True),
    "dense LD": simulate_dense_ld,
    "more samples than variants": lambda: simulate_cohort(2000, 70),
    "inbred lines": lambda: replace(DENSE, copies=2.0 * (DENSE.copies > 0.5)),
    "no signal": lambda: replace_table_columns(
        y=np.random.default_rng(0).normal(size=300), disease=np.arange(300) % 3 // 2
    ),
    "rare disease": lambda: replace_table_columns(disease=1 * (DENSE.table["y"] > DENSE.table["y"].quantile(0.97))),
    "a variant as covariate, twice": lambda: replace_table_columns(
        sex=standardize_copies(DENSE.copies)[:, 3], age=lambda t: 2 * t["sex"]
    ),
}


@pytest.mark.parametrize("trait", ["y", "disease"])
@pytest.mark.parametrize("case", CASES)
def test_enet_solutions_are_optimal_on_all_variants(case, trait, caplog):
    dense = CASES[case]()
    batch = build_batch(dense, trait)
    assert_optimal(dense, batch, collect_path(Enet(alpha=(1.0, 0.1), smallest=0.02, per_decade=8), batch))
    assert "converge" not in caplog.text


@pytest.mark.parametrize(("alpha", "max_fraction", "min_weight_count"), [(1.0, 0.01, 0.9 * 48), (0.9, 0.001, 0.5 * 48)])
def test_enet_keeps_its_weights_once_saturated(alpha, max_fraction, min_weight_count):
    dense = simulate_cohort(60, 500)
    batch = build_batch(dense, covariates=())
    z = standardize_copies(dense.copies)
    fit = batch.fits[0]
    weights = [weights for _, weights, _ in collect_path(Enet(alpha=(alpha,)), batch)]
    y = fit.response[fit.train_mask]
    x = fit.covariates[fit.train_mask]
    residual_squares = np.array(
        [np.linalg.lstsq(x, y - z[fit.train_mask] @ step_weights)[1].item() for step_weights in weights]
    )
    has_many_weights = np.count_nonzero(weights, axis=1) >= min_weight_count
    saturated_index = np.argmax(has_many_weights & (residual_squares < max_fraction * residual_squares[0]))
    assert 0 < saturated_index < len(weights) - 10
    assert [np.array_equal(step_weights, weights[-1]) for step_weights in weights] == [
        index >= saturated_index for index in range(len(weights))
    ]
    (_, before, _), (_, after, _) = collect_path(Lasso(penalties=(1e-3, 1e-4)), batch)
    assert not np.array_equal(before, after)


def test_lasso_path_continues_after_one_huge_effect():
    z = standardize_copies(DENSE.copies)
    y = z[:, [10, 200, 400]] @ [100, 1, 1] + np.random.default_rng(0).normal(0, 0.1, 300)
    assert np.flatnonzero(collect_path(Lasso(), build_batch(replace_table_columns(y=y)))[-1][1]).tolist() == [
        10,
        200,
        400,
    ]


def test_lasso_optimality_check_finds_variants_that_screening_misses(monkeypatch):
    monkeypatch.setattr(
        lasso_path.PathSolver, "_screen_variants", lambda self, gradient, penalty: np.abs(gradient) > penalty
    )
    batch = build_batch(DENSE)
    assert_optimal(DENSE, batch, collect_path(Lasso(smallest=0.1), batch))


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_enet_matches_glmnet_on_mice(mouse, tmp_path, alpha):
    expected = pd.read_csv(mouse / "reference" / "glmnet_path.tsv", sep="\t").query("alpha == @alpha")
    predictions = pd.read_csv(mouse / "reference" / "glmnet_predictions.tsv", sep="\t")
    y = pd.read_csv(mouse / "mouse.pheno.tsv", sep="\t")["CD8"].to_numpy()
    fold_indices = pd.read_csv(mouse / "mouse.folds.tsv", sep="\t")["fold"].to_numpy() - 1
    mice = ooc.open(mouse / "mouse.bed", cache=tmp_path)
    copies = mice.to_dask().compute(scheduler="sync").astype(float)
    is_common = np.abs(copies.mean(axis=1) - 1) <= 0.98
    train_mask = ~np.isnan(y) & (fold_indices > 0)
    test_mask = ~np.isnan(y) & (fold_indices == 0)
    p = copies[is_common][:, train_mask].mean(axis=1) / 2
    z = (copies[is_common].T - 2 * p) / np.sqrt(2 * p * (1 - p))
    fit = Fit(
        Trait("CD8", y, False, Design.from_intercept(len(y))),
        (0,),
        (0,),
        Folds.from_fold_indices(fold_indices, list("0123456789")),
    )
    batch = FitBatch(mice.select(variants=is_common).standardised(p), None, [fit], 1)

    steps = collect_path(Enet(alpha=(alpha,), penalties=tuple(expected["lambda"])), batch)

    min_nonzero_counts = {0.3: 5, 0.2: 13, 0.1: 44, 0.05: 111, 0.03: 190, 0.02: 276}
    for (setting, weights, score), (_, row) in zip(steps, expected.iterrows(), strict=True):
        penalty = setting["lambda"]
        scaled = weights / y[train_mask].std()
        predicted = y[train_mask].mean() + z @ weights
        loss = np.mean((y - predicted)[train_mask] ** 2) / y[train_mask].var() / 2
        objective = loss + penalty * (alpha * np.abs(scaled).sum() + (1 - alpha) * scaled @ scaled / 2)
        assert objective == pytest.approx(row["objective"], rel=1e-4)
        glmnet_predictions = predictions[f"a{alpha:g}_l{penalty:g}"]
        r = np.corrcoef(predicted[test_mask], y[test_mask])[0, 1]
        np.testing.assert_allclose(predicted[test_mask], glmnet_predictions, atol=0.15 if alpha == 1 else 0.02)
        assert r == pytest.approx(row["r_heldout"], abs=5e-3 if alpha == 1 else 1e-3)
        if alpha == 1:
            assert min_nonzero_counts[penalty] <= score.variant_count <= row["nonzero_max"]
        else:
            assert score.variant_count == pytest.approx(row["nonzero"], rel=0.05, abs=2)


@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_enet_logistic_loss_matches_scikit_learn(alpha):
    dense = simulate_cohort(300, 80)
    penalty = 0.02 / alpha
    batch = build_batch(dense, "disease", covariates=())
    z = standardize_copies(dense.copies)
    fit = batch.fits[0]
    reference_model = LogisticRegression(alpha=penalty * 240, l1_ratio=alpha, solver="saga", tol=1e-9, max_iter=10_000)
    expected = reference_model.fit(z[fit.train_mask], fit.response[fit.train_mask]).coef_[0]
    ((_, weights, _),) = collect_path(Enet(alpha=(alpha,), penalties=(penalty,), tolerance=1e-4), batch)
    np.testing.assert_allclose(weights, expected, atol=1e-4)
    np.testing.assert_array_equal(weights != 0, expected != 0)


def test_lasso_converges_with_a_category_without_cases(caplog):
    dense = replace_table_columns(sex=1.0 * ((DENSE.table["disease"] == 0) & (np.arange(300) < 40)))
    batch = build_batch(dense, "disease")
    assert_optimal(dense, batch, collect_path(Lasso(smallest=0.1), batch))
    assert "converge" not in caplog.text


@pytest.mark.parametrize("y", [np.full(300, 0.1), 3.0 * DENSE.table["age"]], ids=["constant", "explained"])
def test_lasso_gives_no_weights_if_covariates_explain_the_trait(y):
    assert not any(weights.any() for _, weights, _ in collect_path(Lasso(), build_batch(replace_table_columns(y=y))))


def test_lasso_warns_of_non_convergence(caplog):
    with caplog.at_level(logging.WARNING):
        collect_path(Lasso(smallest=0.05, tolerance=1e-4, max_sweeps=1), build_batch(DENSE))
    assert "did not converge" in caplog.text
    assert "lasso.max_sweeps" in caplog.text


def limit_cache_bytes(monkeypatch, max_bytes):
    monkeypatch.setattr(solver, "load_resident_working_set", lambda *arguments: None)
    monkeypatch.setattr(
        WorkingSetCache, "__init__", lambda *arguments: INITIALIZE_CACHE(*arguments[:3], max_bytes, arguments[4])
    )


@pytest.mark.parametrize("dosages", [False, True])
def test_lasso_weights_do_not_depend_on_cache_size_threads_or_other_fits(monkeypatch, dosages):
    dense = simulate_cohort(100, 9000, dosages=dosages)
    predictor = Lasso(smallest=0.2, per_decade=8)
    single_fit = build_batch(dense)
    several_fits = build_batch(dense, held_out=[(0,), (1,), (2, 3)])
    assert len(single_fit.genotypes.stripes) > 1
    expected = collect_path(predictor, single_fit)[-1][1]
    monkeypatch.setattr(solver, "_MIN_PARALLEL_CALLS", 0)
    for cached_row_count, threads in [(9000, 1), (400, 2), (60, 1), (60, 3), (0, 2)]:
        limit_cache_bytes(monkeypatch, cached_row_count * (512 if dosages else 64))
        with open_session(ResourceOptions(threads=threads)):
            actual = collect_path(predictor, several_fits)[-1][1]
        # The check on dosages goes through BLAS, which rounds with the number of columns.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * dosages)


def test_lasso_weights_do_not_depend_on_the_block_cache_for_a_selection(monkeypatch):
    batch = build_batch(simulate_cohort(100, 9000))
    batch = replace(batch, genotypes=batch.genotypes.select(variants=np.arange(9000) % 3 == 0))
    assert len(batch.genotypes.stripes) == 1  # of several in the source
    predictor = Lasso(smallest=0.2, per_decade=8)
    expected = collect_path(predictor, batch)[-1][1]
    monkeypatch.setattr(MemoryBudget, "block_cache_bytes", 0)
    np.testing.assert_array_equal(collect_path(predictor, batch)[-1][1], expected)


def test_solve_subproblems_limits_batches_to_the_memory_of_its_threads(monkeypatch):
    batch = build_batch(simulate_cohort(100, 900), held_out=[(0,), (1,), (2,), (3,)])
    predictor = Lasso(smallest=0.2, per_decade=8)
    expected = collect_path(predictor, batch)[-1][1]
    solve_batch = solver._solve_batch
    batch_sizes = []
    bytes_per_thread = 2 * 2.5 * (24 * 100 + 19 * 900)
    monkeypatch.setattr(
        lasso_path, "solve_subproblems", lambda *arguments: solver.solve_subproblems(*arguments[:2], bytes_per_thread)
    )
    monkeypatch.setattr(
        solver, "_solve_batch", lambda *arguments: batch_sizes.append(len(arguments[0])) or solve_batch(*arguments)
    )
    with open_session(ResourceOptions(threads=1)):
        np.testing.assert_array_equal(collect_path(predictor, batch)[-1][1], expected)
    assert max(batch_sizes) == 2


def record_transposed_variant_counts(monkeypatch):
    """Return a list to which each call of `fill_rows` appends its number of variants."""
    variant_counts = []
    fill_rows = working_sets.fill_rows
    monkeypatch.setattr(
        working_sets, "fill_rows", lambda *arguments: variant_counts.append(len(arguments[1])) or fill_rows(*arguments)
    )
    return variant_counts


def test_working_set_cache_rereads_genotypes_only_for_full_sweeps(monkeypatch):
    batch = build_batch(simulate_cohort(100, 9000))
    reads = record_transposed_variant_counts(monkeypatch)
    sweeps = {True: [], False: []}  # by whether the sweep is full: its numbers of variants and of reads
    original_begin_sweep = solver._CoordinateDescent.begin_sweep
    original_end_sweep = solver._CoordinateDescent.end_sweep

    def begin_sweep(self, is_full_sweep):
        original_begin_sweep(self, is_full_sweep)
        reads.clear()

    def end_sweep(self):
        sweeps[self.is_full_sweep].append((self.sweep_mask.sum(), len(reads)))
        original_end_sweep(self)

    limit_cache_bytes(monkeypatch, 200 * 64)
    monkeypatch.setattr(solver._CoordinateDescent, "begin_sweep", begin_sweep)
    monkeypatch.setattr(solver._CoordinateDescent, "end_sweep", end_sweep)
    collect_path(Lasso(smallest=0.2, per_decade=8), batch)
    assert any(variant_count > 200 and read_count for variant_count, read_count in sweeps[True])
    assert {read_count for _, read_count in sweeps[False]} == {0}


def test_lasso_is_bit_identical_with_samples_split_over_threads(monkeypatch):
    dense = simulate_cohort(34_000, 24)
    thread_counts = set()
    paths = []
    batch = build_batch(dense)
    descend = solver._CoordinateDescent._descend_on_thread
    monkeypatch.setattr(
        solver._CoordinateDescent,
        "_descend_on_thread",
        lambda *arguments: thread_counts.add(len(arguments[3])) or descend(*arguments),
    )
    for threads in (1, 2):
        with open_session(ResourceOptions(threads=threads)):
            paths.append(collect_path(Lasso(smallest=0.05, per_decade=5), batch))
    assert thread_counts == {1, 2}
    np.testing.assert_array_equal(paths[0][-1][1], paths[1][-1][1])
    assert_optimal(dense, batch, paths[1])


def record_pass_widths(monkeypatch):
    """Return a list to which each call of `Genotypes.correlate` appends its number of columns."""
    widths = []
    correlate = Genotypes.correlate
    monkeypatch.setattr(
        Genotypes,
        "correlate",
        lambda self, vectors, *arguments: widths.append(vectors.shape[1]) or correlate(self, vectors, *arguments),
    )
    return widths


def test_enet_shares_optimality_checks_across_fits_and_mixing_values(monkeypatch):
    widths = record_pass_widths(monkeypatch)
    steps = collect_path(
        Enet(alpha=(1.0, 0.5), smallest=0.1), build_batch(DENSE, held_out=[(fold,) for fold in range(5)])
    )
    assert widths.count(10) == len(steps) // 2 - 1
    assert len(widths) < len(steps)


def test_lasso_needs_one_pass_per_penalty_when_variants_correlate_with_a_covariate(monkeypatch):
    rng = np.random.default_rng(0)
    population = np.arange(300) % 2
    copies = rng.binomial(2, rng.uniform(0.05, 0.95, size=(500, 2))[:, population]).astype(float)
    dense = replace(replace_table_columns(sex=population), copies=copies)
    batch = build_batch(dense)
    widths = record_pass_widths(monkeypatch)
    steps = collect_path(Lasso(smallest=0.03), batch)
    assert_optimal(dense, batch, steps)
    assert len(widths) <= len(steps) + 3


def test_enet_converges_in_few_sweeps_when_variants_explain_a_covariate(monkeypatch):
    dense = simulate_cohort(2000, 70)
    z = standardize_copies(dense.copies)
    covariate = z[:, :10].sum(axis=1) + np.random.default_rng(0).normal(0, 0.5, 2000)
    dense = replace(dense, table=dense.table.assign(age=covariate))
    batch = build_batch(dense)
    sweep_counts = []

    def solve_subproblems(*arguments):
        solutions = solver.solve_subproblems(*arguments)
        sweep_counts.extend(solution.sweep_count for solution in solutions)
        return solutions

    monkeypatch.setattr(lasso_path, "solve_subproblems", solve_subproblems)
    assert_optimal(dense, batch, collect_path(Enet(alpha=(0.1,), tolerance=0.002), batch))
    assert max(sweep_counts[-10:]) < 15


def test_lasso_fills_its_passes_with_the_next_penalty_without_changing_weights(monkeypatch):
    predictor = Lasso(smallest=0.1, per_decade=8)
    held_out = [(first, second) for first in range(5) for second in range(5) if first != second]
    batch = build_batch(DENSE, held_out=held_out)
    expected = [collect_path(predictor, replace(batch, fits=[batch.fits[index]])) for index in (0, -1)]
    widths = record_pass_widths(monkeypatch)
    with open_session(ResourceOptions(threads=1)):
        actual = [
            [step.get_weights(batch.fits[index]).standardized for index in (0, -1)]
            for step in predictor.iterate_steps(batch)
        ]
    np.testing.assert_array_equal(np.swapaxes(actual, 0, 1), [[step[1] for step in path] for path in expected])
    assert widths[1:11] == [16] * 10  # 20 fits at 8 penalties, where a pass per penalty would take 16 panels
    assert len(widths) <= 12


def test_lasso_transposes_the_genotypes_once_if_they_fit_in_the_block_cache(monkeypatch):
    batch = build_batch(simulate_cohort(100, 900))
    variant_counts = record_transposed_variant_counts(monkeypatch)
    collect_path(Lasso(smallest=0.1), batch)
    assert variant_counts.count(900) == 1
    assert not any(variant_counts[variant_counts.index(900) + 1 :])


def test_lasso_resumes_from_its_last_penalty(tmp_path, monkeypatch):
    batch = build_batch(DENSE)
    predictor = Lasso(smallest=0.1)
    solved_penalties = []
    expected = collect_path(predictor, batch)
    with pytest.raises(KeyboardInterrupt), enable_checkpoints(tmp_path / "checkpoints", interval_seconds=0):
        for step in predictor.iterate_steps(batch):
            if step.setting["lambda_ratio"] < 0.2:
                raise KeyboardInterrupt
    monkeypatch.setattr(
        lasso_path,
        "solve_subproblems",
        lambda subproblems, *arguments: (
            solved_penalties.append(subproblems[0].l1) or solver.solve_subproblems(subproblems, *arguments)
        ),
    )
    with enable_checkpoints(tmp_path / "checkpoints", interval_seconds=0):
        np.testing.assert_array_equal(collect_path(predictor, batch)[-1][1], expected[-1][1])
    assert len(set(solved_penalties)) == 4


def test_prefilter_allows_the_top_variants_of_the_training_gwas():
    batch = build_batch(DENSE, held_out=[(0,), (1,)], covariates=())
    fit = batch.fits[0]
    z = standardize_copies(DENSE.copies)
    top = np.argsort(stats.pearsonr(z[fit.train_mask], fit.response[fit.train_mask, None], axis=0).pvalue)[:20]
    steps = collect_path(Lasso(top=(20,), smallest=0.01), batch)
    assert_optimal(DENSE, batch, steps, top)
    assert not np.delete(steps[-1][1], top).any()


def run_cross_validation(dense, **options):
    return ooc.cross_validate(dense.open(), pheno=dense.table, folds=dense.folds, pcs=0, threads=1, **options)


@pytest.mark.parametrize("model", ["ridge", "lasso", "enet"])
def test_prefilter_sweep_reports_the_accuracy_of_each_size(model):
    settings = {"top": "sweep"}
    if model == "enet":
        settings["alpha"] = 0.2
    if model != "ridge":
        settings["per_decade"] = 5
    result = run_cross_validation(
        simulate_cohort(200, 120, fold_count=3, causal_fraction=0.2, h2=0.8),
        trait="y",
        model=model,
        settings={model: settings},
    )
    best = result.curves.query("folds == 3").groupby("top")["r"].max()
    assert best.index.tolist() == [5, 10, 20, 50, 100, 120]
    assert best[50] > best[5] > 0.2


def test_lasso_with_one_penalty_is_neither_tuned_nor_rescaled():
    result = run_cross_validation(
        DENSE, trait="y", covar="sex,age", model="lasso", settings={"lasso": {"penalties": 0.08}}
    )
    batch = build_batch(DENSE)
    z = standardize_copies(DENSE.copies)
    fit = batch.fits[0]
    score = z @ collect_path(Lasso(penalties=(0.08,)), batch)[0][1]
    fixed = fit_regression(fit.covariates[fit.train_mask], (fit.response - score)[fit.train_mask], binary=False)
    actual = result.predictions.set_index("IID").loc[DENSE.samples["IID"][fit.test_indices], "lasso"]
    np.testing.assert_allclose(actual, (score + fit.covariates @ fixed)[fit.test_indices], atol=1e-4)


@pytest.mark.parametrize("trait", ["y", "disease"])
def test_lasso_path_stops_soon_after_its_best_penalty(trait):
    result = run_cross_validation(simulate_cohort(800, 600, fold_count=4), trait=trait, model="lasso")
    ratios = result.curves["lambda_ratio"]
    best = result.curves.query("folds == 4")["r"].idxmax()
    assert ratios[best] > ratios.min() > ratios[best] / 10
    assert result.metrics["r"].item() > result.curves["r"][best] - 0.03
