"""A solver for many problems in K, each with its own samples and covariates, as columns of shared passes.

A task is a generator. It yields the columns that it needs and their required step count, and is resumed when they have
reached it. All state of a task can be recomputed from its columns without a pass.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.checkpoints.storage import Checkpoint
from ooc.engine.driver_threads import map_on_driver, stack_columns
from ooc.engine.session import get_memory_budget
from ooc.errors import InputError
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import CovarianceOperator
from ooc.stats.mixed_model.lanczos import LanczosProcess, Subspace
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator

logger = get_logger(__name__)

MAX_STEPS = 1000
_PLANNED_STEPS = 100  # assumed when budgeting the memory of outputs
# The stored Lanczos basis of each column: its total element count, and the range of its vector count.
_BASIS_ELEMENT_COUNT = 4_000_000
_BASIS_SIZE_RANGE = (8, 100)
_SOLVER_MEMORY_FRACTION = 0.85  # of the work memory; the problems themselves use the remainder
PROBLEM_BYTES_PER_SAMPLE = 72  # batches sized by this keep the problems within that remainder


@dataclass(frozen=True, eq=False)
class MixedModelProblem:
    """A response with its fixed effects. Subclasses define which linear function of the solution is the output."""

    name: str  # for messages
    response: np.ndarray  # (samples,), NaN for samples that are not in the problem
    covariates: np.ndarray  # (samples, columns); problems with equal covariates share the array
    observed_mask: np.ndarray  # (samples,), true where the trait is observed

    @cached_property
    def subspace(self) -> Subspace:
        subspace = Subspace(~np.isnan(self.response), self.covariates)
        if subspace.degrees_of_freedom < 2:
            raise InputError(
                f"{self.name} has {subspace.sample_mask.sum():,} samples: "
                f"too few for {self.covariates.shape[1]} fixed effects."
            )
        return subspace

    @cached_property
    def subspace_key(self) -> Hashable:
        """A key that is equal for problems that differ only in their response values."""
        return compute_digest(self.subspace.sample_mask), id(self.covariates)

    @property
    def output_size(self) -> int:
        return 0

    def compute_output(self, vector: np.ndarray, product: np.ndarray) -> np.ndarray:
        """Return (output_size,) values, linear in x = `vector` and K x = `product`. Each step stores only these."""
        return np.empty(0)


class SolverColumn(NamedTuple):
    """One column of a pass: the Lanczos process of a problem's response, or of a probe."""

    lanczos: LanczosProcess
    problem: MixedModelProblem
    is_probe: bool = False
    variant_mask: np.ndarray | None = None  # either all columns of a pass have one, or none

    @property
    def needs_solution(self) -> bool:
        """Whether the column's solution is required, in addition to its spectrum."""
        return not self.is_probe and self.problem.output_size > 0


class MixedModelSolution(NamedTuple):
    output: np.ndarray  # of ratio x, where (ratio A + I) x = P response
    step_count: int
    rounding_error: float  # in K x, relative to the norm of the response


type SolverTask[T] = Generator[tuple[Sequence[SolverColumn], int], None, T]


def _estimate_column_bytes(sample_count: int, basis_size: int) -> int:
    """Estimate the bytes of a column's vectors and of its buffers in a pass, where each thread holds a float64 sum."""
    budget = get_memory_budget()
    return sample_count * (4 * basis_size + 8 + budget.copy_count * (12 + 8 * budget.thread_count))


def _get_available_bytes(operator: CovarianceOperator) -> float:
    return _SOLVER_MEMORY_FRACTION * operator.get_memory_budget().work_bytes - operator.matrix_bytes


