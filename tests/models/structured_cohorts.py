"""Seeded cohorts with populations or families, split into training and new samples. No code of ooc makes them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import ooc


@dataclass
class SplitCohort:
    copies: np.ndarray  # float32 (variants, samples)
    table: pd.DataFrame  # IID, group, y (heritable) and env (differs between groups, with no causal variant)
    training_count: int  # the first samples

    @property
    def new_table(self):
        return self.table[self.training_count :].reset_index(drop=True)

    def open_samples(self, sample_slice, variant_mask=slice(None)):
        index = np.arange(len(self.copies))
        variants = pd.DataFrame({"chrom": (1 + 20 * index // len(index)).astype(str), "pos": 5000 * (index + 1)})
        variants = variants.assign(id=[f"rs{number}" for number in index], ref="A", alt="G")[variant_mask]
        return ooc.open(
            self.copies[:, sample_slice][variant_mask],
            samples=self.table[["IID"]][sample_slice].reset_index(drop=True),
            variants=variants.reset_index(drop=True),
        )

    def open_new(self, variant_mask=slice(None)):
        return self.open_samples(slice(self.training_count, None), variant_mask)

    def fit(self, **options):
        defaults = {"pheno": self.table, "trait": "y", "pcs": 3, "folds": 5, "hwe": 0, "threads": 1}
        return ooc.fit(self.open_samples(slice(self.training_count)), **defaults | options)


def add_traits(rng, copies, groups, training_count, causal_count):
    causal = copies[rng.choice(len(copies), causal_count, replace=False)]
    genetic = rng.normal(size=causal_count) @ causal
    genetic -= pd.Series(genetic).groupby(groups == 1).transform("mean").to_numpy()
    table = pd.DataFrame({"IID": [f"s{index}" for index in range(len(groups))], "group": groups})
    table["y"] = genetic / genetic.std() + 0.8 * rng.normal(size=len(groups)) + (groups == 1)
    table["env"] = 2.0 * (groups == 1) + rng.normal(size=len(groups))
    return SplitCohort(copies.astype(np.float32), table, training_count)


def simulate_populations(training_count, new_count, variant_count, causal_count, linkage=0.7, seed=0):
    """Draw two Balding-Nichols populations. Group 1 is a fifth of the samples, and has drifted far more."""
    rng = np.random.default_rng(seed)
    groups = (np.arange(training_count + new_count) % 5 == 0).astype(int)
    ancestral = rng.uniform(0.15, 0.85, (variant_count, 1))
    concentration = 1 / np.array([0.02, 0.3]) - 1
    frequencies = rng.beta(ancestral * concentration, (1 - ancestral) * concentration)
    uniforms = rng.random((variant_count, 2, len(groups)), np.float32)
    for index in range(1, variant_count):
        np.copyto(uniforms[index], uniforms[index - 1], where=rng.random((2, len(groups)), np.float32) < linkage)
    copies = (uniforms < frequencies[:, None, groups]).sum(axis=1)
    return add_traits(rng, copies, groups, training_count, causal_count)


def simulate_families(training_count, new_count, variant_count, family_count, seed=0):
    """Draw full-sib families, each with both training and new samples. There are 40 independent segments."""
    rng = np.random.default_rng(seed)
    groups = np.arange(training_count + new_count) % family_count
    haplotypes = rng.random((variant_count, family_count, 2, 2)) < rng.uniform(0.2, 0.8, (variant_count, 1, 1, 1))
    index = np.arange(variant_count)
    inherited = rng.integers(2, size=(2, 40, len(groups)))[:, 40 * index // variant_count]
    copies = sum(haplotypes[index[:, None], groups, parent, inherited[parent]].astype(int) for parent in range(2))
    return add_traits(rng, copies, groups, training_count, variant_count // 4)
