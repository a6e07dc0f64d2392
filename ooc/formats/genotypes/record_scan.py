"""Read VCF and BCF by record: one scan lists the sites and their offsets, and readers then seek to those they need."""

import array
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ooc.formats.genotypes.genotype_file import MAX_ALLELES, MAX_VARIANTS, check_limit
from ooc.formats.genotypes.genotype_rows import list_extra_alts, locate_variants, stack_rows
from ooc.formats.genotypes.imputation_quality import extract_quality_text
from ooc.formats.genotypes.metadata import build_site_table, build_variant_table, parse_positions
from ooc.formats.genotypes.vcf.bgzf import ByteStream, open_stream
from ooc.formats.genotypes.vcf.reference_blocks import parse_info_ends
from ooc.formats.read_errors import translate_read_errors

_MAX_BUFFERED_RECORDS = 1 << 16  # held as Python objects before they become columns


class Record(NamedTuple):
    """The undecoded bytes of one site."""

    number: int | None  # 1-based, for messages; None if it was reached through an index
    offset: int  # in its `ByteStream`
    data: bytes


@dataclass(frozen=True)
class RecordSyntax:
    """How the records of the file `path` are delimited and named."""

    path: str
    unit: str  # names a record in messages: "line" or "variant"
    read_record: Callable[[ByteStream], bytes]  # returns b"" at the end of the file
    parse_locus: Callable[[bytes], tuple[str, int]]  # the chromosome and position, from the start of a record

    def format_location(self, record: Record) -> str:
        if record.number is None:
            return "{}, at {}:{}".format(self.path, *self.parse_locus(record.data))
        return f"{self.path}, {self.unit} {record.number}"


class _Cursor:
    """An open stream, and the last record read from it: the ALTs of one site may span two reads."""

    def __init__(self, path: str) -> None:
        self._exit_stack = ExitStack()
        self._stream = self._exit_stack.enter_context(open_stream(path))
        self._data = b""
        self.offset = -1

    def read_record(self, syntax: RecordSyntax, offset: int) -> bytes:
        if offset != self.offset:
            if self._stream.tell() != offset:
                self._stream.seek(offset)
            self._data = syntax.read_record(self._stream)
            self.offset = offset
        if not self._data:
            raise EOFError
        return self._data

    def close(self) -> None:
        self._exit_stack.close()


class _CursorPool:
    """Idle cursors, which outlast a pass because seeking in ordinary gzip reads from the start. It pickles as empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cursors: list[_Cursor] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _CursorPool, ()

    def acquire(self, path: str, offset: int) -> _Cursor:
        """Return the idle cursor that is closest before `offset`, or else a new one in place of an idle one."""
        with self._lock:
            self._cursors.sort(key=lambda cursor: (cursor.offset <= offset, cursor.offset))
            if self._cursors:
                cursor = self._cursors.pop()
                if cursor.offset <= offset:
                    return cursor
                cursor.close()
        return _Cursor(path)

    def release(self, cursor: _Cursor) -> None:
        with self._lock:
            self._cursors.append(cursor)


@dataclass(frozen=True)
class RecordReader:
    """A `RowReader` that reads only the records of the requested variants."""

    syntax: RecordSyntax
    decode_records: Callable[[Iterator[Record]], Iterator[np.ndarray]]  # yields uint16 (ALTs, samples) for each
    sample_count: int
    record_offsets: np.ndarray  # of each site
    record_numbers: np.ndarray  # of each site, or 0 if unknown
    extra_alt_indices: np.ndarray  # the variants that are a second or later ALT of their site
    cursors: _CursorPool = field(default_factory=_CursorPool)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return self.read_variants(np.arange(start, stop))

    def read_variants(self, variant_indices: np.ndarray) -> np.ndarray:
        """Read the rows of the ascending `variant_indices`."""
        site_indices, alt_indices = locate_variants(variant_indices, self.extra_alt_indices)
        unique_sites, first_rows = np.unique(site_indices, return_index=True)
        offsets = self.record_offsets[unique_sites].tolist()
        with translate_read_errors(self.syntax.path):
            cursor = self.cursors.acquire(self.syntax.path, offsets[0])
            records = (
                Record(number or None, offset, cursor.read_record(self.syntax, offset))
                for number, offset in zip(self.record_numbers[unique_sites].tolist(), offsets, strict=True)
            )
            site_dosages = zip(self.decode_records(records), np.split(alt_indices, first_rows[1:]), strict=True)
            chunks = (dosages if len(dosages) == len(alts) else dosages[alts] for dosages, alts in site_dosages)
            rows = stack_rows(chunks, len(variant_indices), self.sample_count)
        if offsets[-1] == self.record_offsets[-1]:
            cursor.close()
        else:
            self.cursors.release(cursor)  # not after an error, which leaves it invalid
        return rows


class RecordScan:
    """Collects the sites of a file in order."""

    def __init__(self, syntax: RecordSyntax) -> None:
        self._syntax = syntax
        self._tables: list[pa.Table] = []
        self._sites: list[tuple[Any, ...]] = []
        self._record_offsets = array.array("q")
        self._record_numbers = array.array("q")

    def add_site(self, record: Record, chrom: str, pos: str, variant_id: str, ref: str, alts: str, info: str) -> None:
        """Append the site of `record`. `info` may be empty unless it has a quality, or the end of a reference block."""
        if len(alts) >= MAX_ALLELES - 1:
            check_limit(self._syntax.format_location(record), alts.count(",") + 2, MAX_ALLELES, "alleles")
        self._sites.append((chrom, pos, variant_id, ref, alts, info))
        self._record_offsets.append(record.offset)
        self._record_numbers.append(record.number or 0)
        if len(self._sites) >= _MAX_BUFFERED_RECORDS:
            self._flush_sites()

    def _flush_sites(self) -> None:
        """Convert the buffered sites into an Arrow table."""
        if self._sites:
            columns = list(zip(*self._sites, strict=True))
            chrom, pos, ids, ref, alts, info = (pa.array(column, pa.large_string()) for column in columns)
            numbers = self._record_numbers[-len(self._sites) :]
            positions = parse_positions(pos, lambda index: self._syntax.format_location(Record(numbers[index], 0, b"")))
            ends = quality = None
            if any(columns[-1]):
                ends = parse_info_ends(info)
                quality = extract_quality_text(info)
            self._tables.append(build_site_table(chrom, positions, ids, ref, alts, ends, quality))
            self._sites = []
        check_limit(self._syntax.path, sum(map(len, self._tables)), MAX_VARIANTS, "variants")

    def build_variants(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the variants, and the number of ALT alleles at each site."""
        self._flush_sites()
        return build_variant_table(self._syntax.path, self._tables)

    def build_reader(
        self,
        decode_records: Callable[[Iterator[Record]], Iterator[np.ndarray]],
        sample_count: int,
        alt_counts: np.ndarray,
    ) -> RecordReader:
        """Return the reader of the scanned records, given the `alt_counts` from `build_variants`."""
        offsets = np.array(self._record_offsets)
        numbers = np.array(self._record_numbers)
        return RecordReader(self._syntax, decode_records, sample_count, offsets, numbers, list_extra_alts(alt_counts))
