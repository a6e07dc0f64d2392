"""The tests of `gwas --mixed`: an exact mixed model for a small cohort, and one built on `mixture` for a large one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.engine.events import track_stage
from ooc.engine.memory.budget import MemoryBudget
from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.phenotypes.design import PCS_TERM, Trait
from ooc.predictors.constant_variants import find_constant_variants
from ooc.predictors.mixture.initialization import estimate_heritabilities
from ooc.predictors.mixture.predictor import Mixture
from ooc.predictors.mixture.problem import MAX_AXIS_COUNT, MixtureProblem, build_problem, estimate_problem_bytes
from ooc.predictors.mixture.scheduling import MixtureGroup, estimate_panel_bytes, solve_groups
from ooc.predictors.mixture.solver import MixtureLane, MixtureSettings
from ooc.predictors.protocol import Fit, Folds
from ooc.run_record import get_logger
from ooc.stats.association.genome_scan import AssociationTest
from ooc.stats.association.mixed.block_tests import build_exact_test, build_mixed_test
from ooc.stats.association.mixed.exact import SampleSet, estimate_exact_bytes, fit_exact_models, plan_pools
from ooc.stats.association.mixed.groups import LocoGroups
from ooc.stats.association.mixed.iterative import LocoProblem, leave_groups_out
from ooc.stats.association.mixed.null_model import (
    MixedNullModel,
    TraitModel,
    WorkingResponse,
    compute_basis,
    select_predictive_axes,
)
from ooc.stats.pca.ancestry_axes import find_ancestry_axes

logger = get_logger(__name__)

MAX_EXACT_SAMPLE_COUNT = 2000
_MIN_POOLED_FRACTION = 0.75  # of the samples: a trait observed in as many shares their LD and passes with other traits
_MIXTURE_TOLERANCE = 0.03  # power is less sensitive to Monte Carlo error than prediction is
_MIN_AVERAGED_SWEEP_COUNT = 3
_MIXTURE_ITERATION_COUNT = 12  # in each averaged sweep
_MIXTURE_WORK_FRACTION = 0.65  # of the sampler's memory; the rest fits the budget's margin for results
_EXACT_MEMORY_FRACTION = 0.75  # of the working memory
_MODEL_MEMORY_FRACTION = 0.4  # of the working memory, for the fitted models of one pass


def _estimate_mixture_bytes(sample_count: int, variant_count: int, budget: MemoryBudget) -> int:
    return estimate_problem_bytes(variant_count, budget) + estimate_panel_bytes(sample_count, variant_count)


def get_max_model_variant_count(budget: MemoryBudget) -> int:
    """Return the largest number of variants whose LD matrices and sampler state fit the work memory of `budget`."""
    return budget.work_bytes // _estimate_mixture_bytes(0, 1, budget)


def _get_covariates(trait: Trait) -> np.ndarray:
    return trait.design.matrix[:, trait.design.get_column_indices([PCS_TERM])]


def _group_traits(traits: Sequence[Trait], get_mask: Callable[[Trait], np.ndarray]) -> list[list[Trait]]:
    """Group the `traits` for which `get_mask` returns the same mask."""
    groups: dict[bytes, list[Trait]] = {}
    for trait in traits:
        groups.setdefault(np.packbits(get_mask(trait)).tobytes(), []).append(trait)
    return list(groups.values())


def _get_pooled_mask(trait: Trait) -> np.ndarray:
    """Return the samples on which the LD and the structure axes of `trait` are computed, whatever the other traits."""
    is_complete = trait.design.is_complete
    return is_complete if trait.is_observed.sum() >= _MIN_POOLED_FRACTION * is_complete.sum() else trait.is_observed


def _build_fits(traits: Sequence[Trait], responses: Sequence[np.ndarray]) -> list[Fit]:
    """Return a least-squares fit on all samples for each of `traits`, with its values replaced by its response."""
    # Holding out an empty fold trains on every sample, and skips the posterior draws of a final model.
    folds = Folds.from_fold_indices(np.zeros(len(responses[0]), int), ["all", "none"])
    columns = traits[0].design.get_column_indices([PCS_TERM])
    return [
        Fit(replace(trait, values=values, is_binary=False), columns, (1,), folds)
        for trait, values in zip(traits, responses, strict=True)
    ]


def _fit_mixture(
    genotypes: Genotypes, problem: MixtureProblem, fits: Sequence[Fit], heritabilities: Sequence[float], seed: int
) -> list[np.ndarray]:
    """Return the posterior mean weights (variants,) of each of `fits`."""
    constant_variants = find_constant_variants(genotypes, fits)
    lanes = [MixtureLane(fit, h2, None, constant_variants[fit]) for fit, h2 in zip(fits, heritabilities, strict=True)]
    # A lowered gain can overfit a sparse trait among relatives. A high one underfits, which stays calibrated.
    settings = MixtureSettings(
        Mixture.components,
        _MIXTURE_TOLERANCE,
        Mixture.max_sweeps,
        seed,
        _MIXTURE_ITERATION_COUNT,
        min_gain_factor=1,
        min_averaged_count=_MIN_AVERAGED_SWEEP_COUNT,
    )
    return [solution.weights for solution in solve_groups([MixtureGroup(genotypes, problem, lanes)], settings)]


def _fit_pooled_traits(
    genotypes: Genotypes, groups: LocoGroups, traits: Sequence[Trait], seed: int
) -> tuple[np.ndarray, list[TraitModel]]:
    """Return the covariates, with the mixture's structure axes appended, and the model of each of `traits`."""
    budget = genotypes.get_memory_budget()
    required_bytes = _estimate_mixture_bytes(genotypes.n_samples, genotypes.n_variants, budget)
    budget.require_work_bytes(
        _MIXTURE_WORK_FRACTION * required_bytes, f"a mixed model of {genotypes.n_variants:,} variants"
    )
    # REML may use all the work memory, so it runs before any Gram matrix is held.
    heritabilities = estimate_heritabilities(genotypes, _build_fits(traits, [trait.values for trait in traits]), seed)
    for trait, h2 in zip(traits, heritabilities, strict=True):
        logger.info(f"{trait.name}: mixed model with a mixture prior, and an h2 of {h2:.2f}")
    covariates = _get_covariates(traits[0])
    problem = build_problem(genotypes, covariates, None, seed, use_axes=True)
    axes = problem.design[:, covariates.shape[1] :].astype(float)
    responses = [WorkingResponse.from_trait(trait, covariates, axes) for trait in traits]
    fits = _build_fits(traits, [response.values for response in responses])
    all_weights = _fit_mixture(genotypes, problem, fits, heritabilities, seed)
    del problem
    covariates = np.hstack([covariates, axes])
    problems = [
        LocoProblem(trait.name, response.values, covariates, trait.is_observed, weights)
        for trait, response, weights in zip(traits, responses, all_weights, strict=True)
    ]
    with track_stage("Leaving out chromosomes"):
        all_fits = leave_groups_out(genotypes, groups, problems, seed)
    return covariates, [
        TraitModel(fits, response.case_model) for fits, response in zip(all_fits, responses, strict=True)
    ]


