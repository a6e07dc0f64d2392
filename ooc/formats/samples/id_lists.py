"""Lists of samples or variants, as for --keep and --extract, read as masks over a cohort."""

import logging
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import IdColumns, find_indices, join_rows, normalize_column_name, open_sample_table
from ooc.formats.text.cells import is_missing, to_trimmed_strings
from ooc.formats.text.table_reader import FrameTable, Table, TextTable, open_table
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_VARIANT_ID_NAMES = ("id", "snp", "rsid", "variantid", "snpid", "markername", "marker", "variant")
_SEPARATORS = re.compile(r'[\s,;|"#]+')


def _is_empty_file(source: object) -> bool:
    """Return whether `source` is a file with only whitespace, as pipelines write for an empty exclusion list."""
    if isinstance(source, str | Path) and (path := Path(os.path.expanduser(source))).is_file():  # noqa: PTH111
        return path.stat().st_size < 1024 and not path.read_bytes().strip()
    return False


def _log_list_counts(name: str, item_type: str, mask: np.ndarray, unknown_count: int) -> None:
    logger.log(
        logging.INFO if mask.any() else logging.WARNING,
        f"{name} lists {mask.sum():,} of the {len(mask):,} {item_type}, and {unknown_count:,} that the genotypes lack",
    )
    add_counts({f"{Path(name).name}.listed": int(mask.sum()), f"{Path(name).name}.unknown": unknown_count})


def read_sample_list(source: str | Path | pd.DataFrame, samples: pd.DataFrame, *, strict: bool = False) -> np.ndarray:
    """Return a mask of the `samples` that the list names. It may name none.

    With `strict`, raise InputError if the list seems to name a sample that is not in the mask.
    """
    mask = np.zeros(len(samples), bool)
    if _is_empty_file(source):
        _log_list_counts(str(source), "samples", mask, 0)
        return mask
    table, ids = open_sample_table(source, samples, has_values=False)
    sample_indices = join_rows(table, ids, samples, allow_no_match=True, strict=strict)
    mask[sample_indices[sample_indices >= 0]] = True
    if strict and isinstance(table, TextTable):
        _check_unread_ids(table, ids, samples, mask)
    _log_list_counts(table.name, "samples", mask, int((sample_indices < 0).sum()))
    return mask


def read_removal_list(source: str | Path | pd.DataFrame, samples: pd.DataFrame) -> np.ndarray:
    """Return a mask of the `samples` to remove. Such lists record withdrawn consent, so a near match is an error."""
    return read_sample_list(source, samples, strict=True)


def _check_unread_ids(table: TextTable, ids: IdColumns, samples: pd.DataFrame, is_listed: np.ndarray) -> None:
    """Raise InputError if a sample outside the mask `is_listed` is named outside the list's ID columns.

    That happens when a line holds several IDs or an ID and a note, or when lines have unequal numbers of cells.
    """
    sample_iids = to_trimmed_strings(samples["IID"])
    all_iids = set(sample_iids.to_pylist())
    unlisted_iids = set(sample_iids.filter(~is_listed).to_pylist()) - set(sample_iids.filter(is_listed).to_pylist())
    unread_cells = []
    unmatched_cells = [cell for cell in table.read_text(ids.iid_index).to_pylist() if cell not in all_iids]
    compound_cells = [cell for cell in unmatched_cells if _SEPARATORS.search(cell)]
    for text in (*table.dialect.title_lines, *compound_cells):
        cells = _SEPARATORS.split(text.strip())
        if compound_cells and cells[0] in all_iids:  # an ID followed by a note
            unread_cells.append(cells[0])
        # A number in a sentence, as in "Withdrawn by 1 May", is not an ID.
        unread_cells += [cell for cell in cells if not cell.isdecimal() or len(cells) <= 2 or set(cells) <= all_iids]
    is_pedigree = ".fam" in Path(table.name).suffixes or (len(table.columns) == 6 and len(table.line_numbers) > 1)
    if not table.has_header and not is_pedigree:
        table.load_columns(range(len(table.columns)))
        # A family may be named after a member. Beside a few rows of IDs, integers can be ages or codes.
        fids = set(samples["FID"]) if len(table.columns) == 2 or len(table.line_numbers) > 1 else set()
        is_one_line = len(table.line_numbers) == 1 and all(cell in all_iids for cell in table.dialect.preview_rows[0])
        for index in range(len(table.columns)):
            cells = table.read_text(index).to_pylist()
            if is_one_line and len(table.columns) > 2:
                unread_cells += cells
            elif index != ids.iid_index:
                unread_cells += [cell for cell in cells if not cell.isdecimal() and cell not in fids]
    if unread_id := next((cell for cell in unread_cells if cell in unlisted_iids), None):
        raise InputError(
            f"{table.name} names the sample {unread_id!r} outside its column of IDs, so it would stay in the analysis. "
            "Write one sample a line, either all as IID or all as FID IID, under that header."
        )


