"""Gibbs sampling of one LD block's effects under a mixture-of-normals prior, with 16 fits as the SIMD lanes.

Effects b are in units of their standard errors, so the log likelihood is s'b - b'Rb / 2 for a correlation matrix R.
Variants are sampled in tiles of 16, with one vector per variant. A tile's changes are then applied to each lane's
residual s - Rb separately, so an effect that stays at 0 costs no row of R. No value crosses from one lane to another.

correlations : int16 (width, width), R * CORRELATION_ONE. The width is a multiple of 16; padding variants are all 0.
residuals    : float32 (lanes in use, width + 16). The padding keeps the lanes in different cache sets.
panel        : float32 (width, 16)
"""

import math
from typing import NamedTuple

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.simd.lane_operations import divide, exp2, select_if_positive, sqrt
from ooc.kernels.simd.sampling import (
    approximate_exp2_product,
    draw_normal,
    draw_uniform,
    find_nonzero_lanes,
    load_int16,
    multiply_add,
)
from ooc.kernels.simd.vectors import LANES, add_to_float64, load, popcount, splat, store

CORRELATION_ONE = 32767
_LOG2_E = 1.44269504
_TILE_LENGTH = 16
_MAX_BRANCHING_LANES = 4  # with more, branches on whether any lane has an effect are mispredicted too often
_GRADIENT_WINDOW = 64  # variants. The gradients of different windows are taken to be independent
_MIN_RELOCATED_VARIANCE = 2.0  # in squared standard errors. Smaller effects mix well by single-site updates
_RELOCATION_RADIUS = 32  # variants
_RELOCATION_PROPOSALS = 32
_MIN_RELOCATION_CORRELATION = CORRELATION_ONE // 2


class PanelPrior(NamedTuple):
    """The priors of 16 fits, as float32. Variant j's odds of slab c against 0 are odds[c] 2^(a_j'enrichments)."""

    variances: np.ndarray  # (slabs, 16), ascending, at a log heterozygosity of 0
    odds: np.ndarray  # (slabs, 16)
    exponents: np.ndarray  # (16,): variances are proportional to the heterozygosity to this power
    enrichments: np.ndarray  # (annotations, 16), base 2
    log_heterozygosity: np.ndarray  # (variants,), base e
    annotations: np.ndarray  # (variants, annotations), a_j


class Conditionals(NamedTuple):
    """The terms of each variant's full conditional that are the same in all iterations: float32 (width, slabs, 16)."""

    shrinkage: np.ndarray  # v / (1 + v), for a slab of variance v in squared standard errors
    weights: np.ndarray  # the slab's posterior odds against 0, at a z-score of 0


class PosteriorSums(NamedTuple):
    """Sums over iterations of expectations under the full conditionals, as float32."""

    effects: np.ndarray  # panel
    scale_gradients: np.ndarray  # panel: twice the derivative of the log likelihood in the log of the slab variances
    probabilities: np.ndarray  # (width, slabs, 16)


@kernel
def allocate_vectors(vector_count: int) -> np.ndarray:
    """Return float32 zeros (vector_count, 16), aligned to 64 bytes."""
    buffer = np.zeros((vector_count + 1) * LANES, np.float32)
    offset = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[offset : offset + vector_count * LANES].reshape(vector_count, LANES)


@kernel
def _find_lowest_bit(mask: int | np.int64) -> int:
    return popcount(np.uint64((mask & -mask) - 1))


@kernel
def _compute_odds_factor(prior: PanelPrior, variant: int):  # type: ignore[no-untyped-def]
    """Return the vector by which the annotations of `variant` multiply its odds."""
    log_factor = splat(0.0)
    for index in range(len(prior.enrichments)):
        log_factor = log_factor + splat(prior.annotations[variant, index]) * load(prior.enrichments, index * LANES)
    return exp2(select_if_positive(log_factor - splat(20.0), splat(20.0), log_factor))


