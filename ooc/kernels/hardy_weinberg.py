"""Exact tests of Hardy-Weinberg equilibrium, for diploid samples alone or together with haploid samples."""

import math

import numpy as np

from ooc.kernels.jit import kernel

_NEGLIGIBLE_TERM = 1e-18  # relative to the first term of a tail
_LOG_NEGLIGIBLE_TERM = -25.0  # relative to the probability of the observed counts
_LOG_UNDERFLOW = -760.0
_TIE_TOLERANCE = 1e-9  # counts exactly as likely as the observed ones belong to the tail


@kernel
def _compute_log_probability(het_count: int, minor_count: int, sample_count: int, log_factorial: np.ndarray) -> float:
    """Return log P(`het_count` heterozygotes | `minor_count` minor alleles in `sample_count` diploid samples)."""
    minor_hom_count = (minor_count - het_count) // 2
    major_hom_count = sample_count - het_count - minor_hom_count
    genotype_term = log_factorial[het_count] + log_factorial[minor_hom_count] + log_factorial[major_hom_count]
    return (
        het_count * math.log(2)
        + log_factorial[sample_count]
        - genotype_term
        - _compute_log_binomial(2 * sample_count, minor_count, log_factorial)
    )


@kernel
def _compute_log_binomial(total: int, chosen: int, log_factorial: np.ndarray) -> float:
    return log_factorial[total] - log_factorial[chosen] - log_factorial[total - chosen]


@kernel
def _sum_tail(het_count: int, step: int, minor_count: int, sample_count: int) -> float:
    """Sum the probabilities from `het_count` outwards in steps of `step` (2 or -2), relative to that of `het_count`."""
    total = term = 1.0
    while 0 <= het_count + step <= minor_count and term > _NEGLIGIBLE_TERM:
        minor_hom_count = (minor_count - het_count) // 2
        major_hom_count = sample_count - het_count - minor_hom_count
        if step > 0:
            term *= 4.0 * minor_hom_count * major_hom_count / ((het_count + 1.0) * (het_count + 2.0))
        else:
            term *= het_count * (het_count - 1.0) / (4.0 * (minor_hom_count + 1.0) * (major_hom_count + 1.0))
        total += term
        het_count += step
    return total


@kernel
def _sum_below_threshold(log_threshold: float, alt_count: int, sample_count: int, log_factorial: np.ndarray) -> float:
    """Sum the probabilities of all heterozygote counts that are at most exp(`log_threshold`), relative to that value.

    The distribution is conditional on `alt_count` ALT alleles in `sample_count` diploid samples, and is unimodal.
    """
    minor_count = min(alt_count, 2 * sample_count - alt_count)
    mode = min(minor_count, int((minor_count + 1.0) * (2 * sample_count - minor_count + 1.0) / (2 * sample_count + 3)))
    mode += (minor_count - mode) % 2
    if _compute_log_probability(mode, minor_count, sample_count, log_factorial) <= log_threshold:
        return math.exp(-log_threshold)
    total = 0.0
    for step in (-2, 2):
        excluded_count = mode
        tail_count = minor_count + 2 if step > 0 else minor_count % 2 - 2
        while abs(tail_count - excluded_count) > 2:  # bisect for the start of this tail
            middle = excluded_count + 2 * ((tail_count - excluded_count) // 4)
            if _compute_log_probability(middle, minor_count, sample_count, log_factorial) <= log_threshold:
                tail_count = middle
            else:
                excluded_count = middle
        if 0 <= tail_count <= minor_count:
            log_first_term = _compute_log_probability(tail_count, minor_count, sample_count, log_factorial)
            total += math.exp(log_first_term - log_threshold) * _sum_tail(tail_count, step, minor_count, sample_count)
    return total


@kernel
def _compute_log_p(diploid_counts: np.ndarray, haploid_counts: np.ndarray, log_factorial: np.ndarray) -> float:
    """Return one variant's log p. Sum over the splits of its ALT alleles between haploid and diploid samples."""
    diploid_total = diploid_counts[0] + diploid_counts[1] + diploid_counts[2]
    haploid_total = haploid_counts[0] + haploid_counts[2]
    diploid_alt_count = diploid_counts[1] + 2 * diploid_counts[2]
    alt_count = diploid_alt_count + haploid_counts[2]
    log_split_count = _compute_log_binomial(2 * diploid_total + haploid_total, alt_count, log_factorial)
    minor_count = min(diploid_alt_count, 2 * diploid_total - diploid_alt_count)
    log_observed = (
        _compute_log_probability(diploid_counts[1], minor_count, diploid_total, log_factorial)
        + _compute_log_binomial(haploid_total, haploid_counts[2], log_factorial)
        + _compute_log_binomial(2 * diploid_total, diploid_alt_count, log_factorial)
        - log_split_count
    )
    if haploid_total and log_observed < _LOG_UNDERFLOW:
        return log_observed
    log_threshold = log_observed + _TIE_TOLERANCE + 4e-15 * log_factorial[2 * diploid_total + haploid_total]
    total = 0.0
    for haploid_alt_count in range(max(0, alt_count - 2 * diploid_total), min(alt_count, haploid_total) + 1):
        remaining_count = alt_count - haploid_alt_count
        log_split_probability = (
            _compute_log_binomial(haploid_total, haploid_alt_count, log_factorial)
            + _compute_log_binomial(2 * diploid_total, remaining_count, log_factorial)
            - log_split_count
        )
        if log_split_probability > log_threshold + _LOG_NEGLIGIBLE_TERM:
            total += _sum_below_threshold(
                log_threshold - log_split_probability, remaining_count, diploid_total, log_factorial
            )
    return min(0.0, log_threshold + math.log(total))


@kernel
def compute_hardy_weinberg_log_p(diploid_counts: np.ndarray, haploid_counts: np.ndarray) -> np.ndarray:
    """Return the natural log of each variant's two-sided p, without mid-p.

    Both arguments are int64 (variants, 3 or more): samples with 0, 1 and 2 copies of ALT. Haploid calls are coded 0 or
    2, and heterozygous ones are ignored. p is the probability, given the allele count, of the outcomes no likelier than
    the observed one. With haploid samples this is the test of Graffelman and Weir (2016), and a p that underflows
    float64 is replaced by its lower bound, the probability of the observed outcome.
    """
    max_allele_count = 0
    for variant in range(len(diploid_counts)):
        allele_count = 2 * diploid_counts[variant, :3].sum() + haploid_counts[variant, :3].sum()
        max_allele_count = max(max_allele_count, allele_count)
    log_factorial = np.empty(max_allele_count + 1)
    for count in range(max_allele_count + 1):
        log_factorial[count] = math.lgamma(count + 1)
    log_p = np.empty(len(diploid_counts))
    for variant in range(len(diploid_counts)):
        log_p[variant] = _compute_log_p(diploid_counts[variant], haploid_counts[variant], log_factorial)
    return log_p
