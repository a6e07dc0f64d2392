"""Read VCF text, plain or compressed.

htslib cannot skip a line without parsing every sample in it. This module therefore skips lines itself, and passes
the requested ones to htslib in a temporary file.
"""

import re
import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, MAX_RECORD_BYTES, GenotypeFile, check_limit
from ooc.formats.genotypes.imputation_quality import QUALITY_KEYS
from ooc.formats.genotypes.metadata import build_sample_table
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.formats.genotypes.record_scan import Record, RecordScan, RecordSyntax
from ooc.formats.genotypes.vcf import htslib
from ooc.formats.genotypes.vcf.bgzf import ByteStream, open_stream
from ooc.formats.genotypes.vcf.polyploid import count_text_alleles, resolve_ploidy
from ooc.formats.genotypes.vcf.reference_blocks import BLOCK_ALTS
from ooc.formats.genotypes.vcf.scanning import finish_file, scan_file
from ooc.formats.genotypes.vcf.sites import RecordDecoder, lacks_ploidy, log_dosage_field, select_dosage_field
from ooc.formats.genotypes.vcf.text_checks import is_last_cell_truncated, normalize_cells
from ooc.formats.read_errors import translate_read_errors

_FIXED_COLUMNS = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
_MAX_CHECKED_LINES = 32  # each the first of a chromosome
_MAX_CHUNK_BYTES = 1 << 26
_QUALITY_KEY = re.compile("|".join(f"{key}=" for key in QUALITY_KEYS).encode())
_PREFIX_BYTES = 512  # splitting copies the rest of a line, so the site columns are first sought in this prefix


def _read_line(stream: ByteStream) -> bytes:
    return stream.readline(MAX_RECORD_BYTES + 1)


def _parse_locus(line: bytes) -> tuple[str, int]:
    chrom, position, _ = line[:_PREFIX_BYTES].split(b"\t", 2)
    return chrom.decode(), int(position)


def _read_header(path: str, stream: ByteStream) -> tuple[list[str], set[str], int]:
    """Consume the header from `stream`. Return the sample names, the declared FORMAT IDs and the number of lines."""
    format_ids: set[str] = set()
    for line_number, line in enumerate(iter(partial(_read_line, stream), b""), 1):
        check_limit(f"{path}, line {line_number}", len(line), MAX_RECORD_BYTES, "bytes")
        if line in (b"\n", b"\r\n"):
            continue
        if line.startswith(b"BCF"):
            raise InputError(f"{path} is a BCF file. Give it a name that ends in .bcf.")
        text = line.decode("utf-8-sig", "strict" if b"#CHROM" in line[:9] else "replace")
        if text.startswith("#CHROM"):
            names = text.rstrip("\t\r\n").split("\t")
            if names[:8] != _FIXED_COLUMNS[:8] or names[8:9] not in ([], _FIXED_COLUMNS[8:]):
                columns = " ".join(_FIXED_COLUMNS)
                raise InputError(f"{path}: the header must have the tab-separated columns {columns}, then samples.")
            return names[len(_FIXED_COLUMNS) :], format_ids, line_number
        if not text.startswith("#"):
            raise InputError(f"{path} is not a VCF file: line {line_number} comes before any #CHROM header.")
        format_ids |= htslib.parse_format_ids(text)
    raise InputError(f"{path} is empty or truncated: it has no #CHROM header.")


def _build_chunk_header(decoder: RecordDecoder) -> bytes:
    """Return a VCF header that declares only the fields `decoder` reads. htslib skips the others as text, faster."""
    lines = [
        "##fileformat=VCFv4.2",
        "##contig=<ID=1>",  # on an undeclared contig, cyvcf2 returns a record that failed to parse
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="">',
        *(f'##FORMAT=<ID={name},Number=.,Type=Float,Description="">' for name in decoder.numeric_fields),
        "\t".join([*_FIXED_COLUMNS, *map(str, range(decoder.sample_count))]),
    ]
    return ("\n".join(lines) + "\n").encode()


