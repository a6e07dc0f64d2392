"""Products of 2-bit codes with a thin matrix, on int8 tensor cores.

The codes are in rows of bytes: byte i of row r holds sample i's codes 4r to 4r + 3, from the low bits. A row has a
multiple of SAMPLE_ALIGNMENT bytes. Kernels take each row's address, so one launch covers any number of allocations.
C is the (codes, samples) matrix of values 0 to 3, and M is 1 where C is 3.

Codes are extracted from 32-bit words, four at a time. On int8 elements that takes six times as many instructions.
"""

import torch
import triton
import triton.language as tl

from ooc.kernels.gpu.fixed_point import DIGIT_COUNT, PANEL_WIDTH, FixedPointMatrix
from ooc.kernels.gpu.launching import TileShape

CODES_PER_BYTE = 4
SAMPLE_ALIGNMENT = 256  # a multiple of each tile's extent in samples
_BY_CODE_TILE = TileShape(length=64, depth=128, warp_count=4)
_BY_SAMPLE_TILE = TileShape(length=256, depth=64, warp_count=4)
# A sum is divided among programs, which fills the card and keeps the sums of digits within int32.
_SAMPLES_PER_PROGRAM = 32768
_ROWS_PER_PROGRAM = 4096
_PANEL_WIDTH = tl.constexpr(PANEL_WIDTH)
_DIGIT_COUNT = tl.constexpr(DIGIT_COUNT)
_LANE_COUNT = tl.constexpr(PANEL_WIDTH * DIGIT_COUNT)


@triton.jit
def _load_row_pointers(addresses: tl.tensor, rows: tl.tensor, element_type: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(addresses + rows).to(tl.pointer_type(element_type)), 16)


