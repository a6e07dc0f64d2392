"""Read PLINK 1 .bed files, whose rows are already packed calls."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import GenotypeFile, read_into
from ooc.formats.genotypes.genotype_rows import iterate_consecutive_ranges
from ooc.formats.genotypes.plink_metadata import read_samples, read_variants
from ooc.formats.read_errors import translate_read_errors

MAGIC = b"\x6c\x1b\x01"
_SAMPLE_MAJOR_MAGIC = b"\x6c\x1b\x00"
_MAX_PADDING_CHECK_ROWS = 200
_MAX_PADDING_CHECK_BYTES = 1 << 23


@dataclass(frozen=True)
class _BedReader:
    path: str
    row_bytes: int

    def __call__(self, start: int, stop: int) -> np.ndarray:
        with translate_read_errors(self.path), Path(self.path).open("rb") as file:
            rows = np.empty((stop - start, self.row_bytes), np.uint8)
            return read_into(file, len(MAGIC) + start * self.row_bytes, rows)

    def read_variants(self, variant_indices: np.ndarray) -> np.ndarray:
        """Read the rows of the ascending `variant_indices`, seeking over the others."""
        rows = np.empty((len(variant_indices), self.row_bytes), np.uint8)
        row_index = 0
        with translate_read_errors(self.path), Path(self.path).open("rb") as file:
            for start, stop in iterate_consecutive_ranges(variant_indices):
                read_into(file, len(MAGIC) + start * self.row_bytes, rows[row_index : row_index + stop - start])
                row_index += stop - start
        return rows


def open_file(path: str, variants_path: str, samples_path: str) -> GenotypeFile:
    """Open the .bed file `path`, and validate it against its variant and sample tables."""
    with translate_read_errors(path), Path(path).open("rb") as file:
        magic = file.read(len(MAGIC))
    if magic == _SAMPLE_MAJOR_MAGIC:
        raise InputError(f"{path} has the old sample-major layout. Rewrite it with `plink2 --make-bed`.")
    if magic != MAGIC:
        raise InputError(f"{path} is not a PLINK .bed file: it does not start with the bytes 6c 1b 01.")
    samples = read_samples(samples_path)
    variants, alt_counts = read_variants(variants_path)
    if len(alt_counts) != len(variants):
        raise InputError(
            f"{variants_path}: variant {alt_counts.argmax() + 1} has several ALTs, which a .bed cannot hold."
        )
    row_bytes = (len(samples) + 3) // 4
    file_bytes = Path(path).stat().st_size
    expected_bytes = len(MAGIC) + row_bytes * len(variants)
    if file_bytes != expected_bytes:
        raise InputError(
            f"{path} has {file_bytes} bytes where {len(samples)} samples x {len(variants)} variants "
            f"need {expected_bytes}. "
            f"It is {'truncated, or ' if file_bytes < expected_bytes else ''}inconsistent with "
            f"{Path(samples_path).name} and {Path(variants_path).name}."
        )
    reader = _BedReader(path, row_bytes)
    if last_byte_sample_count := len(samples) % 4:
        # A row's padding bits are constant, unless they hold a sample whose .fam line was deleted.
        checked_row_count = min(len(variants), _MAX_PADDING_CHECK_ROWS, 1 + _MAX_PADDING_CHECK_BYTES // row_bytes)
        padding_bits = reader(0, checked_row_count)[:, -1] >> 2 * last_byte_sample_count
        if len(np.unique(padding_bits)) > 1:
            raise InputError(
                f"{path} holds genotypes for more than the {len(samples)} samples in {Path(samples_path).name}, so "
                "their IDs may be shifted. Use the file that was written with it, and drop samples with --remove."
            )
    return GenotypeFile(samples, variants, (path, variants_path, samples_path), reader)
