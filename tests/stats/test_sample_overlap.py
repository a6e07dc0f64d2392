"""The overlap test on GWAS whose samples are known."""

import numpy as np
import pytest

from ooc.stats.sample_overlap import estimate_overlap
from tests.external_gwas import OTHER_ROWS, TARGET_ROWS, compute_gwas, select_target, simulate_population


def estimate_target_overlap(population, gwas, variants=slice(None)):
    target = select_target(population)
    genotypes = target.open().standardised(target.copies.mean(axis=1) / 2).select(variants=variants)
    z = (gwas["beta"] / gwas["standard_error"]).to_numpy()
    return estimate_overlap(genotypes, z[variants], gwas["n"].to_numpy(float)[variants], seed=1)


@pytest.mark.parametrize("causal_fraction", [0.02, 1])
@pytest.mark.parametrize("fraction", [0, 0.5, 1])
def test_estimate_overlap_recovers_the_included_fraction(fraction, causal_fraction):
    population = simulate_population(causal_fraction=causal_fraction)
    rows = np.r_[TARGET_ROWS[: int(fraction * len(TARGET_ROWS))], OTHER_ROWS[:1000]]
    estimate = estimate_target_overlap(population, compute_gwas(population, rows))
    assert estimate.is_detected == (fraction > 0)
    assert estimate.fraction == pytest.approx(fraction, abs=3 * estimate.standard_error)
    assert estimate.standard_error < 0.15


def test_estimate_overlap_ignores_stratification_that_the_gwas_shares_with_the_cohort():
    population = simulate_population()
    values = population.table["y"] + 3 * (population.table["group"] == "north")
    gwas = compute_gwas(population, OTHER_ROWS, values, adjusts_for_ancestry=False)
    assert abs(estimate_target_overlap(population, gwas).z) < 3


def test_estimate_overlap_is_undefined_for_few_variants():
    population = simulate_population()
    estimate = estimate_target_overlap(population, compute_gwas(population, TARGET_ROWS), slice(150))
    assert np.isnan(estimate.fraction)
    assert not estimate.is_detected


@pytest.mark.slow
def test_estimate_overlap_is_calibrated_on_polygenic_traits_in_a_structured_cohort():
    population = simulate_population()
    rng = np.random.default_rng(1)
    z_values = []
    for _ in range(40):
        genetic = rng.normal(size=2000) @ population.copies
        values = genetic / genetic.std() + 0.7 * rng.normal(size=2400) + (population.table["group"] == "north")
        gwas = compute_gwas(population, OTHER_ROWS, values, adjusts_for_ancestry=False)
        z_values.append(estimate_target_overlap(population, gwas).z)
    assert abs(np.mean(z_values)) < 0.7
    assert np.std(z_values) < 1.25
