"""Z'V and ZW for a batch of blocks, divided evenly among the threads of one task.

Z'V is divided by variants and ZW by samples, so that no division changes a float32 sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.backends.partition import choose_part_count, split_blocks_and_samples, split_range, split_variants
from ooc.backends.protocol import StripeSource
from ooc.kernels.blocks import Block
from ooc.kernels.simd.vectors import LANES

_MIN_CALLS_PER_THREAD = 2**22  # about 1 ms for one panel of columns. With fewer, threads would mostly wait for the GIL
_MIN_PART_VARIANTS = 1024  # of Z'V, unless threads would be idle. Each part copies V
_CACHED_STRIPES_PER_THREAD = 3  # in a batch. Sparse weights copy them, and the memory budget reserves this many
_MAX_LONG_BATCH_COLUMNS = 4 * LANES  # bounds the memory of such a batch's weights


@dataclass(frozen=True)
class BlockBatch:
    """Consecutive blocks of `stripes`. Z is their scaled (samples, variants) matrix."""

    stripes: StripeSource
    blocks: Sequence[Block]

    @property
    def variant_counts(self) -> list[int]:
        return [block.n_variants for block in self.blocks]

    def _split_by_block(self, matrix: np.ndarray) -> list[np.ndarray]:
        """Return a view of each block's rows of `matrix` (variants, k)."""
        return np.split(matrix, np.cumsum(self.variant_counts)[:-1])

    def _choose_thread_count(self, column_count: int) -> int:
        call_count = self.blocks[0].n_samples * sum(self.variant_counts) * -(-column_count // LANES)
        return max(1, min(self.stripes.thread_count, call_count // _MIN_CALLS_PER_THREAD))

    def correlate(self, columns: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, float64 (variants, k), with Z'V for V = `columns`, float32 (samples, k)."""
        part_count = choose_part_count(len(out), self._choose_thread_count(columns.shape[1]), _MIN_PART_VARIANTS)
        parts = split_variants(self.variant_counts, part_count)
        block_outputs = self._split_by_block(out)

        def correlate_part(part_index: int) -> None:
            for index, variants in parts[part_index]:
                block_outputs[index][variants] = self.blocks[index].slice_variants(variants).correlate(columns)

        self.stripes.map_indices(correlate_part, range(len(parts)))

    def add_product(self, weights: np.ndarray, out: np.ndarray) -> None:
        """Add ZW to `out`, float64 (samples, k), for W = `weights` (variants, k)."""
        thread_count = self._choose_thread_count(weights.shape[1])
        groups, sample_slices = split_blocks_and_samples(self.variant_counts, len(out), thread_count)
        block_weights = self._split_by_block(weights)
        products = self.stripes.map_indices(
            lambda index: self.blocks[index].prepare_product(block_weights[index]), range(len(self.blocks))
        )
        partial_sums = [out, *(np.zeros(out.shape) for _ in groups[1:])]

        def add_part(part_index: int) -> None:
            group_index, slice_index = divmod(part_index, len(sample_slices))
            for add_rows in products[groups[group_index]]:
                add_rows(sample_slices[slice_index], partial_sums[group_index])

        self.stripes.map_indices(add_part, range(len(groups) * len(sample_slices)))
        self.stripes.add_arrays(out, partial_sums[1:])


def iterate_batches(
    stripe_indices: Sequence[int], stripes: StripeSource, column_count: int
) -> Iterator[tuple[BlockBatch, slice]]:
    """Yield batches, each with its range among the variants of `stripe_indices`.

    A batch has one stripe for each thread. Threads wait for each other at its end, so it has more where memory allows:
    if they are cached, and the product's `column_count` is small.
    """
    batch_size = stripes.thread_count
    if batch_size > 1 and column_count <= _MAX_LONG_BATCH_COLUMNS and BLOCK_CACHE.get_all(stripes.key, stripe_indices):
        batch_size *= _CACHED_STRIPES_PER_THREAD
    start = 0
    for batch_slice in split_range(len(stripe_indices), -(-len(stripe_indices) // batch_size)):
        if batch_slice.start:
            stripes.report_progress(batch_slice.start / len(stripe_indices))
        blocks = stripes.map_indices(stripes.__getitem__, stripe_indices[batch_slice])
        batch = BlockBatch(stripes, blocks)
        variants = slice(start, start + sum(batch.variant_counts))
        yield batch, variants
        blocks.clear()  # before the next batch is read
        start = variants.stop
