"""The table of genetic correlations that `reml` reports for several traits."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.options.commands import RemlOptions
from ooc.options.heritability import AUTO, EXACT
from ooc.run_record import get_logger
from ooc.stats.mixed_model.correlations import Correlation, PairCorrelations, estimate_exact_correlations
from ooc.stats.mixed_model.covariance import CovarianceModel, CovarianceOperator
from ooc.stats.mixed_model.equation_plan import MAX_EXACT_ROWS, select_exact_method
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.moment_correlations import estimate_moment_bytes, estimate_moment_correlations

logger = get_logger(__name__)

MOMENTS = "moments"
_MAX_EXACT_PAIRS = 200
_MAX_EXACT_COST = 3e10  # operations of one evaluation of every pair
_LIMIT_DISTANCE = 1e-3  # a correlation this close to -1 or 1 is at its limit


def _plan_exact_problems(
    model: CovarianceModel, responses: pd.DataFrame, covariates: np.ndarray, method: str
) -> list[ComponentProblem] | None:
    """Return the problem of each pair of traits, or None if `method`, the time or the memory rule out exact REML."""
    allows_exact = method == EXACT or (method == AUTO and len(responses) <= MAX_EXACT_ROWS)
    if not allows_exact or math.comb(responses.shape[1], 2) > _MAX_EXACT_PAIRS:
        return None
    problems = [
        ComponentProblem(f"{first} with {second}", responses[[first, second]].to_numpy(), covariates)
        for first, second in itertools.combinations(responses, 2)
    ]
    plans = [select_exact_method(model, problem) for problem in problems]
    fits_memory = max(plan.work_bytes for plan in plans) <= model.operators[0].get_memory_budget().work_bytes
    is_quick = sum(plan.cost for plan in plans) <= _MAX_EXACT_COST
    return problems if fits_memory and (is_quick or method == EXACT) else None


def _format_note(result: PairCorrelations) -> str | None:
    notes = {
        "rg cannot be estimated: a trait has no genetic variance": np.isnan(result.genetic.value),
        "rg is at its limit, where the standard error is only a guide": abs(result.genetic.value) > 1 - _LIMIT_DISTANCE,
        "REML did not converge": not result.converged,
    }
    return ". ".join(note for note, applies in notes.items() if applies) or None


def _build_table(
    responses: pd.DataFrame, results: Sequence[PairCorrelations], method: str, note: str | None = None
) -> pd.DataFrame:
    is_observed = {name: column.notna().to_numpy() for name, column in responses.items()}
    rows = [
        {
            "trait1": first,
            "trait2": second,
            "n": int((is_observed[first] & is_observed[second]).sum()),
            "rg": result.genetic.value,
            "se": result.genetic.se,
            "re": result.residual.value,
            "se_re": result.residual.se,
            "method": method,
            "note": note or _format_note(result),
        }
        for (first, second), result in zip(itertools.combinations(responses, 2), results, strict=True)
    ]
    return pd.DataFrame(rows)


def estimate_genetic_correlations(
    operator: CovarianceOperator, responses: pd.DataFrame, covariates: np.ndarray, options: RemlOptions
) -> pd.DataFrame:
    """Return a row for each pair of columns of `responses`, whose rows are the samples of `operator`."""
    model = CovarianceModel({"genetic": operator})
    if problems := _plan_exact_problems(model, responses, covariates, options.method):
        return _build_table(responses, estimate_exact_correlations(model, problems), EXACT)
    values = responses.to_numpy()
    required_bytes = estimate_moment_bytes(values)
    work_bytes = operator.get_memory_budget().work_bytes
    if required_bytes + operator.matrix_bytes > work_bytes:
        operator.release_matrix()
    if required_bytes + operator.matrix_bytes > work_bytes:
        note = "too little memory for the correlations; raise --memory or name fewer traits"
        logger.warning(f"Genetic correlations: {note}")
        missing = [PairCorrelations(Correlation(), Correlation())] * math.comb(responses.shape[1], 2)
        return _build_table(responses, missing, MOMENTS, note)
    arguments = operator, values, covariates, options.seed
    results = load_or_compute_result(
        "Correlations", arguments, functools.partial(estimate_moment_correlations, *arguments)
    )
    return _build_table(responses, results, MOMENTS)
