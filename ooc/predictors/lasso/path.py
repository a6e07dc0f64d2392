"""Advance many elastic-net fits along their penalty paths: screen, solve, and check optimality on all variants."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ooc.backends.partition import split_range
from ooc.engine.driver_threads import map_on_driver
from ooc.genotypes.view import Genotypes
from ooc.predictors.lasso.solver import LassoProblem, LassoSolution, LassoSubproblem, solve_subproblems
from ooc.predictors.prefilter import VariantPrefilter
from ooc.predictors.protocol import Fit, FitBatch, FitScore

_MIN_GRADIENT = 1e-6  # gradients that float32 sums cannot be trusted to resolve
_LAMBDA_MAX_BITS = 12
_MAX_SWEEPS_WITHOUT_LOADINGS = 15  # they cost a product per variant and covariate, which most fits do not recover
_TOLERANCE_MARGIN = 0.98  # of a subproblem, since the optimality check rounds its gradients differently


def _round_up(penalty: float) -> float:
    """Round `penalty` up to _LAMBDA_MAX_BITS significant bits.

    BLAS rounds a column of a product differently for each number of columns, which depends on the other fits.
    """
    mantissa, exponent = math.frexp(penalty)
    return math.ldexp(math.ceil(math.ldexp(mantissa, _LAMBDA_MAX_BITS)), exponent - _LAMBDA_MAX_BITS)


class PathPoint(NamedTuple):
    """One fit's solution at one penalty. Penalties are lambda x alpha; weights are for a response of variance 1."""

    fit_index: int
    alpha: float
    max_penalty: float  # the penalty from which all weights are 0
    penalty: float
    working_set: np.ndarray  # indices of the variants to optimise at the next penalty
    weights: np.ndarray  # on the working set
    slopes: np.ndarray  # of the weights against the penalty, over the last step
    curvatures: np.ndarray  # of the loss in each weight, or NaN if unknown
    loadings: np.ndarray  # as in `LassoSubproblem`. They gain columns after a failed check or a slow subproblem
    coefficients: np.ndarray  # of the covariates
    whitening: np.ndarray | None  # as in `LassoSolution`
    response_scale: float
    score: FitScore
    sweep_count: int  # at this penalty
    violation: float  # of optimality: the maximum over all variants, as a multiple of the tolerance
    residual_sum_of_squares: float  # of the training residuals
    null_sum_of_squares: float  # the same with the covariates alone
    training_count: int  # samples
    has_failed_check: bool = False  # at any penalty so far. Later subproblems then end with a verification

    @property
    def is_saturated(self) -> bool:
        """Whether the fit nearly interpolates. A small residual is not enough: a few huge effects also give one."""
        weights_per_sample = self.score.variant_count / self.training_count
        # The lasso's weights are its degrees of freedom, so here its test error is some 100 times its training error.
        max_fraction = 0.01 if self.alpha == 1 and weights_per_sample >= 0.9 else 0.001
        return weights_per_sample >= 0.5 and self.residual_sum_of_squares < max_fraction * self.null_sum_of_squares

    def scatter_weights(self, variant_count: int) -> np.ndarray:
        """Return the weights of all `variant_count` variants."""
        dense = np.zeros(variant_count)
        dense[self.working_set] = self.weights
        return dense


