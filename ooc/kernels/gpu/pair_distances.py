"""Sums over variants of a distance between the codes of two samples, for all pairs, on int8 tensor cores."""

import numpy as np
import torch
import triton
import triton.language as tl

from ooc.kernels.gpu.launching import TileShape

_TILE = TileShape(length=128, depth=32, warp_count=8)


@triton.jit
def _load_bytes(rows: tl.tensor, row_indices: tl.tensor, sample_indices: tl.tensor, sample_count: int) -> tl.tensor:
    return tl.load(rows + row_indices.to(tl.int64) * sample_count + sample_indices).to(tl.int32)


@triton.jit
def _add_distances(
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    row_count: int,
    first_count: int,
    second_count: int,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add to `out` (`first_count`, `second_count`). Byte b of the int32 tables[a] is the distance of codes a and b."""
    first_samples = (tl.program_id(0) * LENGTH + tl.arange(0, LENGTH))[:, None]
    second_samples = (tl.program_id(1) * LENGTH + tl.arange(0, LENGTH))[None, :]
    out_pointers = out + first_samples.to(tl.int64) * second_count + second_samples
    sums = tl.load(out_pointers)
    for start in range(0, row_count, DEPTH):
        row_indices = start + tl.arange(0, DEPTH)
        first_bytes = _load_bytes(first_rows, row_indices[None, :], first_samples, first_count)
        second_bytes = _load_bytes(second_rows, row_indices[:, None], second_samples, second_count)
        for slot in tl.static_range(4):
            first_codes = (first_bytes >> 2 * slot) & 3
            table_shifts = 8 * ((second_bytes >> 2 * slot) & 3)
            for code in tl.static_range(4):
                distances = (tl.load(tables + code) >> table_shifts).to(tl.int8)
                sums = tl.dot((first_codes == code).to(tl.int8), distances, sums, out_dtype=tl.int32)
    tl.store(out_pointers, sums)


def add_distances(
    first_rows: torch.Tensor, second_rows: torch.Tensor, code_distances: np.ndarray, out: torch.Tensor
) -> None:
    """Add to int32 out[i, k] the sum of `code_distances` (4, 4) between the codes of samples i and k.

    `first_rows` and `second_rows` are uint8 rows as in `code_products`, and `out` includes their padding samples. The
    distance from code 0 to itself must be 0.
    """
    padding = (0, 0, 0, -len(first_rows) % _TILE.depth)
    first_rows = torch.nn.functional.pad(first_rows, padding)
    second_rows = torch.nn.functional.pad(second_rows, padding)
    tables = torch.tensor(code_distances, dtype=torch.int8, device=out.device).view(torch.int32)
    _add_distances[out.shape[0] // _TILE.length, out.shape[1] // _TILE.length](
        first_rows, second_rows, tables, out, len(first_rows), *out.shape, **_TILE.get_launch_options()
    )
