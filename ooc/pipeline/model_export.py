"""Convert trained predictors to a `Model`: covariates in their own units, and weights per copy of an allele."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
from scipy.special import logit

from ooc.formats.samples.value_codes import compute_value_range
from ooc.genotypes.pedigree_samples import get_genotyped_mask, has_pedigree, select_genotyped
from ooc.genotypes.view import Genotypes
from ooc.models.equation import CovariateTerms, Equation
from ooc.models.extensions import EquationExtension
from ooc.models.model import Model
from ooc.phenotypes.design import COVARIATES_TERM, PCS_TERM, Trait
from ooc.pipeline.cohort_preparation import FilteredCohort
from ooc.pipeline.model_extensions import ExtensionBuilder
from ooc.pipeline.score_calibration import FoldScores, assign_segments, estimate_score_distribution
from ooc.predictors.model_specs import ModelSpec
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger
from ooc.stats.regression import solve_normal_equations
from ooc.validation.training.increments import PredictionIncrement
from ooc.validation.training.nested import TraitModels

logger = get_logger(__name__)


class TrainedTrait(NamedTuple):
    """One trait's trained models, and the samples that they refer to."""

    models: TraitModels
    sample_indices: np.ndarray  # of the rows of its design, in the filtered cohort


class _CategoryLevel(NamedTuple):
    effect: float
    sample_count: int


class _StandardizedPcs(NamedTuple):
    """PCs scaled to variance 1. A new sample has offsets + (copies of ALT - 2p) . loadings."""

    values: np.ndarray  # (cohort samples, PCs), centered; NaN for a sample that a file of PCs lacks
    loadings: np.ndarray  # float32 (source variants, PCs)
    offsets: np.ndarray
    standard_deviations: np.ndarray  # of the original PCs


def _select_genotyped_cohort(cohort: FilteredCohort) -> FilteredCohort:
    """Return `cohort` without the animals that only a pedigree has."""
    if not has_pedigree(cohort.genotypes):
        return cohort
    phenotypes = cohort.phenotypes.select_rows(get_genotyped_mask(cohort.genotypes))
    return replace(cohort, genotypes=select_genotyped(cohort.genotypes), phenotypes=phenotypes)


def _standardize_pcs(cohort: FilteredCohort) -> _StandardizedPcs:
    """Use the PCs of the design if `cohort.structure` has their loadings, or else the structure's own."""
    structure = cohort.structure
    loadings = np.zeros((len(cohort.genotypes.source.variants), structure.pc_count), np.float32)
    if not structure.pc_count:
        return _StandardizedPcs(np.empty((cohort.genotypes.n_samples, 0)), loadings, np.empty(0), np.empty(0))
    values = (cohort.phenotypes.terms[PCS_TERM] if structure.panel_loadings else structure.scores).to_numpy(float)
    means = np.nanmean(values, axis=0)
    deviations = np.nanstd(values, axis=0)
    deviations[deviations == 0] = 1
    linear_pcs = structure.linear_pcs
    loadings[structure.genotypes.variant_indices[linear_pcs.variant_indices]] = linear_pcs.per_alt / deviations
    return _StandardizedPcs((values - means) / deviations, loadings, linear_pcs.offset / deviations, deviations)


