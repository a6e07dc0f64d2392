"""BLUP on records: `gblup` with repeated, weighted or grouped records, and pedigree or single-step BLUP.

y = X b + Z u + Z p + sum_k W_k r_k + e, where u has the covariance vg times G, A or H, p is a permanent-environment
effect if records repeat, the r_k are the --random effects, and var(e) = ve / weight.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.engine.session import get_memory_budget
from ooc.genotypes.pedigree_samples import get_genotyped_mask, get_pedigree_source, has_pedigree, select_genotyped
from ooc.genotypes.view import Genotypes
from ooc.options.heritability import AUTO, EXACT, MATRIX_FREE
from ooc.phenotypes.records import TraitRecords
from ooc.predictors.blup.record_covariance import (
    GENETIC_EFFECT,
    RANDOM_PREFIX,
    build_record_model,
    compute_mean_error_variances,
)
from ooc.predictors.costs import PredictorCost
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Predictor, TuningStep
from ooc.predictors.score_components import MixedModelFit, SampleEffects
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import CovarianceModel, CovarianceOperator, MatrixOperator, RecordOperator
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.variance_components import ComponentFit, fit_variance_components, solve_mixed_models
from ooc.stats.pedigree.additive import AdditiveRelationships, compute_inbreeding
from ooc.stats.pedigree.reliability import AnimalEvaluation, AnimalRelationships
from ooc.stats.pedigree.single_step import PEDIGREE_WEIGHT, SingleStepRelationships, split_columns

logger = get_logger(__name__)

# Records up to which REML is exact: for a model on all samples, and for the outer fits of a cross-validation.
MAX_EXACT_FINAL_RECORDS = 3000
_MAX_EXACT_OUTER_RECORDS = 1500
_DENSE_MATRIX_COUNT = 10  # of (records, records) in exact REML, beside two for each random effect
_INNER_PROBE_COUNT = 2  # inner fits only weigh the members of a stack
_COLUMNS_PER_FIT = 30  # products of one fit, relative to one solution, for the choice between storing G and passes


@dataclass(frozen=True, eq=False)
class SampleRelationships:
    """The genetic covariance of some levels (animals or samples), and the level of each sample."""

    operator: CovarianceOperator
    level_indices: np.ndarray  # (samples,)

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes, uses_genotypes: bool, fit_count: int) -> SampleRelationships:
        """Build G of `genotypes` or, if they have a pedigree, A or H according to `uses_genotypes`."""
        if not has_pedigree(genotypes):
            operator = RelationshipOperator.from_column_count(genotypes, _COLUMNS_PER_FIT * fit_count)
            return cls(operator, np.arange(genotypes.n_samples))
        source = get_pedigree_source(genotypes)
        animal_indices = source.animal_indices[genotypes.sample_indices]
        with track_stage("Inbreeding"):
            additive = AdditiveRelationships(source.pedigree.parents, compute_inbreeding(source.pedigree.parents))
        if not uses_genotypes:
            logger.info(f"Inbreeding: mean {additive.inbreeding.mean():.4f}, maximum {additive.inbreeding.max():.4f}")
            return cls(additive, animal_indices)
        genomic = RelationshipOperator.from_column_count(select_genotyped(genotypes), _COLUMNS_PER_FIT * fit_count)
        single_step = SingleStepRelationships(additive, genomic, animal_indices[get_genotyped_mask(genotypes)])
        logger.info(
            f"Single-step: {genomic.row_count:,} of {additive.row_count:,} animals are genotyped; G is tuned to "
            f"{single_step.genomic_offset:.4f} + {single_step.genomic_scale:.4f} G"
        )
        return cls(single_step, animal_indices)


@dataclass(frozen=True, eq=False)
class RecordModel:
    """The mixed model of one trait's records."""

    trait_records: TraitRecords
    relationships: SampleRelationships

    @cached_property
    def genetic(self) -> RecordOperator:
        level_indices = self.relationships.level_indices[self.trait_records.records.sample_indices]
        return RecordOperator(self.relationships.operator, level_indices)

    def is_small(self, max_record_count: int) -> bool:
        """Return whether there are at most `max_record_count` records, and their dense equations fit the memory."""
        record_count = self.genetic.row_count
        required_bytes = 8 * record_count**2 * (2 * len(self.trait_records.records.groups) + _DENSE_MATRIX_COUNT)
        return record_count <= max_record_count and required_bytes <= get_memory_budget().work_bytes

    @cached_property
    def model(self) -> CovarianceModel:
        """The covariance model. A small one stores the relationships of the recorded levels."""
        genetic = self.genetic
        if self.is_small(MAX_EXACT_FINAL_RECORDS):
            recorded_levels, level_indices = np.unique(genetic.level_indices, return_inverse=True)
            matrix = RecordOperator(genetic.levels, recorded_levels).compute_matrix()
            genetic = RecordOperator(MatrixOperator(matrix), level_indices)
        return build_record_model(self.trait_records, genetic)

    def compute_genetic_scale(self, is_training: np.ndarray) -> float:
        """Return the factor from vg to h2's numerator: G's mean diagonal, or 1 for the founders of a pedigree."""
        operator = self.relationships.operator
        if not isinstance(operator, RelationshipOperator):
            return 1.0
        is_recorded = np.isin(np.arange(operator.row_count), self.genetic.level_indices[is_training])
        return float(operator.compute_mean_diagonals([is_recorded])[0])


