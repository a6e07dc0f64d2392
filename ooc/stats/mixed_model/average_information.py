"""Average-information REML: Newton steps on the (traits, traits) covariances S_k, kept positive semi-definite.

The parameters are the upper triangles of the S_k. With P the inverse of V after the fixed effects are projected out,
a = P y, and D_i the derivative of V, the gradient is (a' D_i a - tr(P D_i)) / 2 and the information a' D_i P D_j a / 2.
"""

import functools
from collections import deque
from typing import NamedTuple

import numpy as np

MAX_ITERATIONS = 60
# Lower bounds on eigenvalues, in units of the traits' variances. The residual's keeps V invertible.
_MIN_EFFECT_VARIANCE = 1e-9
_MIN_RESIDUAL_VARIANCE = 1e-3
_INFORMATION_RIDGE = 1e-4  # holds a parameter without information at its current value
_BARRIER_WEIGHTS = 10.0 ** -np.arange(0, 8, 1.5)
_MAX_CENTERING_STEPS = 30
_SECANT_COUNT = 3
_MAX_SECANT_CURVATURE = (
    2.0  # a step's squared length in standard errors, up to which the likelihood is nearly quadratic
)
_MAX_CURVATURE_RATIO = 5.0  # of observed to expected; a larger discrepancy is taken to be the solver's error
_MIN_SLACK = 1e-11  # closer to a bound, rounding would dominate the barrier


class LikelihoodDerivatives(NamedTuple):
    """The derivatives of the restricted log-likelihood at one value of the S_k."""

    gradient: np.ndarray  # (parameters,)
    information: np.ndarray  # (parameters, parameters)


@functools.cache
def get_symmetric_basis(trait_count: int) -> np.ndarray:
    """Return the derivatives of S with respect to its upper triangle, (parameters, traits, traits)."""
    rows, columns = np.triu_indices(trait_count)
    basis = np.zeros((len(rows), trait_count, trait_count))
    basis[np.arange(len(rows)), rows, columns] = basis[np.arange(len(rows)), columns, rows] = 1
    return basis


def pack_parameters(covariances: np.ndarray) -> np.ndarray:
    """Return the upper triangles of `covariances` (components, traits, traits), concatenated."""
    return covariances[:, *np.triu_indices(covariances.shape[1])].ravel()


def unpack_parameters(parameters: np.ndarray, trait_count: int) -> np.ndarray:
    """Invert `pack_parameters`."""
    basis = get_symmetric_basis(trait_count)
    return (parameters.reshape(-1, len(basis)) @ basis.reshape(len(basis), -1)).reshape(-1, trait_count, trait_count)


def pack_gradient(matrices: np.ndarray) -> np.ndarray:
    """Return the gradient of sum_k <S_k, `matrices`[k]> with respect to the parameters."""
    basis = get_symmetric_basis(matrices.shape[1])
    return (matrices.reshape(len(matrices), -1) @ basis.reshape(len(basis), -1).T).ravel()


def compute_working_variates(products: np.ndarray) -> np.ndarray:
    """Return each D_i a as (rows, traits, parameters), given `products` (components, rows, traits) = C_k a."""
    _, row_count, trait_count = products.shape
    variates = np.tensordot(products, get_symmetric_basis(trait_count), (2, 1))
    return variates.transpose(1, 3, 0, 2).reshape(row_count, trait_count, -1)


