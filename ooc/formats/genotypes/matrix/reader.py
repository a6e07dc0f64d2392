"""Read the rows of a scanned text matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.formats.genotypes.genotype_rows import stack_rows
from ooc.formats.genotypes.matrix.cell_scan import CodeFile
from ooc.formats.genotypes.metadata import build_site_table, build_variant_table
from ooc.kernels.text_cells import look_up_rows

_MAX_CALLS_PER_READ = 1 << 22


@dataclass(frozen=True)
class CallCodes:
    """One code for each call. With `pair_base`, a call is two consecutive cells, coded first x pair_base + second."""

    code_file: CodeFile
    pair_base: int = 0

    @property
    def marker_count(self) -> int:
        return self.code_file.marker_count // (2 if self.pair_base else 1)

    @property
    def markers_per_read(self) -> int:
        return max(1, _MAX_CALLS_PER_READ // self.code_file.sample_count)

    def read_calls(self, start: int, stop: int) -> np.ndarray:
        """Return the uint16 codes (stop - start, samples) of a range of markers."""
        if not self.pair_base:
            return self.code_file.read_codes(start, stop)
        codes = self.code_file.read_codes(2 * start, 2 * stop)
        return codes[::2] * np.uint16(self.pair_base) + codes[1::2]


@dataclass(frozen=True)
class MatrixReader:
    """A `RowReader` that looks up each call's dosage by its code."""

    calls: CallCodes
    dosage_tables: np.ndarray  # uint16 (tables, codes)
    marker_indices: np.ndarray  # for each variant, ascending
    table_indices: np.ndarray  # for each variant

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return stack_rows(self._iterate_chunks(start, stop), stop - start, self.calls.code_file.sample_count)

    def _iterate_chunks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for chunk_start in range(start, stop, self.calls.markers_per_read):
            variant_slice = slice(chunk_start, min(chunk_start + self.calls.markers_per_read, stop))
            markers = self.marker_indices[variant_slice]
            codes = self.calls.read_calls(int(markers[0]), int(markers[-1]) + 1)
            dosages = np.empty((len(markers), codes.shape[1]), np.uint16)
            look_up_rows(codes, markers - markers[0], self.dosage_tables, self.table_indices[variant_slice], dosages)
            yield dosages


@dataclass(frozen=True)
class MatrixLabels:
    """The samples and markers of a text matrix."""

    paths: tuple[str, ...]
    samples: pd.DataFrame  # as in `GenotypeFile`
    markers: pd.DataFrame  # id, and any of chrom, pos, ref and alt. The index is each marker's index in the matrix

    def build_file(
        self, calls: CallCodes, dosage_tables: np.ndarray, table_indices: np.ndarray, ploidy: int
    ) -> GenotypeFile:
        """Return the file in which each ALT of each marker has the dosages of its table in `table_indices`."""
        defaults = {"chrom": "0", "pos": 0, "ref": ".", "alt": "."}
        sites = self.markers.assign(**{name: value for name, value in defaults.items() if name not in self.markers})
        site_table = build_site_table(*(sites[name] for name in ("chrom", "pos", "id", "ref", "alt")))
        variants, alt_counts = build_variant_table(self.paths[0], [site_table])
        reader = MatrixReader(calls, dosage_tables, np.repeat(sites.index.to_numpy(), alt_counts), table_indices)
        return GenotypeFile(self.samples, variants, self.paths, reader, ploidy)
