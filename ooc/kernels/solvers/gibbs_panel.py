"""One call of the Gibbs sampler for up to 16 fits, from and to effects in the caller's units.

The arrays by variant are (variants, fits) and C-contiguous. A call reads and writes the columns from `first_fit`.
"""

from typing import NamedTuple

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.simd.vectors import LANES
from ooc.kernels.solvers import gibbs


class PanelInputs(NamedTuple):
    """See `stats.gibbs.block`. Arrays are float32, except `correlations`, `is_usable` and the uint32 `keys`."""

    correlations: np.ndarray
    norms: np.ndarray
    gram_scales: np.ndarray
    scores: np.ndarray
    centers: np.ndarray
    is_usable: np.ndarray
    effects: np.ndarray
    keys: np.ndarray


class PanelOutputs(NamedTuple):
    effects: np.ndarray
    means: np.ndarray
    inclusion_probabilities: np.ndarray
    draws: np.ndarray  # (draws, variants, fits)


@kernel
def _scale_columns(panel: np.ndarray, errors: np.ndarray, factor: float, first_fit: int, out: np.ndarray) -> None:
    for variant in range(len(out)):
        for lane in range(min(LANES, out.shape[1] - first_fit)):
            out[variant, np.uint64(first_fit + lane)] = panel[variant, lane] * errors[variant, lane] * factor


@kernel
def sample_panel(
    inputs: PanelInputs,
    prior: gibbs.PanelPrior,
    first_fit: int,
    burn_in_count: int,
    iteration_count: int,
    relocation_interval: int,
    is_deterministic: bool,
    out: PanelOutputs,
) -> np.ndarray:
    """Run the iterations, fill `out`, and return the result of `compute_window_gradients`."""
    correlations = inputs.correlations
    width = len(correlations)
    slab_count = len(prior.odds)
    lane_count = min(LANES, len(inputs.keys) - first_fit)
    errors = gibbs.allocate_vectors(width)
    precisions = gibbs.allocate_vectors(width)
    effects = gibbs.allocate_vectors(width)
    deviations = gibbs.allocate_vectors(width)
    residuals = gibbs.allocate_vectors(lane_count * (width // LANES + 1)).reshape(lane_count, width + LANES)
    keys = np.zeros(LANES, np.uint32)
    for lane in range(lane_count):
        fit = np.uint64(first_fit + lane)
        keys[lane] = inputs.keys[fit]
        root_scale = np.sqrt(inputs.gram_scales[fit])
        for variant in range(len(inputs.norms)):
            inverse_error = inputs.norms[variant] * root_scale
            if inverse_error > 0:
                errors[variant, lane] = np.float32(1) / inverse_error
                precisions[variant, lane] = inverse_error * inverse_error if inputs.is_usable[variant, fit] else 0
                effects[variant, lane] = inputs.effects[variant, fit] * inverse_error
                deviations[variant, lane] = effects[variant, lane] - inputs.centers[variant, fit] * inverse_error
                residuals[lane, variant] = inputs.scores[variant, fit] * errors[variant, lane]
    gibbs.subtract_product(correlations, deviations, residuals)
    by_slab = gibbs.allocate_vectors(3 * width * slab_count).reshape(3, width, slab_count, LANES)
    conditionals = gibbs.Conditionals(by_slab[0], by_slab[1])
    gibbs.fill_conditionals(prior, precisions, conditionals)

    sums = gibbs.PosteriorSums(gibbs.allocate_vectors(width), gibbs.allocate_vectors(width), by_slab[2])
    chains = correlations, conditionals, effects, residuals, keys
    if burn_in_count:
        gibbs.run_iterations(*chains, np.int64(0), burn_in_count, relocation_interval, is_deterministic, sums)
        sums.effects[:] = 0
        sums.scale_gradients[:] = 0
        sums.probabilities[:] = 0
    segment_count = max(len(out.draws), 1)
    for segment in range(segment_count):
        start = burn_in_count + iteration_count * segment // segment_count
        stop = burn_in_count + iteration_count * (segment + 1) // segment_count
        gibbs.run_iterations(*chains, start, stop, relocation_interval, is_deterministic, sums)
        if len(out.draws):
            _scale_columns(effects, errors, 1.0, first_fit, out.draws[segment])

    _scale_columns(effects, errors, 1.0, first_fit, out.effects)
    _scale_columns(sums.effects, errors, 1 / iteration_count, first_fit, out.means)
    for variant in range(len(inputs.norms)):
        for lane in range(lane_count):
            total = 0.0
            for slab in range(slab_count):
                total += sums.probabilities[variant, slab, lane]
            out.inclusion_probabilities[variant, np.uint64(first_fit + lane)] = min(total / iteration_count, 1.0)
    return gibbs.compute_window_gradients(prior, precisions, sums, iteration_count)
