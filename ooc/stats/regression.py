"""Linear and logistic regression on a few covariates, with optional sample weights and offset."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from ooc.engine.driver_threads import compute_cross_product, multiply_tall

_COLLINEARITY_TOLERANCE = 1e-10  # relative to the largest eigenvalue, with every column scaled to norm 1
_CHUNK_CELL_COUNT = 1 << 20
_SEPARATION_PENALTY = 1e-3  # keeps the effect of a category without cases finite; otherwise negligible
_MAX_NEWTON_STEP_COUNT = 100


def compute_whitening_matrix(gram: np.ndarray) -> np.ndarray:
    """Return T (rank, columns) such that X T' is an orthonormal basis of X, given `gram` = X'X. T'T inverts X'X."""
    norms = np.sqrt(np.diag(gram))
    inverse_norms = np.divide(1, norms, out=np.zeros(len(gram)), where=norms > 0)
    eigenvalues, eigenvectors = np.linalg.eigh(gram * np.outer(inverse_norms, inverse_norms))
    is_retained = eigenvalues > _COLLINEARITY_TOLERANCE * eigenvalues[-1]
    return (eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])).T * inverse_norms


def orthonormalize_columns(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the columns of `matrix`, which may be collinear."""
    if not matrix.shape[1]:
        return matrix
    return multiply_tall(matrix, compute_whitening_matrix(compute_cross_product(matrix, matrix)).T)


def compute_gram_matrix(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return X'WX for `design` X (samples, columns) and non-negative `weights` (samples,), without copying X whole."""
    gram = np.zeros((design.shape[1], design.shape[1]))
    row_count = max(1, _CHUNK_CELL_COUNT // max(design.shape[1], 1))
    for start in range(0, len(design), row_count):
        rows = slice(start, start + row_count)
        weighted = design[rows] * np.sqrt(weights[rows], dtype=float)[:, None]
        gram += np.dot(weighted.T, weighted)
    return gram


def solve_normal_equations(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return least-squares coefficients from `gram` = X'X and `moments` = X'y. Collinear columns split their effect."""
    transform = compute_whitening_matrix(gram)
    return transform.T @ (transform @ moments)


def apply_inverse_link(link: np.ndarray, binary: bool) -> np.ndarray:
    """Convert the linear predictor `link` to the trait's scale: a probability if `binary`."""
    return expit(link) if binary else link


def compute_logistic_loss(link: np.ndarray, response: np.ndarray, sample_weights: np.ndarray | None = None) -> float:
    """Return the negative log-likelihood of the 0/1 `response` at the log odds `link`. All arrays are (samples,)."""
    losses = np.logaddexp(0, link) - response * link
    return float(losses.sum() if sample_weights is None else losses @ sample_weights)


def backtrack_step(
    compute_loss: Callable[[np.ndarray], float], parameters: np.ndarray, step: np.ndarray, tolerance: float = 0.0
) -> np.ndarray:
    """Return `step`, halved until adding it to `parameters` increases the loss by at most `tolerance` * (1 + loss)."""
    loss = compute_loss(parameters)
    while compute_loss(parameters + step) > loss + tolerance * (1 + loss):
        step = step / 2
    return step


def fit_regression(
    design: np.ndarray,
    response: np.ndarray,
    binary: bool,
    start: np.ndarray | None = None,
    *,
    sample_weights: np.ndarray | None = None,
    offset: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return the coefficients (columns,) of `response` (samples,) on `design` (samples, columns).

    The fit is least squares or, if `binary`, logistic regression by Newton's method from the coefficients `start`.
    A sample with the non-negative weight w in `sample_weights` counts as w copies. `offset` is a fixed term of the
    linear predictor.
    """
    if sample_weights is None:
        gram = design.T @ design
        sample_weights = np.ones(len(design))
    else:
        gram = compute_gram_matrix(design, sample_weights)
    if not binary:
        return solve_normal_equations(gram, design.T @ (sample_weights * (response - offset)))
    penalty = _SEPARATION_PENALTY * gram / sample_weights.sum()

    def compute_loss(coefficients: np.ndarray) -> float:
        loss = compute_logistic_loss(design @ coefficients + offset, response, sample_weights)
        return loss + coefficients @ penalty @ coefficients / 2

    coefficients = np.zeros(design.shape[1]) if start is None else start
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        mean = expit(design @ coefficients + offset)
        gradient = design.T @ (sample_weights * (response - mean)) - penalty @ coefficients
        step = solve_normal_equations(
            compute_gram_matrix(design, sample_weights * mean * (1 - mean)) + penalty, gradient
        )
        if gradient @ step > 1:  # far from the optimum, Newton's step can overshoot
            step = backtrack_step(compute_loss, coefficients, step)
        coefficients = coefficients + step
        if gradient @ step < 1e-8:
            break
    return coefficients
