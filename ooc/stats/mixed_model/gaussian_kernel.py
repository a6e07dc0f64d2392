"""Gaussian kernels of the squared distances d2 = |z - z'|^2 / m between the rows of standardized genotypes."""

from collections.abc import Sequence

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.stats.mixed_model.covariance import MAX_SMALL_ROW_COUNT, MatrixOperator
from ooc.stats.relatedness.grm import compute_grm_matrix


class GaussianKernel(MatrixOperator):
    """exp(-`decay_rate` d2) less its mean, which an intercept absorbs and which would dominate the rounding error."""

    def __init__(self, genotypes: Genotypes, distances: np.ndarray, decay_rate: float) -> None:
        matrix = distances * -decay_rate
        np.exp(matrix, out=matrix)
        matrix -= matrix.dtype.type(matrix.mean(dtype=float))
        super().__init__(matrix)
        self.decay_rate = decay_rate
        self._genotypes = genotypes

    @property
    def identity(self) -> object:
        return self._genotypes.stripes, self.decay_rate


def _get_dtype(sample_count: int) -> np.dtype:
    return np.dtype(np.float64 if sample_count <= MAX_SMALL_ROW_COUNT else np.float32)


def estimate_kernel_bytes(sample_count: int, kernel_count: int) -> int:
    """Return the peak memory of `build_gaussian_kernels`: the kernels and the distances."""
    return (kernel_count + 1) * sample_count**2 * _get_dtype(sample_count).itemsize


def build_gaussian_kernels(genotypes: Genotypes, bandwidths: Sequence[float]) -> list[GaussianKernel]:
    """Return the kernel exp(-h d2 / mean d2) for each h in `bandwidths`, from one relationship matrix."""
    sample_count = genotypes.n_samples
    genotypes.get_memory_budget().require_work_bytes(
        estimate_kernel_bytes(sample_count, len(bandwidths)), f"Gaussian kernels of {sample_count:,} samples"
    )
    distances = compute_grm_matrix(genotypes).astype(_get_dtype(sample_count), copy=False)
    squared_norms = distances.diagonal().copy()
    distances *= -2
    distances += squared_norms
    distances += squared_norms[:, None]
    mean_distance = float(distances.mean(dtype=float)) or 1.0
    return [GaussianKernel(genotypes, distances, bandwidth / mean_distance) for bandwidth in bandwidths]
