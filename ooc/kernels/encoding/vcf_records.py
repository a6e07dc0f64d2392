"""Dosages from the GT and DS fields of VCF, which BCF and VCF Zarr share."""

import numpy as np

from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.jit import kernel

MISSING_ALLELE = -1
ABSENT_ALLELE = -2
STATUS_OK, STATUS_BAD_ALLELE, STATUS_DOSAGE_OUT_OF_RANGE = range(3)
_VECTOR_END = -(2**31) + 1
_INT16_MAX = 2**15 - 1
_TAB, _COMMA, _SLASH, _COLON, _BAR = b"\t,/:|"


@kernel
def count_columns(text: np.ndarray) -> tuple[int, int]:
    """Count the tab-separated columns of the uint8 `text`, and its leading phase indicators and empty values."""
    tab_count = np.int32(0)
    irregular_count = np.int32(0)
    following_bytes = text[1:]
    for index in range(len(following_bytes)):
        current = text[index]
        following = following_bytes[index]
        is_leading_phase = (current == _TAB) & ((following == _SLASH) | (following == _BAR))
        ends_value = (following == _TAB) | (following == _COLON) | (following == _COMMA)
        is_empty_value = ((current == _COLON) | (current == _COMMA)) & ends_value
        tab_count = np.int32(tab_count + (following == _TAB))
        irregular_count = np.int32(irregular_count + (is_leading_phase | is_empty_value))
    if len(text):
        tab_count += text[0] == _TAB
        irregular_count += (text[-1] == _COLON) | (text[-1] == _COMMA)
    return int(tab_count) + 1, int(irregular_count)


@kernel
def decode_gt_codes(codes: np.ndarray, alleles: np.ndarray) -> None:
    """Fill the flat int16 `alleles` from the flat int32 `codes` of BCF: 2 (allele + 1), plus 1 if phased."""
    for index in range(len(codes)):
        code = codes[index]
        allele = min(max(code >> 1, 0) - 1, _INT16_MAX)
        alleles[index] = ABSENT_ALLELE if code == _VECTOR_END else allele


@kernel
def compute_alt_dosages(
    gt_alleles: np.ndarray, ds_values: np.ndarray, may_be_haploid: bool, dosages: np.ndarray
) -> tuple[int, int]:
    """Fill one site's `dosages` (ALTs, samples) from DS where present and otherwise from GT, doubling haploid calls.

    gt_alleles     : int16 (samples, 2 or more): allele indices, MISSING_ALLELE for `.`, and ABSENT_ALLELE as the second
                     allele of a haploid call.
    ds_values      : flat float32 (samples * ALTs,), NaN where not given; empty without a DS field.
    may_be_haploid : whether a single `.` is haploid. False on autosomes: some programs write it for any missing call.
    Returns        : a STATUS_* code, and the index of the sample that caused an error.
    """
    alt_count, sample_count = dosages.shape
    for alt_index in range(alt_count):
        row = dosages[alt_index]
        allele = np.int16(alt_index + 1)
        for sample in range(sample_count):
            first = gt_alleles[sample, 0]
            second = gt_alleles[sample, 1]
            if max(first, second) > alt_count:
                return STATUS_BAD_ALLELE, sample
            is_haploid = second == ABSENT_ALLELE
            second = first if is_haploid else second
            copies = np.int32(first == allele) + np.int32(second == allele)
            row[sample] = DOSAGE_MISSING if min(first, second) < 0 else DOSAGE_ONE * copies
            if len(ds_values):
                ploidy_factor = 2 if is_haploid and (may_be_haploid or first >= 0) else 1
                ds_value = ds_values[sample * alt_count + alt_index] * ploidy_factor
                if ds_value < -0.01 or ds_value > 2.01:
                    return STATUS_DOSAGE_OUT_OF_RANGE, sample
                if not np.isnan(ds_value):
                    row[sample] = np.int32(min(max(ds_value, 0.0), 2.0) * DOSAGE_ONE + 0.5)
    return STATUS_OK, 0
