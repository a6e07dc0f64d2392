import itertools
import math
from fractions import Fraction

import numpy as np

from ooc.kernels.hardy_weinberg import compute_hardy_weinberg_log_p


def compute_exact_log_p(hom_ref_count, hets, hom_alt_count):
    sample_count = hom_ref_count + hets + hom_alt_count
    ref_count = hets + 2 * hom_ref_count
    weights = {
        h: Fraction(
            2**h, math.prod(map(math.factorial, [h, (ref_count - h) // 2, sample_count - h - (ref_count - h) // 2]))
        )
        for h in range(ref_count % 2, min(ref_count, 2 * sample_count - ref_count) + 1, 2)
    }
    p = sum(weight for weight in weights.values() if weight <= weights[hets]) / sum(weights.values())
    return math.log(p.numerator) - math.log(p.denominator)


def test_hardy_weinberg_matches_rational_arithmetic():
    counts = [*itertools.product(range(9), repeat=3), (700, 0, 600), (0, 1200, 0), (30, 300, 500), (500, 30, 1)]
    expected = [compute_exact_log_p(*row) for row in counts]
    actual = compute_hardy_weinberg_log_p(np.array(counts), np.zeros_like(counts))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def compute_exact_x_log_p(female_counts, male_ref_count, male_alt_count):
    """Enumerate all outcomes with the observed allele count, each weighted by its number of arrangements."""
    female_total = sum(female_counts)
    male_total = male_ref_count + male_alt_count
    alt_count = female_counts[1] + 2 * female_counts[2] + male_alt_count
    weights = {
        (hets, homs): 2**hets * math.comb(female_total, hets) * math.comb(female_total - hets, homs) * male_weight
        for hets in range(female_total + 1)
        for homs in range(female_total - hets + 1)
        if alt_count >= hets + 2 * homs and (male_weight := math.comb(male_total, alt_count - hets - 2 * homs))
    }
    tail = sum(weight for weight in weights.values() if weight <= weights[tuple(female_counts[1:])])
    return math.log(tail) - math.log(sum(weights.values()))


def test_hardy_weinberg_with_haploid_samples_matches_enumeration():
    counts = [*itertools.product(range(4), repeat=5), (40, 45, 15, 70, 30), (50, 0, 50, 3, 90), (90, 9, 1, 0, 80)]
    expected = [compute_exact_x_log_p(row[:3], *row[3:]) for row in counts]
    haploid_counts = np.array([(row[3], 2, row[4]) for row in counts])  # the 2 heterozygous calls are ignored
    actual = compute_hardy_weinberg_log_p(np.array([row[:3] for row in counts]), haploid_counts)
    np.testing.assert_allclose(actual, expected, atol=1e-8)
