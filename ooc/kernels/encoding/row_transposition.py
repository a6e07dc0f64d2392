"""The transposition of `words` (see `products.lookup`) to the `rows` of calls that `simd.variant_rows` defines.

A segment of a word row is 16 vectors of 16 samples. Lane l of these vectors holds the calls that belong in lane l of
each variant's vector, so the transposition needs only shifts within lanes, which LLVM vectorizes.
"""

import numpy as np

from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import VARIANTS_PER_WORD
from ooc.kernels.simd.vectors import LANES

_TILE_WIDTH = 128  # a tile of LANES rows takes 16 kB
_SAMPLES_PER_TILE = LANES * _TILE_WIDTH
_SWAP_MASKS = np.array([0x3333333333333333, 0x0F0F0F0F0F0F0F0F, 0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF], np.uint64)


@kernel
def _load_tile(word_row: np.ndarray, tile: np.ndarray) -> None:
    """Set tile[k, 16 s + l] to word_row[256 s + 16 k + l]. `word_row` is uint64 (_SAMPLES_PER_TILE,)."""
    for segment in range(_TILE_WIDTH // LANES):
        for row in range(LANES):
            for lane in range(LANES):
                tile[row * _TILE_WIDTH + segment * LANES + lane] = word_row[(segment * LANES + row) * LANES + lane]


@kernel
def _transpose_tile(tile: np.ndarray) -> None:
    """Transpose in place the 16 x 16 calls in each 32-bit half of each column of `tile`."""
    for stage in range(len(_SWAP_MASKS)):
        step = 1 << stage
        shift = np.uint64(2 << stage)
        mask = _SWAP_MASKS[stage]
        for row in range(LANES):
            if not row & step:
                for column in range(_TILE_WIDTH):
                    upper = np.uint64(row * _TILE_WIDTH + column)
                    lower = np.uint64((row + step) * _TILE_WIDTH + column)
                    difference = ((tile[upper] >> shift) ^ tile[lower]) & mask
                    tile[lower] ^= difference
                    tile[upper] ^= difference << shift


@kernel
def transpose_calls(words: np.ndarray, variant_indices: np.ndarray, rows: np.ndarray) -> None:
    """Fill `rows`, uint32 (variants, padded samples / 16), with the calls of `words` at `variant_indices`."""
    tile = np.empty(_SAMPLES_PER_TILE, np.uint64)
    padded_words = np.zeros(_SAMPLES_PER_TILE, np.uint64)
    first = 0
    while first < len(variant_indices):
        word_index = variant_indices[first] // VARIANTS_PER_WORD
        stop = first + 1
        while stop < len(variant_indices) and variant_indices[stop] // VARIANTS_PER_WORD == word_index:
            stop += 1
        for start in range(0, words.shape[1], _SAMPLES_PER_TILE):
            word_row = words[word_index, start : start + _SAMPLES_PER_TILE]
            if word_row.size == _SAMPLES_PER_TILE:
                _load_tile(word_row, tile)
            else:
                for sample in range(word_row.size):
                    padded_words[sample] = word_row[sample]
                _load_tile(padded_words, tile)
            _transpose_tile(tile)
            for index in range(first, stop):
                half, row = divmod(variant_indices[index] % VARIANTS_PER_WORD, LANES)
                source = tile[row * _TILE_WIDTH : (row + 1) * _TILE_WIDTH]
                target = rows[index, start // LANES : start // LANES + _TILE_WIDTH]
                for column in range(target.size):
                    target[column] = source[column] >> np.uint64(32 * half)
        first = stop
