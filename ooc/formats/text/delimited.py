"""Delimited text: detection of the header and the delimiter, and chunked parsing of the rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from xopen import xopen

from ooc.errors import InputError
from ooc.formats.read_errors import UTF8_CONVERSION_HINT, translate_read_errors
from ooc.formats.text.cells import ESCAPED_FORMULA_PATTERN
from ooc.formats.text.lines import iterate_text_chunks, split_lines

MAX_LINE_LENGTH = 8 << 20  # characters
MAX_COLUMN_COUNT = 200_000
MAX_COMMENT_LINE_COUNT = 10_000
_PREVIEW_LINE_COUNT = 200  # lines used to detect the dialect, excluding blank lines and comments
_PREVIEW_CHARACTER_COUNT = 1 << 20
_CHUNK_CHARACTER_COUNT = 4 << 20
_DELIMITERS = ("\t", ";", ",", "|", " ")  # " " matches any sequence of spaces and tabs
_PADDING_CHARACTERS = '" \t\r\v\f\x1c\x1d\x1e\x1f'  # the quote, and ASCII whitespace besides the newline
_BLANK_LINE_PATTERN = r'^[\s,;"]*$'
_NUMBER_PATTERN = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")

# Scores the cells of a line as a header. Higher is more likely, and 0 means that the line is not a header.
HeaderScorer = Callable[[list[str]], int]


@dataclass(frozen=True)
class TableDialect:
    """The structure of a delimited text file, as detected from its first lines."""

    delimiter: str
    header: list[str] | None
    column_count: int
    skipped_line_count: int  # lines before the first row
    preamble: list[str]  # non-blank lines above the table: comments and titles
    preview_rows: list[list[str]]  # cells of the first data rows

    @property
    def title_lines(self) -> list[str]:
        return [line for line in self.preamble if not _is_comment(line)]


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """Open the plain or compressed UTF-8 file `path`. Errors in opening or reading it raise InputError."""
    with translate_read_errors(path), xopen(path, "rt", encoding="utf-8-sig", threads=0) as stream:
        yield stream


def is_numeric_text(cell: str) -> bool:
    """Return whether `cell` has the syntax of a number, with either decimal mark."""
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter` into trimmed cells, removing quotes and formula escapes."""
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    if '"' not in line:
        cells = [cell for cell in line.split(" ") if cell] if delimiter == " " else line.split(delimiter)
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            cells = [line]
    cells = [cell.strip() for cell in cells]
    return [re.sub(ESCAPED_FORMULA_PATTERN, r"\1", cell) for cell in cells] if "'" in line else cells


