"""Statistics of variants and the filters on them. Each needs only one variant's genotypes, so it can be streamed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.formats.chromosomes import HEMIZYGOUS_SEX
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.kernels.blocks import Block
from ooc.stats.qc.hardy_weinberg import compute_hardy_weinberg_p
from ooc.stats.qc.missingness import RATE_TOLERANCE

# By cause, in the order in which the filters apply.
FAILURE_DESCRIPTIONS = {
    "chromosome": "on sex chromosomes or MT",
    "ambiguous": "strand-ambiguous",
    "info": "with a low imputation quality",
    "geno": "with too many missing calls",
    "monomorphic": "monomorphic",
    "maf": "too rare",
    "hwe": "out of Hardy-Weinberg equilibrium",
}
_INFO_TOLERANCE = 1e-6  # a file's value is held as float32, and one exactly at the limit passes

type VariantStatistics = Mapping[str, np.ndarray]  # each column has shape (variants,)


def is_ambiguous(variants: pd.DataFrame) -> np.ndarray:
    """Return the mask of A/T and C/G SNPs, whose alleles are the same on the opposite strand."""
    pair = variants["ref"].str.upper() + "/" + variants["alt"].str.upper()
    return pair.isin(["A/T", "T/A", "C/G", "G/C"]).to_numpy()


def get_declared_info(variants: pd.DataFrame) -> np.ndarray:
    """Return the imputation quality that the file gives for each of `variants`, as float32 with NaN for none."""
    if "info" in variants:
        return variants["info"].to_numpy(np.float32)
    return np.full(len(variants), np.nan, np.float32)


def has_low_info(info: np.ndarray, min_info: float) -> np.ndarray:
    """Return the mask of `info` below `min_info`. NaN passes."""
    return info < min_info - _INFO_TOLERANCE


def label_first_failure(failures: Mapping[str, np.ndarray], row_count: int) -> pd.Categorical:
    """Label each of `row_count` rows with the key of the first mask in `failures` that has it, or an empty string."""
    codes = np.zeros(row_count, np.int8)
    for code, has_failed in reversed(list(enumerate(failures.values(), 1))):
        codes[has_failed] = code
    return pd.Categorical.from_codes(codes, ["", *failures])


@dataclass(frozen=True)
class VariantSummarizer:
    """Computes the statistics of a block's variants."""

    sex: np.ndarray  # of each sample of the block
    ploidy: int
    tests_hardy_weinberg: bool

    def summarize_block(
        self, block: Block, chromosome_types: np.ndarray, declared_info: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the counts of calls, missing_rate, alt_freq, maf, info and optionally hwe_p, for each variant.

        `chromosome_types` has each variant's `ChromosomeType`, and `declared_info` is from `get_declared_info`.
        """
        calls = block.to_calls()
        counts = calls.count_codes()
        call_sums = calls.sum_counted_alleles(counts)
        sums = call_sums if calls is block else block.compute_allele_sums()
        called_count, alt_count, _ = sums.T
        frequency = np.divide(alt_count, 2 * called_count, out=np.full(len(sums), np.nan), where=called_count > 0)
        has_only_calls = (sums == call_sums).all(axis=1)
        computed_info = np.where(has_only_calls, 1, self._compute_info(sums, chromosome_types))
        statistics = {
            "n_hom_ref": counts[:, 0],
            "n_het": counts[:, 1],
            "n_hom_alt": counts[:, 2],
            "n_missing": block.n_samples - called_count.astype(np.int64),
            "missing_rate": 1 - called_count / block.n_samples,
            "alt_freq": frequency,
            "maf": np.minimum(frequency, 1 - frequency),
            "info": np.where(np.isnan(declared_info), computed_info, declared_info).astype(np.float32),
        }
        if self.tests_hardy_weinberg and self.ploidy != DIPLOID:
            statistics["hwe_p"] = np.full(block.n_variants, np.nan)
        elif self.tests_hardy_weinberg:
            statistics["hwe_p"] = compute_hardy_weinberg_p(calls, counts, chromosome_types, self.sex)
        return statistics

    def _compute_info(self, sums: np.ndarray, chromosome_types: np.ndarray) -> np.ndarray:
        """Return MaCH's r2: the variance of the dosages over that of true genotypes in Hardy-Weinberg equilibrium.

        `sums` is from `Block.compute_allele_sums`. A doubled haploid call has twice the variance of a diploid one.
        """
        called_count, alt_count, sum_of_squares = sums.T
        variance_factor = np.full(len(sums), 2 / self.ploidy)
        for chromosome_type, haploid_sex in HEMIZYGOUS_SEX.items():
            variance_factor[chromosome_types == chromosome_type] *= 1 + (self.sex == haploid_sex).mean()
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = alt_count / called_count
            variance = np.maximum(sum_of_squares / called_count - mean**2, 0)
            return variance / (variance_factor * mean * (1 - mean / 2))


@dataclass(frozen=True)
class VariantLimits:
    """The limits on the statistics of a variant. None or False disables a filter."""

    min_info: float | None
    max_missing_rate: float | None
    excludes_monomorphic: bool
    min_frequency: float | None
    min_hardy_weinberg_p: float | None

    @property
    def enabled_causes(self) -> list[str]:
        """The keys of `FAILURE_DESCRIPTIONS` whose filters are enabled."""
        is_enabled = {
            "info": self.min_info,
            "geno": self.max_missing_rate is not None,
            "monomorphic": self.excludes_monomorphic,
            "maf": self.min_frequency,
            "hwe": self.min_hardy_weinberg_p,
        }
        return [cause for cause in is_enabled if is_enabled[cause]]

    def find_failures(self, statistics: VariantStatistics) -> dict[str, np.ndarray]:
        """Return the mask of variants that fail each enabled filter, by cause. `statistics` is from a summarizer."""
        predicates: dict[str, Callable[[], np.ndarray]] = {
            "info": lambda: has_low_info(statistics["info"], self.min_info or 0),
            "geno": lambda: statistics["missing_rate"] > (self.max_missing_rate or 0) + RATE_TOLERANCE,
            "monomorphic": lambda: ~(statistics["maf"] > 0),
            "maf": lambda: ~(statistics["maf"] >= (self.min_frequency or 0) - RATE_TOLERANCE),
            "hwe": lambda: statistics["hwe_p"] < (self.min_hardy_weinberg_p or 0),
        }
        return {cause: predicates[cause]() for cause in self.enabled_causes}
