"""The mixture against dense ridge, simulated truth and the mice."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import ooc
from ooc.engine.checkpoints.storage import enable_checkpoints
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import open_session
from ooc.errors import InputError
from ooc.options.resources import ResourceOptions
from ooc.phenotypes.design import COVARIATES_TERM, Design, Trait
from ooc.predictors.mixture import initialization, problem, scheduling, solver
from ooc.predictors.mixture.predictor import Mixture
from ooc.predictors.protocol import Fit, FitBatch, Folds
from ooc.predictors.wrappers import FoldExcludingPredictor
from tests.cohorts import simulate_cohort, standardize_copies
from tests.family_cohorts import simulate_family_cohort


def build_batch(dense, values=None, held_out=((0,), (1, 2)), *, is_binary=False):
    design = Design.from_intercept(len(dense.table)).add_term(COVARIATES_TERM, dense.table[["sex", "age"]])
    trait = Trait("y", dense.table["y"].to_numpy() if values is None else values, is_binary, design)
    folds = Folds.from_fold_indices(dense.table["fold"].to_numpy() - 1, "12345")
    genotypes = dense.open().standardised(np.nanmean(dense.copies, axis=1) / 2)
    return FitBatch(
        genotypes,
        None,
        [Fit(trait, design.get_column_indices(), held_out_folds, folds) for held_out_folds in held_out],
        0,
    )


def fit_weights(batch, **settings):
    (step,) = Mixture(**settings).iterate_steps(batch)
    return np.column_stack([step.get_weights(fit).standardized for fit in batch.fits])


def simulate_trait(dense, causal_count, h2, seed=0):
    """Return a trait with `causal_count` causal variants and heritability `h2`, and its genetic value."""
    rng = np.random.default_rng([seed, 7])
    z = standardize_copies(dense.copies)
    genetic = z @ (rng.normal(size=z.shape[1]) * (rng.permutation(z.shape[1]) < causal_count))
    genetic *= np.sqrt(h2) / genetic.std()
    return genetic + np.sqrt(1 - h2) * rng.normal(size=len(z)), genetic


def measure_accuracy(dense, values, genetic, **settings):
    """Return r with the genetic value, and the calibration slope, pooled over five folds."""
    batch = build_batch(dense, values, [(fold,) for fold in range(5)])
    (step,) = Mixture(**settings).iterate_steps(batch)
    score = np.concatenate([step.scores[fit].held_out for fit in batch.fits])
    truth = np.concatenate([genetic[fit.test_indices] for fit in batch.fits])
    return np.corrcoef(score, truth)[0, 1], np.polyfit(score, truth, 1)[0]


def simulate_inbred_lines(sample_count=250, variant_count=600):
    """Simulate one cross with three recombinations on each of five chromosomes: neighbours are often identical."""
    switches = np.random.default_rng(3).random((variant_count, sample_count)) < 15 / variant_count
    switches[:: variant_count // 5] = np.random.default_rng(4).random((5, sample_count)) < 0.5
    return replace(simulate_cohort(sample_count, variant_count), copies=2.0 * (switches.cumsum(axis=0) % 2))


@pytest.mark.parametrize(
    ("dense", "alpha"),
    [
        (simulate_cohort(200, 330, missing_rate=0.05), -1),
        (simulate_cohort(200, 330, missing_rate=0.05, dosages=True), -1),
        (simulate_cohort(500, 70), -0.25),
        (simulate_cohort(150, 1100), -1),
        (simulate_inbred_lines(120, 200), -1),
    ],
)
def test_mixture_with_one_component_is_ridge(dense, alpha):
    batch = build_batch(dense)
    z = standardize_copies(dense.copies)
    p = np.nanmean(dense.copies, axis=1) / 2
    actual = fit_weights(batch, components=1, h2=0.4, alpha=(alpha,), tolerance=1e-5, max_sweeps=3000)
    variances = (2 * p * (1 - p)) ** (alpha + 1)
    variances *= 0.4 / 0.6 / (z**2 @ variances).mean()
    for fit, fit_actual in zip(batch.fits, actual.T, strict=True):
        design = np.column_stack([fit.covariates, z])[fit.train_mask]
        normal_matrix = design.T @ design + np.diag(np.r_[np.zeros(3), 1 / variances])
        expected = np.linalg.solve(normal_matrix, design.T @ fit.response[fit.train_mask])[3:]
        assert np.linalg.norm(fit_actual - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("causal_count", "min_gain"), [(8, 0.15), (60, 0.03), (2000, -0.015)])
def test_mixture_adapts_from_sparse_to_polygenic_traits(causal_count, min_gain):
    dense = simulate_cohort(1200, 2000)
    trait = simulate_trait(dense, causal_count, 0.5)
    r, slope = measure_accuracy(dense, *trait)
    ridge, _ = measure_accuracy(dense, *trait, components=1)
    assert r > ridge + min_gain
    assert slope == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("h2", [0, 0.8])
@pytest.mark.parametrize("dense", [simulate_inbred_lines(), simulate_cohort(1500, 100)], ids=["inbred", "tall"])
def test_mixture_converges_with_dense_ld_few_variants_or_no_signal(dense, h2, caplog):
    values, genetic = simulate_trait(dense, 30, h2)
    actual = fit_weights(build_batch(dense, values))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    errors = ((standardize_copies(dense.copies) @ actual - genetic[:, None]) ** 2).mean(axis=0)
    assert errors.max() < (0.15 if h2 else 0.02)


def test_mixture_gives_no_weights_if_covariates_explain_the_trait():
    dense = simulate_cohort(100, 70)
    assert not fit_weights(build_batch(dense, 2.0 * dense.table["age"].to_numpy())).any()


def test_mixture_warns_of_non_convergence(caplog):
    fit_weights(build_batch(simulate_cohort(100, 70)), max_sweeps=2)
    assert "2 of 2 fits did not converge in 2 sweeps" in caplog.text
    assert "mixture.max_sweeps" in caplog.text


def test_mixture_tunes_alpha_on_inner_folds():
    dense = simulate_cohort(1500, 600)
    rng = np.random.default_rng(5)
    dense.copies[::2] = rng.binomial(2, 0.03, (300, 1500))
    genetic = np.nan_to_num(dense.copies.T - np.nanmean(dense.copies, axis=1)) @ rng.normal(size=600)
    table = dense.table.assign(y=genetic / genetic.std() + rng.normal(size=1500))
    settings = {"alpha": [-2, 0]}
    options = {"trait": "y", "folds": 3, "pcs": 0, "threads": 1, "settings": {"mixture": settings | {"components": 1}}}
    result = ooc.cross_validate(dense.open(), pheno=table, model="mixture", **options)
    assert set(result.choices["setting"]) == {"alpha=0"}


def simulate_families(family_count=40, family_size=15, variant_count=2100):
    """Simulate full sibs with 20 chromosomes that do not recombine, so that distant blocks are strongly correlated."""
    rng = np.random.default_rng(6)
    parents = rng.random((variant_count, family_count, 2, 2)) < rng.uniform(0.1, 0.9, (variant_count, 1, 1, 1))
    choices = rng.integers(2, size=(20, family_count, 2, family_size)).repeat(variant_count // 20, axis=0)
    copies = np.take_along_axis(parents, choices, axis=3).sum(axis=2).reshape(variant_count, -1).astype(float)
    return replace(simulate_cohort(family_count * family_size, variant_count), copies=copies)


def test_mixture_matches_ridge_on_a_polygenic_trait_in_large_families(caplog):
    dense = simulate_families()
    trait = simulate_trait(dense, 2100, 0.6)
    r, slope = measure_accuracy(dense, *trait)
    ridge, ridge_slope = measure_accuracy(dense, *trait, components=1)
    assert r > ridge - 0.01
    assert slope == pytest.approx(ridge_slope, abs=0.1)
    assert "did not converge" not in caplog.text


def test_mixture_does_not_overfit_a_sparse_trait_among_sibships():
    cohort, effects = simulate_family_cohort(2500, 8000, chromosome_count=20)
    genetic = effects["sparse"].to_numpy() @ cohort.copies
    values = genetic + np.random.default_rng(1).normal(0, np.sqrt(0.5), len(genetic))
    dense = replace(simulate_cohort(2500, 1), copies=cohort.copies.astype(float), variants=cohort.variants)
    batch = build_batch(dense, values, [(0,), (1,)])
    scores = batch.genotypes.combine(fit_weights(batch, h2=0.5))
    assert (scores - genetic[:, None]).var(axis=0).max() < 0.045


def test_mixture_converges_on_a_major_gene_in_duplicated_blocks(caplog):
    dense = simulate_cohort(400, 2048)
    dense = replace(dense, copies=np.tile(dense.copies[:256], (8, 1)))
    r, slope = measure_accuracy(dense, *simulate_trait(dense, 1, 0.9), h2=0.9)
    assert r > 0.98
    assert slope == pytest.approx(1, abs=0.1)
    assert "did not converge" not in caplog.text


def test_mixture_shares_an_effect_between_duplicates_and_its_draws_cover_the_truth():
    dense = simulate_cohort(900, 700)
    dense.copies[101] = dense.copies[100]
    z = standardize_copies(dense.copies)
    _, genetic = simulate_trait(dense, 80, 0.35)
    genetic += 0.4 * z[:, 100]
    batch = build_batch(dense, genetic + 0.7 * np.random.default_rng(8).normal(size=900), [()])

    (step,) = Mixture().iterate_steps(batch)

    weights = step.get_weights(batch.fits[0])
    ((posterior, _),) = weights.components
    np.testing.assert_allclose(weights.standardized[100:102], 0.2, atol=0.07)
    assert posterior.inclusion_probabilities[100:102].min() > 0.4
    assert posterior.genetic_variance == pytest.approx(genetic.var(), rel=0.3)
    standardized_errors = (z @ weights.standardized - genetic) / (z @ posterior.deviations.decode()).std(axis=1)
    assert 0.84 < np.mean(np.abs(standardized_errors) < 1.645) < 0.96


def test_cross_validate_learns_and_reports_annotation_enrichments(tmp_path):
    dense = simulate_cohort(900, 1500)
    rng = np.random.default_rng(9)
    annotations = dense.variants[["id"]].assign(functional=1 * (rng.random(1500) < 0.1), decoy=rng.normal(size=1500))
    genetic = standardize_copies(dense.copies) @ (rng.normal(size=1500) * annotations["functional"].to_numpy())
    table = dense.table.assign(y=genetic / genetic.std() + rng.normal(size=900))
    options = {"pheno": table, "trait": "y", "folds": dense.folds, "pcs": 0, "model": "mixture", "threads": 1}

    plain, useless = (
        ooc.cross_validate(dense.open(), **options, **extra)
        for extra in ({}, {"annotations": annotations[["id", "decoy"]]})
    )
    annotated = ooc.cross_validate(dense.open(), **options, annotations=annotations, out=tmp_path / "out")

    def compute_r(result):
        return np.corrcoef(result.predictions["mixture"], genetic)[0, 1]

    assert compute_r(annotated) > compute_r(plain) + 0.05
    assert compute_r(useless) > compute_r(plain) - 0.005
    enrichments = pd.read_csv(tmp_path / "out/enrichments.tsv", sep="\t", index_col="annotation")["enrichment"]
    assert enrichments["functional"] > 8
    assert enrichments["decoy"] == pytest.approx(1, abs=0.25)


def test_mixture_refuses_a_missing_annotation_file_before_fitting(tmp_path):
    with pytest.raises(InputError, match="absent"):
        Mixture(annotations=(str(tmp_path / "absent.tsv"),)).check_inputs(simulate_cohort(50, 20).open())


def test_mixture_estimates_log_odds_ratios_for_a_binary_trait():
    dense = simulate_cohort(4000, 60)
    expected = np.zeros(60)
    expected[[10, 40]] = 1.0, -0.7
    log_odds = standardize_copies(dense.copies) @ expected + 0.15 * (dense.table["age"].to_numpy() - 55) - 2
    values = (np.random.default_rng(10).logistic(size=4000) < log_odds).astype(float)
    actual = fit_weights(build_batch(dense, values, is_binary=True))
    np.testing.assert_allclose(actual[:, 0], expected, atol=0.17)  # 3 standard errors


@pytest.fixture
def divided_rounds(monkeypatch):
    """Make small cohorts run as large ones do, and return the list of each round's number of tasks."""
    task_counts = []
    merge_results = scheduling.merge_results
    monkeypatch.setattr(problem, "_MIN_PARALLEL_GENOTYPES", 0)
    monkeypatch.setattr(
        scheduling,
        "merge_results",
        lambda results, thread_count: task_counts.append(len(results)) or merge_results(results, thread_count),
    )
    return task_counts


