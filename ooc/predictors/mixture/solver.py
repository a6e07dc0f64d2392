"""The passes that take fits of the mixture from zero weights to their posterior means.

The residuals hold each block's posterior mean. A round samples some blocks given them, and moves those means.
The other blocks are uncertain too, and have absorbed part of a block's signal. As in approximate message passing, a
block's likelihood therefore has its Gram matrix times a gain of 1 - (effective parameters / training samples).
Among relatives several blocks explain the same variation, and the gain is lowered until they count it only once.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ooc.engine.checkpoints.storage import Checkpoint
from ooc.engine.tasks import send_heartbeat
from ooc.kernels.blocks import as_float32
from ooc.kernels.simd.vectors import LANES
from ooc.predictors.mixture.problem import MAX_AXIS_COUNT, MixtureProblem
from ooc.predictors.mixture.residuals import ResidualPanel
from ooc.predictors.mixture.rounds import BlockState, BlockUpdate, RoundInputs, RoundResult
from ooc.predictors.protocol import Fit
from ooc.stats.gibbs.prior import MixturePrior, PriorEvidence, PriorValues

_BURN_IN_PASSES = 8
_MAX_BURN_IN_PASSES = 16
_MAX_SETTLED_DECREASE = 0.07  # per pass, in a prior's effective parameters. A larger one extends the burn-in
_MAX_SETTLED_ODDS_RATIO = 1.6  # the growth of a large slab's odds in one pass
_MIN_AVERAGED_PASSES = 6
_BURN_IN_ITERATIONS = 12  # in each pass
_AVERAGED_ITERATIONS = 48
_RIDGE_ITERATIONS = 4
# Inner fits only tune or weight others, which a Monte Carlo error of a few percent does not affect.
_INNER_TOLERANCE_FACTOR = 3
_MIN_INNER_AVERAGED_PASSES = 3
_MIN_GAIN = 0.2
_MIN_GAIN_FACTOR = 0.1
_LOG_HERITABILITY_ERROR = 0.4
_MAX_SPARSE_ODDS = 0.06
# 1 + alpha, for unrelated samples and for many families, whose frequencies reflect their founders more than selection.
_EXPECTED_EXPONENTS = 0.65, 0.1

type RoundRunner = Callable[[Sequence[BlockState], RoundInputs], RoundResult]


class MixtureLane(NamedTuple):
    """One fit with one kind of prior."""

    fit: Fit
    heritability: float  # on the observed scale
    alpha: float | None  # None learns it
    constant_variants: np.ndarray  # indices of those that keep weight 0


class MixtureSettings(NamedTuple):
    component_count: int
    tolerance: float
    max_passes: int
    seed: int
    averaged_iteration_count: int = _AVERAGED_ITERATIONS  # in each pass after the burn-in
    min_gain_factor: float = _MIN_GAIN_FACTOR  # 1 turns off the lowering of the gain among relatives
    min_averaged_count: int = _MIN_AVERAGED_PASSES  # passes after the burn-in

    @property
    def is_ridge(self) -> bool:
        """Whether the prior is one normal, whose posterior mean is found without sampling."""
        return self.component_count == 1

    @property
    def burn_in_count(self) -> int:
        """The minimum number of passes that are not averaged."""
        return self.max_passes if self.is_ridge else min(_BURN_IN_PASSES, self.max_passes // 2)

    def adapt_to_fit(self, fit: Fit) -> Self:
        """Return the settings for `fit`: coarser ones if it is a sampled inner fit."""
        if self.is_ridge or not fit.is_inner:
            return self
        return self._replace(
            tolerance=_INNER_TOLERANCE_FACTOR * self.tolerance,
            averaged_iteration_count=_BURN_IN_ITERATIONS,
            min_averaged_count=_MIN_INNER_AVERAGED_PASSES,
        )


@dataclass
class PanelState:
    """The state of up to 16 fits, which a checkpoint saves. Arrays by variant are (variants, fits)."""

    residuals: ResidualPanel
    priors: list[MixturePrior]  # their variances are relative to the noise variance
    seeds: list[int]
    fit_settings: list[MixtureSettings]
    is_usable: np.ndarray
    means: np.ndarray
    effects: np.ndarray
    inclusion_probabilities: np.ndarray  # from the last pass
    average_weights: np.ndarray  # with the axes' term, over the passes after the burn-in
    average_probabilities: np.ndarray
    average_fitted_values: np.ndarray  # panel of samples, 0 outside the training rows
    gains: np.ndarray  # (fits,)
    gain_factors: np.ndarray  # (fits,): 1 for unrelated samples
    noise_variances: np.ndarray  # (fits,)
    relative_changes: np.ndarray  # (fits,)
    pass_counts: np.ndarray  # (fits,)
    burn_in_counts: np.ndarray  # (fits,): the passes that are not averaged
    is_active: np.ndarray  # (fits,): False once a fit has converged, after which none of its results change

    @classmethod
    def from_lanes(cls, lanes: Sequence[MixtureLane], problem: MixtureProblem, settings: MixtureSettings) -> Self:
        variant_count, axis_count = problem.axis_loadings.shape
        is_binary = [lane.fit.trait.is_binary and not settings.is_ridge for lane in lanes]
        responses = [lane.fit.response for lane in lanes]
        residuals = ResidualPanel.from_responses(responses, is_binary, problem.design, axis_count)
        is_usable = np.ones((variant_count, len(lanes)), bool)
        axis_penalties = np.zeros((LANES, axis_count))
        priors = []
        for index, lane in enumerate(lanes):
            is_usable[lane.constant_variants, index] = False
            noise_fraction = residuals.mean_weights[index] if residuals.is_logistic[index] else 1 - lane.heritability
            priors.append(_create_prior(lane, lane.heritability / noise_fraction, problem, settings))
            axis_penalties[index] = variant_count / priors[index].total_variance
        residuals.fit_axes(problem.design, axis_penalties * np.sum(problem.axis_loadings**2, axis=0, dtype=float))
        is_active = residuals.response_scales[: len(lanes)] > 0
        heritabilities = np.array([lane.heritability for lane in lanes])
        return cls(
            residuals,
            priors,
            [lane.fit.derive_seed(settings.seed) for lane in lanes],
            [settings.adapt_to_fit(lane.fit) for lane in lanes],
            is_usable,
            means=np.zeros(is_usable.shape, np.float32),
            effects=np.zeros(is_usable.shape, np.float32),
            inclusion_probabilities=np.zeros(is_usable.shape, np.float32),
            average_weights=np.zeros(is_usable.shape, np.float32),
            average_probabilities=np.zeros(is_usable.shape, np.float32),
            average_fitted_values=np.zeros_like(residuals.residuals),
            gains=np.ones(len(lanes)),
            gain_factors=np.ones(len(lanes)),
            noise_variances=np.where(residuals.is_logistic[: len(lanes)], 1, 1 - heritabilities),
            relative_changes=np.where(is_active, np.inf, 0),
            pass_counts=np.zeros(len(lanes), int),
            burn_in_counts=np.full(len(lanes), settings.burn_in_count),
            is_active=is_active,
        )

    @property
    def gram_scales(self) -> np.ndarray:
        """The precision of each fit's likelihood, in units of a block's Gram matrix over all samples."""
        residuals = self.residuals
        total_weights = (residuals.mean_weights * residuals.training_counts)[: len(self.priors)]
        return self.gains * self.gain_factors * total_weights / len(residuals.weights) / self.noise_variances

    def get_iteration_counts(self, pass_index: int, settings: MixtureSettings) -> np.ndarray:
        """Return each fit's number of Gibbs iterations in pass `pass_index`, which is 0 once it has converged."""
        burn_in_iterations = _RIDGE_ITERATIONS if settings.is_ridge else _BURN_IN_ITERATIONS
        averaged_iterations = [fit_settings.averaged_iteration_count for fit_settings in self.fit_settings]
        return np.where(pass_index < self.burn_in_counts, burn_in_iterations, averaged_iterations) * self.is_active

    def get_prior_values(self) -> list[PriorValues]:
        return [
            prior.values._replace(variances=prior.values.variances * noise_variance)
            for prior, noise_variance in zip(self.priors, self.noise_variances, strict=True)
        ]


