"""Weighted least-squares projections of 16 fits' columns on one design X, with one fit per SIMD lane.

The panels are float32 (samples, 16), and `design` is float32 (samples, covariates).
"""

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.simd.vectors import LANES, add_to_float64, load, splat, store

_TILE_LENGTH = 128  # samples. A tile stays in L1 for all covariates, and its float32 sums keep six digits


@kernel
def compute_weighted_sums(values: np.ndarray, weights: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return float64 (covariates + 1, 16): X'Wv, and then v'Wv, for the panels v = `values` and diag(W) = `weights`."""
    sample_count, covariate_count = design.shape
    sums = np.zeros((covariate_count + 1, LANES))
    weighted = np.empty((_TILE_LENGTH, LANES), np.float32)
    for start in range(0, sample_count, _TILE_LENGTH):
        length = min(_TILE_LENGTH, sample_count - start)
        total = splat(0.0)
        for row in range(length):
            value = load(values, (start + row) * LANES)
            weighted_value = value * load(weights, (start + row) * LANES)
            store(weighted, row * LANES, weighted_value)
            total = total + weighted_value * value
        add_to_float64(sums, covariate_count * LANES, total)
        for covariate in range(covariate_count):
            total = splat(0.0)
            for row in range(length):
                total = total + load(weighted, row * LANES) * splat(
                    design[np.uint64(start + row), np.uint64(covariate)]
                )
            add_to_float64(sums, covariate * LANES, total)
    return sums


@kernel
def subtract_projected(
    values: np.ndarray, design: np.ndarray, coefficients: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """Subtract `factors` (16,) times (`values` - X `coefficients`) from the panel `out`. All are float32."""
    for sample in range(len(design)):
        value = load(values, sample * LANES)
        for covariate in range(design.shape[1]):
            value = value - load(coefficients, covariate * LANES) * splat(design[sample, covariate])
        store(out, sample * LANES, load(out, sample * LANES) - value * load(factors, 0))
