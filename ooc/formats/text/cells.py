"""Parsing of table cells: missing-value markers, locale-specific number formats and spreadsheet formulas."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING_MARKERS = (
    *("", ".", "NA", "na", "NaN", "nan", "NAN", "-nan", "N/A", "n/a", "<NA>", "NULL", "null"),
    *("#NA", "#N/A", "#NULL!"),
)
ESCAPED_FORMULA_PATTERN = r"^'([-+=@])"  # substituting group 1 reverses `escape_spreadsheet_formulas`
_MAX_MISSING_MARKER_LENGTH = max(map(len, MISSING_MARKERS))
_PLAIN_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_EXPONENT_PATTERN = r"([eE][-+]?\d+)?$"
_DECIMAL_POINT_PATTERN = r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?" + _EXPONENT_PATTERN
_DECIMAL_COMMA_PATTERN = r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?" + _EXPONENT_PATTERN
_AMBIGUOUS_NUMBER_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 and 1.234
_SPACE_GROUPED_PATTERN = r"^[-+]?[1-9]\d{0,2}([ '’\x{a0}\x{202f}]\d{3})+([.,]\d*)?$"  # noqa: RUF001


@dataclass(frozen=True)
class ParsedNumbers:
    """The result of `parse_numbers`, with one entry per cell."""

    values: np.ndarray  # float64; NaN where missing, unreadable or ambiguous
    is_unreadable: np.ndarray  # bool: neither a finite number nor a missing marker
    is_ambiguous: np.ndarray  # bool: the separator could be a decimal mark or a thousands separator


def to_strings(column: pd.Series) -> pa.Array:
    """Convert `column` to an Arrow string array, with null for missing values."""
    cells = pa.array(column.astype("str") if column.dtype == object else column, from_pandas=True)
    return pc.cast(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells, pa.string())


def to_trimmed_strings(column: pd.Series) -> pa.Array:
    """Convert `column` to strings as the file readers return them: trimmed, with "" for missing values."""
    return pc.utf8_trim_whitespace(to_strings(column).fill_null(""))


def match_pattern(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of `cells` that contain a match of the RE2 expression `pattern`. Null never matches."""
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def is_missing(cells: pa.Array) -> np.ndarray:
    """Return the mask of `cells` that are in `MISSING_MARKERS`."""
    # Filtering by length first is much faster than a hash lookup of every cell.
    mask = pc.binary_length(cells).to_numpy() <= _MAX_MISSING_MARKER_LENGTH
    mask[mask] = pc.is_in(cells.filter(mask), pa.array(MISSING_MARKERS, cells.type)).to_numpy(zero_copy_only=False)
    return mask


def escape_spreadsheet_formulas(cells: pa.Array) -> pa.Array:
    """Prefix an apostrophe to `cells` that a spreadsheet would evaluate. Numbers and the allele "-" are unchanged."""
    is_formula = match_pattern(cells, r"(?s)^\s*([=@]|[-+].*[^\w.])")
    if not is_formula.any():
        return cells
    needs_escape = is_formula & ~match_pattern(cells, _PLAIN_NUMBER_PATTERN)
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", cells, ""), cells)


def detect_decimal_mark(cells: list[str]) -> str | None:
    """Return "." or "," if `cells` use exactly one of them as an unambiguous decimal mark, otherwise None."""

    def has_unambiguous_mark(mark: str, pattern: str) -> bool:
        numbers = (cell for cell in cells if mark in cell and re.match(pattern, cell))
        return any(re.search(r"\d[.,]\d", cell) and not re.match(_AMBIGUOUS_NUMBER_PATTERN, cell) for cell in numbers)

    has_decimal_point = has_unambiguous_mark(".", _DECIMAL_POINT_PATTERN)
    has_decimal_comma = has_unambiguous_mark(",", _DECIMAL_COMMA_PATTERN)
    if has_decimal_point == has_decimal_comma:
        return None
    return "." if has_decimal_point else ","


def parse_numbers(cells: pa.Array, table_decimal_mark: str | None = None, *, is_integer: bool = False) -> ParsedNumbers:
    """Parse the string array `cells` as float64.

    Whether a comma is a decimal mark or a thousands separator is inferred from `cells`, or else from
    `table_decimal_mark`, the decimal mark of the whole table. With `is_integer`, 1,234 is always 1234.
    """
    missing_mask = is_missing(cells)
    is_ambiguous = np.zeros(len(cells), bool)
    try:
        values = _cast_to_float(cells, ~missing_mask)
    except pa.ArrowInvalid:
        values = None
    if values is None or table_decimal_mark == ",":
        cells, is_ambiguous = _normalize_number_format(cells, table_decimal_mark, is_integer)
        values = _cast_to_float(cells, match_pattern(cells, _PLAIN_NUMBER_PATTERN) & ~is_ambiguous)
    is_finite = np.isfinite(values)
    return ParsedNumbers(np.where(is_finite, values, np.nan), ~is_finite & ~missing_mask & ~is_ambiguous, is_ambiguous)


def _cast_to_float(cells: pa.Array, mask: np.ndarray) -> np.ndarray:
    """Cast `cells` to float64, with NaN where `mask` is false."""
    cells = cells if mask.all() else pc.if_else(mask, cells, None)
    return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)


def _normalize_number_format(
    cells: pa.Array, table_decimal_mark: str | None, is_integer: bool
) -> tuple[pa.Array, np.ndarray]:
    """Return `cells` with decimal points and without thousands separators, and the mask of ambiguous cells."""
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    is_space_grouped = match_pattern(cells, _SPACE_GROUPED_PATTERN)
    if is_space_grouped.any():
        cells = pc.if_else(is_space_grouped, pc.replace_substring_regex(cells, r"[^-+\d.,]", ""), cells)
    has_two_readings = match_pattern(cells, _AMBIGUOUS_NUMBER_PATTERN)
    matches_point_format = match_pattern(cells, _DECIMAL_POINT_PATTERN)
    matches_comma_format = match_pattern(cells, _DECIMAL_COMMA_PATTERN)
    requires_comma_format = matches_comma_format & ~matches_point_format
    column_has_decimal_point = (matches_point_format & ~matches_comma_format).any()
    column_has_decimal_comma = requires_comma_format.any()
    has_comma = match_pattern(cells, ",")

    is_ambiguous = np.zeros(len(cells), bool)
    if is_integer:
        use_comma_format = np.where(has_two_readings, ~has_comma, requires_comma_format)
    elif column_has_decimal_point != column_has_decimal_comma:
        use_comma_format = matches_comma_format & column_has_decimal_comma
        # Among decimal commas, 1.234 may be a mistyped 1,234, unless another cell has a point as thousands separator.
        if column_has_decimal_comma and not (requires_comma_format & match_pattern(cells, r"\.")).any():
            is_ambiguous = has_two_readings & ~has_comma
    elif column_has_decimal_point:  # the column mixes both formats
        use_comma_format = requires_comma_format
        is_ambiguous = has_two_readings & has_comma
    else:
        use_comma_format = matches_comma_format & (table_decimal_mark == ",")
        is_ambiguous = has_two_readings & (has_comma != (table_decimal_mark == ","))
    from_comma_format = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    from_point_format = pc.if_else(matches_point_format, pc.replace_substring(cells, ",", ""), cells)
    return pc.if_else(use_comma_format, from_comma_format, from_point_format), is_ambiguous
