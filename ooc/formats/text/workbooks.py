"""Excel workbooks, converted to tab-separated text so that one parser handles titles, headers and cells."""

import warnings
from pathlib import Path

import pandas as pd

from ooc.errors import InputError
from ooc.formats.text.delimited import HeaderScorer
from ooc.run_record import get_logger

logger = get_logger(__name__)

_HEADER_SEARCH_ROW_COUNT = 50


def read_workbook_as_text(path: str, score_header: HeaderScorer) -> str:
    """Return the workbook's table as text, a line per row.

    The table is the only visible sheet with cells, or else the only one with a row that `score_header` rates above 0.
    """
    sheets = _read_visible_sheets(path)
    if not sheets:
        raise InputError(f"{path} is empty.")
    names = list(sheets)
    if len(names) > 1:
        names = [name for name in names if _has_header(sheets[name], score_header)]
        if len(names) != 1:
            raise InputError(
                f"{path} has several sheets that could be the table: {', '.join(map(repr, names or sheets))}. "
                "Save the sheet to use as a workbook of its own."
            )
        logger.info(f"{path}: reading the sheet {names[0]!r}")
    return sheets[names[0]].to_csv(sep="\t", header=False, index=False, lineterminator="\n")


def _read_visible_sheets(path: str) -> dict[str, pd.DataFrame]:
    """Return the non-empty visible sheets by name, as single-line text without empty columns."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # about styles and extensions
            Path(path).open("rb") as stream,
            pd.ExcelFile(stream, engine="openpyxl") as workbook,
        ):
            names = [sheet.title for sheet in workbook.book.worksheets if sheet.sheet_state == "visible"]
            sheets = pd.read_excel(workbook, names, header=None, dtype=object, na_filter=False) if names else {}
    except MemoryError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and its XML parser
        raise InputError(
            f"{path} cannot be read as an .xlsx workbook ({str(error)[:200]}). "
            "Save it as .xlsx or 'CSV UTF-8'; if it is a zip archive, unpack it."
        ) from error
    sheets = {name: sheet.map(_format_cell) for name, sheet in sheets.items()}
    sheets = {name: sheet.loc[:, (sheet != "").any()] for name, sheet in sheets.items()}
    return {name: sheet for name, sheet in sheets.items() if not sheet.empty}


def _format_cell(value: object) -> str:
    return " ".join(str(value).splitlines()).strip()


def _has_header(sheet: pd.DataFrame, score_header: HeaderScorer) -> bool:
    """Return whether a row of `sheet` is a header. A data dictionary lists column names vertically, and has none."""
    rows = sheet.head(_HEADER_SEARCH_ROW_COUNT).to_numpy().tolist()
    widths = [sum(map(bool, cells)) for cells in rows]
    first_full_row = next(cells for cells, width in zip(rows, widths, strict=True) if 2 * width > max(widths) - 1)
    full_rows = [cells for cells, width in zip(rows, widths, strict=True) if width == max(widths)]
    return score_header(first_full_row) > 0 or score_header(full_rows[0]) > 0
