"""Paired tests between models that predict the same samples."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from ooc.validation.evaluation.metrics import Z_95, Accuracy, compute_two_sided_p, iterate_accuracies

_COMPARISON_COLUMNS = ["trait", "model", "other", "n", "r", "r_other", "r_between", "difference", "low", "high", "p"]


def compute_williams_variance(first_r: float, second_r: float, r_between: float, sample_count: int) -> float:
    """Return the variance of `first_r` - `second_r`, two correlations with the same variable.

    `r_between` is the correlation of the two predictions. The formula is from Williams (1959), as given by Steiger
    (1980).
    """
    determinant = max(1 - first_r**2 - second_r**2 - r_between**2 + 2 * first_r * second_r * r_between, 0)
    numerator = (
        2 * (sample_count - 1) / (sample_count - 3) * determinant
        + ((first_r + second_r) / 2) ** 2 * (1 - r_between) ** 3
    )
    return numerator / ((sample_count - 1) * max(1 + r_between, 1e-12))


def _compare_pair(first: Accuracy, second: Accuracy) -> list[float]:
    """Return the values of the columns from r to p in `_COMPARISON_COLUMNS`.

    Williams' variance assumes normal data, so the distribution-free variance is used where it is larger.
    """
    sample_count = len(first.standardized_increment)
    difference = first.r - second.r
    r_between = float(np.clip(first.standardized_increment @ second.standardized_increment / sample_count, -1, 1))
    estimates = [first.r, second.r, r_between, difference]
    if sample_count < 4:
        return [*estimates, -2.0, 2.0, 1.0]
    if r_between > 1 - 1e-12 or not (first.standardized_increment.any() or second.standardized_increment.any()):
        return [*estimates[:3], 0.0, 0.0, 0.0, 1.0]
    both_vary = first.standardized_increment.any() and second.standardized_increment.any()
    normal_variance = (
        compute_williams_variance(first.r, second.r, r_between, sample_count)
        if both_vary
        else (1 - difference**2) ** 2 / (sample_count - 3)
    )
    variance = max(normal_variance, (first.influence - second.influence).var() / (sample_count - 3), 1e-24)
    standard_error = np.sqrt(
        max(model.variance_inflation + model.tuning_inflation / 2 for model in (first, second)) * variance
    )
    low, high = sorted([difference, first.clipped_r - second.clipped_r])
    return [
        *estimates,
        low - Z_95 * standard_error,
        high + Z_95 * standard_error,
        compute_two_sided_p(max(low, -high, 0) / standard_error),
    ]


def compare_models(
    predictions: pd.DataFrame,
    models: Sequence[str],
    *,
    external_models: Collection[str] = (),
    cross_validated: bool = True,
) -> pd.DataFrame:
    """Return a row for each trait and pair of models, in which the model with the higher r is first.

    The arguments are those of `compute_metrics`.
    """
    rows = []
    for trait, table in predictions.groupby("trait", sort=False, observed=True):
        ranked = sorted(
            iterate_accuracies(table, models, external_models, cross_validated), key=lambda item: -item[1].r
        )
        rows += [
            [trait, model, other, len(table), *_compare_pair(first, second)]
            for (model, first), (other, second) in itertools.combinations(ranked, 2)
        ]
    return pd.DataFrame(rows, columns=_COMPARISON_COLUMNS)
