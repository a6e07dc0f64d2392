"""Odds ratios and risk strata of a score for a binary trait."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from ooc.stats.regression import compute_whitening_matrix, fit_regression

_DECILE_COUNT = 10
_TOP_PERCENTS = (5, 1)
_MAX_LOG_ODDS_RATIO = 700  # exp overflows above 709


def _exponentiate_interval(name: str, log_odds_ratio: float, margin: float) -> dict[str, float]:
    """Return exp(`log_odds_ratio`) and exp(`log_odds_ratio` -/+ `margin`) as `name`, `name_low` and `name_high`."""
    bounds = np.exp(np.minimum(log_odds_ratio + margin * np.array([0, -1, 1]), _MAX_LOG_ODDS_RATIO))
    return dict(zip([name, f"{name}_low", f"{name}_high"], bounds.tolist(), strict=True))


def estimate_odds_ratio_per_sd(
    observed: np.ndarray, score: np.ndarray, covariates: np.ndarray, critical_value: float
) -> dict[str, float]:
    """Regress the 0/1 `observed` on the standardised `score`, adjusted for `covariates`, which include an intercept.

    The Wald interval extends `critical_value` standard errors each way. All values are NaN if `score` is 0 or
    `observed` has one class.
    """
    if not (score.any() and np.ptp(observed)):
        return _exponentiate_interval("odds_ratio_per_sd", np.nan, np.nan)
    design = np.column_stack([covariates, score])
    coefficients = fit_regression(design, observed, binary=True)
    probabilities = expit(design @ coefficients)
    whitening_matrix = compute_whitening_matrix((design.T * (probabilities * (1 - probabilities))) @ design)
    standard_error = float(np.linalg.norm(whitening_matrix[:, -1]))
    return _exponentiate_interval("odds_ratio_per_sd", coefficients[-1], critical_value * standard_error)


def _select_strata(score: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each stratum's name and row mask. Tied scores share a stratum."""
    quantiles = (pd.Series(score).rank().to_numpy() - 0.5) / len(score)
    deciles = (quantiles * _DECILE_COUNT).astype(int)
    for decile in range(_DECILE_COUNT):
        yield f"decile {decile + 1}", deciles == decile
    for percent in _TOP_PERCENTS:
        yield f"top {percent}%", quantiles > 1 - percent / 100


def tabulate_risk(
    observed: np.ndarray, score: np.ndarray, prevalence: float | None, critical_value: float
) -> Iterator[dict[str, Any]]:
    """Yield a row for each non-empty stratum of `score`: its deciles, and its top 5% and 1%.

    `risk` reweights cases and controls to `prevalence`, if that is given. `odds_ratio` compares the stratum with
    all other samples, with 0.5 added to each count if any is 0; its interval is Woolf's, `critical_value` standard
    errors each way. Yields nothing if `score` is 0 or `observed` has one class.
    """
    if not (score.any() and np.ptp(observed)):
        return
    totals = np.array([observed.sum(), len(observed) - observed.sum()])
    class_weights = np.array([prevalence, 1 - prevalence]) / totals if prevalence else np.ones(2)
    for stratum, mask in _select_strata(score):
        if not mask.any():
            continue
        stratum_counts = np.array([observed[mask].sum(), (1 - observed[mask]).sum()])
        counts = np.array([stratum_counts, totals - stratum_counts])
        if not counts.all():
            counts += 0.5
        log_odds_ratio = np.log(counts[0, 0] * counts[1, 1] / (counts[0, 1] * counts[1, 0]))
        yield {
            "stratum": stratum,
            "n": int(mask.sum()),
            "cases": int(stratum_counts[0]),
            "risk": stratum_counts[0] * class_weights[0] / (stratum_counts @ class_weights),
            **_exponentiate_interval("odds_ratio", log_odds_ratio, critical_value * np.sqrt((1 / counts).sum())),
        }
