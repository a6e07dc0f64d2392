"""Parse the cells of a text matrix once, into a temporary file of codes that is read by marker."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import MAX_RECORD_BYTES, check_limit, read_into
from ooc.formats.read_errors import translate_read_errors
from ooc.formats.text.cells import match_pattern
from ooc.formats.text.delimited import split_line
from ooc.formats.text.lines import iterate_text_chunks, split_lines
from ooc.kernels import text_cells

_CHUNK_CHARACTER_COUNT = 1 << 22
_TILE_BYTES = 1 << 24  # of sample rows that are transposed together; a range of markers takes one read per tile
_BLANK_LINE_PATTERN = r'^[\s,;"]*$'

type StreamOpener = Callable[[], AbstractContextManager[IO[str]]]


@dataclass(frozen=True)
class MatrixLayout:
    """Where the genotypes are in a text file."""

    delimiter: str  # " " matches any sequence of spaces and tabs
    skipped_line_count: int  # lines before the first row
    label_count: int  # leading cells of each row that are not genotypes
    cell_count: int  # genotype cells in each row
    has_marker_rows: bool
    cell_width: int = 0  # characters in each genotype cell, if cells are not delimited


class Token(NamedTuple):
    """A distinct spelling of a cell, and the place of its first occurrence."""

    text: str
    location: str


class _Tile(NamedTuple):
    """A C-contiguous (markers, samples) part of the codes."""

    byte_offset: int
    dtype: np.dtype
    markers: range
    samples: range


@dataclass(eq=False)
class CodeFile:
    """The (markers, samples) codes of `kernels.text_cells`. The file is deleted with the object that created it."""

    path: str
    tiles: list[_Tile] = field(default_factory=list)
    marker_count: int = 0
    sample_count: int = 0

    @classmethod
    def create(cls, directory: str | None) -> CodeFile:
        """Create an empty file that only its owner can read, in `directory` or else under TMPDIR."""
        try:
            if directory:
                Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, path = tempfile.mkstemp(".codes", "ooc-", directory)
        except OSError as error:
            raise InputError(
                f"Cannot write in {directory}: {error.strerror}. Give --cache a writable directory."
            ) from None
        os.close(descriptor)
        code_file = cls(path)
        weakref.finalize(code_file, Path(path).unlink, missing_ok=True)
        return code_file

    def append_rows(self, codes: np.ndarray, has_marker_rows: bool) -> None:
        """Append the uint16 `codes` of consecutive lines of the text, as one byte each if they fit."""
        codes = codes.astype(np.uint8) if codes.max() <= np.iinfo(np.uint8).max else codes
        tile_codes = codes if has_marker_rows else codes.T
        first_marker = self.marker_count if has_marker_rows else 0
        first_sample = 0 if has_marker_rows else self.sample_count
        self.marker_count = first_marker + tile_codes.shape[0]
        self.sample_count = first_sample + tile_codes.shape[1]
        markers = range(first_marker, self.marker_count)
        try:
            with Path(self.path).open("ab") as file:
                self.tiles.append(_Tile(file.tell(), codes.dtype, markers, range(first_sample, self.sample_count)))
                file.write(np.ascontiguousarray(tile_codes).data)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Give --cache another directory.") from None

    def read_codes(self, start: int, stop: int) -> np.ndarray:
        """Return the uint16 codes (stop - start, samples) of a range of markers."""
        codes = np.empty((stop - start, self.sample_count), np.uint16)
        with translate_read_errors(self.path), Path(self.path).open("rb") as file:
            for byte_offset, dtype, markers, samples in self.tiles:
                if markers.start < stop and start < markers.stop:
                    overlap = range(max(start, markers.start), min(stop, markers.stop))
                    offset = byte_offset + (overlap.start - markers.start) * len(samples) * dtype.itemsize
                    tile_codes = read_into(file, offset, np.empty((len(overlap), len(samples)), dtype))
                    codes[overlap.start - start : overlap.stop - start, samples.start : samples.stop] = tile_codes
        return codes


class CellScan:
    """The result of one pass over a text matrix. `check_token` raises InputError for a cell that is no genotype."""

    def __init__(
        self,
        path: str,
        open_stream: StreamOpener,
        layout: MatrixLayout,
        check_token: Callable[[Token], object],
        temporary_directory: str | None,
    ) -> None:
        self.path = path
        self.layout = layout
        self.labels: list[list[str]] = [[] for _ in range(layout.label_count)]  # by column
        self.tokens: list[Token] = []  # by code
        self.code_counts = np.zeros(text_cells.CODE_COUNT, np.int64)
        self.code_file = CodeFile.create(temporary_directory)
        self._check_token = check_token
        self._slots = np.zeros((text_cells.TOKEN_SLOT_COUNT, 2), np.uint64)
        with open_stream() as stream:
            pending_chunks = []
            for codes in self._iterate_code_chunks(stream):
                pending_chunks.append(codes)
                if layout.has_marker_rows or sum(chunk.nbytes for chunk in pending_chunks) >= _TILE_BYTES:
                    self.code_file.append_rows(np.concatenate(pending_chunks), layout.has_marker_rows)
                    pending_chunks.clear()
        if pending_chunks:
            self.code_file.append_rows(np.concatenate(pending_chunks), layout.has_marker_rows)

    def _iterate_code_chunks(self, stream: IO[str]) -> Iterator[np.ndarray]:
        """Yield the uint16 codes (lines, cells) of each chunk of `stream`."""
        for _ in range(self.layout.skipped_line_count):
            stream.readline()
        first_line_number = self.layout.skipped_line_count + 1
        for text in iterate_text_chunks(stream, _CHUNK_CHARACTER_COUNT, MAX_RECORD_BYTES):
            check_limit(self.path, len(text) - _CHUNK_CHARACTER_COUNT, MAX_RECORD_BYTES, "characters in a line")
            lines = split_lines(text)
            _, offset_buffer, data_buffer = lines.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64)
            line_indices = np.flatnonzero(~match_pattern(lines, _BLANK_LINE_PATTERN))
            if len(line_indices):
                line_bounds = np.column_stack([offsets[line_indices], offsets[line_indices + 1] - 1])
                yield self._encode_lines(data_buffer.to_pybytes(), line_bounds, first_line_number + line_indices)
            first_line_number += len(lines)

    def _encode_lines(self, data: bytes, line_bounds: np.ndarray, line_numbers: np.ndarray) -> np.ndarray:
        """Return the codes of the lines `line_bounds` of `data`, and record their labels and new tokens."""
        layout = self.layout
        # A row takes at least a byte for each cell, so a line after these is too short, or one of them is.
        row_count = min(len(line_bounds), len(data) // layout.cell_count + 1)
        codes = np.empty((row_count, layout.cell_count), np.uint16)
        label_stops = np.empty(row_count, np.int64)
        token_rows = np.empty((text_cells.MAX_TOKEN_COUNT, 4), np.int64)
        status, token_count, line_index, cell_index = text_cells.encode_cells(
            np.frombuffer(data, np.uint8),
            line_bounds[:row_count],
            ord(layout.delimiter),
            layout.label_count,
            layout.cell_width,
            self._slots,
            token_rows,
            len(self.tokens),
            self.code_counts,
            codes,
            label_stops,
        )
        for token_line, token_cell, start, stop in token_rows[len(self.tokens) : token_count].tolist():
            if status in (text_cells.STATUS_OK, text_cells.STATUS_TOO_MANY_TOKENS) or token_line < line_index:
                column = (
                    f"genotype {token_cell + 1}"
                    if layout.cell_width
                    else f"column {layout.label_count + token_cell + 1}"
                )
                text = data[start:stop].decode(errors="replace").strip().strip("\"' ")
                self.tokens.append(Token(text, f"{self.path}, line {line_numbers[token_line]}, {column}"))
                self._check_token(self.tokens[-1])
        if status != text_cells.STATUS_OK:
            raise InputError(
                f"{self.path}, line {line_numbers[line_index]}: {self._describe_status(status, cell_index)}"
            )
        for start, stop in zip(line_bounds[:, 0].tolist(), label_stops.tolist(), strict=True):
            cells = split_line(data[start:stop].decode(), layout.delimiter) or [""]
            for column_labels, cell in zip(self.labels, cells, strict=False):
                column_labels.append(cell)
        return codes

    def _describe_status(self, status: int, cell_index: int) -> str:
        if status == text_cells.STATUS_TOO_MANY_TOKENS:
            return f"the cells have over {text_cells.MAX_TOKEN_COUNT:,} distinct spellings, so they are not genotypes."
        if status == text_cells.STATUS_TOO_FEW_CELLS:
            return (
                f"{cell_index:,} genotype cells where {self.layout.cell_count:,} are expected. "
                "Give every missing call a cell, and check that the file is not truncated."
            )
        return (
            f"more than the {self.layout.cell_count:,} genotype cells that are expected. Look for a delimiter in an ID."
        )
