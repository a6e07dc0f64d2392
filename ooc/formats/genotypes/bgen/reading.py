"""Read BGEN 1.1 to 1.3 with its .sample file. Records are read by offset, so any selection costs only its own."""

import os
import struct
from collections.abc import Iterator
from compression import zstd
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import deflate
import numpy as np
import pandas as pd
import pyarrow as pa

from ooc.errors import InputError
from ooc.formats.genotypes.bgen import records
from ooc.formats.genotypes.bgen.index import list_records
from ooc.formats.genotypes.bgen.records import BgenHeader, Site
from ooc.formats.genotypes.genotype_file import MAX_SAMPLES, GenotypeFile
from ooc.formats.genotypes.genotype_rows import list_extra_alts, locate_variants, pack_if_calls
from ooc.formats.genotypes.metadata import build_sample_table, build_variant_table, iterate_line_chunks
from ooc.formats.read_errors import translate_read_errors
from ooc.kernels.encoding import bgen_blocks
from ooc.run_record import get_logger

logger = get_logger(__name__)


def _decompress_block(header: BgenHeader, site: Site, block: memoryview) -> bytearray:
    """Return the genotype `block` of `site`, decompressed. Raise ValueError if its declared size is wrong."""
    if header.compression == records.UNCOMPRESSED:
        return bytearray(block)
    byte_count = 6 * header.sample_count
    if header.layout == 2:
        byte_count = int.from_bytes(block[:4], "little")
        block = block[4:]
        # Bound the allocation: at 32 bits, no sample of ploidy up to 2 needs more. Polyploids need their own message.
        if byte_count > 10 + header.sample_count * max(256, 1 + 2 * site.allele_count * (site.allele_count + 1)):
            raise ValueError(f"its genotypes claim {byte_count:,} bytes")
    if header.compression == records.ZLIB:
        data = deflate.zlib_decompress(block, byte_count)
    else:
        data = bytearray(zstd.ZstdDecompressor().decompress(block, byte_count + 1))
    if len(data) != byte_count:
        raise ValueError(f"its genotypes have {len(data):,} bytes instead of {byte_count:,}")
    return data


def _decode_block(header: BgenHeader, site_index: int, data: bytearray, dosages: np.ndarray) -> None:
    """Fill the uint16 `dosages` (ALTs, samples) from the decompressed genotype block `data`."""
    if header.layout == 1:
        bgen_blocks.decode_layout_1(np.frombuffer(data, np.uint16, 3 * header.sample_count), dosages[0])
        return
    status = bgen_blocks.decode_layout_2(np.frombuffer(data, np.uint8), dosages)
    if status == bgen_blocks.STATUS_POLYPLOID:
        raise InputError(
            f"{header.format_location(site_index)} is polyploid, and from BGEN ooc reads only ploidy 1 or 2."
        )
    if status != bgen_blocks.STATUS_OK:
        raise ValueError("its genotypes do not fit its samples and alleles")


