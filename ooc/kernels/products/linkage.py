"""Correlation (LD) between variants, by popcounts on bit planes, and the selection of unlinked variants."""

from typing import NamedTuple

import numpy as np

from ooc.kernels.blocks import Block
from ooc.kernels.encoding.bits import LOW_BITS, transpose_to_variant_rows
from ooc.kernels.encoding.dosages import NEAREST_CALL_TOLERANCE
from ooc.kernels.jit import kernel
from ooc.kernels.simd.vectors import popcount

_ONE = np.uint64(1)
_SKETCH_WORDS = 128  # of 64 samples each
_MIN_SKETCH_STRIDE = 4  # so cohorts of up to 32,768 samples have no sketch
_SKETCH_MARGIN = 4.0  # over the root of a sum of squares, it is 6 to 8 standard errors of r


class VariantPlanes(NamedTuple):
    """The results of `build_bit_planes` and `build_sketches` for a range of variants, with their coordinates."""

    bits: np.ndarray
    summary: np.ndarray
    sketch_bits: np.ndarray
    sketch_summary: np.ndarray
    coordinates: np.ndarray  # int64 (variants, 3): chromosome, position (0 if unknown), index in map order


class LinkageLimits(NamedTuple):
    """Two variants on one chromosome are linked if they are within a window and their r2 exceeds `r2_threshold`."""

    max_base_pairs: int
    max_unmapped_index_distance: int  # the window in map order if either variant has no position
    max_index_distance: int  # the window in map order for any two variants
    r2_threshold: float
    sample_count: int


@kernel
def _fill_planes(variant_rows: np.ndarray, planes: np.ndarray) -> None:
    for variant in range(planes.shape[0]):
        for index in range(planes.shape[2]):
            first_word = variant_rows[variant, 2 * index]
            second_word = variant_rows[variant, 2 * index + 1]
            low = (first_word & LOW_BITS) | ((second_word & LOW_BITS) << _ONE)
            high = ((first_word >> _ONE) & LOW_BITS) | (second_word & ~LOW_BITS)
            planes[variant, 0, index] = low & ~high
            planes[variant, 1, index] = high & ~low
            planes[variant, 2, index] = low & high


