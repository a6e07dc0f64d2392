"""Decode the GT, DS and GP of polyploid sites, as copies x 2 / ploidy."""

import re

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.genotypes.genotype_rows import to_dosages
from ooc.kernels.encoding.vcf_records import ABSENT_ALLELE, MISSING_ALLELE

_DOSAGE_TOLERANCE = 0.01  # copies; allows for the rounding of printed values
_PROBABILITY_SUM_TOLERANCE = 0.05
_MAX_INSPECTED_BYTES = 1 << 20  # of a record
_MIN_POLYPLOID_CALL_FRACTION = 0.1  # fewer calls with over two alleles are errors in a diploid file


def count_text_alleles(line: bytes) -> np.ndarray:
    """Count the GT alleles of each sample in the VCF record `line`. The result is empty if it has no GT."""
    columns = line[:_MAX_INSPECTED_BYTES].rstrip().split(b"\t", 9)
    if len(columns) < 10 or not columns[8].startswith(b"GT"):
        return np.empty(0, np.int64)
    calls = re.findall(rb"\t[/|]?([^:\t]*)", b"\t" + columns[9])
    return np.array([call.count(b"/") + call.count(b"|") + 1 for call in calls])


def resolve_ploidy(path: str, allele_counts: np.ndarray, requested_ploidy: int | None, has_dosages: bool) -> int:
    """Return the ploidy of a file in which some GT calls have `allele_counts` alleles. Haploid calls imply 2.

    `requested_ploidy` overrides diploid calls only if the file `has_dosages`: some polyploid callers write both.
    """
    polyploid_counts = allele_counts[allele_counts > DIPLOID]
    is_polyploid = len(polyploid_counts) > _MIN_POLYPLOID_CALL_FRACTION * (allele_counts > 1).sum()
    ploidy = int(polyploid_counts.max()) if is_polyploid else DIPLOID
    if requested_ploidy is None:
        return ploidy
    is_haploid = requested_ploidy == 1 and not is_polyploid
    if not is_haploid and (
        requested_ploidy < ploidy or not (len(polyploid_counts) or has_dosages or ploidy == requested_ploidy)
    ):
        raise InputError(f"{path} has calls of {ploidy} alleles, which contradicts --ploidy {requested_ploidy}.")
    return requested_ploidy


def _compute_call_fractions(source_location: str, alleles: np.ndarray, alt_count: int, ploidy: int) -> np.ndarray:
    """Return the fraction of each call in `alleles` that is each ALT: (ALTs, samples), NaN if an allele is missing."""
    allele_counts = (alleles != ABSENT_ALLELE).sum(axis=1)
    if allele_counts.max() > ploidy:
        raise InputError(
            f"{source_location}, sample {allele_counts.argmax() + 1}: the call has {allele_counts.max()} alleles, but "
            f"the file is read with ploidy {ploidy}. If ploidy varies, pass --ploidy with the highest."
        )
    if alleles.max() > alt_count:
        raise InputError(f"{source_location}: GT names an allele that ALT does not list.")
    copies = np.array([(alleles == allele).sum(axis=1) for allele in range(1, alt_count + 1)])
    is_called = ~(alleles == MISSING_ALLELE).any(axis=1) & (allele_counts > 0)
    return copies / np.where(is_called, allele_counts, np.nan)


def compute_expected_copies(field: str, values: np.ndarray, ploidy: int) -> np.ndarray:
    """Convert `values` (samples, k) of the FORMAT `field` to copies (samples, ALTs). NaN means that GT applies."""
    values = np.where(np.isnan(values), np.nan, values)  # arithmetic warns on htslib's signaling NaNs
    if field == "DS":
        return values
    if values.shape[1] != (ploidy if field == "HDS" else ploidy + 1):
        return np.empty((len(values), 0))
    sums = values.sum(axis=1, keepdims=True)
    if field == "HDS":
        return sums
    sums = np.where(np.abs(sums - 1) <= _PROBABILITY_SUM_TOLERANCE, sums, np.nan)
    return values @ np.arange(ploidy + 1)[:, None] / sums


def decode_polyploid_site(
    source_location: str, alleles: np.ndarray | None, copies: np.ndarray | None, ploidy: int, dosages: np.ndarray
) -> None:
    """Fill `dosages` (ALTs, samples) from `copies` (samples, ALTs) where given, and otherwise from GT's `alleles`.

    A call with fewer than `ploidy` alleles keeps its fraction of ALT, as a haploid call in a diploid file does.
    """
    alt_count = len(dosages)
    has_copies = copies is not None and copies.shape[1] == alt_count
    if alleles is None and not has_copies:
        raise InputError(f"{source_location}: there is no GT, and no dosage of each ALT allele at ploidy {ploidy}.")
    fractions = np.nan if alleles is None else _compute_call_fractions(source_location, alleles, alt_count, ploidy)
    if copies is not None and has_copies:
        if ((copies < -_DOSAGE_TOLERANCE) | (copies > ploidy + _DOSAGE_TOLERANCE)).any():
            raise InputError(f"{source_location}: DS is outside 0 to {ploidy}. Check --ploidy.")
        fractions = np.where(np.isnan(copies.T), fractions, copies.T.clip(0, ploidy) / ploidy)
    dosages[:] = to_dosages(2 * np.asarray(fractions), source_location)
