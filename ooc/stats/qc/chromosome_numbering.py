"""Deciding from genotypes whether chromosomes 23 to 26 are autosomes or PLINK's codes for X, Y, XY and MT.

Each test compares one of those chromosomes with control autosomes, because inbred lines are homozygous everywhere.
"""

import numpy as np

from ooc.formats import chromosomes
from ooc.formats.chromosomes import HUMAN_AUTOSOME_COUNT, MALE
from ooc.genotypes.view import Genotypes
from ooc.run_record import get_logger
from ooc.stats.qc.heterozygosity import (
    MAX_OUTBRED_F,
    MIN_HAPLOID_F,
    Heterozygosity,
    count_genotypes,
    estimate_frequency,
    measure_heterozygosity,
)

logger = get_logger(__name__)

_X_CODE = 23
_Y_CODE = 24
_MT_CODES = (25, 26)  # GWAS-SSF's and PLINK's
_CONTROL_COUNT = 3
_MAX_VARIANTS_PER_CHROMOSOME = 2000
_MAX_HAPLOID_RATIO = 0.25  # of diploid heterozygosity: errors and the pseudo-autosomal region leave some on X
_MIN_POOLED_HET_COUNT = 10  # heterozygotes that a group of diploid samples would have
_MIN_SAMPLE_HET_COUNT = 5  # the same for one sample
_MIN_HAPLOID_FRACTION = 0.05  # of samples, to recognise X without recorded sex
_MIN_HAPLOID_COUNT = 5
_MIN_EXCESS_OVER_CONTROLS = 4
_MIN_UNCALLED_FRACTION = 0.25  # of samples, to recognise Y


def _measure_chromosome(genotypes: Genotypes, is_on_chromosome: np.ndarray) -> Heterozygosity:
    indices = np.flatnonzero(is_on_chromosome)
    thinned = genotypes.select(variants=indices[:: 1 + len(indices) // _MAX_VARIANTS_PER_CHROMOSOME])
    return measure_heterozygosity(thinned, estimate_frequency(count_genotypes(thinned)))


def _compute_het_ratio(heterozygosity: Heterozygosity, is_member: np.ndarray) -> float:
    """Return observed / expected heterozygotes, pooled over the samples in the mask `is_member`."""
    return heterozygosity.observed[is_member].sum() / max(heterozygosity.expected[is_member].sum(), 1)


def _is_group_haploid(candidate: Heterozygosity, is_member: np.ndarray, diploid_ratio: float) -> bool:
    """Test whether outbred samples lack the heterozygotes that `diploid_ratio`, from `_compute_het_ratio`, predicts."""
    expected_count = diploid_ratio * candidate.expected[is_member].sum()
    return bool(
        diploid_ratio >= 1 - MAX_OUTBRED_F
        and expected_count >= _MIN_POOLED_HET_COUNT
        and candidate.observed[is_member].sum() <= _MAX_HAPLOID_RATIO * expected_count
    )


def _count_homozygous_samples(heterozygosity: Heterozygosity) -> int:
    return int(((heterozygosity.inbreeding > MIN_HAPLOID_F) & (heterozygosity.expected >= _MIN_SAMPLE_HET_COUNT)).sum())


def _find_x_evidence(candidate: Heterozygosity, controls: list[Heterozygosity], is_male: np.ndarray) -> str | None:
    diploid_ratios = [_compute_het_ratio(control, is_male) for control in controls]
    if not controls:
        diploid_ratios = [1.0 if is_male.all() else _compute_het_ratio(candidate, ~is_male)]
    if _is_group_haploid(candidate, is_male, float(np.median(diploid_ratios))):
        return "recorded males are not heterozygous on 23"
    if not controls:
        return None
    is_outbred = ~(np.median([control.inbreeding for control in controls], axis=0) > MAX_OUTBRED_F)
    homozygous_count = _count_homozygous_samples(Heterozygosity(*(counts[is_outbred] for counts in candidate)))
    control_count = max(_count_homozygous_samples(control) for control in controls)
    min_count = max(_MIN_HAPLOID_COUNT, _MIN_HAPLOID_FRACTION * len(is_male), _MIN_EXCESS_OVER_CONTROLS * control_count)
    if homozygous_count >= min_count:
        return f"{homozygous_count:,} samples are heterozygous on other chromosomes but not on 23"
    return None


def _find_evidence(genotypes: Genotypes) -> str | None:
    """Return the evidence that 23 to 26 are X, Y, XY and MT, or None. Reads at most seven thinned chromosomes."""
    numbers = chromosomes.parse_chromosome_numbers(genotypes.variants["chrom"])
    control_numbers = np.unique(numbers[(numbers > 0) & (numbers <= HUMAN_AUTOSOME_COUNT)])[-_CONTROL_COUNT:]
    controls = [_measure_chromosome(genotypes, numbers == number) for number in control_numbers]
    is_male = genotypes.samples["sex"].to_numpy() == MALE
    evidence = _find_x_evidence(_measure_chromosome(genotypes, numbers == _X_CODE), controls, is_male)
    if evidence or not controls:
        return evidence
    is_genotyped = np.all([control.called > 0 for control in controls], axis=0)
    diploid_ratio = float(np.median([_compute_het_ratio(control, is_genotyped) for control in controls]))
    for number in np.intersect1d(numbers, [_Y_CODE, *_MT_CODES]):
        candidate = _measure_chromosome(genotypes, numbers == number)
        if _is_group_haploid(candidate, is_genotyped, diploid_ratio):
            return f"samples are heterozygous on other chromosomes but not on {number}"
        if number == _Y_CODE:
            uncalled_count = (is_genotyped & ~is_male & (candidate.called == 0)).sum()
            has_no_heterozygotes = candidate.observed.sum() <= _MAX_HAPLOID_RATIO * candidate.expected.sum()
            if has_no_heterozygotes and uncalled_count >= _MIN_UNCALLED_FRACTION * len(is_male):
                return f"{uncalled_count:,} samples have no call on 24"
    return None


def infer_autosome_count(genotypes: Genotypes) -> int | None:
    """Return 22 if chromosomes 23 to 26 are X, Y, XY and MT, or None if every numbered chromosome is an autosome.

    The evidence comes from the selected samples at any variants of the source.
    """
    if not chromosomes.may_be_human_numbering(genotypes.source.variants["chrom"]):
        return None
    if chromosomes.parse_chromosome_numbers(genotypes.variants["chrom"]).max() <= HUMAN_AUTOSOME_COUNT:
        return None
    evidence = _find_evidence(genotypes.get_source_view().stream().select(genotypes.sample_indices))
    if evidence is None:
        logger.info("Chromosomes 23 to 26 are read as autosomes: none is haploid. --autosomes 22 overrides this.")
        return None
    logger.warning(f"Chromosomes 23 to 26 are read as X, Y, XY and MT: {evidence}. --autosomes N overrides this.")
    return HUMAN_AUTOSOME_COUNT
