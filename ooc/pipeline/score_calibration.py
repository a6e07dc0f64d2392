"""Estimate, from the training cohort, how a score is distributed in new samples.

A training sample's score includes a multiple of its own residual, which inflates the variance many times when
variants outnumber samples. There are three estimates of the variance in new samples, and their median is used:

- In-sample: right for a score with few variants or with external weights, and otherwise too large.
- Between segments: the genome is cut into segments, and the sample's own residual is a term common to their partial
  scores, so it cancels from their variance. This omits covariance between segments, which families have.
- Out-of-fold: includes that covariance, but describes the folds' weights, which can differ much from a sparse score's.
"""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.genotypes.view import Genotypes
from ooc.models.score_distribution import ScoreDistribution
from ooc.stats.regression import solve_normal_equations

_SEGMENT_COUNT = 16  # one column each, in one pass
_MAX_COMMON_FRACTION = 0.5  # a score within one segment has no contrast between segments
_MIN_DEGREES_OF_FREEDOM = 30  # of the out-of-fold estimate
_SLOPE_PRIOR_SD = 0.2  # of the log variance, per standard deviation of a PC
_BOUND_QUANTILES = (0.005, 0.995)


class FoldScores(NamedTuple):
    """One fold's predictions by a model that was trained without it."""

    sample_indices: np.ndarray
    values: np.ndarray  # the score plus an unknown combination of the columns of `design`
    design: np.ndarray


def assign_segments(variants: pd.DataFrame) -> np.ndarray:
    """Return the segment of each row of `variants` (chrom, pos). Segments are contiguous and hold equal counts."""
    order = np.lexsort((variants["pos"].to_numpy(), pd.factorize(variants["chrom"])[0]))
    segments = np.empty(len(order), np.int8)
    segments[order] = np.arange(len(order)) * _SEGMENT_COUNT // max(len(order), 1)
    return segments


def _fit_log_variance_slopes(variances: np.ndarray, pcs: np.ndarray) -> np.ndarray:
    """Return the slopes of a gamma regression, with log link and a normal prior, of `variances` on `pcs`."""
    if not pcs.shape[1] or not variances.any():
        return np.zeros(pcs.shape[1])
    from scipy.optimize import minimize  # slow to import

    ratios = variances / variances.mean()
    design = np.column_stack([np.ones(len(pcs)), pcs])
    penalty = np.r_[0, np.full(pcs.shape[1], ratios.var() / _SLOPE_PRIOR_SD**2)]

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_means = design @ coefficients
        relative = ratios * np.exp(-log_means)
        loss = (relative + log_means).sum() + penalty @ coefficients**2 / 2
        return loss / len(pcs), ((1 - relative) @ design + penalty * coefficients) / len(pcs)

    return minimize(compute_loss_and_gradient, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B").x[1:]


def _estimate_out_of_fold_variance(
    folds: Iterable[FoldScores], pcs: np.ndarray, variance_ratios: np.ndarray
) -> float | None:
    """Return the residual variance within `folds`, relative to `variance_ratios`; None if they are too small."""
    sum_of_squares = 0.0
    degrees_of_freedom = 0
    for fold in folds:
        precision_roots = variance_ratios[fold.sample_indices] ** -0.5
        design = np.column_stack([fold.design, pcs[fold.sample_indices]]) * precision_roots[:, None]
        values = fold.values * precision_roots
        coefficients, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-6)
        sum_of_squares += ((values - design @ coefficients) ** 2).sum()
        degrees_of_freedom += len(values) - int(rank)
    return sum_of_squares / degrees_of_freedom if degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM else None


def estimate_score_distribution(
    genotypes: Genotypes,
    segments: np.ndarray,
    weights: np.ndarray,
    mean_weights: np.ndarray,
    pcs: np.ndarray,
    folds: Iterable[FoldScores],
) -> ScoreDistribution | None:
    """Estimate the distribution of the score `genotypes` x `weights` in one pass; None if the score is constant.

    `genotypes` are centered and not scaled. `segments`, `weights` and `mean_weights` have a value for each variant;
    `mean_weights` give the score's regression on the PCs. `pcs` is (samples, PCs), centered.
    """
    if not weights.any():
        return None
    segment_weights = np.zeros((len(weights), _SEGMENT_COUNT), np.float32)
    segment_weights[np.arange(len(weights)), segments] = weights - mean_weights
    partial_scores = genotypes.combine(segment_weights)
    design = np.column_stack([np.ones(len(pcs)), pcs])
    partial_scores -= design @ solve_normal_equations(design.T @ design, design.T @ partial_scores)
    squared_scores = partial_scores.sum(axis=1) ** 2
    if not squared_scores.any():
        return None

    # Each weighted variant carries an equal part of the common term.
    segment_fractions = np.bincount(segments[weights != 0]) / np.count_nonzero(weights)
    common_fraction = min(float(segment_fractions @ segment_fractions), _MAX_COMMON_FRACTION)
    sample_variances = ((partial_scores**2).sum(axis=1) - common_fraction * squared_scores) / (1 - common_fraction)

    slopes = _fit_log_variance_slopes(sample_variances.clip(min=0), pcs)
    lower, upper = np.quantile(pcs @ slopes, _BOUND_QUANTILES).round(2).tolist()
    variance_ratios = np.exp(np.clip(pcs @ slopes, lower, upper))
    in_sample = float(np.mean(squared_scores / variance_ratios))
    between_segments = float(np.mean(sample_variances / variance_ratios))
    out_of_fold = _estimate_out_of_fold_variance(folds, pcs, variance_ratios)
    variance = (
        between_segments if out_of_fold is None else statistics.median([in_sample, between_segments, out_of_fold])
    )
    if variance <= 0:
        variance = in_sample

    independent_variance = weights**2 @ (genotypes.center * (1 - genotypes.center / 2)) * 2 / genotypes.ploidy
    covariance_fraction = np.clip(1 - independent_variance / (variance * variance_ratios.mean()), 0, 1)
    return ScoreDistribution(
        float(np.log(variance)), tuple(slopes.tolist()), (lower, upper), float(covariance_fraction)
    )
