"""The division of ranges, and of a product with a few blocks, into parts of equal cost."""

import itertools
from collections.abc import Sequence

from ooc.kernels.products.lookup import VARIANTS_PER_BLOCK

# Approximate costs of the product ZW, as the size of a product that takes as long.
_CALL_OVERHEAD_SAMPLES = 1000  # of one block's product: its lookup tables, and its time in Python
_PARTIAL_SUM_VARIANTS = 300  # of zeroing one partial sum and adding it to the total
_MAX_PARTS_PER_THREAD = 16
_MIN_SLICE_SAMPLES = 10_000  # unless threads would be idle


def split_range(item_count: int, max_slice_count: int) -> list[slice]:
    """Split range(item_count) into contiguous slices whose lengths differ by at most 1.

    There are at most `max_slice_count` slices, but always at least one, even if either argument is 0.
    """
    slice_count = max(1, min(max_slice_count, item_count))
    boundaries = [round(item_count * index / slice_count) for index in range(slice_count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


def choose_part_count(item_count: int, thread_count: int, min_part_length: int) -> int:
    """Return a multiple of `thread_count`, above 1 if parts keep `min_part_length`: faster cores then take more."""
    if thread_count == 1:
        return 1
    return thread_count * min(max(item_count // (thread_count * min_part_length), 1), _MAX_PARTS_PER_THREAD)


def split_variants(variant_counts: Sequence[int], max_part_count: int) -> list[list[tuple[int, slice]]]:
    """Split the variants of consecutive blocks, of `variant_counts`, into parts of near-equal length.

    A part is a list of (block index, variants of that block). Each slice starts at a multiple of VARIANTS_PER_BLOCK.
    """
    offsets = [0, *itertools.accumulate(-(-count // VARIANTS_PER_BLOCK) for count in variant_counts)]
    return [
        [
            (index, slice(max(part.start - start, 0) * VARIANTS_PER_BLOCK, (part.stop - start) * VARIANTS_PER_BLOCK))
            for index, (start, stop) in enumerate(itertools.pairwise(offsets))
            if start < part.stop and part.start < stop
        ]
        for part in split_range(offsets[-1], max_part_count)
    ]


def split_blocks_and_samples(
    variant_counts: Sequence[int], sample_count: int, thread_count: int
) -> tuple[list[slice], list[slice]]:
    """Return groups of the blocks of `variant_counts`, and slices of the samples: each pair is one part of ZW.

    More groups need more partial sums, and more slices repeat each block's overhead. This choice takes the least time.
    """

    def estimate_cost(group_count: int) -> float:
        variant_count = -(-len(variant_counts) // group_count) * max(variant_counts)
        slice_length = sample_count / (thread_count // group_count)
        partial_sum_cost = (group_count - 1) * _PARTIAL_SUM_VARIANTS * sample_count / thread_count
        return variant_count * (slice_length + _CALL_OVERHEAD_SAMPLES) + partial_sum_cost

    group_count = min(range(1, min(len(variant_counts), thread_count) + 1), key=estimate_cost)
    part_count = choose_part_count(group_count * sample_count, thread_count, _MIN_SLICE_SAMPLES)
    return split_range(len(variant_counts), group_count), split_range(sample_count, part_count // group_count)