@triton.jit
def _split_words(words: tl.tensor) -> tl.tensor:
    """Return the bytes of int32 `words` (m, n) as int8 (m, 4n). This compiles to no instruction."""
    even_bytes = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd_bytes = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even_bytes, odd_bytes), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def _join_bytes(tile: tl.tensor) -> tl.tensor:
    """Return uint8 `tile` (m, 4n) as int32 words (m, n)."""
    even_bytes, odd_bytes = tl.split(tl.reshape(tile.to(tl.int32), (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    byte0, byte2 = tl.split(even_bytes)
    byte1, byte3 = tl.split(odd_bytes)
    return byte0 | byte1 << 8 | byte2 << 16 | byte3 << 24


@triton.jit
def _extract_codes(words: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return C and M as int8, for code `slot` of each byte of `words`."""
    codes = (words >> 2 * slot) & 0x03030303
    return _split_words(codes), _split_words(codes & (codes >> 1) & 0x01010101)


@triton.jit
def _add_digit_sums(row_pointers: tl.tensor, digit_sums: tl.tensor) -> None:
    """Combine the digits of `digit_sums` (rows, lanes), and add the results to one panel at each of `row_pointers`."""
    digits = tl.reshape(digit_sums.to(tl.int64), (digit_sums.shape[0], _PANEL_WIDTH, _DIGIT_COUNT))
    sums = tl.sum(digits << (8 * tl.arange(0, _DIGIT_COUNT)).to(tl.int64)[None, None, :], 2)
    tl.atomic_add(row_pointers[:, None] + tl.arange(0, _PANEL_WIDTH)[None, :], sums, sem="relaxed")


@triton.jit(do_not_specialize=["panel_count"])
def _sum_by_code(
    addresses: tl.tensor,
    digits: tl.tensor,
    out: tl.tensor,
    sample_count: int,
    samples_per_program: int,
    panel_count: int,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add C V and M V to `out` (codes, 2, columns). A program has registers for two codes of each byte."""
    first_slot = tl.program_id(0) % 2 * 2
    panel = tl.program_id(0) // 2 % panel_count
    rows = tl.program_id(0) // 2 // panel_count * LENGTH + tl.arange(0, LENGTH)
    row_pointers = _load_row_pointers(addresses, rows, tl.int32)
    lane_pointers = digits + (panel * _LANE_COUNT + tl.arange(0, _LANE_COUNT)).to(tl.int64) * sample_count
    first_sums = tl.zeros((LENGTH, _LANE_COUNT), tl.int32)
    first_missing_sums = tl.zeros_like(first_sums)
    second_sums = tl.zeros_like(first_sums)
    second_missing_sums = tl.zeros_like(first_sums)
    start = tl.program_id(1) * samples_per_program
    for step in range(start // DEPTH, tl.minimum(start + samples_per_program, sample_count) // DEPTH):
        words = tl.load(row_pointers[:, None] + (step * (DEPTH // 4) + tl.arange(0, DEPTH // 4))[None, :])
        values = tl.load(lane_pointers[None, :] + (step * DEPTH + tl.arange(0, DEPTH))[:, None])
        codes, is_missing = _extract_codes(words, first_slot)
        first_sums = tl.dot(codes, values, first_sums, out_dtype=tl.int32)
        first_missing_sums = tl.dot(is_missing, values, first_missing_sums, out_dtype=tl.int32)
        codes, is_missing = _extract_codes(words, first_slot + 1)
        second_sums = tl.dot(codes, values, second_sums, out_dtype=tl.int32)
        second_missing_sums = tl.dot(is_missing, values, second_missing_sums, out_dtype=tl.int32)
    width = panel_count * _PANEL_WIDTH
    out_pointers = out + (4 * rows.to(tl.int64) + first_slot) * 2 * width + panel * _PANEL_WIDTH
    _add_digit_sums(out_pointers, first_sums)
    _add_digit_sums(out_pointers + width, first_missing_sums)
    _add_digit_sums(out_pointers + 2 * width, second_sums)
    _add_digit_sums(out_pointers + 3 * width, second_missing_sums)


@triton.jit(do_not_specialize=["panel_count"])
def _sum_by_sample(
    addresses: tl.tensor,
    digits: tl.tensor,
    out: tl.tensor,
    row_count: int,
    rows_per_program: int,
    panel_count: int,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add C'A + M'B to `out` (samples, columns). A lane of `digits` is (4 slots, A and B, `row_count`)."""
    panel = tl.program_id(0) % panel_count
    samples = tl.program_id(0) // panel_count * LENGTH + tl.arange(0, LENGTH)
    lane_pointers = digits + (panel * _LANE_COUNT + tl.arange(0, _LANE_COUNT)).to(tl.int64) * 8 * row_count
    sums = tl.zeros((LENGTH, _LANE_COUNT), tl.int32)
    start = tl.program_id(1) * rows_per_program
    for step in range(start // DEPTH, tl.minimum(start + rows_per_program, row_count) // DEPTH):
        rows = step * DEPTH + tl.arange(0, DEPTH)
        words = _join_bytes(tl.load(_load_row_pointers(addresses, rows, tl.uint8)[None, :] + samples[:, None]))
        weight_pointers = lane_pointers[None, :] + rows[:, None]
        for slot in tl.static_range(4):
            codes, is_missing = _extract_codes(words, slot)
            sums = tl.dot(codes, tl.load(weight_pointers + 2 * slot * row_count), sums, out_dtype=tl.int32)
            sums = tl.dot(is_missing, tl.load(weight_pointers + (2 * slot + 1) * row_count), sums, out_dtype=tl.int32)
    _add_digit_sums(out + (samples.to(tl.int64) * panel_count + panel) * _PANEL_WIDTH, sums)


def _pad_rows(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    """Append rows of zeros to `tensor`, up to a multiple of `multiple` rows."""
    return torch.cat([tensor, tensor.new_zeros(-len(tensor) % multiple, *tensor.shape[1:])])


def _pad_addresses(addresses: torch.Tensor, multiple: int) -> torch.Tensor:
    """Repeat the first of `addresses` at the end, up to a multiple of `multiple`."""
    return torch.cat([addresses, addresses[:1].expand(-len(addresses) % multiple)])


def sum_by_code(addresses: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return C V and M V as float64 (codes, 2, k), for V = `columns` (samples, k) and int64 `addresses` (rows,)."""
    matrix = FixedPointMatrix.from_matrix(_pad_rows(columns, SAMPLE_ALIGNMENT))
    padded_addresses = _pad_addresses(addresses, _BY_CODE_TILE.length)
    sums = matrix.allocate_sums(CODES_PER_BYTE * len(padded_addresses), 2)
    sample_count = matrix.digits.shape[1]
    tile_count = len(padded_addresses) // _BY_CODE_TILE.length
    _sum_by_code[2 * matrix.panel_count * tile_count, triton.cdiv(sample_count, _SAMPLES_PER_PROGRAM)](
        padded_addresses,
        matrix.digits,
        sums,
        sample_count,
        _SAMPLES_PER_PROGRAM,
        matrix.panel_count,
        **_BY_CODE_TILE.get_launch_options(),
    )
    return matrix.scale_sums(sums[: CODES_PER_BYTE * len(addresses)])


def sum_by_sample(addresses: torch.Tensor, weights: torch.Tensor, sample_count: int) -> torch.Tensor:
    """Return C'A + M'B as float64 (`sample_count`, k), where `weights` (codes, 2, k) holds A and B."""
    column_count = weights.shape[2]
    weights_by_row = _pad_rows(weights.reshape(len(addresses), -1, column_count), _BY_SAMPLE_TILE.depth)
    matrix = FixedPointMatrix.from_matrix(weights_by_row.transpose(0, 1).reshape(-1, column_count))
    row_count = len(weights_by_row)
    tile_count = triton.cdiv(sample_count, _BY_SAMPLE_TILE.length)
    sums = matrix.allocate_sums(tile_count * _BY_SAMPLE_TILE.length)
    _sum_by_sample[matrix.panel_count * tile_count, triton.cdiv(row_count, _ROWS_PER_PROGRAM)](
        _pad_addresses(addresses, _BY_SAMPLE_TILE.depth),
        matrix.digits,
        sums,
        row_count,
        _ROWS_PER_PROGRAM,
        matrix.panel_count,
        **_BY_SAMPLE_TILE.get_launch_options(),
    )
    return matrix.scale_sums(sums[:sample_count])
