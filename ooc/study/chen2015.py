"""Chen et al.'s simulation: polygenic scores with and without ancestry, as the training set grows.

Replicates share their genotypes and differ in effects and noise, as columns of the same passes.
"""

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.engine.session import get_memory_budget, open_session
from ooc.genotypes.view import Genotypes
from ooc.options.simulation import AncestrySimulationOptions
from ooc.simulate.blocks import FREQUENCY_DIGITS, TwoPopulationReader
from ooc.simulate.cohort import build_simulated_genotypes
from ooc.stats.association.scan import Regression, scan_variants

_MODEL_NAMES = ("prs.unadj", "prs.adj", "prs")
_FREQUENCY_SD = 0.05  # SD of a frequency in the second population
_COMPONENT_VARIANCE = 0.5  # of the genetic value and of the noise, each within populations
_LARGE_SAMPLE_COUNT = 100_000


def get_replicate_count(options: AncestrySimulationOptions, sample_count: int) -> int:
    """Return the number of replicates for a training set of `sample_count` samples."""
    return options.replicates if sample_count <= _LARGE_SAMPLE_COUNT else options.large_replicates


def _simulate_populations(sample_count: int, numerators: np.ndarray, seed: int) -> tuple[Genotypes, np.ndarray]:
    """Return standardized genotypes of two equal populations, and a design of the intercept and the population.

    Allele frequencies are 0.5 in the first population, and `numerators` / 2**FREQUENCY_DIGITS in the second.
    """
    reader = TwoPopulationReader(sample_count, len(numerators), seed, numerators)
    genotypes = build_simulated_genotypes(reader, np.arange(sample_count), len(numerators), 1, seed)
    frequency = (0.5 + numerators / 2**FREQUENCY_DIGITS) / 2
    design = np.column_stack([np.ones(sample_count), np.arange(sample_count) >= sample_count // 2])
    return genotypes.standardised(frequency), design


def _compute_r2(trait: np.ndarray, *predictors: np.ndarray) -> float:
    design = np.column_stack([np.ones(len(trait)), *predictors])
    return 1 - np.var(trait - design @ np.linalg.lstsq(design, trait)[0]) / np.var(trait)


def _simulate_replicates(
    sample_count: int, replicate_count: int, options: AncestrySimulationOptions, rng: np.random.Generator
) -> np.ndarray:
    """Return R2 in the validation samples, (`replicate_count`, 4): for `_MODEL_NAMES`, then for ancestry alone."""
    variant_count = options.variants
    denominator = 2**FREQUENCY_DIGITS
    numerators = (
        np.round(denominator * rng.normal(0.5, _FREQUENCY_SD, variant_count)).astype(np.int64).clip(1, denominator - 1)
    )
    # In the paper, an effect has the sign of the frequency difference with probability 0.51. The excess over 0.5 is
    # scaled so that the variance explained by ancestry is independent of the variant count.
    has_same_sign = rng.random((variant_count, replicate_count)) < 0.5 + 0.01 * np.sqrt(100_000 / variant_count)
    difference_signs = np.sign(numerators - denominator // 2 + rng.uniform(-0.5, 0.5, variant_count))[:, None]
    magnitudes = np.abs(rng.normal(0, np.sqrt(_COMPONENT_VARIANCE / variant_count), has_same_sign.shape))
    effects = magnitudes * np.where(has_same_sign, difference_signs, -difference_signs)

    training, design = _simulate_populations(sample_count, numerators, int(rng.integers(2**62)))
    traits = [
        values + rng.normal(0, np.sqrt(_COMPONENT_VARIANCE), sample_count) for values in training.combine(effects).T
    ]
    regressions = [Regression(trait, design, columns) for columns in [(0,), (0, 1)] for trait in traits]
    estimates = np.nan_to_num(scan_variants(training, regressions).beta)

    validation, design = _simulate_populations(options.validation, numerators, int(rng.integers(2**62)))
    scores = validation.combine(np.hstack([effects, estimates]))
    genetic, unadjusted_scores, adjusted_scores = scores.T.reshape(3, replicate_count, -1)
    observed = genetic + rng.normal(0, np.sqrt(_COMPONENT_VARIANCE), genetic.shape)
    ancestry = design[:, 1]
    return np.array(
        [
            [
                _compute_r2(y, unadjusted_score),
                _compute_r2(y, adjusted_score),
                _compute_r2(y, adjusted_score, ancestry),
                _compute_r2(y, ancestry),
            ]
            for y, unadjusted_score, adjusted_score in zip(observed, unadjusted_scores, adjusted_scores, strict=True)
        ]
    )


def run_ancestry_simulation(options: AncestrySimulationOptions, seed: int) -> pd.DataFrame:
    """Return a row for each training size and model: the mean R2 over replicates, and its standard error."""
    rows = []
    with open_session():
        for sample_count in options.sizes:
            replicate_count = get_replicate_count(options, sample_count)
            rng = np.random.default_rng([seed, sample_count])
            replicate_bytes = 24 * sample_count + 60 * options.variants
            batches = get_memory_budget().split_into_batches(replicate_count, replicate_bytes)
            with track_stage(f"Simulating {sample_count:,} training samples"):
                r2 = np.vstack(
                    [_simulate_replicates(sample_count, batch.stop - batch.start, options, rng) for batch in batches]
                )
            for model, values in zip([*_MODEL_NAMES, "ancestry"], r2.T, strict=True):
                rows.append((sample_count, model, replicate_count, values.mean(), pd.Series(values).sem()))
    return pd.DataFrame(rows, columns=["training_samples", "model", "replicates", "r2", "se"])
