"""Small cohorts with known relatives, simulated independently of ooc."""

from dataclasses import replace

import numpy as np

from tests.cohorts import simulate_cohort, standardize_copies


def simulate_sibships(
    family_count=40, family_size=3, singleton_count=80, variant_count=4000, seed=0, missing_rate=0.01, h2=0.9
):
    """Simulate full siblings and unrelated samples of one population, in random order. The table adds `family`."""
    rng = np.random.default_rng(seed)
    family_indices = rng.permutation(
        np.r_[np.repeat(np.arange(family_count), family_size), family_count + np.arange(singleton_count)]
    )
    parent_haplotypes = rng.random((variant_count, 2, 2, family_count + singleton_count)) < rng.uniform(
        0.1, 0.9, (variant_count, 1, 1, 1)
    )
    inherits_first = rng.random((variant_count, 2, len(family_indices))) < 0.5
    copies = (
        np.where(
            inherits_first, parent_haplotypes[:, 0][..., family_indices], parent_haplotypes[:, 1][..., family_indices]
        )
        .sum(axis=1)
        .astype(float)
    )
    genetic_values = standardize_copies(copies) @ rng.normal(size=variant_count)
    y = np.sqrt(h2) * genetic_values / genetic_values.std() + np.sqrt(1 - h2) * rng.normal(size=len(family_indices))
    copies[rng.random(copies.shape) < missing_rate] = np.nan
    cohort = simulate_cohort(len(family_indices), variant_count, seed)
    table = cohort.table.assign(
        y=y, disease=(y > np.quantile(y, 0.8)).astype(int), family=[f"k{index}" for index in family_indices]
    )
    return replace(cohort, copies=copies, table=table)


def compute_dense_grm(copies):
    """Return the GRM Z Z' / variants (samples, samples) of `copies` (variants, samples)."""
    z = standardize_copies(copies)
    return z @ z.T / len(copies)
