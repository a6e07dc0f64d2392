"""Outlier removal, per-level scaling and rank normalization of a training response."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ooc.stats.regression import fit_regression


@dataclass(frozen=True)
class ResponseTransform:
    """A transform of a quantitative response. It is applied to training rows only, never to held-out rows."""

    outlier_threshold: float | None  # in standard deviations of the residual; None keeps all samples
    use_rank_normalization: bool
    # Indicator columns of a categorical covariate. The residual is standardized within each of its levels.
    level_column_indices: tuple[int, ...] = ()

    def compute_level_indices(self, covariates: np.ndarray) -> np.ndarray:
        """Return the level of each row of `covariates` (samples, columns). The reference level is 0."""
        return (covariates[:, self.level_column_indices] > 0) @ np.arange(1, len(self.level_column_indices) + 1)

    def compute_level_scales(self, residual: np.ndarray, level_indices: np.ndarray) -> np.ndarray:
        """Return the root mean square of `residual` in each level, or its overall SD for an empty or all-zero level."""
        level_count = len(self.level_column_indices) + 1
        sample_counts = np.bincount(level_indices, minlength=level_count).clip(min=1)
        scales = np.sqrt(np.bincount(level_indices, residual**2, level_count) / sample_counts)
        return np.where(scales > 1e-6 * scales.max(), scales, residual.std())

    def __call__(self, response: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return the transformed `response` (samples,), NaN for outliers. Residuals are taken on `covariates`."""
        residual = response - covariates @ fit_regression(covariates, response, binary=False)
        if self.level_column_indices:
            level_indices = self.compute_level_indices(covariates)
            response = residual = residual / self.compute_level_scales(residual, level_indices)[level_indices]
        max_residual = self.outlier_threshold * residual.std() if self.outlier_threshold else np.inf
        is_inlier = np.abs(residual) <= max_residual
        if self.use_rank_normalization:
            return ndtri((pd.Series(residual).where(is_inlier).rank().to_numpy() - 0.5) / is_inlier.sum())
        return np.where(is_inlier, response, np.nan)
