"""Transposing, copying, counting and decoding packed calls. `words` is defined in `products.lookup`."""

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import VARIANTS_PER_BLOCK, VARIANTS_PER_WORD
from ooc.kernels.simd.vectors import popcount

LOW_BITS = np.uint64(0x5555555555555555)  # the low bit of each two-bit code
_ONE = np.uint64(1)
_SWAP_MASKS = np.array(
    [0x3333333333333333, 0x0F0F0F0F0F0F0F0F, 0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0x00000000FFFFFFFF],
    np.uint64,
)
_TILES_PER_TRANSPOSE = 64  # tiles of 32 x 32 calls that are transposed together: 16 kB
_SAMPLES_PER_TRANSPOSE = VARIANTS_PER_WORD * _TILES_PER_TRANSPOSE
_SAMPLES_PER_COPY = 2048
_SAMPLES_PER_COUNT = 224  # fits in a one-byte counter, and is a multiple of the SIMD width


def allocate_words(variant_count: int, sample_count: int) -> np.ndarray:
    """Allocate zeroed `words`, padded to whole blocks of 64 variants."""
    return np.zeros((2 * -(-variant_count // VARIANTS_PER_BLOCK), sample_count), np.uint64)


@kernel
def _transpose_tiles(tiles: np.ndarray) -> None:
    """Transpose in place the 32 x 32 calls in each column of `tiles`, uint64 (32, _TILES_PER_TRANSPOSE).

    Each stage swaps off-diagonal submatrices of twice the size of the previous stage's.
    """
    for stage in range(5):
        step = 1 << stage
        shift = np.uint64(2 << stage)
        mask = _SWAP_MASKS[stage]
        for row in range(VARIANTS_PER_WORD):
            if not row & step:
                upper = tiles[row]
                lower = tiles[row + step]
                for tile in range(_TILES_PER_TRANSPOSE):
                    difference = ((upper[tile] >> shift) ^ lower[tile]) & mask
                    lower[tile] ^= difference
                    upper[tile] ^= difference << shift


@kernel
def pack_bed_rows(bed_rows: np.ndarray, words: np.ndarray) -> None:
    """Fill `words` from `bed_rows`, uint8 (variants, ceil(samples / 4)) in the encoding of .bed files."""
    variant_count = bed_rows.shape[0]
    sample_count = words.shape[1]
    tiles = np.empty((VARIANTS_PER_WORD, _TILES_PER_TRANSPOSE), np.uint64)
    tile_bytes = tiles.view(np.uint8)
    for first_variant in range(0, variant_count, VARIANTS_PER_WORD):
        for start in range(0, sample_count, _SAMPLES_PER_TRANSPOSE):
            for row in range(VARIANTS_PER_WORD):
                target = tile_bytes[row]
                if first_variant + row < variant_count:
                    source = bed_rows[first_variant + row, start // 4 : start // 4 + 8 * _TILES_PER_TRANSPOSE]
                    for byte in range(source.size):
                        target[byte] = source[byte]
                else:
                    target[:] = 255  # padding variants get code 0
            _transpose_tiles(tiles)
            out = words[first_variant // VARIANTS_PER_WORD, start : start + _SAMPLES_PER_TRANSPOSE]
            for sample in range(out.size):
                out[sample] = tiles[sample & 31, sample >> 5]
            for sample in range(out.size):  # map .bed's codes 0, 1, 2, 3 to 2, 3 (missing), 1, 0
                out[sample] = out[sample] ^ ((out[sample] >> _ONE) & LOW_BITS) ^ ~LOW_BITS


@kernel
def transpose_to_variant_rows(words: np.ndarray) -> np.ndarray:
    """Return uint64 (padded variants, 2 * ceil(samples / 64)), with 32 samples per element, padded with code 0."""
    sample_count = words.shape[1]
    variant_rows = np.empty((VARIANTS_PER_WORD * words.shape[0], 2 * ((sample_count + 63) // 64)), np.uint64)
    tiles = np.empty((VARIANTS_PER_WORD, _TILES_PER_TRANSPOSE), np.uint64)
    for word_index in range(words.shape[0]):
        for start in range(0, sample_count, _SAMPLES_PER_TRANSPOSE):
            source = words[word_index, start : start + _SAMPLES_PER_TRANSPOSE]
            tiles[:] = 0
            for sample in range(source.size):
                tiles[sample & 31, sample >> 5] = source[sample]
            _transpose_tiles(tiles)
            first_tile = start // VARIANTS_PER_WORD
            for row in range(VARIANTS_PER_WORD):
                variant = VARIANTS_PER_WORD * word_index + row
                target = variant_rows[variant, first_tile : first_tile + _TILES_PER_TRANSPOSE]
                for tile in range(target.size):
                    target[tile] = tiles[row, tile]
    return variant_rows


@kernel
def copy_variants(words: np.ndarray, variant_indices: np.ndarray, out: np.ndarray, offset: int) -> None:
    """Copy the variants `variant_indices` of `words` to the variants from `offset` of `out`, which must be zero.

    Consecutive variants are copied with one shift, up to the end of the source or the target word.
    """
    for start in range(0, words.shape[1], _SAMPLES_PER_COPY):
        index = 0
        while index < variant_indices.size:
            source_variant = variant_indices[index]
            target_variant = offset + index
            max_length = min(
                VARIANTS_PER_WORD - source_variant % VARIANTS_PER_WORD,
                VARIANTS_PER_WORD - target_variant % VARIANTS_PER_WORD,
                variant_indices.size - index,
            )
            length = 1
            while length < max_length and variant_indices[index + length] == source_variant + length:
                length += 1
            mask = ~np.uint64(0) >> np.uint64(64 - 2 * length)
            source_shift = np.uint64(2 * (source_variant % VARIANTS_PER_WORD))
            target_shift = np.uint64(2 * (target_variant % VARIANTS_PER_WORD))
            source = words[source_variant // VARIANTS_PER_WORD, start : start + _SAMPLES_PER_COPY]
            target = out[target_variant // VARIANTS_PER_WORD, start : start + _SAMPLES_PER_COPY]
            for sample in range(source.size):
                target[sample] |= ((source[sample] >> source_shift) & mask) << target_shift
            index += length


@kernel
def count_codes_by_variant(words: np.ndarray) -> np.ndarray:
    """Count the samples with each code: int64 (padded variants, 4). Each uint64 sum holds eight one-byte counters."""
    counts = np.zeros((VARIANTS_PER_WORD * words.shape[0], 4), np.int64)
    counter_ones = np.uint64(0x0101010101010101)
    byte_mask = np.uint64(255)
    for word_index in range(words.shape[0]):
        for start in range(0, words.shape[1], _SAMPLES_PER_COUNT):
            tile = words[word_index, start : start + _SAMPLES_PER_COUNT]
            for index_in_byte in range(4):
                low_counts = high_counts = missing_counts = np.uint64(0)
                for sample in range(tile.size):
                    codes = tile[sample] >> np.uint64(2 * index_in_byte)
                    low_counts += codes & counter_ones
                    high_counts += (codes >> _ONE) & counter_ones
                    missing_counts += codes & (codes >> _ONE) & counter_ones
                for byte in range(8):
                    variant = VARIANTS_PER_WORD * word_index + 4 * byte + index_in_byte
                    shift = np.uint64(8 * byte)
                    counts[variant, 1] += np.int64(((low_counts - missing_counts) >> shift) & byte_mask)
                    counts[variant, 2] += np.int64(((high_counts - missing_counts) >> shift) & byte_mask)
                    counts[variant, 3] += np.int64((missing_counts >> shift) & byte_mask)
    for variant in range(counts.shape[0]):
        counts[variant, 0] = words.shape[1] - counts[variant, 1] - counts[variant, 2] - counts[variant, 3]
    return counts


@kernel
def count_missing_by_sample(words: np.ndarray, word_masks: np.ndarray) -> np.ndarray:
    """Count each sample's missing calls at the variants whose low bit is set in `word_masks`: int64 (samples,)."""
    counts = np.zeros(words.shape[1], np.int64)
    for word_index in np.flatnonzero(word_masks):
        word_row = words[word_index]
        word_mask = word_masks[word_index]
        for sample in range(word_row.size):
            counts[sample] += popcount(word_row[sample] & (word_row[sample] >> _ONE) & word_mask)
    return counts


@kernel
def count_mismatches(sample_words: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return int64 (2, pairs): the differing calls of the samples `first` and `second`, and the calls that both have.

    `sample_words` is the C-contiguous transpose of `words`.
    """
    counts = np.empty((2, first.size), np.int64)
    for pair in range(first.size):
        first_words = sample_words[first[pair]]
        second_words = sample_words[second[pair]]
        mismatch_count = called_count = 0
        for index in range(first_words.size):
            left = first_words[index]
            right = second_words[index]
            is_called = ~((left & (left >> _ONE)) | (right & (right >> _ONE))) & LOW_BITS
            mismatch_count += popcount(((left ^ right) | ((left ^ right) >> _ONE)) & is_called)
            called_count += popcount(is_called)
        counts[0, pair] = mismatch_count
        counts[1, pair] = called_count
    return counts


@kernel
def decode_calls(words: np.ndarray, code_values: np.ndarray, out: np.ndarray) -> None:
    """Set out[j, i] to code_values[j, c], where c is sample i's code at variant j."""
    for variant in range(out.shape[0]):
        word_row = words[variant // VARIANTS_PER_WORD]
        shift = np.uint64(2 * (variant % VARIANTS_PER_WORD))
        target = out[variant]
        hom_ref = code_values[variant, 0]
        het = code_values[variant, 1]
        hom_alt = code_values[variant, 2]
        missing = code_values[variant, 3]
        for sample in range(word_row.size):
            code = word_row[sample] >> shift
            low_bit = code & _ONE
            target[sample] = (missing if low_bit else hom_alt) if code & np.uint64(2) else (het if low_bit else hom_ref)
