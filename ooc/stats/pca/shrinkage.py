"""The shrinkage toward 0 of the PC scores of projected samples."""

from typing import NamedTuple

import numpy as np

from ooc.engine.driver_threads import compute_cross_product, map_row_slices

_EDGE_MARGIN = 1.15  # LD and relatives push the largest noise eigenvalues slightly past the Marchenko-Pastur edge


class NoiseSpectrum(NamedTuple):
    """The first two moments of the eigenvalues of K = Z Z' / m other than those of the PCs and of the constant."""

    mean: float
    mean_square: float


def _project_out(matrix: np.ndarray, basis: np.ndarray) -> float:
    """Subtract from `matrix`, in place, its projection on the orthonormal `basis`, and return its sum of squares."""
    coefficients = compute_cross_product(basis, matrix)

    def subtract_rows(rows: slice) -> float:
        matrix[rows] -= basis[rows] @ coefficients
        return float(np.vdot(matrix[rows], matrix[rows]))

    return sum(map_row_slices(subtract_rows, matrix))


def estimate_noise_spectrum(probes: np.ndarray, images: np.ndarray, scores: np.ndarray) -> NoiseSpectrum:
    """Estimate the moments from random `probes` (samples, k) and `images` = K `probes`, overwriting both.

    `scores` (samples, PCs) are orthonormal eigenvectors of K. With under three more samples than PCs, both are 0.
    """
    sample_count, pc_count = scores.shape
    if sample_count < pc_count + 3:
        return NoiseSpectrum(0.0, 0.0)
    _project_out(probes, np.full((sample_count, 1), sample_count**-0.5))
    probe_sum_of_squares = _project_out(probes, scores)
    image_sum_of_squares = _project_out(images, scores)
    trace = float(np.trace(compute_cross_product(probes, images)))
    return NoiseSpectrum(trace / probe_sum_of_squares, image_sum_of_squares / probe_sum_of_squares)


def estimate_shrinkage_factors(eigenvalues: np.ndarray, noise: NoiseSpectrum) -> np.ndarray:
    """Estimate, for each PC, the ratio of a new sample's projection to its score had it been in the PCA.

    The loadings overfit the noise of the samples in the PCA, but not that of a new sample. Assume that the other
    eigenvalues of K follow a Marchenko-Pastur law with mean u and variance c u^2. An eigenvalue x u then comes from a
    spike s with x = s + c s / (s - 1), and its factor is (s - 1) / s. A PC within the noise has no signal to restore,
    and gets 1.
    """
    factors = np.ones(len(eigenvalues))
    if noise.mean <= 1e-6 * eigenvalues[0]:
        return factors
    aspect_ratio = max(noise.mean_square / noise.mean**2 - 1, 0)
    relative_eigenvalues = eigenvalues / noise.mean
    is_spike = relative_eigenvalues - 1 > _EDGE_MARGIN * (2 * np.sqrt(aspect_ratio) + aspect_ratio)
    midpoint = (relative_eigenvalues[is_spike] + 1 - aspect_ratio) / 2
    factors[is_spike] = 1 - 1 / (midpoint + np.sqrt(midpoint**2 - relative_eigenvalues[is_spike]))
    return factors
