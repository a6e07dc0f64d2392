"""Read BCF, the binary form of VCF.

htslib cannot start at an offset through cyvcf2, so the requested records reach it in a temporary file.
"""

import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, MAX_RECORD_BYTES, GenotypeFile, check_limit
from ooc.formats.genotypes.imputation_quality import QUALITY_KEYS
from ooc.formats.genotypes.metadata import build_sample_table
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.formats.genotypes.record_scan import Record, RecordScan, RecordSyntax
from ooc.formats.genotypes.vcf import bcf_encoding, htslib, text
from ooc.formats.genotypes.vcf.bgzf import ByteStream, open_stream
from ooc.formats.genotypes.vcf.polyploid import resolve_ploidy
from ooc.formats.genotypes.vcf.reference_blocks import BLOCK_ALTS
from ooc.formats.genotypes.vcf.scanning import finish_file, scan_file
from ooc.formats.genotypes.vcf.sites import (
    RecordDecoder,
    lacks_ploidy,
    log_dosage_field,
    read_gt_alleles,
    select_dosage_field,
)
from ooc.formats.read_errors import translate_read_errors
from ooc.kernels.encoding.vcf_records import ABSENT_ALLELE

_FILE_PREFIX = struct.Struct("<5xI")  # after the magic, the length of the header's text
_RECORD_LENGTHS = struct.Struct("<II")  # of the site and of the genotypes, which follow
_LOCUS = struct.Struct("<8xii")  # the chromosome's index and the 0-based position
_MAX_CHUNK_BYTES = 1 << 26
_MAX_CHUNK_RECORDS = 1 << 16


def _read_record(path: str, stream: ByteStream) -> bytes:
    lengths = stream.read(_RECORD_LENGTHS.size)
    if not lengths:
        return b""
    if len(lengths) == _RECORD_LENGTHS.size:
        byte_count = sum(_RECORD_LENGTHS.unpack(lengths))
        check_limit(f"{path} is damaged or has an oversized record", byte_count, MAX_RECORD_BYTES, "bytes")
        if len(body := stream.read(byte_count)) == byte_count:
            return lengths + body
    raise InputError(f"{path}: its last variant is damaged or cut short.")


def _parse_locus(chromosome_names: Mapping[int, str], data: bytes) -> tuple[str, int]:
    chromosome_index, position = _LOCUS.unpack_from(data)
    return chromosome_names[chromosome_index], position + 1


def _parse_records(syntax: RecordSyntax, header: bytes, records: Iterator[Record]) -> Iterator[tuple[Record, Any]]:
    """Yield each of `records`, with only the start of its data, and its cyvcf2 object. `header` starts the file."""
    while True:
        with tempfile.NamedTemporaryFile(suffix=".bcf") as chunk_file:
            chunk_file.write(header)
            chunk: list[Record] = []
            for record in records:
                chunk_file.write(record.data)
                chunk.append(record._replace(data=record.data[: _LOCUS.size]))
                if chunk_file.tell() > _MAX_CHUNK_BYTES or len(chunk) == _MAX_CHUNK_RECORDS:
                    break
            if not chunk:
                return
            chunk_file.flush()
            format_error = partial(_format_damage_error, syntax, chunk)
            parsed_records = htslib.iterate_records(htslib.open_records(chunk_file.name), format_error)
            yield from zip(chunk, parsed_records, strict=True)


def _format_damage_error(syntax: RecordSyntax, records: list[Record], index: int) -> str:
    return f"{syntax.format_location(records[index])} is damaged or cut short."


def _decode_records(
    syntax: RecordSyntax, header: bytes, decoder: RecordDecoder, records: Iterator[Record]
) -> Iterator[np.ndarray]:
    for record, parsed in _parse_records(syntax, header, records):
        yield decoder.decode_record(syntax.format_location(record), parsed, parsed.CHROM)


def _format_info(parsed: Any, keys: list[str]) -> str:
    """Return the INFO text of the cyvcf2 record `parsed`, restricted to `keys`."""
    values = {key: value for key in keys if (value := parsed.INFO.get(key)) is not None}
    return ";".join(
        f"{key}={','.join(map(str, value)) if isinstance(value, tuple) else value}" for key, value in values.items()
    )


