"""Detect the delimiter, header and label columns of a genotype matrix from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from typing import IO

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import MAX_RECORD_BYTES
from ooc.formats.genotypes.matrix.allele_calls import parse_call
from ooc.formats.genotypes.matrix.headings import get_heading_role
from ooc.formats.genotypes.matrix.numeric_calls import MISSING_CALLS, parse_cell
from ooc.formats.text.delimited import split_line

_DELIMITERS = ("\t", ";", ",", " ", "|")
_MAX_DELIMITER_COUNT_RATIO = 10  # a delimiter that is this much rarer than another occurs only among the labels
_MAX_LINE_COUNT = 300
_MIN_LINE_COUNT = 12
_MAX_CHARACTER_COUNT = 1 << 21
_MAX_SAMPLED_COLUMN_COUNT = 300
_MAX_LABEL_COUNT = 100
_MIN_DISTINCT_ID_COUNT = 5  # fewer distinct numbers may be genotypes
_MIN_STATISTIC_FRACTION = 0.75  # of a column's cells that are fractional, where all genotypes are whole
_DART_LAST_HEADINGS = ("RepAvg", "Reproducibility")
_NUMERIC_ALLELE_CALLS = frozenset({"11", "12", "21", "22", "00", "0"})


def read_first_lines(stream: IO[str]) -> dict[int, str]:
    """Return the first non-blank lines of `stream` by 1-based number, without `##` lines."""
    lines: dict[int, str] = {}
    character_count = line_number = 0
    while len(lines) < _MAX_LINE_COUNT and (character_count < _MAX_CHARACTER_COUNT or len(lines) < _MIN_LINE_COUNT):
        line = stream.readline(MAX_RECORD_BYTES)
        if not line:
            break
        line_number += 1
        character_count += len(line)
        if not re.fullmatch(r'[\s,;"]*|##.*\n?|sep=.\s*', line):
            lines[line_number] = line.rstrip("\n")
    return lines


@dataclass(frozen=True)
class MatrixPreview:
    """The first rows of a delimited matrix."""

    delimiter: str
    header: list[str] | None  # aligned with the rows
    rows: list[list[str]]
    skipped_line_count: int  # lines before the first row
    label_count: int
    has_numbers: bool  # the genotypes are numbers, not named alleles

    @cached_property
    def label_roles(self) -> list[str | None]:
        return [get_heading_role(heading) for heading in (self.header or [""] * self.label_count)[: self.label_count]]

    @property
    def cell_count(self) -> int:
        return len(self.header or self.rows[0]) - self.label_count

    @cached_property
    def sampled_cells(self) -> list[list[str]]:
        """Evenly spaced genotype cells of each complete row."""
        step = -(-self.cell_count // _MAX_SAMPLED_COLUMN_COUNT)
        width = self.label_count + self.cell_count
        return [cells[self.label_count : width : step] for cells in self.rows if len(cells) >= width]

    def get_column(self, index: int) -> list[str]:
        return [cells[index] for cells in self.rows if index < len(cells)]


def _find_delimiter(lines: list[str]) -> str | None:
    """Return the first of _DELIMITERS that most of `lines` have, unless another one separates far more cells."""
    cell_counts = {
        delimiter: len(lines[-1].split(None if delimiter == " " else delimiter))
        for delimiter in _DELIMITERS
        if 2 * sum(delimiter in line for line in lines) > len(lines)
    }
    min_cell_count = max(cell_counts.values(), default=0) / _MAX_DELIMITER_COUNT_RATIO
    return next((delimiter for delimiter, count in cell_counts.items() if count >= min_cell_count), None)


def _count_used_cells(cells: list[str]) -> int:
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _sample_last_cells(cells: list[str]) -> list[str]:
    """Return cells from the right half of a row, where there are no labels."""
    return cells[len(cells) // 2 :][-_MAX_SAMPLED_COLUMN_COUNT:]


def _has_numbers(rows: list[list[str]]) -> bool:
    """Return whether most cells in the right half of `rows` that are not missing are counts, not named alleles."""
    cell_counts = Counter(cell for cells in rows for cell in _sample_last_cells(cells))
    cell_counts = Counter({cell: count for cell, count in cell_counts.items() if cell.upper() not in MISSING_CALLS})
    if cell_counts.keys() <= _NUMERIC_ALLELE_CALLS and cell_counts.keys() & {"11", "12", "22"}:
        return False
    number_count = sum(count for cell, count in cell_counts.items() if parse_cell(cell) is not None)
    call_count = sum(count for cell, count in cell_counts.items() if parse_cell(cell) is None and parse_call(cell))
    return number_count >= call_count


def _is_fractional(cell: str) -> bool:
    return (parse_cell(cell) or 0) % 1 > 0


class _CellClassifier:
    """Tells genotypes from labels, in a matrix of numbers or of named alleles."""

    def __init__(self, rows: list[list[str]], has_numbers: bool) -> None:
        self._parse = cache(
            parse_cell if has_numbers else lambda cell: None if cell in ("1", "2") else parse_call(cell)
        )
        genotype_cells = {cell for cells in rows for cell in _sample_last_cells(cells)}
        self._has_whole_numbers = has_numbers and not any(map(_is_fractional, genotype_cells))

    def are_labels(self, cells: list[str]) -> bool:
        """Return whether the `cells` that are not missing are distinct whole numbers, or mostly not genotypes."""
        cells = [cell for cell in cells if cell.upper() not in MISSING_CALLS]
        if len(set(cells)) == len(cells) >= _MIN_DISTINCT_ID_COUNT and all(map(str.isdecimal, cells)):
            return True
        # A statistic such as a frequency or a trait, among calls. Imputation leaves most calls of a marker whole.
        fractional_count = sum(map(_is_fractional, cells)) if self._has_whole_numbers else 0
        if len(cells) >= _MIN_DISTINCT_ID_COUNT and fractional_count > _MIN_STATISTIC_FRACTION * len(cells):
            return True
        return 2 * sum(self._parse(cell) is None for cell in cells) > len(cells)


def _count_label_columns(header: list[str] | None, rows: list[list[str]], classifier: _CellClassifier) -> int:
    """Count the leading columns that have a known heading or do not hold genotypes."""
    label_count = 0
    headings = header or []
    if dart_indices := [index for index, name in enumerate(headings[:_MAX_LABEL_COUNT]) if name in _DART_LAST_HEADINGS]:
        label_count = dart_indices[-1] + 1
    while label_count < min(_MAX_LABEL_COUNT, len(header or rows[0])):
        cells = [row[label_count] for row in rows if label_count < len(row)]
        role = get_heading_role(header[label_count]) if header else None
        # After the IDs, a heading such as X or Line may be the name of a marker or a sample.
        is_label_role = role is not None and (not label_count or role not in ("row_name", "sample", "marker"))
        is_id_after_row_number = label_count == 1 and role in ("sample", "marker") and len(set(cells)) == len(cells)
        if not (is_label_role or is_id_after_row_number or classifier.are_labels(cells)):
            break
        label_count += 1
    return label_count


def detect_matrix(path: str, lines_by_number: dict[int, str]) -> MatrixPreview | None:
    """Return the structure of the matrix whose first lines are `lines_by_number`, or None if it holds no genotypes."""
    lines = list(lines_by_number.values())
    if (delimiter := _find_delimiter(lines)) is None:
        return None
    all_rows = [split_line(line, delimiter) for line in lines]
    width = Counter(map(len, reversed(all_rows))).most_common(1)[0][0]
    min_used_count = min(width, max(map(_count_used_cells, all_rows))) / 2
    # Above the table are titles, comments, TASSEL's <Numeric>, and DArT's plate layout.
    is_preamble = [
        _count_used_cells(cells) <= min_used_count or cells[0] == "*" or (cells[0][:1] == "#" and len(cells) != width)
        for cells in all_rows
    ]
    if all(is_preamble):
        return None
    first_index = is_preamble.index(False)
    first_row, *rows = all_rows[first_index:]
    has_numbers = _has_numbers(rows or [first_row])
    classifier = _CellClassifier(rows or [first_row], has_numbers)
    header = None
    last_cells = _sample_last_cells(first_row)
    if classifier.are_labels(last_cells) or (
        get_heading_role(first_row[0]) and len(set(last_cells)) == len(last_cells)
    ):
        if not rows:
            raise InputError(f"{path} has a header but no rows of genotypes.")
        header = first_row[: _count_used_cells(first_row)]
        if len(first_row) + 1 == width and any(_count_used_cells(cells) == width for cells in rows):
            header = ["", *header]  # R's write.table gives row names no heading
    else:
        rows.insert(0, first_row)
    label_count = _count_label_columns(header, rows, classifier)
    if label_count >= min(_MAX_LABEL_COUNT, len(header or first_row)):
        return None
    skipped_line_count = list(lines_by_number)[first_index] - (header is None)
    return MatrixPreview(delimiter, header, rows, skipped_line_count, label_count, has_numbers)
