"""Small seeded cohorts with dense genotype matrices, simulated independently of ooc."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import ooc


@dataclass
class DenseCohort:
    """Genotypes held as a dense array, with their sample, variant and phenotype tables."""

    copies: np.ndarray  # (variants, samples) copies of ALT, NaN where missing
    samples: pd.DataFrame
    variants: pd.DataFrame
    table: pd.DataFrame  # FID IID sex age group fold y disease
    causal_ids: tuple[str, ...] = ()  # the variants with an effect on y, if recorded

    def open(self):
        return ooc.open(self.copies, samples=self.samples, variants=self.variants)

    @property
    def folds(self):
        return self.table[["FID", "IID", "fold"]]

    def write_bed(self, prefix):
        """Write PREFIX.bed, .bim, .fam, .pheno.tsv and .folds.tsv, and return the path of the .bed."""
        with open(f"{prefix}.bed", "wb") as file:  # noqa: PTH123
            file.write(b"\x6c\x1b\x01" + encode_bed_rows(self.copies).tobytes())
        csv_options = {"sep": "\t", "index": False, "na_rep": "NA"}
        bim = self.variants.assign(cm=0)[["chrom", "id", "cm", "pos", "alt", "ref"]]
        bim.to_csv(f"{prefix}.bim", header=False, **csv_options)
        fam = self.samples[["FID", "IID"]].assign(father=0, mother=0, sex=self.samples["sex"], trait=-9)
        fam.to_csv(f"{prefix}.fam", header=False, **csv_options)
        self.table.to_csv(f"{prefix}.pheno.tsv", **csv_options)
        self.folds.to_csv(f"{prefix}.folds.tsv", **csv_options)
        return f"{prefix}.bed"


def encode_bed_rows(copies):
    """Pack `copies` (variants, samples) into PLINK's 2-bit codes, as uint8 with 4 samples per byte."""
    codes = np.select([copies == 2, copies == 1, copies == 0], [0, 2, 3], 1).astype(np.uint8)
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 4)]).reshape(len(codes), -1, 4)
    return (codes << np.array([0, 2, 4, 6], np.uint8)).sum(axis=2, dtype=np.uint8)


def standardize_copies(copies):
    """Return float64 (samples, variants) z = (x - 2p) / sqrt(2p(1 - p)), with 0 where missing or monomorphic."""
    p = np.nansum(copies, axis=1, keepdims=True) / np.maximum(2 * np.isfinite(copies).sum(axis=1, keepdims=True), 1)
    standard_deviation = np.sqrt(2 * p * (1 - p))
    return np.nan_to_num((copies - 2 * p) / np.where(standard_deviation > 0, standard_deviation, np.inf)).T


def simulate_cohort(
    sample_count=300,
    variant_count=500,
    seed=0,
    missing_rate=0.01,
    h2=0.6,
    causal_fraction=0.05,
    fold_count=5,
    dosages=False,
):
    """Simulate two populations with LD between adjacent variants, and a trait `y` with sex and population effects."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=sample_count)
    frequency = (rng.uniform(0.1, 0.9, (variant_count, 1)) + rng.normal(0, 0.07, (variant_count, 2))).clip(0.03, 0.97)
    uniforms = rng.random((variant_count, 2, sample_count))
    for j in range(1, variant_count):
        uniforms[j] = np.where(rng.random((2, sample_count)) < 0.6, uniforms[j - 1], uniforms[j])
    copies = (uniforms < frequency[:, None, group]).sum(axis=1).astype(float)
    effects = rng.normal(size=variant_count)
    is_causal = rng.permutation(variant_count) < max(1, causal_fraction * variant_count)
    genetic_values = standardize_copies(copies) @ (effects * is_causal)
    if dosages:
        copies = np.round((copies + rng.normal(0, 0.1, copies.shape)).clip(0, 2) * 256) / 256
    copies[rng.random(copies.shape) < missing_rate] = np.nan

    samples = pd.DataFrame(
        {"FID": [f"f{i}" for i in range(sample_count)], "IID": [f"i{i}" for i in range(sample_count)]}
    )
    samples["sex"] = rng.integers(1, 3, sample_count)
    y = np.sqrt(h2) * genetic_values / genetic_values.std() + np.sqrt(1 - h2) * rng.normal(size=sample_count)
    y += 0.3 * samples["sex"] + 0.5 * group
    table = samples.assign(
        age=rng.integers(40, 70, sample_count),
        group=np.array(["north", "south"])[group],
        fold=rng.permutation(sample_count) % fold_count + 1,
        y=y,
        disease=(y > y.quantile(0.7)).astype(int),
    )
    variant_indices = np.arange(variant_count)
    variants = pd.DataFrame(
        {"chrom": (1 + 2 * variant_indices // variant_count).astype(str), "pos": 10_000 * (variant_indices + 1)}
    )
    variants = variants.assign(id=[f"rs{j}" for j in variant_indices], ref="A", alt="G")
    return DenseCohort(copies, samples, variants, table, tuple(variants["id"][is_causal]))