@pytest.mark.parametrize("dosages", [False, True])
def test_mixture_is_bit_identical_on_any_number_of_threads(dosages, divided_rounds):
    batch = build_batch(simulate_cohort(150, 4200, dosages=dosages))
    weights = []
    for threads in (1, 2):
        with open_session(ResourceOptions(threads=threads)):
            weights.append(fit_weights(batch, h2=0.5, max_sweeps=5))
    assert len(divided_rounds) == 2 * 5 * 4
    np.testing.assert_array_equal(*weights)


def test_mixture_divides_one_fit_among_workers_with_bit_identical_results(divided_rounds):
    batch = build_batch(simulate_cohort(150, 4200), held_out=[()])
    with open_session(ResourceOptions(threads=1)):
        expected = fit_weights(batch, h2=0.5, max_sweeps=3)
    divided_rounds.clear()
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster,
        Client(cluster),
        open_session(ResourceOptions()),
    ):
        actual = fit_weights(batch, h2=0.5, max_sweeps=3)
    assert set(divided_rounds) == {2}
    np.testing.assert_array_equal(actual, expected)


def test_mixture_is_bit_identical_with_other_fits_in_its_batch():
    batch = build_batch(simulate_cohort(200, 1100), held_out=[(fold % 5,) for fold in range(18)])
    alone = fit_weights(replace(batch, fits=batch.fits[16:]), h2=0.5)
    np.testing.assert_array_equal(fit_weights(batch, h2=0.5)[:, [1, 2, 16, 17]], np.tile(alone, 2))