def _convert_coefficients(
    trait: Trait, coefficients: np.ndarray, covariates: Mapping[str, pd.DataFrame]
) -> tuple[CovariateTerms, np.ndarray]:
    """Restate `coefficients` of the trait's design in the covariates' units. Also return the slopes of the PCs.

    `covariates` has each term's values in the training samples.
    """
    design = trait.design
    used_terms = {
        COVARIATES_TERM,
        *(column.term for column, value in zip(design.columns, coefficients, strict=True) if value),
    }
    coefficients = design.restore_coefficients(coefficients)
    intercept = float(coefficients[0])
    slopes: dict[str, float] = {}
    level_effects: dict[tuple[str, str], float] = {}
    pc_slopes = []
    for column, coefficient in zip(design.columns[1:], coefficients[1:].tolist(), strict=True):
        slope = coefficient / column.standard_deviation
        intercept -= slope * column.center
        if column.term == PCS_TERM:
            pc_slopes.append(slope)
        elif column.level is None:
            slopes[column.name] = slope
        else:
            level_effects[column.name, column.level] = slope

    categories = {}
    for name, term_values in (item for term in sorted(used_terms - {PCS_TERM}) for item in covariates[term].items()):
        counts = term_values.value_counts()
        if name in design.levels:
            levels = {
                label: _CategoryLevel(level_effects.get((name, label), 0.0), counts[label])
                for label in design.levels[name]
            }
        elif sorted(counts.index) in ([0, 1], [1, 2]):
            # As categories, so that `predict` notices a table with the other coding.
            slope = slopes.pop(name)
            levels = {f"{abs(code):g}": _CategoryLevel(slope * code, counts[code]) for code in sorted(counts.index)}
        else:
            continue
        # The effect of one sample's level would disclose its trait, as would an intercept that stood for that level.
        effects = {label: level.effect for label, level in levels.items() if level.sample_count > 1}
        reference_effect = next(iter(effects.values()), 0.0)
        intercept += reference_effect
        categories[name] = {label: effect - reference_effect for label, effect in effects.items()}
    return CovariateTerms(intercept, slopes, categories), np.array(pc_slopes)


def _build_equation(
    cohort: FilteredCohort,
    trained_trait: TrainedTrait,
    model_name: str,
    pcs: _StandardizedPcs,
    prevalence: float | None,
) -> Equation:
    """Return the equation of the model `model_name`, without its `distribution`."""
    baselines = trained_trait.models.baselines
    trait = baselines.trait
    training_indices = trained_trait.sample_indices[trait.is_observed]
    covariates = {term: frame.iloc[training_indices] for term, frame in cohort.phenotypes.terms.items()}
    baseline_coefficients = baselines.get_coefficients((), baselines.covariate_columns)
    coefficients = baseline_coefficients + trained_trait.models.increments[model_name][()].coefficients
    baseline, _ = _convert_coefficients(trait, baseline_coefficients, covariates)
    terms, pc_slopes = _convert_coefficients(trait, coefficients, covariates)
    for frame in covariates.values():
        for name in frame.columns.intersection(terms.categories):
            if singleton_count := int((frame[name].value_counts() == 1).sum()):
                logger.warning(
                    f"{trait.name}: {singleton_count:,} categories of {name} have one sample each, and are not saved"
                )
    pc_slopes = pc_slopes * pcs.standard_deviations if pc_slopes.any() else np.zeros(len(pcs.offsets))
    # Sampling by case status changes only the intercept of a logistic model.
    prevalence_shift = float(logit(prevalence) - logit(np.nanmean(trait.values))) if prevalence else 0.0
    return Equation(
        intercept=terms.intercept + float(pcs.offsets @ pc_slopes) + prevalence_shift,
        slopes=terms.slopes,
        categories=terms.categories,
        trait=trait.name,
        model=model_name,
        binary=trait.is_binary,
        samples=len(training_indices),
        pc_slopes=tuple(pc_slopes.tolist()),
        ranges={name: compute_value_range(covariates[COVARIATES_TERM][name].to_numpy()) for name in terms.slopes},
        baseline=baseline.shift_intercept(prevalence_shift),
        prevalence=prevalence,
    )


def _compute_alt_frequency(genotypes: Genotypes) -> np.ndarray:
    called_counts, alt_counts, _ = np.concatenate(genotypes.map_stripes(methodcaller("compute_allele_sums"))).T
    return np.divide(
        alt_counts, 2 * called_counts, out=np.full(len(called_counts), 0.5), where=called_counts > 0
    )  # as in scoring


