"""Parse the header of a BGEN file, and the variant header that starts each record."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import MAX_ALLELES, MAX_SAMPLES, MAX_VARIANTS, check_limit
from ooc.formats.genotypes.metadata import build_site_table
from ooc.kernels.encoding.bgen_blocks import update_hashes

UNCOMPRESSED, ZLIB, ZSTD = range(3)
_FILE_HEADER = struct.Struct("<IIII4s")  # offset of the first record less 4, header bytes, variants, samples, magic
_MIN_HEADER_BYTES = 20
_POSITION_AND_ALLELE_COUNT = struct.Struct("<IH")
_UINT16 = struct.Struct("<H")
_UINT32 = struct.Struct("<I")
_INITIAL_READ_BYTES = 256  # of a variant header, whose length is not known in advance
_PROBABILITY_BYTES_PER_SAMPLE = 6  # in layout 1


@dataclass(frozen=True)
class BgenHeader:
    """The header of the BGEN file `path`."""

    path: str
    file_bytes: int
    first_record_offset: int
    sample_block_offset: int | None  # None if the file has no sample IDs
    site_count: int
    sample_count: int
    compression: int
    layout: int

    def format_location(self, site_index: int) -> str:
        return f"{self.path}, variant {site_index + 1}"


class Site(NamedTuple):
    """The variant header of a record. The format has no REF, so the first allele is taken as REF."""

    chrom: str
    pos: int
    id: str
    ref: str
    alts: str  # joined by commas
    allele_count: int
    block_offset: int  # of the genotype block, after its length field, from the start of the record
    record_bytes: int


def read_header(path: str, file: BinaryIO) -> BgenHeader:
    """Read and validate the header of the open `file`. Raise EOFError if it is truncated."""
    file_bytes = os.fstat(file.fileno()).st_size
    if file_bytes < _MIN_HEADER_BYTES + 4:
        raise EOFError
    offset, header_bytes, site_count, sample_count, magic = _FILE_HEADER.unpack(file.read(_FILE_HEADER.size))
    if magic not in (b"bgen", bytes(4)) or not _MIN_HEADER_BYTES <= header_bytes <= offset:
        raise InputError(f"{path} is not a BGEN file: its header is invalid.")
    if offset + 4 > file_bytes:
        raise EOFError
    file.seek(header_bytes)
    (flags,) = _UINT32.unpack(file.read(4))
    compression = flags & 3
    layout = flags >> 2 & 15
    if layout not in (1, 2) or compression > ZSTD:
        raise InputError(
            f"{path} is not a BGEN file of version 1.1 to 1.3: layout {layout}, compression {compression}."
        )
    check_limit(path, site_count, MAX_VARIANTS, "variants")
    check_limit(path, sample_count, MAX_SAMPLES, "samples")
    sample_block_offset = header_bytes + 4 if flags >> 31 else None
    return BgenHeader(path, file_bytes, offset + 4, sample_block_offset, site_count, sample_count, compression, layout)


def read_sample_ids(header: BgenHeader, file: BinaryIO) -> list[str]:
    """Read the IDs in the sample block of the open `file`."""
    assert header.sample_block_offset is not None
    file.seek(header.sample_block_offset)
    data = file.read(header.first_record_offset - header.sample_block_offset)
    sample_ids: list[str] = []
    offset = 8  # after the block's length and sample count
    while len(sample_ids) < header.sample_count and offset + 2 <= len(data):
        start = offset + 2
        offset = start + _UINT16.unpack_from(data, offset)[0]
        sample_ids.append(data[start:offset].decode())
    if len(sample_ids) < header.sample_count or offset > len(data) or data[4:8] != _UINT32.pack(len(sample_ids)):
        raise InputError(f"{header.path} is damaged: it does not list IDs for its {header.sample_count} samples.")
    return sample_ids


def parse_site(header: BgenHeader, data: bytes) -> Site:
    """Parse the variant header at the start of `data`. Raise struct.error if `data` ends within it."""
    offset = 4 if header.layout == 1 else 0  # layout 1 repeats the sample count
    names = []
    for _ in range(3):
        start = offset + 2
        offset = start + _UINT16.unpack_from(data, offset)[0]
        names.append(data[start:offset])
    position, allele_count = _POSITION_AND_ALLELE_COUNT.unpack_from(data, offset)
    if header.layout == 1:
        allele_count = 2
    offset += 4 if header.layout == 1 else 6
    alleles = []
    for _ in range(allele_count):
        start = offset + 4
        offset = start + _UINT32.unpack_from(data, offset)[0]
        alleles.append(data[start:offset])
    (block_bytes,) = _UINT32.unpack_from(data, offset)
    if header.layout == 1 and header.compression == UNCOMPRESSED:
        block_bytes = _PROBABILITY_BYTES_PER_SAMPLE * header.sample_count
    else:
        offset += 4
    variant_id, rsid, chrom = names
    return Site(
        chrom.decode() or "0",
        position,
        ((variant_id or b".") if rsid in (b"", b".") else rsid).decode(),
        b"".join(alleles[:1]).decode(),
        b",".join(alleles[1:]).decode(),
        allele_count,
        offset,
        offset + block_bytes,
    )


def read_site(header: BgenHeader, descriptor: int, site_index: int, offset: int) -> Site:
    """Read and validate the variant header of record `site_index`, at byte `offset` of the open file `descriptor`."""
    byte_count = _INITIAL_READ_BYTES
    while True:
        data = os.pread(descriptor, byte_count, offset)
        try:
            site = parse_site(header, data)
            break
        except struct.error:
            if len(data) < byte_count:
                raise EOFError from None
            byte_count *= 16
            check_limit(header.format_location(site_index), byte_count // 16, 1 << 27, "bytes of IDs and alleles")
    if site.allele_count < 2 or "," in site.ref or site.alts.count(",") != site.allele_count - 2:
        raise InputError(
            f"{header.format_location(site_index)} lists fewer than two alleles, or has a comma within one."
        )
    if site.allele_count > MAX_ALLELES:
        check_limit(header.format_location(site_index), site.allele_count, MAX_ALLELES, "alleles")
    return site


def tabulate_sites(sites: Sequence[Site]) -> pa.Table:
    """Return the non-empty `sites` as a table from `build_site_table`."""
    chrom, pos, ids, ref, alts, *_ = zip(*sites, strict=True)
    return build_site_table(chrom, pos, ids, ref, alts)


def compute_site_checksums(site_table: pa.Table) -> np.ndarray:
    """Return a uint32 checksum of each row of `site_table`, which is from `build_site_table`."""
    checksums = site_table["pos"].to_numpy().astype(np.uint32)
    for name in ("chrom", "id", "ref", "alt"):
        strings = site_table[name].combine_chunks()
        _, offsets, characters = strings.buffers()
        string_offsets = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
        update_hashes(np.array(string_offsets), np.array(np.frombuffer(characters, np.uint8)), checksums)
    return checksums
