"""Nested training: every step that reads a phenotype runs inside each outer training set."""

import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ooc.engine.driver_threads import map_on_driver
from ooc.genotypes.view import Genotypes
from ooc.phenotypes.design import Trait
from ooc.phenotypes.transforms import ResponseTransform
from ooc.predictors.model_specs import ANCESTRY, ModelSpec
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Folds, Predictor
from ooc.predictors.trait_samples import run_on_trait_samples
from ooc.predictors.wrappers import FoldExcludingPredictor
from ooc.run_record import get_logger
from ooc.validation.splits.folds import NestedSplit, build_nested_splits, find_usable_folds
from ooc.validation.splits.nesting import NestingScheme
from ooc.validation.stacking.combinations import COMBINATIONS
from ooc.validation.stacking.stack import stack_models
from ooc.validation.training.baselines import Baselines, DesignColumns, HeldOutFolds
from ooc.validation.training.curves import AccuracyCurve, format_setting
from ooc.validation.training.increments import PredictionIncrement, compute_term_increment, get_held_out_by_fold
from ooc.validation.training.tuning import Tuner

logger = get_logger(__name__)
Setting = tuple[tuple[str, float | str], ...]
_MIN_BYTES_FOR_GARBAGE_COLLECTION = 2e7
_ELEMENTS_PER_TUNED_SAMPLE = 4  # so tuners use threads from 5,000 samples per fold
_MAX_STACKED_SOURCES = 50  # of one model, the best on the inner folds. Each holds a prediction per sample and outer fit


@dataclass(frozen=True)
class TrainingCohort:
    """The genotypes and folds that all fits share. Nothing here is estimated from phenotypes."""

    genotypes: Genotypes
    get_pruned_variants: Callable[[], np.ndarray]
    folds: Folds
    seed: int
    nesting: NestingScheme | None = None  # replaces the default of `build_nested_splits`
    withheld_folds: tuple[int, ...] = ()  # excluded from predictors' training, but not from baselines or scaling
    knows_other_traits: bool = False  # as in `FitBatch`


@dataclass
class TraitModels:
    """The trained models of one trait. `increments` is keyed by model name, then by the outer fit's held-out folds."""

    baselines: Baselines
    nesting: NestingScheme | None = None
    increments: dict[str, dict[HeldOutFolds, PredictionIncrement]] = field(default_factory=lambda: defaultdict(dict))
    # For stack members with several sources: by model name and the outer fit's held-out folds, then by source.
    source_increments: dict[tuple[str, HeldOutFolds], dict[str | None, PredictionIncrement]] = field(
        default_factory=dict
    )
    curves: list[dict[str, Any]] = field(default_factory=list)
    choices: list[dict[str, Any]] = field(default_factory=list)
    # For models with `keep_scores`: by model name, then by setting in order of evaluation, then by held-out folds.
    scores: dict[str, dict[Setting, dict[HeldOutFolds, FitScore]]] = field(default_factory=lambda: defaultdict(dict))

    def build_splits(self, *, iterative: bool, final: bool) -> list[NestedSplit]:
        """Return a split for each outer fit. `iterative` and `final` are as for `build_nested_splits`."""
        trait = self.baselines.trait
        folds = find_usable_folds(self.baselines.folds, trait)
        if self.nesting and not final:
            return self.nesting(folds, int(trait.is_observed.sum()), iterative)
        return build_nested_splits(folds, int(trait.is_observed.sum()), iterative=iterative, final=final)

    def record_choice(
        self, model: str, split: NestedSplit, setting: str, scale: float, variant_count: int | None = None
    ) -> None:
        """Append the `setting` and `scale` selected for the outer fit of `split` to `choices`."""
        fold = self.baselines.folds.labels[split.outer[0]] if split.outer else "all"
        row = {"model": model, "fold": fold, "setting": setting, "scale": scale, "variants": variant_count}
        self.choices.append({"trait": self.baselines.trait.name, **row})


