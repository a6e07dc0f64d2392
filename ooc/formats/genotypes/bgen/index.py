"""List the records of a BGEN file: from its .bgi index if that agrees with the file, or else by scanning."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.genotypes.bgen.records import BgenHeader, read_site, tabulate_sites
from ooc.formats.genotypes.metadata import build_site_table
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MAX_BUFFERED_SITES = 1 << 16  # held as Python objects before they become columns
_MAX_VERIFIED_SITES = 10_000
_ROWS_PER_QUERY = 1 << 22  # keeps a concatenated column below SQLite's limit of 1 GB
_TEXT_COLUMNS = ("chromosome", "rsid", "allele1", "allele2")
_INTEGER_COLUMNS = ("position", "number_of_alleles", "file_start_position", "size_in_bytes")


class RecordList(NamedTuple):
    """The records of a file, in order."""

    sites: pa.Table  # from `build_site_table`
    offsets: np.ndarray  # int64 (records + 1,): where each record starts, then where the last one ends


class _IndexMismatchError(Exception):
    """Raised when an index does not describe its BGEN file."""


def _scan_records(header: BgenHeader, descriptor: int) -> RecordList:
    """Read every variant header, skipping the genotype blocks."""
    tables = []
    offset_chunks = []
    offset = header.first_record_offset
    for start in range(0, header.site_count, _MAX_BUFFERED_SITES):
        sites = []
        offsets = []
        for site_index in range(start, min(start + _MAX_BUFFERED_SITES, header.site_count)):
            offsets.append(offset)
            sites.append(read_site(header, descriptor, site_index, offset))
            offset += sites[-1].record_bytes
        tables.append(tabulate_sites(sites))
        offset_chunks.append(np.array(offsets))
    if offset > header.file_bytes:
        raise EOFError
    if offset < header.file_bytes:
        raise InputError(f"{header.path} goes on after the {header.site_count} variants that its header declares.")
    if not tables:
        raise InputError(f"{header.path} has no variants.")
    return RecordList(pa.concat_tables(tables), np.concatenate([*offset_chunks, [offset]]))


def _query_variants(connection: sqlite3.Connection, row_count: int) -> pa.Table:
    """Return the table Variant of a .bgi. Each column is fetched as one string, which avoids an object per cell."""
    names = [*_TEXT_COLUMNS, *_INTEGER_COLUMNS]
    aggregates = ", ".join(f"CAST(group_concat(ifnull({name}, ''), char(10)) AS BLOB)" for name in names)
    sources = ["Variant"]
    if row_count > _ROWS_PER_QUERY:
        starts = range(0, row_count, _ROWS_PER_QUERY)
        sources = [f"(SELECT * FROM Variant LIMIT {_ROWS_PER_QUERY} OFFSET {start})" for start in starts]
    tables = []
    for source in sources:
        texts = connection.execute(f"SELECT {aggregates} FROM {source}").fetchone()
        columns = [pc.split_pattern(pa.array([text or b""], pa.large_string()), "\n").flatten() for text in texts]
        tables.append(pa.table(columns, names))
    schema = pa.schema([(name, pa.large_string() if name in _TEXT_COLUMNS else pa.int64()) for name in names])
    return pa.concat_tables(tables).cast(schema)


def _read_index(header: BgenHeader, descriptor: int, index_path: Path) -> RecordList:
    """Return the records that `index_path` lists, or raise _IndexMismatchError.

    They must tile the file exactly, and evenly spaced ones must equal the file's own variant headers.
    """
    if index_path.stat().st_mtime < int(Path(header.path).stat().st_mtime) - 1:
        raise _IndexMismatchError("it is older than the BGEN file")
    with closing(sqlite3.connect(f"{index_path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
        rows = _query_variants(connection, header.site_count)
    if not (np.diff(rows["file_start_position"].to_numpy()) > 0).all():
        rows = rows.sort_by("file_start_position")
    starts = rows["file_start_position"].to_numpy()
    offsets = np.append(header.first_record_offset, starts + rows["size_in_bytes"].to_numpy())
    if len(rows) != header.site_count or offsets[-1] != header.file_bytes or (offsets[:-1] != starts).any():
        raise _IndexMismatchError("its records do not match the BGEN file's in number or size")

    def read_sites(site_indices: np.ndarray) -> pa.Table:
        indexed_starts = zip(site_indices.tolist(), starts[site_indices].tolist(), strict=True)
        return tabulate_sites([read_site(header, descriptor, index, start) for index, start in indexed_starts])

    chrom = pc.if_else(pc.equal(rows["chromosome"], ""), "0", rows["chromosome"])
    columns = [chrom, rows["position"], rows["rsid"], rows["allele1"], rows["allele2"]]
    sites = build_site_table(*(column.combine_chunks() for column in columns))
    # The index has neither a third allele, nor the variant ID that replaces a missing rsID.
    lacks_rsid = pc.is_in(rows["rsid"], pa.array(["", "."], pa.large_string())).to_numpy()
    incomplete_indices = np.flatnonzero(lacks_rsid | (rows["number_of_alleles"].to_numpy() != 2))
    if len(incomplete_indices):
        row_indices = np.arange(len(sites))
        row_indices[incomplete_indices] = len(sites) + np.arange(len(incomplete_indices))
        chunks = np.split(incomplete_indices, range(_MAX_BUFFERED_SITES, len(incomplete_indices), _MAX_BUFFERED_SITES))
        sites = pa.concat_tables([sites, *map(read_sites, chunks)]).take(row_indices)
    verified_indices = np.linspace(0, len(sites) - 1, min(len(sites), _MAX_VERIFIED_SITES)).round().astype(np.int64)
    if not read_sites(verified_indices).equals(sites.take(verified_indices)):
        raise _IndexMismatchError("its variants differ from the BGEN file's")
    return RecordList(sites, offsets)


def list_records(header: BgenHeader, descriptor: int) -> RecordList:
    """Return the records of the file of `header`, which is open as `descriptor`."""
    candidates = (Path(f"{header.path}.bgi"), Path(header.path).with_suffix(".bgi"))
    if index_path := next((path for path in candidates if path.is_file()), None):
        try:
            return _read_index(header, descriptor, index_path)
        except (_IndexMismatchError, sqlite3.Error, pa.ArrowException, InputError, EOFError, ValueError) as error:
            logger.warning(f"{index_path} is not used, and the BGEN file is scanned instead: {error}")
    return _scan_records(header, descriptor)
