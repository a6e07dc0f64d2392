"""The pass of quality control: statistics by variant and sums by sample."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc.formats.chromosomes import ChromosomeType
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.stats.qc import missingness
from ooc.stats.qc.heterozygosity import Heterozygosity, add_heterozygosity, measure_heterozygosity
from ooc.stats.qc.variant_filters import VariantLimits, VariantSummarizer, get_declared_info


def select_counted_variants(chromosome_types: np.ndarray) -> np.ndarray:
    """Return the mask of variants for samples' missing rates: any autosomal ones, since females have no call on Y."""
    is_autosomal = chromosome_types == ChromosomeType.AUTOSOME
    return is_autosomal if is_autosomal.any() else ~is_autosomal


class SampleSums(NamedTuple):
    """Sums over variants for each sample. Each is taken at the variants that are expected to be needed."""

    missing_counts: np.ndarray  # (samples, 2): at `reference_mask`, and at the other counted variants
    reference_mask: np.ndarray
    heterozygosity: Heterozygosity
    heterozygosity_mask: np.ndarray


@dataclass(frozen=True)
class VariantScan:
    """The result of `scan_variant_statistics`. Its methods read only the variants that `sample_sums` cannot answer."""

    genotypes: Genotypes
    chromosome_types: np.ndarray
    statistics: dict[str, np.ndarray]
    sample_sums: SampleSums

    def count_missing_by_sample(self, is_reference: np.ndarray) -> np.ndarray:
        """Return int64 (samples, 2): missing calls at the variants `is_reference`, and at the other counted ones."""
        is_changed = is_reference != self.sample_sums.reference_mask
        added_counts, removed_counts = missingness.count_missing_by_sample(
            self.genotypes.select(variants=is_changed),
            np.column_stack([is_reference, ~is_reference])[is_changed],
            self.statistics["n_missing"][is_changed],
        ).T
        return self.sample_sums.missing_counts + np.outer(added_counts - removed_counts, [1, -1])

    def measure_heterozygosity(self, is_usable: np.ndarray) -> Heterozygosity:
        """Return each sample's heterozygosity at the variants in the mask `is_usable`."""

        def measure_at(mask: np.ndarray) -> Heterozygosity:
            frequency = np.nan_to_num(self.statistics["alt_freq"][mask])
            return measure_heterozygosity(self.genotypes.select(variants=mask), frequency)

        is_included = self.sample_sums.heterozygosity_mask
        correction = np.subtract(measure_at(is_usable & ~is_included), measure_at(is_included & ~is_usable))
        return Heterozygosity(*np.add(self.sample_sums.heterozygosity, correction))


def _scan_block(
    block: Block,
    chromosome_types: np.ndarray,
    declared_info: np.ndarray,
    is_counted: np.ndarray,
    is_candidate: np.ndarray,
    out: np.ndarray,
    summarizer: VariantSummarizer,
    retained_indices: np.ndarray | None,
    limits: VariantLimits,
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return the statistics of `block` and its two masks of `SampleSums`, and add the sums to `out` (samples, 5)."""
    retained = block if retained_indices is None else block.take_samples(retained_indices)
    statistics = summarizer.summarize_block(retained, chromosome_types, declared_info)
    failures = limits.find_failures(statistics)
    is_reference = is_counted & ~failures.get("geno", np.False_)
    if retained_indices is not None or statistics["n_missing"].any():
        missingness.add_missing_counts(block, np.column_stack([is_reference, is_counted & ~is_reference]), out[:, :2])
    is_usable = is_candidate.copy()
    for has_failed in failures.values():
        is_usable &= ~has_failed
    if is_usable.any():
        usable = block.to_calls().take_variants(np.flatnonzero(is_usable))
        add_heterozygosity(usable, np.nan_to_num(statistics["alt_freq"][is_usable]), out[:, 2:])
    return statistics, is_reference, is_usable


def scan_variant_statistics(
    genotypes: Genotypes,
    chromosome_types: np.ndarray,
    expected_limits: VariantLimits,
    is_candidate: np.ndarray,
    tests_hardy_weinberg: bool,
    retained_indices: np.ndarray | None = None,
) -> VariantScan:
    """Compute the statistics of each variant in the samples `retained_indices`, or in all samples. Takes one pass.

    The pass also takes every sample's sums. Those of heterozygosity cover the variants in the mask `is_candidate` that
    are within `expected_limits`.
    """
    sex = genotypes.samples["sex"].to_numpy()
    summarizer = VariantSummarizer(
        sex if retained_indices is None else sex[retained_indices], genotypes.source.ploidy, tests_hardy_weinberg
    )
    is_counted = select_counted_variants(chromosome_types)
    results, sums = genotypes.map_and_sum_stripes(
        _scan_block,
        (genotypes.n_samples, 5 if is_candidate.any() else 2),
        summarizer,
        retained_indices,
        expected_limits,
        by_variant=[chromosome_types, get_declared_info(genotypes.variants), is_counted, is_candidate],
    )
    blocks, reference_masks, heterozygosity_masks = zip(*results, strict=True)
    heterozygosity = sums[:, 2:].T if is_candidate.any() else np.zeros((3, genotypes.n_samples))
    sample_sums = SampleSums(
        sums[:, :2].astype(np.int64),
        np.concatenate(reference_masks),
        Heterozygosity(*heterozygosity),
        np.concatenate(heterozygosity_masks),
    )
    statistics = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    return VariantScan(genotypes, chromosome_types, statistics, sample_sums)