def test_mixture_samples_only_inner_fits_coarsely(monkeypatch):
    batch = build_batch(simulate_cohort(200, 600))
    actual = batch.genotypes.combine(fit_weights(batch))
    monkeypatch.setattr(Fit, "is_inner", False)
    expected = batch.genotypes.combine(fit_weights(batch))
    np.testing.assert_array_equal(actual[:, 0], expected[:, 0])
    assert 0.99 < np.corrcoef(actual[:, 1], expected[:, 1])[0, 1] < 1 - 1e-9


def test_mixture_samples_a_fit_that_excludes_another_cohort_at_full_precision(monkeypatch):
    batch = build_batch(simulate_cohort(200, 600), held_out=[(0,)])
    predictor = FoldExcludingPredictor(Mixture(), (0, 1))
    (actual,) = predictor.iterate_steps(batch)
    monkeypatch.setattr(Fit, "is_inner", False)
    (expected,) = predictor.iterate_steps(batch)
    np.testing.assert_array_equal(actual.scores[batch.fits[0]].held_out, expected.scores[batch.fits[0]].held_out)


@pytest.mark.parametrize("min_parallel_genotypes", [0, 1e9])
def test_mixture_resumes_from_its_last_pass(min_parallel_genotypes, tmp_path, monkeypatch):
    monkeypatch.setattr(problem, "_MIN_PARALLEL_GENOTYPES", min_parallel_genotypes)
    batch = build_batch(simulate_cohort(200, 600))
    pass_indices = []
    update_averages = solver._update_averages
    expected = fit_weights(batch)

    def interrupt_once(panel, problem, pass_index):
        pass_indices.append(pass_index)
        if len(pass_indices) == 4:
            raise InterruptedError
        update_averages(panel, problem, pass_index)

    monkeypatch.setattr(solver, "_update_averages", interrupt_once)
    with pytest.raises(InterruptedError), enable_checkpoints(tmp_path, interval_seconds=0):
        fit_weights(batch)
    with enable_checkpoints(tmp_path, interval_seconds=0):
        np.testing.assert_array_equal(fit_weights(batch), expected)
    assert pass_indices[:6] == [0, 1, 2, 3, 3, 4]


