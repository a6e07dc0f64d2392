"""Polygenic scores from blocks, where each column has a separate value for a missing call.

The tables are those of `lookup`, but built from one vector per code rather than from a weight times four code values.
Scores that impute missing calls differently, and counts of called alleles, can therefore share a pass.
"""

from collections.abc import Sequence

import numpy as np

from ooc.kernels.blocks import Block, CallBlock, as_float32
from ooc.kernels.jit import kernel
from ooc.kernels.products.dosage_tiles import add_missing_scores
from ooc.kernels.products.lookup import (
    MISSING_CODE,
    NIBBLE_SUMS_OFFSET,
    VARIANTS_PER_WORD,
    add_lookups,
    add_panel,
    allocate_sample_panel,
    allocate_workspace,
    fill_table,
)
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros, load, store


@kernel
def _add_call_scores(
    words: np.ndarray, start: int, stop: int, code_scores: np.ndarray, tables: np.ndarray, scores: np.ndarray
) -> None:
    """Add the scores of samples start:stop to the panel `scores`.

    Code c at variant j of word w contributes vector 4j + c of code_scores[w].
    """
    for word_index in range(code_scores.shape[0]):
        word_scores = code_scores[word_index]
        for byte in range(8):
            for nibble in range(2):
                offset = (16 * byte + 8 * nibble) * LANES
                for codes in range(16):
                    first_term = load(word_scores, offset + (codes & 3) * LANES)
                    second_term = load(word_scores, offset + (4 + (codes >> 2)) * LANES)
                    store(tables, NIBBLE_SUMS_OFFSET + (16 * nibble + codes) * LANES, first_term + second_term)
            fill_table(tables, byte)
        add_lookups(words[word_index, start:stop], tables, scores)


@kernel
def _fill_code_scores(alt_weights: np.ndarray, missing_scores: np.ndarray, code_scores: np.ndarray) -> None:
    """Fill the zeroed `code_scores`, float32 (panels, padded variants, 4 codes, LANES)."""
    for variant in range(alt_weights.shape[0]):
        for column in range(alt_weights.shape[1]):
            panel = column // LANES
            lane = column % LANES
            code_scores[panel, variant, 1, lane] = alt_weights[variant, column]
            code_scores[panel, variant, 2, lane] = 2 * alt_weights[variant, column]
            code_scores[panel, variant, MISSING_CODE, lane] = missing_scores[variant, column]


def _build_code_scores(alt_weights: np.ndarray, missing_scores: np.ndarray) -> np.ndarray:
    """Return each code's contribution to each column, as float32 (panels, words, 32 variants * 4 codes * LANES)."""
    panel_count = -(-alt_weights.shape[1] // LANES)
    word_count = -(-len(alt_weights) // VARIANTS_PER_WORD)
    code_scores = allocate_aligned_zeros(panel_count, word_count * VARIANTS_PER_WORD, 4, LANES)
    _fill_code_scores(as_float32(alt_weights), as_float32(missing_scores), code_scores)
    return code_scores.reshape(panel_count, word_count, -1)


def _add_dosage_scores(block: Block, alt_weights: np.ndarray, missing_scores: np.ndarray, out: np.ndarray) -> None:
    unscaled_block = block.from_data(block.data, block.n_variants)
    unscaled_block.combine(alt_weights, out)
    add_missing_scores(block.data, as_float32(missing_scores), out)


def add_scores(weighted_blocks: Sequence[tuple[Block, np.ndarray, np.ndarray]], out: np.ndarray) -> None:
    """Add to out[i, k] the sum over variants j of alt_weights[j, k] * ALT copies, or missing_scores[j, k] if missing.

    weighted_blocks : tuples (block, alt_weights, missing_scores), the last two float32 (variants, columns). The blocks'
                      scaling is ignored. They are processed together because traversing `out` for each is expensive.
    out             : float64 (samples, columns).
    """
    words_and_scores = []
    for block, alt_weights, missing_scores in weighted_blocks:
        if isinstance(block, CallBlock):
            words_and_scores.append((block.data, _build_code_scores(alt_weights, missing_scores)))
        else:
            _add_dosage_scores(block, alt_weights, missing_scores, out)
    if not words_and_scores:
        return
    tables = allocate_workspace()
    scores = allocate_sample_panel(len(out))
    tile_length = len(scores) // LANES
    for start in range(0, len(out), tile_length):
        stop = min(start + tile_length, len(out))
        for panel, column in enumerate(range(0, out.shape[1], LANES)):
            for words, code_scores in words_and_scores:
                _add_call_scores(words, start, stop, code_scores[panel], tables, scores)
            add_panel(scores, out, start, stop, column)
            scores[:] = 0
