"""GBLUP of several traits or environments at once, with unstructured covariances by REML in every training set."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.options.declare import option_group
from ooc.options.heritability import MATRIX_FREE, EstimationOptions
from ooc.predictors.blup.problems import format_fit_name
from ooc.predictors.constant_variants import find_constant_variants_in_masks
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Predictor, TuningStep
from ooc.predictors.score_components import MultitraitFit
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.iterative_equations import estimate_iterative_bytes
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.variance_components import (
    ComponentFit,
    count_probes,
    count_reml_columns,
    fit_variance_components,
)

logger = get_logger(__name__)

MAX_TRAITS = 30  # the covariances then have 930 parameters
_BYTES_PER_VALUE = 18  # of a problem and its solution, for each sample and trait


class _TrainingSet(NamedTuple):
    """The values that one joint model is fitted to. Under cv1 it serves a fit of every trait."""

    covariate_indices: tuple[int, ...]
    held_out_folds: tuple[int, ...]
    held_out_trait: str | None  # the only trait that is held out, or None for all


class _TraitSolution(NamedTuple):
    """A solved joint model, and the index of the trait that a fit takes from it."""

    problem: ComponentProblem
    estimates: ComponentFit
    trait_index: int
    predicts_residuals: bool  # cv2: a test sample's other traits also inform its residual

    def compute_residuals(self) -> np.ndarray | float:
        """Return the BLUP of the trait's residuals (samples,), or 0 if they are not predicted."""
        return self.estimates.compute_effect_weights(1)[:, self.trait_index] if self.predicts_residuals else 0.0

    def build_component(self, genotypes: Genotypes) -> MultitraitFit:
        genetic_covariance, residual_covariance = self.estimates.covariances
        return MultitraitFit(
            genotypes,
            self.problem.training_mask,
            self.problem.covariates,
            genetic_covariance,
            residual_covariance,
            self.trait_index,
        )


def _get_training_set(fit: Fit, knows_other_traits: bool) -> _TrainingSet:
    held_out_trait = fit.trait.name if knows_other_traits and fit.held_out_folds else None
    return _TrainingSet(fit.covariate_indices, fit.held_out_folds, held_out_trait)


def _build_problem(
    training_set: _TrainingSet, fit: Fit, trait_fits: Sequence[Fit], covariates: np.ndarray
) -> ComponentProblem:
    """Build the problem of `training_set`, which serves `fit`. `trait_fits` has any one fit of each trait."""
    responses = []
    for trait_fit in trait_fits:
        is_held_out = training_set.held_out_trait in (None, trait_fit.trait.name)
        responses.append(replace(trait_fit, held_out_folds=fit.held_out_folds if is_held_out else ()).response)
    name = f"multitrait of {training_set.held_out_trait}" if training_set.held_out_trait else "multitrait"
    return ComponentProblem(format_fit_name(name, fit), np.column_stack(responses), covariates)


def _compute_weights(genotypes: Genotypes, solutions: Sequence[_TraitSolution]) -> np.ndarray:
    """Return the weights (variants, solutions) per unit of Z, with 0 for variants that are constant in training."""
    columns = [solution.estimates.compute_effect_weights(0)[:, solution.trait_index] for solution in solutions]
    weights = genotypes.correlate(np.column_stack(columns)) / genotypes.n_variants
    masks = [solution.problem.training_mask.any(axis=1) for solution in solutions]
    for column, indices in zip(weights.T, find_constant_variants_in_masks(genotypes, masks), strict=True):
        column[indices] = 0
    return weights


def _build_step(genotypes: Genotypes, solutions: Mapping[Fit, _TraitSolution]) -> TuningStep:
    scores: dict[Fit, FitScore] = {}
    fits = list(solutions)
    for fit_slice in genotypes.get_memory_budget().split_into_batches(
        len(fits), 32 * (genotypes.n_samples + genotypes.n_variants), genotypes.get_column_width()
    ):
        weights = _compute_weights(genotypes, [solutions[fit] for fit in fits[fit_slice]])
        for fit, column, values in zip(fits[fit_slice], weights.T, genotypes.combine(weights).T, strict=True):
            scores[fit] = fit.summarize_score(
                values + solutions[fit].compute_residuals(), int(np.count_nonzero(column))
            )

    def build_weights(fit: Fit) -> VariantWeights:
        weights = VariantWeights(_compute_weights(genotypes, [solutions[fit]])[:, 0])
        return weights.attach_components(solutions[fit].build_component(genotypes))

    return TuningStep({"covariances": "reml"}, scores, build_weights)


