"""The division of the mixture's work among the engine's tasks, which never changes a result.

On a large cohort the driver runs the passes, and each round is divided among the workers. On a small one, each task
runs all the passes of some fits.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ooc.backends.partition import split_range
from ooc.engine.base import Engine, get_blas_controller
from ooc.engine.checkpoints.storage import Checkpoint, load_or_compute_result
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import get_driver_thread_count
from ooc.genotypes.view import Genotypes
from ooc.kernels.simd.vectors import LANES
from ooc.predictors.mixture.problem import MixtureProblem, estimate_problem_bytes
from ooc.predictors.mixture.rounds import BlockState, RoundInputs, RoundResult, merge_results, run_round
from ooc.predictors.mixture.solutions import MixtureSolution, build_solutions
from ooc.predictors.mixture.solver import MixtureLane, MixtureSettings, PanelState, run_passes


class MixtureGroup(NamedTuple):
    """Lanes whose fits have the same samples and covariates."""

    genotypes: Genotypes
    problem: MixtureProblem
    lanes: Sequence[MixtureLane]


def estimate_panel_bytes(sample_count: int, variant_count: int, thread_count: int = 1) -> int:
    """Return the bytes of the state of LANES fits with its temporary copies, for rounds on `thread_count` threads."""
    return LANES * ((32 + 8 * thread_count) * sample_count + 32 * variant_count)


def _compute_available_bytes(budget: MemoryBudget, groups: Sequence[MixtureGroup]) -> int:
    """Return the bytes of `budget` for panels, while the problems of `groups` and the block cache are held."""
    problem_bytes = sum(estimate_problem_bytes(group.genotypes.n_variants, budget) for group in groups)
    return min(budget.work_bytes, budget.total_bytes - budget.reserved_bytes - budget.block_cache_bytes - problem_bytes)


def _get_dependencies(problem: MixtureProblem, lanes: Sequence[MixtureLane], settings: MixtureSettings) -> object:
    return problem.data.blocks, problem.data.features, lanes, settings


def _run_round_on_workers(
    engine: Engine, problem: MixtureProblem, states: Sequence[BlockState], inputs: RoundInputs
) -> RoundResult:
    """Run one task on each worker, or on as many as the driver has memory for: it receives a product from each."""
    max_task_count = engine.budget.work_bytes // (8 * inputs.weighted_residuals.size)
    items = [states[part] for part in split_range(len(states), min(engine.worker_count, max_task_count))]
    genotype_count = len(problem.design) * sum(len(state.means) for state in states)
    results = engine.map(run_round, items, problem.data, inputs, size=(genotype_count, "genotypes"))
    return merge_results(results, get_driver_thread_count())


def _solve_by_rounds(
    engine: Engine, group: MixtureGroup, settings: MixtureSettings, available_bytes: int
) -> list[MixtureSolution]:
    """Solve the lanes of `group` in batches of as many panels as fit in `available_bytes`: they share each read."""
    genotypes, problem, all_lanes = group

    def solve_batch(lanes: Sequence[MixtureLane]) -> list[MixtureSolution]:
        checkpoint = Checkpoint("mixture", _get_dependencies(problem, lanes, settings))
        round_runner = functools.partial(_run_round_on_workers, engine, problem)
        with get_blas_controller().limit(limits=1):
            return build_solutions(
                genotypes, problem, lanes, run_passes(lanes, problem, settings, checkpoint, round_runner)
            )

    product_count = max(engine.budget.thread_count, engine.worker_count)
    panel_bytes = estimate_panel_bytes(genotypes.n_samples, genotypes.n_variants, product_count)
    solutions = []
    for lanes in itertools.batched(all_lanes, LANES * max(available_bytes // panel_bytes, 1), strict=False):
        dependencies = _get_dependencies(problem, lanes, settings)
        solutions += load_or_compute_result("mixture", dependencies, functools.partial(solve_batch, lanes))
    return solutions


def _solve_panel(
    item: tuple[int, Sequence[MixtureLane], Checkpoint], problems: Sequence[MixtureProblem], settings: MixtureSettings
) -> list[PanelState]:
    """Run all the passes of `item`: (index in `problems`, lanes, checkpoint)."""
    problem_index, lanes, checkpoint = item
    problem = problems[problem_index]
    return run_passes(
        lanes, problem, settings, checkpoint, lambda states, inputs: run_round(states, problem.data, inputs)
    )


def _solve_in_tasks(
    engine: Engine, groups: Sequence[MixtureGroup], settings: MixtureSettings, available_bytes: int
) -> list[MixtureSolution]:
    """Solve each panel of the lanes of `groups` in one task, in batches that fit in `available_bytes`."""
    items = [
        (index, lanes, Checkpoint("mixture", _get_dependencies(group.problem, lanes, settings)))
        for index, group in enumerate(groups)
        for lanes in itertools.batched(group.lanes, LANES, strict=False)
    ]
    problems = [group.problem for group in groups]
    panel_bytes = max(estimate_panel_bytes(group.genotypes.n_samples, group.genotypes.n_variants) for group in groups)
    solutions = []
    for batch in itertools.batched(items, max(available_bytes // panel_bytes, 1), strict=False):
        all_panels = engine.map(_solve_panel, batch, problems, settings)
        for (index, lanes, _), panels in zip(batch, all_panels, strict=True):
            solutions += build_solutions(groups[index].genotypes, problems[index], lanes, panels)
    return solutions


def solve_groups(groups: Sequence[MixtureGroup], settings: MixtureSettings) -> list[MixtureSolution]:
    """Return a solution for each lane of `groups`, in order."""
    solutions = []
    with groups[0].genotypes.use_engine() as engine:
        available_bytes = _compute_available_bytes(engine.budget, groups)
        for is_divisible, adjacent_groups in itertools.groupby(groups, lambda group: group.problem.is_divisible):
            if is_divisible:
                for group in adjacent_groups:
                    solutions += _solve_by_rounds(engine, group, settings, available_bytes)
            else:
                solutions += _solve_in_tasks(engine, list(adjacent_groups), settings, available_bytes)
    return solutions
