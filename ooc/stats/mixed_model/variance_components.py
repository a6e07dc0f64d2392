"""REML and BLUP for any `CovarianceModel`: exact where it is small, and matrix-free otherwise."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.options.heritability import AUTO
from ooc.run_record import get_logger
from ooc.stats.mixed_model.average_information import MAX_ITERATIONS, CovarianceSearch
from ooc.stats.mixed_model.covariance import CovarianceModel, limit_blas_threads
from ooc.stats.mixed_model.equation_plan import EquationBatch, plan_equations
from ooc.stats.mixed_model.equations import ComponentProblem, MixedModelEquations
from ooc.stats.mixed_model.iterative_equations import IterativeEquations
from ooc.stats.regression import solve_normal_equations

logger = get_logger(__name__)

# Of the log-likelihood. A gain of g leaves the estimate within about sqrt(2 g) standard errors of the maximum.
_EXACT_TOLERANCE = 1e-5
_PROBE_TOLERANCE = 0.01
_MIN_PROBE_CHANGE = 2e-3  # of a variance, relative to the trait's: the error of the iterative solutions
# With p probes the variance of an estimate grows by 1 / p, which matters less the more rows there are.
_PROBE_ROWS = 60_000
_PROBE_RANGE = (2, 15)
_PROJECTION_TOLERANCE = 1e-5


class ComponentFit(NamedTuple):
    """The estimates of one problem. Components are the model's effects in order, and last the residual.

    The BLUP of effect k at every row is C_k `coefficients` S_k, and the fixed effects are those of least squares on the
    response less all these BLUPs.
    """

    covariances: np.ndarray  # S_k, (components, traits, traits)
    coefficients: np.ndarray  # P y in the shape of the response, 0 outside training
    information: np.ndarray | None = None  # of the upper triangles of the S_k; None if they were given
    iteration_count: int = 0
    converged: bool = True
    probe_count: int = 0  # 0 if the traces are exact

    @property
    def variances(self) -> np.ndarray:
        """The variance of each component, for a problem with one trait."""
        return self.covariances[:, 0, 0]

    def compute_effect_weights(self, component_index: int) -> np.ndarray:
        """Return w, in the shape of the response, such that C_k w is the BLUP of component k = `component_index`."""
        weights = self.coefficients.reshape(len(self.coefficients), -1) @ self.covariances[component_index]
        return weights.reshape(self.coefficients.shape)

    def compute_sampling_covariance(self) -> np.ndarray:
        """Return the inverse of `information`, increased by the Monte Carlo error of the probes."""
        if self.information is None:
            raise ValueError("The covariances were given, so they have no sampling covariance.")
        inverse = solve_normal_equations(self.information, np.eye(len(self.information)))
        return inverse * (1 + 1 / self.probe_count) if self.probe_count else inverse


def _compute_mean_diagonals(model: CovarianceModel, problems: Sequence[ComponentProblem]) -> np.ndarray:
    """Return the mean diagonal of each C_k over each problem's training rows, (problems, components)."""
    masks = [problem.training_mask.any(axis=1) for problem in problems]
    diagonals = np.column_stack([operator.compute_mean_diagonals(masks) for operator in model.operators])
    return np.where(diagonals > 0, diagonals, 1)


def _start_search(problem: ComponentProblem, mean_diagonals: np.ndarray, is_exact: bool) -> CovarianceSearch:
    """Start with half the phenotypic covariance in the residual, and the rest split equally among the effects."""
    deviations = np.sqrt(problem.phenotypic_covariance.diagonal())
    scales = np.outer(deviations, deviations) / mean_diagonals[:, None, None]
    effect_count = len(scales) - 1
    fractions = np.array([0.5 / effect_count] * effect_count + [0.5])
    start = (fractions / mean_diagonals)[:, None, None] * problem.phenotypic_covariance
    if is_exact:
        return CovarianceSearch(start, scales, _EXACT_TOLERANCE)
    return CovarianceSearch(start, scales, _PROBE_TOLERANCE, _MIN_PROBE_CHANGE)


def _maximize_likelihoods(
    equations: MixedModelEquations, mean_diagonals: np.ndarray, probe_counts: Sequence[int]
) -> list[ComponentFit]:
    """Maximize the likelihoods of the problems of `equations`, evaluating the unfinished ones together."""
    problems = equations.problems
    searches = [
        _start_search(problem, diagonals, not probe_count)
        for problem, diagonals, probe_count in zip(problems, mean_diagonals, probe_counts, strict=True)
    ]
    while active := [index for index, search in enumerate(searches) if not search.is_finished]:
        derivatives = equations.compute_derivatives(active, [searches[index].covariances for index in active])
        for index, problem_derivatives in zip(active, derivatives, strict=True):
            searches[index].update(problem_derivatives)
    solutions = equations.compute_coefficients(range(len(problems)), [search.covariances for search in searches])
    fits = []
    for problem, search, solution, probe_count in zip(problems, searches, solutions, probe_counts, strict=True):
        if not search.converged:
            logger.warning(f"{problem.name}: REML did not converge in {MAX_ITERATIONS} iterations.")
        fits.append(
            ComponentFit(
                search.covariances,
                solution.reshape(problem.response.shape),
                search.information,
                search.iteration_count,
                search.converged,
                probe_count,
            )
        )
    return fits


