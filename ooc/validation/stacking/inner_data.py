"""The inner folds of one outer fit, on which a stack's weights are estimated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.stats.regression import apply_inverse_link, compute_logistic_loss
from ooc.validation.splits.folds import NestedSplit
from ooc.validation.training.baselines import Baselines
from ooc.validation.training.increments import PredictionIncrement


class InnerData(NamedTuple):
    """The trait and its baseline on the inner folds that some increments all have."""

    folds: list[int]
    values: np.ndarray
    baseline_link: np.ndarray
    is_binary: bool
    fold_indices: np.ndarray  # of each sample

    @classmethod
    def from_increments(
        cls, increments: Sequence[PredictionIncrement], baselines: Baselines, split: NestedSplit
    ) -> InnerData:
        folds = [fold for fold in split.inner if all(fold in increment.by_fold for increment in increments)]
        links = [baselines.predict_link(split.inner[fold], baselines.covariate_columns, fold) for fold in folds]
        values = np.concatenate([baselines.values[fold] for fold in folds])
        fold_indices = np.repeat(folds, list(map(len, links)))
        return cls(folds, values, np.concatenate(links), baselines.trait.is_binary, fold_indices)

    def get_predictions(self, increment: PredictionIncrement) -> np.ndarray:
        """Return `increment` on the link scale, aligned with `values`."""
        return np.concatenate([increment.by_fold[fold] for fold in self.folds])

    def compute_deviance(self, increment: PredictionIncrement) -> float:
        """Return -2 log likelihood of the baseline plus `increment`, up to a constant."""
        link = self.baseline_link + self.get_predictions(increment)
        if self.is_binary:
            return 2 * compute_logistic_loss(link, self.values)
        return float(len(link) * np.log(max((self.values - link) @ (self.values - link), 1e-300)))

    def compute_score_test(self, offset: np.ndarray, column: np.ndarray) -> tuple[float, float]:
        """Return the score and the Fisher information, at 0, of a slope on `column` beside the baseline + `offset`."""
        mean = apply_inverse_link(self.baseline_link + offset, self.is_binary)
        residual = self.values - mean
        if self.is_binary:
            return float(residual @ column), float(mean * (1 - mean) @ column**2)
        variance = max(float(residual.var()), 1e-300)
        return float(residual @ column) / variance, float(column @ column) / variance

    def estimate_design_effect(self, increment: PredictionIncrement) -> float:
        """Return the factor, at least 1, by which correlated errors of `increment` inflate a likelihood ratio.

        Where folds hold whole families, relatives share their error, and the folds' mean errors vary more than those of
        independent samples. The estimate is their mean chi-square, less two of its standard errors under the null.
        """
        predictions = self.get_predictions(increment)
        tests = [self.compute_score_test(predictions, 1.0 * (self.fold_indices == fold)) for fold in self.folds]
        chi_squares = [score**2 / max(information, 1e-300) for score, information in tests]
        return max(1.0, float(np.mean(chi_squares) - 2 * np.sqrt(2 / len(chi_squares))))
