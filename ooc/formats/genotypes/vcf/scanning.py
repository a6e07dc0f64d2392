"""Open a VCF or BCF from all its records, or from those that its index locates for a job's scope."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pandas as pd

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.formats.genotypes.read_hints import VariantScope
from ooc.formats.genotypes.record_scan import Record, RecordSyntax
from ooc.formats.genotypes.vcf import tabix
from ooc.formats.genotypes.vcf.bgzf import BgzfStream, ByteStream
from ooc.formats.genotypes.vcf.dosage_ploidy import double_haploid_dosages
from ooc.run_record import get_logger

logger = get_logger(__name__)


class _FullScanRequiredError(Exception):
    """Raised when the meaning of a file's records depends on records that an indexed read skips."""


def _iterate_all_records(stream: ByteStream, syntax: RecordSyntax, first_number: int) -> Iterator[Record]:
    number = first_number
    offset = stream.tell()
    while data := syntax.read_record(stream):
        if data not in (b"\n", b"\r\n"):
            yield Record(number, offset, data)
        number += 1
        offset = stream.tell()


def finish_file(file: GenotypeFile, chroms_without_gt: Sequence[str], is_partial: bool) -> GenotypeFile:
    """Return `file` with haploid DS doubled. That, and a gVCF's reference blocks, need all records of a chromosome."""
    may_be_haploid = chromosomes.may_be_haploid(pd.Series(chroms_without_gt, dtype="str")).any()
    if is_partial and (may_be_haploid or "end" in file.variants):
        raise _FullScanRequiredError
    return double_haploid_dosages(file, chroms_without_gt)


def scan_file(
    path: str,
    stream: ByteStream,
    syntax: RecordSyntax,
    first_number: int,
    scope: VariantScope | None,
    build_file: Callable[[Iterator[Record], bool], GenotypeFile],
) -> GenotypeFile:
    """Return `build_file(records, is_partial)` for the records from the current offset of `stream`.

    `first_number` is the number of that record in messages. With a `scope` and an index, only some records are read.
    """
    if scope is not None and isinstance(stream, BgzfStream) and (index_path := tabix.find_index(path)):
        first_offset = stream.tell()
        try:
            file = build_file(tabix.iterate_indexed_records(path, index_path, stream, syntax, scope), True)
            logger.info(f"{path}: {len(file.variants):,} variants in or near the selection are read through its index")
            return replace(file, is_partial=True)
        except _FullScanRequiredError, InputError:  # the full scan reports an invalid record with its number
            pass
        except (tabix.IndexMismatchError, OSError, EOFError, ValueError, LookupError, struct.error) as error:
            logger.warning(f"{index_path} is not used, and the file is scanned instead: {error}")
        stream.seek(first_offset)
    return build_file(_iterate_all_records(stream, syntax, first_number), False)