def _create_prior(
    lane: MixtureLane, genetic_variance: float, problem: MixtureProblem, settings: MixtureSettings
) -> MixturePrior:
    """Return the initial prior, for `genetic_variance` in units of the noise variance, or on the logit scale."""
    features = problem.data.features
    exponent = None if lane.alpha is None else lane.alpha + 1
    if settings.is_ridge and exponent is None:
        exponent = 0.0
    relative_variances = np.exp((exponent or 0) * features.log_heterozygosity.astype(float))
    mean_square = np.average(problem.mean_squares, weights=relative_variances) or 1.0
    return MixturePrior(
        features,
        genetic_variance / mean_square,
        is_total_fixed=True,
        component_count=settings.component_count,
        exponent=exponent,
        expected_exponent=np.interp(problem.axis_loadings.shape[1], [0, MAX_AXIS_COUNT], _EXPECTED_EXPONENTS),
    )


def _stack_columns(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)


def _run_round(
    panels: Sequence[PanelState],
    problem: MixtureProblem,
    block_indices: range,
    pass_index: int,
    settings: MixtureSettings,
    run_round: RoundRunner,
) -> tuple[PriorEvidence, np.ndarray]:
    """Update the blocks `block_indices` in all `panels`. Return the evidence, and each fit's effective parameters."""
    variant_slices = [problem.data.blocks.get_variant_slice(index) for index in block_indices]
    gram_scales = _stack_columns([panel.gram_scales for panel in panels])
    noise_variances = _stack_columns([panel.noise_variances for panel in panels])
    inputs = RoundInputs(
        _stack_columns([panel.residuals.compute_weighted_residuals() for panel in panels]),
        noise_variances,
        gram_scales,
        [values for panel in panels for values in panel.get_prior_values()],
        [seed for panel in panels for seed in panel.seeds],
        pass_index,
        _stack_columns([panel.get_iteration_counts(pass_index, settings) for panel in panels]),
        is_deterministic=settings.is_ridge,
    )
    states = [
        BlockState(
            index,
            _stack_columns([panel.means[variants] for panel in panels]),
            _stack_columns([panel.effects[variants] for panel in panels]),
            _stack_columns([panel.is_usable[variants] for panel in panels]),
        )
        for index, variants in zip(block_indices, variant_slices, strict=True)
    ]
    result = run_round(states, inputs)

    change_squares = sum(update.change_squares for update in result.updates) * gram_scales * noise_variances
    for start, panel in zip(itertools.count(0, LANES), panels):
        fits = slice(start, start + len(panel.priors))
        _apply_updates(panel, fits, result.updates, variant_slices, result.product, change_squares, problem)
    return result.evidence, sum(update.deviation_squares for update in result.updates) * gram_scales


