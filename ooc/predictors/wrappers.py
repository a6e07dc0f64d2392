"""Predictors that wrap another, to change its variants, covariates, score, settings by trait, or training folds."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Predictor, TuningStep, VariantRestriction
from ooc.predictors.prs.grs import Grs
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger

if TYPE_CHECKING:
    from ooc.predictors.sumstats.alignment import AlignedGwas

logger = get_logger(__name__)
_RESTRICTED_PRIORITY_FACTOR = 0.1  # ranks a model on a subset of the variants below every model on all of them


@dataclass(frozen=True)
class PredictorWrapper(Predictor):
    """Delegates to `inner`. Subclasses override what differs."""

    inner: Predictor

    @property
    def is_iterative(self) -> bool:  # type: ignore[override]
        return self.inner.is_iterative

    @property
    def is_calibrated(self) -> bool:
        return self.inner.is_calibrated

    @property
    def description(self) -> str:  # type: ignore[override]
        return self.inner.description

    @property
    def cost(self) -> PredictorCost:  # type: ignore[override]
        return self.inner.cost

    @property
    def is_external(self) -> bool:  # type: ignore[override]
        return all(predictor.is_external for predictor in self.wrapped_predictors)

    @property
    def has_only_gwas(self) -> bool:  # type: ignore[override]
        return all(predictor.has_only_gwas for predictor in self.wrapped_predictors)

    @property
    def is_portable(self) -> bool:  # type: ignore[override]
        return all(predictor.is_portable for predictor in self.wrapped_predictors)

    @property
    def is_private(self) -> bool:  # type: ignore[override]
        return any(predictor.is_private for predictor in self.wrapped_predictors)

    @property
    def can_pool_samples(self) -> bool:  # type: ignore[override]
        return all(predictor.can_pool_samples for predictor in self.wrapped_predictors)

    @property
    def stack_priority(self) -> float:  # type: ignore[override]
        return self.inner.stack_priority

    @property
    def is_adaptive(self) -> bool:  # type: ignore[override]
        return self.inner.is_adaptive

    @property
    def wrapped_predictors(self) -> list[Predictor]:
        return [self.inner]

    def check_inputs(self, genotypes: Genotypes) -> None:
        for predictor in self.wrapped_predictors:
            predictor.check_inputs(genotypes)

    def check_saving(self, cohort: Genotypes) -> None:
        for predictor in self.wrapped_predictors:
            predictor.check_saving(cohort)

    def collect_gwas(self, cohort: Genotypes) -> list[tuple[str, AlignedGwas]]:
        return [pair for predictor in self.wrapped_predictors for pair in predictor.collect_gwas(cohort)]

    def get_prefilter_sizes(self, variant_count: int) -> list[int]:
        return self.inner.get_prefilter_sizes(variant_count)

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        estimates = [predictor.estimate_memory(size) for predictor in self.wrapped_predictors]
        return MinimumMemory(*map(max, zip(*estimates, strict=True)))


@dataclass(frozen=True)
class PerTraitPredictor(PredictorWrapper):
    """A separate predictor for each trait. `inner` is any one of them."""

    trait_predictors: tuple[tuple[str, Predictor], ...]
    setting_name: str  # the setting that names the traits

    @property
    def is_calibrated(self) -> bool:
        return all(predictor.is_calibrated for _, predictor in self.trait_predictors)

    def get_predictor(self, trait: str) -> Predictor:
        predictors = dict(self.trait_predictors)
        if trait not in predictors:
            raise InputError(
                f"{self.setting_name} is given by trait, for {', '.join(predictors)}, but not for {trait}."
            )
        return predictors[trait]

    @property
    def wrapped_predictors(self) -> list[Predictor]:
        return list(dict.fromkeys(predictor for _, predictor in self.trait_predictors))

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        for predictor in dict.fromkeys(self.get_predictor(fit.trait.name) for fit in batch.fits):
            fits = [fit for fit in batch.fits if self.get_predictor(fit.trait.name) == predictor]
            yield from predictor.iterate_steps(replace(batch, fits=fits))


def _compute_max_r2(block: Block, columns: np.ndarray) -> np.ndarray:
    """Return each variant's maximum r2 with `columns[:, 1:]`, which are centred with norm 1. Column 0 is all ones."""
    products, squares, _ = block.center_on_means().compute_moments(columns)
    centered_squares = squares[:, 0] - products[:, 0] ** 2 / len(columns)
    return (products[:, 1:] ** 2).max(axis=1) / np.maximum(centered_squares, 1e-30)


