"""Write tab-separated tables. Every table that ooc outputs is written here."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from xopen import xopen

from ooc.formats.text.cells import escape_spreadsheet_formulas, to_strings

_CELLS_PER_WRITE = 1 << 20
_MIN_ROWS_PER_THREAD = 8192  # with fewer, threads would mostly wait for the GIL


def prepend_sample_ids(
    samples: pd.DataFrame, frame: pd.DataFrame | None = None, *, plink: bool = False
) -> pd.DataFrame:
    """Return the FID and IID of `samples`, followed by the columns of `frame`, which has one row per sample.

    With `plink`, the first column name starts with `#`, and FID is omitted if no sample has one.
    """
    frame = samples[[]] if frame is None else frame
    if len(frame) != len(samples):
        raise ValueError(f"{len(frame)} rows for {len(samples)} samples")
    ids = samples[["FID", "IID"]].reset_index(drop=True)
    is_fid_missing = ids["FID"] == ""
    ids["FID"] = ids["FID"].mask(is_fid_missing, "0")
    if plink:
        ids = ids[["IID"]].add_prefix("#") if is_fid_missing.all() else ids.rename(columns={"FID": "#FID"})
    return pd.concat([ids, frame.reset_index(drop=True)], axis=1)


def write_table(
    frame: pd.DataFrame | Iterable[pd.DataFrame],
    path: str | Path,
    *,
    header: bool = True,
    preamble: Iterable[str] = (),
    missing: str = "NA",
    append: bool = False,
) -> None:
    """Write `frame` with tabs and LF, compressed according to the suffix of `path`.

    `frame` may be an iterable of row chunks, for a table too large for memory. Floats keep at least 7 significant
    digits. With `header`, the table may be opened in a spreadsheet, so text that looks like a formula is escaped.
    The lines of `preamble` come first, and `missing` is written for missing values. With `append`, the rows continue
    a table that an earlier call began.
    """
    with xopen(path, "ab" if append else "wb", threads=0) as stream:
        stream.write("".join(f"{line}\n" for line in preamble).encode())
        for chunk_index, chunk in enumerate([frame] if isinstance(frame, pd.DataFrame) else frame):
            if header and chunk_index == 0 and not append:
                names = _quote_cells(pa.array([str(name) for name in chunk.columns], pa.string()), escape_formulas=True)
                stream.write(("\t".join(names.to_pylist()) + "\n").encode())
            for buffer in _iterate_text_chunks(chunk, missing, escape_formulas=header):
                stream.write(buffer)


def compute_rows_per_write(column_count: int) -> int:
    """Return how many rows of `column_count` columns to format at a time."""
    return max(1024, _CELLS_PER_WRITE // max(column_count, 8))


def _iterate_text_chunks(frame: pd.DataFrame, missing: str, escape_formulas: bool) -> Iterator[pa.Buffer]:
    """Yield the lines of `frame` in order. They are formatted on Arrow's number of threads, which a job sets."""

    def format_rows(rows: pd.DataFrame) -> pa.Buffer:
        columns = [_format_column(column, escape_formulas) for _, column in rows.items()]
        columns[-1] = pc.binary_join_element_wise(columns[-1].fill_null(missing), "\n", "")
        lines = pc.binary_join_element_wise(*columns, "\t", null_handling="replace", null_replacement=missing)
        return _get_data_buffer(lines)

    rows_per_write = compute_rows_per_write(frame.shape[1])
    thread_count = max(1, min(pa.cpu_count(), len(frame) // _MIN_ROWS_PER_THREAD))
    if thread_count == 1:
        yield from map(format_rows, _split_rows(frame, rows_per_write))
        return
    rows_per_task = max(min(rows_per_write, _MIN_ROWS_PER_THREAD), min(rows_per_write, len(frame)) // thread_count)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(format_rows, _split_rows(frame, rows_per_task), buffersize=thread_count)


def _split_rows(frame: pd.DataFrame, row_count: int) -> Iterator[pd.DataFrame]:
    return (frame.iloc[start : start + row_count] for start in range(0, len(frame), row_count))


def _get_data_buffer(cells: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of the string array `cells`, without copying."""
    _, offsets, data = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return data[start:stop] if stop > start else pa.py_buffer(b"")


def _format_column(column: pd.Series, escape_formulas: bool) -> pa.Array:
    if pd.api.types.is_float_dtype(column.dtype):
        return format_floats(column.to_numpy(np.float64, na_value=np.nan))
    cells = to_strings(column)
    return cells if pd.api.types.is_numeric_dtype(column.dtype) else _quote_cells(cells, escape_formulas)


def format_floats(values: np.ndarray) -> pa.Array:
    """Return the shortest text that round-trips as float32, except where float32 would lose significant digits."""
    magnitudes = np.abs(values)
    needs_float64 = ((magnitudes < 1e-37) & (magnitudes > 0)) | ((magnitudes > 1 << 24) & (magnitudes < np.inf))
    cells = pc.cast(pa.array(np.where(needs_float64, 0, values).astype(np.float32), from_pandas=True), pa.string())
    if needs_float64.any():
        float64_strings = [
            f"{value:.0f}" if 1 < abs(value) < 1e15 else f"{value:.7g}" for value in values[needs_float64].tolist()
        ]
        cells = pc.replace_with_mask(cells, pa.array(needs_float64), pa.array(float64_strings))
    return cells


def _quote_cells(cells: pa.Array, escape_formulas: bool) -> pa.Array:
    """Quote only the `cells` that could not be parsed otherwise. With `escape_formulas`, also escape formulas."""
    characters = np.frombuffer(_get_data_buffer(cells), np.uint8)
    if escape_formulas and any((characters == prefix).any() for prefix in b"=@+-"):
        cells = escape_spreadsheet_formulas(cells)
    if not ((characters <= ord("\r")) | (characters == ord('"'))).any():
        return cells
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, '^"|[\t\n\r]'), quoted, cells)
