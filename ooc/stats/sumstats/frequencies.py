"""Compare a GWAS's allele frequencies with an LD reference's: genetic distance, outliers, and the closest samples."""

from operator import methodcaller

import numpy as np

from ooc.genotypes.view import Genotypes

MAX_MATCHED_FST = 0.02  # populations of one continent are closer than this
_MIN_COMPARED_VARIANTS = 100
_MIN_COMPARED_FREQUENCY = 0.05
_CHI2_MEDIAN = 0.455
_MIN_OUTLIER_DIFFERENCE = 0.1
_MIN_OUTLIER_CHI2 = 50
_MIN_FST_TO_SELECT = 0.003
_MIN_SELECTED_SAMPLES = 100
_MAX_SELECTION_VARIANTS = 20_000


def compute_alt_frequency(genotypes: Genotypes) -> tuple[np.ndarray, np.ndarray]:
    """Return each variant's frequency of ALT (0 without calls) and its call rate, in one pass."""
    call_counts, alt_counts, _ = np.concatenate(genotypes.map_stripes(methodcaller("compute_allele_sums"))).T
    return alt_counts / np.maximum(2 * call_counts, 1), call_counts / genotypes.n_samples


def _compute_scaled_squares(gwas_frequency: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """Return (f - p)^2 / (m (1 - m)), where m is the mean of the frequencies f and p."""
    mean = (gwas_frequency + frequency) / 2
    return (gwas_frequency - frequency) ** 2 / (mean * (1 - mean)).clip(min=1e-9)


def estimate_fst(gwas_frequency: np.ndarray, frequency: np.ndarray, sample_count: int) -> float:
    """Return Fst between a GWAS and a reference of `sample_count` samples, or NaN if too few frequencies are known.

    It is estimated from a median, so variants with wrong alleles do not affect it.
    """
    is_common = np.abs(gwas_frequency + frequency - 1) < 1 - 2 * _MIN_COMPARED_FREQUENCY
    if is_common.sum() < _MIN_COMPARED_VARIANTS:
        return np.nan
    variance = np.median(_compute_scaled_squares(gwas_frequency[is_common], frequency[is_common])) / _CHI2_MEDIAN
    return max(float(variance) - 1 / (2 * sample_count), 0) / 2


def find_frequency_outliers(
    gwas_frequency: np.ndarray, frequency: np.ndarray, sample_count: int, fst: float
) -> np.ndarray:
    """Return the mask of variants whose frequencies differ by more than drift at `fst` and sampling explain."""
    chi2 = _compute_scaled_squares(gwas_frequency, frequency) / (2 * fst + 1 / (2 * sample_count))
    return (chi2 > _MIN_OUTLIER_CHI2) & (np.abs(gwas_frequency - frequency) > _MIN_OUTLIER_DIFFERENCE)


def select_matching_samples(reference: Genotypes, gwas_frequency: np.ndarray) -> np.ndarray:
    """Return the indices of the samples of the standardised `reference` that have the ancestry of a GWAS.

    Samples are projected on the line from the reference's mean (0) to the GWAS's (1). Those beyond 1/2 are kept, for
    as long as that halves Fst. The result has every sample if the reference is homogeneous.
    """
    sample_indices = np.arange(reference.n_samples)
    fst = estimate_fst(gwas_frequency, reference.center / 2, reference.n_samples)
    if not fst > _MIN_FST_TO_SELECT:
        return sample_indices
    variant_indices = np.flatnonzero(~np.isnan(gwas_frequency))
    variant_indices = variant_indices[:: -(-len(variant_indices) // _MAX_SELECTION_VARIANTS)]
    gwas_frequency = gwas_frequency[variant_indices]
    candidates = reference.select(variants=variant_indices)
    while fst > _MIN_FST_TO_SELECT:
        direction = (2 * gwas_frequency - candidates.center) * candidates.scale
        is_close = candidates.combine(direction[:, None])[:, 0] > direction @ direction / 2
        if is_close.sum() < _MIN_SELECTED_SAMPLES:
            break
        candidates = candidates.select(is_close)
        frequency, _ = compute_alt_frequency(candidates)
        previous_fst = fst
        fst = estimate_fst(gwas_frequency, frequency, candidates.n_samples)
        if not fst < previous_fst / 2:
            break
        sample_indices = sample_indices[is_close]
        candidates = candidates.with_scaling(2 * frequency, candidates.scale)
    return sample_indices
