"""Dosages from the decompressed genotype blocks of BGEN. A haploid dosage is doubled, and ploidy 0 is missing."""

import numpy as np

from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.jit import kernel

STATUS_OK, STATUS_DAMAGED, STATUS_POLYPLOID = range(3)
_PLOIDY_OFFSET = 8  # in a block of layout 2, after the sample count, the allele count and the range of ploidy
_PLOIDY_BITS = 63
_MISSING_BIT = 128
_LAYOUT_1_ONE = 32768
_FNV_PRIME = np.uint32(16777619)


@kernel
def update_hashes(offsets: np.ndarray, characters: np.ndarray, hashes: np.ndarray) -> None:
    """Extend each of the uint32 FNV-1a `hashes` by the string characters[offsets[i] : offsets[i + 1]], and a NUL."""
    for index in range(len(hashes)):
        value = hashes[index]
        for offset in range(offsets[index], offsets[index + 1]):
            value = np.uint32((value ^ characters[offset]) * _FNV_PRIME)
        hashes[index] = value * _FNV_PRIME


@kernel
def _quantize_copies(copies: float) -> int:
    return int(min(max(copies, 0.0), 2.0) * DOSAGE_ONE + 0.5)


@kernel
def decode_layout_1(probabilities: np.ndarray, dosages: np.ndarray) -> None:
    """Fill `dosages` (samples,) from uint16 `probabilities` (3 * samples,). Three zeros are a missing call."""
    for sample in range(len(dosages)):
        hom_ref = probabilities[3 * sample]
        het = probabilities[3 * sample + 1]
        hom_alt = probabilities[3 * sample + 2]
        dosage = _quantize_copies((het + 2.0 * hom_alt) / _LAYOUT_1_ONE)
        dosages[sample] = dosage if hom_ref | het | hom_alt else DOSAGE_MISSING


@kernel
def _get_missing_bits(ploidy: np.uint8) -> np.uint16:
    """Return all ones, which is DOSAGE_MISSING, if the byte `ploidy` marks a missing call, and otherwise 0."""
    return np.uint16(np.int8(ploidy) >> 7)