def _build_mixture_tests(
    genotypes: Genotypes, groups: LocoGroups, traits: Sequence[Trait], seed: int
) -> list[AssociationTest]:
    """Fit `traits`, which have the same `_get_pooled_mask`, and return a test for each set of observed samples."""
    mask = _get_pooled_mask(traits[0])
    design = traits[0].design.select_rows(mask)
    pooled_traits = [Trait(trait.name, trait.values[mask], trait.is_binary, design) for trait in traits]
    pooled_genotypes = genotypes.select(mask)
    covariates, models = load_or_compute_result(
        "mixed model",
        (pooled_genotypes.stripes, groups, pooled_traits, seed),
        functools.partial(_fit_pooled_traits, pooled_genotypes, groups, pooled_traits, seed),
    )
    models_by_name = {trait.name: model for trait, model in zip(traits, models, strict=True)}
    tests = []
    for test_traits in _group_traits(traits, lambda trait: trait.is_observed):
        is_observed = test_traits[0].is_observed
        basis = as_float32(compute_basis(covariates[is_observed[mask]]))
        model = MixedNullModel(np.flatnonzero(is_observed), basis, [models_by_name[t.name] for t in test_traits])
        tests.append(build_mixed_test(genotypes, test_traits, model))
    return tests


def _plan_exact_models(
    genotypes: Genotypes, groups: LocoGroups, traits: Sequence[Trait], max_bytes: float
) -> list[tuple[list[SampleSet], np.ndarray]]:
    """Return the pools of `traits` that share eigendecompositions, each with its fixed ancestry axes (samples, any).

    A binary trait has the axes if its prevalence varies along any. The variance of its scores depends on that.
    """
    plans: list[tuple[list[SampleSet], np.ndarray]] = []
    sets_without_axes = []
    for sample_group in _group_traits(traits, lambda trait: trait.is_observed):
        is_observed = sample_group[0].is_observed
        covariates = _get_covariates(sample_group[0])[is_observed]
        binary_traits = [trait for trait in sample_group if trait.is_binary]
        observed_axes = find_ancestry_axes(genotypes.select(is_observed)) if binary_traits else covariates[:, :0]
        axes = np.zeros((genotypes.n_samples, observed_axes.shape[1]))
        axes[is_observed] = observed_axes
        stratified_names = {
            trait.name
            for trait in binary_traits
            if select_predictive_axes(trait.values[is_observed], covariates, observed_axes).size
        }
        if stratified_traits := [trait for trait in sample_group if trait.name in stratified_names]:
            plans.append(([stratified_traits], axes))
        if other_traits := [trait for trait in sample_group if trait.name not in stratified_names]:
            sets_without_axes.append(other_traits)
    no_axes = np.zeros((genotypes.n_samples, 0))
    return plans + [(pool, no_axes) for pool in plan_pools(sets_without_axes, groups, max_bytes)]


