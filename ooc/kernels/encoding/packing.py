"""Conversions between the two encodings that file readers produce.

`packed` is uint8 (variants, ceil(samples / 4)) in the encoding of .bed files: four samples per byte, the first in the
lowest bits, with 0 = two copies of ALT, 1 = missing, 2 = one copy, 3 = no copies.
`dosages` is uint16 (variants, samples), in units of 1/16384 of a copy of ALT, with 65535 for missing.
"""

import numpy as np

from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.jit import kernel

_DOSAGE_BY_CODE = np.array([2 * DOSAGE_ONE, DOSAGE_MISSING, DOSAGE_ONE, 0], np.uint16)
# The four uint16 dosages of each packed byte, as one uint64.
_DOSAGES_BY_BYTE = _DOSAGE_BY_CODE[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3].copy().view(np.uint64).ravel()


@kernel
def pack_dosages(dosages: np.ndarray, packed: np.ndarray) -> bool:
    """Fill `packed` from `dosages`. Return False, leaving `packed` incomplete, if any dosage is not a hard call."""
    sample_count = dosages.shape[1]
    codes = np.zeros(4 * packed.shape[1], np.uint8)
    quads = codes.view(np.uint32)  # four samples each
    for variant in range(len(dosages)):
        row = dosages[variant]
        out = packed[variant]
        fraction_bits = np.uint16(0)
        for sample in range(sample_count):
            dosage = row[sample]
            fraction_bits |= np.uint16(0) if dosage == DOSAGE_MISSING else np.uint16(dosage & (DOSAGE_ONE - 1))
            codes[sample] = (0b01_00_10_11 >> (dosage >> 14 << 1)) & 3  # a lookup by the top two bits of `dosage`
        if fraction_bits:
            return False
        for byte in range(len(quads)):
            quad = quads[byte]
            out[byte] = (quad | quad >> 6 | quad >> 12 | quad >> 18) & 255
    return True


def unpack_dosages(packed: np.ndarray, sample_count: int) -> np.ndarray:
    """Convert `packed` to dosages (variants, sample_count)."""
    return _DOSAGES_BY_BYTE[packed].view(np.uint16)[:, :sample_count]


@kernel
def quantize_dosages(copies: np.ndarray, dosages: np.ndarray) -> int:
    """Set the flat `dosages` to round(16384 * `copies`). NaN and negative values become missing.

    Returns the number of values above 2.01, a limit that allows for the rounding of printed dosages.
    """
    out_of_range_count = 0
    for index in range(len(copies)):
        value = np.float32(copies[index])
        out_of_range_count += 1 if value > np.float32(2.01) else 0
        dosage = np.int32(min(value, np.float32(2)) * np.float32(DOSAGE_ONE) + np.float32(0.5))
        dosages[index] = dosage if value >= 0 else DOSAGE_MISSING
    return out_of_range_count