@kernel
def fill_conditionals(prior: PanelPrior, precisions: np.ndarray, out: Conditionals) -> None:
    """Fill the zeroed `out`. `precisions` is a panel of inverse squared standard errors, 0 for an excluded variant."""
    slab_count = len(prior.odds)
    one = splat(1.0)
    for variant in range(len(prior.log_heterozygosity)):
        precision = load(precisions, variant * LANES)
        variance_factor = exp2(load(prior.exponents, 0) * splat(prior.log_heterozygosity[variant] * _LOG2_E))
        odds_factor = select_if_positive(precision, _compute_odds_factor(prior, variant), splat(0.0))
        for slab in range(slab_count):
            variance = precision * variance_factor * load(prior.variances, slab * LANES)
            noise_fraction = divide(one, one + variance)
            offset = (variant * slab_count + slab) * LANES
            store(out.shrinkage, offset, variance * noise_fraction)
            store(out.weights, offset, odds_factor * load(prior.odds, slab * LANES) * sqrt(noise_fraction))


@kernel
def _mark_changed_row(row_masks, change, row: int):  # type: ignore[no-untyped-def]
    """Return the vector `row_masks` plus 2 ** `row` in the lanes where the vector `change` is not 0."""
    return select_if_positive(change * change, row_masks + splat(1 << row), row_masks)


@kernel
def _subtract_tile(
    correlations: np.ndarray, start: int, changes: np.ndarray, row_masks: np.ndarray, residuals: np.ndarray
) -> None:
    """Subtract R times `changes` (16, 16), those of the tile at variant `start`.

    `row_masks`, float32 (16,), has for each lane the sum of 2 ** row over the rows of `changes` that are not 0.
    """
    width = len(correlations)
    unit = np.float32(-1 / CORRELATION_ONE)
    lane_mask = find_nonzero_lanes(load(row_masks, 0))
    while lane_mask:
        lane = _find_lowest_bit(lane_mask)
        lane_mask &= lane_mask - 1
        row_mask = np.int64(row_masks[lane])
        residual_offset = lane * residuals.shape[1]
        while row_mask:  # two rows at a time, which halves the stores
            row = _find_lowest_bit(row_mask)
            row_mask &= row_mask - 1
            first_offset = (start + row) * width
            first_factor = splat(changes[row, lane] * unit)
            if row_mask:
                row = _find_lowest_bit(row_mask)
                row_mask &= row_mask - 1
                second_offset = (start + row) * width
                second_factor = splat(changes[row, lane] * unit)
                for column in range(0, width, LANES):
                    value = load(residuals, residual_offset + column)
                    value = multiply_add(load_int16(correlations, first_offset + column), first_factor, value)
                    value = multiply_add(load_int16(correlations, second_offset + column), second_factor, value)
                    store(residuals, residual_offset + column, value)
            else:
                for column in range(0, width, LANES):
                    value = load(residuals, residual_offset + column)
                    value = multiply_add(load_int16(correlations, first_offset + column), first_factor, value)
                    store(residuals, residual_offset + column, value)


@kernel
def subtract_product(correlations: np.ndarray, effects: np.ndarray, residuals: np.ndarray) -> None:
    """Subtract R times the panel `effects` from `residuals`."""
    stored_masks = np.empty(LANES, np.float32)
    for start in range(0, len(correlations), _TILE_LENGTH):
        row_masks = splat(0.0)
        for row in range(_TILE_LENGTH):
            row_masks = _mark_changed_row(row_masks, load(effects, (start + row) * LANES), row)
        store(stored_masks, 0, row_masks)
        _subtract_tile(correlations, start, effects[start : start + _TILE_LENGTH], stored_masks, residuals)


