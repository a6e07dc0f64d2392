"""A lossless encoding of a chunk of dosages, whose size follows the number of distinct values in it.

A chunk has a table of its distinct uint16 values, and a code is an index in it, of the fewest bits that suffice. A
row (a variant) is either dense, with a code for each sample, or sparse, whichever is smaller. A sparse row has two bits
for each sample: 0, 1 or 2 copies, or 3 for any other value, whose codes follow in order.

    uint64                number of values in the table; 0 means that each code is the 16-bit dosage itself
    uint16 (values,)      the table, ascending
    uint64 (variants,)    0 for a dense row, or else 1 + the row's number of codes
    rows                  the two-bit classes of a sparse row, then the codes, from the lowest bit of each word
    uint64                padding, so that any code can be loaded with a whole word

Each part starts at a multiple of 8 bytes. Integers are little-endian.
"""

import numpy as np

from ooc.kernels.encoding.dosages import DOSAGE_ONE
from ooc.kernels.encoding.quads import compress_lanes, expand_lanes, load_word, store_word
from ooc.kernels.jit import kernel
from ooc.kernels.simd.vectors import popcount

_VALUE_COUNT = 1 << 16
_RAW_BITS = 16
_MAX_TABLE_BITS = 14  # four codes, starting at any bit of a byte, fit in a word
_NON_CALL_BITS = DOSAGE_ONE - 1  # some of these bits are set in every value but a hard call
# Constants for a quad, which is four uint16 lanes in a word.
_LANE_ONES = np.uint64(0x0001_0001_0001_0001)
_LANE_CLASS_BITS = np.uint64(0xC000_C000_C000_C000)
_LANE_NON_CALL_BITS = ~_LANE_CLASS_BITS
_SPREAD_CLASSES = np.uint64(0x0100_0400_1000_4000)  # a multiplier that moves class k of a byte to the top of lane k
_GATHER_CLASSES = np.uint64(0x0100_0400_1000_4000)  # the inverse: from the low bits of the lanes to the top byte


@kernel
def _count_words(item_count: int, bit_count: int) -> int:
    return (item_count * bit_count + 63) // 64


@kernel
def _get_code_bits(table_length: int) -> int:
    bit_count = 0
    while 1 << bit_count < table_length:
        bit_count += 1
    return bit_count if table_length else _RAW_BITS


