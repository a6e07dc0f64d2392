"""Write a relationship matrix tile by tile, as GCTA's binary files or as a Zarr array."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec


def compute_triangle_bytes(sample_count: int) -> int:
    """Return the size of a float32 lower triangle with its diagonal, for `sample_count` rows."""
    return 4 * sample_count * (sample_count + 1) // 2


def write_triangle_tile(path: Path, row_slice: slice, column_slice: slice, values: np.ndarray) -> None:
    """Write the tile `values` to `path` in GCTA's layout: float32, the lower triangle with its diagonal, by row."""
    path.touch()
    with path.open("r+b") as file:
        for row_index, row_values in enumerate(values.astype("<f4", copy=False), row_slice.start):
            file.seek(compute_triangle_bytes(row_index) + 4 * column_slice.start)
            file.write(row_values[: row_index + 1 - column_slice.start])


class ZarrMatrixWriter:
    """Writes a symmetric float32 Zarr array in square chunks. `get_path` maps each Zarr key to its file."""

    def __init__(self, sample_count: int, chunk_length: int, get_path: Callable[[str], Path]) -> None:
        self._get_path = get_path
        self._pending_files: dict[str, zarr.core.buffer.Buffer] = {}
        self._array = zarr.create_array(
            self._pending_files,
            shape=(sample_count, sample_count),
            chunks=(chunk_length, chunk_length),
            dtype="float32",
            fill_value=np.nan,  # a lost chunk must not read as unrelated samples
            compressors=[Crc32cCodec()],
        )

    def write_tile(self, row_slice: slice, column_slice: slice, values: np.ndarray) -> None:
        """Write the tile `values`, which must cover whole chunks, and its transpose."""
        for region, tile in [((row_slice, column_slice), values), ((column_slice, row_slice), values.T)]:
            self._array[region] = tile
            while self._pending_files:
                key, content = self._pending_files.popitem()
                self._get_path(key).write_bytes(content.to_bytes())
