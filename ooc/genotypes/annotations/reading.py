"""Read the files of --annotations into one matrix."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.regions import REGION_SUFFIX, read_regions
from ooc.formats.text.table_reader import FrameTable, Table, TextTable, open_table
from ooc.genotypes.annotations.columns import AnnotationColumns, format_example_variant
from ooc.genotypes.annotations.region_columns import annotate_by_regions, look_up_region_values
from ooc.genotypes.annotations.variant_tables import (
    add_table_columns,
    find_key_columns,
    is_numeric_column,
    list_value_columns,
    match_table,
    score_header,
)
from ooc.genotypes.variants.index import Loci, VariantIndex
from ooc.options.groups import TableSource
from ooc.options.scoring import parse_tables
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_MIN_MATCHED_FRACTION = 0.02  # of the smaller of a table and the cohort; positions on another build match fewer


@dataclass(frozen=True)
class Annotations:
    """Annotations of a cohort's variants. No column is constant, and there may be no column."""

    names: tuple[str, ...]
    values: np.ndarray  # float32 (variants, annotations), finite, in the units of the files


def _open_source(source: Any) -> Table:
    """Open a file name or a pandas object as a table with a header, or as a headerless list or BED file."""
    if hasattr(source, "iloc"):
        frame = pd.DataFrame(source)
        has_labeled_rows = not score_header(list(map(str, frame.columns))) and frame.index.dtype.kind not in "iu"
        return FrameTable(frame.reset_index() if has_labeled_rows else frame, "annotations")
    table = open_table(source, score_header)
    if not table.has_header and len(table.columns) > 1 and not _is_headerless_bed(table):
        if table.parse_column(len(table.columns) - 1).is_unreadable[0]:
            table.use_first_row_as_header()
        else:
            raise InputError(f"{table.name} needs a header: id, or chr and pos, then the name of each annotation.")
    return table


def _is_headerless_bed(table: Table) -> bool:
    """Return whether `table` has no header, and ascending integers in its second and third columns."""
    if not isinstance(table, TextTable) or table.has_header or len(table.columns) < 3:
        return False
    bounds = zip(table.preview_cells(1), table.preview_cells(2), strict=False)
    return all(start.isdecimal() and end.isdecimal() and int(start) < int(end) for start, end in bounds)


def _annotate_by_region_table(table: Table, loci: Loci) -> AnnotationColumns | None:
    """Return the annotations of `table` if its rows are regions, or None if they are variants."""
    if _is_headerless_bed(table):
        return annotate_by_regions(read_regions(table.name), table.name, loci)
    columns = find_key_columns(table)
    if "pos" in columns or not {"chrom", "start", "end"} <= columns.keys():
        return None
    start, end = (np.nan_to_num(table.read_numbers(columns[role], is_integer=True)) for role in ("start", "end"))
    start = start - (start == end).any()  # a half-open region is never empty, so such a table is 1-based
    value_indices = list_value_columns(table)
    table.load_columns(value_indices)
    text_indices = [index for index in value_indices if not is_numeric_column(table, index)]
    name_index = columns.get("id", next(iter(text_indices), None))
    names = "" if name_index is None else pd.array(table.read_text(name_index), "str")
    chrom = pd.array(table.read_text(columns["chrom"]), "str")
    regions = pd.DataFrame({"chrom": chrom, "start": start, "end": end, "name": names})
    return annotate_by_regions(regions, table.name, loci) | {
        table.columns[index]: look_up_region_values(regions, table.read_numbers(index), loci)
        for index in value_indices
        if index not in text_indices
    }


def _annotate_by_tables(tables: Sequence[Table], index: VariantIndex) -> AnnotationColumns:
    """Return the annotations of `tables`, which have the same columns, as one file per chromosome does."""
    variant_count = len(index.variants)
    columns: AnnotationColumns = {}
    is_matched = np.zeros(variant_count, bool)
    row_count = 0
    for table in tables:
        match = match_table(table, index)
        if not len(match.keys):
            raise InputError(f"{table.name} lists no variants.")
        add_table_columns(columns, table, match, variant_count)
        table.unload_columns(table.loaded_indices)
        is_matched[match.variant_indices] = True
        row_count += len(match.keys)
    matched_count = int(is_matched.sum())
    names = ", ".join(table.name for table in tables)
    is_list = not list_value_columns(tables[0])
    if matched_count < (1 if is_list else _MIN_MATCHED_FRACTION * min(row_count, variant_count)):
        raise InputError(
            f"{names}: its {row_count:,} rows match only {matched_count:,} of the {variant_count:,} variants. It has "
            f"{format_example_variant(match.keys)}, and the genotypes have {format_example_variant(index.variants)}. "
            "It needs the same IDs, or 1-based positions on the same genome build."
        )
    logger.info("%s: lists %s of the %s variants", names, f"{matched_count:,}", f"{variant_count:,}")
    add_counts({"annotated_variants": matched_count})
    return columns


def _iterate_column_groups(sources: Sequence[Any], index: VariantIndex) -> Iterator[AnnotationColumns]:
    """Yield the annotations of each file of regions, and of each group of tables with the same columns."""
    table_groups: dict[tuple[str, ...], list[Table]] = {}
    for source in sources:
        if isinstance(source, str) and REGION_SUFFIX.search(source):
            path = os.path.expanduser(source)  # noqa: PTH111
            yield annotate_by_regions(read_regions(path), path, index.loci)
        elif (columns := _annotate_by_region_table(table := _open_source(source), index.loci)) is not None:
            yield columns
        else:
            headings = tuple(table.columns[column_index] for column_index in list_value_columns(table))
            table_groups.setdefault(headings or (table.name,), []).append(table)
    for tables in table_groups.values():
        yield _annotate_by_tables(tables, index)


def _fill_missing_values(column: np.ndarray) -> np.ndarray:
    """Replace NaN in `column` by 0 if its values are all 0 or 1, and otherwise by their mean."""
    known_values = column[~np.isnan(column)]
    is_indicator = np.isin(known_values, (0, 1)).all()
    return np.nan_to_num(column, nan=0.0 if is_indicator else float(known_values.mean(dtype=np.float64)))


def read_annotations(sources: TableSource | Sequence[TableSource], variants: pd.DataFrame) -> Annotations:
    """Read the file names or DataFrames `sources`, aligned to the rows of `variants` (chrom, pos, id, ref, alt).

    A variant without a value gets 0 in a 0/1 column, and the mean of the other variants in a numeric column.
    """
    columns: AnnotationColumns = {}
    tables = parse_tables(sources)
    for column_group in _iterate_column_groups(tables, VariantIndex(variants)) if tables else ():
        for name, raw_column in column_group.items():
            column = _fill_missing_values(raw_column)
            if column.min() == column.max():
                logger.info("The annotation %s is %g for every variant, and is not used", name, column[0])
                continue
            candidate_names = (name, *(f"{name}.{number}" for number in range(2, len(columns) + 2)))
            columns[next(candidate for candidate in candidate_names if candidate not in columns)] = column
    values = np.column_stack(list(columns.values())) if columns else np.empty((len(variants), 0), np.float32)
    return Annotations(tuple(columns), values)
