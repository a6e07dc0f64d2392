"""The samples and genomic regions that produce PCs of their own, detected from localized scores and loadings."""

import numpy as np
import pandas as pd

from ooc.engine.base import track_resumable_stage
from ooc.engine.driver_threads import map_on_driver
from ooc.genotypes.view import Genotypes
from ooc.stats.pca.krylov import PcaDecomposition
from ooc.stats.relatedness.duplicates import find_duplicates
from ooc.stats.relatedness.families import find_close_relatives, select_unrelated_samples
from ooc.stats.relatedness.grm import SamplePairs

# A PC is localized if its extreme samples hold half of its sum of squares. With normal scores they hold 28%.
_EXTREME_FRACTION = 0.05
_LOCALIZED_WEIGHT = 0.5
_MIN_SAMPLES = 20
_MIN_OUTLIER_DEVIATIONS = 6  # standard deviations, as in EIGENSOFT
_MIN_OUTLIER_WEIGHT = 0.25  # of a PC's sum of squares, in its two most extreme samples
_MIN_OUTLIER_RATIO = 3  # of the largest squared score to the third largest; in a population they are alike
_MIN_MEMBER_DEVIATIONS = 3  # standard deviations on the PC of a small population
_MAX_SCREENED_SAMPLES = 1000  # all their pairs are compared
_MIN_UNRELATED_FRACTION = 1 / 3  # below it, the families are the cohort's structure

_MIN_ENRICHMENT = 3  # a variant adds to a region if its squared loading is this many times the mean
_MIN_REGION_WEIGHT = 0.05  # of a PC's squared loadings, beyond that enrichment
_DOMINANT_REGION_WEIGHT = 0.5
_MAX_NOISE_MULTIPLE = 1.5  # of the largest eigenvalue of independent variants
_MIN_EIGENVALUE_EXCESS = 1.25  # ratio of eigenvalue - 1 to that of the trailing PCs, which ordinary LD produces
_MIN_REGION_VARIANTS = 6
# A region is long-range if it reaches either of these; positions can be absent or on a genetic map.
_LONG_RANGE_BASES = 500_000
_LONG_RANGE_VARIANTS = 100


def _find_prominent_pcs(components: PcaDecomposition) -> np.ndarray:
    """Return the mask of the PCs whose eigenvalue stands clearly above those of the trailing PCs."""
    return components.eigenvalues - 1 >= _MIN_EIGENVALUE_EXCESS * (components.trailing_eigenvalue - 1)


