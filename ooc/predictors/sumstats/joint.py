"""The predictor `sumstats_joint`: the effects of `sumstats`, fitted to the GWAS and the training rows together.

The cohort's model is link(y) = covariates + slope x Z F b, where b are the GWAS's standardised effects and F converts
them to weights. Each fit estimates its slope from the GWAS's score, so the GWAS may have any scale and either sign. The
cohort's evidence is proportional to the squared slope, and vanishes for a GWAS of an unrelated trait.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from ooc.engine.base import get_blas_controller
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.kernels.simd.vectors import LANES
from ooc.options.declare import option_group
from ooc.predictors.costs import PredictorCost
from ooc.predictors.mixture.ld_blocks import BlockedGenotypes
from ooc.predictors.mixture.problem import find_structure_axes
from ooc.predictors.protocol import Fit, FitBatch, TuningStep
from ooc.predictors.sumstats.estimation import GwasWeights
from ooc.predictors.sumstats.predictor import Sumstats
from ooc.predictors.trait_samples import group_by_training_samples, select_samples
from ooc.stats.quantization import QuantizedMatrix
from ooc.stats.regression import apply_inverse_link, fit_regression, orthonormalize_columns
from ooc.stats.sumstats.cohort_update import CohortLikelihoods, CohortVariants, update_effects
from ooc.stats.sumstats.regression import DRAW_COUNT

# A fit below either limit could gain almost nothing. It is not sampled, and keeps the GWAS's effects.
_MIN_SLOPE_CHI2 = 9.0
_MIN_INFORMATION_FRACTION = 0.01  # the information of the training rows, over the GWAS's sample size
_MAX_UNCERTAIN_FRACTION = 0.8  # of the residual variance, that the error of the GWAS's effects can account for
_ERROR_DRAW_COUNT = 4  # posterior draws from which the variance of that error is estimated
_BYTES_PER_FIT_AND_VARIANT = 40  # 16 are the weights of the previous batch, which are still referenced
_BYTES_PER_FIT_AND_SAMPLE = 32


class _ScoreRegression(NamedTuple):
    """The regression of one fit's response on the covariates and the GWAS's score."""

    slope: float
    update_slope: float  # in the cohort's likelihood: `slope`, limited by _MAX_UNCERTAIN_FRACTION
    chi_square: float  # of `slope`
    gradients: np.ndarray  # (samples,): of the log likelihood in the linear predictor; 0 outside the training rows
    mean_weight: float  # the mean curvature of the log likelihood in a training row's linear predictor
    degrees_of_freedom: int

    @property
    def precision(self) -> float:
        """The information of the training rows on a standardised effect, in samples of the GWAS."""
        return self.update_slope**2 * self.mean_weight * self.degrees_of_freedom


def _remove_covariates(values: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return the least-squares residuals of `values` (samples,) on `design` (samples, columns)."""
    return values - design @ fit_regression(design, values, binary=False)


