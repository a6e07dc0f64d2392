"""Ridge regression on all variants or the top ones of a GWAS, with the penalty tuned on inner folds."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ooc.engine.events import track_stage
from ooc.genotypes.view import Genotypes
from ooc.options.declare import ListParser, NumberParser, declare_option, option_group
from ooc.predictors.blup.problems import (
    BlupProblem,
    BlupSolution,
    build_blup_problems,
    compute_scores,
    estimate_output_size,
)
from ooc.predictors.constant_variants import find_constant_variants
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.prefilter import RANKING_BYTES, PrefilteredPredictor, VariantPrefilter
from ooc.predictors.protocol import Fit, FitBatch, TuningStep
from ooc.predictors.variant_weights import VariantWeights
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import TOLERANCE
from ooc.stats.mixed_model.solver import (
    LanczosSolver,
    SolverTask,
    estimate_problem_bytes,
    estimate_work_bytes,
    plan_batches,
    solve_column,
)

# ve / vg, which is n lambda / m: from h2 = 0.001 to 0.99, whatever the size of the cohort.
SHRINKAGES = tuple(float(f"{value:.3g}") for value in np.geomspace(1000, 0.01, 31))
# Stronger shrinkage takes few steps and may fit only population structure, so the path is never stopped there.
_EARLY_STOPPING_SHRINKAGE = 4
_PENALTIES_PER_RESTART = 6
_SHRINKAGE = "shrinkage"


class _GridPoint(NamedTuple):
    key: str  # the setting's name: "lambda" or _SHRINKAGE
    value: float
    path: Hashable


def _compute_weights(
    solutions: Mapping[Fit, BlupSolution], genotypes: Genotypes, indices: np.ndarray, variant_count: int, fit: Fit
) -> VariantWeights:
    """Return weights for `variant_count` variants, of which `genotypes` holds those at `indices`."""
    weights = np.zeros(variant_count)
    weights[indices] = solutions[fit].compute_weights(genotypes)
    return VariantWeights(weights)


@option_group
class Ridge(PrefilteredPredictor):
    """Minimises |y - X b - Z w|^2 / 2n + lambda |w|^2 / 2. One Krylov space serves all of a fit's penalties."""

    description: ClassVar[str] = "Ridge regression"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=15, product_count=30, step_count=15)
    is_iterative: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 1

    penalties: Sequence[float] = declare_option(
        (),
        "values of lambda, as in glmnet (default: a path to suit each fit)",
        ListParser(NumberParser(1e-9, 1e12), max_length=250),
    )

    def _build_grid(self, path: Hashable) -> list[_GridPoint]:
        """Return the penalties from strongest to weakest. Those where validation may stop early belong to `path`."""
        if self.penalties:
            return [_GridPoint("lambda", value, None) for value in sorted(self.penalties, reverse=True)]
        return [
            _GridPoint(_SHRINKAGE, value, path if value < _EARLY_STOPPING_SHRINKAGE else None) for value in SHRINKAGES
        ]

    def _get_bytes_per_fit(self, sample_count: int, variant_count: int, output_size: int) -> float:
        ranking_bytes = RANKING_BYTES * variant_count if self.top else 0
        return ranking_bytes + estimate_problem_bytes(sample_count, output_size)

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        output_size = estimate_output_size(size)
        return MinimumMemory(
            work_bytes=estimate_work_bytes(size.sample_count, output_size, probe_count=0),
            batch_bytes=size.fit_count * self._get_bytes_per_fit(size.sample_count, size.variant_count, output_size),
        )

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        genotypes = batch.genotypes
        full_operator = RelationshipOperator.from_column_count(genotypes, len(batch.fits))
        output_size = max(len(fit.test_indices) or genotypes.n_samples for fit in batch.fits)
        for sub_batch in batch.split_by_memory(
            self._get_bytes_per_fit(genotypes.n_samples, genotypes.n_variants, output_size)
        ):
            constant_variants = find_constant_variants(genotypes, sub_batch.fits)
            keep_solutions = {fit for fit, indices in constant_variants.items() if len(indices)}
            problems = dict(
                zip(
                    sub_batch.fits,
                    build_blup_problems(sub_batch.fits, "ridge", keep_solutions=keep_solutions),
                    strict=True,
                )
            )
            for prefilter in self.iterate_prefilters(sub_batch):
                with track_stage("Ridge" + (f" on {prefilter.top_count:,} variants" if prefilter.top_count else "")):
                    yield from self._iterate_path(sub_batch, problems, constant_variants, prefilter, full_operator)

    def _iterate_path(
        self,
        batch: FitBatch,
        problems: Mapping[Fit, BlupProblem],
        constant_variants: Mapping[Fit, np.ndarray],
        prefilter: VariantPrefilter,
        full_operator: RelationshipOperator,
    ) -> Iterator[TuningStep]:
        """Yield a step for each penalty, on the variants of `prefilter`.

        If the columns of all fits do not fit in memory together, each group of fits rebuilds its Krylov spaces for
        every _PENALTIES_PER_RESTART penalties.
        """
        fits = batch.fits
        variant_indices = prefilter.get_union_indices(batch.fits)
        relationships = (
            full_operator
            if prefilter.ranks is None
            else RelationshipOperator(full_operator.genotypes.select(variants=variant_indices))
        )
        allowed_masks = {
            fit: None if prefilter.ranks is None else prefilter.get_allowed_mask(fit)[variant_indices] for fit in fits
        }
        variant_count = prefilter.top_count or len(variant_indices)
        step_counts = dict.fromkeys(fits, 1)
        groups, basis_size = plan_batches(relationships, [problems[fit] for fit in fits], [0] * len(fits))

        def create_solver(fit_indices: list[int]) -> LanczosSolver:
            return LanczosSolver(
                relationships,
                basis_size,
                "Ridge",
                [(index, problems[fits[index]], allowed_masks[fits[index]]) for index in fit_indices],
            )

        def solve_penalties(
            solver: LanczosSolver, index: int, points: Sequence[_GridPoint]
        ) -> SolverTask[list[BlupSolution]]:
            fit = fits[index]
            solutions = []
            constant_indices = constant_variants[fit][prefilter.get_allowed_mask(fit)[constant_variants[fit]]]
            constant_indices = np.searchsorted(variant_indices, constant_indices)
            column = solver.start_response_column(index, problems[fit], allowed_masks[fit])
            for key, value, _ in points:
                if key == _SHRINKAGE:
                    variance_ratio = 1 / value
                else:
                    variance_ratio = variant_count / (value * problems[fit].subspace.sample_mask.sum())
                output, step_counts[fit], _ = yield from solve_column(
                    column, variance_ratio, TOLERANCE, step_counts[fit]
                )
                solutions.append(
                    BlupSolution(
                        problems[fit], output, variance_ratio, variant_count, constant_indices, allowed_masks[fit]
                    )
                )
            return solutions

        grid = self._build_grid(("ridge", prefilter.top_count))
        persistent_solver = create_solver(groups[0]) if len(groups) == 1 else None
        stride = 1 if len(groups) == 1 else _PENALTIES_PER_RESTART
        for grid_start in range(0, len(grid), stride):
            points = grid[grid_start : grid_start + stride]
            solutions_by_fit = dict[Fit, list[BlupSolution]]()
            for fit_indices in groups:
                active_indices = [index for index in fit_indices if batch.is_path_active(fits[index], points[0].path)]
                if active_indices:
                    solver = persistent_solver or create_solver(fit_indices)
                    results = solver.run_tasks([solve_penalties(solver, index, points) for index in active_indices])
                    solutions_by_fit.update(zip((fits[index] for index in active_indices), results, strict=True))
                    del solver
            for index, (key, value, path) in enumerate(points):
                solutions = {fit: solutions_by_fit[fit][index] for fit in batch.get_active_fits(path)}
                if not solutions:
                    return
                scores = compute_scores(relationships.genotypes, solutions)
                get_weights = functools.partial(
                    _compute_weights, solutions, relationships.genotypes, variant_indices, prefilter.variant_count
                )
                yield TuningStep(prefilter.setting | {key: value}, scores, get_weights, path)