def _fit_pool(
    genotypes: Genotypes, groups: LocoGroups, sample_sets: Sequence[SampleSet], axes: np.ndarray
) -> AssociationTest:
    traits = [trait for sample_set in sample_sets for trait in sample_set]
    models, pool = fit_exact_models(genotypes, groups, sample_sets, _get_covariates(traits[0]), axes)
    return build_exact_test(genotypes, traits, models, pool)


def _is_exact(trait: Trait, groups: LocoGroups, work_bytes: float) -> bool:
    """Return whether `trait` gets the exact model. Raise InputError if it has too few samples for any."""
    sample_count = int(trait.is_observed.sum())
    if sample_count < (column_count := len(trait.design.get_column_indices([PCS_TERM]))) + 3:
        raise InputError(f"{trait.name} has {sample_count} samples: too few for {column_count} fixed effects.")
    if sample_count > MAX_EXACT_SAMPLE_COUNT:
        return False
    if estimate_exact_bytes([[trait]], groups) <= _EXACT_MEMORY_FRACTION * work_bytes:
        return True
    logger.warning(f"{trait.name}: the exact mixed model does not fit --memory, so its tests are approximate")
    return False


def _split_by_memory[T](items: list[T], item_bytes: int, work_bytes: float) -> list[list[T]]:
    """Split `items` into batches whose fitted models fit in their part of `work_bytes`."""
    batch_size = max(1, int(_MODEL_MEMORY_FRACTION * work_bytes // item_bytes))
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def iterate_mixed_passes(
    genotypes: Genotypes, groups: LocoGroups, traits: Sequence[Trait], seed: int
) -> Iterator[list[AssociationTest]]:
    """Fit `traits` on standardized `genotypes`, and yield the tests of each pass: as many as fit the memory budget."""
    work_bytes = genotypes.get_memory_budget().work_bytes
    exact_traits = [trait for trait in traits if _is_exact(trait, groups, work_bytes)]
    exact_names = {trait.name for trait in exact_traits}
    exact_plans = _plan_exact_models(genotypes, groups, exact_traits, _EXACT_MEMORY_FRACTION * work_bytes)
    pool_bytes = max((estimate_exact_bytes(pool, groups) for pool, _ in exact_plans), default=1)
    for batch in _split_by_memory(exact_plans, pool_bytes, work_bytes):
        with track_stage("Fitting the mixed model"):
            tests = [_fit_pool(genotypes, groups, *plan) for plan in batch]
        yield tests
        tests.clear()  # the caller still refers to the list while the next batch is fitted

    large_traits = [trait for trait in traits if trait.name not in exact_names]
    column_count = traits[0].design.matrix.shape[1] + MAX_AXIS_COUNT
    trait_bytes = (4 * groups.group_count + 8 * column_count + 32) * genotypes.n_samples + 8 * genotypes.n_variants
    for trait_batch in _split_by_memory(large_traits, trait_bytes, work_bytes):
        with track_stage("Fitting the mixed model"):
            tests = [
                test
                for group in _group_traits(trait_batch, _get_pooled_mask)
                for test in _build_mixture_tests(genotypes, groups, group, seed)
            ]
        yield tests
        tests.clear()
