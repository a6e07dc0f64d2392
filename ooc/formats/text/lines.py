"""Chunked reading and line splitting, shared by delimited tables and the metadata tables of genotype files."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa


def iterate_text_chunks(stream: IO[str], character_count: int, max_line_length: int) -> Iterator[str]:
    """Yield `character_count` characters of `stream` at a time, extended to the end of the line.

    The extension stops after `max_line_length` + 1 characters, so the caller must reject longer lines.
    """
    while text := stream.read(character_count):
        yield text + stream.readline(max_line_length + 1)


def split_lines(text: str, collapse_whitespace: bool = False) -> pa.LargeStringArray:
    """Split `text` into lines that each end in a newline, and are contiguous in the array's data buffer.

    With `collapse_whitespace`, separate the fields of a line by single spaces, as a CSV parser requires.
    """
    data = np.frombuffer((text if text.endswith("\n") else text + "\n").encode(), np.uint8)
    if collapse_whitespace:
        data = _collapse_whitespace(data)
    offsets = np.concatenate([[0], np.flatnonzero(data == ord("\n")) + 1])
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def _collapse_whitespace(data: np.ndarray) -> np.ndarray:
    """Replace each sequence of spaces and tabs in the uint8 `data` by one space, and trim both ends of each line."""
    if (is_tab := data == ord("\t")).any():
        data = np.where(is_tab, np.uint8(ord(" ")), data)
    is_redundant = data == ord(" ")
    is_redundant[1:] &= is_redundant[:-1] | (data[:-1] == ord("\n"))
    data = data[~is_redundant] if is_redundant.any() else data
    is_redundant = data == ord(" ")
    is_redundant[:-1] &= data[1:] == ord("\n")
    return data[~is_redundant] if is_redundant.any() else data