def _build_problems(trait_records: TraitRecords, fits: Sequence[Fit], model_name: str) -> list[ComponentProblem]:
    """Build a problem for each of `fits`, which share a trait. --trim and --transform apply to its training records."""

    @functools.cache
    def build_design(covariate_indices: tuple[int, ...]) -> np.ndarray:
        design = fits[0].trait.design
        sample_columns = np.zeros((trait_records.sample_count, design.matrix.shape[1]))
        sample_columns[:, : trait_records.sample_design.shape[1]] = trait_records.sample_design
        sample_columns[design.get_row_indices()] = design.matrix  # a wrapper may have added columns
        return trait_records.build_fixed_design(sample_columns[:, covariate_indices])

    problems = []
    for fit in fits:
        is_training = trait_records.get_training_mask(fit.held_out_folds)
        response = np.where(is_training, trait_records.values, np.nan)
        if fit.transform_response:
            covariates = build_design(fit.trait.design.get_column_indices())
            response[is_training] = fit.transform_response(response[is_training], covariates[is_training])
        fold_labels = " and ".join(fit.folds.labels[fold] for fold in fit.held_out_folds)
        name = f"{model_name} of {fit.trait.name}" + (f" without fold {fold_labels}" if fold_labels else "")
        problems.append(ComponentProblem(name, response, build_design(fit.covariate_indices)))
    return problems


def _log_variances(name: str, model: CovarianceModel, estimates: Sequence[ComponentFit]) -> None:
    names = [*(effect.removeprefix(RANDOM_PREFIX) for effect in model.effects), "residual"]
    means = np.mean([estimate.variances for estimate in estimates], axis=0)
    suffix = f" (means of {len(estimates)} training sets)" if len(estimates) > 1 else ""
    listing = ", ".join(f"{effect} {variance:.4g}" for effect, variance in zip(names, means, strict=True))
    logger.info(f"{name}: variances {listing}{suffix}")


