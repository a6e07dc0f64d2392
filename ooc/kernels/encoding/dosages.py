"""Kernels on dosages: uint16 (variants, samples), in units of 1/16384 of a copy of ALT."""

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import MISSING_CODE, VARIANTS_PER_WORD

DOSAGE_ONE = 16384
DOSAGE_MISSING = 65535
# The maximum distance, in copies of ALT, at which a dosage is rounded to a hard call.
DEFAULT_CALL_TOLERANCE = 0.1  # as in plink2
NEAREST_CALL_TOLERANCE = 0.5  # every dosage is rounded
_SAMPLES_PER_SUM = 1 << 16  # a uint32 holds the sum of this many uint16 values


@kernel
def decode_dosages(
    dosages: np.ndarray, first_sample: int, center: np.ndarray, scale: np.ndarray, missing_value: float, out: np.ndarray
) -> None:
    """Set the float32 out[j, i] to (copies of sample first_sample + i - center[j]) * scale[j], or `missing_value`."""
    for variant in range(out.shape[0]):
        row = dosages[variant, first_sample : first_sample + out.shape[1]]
        target = out[variant]
        dosage_center = np.float32(center[variant] * DOSAGE_ONE)
        dosage_scale = np.float32(scale[variant] / DOSAGE_ONE)
        for sample in range(row.size):
            value = (np.float32(row[sample]) - dosage_center) * dosage_scale
            target[sample] = np.float32(missing_value) if row[sample] == DOSAGE_MISSING else value


@kernel
def sum_dosages(dosages: np.ndarray) -> np.ndarray:
    """Return float64 (variants, 3): the count, sum and sum of squares of the non-missing dosages, in copies of ALT."""
    sums = np.empty((dosages.shape[0], 3))
    for variant in range(dosages.shape[0]):
        row = dosages[variant]
        called_count = total = sum_of_squares = np.int64(0)
        for start in range(0, row.size, _SAMPLES_PER_SUM):
            tile = row[start : start + _SAMPLES_PER_SUM]
            missing_count = tile_total = low_squares = high_squares = np.uint32(0)
            for sample in range(tile.size):  # in 32 bits, which doubles the vector width
                is_missing = tile[sample] == DOSAGE_MISSING
                value = np.uint32(0) if is_missing else np.uint32(tile[sample])
                square = np.uint32(value * value)
                missing_count = np.uint32(missing_count + np.uint32(is_missing))
                tile_total = np.uint32(tile_total + value)
                low_squares = np.uint32(low_squares + (square & np.uint32(0xFFFF)))
                high_squares = np.uint32(high_squares + (square >> np.uint32(16)))
            called_count += tile.size - np.int64(missing_count)
            total += np.int64(tile_total)
            sum_of_squares += np.int64(low_squares) + (np.int64(high_squares) << 16)
        sums[variant, 0] = called_count
        sums[variant, 1] = total / DOSAGE_ONE
        sums[variant, 2] = sum_of_squares / DOSAGE_ONE**2
    return sums


@kernel
def round_dosages(dosages: np.ndarray, tolerance: float, words: np.ndarray) -> None:
    """Fill the zeroed `words` with the nearest calls. A dosage over `tolerance` copies from its call is missing."""
    max_distance = np.int32(tolerance * DOSAGE_ONE + 0.5)
    sample_count = dosages.shape[1]
    quarter_words = np.empty(sample_count, np.uint16)  # the codes of 8 variants, in lanes as narrow as the dosages
    for first_variant in range(0, len(dosages), 8):
        quarter_words[:] = 0
        for variant in range(first_variant, min(first_variant + 8, len(dosages))):
            row = dosages[variant]
            shift = np.int32(2 * (variant % 8))
            for sample in range(sample_count):
                dosage = np.int32(row[sample])
                call = np.int32(np.int32(dosage + DOSAGE_ONE // 2) >> 14)
                distance = np.int32(dosage - np.int32(call << 14))
                is_called = (dosage != DOSAGE_MISSING) & (distance <= max_distance) & (distance >= -max_distance)
                quarter_words[sample] |= np.uint16(np.int32(call if is_called else MISSING_CODE) << shift)
        target = words[first_variant // VARIANTS_PER_WORD]
        word_shift = np.uint64(2 * (first_variant % VARIANTS_PER_WORD))
        for sample in range(sample_count):
            target[sample] |= np.uint64(quarter_words[sample]) << word_shift
