"""Duplicate samples, found in near-linear time by hashing the calls at a subset of common variants."""

import numpy as np

from ooc.engine.driver_threads import map_on_driver
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.kernels.encoding.bits import count_mismatches
from ooc.kernels.encoding.dosages import NEAREST_CALL_TOLERANCE
from ooc.kernels.products.lookup import VARIANTS_PER_WORD
from ooc.stats.relatedness.grm import SamplePairs

_MIN_VARIANTS = 128  # with fewer, distinct samples can match by chance
_MAX_VARIANTS = 2048
_MAX_RELATIVE_DISCORDANCE = 0.08  # relative to random pairs; full sibs are at about 0.65
_MAX_SAMPLES_FOR_SHORT_KEYS = 20_000  # keys of 16 calls tolerate more missing calls, but collide in larger cohorts


def _extract_calls(block: Block, is_selected: np.ndarray) -> Block | None:
    return (
        block.take_variants(np.flatnonzero(is_selected)).to_calls(NEAREST_CALL_TOLERANCE) if is_selected.any() else None
    )


def _read_fingerprints(genotypes: Genotypes) -> np.ndarray:
    """Read evenly spaced common variants as uint64 (words, samples), with 32 two-bit calls in each word."""
    minor_allele_copies = np.minimum(genotypes.center, 2 - genotypes.center)
    common_count = max(min(_MAX_VARIANTS, genotypes.n_variants), genotypes.n_variants // 4)
    common_indices = np.sort(np.argsort(-minor_allele_copies, kind="stable")[:common_count])
    variant_count = min(_MAX_VARIANTS, common_count) // VARIANTS_PER_WORD * VARIANTS_PER_WORD
    is_selected = np.zeros(genotypes.n_variants, bool)
    is_selected[common_indices[np.arange(variant_count) * common_count // variant_count]] = True
    blocks = [block for block in genotypes.map_stripes(_extract_calls, by_variant=[is_selected]) if block is not None]
    selections = [(block, np.arange(block.n_variants)) for block in blocks]
    return (
        blocks[0]
        .from_selections(selections, variant_count, genotypes.n_samples)
        .data[: variant_count // VARIANTS_PER_WORD]
    )


def _compute_discordance(fingerprints: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute each pair's fraction of differing calls; NaN if under `_MIN_VARIANTS / 2` are called in both samples."""
    mismatch_counts, called_counts = count_mismatches(fingerprints, first, second)
    return mismatch_counts / np.where(called_counts >= _MIN_VARIANTS / 2, called_counts, np.nan)


def _find_key_collisions(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs (first, second), first > second, that are adjacent in a bucket of equal `keys` (samples,)."""
    order = np.argsort(keys)
    collisions = np.flatnonzero(np.diff(keys[order]) == 0)
    second, first = np.sort([order[collisions], order[collisions + 1]], axis=0)
    return first, second


def find_duplicates(genotypes: Genotypes) -> SamplePairs:
    """Find pairs that link the copies of each sample in standardized `genotypes`. The value is their concordance.

    Heterozygous calls are not needed, so this also applies to inbred lines.
    """
    if genotypes.n_variants < _MIN_VARIANTS:
        return SamplePairs(np.empty(0, int), np.empty(0, int), np.empty(0))
    words = _read_fingerprints(genotypes)
    fingerprints = np.ascontiguousarray(words.T)
    sample_count = genotypes.n_samples
    random_pairs = np.random.default_rng(0).integers(sample_count, size=(2, 256))
    # The upper quartile is a pair of distinct samples even in a cohort with many copies of each.
    background = np.quantile(np.nan_to_num(_compute_discordance(fingerprints, *random_pairs)), 0.75)

    def find_matching_pairs(keys: np.ndarray) -> SamplePairs:
        first, second = _find_key_collisions(keys)
        discordance = _compute_discordance(fingerprints, first, second)
        return SamplePairs(first, second, 1 - discordance).take(discordance < _MAX_RELATIVE_DISCORDANCE * background)

    key_type = np.uint32 if sample_count <= _MAX_SAMPLES_FOR_SHORT_KEYS else np.uint64
    all_keys = [keys for word in words for keys in word.view(key_type).reshape(sample_count, -1).T]
    pairs = SamplePairs.concatenate(map_on_driver(find_matching_pairs, all_keys, sample_count))
    return pairs.take(np.unique(pairs.first * sample_count + pairs.second, return_index=True)[1])
