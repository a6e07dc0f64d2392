"""A breeding population made by gene dropping, and dense float64 BLUP equations. Neither uses ooc."""

import numpy as np
import pandas as pd

from tests.cohorts import DenseCohort

_CHROMOSOME_COUNT = 5


def _draw_gametes(haplotypes, rng):
    """Return one recombinant of each (2, variants) pair of `haplotypes`, with a Morgan per chromosome."""
    sample_count, _, variant_count = haplotypes.shape
    rates = np.full(variant_count, _CHROMOSOME_COUNT / variant_count, np.float32)
    rates[:: -(-variant_count // _CHROMOSOME_COUNT)] = 0.5
    is_second = np.logical_xor.accumulate(rng.random((sample_count, variant_count), np.float32) < rates, axis=1)
    return np.where(is_second, haplotypes[:, 1], haplotypes[:, 0])


def simulate_breeding_cohort(sample_count, variant_count, seed=0, founder_count=40, h2=0.5, missing_rate=0.0):
    """Simulate founders and three generations of unequal families.

    The table has `sire`, `dam`, `true`, and the traits `y` and `y2`, whose genetic correlation is 0.8.
    """
    rng = np.random.default_rng(seed)
    haplotypes = np.empty((sample_count, 2, variant_count), bool)
    haplotypes[:founder_count] = rng.random((founder_count, 2, variant_count)) < rng.uniform(0.1, 0.9, variant_count)
    parents = np.full((sample_count, 2), -1)
    previous = np.arange(founder_count)
    for generation in np.array_split(np.arange(founder_count, sample_count), 3):
        for side in range(2):
            candidates = previous[side::2][:founder_count]
            parents[generation, side] = rng.choice(
                candidates, len(generation), p=rng.dirichlet(np.ones(len(candidates)))
            )
            haplotypes[generation, side] = _draw_gametes(haplotypes[parents[generation, side]], rng)
        previous = generation
    copies = haplotypes.sum(axis=1, dtype=np.float32).T
    genetic = copies.T @ (rng.normal(size=(variant_count, 2)) @ [[1, 0.8], [0, 0.6]])
    genetic = (genetic - genetic.mean(axis=0)) / genetic.std(axis=0) * np.sqrt(h2)
    traits = genetic + np.sqrt(1 - h2) * rng.normal(size=genetic.shape)
    if missing_rate:
        copies[rng.random(copies.shape) < missing_rate] = np.nan
    iids = np.array([f"animal{index}" for index in range(sample_count)])
    samples = pd.DataFrame({"FID": "0", "IID": iids, "sex": 0})
    sires, dams = np.append(iids, "0")[parents].T
    table = samples[["FID", "IID"]].assign(
        sire=sires, dam=dams, age=rng.normal(size=sample_count), true=genetic[:, 0], y=traits[:, 0], y2=traits[:, 1]
    )
    indices = np.arange(variant_count)
    chromosomes = (1 + indices // -(-variant_count // _CHROMOSOME_COUNT)).astype(str)
    variants = pd.DataFrame({"chrom": chromosomes, "pos": 10_000 * (indices + 1), "id": [f"m{j}" for j in indices]})
    return DenseCohort(copies.astype(float), samples, variants.assign(ref="A", alt="G"), table.assign(fold=1))


def solve_dense_blup(covariance, cross_covariance, covariates, response):
    """Return the BLUP of new values, and the variance that it explains.

    `covariance` is that of the records, and `cross_covariance` is (new values, records).
    """
    inverse = np.linalg.inv(covariance)
    weighted = inverse @ covariates
    projection = inverse - weighted @ np.linalg.solve(covariates.T @ weighted, weighted.T)
    coefficients = cross_covariance @ projection
    return coefficients @ response, np.einsum("ij,ij->i", coefficients, cross_covariance)


def compute_dense_reliabilities(standardized, is_training, h2, covariates=None):
    """Return 1 - PEV / genetic variance of each row of `standardized` (samples, variants) in a GBLUP."""
    cross = standardized @ standardized[is_training].T
    norms = np.einsum("ij,ij->i", standardized, standardized)
    penalty = norms[is_training].mean() * (1 - h2) / h2
    design = np.column_stack([np.ones(len(norms)), *([] if covariates is None else [covariates])])[is_training]
    covariance = cross[is_training] + penalty * np.eye(len(design))
    return solve_dense_blup(covariance, cross, design, np.zeros(len(design)))[1] / norms
