"""The results of the mixture's fits, with posterior draws for those on all samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.backends.partition import split_range
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.kernels.simd.vectors import LANES
from ooc.predictors.mixture.ld_blocks import BlockedGenotypes
from ooc.predictors.mixture.problem import BlockData, MixtureProblem
from ooc.predictors.mixture.rounds import BlockState
from ooc.predictors.mixture.solver import MixtureLane, PanelState
from ooc.stats.gibbs.block import BlockLikelihood, derive_keys, sample_block
from ooc.stats.gibbs.prior import Enrichments, PriorValues

DRAW_COUNT = 64
_ITERATIONS_PER_DRAW = 12


class MixtureSolution(NamedTuple):
    weights: np.ndarray  # float32 (variants,)
    pass_count: int
    relative_change: float  # of the averaged fitted values in the last pass
    alpha: float
    genetic_variance: float  # the sum of the weights' prior variances
    enrichments: Enrichments
    # The next two are None, except for a fit on all samples.
    inclusion_probabilities: np.ndarray | None  # float32 (variants,)
    deviations: np.ndarray | None  # float32 (variants, DRAW_COUNT): posterior draws less their mean


def _draw_block(
    item: tuple[BlockState, np.ndarray], data: BlockData, prior: PriorValues, gram_scale: float, seed: int
) -> np.ndarray:
    """Return centered draws (variants, DRAW_COUNT) from 16 chains. `item` is one fit's state and its score vector."""
    state, scores = item
    means, effects, is_usable, scores = (np.repeat(column, LANES, axis=1) for column in (*state[1:], scores))
    likelihood = BlockLikelihood(data.grams[state.block_index], scores, np.full(LANES, gram_scale), is_usable, means)
    features = data.features[data.blocks.get_variant_slice(state.block_index)]
    draws = []
    for segment in range(DRAW_COUNT // LANES):
        keys = derive_keys(range(LANES), seed, segment, state.block_index)
        burn_in_count = 0 if segment else _ITERATIONS_PER_DRAW
        effects = sample_block(
            likelihood, features, [prior] * LANES, effects, keys, _ITERATIONS_PER_DRAW, burn_in_count
        ).effects
        draws.append(effects)
    all_draws = np.hstack(draws)
    return all_draws - all_draws.mean(axis=1, keepdims=True)


def _draw_deviations(genotypes: Genotypes, problem: MixtureProblem, panel: PanelState, lane: int) -> np.ndarray:
    """Return posterior draws of the weights of `lane` less their mean, in the units of its response, in one pass."""
    residuals = panel.residuals
    design = problem.design
    axis_count = problem.axis_loadings.shape[1]
    # Z' times this maps a change of the weights to the opposite change of the axes' coefficients.
    axis_regression = design @ as_float32(residuals.inverse_grams[lane, :, design.shape[1] - axis_count :])
    columns = np.column_stack([residuals.residuals[:, lane] / panel.noise_variances[lane], axis_regression])
    products = BlockedGenotypes.from_genotypes(genotypes).correlate(columns * residuals.weights[:, [lane]])
    items = []
    for index in range(len(problem.data.grams)):
        variants = problem.data.blocks.get_variant_slice(index)
        state_columns = (array[variants, [lane]] for array in (panel.means, panel.effects, panel.is_usable))
        items.append((BlockState(index, *state_columns), products[variants, :1]))
    with genotypes.use_engine() as engine:
        arguments = panel.get_prior_values()[lane], panel.gram_scales[lane], panel.seeds[lane]
        deviations = np.concatenate(engine.map(_draw_block, items, problem.data, *arguments))
    axis_changes = as_float32(products[:, 1:]).T @ deviations
    for rows in split_range(len(deviations), len(items)):
        deviations[rows] -= problem.axis_loadings[rows] @ axis_changes * panel.is_usable[rows, [lane]]
    return deviations


def build_solutions(
    genotypes: Genotypes, problem: MixtureProblem, lanes: Sequence[MixtureLane], panels: Sequence[PanelState]
) -> list[MixtureSolution]:
    """Return a solution for each of `lanes`, from their final states `panels`."""
    solutions = []
    for index, lane in enumerate(lanes):
        panel = panels[index // LANES]
        column = index % LANES
        response_scale = np.float32(panel.residuals.response_scales[column])
        is_final = not lane.fit.held_out_folds
        solutions.append(
            MixtureSolution(
                panel.average_weights[:, column] * response_scale,
                int(panel.pass_counts[column]),
                float(panel.relative_changes[column]),
                float(panel.priors[column].values.exponent - 1),
                float(panel.priors[column].total_variance * panel.noise_variances[column] * response_scale**2),
                panel.priors[column].enrichments,
                panel.average_probabilities[:, column].copy() if is_final else None,
                _draw_deviations(genotypes, problem, panel, column) * response_scale if is_final else None,
            )
        )
    return solutions