@dataclass(frozen=True)
class PathSolver:
    """Moves the fits of `batch` from penalty to penalty, sharing each pass over the genotypes."""

    batch: FitBatch
    prefilter: VariantPrefilter
    constant_variants: Mapping[Fit, np.ndarray]  # indices of those that a fit must not use
    compute_target_penalty: Callable[[PathPoint, float], float]  # of a point, for a value of the grid
    penalty_ratio: float  # the minimum ratio of a penalty to the previous one
    tolerance: float
    max_sweeps: int
    # By fit index and alpha: the progress of a path beyond the point that `advance_paths` last returned for it.
    _lookahead_points: dict[tuple[int, float], PathPoint] = field(default_factory=dict)

    @cached_property
    def _candidates(self) -> tuple[np.ndarray, Genotypes]:
        """The indices and the genotypes of the variants that any fit may use."""
        indices = self.prefilter.get_union_indices(self.batch.fits)
        genotypes = self.batch.genotypes
        return indices, genotypes if len(indices) == genotypes.n_variants else genotypes.select(variants=indices)

    @cached_property
    def _problem(self) -> LassoProblem:
        return LassoProblem(self.batch.genotypes.stripes, self.batch.fits, self.batch.seed)

    @cached_property
    def _sample_counts(self) -> list[int]:
        """For each fit, the number of samples that have its trait."""
        return [int(fit.trait.is_observed.sum()) for fit in self.batch.fits]

    def _solve_subproblems(self, subproblems: Sequence[LassoSubproblem]) -> list[LassoSolution]:
        """Solve in one task per worker, so that its threads read and store the working sets once."""
        stripes = self.batch.genotypes.stripes
        fits = self.batch.fits
        with self.batch.genotypes.use_engine() as engine:
            temporary_bytes = stripes.n_samples * (24 * max(len(fit.covariate_indices) for fit in fits) + 48)
            available_bytes = engine.budget.work_bytes - 8 * stripes.n_samples * len(subproblems)
            bytes_per_thread = available_bytes / engine.budget.thread_count - temporary_bytes
            groups = [subproblems[task_slice] for task_slice in split_range(len(subproblems), engine.worker_count)]
            task_results = engine.map(solve_subproblems, groups, self._problem, bytes_per_thread)
        return [solution for solutions in task_results for solution in solutions]

    def _map_solutions[T](
        self, function: Callable[[int, LassoSolution, np.ndarray], T], subproblems: Sequence[LassoSubproblem]
    ) -> list[T]:
        """Solve the `subproblems`, and return function(index, solution, gradient) for each, from a shared pass.

        Here `gradient` is Z' residual (variants,), the negative gradient of the loss. It is 0 for the variants that
        the fit may not use.
        """
        solutions = self._solve_subproblems(subproblems)
        genotypes = self.batch.genotypes
        candidate_indices, candidates = self._candidates

        def apply_function(item: tuple[int, np.ndarray]) -> T:
            index, gradient = item
            fit = self.batch.fits[subproblems[index].fit_index]
            if self.prefilter.ranks is not None:
                candidate_gradient = gradient
                gradient = np.zeros(genotypes.n_variants)
                gradient[candidate_indices] = candidate_gradient
                gradient *= self.prefilter.get_allowed_mask(fit)
            gradient[self.constant_variants[fit]] = 0
            return function(index, solutions[index], gradient)

        def process_batch(indices: range) -> list[T]:
            products = candidates.correlate(np.stack([solutions[index].residual for index in indices]).T, "F")
            return map_on_driver(apply_function, list(zip(indices, products.T, strict=True)), genotypes.n_variants)

        bytes_per_fit = 16 * candidates.n_samples + 32 * len(candidate_indices)
        batch_slices = genotypes.get_memory_budget().split_into_batches(
            len(subproblems), bytes_per_fit, genotypes.get_column_width()
        )
        return [result for indices in batch_slices for result in process_batch(range(indices.start, indices.stop))]

    def _screen_variants(self, gradient: np.ndarray, penalty: float) -> np.ndarray:
        """Return the mask of the variants that the strong rule keeps for the penalty after `penalty`.

        The rule assumes that a gradient changes no faster than the penalty. The optimality check catches exceptions.
        """
        return np.abs(gradient) > max((2 * self.penalty_ratio - 1) * penalty, _MIN_GRADIENT)

    def start_paths(self, alphas: Sequence[float]) -> list[PathPoint]:
        """Return the point at lambda max, with the covariates alone, for each fit and each of the `alphas`."""
        subproblems = [
            LassoSubproblem(
                fit_index,
                l1=0.0,
                l2=0.0,
                working_set=np.empty(0, np.int32),
                weights=np.empty(0),
                curvatures=np.empty(0),
                loadings=np.empty((0, 0)),
                coefficients=np.zeros(len(fit.covariate_indices)),
                tolerance=_MIN_GRADIENT,
                max_sweeps=200,
            )
            for fit_index, fit in enumerate(self.batch.fits)
        ]

        def create_points(fit_index: int, solution: LassoSolution, gradient: np.ndarray) -> list[PathPoint]:
            max_penalty = max(_round_up(np.abs(gradient).max()), _MIN_GRADIENT)
            working_set = np.flatnonzero(self._screen_variants(gradient, max_penalty)).astype(np.int32)
            zeros = np.zeros(len(working_set), np.float32)
            sum_of_squares = solution.residual_sum_of_squares
            training_count = int(self.batch.fits[fit_index].train_mask.sum())
            return [
                PathPoint(
                    fit_index,
                    alpha,
                    max_penalty,
                    penalty=max_penalty,
                    working_set=working_set,
                    weights=zeros,
                    slopes=zeros,
                    curvatures=np.full_like(zeros, np.nan),
                    loadings=np.empty((len(working_set), 0), np.float32),
                    coefficients=solution.coefficients,
                    whitening=solution.whitening,
                    response_scale=solution.response_scale,
                    score=solution.score,
                    sweep_count=0,
                    violation=0.0,
                    residual_sum_of_squares=sum_of_squares,
                    null_sum_of_squares=sum_of_squares,
                    training_count=training_count,
                )
                for alpha in alphas
            ]

        return [point for points in self._map_solutions(create_points, subproblems) for point in points]

    def _build_subproblem(self, point: PathPoint, penalty: float) -> LassoSubproblem:
        """Build the subproblem at `penalty`, warm-started by linear extrapolation from `point`, clipped at 0."""
        initial_weights = point.weights + point.slopes * (penalty - point.penalty)
        initial_weights[initial_weights * point.weights <= 0] = 0
        remaining_sweeps = self.max_sweeps - (point.sweep_count if penalty == point.penalty else 0)
        l2 = penalty * (1 - point.alpha) / point.alpha
        tolerance = _TOLERANCE_MARGIN * self._compute_tolerance(point, penalty)
        return LassoSubproblem(
            point.fit_index,
            penalty,
            l2,
            point.working_set,
            initial_weights,
            point.curvatures,
            point.loadings,
            point.coefficients,
            tolerance,
            remaining_sweeps,
            point.whitening,
            point.has_failed_check,
        )

    def _compute_tolerance(self, point: PathPoint, penalty: float) -> float:
        """Return the allowed violation: a fraction of `penalty`, or of a gradient's sampling error if that is less."""
        return max(self.tolerance * min(penalty, self._sample_counts[point.fit_index] ** -0.5), _MIN_GRADIENT)

    def _update_point(
        self, point: PathPoint, subproblem: LassoSubproblem, solution: LassoSolution, gradient: np.ndarray
    ) -> PathPoint:
        """Return `point` moved to `solution`, with its optimality violation and the next working set."""
        is_active = solution.weights != 0
        active_set = subproblem.working_set[is_active]
        active_weights = solution.weights[is_active]
        is_working = self._screen_variants(gradient, subproblem.l1)
        is_working[active_set] = True
        working_set = np.flatnonzero(is_working).astype(np.int32)
        active_indices = np.searchsorted(working_set, active_set)
        violations = np.abs(gradient[working_set]) - subproblem.l1  # no other variant has a violation
        violations[active_indices] = np.abs(
            gradient[active_set] - subproblem.l2 * active_weights - subproblem.l1 * np.sign(active_weights)
        )
        violation = violations.max(initial=0) / self._compute_tolerance(point, subproblem.l1)
        penalty_change = subproblem.l1 - point.penalty
        previous_slopes = (solution.weights - point.weights) / penalty_change if penalty_change else point.slopes
        weights, slopes = np.zeros((2, len(working_set)), np.float32)
        weights[active_indices] = active_weights
        slopes[active_indices] = previous_slopes[is_active]
        curvatures = np.full_like(weights, np.nan)
        has_failed_check = point.has_failed_check or bool(violation > 1)
        rank = point.loadings.shape[1]
        if point.whitening is not None and (has_failed_check or solution.sweep_count > _MAX_SWEEPS_WITHOUT_LOADINGS):
            rank = len(point.whitening)
        loadings = np.zeros((len(working_set), rank), np.float32)
        if rank == solution.loadings.shape[1]:  # otherwise the curvatures change too
            is_kept = is_working[subproblem.working_set] & ~np.isnan(solution.curvatures)
            kept_indices = np.searchsorted(working_set, subproblem.working_set[is_kept])
            curvatures[kept_indices] = solution.curvatures[is_kept]
            loadings[kept_indices] = solution.loadings[is_kept]
        return point._replace(
            penalty=subproblem.l1,
            working_set=working_set,
            weights=weights,
            slopes=slopes,
            curvatures=curvatures,
            loadings=loadings,
            coefficients=solution.coefficients,
            score=solution.score,
            residual_sum_of_squares=solution.residual_sum_of_squares,
            sweep_count=solution.sweep_count + (0 if penalty_change else point.sweep_count),
            violation=violation,
            has_failed_check=has_failed_check,
        )

    def _choose_next_penalty(self, point: PathPoint, target: float) -> float | None:
        """Return the penalty to solve next, or None once `point` is solved at `target`.

        A distant target is reached in several steps, which keeps the working set small.
        """
        if point.penalty > target and point.max_penalty > _MIN_GRADIENT:
            if target > 0.999 * self.penalty_ratio * point.penalty:
                return target
            return float(self.penalty_ratio * point.penalty)
        return point.penalty if point.violation > 1 and point.sweep_count < self.max_sweeps else None

    def _advance_once(self, points: Sequence[PathPoint], penalties: Sequence[float]) -> list[PathPoint]:
        """Return each of the `points` after one subproblem at its value in `penalties`, and one optimality check."""
        subproblems = list(map(self._build_subproblem, points, penalties, strict=True))
        return self._map_solutions(
            lambda index, solution, gradient: self._update_point(points[index], subproblems[index], solution, gradient),
            subproblems,
        )

    def _choose_round_size(self, required_count: int) -> int:
        """Return the number of subproblems to solve at once, so that no column of a pass and no thread is idle."""
        width = self.batch.genotypes.get_column_width()
        with self.batch.genotypes.use_engine() as engine:
            unit = width * math.ceil(engine.slot_count / width)
        return max(unit, required_count - required_count % unit)

    def advance_paths(
        self, points: Sequence[PathPoint], grid_value: float, next_grid_value: float | None
    ) -> list[PathPoint]:
        """Return each of the `points` solved at its penalty for `grid_value`.

        Spare columns of a round go to finished paths, which start on `next_grid_value`. That changes when a subproblem
        is solved, but not its result.
        """
        targets = [self.compute_target_penalty(point, grid_value) for point in points]
        points = [self._lookahead_points.get((point.fit_index, point.alpha), point) for point in points]
        self._lookahead_points.clear()
        while True:
            required = {}
            optional = {}
            for index, (point, target) in enumerate(zip(points, targets, strict=True)):
                if penalty := self._choose_next_penalty(point, target):
                    required[index] = point, penalty
                elif next_grid_value is not None:
                    next_target = self.compute_target_penalty(point, next_grid_value)
                    next_point = self._lookahead_points.get((point.fit_index, point.alpha), point)
                    if penalty := self._choose_next_penalty(next_point, next_target):
                        optional[index] = next_point, penalty
            if not required:
                return points
            indices = [*required, *optional][: self._choose_round_size(len(required))]
            scheduled = required | optional
            results = self._advance_once(*zip(*(scheduled[index] for index in indices), strict=True))
            for index, result in zip(indices, results, strict=True):
                if index in required:
                    points[index] = result
                else:
                    self._lookahead_points[result.fit_index, result.alpha] = result