def count_probes(row_count: int) -> int:
    """Return the default number of probes for `row_count` training rows."""
    return int(np.clip(math.ceil(_PROBE_ROWS / row_count), *_PROBE_RANGE))


def count_reml_columns(component_count: int, trait_count: int, probe_count: int) -> int:
    """Return the right-hand sides of a matrix-free problem: the response, the probes and one for each parameter."""
    return 1 + probe_count + component_count * math.comb(trait_count + 1, 2)


def fit_variance_components(
    model: CovarianceModel,
    problems: Sequence[ComponentProblem],
    seed: int,
    name: str,
    method: str = AUTO,
    probe_count: int | None = None,
) -> list[ComponentFit]:
    """Estimate the covariances of `model` by REML for each of `problems`, and solve it at those estimates.

    The problems have the same number of traits. `method` is AUTO, EXACT or MATRIX_FREE, which draws `probe_count`
    probes from `seed`. Finished batches are checkpointed under `name`.
    """
    probe_counts = [probe_count or count_probes(int(problem.training_mask.any(axis=1).sum())) for problem in problems]
    column_count = count_reml_columns(len(model.operators), problems[0].responses.shape[1], max(probe_counts))
    get_diagonals = functools.cache(lambda: _compute_mean_diagonals(model, problems))

    def fit_batch(batch: EquationBatch) -> list[ComponentFit]:
        diagonals = get_diagonals()[batch.indices]
        if batch.exact_class:
            with limit_blas_threads(model.row_count):
                return _maximize_likelihoods(batch.exact_class(model, *batch.problems), diagonals, [0])
        counts = [probe_counts[index] for index in batch.indices]
        return _maximize_likelihoods(
            IterativeEquations(model, batch.problems, diagonals, counts, seed), diagonals, counts
        )

    fits: dict[int, ComponentFit] = {}
    for batch in plan_equations(model, problems, method, column_count):
        key = model, batch, probe_count, seed
        fits.update(
            zip(batch.indices, load_or_compute_result(name, key, functools.partial(fit_batch, batch)), strict=True)
        )
    return [fits[index] for index in range(len(problems))]


def _create_solver(model: CovarianceModel, batch: EquationBatch) -> MixedModelEquations:
    if batch.exact_class:
        return batch.exact_class(model, *batch.problems)
    diagonals = _compute_mean_diagonals(model, batch.problems)
    return IterativeEquations(model, batch.problems, diagonals, [0] * len(batch.problems), 0)


def _as_matrices(covariances: np.ndarray) -> np.ndarray:
    return covariances[:, None, None] if covariances.ndim == 1 else covariances


def solve_mixed_models(
    model: CovarianceModel, problems: Sequence[ComponentProblem], covariances: Sequence[np.ndarray], method: str = AUTO
) -> list[ComponentFit]:
    """Solve each of `problems` at its given `covariances`: (components, traits, traits), or (components,) variances."""
    fits: dict[int, ComponentFit] = {}
    for batch in plan_equations(model, problems, method, 1):
        matrices = [_as_matrices(covariances[index]) for index in batch.indices]
        solutions = _create_solver(model, batch).compute_coefficients(range(len(matrices)), matrices)
        for index, values, solution in zip(batch.indices, matrices, solutions, strict=True):
            fits[index] = ComponentFit(values, solution.reshape(problems[index].response.shape))
    return [fits[index] for index in range(len(problems))]


def multiply_projection(
    model: CovarianceModel,
    problem: ComponentProblem,
    covariances: np.ndarray,
    columns: np.ndarray,
    method: str = AUTO,
    tolerance: float | None = None,
) -> np.ndarray:
    """Return P `columns` for `problem` at `covariances`. `columns` has the shape of the response and a further axis.

    With c the covariance of the response with an effect u, the variance of u's BLUP is c' P c. `tolerance` is the
    relative residual of a matrix-free solution.
    """
    (batch,) = plan_equations(model, [problem], method, 1)
    blocks = columns.reshape(*problem.responses.shape, -1)
    (solution,) = _create_solver(model, batch).multiply_projection(
        [0], [_as_matrices(covariances)], [blocks], tolerance or _PROJECTION_TOLERANCE
    )
    return solution.reshape(columns.shape)
