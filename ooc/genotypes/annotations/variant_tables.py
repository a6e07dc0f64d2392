"""Convert a table with a row per variant to annotation columns."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import normalize_column_name
from ooc.formats.text.cells import is_missing
from ooc.formats.text.table_reader import Table
from ooc.genotypes.annotations.columns import MAX_CATEGORY_COUNT, AnnotationColumns, get_file_stem
from ooc.genotypes.variants.index import Loci, VariantIndex
from ooc.run_record import get_logger

logger = get_logger(__name__)

_HEADING_PATTERNS = {
    "id": r"id|rs|rsid|rsnumber|(snp|variant|var|marker)(id|name)?|predictor|name",
    "chrom": r"chr(om|omosome)?(name)?|seqnames?",
    "pos": r"pos(ition)?|bp|(chr|bp)pos(ition)?|basepairlocation",
    "start": r"(chrom)?start",
    "end": r"(chrom)?end|stop",
    "ref": r"ref|a0|a2|allele[02]|otherallele",
    "alt": r"alt|a1|allele1|effectallele",
    "cm": r"cm",
}
_MIN_POSITION_AGREEMENT = 0.5  # among rows matched by ID; below it, the table's positions are on another build
_MAX_LOADED_CELL_COUNT = 1 << 25  # per pass over a table


def _get_role(heading: str) -> str | None:
    name = normalize_column_name(heading)
    return next((role for role, pattern in _HEADING_PATTERNS.items() if re.fullmatch(pattern, name)), None)


def score_header(cells: list[str]) -> int:
    """Count the `cells` that are headings of variant columns."""
    return sum(_get_role(cell) is not None for cell in cells[:200])


def find_key_columns(table: Table) -> dict[str, int]:
    """Return the index of the first column of `table` for each role in _HEADING_PATTERNS that it has."""
    indices: dict[str, int] = {}
    for index, heading in enumerate(table.columns):
        if role := _get_role(heading):
            indices.setdefault(role, index)
    if not indices.keys() & {"id", "pos", "start"}:
        indices["id"] = 0
    return indices


@dataclass(frozen=True)
class TableMatch:
    """The pairs of a row of an annotation table and a variant of the cohort."""

    keys: pd.DataFrame  # each row's id, chrom and pos, with placeholders for absent columns
    row_indices: np.ndarray
    variant_indices: np.ndarray


def _read_keys(table: Table, key_columns: dict[str, int]) -> pd.DataFrame:
    table.load_columns(key_columns.values())
    keys = pd.DataFrame(
        {
            role: pd.array(table.read_text(index), "str")
            for role, index in key_columns.items()
            if role in ("id", "chrom", "ref", "alt")
        }
    )
    if {"chrom", "pos"} <= key_columns.keys():
        return keys.assign(pos=table.read_numbers(key_columns["pos"], is_integer=True), id=keys.get("id", ""))
    if "id" not in keys:
        raise InputError(f"{table.name} needs a column of variant IDs, or columns chr and pos.")
    return keys.assign(chrom="0", pos=0)


def _prefer_matching_alleles(match: TableMatch, index: VariantIndex) -> TableMatch:
    """Drop the pairs with other alleles, for each variant that also has a row with its own alleles."""
    if not {"ref", "alt"} <= set(match.keys):
        return match
    alt, ref, _ = index.encode_alleles(match.keys["alt"], match.keys["ref"])
    row_alleles = np.sort([alt[match.row_indices], ref[match.row_indices]], axis=0)
    variant_alleles = np.sort([index.alt[match.variant_indices], index.ref[match.variant_indices]], axis=0)
    has_same_alleles = (row_alleles == variant_alleles).all(axis=0)
    is_kept = has_same_alleles | ~np.isin(match.variant_indices, match.variant_indices[has_same_alleles])
    return TableMatch(match.keys, match.row_indices[is_kept], match.variant_indices[is_kept])


def match_table(table: Table, index: VariantIndex) -> TableMatch:
    """Match the rows of `table` to the variants of `index` by ID, and to the remaining variants by position."""
    keys = _read_keys(table, find_key_columns(table))
    loci = Loci(keys)
    row_indices, variant_indices = index.find_by_id(keys["id"], np.arange(len(keys)))
    is_comparable = loci.is_mapped[row_indices] & index.loci.is_mapped[variant_indices]
    has_same_position = (loci.pos[row_indices] == index.loci.pos[variant_indices])[is_comparable]
    if has_same_position.sum() >= _MIN_POSITION_AGREEMENT * len(has_same_position):
        locus_rows, locus_variants = index.find_by_locus(loci, np.flatnonzero(loci.is_mapped))
        is_new = ~np.isin(locus_variants, variant_indices)
        row_indices = np.concatenate([row_indices, locus_rows[is_new]])
        variant_indices = np.concatenate([variant_indices, locus_variants[is_new]])
    else:
        logger.info("%s: its positions differ from those of the genotypes, so it is matched by ID alone", table.name)
    return _prefer_matching_alleles(TableMatch(keys, row_indices, variant_indices), index)


def is_numeric_column(table: Table, column_index: int) -> bool:
    """Return whether at least half of the cells of a column that are not missing are numbers."""
    parsed = table.parse_column(column_index)
    return bool(parsed.is_unreadable.sum() <= np.isfinite(parsed.values).sum())


def _parse_value_column(table: Table, column_index: int) -> dict[str, np.ndarray]:
    """Return the numbers in a column, or an indicator for each category of a text column, by annotation name."""
    heading = table.columns[column_index]
    if is_numeric_column(table, column_index):
        return {heading: table.read_numbers(column_index)}
    cells = table.read_text(column_index)
    categories = pc.unique(cells.filter(~is_missing(cells))).to_pylist()
    if len(categories) > MAX_CATEGORY_COUNT:
        logger.info("%s: %s is text with %d distinct values, and is not used", table.name, heading, len(categories))
        return {}
    indicators = {category: pc.equal(cells, category).to_numpy(zero_copy_only=False) for category in categories}
    if {category.lower() for category in categories} <= {"true", "false", "yes", "no", "t", "f"}:
        is_true = [mask for category, mask in indicators.items() if category[0] in "tTyY"]
        return {heading: np.any([np.zeros(len(cells), bool), *is_true], axis=0)}
    return {f"{heading}={category}": mask for category, mask in indicators.items()}


def list_value_columns(table: Table) -> list[int]:
    """Return the indices of the columns of `table` that hold annotations."""
    key_indices = find_key_columns(table).values()
    return [
        index
        for index, heading in enumerate(table.columns)
        if heading and index not in key_indices and _get_role(heading) is None
    ]


def add_table_columns(columns: AnnotationColumns, table: Table, match: TableMatch, variant_count: int) -> None:
    """Add the annotations of `table` to `columns`. A variant with several values gets the maximum.

    A table without value columns is a list of variants, and gives one indicator named after the file.
    """

    def add_column(name: str, row_values: np.ndarray) -> None:
        column = columns.setdefault(name, np.full(variant_count, np.nan, np.float32))
        np.fmax.at(column, match.variant_indices, row_values[match.row_indices].astype(np.float32))

    value_indices = list_value_columns(table)
    if not value_indices:
        add_column(get_file_stem(table.name), np.ones(len(match.keys)))
    batch_length = max(1, _MAX_LOADED_CELL_COUNT // max(1, len(match.keys)))
    for batch in itertools.batched(value_indices, batch_length, strict=False):
        table.load_columns(batch)
        for column_index in batch:
            for name, row_values in _parse_value_column(table, column_index).items():
                add_column(name, row_values)
        table.unload_columns(batch)
