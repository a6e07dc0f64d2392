"""Align a GWAS to a table of variants: one z-score, sample size and frequency per variant, for its ALT allele."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ooc.errors import InputError
from ooc.formats.weights.reading import ExternalWeights
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.variants.matching import MIN_SHARED_VARIANT_FRACTION, MatchStatus, VariantMatch
from ooc.models.weight_checks import match_weights, plan_frequency_check
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_DEFAULT_SAMPLE_SIZE = 100_000  # for z-scores alone. The fit learns the scale of the effects, so it depends little on n
_FULL_SAMPLE_QUANTILE = 0.75  # of inferred sample sizes; larger values are taken as noise
# An inferred n outside these limits shows that the trait does not have variance 1.
_MIN_INFERRED_SIZE = 50
_MAX_INFERRED_SIZE = 1e8
_MIN_COMPARED_VARIANTS = 50
_MAX_MINOR_FREQUENCY_CORRELATION = -0.7  # between the stated and the true frequencies of major alleles
_MAX_MAJOR_FRACTION = 0.7  # of the effect alleles; with more, swapped allele columns explain minor frequencies too
_MAX_STANDARDIZED_SPREAD = 0.2  # of log(n SE^2), relative to that of the log heterozygosity
_MIN_RESIDUAL_VARIANCE = 0.05  # of the trait, beside one variant


@dataclass(frozen=True, eq=False)
class AlignedGwas:
    """A GWAS on given variants. Each array is float64 (variants,), for the ALT allele, and NaN where `z` is."""

    name: str  # the file's, for messages
    z: np.ndarray  # NaN for a variant that the GWAS lacks
    sample_sizes: np.ndarray  # effective, for a case-control GWAS
    frequency: np.ndarray  # in the GWAS; NaN also if the file has none
    standard_errors: np.ndarray  # of the effect per copy; NaN also if the file has no effects
    is_sample_size_inferred: bool

    @property
    def label(self) -> str:
        """The prefix of this GWAS's counts in run.json."""
        return Path(self.name).name

    @property
    def is_present(self) -> np.ndarray:
        return ~np.isnan(self.z)


def _require_overlap(file: ExternalWeights, match: VariantMatch) -> None:
    """Raise InputError if so few variants match that the genome builds must differ."""
    on_shared_chromosomes = int((match.status != MatchStatus.CHROMOSOME_ABSENT).sum())
    matched_count = int(match.is_matched.sum())
    if matched_count > MIN_SHARED_VARIANT_FRACTION * min(on_shared_chromosomes, len(match.cohort_variants)):
        return
    raise InputError(
        f"{file.name}: only {matched_count:,} of its {len(match.status):,} variants are among the "
        f"{len(match.cohort_variants):,} of the genotypes.{match.describe_unmatched()} Check that both are on one "
        "build. If the IDs agree but the positions do not, pass --match-by id."
    )


def _orient_minor_frequencies(name: str, frequency: np.ndarray, expected_frequency: np.ndarray) -> np.ndarray:
    """Return the effect alleles' `frequency`, corrected by `expected_frequency` if it is that of the minor alleles."""
    is_known = ~np.isnan(frequency + expected_frequency)
    is_major = is_known & (expected_frequency > 0.5)
    if (frequency > 0.5).any() or not _MIN_COMPARED_VARIANTS <= is_major.sum() <= _MAX_MAJOR_FRACTION * is_known.sum():
        return frequency
    covariance = np.cov(frequency[is_major], expected_frequency[is_major])
    if covariance[0, 1] >= _MAX_MINOR_FREQUENCY_CORRELATION * np.sqrt(covariance[0, 0] * covariance[1, 1]):
        return frequency
    logger.info(f"{name}: the frequencies are those of the minor alleles")
    return np.where(is_major, 1 - frequency, frequency)


def _has_standardized_effects(scaled_errors: np.ndarray, heterozygosity: np.ndarray) -> bool:
    """Return whether `scaled_errors`, sqrt(n) SE, ignore the frequency, as for effects per SD of the genotype."""
    is_known = (scaled_errors > 0) & (heterozygosity > 0)
    if is_known.sum() < _MIN_COMPARED_VARIANTS:
        return False
    error_spread, heterozygosity_spread = (
        np.ptp(np.log(np.quantile(values[is_known], [0.1, 0.9]))) for values in (scaled_errors**2, heterozygosity)
    )
    return bool(error_spread < _MAX_STANDARDIZED_SPREAD * heterozygosity_spread)


def _estimate_censored_z(
    effects: np.ndarray, z: np.ndarray, is_censored: np.ndarray, heterozygosity: np.ndarray, sample_sizes: np.ndarray
) -> np.ndarray:
    """Return `z` with the lower bounds at `is_censored` raised to what `effects` and the other rows imply."""
    scaled_effects = np.abs(effects) * np.sqrt(heterozygosity * np.nan_to_num(sample_sizes, nan=1))
    is_informative = ~is_censored & (scaled_effects > 0) & (z != 0)
    if not is_informative.any():
        return z
    score_z = scaled_effects / np.median(scaled_effects[is_informative] / np.abs(z[is_informative]))
    residual_variances = np.nan_to_num(1 - score_z**2 / sample_sizes, nan=1).clip(min=_MIN_RESIDUAL_VARIANCE)
    return np.where(is_censored, np.sign(z) * np.fmax(np.abs(z), score_z / np.sqrt(residual_variances)), z)