@dataclass(frozen=True)
class _BgenReader:
    """A `RowReader` over a BGEN file. A site is one record, and has one variant per ALT allele."""

    header: BgenHeader
    record_offsets: np.ndarray  # as in `RecordList`
    site_checksums: np.ndarray  # of the listed sites, against which each record that is read is verified
    extra_alt_indices: np.ndarray  # the variants that are a second or later ALT of their site

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return self.read_variants(np.arange(start, stop))

    def read_variants(self, variant_indices: np.ndarray) -> np.ndarray:
        """Read the rows of the ascending `variant_indices`."""
        site_indices, alt_indices = locate_variants(variant_indices, self.extra_alt_indices)
        dosages = np.empty((len(variant_indices), self.header.sample_count), np.uint16)
        with translate_read_errors(self.header.path), Path(self.header.path).open("rb", buffering=0) as file:
            sites = list(self._decode_records(file.fileno(), site_indices, alt_indices, dosages))
        is_changed = records.compute_site_checksums(records.tabulate_sites(sites)) != self.site_checksums[site_indices]
        if is_changed.any():
            raise self._create_mismatch_error(site_indices[is_changed.argmax()])
        return pack_if_calls(dosages)

    def _decode_records(
        self, descriptor: int, site_indices: np.ndarray, alt_indices: np.ndarray, dosages: np.ndarray
    ) -> Iterator[Site]:
        """Fill each row of `dosages` from its ALT in `alt_indices` of its record in `site_indices`. Yield its site."""
        starts = self.record_offsets[site_indices].tolist()
        stops = self.record_offsets[site_indices + 1].tolist()
        for row_index, site_index in enumerate(site_indices.tolist()):
            record = os.pread(descriptor, stops[row_index] - starts[row_index], starts[row_index])
            try:
                site = records.parse_site(self.header, record)
                if site.record_bytes != len(record) or site.allele_count < alt_indices[row_index] + 2:
                    raise self._create_mismatch_error(site_index)
                data = _decompress_block(self.header, site, memoryview(record)[site.block_offset :])
                if site.allele_count == 2:
                    _decode_block(self.header, site_index, data, dosages[row_index : row_index + 1])
                else:
                    site_dosages = np.empty((site.allele_count - 1, self.header.sample_count), np.uint16)
                    _decode_block(self.header, site_index, data, site_dosages)
                    dosages[row_index] = site_dosages[alt_indices[row_index]]
            except InputError:
                raise
            except (ValueError, struct.error, deflate.DeflateError, zstd.ZstdError) as error:
                raise InputError(f"{self.header.format_location(site_index)} is damaged ({error}).") from error
            yield site

    def _create_mismatch_error(self, site_index: int) -> InputError:
        return InputError(
            f"{self.header.format_location(site_index)} is not the variant that was listed on opening. "
            "The file has changed, or its .bgi index belongs to another file: delete the index, or create it again."
        )


def read_sample_file(path: str) -> pd.DataFrame:
    """Read an Oxford .sample file: a line of column names, a line of column types, then one line per sample."""
    chunks = list(iterate_line_chunks(path, MAX_SAMPLES + 2, "samples"))
    column_names = [name.lower() for name in chunks[0].get_first_fields()]
    for lines in chunks:
        lines.require_columns(len(column_names))
    chunks[0] = chunks[0].skip_lines(1)
    column_types = chunks[0].get_first_fields() if len(chunks[0]) else []
    if column_types[:1] != ["0"] or not set(column_types) <= set("0DBCP"):
        raise InputError(f"{path}: the second line must give the column types, such as `0 0 0 D`.")
    chunks[0] = chunks[0].skip_lines(1)
    has_two_ids = (
        len(column_names) > 1 and column_names[1] != "missing" and (column_types[1] == "0" or column_names[1] == "id_2")
    )
    column_indices = {"fid": 0, "iid": 1} if has_two_ids else {"iid": 0}
    if "sex" in column_names:
        column_indices["sex"] = column_names.index("sex")
    columns = {
        name: pa.chunked_array([lines.get_column(index) for lines in chunks]) for name, index in column_indices.items()
    }
    return build_sample_table(path, **columns)


def _read_samples(header: BgenHeader, samples_path: str | None, file: BinaryIO) -> pd.DataFrame:
    """Return the sample table from `samples_path` if it is given, or else from the IDs in the open BGEN `file`."""
    path = header.path
    if samples_path:
        samples = read_sample_file(samples_path)
        if len(samples) != header.sample_count:
            raise InputError(f"{path} holds {header.sample_count} samples, but {samples_path} lists {len(samples)}.")
        logger.info("%s: sample IDs are taken from %s, by order", path, samples_path)
        return samples
    if header.sample_block_offset is None:
        raise InputError(
            f"{path} holds no sample IDs. Put {Path(path).with_suffix('.sample').name} beside it, "
            "or name a .sample file after it on the command line."
        )
    return build_sample_table(path, records.read_sample_ids(header, file))


def open_file(path: str, samples_path: str | None = None) -> GenotypeFile:
    """Open the BGEN file `path`, listing its records for the variant table and to detect truncation."""
    with translate_read_errors(path), Path(path).open("rb") as file:
        header = records.read_header(path, file)
        samples = _read_samples(header, samples_path, file)
        sites, record_offsets = list_records(header, file.fileno())
    variants, alt_counts = build_variant_table(path, [sites])
    reader = _BgenReader(header, record_offsets, records.compute_site_checksums(sites), list_extra_alts(alt_counts))
    return GenotypeFile(samples, variants, (path, samples_path) if samples_path else (path,), reader)