@dataclass(frozen=True, eq=False)
class _FinalFit:
    """A fit on all samples, from which the weights and the components of a saved model follow."""

    genotypes: Genotypes  # the samples of `record_model`
    record_model: RecordModel
    fit: Fit
    problem: ComponentProblem
    estimate: ComponentFit
    seed: int

    @cached_property
    def _level_coefficients(self) -> np.ndarray:
        """c (levels,), such that the relationship matrix times c is the BLUP."""
        return self.record_model.genetic.incidence.T @ self.estimate.compute_effect_weights(0)

    @cached_property
    def _error_variances(self) -> np.ndarray:
        is_training = ~np.isnan(self.problem.response)
        return compute_mean_error_variances(
            self.record_model.trait_records, self.record_model.model, self.estimate.variances, is_training
        )

    def _describe_genotyped(self, genomic_variance: float, polygenic_variance: float) -> list[MixedModelFit]:
        """Describe the genotyped samples' adjusted means as a GBLUP, unless too few of them have records."""
        is_genotyped = get_genotyped_mask(self.genotypes)
        error_variances = self._error_variances[is_genotyped] + polygenic_variance
        train_mask = np.isfinite(error_variances)
        covariates = self.record_model.trait_records.sample_design[is_genotyped][:, self.fit.covariate_indices]
        if train_mask.sum() < covariates.shape[1] + 2:
            return []
        error_variances[~train_mask] = self.estimate.variances[-1]
        genotypes = select_genotyped(self.genotypes)
        return [MixedModelFit(genotypes, train_mask, covariates, genomic_variance, error_variances)]

    def _list_animals(self) -> pd.DataFrame:
        source = get_pedigree_source(self.genotypes)
        family_ids = np.full(len(source.pedigree), "", object)
        family_ids[source.animal_indices[self.genotypes.sample_indices]] = self.genotypes.samples["FID"]
        return pd.DataFrame({"FID": family_ids, "IID": source.pedigree.ids.to_pandas()}, dtype="str")

    def _build_sample_effects(
        self, relationships: AnimalRelationships, values: np.ndarray, residual_values: np.ndarray
    ) -> SampleEffects:
        record_model = self.record_model
        own_precisions = np.zeros(relationships.row_count)
        own_precisions[record_model.relationships.level_indices] = 1 / self._error_variances
        variances = self.estimate.variances
        evaluation = AnimalEvaluation(
            relationships,
            record_model.genetic.level_indices,
            record_model.model,
            self.problem,
            variances,
            own_precisions,
        )
        with track_stage("Reliabilities"):
            reliabilities, diagonal = evaluation.compute_reliabilities(self.seed)
        return SampleEffects(self._list_animals(), values, residual_values, reliabilities, variances[0] * diagonal)

    @cached_property
    def _variant_effects(self) -> tuple[np.ndarray, float]:
        """The effects per unit of Z, and the term that tuning G adds to the BLUP of every genotyped animal."""
        operator = self.record_model.relationships.operator
        if isinstance(operator, SingleStepRelationships):
            return operator.compute_variant_effects(self._level_coefficients)
        if isinstance(operator, AdditiveRelationships):
            return np.zeros(self.genotypes.n_variants), 0.0
        return self.genotypes.correlate(self._level_coefficients[:, None])[:, 0] / self.genotypes.n_variants, 0.0

    @cached_property
    def level_scores(self) -> np.ndarray:
        """The BLUP of each level, shifted so that Z w scores a genotyped animal outside the pedigree on its scale."""
        operator = self.record_model.relationships.operator
        return operator.multiply(self._level_coefficients[:, None])[:, 0] - self._variant_effects[1]

    def compute_weights(self) -> VariantWeights:
        operator = self.record_model.relationships.operator
        effects, constant = self._variant_effects
        weights = VariantWeights(effects)
        genetic_variance = float(self.estimate.variances[0])
        scores = self.level_scores
        if isinstance(operator, AdditiveRelationships):
            return weights.attach_components(self._build_sample_effects(operator, scores, scores))
        if not isinstance(operator, SingleStepRelationships):
            return weights.attach_components(*self._describe_genotyped(genetic_variance, 0))
        variant_scores = operator.genomic.genotypes.combine(effects[:, None])
        polygenic_values = scores[operator.genotyped_indices, None] + constant - variant_scores
        residual_values = operator.conditional.predict_animals(polygenic_values - constant)[:, 0]
        genomic_variance = (1 - PEDIGREE_WEIGHT) * operator.genomic_scale * genetic_variance
        return weights.attach_components(
            self._build_sample_effects(operator, scores, residual_values),
            *self._describe_genotyped(genomic_variance, PEDIGREE_WEIGHT * genetic_variance),
        )