def _count_used_cells(cells: Sequence[str]) -> int:
    """Return the length of `cells` without trailing empty cells."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _is_comment(line: str) -> bool:
    return line.lstrip('" ').startswith("#")


def _read_preview_lines(stream: IO[str], name: str) -> dict[int, str]:
    """Return the first non-blank lines of `stream`, keyed by 1-based line number."""
    lines: dict[int, str] = {}
    line_number = row_count = character_count = 0
    while (
        row_count < _PREVIEW_LINE_COUNT
        and (character_count < _PREVIEW_CHARACTER_COUNT or row_count < 5)
        and (line := stream.readline(MAX_LINE_LENGTH + 1))
    ):
        line_number += 1
        character_count += len(line)
        if len(line) > MAX_LINE_LENGTH:
            raise _create_long_line_error(name, line_number)
        if "\0" in line:
            raise InputError(f"{name}, line {line_number}: this is not UTF-8 text. {UTF8_CONVERSION_HINT}")
        if line_number - row_count > MAX_COMMENT_LINE_COUNT or character_count > 8 * MAX_LINE_LENGTH:
            raise InputError(
                f"{name}, line {line_number}: no table yet after this many blank or comment lines "
                f"(the limit is {MAX_COMMENT_LINE_COUNT:,} lines or {8 * MAX_LINE_LENGTH >> 20} MB)."
            )
        if not re.match(_BLANK_LINE_PATTERN, line) and not re.fullmatch(r"sep=.\s*", line):
            lines[line_number] = line.rstrip("\n")
            row_count += not _is_comment(line)
    if not lines:
        raise InputError(f"{name} is empty.")
    return lines


def _create_long_line_error(name: str, line_number: int) -> InputError:
    return InputError(f"{name}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters a line.")


def _find_modal_width(rows: Sequence[list[str]]) -> tuple[int, float]:
    """Return the most frequent number of cells in `rows`, and the fraction of rows that have it."""
    width_counts = Counter(map(len, reversed(rows)))  # ties go to later rows, since the first may be a title
    width, row_count = width_counts.most_common(1)[0]
    return width, row_count / len(rows)


class _Preview:
    """The first non-blank lines of a file, split at each candidate delimiter."""

    def __init__(self, lines_by_number: dict[int, str]) -> None:
        self.line_numbers = list(lines_by_number)
        self.lines = list(lines_by_number.values())
        self.is_row = [not _is_comment(line) for line in self.lines]
        self.cells_by_delimiter = {
            delimiter: [split_line(line, delimiter) for line in self.lines] for delimiter in _DELIMITERS
        }

    def get_rows(self, start_index: int, delimiter: str) -> list[list[str]]:
        """Return the cells of the lines from `start_index` onward that are not comments."""
        split_lines = self.cells_by_delimiter[delimiter][start_index:]
        return [cells for cells, is_row in zip(split_lines, self.is_row[start_index:], strict=True) if is_row]


def detect_dialect(stream: IO[str], name: str, score_header: HeaderScorer) -> TableDialect:
    """Detect the header and the delimiter from the first lines of `stream`. `name` is used in error messages."""
    preview = _Preview(_read_preview_lines(stream, name))
    if header_match := _find_header(preview, score_header):
        line_index, delimiter = header_match
        rows = preview.get_rows(line_index + 1, delimiter)
        header_cells = preview.cells_by_delimiter[delimiter][line_index]
        header = _align_header(header_cells, rows, _find_modal_width(rows or [header_cells])[0])
        column_count = len(header)
        skipped_line_count = preview.line_numbers[line_index]
    else:
        if not any(preview.is_row):
            raise InputError(f"{name} holds only comments.")
        delimiter, column_count = _detect_headerless_delimiter(preview)
        line_index = _find_first_row(preview, delimiter, column_count)
        rows = preview.get_rows(line_index, delimiter)
        header = None
        skipped_line_count = preview.line_numbers[line_index] - 1
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(f"{name} has {column_count:,} columns, over the limit of {MAX_COLUMN_COUNT:,}.")
    return TableDialect(delimiter, header, column_count, skipped_line_count, preview.lines[:line_index], rows)


def _find_header(preview: _Preview, score_header: HeaderScorer) -> tuple[int, str] | None:
    """Return the line index and the delimiter of the best header, or None if `score_header` is 0 for every line.

    Candidates rank by whether their width matches the rows below, then by score, then by fewest numeric cells.
    """
    # The last leading comment can be the header, as in "#FID IID".
    first_row_index = preview.is_row.index(True) if any(preview.is_row) else len(preview.lines)
    best_match = None
    best_rank: tuple[bool, int, int, bool] | None = None
    for line_index in range(max(first_row_index - 1, 0), len(preview.lines)):
        for delimiter in _DELIMITERS:
            cells = preview.cells_by_delimiter[delimiter][line_index]
            score = score_header(cells)
            if score <= 0:
                continue
            width, row_fraction = _find_modal_width(preview.get_rows(line_index + 1, delimiter) or [cells])
            used_cell_count = _count_used_cells(cells)
            matches_width = used_cell_count <= width <= len(cells) + 1 and (width == 1 or used_cell_count > 1)
            rank = (matches_width, score, -sum(map(is_numeric_text, cells)), row_fraction > 0.5)
            if best_rank is None or rank > best_rank:
                best_rank = rank
                best_match = (line_index, delimiter)
    return best_match


def _detect_headerless_delimiter(preview: _Preview) -> tuple[str, int]:
    """Return the delimiter that splits the rows of `preview` most consistently, and the resulting column count."""
    modal_widths = {delimiter: _find_modal_width(preview.get_rows(0, delimiter)) for delimiter in _DELIMITERS}
    # The comma is a decimal mark in "F1 S1 1,5", and a delimiter in "F1, S1, 1.5".
    last_line = preview.lines[-1]
    if " " in last_line.strip() and ", " not in last_line and not re.search(r"\D,|,\D", last_line):
        del modal_widths[","]

    def rank_delimiter(delimiter: str) -> tuple[bool, float]:
        width, row_fraction = modal_widths[delimiter]
        return width > 1, round(row_fraction, 1)

    best_delimiter = max(modal_widths, key=rank_delimiter)
    return best_delimiter, modal_widths[best_delimiter][0]


def _find_first_row(preview: _Preview, delimiter: str, column_count: int) -> int:
    """Return the index of the first data row of a headerless table, skipping titles padded with empty cells."""
    rows = preview.get_rows(0, delimiter)
    max_nonempty_count = max(sum(map(bool, cells)) for cells in rows if len(cells) == column_count)
    return next(
        index
        for index, cells in enumerate(preview.cells_by_delimiter[delimiter])
        if preview.is_row[index] and len(cells) == column_count and sum(map(bool, cells)) >= min(max_nonempty_count, 2)
    )


def _align_header(header: list[str], rows: list[list[str]], width: int) -> list[str]:
    """Return `header` aligned with `rows` of `width` cells, adding "" for row names or empty trailing columns."""
    header = header[: _count_used_cells(header)]
    if header[0] == "#":
        header = header[1:]
    if width <= len(header):
        return header
    # R's write.table gives row names no heading. They are unique, which a shifted column seldom is.
    first_cells = [cells[0] for cells in rows]
    has_row_numbers = all(map(str.isdigit, first_cells)) and len(set(first_cells)) == len(first_cells)
    if has_row_numbers and all(len(cells) == _count_used_cells(cells) == len(header) + 1 for cells in rows):
        return ["", *header]
    if all(_count_used_cells(cells) <= len(header) for cells in rows):
        return header + [""] * (width - len(header))
    return header


def iterate_row_chunks(
    stream: IO[str], name: str, dialect: TableDialect, column_indices: Sequence[int]
) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
    """Yield, for each chunk of `stream`, the line numbers of its rows and a string array per `column_indices`."""
    for _ in range(dialect.skipped_line_count):
        stream.readline()
    first_line_number = dialect.skipped_line_count + 1
    for text in iterate_text_chunks(stream, _CHUNK_CHARACTER_COUNT, MAX_LINE_LENGTH):
        if '"' in text:
            text += _read_until_quote_closes(stream, text)
        lines = split_lines(text, collapse_whitespace=dialect.delimiter == " ")
        line_lengths = pc.binary_length(lines).to_numpy()
        if line_lengths.max() > MAX_LINE_LENGTH:
            raise _create_long_line_error(name, first_line_number + int(line_lengths.argmax()))
        parsed_chunk = _parse_regular_chunk(lines, dialect, column_indices)
        if parsed_chunk is None:
            parsed_chunk = _parse_irregular_chunk(lines, dialect, column_indices, name, first_line_number)
        line_indices, cells = parsed_chunk
        if _may_have_padding(text, dialect.delimiter):
            cells = [pc.utf8_trim_whitespace(column) for column in cells]
        if "'" in text:
            cells = [pc.replace_substring_regex(column, ESCAPED_FORMULA_PATTERN, r"\1") for column in cells]
        yield line_indices + first_line_number, cells
        first_line_number += len(lines)


def _may_have_padding(text: str, delimiter: str) -> bool:
    """Return whether a cell of `text` may start or end with whitespace. A quoted cell may hold any."""
    return not text.isascii() or any(character in text for character in _PADDING_CHARACTERS if character != delimiter)


def _read_until_quote_closes(stream: IO[str], text: str) -> str:
    """Return the lines of `stream` that close an open quote in `text`, so that a chunk does not end within a cell."""
    quote_count = text.count('"')
    character_count = 0
    lines = []
    while quote_count % 2 and character_count < csv.field_size_limit():
        line = stream.readline(MAX_LINE_LENGTH + 1)
        if not line:
            break
        quote_count += line.count('"')
        character_count += len(line)
        lines.append(line)
    return "".join(lines)


def _parse_regular_chunk(
    lines: pa.Array, dialect: TableDialect, column_indices: Sequence[int]
) -> tuple[np.ndarray, list[pa.Array]] | None:
    """Parse a chunk with pyarrow, or return None unless each of `lines` is blank or a complete row.

    Return the rows' indices in `lines`, and a string array per `column_indices`. `lines` is from `split_lines`.
    """
    irregular_line_pattern = r'^"?#'
    if dialect.header and dialect.header[0]:  # concatenated files repeat the header
        irregular_line_pattern += f'|^"?{re.escape(dialect.header[0])}[\\s,;|"]'
    if pc.any(pc.match_substring_regex(lines, irregular_line_pattern)).as_py():
        return None
    _, _, data = lines.buffers()
    names = [str(index) for index in column_indices]
    try:
        table = pyarrow.csv.read_csv(
            data,
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(dialect.column_count))), use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=names, check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    cells = [column.combine_chunks() for column in table.columns]
    if len(table) != len(lines) or any(pc.any(pc.starts_with(column, ' "')).as_py() for column in cells):
        return None
    is_row = ~pc.match_substring_regex(lines, _BLANK_LINE_PATTERN).to_numpy(zero_copy_only=False)
    return np.flatnonzero(is_row), cells if is_row.all() else [column.filter(is_row) for column in cells]


def _parse_irregular_chunk(
    lines: pa.Array, dialect: TableDialect, column_indices: Sequence[int], name: str, first_line_number: int
) -> tuple[np.ndarray, list[pa.Array]]:
    """Parse a chunk with comments, ragged rows or multi-line cells, and return as `_parse_regular_chunk` does.

    Raise InputError for a malformed row. `first_line_number` is the line number of `lines[0]` in the file `name`.
    """
    line_texts = lines.to_pylist()
    reader = csv.reader(line_texts, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    header = dialect.header and dialect.header[: _count_used_cells(dialect.header)]
    expected_cell_count = len(header) if header else dialect.column_count
    line_indices = []
    rows = []
    while (line_index := reader.line_num) < len(line_texts):
        line = line_texts[line_index]
        line_number = first_line_number + line_index
        try:
            cells = next(reader)
        except csv.Error:
            raise InputError(
                f"{name}, line {line_number}: a quote opens a cell but does not close it. "
                'Close it, or write a quote within a quoted cell as "".'
            ) from None
        line_count = reader.line_num - line_index
        if line_count > 1 and _are_separate_rows(
            line_texts[line_index : reader.line_num], dialect.delimiter, expected_cell_count
        ):
            raise InputError(
                f"{name}, lines {line_number} and {line_number + line_count - 1}: two quotes enclose "
                f"{line_count:,} lines that look like separate rows. Remove the quotes if they are ditto or "
                "inch marks, or remove the line breaks if they belong to one cell."
            )
        if re.match(_BLANK_LINE_PATTERN, line):
            continue
        if header and [cell.strip() for cell in cells[:expected_cell_count]] == header:
            continue
        if _is_comment(line) and (len(cells) != dialect.column_count or re.match(r"#[# ]|#$", cells[0])):
            continue
        if len(cells) < expected_cell_count or _count_used_cells(cells) > expected_cell_count:
            # A tab-separated file may have rows that are separated by spaces.
            space_separated_cells = split_line(line, " ")
            if dialect.delimiter != "\t" or len(space_separated_cells) != expected_cell_count:
                raise InputError(_format_ragged_row_message(name, line_number, cells, expected_cell_count, dialect))
            cells = space_separated_cells
        line_indices.append(line_index)
        rows.append([cells[index] if index < len(cells) else "" for index in column_indices])
    columns = zip(*rows, strict=True) if rows else [()] * len(column_indices)
    return np.array(line_indices, np.int64), [pa.array(column, pa.string()) for column in columns]


def _are_separate_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether `lines`, which quotes join into one record, are whole rows when the quotes are ignored."""
    is_whole_row = [line.count(delimiter) + 1 >= column_count for line in lines]
    return (is_whole_row[0] and is_whole_row[-1]) or (len(lines) > 2 and 2 * sum(is_whole_row) > len(lines))


def _format_ragged_row_message(
    name: str, line_number: int, cells: list[str], expected_cell_count: int, dialect: TableDialect
) -> str:
    advice = (
        "Write NA for a missing value, and check that the file is not cut short."
        if len(cells) < expected_cell_count
        else "Name every column, and put quotes around a cell that holds the separator (a decimal comma too)."
    )
    return (
        f"{name}, line {line_number}: {len(cells)} cells where the {'header' if dialect.header else 'first row'} "
        f"has {expected_cell_count}, in {dialect.delimiter.join(cells)[:80]!r}. {advice}"
    )