def _apply_updates(
    panel: PanelState,
    fits: slice,
    updates: Sequence[BlockUpdate],
    variant_slices: Sequence[slice],
    product: np.ndarray,
    change_squares: np.ndarray,
    problem: MixtureProblem,
) -> None:
    """Move the means and residuals of `panel`, which has the columns `fits` of a round's results."""
    fit_count = len(panel.priors)
    change = product[:, fits.start : fits.start + LANES]
    expected_squares = np.zeros(LANES)
    expected_squares[:fit_count] = change_squares[fits]
    step_sizes = panel.residuals.apply_change(change, problem.design, expected_squares)[:fit_count]
    for variants, update in zip(variant_slices, updates, strict=True):
        panel.means[variants] += step_sizes * update.changes[:, fits]
        panel.effects[variants] = update.effects[:, fits]
        panel.inclusion_probabilities[variants] = update.inclusion_probabilities[:, fits]


def _update_averages(panel: PanelState, problem: MixtureProblem, pass_index: int) -> None:
    """Add the pass to the averages of the active fits, and test their convergence."""
    averaged_counts = np.maximum(pass_index + 1 - panel.burn_in_counts, 1)
    fractions = as_float32(panel.is_active / averaged_counts)
    axis_terms = problem.axis_loadings @ as_float32(panel.residuals.axis_coefficients.T)
    weights = (panel.means + axis_terms[:, : len(fractions)]) * panel.is_usable
    panel.average_weights += (weights - panel.average_weights) * fractions
    panel.average_probabilities += (panel.inclusion_probabilities - panel.average_probabilities) * fractions
    # Sampling moves weight among variants in LD for ever, so convergence is tested on the fitted values.
    squared_changes = panel.residuals.update_average(panel.average_fitted_values, np.resize(averaged_counts, LANES))
    relative_changes = np.sqrt(squared_changes[: len(fractions)])
    panel.relative_changes[panel.is_active] = relative_changes[panel.is_active]
    panel.pass_counts += panel.is_active
    for index, settings in enumerate(panel.fit_settings):
        is_too_early = averaged_counts[index] < settings.min_averaged_count and not settings.is_ridge
        panel.is_active[index] &= is_too_early or relative_changes[index] > settings.tolerance


