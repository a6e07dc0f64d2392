"""Read plink2 .pgen files.

This module parses the file's index, and `kernels.encoding.pgen_records` decodes hard calls without unpacking them.
pgenlib reads dosages, further ALT alleles, and the storage modes whose index is not supported here.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes import bed
from ooc.formats.genotypes.genotype_file import GenotypeFile, read_into
from ooc.formats.genotypes.genotype_rows import (
    ThreadLocalHandle,
    iterate_consecutive_ranges,
    iterate_variant_ranges,
    list_extra_alts,
    locate_variants,
    stack_rows,
    to_dosages,
)
from ooc.formats.genotypes.plink_metadata import read_samples, read_variants
from ooc.formats.read_errors import translate_read_errors
from ooc.kernels.encoding.pgen_records import decode_records, needs_base

_HEADER = struct.Struct("<2sBIIB")  # magic, storage mode, site count, sample count, header control byte
_INDEX_BLOCK_RECORDS = 65536  # records per block of the index
_READ_BYTES = 1 << 19  # of records at a time, which stay in the L2 cache until they are decoded
# Storage modes
_FIXED_WIDTH = 0x02
_INDEXED = 0x10
_EXTENDED = 0x11
_EXTERNAL_INDEX = 0x20
# Bits of a record's type
_HAS_EXTRA_ALLELES = 0x08
_HAS_DOSAGE = 0x60


@dataclass(frozen=True)
class _PgenReader:
    """A `RowReader` over a .pgen. A site is one record of the file, and has one variant per ALT allele."""

    path: str
    sample_count: int
    site_count: int
    mode: int
    header_control: int
    extra_alt_indices: np.ndarray  # the variants that are a second or later ALT of their site
    library_reader: ThreadLocalHandle = field(default_factory=ThreadLocalHandle)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return self.read_variants(np.arange(start, stop))

    def read_variants(self, variant_indices: np.ndarray) -> np.ndarray:
        """Read the rows of the ascending `variant_indices`."""
        site_indices, alt_indices = locate_variants(variant_indices, self.extra_alt_indices)
        if self.is_indexed():
            record_types = self._read_record_types(site_indices)
            if not (record_types & _HAS_DOSAGE).any():
                calls = self._read_calls(site_indices)
                for index in np.flatnonzero((alt_indices > 0) | (record_types & _HAS_EXTRA_ALLELES > 0)):
                    dosages = self._iterate_dosages(site_indices[index, None], alt_indices[index, None])
                    calls[index] = stack_rows(dosages, 1, self.sample_count)
                return calls
        return stack_rows(self._iterate_dosages(site_indices, alt_indices), len(variant_indices), self.sample_count)

    def is_indexed(self) -> bool:
        """Return whether `read_index_block` supports the file's storage mode."""
        return self.mode == _FIXED_WIDTH or (self.mode in (_INDEXED, _EXTENDED) and self.header_control & 15 < 8)

    def read_index_block(self, file: BinaryIO, block_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the types (records,) and the bounding file offsets (records + 1,) of index block `block_index`."""
        record_count = min(_INDEX_BLOCK_RECORDS, self.site_count - block_index * _INDEX_BLOCK_RECORDS)
        has_provisional_ref_flags = self.header_control >> 6 == 3
        if self.mode == _FIXED_WIDTH:
            record_indices = block_index * _INDEX_BLOCK_RECORDS + np.arange(record_count + 1)
            flag_bytes = (self.site_count + 7) // 8 if has_provisional_ref_flags else 0
            first_record_offset = _HEADER.size + flag_bytes
            return np.zeros(record_count, np.uint8), first_record_offset + record_indices * (
                (self.sample_count + 3) // 4
            )
        type_bits = 8 if self.header_control & 4 else 4
        length_bytes = (self.header_control & 3) + 1
        allele_count_bytes = self.header_control >> 4 & 3
        record_bits = type_bits + 8 * (length_bytes + allele_count_bytes) + int(has_provisional_ref_flags)
        block_bytes = _INDEX_BLOCK_RECORDS * record_bits // 8
        block_count = -(-self.site_count // _INDEX_BLOCK_RECORDS)
        block_offset = _HEADER.size + 8 * block_count + block_index * block_bytes
        record_types = read_into(file, block_offset, np.empty((record_count * type_bits + 7) // 8, np.uint8))
        encoded_lengths = read_into(
            file, block_offset + len(record_types), np.empty(record_count * length_bytes, np.uint8)
        )
        if type_bits == 4:
            record_types = np.column_stack([record_types & 15, record_types >> 4]).ravel()[:record_count]
        offset_increments = np.zeros(record_count + 1, np.int64)
        read_into(file, _HEADER.size + 8 * block_index, offset_increments[:1])
        for byte_index in range(length_bytes):
            offset_increments[1:] += encoded_lengths[byte_index::length_bytes].astype(np.int64) << 8 * byte_index
        return record_types, offset_increments.cumsum()

    def _read_record_types(self, site_indices: np.ndarray) -> np.ndarray:
        """Return the record types of the ascending `site_indices`."""
        block_indices, indices_in_block = np.divmod(site_indices, _INDEX_BLOCK_RECORDS)
        with translate_read_errors(self.path), Path(self.path).open("rb") as file:
            return np.concatenate(
                [
                    self.read_index_block(file, block_index)[0][indices_in_block[block_indices == block_index]]
                    for block_index in np.unique(block_indices).tolist()
                ]
            )

    def _read_calls(self, site_indices: np.ndarray) -> np.ndarray:
        """Read the packed calls of the main tracks at the ascending `site_indices`."""
        unique_indices, row_indices = np.unique(site_indices, return_inverse=True)
        packed = np.empty((len(unique_indices), (self.sample_count + 3) // 4), np.uint8)
        block_indices, indices_in_block = np.divmod(unique_indices, _INDEX_BLOCK_RECORDS)
        with translate_read_errors(self.path), Path(self.path).open("rb") as file:
            for block_index in np.unique(block_indices).tolist():
                rows = slice(*np.searchsorted(block_indices, [block_index, block_index + 1]))
                self._decode_block_records(file, block_index, indices_in_block[rows], packed[rows])
        return packed if len(packed) == len(site_indices) else packed[row_indices]

    def _decode_block_records(
        self, file: BinaryIO, block_index: int, record_indices: np.ndarray, packed: np.ndarray
    ) -> None:
        """Fill `packed` from the strictly ascending `record_indices` within index block `block_index`."""
        record_types, offsets = self.read_index_block(file, block_index)
        is_relative = needs_base(record_types)
        if is_relative[0]:
            raise self._create_damage_error(block_index, 0)
        base_indices = np.maximum.accumulate(np.where(is_relative, 0, np.arange(len(record_types))))
        row_indices = np.full(len(record_types), -1)
        row_indices[record_indices] = np.arange(len(record_indices))
        base = np.empty(2 * -(-self.sample_count // 8), np.uint8)
        for start, run_stop in iterate_consecutive_ranges(np.union1d(record_indices, base_indices[record_indices])):
            while start < run_stop:
                stop = min(run_stop, int(offsets.searchsorted(offsets[start] + _READ_BYTES)))
                data = read_into(file, offsets[start], np.empty(offsets[stop] - offsets[start], np.uint8))
                invalid_index = decode_records(
                    data,
                    offsets[start : stop + 1] - offsets[start],
                    record_types[start:stop],
                    row_indices[start:stop],
                    self.sample_count,
                    base,
                    packed,
                )
                if invalid_index >= 0:
                    raise self._create_damage_error(block_index, start + invalid_index)
                start = stop

    def _create_damage_error(self, block_index: int, record_index: int) -> InputError:
        variant_number = block_index * _INDEX_BLOCK_RECORDS + record_index + 1
        return InputError(f"{self.path}: variant {variant_number} cannot be read: its record is damaged.")

    def get_library_reader(self) -> Any:
        """Return this thread's pgenlib reader, opening it on first use, which loads the whole index."""
        if self.library_reader.handle is None:
            import pgenlib

            allele_offsets = None
            if len(self.extra_alt_indices):
                site_indices = self.extra_alt_indices - np.arange(1, len(self.extra_alt_indices) + 1)
                allele_offsets = np.append(
                    0, (2 + np.bincount(site_indices, minlength=self.site_count)).cumsum()
                ).astype(np.uintp)
            try:
                self.library_reader.handle = pgenlib.PgenReader(
                    bytes(Path(self.path)), self.sample_count, self.site_count, allele_idx_offsets=allele_offsets
                )
            except RuntimeError as error:
                raise InputError(f"{self.path} is damaged, or is inconsistent with its .pvar: {error}") from error
        return self.library_reader.handle

    def _iterate_dosages(self, site_indices: np.ndarray, alt_indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield chunks of uint16 dosages of the ALT `alt_indices`, from 0, at each of `site_indices`."""
        reader = self.get_library_reader()
        for start, stop in iterate_variant_ranges(0, len(site_indices), self.sample_count):
            copies = np.empty((stop - start, self.sample_count), np.float32)
            for site_index, alt_index, out in zip(
                site_indices[start:stop], alt_indices[start:stop], copies, strict=True
            ):
                try:
                    reader.read_dosages(site_index, out, alt_index + 1)
                except RuntimeError as error:
                    raise InputError(f"{self.path}: variant {site_index + 1} cannot be read: {error}") from error
            yield to_dosages(copies, self.path)


def open_file(path: str, variants_path: str, samples_path: str) -> GenotypeFile:
    """Open the .pgen file `path`, and validate it against its variant and sample tables."""
    with translate_read_errors(path), Path(path).open("rb") as file:
        header = file.read(_HEADER.size)
        if header.startswith(bed.MAGIC):
            return bed.open_file(path, variants_path, samples_path)
        if len(header) < _HEADER.size or not header.startswith(bed.MAGIC[:2]):
            raise InputError(f"{path} is not a .pgen file, or is truncated: it lacks the header that starts 6c 1b.")
        _, mode, site_count, sample_count, header_control = _HEADER.unpack(header)
        if mode >= _EXTERNAL_INDEX:
            raise InputError(f"{path} has an external index. Rewrite it with `plink2 --make-pgen`.")
        samples = read_samples(samples_path)
        variants, alt_counts = read_variants(variants_path)
        for header_count, table_count, unit, table_path in (
            (sample_count, len(samples), "samples", samples_path),
            (site_count, len(alt_counts), "variants", variants_path),
        ):
            if header_count != table_count:
                raise InputError(
                    f"{path} holds {header_count} {unit}, but {table_path} lists {table_count}. "
                    "The files are inconsistent."
                )
        reader = _PgenReader(path, sample_count, site_count, mode, header_control, list_extra_alts(alt_counts))
        if reader.is_indexed():
            file_bytes = Path(path).stat().st_size
            _, record_offsets = reader.read_index_block(file, (site_count - 1) // _INDEX_BLOCK_RECORDS)
            expected_bytes = record_offsets[-1]
            if file_bytes < expected_bytes:
                raise InputError(
                    f"{path} is truncated: it has {file_bytes} bytes where its index needs {expected_bytes}."
                )
        else:
            reader(len(variants) - 1, len(variants))  # pgenlib detects truncation only when it reads that far
    return GenotypeFile(samples, variants, (path, variants_path, samples_path), reader)