def _infer_sample_sizes(file: ExternalWeights, standard_errors: np.ndarray, heterozygosity: np.ndarray) -> np.ndarray:
    """Return 1 / (2p(1 - p) SE^2) for a trait of variance 1, or 4 times that for ratios. NaN where it is undefined."""
    variances = heterozygosity * standard_errors**2
    return (4 if file.has_ratios else 1) / np.where(variances > 0, variances, np.nan)


def _complete_sample_sizes(file: ExternalWeights, stated: np.ndarray, inferred: np.ndarray) -> np.ndarray:
    """Return a sample size for each row, from those `stated` by the file and those `inferred` from standard errors."""
    has_inferred = ~np.isnan(inferred)
    has_stated = ~np.isnan(stated)
    if not has_stated.any():
        full_size = np.quantile(inferred[has_inferred], _FULL_SAMPLE_QUANTILE) if has_inferred.any() else np.nan
        relative_sizes = np.fmin(inferred / full_size, 1)
        if _MIN_INFERRED_SIZE <= full_size <= _MAX_INFERRED_SIZE:
            logger.info(f"{file.name} has no sample sizes: its standard errors imply n = {full_size:,.0f}")
            return full_size * relative_sizes
        logger.warning(
            f"{file.name} has neither sample sizes nor standard errors that imply them: assuming n = "
            f"{_DEFAULT_SAMPLE_SIZE:,}. Give the GWAS's size with --sumstats-n."
        )
        return _DEFAULT_SAMPLE_SIZE * relative_sizes
    sample_sizes = np.where(has_stated, stated, np.median(stated[has_stated]))
    if file.has_ratios and has_inferred.any() and file.variants["effective_n"].isna().all():
        # The stated n is cases plus controls. The standard errors of log odds ratios give the effective fraction.
        sample_sizes *= min(1.0, float(np.median(inferred[has_inferred] / sample_sizes[has_inferred])))
    return sample_sizes


def _check_frequencies(file: ExternalWeights, match: VariantMatch, alt_frequency: np.ndarray) -> ExternalWeights:
    """Return `file` with the frequencies of its effect alleles. Raise InputError if its allele columns are swapped."""
    matched_frequency = np.where(match.is_matched, alt_frequency[match.variant_indices], np.nan)
    expected_frequency = np.where(match.is_swapped, 1 - matched_frequency, matched_frequency)
    frequency = _orient_minor_frequencies(file.name, file.variants["frequency"].to_numpy(), expected_frequency)
    file = replace(file, variants=file.variants.assign(frequency=frequency))
    if check := plan_frequency_check(file, match):
        check.verify_mean(2 * check.contrast @ np.nan_to_num(expected_frequency, nan=0.5), sample_count=np.inf)
    return file


def align_gwas(
    file: ExternalWeights, index: VariantIndex, alt_frequency: np.ndarray | None = None, match_by: str = "auto"
) -> AlignedGwas:
    """Align `file`, from `read_gwas`, to the variants of `index`. Either may lack most variants of the other.

    `alt_frequency` (variants,) is that of the genotypes. If it is given, a file whose frequencies show that its
    allele columns are swapped raises InputError, and it replaces absent frequencies in inferring sample sizes.
    """
    file, match = match_weights(file, index, 0, match_by, expects_unmatched=True)
    _require_overlap(file, match)
    if alt_frequency is not None:
        file = _check_frequencies(file, match, alt_frequency)
    is_used = match.is_matched.copy()
    # At a multi-allelic site, an effect of REF is not the negative of one ALT's effect unless the row names that ALT.
    is_used &= match.is_exact | (np.bincount(match.term_query_indices, minlength=len(is_used)) == 1)
    rows = np.flatnonzero(is_used)
    variant_indices = match.variant_indices[rows]
    is_swapped = match.is_swapped[rows]
    z, frequency, standard_errors, stated_sizes = (
        file.variants[name].to_numpy()[rows] for name in ("z", "frequency", "se", "n")
    )
    frequency = np.where(is_swapped, 1 - frequency, frequency)
    known_frequency = frequency
    if alt_frequency is not None:
        known_frequency = np.where(np.isnan(frequency), alt_frequency[variant_indices], frequency)
    heterozygosity = 2 * known_frequency * (1 - known_frequency)
    if not file.has_z_weights:
        effects = file.values[rows, 0]
        if (is_censored := file.variants["is_z_censored"].to_numpy()[rows]).any():
            z = _estimate_censored_z(effects, z, is_censored, heterozygosity, stated_sizes)
        implied_errors = np.abs(effects / np.where(z != 0, z, np.nan))
        standard_errors = np.where(implied_errors > 0, implied_errors, standard_errors)
    if _has_standardized_effects(standard_errors * np.sqrt(np.nan_to_num(stated_sizes, nan=1)), heterozygosity):
        logger.info(f"{file.name}: the effects are per standard deviation of the genotype")
        standard_errors = standard_errors / np.sqrt(np.where(heterozygosity > 0, heterozygosity, np.nan))
    sample_sizes = _complete_sample_sizes(
        file, stated_sizes, _infer_sample_sizes(file, standard_errors, heterozygosity)
    )

    def scatter(values: np.ndarray) -> np.ndarray:
        aligned = np.full(len(index.variants), np.nan)
        aligned[variant_indices] = values
        return aligned

    gwas = AlignedGwas(
        file.name,
        scatter(np.where(is_swapped, -z, z)),
        scatter(sample_sizes),
        scatter(frequency),
        scatter(standard_errors),
        is_sample_size_inferred=bool(np.isnan(stated_sizes).all()),
    )
    add_counts({f"{gwas.label}.sample_size": round(float(np.median(sample_sizes)))})
    return gwas
