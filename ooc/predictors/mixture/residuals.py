"""The residuals of up to 16 fits, with the covariates and the structure axes refitted after every change.

A binary trait's logistic likelihood is approximated by weighted least squares on a working response.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from ooc.engine.driver_threads import map_on_driver, map_row_slices, sum_row_slices
from ooc.kernels.blocks import as_float32
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros
from ooc.kernels.solvers.projection import compute_weighted_sums, subtract_projected
from ooc.stats.regression import compute_gram_matrix, compute_whitening_matrix

# Where the covariates explain less of a binary trait, least squares is as accurate as the logistic likelihood.
_MIN_LOGISTIC_R2 = 0.03
_MIN_RELATIVE_WEIGHT = 0.05  # of the mean weight. It bounds the working response
_MIN_NOISE_VARIANCE = 0.01  # of the response's variance after the covariates
_ROWS_PER_SLICE = 16384  # of a panel, for one thread


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the float64 dot product of each column of `first` with that of `second`."""
    return np.einsum("il,il->l", first, second, dtype=float)


def _invert_gram(design: np.ndarray, weights: np.ndarray, penalties: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a generalised inverse of X'WX + D and its rank. `penalties` are the last entries of the diagonal D."""
    gram = compute_gram_matrix(design, weights.astype(float))
    penalized = np.arange(len(gram) - len(penalties), len(gram))
    gram[penalized, penalized] += penalties
    transform = compute_whitening_matrix(gram)
    return transform.T @ transform, len(transform)


@dataclass
class ResidualPanel:
    """Panels are float32 (samples, 16). An unused lane, or one whose covariates explain its response, has weight 0."""

    responses: np.ndarray  # panel: residualised and scaled to variance 1, or the logistic working response
    residuals: np.ndarray  # panel: `responses` less the covariates' and the variants' terms
    weights: np.ndarray  # panel: 0 outside the training rows
    is_case: np.ndarray  # bool (samples, 16), for the logistic lanes
    is_logistic: np.ndarray  # bool (16,)
    response_scales: np.ndarray  # (16,): from `responses` to the weights' unit, or 0 if there is nothing to fit
    mean_weights: np.ndarray  # (16,): over the training rows
    training_counts: np.ndarray  # (16,)
    degrees_of_freedom: np.ndarray  # (16,): the training count less the rank of the covariates
    inverse_grams: np.ndarray  # (16, design columns, design columns)
    axis_penalties: np.ndarray  # (16, axes)
    axis_coefficients: np.ndarray  # (16, axes)

    @classmethod
    def from_responses(
        cls, responses: Sequence[np.ndarray], is_binary: Sequence[bool], design: np.ndarray, axis_count: int
    ) -> Self:
        """Fit the covariates, which are the columns of `design` before the axes. Held-out responses are NaN."""
        sample_count, column_count = design.shape
        panel = cls(
            responses=allocate_aligned_zeros(sample_count, LANES),
            residuals=allocate_aligned_zeros(sample_count, LANES),
            weights=allocate_aligned_zeros(sample_count, LANES),
            is_case=np.zeros((sample_count, LANES), bool),
            is_logistic=np.zeros(LANES, bool),
            response_scales=np.zeros(LANES),
            mean_weights=np.ones(LANES),
            training_counts=np.ones(LANES),
            degrees_of_freedom=np.ones(LANES),
            inverse_grams=np.zeros((LANES, column_count, column_count)),
            axis_penalties=np.zeros((LANES, axis_count)),
            axis_coefficients=np.zeros((LANES, axis_count)),
        )
        covariates = design[:, : column_count - axis_count].astype(float)
        map_on_driver(
            lambda lane: panel._initialize_lane(lane, responses[lane], covariates, is_binary=is_binary[lane]),
            range(len(responses)),
            sample_count,
        )
        panel.residuals[:] = panel.responses
        return panel

    def _initialize_lane(self, lane: int, response: np.ndarray, covariates: np.ndarray, *, is_binary: bool) -> None:
        train_mask = ~np.isnan(response)
        response = np.where(train_mask, response, 0)
        inverse_gram, rank = _invert_gram(covariates, train_mask, np.empty(0))
        residual = (response - covariates @ (inverse_gram @ np.dot(response, covariates))) * train_mask
        if residual @ residual <= 1e-12 * (response @ response):  # the design is rounded to float32
            return
        self.training_counts[lane] = train_mask.sum()
        self.degrees_of_freedom[lane] = max(train_mask.sum() - rank, 1)
        residual_variance = residual @ residual / self.degrees_of_freedom[lane]
        # The derivative of the mean in the linear predictor: weights of binary traits are always log odds ratios.
        link_slope = response[train_mask].var() if is_binary else 1.0
        if is_binary and residual_variance < (1 - _MIN_LOGISTIC_R2) * link_slope:
            self.is_logistic[lane] = True
            self.is_case[:, lane] = response > 0
            self.response_scales[lane] = 1
            self.mean_weights[lane] = residual_variance
        else:
            standard_deviation = np.float32(np.sqrt(residual_variance))
            self.response_scales[lane] = standard_deviation / link_slope
            self.responses[:, lane] = residual / standard_deviation
        self.weights[:, lane] = train_mask * self.mean_weights[lane]

    def fit_axes(self, design: np.ndarray, axis_penalties: np.ndarray) -> None:
        """Fit the axes with the ridge `axis_penalties` (16, axes), and start logistic lanes at the case fraction."""
        self.axis_penalties = axis_penalties

        def start_lane(lane: int) -> None:
            if self.is_logistic[lane]:
                case_fraction = self.is_case[:, lane].sum() / self.training_counts[lane]
                self._linearize_lane(lane, np.full(len(design), np.log(case_fraction / (1 - case_fraction))))
            self.inverse_grams[lane] = _invert_gram(design, self.weights[:, lane], axis_penalties[lane])[0]

        map_on_driver(start_lane, np.flatnonzero(self.response_scales).tolist(), len(design))
        self._refit_design(design, self.response_scales > 0)

    def update_working_responses(self, design: np.ndarray) -> None:
        """Expand the logistic likelihood at the current fit."""

        def update_lane(lane: int) -> None:
            self._linearize_lane(lane, self.responses[:, lane] - self.residuals[:, lane].astype(float))
            self.inverse_grams[lane] = _invert_gram(design, self.weights[:, lane], self.axis_penalties[lane])[0]

        if self.is_logistic.any():
            map_on_driver(update_lane, np.flatnonzero(self.is_logistic).tolist(), len(design))
            self._refit_design(design, self.is_logistic)

    def _map_rows[T](self, function: Callable[[slice], T]) -> list[T]:
        return map_row_slices(function, self.residuals, _ROWS_PER_SLICE)

    def _sum_over_rows(self, function: Callable[[slice], np.ndarray]) -> np.ndarray:
        return sum_row_slices(function, self.residuals, _ROWS_PER_SLICE)

    def _compute_weighted_sums(self, values: np.ndarray, design: np.ndarray) -> np.ndarray:
        return self._sum_over_rows(
            lambda rows: compute_weighted_sums(as_float32(values[rows]), self.weights[rows], design[rows])
        )

    def compute_weighted_residuals(self) -> np.ndarray:
        """Return the panel of `residuals` times `weights`."""
        out = np.empty_like(self.residuals)
        self._map_rows(lambda rows: np.multiply(self.residuals[rows], self.weights[rows], out=out[rows]))
        return out

    def _linearize_lane(self, lane: int, log_odds: np.ndarray) -> None:
        train_mask = self.weights[:, lane] > 0
        probabilities = expit(log_odds)
        weights = probabilities * (1 - probabilities)
        weights = weights.clip(min=_MIN_RELATIVE_WEIGHT * weights[train_mask].mean() + 1e-9)
        self.residuals[:, lane] = (self.is_case[:, lane] - probabilities) / weights * train_mask
        self.responses[:, lane] = log_odds + self.residuals[:, lane]
        self.weights[:, lane] = weights * train_mask
        self.mean_weights[lane] = weights[train_mask].mean()

    def _refit_design(self, design: np.ndarray, lane_mask: np.ndarray) -> None:
        gradients = self._compute_weighted_sums(self.residuals, design)[:-1].T
        axes = slice(design.shape[1] - self.axis_penalties.shape[1], None)
        gradients[:, axes] -= self.axis_penalties * self.axis_coefficients
        coefficients = np.einsum("lij,lj->li", self.inverse_grams, gradients)
        self._subtract(np.zeros_like(self.residuals), design, -coefficients, lane_mask)

    def _subtract(self, values: np.ndarray, design: np.ndarray, coefficients: np.ndarray, factors: np.ndarray) -> None:
        multipliers = as_float32(coefficients.T), as_float32(factors)
        self._map_rows(
            lambda rows: subtract_projected(as_float32(values[rows]), design[rows], *multipliers, self.residuals[rows])
        )
        self.axis_coefficients -= factors[:, None] * coefficients[:, design.shape[1] - self.axis_penalties.shape[1] :]

    def regress_change(self, change: np.ndarray, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients (16, design columns) of the panel `change`, and its penalised sums of squares."""
        sums = self._compute_weighted_sums(change, design).T
        coefficients = np.einsum("lij,lj->li", self.inverse_grams, sums[:, :-1])
        return coefficients, sums[:, -1] - np.einsum("li,li->l", coefficients, sums[:, :-1])

    def apply_change(self, change: np.ndarray, design: np.ndarray, expected_squares: np.ndarray) -> np.ndarray:
        """Add a multiple of the panel `change` to the variants' term, and return the multiples (16,).

        The multiple is 1, unless the sum of squares of `change` exceeds the `expected_squares` for which it was
        computed. It is then the exact line search for a flat prior, which no proper prior can make too long.
        """
        coefficients, squares = self.regress_change(change, design)
        factors = np.divide(expected_squares, squares, out=np.ones(LANES), where=squares > expected_squares.clip(0))
        factors = as_float32(factors.clip(0, 1))
        self._subtract(change, design, coefficients, factors)
        return factors

    def update_average(self, average: np.ndarray, term_counts: np.ndarray) -> np.ndarray:
        """Include the fitted values, centered and weighted as in least squares, in the panel `average`.

        `term_counts` (16,) count the new term too. Return the squared norms of the changes, relative to `average`.
        """
        totals = self._sum_over_rows(
            lambda rows: _sum_products(self.responses[rows] - self.residuals[rows], self.weights[rows])
        )
        means = as_float32(totals / (self.mean_weights * self.training_counts))

        def update_rows(rows: slice) -> np.ndarray:
            fitted = (self.responses[rows] - self.residuals[rows] - means) * np.sqrt(self.weights[rows])
            changes = (fitted - average[rows]) / as_float32(term_counts)
            average[rows] += changes
            return np.array([_sum_products(changes, changes), _sum_products(average[rows], average[rows])])

        change_squares, average_squares = self._sum_over_rows(update_rows)
        return change_squares / np.maximum(average_squares, 1e-30)

    def estimate_noise_variances(self) -> np.ndarray:
        """Return (16,): y'r over the degrees of freedom, as in REML, or 1 for a logistic lane."""
        products = self._sum_over_rows(
            lambda rows: _sum_products(self.responses[rows], self.residuals[rows] * self.weights[rows])
        )
        return np.where(self.is_logistic, 1, (products / self.degrees_of_freedom).clip(_MIN_NOISE_VARIANCE, 1))
