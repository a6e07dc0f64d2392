"""The engine task that solves elastic-net subproblems by coordinate descent, each at one penalty on a working set."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from ooc.backends.partition import split_range
from ooc.engine.tasks import TaskThreadPool, ThreadGroup, open_thread_group, send_heartbeat
from ooc.genotypes.stripes import Stripes
from ooc.kernels.blocks import as_float32
from ooc.kernels.simd.variant_rows import pad_sample_count
from ooc.kernels.solvers.covariates import compute_covariate_gradient, subtract_covariate_effects
from ooc.kernels.solvers.descent import (
    SAMPLES_PER_TILE,
    CovariateProjection,
    DescentState,
    VariantState,
    run_coordinate_descent,
    subtract_product,
)
from ooc.predictors.lasso.working_sets import RowChunk, WorkingSet, WorkingSetCache, load_resident_working_set
from ooc.predictors.protocol import Fit, FitScore
from ooc.stats.regression import (
    apply_inverse_link,
    compute_gram_matrix,
    compute_logistic_loss,
    compute_whitening_matrix,
)

_MIN_PARALLEL_CALLS = 2e6  # genotype calls in a fit's sweep; its overhead counts as 100 more variants
# The assumed change in any gradient during a sweep, as a fraction of its largest violation. A weight of 0 is not
# visited again until that could make it non-zero. The optimality check catches exceptions.
_DRIFT_PER_SWEEP = 0.2
_CANDIDATE_MARGIN = 0.08  # a variant is a candidate if its gradient is within this fraction of the penalty
# The assumed change in a variant's gradient when the covariates are refitted, as a fraction of their gradient.
_COVARIATE_CORRELATION = 0.2
_NEGLIGIBLE_VIOLATION = 0.2  # relative to the tolerance. A weight with a smaller violation is not updated
# Relative to the tolerance. Above this, only non-zero weights are swept, so that variants in LD with them stay at 0.
_MAX_VIOLATION_TO_ADMIT = 4.0
_MAX_VIOLATION_TO_VERIFY_AGAIN = 1.5  # relative to the tolerance
_MAX_WORKING_ERROR = 1e3  # bounds the logistic working residual, so that float32 also resolves the link


class LassoSubproblem(NamedTuple):
    """One fit at one penalty, with initial `weights` and `coefficients` for the response scaled to variance 1."""

    fit_index: int
    l1: float
    l2: float
    working_set: np.ndarray  # ascending variant indices
    weights: np.ndarray
    curvatures: np.ndarray  # as in `VariantState`
    loadings: np.ndarray  # as in `VariantState`. With no columns, the covariates are only refitted between sweeps
    coefficients: np.ndarray  # of the covariates
    tolerance: float  # the violation of optimality at which to stop
    max_sweeps: int
    whitening: np.ndarray | None = None  # from an earlier `LassoSolution` of the fit
    needs_verification: bool = False  # see `_CoordinateDescent`


class LassoSolution(NamedTuple):
    weights: np.ndarray  # on the working set
    curvatures: np.ndarray  # on the working set
    loadings: np.ndarray  # on the working set
    coefficients: np.ndarray
    response_scale: float  # by which the response was divided
    residual: np.ndarray  # float32 (samples,), such that Z' residual is minus the gradient of the loss
    score: FitScore
    sweep_count: int
    residual_sum_of_squares: float  # of `residual`
    whitening: np.ndarray | None  # as in `CovariateProjection`; None for the logistic loss


@dataclass(frozen=True)
class LassoProblem:
    """The arguments that the tasks of all penalties share."""

    stripes: Stripes
    fits: Sequence[Fit]
    seed: int

    @property
    def identity(self) -> tuple[Stripes, Sequence[Fit], int]:
        """The values on which results depend. Workers keep an argument that has this property between passes."""
        return self.stripes, self.fits, self.seed

    @functools.cached_property
    def covariates(self) -> list[np.ndarray]:
        """For each fit, float32 (columns, padded samples). Fits with the same design and columns share an array."""
        padding = [(0, 0), (0, pad_sample_count(self.stripes.n_samples) - self.stripes.n_samples)]
        keys = [(id(fit.trait.design), fit.covariate_indices) for fit in self.fits]
        fits_by_key = dict(zip(keys, self.fits, strict=True))
        arrays = {key: np.pad(as_float32(fit.covariates.T), padding) for key, fit in fits_by_key.items()}
        return [arrays[key] for key in keys]


class _CoordinateDescent:
    """The state of one subproblem.

    A full sweep visits every variant that may violate the optimality conditions. The sweeps after it are restricted to
    the candidates, which it left non-zero or nearly so. Once they converge, another full sweep is needed only if the
    gradient of some other variant may have drifted up to the penalty.

    The small updates of a converged sweep can add up to a new violation if variants correlate with the covariates.
    A verification is one more full sweep, which updates only the weights that miss the tolerance. If none does, it has
    checked the solution itself.

    The logistic loss is replaced by its quadratic expansion before each full sweep: Newton's method.
    """

    def __init__(
        self, subproblem: LassoSubproblem, fit: Fit, batch_variants: np.ndarray, covariates: np.ndarray
    ) -> None:
        """`batch_variants` is the sorted union of the batch's working sets. `covariates` is from `LassoProblem`."""
        self.subproblem = subproblem
        self.fit = fit
        self.covariates = covariates
        self.coefficients = subproblem.coefficients
        self.working_indices = np.searchsorted(batch_variants, subproblem.working_set)
        self.weights = np.zeros(len(batch_variants))
        # The violations are estimates of upper bounds: unknown in the working set, and irrelevant outside it.
        self.variants = VariantState(
            self.weights,
            curvatures=np.full(len(batch_variants), np.nan, np.float32),
            violations=np.full(len(batch_variants), -np.inf, np.float32),
            loadings=np.zeros((len(batch_variants), subproblem.loadings.shape[1]), np.float32),
        )
        self.variants.violations[self.working_indices] = np.inf
        self.weights[self.working_indices] = subproblem.weights
        self.variants.curvatures[self.working_indices] = subproblem.curvatures
        self.variants.loadings[self.working_indices] = subproblem.loadings
        response = fit.response
        self.train_mask = ~np.isnan(response)
        self.response_scale = 1.0
        self.training_count = int(self.train_mask.sum())
        if not fit.trait.is_binary:
            center = response[self.train_mask].mean()
            standard_deviation = response[self.train_mask].std()
            self.response_scale = standard_deviation if standard_deviation > 1e-12 * abs(center) else 1.0
            response = (response - center) / self.response_scale
        self.response = self.working_response = np.where(self.train_mask, response, 0).astype(np.float32)
        self.state = DescentState.from_training_mask(
            self.train_mask, subproblem.l1, subproblem.l2, subproblem.tolerance, is_uniform=not fit.trait.is_binary
        )
        self.residuals = self.state.residuals[: len(response)]
        self.sample_weights = self.state.sample_weights[: len(response)]
        self.residuals[:] = self.working_response
        # `subtract_initial_score` subtracts Z w later, once the genotypes are read.
        subtract_covariate_effects(self.residuals, covariates, self.coefficients)
        self.sweep_count = 0
        self.is_verification = False
        self.has_converged = False  # or nearly, in a verification. The next sweep is then a full one
        self.is_finished = subproblem.max_sweeps <= 0
        # The objective, link, weights and coefficients of the last Newton iteration.
        self._previous_iterate: tuple[float, np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def link(self) -> np.ndarray:
        """The linear predictor X b + Z w, float64 (samples,)."""
        return np.subtract(self.working_response, self.residuals, dtype=float)

    def _compute_whitening(self) -> np.ndarray:
        """Return W (rank, columns) such that W'W is the pseudo-inverse of X'VX for the current sample weights."""
        covariates = self.covariates[:, : len(self.residuals)].T
        return np.ascontiguousarray(compute_whitening_matrix(compute_gram_matrix(covariates, self.sample_weights)))

    def _compute_logistic_objective(self, link: np.ndarray) -> float:
        loss = compute_logistic_loss(link, self.response, self.train_mask) / self.training_count
        weights = self.weights[self.working_indices]
        return loss + self.subproblem.l1 * np.abs(weights).sum() + self.subproblem.l2 * weights @ weights / 2

    def _update_quadratic_approximation(self) -> None:
        """Expand the logistic loss at the current weights, halving the last step while it increases the objective."""
        link = self.link
        objective = self._compute_logistic_objective(link)
        if self._previous_iterate:  # Newton's step can overshoot
            previous_objective, previous_link, previous_weights, previous_coefficients = self._previous_iterate
            while objective > previous_objective + 1e-6:
                link = (link + previous_link) / 2
                self.coefficients = (self.coefficients + previous_coefficients) / 2
                self.weights[self.working_indices] = (self.weights[self.working_indices] + previous_weights) / 2
                objective = self._compute_logistic_objective(link)
        self._previous_iterate = (
            objective,
            link.astype(np.float32),
            self.weights[self.working_indices],
            self.coefficients,
        )
        mean = apply_inverse_link(link, binary=True)
        residual = (self.response - mean) * self.train_mask
        variance = np.maximum(mean * (1 - mean), np.abs(residual) / _MAX_WORKING_ERROR + 1e-9)
        self.working_response = (link + residual / variance).astype(np.float32)
        self.residuals[:] = self.working_response - link
        self.sample_weights[:] = variance * self.train_mask / self.training_count
        self.variants.curvatures[:] = np.nan
        self.whitening = self._compute_whitening()

    def _refit_covariates(self) -> float:
        """Solve for the covariates' coefficients. Return the size of their gradient before the update.

        The size is the norm in an orthonormal basis, which does not depend on how the covariates are coded. For the
        logistic loss it is the largest element, since that norm falls slowly for a category without cases.
        """
        gradient = compute_covariate_gradient(self.residuals, self.sample_weights, self.covariates)
        whitened_gradient = self.whitening @ gradient
        change = whitened_gradient @ self.whitening
        subtract_covariate_effects(self.residuals, self.covariates, change)
        self.coefficients = self.coefficients + change
        return float(np.abs(gradient).max() if self.fit.trait.is_binary else np.linalg.norm(whitened_gradient))

    def begin_sweep(self, is_full_sweep: bool) -> None:
        self.is_verification = self.subproblem.needs_verification and self.has_converged
        self.is_full_sweep = is_full_sweep
        self.max_violation = 0.0
        if is_full_sweep and self.fit.trait.is_binary:
            self._update_quadratic_approximation()
            self.max_violation = self._refit_covariates()
        elif not self.sweep_count:
            whitening = self.subproblem.whitening
            self.whitening = self._compute_whitening() if whitening is None else whitening
            self._refit_covariates()
        rank = self.variants.loadings.shape[1]
        self._projection = CovariateProjection(self.covariates, self.whitening[:rank].copy(), np.zeros(rank))
        is_nonzero = self.weights != 0
        required_mask = is_nonzero | (self.variants.violations > 0)
        if is_full_sweep:
            self.sweep_mask = required_mask
        elif self._relative_violation <= _MAX_VIOLATION_TO_ADMIT:
            self.sweep_mask = required_mask & self._candidate_mask
        else:
            self.sweep_mask = is_nonzero
        self._is_complete_sweep = is_full_sweep or (
            not self.fit.trait.is_binary and np.array_equal(self.sweep_mask, required_mask)
        )

    def find_candidates(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return, for the variants at `indices`, whether the current full sweep has left them as candidates."""
        is_near_penalty = self.variants.violations[indices] > -_CANDIDATE_MARGIN * self.subproblem.l1
        return (self.weights[indices] != 0) | (self.sweep_mask[indices] & is_near_penalty)

    def subtract_initial_score(self, chunks: Sequence[RowChunk]) -> None:
        """Subtract Z w from the residuals, for the initial weights of the variants in `chunks`."""
        is_nonzero = self.weights != 0
        with open_thread_group(len(self.residuals), SAMPLES_PER_TILE) as thread_group:
            for chunk in chunks:
                thread_group.run_on_threads(
                    self._subtract_on_thread, thread_group, chunk, chunk.find_indices(is_nonzero)
                )

    def _subtract_on_thread(
        self, thread_index: int, _: slice, thread_group: ThreadGroup, chunk: RowChunk, indices: np.ndarray
    ) -> None:
        subtract_product(
            self.state,
            chunk.rows,
            chunk.scaling,
            chunk.slots[indices],
            self.weights[indices],
            thread_index,
            len(thread_group),
        )

    def sweep_chunks(self, chunks: Sequence[RowChunk]) -> None:
        """Update each weight in `chunks` that is in `sweep_mask`."""
        with open_thread_group(len(self.residuals), SAMPLES_PER_TILE) as thread_group:
            for chunk in chunks:
                send_heartbeat()
                violation, *_ = thread_group.run_on_threads(self._descend_on_thread, thread_group, chunk)
                self.max_violation = max(self.max_violation, violation)

    def _descend_on_thread(self, thread_index: int, _: slice, thread_group: ThreadGroup, chunk: RowChunk) -> float:
        update_threshold = self.state.tolerance * (1 if self.is_verification else _NEGLIGIBLE_VIOLATION)
        return run_coordinate_descent(
            self.state,
            self.variants,
            self._projection,
            self.sweep_mask,
            update_threshold,
            *chunk,
            thread_group.barrier,
            thread_index,
            len(thread_group),
        )

    def end_sweep(self) -> None:
        if self.is_full_sweep:
            self._candidate_mask = self.find_candidates(slice(None))
        refit_drift = _COVARIATE_CORRELATION * self._refit_covariates()
        self.variants.violations[:] += _DRIFT_PER_SWEEP * self.max_violation + refit_drift
        has_loadings = self.variants.loadings.shape[1] > 0  # then the violations already allow for the refit
        max_violation = self.max_violation if has_loadings else max(self.max_violation, refit_drift)
        self.sweep_count += 1
        self._relative_violation = relative_violation = max_violation / self.subproblem.tolerance
        self.has_converged = relative_violation <= (_MAX_VIOLATION_TO_VERIFY_AGAIN if self.is_verification else 1)
        is_last_sweep = self.is_verification if self.subproblem.needs_verification else self._is_complete_sweep
        self.is_finished = (is_last_sweep and relative_violation <= 1) or self.sweep_count >= self.subproblem.max_sweeps

    def build_solution(self) -> LassoSolution:
        link = self.link
        weights = self.weights[self.working_indices]
        is_binary = self.fit.trait.is_binary
        errors = self.response - apply_inverse_link(link, binary=True) if is_binary else self.residuals
        residual = as_float32(errors * self.train_mask / self.training_count)
        nonzero_count = int(np.count_nonzero(weights))
        subtract_covariate_effects(link, self.covariates, self.coefficients)
        score = self.fit.summarize_score(link * (self.response_scale if nonzero_count else 0.0), nonzero_count)
        score = score._replace(held_out=score.held_out.astype(np.float32))
        return LassoSolution(
            weights,
            self.variants.curvatures[self.working_indices],
            self.variants.loadings[self.working_indices],
            self.coefficients,
            self.response_scale,
            residual,
            score,
            self.sweep_count,
            float(np.square(residual, dtype=float).sum()),
            None if is_binary else self.whitening,
        )


def _compute_union(masks: Iterable[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.logical_or, masks)


def _converge_candidates(
    descents: Sequence[_CoordinateDescent], working_set: WorkingSet, thread_pool: TaskThreadPool, *seed: int
) -> None:
    """Run a full sweep, then sweep each fit's candidates until they converge.

    The fits sweep in lockstep, so that if the working sets exceed a cache only the first sweep has to read them.
    """
    for sweep_index in itertools.count():
        is_full_sweep = sweep_index == 0
        thread_pool.map(methodcaller("begin_sweep", is_full_sweep), descents)
        sweep_mask = _compute_union(descent.sweep_mask for descent in descents)
        cache = working_set if is_full_sweep and isinstance(working_set, WorkingSetCache) else None
        if cache:
            cache.clear_cache()
        is_candidate = np.zeros(len(working_set.variants), bool)
        for chunks in working_set.iterate_chunks(sweep_mask, (*seed, sweep_index)):
            thread_pool.map(methodcaller("sweep_chunks", chunks), descents)
            if cache:
                indices = np.concatenate([chunk.find_indices(sweep_mask) for chunk in chunks])
                is_candidate[indices] = _compute_union(descent.find_candidates(indices) for descent in descents)
                cache.cache_rows(chunks, is_candidate)
        thread_pool.map(_CoordinateDescent.end_sweep, descents)
        descents = [descent for descent in descents if not (descent.has_converged or descent.is_finished)]
        if not descents:
            return


def _solve_in_lockstep(
    descents: Sequence[_CoordinateDescent], working_set: WorkingSet, thread_pool: TaskThreadPool, seed: int
) -> None:
    """Run `descents`, which are all on the variants of `working_set`, until each is finished."""
    for chunks in working_set.iterate_chunks(_compute_union(descent.weights != 0 for descent in descents)):
        thread_pool.map(methodcaller("subtract_initial_score", chunks), descents)
    for iteration in itertools.count():
        unfinished = [descent for descent in descents if not descent.is_finished]
        if not unfinished:
            return
        _converge_candidates(unfinished, working_set, thread_pool, seed, iteration)


def _solve_batch(
    subproblems: Sequence[LassoSubproblem], problem: LassoProblem, thread_pool: TaskThreadPool, cache_bytes: float
) -> list[LassoSolution]:
    """Solve independent `subproblems` that share each read of the genotypes, cached in up to `cache_bytes`."""
    batch_variants = np.flatnonzero(np.bincount(np.concatenate([subproblem.working_set for subproblem in subproblems])))
    covariates = problem.covariates
    working_set = load_resident_working_set(problem.stripes, batch_variants) or WorkingSetCache(
        problem.stripes, batch_variants, cache_bytes, thread_pool
    )

    def create_descent(index: int, variants: np.ndarray) -> _CoordinateDescent:
        fit_index = subproblems[index].fit_index
        return _CoordinateDescent(subproblems[index], problem.fits[fit_index], variants, covariates[fit_index])

    def solve_independently(index: int) -> LassoSolution:
        variants = subproblems[index].working_set
        descent = create_descent(index, variants)
        _solve_in_lockstep(
            [descent], working_set.select_variants(variants), TaskThreadPool(parallel=False), problem.seed
        )
        return descent.build_solution()

    if not isinstance(working_set, WorkingSetCache) or working_set.is_complete:
        return thread_pool.map(solve_independently, range(len(subproblems)))
    descents = thread_pool.map(lambda index: create_descent(index, batch_variants), range(len(subproblems)))
    _solve_in_lockstep(descents, working_set, thread_pool, problem.seed)
    return thread_pool.map(_CoordinateDescent.build_solution, descents)


def solve_subproblems(
    subproblems: Sequence[LassoSubproblem], problem: LassoProblem, bytes_per_thread: float
) -> list[LassoSolution]:
    """Solve the `subproblems` of one task, in batches whose vectors take at most half of its memory.

    The remainder caches working sets. Only the task knows its memory: a worker divides its threads among its tasks.
    """
    bytes_per_variant = 19 + 4 * max(subproblem.loadings.shape[1] for subproblem in subproblems)
    bytes_per_fit = 24 * problem.stripes.n_samples + bytes_per_variant * len(problem.stripes.variant_indices)
    solutions = []
    calls_per_sweep = problem.stripes.n_samples * (100 + max(len(subproblem.working_set) for subproblem in subproblems))
    thread_pool = TaskThreadPool(parallel=calls_per_sweep > _MIN_PARALLEL_CALLS)
    available_bytes = bytes_per_thread * len(thread_pool)
    max_batch_size = max(1, int(available_bytes / 2 // bytes_per_fit))
    for batch_slice in split_range(len(subproblems), -(-len(subproblems) // max_batch_size)):
        batch = subproblems[batch_slice]
        solutions += _solve_batch(batch, problem, thread_pool, available_bytes - bytes_per_fit * len(batch))
    return solutions
