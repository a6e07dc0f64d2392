"""Z'Z of a block of calls, by two popcounts for each pair of variants and 64 samples.

With y = copies - 1, or 0 for a missing call, a called entry of Z is (y - d) * scale for d = center - 1. The products
of y are exact integers, and missing calls need corrections only in the words that have one.
"""

import numpy as np

from ooc.kernels.blocks import Block
from ooc.kernels.jit import kernel
from ooc.kernels.products.linkage import build_bit_planes
from ooc.kernels.simd.vectors import popcount

_SAMPLES_PER_WORD = 64
_WORDS_PER_TILE = 32  # the planes of a tile of 512 variants fit in the L2 cache
_WORDS_PER_STEP = 4
_VARIANTS_PER_STEP = 32  # rows of the triangle are rounded up to whole SIMD loops


@kernel
def _add_tile_sums(tile: np.ndarray, word_count: int, variant: int, sums: np.ndarray) -> None:
    """Add `tile`, uint64 (3, words, variants): the homozygous, positive and missing calls, to row `variant` of `sums`.

    Unsigned indices avoid numba's check for negative ones.
    """
    variant_count = np.uint64(tile.shape[2])
    stop = np.uint64(min((variant | (_VARIANTS_PER_STEP - 1)) + 1, tile.shape[2]))
    for first_word in range(0, word_count, _WORDS_PER_STEP):
        for other in range(stop):
            product = 0
            for offset in range(_WORDS_PER_STEP):
                word = np.uint64(first_word + offset)
                is_nonzero = tile[0, word, other] & tile[0, word, variant]
                is_negative = is_nonzero & (tile[1, word, other] ^ tile[1, word, variant])
                product += popcount(is_nonzero) - 2 * popcount(is_negative)
            sums[0, variant, other] += product
    for word_index in range(np.uint64(word_count)):
        is_missing = tile[2, word_index, variant]
        if is_missing:
            for other in range(variant_count):
                positive_count = popcount(tile[1, word_index, other] & is_missing)
                sums[1, variant, other] += 2 * positive_count - popcount(tile[0, word_index, other] & is_missing)
            for other in range(stop):
                sums[2, variant, other] += popcount(tile[2, word_index, other] & is_missing)


@kernel
def _sum_pairs(planes: np.ndarray) -> np.ndarray:
    """Return int64 (3, variants, variants) for the `planes` of `build_bit_planes`, whose padding samples have y = -1.

    At [j, k] these are the sum of y_j y_k, the sum of y_k where j is missing, and the count of samples that miss both.
    The first and the last are valid for k <= j only.
    """
    variant_count, _, word_count = planes.shape
    sums = np.zeros((3, variant_count, variant_count), np.int64)
    tile = np.empty((3, _WORDS_PER_TILE, variant_count), np.uint64)
    for start in range(0, word_count, _WORDS_PER_TILE):
        length = min(_WORDS_PER_TILE, word_count - start)
        tile[:, length:] = 0
        for variant in range(variant_count):
            for word in range(length):
                tile[0, word, variant] = ~(planes[variant, 0, start + word] | planes[variant, 2, start + word])
                tile[1, word, variant] = planes[variant, 1, start + word]
                tile[2, word, variant] = planes[variant, 2, start + word]
        for variant in range(variant_count):
            _add_tile_sums(tile, length, variant, sums)
    return sums


@kernel
def _scale_sums(
    sums: np.ndarray, copy_totals: np.ndarray, center: np.ndarray, scale: np.ndarray, sample_count: int
) -> np.ndarray:
    """Return Z'Z from the `sums` of `_sum_pairs` and each variant's total copies of ALT."""
    padding_count = -sample_count % _SAMPLES_PER_WORD
    missing_counts = np.diag(sums[2])
    totals = copy_totals - (sample_count - missing_counts)
    offsets = center - 1
    gram = np.empty(sums.shape[1:], np.float32)
    for j in range(len(gram)):
        for k in range(j + 1):
            called_count = sample_count - missing_counts[j] - missing_counts[k] + sums[2, j, k]
            product = sums[0, j, k] - padding_count + offsets[j] * offsets[k] * called_count
            product -= offsets[j] * (totals[k] - sums[1, j, k]) + offsets[k] * (totals[j] - sums[1, k, j])
            gram[j, k] = gram[k, j] = product * scale[j] * scale[k]
    return gram


def compute_call_gram(block: Block) -> np.ndarray:
    """Return Z'Z as float32 (variants, variants), for a `block` of hard calls."""
    planes, summary = build_bit_planes(block)
    copy_totals, center, scale = (np.array(values, float) for values in (summary[:, 1], block.center, block.scale))
    return _scale_sums(_sum_pairs(planes), copy_totals, center, scale, block.n_samples)
