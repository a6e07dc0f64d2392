"""Detecting the variants that are constant among the calls of a set of samples."""

import numpy as np

from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.encoding.bits import LOW_BITS
from ooc.kernels.encoding.dosages import DOSAGE_MISSING
from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import VARIANTS_PER_WORD

_ONE = np.uint64(1)


@kernel
def _mark_constant_calls(words: np.ndarray, sample_mask: np.ndarray, is_constant: np.ndarray) -> None:
    """Scan each word of 32 variants until all of them have two distinct genotypes, typically within 100 samples."""
    for word_index in range(words.shape[0]):
        first = word_index * VARIANTS_PER_WORD
        variant_count = min(VARIANTS_PER_WORD, len(is_constant) - first)
        if variant_count <= 0:
            break
        all_variants = LOW_BITS >> np.uint64(2 * (VARIANTS_PER_WORD - variant_count))
        seen_0 = seen_1 = seen_2 = varying = np.uint64(0)
        for sample in range(words.shape[1]):
            if sample_mask[sample]:
                low = words[word_index, sample] & all_variants
                high = (words[word_index, sample] >> _ONE) & all_variants
                seen_0 |= all_variants & ~(low | high)
                seen_1 |= low & ~high
                seen_2 |= high & ~low
                varying = (seen_0 & seen_1) | (seen_0 & seen_2) | (seen_1 & seen_2)
                if varying == all_variants:
                    break
        for offset in range(variant_count):
            is_constant[first + offset] = not (varying >> np.uint64(2 * offset)) & _ONE


@kernel
def _mark_constant_dosages(dosages: np.ndarray, sample_mask: np.ndarray, is_constant: np.ndarray) -> None:
    for variant in range(len(is_constant)):
        is_constant[variant] = True
        first_dosage = DOSAGE_MISSING
        for sample in range(dosages.shape[1]):
            dosage = dosages[variant, sample]
            if not sample_mask[sample] or dosage == DOSAGE_MISSING:
                continue
            if first_dosage == DOSAGE_MISSING:
                first_dosage = dosage
            elif dosage != first_dosage:
                is_constant[variant] = False
                break


def find_constant_indices(block: Block, sample_mask: np.ndarray) -> np.ndarray:
    """Return the variants of `block` with at most one distinct non-missing value in the samples of `sample_mask`."""
    is_constant = np.empty(block.n_variants, bool)
    mark_constant = _mark_constant_calls if isinstance(block, CallBlock) else _mark_constant_dosages
    mark_constant(block.data, sample_mask, is_constant)
    return np.flatnonzero(is_constant).astype(np.int32)