def find_linked_variants(genotypes: Genotypes, known_dosages: np.ndarray, r2_threshold: float) -> np.ndarray:
    """Return the mask of the variants, genome-wide, with r2 above `r2_threshold` to a column of `known_dosages`."""
    known_dosages = known_dosages - known_dosages.mean(axis=0)
    columns = np.column_stack(
        [np.ones(len(known_dosages)), known_dosages / np.linalg.norm(known_dosages, axis=0).clip(min=1e-30)]
    )
    return np.concatenate(genotypes.map_stripes(_compute_max_r2, columns)) > min(r2_threshold, 0.999)


def _expand_weights(get_weights: Callable[[Fit], VariantWeights], is_kept: np.ndarray, fit: Fit) -> VariantWeights:
    """Insert weights of 0 for the variants outside the mask `is_kept`."""
    subset_weights = get_weights(fit)
    standardized = np.zeros(len(is_kept))
    standardized[is_kept] = subset_weights.standardized
    return replace(subset_weights, standardized=standardized)


@dataclass(frozen=True)
class RestrictedPredictor(PredictorWrapper):
    """Runs `inner` on the pruned variants only, or without the variants of `risk_score` and their LD partners."""

    pruned_only: bool
    risk_score: Grs | None
    r2_threshold: float

    @property
    def description(self) -> str:  # type: ignore[override]
        clauses = [self.inner.description]
        if self.pruned_only:
            clauses.append("on pruned variants")
        if self.risk_score:
            clauses.append("without the known variants and their LD partners")
        return "; ".join(clauses)

    @property
    def can_pool_samples(self) -> bool:  # type: ignore[override]
        """LD with the known variants is computed from the batch's samples."""
        return self.risk_score is None and self.inner.can_pool_samples

    @property
    def stack_priority(self) -> float:  # type: ignore[override]
        return _RESTRICTED_PRIORITY_FACTOR * self.inner.stack_priority

    @property
    def is_adaptive(self) -> bool:  # type: ignore[override]
        return False

    def check_inputs(self, genotypes: Genotypes) -> None:
        for predictor in filter(None, [self.inner, self.risk_score]):
            predictor.check_inputs(genotypes)

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        is_kept = np.ones(batch.genotypes.n_variants, bool)
        find_excluded = None
        if self.risk_score:
            find_excluded = functools.partial(
                find_linked_variants,
                known_dosages=self.risk_score.read_dosages(batch.genotypes),
                r2_threshold=self.r2_threshold,
            )
            is_kept = ~find_excluded(batch.genotypes)
            logger.info(
                f"{(~is_kept).sum():,} variants are known or have r2 above {self.r2_threshold:g} with one, "
                "and are left out"
            )
        if self.pruned_only:
            is_kept &= np.isin(np.arange(len(is_kept)), batch.get_pruned_indices())
        if not is_kept.any():
            raise InputError("No variant is left without the known ones and their partners.")

        def get_pruned_indices() -> np.ndarray:
            return np.flatnonzero(np.isin(np.flatnonzero(is_kept), batch.get_pruned_indices()))

        genotypes = batch.genotypes.select(variants=is_kept)
        restriction = VariantRestriction(self.pruned_only, find_excluded)
        for step in self.inner.iterate_steps(
            replace(batch, genotypes=genotypes, get_pruned_indices=get_pruned_indices, restriction=restriction)
        ):
            yield step._replace(
                get_weights=step.get_weights and functools.partial(_expand_weights, step.get_weights, is_kept)
            )