def _update_hyperparameters(
    panel: PanelState,
    problem: MixtureProblem,
    pass_index: int,
    evidence: PriorEvidence,
    parameter_counts: np.ndarray,
    first_fit: int,
    min_gain_factor: float,
) -> None:
    """Update the active fits' priors, gains and noise variances, from the pass's rows from `first_fit`."""
    if pass_index < _BURN_IN_PASSES and pass_index % 2 == 0:
        panel.residuals.update_working_responses(problem.design)
    noise_variances = panel.residuals.estimate_noise_variances()
    for index in np.flatnonzero(panel.is_active).tolist():
        is_burn_in = pass_index < panel.burn_in_counts[index]
        step_size = 1 if is_burn_in else 0.5
        parameter_count = parameter_counts[first_fit + index]
        gain = max(1 - parameter_count / panel.residuals.degrees_of_freedom[index], _MIN_GAIN)
        panel.gains[index] += 0.6 * step_size * (gain - panel.gains[index])
        if pass_index == 0:  # its residuals were not yet fitted
            continue
        prior = panel.priors[index]
        old_values = prior.values
        prior.update(evidence, first_fit + index, problem.data.features, 0.8 * step_size)
        gradient = evidence.scale_gradients[first_fit + index]
        # With few relatives and few effects, a negative gradient more likely means that REML's total is too high.
        if problem.axis_loadings.shape[1] < MAX_AXIS_COUNT // 2 and old_values.odds.sum() < _MAX_SPARSE_ODDS:
            gradient += _LOG_HERITABILITY_ERROR * evidence.scale_information[first_fit + index]
        # While variance moves to the large slabs, a negative gradient means that the small slabs still have too much.
        # A lower gain would inflate the z-scores until they supported that prior, which overfits a sparse trait.
        if np.any(prior.values.large_slab_odds > _MAX_SETTLED_ODDS_RATIO * old_values.large_slab_odds):
            gradient = max(gradient, 0)
        # The effective parameters that the weights show, over those that the blocks' posteriors add up to.
        ratio = 1 + 2 * gradient / max(parameter_count, 10)
        gain_factor = panel.gain_factors[index] * np.clip(ratio, 0.6, 1.5) ** (1.5 * step_size)
        panel.gain_factors[index] = np.clip(gain_factor, min_gain_factor, 1)
        panel.noise_variances[index] = np.float32(noise_variances[index])
        precision = panel.residuals.mean_weights[index] * panel.residuals.training_counts[index]
        old_count = old_values.count_effective_parameters(precision)
        # The prior of a very sparse trait is far from the initial one.
        is_settled = prior.values.count_effective_parameters(precision) > (1 - _MAX_SETTLED_DECREASE) * old_count
        if not is_settled and _BURN_IN_PASSES <= pass_index + 1 == panel.burn_in_counts[index] < _MAX_BURN_IN_PASSES:
            panel.burn_in_counts[index] += 1


def run_passes(
    lanes: Sequence[MixtureLane],
    problem: MixtureProblem,
    settings: MixtureSettings,
    checkpoint: Checkpoint,
    run_round: RoundRunner,
) -> list[PanelState]:
    """Return the final states of `lanes`, 16 to a panel. They share each read of the genotypes, and nothing else."""
    completed_count, all_panels = checkpoint.load_state() or (
        0,
        [PanelState.from_lanes(lanes[i : i + LANES], problem, settings) for i in range(0, len(lanes), LANES)],
    )
    for pass_index in range(completed_count, settings.max_passes):
        panels = [panel for panel in all_panels if panel.is_active.any()]
        if not panels:
            break
        # In a fixed order, relatives make the blocks' updates oscillate.
        first_blocks = np.random.default_rng([settings.seed, pass_index]).permutation(problem.round_count).tolist()
        round_evidence, round_counts = zip(
            *(
                _run_round(
                    panels,
                    problem,
                    range(first_block, len(problem.data.grams), problem.round_count),
                    pass_index,
                    settings,
                    run_round,
                )
                for first_block in first_blocks
            ),
            strict=True,
        )
        evidence = PriorEvidence.from_sum(round_evidence)
        for first_fit, panel in zip(itertools.count(0, LANES), panels):
            _update_averages(panel, problem, pass_index)
            if not settings.is_ridge:
                _update_hyperparameters(
                    panel,
                    problem,
                    pass_index,
                    evidence,
                    np.sum(round_counts, axis=0),
                    first_fit,
                    settings.min_gain_factor,
                )
        send_heartbeat(1 - 0.88 ** (pass_index + 1))
        if checkpoint.is_due:
            checkpoint.save_state((pass_index + 1, all_panels))
    return all_panels
