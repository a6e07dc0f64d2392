"""Accuracy beyond the ancestry that the PCs describe.

The PCs are regressed out within each fold. One regression over all folds leaves the differences between the folds'
PC coefficients in the prediction, and each fold's coefficients deviate against that fold's phenotypes. With two
populations, that gave r = -0.15 on a trait without causal variants.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ooc.stats.regression import compute_whitening_matrix, solve_normal_equations

_MIN_BLOCK_SIZE = 12
_MIN_RESIDUAL_FRACTION = 1e-4  # of a score's norm in a block; a smaller residual is rounding error
_MIN_SCORE_FRACTION = 1e-9  # of the target's norm in a block; a smaller score is rounding error


@dataclass(frozen=True)
class AdjustedScores:
    """A target and each model's score, both residualised within blocks of folds."""

    target: np.ndarray  # (samples,)
    scores: np.ndarray  # (samples, models): unit variance in each block, or 0 where the model adds nothing
    degrees_of_freedom: int


def merge_small_folds(fold_rows: Iterable[np.ndarray], min_size: int) -> list[np.ndarray]:
    """Concatenate consecutive arrays of `fold_rows` until each has `min_size` rows, or only one is left."""
    blocks: list[np.ndarray] = []
    for rows in fold_rows:
        if blocks and len(blocks[-1]) < min_size:
            blocks[-1] = np.r_[blocks[-1], rows]
        else:
            blocks.append(rows)
    if len(blocks) > 1 and len(blocks[-1]) < min_size:
        blocks[-2:] = [np.concatenate(blocks[-2:])]
    return blocks


def adjust_scores(
    target: np.ndarray, scores: np.ndarray, regressors: np.ndarray, fold_rows: Iterable[np.ndarray]
) -> AdjustedScores:
    """Residualise `target` (samples,) and `scores` (samples, models) on an intercept and `regressors` in each fold.

    Scores are also standardised in each fold. A fold's scale is tuned on the other folds' phenotypes, so weighting
    the folds by it would bias the pooled correlation downward.
    """
    target_residuals = np.zeros(len(target))
    standardized_scores = np.zeros(scores.shape)
    degrees_of_freedom = 0
    for rows in merge_small_folds(fold_rows, max(_MIN_BLOCK_SIZE, 2 * (regressors.shape[1] + 1))):
        design = np.column_stack([np.ones(len(rows)), regressors[rows] - regressors[rows].mean(axis=0)])
        basis = design @ compute_whitening_matrix(design.T @ design).T
        block_degrees_of_freedom = max(len(rows) - basis.shape[1], 0)
        degrees_of_freedom += block_degrees_of_freedom
        target_residuals[rows] = target[rows] - basis @ (basis.T @ target[rows])
        centered = scores[rows] - scores[rows].mean(axis=0)
        residuals = centered - basis @ (basis.T @ centered)
        norms = np.linalg.norm(residuals, axis=0)
        min_norms = np.maximum(
            _MIN_RESIDUAL_FRACTION * np.linalg.norm(centered, axis=0),
            _MIN_SCORE_FRACTION * np.linalg.norm(target[rows]),
        )
        standardized_scores[rows] = (
            residuals * np.sqrt(block_degrees_of_freedom) / np.where(norms > min_norms, norms, np.inf)
        )
    return AdjustedScores(target_residuals, standardized_scores, degrees_of_freedom)


def residualize_columns(values: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return the least-squares residuals of `values` (samples, columns) on `design`."""
    return values - design @ solve_normal_equations(design.T @ design, design.T @ values)


def compute_explained_fractions(values: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return the fraction of each column's variance that `design` explains; NaN for a constant column."""
    variances = np.where(np.ptp(values, axis=0), values.var(axis=0), np.nan)
    return 1 - residualize_columns(values, design).var(axis=0) / variances
