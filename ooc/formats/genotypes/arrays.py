"""Open a NumPy array, Dask array or DataFrame as a genotype file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, GenotypeFile, RowReader
from ooc.formats.genotypes.genotype_rows import ChunkCachingReader, iterate_variant_ranges, stack_rows, to_dosages
from ooc.formats.genotypes.metadata import build_sample_table, build_site_table, build_variant_table
from ooc.formats.genotypes.numeric_coding import NumericCoding, infer_numeric_coding
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints

_SOURCE_NAME = "The genotype array"


@dataclass(frozen=True)
class _ArrayReader:
    """A `RowReader` over a (variants, samples) array of ALT copies."""

    array: Any
    coding: NumericCoding | None = None  # None: diploid copies, with any negative value for a missing call

    def __call__(self, start: int, stop: int) -> np.ndarray:
        chunks = _iterate_float_chunks(self.array[start:stop])
        if self.coding:
            chunks = map(self.coding.convert_values, chunks)
        return stack_rows((to_dosages(chunk, _SOURCE_NAME) for chunk in chunks), stop - start, self.array.shape[1])


def _iterate_float_chunks(rows: Any) -> Iterator[np.ndarray]:
    """Yield consecutive variants of the NumPy or Dask array `rows` as float32, with NaN for masked values."""
    if hasattr(rows, "compute"):
        rows = rows.compute(scheduler="synchronous")  # the caller may itself be a task
    for start, stop in iterate_variant_ranges(0, len(rows), rows.shape[1]):
        yield np.ma.filled(rows[start:stop].astype(np.float32), np.nan)


def _infer_coding(array: Any, hints: ReadHints) -> NumericCoding | None:
    """Return the coding of `array`, or None if it is diploid copies, which its first variants usually show."""
    may_be_diploid = not hints.cache_tag or hints.ploidy == DIPLOID
    step = array.chunksize[0] if hasattr(array, "compute") else len(array)
    value_counts = pd.Series(dtype=float)
    for start in range(0, len(array), step):
        for chunk in _iterate_float_chunks(array[start : start + step]):
            chunk_counts = pd.Series(chunk[np.isfinite(chunk)].round(2)).value_counts(sort=False)
            value_counts = value_counts.add(chunk_counts, fill_value=0)
            if may_be_diploid and value_counts.index.max() == DIPLOID:
                return None
    coding = infer_numeric_coding(_SOURCE_NAME, value_counts.index.to_numpy(float), value_counts.to_numpy(int), hints)
    has_positive_missing_code = max(coding.missing_codes, default=0) > 0
    if (
        coding.ploidy == DIPLOID
        and not coding.offset
        and not has_positive_missing_code
        and value_counts.index.max() <= DIPLOID
    ):
        return None
    return coding


def _build_label_table(
    labels: Any, id_column: str, axis_name: str, label_count: int, default_prefix: str
) -> pd.DataFrame:
    """Return `labels` (IDs, a table or None) as a table of `label_count` rows with lower-case column names.

    IDs go in `id_column`. For None, they are `default_prefix` followed by 1, 2, and so on.
    """
    if labels is None:
        labels = [f"{default_prefix}{number}" for number in range(1, label_count + 1)]
    frame = (
        labels.reset_index(drop=True) if isinstance(labels, pd.DataFrame) else pd.DataFrame({id_column: list(labels)})
    )
    if len(frame) != label_count:
        raise InputError(
            f"{_SOURCE_NAME} has {label_count} {axis_name}, but {len(frame)} are named. It must be variants x samples."
        )
    return frame.rename(columns=lambda name: str(name).removeprefix("#").lower())


def _get_string_column(frame: pd.DataFrame, name: str, fill_value: str) -> pd.Series:
    """Return column `name` of `frame` as strings, with `fill_value` for missing values or a missing column."""
    if name not in frame:
        return pd.Series(fill_value, frame.index, dtype="str")
    return frame[name].convert_dtypes().astype("str").fillna(fill_value)  # 1.0 in a column with NaN becomes "1"


def _get_labels(index: pd.Index) -> pd.DataFrame | list[str] | None:
    """Return the labels on one axis of a DataFrame: a table for a MultiIndex, and None for default row numbers."""
    if isinstance(index, pd.MultiIndex):
        return index.to_frame(index=False)
    is_default = isinstance(index, pd.RangeIndex) and index.name is None and index.equals(pd.RangeIndex(len(index)))
    return None if is_default else index.astype("str").tolist()


def _convert_frame(frame: pd.DataFrame) -> np.ndarray:
    """Return the values of `frame` (variants, samples), with NaN for pd.NA."""
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy()
    try:
        return frame.to_numpy(np.float32, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{_SOURCE_NAME} must be numbers, with variant IDs in its index: {error}.") from None


def open_array(
    array: Any,
    samples: pd.DataFrame | Sequence[str] | None = None,
    variants: pd.DataFrame | Sequence[str] | None = None,
    hints: ReadHints = NO_HINTS,
) -> GenotypeFile:
    """Open `array`, copies of ALT of shape (variants, samples). NaN and masked values are missing.

    So are negative values, unless `infer_numeric_coding` finds that the array is coded -1/0/1.

    samples  : IDs, or a table with IID and any of FID and sex.
    variants : IDs, or a table with any of chrom, pos, id, ref and alt. chrom and pos default to 0.
    For a DataFrame, they default to its columns and its index.
    """
    if isinstance(array, pd.DataFrame):
        samples = _get_labels(array.columns) if samples is None else samples
        variants = _get_labels(array.index) if variants is None else variants
        array = _convert_frame(array)
    array = array if hasattr(array, "compute") else np.asanyarray(array)
    if array.ndim != 2 or array.dtype.kind not in "biuf" or np.isnan(array.shape).any():
        raise InputError(f"{_SOURCE_NAME} must be numbers, variants x samples, but is {array.dtype} {array.shape}.")
    sample_labels = _build_label_table(samples, "iid", "columns (samples)", array.shape[1], "sample")
    variant_labels = _build_label_table(variants, "id", "rows (variants)", array.shape[0], "variant")
    if "iid" not in sample_labels or sample_labels["iid"].isna().any():
        raise InputError("The table of samples needs an IID for every sample.")
    positions = pd.to_numeric(_get_string_column(variant_labels, "pos", "0"), errors="coerce")
    if (positions != positions.round()).any():
        raise InputError("The table of variants has a pos that is not a whole number.")
    string_columns = [_get_string_column(variant_labels, name, ".") for name in ("id", "ref", "alt")]
    site_table = build_site_table(
        _get_string_column(variant_labels, "chrom", "0"), positions.astype(np.int64), *string_columns
    )
    variant_table, alt_counts = build_variant_table(_SOURCE_NAME, [site_table])
    if len(variant_table) != len(alt_counts):
        raise InputError(f"Variant {alt_counts.argmax() + 1} has several ALT alleles. Give a row of the array to each.")
    sample_table = build_sample_table(
        _SOURCE_NAME, *(_get_string_column(sample_labels, name, "") for name in ("iid", "fid", "sex"))
    )
    coding = _infer_coding(array, hints)
    reader: RowReader = _ArrayReader(array, coding)
    if hasattr(array, "compute"):
        reader = ChunkCachingReader(reader, len(variant_table), len(sample_table), array.chunksize[0])
    return GenotypeFile(sample_table, variant_table, (), reader, coding.ploidy if coding else DIPLOID)
