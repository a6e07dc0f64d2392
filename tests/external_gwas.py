"""A simulated population split into a target cohort and GWAS samples, independently of ooc."""

import functools

import numpy as np
import pandas as pd
from scipy import stats

from tests.cohorts import simulate_cohort
from tests.models.helpers import select_subset

TARGET_ROWS = np.arange(400)
OTHER_ROWS = np.arange(400, 2400)


@functools.cache
def simulate_population(seed=0, causal_fraction=0.02):
    """Return 2,400 samples of two ancestries, with 2,000 variants on 10 chromosomes."""
    population = simulate_cohort(2400, 2000, seed, missing_rate=0, causal_fraction=causal_fraction, fold_count=4)
    population.variants["chrom"] = (1 + np.arange(2000) // 200).astype(str)
    return population


def select_target(population):
    return select_subset(population, slice(len(TARGET_ROWS)))


def compute_gwas(population, rows, values=None, adjusts_for_ancestry=True):
    """Return the GWAS-SSF table of the trait `values` (default: y) in the samples `rows` of `population`."""
    table = population.table.iloc[rows]
    y = table["y"].to_numpy() if values is None else np.asarray(values)[rows]
    design = np.column_stack([np.ones(len(rows)), adjusts_for_ancestry * (table["group"] == "north")])
    copies = population.copies[:, rows].T
    x, y = (matrix - design @ np.linalg.lstsq(design, matrix)[0] for matrix in (copies, y))
    squares = (x**2).sum(axis=0)
    beta = y @ x / squares
    standard_error = np.sqrt((y @ y / squares - beta**2) / (len(rows) - 3))
    variants = population.variants
    return pd.DataFrame(
        {
            "chromosome": variants["chrom"],
            "base_pair_location": variants["pos"],
            "effect_allele": variants["alt"],
            "other_allele": variants["ref"],
            "beta": beta,
            "standard_error": standard_error,
            "effect_allele_frequency": copies.mean(axis=0) / 2,
            "p_value": 2 * stats.norm.sf(np.abs(beta / standard_error)),
            "rsid": variants["id"],
            "n": len(rows),
        }
    )