@pytest.mark.parametrize("copy_count", [1, 2])
def test_compute_available_bytes_leaves_memory_for_gram_matrices_and_block_cache(copy_count):
    budget = MemoryBudget(copy_count * 25 * 10**8, 1, copy_count)
    group = SimpleNamespace(genotypes=SimpleNamespace(n_variants=10**6))
    gram_bytes = copy_count * 2 * 512 * 10**6
    available_bytes = scheduling._compute_available_bytes(budget, [group])
    assert 0 < available_bytes <= budget.total_bytes - budget.reserved_bytes - budget.block_cache_bytes - gram_bytes


def test_estimate_heritabilities_uses_a_subsample_unless_h2_is_low(monkeypatch):
    dense = simulate_cohort(4000, 200)
    high, low = (build_batch(dense, simulate_trait(dense, 200, h2)[0], [()]) for h2 in (0.6, 0.03))
    fits = [*high.fits, replace(low.fits[0], trait=replace(low.fits[0].trait, design=high.fits[0].trait.design))]
    full_cohort_h2 = initialization.estimate_heritabilities(high.genotypes, fits, 0)
    monkeypatch.setattr(initialization, "_SUBSAMPLE_SIZE", 1000)
    actual = initialization.estimate_heritabilities(high.genotypes, fits, 0)
    assert actual[0] == pytest.approx(0.6, abs=0.08)
    assert actual[1] == full_cohort_h2[1] == pytest.approx(0.03, abs=0.02)


@pytest.mark.slow
def test_mixture_beats_gblup_on_mice_and_the_stack_matches_it(mouse, caplog):
    options = {"pheno": str(mouse / "mouse.pheno.tsv"), "folds": str(mouse / "mouse.folds.tsv"), "pcs": 0}
    actual = ooc.cross_validate(str(mouse / "mouse.bed"), trait="CD8,MCH,high", threads=1, **options)
    r = pd.pivot(actual.metrics, index="trait", columns="model", values="r")
    assert "did not converge" not in caplog.text
    assert (r["mixture"] > r["gblup"]).all()
    assert (r["stack"] > r.drop(columns="stack").max(axis=1) - 0.01).all()
