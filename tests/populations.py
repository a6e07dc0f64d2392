"""Structured cohorts with known relatives, simulated independently of ooc."""

from dataclasses import replace

import numpy as np

from tests.cohorts import simulate_cohort


def draw_frequencies(rng, variant_count, population_count, fst):
    """Draw Balding-Nichols allele frequencies (variants, populations)."""
    ancestral = rng.uniform(0.05, 0.95, (variant_count, 1))
    concentration = (1 - fst) / fst
    return rng.beta(ancestral * concentration, (1 - ancestral) * concentration, (variant_count, population_count))


def draw_haplotypes(rng, frequencies, proportions):
    """Draw boolean haplotypes (2, variants, samples) for ancestry `proportions` (samples, populations)."""
    probabilities = (frequencies @ proportions.T).clip(0, 1)
    return rng.random((2, *probabilities.shape), np.float32) < probabilities


def draw_populations(rng, sizes, variant_count, fst=0.1):
    """Draw the haplotypes of unrelated samples from populations of the given `sizes`, in that order."""
    proportions = np.eye(len(sizes)).repeat(sizes, axis=0)
    return draw_haplotypes(rng, draw_frequencies(rng, variant_count, len(sizes), fst), proportions)


def draw_children(rng, haplotypes, mothers, fathers):
    """Draw the haplotypes of one child for each index in `mothers` and `fathers`, with unlinked variants."""
    parents = haplotypes[:, :, mothers], haplotypes[:, :, fathers]
    return np.stack([np.where(rng.random(parent.shape[1:]) < 0.5, *parent) for parent in parents])


def build_cohort(haplotypes):
    """Build a `DenseCohort` cohort from `haplotypes`. Its traits are unrelated to the genotypes."""
    _, variant_count, sample_count = haplotypes.shape
    variants = simulate_cohort(4, variant_count).variants
    return replace(simulate_cohort(sample_count, 20), copies=haplotypes.sum(axis=0).astype(float), variants=variants)
