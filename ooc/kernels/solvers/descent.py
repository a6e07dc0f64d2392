"""Coordinate descent for one fit of the elastic net, on genotypes that stay packed.

The objective is sum_i v_i r_i^2 / 2 + l1 |w|_1 + l2 |w|^2 / 2, where r = target - Z w are the residuals and v are the
sample weights. With g = sum v z r and h = sum v z^2, a variant's optimal weight is soft(g + h w, l1) / (h + l2).

Variants that correlate with the unpenalized covariates X converge slowly if the two are updated in turn. So a step can
include the refit of X that would follow it. With Q an orthonormal basis of X, a variant's loadings l = Q'Vz and the
deferred refit c = Q'Vr, g becomes g - l'c and h becomes h - l'l.

Each variant is stored as a separate row (see `simd.variant_rows`), and sums are taken over fixed tiles of samples. A
fit is therefore bitwise independent of the variants that are cached for other fits, and of the number of threads.
"""

from typing import NamedTuple

import numpy as np

from ooc.kernels.call_overhead import borrow_arrays, inline_kernel
from ooc.kernels.jit import kernel
from ooc.kernels.simd.barrier import wait_at_barrier
from ooc.kernels.simd.variant_rows import pack_excluded_samples, pad_sample_count, subtract_row, sum_row_products
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros, splat, store

SAMPLES_PER_TILE = 16384
_MAX_ITERATIONS_PER_STRIPE = 30
_LOADING_SHRINKAGE = 0.99  # keeps h - l'l positive for a variant that is a covariate
_STRIPE_REDUCTION = 0.3  # the factor on a stripe's largest violation that one sweep aims at