def _select_screened_samples(extremeness: np.ndarray, seed: int) -> np.ndarray:
    """Select the ascending indices of all samples, or of the most extreme ones and equally many random others."""
    order = np.argsort(-extremeness, kind="stable")
    np.random.default_rng(seed).shuffle(order[_MAX_SCREENED_SAMPLES // 2 :])
    return np.sort(order[:_MAX_SCREENED_SAMPLES])


def _find_redundant_pairs(genotypes: Genotypes, extremeness: np.ndarray, seed: int) -> SamplePairs:
    """Find close relatives among the screened samples; only duplicates in an inbred or mostly related cohort."""
    sample_indices = _select_screened_samples(extremeness, seed)
    screened = genotypes.select(sample_indices)
    with track_resumable_stage("PCA: relatives among outliers"):
        pairs = find_close_relatives(screened)
        if (
            pairs is None
            or select_unrelated_samples(pairs.to_sparse_matrix(screened.n_samples)).mean() < _MIN_UNRELATED_FRACTION
        ):
            pairs = find_duplicates(screened)
    return SamplePairs(sample_indices[pairs.first], sample_indices[pairs.second], pairs.value)


def find_outlier_samples(genotypes: Genotypes, components: PcaDecomposition, seed: int) -> np.ndarray:
    """Return the mask of samples to leave out of the PCA that gave `components`.

    If relatives produce a PC, they are reduced to an unrelated set. Otherwise, one or two samples that dominate a
    PC are outliers. The members of a small population are neither, so it keeps its PC. The genotypes are read
    only if a PC is localized.
    """
    sample_count = genotypes.n_samples
    weights = components.scores**2
    extreme_count = max(2, int(_EXTREME_FRACTION * sample_count))
    largest_weights = map_on_driver(
        lambda column: np.sort(column)[::-1][: extreme_count + 1], list(weights.T), sample_count
    )
    descending = np.array(largest_weights).T
    is_localized = descending[:extreme_count].sum(axis=0) >= _LOCALIZED_WEIGHT
    if sample_count < _MIN_SAMPLES or not is_localized.any():
        return np.zeros(sample_count, bool)

    extremeness = weights[:, is_localized].max(axis=1)
    graph = _find_redundant_pairs(genotypes, extremeness, seed).to_sparse_matrix(sample_count)
    has_relative = np.diff(graph.indptr) > 0
    extreme_weights = (weights * (weights >= descending[extreme_count - 1]))[:, is_localized]
    if (extreme_weights[has_relative].sum(axis=0) > extreme_weights[~has_relative].sum(axis=0)).any():
        return ~select_unrelated_samples(graph)

    is_dominated = descending[:2].sum(axis=0) >= _MIN_OUTLIER_WEIGHT
    is_dominated &= descending[0] >= _MIN_OUTLIER_RATIO * descending[2]
    min_weight = np.maximum(descending[1], _MIN_OUTLIER_DEVIATIONS**2 / sample_count)
    is_outlier = ((weights >= min_weight) & is_dominated).any(axis=1)
    # Z varies more in a small population, so its members also dominate noise PCs.
    is_population_pc = is_localized & ~is_dominated & _find_prominent_pcs(components)
    is_member = (weights[:, is_population_pc] >= _MIN_MEMBER_DEVIATIONS**2 / sample_count).any(axis=1)
    return is_outlier & ~is_member


def _find_max_sum_segment(values: np.ndarray) -> tuple[slice, float]:
    """Find the contiguous segment of `values` with the largest sum, and that sum."""
    cumulative = np.r_[0, values.cumsum()]
    gains = cumulative - np.minimum.accumulate(cumulative)
    stop = int(gains.argmax())
    return slice(int(cumulative[: stop + 1].argmin()), stop), float(gains[stop])


def find_long_range_ld(variants: pd.DataFrame, components: PcaDecomposition) -> np.ndarray:
    """Return the mask of `variants` (chrom, pos) in regions that produce one of `components`. Costs no pass.

    A region produces a PC if it holds most of its squared loadings, or an excess of them while the rest of the genome
    carries no more than noise. The PCs of a breeding panel have peaks too, but the whole genome carries them.
    """
    variant_count = len(variants)
    is_prominent = _find_prominent_pcs(components)
    eigenvalues = components.eigenvalues[is_prominent]
    weights = components.loadings[:, is_prominent] ** 2
    weights /= weights.sum(axis=0)
    noise_eigenvalue = (1 + np.sqrt(len(components.scores) / variant_count)) ** 2
    positions = variants["pos"].to_numpy()
    is_in_region = np.zeros(variant_count, bool)
    for unsorted_indices in variants.groupby("chrom", observed=True, sort=False).indices.values():
        indices = unsorted_indices[np.argsort(positions[unsorted_indices], kind="stable")]
        for eigenvalue, pc_weights in zip(eigenvalues, weights[indices].T, strict=True):
            segment, excess = _find_max_sum_segment(pc_weights - _MIN_ENRICHMENT / variant_count)
            region = indices[segment]
            if excess < _MIN_REGION_WEIGHT or len(region) < _MIN_REGION_VARIANTS:
                continue
            is_long = len(region) >= _LONG_RANGE_VARIANTS or np.ptp(positions[region]) >= _LONG_RANGE_BASES
            remainder_eigenvalue = eigenvalue * (1 - pc_weights[segment].sum()) / (1 - len(region) / variant_count)
            is_remainder_noise = remainder_eigenvalue <= _MAX_NOISE_MULTIPLE * noise_eigenvalue
            if is_long and (is_remainder_noise or excess >= _DOMINANT_REGION_WEIGHT):
                is_in_region[region] = True
    return is_in_region