def _build_file(
    syntax: RecordSyntax,
    header: bytes,
    parsed_header: Any,
    hints: ReadHints,
    records: Iterator[Record],
    is_partial: bool,
) -> GenotypeFile:
    """Return the file of `records`, after validating their encoding. `parsed_header` is `header` in cyvcf2."""
    path = syntax.path
    samples = build_sample_table(path, parsed_header.samples)
    format_ids = htslib.parse_format_ids(parsed_header.raw_header)
    decoder = RecordDecoder(len(samples), select_dosage_field(format_ids))
    checker = bcf_encoding.EncodingChecker(parsed_header, ["GT", *decoder.numeric_fields])
    block_checker = bcf_encoding.EncodingChecker(
        parsed_header, replace(decoder, has_reference_blocks=True).numeric_fields
    )
    quality_keys = [key for key in bcf_encoding.list_header_ids(parsed_header, "INFO").values() if key in QUALITY_KEYS]
    first_records: dict[bytes, Record] = {}  # by chromosome
    invalid_block_records: list[Record] = []  # the first record that would be invalid in a gVCF

    def iterate_sites() -> Iterator[Record]:
        for record in records:
            checker.check_record(syntax, record)
            if not invalid_block_records and not block_checker.is_valid(record.data):
                invalid_block_records.append(record)
            first_records.setdefault(record.data[8:12], record)
            yield record._replace(data=bcf_encoding.remove_genotypes(record.data))

    scan = RecordScan(syntax)
    for record, parsed in _parse_records(syntax, header, iterate_sites()):
        alts = ",".join(parsed.ALT)
        info = _format_info(parsed, [*quality_keys, "END"] if alts in BLOCK_ALTS else quality_keys)
        scan.add_site(record, parsed.CHROM, str(parsed.POS), parsed.ID or ".", parsed.REF, alts, info)
    variants, alt_counts = scan.build_variants()
    if "end" in variants and invalid_block_records:
        block_checker.check_record(syntax, invalid_block_records[0])

    parsed_records = list(_parse_records(syntax, header, iter(first_records.values())))
    first_record, first_parsed = parsed_records[0]
    alleles = read_gt_alleles(syntax.format_location(first_record), first_parsed)
    allele_counts = np.empty(0, np.int64) if alleles is None else (alleles != ABSENT_ALLELE).sum(axis=1)
    ploidy = resolve_ploidy(path, allele_counts, hints.ploidy, decoder.dosage_field in format_ids)
    decoder = replace(decoder, has_reference_blocks="end" in variants, ploidy=ploidy)
    reader = scan.build_reader(partial(_decode_records, syntax, header, decoder), len(samples), alt_counts)
    chroms_without_gt = [
        parsed.CHROM
        for _, parsed in parsed_records
        if ploidy == DIPLOID and lacks_ploidy(parsed.FORMAT, decoder.dosage_field)
    ]
    file = finish_file(GenotypeFile(samples, variants, (path,), reader, ploidy), chroms_without_gt, is_partial)
    log_dosage_field(path, format_ids)
    return file


def open_file(path: str, *, hints: ReadHints = NO_HINTS) -> GenotypeFile:
    """Open the BCF file `path`, scanning its records for the variant table and for invalid encodings."""
    with translate_read_errors(path):
        htslib.check_eof_marker(path)
        if not bcf_encoding.is_bcf(path):
            return text.open_file(path, hints=hints)  # older bcftools writes text, whatever the name of its output
    with translate_read_errors(path), closing(htslib.open_records(path)) as parsed_header, open_stream(path) as stream:
        header = stream.read(_FILE_PREFIX.size)
        header += stream.read(_FILE_PREFIX.unpack(header)[0])
        parse_locus = partial(_parse_locus, bcf_encoding.list_header_ids(parsed_header, "CONTIG"))
        syntax = RecordSyntax(path, "variant", partial(_read_record, path), parse_locus)
        return scan_file(
            path, stream, syntax, 1, hints.scope, partial(_build_file, syntax, header, parsed_header, hints)
        )
