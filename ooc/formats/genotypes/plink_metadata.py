"""Read variants from .bim or .pvar, and samples from .fam or .psam. A .bim or .fam has no header line."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import MAX_SAMPLES, MAX_VARIANTS
from ooc.formats.genotypes.imputation_quality import extract_quality_text
from ooc.formats.genotypes.metadata import (
    LineChunk,
    build_sample_table,
    build_site_table,
    build_variant_table,
    iterate_line_chunks,
    parse_positions,
)
from ooc.formats.genotypes.vcf.reference_blocks import BLOCK_ALTS, parse_info_ends
from ooc.run_record import get_logger

logger = get_logger(__name__)

_VARIANT_COLUMNS = ("CHROM", "POS", "ID", "REF", "ALT")
_LinePredicate = Callable[[list[str]], bool]  # takes the fields of a line
_FAM_SEX_CODES = frozenset({"0", "1", "2", "-9", "NA", "M", "F"})


def _skip_comments(
    lines: LineChunk, is_header: _LinePredicate, is_row: _LinePredicate = lambda fields: False
) -> LineChunk:
    """Drop the leading `#` lines of `lines` up to the last that `is_header`, or else up to the first that `is_row`."""
    leading_lines = []
    for scalar in lines.fields:
        leading_lines.append(scalar.as_py())
        if not leading_lines[-1][0].startswith("#"):
            break
    header_indices = [index for index, fields in enumerate(leading_lines) if is_header(fields)]
    if header_indices:
        return lines.skip_lines(header_indices[-1])
    for index, fields in enumerate(leading_lines):
        if not fields[0].startswith("#") or is_row(fields):
            return lines.skip_lines(index)
    raise InputError(f"{lines.path} has only comment lines.")


def _is_pvar_header(fields: list[str]) -> bool:
    names = {name.removeprefix("#").upper() for name in fields}
    return fields[0].upper() == "#CHROM" or (fields[0].startswith("#") and names >= set(_VARIANT_COLUMNS))


def _is_psam_header(fields: list[str]) -> bool:
    return fields[0].upper() in ("#FID", "#IID") or fields[:2] == ["FID", "IID"]


def _is_fam_row(fields: list[str]) -> bool:
    """Return whether `fields` are a .fam row whose FID starts with `#`, rather than a comment."""
    return len(fields) == 6 and fields[0] != "#" and fields[4] in _FAM_SEX_CODES


def _disambiguate_replicate_ids(path: str, columns: dict[str, pa.ChunkedArray]) -> pd.Series:
    """Return the IIDs, as `IID_SID` for samples that share their FID and IID with another."""
    ids = pd.DataFrame({name: pd.array(columns[name], dtype="str") for name in columns if name != "SEX"})
    is_replicate = ids.drop(columns="SID").duplicated(keep=False)
    names = ids["IID"].mask(is_replicate, ids["IID"] + "_" + ids["SID"])
    if is_replicate.any() and not ids.duplicated().any():
        logger.warning(
            f"{path}: {is_replicate.sum():,} samples share an IID and differ in SID. They are named IID_SID, such as "
            f"{names[is_replicate].iloc[0]}: use those names in tables and in lists such as --remove"
        )
    return names


def _parse_header(lines: LineChunk, required_columns: Sequence[str]) -> list[str]:
    """Return the upper-case column names in the first line of `lines`, which must include `required_columns`."""
    names = [name.removeprefix("#").upper() for name in lines.get_first_fields()]
    missing_columns = [name for name in required_columns if name not in names]
    if missing_columns:
        raise InputError(f"{lines.format_location(0)}: the header has no {missing_columns[0]} column.")
    return names


def _get_optional_column(lines: LineChunk, column_names: Sequence[str], name: str) -> pa.Array | None:
    """Return the column `name`, or None unless the header and all `lines` have it."""
    if name not in column_names or not len(lines):
        return None
    index = column_names.index(name)
    return lines.get_column(index) if pc.min(pc.list_value_length(lines.fields)).as_py() > index else None


def _parse_genetic_map(cells: pa.Array | None, line_count: int) -> np.ndarray:
    """Return the centimorgans in `cells`: zeros without the column, and NaN if some cell is not a number."""
    try:
        return np.zeros(line_count) if cells is None else cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return np.full(line_count, np.nan)


def read_variants(path: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Read the .bim or .pvar `path`. Return the variant table, and the number of ALT alleles on each line."""
    site_tables: list[pa.Table] = []
    map_chunks = []
    for lines in iterate_line_chunks(path, MAX_VARIANTS, "variants"):
        if not site_tables:
            lines = _skip_comments(lines, _is_pvar_header)
            if has_header := _is_pvar_header(lines.get_first_fields()):
                column_names = _parse_header(lines, _VARIANT_COLUMNS)
                lines = lines.skip_lines(1)
            elif len(lines.get_first_fields()) == 5:
                column_names = ["CHROM", "ID", "POS", "ALT", "REF"]
            else:
                column_names = ["CHROM", "ID", "CM", "POS", "ALT", "REF"]
        column_indices = [column_names.index(name) for name in _VARIANT_COLUMNS]
        lines.require_columns(max(column_indices) + 1, allow_extra=has_header)
        chrom, pos, ids, ref, alts = map(lines.get_column, column_indices)
        ends = None
        if "INFO" in column_names and pc.any(pc.is_in(alts, pa.array(list(BLOCK_ALTS)))).as_py():
            lines.require_columns(column_names.index("INFO") + 1, allow_extra=True)
            ends = parse_info_ends(lines.get_column(column_names.index("INFO")))
        info = _get_optional_column(lines, column_names, "INFO")
        quality = None if info is None else extract_quality_text(info)
        positions = parse_positions(pos, lines.format_location)
        site_tables.append(build_site_table(chrom, positions, ids, ref, alts, ends, quality))
        map_chunks.append(_parse_genetic_map(_get_optional_column(lines, column_names, "CM"), len(lines)))
    variants, alt_counts = build_variant_table(path, site_tables)
    genetic_map = np.concatenate(map_chunks)
    if genetic_map.any() and np.isfinite(genetic_map).all():
        variants["cm"] = np.repeat(genetic_map, alt_counts)
    return variants, alt_counts


def read_samples(path: str) -> pd.DataFrame:
    """Read the sample table from the .fam or .psam `path`."""
    columns: dict[str, list[pa.Array]] = {}
    for lines in iterate_line_chunks(path, MAX_SAMPLES + 1, "samples"):
        if not columns:
            lines = _skip_comments(lines, _is_psam_header, _is_fam_row)
            column_count = len(lines.get_first_fields())
            if _is_psam_header(lines.get_first_fields()):
                column_names = _parse_header(lines, ["IID"])
                lines = lines.skip_lines(1)
            else:
                column_names = ["FID", "IID", "PAT", "MAT", "SEX"]
                column_count = column_count if column_count >= len(column_names) else 6
            columns = {name: [] for name in ("IID", "FID", "SID", "SEX") if name in column_names}
        lines.require_columns(column_count)
        for name, chunks in columns.items():
            chunks.append(lines.get_column(column_names.index(name)))
    arrays = {name: pa.chunked_array(chunks) for name, chunks in columns.items()}
    iids = _disambiguate_replicate_ids(path, arrays) if "SID" in arrays else arrays["IID"]
    return build_sample_table(path, iids, arrays.get("FID"), arrays.get("SEX"))
