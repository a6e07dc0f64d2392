"""Populations with block LD, and GWAS computed by least squares from their samples, independently of ooc."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

import ooc

VARIANT_COUNT = 900
HOTSPOTS = (290, 610)  # indices of variants that have no LD with earlier ones
VARIANTS = pd.DataFrame(
    {
        "chrom": "1",
        "pos": 5_000 * np.arange(1, VARIANT_COUNT + 1),
        "id": [f"rs{index + 1}" for index in range(VARIANT_COUNT)],
        "ref": "A",
        "alt": "G",
    }
)


def simulate_copies(sample_count, seed, population=0):
    """Return (variants, samples) copies of ALT. Each haplotype is a mosaic of 12 founders of its `population`."""
    founder_rng = np.random.default_rng(1000 + population)
    founders = founder_rng.random((VARIANT_COUNT, 12)) < founder_rng.uniform(0.25, 0.75, (VARIANT_COUNT, 1))
    founders[:, :2] = [True, False]
    rng = np.random.default_rng(seed)
    is_switch = rng.random((VARIANT_COUNT, 2 * sample_count)) < 0.02
    is_switch[[0, *HOTSPOTS]] = True
    segment_starts = np.maximum.accumulate(is_switch * np.arange(VARIANT_COUNT)[:, None])
    founder_indices = np.take_along_axis(rng.integers(12, size=is_switch.shape), segment_starts, axis=0)
    haplotypes = np.take_along_axis(founders, founder_indices, axis=1).astype(np.float32)
    return haplotypes[:, ::2] + haplotypes[:, 1::2]


def open_copies(copies, variants=VARIANTS):
    return ooc.open(copies, samples=[f"s{index}" for index in range(copies.shape[1])], variants=variants)


def compute_gwas(copies, trait, sample_sizes=None):
    """Return a GWAS-SSF table of `trait`. Variant j is tested in the first `sample_sizes`[j] samples."""
    sample_sizes = np.full(len(copies), len(trait)) if sample_sizes is None else sample_sizes
    beta, standard_error, frequency = np.empty((3, len(copies)))
    for sample_size in np.unique(sample_sizes):
        rows = sample_sizes == sample_size
        x = copies[rows, :sample_size].astype(float)
        frequency[rows] = x.mean(axis=1) / 2
        x -= x.mean(axis=1, keepdims=True)
        y = trait[:sample_size] - trait[:sample_size].mean()
        squares = (x**2).sum(axis=1)
        beta[rows] = x @ y / squares
        standard_error[rows] = np.sqrt((y @ y / squares - beta[rows] ** 2) / (sample_size - 2))
    return pd.DataFrame(
        {
            "chromosome": VARIANTS["chrom"],
            "base_pair_location": VARIANTS["pos"],
            "effect_allele": VARIANTS["alt"],
            "other_allele": VARIANTS["ref"],
            "beta": beta,
            "standard_error": standard_error,
            "effect_allele_frequency": frequency,
            "rsid": VARIANTS["id"],
            "n": sample_sizes,
        }
    )


@dataclass(frozen=True)
class GwasStudy:
    """A GWAS of a trait with standard deviation 5 and h2 0.2, a reference, and target samples."""

    effects: np.ndarray  # per copy of ALT
    gwas_copies: np.ndarray
    trait: np.ndarray
    gwas: pd.DataFrame
    reference_copies: np.ndarray
    target_copies: np.ndarray

    @property
    def target_values(self):
        return self.effects @ self.target_copies

    def score_targets(self, model, equation_index=0):
        """Return the scores of the target samples, by a dense product with the weights of `model`."""
        rows = pd.Index(VARIANTS["id"]).get_indexer(model.variants["id"])
        signs = np.where(model.variants["effect"] == "G", 1, -1)
        return (model.score_weights[:, equation_index] * signs) @ self.target_copies[rows]

    def compute_accuracy(self, model, equation_index=0):
        return np.corrcoef(self.score_targets(model, equation_index), self.target_values)[0, 1]


@cache
def simulate_study():
    rng = np.random.default_rng(1)
    copies = simulate_copies(5000, seed=2)
    effects = rng.normal(size=VARIANT_COUNT) * (rng.permutation(VARIANT_COUNT) < 15)
    effects *= 5 * 0.2**0.5 / (effects @ copies).std()
    trait = effects @ copies + rng.normal(0, 5 * 0.8**0.5, copies.shape[1])
    gwas = compute_gwas(copies, trait)
    return GwasStudy(effects, copies, trait, gwas, simulate_copies(500, seed=3), simulate_copies(600, seed=4))
