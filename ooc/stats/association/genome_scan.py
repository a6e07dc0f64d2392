"""Run association tests over all variants in one pass, filtering in the same visit and emitting results in segments.

A segment is a range of variants whose results for all traits of the pass fit the memory budget. Each is one
`Engine.map`, and so one checkpoint.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.phenotypes.design import Trait
from ooc.stats.qc.streamed_filters import BlockFilter, StreamedFilter
from ooc.stats.qc.variant_filters import get_declared_info

_BYTES_PER_RESULT = 96  # for a trait and a variant: its statistics, and a copy while they are joined or checkpointed
_RESULT_FRACTION = 0.25  # of the working memory
_MAX_SEGMENT_LENGTH = 1 << 19

# Takes a block and its variants' labels, and returns (traits, statistics, variants).
type BlockFitter = Callable[[Block, np.ndarray], np.ndarray]
# Takes a trait, a segment's passing variants, and their result columns.
type ResultCallback = Callable[[Trait, pd.DataFrame, dict[str, np.ndarray]], None]


@dataclass(frozen=True)
class AssociationTest:
    """A test of each variant for several traits."""

    traits: Sequence[Trait]
    fit_block: BlockFitter  # runs on workers, so it must be picklable, and `compute_digest` must accept it
    tabulate: Callable[[int, np.ndarray], dict[str, np.ndarray]]  # takes a trait's index and (statistics, variants)


def _filter_and_fit_block(
    block: Block,
    labels: np.ndarray,
    chromosome_types: np.ndarray,
    declared_info: np.ndarray,
    block_filter: BlockFilter | None,
    fitters: Sequence[BlockFitter],
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return each variant's failure code, and each fitter's results for the variants that pass, if there are any."""
    failure_codes = np.zeros(block.n_variants, np.int8)
    if block_filter is not None:
        failure_codes = block_filter.compute_failure_codes(block, chromosome_types, declared_info)
    passing_indices = np.flatnonzero(failure_codes == 0)
    if not len(passing_indices):
        return failure_codes, []
    if len(passing_indices) < block.n_variants:
        block = block.take_variants(passing_indices)
    return failure_codes, [fit_block(block, labels[passing_indices]) for fit_block in fitters]


def _iterate_segments(genotypes: Genotypes, trait_count: int) -> Iterator[slice]:
    """Split the variants of `genotypes` into segments of whole stripes, with at least one stripe for each thread."""
    stripes = genotypes.stripes
    with genotypes.use_engine() as engine:
        affordable_length = _RESULT_FRACTION * engine.budget.work_bytes / (_BYTES_PER_RESULT * trait_count)
        stripes_per_slot = min(affordable_length, _MAX_SEGMENT_LENGTH) // (
            stripes.reader.stripe_length * engine.slot_count
        )
        stripe_count = engine.slot_count * max(1, int(stripes_per_slot))
    boundaries = [*stripes.offsets[:-1:stripe_count], genotypes.n_variants]
    return itertools.starmap(slice, itertools.pairwise(boundaries))


def scan_genome(
    variant_filter: StreamedFilter,
    tests: Sequence[AssociationTest],
    on_results: ResultCallback,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Apply `tests` to the variants of `variant_filter.genotypes` that pass it, and return their failure codes.

    `on_results` is called for each segment and trait, in the order of the variants. `labels` has a row for each
    variant, such as its chromosome's index, which the fitters receive with each block.
    """
    genotypes = variant_filter.genotypes
    by_variant = [
        np.zeros(genotypes.n_variants, np.int8) if labels is None else labels,
        variant_filter.chromosome_types,
        get_declared_info(genotypes.variants),
    ]
    failure_codes = np.empty(genotypes.n_variants, np.int8)
    for segment in _iterate_segments(genotypes, sum(len(test.traits) for test in tests)):
        outputs = genotypes.select(variants=segment).map_stripes(
            _filter_and_fit_block,
            variant_filter.block_filter,
            [test.fit_block for test in tests],
            by_variant=[array[segment] for array in by_variant],
        )
        failure_codes[segment] = np.concatenate([codes for codes, _ in outputs])
        passing_variants = genotypes.variants[segment][failure_codes[segment] == 0].reset_index(drop=True)
        if passing_variants.empty:
            continue
        for test_index, test in enumerate(tests):
            for trait_index, trait in enumerate(test.traits):
                statistics = [results[test_index][trait_index] for _, results in outputs if results]
                on_results(trait, passing_variants, test.tabulate(trait_index, np.concatenate(statistics, axis=1)))
    return failure_codes
