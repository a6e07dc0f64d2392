"""REML and BLUP for many problems at once. Traces are exact from eigenvalues, or estimated from random probes."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.engine.driver_threads import map_on_driver
from ooc.engine.session import get_memory_budget
from ooc.genotypes.view import Genotypes
from ooc.options.heritability import AUTO, EXACT, MATRIX_FREE
from ooc.run_record import get_logger
from ooc.stats.mixed_model import solver as solver_module
from ooc.stats.mixed_model.covariance import EXACT_BYTES_PER_PAIR, CovarianceOperator
from ooc.stats.mixed_model.lanczos import Spectrum
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml_likelihood import maximize_likelihood
from ooc.stats.mixed_model.solver import (
    LanczosSolver,
    MixedModelProblem,
    SolverColumn,
    SolverTask,
    plan_batches,
    solve_column,
    warn_unconverged,
)

logger = get_logger(__name__)

TOLERANCE = 1e-4  # of a solution's residual, relative to the response
_EXACT_TOLERANCE = 1e-6
_TOLERANCE_FOR_PREDICTION = 0.02  # leaves h2 within about 0.002, which does not affect predictions
_MAX_ROUNDING_ERROR = 1e-3  # reached with an h2 near 1 and far more samples than variants
# Makes the probes independent of other draws from the same seed, such as a simulated trait.
_PROBE_STREAM = 0x1A9C205
_CHEAP_STEP_SAMPLE_LIMIT = 5000  # below it, a Lanczos step costs less than maximizing the likelihood
_MIN_STEPS = 6  # so that an early estimate near 0, where any solve converges at once, is not accepted as the optimum


class RemlEstimate(NamedTuple):
    """A heritability estimate with its errors and convergence status."""

    h2: float  # with K scaled to a mean diagonal of 1 over the problem's samples
    diagonal: float  # that mean, before scaling
    se: float = np.nan
    mc_error: float = np.nan  # Monte Carlo error of h2
    variance: float = np.nan  # genetic plus residual
    probes: int = 0  # probe count; 0 if the traces are exact
    steps: int = 1  # Lanczos step count
    converged: bool = True
    deviance: float = 0.0  # -2 log-likelihood, less that of the model without K

    @property
    def ratio(self) -> float:
        """The variance ratio vg / ve, for the unscaled K."""
        return self.h2 / (1 - self.h2) / self.diagonal

    @property
    def genetic_variance(self) -> float:
        """vg, for the unscaled K."""
        return self.variance * self.h2 / self.diagonal

    @property
    def residual_variance(self) -> float:
        return self.variance * (1 - self.h2)


def is_exact(method: str, sample_count: int, max_exact_sample_count: int) -> bool:
    """Return whether `method` uses exact traces for a trait observed in `sample_count` samples.

    AUTO does so up to `max_exact_sample_count`, if memory allows. EXACT raises an error if memory does not.
    """
    required_bytes = EXACT_BYTES_PER_PAIR * sample_count**2
    if method == EXACT:
        get_memory_budget().require_work_bytes(required_bytes, f"exact REML on {sample_count:,} samples")
        return True
    return (
        method == AUTO and sample_count <= max_exact_sample_count and required_bytes <= get_memory_budget().work_bytes
    )


def create_relationship_operator(
    method: str,
    genotypes: Genotypes,
    problems: Sequence[MixedModelProblem],
    probe_counts: Sequence[int],
    h2: float | None = None,
) -> RelationshipOperator:
    """Choose the dense or matrix-free operator for `problems`, with their `probe_counts` and an optional fixed `h2`."""
    if method == MATRIX_FREE:
        return RelationshipOperator(genotypes)
    pairs = list(zip(problems, probe_counts, strict=True))
    if h2 is None and any(not probe_count and problem.observed_mask.all() for problem, probe_count in pairs):
        return RelationshipOperator(genotypes, dense=True)  # its eigenvalues need the matrix anyway
    subspace_probe_counts = {problem.subspace_key: probe_count for problem, probe_count in pairs}
    return RelationshipOperator.from_column_count(genotypes, len(problems) + sum(subspace_probe_counts.values()))


def draw_probe(sample_mask: np.ndarray, seed: int, probe_index: int) -> np.ndarray:
    """Draw random signs for the samples in `sample_mask`, independently of the other samples, which get 0."""
    signs = np.zeros(len(sample_mask))
    signs[sample_mask] = (
        2.0 * np.random.default_rng([seed, _PROBE_STREAM, probe_index]).integers(2, size=sample_mask.sum()) - 1
    )
    return signs


def _estimate_h2(
    response: SolverColumn, probes: Sequence[SolverColumn], exact_spectrum: Spectrum | None, mean_diagonal: float
) -> SolverTask[RemlEstimate]:
    """Request Lanczos steps until every quadrature is accurate at the resulting h2, and return that estimate.

    The error of a quadrature is at most its squared residual, which is kept well below the noise of the `probes`.
    Without probes, `exact_spectrum` gives the traces.
    """
    columns = [response, *probes]
    degrees_of_freedom = response.problem.subspace.degrees_of_freedom
    tolerance = 0.1 * (degrees_of_freedom * len(probes)) ** -0.25 if probes else 10 * _EXACT_TOLERANCE
    if probes and response.needs_solution:
        tolerance = max(tolerance, _TOLERANCE_FOR_PREDICTION)

    def compute_residual(step_count: int) -> float:
        squares = [column.lanczos.solve_shifted_system(estimate.ratio, step_count)[1] ** 2 for column in columns]
        return float(np.sqrt(np.maximum(squares[0], np.mean(squares))))

    estimate = RemlEstimate(0.0, mean_diagonal)
    step_count = _MIN_STEPS
    next_update_step = 0.0
    while True:
        yield columns, step_count
        is_last_step = step_count >= solver_module.MAX_STEPS
        if is_last_step or step_count >= next_update_step or compute_residual(step_count) <= tolerance:
            spectra = [column.lanczos.compute_spectrum(step_count) for column in columns]
            if exact_spectrum:
                spectra.append(exact_spectrum)
            response_spectrum, *traces = (Spectrum(nodes / mean_diagonal, weights) for nodes, weights in spectra)
            h2, se, mc_error, variance, deviance = maximize_likelihood(response_spectrum, traces, degrees_of_freedom)
            variance *= response.lanczos.start_norm**2
            estimate = RemlEstimate(
                h2, mean_diagonal, se, mc_error if probes else 0.0, variance, len(probes), step_count, deviance=deviance
            )
            if compute_residual(step_count) <= tolerance:
                return estimate
            if is_last_step:
                warn_unconverged(response.problem.name, compute_residual(step_count), tolerance)
                return estimate._replace(converged=False)
            next_update_step = step_count * (1.3 if degrees_of_freedom < _CHEAP_STEP_SAMPLE_LIMIT else 1)
        step_count += 1


def _estimate_variance(response: SolverColumn, estimate: RemlEstimate, step_count: int) -> float:
    """Return the REML estimate of the total variance at the fixed `estimate.h2`, from `step_count` steps."""
    coefficients, _ = response.lanczos.solve_shifted_system(estimate.ratio, step_count)
    quadratic_form = response.lanczos.start_norm * coefficients[0] / (1 - estimate.h2)
    return float(quadratic_form / response.problem.subspace.degrees_of_freedom)


@dataclass(frozen=True)
class _ProblemBatch:
    """Problems that share passes over the genotypes. The fields are part of the checkpoint key."""

    problems: Sequence[MixedModelProblem]
    probe_counts: Sequence[int]
    seed: int
    h2: float | None
    name: str

    def _compute_exact_spectra(self, operator: CovarianceOperator) -> dict[Hashable, Spectrum]:
        """Return the spectrum of each subspace in which h2 is estimated without probes, by `subspace_key`."""
        subspaces = {
            problem.subspace_key: (problem.subspace, problem.observed_mask)
            for problem, probe_count in zip(self.problems, self.probe_counts, strict=True)
            if self.h2 is None and not probe_count
        }
        return {
            key: Spectrum(nodes, np.full(len(nodes), 1 / len(nodes)))
            for key, nodes in zip(subspaces, operator.compute_eigenvalues(list(subspaces.values())), strict=True)
        }

    def fit_problems(self, operator: CovarianceOperator, basis_size: int) -> list[tuple[RemlEstimate, np.ndarray]]:
        """Return each problem's estimate and output, storing `basis_size` Lanczos vectors per column."""
        solver = LanczosSolver(operator, basis_size, self.name, self)
        # Problems with the same subspace share probes and diagonal, keyed by the first one's index.
        first_indices: dict[Hashable, int] = {}
        for index, problem in enumerate(self.problems):
            first_indices.setdefault(problem.subspace_key, index)
        masks = [self.problems[index].subspace.sample_mask for index in first_indices.values()]
        diagonals = operator.compute_mean_diagonals(masks).clip(min=1e-12).tolist()
        mean_diagonals = dict(zip(first_indices.values(), diagonals, strict=True))
        exact_spectra = self._compute_exact_spectra(operator)

        def start_columns(index: int) -> tuple[SolverColumn, list[SolverColumn]]:
            problem = self.problems[index]
            probes = []
            for probe_index in range(self.probe_counts[index] if self.h2 is None else 0):
                create_probe = functools.partial(draw_probe, problem.subspace.sample_mask, self.seed, probe_index)
                key = first_indices[problem.subspace_key], probe_index
                probes.append(
                    SolverColumn(solver.start_process(key, problem.subspace, create_probe), problem, is_probe=True)
                )
            return solver.start_response_column(index, problem), probes

        def fit_problem(
            response: SolverColumn, probes: list[SolverColumn]
        ) -> SolverTask[tuple[RemlEstimate, np.ndarray]]:
            problem = response.problem
            first_index = first_indices[problem.subspace_key]
            estimate = RemlEstimate(self.h2 or 0.0, mean_diagonals[first_index], variance=0.0)
            if self.h2 is None and response.lanczos.start_norm:
                exact_spectrum = None if probes else exact_spectra[problem.subspace_key]
                estimate = yield from _estimate_h2(response, probes, exact_spectrum, estimate.diagonal)
            if not problem.output_size:
                return estimate, np.empty(0)
            is_dense = isinstance(operator, RelationshipOperator) and operator.dense
            tolerance = _EXACT_TOLERANCE if is_dense and not probes else TOLERANCE
            solution = yield from solve_column(response, estimate.ratio, tolerance, estimate.steps)
            if solution.rounding_error > _MAX_ROUNDING_ERROR:
                logger.warning(
                    f"{problem.name}: at an h2 of {estimate.h2:.3g}, rounding moves predictions by up to about "
                    f"{solution.rounding_error:.1g} of the trait's standard deviation"
                )
            if self.h2 is not None:
                estimate = estimate._replace(variance=_estimate_variance(response, estimate, solution.step_count))
            return estimate, solution.output

        all_columns = map_on_driver(start_columns, range(len(self.problems)), operator.row_count)
        return solver.run_tasks([fit_problem(*columns) for columns in all_columns])


def fit_mixed_models(
    operator: CovarianceOperator,
    problems: Sequence[MixedModelProblem],
    probe_counts: Sequence[int],
    seed: int,
    name: str,
    h2: float | None = None,
    reserved_bytes: int = 0,
) -> list[tuple[RemlEstimate, np.ndarray]]:
    """Return each problem's REML estimate, or the fixed `h2`, and the output of its solution at that value.

    A problem with 0 in `probe_counts` gets exact traces. Finished batches are checkpointed under `name`.
    `reserved_bytes` of the work memory are held by the caller.
    """
    batches, basis_size = plan_batches(operator, problems, probe_counts, reserved_bytes)
    results: dict[int, tuple[RemlEstimate, np.ndarray]] = {}
    for problem_indices in batches:
        batch = _ProblemBatch(
            [problems[index] for index in problem_indices],
            [probe_counts[index] for index in problem_indices],
            seed,
            h2,
            name,
        )
        batch_results = load_or_compute_result(
            name, (operator, batch), functools.partial(batch.fit_problems, operator, basis_size)
        )
        results.update(zip(problem_indices, batch_results, strict=True))
    return [results[index] for index in range(len(problems))]
