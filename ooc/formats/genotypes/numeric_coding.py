"""Infer how the numbers of a genotype matrix code copies of an allele, from the values that occur."""

from dataclasses import dataclass

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.genotypes.read_hints import ReadHints
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MISSING_CODES = (9, 99, 999, -9, -99, -999, -9999)
_BLUPF90_MISSING_CODE = 5
_ROUNDING_TOLERANCE = 0.01  # copies
_IMPUTATION_TOLERANCE = 0.5  # copies by which a fractional value from regression imputation may exceed the range
_MAX_HETEROZYGOUS_FRACTION = 0.75  # of a matrix coded -1/0/1; Hardy-Weinberg proportions give at most 0.5
_MAX_ABSENT_HOMOZYGOTE_COUNT = 10  # expected under Hardy-Weinberg proportions, in counts of rare alleles without a 2
_MIN_GENOTYPE_FRACTION = 0.02  # of the cells, for each of -1 and -2 to be a genotype of a centered polyploid
_MIN_CALL_COUNT = 1000  # for evidence from how often a value occurs


@dataclass(frozen=True)
class NumericCoding:
    """The map copies = (value + offset) x factor."""

    ploidy: int = DIPLOID
    offset: float = 0.0
    factor: float = 1.0
    missing_codes: tuple[float, ...] = ()

    def convert_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as copies x 2 / ploidy, clipped to 0 to 2, with NaN for missing calls."""
        scaled = ((values + self.offset) * (self.factor * 2 / self.ploidy)).clip(0, 2)
        return np.where(np.isin(values, self.missing_codes), np.nan, scaled)


def _has_rare_allele_counts(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether `values` are mostly 0, with so few 1s that counts of an allele would be expected to lack a 2."""
    call_count = float(counts.sum())
    if call_count < _MIN_CALL_COUNT or counts[values == 0].sum() <= _MAX_HETEROZYGOUS_FRACTION * call_count:
        return False
    frequency = counts[values > 0] @ values[values > 0] / (2 * call_count)
    return bool(call_count * frequency**2 < _MAX_ABSENT_HOMOZYGOTE_COUNT)


def _is_centered(values: np.ndarray, counts: np.ndarray, ploidy: int, source_name: str) -> bool:
    """Return whether negative `values` are genotypes on a scale centered on 0, and not codes for missing calls."""
    limit = max(ploidy, DIPLOID) / 2 + _IMPUTATION_TOLERANCE
    if values.min(initial=0) > -_IMPUTATION_TOLERANCE or values.max() >= limit:
        return False
    if values.min() <= -limit and -1 not in values:
        return False
    if ploidy == 1:  # a haploid has no heterozygote, so frequent zeros are an allele
        return bool(counts[values == 0].sum() < counts[values < 0].sum())
    if _has_rare_allele_counts(values, counts):
        logger.warning(
            f"{source_name} has no genotype of {ploidy}, but too many zeros for 0 to be the heterozygote. "
            "It is read as counts of rare alleles, with negative values for missing calls"
        )
        return False
    return True


def _infer_ploidy(source_name: str, genotypes: np.ndarray, counts: np.ndarray, hints: ReadHints) -> int:
    """Return the ploidy of `genotypes` without --ploidy. Raise InputError for a centered polyploid of unknown one."""
    is_centered_polyploid = all(
        counts[genotypes.round() == value].sum() > _MIN_GENOTYPE_FRACTION * counts.sum() for value in (-1, -2)
    )
    if is_centered_polyploid and hints.fallback_ploidy is None:
        raise InputError(
            f"{source_name} has many genotypes of both -1 and -2. For polyploids coded -N/2 to N/2, pass --ploidy N. "
            "If both values mean a missing call, pass --ploidy 2. Mean-centered genotypes are not read."
        )
    is_polyploid = is_centered_polyploid or genotypes.max(initial=0) > DIPLOID + _IMPUTATION_TOLERANCE
    return hints.fallback_ploidy if is_polyploid and hints.fallback_ploidy else DIPLOID


def infer_numeric_coding(source_name: str, values: np.ndarray, counts: np.ndarray, hints: ReadHints) -> NumericCoding:
    """Return the coding of a matrix in which the finite `values` occur `counts` times, or raise InputError."""
    ploidy = hints.ploidy or DIPLOID
    missing_codes: list[float] = [code for code in _MISSING_CODES if not 0 < code <= ploidy]
    if ploidy == DIPLOID and not ((values > ploidy + _IMPUTATION_TOLERANCE) & (values < _BLUPF90_MISSING_CODE)).any():
        missing_codes.append(_BLUPF90_MISSING_CODE)
    is_genotype = ~np.isin(values, missing_codes)
    genotypes = values[is_genotype]
    if hints.ploidy is None:
        ploidy = _infer_ploidy(source_name, genotypes, counts[is_genotype], hints)
    offset = 0.0
    factor = 1.0
    if _is_centered(genotypes, counts[is_genotype], ploidy, source_name):
        offset = 1.0 if np.abs(genotypes).max() < 1 + _IMPUTATION_TOLERANCE else max(ploidy / 2, 1)
        factor = ploidy / (2 * offset)
        logger.info(f"{source_name} is coded {-offset:g} to {offset:g}, which is read as 0 to {ploidy} copies")
    else:
        is_negative = genotypes <= -_IMPUTATION_TOLERANCE
        missing_codes += genotypes[is_negative & (genotypes == genotypes.round())].tolist()
    is_missing = np.isin(values, missing_codes)
    _check_range(source_name, values[~is_missing], NumericCoding(ploidy, offset, factor))
    if is_missing.any():
        codes = " and ".join(f"{code:g}" for code in np.unique(values[is_missing]))
        logger.info(f"{source_name}: {counts[is_missing].sum():,} cells of {codes} are missing calls")
    maximum = values[~is_missing].max(initial=0)
    if ploidy > DIPLOID and not offset and maximum <= DIPLOID and counts.sum() >= _MIN_CALL_COUNT:
        raise InputError(
            f"{source_name} has no genotype above {maximum:g}, but --ploidy {ploidy} means 0 to {ploidy} copies. "
            "Omit --ploidy for diploid coding, or rescale the values to copies."
        )
    return NumericCoding(ploidy, offset, factor, tuple(np.unique(values[is_missing]).tolist()))


def _check_range(source_name: str, genotypes: np.ndarray, coding: NumericCoding) -> None:
    """Raise InputError if any of `genotypes` is far outside the range of `coding`. Warn if some will be clipped."""
    copies = (genotypes + coding.offset) * coding.factor
    excess = np.maximum(-copies, copies - coding.ploidy)
    if excess.max(initial=0) <= _ROUNDING_TOLERANCE:
        return
    value = genotypes[excess.argmax()]
    if excess.max() < _IMPUTATION_TOLERANCE * coding.factor:
        logger.warning(f"{source_name}: imputed values such as {value:g} are clipped to 0 to {coding.ploidy} copies")
        return
    remedy = (
        f"If the samples are polyploid, pass --ploidy, such as --ploidy {np.ceil(value):g}. "
        if value > coding.ploidy and not coding.offset
        else "Centered or standardized genotypes are not read. "
    )
    raise InputError(
        f"{source_name}: a genotype is {value:g}, but must count 0 to {coding.ploidy} copies of an allele, or be coded "
        f"-1/0/1. {remedy}If {value:g} means a missing call, write NA."
    )