def _convert_weights(
    genotypes: Genotypes, weights: VariantWeights | None, frequency: np.ndarray
) -> tuple[np.ndarray, float]:
    """Convert `weights` to effects per copy of ALT for the source's variants. Also return the score's constant.

    `frequency` (source variants,) is filled in where it is NaN and a filtered-out variant has a weight.
    """
    source_weights = np.zeros(len(frequency))
    constant = 0.0
    if weights is not None:
        if (external_weights := weights.per_alt_copy) is not None:  # their score is not centered
            if (is_unknown := (external_weights != 0) & np.isnan(frequency)).any():
                unfiltered = genotypes.get_source_view().select(genotypes.sample_indices, is_unknown)
                frequency[is_unknown] = _compute_alt_frequency(unfiltered)
            source_weights += external_weights
            constant = float(2 * np.nan_to_num(frequency) @ external_weights)
        source_weights[genotypes.variant_indices] += weights.standardized * genotypes.scale
    return source_weights, constant


def _list_fold_scores(
    trained_trait: TrainedTrait, increment: PredictionIncrement, new_indices: np.ndarray
) -> list[FoldScores]:
    """Return the out-of-fold predictions of `increment`. `new_indices` renumbers the cohort's samples."""
    baselines = trained_trait.models.baselines
    return [
        FoldScores(new_indices[trained_trait.sample_indices[baselines.rows[fold]]], values, baselines.design[fold])
        for fold, values in increment.by_fold.items()
    ]


def _move_pc_projection(model: Model, equation_index: int) -> Model:
    """Move the regression of a polygenic score on the PCs into the equation's PC terms. `genetic` stays the same.

    All variants together measure ancestry better than the PCs do. So even after adjusting for the PCs, a polygenic
    score takes up part of an environmental difference between populations. A sparse score cannot, and stays sparse.
    """
    equation = model.equations[equation_index]
    weights = model.score_weights[:, equation_index]
    added_variant_count = np.count_nonzero(model.pc_loadings.any(axis=1) & (weights == 0))
    if not any(equation.pc_slopes or ()) or added_variant_count > np.count_nonzero(weights):
        return model
    slopes = weights @ model.pc_effects
    score_weights = model.score_weights.copy(order="F")
    score_weights[:, equation_index] -= model.pc_loadings @ slopes
    equations = list(model.equations)
    equations[equation_index] = msgspec.structs.replace(
        equation, pc_slopes=tuple((slopes + equation.pc_slopes).tolist())
    )
    return replace(model, score_weights=score_weights, equations=tuple(equations))


def _calibrate_scores(model: Model, cohort: FilteredCohort, traits: Sequence[TrainedTrait], pcs: np.ndarray) -> Model:
    """Add `pc_effects` and each equation's `distribution` to `model`, which has a row for each source variant."""
    if not model.score_weights.any():
        return model
    is_genotyped = get_genotyped_mask(cohort.genotypes)
    genotyped = select_genotyped(cohort.genotypes)
    has_pcs = ~np.isnan(pcs).any(axis=1)
    pcs = pcs[has_pcs] - pcs[has_pcs].mean(axis=0)
    is_used = model.score_weights.any(axis=1) | model.pc_loadings.any(axis=1)
    genotypes = genotyped.get_source_view().select(genotyped.sample_indices[has_pcs], is_used)
    genotypes = genotypes.with_scaling(
        2 * model.variants["frequency"].to_numpy()[is_used], np.ones(genotypes.n_variants)
    )
    if model.pc_count:
        pc_effects = np.zeros_like(model.pc_loadings)
        pc_effects[is_used] = solve_normal_equations(pcs.T @ pcs, genotypes.correlate(pcs).T).T
        model = replace(model, pc_effects=pc_effects)

    # Segments span all candidate variants, so that they seldom split a sparse score's loci.
    is_candidate = model.variants["frequency"].notna().to_numpy()
    segments = assign_segments(model.variants.loc[is_candidate, ["chrom", "pos"]])[is_used[is_candidate]]
    distributions = []
    for index, trait in enumerate(traits):
        increment = trait.models.increments[model.equations[index].model][()]
        is_trained_here = increment.weights is not None and increment.weights.standardized.any()
        if is_trained_here:
            model = _move_pc_projection(model, index)
        weights = model.score_weights[:, index]
        mean_weights = model.pc_loadings[is_used] @ (weights @ model.pc_effects)
        folds = _list_fold_scores(trait, increment, np.cumsum(has_pcs) - 1) if is_genotyped.all() else []
        distributions.append(
            estimate_score_distribution(genotypes, segments, weights[is_used], mean_weights, pcs, folds)
        )
    equations = tuple(
        msgspec.structs.replace(equation, distribution=distribution)
        for equation, distribution in zip(model.equations, distributions, strict=True)
    )
    return replace(model, equations=equations)