@kernel
def _decode_8_bit_pairs(ploidies: np.ndarray, pairs: np.ndarray, is_phased: bool, dosages: np.ndarray) -> None:
    """Fill `dosages` (samples,) of a biallelic diploid site from the uint16 `pairs`, in 16-bit arithmetic."""
    first_mask = np.uint16(0 if is_phased else 255)  # unphased, the first value is that of two copies of REF
    for sample in range(len(dosages)):
        pair = pairs[sample]
        ref_copies = np.int16(np.int16(pair & 255) + np.int16(pair & first_mask) + np.int16(pair >> 8))
        alt_copies = np.int16(2 * 255 - ref_copies)
        product = np.uint16((alt_copies if alt_copies > 0 else np.int16(0)) << 6)
        dosage = product + np.uint16(np.uint16(product + 127) // np.uint16(255))  # 16384 / 255 = 64 + 64 / 255
        dosages[sample] = np.uint16(dosage) | _get_missing_bits(ploidies[sample])


@kernel
def _decode_16_bit_pairs(ploidies: np.ndarray, pairs: np.ndarray, is_phased: bool, dosages: np.ndarray) -> None:
    """Act as `_decode_8_bit_pairs`, for uint32 `pairs`."""
    first_mask = np.uint32(0 if is_phased else 65535)
    for sample in range(len(dosages)):
        pair = pairs[sample]
        ref_copies = np.int32(np.int32(pair & 65535) + np.int32(pair & first_mask) + np.int32(pair >> 16))
        alt_copies = np.int32(2 * 65535 - ref_copies)
        dosage = np.int32(np.float64(alt_copies if alt_copies > 0 else np.int32(0)) * (DOSAGE_ONE / 65535) + 0.5)
        dosages[sample] = np.uint16(dosage) | _get_missing_bits(ploidies[sample])


@kernel
def _read_probability(values: np.ndarray, index: int, bit_count: int) -> float:
    """Return value `index` of the little-endian bit stream `values`, divided by its maximum."""
    first_bit = index * bit_count
    word = 0
    for byte_index in range((first_bit + bit_count - 1) >> 3, (first_bit >> 3) - 1, -1):
        word = word << 8 | int(np.int64(values[byte_index]))
    max_value = (1 << bit_count) - 1
    return (word >> (first_bit & 7) & max_value) / max_value


@kernel
def _decode_any_site(
    ploidies: np.ndarray, values: np.ndarray, bit_count: int, is_phased: bool, dosages: np.ndarray
) -> int:
    """Fill `dosages` (ALTs, samples) for any bit depth, allele count and ploidy up to 2. Return a STATUS_* code.

    Each haplotype or genotype omits its last probability. Genotypes are ordered by higher allele, then lower.
    """
    last_allele = len(dosages)
    copies = np.empty(last_allele + 1)
    index = 0
    for sample in range(len(ploidies)):
        ploidy = np.int64(ploidies[sample] & _PLOIDY_BITS)
        if ploidy > 2:
            return STATUS_POLYPLOID
        has_genotypes = ploidy == 2 and not is_phased
        value_count = (last_allele + 1) * (last_allele + 2) // 2 - 1 if has_genotypes else ploidy * last_allele
        if (index + value_count) * bit_count > 8 * len(values):
            return STATUS_DAMAGED
        copies[:] = 0
        if has_genotypes:
            copies[last_allele] = 2
            for higher in range(last_allele + 1):
                for lower in range(min(higher + 1, last_allele)):
                    probability = _read_probability(values, index, bit_count)
                    copies[higher] += probability
                    copies[lower] += probability
                    copies[last_allele] -= 2 * probability
                    index += 1
        else:
            copies[last_allele] = ploidy
            for _ in range(ploidy):
                for allele in range(last_allele):
                    probability = _read_probability(values, index, bit_count)
                    copies[allele] += probability
                    copies[last_allele] -= probability
                    index += 1
        is_missing = ploidy == 0 or ploidies[sample] >= _MISSING_BIT
        for alt_index in range(last_allele):
            dosage = _quantize_copies(copies[alt_index + 1] * (3 - ploidy))
            dosages[alt_index, sample] = DOSAGE_MISSING if is_missing else dosage
    return STATUS_OK


@kernel
def decode_layout_2(block: np.ndarray, dosages: np.ndarray) -> int:
    """Fill the uint16 `dosages` (ALTs, samples) from the uint8 `block`. Return a STATUS_* code."""
    alt_count, sample_count = dosages.shape
    values_offset = _PLOIDY_OFFSET + sample_count + 2
    if len(block) < values_offset:
        return STATUS_DAMAGED
    if block[:4].view(np.uint32)[0] != sample_count or block[4:6].view(np.uint16)[0] != alt_count + 1:
        return STATUS_DAMAGED
    ploidies = block[_PLOIDY_OFFSET : _PLOIDY_OFFSET + sample_count]
    phase_flag = block[values_offset - 2]
    bit_count = int(np.int64(block[values_offset - 1]))
    if phase_flag > 1 or not 1 <= bit_count <= 32:
        return STATUS_DAMAGED
    values = block[values_offset:]
    is_phased = phase_flag == 1
    if alt_count == 1 and block[6] == 2 and block[7] == 2 and 4 * len(values) == bit_count * sample_count:
        if bit_count == 8:
            _decode_8_bit_pairs(ploidies, values.view(np.uint16), is_phased, dosages[0])
            return STATUS_OK
        if bit_count == 16:
            _decode_16_bit_pairs(ploidies, values.view(np.uint32), is_phased, dosages[0])
            return STATUS_OK
    return _decode_any_site(ploidies, values, bit_count, is_phased, dosages)
