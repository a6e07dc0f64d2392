"""Check a GWAS's frequencies and sample sizes against its LD reference, and convert z-scores to correlations."""

from typing import NamedTuple

import numpy as np

from ooc.errors import InputError
from ooc.predictors.sumstats.alignment import AlignedGwas
from ooc.predictors.sumstats.reference import LdReference
from ooc.run_record import add_counts, get_logger
from ooc.stats.sumstats.frequencies import MAX_MATCHED_FST, estimate_fst, find_frequency_outliers

logger = get_logger(__name__)

# Limits on the sample size that a standard error implies, relative to the stated one.
_MIN_IMPLIED_SIZE_RATIO = 0.8  # below it, the implied size is used
_MAX_IMPLIED_SIZE_RATIO = 4.0  # above it, the standard error is too small to be right
_FULL_SIZE_QUANTILE = 0.75
_MIN_FULL_SIZE_FRACTION = 0.9


class CheckedGwas(NamedTuple):
    """The statistics of a GWAS that passed the checks, for the ALT alleles of a reference. Arrays are (variants,)."""

    name: str
    label: str
    correlations: np.ndarray  # with the trait; NaN for a variant that is absent or failed
    sample_sizes: np.ndarray  # NaN likewise
    genotype_deviations: np.ndarray  # sqrt(2p(1 - p)) in the GWAS if it gives p, or else in the reference
    trait_deviation: float  # in the units of the file's effects; 1 for z-scores
    fst: float  # between the GWAS and the reference; NaN if the file has no frequencies


def check_gwas(gwas: AlignedGwas, variant_indices: np.ndarray, reference: LdReference) -> CheckedGwas:
    """Check the `variant_indices` of `gwas`, which are the variants of `reference`. Log and count the outcome."""
    z, sample_sizes, gwas_frequency, standard_errors = (
        values[variant_indices] for values in (gwas.z, gwas.sample_sizes, gwas.frequency, gwas.standard_errors)
    )
    gwas_frequency[(gwas_frequency <= 0) | (gwas_frequency >= 1)] = np.nan  # rounded, or a missing-value code
    sample_count = reference.genotypes.n_samples
    fst = estimate_fst(gwas_frequency, reference.frequency, sample_count)
    if fst > MAX_MATCHED_FST:
        logger.warning(
            f"{gwas.name}: the GWAS and the LD reference {reference.genotypes.source.name} differ in ancestry "
            f"(Fst {fst:.3f}), which lowers the score's accuracy. Give --ld-reference genotypes of the GWAS's ancestry."
        )
    is_frequency_outlier = find_frequency_outliers(gwas_frequency, reference.frequency, sample_count, fst)

    has_frequency = ~np.isnan(gwas_frequency)
    frequency = np.where(has_frequency, gwas_frequency, reference.frequency)
    genotype_variances = 2 * frequency * (1 - frequency)
    # With an inferred n the trait's variance is unknown, and so is the part of it that a variant explains.
    explained_chi2 = 0 if gwas.is_sample_size_inferred else z**2
    trait_variances = standard_errors**2 * (sample_sizes + explained_chi2) * genotype_variances
    known_variances = trait_variances[trait_variances > 0]
    trait_variance = float(np.median(known_variances)) if len(known_variances) else 1.0
    size_ratios = np.where(has_frequency & (trait_variances > 0), trait_variance / trait_variances.clip(min=1e-300), 1)
    has_small_error = (size_ratios > _MAX_IMPLIED_SIZE_RATIO) & ~is_frequency_outlier
    sample_sizes = np.where(size_ratios < _MIN_IMPLIED_SIZE_RATIO, sample_sizes * size_ratios, sample_sizes)

    is_used = ~np.isnan(z) & ~is_frequency_outlier & ~has_small_error
    if not is_used.any():
        raise InputError(f"{gwas.name}: no variant is left after the checks against the LD reference.")
    used_sizes = sample_sizes[is_used]
    counts = {
        "reference_samples": sample_count,
        "reference_variants": len(z),
        "absent": int(np.isnan(z).sum()),
        "frequency_mismatch": int(is_frequency_outlier.sum()),
        "standard_error_mismatch": int(has_small_error.sum()),
        "low_n": int((used_sizes < _MIN_FULL_SIZE_FRACTION * np.quantile(used_sizes, _FULL_SIZE_QUANTILE)).sum()),
        "ancestry_mismatch": int(fst > MAX_MATCHED_FST),
    }
    add_counts({f"{gwas.label}.sumstats_{name}": count for name, count in counts.items()})
    logger.info(
        f"{gwas.name}: lacks {counts['absent']:,} of the reference's {len(z):,} variants; left out "
        f"{counts['frequency_mismatch']:,} whose frequency contradicts the reference and "
        f"{counts['standard_error_mismatch']:,} whose standard error is too small for their n; "
        f"{counts['low_n']:,} have a smaller n and count less"
    )
    return CheckedGwas(
        gwas.name,
        gwas.label,
        np.where(is_used, z / np.sqrt(sample_sizes + explained_chi2), np.nan).astype(np.float32),
        np.where(is_used, sample_sizes, np.nan).astype(np.float32),
        np.sqrt(genotype_variances, dtype=np.float32),
        trait_variance**0.5,
        fst,
    )