def _adapt_equation(equation: Equation, extension: EquationExtension) -> Equation:
    """Allow in `equation` for the terms of `extension`, which are centered, and for which `z` is not calibrated."""
    if not extension.has_added_score:
        return equation
    equation = equation.shift_intercept(sum(kernel.factor * kernel.mean_score for kernel in extension.kernels))
    return msgspec.structs.replace(equation, distribution=None)


def _add_extensions(
    model: Model, cohort: FilteredCohort, traits: Sequence[TrainedTrait], specs: Sequence[ModelSpec]
) -> Model:
    """Add the `extensions` to `model`, which has a row for each source variant."""
    genotypes = cohort.genotypes
    pcs = cohort.phenotypes.terms.get(PCS_TERM, genotypes.samples[[]]).set_axis(genotypes.sample_indices)
    builder = ExtensionBuilder(specs, model.equations[0].model, pcs, genotypes.samples)
    extensions = tuple(builder.build_extension(trait.models) for trait in traits)
    if all(extension.is_empty for extension in extensions):
        return model
    frequency = model.variants["frequency"].to_numpy(copy=True)
    for scaling in (scaling for extension in extensions for scaling in extension.scalings):
        is_unknown = np.isnan(frequency[scaling.rows])
        frequency[scaling.rows[is_unknown]] = scaling.center[is_unknown] / 2
    equations = tuple(map(_adapt_equation, model.equations, extensions, strict=True))
    variants = model.variants.assign(frequency=frequency)
    return replace(model, variants=variants, equations=equations, extensions=extensions)


def build_model(
    cohort: FilteredCohort,
    traits: Sequence[TrainedTrait],
    specs: Sequence[ModelSpec],
    model_name: str,
    prevalences: Mapping[str, float | None],
    build: str | None = None,
    *,
    with_extensions: bool = True,
) -> Model:
    """Return the model `model_name` of `specs`, with an equation for each of `traits`, trained with `final=True`."""
    genotyped_cohort = _select_genotyped_cohort(cohort)
    genotypes = genotyped_cohort.genotypes
    pcs = _standardize_pcs(genotyped_cohort)
    frequency = np.full(len(genotypes.source.variants), np.nan)
    frequency[genotypes.variant_indices] = genotypes.center / 2
    score_weights = np.empty((len(frequency), len(traits)), order="F")
    equations = []
    for index, trait in enumerate(traits):
        increment = trait.models.increments[model_name][()]
        score_weights[:, index], constant = _convert_weights(genotypes, increment.weights, frequency)
        prevalence = prevalences.get(trait.models.baselines.trait.name)
        equations.append(_build_equation(cohort, trait, model_name, pcs, prevalence).shift_intercept(constant))
    variants = genotypes.source.variants[["chrom", "pos", "id", "alt", "ref"]].assign(frequency=frequency)
    variants = variants.rename(columns={"alt": "effect", "ref": "other"})
    model = Model(
        variants,
        score_weights,
        pcs.loadings,
        np.zeros_like(pcs.loadings),
        tuple(equations),
        build,
        ploidy=genotypes.ploidy,
    )
    model = _calibrate_scores(model, cohort, traits, pcs.values)
    if with_extensions:
        model = _add_extensions(model, genotyped_cohort, traits, specs)
    return model.drop_unused_variants()
