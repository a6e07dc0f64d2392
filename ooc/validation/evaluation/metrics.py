"""Accuracy of predictions for samples that the models did not train on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, ndtri

from ooc.stats.liability import compute_liability_r2

Z_95 = float(ndtri(0.975))
_CROSS_VALIDATION_INFLATION = 2.0  # folds train on each other, which up to doubles the variance of a pooled statistic
_MIN_RELATIVE_STANDARD_DEVIATION = 1e-12  # relative to the trait's; a smaller increment is rounding error


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r, or 0 if `first` or `second` is constant."""
    first = first - first.mean()
    second = second - second.mean()
    norm_product = np.sqrt((first @ first) * (second @ second))
    return float(np.clip(first @ second / norm_product, -1, 1)) if norm_product else 0.0


def compute_two_sided_p(z: float) -> float:
    """Return the two-sided p-value of the non-negative normal statistic `z`, clipped to be above 0."""
    return float(np.clip(2 * ndtr(-z), np.finfo(float).tiny, 1))


def _standardize(values: np.ndarray, min_standard_deviation: float = 0.0) -> np.ndarray:
    """Return `values` with mean 0 and variance 1, or zeros if they vary by no more than `min_standard_deviation`."""
    standard_deviation = values.std()
    return (
        (values - values.mean()) / standard_deviation
        if standard_deviation > min_standard_deviation
        else np.zeros(len(values))
    )


@dataclass(frozen=True)
class Accuracy:
    """One model's r, with the statistics needed for its interval and for paired tests."""

    r: float
    standardized_increment: np.ndarray  # (samples,): model - baseline
    influence: np.ndarray  # (samples,): influence function of r; its variance / n is that of r for any distribution
    variance_inflation: float
    cross_validated: bool
    effective_count: int  # the sample count minus the coefficients, other than a mean, that were regressed out

    @classmethod
    def from_standardized(
        cls,
        target: np.ndarray,
        increment: np.ndarray,
        variance_inflation: float,
        cross_validated: bool,
        effective_count: int,
    ) -> Self:
        """Correlate `target` and `increment`, which have mean 0 and a mean square of at most 1."""
        r = float(np.clip(target @ increment / len(target), -1, 1))
        influence = target * increment - r * (target**2 + increment**2) / 2
        return cls(r, increment, influence, variance_inflation, cross_validated, effective_count)

    @property
    def clipped_r(self) -> float:
        """r, or 0 if it is negative and cross-validated.

        A fold with a high mean is predicted from a training set with a low mean, so the pooled r of a model without
        signal has a long negative tail. Such a value is not evidence of an association.
        """
        return max(self.r, 0.0) if self.cross_validated else self.r

    @property
    def tuning_inflation(self) -> float:
        """The additional variance inflation from tuning, which biases a small r downward.

        If a weak signal is by chance strong in the test fold, it is weak in the inner folds, so the score is scaled
        down in exactly that fold. The constants are from simulated nested cross-validations.
        """
        z = self.r * np.sqrt(self.effective_count)
        return float(np.interp(z, [3, 8], [1.5, 0])) if self.variance_inflation > 1 else 0.0

    @property
    def critical_values(self) -> np.ndarray:
        """The numbers of uninflated standard errors by which an interval extends below and above the estimate."""
        return Z_95 * np.sqrt(self.variance_inflation + np.array([0, self.tuning_inflation]))

    def compute_interval(self) -> dict[str, float]:
        """Return `r_low`, `r_high` and `p`, computed on Fisher's z scale.

        The variance is 1 / (n - 3), or the distribution-free variance where that is larger.
        """
        sample_count = self.effective_count
        if sample_count < 4:
            return {"r_low": -1.0, "r_high": 1.0, "p": 1.0}
        r, clipped_r = np.clip([self.r, self.clipped_r], -1 + 1e-12, 1 - 1e-12)
        standard_error = np.sqrt(max(1, self.influence.var() / (1 - r**2) ** 2) / (sample_count - 3))
        lower_margin, upper_margin = self.critical_values * standard_error
        return {
            "r_low": np.tanh(np.arctanh(r) - lower_margin),
            "r_high": np.tanh(np.arctanh(clipped_r) + upper_margin),
            "p": compute_two_sided_p(abs(np.arctanh(clipped_r)) * Z_95 / lower_margin),
        }


def get_variance_inflation(model: str, external_models: Collection[str], cross_validated: bool) -> float:
    """Return the factor on the variance of `model`'s statistics: 1 unless its folds train on each other."""
    return _CROSS_VALIDATION_INFLATION if cross_validated and model not in external_models else 1.0


def iterate_accuracies(
    table: pd.DataFrame, models: Sequence[str], external_models: Collection[str], cross_validated: bool
) -> Iterator[tuple[str, Accuracy]]:
    """Yield the name and accuracy of each of `models`. `table` has the predictions of one trait."""
    baseline = table["baseline"].to_numpy(float)
    target = table["observed"].to_numpy(float) - baseline
    min_standard_deviation = _MIN_RELATIVE_STANDARD_DEVIATION * target.std()
    target = _standardize(target)
    for model in models:
        increment = _standardize(table[model].to_numpy(float) - baseline, min_standard_deviation)
        variance_inflation = get_variance_inflation(model, external_models, cross_validated)
        yield model, Accuracy.from_standardized(target, increment, variance_inflation, cross_validated, len(target))


