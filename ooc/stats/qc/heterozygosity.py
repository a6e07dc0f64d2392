"""Heterozygosity by sample, and the checks on it: outliers and recorded sex."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.formats.chromosomes import FEMALE, HEMIZYGOUS_SEX, MALE, UNKNOWN_SEX, ChromosomeType
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block

MIN_HAPLOID_F = 0.8  # this and the next are the limits of PLINK's --check-sex
_MAX_DIPLOID_F = 0.2
MAX_OUTBRED_F = 0.5  # on autosomes; a more inbred sample can be homozygous on X with two copies of it
_MIN_EXPECTED_HET_COUNT = 10  # to infer a sample's sex
_OUTLIER_SD_COUNT = 3


class Heterozygosity(NamedTuple):
    """Counts by sample, over its called variants. Each field is float64 (samples,)."""

    observed: np.ndarray
    expected: np.ndarray  # the sum of 2p(1 - p)
    called: np.ndarray

    @property
    def inbreeding(self) -> np.ndarray:
        """The method-of-moments F, 1 - observed / expected. NaN where no heterozygote is expected."""
        return 1 - self.observed / np.where(self.expected > 0, self.expected, np.nan)


def count_genotypes(genotypes: Genotypes) -> np.ndarray:
    """Return int64 (variants, 4): samples with 0, 1 and 2 copies of ALT, and without a whole call. One pass."""
    if not genotypes.n_samples or not genotypes.n_variants:
        return np.zeros((genotypes.n_variants, 4), np.int64)
    return np.concatenate(genotypes.map_stripes(_count_block_genotypes))


def _count_block_genotypes(block: Block) -> np.ndarray:
    return block.to_calls().count_codes()


def estimate_frequency(diploid_counts: np.ndarray, haploid_counts: np.ndarray | None = None) -> np.ndarray:
    """Return ALT frequencies from results of `count_genotypes`; 0 without calls. Heterozygous haploids are ignored."""
    alt_count = diploid_counts[:, 1] + 2 * diploid_counts[:, 2]
    allele_count = 2 * diploid_counts[:, :3].sum(axis=1)
    if haploid_counts is not None:
        alt_count += haploid_counts[:, 2]
        allele_count += haploid_counts[:, 0] + haploid_counts[:, 2]
    return alt_count / np.maximum(allele_count, 1)


def add_heterozygosity(block: Block, frequency: np.ndarray, out: np.ndarray) -> None:
    """Add the fields of `Heterozygosity` to `out` (samples, 3), given the ALT `frequency` of each variant."""
    calls = block.to_calls()
    weights = np.column_stack([2 * frequency * (1 - frequency), np.ones(len(frequency))])
    out[:, :1] += calls.sum_by_sample([1], weights[:, 1:])
    out[:, 1:] += calls.sum_by_sample([0, 1, 2], weights)


def measure_heterozygosity(genotypes: Genotypes, frequency: np.ndarray) -> Heterozygosity:
    """Count each sample's observed and expected heterozygotes, given the ALT `frequency` of each variant. One pass."""
    if not genotypes.n_variants:
        return Heterozygosity(*np.zeros((3, genotypes.n_samples)))
    return Heterozygosity(
        *genotypes.sum_stripes(add_heterozygosity, (genotypes.n_samples, 3), by_variant=[frequency]).T
    )


def check_heterozygosity(heterozygosity: Heterozygosity) -> pd.DataFrame:
    """Return het_rate, inbreeding_f and het_outlier for each sample, from its autosomal `heterozygosity`."""
    inbreeding = pd.Series(heterozygosity.inbreeding)
    is_outlier = (inbreeding - inbreeding.mean()).abs() > _OUTLIER_SD_COUNT * inbreeding.std()
    return pd.DataFrame(
        {
            "het_rate": heterozygosity.observed / np.where(heterozygosity.called > 0, heterozygosity.called, np.nan),
            "inbreeding_f": inbreeding,
            "het_outlier": is_outlier.astype(np.int8),
        }
    )


def check_sex(genotypes: Genotypes, chromosome_types: np.ndarray, autosomal_inbreeding: np.ndarray) -> pd.DataFrame:
    """Return x_inbreeding_f, inferred_sex and sex_mismatch for each sample, from the variants on X, or else on Z.

    `autosomal_inbreeding` is each sample's F on the autosomes, NaN if unknown.
    """
    chromosome_type = ChromosomeType.X if (chromosome_types == ChromosomeType.X).any() else ChromosomeType.Z
    haploid_sex = HEMIZYGOUS_SEX[chromosome_type]
    diploid_sex = FEMALE if haploid_sex == MALE else MALE
    recorded_sex = genotypes.samples["sex"].to_numpy()
    linked = genotypes.select(variants=chromosome_types == chromosome_type)
    is_haploid = recorded_sex == haploid_sex
    frequency = estimate_frequency(
        count_genotypes(linked.select(~is_haploid)), count_genotypes(linked.select(is_haploid))
    )
    heterozygosity = measure_heterozygosity(linked, frequency)
    inbreeding = np.where(heterozygosity.expected >= _MIN_EXPECTED_HET_COUNT, heterozygosity.inbreeding, np.nan)
    inferred_sex = np.select(
        [(inbreeding > MIN_HAPLOID_F) & ~(autosomal_inbreeding > MAX_OUTBRED_F), inbreeding < _MAX_DIPLOID_F],
        [haploid_sex, diploid_sex],
        UNKNOWN_SEX,
    )
    is_mismatch = (recorded_sex != UNKNOWN_SEX) & (inferred_sex != UNKNOWN_SEX) & (inferred_sex != recorded_sex)
    return pd.DataFrame(
        {
            "x_inbreeding_f": heterozygosity.inbreeding,
            "inferred_sex": inferred_sex.astype(np.int8),
            "sex_mismatch": is_mismatch.astype(np.int8),
        }
    )
