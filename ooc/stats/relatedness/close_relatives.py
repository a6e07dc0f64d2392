"""Estimate the fraction of samples that have a close relative, in time linear in the samples.

A few hundred random samples are compared with the others at a few thousand variants, which are read once and not
converted. The leading components of those relationships are ancestry, and are removed.
"""

import numpy as np
from scipy import special

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block

_QUERY_COUNT = 192
_VARIANT_COUNT = 3000
_MAX_VARIANT_COUNT = 48_000  # read if few of the variants are common
_MIN_VARIANT_COUNT = 500  # common ones; with fewer, noise hides first-degree relatives
_MIN_SAMPLE_COUNT = 50
_MAX_SAMPLE_COUNT = 100_000
_MIN_FREQUENCY = 0.05
_MIN_CALL_RATE = 0.8
_ANCESTRY_COMPONENT_COUNT = 10
_SAMPLES_PER_COMPONENT = 25
_MIN_RELATIONSHIP = 2**-2.5  # the lower limit of the second degree
_FALSE_POSITIVE_RATE = 1e-4  # per query sample, if the noise were normal
_NOISE_ROW_COUNT = 2000


def _add_relationships(block: Block, out: np.ndarray, query_indices: np.ndarray) -> None:
    """Add Z Z_q' of the common variants to `out` (samples + 1, queries), and their count to its last row."""
    call_counts, alt_counts, squares = block.compute_allele_sums().T
    means = alt_counts / np.maximum(call_counts, 1)
    variances = squares / np.maximum(call_counts, 1) - means**2
    is_usable = (np.abs(means - 1) <= 1 - 2 * _MIN_FREQUENCY) & (variances > 0.01)
    is_usable &= call_counts >= _MIN_CALL_RATE * block.n_samples
    block = block.with_scaling(means, is_usable / np.sqrt(variances.clip(min=0.01)))
    block.combine(block.take_samples(query_indices).decode(), out[:-1])
    out[-1] += is_usable.sum()


def _sum_relationships(genotypes: Genotypes, query_indices: np.ndarray, variant_count: int) -> np.ndarray:
    """Return the sums of `_add_relationships` over at most `variant_count` evenly spaced variants."""
    indices = np.unique(np.linspace(0, genotypes.n_variants - 1, variant_count).astype(np.int64))
    shape = genotypes.n_samples + 1, len(query_indices)
    return genotypes.stream().select(variants=indices).sum_stripes(_add_relationships, shape, query_indices)


def estimate_related_fraction(genotypes: Genotypes, seed: int) -> float:
    """Return the fraction of samples with a relative of the second degree or closer; 0 if the data cannot tell.

    `genotypes` are unscaled and autosomal. A large cohort is subsampled, and the fraction scaled accordingly.
    """
    if genotypes.n_samples < _MIN_SAMPLE_COUNT or genotypes.n_variants < _MIN_VARIANT_COUNT:
        return 0.0
    budget = genotypes.get_memory_budget()
    affordable_count = int(budget.work_bytes // (8 * _QUERY_COUNT * (budget.thread_count + 2)))
    order = np.random.default_rng([seed, *b"relatives"]).permutation(genotypes.n_samples)
    sample_indices = np.sort(order[: max(min(_MAX_SAMPLE_COUNT, affordable_count), _NOISE_ROW_COUNT)])
    query_indices = np.searchsorted(sample_indices, order[:_QUERY_COUNT])
    subset = genotypes.select(sample_indices)
    sums = _sum_relationships(subset, query_indices, _VARIANT_COUNT)
    if sums[-1, 0] < _VARIANT_COUNT / 2 < genotypes.n_variants / 2:
        variant_count = min(_MAX_VARIANT_COUNT, int(_VARIANT_COUNT**2 / max(sums[-1, 0], 1)))
        del sums
        sums = _sum_relationships(subset, query_indices, variant_count)
    if sums[-1, 0] < _MIN_VARIANT_COUNT:
        return 0.0

    relationships = sums[:-1]
    self_entries = query_indices, np.arange(len(query_indices))
    relationships /= relationships[self_entries].mean()
    component_count = min(_ANCESTRY_COMPONENT_COUNT, subset.n_samples // _SAMPLES_PER_COMPONENT)
    components = np.linalg.eigh(relationships.T @ relationships).eigenvectors[:, -component_count:]
    relationships -= (relationships @ components) @ components.T
    relationships[self_entries] = 0
    noise_rows = relationships[:: max(1, subset.n_samples // _NOISE_ROW_COUNT)]
    noise_deviation = np.median(np.abs(noise_rows)) / special.ndtri(0.75)
    threshold = max(_MIN_RELATIONSHIP, -special.ndtri(_FALSE_POSITIVE_RATE / subset.n_samples) * noise_deviation)
    fraction = np.mean(relationships.max(axis=0) >= threshold)
    return float(1 - (1 - fraction) ** (genotypes.n_samples / subset.n_samples))
