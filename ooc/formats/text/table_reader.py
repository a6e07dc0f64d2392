"""A common interface to delimited text, Excel workbooks, Parquet files and DataFrames: named string columns."""

import io
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa

from ooc.errors import InputError, format_suggestion
from ooc.formats.read_errors import translate_read_errors
from ooc.formats.text.cells import ParsedNumbers, detect_decimal_mark, parse_numbers, to_trimmed_strings
from ooc.formats.text.delimited import HeaderScorer, TableDialect, detect_dialect, iterate_row_chunks, open_text
from ooc.formats.text.workbooks import read_workbook_as_text
from ooc.run_record import get_logger

logger = get_logger(__name__)

MAX_ROW_COUNT = 200_000_000
_MAX_PIPE_CHARACTER_COUNT = 1 << 30
# Above either limit, only the requested columns are loaded.
_MAX_SMALL_TABLE_BYTES = 8 << 20  # bytes of text
_MAX_SMALL_TABLE_COLUMN_COUNT = 1000
_PREVIEW_ROW_COUNT = 200
_PARQUET_MAGIC = b"PAR1"
_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"


class Table(ABC):
    """Named string columns, loaded on demand. A `column` argument is a name or a 0-based index."""

    name: str  # for messages
    columns: list[str]
    _cells: dict[int, pa.Array]  # loaded columns, by index

    @abstractmethod
    def load_columns(self, columns: Iterable[str | int]) -> None:
        """Load `columns` into memory in one pass over the source."""

    @abstractmethod
    def format_location(self, *row_indices: int) -> str:
        """Format one or two 0-based `row_indices` for a message, as 'line 16' or 'lines 16 and 62'."""

    def unload_columns(self, indices: Iterable[int]) -> None:
        """Release the memory of the loaded columns `indices`."""
        for index in indices:
            del self._cells[index]

    @property
    def loaded_indices(self) -> list[int]:
        return list(self._cells)

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark of the table's first rows, or None if it is unknown."""
        return None

    @cached_property
    def is_small(self) -> bool:
        """Whether the table is small enough to load all columns at once."""
        return False

    @property
    def has_header(self) -> bool:
        return True

    def has_categorical_dtype(self, index: int) -> bool:
        """Return whether the source itself declares column `index` as categorical."""
        return False

    def preview_cells(self, index: int) -> list[str]:
        """Return the first cells of column `index`, without a pass over a text file."""
        return self.read_text(index)[:_PREVIEW_ROW_COUNT].to_pylist()

    def get_column_index(self, column: str | int) -> int:
        """Return the index of `column`. Raise InputError if the name is absent or duplicated."""
        if isinstance(column, int):
            return column
        indices = [index for index, name in enumerate(self.columns) if name == column]
        if not indices:
            choices = filter(None, self.columns)
            raise InputError(f"{self.name} has no column {column!r}. {format_suggestion(column, choices)}")
        if len(indices) > 1:
            raise InputError(
                f"{self.name}: columns {indices[0] + 1} and {indices[1] + 1} are both called {column!r}. Rename one."
            )
        return indices[0]

    def read_text(self, column: str | int) -> pa.Array:
        """Return the cells of `column`, unquoted, trimmed and never null."""
        index = self.get_column_index(column)
        if index not in self._cells:
            self.load_columns([index])
        return self._cells[index]

    def parse_column(self, column: str | int, *, is_integer: bool = False) -> ParsedNumbers:
        """Parse `column` with `parse_numbers`. Invalid cells are flagged in the result and do not raise."""
        return parse_numbers(self.read_text(column), self.decimal_mark, is_integer=is_integer)

    def read_numbers(
        self, column: str | int, *, is_integer: bool = False, row_mask: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return `column` as float64, NaN where missing. Raise InputError for an invalid number within `row_mask`."""
        parsed = self.parse_column(column, is_integer=is_integer)
        is_invalid = (parsed.is_unreadable | parsed.is_ambiguous) & row_mask
        if is_invalid.any():
            row_index = int(is_invalid.argmax())
            description = self.describe_invalid_number(column, parsed, row_index)
            raise InputError(f"{self.name}, {self.format_location(row_index)}: {description}")
        return parsed.values

    def describe_invalid_number(self, column: str | int, parsed: ParsedNumbers, row_index: int) -> str:
        """Return a message that says why row `row_index` of `column` is not a number, and how to correct it."""
        column_name = self.columns[self.get_column_index(column)]
        cell_description = f"{column_name} = {self.read_text(column)[row_index].as_py()[:60]!r}"
        if parsed.is_ambiguous[row_index]:
            return (
                f"{cell_description}, where the mark could be for decimals or for thousands. "
                "Write the column with decimal points and without thousands marks."
            )
        return f"{cell_description}, which is not a finite number. Correct it, or write NA if it is missing."


class TextTable(Table):
    """A plain or compressed file of delimited text. `text`, if given, is parsed instead of the content of `path`.

    If `score_header` accepts no line, the columns are named V1, V2, ... until `use_first_row_as_header` is called.
    """

    def __init__(self, path: str | Path, score_header: HeaderScorer, text: str | None = None) -> None:
        self.name = os.path.expanduser(path)  # noqa: PTH111  (Path raises for an unknown ~user)
        self._cells = {}
        self._line_numbers = np.empty(0, np.int64)
        self._text = text
        if text is None and not Path(self.name).is_file():  # a pipe can be read only once
            with open_text(self.name) as stream:
                self._text = stream.read(_MAX_PIPE_CHARACTER_COUNT)
                if stream.read(1):
                    raise InputError(f"{path}: over the limit of 1 GB for a pipe. Save it to a file.")
        with self._open_stream() as stream:
            self.dialect = detect_dialect(stream, self.name, score_header)
        if title_lines := self.dialect.title_lines:
            logger.log(
                logging.INFO if self.dialect.header and len(title_lines) <= 3 else logging.WARNING,
                f"{path}: skipped {len(title_lines)} lines above the table, starting with {title_lines[0][:60]!r}",
            )
        self.columns = self.dialect.header or [f"V{index + 1}" for index in range(self.dialect.column_count)]

    def _open_stream(self) -> AbstractContextManager[IO[str]]:
        return open_text(self.name) if self._text is None else nullcontext(io.StringIO(self._text))

    def use_first_row_as_header(self) -> None:
        header, *data_rows = self.dialect.preview_rows
        self.dialect = replace(
            self.dialect, header=header, preview_rows=data_rows, skipped_line_count=self.dialect.skipped_line_count + 1
        )
        self.columns = header
        self._cells = {}

    @cached_property
    def is_small(self) -> bool:
        if self._text is None:
            is_compressed = Path(self.name).suffix in (".gz", ".bgz", ".zst", ".bz2", ".xz")
            byte_count = Path(self.name).stat().st_size * (8 if is_compressed else 1)
        else:
            byte_count = len(self._text)
        return byte_count < _MAX_SMALL_TABLE_BYTES and len(self.columns) <= _MAX_SMALL_TABLE_COLUMN_COUNT

    @property
    def has_header(self) -> bool:
        return self.dialect.header is not None

    def preview_cells(self, index: int) -> list[str]:
        return [cells[index] for cells in self.dialect.preview_rows if index < len(cells)]

    @cached_property
    def decimal_mark(self) -> str | None:
        return detect_decimal_mark([cell for cells in self.dialect.preview_rows for cell in cells[:500]])

    def load_columns(self, columns: Iterable[str | int]) -> None:
        indices = sorted({self.get_column_index(column) for column in columns} - set(self._cells))
        if not indices:
            return
        line_number_chunks = [np.empty(0, np.int64)]
        cell_chunks = []
        row_count = 0
        with self._open_stream() as stream:
            for line_numbers, cells in iterate_row_chunks(stream, self.name, self.dialect, indices):
                row_count += len(line_numbers)
                if row_count > MAX_ROW_COUNT:
                    raise InputError(f"{self.name} has more rows than the limit of {MAX_ROW_COUNT:,}.")
                line_number_chunks.append(line_numbers)
                cell_chunks.append(cells)
        if self._cells and row_count != len(self._line_numbers):
            raise InputError(f"{self.name} changed while it was being read.")
        self._line_numbers = np.concatenate(line_number_chunks)
        for index in reversed(indices):  # pop() releases each column's chunks once they are combined
            column_chunks = [cells.pop() for cells in cell_chunks]
            needs_64_bit_offsets = sum(chunk.nbytes for chunk in column_chunks) >= 1 << 31
            column = pa.chunked_array(column_chunks, pa.string())
            self._cells[index] = (column.cast(pa.large_string()) if needs_64_bit_offsets else column).combine_chunks()

    @property
    def line_numbers(self) -> np.ndarray:
        """The 1-based line number at which each row starts."""
        self.load_columns(self.loaded_indices or [0])
        return self._line_numbers

    def format_location(self, *row_indices: int) -> str:
        return _format_location("line", [self.line_numbers[index] for index in row_indices])


class ParquetTable(TextTable):
    """A Parquet file, presented as a text table with a header."""

    def __init__(self, path: str) -> None:
        import pyarrow.parquet

        self.name = path
        self._cells = {}
        with _translate_parquet_errors(path):
            self._metadata = pyarrow.parquet.read_metadata(path)
            schema = self._metadata.schema.to_arrow_schema()
            # pandas stores a DataFrame's index, which often holds the IDs, as the last columns.
            index_names = (schema.pandas_metadata or {}).get("index_columns", [])
            self._fields = sorted(schema, key=lambda field: field.name not in index_names)
            self.columns = ["" if field.name.startswith("__index_level_") else field.name for field in self._fields]
        if not self.columns:
            raise InputError(f"{path} is empty.")
        self.dialect = TableDialect(
            "\t", list(self.columns), len(self.columns), skipped_line_count=0, preamble=[], preview_rows=[]
        )

    @cached_property
    def is_small(self) -> bool:
        return False

    def has_categorical_dtype(self, index: int) -> bool:
        return pa.types.is_dictionary(self._fields[index].type)

    def preview_cells(self, index: int) -> list[str]:
        return [] if pa.types.is_nested(self._fields[index].type) else Table.preview_cells(self, index)

    def load_columns(self, columns: Iterable[str | int]) -> None:
        indices = sorted({self.get_column_index(column) for column in columns} - set(self._cells))
        if not indices:
            return
        import pyarrow.parquet

        # pd.read_parquet would parse the footer again, which takes over 100 MB for 50,000 columns.
        with (
            _translate_parquet_errors(self.name),
            pyarrow.parquet.ParquetFile(self.name, metadata=self._metadata) as file,
        ):
            arrow_table = file.read([self._fields[index].name for index in indices], use_threads=False)
            frame = arrow_table.to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
            for index in indices:
                self._cells[index] = to_trimmed_strings(frame.pop(self._fields[index].name))
        self._line_numbers = np.arange(1, len(frame) + 1)

    def format_location(self, *row_indices: int) -> str:
        return _format_location("row", [index + 1 for index in row_indices])


@contextmanager
def _translate_parquet_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error)[:200]}") from error


class FrameTable(Table):
    """A DataFrame, read by the same rules as a file."""

    def __init__(self, frame: pd.DataFrame, name: str = "the table") -> None:
        self.name = name
        self.frame = frame
        self.columns = [str(column) for column in frame.columns]
        self._cells = {}

    def load_columns(self, columns: Iterable[str | int]) -> None:
        for index in {self.get_column_index(column) for column in columns} - set(self._cells):
            self._cells[index] = to_trimmed_strings(self.frame.iloc[:, index])

    def has_categorical_dtype(self, index: int) -> bool:
        return isinstance(self.frame.dtypes.iloc[index], pd.CategoricalDtype)

    def preview_cells(self, index: int) -> list[str]:
        return [str(cell).strip() for cell in self.frame.iloc[:_PREVIEW_ROW_COUNT, index]]

    def format_location(self, *row_indices: int) -> str:
        return _format_location("row", [index + 1 for index in row_indices])


def _format_location(unit: str, numbers: list[int]) -> str:
    label = unit if len(numbers) == 1 else f"{unit}s"
    return f"{label} {' and '.join(map(str, numbers))}"


def open_table(path: str | Path, score_header: HeaderScorer) -> TextTable:
    """Open delimited text, an .xlsx workbook or a Parquet file. `score_header` is as for `TextTable`."""
    path = os.path.expanduser(path)  # noqa: PTH111
    magic = b""
    with translate_read_errors(path):
        if Path(path).is_file():
            with Path(path).open("rb") as stream:
                magic = stream.read(5)
    if magic == _PARQUET_MAGIC + b"\x15":  # a Thrift field follows, which no text that starts with PAR1 has
        return ParquetTable(path)
    if magic.startswith(_ZIP_MAGIC):
        return TextTable(path, score_header, read_workbook_as_text(path, score_header))
    if magic.startswith(_XLS_MAGIC):
        raise InputError(f"{path} is an .xls or password-protected workbook. Save it as plain .xlsx or 'CSV UTF-8'.")
    return TextTable(path, score_header)
