"""The axes of population structure in a cohort, separated from those of its families.

As in PC-AiR (Conomos et al. 2015), the axes are the PCs of a set of unrelated samples, on which all samples are
projected. The data decide their number, so they do not depend on --pcs. Finding that set compares all pairs, so a large
cohort uses the PCs of all its samples if a screen shows that relatives do not produce them.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ooc.engine.base import track_resumable_stage
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.stats.pca.krylov import PcaDecomposition, compute_components, select_centered_samples
from ooc.stats.relatedness.families import find_close_relatives, select_unrelated_samples
from ooc.stats.relatedness.grm import SamplePairs, compute_diagonal

_STAGE = "Ancestry axes"
_SEED = 0
_PROBE_COUNT = 16
_MIN_VARIANTS = 20_000  # larger sets are thinned to this, or to _VARIANTS_PER_SAMPLE if that is more
_VARIANTS_PER_SAMPLE = 2
_PC_COUNTS = (12, 28, 60, 124)  # tried in turn, while all the PCs are above the noise
_SAMPLES_PER_PC = 4
_EDGE_MARGIN = 1.25  # on the distance from the mean eigenvalue to the largest that noise gives
_SEGMENT_COUNT = 16  # variant ranges, long enough that LD between two of them is negligible
_MAX_UNSCREENED_SAMPLES = 10_000  # up to it, comparing all pairs costs little more than the screen's PCA
_SCREENED_SAMPLES = 2048
_MAX_RELATIVE_FRACTION = 0.1  # of an eigenvalue, that close relatives may contribute
_MAX_SAMPLE_WEIGHT = 0.6  # a PC with more of its sum of squares on one sample describes no population
_MIN_EIGENVALUE_RATIO = 1.5  # across the gap that ends the population PCs of inbred lines
_MAX_SHARED_FRACTION = 0.35  # of an inbred line's variance; the mean of a biparental family explains about 0.5


def _thin_variants(genotypes: Genotypes) -> Genotypes:
    count = min(genotypes.n_variants, max(_MIN_VARIANTS, _VARIANTS_PER_SAMPLE * genotypes.n_samples))
    return genotypes.select(variants=np.arange(count) * genotypes.n_variants // count)


def _add_signed_product(block: Block, signs: np.ndarray, out: np.ndarray, probes: np.ndarray) -> None:
    block.combine(block.correlate(probes) * signs[:, None], out)


def estimate_noise_variance(genotypes: Genotypes) -> float:
    """Estimate the variance that the sampling of variants adds to the eigenvalues of K = Z Z' / m, in one pass.

    Alternate segments of the genome enter K with opposite signs, which cancels structure and leaves the noise.
    That of one entry of K is this divided by the number of samples.
    """
    variant_count = genotypes.n_variants
    signs = 1.0 - 2 * (np.arange(variant_count) * _SEGMENT_COUNT // variant_count % 2)
    probes = np.random.default_rng(_SEED).standard_normal((genotypes.n_samples, _PROBE_COUNT), np.float32)
    image = genotypes.sum_stripes(_add_signed_product, probes.shape, probes, by_variant=[signs]) / variant_count
    return float((image**2).sum() / (probes**2).sum())


def _iterate_significant_pcs(
    genotypes: Genotypes, diagonal: np.ndarray
) -> Iterator[tuple[PcaDecomposition, np.ndarray]]:
    """Yield leading PCs of centered `genotypes`, and the mask of those above the Marchenko-Pastur edge.

    Each item has more PCs than the one before, and the last has all the significant ones. Those include PCs of local
    LD, which can precede or mix with a small population's PC, and which give chance relationships heavy tails.
    """
    variance = estimate_noise_variance(genotypes)
    mean = float(np.median(diagonal))
    edge_distance = 2 * np.sqrt(variance) + variance / mean if mean else np.inf
    for count in _PC_COUNTS:
        components = compute_components(genotypes, min(count, genotypes.n_samples // _SAMPLES_PER_PC), _SEED, _STAGE)
        weights = components.scores**2
        explained = components.eigenvalues * weights
        residual_variances = diagonal[:, None] - (explained.cumsum(axis=1) - explained)
        # Z varies more in a small population, which raises the noise eigenvalues of the PCs within it.
        excess_variances = ((weights * residual_variances).sum(axis=0) - mean).clip(min=0)
        is_significant = components.eigenvalues > mean + _EDGE_MARGIN * (edge_distance + excess_variances)
        yield components, is_significant
        if is_significant.sum() < count:
            return


def _select_population_pcs(components: PcaDecomposition, diagonal: np.ndarray) -> np.ndarray:
    """Return the mask of the population PCs among `components` of samples that may be related.

    They are the leading PCs up to a gap in the eigenvalues, if they explain less of every sample than a family would.
    """
    eigenvalues = components.eigenvalues
    explained = np.cumsum(eigenvalues * components.scores**2, axis=1)
    is_weak = (explained <= _MAX_SHARED_FRACTION * np.maximum(diagonal, diagonal.mean())[:, None]).all(axis=0)
    is_before_gap = eigenvalues[:-1] >= _MIN_EIGENVALUE_RATIO * eigenvalues[1:]
    return np.arange(components.count) <= np.flatnonzero(is_before_gap & is_weak[:-1]).max(initial=-1)


def _sum_relative_contributions(pairs: SamplePairs, scores: np.ndarray) -> np.ndarray:
    """Return s'As for each column s of `scores`, where A has twice the kinships of `pairs`."""
    return 4 * pairs.value @ (scores[pairs.first] * scores[pairs.second])


