"""The back end on numba kernels and BLAS."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.backends.cpu_products import iterate_batches
from ooc.backends.protocol import StripeSource
from ooc.kernels.blocks import Block, BlockMoments, CallBlock
from ooc.kernels.products import byte_gram, king, lookup, relationship, scoring, variant_gram
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros

_GRAM_TILE_ELEMENTS = 2**21  # decoded at a time


def _add_call_products(rows: CallBlock, columns: Block, diagonal_offset: int, out: np.ndarray) -> None:
    """Add Z_r Z_c' to `out`, in the layout of `relationship.add_products`, with the faster of two kernels."""
    if byte_gram.is_faster_than_lookup(rows.data, columns.data, rows.n_variants):
        byte_gram.add_products(rows.data, columns.data, rows.center, rows.scale, diagonal_offset, out)
    else:
        scratch = lookup.allocate_workspace(), allocate_aligned_zeros(columns.n_samples * LANES)
        relationship.add_products(rows.data, columns.data, rows.compute_code_values(), diagonal_offset, *scratch, out)


@dataclass(frozen=True)
class CpuBackend:
    """Implements `Backend` on the threads of the running task."""

    column_width: ClassVar[int] = LANES
    host_bytes: ClassVar[int] = 0
    is_exclusive: ClassVar[bool] = False

    def select_device(self, host_rank: int, host_worker_count: int) -> None:
        pass

    def correlate(self, stripe_indices: Sequence[int], stripes: StripeSource, columns: np.ndarray) -> np.ndarray:
        variant_slices = map(stripes.get_variant_slice, stripe_indices)
        out = np.empty((sum(variants.stop - variants.start for variants in variant_slices), columns.shape[1]))
        for batch, variants in iterate_batches(stripe_indices, stripes, columns.shape[1]):
            batch.correlate(columns, out[variants])
        return out

    def add_product(
        self, stripe_indices: Sequence[int], stripes: StripeSource, weights: np.ndarray, out: np.ndarray
    ) -> None:
        for batch, variants in iterate_batches(stripe_indices, stripes, weights.shape[1]):
            batch.add_product(weights[variants], out)

    def add_gram_product(
        self,
        stripe_indices: Sequence[int],
        stripes: StripeSource,
        columns: np.ndarray,
        variant_mask: np.ndarray | None,
        out: np.ndarray,
    ) -> None:
        BLOCK_CACHE.expect_reuse(stripes.key)  # only iterative solvers multiply by ZZ'
        for batch, variants in iterate_batches(stripe_indices, stripes, columns.shape[1]):
            weights = np.empty((variants.stop - variants.start, columns.shape[1]))
            batch.correlate(columns, weights)
            batch.add_product(weights if variant_mask is None else weights * variant_mask[variants], out)

    def compute_moments(
        self, block: Block, columns: np.ndarray, square_indices: Sequence[int] | None = None
    ) -> BlockMoments:
        return block.compute_moments(columns, square_indices)

    def add_scores(self, weighted_blocks: Sequence[tuple[Block, np.ndarray, np.ndarray]], out: np.ndarray) -> None:
        scoring.add_scores(weighted_blocks, out)

    def compute_variant_gram(self, block: Block) -> np.ndarray:
        if isinstance(block, CallBlock):
            return variant_gram.compute_call_gram(block)
        gram = np.zeros((block.n_variants, block.n_variants))
        tile_length = max(1, _GRAM_TILE_ELEMENTS // block.n_variants)
        for start in range(0, block.n_samples, tile_length):
            tile = block.take_samples(np.arange(start, min(start + tile_length, block.n_samples))).decode()
            gram += tile @ tile.T
        return gram.astype(np.float32)

    def compute_stripe_gram(self, stripe_index: int, stripes: StripeSource) -> np.ndarray:
        return self.compute_variant_gram(stripes[stripe_index])

    def compute_gram_tile(self, block_pairs: Iterable[tuple[Block, Block]], diagonal_offset: int) -> np.ndarray:
        sums: np.ndarray | None = None
        for rows, columns in block_pairs:
            if isinstance(rows, CallBlock):
                # The kernel accumulates in panels of LANES rows, indexed [panel, column * LANES + row in panel].
                if sums is None:
                    sums = np.zeros((-(-rows.n_samples // LANES), columns.n_samples * LANES))
                _add_call_products(rows, columns, diagonal_offset, sums)
            else:
                if sums is None:
                    sums = np.zeros((rows.n_samples, columns.n_samples))
                sums += rows.decode().T @ columns.decode()
        assert sums is not None, "block_pairs is empty"
        if not isinstance(rows, CallBlock):
            return sums.astype(np.float32)
        values = np.empty((rows.n_samples, columns.n_samples), np.float32)
        relationship.unpack_panels(sums, values)
        return values

    def add_king_distances(
        self, block_pairs: Iterable[tuple[Block, Block]], diagonal_offset: int, out: np.ndarray, include_calls: bool
    ) -> None:
        for rows, columns in block_pairs:
            king.add_distances(rows.data, columns.data, diagonal_offset, out, include_calls)

    def clear_cache(self) -> None:
        BLOCK_CACHE.clear()