def _log_correlations(trait_names: Sequence[str], covariances: Sequence[np.ndarray]) -> None:
    """Log the range of the genetic correlations in the mean of the training sets' genetic `covariances`."""
    covariance = np.mean(covariances, axis=0)
    correlations = {
        f"{trait_names[first]} with {trait_names[second]}": covariance[first, second]
        / np.sqrt(covariance[first, first] * covariance[second, second])
        for first, second in itertools.combinations(range(len(trait_names)), 2)
    }
    extremes = dict.fromkeys(select(correlations, key=correlations.__getitem__) for select in (min, max))
    terms = [f"{correlations[pair]:.2f} ({pair})" for pair in extremes]
    logger.info(f"multitrait: genetic correlation {' to '.join(terms)}")


@option_group
class Multitrait(EstimationOptions, Predictor):
    """Y = X B + Z W + E for all traits of the run, with cov(Z W) = G (x) Z Z' / m and cov(E) = R (x) I."""

    description: ClassVar[str] = "Best linear unbiased prediction from all variants and all traits"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=100, product_count=1000, step_count=1)
    is_iterative: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True
    is_multitrait: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 4.5

    @property
    def is_calibrated(self) -> bool:
        return True

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        if size.trait_count > MAX_TRAITS:
            raise InputError(
                f"multitrait takes at most {MAX_TRAITS} traits, not {size.trait_count}. Name related ones in --trait."
            )
        column_count = count_reml_columns(2, size.trait_count, self.probes or count_probes(size.observed_count))
        return MinimumMemory(
            estimate_iterative_bytes(size.sample_count, size.trait_count, column_count),
            _BYTES_PER_VALUE * size.sample_count * size.trait_count * size.fit_count,
        )

    def _create_model(self, genotypes: Genotypes, column_count: int) -> CovarianceModel:
        if self.method == MATRIX_FREE:
            return CovarianceModel({"genetic": RelationshipOperator(genotypes)})
        return CovarianceModel({"genetic": RelationshipOperator.from_column_count(genotypes, column_count)})

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        genotypes = batch.genotypes
        trait_fits = {fit.trait.name: fit for fit in batch.fits}
        trait_names = list(trait_fits)
        if len(trait_names) == 1:
            logger.warning(f"multitrait has only the trait {trait_names[0]}, so it is gblup. List several in --trait.")
        fits_by_set: dict[_TrainingSet, list[Fit]] = {}
        for fit in batch.fits:
            fits_by_set.setdefault(_get_training_set(fit, batch.knows_other_traits), []).append(fit)
        covariates = {
            indices: fit.covariates for indices, fit in {fit.covariate_indices: fit for fit in batch.fits}.items()
        }
        column_count = len(trait_names) * count_reml_columns(2, len(trait_names), count_probes(genotypes.n_samples))
        model = self._create_model(genotypes, len(fits_by_set) * column_count)
        solutions: dict[Fit, _TraitSolution] = {}
        problems = [
            _build_problem(training_set, fits[0], list(trait_fits.values()), covariates[training_set.covariate_indices])
            for training_set, fits in fits_by_set.items()
        ]
        with track_stage("Multi-trait GBLUP"):
            results = fit_variance_components(
                model, problems, batch.seed, "Multi-trait GBLUP", self.method, self.probes
            )
            for (training_set, fits), problem, estimates in zip(fits_by_set.items(), problems, results, strict=True):
                solutions |= {
                    fit: _TraitSolution(
                        problem, estimates, trait_names.index(fit.trait.name), training_set.held_out_trait is not None
                    )
                    for fit in fits
                }
            step = _build_step(genotypes, solutions)
        if len(trait_names) > 1:
            _log_correlations(trait_names, [estimates.covariances[0] for estimates in results])
        yield step