class DescentState(NamedTuple):
    """The residuals and settings of one fit, shared by all its threads."""

    residuals: np.ndarray  # float32 (padded samples,)
    sample_weights: np.ndarray  # float32 (padded samples,)
    # If `uniform_weight` is not 0, it is the weight of every sample but these, whose weight is 0.
    excluded_samples: np.ndarray
    uniform_weight: float
    # One vector per tile, through which threads combine their sums. Consecutive sums alternate between the array's
    # two halves, so that one barrier per sum suffices.
    tile_sums: np.ndarray
    l1: float
    l2: float
    tolerance: float  # the acceptable violation of the optimality conditions

    @classmethod
    def from_training_mask(
        cls, train_mask: np.ndarray, l1: float, l2: float, tolerance: float, *, is_uniform: bool
    ) -> DescentState:
        """Create a state with residuals of 0, and equal sample weights on `train_mask` that add up to 1.

        Unless `is_uniform` is set, the caller may change `sample_weights`.
        """
        sample_count = len(train_mask)
        residuals, sample_weights = allocate_aligned_zeros(2, pad_sample_count(sample_count))
        sample_weight = 1 / np.count_nonzero(train_mask)
        sample_weights[:sample_count] = train_mask * sample_weight
        return cls(
            residuals,
            sample_weights,
            pack_excluded_samples(train_mask),
            float(sample_weight) if is_uniform else 0.0,
            allocate_aligned_zeros(2 * LANES * -(-sample_count // SAMPLES_PER_TILE)),
            float(l1),
            float(l2),
            float(tolerance),
        )


class VariantState(NamedTuple):
    """What one fit knows of each variant of a working set. Each array has a row per variant."""

    weights: np.ndarray  # float64
    curvatures: np.ndarray  # float32: h, or NaN until it is first needed
    violations: np.ndarray  # float32: of the optimality conditions, when the variant was last visited
    loadings: np.ndarray  # float32 (variants, rank): l, which is 0 until h is computed


class CovariateProjection(NamedTuple):
    """The covariates whose refit each step includes. With a rank of 0 there are none."""

    covariates: np.ndarray  # X', float32 (columns, padded samples)
    whitening: np.ndarray  # float64 (rank, columns), such that Q' = whitening X'
    deferred_refit: np.ndarray  # c, float64 (rank,)


@kernel
def _get_sample_range(sample_count: int, thread_index: int, thread_count: int) -> tuple[int, int]:
    """Return the (start, stop) of the samples of thread `thread_index`, which consist of whole tiles."""
    tile_count = (sample_count + SAMPLES_PER_TILE - 1) // SAMPLES_PER_TILE
    start = tile_count * thread_index // thread_count * SAMPLES_PER_TILE
    stop = tile_count * (thread_index + 1) // thread_count * SAMPLES_PER_TILE
    return start, min(stop, sample_count)


@kernel
def _scale_variant(row: int, scaling: np.ndarray, index: int, factor: float) -> tuple:
    """Return the (row, slope, offset) of `factor` times z, for the variant with `row` and scaling[index]."""
    return row, splat(factor * scaling[index, 0]), splat(factor * scaling[index, 1])


@kernel
def subtract_product(
    state: DescentState,
    rows: np.ndarray,
    scaling: np.ndarray,
    row_indices: np.ndarray,
    weights: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> None:
    """Subtract Z `weights` from this thread's residuals. weights[k] belongs to the variant in row row_indices[k]."""
    thread_start, thread_stop = _get_sample_range(state.residuals.size, thread_index, thread_count)
    for start in range(thread_start, thread_stop, SAMPLES_PER_TILE):
        stop = min(start + SAMPLES_PER_TILE, thread_stop)
        for index, row in enumerate(row_indices):
            subtract_row(rows, start, stop, state.residuals, _scale_variant(row, scaling, row, weights[index]))


@inline_kernel
def _sum_over_tiles(
    state: DescentState,
    rows: np.ndarray,
    residuals: np.ndarray | None,
    variant: tuple,
    update: tuple | None,
    next_row: int,
    thread: tuple,
    sums_offset: int,
) -> float:
    """Return g of `variant` after `update`, or h if `residuals` is None, with arguments as for `sum_row_products`.

    `thread` is (first sample, stop sample, barrier, thread index, thread count). The threads exchange their sums
    through the half of `tile_sums` at `sums_offset`.
    """
    thread_start, thread_stop, barrier, thread_index, thread_count = thread
    is_masked = rows.itemsize == 4 and state.uniform_weight != 0  # a mask of calls is read faster than weights
    for start in range(thread_start, thread_stop, SAMPLES_PER_TILE):
        stop = min(start + SAMPLES_PER_TILE, thread_stop)
        if is_masked:
            sums = sum_row_products(rows, start, stop, residuals, state.excluded_samples, variant, update, next_row)
        else:
            sums = sum_row_products(rows, start, stop, residuals, state.sample_weights, variant, update, next_row)
        store(state.tile_sums, sums_offset + start // SAMPLES_PER_TILE * LANES, sums)
    if thread_count > 1:
        wait_at_barrier(barrier, thread_index)
    total = 0.0
    for tile_offset in range(sums_offset, sums_offset + state.tile_sums.size // 2, LANES):
        for lane in range(LANES):
            total += state.tile_sums[np.uint64(tile_offset + lane)]
    return total * state.uniform_weight if is_masked else total


@kernel
def _compute_curvature(
    state: DescentState,
    rows: np.ndarray,
    projection: CovariateProjection,
    variant: tuple,
    loadings: np.ndarray,
    thread: tuple,
    sums_offset: int,
) -> tuple[float, int]:
    """Fill the zeroed `loadings` l (rank,) of `variant`. Return h - l'l and the next `sums_offset`."""
    half_size = state.tile_sums.size // 2
    curvature = _sum_over_tiles(state, rows, None, variant, None, variant[0], thread, sums_offset)
    sums_offset = half_size - sums_offset
    if not len(loadings):
        return curvature, sums_offset
    products = np.empty(len(projection.covariates))
    for column in range(len(products)):
        covariate = projection.covariates[column]
        products[column] = _sum_over_tiles(state, rows, covariate, variant, None, variant[0], thread, sums_offset)
        sums_offset = half_size - sums_offset
    squared_norm = 0.0
    for component in range(len(loadings)):
        loading = 0.0
        for column in range(len(products)):
            loading += projection.whitening[component, column] * products[column]
        loadings[component] = loading
        squared_norm += loading**2
    # Rounding can make l'l exceed h if the covariates are nearly collinear.
    factor = _LOADING_SHRINKAGE * (np.sqrt(curvature / squared_norm) if squared_norm > curvature else 1.0)
    for component in range(len(loadings)):
        loadings[component] *= factor
    return curvature - factor**2 * squared_norm, sums_offset


@inline_kernel
def _multiply_loadings(loadings: np.ndarray, index: int, deferred_refit: np.ndarray) -> float:
    """Return l'c for the variant at `index` of `loadings`."""
    total = 0.0
    for component in range(len(deferred_refit)):
        total += loadings[index, component] * deferred_refit[component]
    return total


@kernel
def _compute_violation(gradient: float, weight: float, l1: float, l2: float) -> float:
    """Return a variant's violation of the optimality conditions. It is negative if a `weight` of 0 is optimal."""
    return abs(gradient - l2 * weight - np.copysign(l1, weight)) if weight else abs(gradient) - l1


@kernel
def _compute_new_weight(state: DescentState, gradient: float, curvature: float, weight: float) -> float:
    """Return the weight that minimizes the objective, given the `gradient` g and the `curvature` h at `weight`."""
    gradient_at_zero = gradient + curvature * weight
    if abs(gradient_at_zero) > state.l1:
        return np.copysign(abs(gradient_at_zero) - state.l1, gradient_at_zero) / (curvature + state.l2)
    return 0.0


@kernel
def _shuffle_selected(is_selected: np.ndarray, start: int, stop: int, seed: int) -> np.ndarray:
    """Return the indices from `start` to `stop` where `is_selected`, in a random order given by `seed`."""
    order = start + np.flatnonzero(is_selected[start:stop])
    random_bits = np.uint64(seed)
    for index in range(1, len(order)):
        random_bits = random_bits * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other_index = ((random_bits >> np.uint64(32)) * np.uint64(index + 1)) >> np.uint64(32)
        order[index], order[other_index] = order[other_index], order[index]
    return order


@kernel
def _descend_in_stripe(
    state: DescentState,
    rows: np.ndarray,
    row_indices: np.ndarray,
    scaling: np.ndarray,
    variants: VariantState,
    projection: CovariateProjection,
    update_threshold: float,
    thread: tuple,
    sums_offset: int,
) -> tuple[float, int]:
    """Update `variants` in place. Return the largest violation that was seen, and the next `sums_offset`.

    Variant k has the genotypes rows[row_indices[k]] and scaling[k]. Variants in LD converge slowly and are now in the
    processor's cache, so those with large violations are visited again until these are reduced by _STRIPE_REDUCTION.
    """
    weights, curvatures, violations, loadings = variants
    deferred_refit = projection.deferred_refit
    residuals = state.residuals
    half_size = state.tile_sums.size // 2
    max_violation = 0.0
    step = 0.0  # the change in the previous variant's weight, which the residuals do not include yet
    update = _scale_variant(row_indices[0], scaling, 0, step)
    recent_violations = np.zeros(len(row_indices))
    order = np.arange(len(row_indices))
    visit_count = len(order)
    stripe_tolerance = max(state.tolerance / 2, update_threshold)
    # Without an L2 penalty, a variant that takes part of the weight of a near duplicate is slow to return to 0.
    zero_weight_threshold = update_threshold if state.l2 else stripe_tolerance
    for iteration in range(_MAX_ITERATIONS_PER_STRIPE):
        iteration_violation = 0.0
        for position in range(visit_count):
            index = order[position]
            next_row = row_indices[order[min(position + 1, visit_count - 1)]]
            variant = _scale_variant(row_indices[index], scaling, index, 1.0)
            if step:
                gradient = _sum_over_tiles(state, rows, residuals, variant, update, next_row, thread, sums_offset)
            else:
                gradient = _sum_over_tiles(state, rows, residuals, variant, None, next_row, thread, sums_offset)
            sums_offset = half_size - sums_offset
            gradient -= _multiply_loadings(loadings, index, deferred_refit)
            violation = _compute_violation(gradient, weights[index], state.l1, state.l2)
            step = 0.0
            if violation > (update_threshold if weights[index] else zero_weight_threshold):
                if np.isnan(curvatures[index]):
                    curvatures[index], sums_offset = _compute_curvature(
                        state, rows, projection, variant, loadings[index], thread, sums_offset
                    )
                    gradient -= _multiply_loadings(loadings, index, deferred_refit)
                new_weight = _compute_new_weight(state, gradient, curvatures[index], weights[index])
                step = new_weight - weights[index]
                update = _scale_variant(row_indices[index], scaling, index, step)
                weights[index] = new_weight
                for component in range(len(deferred_refit)):
                    deferred_refit[component] -= step * loadings[index, component]
            violations[index] = violation
            recent_violations[index] = max(violation, recent_violations[index] / 2)
            iteration_violation = max(iteration_violation, violation)
        if iteration == 0:
            stripe_tolerance = max(stripe_tolerance, _STRIPE_REDUCTION * iteration_violation)
        max_violation = max(max_violation, iteration_violation)
        if iteration_violation <= stripe_tolerance:
            break
        visit_count = 0
        for index in range(len(order)):
            if recent_violations[index] > stripe_tolerance / 2:
                order[visit_count] = index
                visit_count += 1
    if step:
        subtract_row(rows, thread[0], thread[1], residuals, update)
    return max_violation, sums_offset


@kernel
def run_coordinate_descent(
    state: DescentState,
    variants: VariantState,
    projection: CovariateProjection,
    is_selected: np.ndarray,
    update_threshold: float,
    stripe_ranges: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    scaling: np.ndarray,
    barrier: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> float:
    """Update in place the `variants` that `is_selected`, and return the largest violation that was seen.

    update_threshold : a weight is only updated if its violation exceeds this.
    stripe_ranges    : int64 (stripes, 3), in the order of the sweep: a stripe's start and stop in `variants`, and the
                       seed of their order.
    slots            : each variant's index in `rows` and `scaling`.

    All threads of a group make the same call. Each updates copies of c and of a stripe's `variants`, which thread 0
    stores.
    """
    state, rows, barrier, projection = borrow_arrays((state, rows, barrier, projection))
    local_projection = CovariateProjection(
        projection.covariates, projection.whitening, projection.deferred_refit.copy()
    )
    rank = len(projection.deferred_refit)
    thread_start, thread_stop = _get_sample_range(state.residuals.size, thread_index, thread_count)
    thread = (thread_start, thread_stop, barrier, thread_index, thread_count)
    sums_offset = 0
    max_violation = 0.0
    for start, stop, seed in stripe_ranges:
        order = _shuffle_selected(is_selected, start, stop, seed)
        if not len(order):
            continue
        row_indices = np.empty(len(order), np.int64)
        stripe_scaling = np.empty((len(order), 2), np.float32)
        copy = VariantState(
            np.empty(len(order)),
            np.empty(len(order), np.float32),
            np.empty(len(order), np.float32),
            np.empty((len(order), rank), np.float32),
        )
        for position, index in enumerate(order):
            row_indices[position] = slots[index]
            stripe_scaling[position, 0] = scaling[slots[index], 0]
            stripe_scaling[position, 1] = scaling[slots[index], 1]
            copy.weights[position] = variants.weights[index]
            copy.curvatures[position] = variants.curvatures[index]
            for component in range(rank):
                copy.loadings[position, component] = variants.loadings[index, component]
        violation, sums_offset = _descend_in_stripe(
            state, rows, row_indices, stripe_scaling, copy, local_projection, update_threshold, thread, sums_offset
        )
        max_violation = max(max_violation, violation)
        if thread_index == 0:  # the others have made their copies, since they passed a barrier
            for position, index in enumerate(order):
                variants.weights[index] = copy.weights[position]
                variants.curvatures[index] = copy.curvatures[position]
                variants.violations[index] = copy.violations[position]
                for component in range(rank):
                    variants.loadings[index, component] = copy.loadings[position, component]
            for component in range(rank):
                projection.deferred_refit[component] = local_projection.deferred_refit[component]
    return max_violation
