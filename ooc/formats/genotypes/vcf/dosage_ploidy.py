"""Infer ploidy on sex chromosomes and organelles whose records have DS but no GT.

A haploid DS ranges from 0 to 1 and must be doubled, but only GT states the ploidy. Without it, the evidence is that a
diploid sample has DS above 1 wherever it is homozygous for ALT, and a haploid sample never has.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.genotype_file import GenotypeFile, RowReader
from ooc.formats.genotypes.genotype_rows import iterate_variant_ranges, stack_rows
from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.encoding.packing import unpack_dosages
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MAX_HAPLOID_DOSAGE = int(1.01 * DOSAGE_ONE)  # allows for the rounding of printed values
# A sample is haploid in a range with no DS above 1 where a diploid sample would be expected to have this many.
_MIN_EXPECTED_HOMOZYGOTES = 25


@dataclass(frozen=True)
class _HaploidRegion:
    variant_indices: np.ndarray  # ascending
    sample_indices: np.ndarray


def _ensure_dosages(rows: np.ndarray, sample_count: int) -> np.ndarray:
    return unpack_dosages(rows, sample_count) if rows.dtype == np.uint8 else rows


@dataclass(frozen=True)
class _DoublingReader:
    """A `RowReader` that doubles the dosages of `read_rows` in `regions`."""

    read_rows: RowReader
    sample_count: int
    regions: tuple[_HaploidRegion, ...]

    def __call__(self, start: int, stop: int) -> np.ndarray:
        rows = self.read_rows(start, stop)
        for region in self.regions:
            region_start, region_stop = np.searchsorted(region.variant_indices, [start, stop])
            if region_start < region_stop:
                rows = _ensure_dosages(rows, self.sample_count)
                haploid_indices = np.ix_(
                    region.variant_indices[region_start:region_stop] - start, region.sample_indices
                )
                dosages = rows[haploid_indices]
                rows[haploid_indices] = np.where(
                    dosages == DOSAGE_MISSING, dosages, 2 * np.minimum(dosages, DOSAGE_ONE)
                )
        return stack_rows([rows], stop - start, self.sample_count)


def _iterate_dosage_rows(file: GenotypeFile, variant_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the uint16 dosages (samples,) of each of the ascending `variant_indices`."""
    sample_count = len(file.samples)
    for consecutive_indices in np.split(variant_indices, np.flatnonzero(np.diff(variant_indices) > 1) + 1):
        for start, stop in iterate_variant_ranges(
            int(consecutive_indices[0]), int(consecutive_indices[-1]) + 1, sample_count
        ):
            yield from _ensure_dosages(file.read_rows(start, stop), sample_count)


def _find_uniparental_region(file: GenotypeFile, variant_indices: np.ndarray) -> _HaploidRegion | None:
    """Return the whole of Y, W or an organelle, unless some DS above 1 shows that it is already coded 0 to 2."""
    for row in _iterate_dosage_rows(file, variant_indices):
        if ((row > _MAX_HAPLOID_DOSAGE) & (row != DOSAGE_MISSING)).any():
            return None
    return _HaploidRegion(variant_indices, np.arange(len(file.samples)))


def _find_hemizygous_region(file: GenotypeFile, variant_indices: np.ndarray, chrom: str) -> _HaploidRegion | None:
    """Find the samples that have one copy of X or Z, and the variants outside its pseudo-autosomal ends.

    Each sample's longest range of variants with no DS above 1 is measured in expected ALT homozygotes. The sample is
    haploid if that range is long enough, and covers most of the chromosome.
    """
    sample_count = len(file.samples)
    expected_homozygotes = np.zeros(len(variant_indices) + 1)  # cumulative
    range_starts, best_starts, best_stops = np.zeros((3, sample_count), np.int64)
    best_lengths = np.zeros(sample_count)
    has_alt = np.zeros(sample_count, bool)
    for stop, row in enumerate(_iterate_dosage_rows(file, variant_indices), 1):
        is_called = row != DOSAGE_MISSING
        frequency = row[is_called].sum() / (2 * DOSAGE_ONE * max(1, is_called.sum()))
        expected_homozygotes[stop] = expected_homozygotes[stop - 1] + frequency**2
        has_alt |= is_called & (row > 0)
        range_starts[is_called & (row > _MAX_HAPLOID_DOSAGE)] = stop
        lengths = expected_homozygotes[stop] - expected_homozygotes[range_starts]
        is_best = lengths >= best_lengths
        best_lengths[is_best] = lengths[is_best]
        best_starts[is_best] = range_starts[is_best]
        best_stops[is_best] = stop
    is_haploid = has_alt & (best_lengths >= max(_MIN_EXPECTED_HOMOZYGOTES, expected_homozygotes[-1] / 2))
    is_unknown = has_alt & (range_starts == 0) & ~is_haploid
    if is_unknown.any():
        raise InputError(
            f"{file.paths[0]}: the ploidy of {is_unknown.sum():,} samples on chromosome {chrom} is unknown, such as "
            f"{file.samples['IID'].iloc[is_unknown.argmax()]}. Its records have DS but no GT, and "
            f"{len(variant_indices):,} variants are too few to tell a male's dosage of 0 to 1 from a female's. "
            f"Export the file with GT, or leave the chromosome out (`bcftools view -t ^{chrom}`)."
        )
    if not is_haploid.any():
        return None
    haploid_slice = slice(best_starts[is_haploid].max(), best_stops[is_haploid].min())
    return _HaploidRegion(variant_indices[haploid_slice], np.flatnonzero(is_haploid))


def double_haploid_dosages(file: GenotypeFile, chroms_without_gt: Collection[str]) -> GenotypeFile:
    """Return `file` with haploid DS doubled on those of `chroms_without_gt` that may be haploid."""
    if not len(chroms_without_gt):
        return file
    chroms = file.variants["chrom"].drop_duplicates()
    chroms = chroms[chromosomes.may_be_haploid(chroms) & chroms.isin(chroms_without_gt)]
    regions = []
    for chrom, canonical_name in zip(chroms, chromosomes.canonicalize_chromosomes(chroms), strict=True):
        if canonical_name in ("XY", "PAR"):
            continue
        variant_indices = np.flatnonzero(file.variants["chrom"] == chrom)
        if canonical_name in ("X", "Z"):
            region = _find_hemizygous_region(file, variant_indices, chrom)
        else:
            region = _find_uniparental_region(file, variant_indices)
        if region:
            regions.append(region)
            logger.warning(
                f"{file.paths[0]} has no GT on chromosome {chrom}. {len(region.sample_indices):,} samples have no DS "
                f"above 1 at {len(region.variant_indices):,} variants, so they are read as haploid there and doubled"
            )
    if not regions:
        return file
    return replace(file, read_rows=_DoublingReader(file.read_rows, len(file.samples), tuple(regions)))