def _create_tuners(
    trait_models: TraitModels,
    spec: ModelSpec,
    shared_fits: dict[DesignColumns, dict[HeldOutFolds, Fit]],
    keep_inner_fits: bool,
    final: bool,
) -> list[Tuner]:
    """Create a tuner for each outer fit of `spec`, and add the fits that they need to `shared_fits`.

    `shared_fits` is keyed by adjusted columns, so models that differ only in added terms share their fits. Inner fits
    are omitted unless the score must be rescaled or `keep_inner_fits` is set.
    """
    assert spec.predictor
    baselines = trait_models.baselines
    adjusted_columns = baselines.trait.design.get_column_indices(spec.adjusted_terms)
    added_columns = baselines.trait.design.get_column_indices(spec.added_terms)
    is_rank_normalized = (
        isinstance(baselines.response_transform, ResponseTransform)
        and baselines.response_transform.use_rank_normalization
    )
    rescale = not spec.predictor.is_calibrated or baselines.trait.is_binary or is_rank_normalized
    curve = AccuracyCurve(spec.name, baselines, added_columns)
    model_fits = shared_fits.setdefault(adjusted_columns, {})
    tuners = []
    for split in trait_models.build_splits(iterative=spec.predictor.is_iterative, final=final):
        split = split if rescale or keep_inner_fits else NestedSplit(split.outer, {})
        for held_out in [split.outer, *split.inner.values()]:
            model_fits.setdefault(held_out, baselines.create_fit(adjusted_columns, held_out))
        source_count = _MAX_STACKED_SOURCES if keep_inner_fits else 1
        tuners.append(
            Tuner(baselines, split, model_fits, added_columns, rescale, curve, spec.is_external, source_count)
        )
    return tuners


def _run_predictor(
    predictor: Predictor,
    specs: Sequence[ModelSpec],
    models_with_inner_fits: set[str],
    cohort: TrainingCohort,
    traits: Sequence[TraitModels],
    final: bool,
) -> None:
    """Train and tune all `specs` of `predictor` for all `traits` in one batch, and store the results in `traits`."""
    fits: list[Fit] = []
    model_tuners: list[tuple[TraitModels, ModelSpec, list[Tuner]]] = []
    for trait_models in traits:
        trait_fits: dict[DesignColumns, dict[HeldOutFolds, Fit]] = {}
        model_tuners += [
            (
                trait_models,
                spec,
                _create_tuners(trait_models, spec, trait_fits, spec.name in models_with_inner_fits, final),
            )
            for spec in specs
        ]
        fits += [fit for by_held_out in trait_fits.values() for fit in by_held_out.values()]
    all_tuners = [tuner for _, _, tuners in model_tuners for tuner in tuners]
    # Tuners run on the calling thread if they may start a pass for the final weights, or REML for record effects.
    is_serial = final or any(tuner.baselines.trait.has_record_effects for tuner in all_tuners)
    tuner_element_count = 0 if is_serial else cohort.folds.max_size * _ELEMENTS_PER_TUNED_SAMPLE
    tuners_by_fit: dict[Fit, list[Tuner]] = defaultdict(list)
    for tuner in all_tuners:
        for held_out in {tuner.split.outer, *get_held_out_by_fold(tuner.split).values()}:
            tuners_by_fit[tuner.fits[held_out]].append(tuner)

    def is_path_active(fit: Fit, path: Hashable) -> bool:
        return any(tuner.is_path_active(path) for tuner in tuners_by_fit[fit])

    predictor = FoldExcludingPredictor(predictor, cohort.withheld_folds) if cohort.withheld_folds else predictor
    batch = FitBatch(
        cohort.genotypes,
        cohort.get_pruned_variants,
        fits,
        cohort.seed,
        is_path_active,
        knows_other_traits=cohort.knows_other_traits,
        withheld_sources=frozenset().union(*(spec.withheld_sources for spec in specs)),
    )
    for step in run_on_trait_samples(predictor, batch):
        map_on_driver(operator.methodcaller("record_step", step), all_tuners, tuner_element_count)
        for trait_models, spec, tuners in model_tuners:
            if spec.keep_scores:
                fit_scores = {held_out: step.scores.get(fit) for held_out, fit in tuners[0].fits.items()}
                if all(fit_scores.values()):
                    trait_models.scores[spec.name][tuple(step.setting.items())] = fit_scores  # type: ignore[assignment]
    for trait_models, spec, tuners in model_tuners:
        if spec.is_reported:
            trait_models.curves += tuners[0].curve.build_rows()
        negated_count = 0
        for tuner, models in zip(tuners, map_on_driver(Tuner.build_models, tuners, tuner_element_count), strict=True):
            best = next(iter(models.values()))
            trait_models.increments[spec.name][tuner.split.outer] = best.increment
            if len(models) > 1:
                trait_models.source_increments[spec.name, tuner.split.outer] = {
                    source: model.increment for source, model in sorted(models.items())
                }
            if spec.is_reported:
                trait_models.record_choice(
                    spec.name, tuner.split, format_setting(best.setting), best.scale, best.variant_count
                )
            negated_count += best.scale < 0
        if negated_count:
            logger.warning(
                f"{trait_models.baselines.trait.name}: the score of {spec.name} is negatively associated with the "
                f"trait, and is used with its sign reversed in {negated_count} of {len(tuners)} training sets. "
                "If that is unexpected, check the effect alleles and the coding of the trait."
            )