@dataclass(frozen=True)
class RecordGblup(Predictor):
    """`gblup` on records. The fields are the settings of the model that it replaces."""

    name: ClassVar[str] = "gblup"
    description: ClassVar[str] = "Best linear unbiased prediction from all variants, fitted to the records"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=100, product_count=400, step_count=1)
    uses_genotypes: ClassVar[bool] = True
    is_iterative: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 10  # the other models see only adjusted means

    h2: float | None = None  # the genetic fraction of a record's variance
    method: str = AUTO
    probes: int | None = None

    @property
    def is_calibrated(self) -> bool:
        return True

    def _choose_method(self, record_model: RecordModel, max_exact_count: int) -> tuple[str, int | None]:
        """Return REML's method and probe count. `max_exact_count` limits exact REML, and is 0 for inner fits."""
        if self.method != AUTO:
            return self.method, self.probes
        if not max_exact_count:
            return MATRIX_FREE, self.probes or _INNER_PROBE_COUNT
        return EXACT if record_model.is_small(max_exact_count) else MATRIX_FREE, self.probes

    def _solve_problems(
        self, record_model: RecordModel, problems: Sequence[ComponentProblem], max_exact_count: int, seed: int
    ) -> list[ComponentFit]:
        """Estimate the variances by REML. A given h2 replaces vg, and leaves the others in their estimated ratios."""
        model = record_model.model
        method, probe_count = self._choose_method(record_model, max_exact_count)
        if self.h2 is not None and list(model.effects) == [GENETIC_EFFECT]:
            other_variances = [np.array([np.nanvar(problem.response) * (1 - self.h2)]) for problem in problems]
        else:
            estimates = fit_variance_components(model, problems, seed, self.name, method, probe_count)
            if self.h2 is None:
                return estimates
            other_variances = [estimate.variances[1:] for estimate in estimates]
        variances = []
        for problem, others in zip(problems, other_variances, strict=True):
            scale = record_model.compute_genetic_scale(~np.isnan(problem.response))
            variances.append(np.r_[self.h2 / (1 - self.h2) * others.sum() / scale, others])
        return solve_mixed_models(model, problems, variances, method)

    def _fit_trait(self, genotypes: Genotypes, record_model: RecordModel, fits: Sequence[Fit], seed: int) -> TuningStep:
        """Fit and score `fits`, which share a trait. `genotypes` has the samples of `record_model`."""
        problems = dict(zip(fits, _build_problems(record_model.trait_records, fits, self.name), strict=True))
        estimates: dict[Fit, ComponentFit] = {}
        held_out_count = min(len(fit.held_out_folds) for fit in fits)
        outer_fits = [fit for fit in fits if len(fit.held_out_folds) == held_out_count]
        inner_fits = [fit for fit in fits if len(fit.held_out_folds) > held_out_count]
        outer_limit = _MAX_EXACT_OUTER_RECORDS if held_out_count else MAX_EXACT_FINAL_RECORDS
        for group, max_exact_count in [(outer_fits, outer_limit), (inner_fits, 0)]:
            if not group:
                continue
            group_estimates = self._solve_problems(
                record_model, [problems[fit] for fit in group], max_exact_count, seed
            )
            if not estimates:
                _log_variances(f"{self.name} of {fits[0].trait.name}", record_model.model, group_estimates)
            estimates.update(zip(group, group_estimates, strict=True))

        row_levels = record_model.relationships.level_indices[fits[0].trait.design.get_row_indices()]
        variant_count = genotypes.n_variants if self.uses_genotypes else 0
        final_fits = {
            fit: _FinalFit(genotypes, record_model, fit, problems[fit], estimates[fit], seed)
            for fit in fits
            if not fit.held_out_folds
        }
        scores: dict[Fit, FitScore] = {
            fit: fit.summarize_score(final_fit.level_scores[row_levels], variant_count)
            for fit, final_fit in final_fits.items()
        }
        validated_fits = [fit for fit in fits if fit.held_out_folds]
        for block in split_columns(len(validated_fits), record_model.relationships.operator.row_count):
            coefficients = np.column_stack([estimates[fit].compute_effect_weights(0) for fit in validated_fits[block]])
            predictions = record_model.genetic.multiply_levels(coefficients)[row_levels]
            for fit, values in zip(validated_fits[block], predictions.T, strict=True):
                scores[fit] = fit.summarize_score(values.astype(float), variant_count)
        get_weights = functools.cache(lambda fit: final_fits[fit].compute_weights())
        return TuningStep({"h2": "reml" if self.h2 is None else self.h2}, scores, get_weights)

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        # The batch omits the samples without a trait or a fold, whose genotypes and records still inform the others.
        first_records = batch.fits[0].trait.records
        assert first_records is not None and first_records.source_indices is not None
        genotypes = replace(batch.genotypes, sample_indices=first_records.source_indices)
        relationships = SampleRelationships.from_genotypes(genotypes, self.uses_genotypes, len(batch.fits))
        for trait, fits in itertools.groupby(batch.fits, lambda fit: fit.trait):
            assert trait.records is not None
            with track_stage(f"{self.name} of {trait.name}"):
                step = self._fit_trait(genotypes, RecordModel(trait.records, relationships), list(fits), batch.seed)
            yield step


@dataclass(frozen=True)
class SingleStepGblup(RecordGblup):
    """`gblup` with --pedigree."""

    description: ClassVar[str] = "Single-step best linear unbiased prediction from all variants and the pedigree"
    is_private: ClassVar[bool] = True
    is_adaptive: ClassVar[bool] = True  # no other model has both sources of information, so it always anchors a stack
    uses_ungenotyped: ClassVar[bool] = True


@dataclass(frozen=True)
class PedigreeBlup(RecordGblup):
    """`pedigree` with --pedigree."""

    name: ClassVar[str] = "pedigree"
    description: ClassVar[str] = "Best linear unbiased prediction from the pedigree alone"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=0, product_count=0, step_count=1)
    uses_genotypes: ClassVar[bool] = False
    is_private: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 0.5
    uses_ungenotyped: ClassVar[bool] = True