@kernel
def compute_quadratic_forms(correlations: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return v'Rv as float64 (16,) for each lane v of the panel `values`, from the lower triangle of R."""
    width = len(correlations)
    out = np.zeros(LANES)
    row_values = np.empty((4, width), np.float32)
    for first_row in range(0, width, 4):
        for row in range(4):
            for column in range(0, first_row + 4, LANES):
                store(row_values, row * width + column, load_int16(correlations, (first_row + row) * width + column))
            row_values[row, first_row + row] *= 0.5
            row_values[row, first_row + row + 1 : first_row + 4] = 0
        sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
        for column in range(first_row + 4):
            value = load(values, column * LANES)
            sum_0 = multiply_add(splat(row_values[0, column]), value, sum_0)
            sum_1 = multiply_add(splat(row_values[1, column]), value, sum_1)
            sum_2 = multiply_add(splat(row_values[2, column]), value, sum_2)
            sum_3 = multiply_add(splat(row_values[3, column]), value, sum_3)
        for row, total in enumerate((sum_0, sum_1, sum_2, sum_3)):
            add_to_float64(out, 0, total * load(values, (first_row + row) * LANES))
    return out * (2 / CORRELATION_ONE)


@kernel
def _relocate_effect(
    correlations: np.ndarray,
    conditionals: Conditionals,
    effects: np.ndarray,
    residuals: np.ndarray,
    variant: int,
    slab: np.int64,
    lane: int,
    random_state: np.int64,
) -> int:
    """Make Metropolis moves of the effect of `variant` in `lane` to correlated variants whose effect is 0.

    Single-site updates rarely move a large effect between variants in strong LD. Here the effect keeps its `slab` and
    its magnitude. `random_state` seeds a 48-bit linear congruential generator. Returns the effect's new variant.
    """
    width = len(correlations)
    for _ in range(_RELOCATION_PROPOSALS):
        random_state = (random_state * 0x5DEECE66D + 11) & (2**48 - 1)
        target = variant + int(random_state >> 30) % (2 * _RELOCATION_RADIUS + 1) - _RELOCATION_RADIUS
        if not 0 <= target < width or abs(correlations[variant, target]) < _MIN_RELOCATION_CORRELATION:
            continue
        new_shrinkage = conditionals.shrinkage[target, slab, lane]
        if effects[target, lane] != 0 or new_shrinkage <= 0:
            continue
        old_shrinkage = conditionals.shrinkage[variant, slab, lane]
        correlation = correlations[variant, target] / CORRELATION_ONE
        effect = effects[variant, lane]
        new_effect = effect if correlation > 0 else -effect
        log_ratio = new_effect * residuals[lane, target] - effect * residuals[lane, variant]
        log_ratio += effect * effect * (abs(correlation) - 1 + 0.5 / old_shrinkage - 0.5 / new_shrinkage)
        ratio = math.exp(min(log_ratio, 50.0)) * math.sqrt(old_shrinkage / new_shrinkage)
        random_state = (random_state * 0x5DEECE66D + 11) & (2**48 - 1)
        threshold = random_state * 2.0**-48 * conditionals.weights[variant, slab, lane]
        if ratio * conditionals.weights[target, slab, lane] <= threshold:
            continue
        old_factor = splat(effect / CORRELATION_ONE)
        new_factor = splat(-new_effect / CORRELATION_ONE)
        for column in range(0, width, LANES):
            offset = lane * residuals.shape[1] + column
            value = multiply_add(
                load_int16(correlations, variant * width + column), old_factor, load(residuals, offset)
            )
            store(residuals, offset, multiply_add(load_int16(correlations, target * width + column), new_factor, value))
        effects[variant, lane] = 0
        effects[target, lane] = new_effect
        variant = target
    return variant


@kernel
def _relocate_large_effects(
    correlations: np.ndarray,
    conditionals: Conditionals,
    effects: np.ndarray,
    residuals: np.ndarray,
    slabs: np.ndarray,
    first_large_slabs: np.ndarray,
    keys: np.ndarray,
    iteration: int,
    large_variants: np.ndarray,
) -> None:
    """Apply `_relocate_effect` in random order to each lane's effects in the slabs from `first_large_slabs` (16,).

    `slabs` is a panel of each effect's slab, or -1. `large_variants`, integers (16, width), is scratch.
    """
    counts = np.zeros(LANES, np.int64)
    threshold = load(first_large_slabs, 0) - splat(0.5)
    for variant in range(len(correlations)):
        is_large = select_if_positive(load(slabs, variant * LANES) - threshold, splat(1.0), splat(0.0))
        lane_mask = find_nonzero_lanes(is_large)
        while lane_mask:
            lane = _find_lowest_bit(lane_mask)
            lane_mask &= lane_mask - 1
            large_variants[lane, counts[lane]] = variant
            counts[lane] += 1
    for lane in range(len(residuals)):
        random_state = np.int64(keys[lane]) * 65537 + iteration * 0x9E3779B97F4B
        for remaining_count in range(counts[lane], 0, -1):
            random_state = (random_state * 0x2875A2E7B175 + 1) & (2**48 - 1)
            index = (random_state >> 20) % remaining_count
            variant = large_variants[lane, index]
            large_variants[lane, index] = large_variants[lane, remaining_count - 1]
            slab = np.int64(slabs[variant, lane])
            _relocate_effect(correlations, conditionals, effects, residuals, variant, slab, lane, random_state)


@kernel
def _find_first_large_slabs(conditionals: Conditionals) -> np.ndarray:
    """Return each lane's first slab whose mean shrinkage over the block is that of _MIN_RELOCATED_VARIANCE or more."""
    width, slab_count, _ = conditionals.shrinkage.shape
    threshold = splat(_MIN_RELOCATED_VARIANCE / (1 + _MIN_RELOCATED_VARIANCE))
    first_slabs = splat(slab_count)
    for slab in range(slab_count - 1, -1, -1):
        excess = splat(0.0)
        for variant in range(width):
            shrinkage = load(conditionals.shrinkage, (variant * slab_count + slab) * LANES)
            excess = excess + select_if_positive(shrinkage, shrinkage - threshold, splat(0.0))
        first_slabs = select_if_positive(excess, splat(slab), first_slabs)
    out = np.empty(LANES, np.float32)
    store(out, 0, first_slabs)
    return out


@kernel
def run_iterations(
    correlations: np.ndarray,
    conditionals: Conditionals,
    effects: np.ndarray,
    residuals: np.ndarray,
    keys: np.ndarray,
    first_iteration: int | np.int64,
    stop_iteration: int,
    relocation_interval: int,
    is_deterministic: bool,
    sums: PosteriorSums,
) -> None:
    """Run the iterations in range(first_iteration, stop_iteration), and add to `sums`.

    The panel `effects` and its `residuals` are updated in place. `keys`, uint32 (16,), seed the lanes.
    Large effects are relocated after each iteration whose index is a multiple of `relocation_interval`.
    `is_deterministic` gives each effect its conditional mean: for one normal, that is coordinate descent to the mean.
    """
    width, slab_count, _ = conditionals.shrinkage.shape
    all_shrinkage = conditionals.shrinkage
    all_weights = conditionals.weights
    effect_sums, gradient_sums, probability_sums = sums
    tile_residuals = allocate_vectors(_TILE_LENGTH)
    tile_correlations = allocate_vectors(_TILE_LENGTH)
    changes = allocate_vectors(_TILE_LENGTH)
    weights = allocate_vectors(slab_count)
    slabs = allocate_vectors(width)
    stored_masks = allocate_vectors(1)[0]
    large_variants = np.empty((LANES, width), np.int32)
    first_large_slabs = _find_first_large_slabs(conditionals)
    has_many_lanes = len(residuals) > _MAX_BRANCHING_LANES
    zero = splat(0.0)
    one = splat(1.0)
    for iteration in range(first_iteration, stop_iteration):
        for start in range(0, width, _TILE_LENGTH):
            row_masks = zero
            for lane in range(len(residuals)):
                for row in range(_TILE_LENGTH):
                    tile_residuals[row, lane] = residuals[lane, np.uint64(start + row)]
            for row in range(_TILE_LENGTH):
                tile_row = load_int16(correlations, (start + row) * width + start)
                store(tile_correlations, row * LANES, tile_row * splat(-1 / CORRELATION_ONE))
            for row in range(_TILE_LENGTH):
                variant = start + row
                offset = variant * slab_count * LANES
                old_effect = load(effects, variant * LANES)
                z_score = load(tile_residuals, row * LANES) + old_effect
                z_squared = z_score * z_score
                max_shrinkage = load(all_shrinkage, offset + (slab_count - 1) * LANES)
                null_weight = approximate_exp2_product(z_squared, max_shrinkage * splat(-_LOG2_E / 2))
                total_weight = load(all_weights, offset + (slab_count - 1) * LANES)
                store(weights, (slab_count - 1) * LANES, total_weight)
                total_weight = total_weight + null_weight
                for slab in range(slab_count - 1):
                    slope = (load(all_shrinkage, offset + slab * LANES) - max_shrinkage) * splat(_LOG2_E / 2)
                    weight = load(all_weights, offset + slab * LANES) * approximate_exp2_product(z_squared, slope)
                    store(weights, slab * LANES, weight)
                    total_weight = total_weight + weight

                counter = np.uint32(2 * (iteration * width + variant))
                remainder = draw_uniform(keys, counter) * total_weight - null_weight
                normalizer = divide(one, total_weight)
                drawn_slab = zero - one
                drawn_shrinkage = mean_shrinkage = mean_square = zero
                for slab in range(slab_count):
                    weight = load(weights, slab * LANES)
                    shrinkage = load(all_shrinkage, offset + slab * LANES)
                    drawn_shrinkage = select_if_positive(remainder, shrinkage, drawn_shrinkage)
                    drawn_slab = select_if_positive(remainder, drawn_slab + one, drawn_slab)
                    remainder = remainder - weight
                    probability = weight * normalizer
                    slab_offset = offset + slab * LANES
                    store(probability_sums, slab_offset, load(probability_sums, slab_offset) + probability)
                    mean_shrinkage = multiply_add(probability, shrinkage, mean_shrinkage)
                    mean_square = multiply_add(probability * shrinkage, shrinkage, mean_square)
                # With few lanes both branches are mostly skipped, and the next variant does not wait for this one.
                effect = mean_shrinkage * z_score if is_deterministic else zero
                if (has_many_lanes or find_nonzero_lanes(drawn_shrinkage)) and not is_deterministic:
                    noise = sqrt(drawn_shrinkage) * draw_normal(keys, np.uint32(counter + 1))
                    effect = multiply_add(drawn_shrinkage, z_score, noise)
                change = effect - old_effect
                if has_many_lanes or find_nonzero_lanes(change):
                    for other in range(row + 1, _TILE_LENGTH):
                        value = multiply_add(
                            splat(tile_correlations[row, other]), change, load(tile_residuals, other * LANES)
                        )
                        store(tile_residuals, other * LANES, value)

                offset = variant * LANES
                store(changes, row * LANES, change)
                row_masks = _mark_changed_row(row_masks, change, row)
                store(effects, offset, effect)
                store(slabs, offset, drawn_slab)
                store(effect_sums, offset, multiply_add(mean_shrinkage, z_score, load(effect_sums, offset)))
                gradient = z_squared * (mean_shrinkage - mean_square) - mean_shrinkage
                store(gradient_sums, offset, load(gradient_sums, offset) + gradient)
            store(stored_masks, 0, row_masks)
            _subtract_tile(correlations, start, changes, stored_masks, residuals)
        if not is_deterministic and iteration % relocation_interval == 0:
            _relocate_large_effects(
                correlations,
                conditionals,
                effects,
                residuals,
                slabs,
                first_large_slabs,
                keys,
                iteration,
                large_variants,
            )


@kernel
def compute_window_gradients(
    prior: PanelPrior, precisions: np.ndarray, sums: PosteriorSums, iteration_count: int
) -> np.ndarray:
    """Return the gradient of the log marginal likelihood, summed within windows: float32 (windows, parameters, 16).

    The parameters are the log scale of the variances, the exponent, each slab's log odds and each log enrichment.
    """
    slab_count = len(prior.odds)
    annotation_count = len(prior.enrichments)
    variant_count = len(prior.log_heterozygosity)
    parameter_count = 2 + slab_count + annotation_count
    out = np.zeros((-(-variant_count // _GRADIENT_WINDOW), parameter_count, LANES), np.float32)
    normalizer = splat(1 / iteration_count)
    total_odds = splat(0.0)
    for slab in range(slab_count):
        total_odds = total_odds + load(prior.odds, slab * LANES)
    for variant in range(variant_count):
        offset = variant // _GRADIENT_WINDOW * parameter_count * LANES
        scale_gradient = load(sums.scale_gradients, variant * LANES) * normalizer * splat(0.5)
        exponent_gradient = scale_gradient * splat(prior.log_heterozygosity[variant])
        store(out, offset, load(out, offset) + scale_gradient)
        store(out, offset + LANES, load(out, offset + LANES) + exponent_gradient)
        odds_factor = _compute_odds_factor(prior, variant)
        probability_factor = divide(odds_factor, splat(1.0) + odds_factor * total_odds)
        probability_factor = select_if_positive(load(precisions, variant * LANES), probability_factor, splat(0.0))
        inclusion_gradient = splat(0.0)
        for slab in range(slab_count):
            probability = load(sums.probabilities, (variant * slab_count + slab) * LANES) * normalizer
            gradient = probability - probability_factor * load(prior.odds, slab * LANES)
            inclusion_gradient = inclusion_gradient + gradient
            parameter_offset = offset + (2 + slab) * LANES
            store(out, parameter_offset, load(out, parameter_offset) + gradient)
        for index in range(annotation_count):
            gradient = inclusion_gradient * splat(prior.annotations[variant, index])
            parameter_offset = offset + (2 + slab_count + index) * LANES
            store(out, parameter_offset, load(out, parameter_offset) + gradient)
    return out