def _has_family_pcs(genotypes: Genotypes, scores: np.ndarray, eigenvalues: np.ndarray) -> bool:
    """Return whether close relatives may produce any of the PCs `scores` (samples, PCs), in time linear in the samples.

    A small family with a PC is among the most extreme samples, and large families appear in a random subset.
    """
    sample_count = genotypes.n_samples
    extreme_indices = np.argsort(-(scores**2).max(axis=1), kind="stable")[:_SCREENED_SAMPLES]
    random_indices = np.random.default_rng(_SEED).choice(sample_count, _SCREENED_SAMPLES, replace=False)
    for indices, pair_fraction in [(extreme_indices, 1), (random_indices, (_SCREENED_SAMPLES / sample_count) ** 2)]:
        indices.sort()
        with track_resumable_stage(f"{_STAGE}: screen for relatives"):
            pairs = find_close_relatives(genotypes.select(indices))
        if pairs is None:
            return True
        contributions = _sum_relative_contributions(pairs, scores[indices]) / pair_fraction
        if (contributions > _MAX_RELATIVE_FRACTION * eigenvalues).any():
            return True
    return False


def _project_on_axes(genotypes: Genotypes, components: PcaDecomposition, is_axis: np.ndarray) -> np.ndarray:
    """Return the scores of `genotypes` on the `components` in the mask `is_axis` that no single sample dominates."""
    is_axis = is_axis & ((components.scores**2).max(axis=0) <= _MAX_SAMPLE_WEIGHT)
    if not is_axis.any():
        return np.empty((genotypes.n_samples, 0))
    return genotypes.combine(components.loadings[:, is_axis])


def _find_axes_of_all_samples(genotypes: Genotypes) -> np.ndarray | None:
    """Find the ancestry axes without leaving out relatives. Return None if they may be due to families."""
    reference = select_centered_samples(genotypes, np.ones(genotypes.n_samples, bool))
    diagonal = compute_diagonal(reference)
    for components, is_axis in _iterate_significant_pcs(reference, diagonal):
        if is_axis.any() and _has_family_pcs(genotypes, components.scores[:, is_axis], components.eigenvalues[is_axis]):
            return None
    return _project_on_axes(genotypes, components, is_axis)


def _find_axes_of_unrelated_samples(genotypes: Genotypes) -> np.ndarray:
    """Find the ancestry axes from a set of unrelated samples, after comparing all pairs."""
    with track_resumable_stage(f"{_STAGE}: unrelated samples"):
        relatives = find_close_relatives(genotypes)
    sample_mask = np.ones(genotypes.n_samples, bool)
    if relatives is not None:
        sample_mask = select_unrelated_samples(relatives.to_sparse_matrix(genotypes.n_samples))
    if sample_mask.sum() < 2 * _SAMPLES_PER_PC:
        return np.empty((genotypes.n_samples, 0))
    reference = select_centered_samples(genotypes, sample_mask)
    diagonal = compute_diagonal(reference)
    ((components, is_axis),) = deque(_iterate_significant_pcs(reference, diagonal), maxlen=1)
    if relatives is None and is_axis.any():
        is_axis &= _select_population_pcs(components, diagonal)
    return _project_on_axes(genotypes, components, is_axis)


def find_ancestry_axes(genotypes: Genotypes) -> np.ndarray:
    """Find the scores (samples, axes) of standardized `genotypes` on their axes of population structure, if any."""
    genotypes = _thin_variants(genotypes)
    axes = _find_axes_of_all_samples(genotypes) if genotypes.n_samples > _MAX_UNSCREENED_SAMPLES else None
    return _find_axes_of_unrelated_samples(genotypes) if axes is None else axes