def _expand_sources(
    trait_models: TraitModels, member_specs: Sequence[ModelSpec], split: NestedSplit
) -> Iterator[tuple[ModelSpec, PredictionIncrement]]:
    """Yield each member's spec and increment. One with several sources yields a member MODEL:SOURCE for each."""
    for spec in member_specs:
        if increments := trait_models.source_increments.get((spec.name, split.outer)):
            for source, increment in increments.items():
                yield replace(spec, name=f"{spec.name}:{source}"), increment
        else:
            yield spec, trait_models.increments[spec.name][split.outer]


def _combine_members(
    trait_models: TraitModels,
    spec: ModelSpec,
    specs: Sequence[ModelSpec],
    split: NestedSplit,
    term_increment: PredictionIncrement,
) -> PredictionIncrement:
    """Combine the members of `spec` for the outer fit of `split`, and record each member's factor."""
    if spec.combination:
        members = {name: trait_models.increments[name][split.outer] for name in spec.members}
        added_columns = trait_models.baselines.trait.design.get_column_indices(spec.added_terms)
        combined, factors = COMBINATIONS[spec.combination](members, trait_models.baselines, split, added_columns)
    else:
        specs_by_name = {other.name: other for other in specs}
        expanded = list(_expand_sources(trait_models, [specs_by_name[name] for name in spec.members], split))
        if term_increment.coefficients.any() and ANCESTRY not in spec.members:
            expanded.append((ModelSpec(ANCESTRY, added_terms=spec.added_terms), term_increment))
        members = {member.name: increment for member, increment in expanded}
        combined, factors = stack_models(members, [member for member, _ in expanded], trait_models.baselines, split)
    for name, factor in factors.items():
        trait_models.record_choice(spec.name, split, f"member={name}", factor)
    return combined


def estimate_trait_bytes(sample_count: int, design_column_count: int, model_count: int) -> int:
    """Return the bytes that `train_models` holds for one trait's baselines and inner predictions."""
    return 2 * 8 * sample_count * (design_column_count + 10 * model_count)


def has_multitrait_model(specs: Sequence[ModelSpec]) -> bool:
    return any(spec.predictor.unwrap().is_multitrait for spec in specs if spec.predictor)


def train_models(
    cohort: TrainingCohort,
    traits: Sequence[Trait],
    specs: Sequence[ModelSpec],
    response_transform: ResponseTransform | None = None,
    *,
    final: bool = False,
) -> Iterator[TraitModels]:
    """Yield each trait's models, trained without each fold in turn or, if `final`, on all samples.

    Traits are trained in batches that are as large as the memory budget allows. A multi-trait model needs them all.
    """
    models_with_inner_fits = {name for spec in specs for name in spec.members} | {
        spec.name for spec in specs if spec.keep_inner_fits
    }
    trait_bytes = estimate_trait_bytes(cohort.genotypes.n_samples, traits[0].design.matrix.shape[1], len(specs))
    trait_slices = cohort.genotypes.get_memory_budget().split_into_batches(len(traits), trait_bytes)
    for trait_slice in [slice(None)] if has_multitrait_model(specs) else trait_slices:
        batch = [
            TraitModels(Baselines(trait, cohort.folds, None if trait.is_binary else response_transform), cohort.nesting)
            for trait in traits[trait_slice]
        ]
        if trait_bytes * len(batch) > _MIN_BYTES_FOR_GARBAGE_COLLECTION:
            # Earlier baselines are in reference cycles with their caches; automatic collection ignores object sizes.
            gc.collect()
        for predictor in dict.fromkeys(spec.predictor for spec in specs if spec.predictor):
            predictor_specs = [spec for spec in specs if spec.predictor == predictor]
            _run_predictor(predictor, predictor_specs, models_with_inner_fits, cohort, batch, final)
        for trait_models in batch:
            # Models of terms alone come first, because a combination may have them as members.
            for spec in sorted((spec for spec in specs if not spec.predictor), key=lambda spec: bool(spec.members)):
                added_columns = trait_models.baselines.trait.design.get_column_indices(spec.added_terms)
                for split in trait_models.build_splits(iterative=False, final=final):
                    split = split if models_with_inner_fits else NestedSplit(split.outer, {})
                    term_increment = compute_term_increment(trait_models.baselines, split, added_columns)
                    trait_models.increments[spec.name][split.outer] = (
                        _combine_members(trait_models, spec, specs, split, term_increment)
                        if spec.members
                        else term_increment
                    )
            yield trait_models
