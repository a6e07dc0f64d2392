"""The restricted likelihood of y = X b + g + e, from the spectrum of A = P K P.

With K scaled to a mean diagonal of 1, P y has variance s2 V, where V = h2 A + (1 - h2) I. With d degrees of
freedom and s2 profiled out, the deviance is d log(y' V^-1 y) + log det V.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.stats.mixed_model.lanczos import Spectrum

MAX_H2 = 0.999  # at 1, V is singular whenever K is
H2_GRID = np.r_[0, 1 / (1 + np.geomspace(1e4, 1 / MAX_H2 - 1, 22))[:-1], MAX_H2]
_MIN_EIGENVALUE_DEVIATION = 1e-5  # a smaller standard deviation of the eigenvalues is rounding error


class RemlOptimum(NamedTuple):
    h2: float
    se: float  # from the average information; NaN if the data carry no information on h2
    mc_error: float  # the standard deviation of h2 over sets of probes, if the traces are from probes
    variance: float  # s2, for a P y of norm 1
    deviance: float  # less that at an h2 of 0


def _compute_variances(nodes: np.ndarray, h2: float | np.ndarray) -> np.ndarray:
    return 1 + np.multiply.outer(h2, nodes - 1)


def _compute_mean_derivative(spectrum: Spectrum, h2: float) -> float:
    """Return the derivative of log det V with respect to `h2`, per degree of freedom."""
    return spectrum.weights @ ((spectrum.nodes - 1) / _compute_variances(spectrum.nodes, h2))


def _compute_derivative_deviation(spectrum: Spectrum, h2: float) -> float:
    """Return the standard deviation, over the nodes, of the terms that `_compute_mean_derivative` averages."""
    derivatives = (spectrum.nodes - 1) / _compute_variances(spectrum.nodes, h2)
    return float(np.sqrt(spectrum.weights @ (derivatives - spectrum.weights @ derivatives) ** 2))


def _reweight_spectrum(response: Spectrum, h2: float) -> Spectrum:
    """Return `response` with each node weighted by its fraction of y' V^-1 y."""
    contributions = response.weights / _compute_variances(response.nodes, h2)
    return Spectrum(response.nodes, contributions / contributions.sum())


def _search_h2(response: Spectrum, trace: Spectrum) -> float:
    """Return the h2 of minimum deviance: a grid brackets the best local optimum, and Brent's method refines it."""
    from scipy.optimize import brentq  # slow to import

    def compute_slope(h2: float) -> float:
        return _compute_mean_derivative(trace, h2) - _compute_mean_derivative(_reweight_spectrum(response, h2), h2)

    quadratic = 1 / _compute_variances(response.nodes, H2_GRID) @ response.weights
    index = int((np.log(quadratic) + np.log(_compute_variances(trace.nodes, H2_GRID)) @ trace.weights).argmin())
    direction = -1 if compute_slope(H2_GRID[index]) >= 0 else 1
    while 0 <= index + direction < len(H2_GRID) and direction * compute_slope(H2_GRID[index + direction]) < 0:
        index += direction
    if not 0 <= index + direction < len(H2_GRID):
        return float(H2_GRID[index])
    low, high = sorted(H2_GRID[[index, index + direction]])
    return float(brentq(compute_slope, low, high, xtol=1e-9))


def maximize_likelihood(response: Spectrum, traces: Sequence[Spectrum], degrees_of_freedom: int) -> RemlOptimum:
    """Maximize the restricted likelihood over h2, given the spectrum of the `response` P y.

    `traces` has the exact eigenvalues, or one spectrum per probe. The weights of every spectrum sum to 1.
    """
    nodes, weights = map(np.concatenate, zip(*traces, strict=True))
    trace = Spectrum(nodes, weights / len(traces))
    if _compute_derivative_deviation(trace, 0.0) < _MIN_EIGENVALUE_DEVIATION:
        return RemlOptimum(0.0, np.nan, np.nan, 1 / degrees_of_freedom, 0.0)
    h2 = _search_h2(response, trace)
    deviation = _compute_derivative_deviation(_reweight_spectrum(response, h2), h2)
    se = np.sqrt(2 / degrees_of_freedom) / deviation if deviation else np.nan
    # A probe's estimate of the slope has a variance of at most 2 deviation^2 / d. Computed from all the nodes, that is
    # far more stable than the variance between probes.
    slope_error = _compute_derivative_deviation(trace, h2) * np.sqrt(2 / degrees_of_freedom / len(traces))
    variance = response.weights @ (1 / _compute_variances(response.nodes, h2)) / degrees_of_freedom
    mean_log_variance = trace.weights @ np.log(_compute_variances(trace.nodes, h2))
    deviance = degrees_of_freedom * (np.log(variance * degrees_of_freedom) + mean_log_variance)
    mc_error = se**2 * degrees_of_freedom / 2 * slope_error
    return RemlOptimum(h2, float(se), float(mc_error), float(variance), float(deviance))


def search_h2_with_fixed_effects(eigenvalues: np.ndarray, effects: np.ndarray, response: np.ndarray) -> float:
    """Return the REML h2 of `response` with further fixed `effects` W (rows, rank), both in the eigenbasis of A.

    The deviance gains log det(W' V^-1 W). A grid brackets its best local minimum, and Brent's method refines it.
    """
    from scipy.optimize import minimize_scalar  # slow to import

    columns = np.vstack([effects.T, response])
    degrees_of_freedom = len(effects) - effects.shape[1]

    def compute_deviance(h2: float) -> float:
        variances = h2 * eigenvalues + (1 - h2)
        whitened = columns * (1 / np.sqrt(variances))
        gram = whitened @ whitened.T
        gram[-1, -1] += np.finfo(float).tiny  # keeps it positive definite if `response` is 0
        log_pivots = 2 * np.log(np.linalg.cholesky(gram).diagonal())
        return np.log(variances).sum() + log_pivots[:-1].sum() + degrees_of_freedom * log_pivots[-1]

    grid = H2_GRID[::2]
    deviances = [compute_deviance(h2) for h2 in grid]
    index = int(np.argmin(deviances))
    low, high = grid[np.clip([index - 1, index + 1], 0, len(grid) - 1)]
    optimum = minimize_scalar(compute_deviance, bounds=(low, high), options={"xatol": 1e-3 * (high - low)})
    return float(optimum.x if optimum.fun < deviances[index] else grid[index])