@kernel
def _pack_codes(values: np.ndarray, code_by_value: np.ndarray, bit_count: int, words: np.ndarray) -> None:
    """Write the codes of `values` to the zeroed `words`, with `bit_count` bits each."""
    shift = np.uint64(bit_count)
    pending_bits = np.uint64(0)  # of the byte that the previous quad filled in part
    first_bit = 0
    for quad in range(len(values) // 4):
        codes = np.uint64(0)
        for lane in range(3, -1, -1):
            codes = codes << shift | np.uint64(code_by_value[values[np.uint64(4 * quad + lane)]])
        word = codes << np.uint64(first_bit & 7) | pending_bits
        store_word(words, first_bit >> 3, word)
        stop_bit = (first_bit & 7) + 4 * bit_count
        pending_bits = word >> np.uint64(stop_bit & 56) if stop_bit & 7 else np.uint64(0)
        first_bit += 4 * bit_count
    for index in range(len(values) // 4 * 4, len(values)):
        code = np.uint64(code_by_value[values[index]]) << np.uint64(first_bit & 7)
        store_word(words, first_bit >> 3, load_word(words, first_bit >> 3) | code)
        first_bit += bit_count


@kernel
def _unpack_codes(words: np.ndarray, table: np.ndarray, bit_count: int, values: np.ndarray) -> None:
    """Fill `values` from the codes at the start of `words`. `table` has 2 ** `bit_count` entries."""
    if bit_count == _RAW_BITS:
        raw_values = words.view(np.uint16)
        for index in range(len(values)):
            values[index] = raw_values[index]
        return
    shift = np.uint64(bit_count)
    mask = np.uint64((1 << bit_count) - 1)
    first_bit = 0
    for quad in range(len(values) // 4):
        word = load_word(words, first_bit >> 3) >> np.uint64(first_bit & 7)
        for lane in range(4):
            values[np.uint64(4 * quad + lane)] = table[word & mask]
            word >>= shift
        first_bit += 4 * bit_count
    for index in range(len(values) // 4 * 4, len(values)):
        values[index] = table[load_word(words, first_bit >> 3) >> np.uint64(first_bit & 7) & mask]
        first_bit += bit_count


@kernel
def _pack_classes(row: np.ndarray, words: np.ndarray, other_values: np.ndarray) -> None:
    """Write the classes of `row` to the zeroed `words`, and its values of class 3 to `other_values`."""
    class_bytes = words.view(np.uint8)
    other_offset = 0  # in bytes
    for quad_index in range(len(row) // 4):
        quad = load_word(row, 8 * quad_index)
        is_other = ((quad & _LANE_NON_CALL_BITS) + _LANE_NON_CALL_BITS) >> np.uint64(14) & _LANE_ONES
        classes = (quad & _LANE_CLASS_BITS) >> np.uint64(14) | is_other * np.uint64(3)
        class_bytes[quad_index] = classes * _GATHER_CLASSES >> np.uint64(56)
        store_word(other_values, other_offset, compress_lanes(quad, is_other * np.uint64(0xFFFF)))
        other_offset += 2 * popcount(is_other)
    for sample in range(len(row) // 4 * 4, len(row)):
        sample_class = 3 if row[sample] & _NON_CALL_BITS else row[sample] // DOSAGE_ONE
        class_bytes[sample // 4] |= sample_class << 2 * (sample % 4)
        other_values[other_offset // 2] = row[sample]
        other_offset += 2 * (sample_class == 3)


@kernel
def _unpack_classes(words: np.ndarray, other_values: np.ndarray, row: np.ndarray) -> None:
    """Fill `row` from the classes at the start of `words` and from `other_values`, which is a quad longer."""
    class_bytes = words.view(np.uint8)
    other_offset = 0  # in bytes
    for quad_index in range(len(row) // 4):
        calls = np.uint64(class_bytes[quad_index]) * _SPREAD_CLASSES & _LANE_CLASS_BITS
        is_other = (calls >> np.uint64(14)) & (calls >> np.uint64(15)) & _LANE_ONES
        mask = is_other * np.uint64(0xFFFF)
        store_word(row, 8 * quad_index, calls & ~mask | expand_lanes(load_word(other_values, other_offset), mask))
        other_offset += 2 * popcount(is_other)
    for sample in range(len(row) // 4 * 4, len(row)):
        sample_class = class_bytes[sample // 4] >> 2 * (sample % 4) & 3
        row[sample] = other_values[other_offset // 2] if sample_class == 3 else sample_class * DOSAGE_ONE
        other_offset += 2 * (sample_class == 3)


@kernel
def encode_dosage_chunk(dosages: np.ndarray) -> np.ndarray:
    """Return the encoding of the C-contiguous uint16 `dosages` (variants, samples), as uint64 words."""
    variant_count, sample_count = dosages.shape
    is_present = np.zeros(_VALUE_COUNT, np.bool_)
    flat_dosages = dosages.reshape(-1)
    for index in range(len(flat_dosages)):
        is_present[flat_dosages[index]] = True
    table = np.flatnonzero(is_present)
    code_by_value = np.arange(_VALUE_COUNT).astype(np.uint16)
    if len(table) > 1 << _MAX_TABLE_BITS:
        table = table[:0]
    for code in range(len(table)):
        code_by_value[table[code]] = code
    bit_count = _get_code_bits(len(table))
    dense_length = _count_words(sample_count, bit_count)
    class_length = _count_words(sample_count, 2)

    row_kinds_offset = 1 + _count_words(len(table), 16)
    offset = row_kinds_offset + variant_count
    words = np.zeros(offset + variant_count * dense_length + 1, np.uint64)
    words[0] = len(table)
    table_values = words[1:].view(np.uint16)
    for code in range(len(table)):
        table_values[code] = table[code]
    other_values = np.empty(sample_count + 4, np.uint16)
    for variant in range(variant_count):
        values = dosages[variant]
        other_count = np.int32(0)
        for sample in range(sample_count):
            other_count = np.int32(other_count + (values[sample] & _NON_CALL_BITS != 0))
        if class_length + _count_words(int(other_count), bit_count) < dense_length:
            words[row_kinds_offset + variant] = 1 + other_count
            _pack_classes(values, words[offset:], other_values)
            offset += class_length
            values = other_values[:other_count]
        _pack_codes(values, code_by_value, bit_count, words[offset:])
        offset += _count_words(len(values), bit_count)
    return words[: offset + 1]


@kernel
def decode_dosage_chunk(words: np.ndarray, dosages: np.ndarray) -> bool:
    """Fill the C-contiguous uint16 `dosages` (variants, samples) from `words`. Return False if they do not fit."""
    variant_count, sample_count = dosages.shape
    if not len(words) or words[0] > 1 << _MAX_TABLE_BITS:
        return False
    table_length = int(np.int64(words[0]))
    row_kinds_offset = 1 + _count_words(table_length, 16)
    offset = row_kinds_offset + variant_count
    if offset >= len(words):
        return False
    bit_count = _get_code_bits(table_length)
    table = np.zeros(1 << _MAX_TABLE_BITS, np.uint16)
    table_values = words[1:].view(np.uint16)
    for code in range(table_length):
        table[code] = table_values[code]
    other_values = np.zeros(sample_count + 4, np.uint16)
    for variant in range(variant_count):
        row_kind = words[row_kinds_offset + variant]
        if row_kind > sample_count + 1:
            return False
        values = other_values[: np.int64(row_kind) - 1] if row_kind else dosages[variant]
        code_offset = offset + (_count_words(sample_count, 2) if row_kind else 0)
        stop = code_offset + _count_words(len(values), bit_count)
        if stop >= len(words):
            return False
        _unpack_codes(words[code_offset:], table, bit_count, values)
        if row_kind:
            _unpack_classes(words[offset:], other_values, dosages[variant])
        offset = stop
    return offset + 1 == len(words)


def decode_chunk(content: bytes, dosages: np.ndarray) -> bool:
    """Fill the contiguous uint16 `dosages` from the encoded `content`. Return False if it has another shape."""
    return len(content) % 8 == 0 and decode_dosage_chunk(np.frombuffer(content, np.uint64), dosages)
