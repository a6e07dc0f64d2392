"""Principal components by randomized block Krylov iteration on K = Z Z' / m."""

from dataclasses import dataclass

import numpy as np

from ooc.engine.base import get_blas_controller
from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.engine.driver_threads import compute_cross_product, map_row_slices, multiply_tall
from ooc.engine.events import track_stage
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.run_record import get_logger
from ooc.stats.pca.lanczos_basis import LanczosBasis
from ooc.stats.pca.shrinkage import NoiseSpectrum, estimate_noise_spectrum
from ooc.stats.regression import orthonormalize_columns

logger = get_logger(__name__)

_MAX_ANGLE_SINE = 4e-3  # bound on the sine of a separated PC's error
_NOISE_GAP = 0.015  # relative eigenvalue gap below which the direction of a PC is not identifiable
_MIN_VARIANCE_GAIN = 8e-4  # such PCs have converged when a pass adds less than this fraction to their variance
_RANK_TOLERANCE = 1e-5  # float32 products cannot distinguish a relatively smaller direction from 0
_MAX_PASSES = 100
_EXTRA_VECTORS = 4  # minimum number of vectors iterated in addition to the requested PCs
_BLOCK_WIDTH = 16  # the vector count is a multiple of this. Results depend on it, so it is the same on every back end


@dataclass(frozen=True)
class PcaDecomposition:
    """The leading principal components of standardized genotypes Z."""

    scores: np.ndarray  # (samples, PCs): orthonormal, and equal to Z loadings
    eigenvalues: np.ndarray  # of K
    loadings: np.ndarray  # (variants, PCs)
    pass_count: int
    trailing_eigenvalue: float  # approximately that of a PC a few beyond the last
    noise: NoiseSpectrum

    @property
    def count(self) -> int:
        return len(self.eigenvalues)


def _has_converged(
    eigenvalues: np.ndarray, residuals: np.ndarray, previous_eigenvalues: np.ndarray, count: int
) -> bool:
    """Return whether each of the `count` leading PCs is accurate, or is unidentifiable and has a stable variance."""
    if len(eigenvalues) <= count or len(previous_eigenvalues) < count:
        return False
    differences = -np.diff(eigenvalues[: count + 1])
    gaps = np.minimum(differences, np.r_[np.inf, differences[:-1]])
    is_accurate = residuals[:count] <= np.maximum(_MAX_ANGLE_SINE * gaps, _RANK_TOLERANCE * eigenvalues[0])
    is_noise = ~is_accurate & (gaps < _NOISE_GAP * eigenvalues[:count])
    gain = (eigenvalues[:count] - previous_eigenvalues[:count])[is_noise].sum()
    return bool((is_accurate | is_noise).all() and gain <= _MIN_VARIANCE_GAIN * eigenvalues[:count][is_noise].sum())