@kernel
def _summarize_planes(planes: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the `summary` that `build_bit_planes` defines."""
    summary = np.empty((planes.shape[0], 4))
    for variant in range(planes.shape[0]):
        het_count = hom_count = missing_count = 0
        for index in range(planes.shape[2]):
            het_count += popcount(planes[variant, 0, index])
            hom_count += popcount(planes[variant, 1, index])
            missing_count += popcount(planes[variant, 2, index])
        total = het_count + 2 * hom_count
        sum_of_squares = het_count + 4 * hom_count
        called_count = max(sample_count - missing_count, 1)
        summary[variant, 0] = total / called_count
        summary[variant, 1] = total
        summary[variant, 2] = (sum_of_squares * called_count - total * total) / called_count
        summary[variant, 3] = sum_of_squares
    return summary


def build_bit_planes(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return (planes, summary), the inputs of the correlation kernels. Dosages are rounded to the nearest call.

    planes  : uint64 (variants, 3, ceil(samples / 64)), one bit per sample: one copy of ALT, two copies, missing.
    summary : float64 (variants, 4): the mean and the sum of the copies, and their centered and raw sums of squares.
    """
    variant_rows = transpose_to_variant_rows(block.to_calls(NEAREST_CALL_TOLERANCE).data)
    planes = np.empty((block.n_variants, 3, variant_rows.shape[1] // 2), np.uint64)
    _fill_planes(variant_rows, planes)
    return planes, _summarize_planes(planes, block.n_samples)


def build_sketches(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `planes` and their summary for 8,192 samples spread over a large cohort, or for none of a small one."""
    full_word_count = planes.shape[2] - 1  # the last word has padding
    word_count = _SKETCH_WORDS if full_word_count >= _MIN_SKETCH_STRIDE * _SKETCH_WORDS else 0
    sketches = planes.take(np.arange(word_count) * full_word_count // _SKETCH_WORDS, axis=2)
    return sketches, _summarize_planes(sketches, 64 * word_count)


@kernel
def _count_joint_calls(planes_a: np.ndarray, planes_b: np.ndarray) -> tuple[int, int, int, int, int, int]:
    """Return six sums over the samples for variants a and b.

    They are: the product of their copies; a's heterozygous and ALT-homozygous calls that are unpaired (b is missing);
    the same two for b; and the samples in which either is missing.
    """
    cross_product = unpaired_het_a = unpaired_hom_a = unpaired_het_b = unpaired_hom_b = either_missing = 0
    for index in range(planes_a.shape[1]):
        het_a, hom_a, missing_a = planes_a[0, index], planes_a[1, index], planes_a[2, index]
        het_b, hom_b, missing_b = planes_b[0, index], planes_b[1, index], planes_b[2, index]
        het_and_hom = (het_a & hom_b) | (hom_a & het_b)
        cross_product += popcount(het_a & het_b) + 2 * popcount(het_and_hom) + 4 * popcount(hom_a & hom_b)
        unpaired_het_a += popcount(het_a & missing_b)
        unpaired_hom_a += popcount(hom_a & missing_b)
        unpaired_het_b += popcount(het_b & missing_a)
        unpaired_hom_b += popcount(hom_b & missing_a)
        either_missing += popcount(missing_a | missing_b)
    return cross_product, unpaired_het_a, unpaired_hom_a, unpaired_het_b, unpaired_hom_b, either_missing


@kernel
def compute_correlation(
    planes_a: np.ndarray, summary_a: np.ndarray, planes_b: np.ndarray, summary_b: np.ndarray, sample_count: int
) -> float:
    """Return Pearson's r of two variants with missing calls imputed by the mean, as in Z; 0 if either is constant."""
    if summary_a[2] <= 0 or summary_b[2] <= 0:
        return 0.0
    cross_product, het_a, hom_a, het_b, hom_b, either_missing = _count_joint_calls(planes_a, planes_b)
    mean_a = summary_a[0]
    mean_b = summary_b[0]
    covariance = (
        cross_product - mean_b * (summary_a[1] - het_a - 2 * hom_a) - mean_a * (summary_b[1] - het_b - 2 * hom_b)
    )
    return (covariance + mean_a * mean_b * (sample_count - either_missing)) / np.sqrt(summary_a[2] * summary_b[2])


@kernel
def compute_called_r2(
    planes_a: np.ndarray, summary_a: np.ndarray, planes_b: np.ndarray, summary_b: np.ndarray, sample_count: int
) -> tuple[float, float]:
    """Return r2 over the samples called at both variants, and the smaller of their centered sums of squares there.

    Missing calls therefore do not shrink r2. Both values are 0 if a variant is constant.
    """
    cross_product, het_a, hom_a, het_b, hom_b, either_missing = _count_joint_calls(planes_a, planes_b)
    called_count = float(sample_count - either_missing)
    sum_a = summary_a[1] - het_a - 2 * hom_a
    sum_b = summary_b[1] - het_b - 2 * hom_b
    # The variances and the covariance are all multiplied by called_count ** 2.
    variance_a = called_count * (summary_a[3] - het_a - 4 * hom_a) - sum_a * sum_a
    variance_b = called_count * (summary_b[3] - het_b - 4 * hom_b) - sum_b * sum_b
    if variance_a > 0 and variance_b > 0:
        r2 = (called_count * cross_product - sum_a * sum_b) ** 2 / (variance_a * variance_b)
        return r2, min(variance_a, variance_b) / called_count
    return 0.0, 0.0


@kernel
def is_in_window(coordinates: np.ndarray, i: int, j: int, limits: LinkageLimits) -> bool:
    """Return whether variants `i` and `j` are within a window of `limits`. See `VariantPlanes.coordinates`."""
    position_i = coordinates[i, 1]
    position_j = coordinates[j, 1]
    index_distance = abs(coordinates[i, 2] - coordinates[j, 2])
    if min(position_i, position_j) > 0:
        is_near = abs(position_i - position_j) <= limits.max_base_pairs
    else:
        is_near = index_distance <= limits.max_unmapped_index_distance
    return (coordinates[i, 0] == coordinates[j, 0]) & (is_near | (index_distance <= limits.max_index_distance))


@kernel
def _compute_unsampled_variance_fraction(planes: VariantPlanes, index: int, sample_count: int) -> float:
    """Return the fraction of the variance of variant `index` that its sketch lacks, as when carriers are adjacent."""
    sketch_variance = planes.sketch_summary[index, 2] / (64 * planes.sketch_bits.shape[2])
    variance = planes.summary[index, 2] / sample_count
    return 1 - sketch_variance / variance if sketch_variance < variance else 0.0


@kernel
def _is_correlated(planes: VariantPlanes, i: int, j: int, limits: LinkageLimits) -> bool:
    """Return whether r2 of variants `i` and `j` exceeds the limit. Their sketches reject pairs far below it."""
    sketches = planes.sketch_bits
    if sketches.shape[2]:
        r2, sum_of_squares = compute_called_r2(
            sketches[i], planes.sketch_summary[i], sketches[j], planes.sketch_summary[j], 64 * sketches.shape[2]
        )
        max_unsampled_r = np.sqrt(
            _compute_unsampled_variance_fraction(planes, i, limits.sample_count)
            * _compute_unsampled_variance_fraction(planes, j, limits.sample_count)
        )
        if np.sqrt(r2) + max_unsampled_r + _SKETCH_MARGIN / np.sqrt(sum_of_squares) < np.sqrt(limits.r2_threshold):
            return False
    r2, _ = compute_called_r2(planes.bits[i], planes.summary[i], planes.bits[j], planes.summary[j], limits.sample_count)
    return r2 > limits.r2_threshold + 1e-12  # duplicate variants must not exceed a threshold of 1 by rounding


@kernel
def prune_linked_variants(
    planes: VariantPlanes, step_edges: np.ndarray, window_starts: np.ndarray, limits: LinkageLimits
) -> np.ndarray:
    """Return the mask of the variants that LD pruning keeps.

    Each step compares the variants between two consecutive `step_edges` with all kept variants from the
    `window_starts` entry of its first variant. Of a linked pair the rarer variant is removed, or the later one in a
    tie. Pairs are compared in PLINK's order: round robin over the variants, each stopping at its first link.
    """
    coordinates = planes.coordinates
    is_kept = np.ones(len(coordinates), np.bool_)
    next_partners = np.arange(1, len(coordinates) + 1)  # the first variant not yet compared with each variant
    for step in range(len(step_edges) - 1):
        start = step_edges[step]
        stop = step_edges[step + 1]
        has_changed = True
        while has_changed:
            has_changed = False
            for i in range(window_starts[start], stop):
                if not is_kept[i]:
                    continue
                for j in range(max(next_partners[i], start), stop):
                    next_partners[i] = j + 1
                    if is_kept[j] and is_in_window(coordinates, i, j, limits) and _is_correlated(planes, i, j, limits):
                        is_i_rarer = abs(planes.summary[i, 0] - 1) > abs(planes.summary[j, 0] - 1) + 1e-12
                        is_kept[i if is_i_rarer else j] = False
                        has_changed = True
                        break
    return is_kept


@kernel
def find_earlier_links(
    planes: VariantPlanes, first_variant: int, window_starts: np.ndarray, limits: LinkageLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Find, for each variant j >= `first_variant`, the variants in range(window_starts[j], j) that are linked to it.

    Returns each j's number of links, and the concatenated map-order indices of the linked variants (int32).
    """
    link_counts = np.zeros(len(planes.bits) - first_variant, np.int64)
    coordinates = planes.coordinates
    links = np.empty(2 * len(planes.bits), np.int32)
    total_count = 0
    for j in range(first_variant, len(planes.bits)):
        if total_count + j > len(links):
            links = np.concatenate((links, np.empty_like(links)))
        previous_count = total_count
        for i in range(window_starts[j], j):
            if is_in_window(coordinates, i, j, limits) and _is_correlated(planes, i, j, limits):
                links[total_count] = coordinates[i, 2]
                total_count += 1
        link_counts[j - first_variant] = total_count - previous_count
    return link_counts, links[:total_count].copy()


@kernel
def select_index_variants(
    order: np.ndarray, link_starts: np.ndarray, link_stops: np.ndarray, earlier_links: np.ndarray
) -> np.ndarray:
    """Return the mask of clumping's index variants: in `order`, keep each variant that is linked to no kept one.

    Variant j's links to variants earlier in map order are earlier_links[link_starts[j] : link_stops[j]].
    """
    is_kept = np.zeros(len(link_starts), np.bool_)
    is_clumped = np.zeros(len(link_starts), np.bool_)
    for variant in order:
        if is_clumped[variant]:
            continue
        linked_variants = earlier_links[link_starts[variant] : link_stops[variant]]
        for linked in linked_variants:
            if is_kept[linked]:
                break
        else:
            is_kept[variant] = True
            for linked in linked_variants:
                is_clumped[linked] = True
    return is_kept
