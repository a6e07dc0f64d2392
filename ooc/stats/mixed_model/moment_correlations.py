"""Correlations of all pairs of traits from one solve per trait: a single REML step from a fixed h2 (MINQUE).

Let x_a = P_a y_a in the one-trait model at that h2. For C = K and C = I, x_a' C x_b is linear in the genetic and
residual covariance of traits a and b in expectation. Its coefficients, and its sampling variance, come from the same
solves applied to probes: simulated genetic values with covariance K, and residuals with covariance I.
"""

from collections.abc import Sequence

import numpy as np

from ooc.options.heritability import MATRIX_FREE
from ooc.stats.mixed_model.correlations import (
    MIN_SHARED_SAMPLES,
    Correlation,
    PairCorrelations,
    differentiate_correlation,
)
from ooc.stats.mixed_model.covariance import CovarianceModel, CovarianceOperator
from ooc.stats.mixed_model.equation_plan import plan_equations
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.iterative_equations import IterativeEquations, estimate_iterative_bytes

_WORKING_H2 = 0.3  # any value gives unbiased covariances; one near the truth is the most precise
# A solution's relative residual times sqrt(samples), which keeps the solver's error well under the sampling error.
_SCALED_TOLERANCE = 0.7
_MAX_TOLERANCE = 0.01
_PROBE_STREAM = 0x6E0C077  # makes the probes independent of other draws from the same seed
# Probes of each kind. Traits with the same samples share probes, so many sets of samples get fewer.
_PROBE_RANGE = (6, 15)
_TOTAL_PROBES = 60
_MAX_CONDITION_NUMBER = 1e5  # of the two equations; it is infinite if K is a multiple of I


def _group_traits(responses: np.ndarray) -> list[list[int]]:
    """Return the column indices of `responses` (samples, traits) for each distinct set of observed samples."""
    groups: dict[bytes, list[int]] = {}
    for index, column in enumerate(responses.T):
        groups.setdefault(np.packbits(np.isnan(column)).tobytes(), []).append(index)
    return list(groups.values())


