"""Read parts of a bgzipped VCF or a BCF through its .tbi or .csi index.

The index serves only as a list of offsets at which records start. Chromosomes and positions are read from the records
themselves, and the index is used only if its chromosomes cover the file exactly.
"""

import bisect
import functools
import gzip
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ooc.formats.genotypes.read_hints import VariantScope
from ooc.formats.genotypes.record_scan import Record, RecordSyntax
from ooc.formats.genotypes.vcf.bgzf import BgzfStream

_TBI_DEPTH = 5  # levels of bins below the root
_LOCUS_BYTES = 1024  # at the start of a record, which hold its chromosome and position


class IndexMismatchError(Exception):
    """Raised when an index does not describe its file."""


def find_index(path: str) -> Path | None:
    """Return the newest of `path`.tbi and `path`.csi, or None if neither exists."""
    candidates = [index_path for suffix in (".tbi", ".csi") if (index_path := Path(path + suffix)).is_file()]
    return max(candidates, key=lambda index_path: index_path.stat().st_mtime_ns, default=None)


def _parse_index(content: bytes) -> list[list[int]]:
    """Return, for each chromosome with records, ascending virtual offsets: of some records, then of its end."""
    is_csi = content.startswith(b"CSI\x01")
    if is_csi:
        depth, auxiliary_bytes = struct.unpack_from("<II", content, 8)
        (chromosome_count,) = struct.unpack_from("<I", content, 16 + auxiliary_bytes)
        offset = 20 + auxiliary_bytes
    elif content.startswith(b"TBI\x01"):
        depth = _TBI_DEPTH
        chromosome_count, name_bytes = struct.unpack_from("<I24xI", content, 4)
        offset = 36 + name_bytes
    else:
        raise IndexMismatchError("it is not a tabix or CSI index")
    metadata_bin = (8 ** (min(depth, 10) + 1) - 1) // 7 + 1
    bin_header = struct.Struct("<I8xI" if is_csi else "<II")
    offsets_by_chromosome = []
    for _ in range(chromosome_count):
        (bin_count,) = struct.unpack_from("<I", content, offset)
        offset += 4
        boundaries: set[int] = set()
        for _ in range(bin_count):
            bin_number, chunk_count = bin_header.unpack_from(content, offset)
            offset += bin_header.size
            if bin_number != metadata_bin:
                boundaries.update(struct.unpack_from(f"<{2 * chunk_count}Q", content, offset))
            offset += 16 * chunk_count
        if not is_csi:
            (window_count,) = struct.unpack_from("<I", content, offset)
            first_offset = min(boundaries, default=1 << 64)
            boundaries.update(
                start for start in struct.unpack_from(f"<{window_count}Q", content, offset + 4) if start > first_offset
            )
            offset += 4 + 8 * window_count
        if boundaries:
            offsets_by_chromosome.append(sorted(boundaries))
    return sorted(offsets_by_chromosome)


def _read_index(path: str, index_path: Path, stream: BgzfStream) -> list[list[int]]:
    """Return the result of `_parse_index`, if it covers `stream` from its current offset to its end without gaps."""
    if index_path.stat().st_mtime < int(Path(path).stat().st_mtime) - 1:
        raise IndexMismatchError("it is older than the file")
    try:
        offsets_by_chromosome = _parse_index(gzip.decompress(index_path.read_bytes()))
    except (struct.error, zlib.error) as error:
        raise IndexMismatchError(f"it is damaged ({error})") from error
    for offsets in offsets_by_chromosome:
        expected_start = stream.tell()
        stream.seek(offsets[0])
        if stream.tell() != expected_start:
            raise IndexMismatchError("its chromosomes do not cover the file")
        stream.seek(offsets[-1])
    if stream.read(1):
        raise IndexMismatchError("it ends before the file")
    return offsets_by_chromosome


def _iterate_chromosome(
    stream: BgzfStream, syntax: RecordSyntax, offsets: list[int], ranges: np.ndarray, chrom: str
) -> Iterator[Record]:
    """Yield the first record of `chrom`, those in `ranges`, and the others that are passed on the way to them.

    `offsets` is from `_parse_index`. `ranges` is int64 (k, 2): disjoint, ascending, 1-based and inclusive.
    """

    def parse_position(data: bytes) -> int:
        record_chrom, position = syntax.parse_locus(data)
        if record_chrom != chrom:
            raise IndexMismatchError(f"it places a record of {record_chrom} in {chrom}")
        return position

    @functools.cache
    def read_position(offset: int) -> int:
        stream.seek(offset)
        return parse_position(stream.read(_LOCUS_BYTES))

    starts, ends = ranges.T.tolist()
    stream.seek(offsets[-1])
    stop_offset = stream.tell()
    stream.seek(offsets[0])
    previous_position = 0
    while (offset := stream.tell()) < stop_offset:
        data = syntax.read_record(stream)
        position = parse_position(data)
        if position < previous_position:
            raise IndexMismatchError(f"the file is not sorted at {chrom}:{position}")
        previous_position = position
        yield Record(None, offset, data)
        range_index = bisect.bisect_left(ends, position)
        if range_index == len(ends):
            return
        if position < starts[range_index]:  # skip to the last listed record before the range
            next_offset = stream.tell()
            first_index = bisect.bisect_right(offsets, next_offset, hi=len(offsets) - 1)
            stop_index = bisect.bisect_left(offsets, starts[range_index], 0, len(offsets) - 1, key=read_position)
            stream.seek(offsets[stop_index - 1] if stop_index > first_index else next_offset)


def iterate_indexed_records(
    path: str, index_path: Path, stream: BgzfStream, syntax: RecordSyntax, scope: VariantScope
) -> Iterator[Record]:
    """Yield a superset of the records in `scope`, with the first of every chromosome. `stream` is after the header."""
    offsets_by_chromosome = _read_index(path, index_path, stream)
    names = []
    for offsets in offsets_by_chromosome:
        stream.seek(offsets[0])
        names.append(syntax.parse_locus(stream.read(_LOCUS_BYTES))[0])
    if len(set(names)) < len(names):
        raise IndexMismatchError("it lists a chromosome twice")
    for offsets, ranges, name in zip(offsets_by_chromosome, scope.find_ranges(names), names, strict=True):
        yield from _iterate_chromosome(stream, syntax, offsets, ranges, name)
