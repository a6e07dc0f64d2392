"""600 unrelated samples from two populations, with traits of known architecture. Uses none of ooc's code."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tests.cohorts import DenseCohort

SAMPLE_COUNT = 600
_FST = 0.1
_POPULATION_EFFECT = 1.8  # in residual SDs; population alone then gives r = 0.58


@dataclass
class TwoPopulations:
    """`dense.table` has population, age, `env` (no causal variant), `heritable` (h2 = 0.5 within populations)."""

    dense: DenseCohort
    effects: np.ndarray  # on `heritable`, per copy of ALT
    genetic: np.ndarray  # with unit variance within populations

    def get_weights(self, effects: np.ndarray) -> pd.DataFrame:
        """Return `effects` as a table of external weights."""
        return pd.DataFrame(
            {"rsID": self.dense.variants["id"], "effect_allele": "G", "other_allele": "A", "effect_weight": effects}
        )

    def draw_null_traits(self, count: int, seed: int, binary: bool = False) -> pd.DataFrame:
        """Return `count` traits that are distributed as `env`, or as its indicator of exceeding 0.8."""
        values = np.random.default_rng(seed).normal(size=(SAMPLE_COUNT, count))
        values += _POPULATION_EFFECT * (self.dense.table[["population"]] == "minority").to_numpy()
        return pd.DataFrame((values > 0.8).astype(int) if binary else values).add_prefix("env")


def simulate_two_populations(seed: int = 0, variant_count: int = 1000) -> TwoPopulations:
    """Draw Balding-Nichols allele frequencies. A fifth of the samples belong to the second population."""
    rng = np.random.default_rng(seed)
    is_minority = np.arange(SAMPLE_COUNT) % 5 == 0
    ancestral = rng.uniform(0.15, 0.85, (variant_count, 1))
    frequencies = rng.beta(ancestral * (1 / _FST - 1), (1 - ancestral) * (1 / _FST - 1), (variant_count, 2))
    copies = rng.binomial(2, frequencies[:, is_minority.astype(int)]).astype(float)
    effects = rng.normal(size=variant_count) * (np.arange(variant_count) % 25 == 0)
    genetic = pd.Series(copies.T @ effects)
    effects /= (genetic - genetic.groupby(is_minority).transform("mean")).std()
    genetic = copies.T @ effects
    ids = [f"i{index}" for index in range(SAMPLE_COUNT)]
    samples = pd.DataFrame({"FID": ids, "IID": ids, "sex": 0})
    environment = _POPULATION_EFFECT * is_minority
    table = samples[["FID", "IID"]].assign(
        population=np.where(is_minority, "minority", "majority"),
        age=rng.normal(size=SAMPLE_COUNT),
        fold=rng.permutation(SAMPLE_COUNT) % 10 + 1,
        env=environment + rng.normal(size=SAMPLE_COUNT),
        heritable=environment + genetic + rng.normal(size=SAMPLE_COUNT),
    )
    indices = np.arange(variant_count)
    variants = pd.DataFrame({"chrom": (1 + 10 * indices // variant_count).astype(str), "pos": 100_000 * (indices + 1)})
    variants = variants.assign(id=[f"rs{index}" for index in indices], ref="A", alt="G")
    return TwoPopulations(DenseCohort(copies, samples, variants, table), effects, genetic)