def _compute_leading_eigenvectors(genotypes: Genotypes, count: int, seed: int) -> tuple[np.ndarray, int, NoiseSpectrum]:
    """Return at least `count` leading eigenvectors of K, if its rank allows, the pass count and the remaining spectrum.

    This is block Lanczos with full reorthogonalization, restarted from the leading Ritz vectors when the basis is full.
    """
    sample_count = genotypes.n_samples
    width = _BLOCK_WIDTH * -(-(count + _EXTRA_VECTORS) // _BLOCK_WIDTH)
    capacity = int(
        np.clip(genotypes.get_memory_budget().work_bytes // (4 * sample_count) - 10 * width, 4 * width, 24 * width)
    )
    basis = LanczosBasis(np.random.default_rng(seed).standard_normal((sample_count, width)), capacity)
    previous_eigenvalues = np.empty(0)
    for pass_count in range(1, _MAX_PASSES + 1):
        product = genotypes.compute_gram_product(basis.block)
        if pass_count == 1:  # the start vectors are random, so they also serve as probes of the spectrum
            probes = basis.block[:, :_BLOCK_WIDTH].copy()
            probe_images = np.divide(product[:, :_BLOCK_WIDTH], genotypes.n_variants, dtype=np.float32)
        basis.add_image(product, 1 / genotypes.n_variants)
        del product
        eigenvalues, eigenvectors, residuals = basis.compute_ritz_pairs(2 * width)
        if _has_converged(eigenvalues, residuals, previous_eigenvalues, count):
            break
        if pass_count == _MAX_PASSES:
            logger.warning("PCA has not converged after %d passes: its last PCs are approximate.", pass_count)
            break
        if not basis.append_remainder(_RANK_TOLERANCE * eigenvalues[0], eigenvalues, eigenvectors):
            break
        previous_eigenvalues = eigenvalues
    vectors = basis.combine_vectors(eigenvectors[:, :width])
    return vectors, pass_count, estimate_noise_spectrum(probes, probe_images, vectors[:, :count])


def _find_extreme_values(matrix: np.ndarray) -> np.ndarray:
    """Return the first entry of the largest magnitude in each column of `matrix`."""
    return matrix[np.abs(matrix).argmax(axis=0), np.arange(matrix.shape[1])]


def build_components(
    genotypes: Genotypes, directions: np.ndarray, max_count: int, pass_count: int, noise: NoiseSpectrum
) -> PcaDecomposition:
    """Build up to `max_count` leading PCs in the span of `directions`, orthonormal (variants, k), in one pass."""
    images = genotypes.combine(directions)
    with get_blas_controller().limit(limits=1):
        squares, rotation = (array[..., ::-1] for array in np.linalg.eigh(compute_cross_product(images, images)))
    count = min(max_count, int((squares > _RANK_TOLERANCE * squares.max(initial=0)).sum()))
    rotation = rotation[:, :count] / np.sqrt(squares[:count])
    extreme_scores = map_row_slices(lambda rows: _find_extreme_values(images[rows] @ rotation), images)
    rotation *= np.sign(_find_extreme_values(np.array(extreme_scores)))
    eigenvalues = squares / genotypes.n_variants
    trailing_eigenvalue = float(eigenvalues[: count + _EXTRA_VECTORS].min(initial=np.inf))
    return PcaDecomposition(
        multiply_tall(images, rotation),
        eigenvalues[:count],
        multiply_tall(directions, rotation),
        pass_count + 1,
        trailing_eigenvalue,
        noise,
    )


def compute_components(genotypes: Genotypes, max_count: int, seed: int, stage_name: str = "PCA") -> PcaDecomposition:
    """Compute `max_count` leading PCs of standardized `genotypes`, or fewer if their rank is lower.

    Each pass computes Z'V and ZW, 16 columns wide for up to 12 PCs.
    """
    count = min(max_count, genotypes.n_samples - 1, genotypes.n_variants)
    # BLAS rounds differently on more threads, and the lasso's stopping rule would magnify that.
    with track_stage(stage_name), get_blas_controller().limit(limits=1):
        vectors, pass_count, noise = load_or_compute_result(
            stage_name, (genotypes.stripes, count, seed), lambda: _compute_leading_eigenvectors(genotypes, count, seed)
        )
        # A last step from the variants' side makes the PCs a linear function of the genotypes.
        directions = orthonormalize_columns(genotypes.correlate(vectors))
        return build_components(genotypes, directions, count, pass_count, noise)


def select_centered_samples(genotypes: Genotypes, sample_mask: np.ndarray) -> Genotypes:
    """Select the samples in `sample_mask` and center each variant on their mean, keeping its scale."""
    subset = genotypes.select(sample_mask)
    sums = np.concatenate(subset.map_stripes(_sum_alleles))
    return subset.with_scaling(sums[:, 1] / np.maximum(sums[:, 0], 1), subset.scale)


def _sum_alleles(block: Block) -> np.ndarray:
    return block.compute_allele_sums()
