"""Decode the hard calls of .pgen records to packed rows, which `packing` defines.

A record starts with its main track: two-bit categories (0, 1 or 2 copies of ALT, or 3 for missing), either plain or as
a list of differences. Those are from a constant, from one bit per sample, or from the base, which is the latest record
that is not itself relative to a base.
"""

import numpy as np

from ooc.kernels.jit import kernel

MAIN_TRACK_BITS = 7  # of a record's type
_PLAIN, _ONE_BIT, _FROM_BASE, _FROM_BASE_INVERTED, _FROM_CONSTANT = range(5)
_ALL_REFERENCE = 5  # has no bytes. The specification reserves this type, but plink2 reads it so
_GROUP_LENGTH = 64  # of a list's entries. The first has its sample index in full, and the others an increment
_MAX_VARINT_SHIFT = 28


def needs_base(record_types: np.ndarray) -> np.ndarray:
    """Return the mask of the `record_types` that are relative to a base."""
    return np.isin(record_types & MAIN_TRACK_BITS, [_FROM_BASE, _FROM_BASE_INVERTED])


@kernel
def _read_varint(record: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the base-128 integer at `offset` of `record`, or -1 if it is invalid, and the offset after it."""
    value = 0
    shift = 0
    while offset < len(record) and shift <= _MAX_VARINT_SHIFT:
        byte = int(np.int64(record[np.uint64(offset)]))
        value |= (byte & 127) << shift
        offset += 1
        if byte < 128:
            return value, offset
        shift += 7
    return -1, offset


@kernel
def _apply_differences(record: np.ndarray, offset: int, sample_count: int, categories: np.ndarray) -> bool:
    """Set the `categories` that the list at `offset` of `record` names. Return False if the list is invalid."""
    entry_count, index_offset = _read_varint(record, offset)
    if entry_count <= 0:
        return entry_count == 0
    index_bytes = 1 + (sample_count >= 1 << 8) + (sample_count >= 1 << 16) + (sample_count >= 1 << 24)
    group_count = -(-entry_count // _GROUP_LENGTH)
    category_offset = index_offset + group_count * index_bytes + group_count - 1  # past the groups' sizes
    offset = category_offset + -(-entry_count // 4)
    if offset > len(record):
        return False
    sample = 0
    for entry in range(entry_count):
        if entry % _GROUP_LENGTH:
            increment, offset = _read_varint(record, offset)
            if increment < 0:
                return False
            sample += increment
        else:
            sample = 0
            for byte in range(index_bytes):
                sample |= int(np.int64(record[index_offset + byte])) << 8 * byte
            index_offset += index_bytes
        if sample >= sample_count:
            return False
        category = record[np.uint64(category_offset + (entry >> 2))] >> 2 * (entry & 3) & 3
        shift = 2 * (sample & 3)
        target = np.uint64(sample >> 2)
        categories[target] = categories[target] & ~(3 << shift) | category << shift
    return True


@kernel
def _expand_bits(bits: np.ndarray, category_pair: int, out: np.ndarray) -> None:
    """Fill the uint16 `out` with two categories: `category_pair` // 4, plus `category_pair` % 4 where `bits` is set."""
    lower_categories = np.uint16((category_pair >> 2) * 0x5555)
    increment = np.uint16(category_pair & 3)
    for index in range(len(bits)):
        spread = np.uint16(bits[index])
        spread = np.uint16((spread | spread << 4) & 0x0F0F)
        spread = np.uint16((spread | spread << 2) & 0x3333)
        spread = np.uint16((spread | spread << 1) & 0x5555)
        out[index] = lower_categories + spread * increment


@kernel
def _decode_track(record: np.ndarray, track_type: int, sample_count: int, categories: np.ndarray) -> bool:
    """Fill `categories`, which hold the base if `track_type` needs one, before any inversion. False if invalid."""
    offset = 0
    if track_type == _PLAIN:
        for index in range(min(len(record), len(categories))):
            categories[index] = record[index]
        return 4 * len(record) >= sample_count
    if track_type == _ALL_REFERENCE:
        categories.fill(0)
        return True
    if track_type == _ONE_BIT:
        offset = 1 + -(-sample_count // 8)
        if offset > len(record) or not 0 < record[0] & 3 <= 3 - (record[0] >> 2):
            return False
        _expand_bits(record[1:offset], int(np.int64(record[0])), categories.view(np.uint16))
    elif track_type >= _FROM_CONSTANT:
        categories.fill((track_type - _FROM_CONSTANT) * 0x55)
    return _apply_differences(record, offset, sample_count, categories)


@kernel
def decode_records(
    data: np.ndarray,
    offsets: np.ndarray,
    record_types: np.ndarray,
    row_indices: np.ndarray,
    sample_count: int,
    base: np.ndarray,
    packed: np.ndarray,
) -> int:
    """Decode record r, which is data[offsets[r] : offsets[r + 1]], to packed[row_indices[r]] unless that index is -1.

    `base` is uint8 (2 * ceil(sample_count / 8),), and carries the base's categories from one call to the next.
    Returns the index of the first invalid record, or -1.
    """
    scratch = np.empty_like(base)
    for index in range(len(record_types)):
        track_type = int(np.int64(record_types[index])) & MAIN_TRACK_BITS
        categories = base
        if _FROM_BASE <= track_type <= _FROM_BASE_INVERTED:
            categories = scratch
            for byte in range(len(base)):
                categories[byte] = base[byte]
        if not _decode_track(data[offsets[index] : offsets[index + 1]], track_type, sample_count, categories):
            return index
        if row_indices[index] >= 0:
            row = packed[row_indices[index]]
            inversion_mask = np.uint8(0xAA if track_type == _FROM_BASE_INVERTED else 0)
            for byte in range(len(row)):
                codes = np.uint8(categories[byte] ^ (~categories[byte] << 1 & inversion_mask) ^ 0xAA)
                row[byte] = codes ^ (codes >> 1 & 0x55)
    return -1