def _run_substitute_fits(
    predictor: Predictor,
    batch: FitBatch,
    build_substitute: Callable[[Fit], Fit],
    restate_score: Callable[[Fit, Fit, FitScore], FitScore],
) -> Iterator[TuningStep]:
    """Run `predictor` on `build_substitute(fit)` instead of each fit in `batch`. Equal substitutes are fitted once.

    `restate_score(fit, substitute, score)` converts a score back to the original fit. The steps have no weights.
    """
    substitutes: dict[Hashable, Fit] = {}
    original_fits: dict[Fit, list[Fit]] = {}
    for fit in batch.fits:
        substitute = build_substitute(fit)
        key = substitute.trait, substitute.covariate_indices, substitute.held_out_folds
        substitute = substitutes.setdefault(key, substitute)
        original_fits.setdefault(substitute, []).append(fit)

    def is_path_active(substitute: Fit, path: Hashable) -> bool:
        return any(batch.is_path_active(fit, path) for fit in original_fits[substitute])

    for step in predictor.iterate_steps(replace(batch, fits=list(original_fits), is_path_active=is_path_active)):
        scores = {
            fit: restate_score(fit, substitute, score)
            for substitute, score in step.scores.items()
            for fit in original_fits[substitute]
        }
        yield step._replace(scores=scores, get_weights=None)


@dataclass(frozen=True)
class ConditionalPredictor(PredictorWrapper):
    """Fits `inner` with the variants of `risk_score` as extra covariates, which are not part of its score."""

    risk_score: Grs

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.inner.description}; given the known variants"

    @property
    def is_portable(self) -> bool:  # type: ignore[override]
        return False

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        known_dosages = pd.DataFrame(self.risk_score.read_dosages(batch.genotypes))
        extend_design = functools.cache(lambda design: design.add_term("known", known_dosages))
        extend_trait = functools.cache(lambda trait: replace(trait, design=extend_design(trait.design)))

        def build_substitute(fit: Fit) -> Fit:
            trait = extend_trait(fit.trait)
            extra_indices = range(len(fit.trait.design.columns), len(trait.design.columns))
            return replace(fit, trait=trait, covariate_indices=(*fit.covariate_indices, *extra_indices))

        def restate_score(fit: Fit, _: Fit, score: FitScore) -> FitScore:
            return score._replace(moments=score.moments[: len(fit.trait.design.columns)])

        return _run_substitute_fits(self.inner, batch, build_substitute, restate_score)


def _add_weights(
    get_first: Callable[[Fit], VariantWeights], get_second: Callable[[Fit], VariantWeights], fit: Fit
) -> VariantWeights:
    return get_first(fit) + get_second(fit)


@dataclass(frozen=True)
class SummedPredictor(PredictorWrapper):
    """Adds the single score of `risk_score` to each score of `inner`."""

    risk_score: Predictor

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.inner.description}; summed with the risk score"

    @property
    def is_calibrated(self) -> bool:
        return False

    @property
    def wrapped_predictors(self) -> list[Predictor]:
        return [self.inner, self.risk_score]

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        (risk_step,) = self.risk_score.iterate_steps(batch)
        for step in self.inner.iterate_steps(batch):
            scores = {fit: score.add_score(risk_step.scores[fit]) for fit, score in step.scores.items()}
            get_weights = (
                step.get_weights
                and risk_step.get_weights
                and functools.partial(_add_weights, step.get_weights, risk_step.get_weights)
            )
            yield step._replace(scores=scores, get_weights=get_weights)


def _restate_score(fit: Fit, substitute: Fit, score: FitScore) -> FitScore:
    """Convert the `score` of `substitute`, which holds out more folds, to the held-out folds of `fit`."""
    fold_rows = fit.folds.sample_indices
    design = fit.trait.design.matrix
    fold_ends = np.cumsum([len(fold_rows[fold]) for fold in substitute.held_out_folds])
    fold_scores = dict(zip(substitute.held_out_folds, np.split(score.held_out, fold_ends[:-1]), strict=True))
    moments = score.moments
    for fold in sorted(set(substitute.held_out_folds) - set(fit.held_out_folds)):
        moments = moments + (fold_scores[fold] * ~np.isnan(fit.trait.values[fold_rows[fold]])) @ design[fold_rows[fold]]
    return FitScore(np.concatenate([fold_scores[fold] for fold in fit.held_out_folds]), moments, score.variant_count)


@dataclass(frozen=True)
class FoldExcludingPredictor(PredictorWrapper):
    """Never trains `inner` on `excluded_folds`, which make up another cohort."""

    excluded_folds: tuple[int, ...]

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        def build_substitute(fit: Fit) -> Fit:
            held_out_folds = tuple(sorted({*fit.held_out_folds, *self.excluded_folds}))
            return replace(fit, held_out_folds=held_out_folds, withheld_folds=self.excluded_folds)

        return _run_substitute_fits(self.inner, batch, build_substitute, _restate_score)
