"""A model's increment over the baseline prediction, and weighting of increments on inner predictions."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ooc.predictors.variant_weights import VariantWeights
from ooc.stats.regression import apply_inverse_link, backtrack_step, compute_logistic_loss
from ooc.validation.splits.folds import NestedSplit
from ooc.validation.training.baselines import Baselines, DesignColumns

_MAX_ITERATIONS = 200


@dataclass(frozen=True)
class PredictionIncrement:
    """What one outer fit adds to the baseline, on the link scale: design @ coefficients + Z @ weights."""

    by_fold: Mapping[int, np.ndarray]  # the test fold from the outer fit, each inner fold from its inner fit
    coefficients: np.ndarray
    weights: VariantWeights | None = None  # kept only for a model that is to be saved


def sum_increments(
    increments: Sequence[PredictionIncrement], factors: Sequence[float], constant: float = 0.0
) -> PredictionIncrement:
    """Return the sum of `factors` times `increments`, plus `constant`, on the folds that all increments have."""
    folds = [fold for fold in increments[0].by_fold if all(fold in increment.by_fold for increment in increments)]
    increments_and_factors = list(zip(increments, factors, strict=True))
    by_fold = {
        fold: sum(factor * increment.by_fold[fold] for increment, factor in increments_and_factors) + constant
        for fold in folds
    }
    coefficients = np.sum([factor * increment.coefficients for increment, factor in increments_and_factors], axis=0)
    coefficients[0] += constant
    weights = [
        increment.weights * factor for increment, factor in increments_and_factors if increment.weights is not None
    ]
    total_weights = functools.reduce(operator.add, weights) if weights else None
    return PredictionIncrement(by_fold, coefficients, total_weights)  # type: ignore[arg-type]


def get_held_out_by_fold(split: NestedSplit) -> dict[int, tuple[int, ...]]:
    """Map the test fold and each inner fold of `split` to the held-out folds of the fit that predicts it."""
    return {**dict.fromkeys(split.outer, split.outer), **split.inner}


def compute_term_increment(baselines: Baselines, split: NestedSplit, columns: DesignColumns) -> PredictionIncrement:
    """Return the increment of the regression on `columns`, which include terms such as PCs, over the baseline."""

    def compute_coefficient_difference(held_out: tuple[int, ...]) -> np.ndarray:
        return baselines.get_coefficients(held_out, columns) - baselines.get_coefficients(
            held_out, baselines.covariate_columns
        )

    by_fold = {
        fold: baselines.design[fold] @ compute_coefficient_difference(held_out)
        for fold, held_out in get_held_out_by_fold(split).items()
    }
    return PredictionIncrement(by_fold, compute_coefficient_difference(split.outer))


def _solve_nonnegative_least_squares(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    if matrix.shape[1] == 1:
        return np.array([max(0.0, target @ matrix[:, 0]) / max(matrix[:, 0] @ matrix[:, 0], 1e-300)])
    from scipy.optimize import nnls  # slow to import, and needed only for stacks

    return nnls(matrix, target)[0]


def fit_nonnegative_weights(
    increments: Sequence[PredictionIncrement],
    baselines: Baselines,
    split: NestedSplit,
    columns: DesignColumns,
    fixed_increment: PredictionIncrement | None = None,
) -> tuple[np.ndarray, float]:
    """Fit a non-negative factor for each of `increments` on the inner folds that they all have.

    The regression on `columns`, plus any `fixed_increment`, is an offset. Returns the factors and a constant, which a
    logistic model needs to match the case fraction. The constant is 0 for a quantitative trait.
    """
    folds = [fold for fold in split.inner if all(fold in increment.by_fold for increment in increments)]
    matrix = np.column_stack([np.concatenate([increment.by_fold[fold] for fold in folds]) for increment in increments])
    offset = np.concatenate([baselines.predict_link(split.inner[fold], columns, fold) for fold in folds])
    if fixed_increment:
        offset = offset + np.concatenate([fixed_increment.by_fold[fold] for fold in folds])
    values = np.concatenate([baselines.values[fold] for fold in folds])
    if not baselines.trait.is_binary:
        return _solve_nonnegative_least_squares(matrix, values - offset), 0.0
    # Iteratively reweighted least squares. The prior is weak, but keeps the factors finite under separation.
    prior = 0.3 * np.diag(matrix.std(axis=0))

    def compute_loss(parameters: np.ndarray) -> float:
        """Return the penalized loss at `parameters`: the factors, then the constant."""
        link = offset + matrix @ parameters[:-1] + parameters[-1]
        return compute_logistic_loss(link, values) + ((prior @ parameters[:-1]) ** 2).sum() / 2

    factors = np.zeros(len(increments))
    constant = 0.0
    for _ in range(_MAX_ITERATIONS):
        combined_increment = matrix @ factors + constant
        probabilities = apply_inverse_link(offset + combined_increment, True)
        variance = (probabilities * (1 - probabilities)).clip(min=1e-4)
        working_response = combined_increment + (values - probabilities) / variance
        sqrt_variance = np.sqrt(variance)
        column_means = variance @ matrix / variance.sum()
        response_mean = variance @ working_response / variance.sum()
        weighted_matrix = np.vstack([(matrix - column_means) * sqrt_variance[:, None], prior])
        next_factors = _solve_nonnegative_least_squares(
            weighted_matrix, np.r_[(working_response - response_mean) * sqrt_variance, np.zeros(len(increments))]
        )
        parameters = np.r_[factors, constant]
        step = np.r_[next_factors, response_mean - column_means @ next_factors] - parameters
        # With a nearly separated offset, a full step overshoots.
        parameters += backtrack_step(compute_loss, parameters, step, tolerance=1e-9)
        factors = parameters[:-1]
        constant = float(parameters[-1])
        if np.abs(matrix @ factors + constant - combined_increment).max() < 1e-7:
            break
    return factors, constant if factors.any() else 0.0
