"""The unpenalized step of coordinate descent: weighted least squares of the residuals on the covariates.

`covariates` is X', float32 (columns, samples), which halves the memory traffic. Sums are float64, because X may be
nearly collinear.
"""

import numpy as np

from ooc.kernels.jit import kernel

_SAMPLES_PER_TILE = 2048  # a float64 vector of this length stays in the L1 cache


@kernel
def subtract_covariate_effects(values: np.ndarray, covariates: np.ndarray, coefficients: np.ndarray) -> None:
    """Subtract X `coefficients` from `values` (samples,)."""
    effects = np.empty(_SAMPLES_PER_TILE)
    for start in range(0, values.size, _SAMPLES_PER_TILE):
        tile = values[start : start + _SAMPLES_PER_TILE]
        for sample in range(tile.size):
            effects[sample] = 0
        for column in range(len(covariates)):
            covariate = covariates[column, start : start + _SAMPLES_PER_TILE]
            coefficient = coefficients[column]
            for sample in range(tile.size):
                effects[sample] += coefficient * covariate[sample]
        for sample in range(tile.size):
            tile[sample] -= effects[sample]


@kernel
def compute_covariate_gradient(residuals: np.ndarray, sample_weights: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Return X' (`sample_weights` * `residuals`), float64 (columns,)."""
    gradient = np.zeros(len(covariates))
    weighted = np.empty(_SAMPLES_PER_TILE)
    for start in range(0, residuals.size, _SAMPLES_PER_TILE):
        tile = residuals[start : start + _SAMPLES_PER_TILE]
        tile_weights = sample_weights[start : start + _SAMPLES_PER_TILE]
        for sample in range(tile.size):
            weighted[sample] = tile[sample] * tile_weights[sample]
        for column in range(len(covariates)):
            covariate = covariates[column, start : start + _SAMPLES_PER_TILE]
            total = 0.0
            for sample in range(tile.size):
                total += weighted[sample] * covariate[sample]
            gradient[column] += total
    return gradient
