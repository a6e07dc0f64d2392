"""The lasso and the elastic net, with glmnet's objective:

    loss(y, X b + Z w) / n + lambda (alpha |w|_1 + (1 - alpha) |w|^2 / 2)

The loss is half the squared error of the trait at variance 1 or, for a binary trait, minus the logistic likelihood.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.engine.events import track_stage
from ooc.options.declare import IntegerParser, ListParser, NumberParser, declare_option, option_group
from ooc.predictors.constant_variants import find_constant_variants
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.lasso.path import PathPoint, PathSolver
from ooc.predictors.prefilter import RANKING_BYTES, PrefilteredPredictor, VariantPrefilter
from ooc.predictors.protocol import Fit, FitBatch, TuningStep
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)
_MIN_BYTES_PER_SAMPLE = 400  # one fit in a task, and the residuals and scores of 20


def _get_weights(points: Mapping[Fit, PathPoint], variant_count: int, fit: Fit) -> VariantWeights:
    return VariantWeights(points[fit].scatter_weights(variant_count) * points[fit].response_scale)


@option_group
class Lasso(PrefilteredPredictor):
    """A path of penalties for each fit, descending from its lambda max until validation stops the path."""

    penalties: Sequence[float] = declare_option(
        (),
        "values of lambda to try, in place of a path from lambda max",
        ListParser(NumberParser(1e-6, 1e6), max_length=250),
    )
    per_decade: int = declare_option(15, "penalties on the path for each factor of 10", IntegerParser(5))
    smallest: float = declare_option(0.001, "where the path ends, as a fraction of lambda max", NumberParser(1e-6, 1))
    tolerance: float = declare_option(
        0.02,
        "largest violation of optimality, as a fraction of the penalty at most",
        NumberParser(0, 1, inclusive=False),
    )
    max_sweeps: int = declare_option(2000, "maximum sweeps over the working set at one penalty", IntegerParser(1))

    description: ClassVar[str] = "LASSO"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=15, product_count=30, step_count=30)
    is_iterative: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 2

    @property
    def mixing_values(self) -> Sequence[float]:
        return (1.0,)

    @property
    def is_calibrated(self) -> bool:
        return len(self.penalties) == len(self.mixing_values) == 1 and not self.top

    def _get_bytes_per_fit(self, sample_count: int, variant_count: int) -> int:
        path_bytes = 32 * sample_count + 32 * variant_count
        return len(self.mixing_values) * path_bytes + RANKING_BYTES * variant_count

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        return MinimumMemory(
            work_bytes=_MIN_BYTES_PER_SAMPLE * size.sample_count,
            batch_bytes=size.fit_count * self._get_bytes_per_fit(size.sample_count, size.variant_count),
        )

    @property
    def _name(self) -> str:
        return type(self).__name__.lower()

    def _build_grid(self) -> Sequence[float]:
        """Return the descending values of lambda if `penalties` is set, or else of lambda / lambda max."""
        if self.penalties:
            return sorted(self.penalties, reverse=True)
        step_count = int(1e-9 - self.per_decade * np.log10(self.smallest))
        return [10 ** (-step / self.per_decade) for step in range(step_count + 1)]

    def _compute_target_penalty(self, point: PathPoint, grid_value: float) -> float:
        """Return the L1 penalty of `point` for `grid_value`. On the default path a saturated fit keeps its penalty."""
        if self.penalties:
            return float(grid_value * point.alpha)
        return point.penalty if point.is_saturated else float(grid_value * point.max_penalty)

    def _build_setting(self, alpha: float, value: float) -> dict[str, float]:
        return {"lambda" if self.penalties else "lambda_ratio": value}

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        name = self._name
        genotypes = batch.genotypes
        violations = list[float]()
        with track_stage(f"Fitting {name}"):
            for sub_batch in batch.split_by_memory(self._get_bytes_per_fit(genotypes.n_samples, genotypes.n_variants)):
                constant_variants = find_constant_variants(genotypes, sub_batch.fits)
                for prefilter in self.iterate_prefilters(sub_batch):
                    yield from self._iterate_paths(sub_batch, prefilter, constant_variants, violations)
        failed = [violation for violation in violations if not violation <= 1]
        if failed:
            logger.warning(
                f"{name}: {len(failed)} of {len(violations)} solutions did not converge in {self.max_sweeps} sweeps, "
                f"and miss {name}.tolerance by a factor of up to {max(failed):.3g}. Raise {name}.max_sweeps."
            )
            add_counts({f"{name} solutions not converged": len(failed)})

    def _iterate_paths(
        self,
        batch: FitBatch,
        prefilter: VariantPrefilter,
        constant_variants: Mapping[Fit, np.ndarray],
        violations: list[float],
    ) -> Iterator[TuningStep]:
        """Yield the steps of all fits and mixing values, which share passes. Append to `violations` for each point."""
        solver = PathSolver(
            batch,
            prefilter,
            constant_variants,
            self._compute_target_penalty,
            10 ** (-1 / self.per_decade),
            self.tolerance,
            self.max_sweeps,
        )
        name = self._name
        fits = batch.fits
        top_count = prefilter.top_count
        dependencies = batch.genotypes.stripes, fits, self, top_count, batch.seed
        points = load_or_compute_result(
            f"{name} at lambda max", dependencies, lambda: solver.start_paths(self.mixing_values)
        )
        grid = self._build_grid()
        for grid_value, next_grid_value in itertools.zip_longest(grid, grid[1:]):
            points = [
                point for point in points if batch.is_path_active(fits[point.fit_index], (top_count, point.alpha))
            ]
            if not points:
                return
            active_paths = [(point.fit_index, point.alpha) for point in points]
            advance_paths = functools.partial(solver.advance_paths, points, grid_value, next_grid_value)
            points = load_or_compute_result(
                f"{name} at {grid_value:.3g}", (dependencies, grid_value, active_paths), advance_paths
            )
            violations += [point.violation for point in points]
            for alpha in self.mixing_values:
                points_by_fit = {fits[point.fit_index]: point for point in points if point.alpha == alpha}
                if points_by_fit:
                    yield TuningStep(
                        prefilter.setting | self._build_setting(alpha, grid_value),
                        {fit: point.score for fit, point in points_by_fit.items()},
                        functools.partial(_get_weights, points_by_fit, batch.genotypes.n_variants),
                        (top_count, alpha),
                    )


@option_group
class Enet(Lasso):
    """The elastic net: a path for each mixing value in `alpha`."""

    description: ClassVar[str] = "Elastic net"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=45, product_count=120, step_count=90)
    stack_priority: ClassVar[float] = 3

    alpha: Sequence[float] = declare_option(
        (0.5, 0.1, 0.02),
        "fractions of the penalty that are L1; 1 is the lasso",
        ListParser(NumberParser(1e-4, 1), max_length=16),
    )

    @property
    def mixing_values(self) -> Sequence[float]:
        return self.alpha

    def _build_setting(self, alpha: float, value: float) -> dict[str, float]:
        return {"alpha": alpha} | super()._build_setting(alpha, value)
