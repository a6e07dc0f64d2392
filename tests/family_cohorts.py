"""Structured cohorts with sibships, LD and null chromosomes, simulated independently of ooc."""

import numpy as np
import pandas as pd

from tests.cohorts import DenseCohort

_POPULATION_FRACTIONS = (0.6, 0.25, 0.15)
_FST = 0.05
_LD_DECAY = 0.75  # probability that a haplotype reuses the previous variant's uniform draw
_CROSSOVERS_PER_CHROMOSOME = 1.5


def _simulate_chromosome(rng, frequencies, family_populations, family_indices):
    """Return int8 copies (variants, samples) of the children of two random parents per family."""
    variant_count = len(frequencies)
    uniforms = rng.random((variant_count, 4, len(family_populations)), np.float32)
    is_reused = rng.random(uniforms.shape, np.float32) < _LD_DECAY
    for index in range(1, variant_count):
        np.copyto(uniforms[index], uniforms[index - 1], where=is_reused[index])
    haplotypes = (uniforms < frequencies[:, None, family_populations])[:, :, family_indices]
    switches = rng.random((variant_count, 2, len(family_indices)), np.float32)
    switches = switches < _CROSSOVERS_PER_CHROMOSOME / variant_count
    switches[0] = rng.random(switches.shape[1:]) < 0.5
    inherits_first = np.logical_xor.accumulate(switches, axis=0)
    return np.where(inherits_first, haplotypes[:, :2], haplotypes[:, 2:]).sum(axis=1, dtype=np.int8)


def simulate_family_cohort(
    sample_count, variant_count, *, related_fraction=0.6, family_size=4, chromosome_count=10, min_frequency=0.05, seed=0
):
    """Return a `DenseCohort`, and a table of each variant's true effect per copy on `sparse`, `mixed` and `dense`.

    Those traits have h2 0.5 from the odd chromosomes, and a population effect. The binary traits `common` (25% cases)
    and `rare` (1%) are thresholds of `mixed`.
    """
    rng = np.random.default_rng(seed)
    family_count = int(related_fraction * sample_count / family_size)
    singleton_count = sample_count - family_count * family_size
    family_indices = np.r_[np.repeat(np.arange(family_count), family_size), family_count + np.arange(singleton_count)]
    family_populations = rng.choice(3, family_count + singleton_count, p=_POPULATION_FRACTIONS)
    ancestral = np.exp(rng.uniform(np.log(min_frequency), np.log(0.5), (variant_count, 1)))
    frequencies = rng.beta(ancestral * (1 / _FST - 1), (1 - ancestral) * (1 / _FST - 1), (variant_count, 3))
    chromosomes = 1 + np.arange(variant_count) * chromosome_count // variant_count
    copies = np.concatenate(
        [
            _simulate_chromosome(rng, frequencies[chromosomes == chromosome], family_populations, family_indices)
            for chromosome in range(1, chromosome_count + 1)
        ]
    )
    samples = pd.DataFrame({"FID": [f"f{i}" for i in family_indices], "IID": [f"i{i}" for i in range(sample_count)]})
    samples["sex"] = rng.integers(1, 3, sample_count)
    table = samples.assign(fold=1)
    effects = pd.DataFrame(index=range(variant_count))
    candidates = np.flatnonzero((chromosomes % 2 == 1) & (ancestral[:, 0] > 0.05))
    for name, causal_count in {"sparse": 30, "mixed": 300, "dense": len(candidates)}.items():
        causal = rng.permutation(candidates)[:causal_count]
        weights = rng.normal(size=len(causal)) / np.sqrt(ancestral * (1 - ancestral))[causal, 0]
        values = weights.astype(np.float32) @ copies[causal]
        scale = np.sqrt(0.5) / values.std()
        effects[name] = np.bincount(causal, weights * scale, variant_count)
        environment = 0.4 * (family_populations[family_indices] == 1) + 0.2 * samples["sex"]
        table[name] = values * scale + environment + rng.normal(0, np.sqrt(0.5), sample_count)
    for name, case_fraction in {"common": 0.25, "rare": 0.01}.items():
        table[name] = (table["mixed"] > table["mixed"].quantile(1 - case_fraction)).astype(int)
    indices = np.arange(variant_count)
    variants = pd.DataFrame({"chrom": chromosomes.astype(str), "pos": 10_000 * (indices + 1)})
    variants = variants.assign(id=[f"rs{index}" for index in indices], ref="A", alt="G")
    return DenseCohort(copies, samples, variants, table), effects
