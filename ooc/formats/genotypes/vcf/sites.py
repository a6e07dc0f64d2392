"""Decode a site's GT, DS, HDS and GP into dosages, for VCF, BCF and VCF Zarr."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.genotypes.genotype_rows import to_dosages
from ooc.formats.genotypes.vcf.polyploid import compute_expected_copies, decode_polyploid_site
from ooc.formats.genotypes.vcf.reference_blocks import BLOCK_ALTS
from ooc.kernels.encoding.dosages import DOSAGE_MISSING
from ooc.kernels.encoding.vcf_records import (
    ABSENT_ALLELE,
    MISSING_ALLELE,
    STATUS_BAD_ALLELE,
    compute_alt_dosages,
    decode_gt_codes,
)
from ooc.run_record import get_logger

logger = get_logger(__name__)
_NO_DS_VALUES = np.empty(0, np.float32)
_DEPTH_FIELDS = ("DP", "MIN_DP")  # of a reference block, in order of preference
_MAX_PROBABILITY_SUM = 1.05  # allows for the rounding of printed values


def _select_complete_ds_values(
    source_location: str, ds_values: np.ndarray, alt_count: int, has_calls: bool
) -> np.ndarray:
    """Return DS as (samples, alt_count), with NaN for each sample that has too few values and so is read from GT.

    Where DS is declared Number=1, its single value does not specify which ALT alleles it counts.
    """
    is_present = ~np.isnan(ds_values)
    value_counts = is_present.sum(axis=1)
    is_complete = value_counts == alt_count
    if is_present[:, alt_count:].any() or (not has_calls and value_counts[~is_complete].any()):
        raise InputError(f"{source_location}: DS does not have one value for each ALT allele.")
    complete_values = np.full((len(ds_values), alt_count), np.nan, np.float32)
    if is_complete.any():
        complete_values[is_complete] = ds_values[is_complete, :alt_count]
    return complete_values


def decode_site(
    source_location: str,
    alleles: np.ndarray | None,
    ds_values: np.ndarray | None,
    may_be_haploid: bool,
    dosages: np.ndarray,
    first_sample_index: int = 0,
) -> None:
    """Fill the uint16 `dosages` (ALTs, samples) from a site's GT and DS.

    alleles            : (samples, ploidy) allele indices from GT, or None.
    ds_values          : (samples, values) from DS, or None.
    may_be_haploid     : whether the site's chromosome can have haploid calls.
    first_sample_index : the index in the file of the first sample, for error messages.
    """

    def create_error(sample_index: Any, cause: str) -> InputError:
        return InputError(f"{source_location}, sample {first_sample_index + sample_index + 1}: {cause}.")

    alt_count, sample_count = dosages.shape
    if alleles is None:
        calls = np.full((sample_count, 2), MISSING_ALLELE, np.int16)
    elif alleles.shape[1] == 1:
        calls = np.column_stack([alleles, np.full(sample_count, ABSENT_ALLELE)]).astype(np.int16)
    else:
        if alleles.shape[1] > 2 and (is_polyploid := (alleles[:, 2:] != ABSENT_ALLELE).any(axis=1)).any():
            cause = "the call has more than two alleles, in a diploid file. If ploidy varies, give --ploidy N"
            raise create_error(is_polyploid.argmax(), cause)
        calls = np.ascontiguousarray(alleles[:, :2], np.int16)
    if ds_values is not None and (alt_count > 1 or ds_values.shape[1] != 1):
        ds_values = _select_complete_ds_values(source_location, ds_values, alt_count, has_calls=alleles is not None)
    flat_ds_values = _NO_DS_VALUES if ds_values is None else np.array(ds_values, np.float32, order="C").ravel()
    status, sample_index = compute_alt_dosages(calls, flat_ds_values, may_be_haploid, dosages)
    if status == STATUS_BAD_ALLELE:
        raise create_error(sample_index, "GT names an allele that ALT does not list")
    if status:
        raise create_error(
            sample_index, "DS is outside 0 to 2 (0 to 1 for a haploid call). Polyploid dosages need --ploidy"
        )


def select_dosage_field(fields: Collection[str]) -> str:
    """Return the field to read dosages from, among `fields`. DS needs GT to show ploidy; HDS and GP do not."""
    preference_order = ("DS", "HDS", "GP") if "GT" in fields else ("HDS", "GP", "DS")
    return next((name for name in preference_order if name in fields), "DS")


def decode_probabilities(
    source_location: str, field: str, values: np.ndarray, has_calls: bool, dosages: np.ndarray
) -> None:
    """Overwrite a site's `dosages` (ALTs, samples) for the samples that have `values` (samples, k) of HDS or GP.

    At a multi-allelic site, leave `dosages` unchanged if `has_calls`, or else raise InputError.
    """
    if len(dosages) > 1:
        if not has_calls:
            raise InputError(
                f"{source_location}: {field} is read at sites with one ALT only. Split them with `bcftools norm`."
            )
        return
    padded = np.full((len(values), 3), np.nan, np.float32)
    # htslib uses signaling NaNs, on which arithmetic warns.
    np.copyto(padded[:, : values.shape[1]], values[:, :3], where=~np.isnan(values[:, :3]))
    first, second, third = padded.T
    if field == "HDS":
        copies = first + np.where(np.isnan(second), first, second)
    else:
        is_haploid = np.isnan(third)
        probability_sum = first + second + np.where(is_haploid, 0, third)
        # Variant callers write GP on the phred scale, where the sum is always above this limit.
        if not has_calls and ((probability_sum > _MAX_PROBABILITY_SUM) | (probability_sum < 0)).any():
            raise InputError(f"{source_location}: GP does not hold probabilities, and there is no GT.")
        copies = second + np.where(is_haploid, second, 2 * third)
        copies /= np.where((probability_sum > 0) & (probability_sum <= _MAX_PROBABILITY_SUM), probability_sum, np.nan)
    decoded_dosages = to_dosages(copies, source_location)
    np.copyto(dosages[0], decoded_dosages, where=decoded_dosages != DOSAGE_MISSING)


@functools.lru_cache(1024)
def _may_be_haploid(chromosome: str) -> bool:
    return bool(chromosomes.may_be_haploid(pd.Series([chromosome]))[0])


@dataclass(frozen=True)
class RecordDecoder:
    """Decodes the cyvcf2 records of one file into dosages."""

    sample_count: int
    dosage_field: str
    has_reference_blocks: bool = False
    ploidy: int = DIPLOID

    @property
    def numeric_fields(self) -> list[str]:
        """The FORMAT fields that may be read, other than GT."""
        return sorted({"DS", self.dosage_field, *(_DEPTH_FIELDS if self.has_reference_blocks else ())})

    def decode_record(self, source_location: str, record: Any, chrom: str) -> np.ndarray:
        """Return the uint16 dosages (ALTs, samples) of `record`, which is on `chrom`."""
        fields = record.FORMAT
        has_calls = "GT" in fields or "DS" in fields
        if not has_calls and self.dosage_field not in fields:
            raise InputError(
                f"{source_location}: FORMAT has neither GT nor DS, nor an HDS or GP that the header declares."
            )
        ds_values = _read_numeric_field(source_location, record, "DS") if "DS" in fields else None
        alleles = read_gt_alleles(source_location, record)
        alts = record.ALT
        dosages = np.empty((max(1, len(alts)), self.sample_count), np.uint16)
        values = None
        if self.dosage_field != "DS" and self.dosage_field in fields:
            values = _read_numeric_field(source_location, record, self.dosage_field)
        if self.ploidy > DIPLOID or (self.ploidy == 1 and lacks_ploidy(fields, self.dosage_field)):
            field, values = ("DS", ds_values) if values is None else (self.dosage_field, values)
            copies = None if values is None else compute_expected_copies(field, values, self.ploidy)
            decode_polyploid_site(source_location, alleles, copies, self.ploidy, dosages)
        else:
            decode_site(source_location, alleles, ds_values, _may_be_haploid(chrom), dosages)
            if values is not None:
                decode_probabilities(source_location, self.dosage_field, values, has_calls, dosages)
        if self.has_reference_blocks and ",".join(alts) in BLOCK_ALTS:
            # GATK writes 0/0 for a block that no read covers.
            depth_field = next((name for name in _DEPTH_FIELDS if name in fields), None)
            if depth_field:
                dosages[0, _read_numeric_field(source_location, record, depth_field)[:, 0] == 0] = DOSAGE_MISSING
        return dosages


def read_gt_alleles(source_location: str, record: Any) -> np.ndarray | None:
    """Return the int16 allele indices (samples, ploidy) of the cyvcf2 `record`, or None if it has no GT."""
    if "GT" not in record.FORMAT:
        return None
    codes = record.format("GT", int)  # the raw BCF codes, which are five times as fast as `record.genotype`
    if codes is None:
        raise InputError(f"{source_location}: the header does not declare GT as a String.")
    alleles = np.empty(codes.shape, np.int16)
    decode_gt_codes(codes.ravel(), alleles.ravel())
    return alleles


def lacks_ploidy(record_fields: Collection[str], dosage_field: str) -> bool:
    """Return whether a record with FORMAT `record_fields` is read from DS alone, given the file's `dosage_field`."""
    return "GT" not in record_fields and (dosage_field == "DS" or dosage_field not in record_fields)


def _read_numeric_field(source_location: str, record: Any, field: str) -> np.ndarray:
    """Return FORMAT `field` of `record` as (samples, values), with NaN for missing values."""
    values = record.format(field)
    if values.dtype.kind not in "fi":
        raise InputError(f"{source_location}: the header declares {field} as text. It must be of type Float.")
    # BCF encodes a missing integer as the minimum of its type.
    return np.where(values < -100, np.nan, values) if values.dtype.kind == "i" else values


def log_dosage_field(path: str, fields: set[str]) -> None:
    """Log which of the FORMAT `fields` that `path` declares gives the dosages."""
    if (field := select_dosage_field(fields)) in fields:
        logger.info("%s: using the dosages in %s, and GT where it gives none", path, field)