def _get_default_basis_size(sample_count: int) -> int:
    return int(np.clip(_BASIS_ELEMENT_COUNT // sample_count, *_BASIS_SIZE_RANGE))


def estimate_problem_bytes(sample_count: int, output_size: int) -> float:
    """Estimate the work memory of a problem without probes, so that a batch sized by it fits one solver."""
    column_bytes = _estimate_column_bytes(sample_count, _get_default_basis_size(sample_count))
    return (column_bytes + 4 * _PLANNED_STEPS * output_size) / (_SOLVER_MEMORY_FRACTION - 0.05)


def estimate_work_bytes(sample_count: int, output_size: int, probe_count: int) -> float:
    """Return the minimum work memory with which `plan_batches` accepts a problem, without a stored matrix."""
    column_bytes = _estimate_column_bytes(sample_count, 0)
    return (4 * _PLANNED_STEPS * output_size + (1 + probe_count) * column_bytes) / _SOLVER_MEMORY_FRACTION


def compute_max_probe_count(operator: CovarianceOperator) -> int:
    """Return the largest probe count of one problem that fits the memory budget."""
    return int(_get_available_bytes(operator) // _estimate_column_bytes(operator.row_count, 0)) - 1


def plan_batches(
    operator: CovarianceOperator,
    problems: Sequence[MixedModelProblem],
    probe_counts: Sequence[int],
    reserved_bytes: int = 0,
) -> tuple[list[list[int]], int]:
    """Return the problem indices of each batch, and the number of basis vectors to store per column.

    `reserved_bytes` of the work memory are held by the caller.
    """
    sample_count = operator.row_count
    available_bytes = _get_available_bytes(operator) - reserved_bytes
    output_bytes = [4 * _PLANNED_STEPS * problem.output_size for problem in problems]
    min_bytes = _SOLVER_MEMORY_FRACTION * estimate_work_bytes(
        sample_count, max(problem.output_size for problem in problems), max(probe_counts)
    )
    operator.get_memory_budget().require_work_bytes(
        (min_bytes + operator.matrix_bytes + reserved_bytes) / _SOLVER_MEMORY_FRACTION,
        f"a mixed model of {sample_count:,} samples",
    )
    basis_size = min(
        _get_default_basis_size(sample_count),
        int(max(available_bytes - min_bytes, 0) // (4 * sample_count * (1 + max(probe_counts)))),
    )
    column_bytes = _estimate_column_bytes(sample_count, basis_size)
    indices_by_subspace: dict[Hashable, list[int]] = {}
    for index, problem in enumerate(problems):
        indices_by_subspace.setdefault(problem.subspace_key, []).append(index)
    batches: list[list[int]] = []
    used_bytes = np.inf
    for problem_indices in indices_by_subspace.values():
        for index in problem_indices:
            problem_bytes = column_bytes + output_bytes[index]
            probe_bytes = column_bytes * probe_counts[index]
            # Problems with the same subspace share their probes within a batch.
            used_bytes += problem_bytes + probe_bytes if index == problem_indices[0] else problem_bytes
            if used_bytes > available_bytes:
                batches.append([])
                used_bytes = problem_bytes + probe_bytes
            batches[-1].append(index)
    return batches, basis_size


def _select_pass_columns(
    requests: Iterable[tuple[Sequence[SolverColumn], int]], column_width: int
) -> list[SolverColumn]:
    """Select the columns of the next pass, given the (columns, step count) `requests` of the waiting tasks.

    These are the columns with too few steps, unless the probes fit into the unused width of a product. A solution takes
    over twice the steps of its probes, so two successive groups of probes cost nothing if the responses advance ahead
    of them. That changes no result.
    """
    pending: dict[LanczosProcess, SolverColumn] = {}
    responses: dict[LanczosProcess, SolverColumn] = {}
    for columns, step_count in requests:
        pending |= {column.lanczos: column for column in columns if not column.lanczos.has_steps(step_count)}
        responses |= {
            column.lanczos: column for column in columns if column.needs_solution and not column.lanczos.is_complete
        }
    probes = [column for column in pending.values() if column.is_probe]
    unused_width = -len(responses) % column_width
    if len(pending.keys() - responses.keys()) == len(probes) <= 2 * unused_width:
        return [*responses.values(), *probes[:unused_width]]
    return list(pending.values())


class LanczosSolver:
    """Advances the columns of one batch, and checkpoints them under `name` and `dependencies`."""

    def __init__(self, operator: CovarianceOperator, basis_size: int, name: str, *dependencies: object) -> None:
        self.operator = operator
        self._basis_size = basis_size
        self._checkpoint = Checkpoint(name, operator, basis_size, *dependencies)
        self._processes: dict[Hashable, LanczosProcess] = self._checkpoint.load_state() or {}

    def start_process(
        self, key: Hashable, subspace: Subspace, create_vector: Callable[[], np.ndarray]
    ) -> LanczosProcess:
        """Return the process that starts from P `create_vector()`. Callers with the same `key` share one process."""
        if key not in self._processes:
            process = LanczosProcess.from_vector(subspace.project(create_vector()), self._basis_size)
            self._processes.setdefault(key, process)  # another thread may have started it meanwhile
        return self._processes[key]

    def start_response_column(
        self, key: Hashable, problem: MixedModelProblem, variant_mask: np.ndarray | None = None
    ) -> SolverColumn:
        return SolverColumn(
            self.start_process(key, problem.subspace, lambda: problem.response), problem, variant_mask=variant_mask
        )

    def _advance_columns(self, columns: Sequence[SolverColumn]) -> None:
        """Advance each of `columns` by one step, with one multiplication by K."""
        masks = [column.variant_mask for column in columns if column.variant_mask is not None]
        vectors = stack_columns([column.lanczos.vector for column in columns])
        if masks:
            assert isinstance(self.operator, RelationshipOperator), "only genotypes have variants to select"
            products = self.operator.multiply_subsets(vectors, np.stack(masks, axis=1))
        else:
            products = self.operator.multiply(vectors)

        def advance_column(index: int) -> None:
            lanczos, problem, is_probe, _ = columns[index]
            product = products[:, index].astype(float)
            if not is_probe:
                lanczos.outputs.append(problem.compute_output(lanczos.vector, product).astype(np.float32))
            lanczos.advance(product, problem.subspace)

        map_on_driver(advance_column, range(len(columns)), len(products))
        if self._checkpoint.is_due:
            self._checkpoint.save_state(self._processes)

    def run_tasks[T](self, tasks: Sequence[SolverTask[T]]) -> list[T]:
        """Run `tasks` to completion with shared passes, and return their results in order."""
        results: dict[int, T] = {}
        requests: dict[int, tuple[Sequence[SolverColumn], int]] = dict.fromkeys(range(len(tasks)), ((), 0))
        while requests:
            for index, (columns, step_count) in list(requests.items()):
                try:
                    while all(column.lanczos.has_steps(step_count) for column in columns):
                        columns, step_count = requests[index] = next(tasks[index])
                except StopIteration as stop:
                    results[index] = stop.value
                    del requests[index]
            if requests:
                self._advance_columns(_select_pass_columns(requests.values(), self.operator.column_width))
        return [results[index] for index in range(len(tasks))]


def warn_unconverged(name: str, residual: float, tolerance: float) -> None:
    logger.warning(
        f"{name}: the solver did not converge in {MAX_STEPS} steps (residual {residual:.1e}, tolerance "
        f"{tolerance:.1e}), so this result is approximate. More PCs, or removing duplicated samples, may help."
    )


def solve_column(
    column: SolverColumn, ratio: float, tolerance: float, step_count: int = 1
) -> SolverTask[MixedModelSolution]:
    """Solve (`ratio` A + I) x = b in the fewest steps, from `step_count`, whose relative residual meets `tolerance`."""
    while True:
        yield [column], step_count
        coefficients, residual = column.lanczos.solve_shifted_system(ratio, step_count)
        if residual <= tolerance or step_count >= MAX_STEPS:
            break
        step_count += 1
    if residual > tolerance:
        warn_unconverged(column.problem.name, residual, tolerance)
    return MixedModelSolution(
        column.lanczos.combine_outputs(ratio * coefficients),
        step_count,
        column.lanczos.estimate_rounding_error(ratio * coefficients),
    )
