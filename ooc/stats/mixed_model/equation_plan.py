"""Choose how each problem's equations are solved, and group the matrix-free problems into batches."""

from collections.abc import Sequence
from typing import NamedTuple

from ooc.engine.memory.budget import MemoryBudget
from ooc.options.heritability import AUTO, EXACT
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.dense_equations import DenseEquations, estimate_dense_bytes, estimate_dense_cost
from ooc.stats.mixed_model.equations import ComponentProblem, ExactEquations
from ooc.stats.mixed_model.iterative_equations import estimate_iterative_bytes
from ooc.stats.mixed_model.mean_equations import MeanEquations, find_record_layout
from ooc.stats.mixed_model.spectral_equations import SpectralEquations, estimate_spectral_bytes, estimate_spectral_cost

MAX_EXACT_ROWS = 3000
_MAX_EXACT_COST = 3.5e9  # operations per evaluation: about those of a dense V of 1,500 values


class ExactMethod(NamedTuple):
    equation_class: type[ExactEquations]
    cost: float  # floating-point operations per evaluation
    work_bytes: int


class EquationBatch(NamedTuple):
    """Problems that are solved together: one if exact, or several that share each product."""

    indices: list[int]
    problems: list[ComponentProblem]
    exact_class: type[ExactEquations] | None


def select_exact_method(model: CovarianceModel, problem: ComponentProblem) -> ExactMethod:
    """Return the factorization with the cheapest evaluations for `problem`."""
    methods = [ExactMethod(DenseEquations, estimate_dense_cost(problem), estimate_dense_bytes(model, problem))]
    if len(model.effects) == 1:
        methods.append(
            ExactMethod(SpectralEquations, estimate_spectral_cost(problem), estimate_spectral_bytes(problem))
        )
    if layout := find_record_layout(model, problem):
        methods.append(ExactMethod(MeanEquations, layout.estimate_cost(), layout.estimate_bytes(model)))
    return min(methods, key=lambda method: method.cost)


def _select_exact_class(
    model: CovarianceModel, problem: ComponentProblem, method: str, budget: MemoryBudget
) -> type[ExactEquations] | None:
    if method != EXACT and (method != AUTO or model.row_count > MAX_EXACT_ROWS):
        return None
    exact = select_exact_method(model, problem)
    if method == EXACT:
        budget.require_work_bytes(exact.work_bytes, f"exact REML on {problem.training_mask.sum():,} values")
        return exact.equation_class
    return exact.equation_class if exact.cost <= _MAX_EXACT_COST and exact.work_bytes <= budget.work_bytes else None


def plan_equations(
    model: CovarianceModel,
    problems: Sequence[ComponentProblem],
    method: str,
    column_count: int,
    reserved_bytes: int = 0,
) -> list[EquationBatch]:
    """Assign each of `problems` to a batch. A matrix-free problem solves for `column_count` right-hand sides.

    `reserved_bytes` of the work memory are held by the caller.
    """
    budget = model.operators[0].get_memory_budget()
    classes = [_select_exact_class(model, problem, method, budget) for problem in problems]
    batches = [
        EquationBatch([index], [problems[index]], exact_class)
        for index, exact_class in enumerate(classes)
        if exact_class
    ]
    if remaining := [index for index, exact_class in enumerate(classes) if not exact_class]:
        problem_bytes = estimate_iterative_bytes(model.row_count, problems[0].responses.shape[1], column_count)
        retained_bytes = reserved_bytes + sum(operator.matrix_bytes for operator in model.effects.values())
        budget.require_work_bytes(retained_bytes + problem_bytes, f"a mixed model of {model.row_count:,} records")
        batch_size = max(1, int((budget.work_bytes - retained_bytes) // problem_bytes))
        for start in range(0, len(remaining), batch_size):
            indices = remaining[start : start + batch_size]
            batches.append(EquationBatch(indices, [problems[index] for index in indices], None))
    return batches