def _compute_placement_values(scores: np.ndarray, sorted_reference: np.ndarray) -> np.ndarray:
    """Return the fraction of `sorted_reference` below each of `scores`, with ties counting half."""
    below_counts = np.searchsorted(sorted_reference, scores, "left")
    below_or_tied_counts = np.searchsorted(sorted_reference, scores, "right")
    return (below_counts + below_or_tied_counts) / (2 * len(sorted_reference))


def compute_auc(is_case: np.ndarray, score: np.ndarray) -> tuple[float, float]:
    """Return the area under the ROC curve and its DeLong variance, or NaNs if `is_case` has only one class."""
    case_scores = np.sort(score[is_case])
    control_scores = np.sort(score[~is_case])
    if not len(case_scores) or not len(control_scores):
        return np.nan, np.nan
    case_placements = _compute_placement_values(case_scores, control_scores)
    control_placements = _compute_placement_values(control_scores, case_scores)
    variance = sum(
        placements.var() / (len(placements) - 1) if len(placements) > 1 else np.nan
        for placements in (case_placements, control_placements)
    )
    return float(case_placements.mean()), variance


def _compute_auc_columns(is_case: np.ndarray, score: np.ndarray, accuracy: Accuracy) -> dict[str, float]:
    """Return the AUC and its interval, computed on the logit scale.

    As with `Accuracy.clipped_r`, the upper bound treats a cross-validated AUC below 0.5 as 0.5.
    """
    auc, variance = compute_auc(is_case, score)
    standard_error = np.sqrt(variance) / (auc * (1 - auc)) if 0 < auc < 1 and variance > 0 else np.nan
    lower_margin, upper_margin = accuracy.critical_values * standard_error
    clipped_auc = max(auc, 0.5) if accuracy.cross_validated else auc
    return {
        "auc": auc,
        "auc_low": expit(logit(auc) - lower_margin),
        "auc_high": expit(logit(clipped_auc) + upper_margin),
    }


def compute_r2(observed: np.ndarray, predicted: np.ndarray, reference: np.ndarray | float, center: bool) -> float:
    """Return 1 - the squared error of `predicted` / that of `reference`. With `center`, errors are centered."""
    errors = observed - predicted, observed - reference
    error, reference_error = (values.var() if center else np.mean(values**2) for values in errors)
    return 1 - error / reference_error if reference_error else np.nan


def _iterate_metric_rows(
    table: pd.DataFrame,
    accuracies: Iterator[tuple[str, Accuracy]],
    binary: bool,
    prevalence: float | None,
    center: bool,
) -> Iterator[dict[str, Any]]:
    """Yield a row of metrics for each of `accuracies`. `table` has the predictions of one trait."""
    observed = table["observed"].to_numpy(float)
    baseline = table["baseline"].to_numpy(float)
    target = observed - baseline
    baseline_r2_total = compute_r2(observed, baseline, observed.mean(), center)
    fold_rows = list(table.groupby("fold", sort=False, observed=True).indices.values()) if "fold" in table else []
    case_fraction = float(observed.mean())
    auc_baseline = compute_auc(observed == 1, baseline)[0] if binary else np.nan
    for model, accuracy in accuracies:
        predicted = table[model].to_numpy(float)
        r = accuracy.r
        r2 = compute_r2(observed, predicted, baseline, center)
        r2_total = compute_r2(observed, predicted, observed.mean(), center)
        interval = accuracy.compute_interval()
        row = {
            "model": model,
            "n": len(target),
            "r": r,
            "r_low": interval["r_low"],
            "r_high": interval["r_high"],
            "r2": r2,
            "p": interval["p"],
            "r_raw": compute_correlation(observed, predicted),
            "r_fold_mean": np.mean(
                [compute_correlation(target[rows], accuracy.standardized_increment[rows]) for rows in fold_rows] or [r]
            ),
            "r2_total": r2_total,
            "r2_gain": r2_total - baseline_r2_total,
            "slope": r * target.std() / (predicted - baseline).std()
            if accuracy.standardized_increment.any()
            else np.nan,
        }
        if binary:
            row |= _compute_auc_columns(observed == 1, predicted, accuracy) | {
                "auc_baseline": auc_baseline,
                "r2_liability": compute_liability_r2(r2, prevalence or case_fraction, case_fraction)
                if 0 < case_fraction < 1
                else np.nan,
                "prevalence": prevalence or case_fraction,
                "case_share": case_fraction,
            }
        yield row


def compute_metrics(
    predictions: pd.DataFrame,
    models: Sequence[str],
    prevalences: Mapping[str, float | None] | None = None,
    *,
    external_models: Collection[str] = (),
    cross_validated: bool = True,
    center: bool = False,
) -> pd.DataFrame:
    """Return a row of metrics for each trait and model.

    predictions: has the columns trait, observed, baseline, one for each of `models`, and optionally fold.
    prevalences: has a key for each binary trait; None means the case fraction in `predictions`.
    external_models: the models that were trained on other data.
    cross_validated: False if `predictions` is of another cohort, so that all models are external.
    center: whether R2 ignores the mean error, as it always does in another cohort. A shift from the training mean is
    not variance in `predictions`.
    """
    rows = []
    prevalences = prevalences or {}
    for trait, table in predictions.groupby("trait", sort=False, observed=True):
        accuracies = iterate_accuracies(table, models, external_models, cross_validated)
        trait_rows = _iterate_metric_rows(
            table, accuracies, trait in prevalences, prevalences.get(trait), center or not cross_validated
        )
        rows += [{"trait": trait, **row} for row in trait_rows]
    return pd.DataFrame(rows)
