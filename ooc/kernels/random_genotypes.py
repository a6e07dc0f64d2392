"""Random packed calls. The generator is counter-based, so any worker can generate any block independently."""

import numpy as np

from ooc.kernels.jit import kernel

SEGMENT_LENGTH = 128  # variants that a haplotype copies from one founder; a power of two
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_LOW_BITS = np.uint64(0x5555555555555555)
_ONE = np.uint64(1)


@kernel
def _hash_counter(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of SplitMix64 seeded with `key`."""
    state = key + (np.uint64(counter) + _ONE) * _GOLDEN_GAMMA
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def _to_uniform(random_bits: np.uint64) -> float:
    """Map `random_bits` to [0, 1)."""
    return float(random_bits >> np.uint64(11)) / 2.0**53


@kernel
def _draw_segment_founders(
    keys: np.ndarray, founder_indices: np.ndarray, sample: int, family: int, inbreeding: float
) -> tuple[int, int, bool]:
    """Draw the founders of one sample's two haplotypes in a segment, and whether the second is a copy of the first."""
    meiosis_bits = _hash_counter(keys[0], sample)
    # Four 12-bit indices into `founder_indices`: two haplotypes for each of the family's parents.
    parent_bits = _hash_counter(keys[1], family)
    first_shift = np.uint64(12) * (meiosis_bits & _ONE)
    second_shift = np.uint64(12) * (np.uint64(2) + ((meiosis_bits >> _ONE) & _ONE))
    return (
        founder_indices[(parent_bits >> first_shift) & np.uint64(4095)],
        founder_indices[(parent_bits >> second_shift) & np.uint64(4095)],
        _to_uniform(meiosis_bits) < inbreeding,
    )


@kernel
def _mask_codes_before(variant_count: np.int64) -> np.uint64:
    """Return the mask of the first `variant_count` codes of a word. The count is clipped to 0 to 32."""
    shift = np.uint64(min(max(int(variant_count), 0), 32))
    return ((_ONE << shift) << shift) - _ONE


@kernel
def add_mosaic_calls(
    breakpoint_key: np.uint64,
    segment_keys: np.ndarray,
    haplotypes: np.ndarray,
    founder_lookup_tables: np.ndarray,
    sample_info: np.ndarray,
    inbreeding: float,
    first_variant: int,
    words: np.ndarray,
) -> None:
    """Add to `words` the calls of a window of SEGMENT_LENGTH variants, from its variant `first_variant`.

    Each parent's haplotypes change founder once in the window, at an offset that is uniform across parents and is the
    same in every window of a chromosome. The two segments are shared with the previous and the next window.

    segment_keys          : uint64 (2, 2): each segment's keys for meioses and for parents.
    haplotypes            : uint64 (founders, len(words)), with each allele in the low bit of its two-bit code.
    founder_lookup_tables : (2, populations, 4096) founder indices, each repeated in proportion to its frequency.
    sample_info           : int64 (samples, 3): sample index, family index and population index.
    inbreeding            : the probability that a sample's two haplotypes are identical in a segment.
    """
    for row in range(len(sample_info)):
        sample = sample_info[row, 0]
        family = sample_info[row, 1]
        population = sample_info[row, 2]
        left_first, left_second, is_left_inbred = _draw_segment_founders(
            segment_keys[0], founder_lookup_tables[0, population], sample, family, inbreeding
        )
        right_first, right_second, is_right_inbred = _draw_segment_founders(
            segment_keys[1], founder_lookup_tables[1, population], sample, family, inbreeding
        )
        breakpoint_bits = np.int64(_hash_counter(breakpoint_key, family) >> _ONE)
        first_breakpoint = (breakpoint_bits & (SEGMENT_LENGTH - 1)) - first_variant
        second_breakpoint = ((breakpoint_bits >> 32) & (SEGMENT_LENGTH - 1)) - first_variant
        for word in range(len(words)):
            first_mask = _mask_codes_before(first_breakpoint - 32 * word)
            second_mask = _mask_codes_before(second_breakpoint - 32 * word)
            first = (haplotypes[left_first, word] & first_mask) | (haplotypes[right_first, word] & ~first_mask)
            second = (haplotypes[left_second, word] & second_mask) | (haplotypes[right_second, word] & ~second_mask)
            inbred_mask = (first_mask * np.uint64(is_left_inbred)) | (~first_mask * np.uint64(is_right_inbred))
            words[word, row] += first + ((first & inbred_mask) | (second & ~inbred_mask))


@kernel
def draw_missing_calls(key: np.uint64, sample_indices: np.ndarray, missing_rate: float, word_row: np.ndarray) -> None:
    """Set each call in `word_row` to missing with probability `missing_rate`, by drawing geometric gaps."""
    complete_word_probability = (1 - missing_rate) ** 32
    gap_scale = 1 / np.log1p(-missing_rate)
    for index in range(word_row.size):
        random_bits = _hash_counter(key, sample_indices[index])
        if _to_uniform(random_bits) > complete_word_probability:
            variant = int(np.log(_to_uniform(random_bits)) * gap_scale)
            while variant < 32:
                word_row[index] |= np.uint64(3) << np.uint64(2 * variant)
                random_bits = _hash_counter(random_bits, 0)
                variant += 1 + int(np.log(1 - _to_uniform(random_bits)) * gap_scale)


@kernel
def draw_unlinked_calls(key: np.uint64, frequency_digits: np.ndarray, first_sample: int, word_row: np.ndarray) -> None:
    """Fill `word_row` with independent calls in Hardy-Weinberg proportions, for the samples from `first_sample`.

    `frequency_digits` is uint64 (precision,): the binary digits of each variant's frequency, least significant first,
    each in both bits of the variant's code. OR with a uniform random bit maps a probability p to (1 + p) / 2, and AND
    maps it to p / 2, so one operation per digit builds any frequency.
    """
    word_row[:] = 0
    for digit_index in range(frequency_digits.size):
        digit_key = _hash_counter(key, digit_index)
        digits = frequency_digits[digit_index]
        for index in range(word_row.size):
            random_bits = _hash_counter(digit_key, first_sample + index)
            word_row[index] = (word_row[index] & random_bits) | (digits & (word_row[index] | random_bits))
    for index in range(word_row.size):  # add the two alleles of each call
        word_row[index] = (word_row[index] & _LOW_BITS) + ((word_row[index] >> _ONE) & _LOW_BITS)