def _decode_records(syntax: RecordSyntax, decoder: RecordDecoder, lines: Iterator[Record]) -> Iterator[np.ndarray]:
    """Yield the uint16 dosages (ALTs, samples) of each of `lines`, parsed in chunks of about _MAX_CHUNK_BYTES."""
    header = _build_chunk_header(decoder)
    cause = f"a GT is not a call such as 0/1, or a {decoder.dosage_field} is not a number"
    while True:
        with tempfile.NamedTemporaryFile(suffix=".vcf") as chunk_file:
            chunk_file.write(header)
            locations: list[str] = []
            chroms = []
            for line in lines:
                locations.append(syntax.format_location(line))
                chrom, _, _, _, alts, _, _, _, cells = line.data.split(b"\t", 8)
                chroms.append(chrom.decode())
                cells = normalize_cells(locations[-1], cells.rstrip(b"\t\r\n"), decoder.sample_count)
                # The site columns are placeholders, so that only the genotypes can cause a parse error.
                chunk_file.writelines([b"1\t1\t.\tN\t%b\t.\t.\t.\t" % alts, cells, b"\n"])
                if chunk_file.tell() > _MAX_CHUNK_BYTES:
                    break
            if not locations:
                return
            chunk_file.flush()
            error_messages = [f"{location}: {cause}." for location in locations]
            records = htslib.iterate_records(htslib.open_records(chunk_file.name), error_messages.__getitem__)
            for location, record, chrom_name in zip(locations, records, chroms, strict=True):
                yield decoder.decode_record(location, record, chrom_name)


def _split_site_columns(syntax: RecordSyntax, line: Record) -> list[bytes]:
    """Return the columns of `line` up to FORMAT."""
    if len(line.data) > MAX_RECORD_BYTES:
        check_limit(syntax.format_location(line), len(line.data), MAX_RECORD_BYTES, "bytes")
    columns = line.data[:_PREFIX_BYTES].split(b"\t", 9)
    if len(columns) < 10:
        columns = line.data.split(b"\t", 9)
    if line.data.startswith(b"#") or len(columns) < 10:
        raise InputError(
            f"{syntax.format_location(line)} is not a record of tab-separated columns. "
            "The file may be truncated, or several files joined with their headers."
        )
    return columns[:9]


def _build_file(
    syntax: RecordSyntax,
    samples: pd.DataFrame,
    format_ids: set[str],
    hints: ReadHints,
    lines: Iterator[Record],
    is_partial: bool,
) -> GenotypeFile:
    """Return the file of `lines`, after checking that the last is complete."""
    path = syntax.path
    scan = RecordScan(syntax)
    first_formats: dict[str, bytes] = {}  # the FORMAT of each chromosome's first record
    checked_lines: list[Record] = []  # decoded now, so that a malformed file is refused whichever variants are used
    last_line = previous_line = None
    for line in lines:
        columns = _split_site_columns(syntax, line)
        chrom, pos, variant_id, ref, alts = map(bytes.decode, columns[:5])
        needs_info = alts in BLOCK_ALTS or _QUALITY_KEY.search(columns[7])
        scan.add_site(
            line, chrom, pos, variant_id, ref, alts, columns[7].decode(errors="replace") if needs_info else ""
        )
        if chrom not in first_formats and len(checked_lines) < _MAX_CHECKED_LINES:
            checked_lines.append(line)
        first_formats.setdefault(chrom, columns[8])
        previous_line = last_line
        last_line = line
    variants, alt_counts = scan.build_variants()
    assert last_line is not None  # build_variants raises for a file without variants
    if is_last_cell_truncated(last_line.data, previous_line.data if previous_line else None):
        raise InputError(
            f"{syntax.format_location(last_line)} is truncated within its last cell. Copy or download the file again."
        )
    dosage_field = select_dosage_field(format_ids)
    allele_counts = np.concatenate([count_text_alleles(checked_lines[0].data), count_text_alleles(last_line.data)])
    has_dosages = dosage_field in format_ids or not len(allele_counts)
    ploidy = resolve_ploidy(path, allele_counts, hints.ploidy, has_dosages)
    decode_records = partial(
        _decode_records, syntax, RecordDecoder(len(samples), dosage_field, "end" in variants, ploidy)
    )
    list(decode_records(iter([*checked_lines, last_line])))  # also raises if the last line is truncated
    reader = scan.build_reader(decode_records, len(samples), alt_counts)
    chroms_without_gt = [
        chrom
        for chrom, format_keys in first_formats.items()
        if ploidy == DIPLOID and lacks_ploidy(format_keys.decode(errors="replace").split(":"), dosage_field)
    ]
    file = finish_file(GenotypeFile(samples, variants, (path,), reader, ploidy), chroms_without_gt, is_partial)
    log_dosage_field(path, format_ids)
    return file


def open_file(path: str, *, hints: ReadHints = NO_HINTS) -> GenotypeFile:
    """Open the VCF file `path`, scanning its lines for the variant table and for truncation."""
    syntax = RecordSyntax(path, "line", _read_line, _parse_locus)
    with translate_read_errors(path):
        htslib.check_eof_marker(path)
        with open_stream(path) as stream:
            sample_names, format_ids, header_line_count = _read_header(path, stream)
            build_file = partial(_build_file, syntax, build_sample_table(path, sample_names), format_ids, hints)
            return scan_file(path, stream, syntax, header_line_count + 1, hints.scope, build_file)
