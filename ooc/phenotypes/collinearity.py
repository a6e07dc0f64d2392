"""Conditioning of nearly collinear covariates, such as a birth year and its powers, for float32 kernels."""

from decimal import Decimal

import numpy as np

from ooc.stats.regression import solve_normal_equations

# Standard deviations of a standardized column's residual on the earlier columns.
_ILL_CONDITIONED_THRESHOLD = 1e-2  # below this, float32 sums lose a visible part of the residual
_ROUNDING_THRESHOLD = 1e-5  # below this, the residual may be rounding error in the input's decimal digits
_COLLINEAR_THRESHOLD = 1e-10


def orthogonalize_collinear_columns(
    values: np.ndarray, centers: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Replace each column that the earlier ones almost determine by its standardized residual on them.

    With X = [1, (values - centers) / scales] of shape (samples, 1 + covariates), return (X T, T), or None if no
    column needs it. A column that is collinear up to rounding stays, so that regressions treat it as redundant.
    """
    matrix = np.column_stack([np.ones(len(values)), (values - centers) / scales])
    gram = matrix.T @ matrix
    if np.linalg.eigvalsh(gram)[0] > _ILL_CONDITIONED_THRESHOLD**2 * len(matrix) / 2:
        return None
    transform = np.eye(len(gram))
    independent_indices = [0]
    for index in range(1, len(gram)):
        earlier_columns = matrix[:, :index]
        earlier_gram = gram[np.ix_(independent_indices, independent_indices)]
        residual = matrix[:, index]
        coefficients = np.zeros(index)
        for _ in range(2):  # the second projection removes the rounding error of the first
            step = np.zeros(index)
            step[independent_indices] = solve_normal_equations(
                earlier_gram, (residual @ earlier_columns)[independent_indices]
            )
            residual = residual - earlier_columns @ step
            coefficients += step
        standard_deviation = residual.std()
        if standard_deviation < _ROUNDING_THRESHOLD:
            rounding_error = 10 * _estimate_resolution(values[:, index - 1]) / scales[index - 1]
            if standard_deviation < max(_COLLINEAR_THRESHOLD, rounding_error):
                continue
        independent_indices.append(index)
        if standard_deviation < _ILL_CONDITIONED_THRESHOLD:
            matrix[:, index] = residual / standard_deviation
            transform[:, index] = (transform[:, index] - transform[:, :index] @ coefficients) / standard_deviation
            gram[index] = gram[:, index] = matrix[:, index] @ matrix
    return None if np.array_equal(transform, np.eye(len(gram))) else (matrix, transform)


def _estimate_resolution(values: np.ndarray) -> float:
    """Return the typical unit of the last decimal digit of `values`, or 0 for integers, which count as exact."""
    nonzero_values = values[values != 0][:200].tolist()
    exponents = sorted(int(Decimal(repr(value)).normalize().as_tuple().exponent) for value in nonzero_values)
    exponent = exponents[len(exponents) // 4] if exponents else 0
    return 10.0**exponent if exponent else 0.0