def _solve_constrained_step(gradient: np.ndarray, information: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Maximize g'd - d'Ad / 2 over the steps d that keep `slack` + d positive semi-definite, by a barrier method."""
    component_count, trait_count, _ = slack.shape
    step = np.linalg.solve(information, gradient)
    if np.linalg.eigvalsh(slack + unpack_parameters(step, trait_count)).min() > 0:
        return step
    basis = get_symmetric_basis(trait_count)
    components = np.arange(component_count)
    step = pack_parameters(np.broadcast_to(0.01 * np.eye(trait_count), slack.shape))
    for weight in _BARRIER_WEIGHTS:
        for _ in range(_MAX_CENTERING_STEPS):
            eigenvalues, eigenvectors = np.linalg.eigh(slack + unpack_parameters(step, trait_count))
            if eigenvalues.min() < _MIN_SLACK:
                return step
            inverse_factors = eigenvectors.mT / np.sqrt(eigenvalues)[:, :, None]
            whitened = inverse_factors[:, None] @ basis @ inverse_factors.mT[:, None]
            flattened = whitened.reshape(component_count, len(basis), -1)
            hessian = information.copy()
            hessian.reshape(2 * (component_count, len(basis)))[components, :, components] += (
                weight * flattened @ flattened.mT
            )
            slope = gradient - information @ step + weight * np.trace(whitened, axis1=2, axis2=3).ravel()
            direction = np.linalg.solve(hessian, slope)
            relative_change = (direction.reshape(component_count, 1, -1) @ flattened).reshape(slack.shape)
            step += direction / max(1, -np.linalg.eigvalsh(relative_change).min() / 0.9)
            if slope @ direction < 0.3 * weight:
                break
    return step


class CovarianceSearch:
    """The state of one maximization. The caller evaluates the derivatives at `covariances` and passes them to `update`.

    `scales` (components, traits, traits) has the size of each entry if its component explained all the variance. The
    search ends when a step would gain under `tolerance` in log-likelihood, or change no entry by `min_change` of that.
    """

    def __init__(self, start: np.ndarray, scales: np.ndarray, tolerance: float, min_change: float = 0) -> None:
        self.covariances = start
        self.iteration_count = 0
        self.converged = False
        self.information = np.zeros(2 * pack_parameters(start).shape)
        self._scales = scales
        self._tolerance = tolerance
        self._min_change = min_change
        self._step = np.zeros(len(self.information))  # the last one, in units of `scales`
        self._gradient = np.zeros(len(self.information))  # before that step
        self._initial_slope = 0.0  # of the log-likelihood along it; 0 if it retreated
        self._secants: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_SECANT_COUNT)

    @property
    def is_finished(self) -> bool:
        return self.converged or self.iteration_count >= MAX_ITERATIONS

    def _compute_slack(self) -> np.ndarray:
        """Return how far each covariance may fall. Early steps are limited, as they overshoot and recovery is slow."""
        slack = self.covariances / self._scales
        slack[:-1] -= _MIN_EFFECT_VARIANCE * np.eye(slack.shape[1])
        slack[-1] -= _MIN_RESIDUAL_VARIANCE * np.eye(slack.shape[1])
        return slack * (1 - max(0.25**self.iteration_count, 1e-3))

    def _correct_information(self, information: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Apply BFGS updates from the last short steps: the average information alone converges only linearly."""
        decrease = self._gradient - gradient
        expected_curvature = self._step @ information @ self._step
        if expected_curvature > _MAX_SECANT_CURVATURE:
            self._secants.clear()
        elif (
            0
            < expected_curvature / _MAX_CURVATURE_RATIO
            < self._step @ decrease
            < expected_curvature * _MAX_CURVATURE_RATIO
        ):
            self._secants.append((self._step, decrease))
        for step, change in self._secants:
            product = information @ step
            information = (
                information + np.outer(change, change) / (change @ step) - np.outer(product, product) / (product @ step)
            )
        return information

    def update(self, derivatives: LikelihoodDerivatives) -> None:
        """Move `covariances` by one step, unless the search finishes at their current value."""
        self.iteration_count += 1
        self.information = derivatives.information
        scales = pack_parameters(self._scales)
        gradient = derivatives.gradient * scales
        information = self.information * np.outer(scales, scales) + _INFORMATION_RIDGE * np.eye(len(scales))
        information = self._correct_information(information, gradient)
        step = _solve_constrained_step(gradient, information, self._compute_slack())
        gain = gradient @ step - step @ information @ step / 2
        self.converged = bool(gain < self._tolerance or np.abs(step).max() < self._min_change)
        if self.is_finished:
            return
        final_slope = gradient @ self._step
        if final_slope < -0.7 * self._initial_slope < 0:  # the last step passed the maximum along its line
            fraction = max(0.4, self._initial_slope / (self._initial_slope - final_slope))
            step = (fraction - 1) * self._step
            self._initial_slope = 0.0
        else:
            self._initial_slope = gradient @ step
        self._step = step
        self._gradient = gradient
        self.covariances = self.covariances + unpack_parameters(step, len(self._scales[0])) * self._scales
