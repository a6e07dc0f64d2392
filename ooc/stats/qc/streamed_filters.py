"""Apply the requested variant filters inside another pass, so that a streamed file is decoded once."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ooc.engine.base import track_resumable_stage
from ooc.formats.chromosomes import ChromosomeType
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.options.groups import FilterOptions
from ooc.stats.qc import filters as qc
from ooc.stats.qc.hardy_weinberg import log_untested_chromosomes
from ooc.stats.qc.variant_filters import (
    FAILURE_DESCRIPTIONS,
    VariantLimits,
    VariantSummarizer,
    get_declared_info,
    has_low_info,
    label_first_failure,
)

_CAUSES = ["", *FAILURE_DESCRIPTIONS]  # a failure code is an index in this list


def _encode_failures(failures: dict[str, np.ndarray], variant_count: int) -> np.ndarray:
    return label_first_failure(failures, variant_count).set_categories(_CAUSES).codes


@dataclass(frozen=True)
class BlockFilter:
    """The part of a `StreamedFilter` that runs on workers."""

    summarizer: VariantSummarizer
    limits: VariantLimits

    def compute_failure_codes(
        self, block: Block, chromosome_types: np.ndarray, declared_info: np.ndarray
    ) -> np.ndarray:
        """Return int8 (variants,): 0 for a variant that passes, and otherwise the code of its first failure."""
        statistics = self.summarizer.summarize_block(block, chromosome_types, declared_info)
        return _encode_failures(self.limits.find_failures(statistics), block.n_variants)


def _compute_failure_codes(
    block: Block, chromosome_types: np.ndarray, declared_info: np.ndarray, block_filter: BlockFilter
) -> np.ndarray:
    return block_filter.compute_failure_codes(block, chromosome_types, declared_info)


@dataclass(frozen=True)
class StreamedFilter:
    """Genotypes after the filters on samples and on the variant table, and the filters that a pass must still apply."""

    genotypes: Genotypes
    chromosome_types: np.ndarray  # of each variant of `genotypes`
    block_filter: BlockFilter | None = None  # None if every variant of `genotypes` passes
    earlier_failure_codes: np.ndarray | None = None  # of the variants already removed; None if no filter is requested
    enabled_causes: tuple[str, ...] = ()
    failed_sample_count: int = 0

    @classmethod
    def without_filters(cls, genotypes: Genotypes) -> StreamedFilter:
        """Return a filter that every sample and variant of `genotypes` passes."""
        return cls(genotypes, np.full(genotypes.n_variants, ChromosomeType.AUTOSOME, np.int8))

    def apply_to_candidates(self, is_candidate: np.ndarray) -> Genotypes:
        """Return `genotypes` less the variants in the mask `is_candidate` that fail. The others are not read."""
        failure_codes = np.zeros(self.genotypes.n_variants, np.int8)
        if self.block_filter is not None and is_candidate.any():
            candidates = self.genotypes.select(variants=is_candidate)
            by_variant = [self.chromosome_types[is_candidate], get_declared_info(candidates.variants)]
            with track_resumable_stage("Quality control"):
                blocks = candidates.map_stripes(_compute_failure_codes, self.block_filter, by_variant=by_variant)
            failure_codes[is_candidate] = np.concatenate(blocks)
        self.report_failures(failure_codes[is_candidate] if is_candidate.any() else failure_codes)
        return self.genotypes.select(variants=failure_codes == 0)

    def report_failures(self, failure_codes: np.ndarray) -> None:
        """Log and record the outcome, given the pass's `failure_codes`. Raise InputError if no variant is left."""
        if self.earlier_failure_codes is None:
            return
        causes = pd.Categorical.from_codes(np.concatenate([self.earlier_failure_codes, failure_codes]), _CAUSES)
        labels = pd.Series(causes.set_categories(["", *self.enabled_causes]))
        qc.log_filter_counts(labels, self.failed_sample_count, self.genotypes.n_samples)
        qc.require_passing_variants(labels, self.genotypes.source.name)


def plan_streamed_filter(genotypes: Genotypes, filters: FilterOptions) -> StreamedFilter:
    """Split the explicit `filters` as `StreamedFilter` describes. Only --mind takes a pass here."""
    if not qc.has_explicit_filters(filters):
        return StreamedFilter.without_filters(genotypes)
    chromosome_types = qc.classify_for_filters(genotypes, filters, use_defaults=False)
    failures = qc.find_table_failures(genotypes.variants, chromosome_types, filters, use_defaults=False)
    declared_info = get_declared_info(genotypes.variants)
    if filters.min_info:
        failures["info"] = has_low_info(declared_info, filters.min_info)
    codes = _encode_failures(failures, genotypes.n_variants)
    has_passed = qc.find_passing_samples(genotypes, chromosome_types, filters)
    retained = genotypes.select(has_passed, codes == 0)

    limits = qc.get_variant_limits(filters, standard=False)
    if not np.isnan(declared_info).any():
        limits = replace(limits, min_info=None)
    sex = retained.samples["sex"].to_numpy()
    if filters.hwe:
        log_untested_chromosomes(chromosome_types, sex)
    summarizer = VariantSummarizer(sex, genotypes.source.ploidy, bool(filters.hwe))
    plan = StreamedFilter(
        retained,
        chromosome_types[codes == 0],
        BlockFilter(summarizer, limits) if limits.enabled_causes else None,
        codes[codes != 0],
        tuple(dict.fromkeys([*failures, *limits.enabled_causes])),
        genotypes.n_samples - retained.n_samples,
    )
    if not retained.n_variants:
        plan.report_failures(codes[:0])
    return plan