def _format_locus_ids(variants: pd.DataFrame) -> pd.Series:
    return variants["chrom"].astype(str).str.cat(variants[["pos", "ref", "alt"]].astype(str), sep=":")


def get_unique_variant_ids(variants: pd.DataFrame) -> pd.Series:
    """Return the ID of each of `variants`, or CHROM:POS:REF:ALT where the ID is missing or duplicated."""
    is_unusable = variants["id"].duplicated(keep=False) | is_missing(to_trimmed_strings(variants["id"]))
    return variants["id"].mask(is_unusable, _format_locus_ids(variants[is_unusable]))


def _score_variant_header(cells: list[str]) -> int:
    return sum(normalize_column_name(cell) in _VARIANT_ID_NAMES for cell in cells[:1000])


def read_variant_list(source: str | Path | pd.DataFrame, variants: pd.DataFrame) -> np.ndarray:
    """Return the mask of `variants` that `source` lists, by ID or as CHROM:POS:REF:ALT. The ID "." matches nothing."""
    if _is_empty_file(source):
        mask = np.zeros(len(variants), bool)
        _log_list_counts(str(source), "variants", mask, 0)
        return mask
    table: Table
    if isinstance(source, pd.DataFrame | pd.Series):
        table = FrameTable(pd.DataFrame(source), "the list of variants")
    else:
        table = open_table(source, _score_variant_header)
    genotype_ids = to_trimmed_strings(variants["id"])
    listed_ids = _read_listed_ids(table, genotype_ids)
    mask = find_indices(genotype_ids, listed_ids) >= 0
    unmatched_ids = listed_ids.filter(find_indices(listed_ids, genotype_ids) < 0)
    if pc.any(pc.match_substring(unmatched_ids, ":")).as_py():
        locus_ids = to_trimmed_strings(_format_locus_ids(variants))
        mask |= find_indices(locus_ids, unmatched_ids) >= 0
        unmatched_ids = unmatched_ids.filter(find_indices(unmatched_ids, locus_ids) < 0)
    _log_list_counts(table.name, "variants", mask, len(unmatched_ids))
    return mask


def _read_listed_ids(table: Table, genotype_ids: pa.Array) -> pa.Array:
    """Return the distinct variant IDs in `table`. Matches with `genotype_ids` identify the ID columns."""
    names = [normalize_column_name(column) for column in table.columns]
    # Without a header, any column may hold IDs, as in PLINK. Columns with few matches, such as positions, are dropped.
    column_indices = [names.index(name) for name in _VARIANT_ID_NAMES if name in names] or range(len(names))
    table.load_columns(column_indices)
    columns = [table.read_text(index) for index in column_indices]
    if len(columns) > 1 and len(columns[0]) > 1:
        match_counts = np.array([(find_indices(pc.unique(column), genotype_ids) >= 0).sum() for column in columns])
        is_id_column = 2 * match_counts >= match_counts.max()
        columns = [columns[index] for index in np.flatnonzero(is_id_column)]
    if isinstance(table, TextTable) and table.dialect.header is None:
        # If lines have unequal numbers of IDs, a line may have been parsed as a title or as a single cell.
        columns.append(pa.array(table.dialect.title_lines, columns[0].type))
        columns = [pc.ascii_split_whitespace(column).flatten() for column in columns]
    listed_ids = pc.unique(pa.chunked_array(columns))
    return listed_ids.filter(~is_missing(listed_ids))
