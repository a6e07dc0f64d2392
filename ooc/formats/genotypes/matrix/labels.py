"""Build the sample and marker tables of a delimited matrix from its header and label columns."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ooc.errors import InputError
from ooc.formats.genotypes.matrix.cell_scan import CellScan
from ooc.formats.genotypes.matrix.preview import MatrixPreview
from ooc.formats.genotypes.matrix.reader import MatrixLabels
from ooc.formats.genotypes.metadata import build_sample_table
from ooc.formats.text.cells import is_missing, parse_numbers
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_RAW_ROLES = ["fid", "sample", "other_sample", "other_sample", "sex", "other_sample"]
_RAW_HEADING = re.compile(r"(?P<id>.+)_(?P<alt>[^_]+?)(?:\(/(?P<ref>.+)\))?")  # rs1_A, or rs1_A(/G)
_CENTIMORGAN_SCALE = 1_000_000  # base pairs, for positions on a genetic map


def number_markers(marker_count: int) -> list[str]:
    """Name unnamed markers by their order. The IDs include `marker_count`, so that another panel does not match."""
    return [f"marker{number}_of_{marker_count}" for number in range(1, marker_count + 1)]


def _select_row_ids(scan: CellScan, roles: Sequence[str | None], axis_role: str) -> list[str] | None:
    """Return the label column that identifies the rows, or None if there is none."""
    candidate_roles = (axis_role, "id", "row_name", None, "marker", "sample")
    columns = [
        labels
        for role in candidate_roles
        for labels, column_role in zip(scan.labels, roles, strict=True)
        if column_role == role
    ]
    if not columns or axis_role in roles or "id" in roles:
        return next(iter(columns), None)
    unique_columns = [labels for labels in columns if len(set(labels)) == len(labels)]
    named_columns = [labels for labels in unique_columns if not all(map(_is_number, labels))]
    return [*named_columns, *unique_columns, *columns][0]


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"-?\d*[.,]?\d+|NA|", cell) is not None


def _parse_map_positions(path: str, cells: list[str], marker_ids: Sequence[str]) -> np.ndarray:
    """Parse `cells` as int64 positions, with 0 for missing. Fractional positions are in cM or Mb, and are scaled."""
    parsed = parse_numbers(pa.array(cells, pa.string()))
    if parsed.is_unreadable.any() or parsed.is_ambiguous.any():
        parsed = parse_numbers(pa.array(cells, pa.string()), is_integer=True)
    if parsed.is_unreadable.any():
        index = int(parsed.is_unreadable.argmax())
        raise InputError(
            f"{path}: the position of {marker_ids[index]} is {cells[index][:40]!r}, which is not a number."
        )
    positions = np.nan_to_num(parsed.values)
    if (positions != positions.round()).any():
        logger.info(f"{path}: positions are fractional, and are read as cM or Mb of {_CENTIMORGAN_SCALE:,} base pairs")
        positions = positions * _CENTIMORGAN_SCALE
    return positions.round().astype(np.int64)


def _build_marker_rows(scan: CellScan, roles: Sequence[str | None]) -> pd.DataFrame:
    """Return `MatrixLabels.markers` from the label columns of `scan`."""
    columns = dict(reversed(list(zip(roles, scan.labels, strict=True))))

    def get_text(role: str, missing_value: str) -> pd.Series:
        return pd.Series(columns[role], dtype="str").mask(is_missing(pa.array(columns[role])), missing_value)

    ids = _select_row_ids(scan, roles, "marker")
    has_map = "chrom" in columns and "pos" in columns
    if ids is None and has_map:
        ids = [f"{chrom}:{pos}" for chrom, pos in zip(columns["chrom"], columns["pos"], strict=True)]
    ids = ids or number_markers(scan.code_file.marker_count)
    markers = pd.DataFrame({"id": pd.array(ids, "str")})
    if "chrom" in columns:
        markers["chrom"] = get_text("chrom", "0").str.replace(r"^(\d+)\.0$", r"\1", regex=True)  # a float column
    if has_map:
        markers["pos"] = _parse_map_positions(scan.path, columns["pos"], ids)
    if "counted" in columns and "alt" in columns:  # PLINK's .traw calls the allele that is not counted ALT
        return markers.assign(ref=get_text("alt", "."), alt=get_text("counted", "."))
    if "ref" in columns and "alt" in columns:
        return markers.assign(ref=get_text("ref", "."), alt=get_text("alt", "."))
    if "alleles" in columns:
        alleles = (
            get_text("alleles", "")
            .str.extract(r"^\[?([ACGTBID+-])(?:[/|,>]?([ACGTBID+-]))?", flags=re.IGNORECASE)
            .fillna(".")
        )
        return markers.assign(ref=alleles[0], alt=alleles[1])
    return markers


def _parse_raw_headings(path: str, headings: list[str]) -> pd.DataFrame | None:
    """Return the markers of a PLINK .raw header, or None if some heading does not end in a counted allele."""
    matches = [_RAW_HEADING.fullmatch(heading) for heading in headings]
    if not all(matches):
        return None
    markers = pd.DataFrame([match.groupdict(".") for match in matches if match], dtype="str")
    markers = markers[markers["alt"] != "HET"]  # the dominance columns of --recode AD
    # PLINK 1.9 counts the absent allele of a monomorphic marker, so the samples' allele is not named.
    is_unnamed = markers["alt"].isin(["0", "."]) & (markers["ref"] == ".")
    if is_unnamed.any() and not is_unnamed.all():
        logger.warning(
            f"{path}: {is_unnamed.sum():,} monomorphic markers, such as {markers['id'][is_unnamed].iloc[0]}, name no "
            "allele and are left out. Export with --recode A include-alt to keep them"
        )
        add_counts({"markers_without_alleles": int(is_unnamed.sum())})
        return markers[~is_unnamed]
    return markers


def build_labels(scan: CellScan, preview: MatrixPreview) -> MatrixLabels:
    """Return the samples and markers of `scan`, whose header is in `preview`."""
    roles = preview.label_roles
    headings = preview.header[preview.label_count :] if preview.header else None
    if headings and "" in headings:
        raise InputError(f"{scan.path}: column {preview.label_count + headings.index('') + 1} has no heading.")
    default_sample_ids = [f"sample{number}" for number in range(1, scan.code_file.sample_count + 1)]
    if scan.layout.has_marker_rows:
        markers = _build_marker_rows(scan, roles)
        if preview.has_numbers and "alleles" in roles and not {"ref", "alt"} <= set(roles):
            markers = markers.drop(columns=["ref", "alt"])  # the column does not say which allele is counted
        if headings and "counted" in roles and all(heading.count("_") == 1 for heading in headings):  # .traw's FID_IID
            family_ids, individual_ids = zip(*(heading.split("_") for heading in headings), strict=True)
            return MatrixLabels((scan.path,), build_sample_table(scan.path, individual_ids, family_ids), markers)
        return MatrixLabels((scan.path,), build_sample_table(scan.path, headings or default_sample_ids), markers)
    columns = dict(zip(roles, scan.labels, strict=True))
    sample_ids = _select_row_ids(scan, roles, "sample") or default_sample_ids
    if "" in sample_ids:
        raise InputError(f"{scan.path}: sample {sample_ids.index('') + 1} has no ID.")
    samples = build_sample_table(scan.path, sample_ids, columns.get("fid"), columns.get("sex"))
    is_raw = roles in (_RAW_ROLES, _RAW_ROLES[1:]) or ".raw" in scan.path.lower()[-8:]
    raw_markers = _parse_raw_headings(scan.path, headings) if headings and is_raw else None
    if raw_markers is not None:
        return MatrixLabels((scan.path,), samples, raw_markers)
    marker_ids = headings or number_markers(scan.code_file.marker_count)
    return MatrixLabels((scan.path,), samples, pd.DataFrame({"id": pd.array(marker_ids, "str")}))