class _JointProblem:
    """The joint fits of `gwas` on the samples of `genotypes`, which have one set of `covariates` (samples, columns)."""

    def __init__(self, gwas: GwasWeights, genotypes: Genotypes, covariates: np.ndarray, seed: int) -> None:
        self._gwas = gwas
        self._seed = seed
        # Every block carries the ancestry and the large families, and would fit their part of the residual again.
        self._genotypes = BlockedGenotypes.from_genotypes(genotypes)
        axes = find_structure_axes(self._genotypes, orthonormalize_columns(covariates), seed)
        factors = gwas.compute_standardized_factors() / gwas.trait_deviation
        self._cohort = CohortVariants(genotypes, gwas.cohort_indices, factors, np.hstack([covariates, axes.scores]))
        effects = gwas.effects
        draws = effects.deviations.decode(columns=slice(None, None, DRAW_COUNT // _ERROR_DRAW_COUNT))
        scores = self._compute_scores(np.column_stack([effects.means, draws]))
        self._gwas_score = scores[:, 0]
        self._error_variance = float(
            np.mean([_remove_covariates(errors, self._cohort.covariates) ** 2 for errors in scores.T[1:]])
        )

    def _compute_scores(self, effects: np.ndarray) -> np.ndarray:
        """Return Z F `effects` as (samples, k), for `effects` of shape (variants of the GWAS, k)."""
        weights = np.zeros((self._genotypes.n_variants, effects.shape[1]), np.float32)
        weights[self._cohort.variant_indices] = effects * as_float32(self._cohort.factors[:, None])
        return self._genotypes.combine(weights)

    def _regress_on_score(self, fit: Fit) -> _ScoreRegression:
        response = fit.response
        train_mask = ~np.isnan(response)
        response = response[train_mask]
        covariates = self._cohort.covariates[train_mask]
        score = _remove_covariates(self._gwas_score[train_mask], covariates)
        design = np.column_stack([covariates, score])
        coefficients = fit_regression(design, response, fit.trait.is_binary)
        means = apply_inverse_link(design @ coefficients, fit.trait.is_binary)
        degrees_of_freedom = max(len(response) - design.shape[1], 1)
        gradients = np.zeros(len(train_mask))
        gradients[train_mask] = response - means
        if fit.trait.is_binary:
            mean_weight = float(np.mean(means * (1 - means)))
        else:
            residual_squares = float(gradients @ gradients)
            # A response that the design explains exactly has no likelihood.
            mean_weight = (
                degrees_of_freedom / residual_squares if residual_squares > 1e-20 * (response @ response) else 0
            )
            gradients *= mean_weight
        slope = float(coefficients[-1])
        max_slope = (_MAX_UNCERTAIN_FRACTION / max(mean_weight * self._error_variance, 1e-300)) ** 0.5
        return _ScoreRegression(
            slope,
            float(np.clip(slope, -max_slope, max_slope)),
            slope**2 * mean_weight * float(score @ score),
            gradients,
            mean_weight,
            degrees_of_freedom,
        )

    def _is_informative(self, regression: _ScoreRegression) -> bool:
        min_precision = _MIN_INFORMATION_FRACTION * self._gwas.sample_size
        return regression.chi_square >= _MIN_SLOPE_CHI2 and regression.precision >= min_precision

    def _compute_step_size(
        self, fit: Fit, regression: _ScoreRegression, score_change: np.ndarray, block_curvature: float
    ) -> float:
        """Return the fraction of `score_change` (samples,) at which the joint posterior has its maximum.

        The blocks were sampled as if their changes were uncorrelated, with the total curvature `block_curvature`.
        Relatives correlate them. Their correlation through the residual itself is already in its variance.
        """
        train_mask = fit.train_mask
        gradients = regression.gradients[train_mask]
        change = regression.update_slope * _remove_covariates(
            score_change[train_mask], self._cohort.covariates[train_mask]
        )
        gain = float(gradients @ change)
        curvature = regression.mean_weight * float(change @ change - gain**2 / (gradients @ gradients))
        return gain / (gain + max(curvature - block_curvature, 0)) if gain > 0 else 0.0

    def _scale_weights(self, slope: float) -> GwasWeights:
        """Return the GWAS's weights on the scale of a fit's linear predictor."""
        factors = self._gwas.factors * (slope / self._gwas.trait_deviation)
        return replace(self._gwas, factors=factors, trait_deviation=abs(slope))

    def solve_fits(self, fits: Sequence[Fit]) -> Iterator[GwasWeights]:
        """Yield the weights of each of `fits`. Only a fit without held-out folds gets its own posterior draws."""
        regressions = {fit: self._regress_on_score(fit) for fit in fits}
        sampled_fits = [fit for fit in fits if self._is_informative(regressions[fit])]
        sampled_weights = self._sample_fits({fit: regressions[fit] for fit in sampled_fits}) if sampled_fits else {}
        for fit in fits:
            yield sampled_weights.get(fit) or self._scale_weights(regressions[fit].slope)

    def _sample_fits(self, regressions: dict[Fit, _ScoreRegression]) -> dict[Fit, GwasWeights]:
        columns = np.column_stack([each.update_slope * each.gradients for each in regressions.values()])
        gradients = as_float32(self._genotypes.correlate(columns))[self._cohort.variant_indices]
        gradients *= as_float32(self._cohort.factors[:, None])
        likelihoods = CohortLikelihoods(
            gradients,
            np.array([regression.precision for regression in regressions.values()]),
            np.array([fit.derive_seed(self._seed) for fit in regressions]),
            np.array([not fit.held_out_folds for fit in regressions]),
        )
        updates = update_effects(self._gwas.effects, self._cohort, likelihoods)
        score_changes = self._compute_scores(updates.changes)
        weights = {}
        for index, (fit, regression) in enumerate(regressions.items()):
            step_size = self._compute_step_size(fit, regression, score_changes[:, index], updates.curvatures[index])
            change = updates.changes[:, index] * np.float32(step_size * regression.update_slope / regression.slope)
            effects = replace(self._gwas.effects, means=self._gwas.effects.means + change)
            if likelihoods.needs_draws[index]:
                draw_index = likelihoods.needs_draws[:index].sum()
                effects = replace(
                    effects,
                    inclusion_probabilities=updates.inclusion_probabilities[draw_index],
                    deviations=QuantizedMatrix(
                        updates.deviation_codes[draw_index], updates.deviation_steps[draw_index]
                    ),
                )
            weights[fit] = replace(self._scale_weights(regression.slope), effects=effects)
        return weights


def _iterate_weights(gwas: GwasWeights, batch: FitBatch) -> Iterator[dict[Fit, GwasWeights]]:
    """Yield the weights of the fits of `batch`, as many at a time as the memory budget allows."""
    genotypes = batch.genotypes
    for group in group_by_training_samples(batch.fits):
        group_genotypes, group_fits = select_samples(genotypes, *group)
        fit_bytes = _BYTES_PER_FIT_AND_VARIANT * genotypes.n_variants + _BYTES_PER_FIT_AND_SAMPLE * genotypes.n_samples
        draw_count = sum(not fit.held_out_folds for fit in group.fits) * DRAW_COUNT
        fit_bytes += 2 * draw_count * genotypes.n_variants // len(group.fits)
        with get_blas_controller().limit(limits=1):  # the chains amplify any difference in rounding
            problem = _JointProblem(gwas, group_genotypes, group_fits[0].covariates, batch.seed)
        for fit_slice in genotypes.get_memory_budget().split_into_batches(len(group.fits), fit_bytes, LANES):
            with get_blas_controller().limit(limits=1):
                weights = list(problem.solve_fits(group_fits[fit_slice]))
            yield dict(zip(group.fits[fit_slice], weights, strict=True))


@option_group
class JointSumstats(Sumstats):
    """Weights from one GWAS and the training rows. The settings default to those of `sumstats`."""

    description: ClassVar[str] = "A Bayesian mixture fitted to another GWAS and the training samples together"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=12, product_count=3, step_count=1)
    is_external: ClassVar[bool] = False
    is_iterative: ClassVar[bool] = True
    refits_gwas: ClassVar[bool] = True

    __eq__ = Sumstats.__eq__
    __hash__ = Sumstats.__hash__

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        scores = {}
        final_weights: dict[Fit, GwasWeights] = {}
        for weights in _iterate_weights(self.gwas_fit.get_weights(batch.genotypes, batch.seed), batch):
            matrix = np.column_stack([as_float32(fit_weights.standardized) for fit_weights in weights.values()])
            values = batch.genotypes.combine(matrix)
            for index, fit in enumerate(weights):
                scores[fit] = fit.summarize_score(values[:, index], int(np.count_nonzero(matrix[:, index])))
            final_weights |= {fit: weights[fit] for fit in weights if not fit.held_out_folds}
        yield TuningStep({}, scores, lambda fit: final_weights[fit].build_variant_weights())