def _count_probes(group_count: int) -> int:
    return int(np.clip(_TOTAL_PROBES // group_count, *_PROBE_RANGE))


def estimate_moment_bytes(responses: np.ndarray) -> int:
    """Return the minimum work memory for `responses` (samples, traits), besides that of the operator."""
    sample_count, trait_count = responses.shape
    groups = _group_traits(responses)
    probe_columns = 2 * _count_probes(len(groups))
    column_count = trait_count + len(groups) * probe_columns
    solver_bytes = estimate_iterative_bytes(sample_count, 1, probe_columns + max(map(len, groups)))
    return 4 * sample_count * (column_count + 2 * probe_columns) + 16 * column_count**2 + solver_bytes


class _SolvedTraits:
    """The products x' K x and x' x among the solutions of all traits and probes."""

    def __init__(self, operator: CovarianceOperator, responses: np.ndarray, covariates: np.ndarray, seed: int) -> None:
        groups = _group_traits(responses)
        self.probe_count = _count_probes(len(groups))
        self._is_observed = ~np.isnan(responses)
        self._response_indices = np.empty(responses.shape[1], int)  # among the columns of the solutions
        self._probe_indices = np.empty((responses.shape[1], 2 * self.probe_count), int)
        group_slices = []
        start = 0
        for group in groups:
            group_slices.append(slice(start, start + len(group) + 2 * self.probe_count))
            self._response_indices[group] = start + np.arange(len(group))
            self._probe_indices[group] = start + len(group) + np.arange(2 * self.probe_count)
            start = group_slices[-1].stop
        probes = self._draw_probes(operator, seed)
        problems = [ComponentProblem("Genetic correlations", responses[:, group[0]], covariates) for group in groups]
        model = CovarianceModel({"genetic": operator})
        (self._mean_diagonal,) = operator.compute_mean_diagonals([np.ones(len(responses), bool)]).clip(min=1e-12)
        diagonals = np.array([self._mean_diagonal, 1])
        covariances = ([_WORKING_H2, 1 - _WORKING_H2] / diagonals)[:, None, None]
        tolerance = min(_MAX_TOLERANCE, _SCALED_TOLERANCE / np.sqrt(len(responses)))
        solutions = np.empty((len(responses), start), np.float32)
        column_count = max(map(len, groups)) + probes.shape[1]
        batch_slices = []
        for batch in plan_equations(model, problems, MATRIX_FREE, column_count, solutions.nbytes + probes.nbytes):
            size = len(batch.indices)
            equations = IterativeEquations(model, batch.problems, np.tile(diagonals, (size, 1)), [0] * size, seed)
            columns = [np.hstack([responses[:, groups[index]], probes])[:, None] for index in batch.indices]
            results = equations.multiply_projection(range(size), [covariances] * size, columns, tolerance)
            for index, result in zip(batch.indices, results, strict=True):
                solutions[:, group_slices[index]] = result[:, 0]
            batch_slices.append(slice(group_slices[batch.indices[0]].start, group_slices[batch.indices[-1]].stop))
        self._products = np.empty((2, start, start))
        self._products[1] = solutions.T @ solutions
        for batch_slice in batch_slices:
            product = operator.multiply(np.ascontiguousarray(solutions[:, batch_slice])) / self._mean_diagonal
            self._products[0, :, batch_slice] = solutions.T @ product.astype(np.float32, copy=False)
        by_kind = np.einsum("cii->ci", self._products)[:, self._probe_indices].reshape(2, -1, 2, self.probe_count)
        self._is_identifiable = np.linalg.cond(by_kind.mean(axis=3).transpose(1, 0, 2)) < _MAX_CONDITION_NUMBER

    def _draw_probes(self, operator: CovarianceOperator, seed: int) -> np.ndarray:
        """Return (samples, 2 probes): columns with covariance K, then columns with covariance I."""
        rng = np.random.default_rng([seed, _PROBE_STREAM])
        genetic_values = operator.draw_values(rng, self.probe_count)
        return np.hstack([genetic_values, 2 * rng.integers(2, size=genetic_values.shape, dtype=np.int8) - 1])

    def _select_products(self, indices: np.ndarray) -> np.ndarray:
        """Return the products (C, pairs, k, k) among the solutions in each row of `indices` (pairs, k)."""
        return self._products[:, indices[:, :, None], indices[:, None]]

    def estimate_pairs(self, first: int) -> list[PairCorrelations]:
        """Estimate the correlations of the trait with the index `first` and each later trait."""
        count = self.probe_count
        pairs = np.array([(first, second) for second in range(first + 1, len(self._response_indices))])
        # Axes: C, the pair, then for each side the trait, the probe's kind and its index.
        probe_products = self._select_products(self._probe_indices[pairs].reshape(len(pairs), -1))
        probe_products = probe_products.reshape(2, len(pairs), 2, 2, count, 2, 2, count)
        expectations = np.einsum("cpasibsi->pabcs", probe_products) / count
        has_residual = self._is_observed[self._is_observed[:, first], first + 1 :].sum(axis=0) >= MIN_SHARED_SAMPLES
        # Without shared samples, the residual covariance is set to 0, and only the equation of K is used.
        expectations[~has_residual, 0, 1] *= np.diag([1, 0])
        expectations[~has_residual, 1, 0] *= np.diag([1, 0])
        inverses = np.linalg.pinv(expectations)
        inverses[~self._is_identifiable[pairs].all(axis=1)] = 0  # which gives no variance, and so no correlation
        covariances = np.einsum("pabsc,cpab->psab", inverses, self._select_products(self._response_indices[pairs]))
        eigenvalues, eigenvectors = np.linalg.eigh(covariances)
        factors = eigenvectors * np.sqrt(eigenvalues.clip(min=0))[:, :, None]  # of the nearest valid covariances

        def compute_correlations(component_index: int) -> list[Correlation]:
            values, gradients = differentiate_correlation(covariances, component_index)
            # To first order an estimate is a quadratic form y' W y, whose variance is 2 tr(W V W V).
            weights = gradients[..., None] * inverses[:, :, :, component_index]
            coefficients = np.einsum("pabc,psak,ptbl->pstklcab", weights, factors, factors)
            by_kind = probe_products.transpose(1, 3, 6, 0, 2, 5, 4, 7).reshape(len(pairs), 2, 2, 8, count**2)
            whitened = coefficients.reshape(len(pairs), 2, 2, 4, 8) @ by_kind
            squares = np.square(whitened).sum(axis=(1, 2, 3)).reshape(-1, count, count)
            variances = 2 * (squares.sum(axis=(1, 2)) - squares.trace(axis1=1, axis2=2)) / (count * (count - 1))
            standard_errors = np.sqrt(variances * (1 + 1 / count))
            return list(map(Correlation, values.tolist(), standard_errors.tolist(), strict=True))

        return [
            PairCorrelations(genetic, residual if is_shared else Correlation())
            for genetic, residual, is_shared in zip(
                compute_correlations(0), compute_correlations(1), has_residual, strict=True
            )
        ]


def estimate_moment_correlations(
    operator: CovarianceOperator, responses: np.ndarray, covariates: np.ndarray, seed: int
) -> Sequence[PairCorrelations]:
    """Return the correlations of every pair of columns of `responses` (samples, traits), which is NaN where missing.

    Pairs are in the order of `itertools.combinations`. Standard errors include the Monte Carlo error.
    """
    centered = responses - np.nanmean(responses, axis=0)
    deviations = np.nanstd(centered, axis=0)
    solved = _SolvedTraits(operator, centered / np.where(deviations > 0, deviations, 1), covariates, seed)
    return [result for first in range(responses.shape[1] - 1) for result in solved.estimate_pairs(first)]
