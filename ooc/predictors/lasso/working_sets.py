"""The genotypes of a task's working sets: cached as far as memory allows, and otherwise reread for each sweep."""

import bisect
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ooc.backends.block_cache import BLOCK_CACHE, BlockCache
from ooc.engine.tasks import TaskThreadPool
from ooc.genotypes.stripes import Stripes
from ooc.kernels.simd.variant_rows import allocate_rows, compute_row_scaling, fill_rows

_MIN_FRACTION_TO_TRANSPOSE = 0.01  # of the variants. Fewer are cheap to gather again for each penalty


class RowChunk(NamedTuple):
    """The genotype rows of the variants of a working set in some stripes."""

    stripe_ranges: np.ndarray  # (stripes, 3) in sweep order: the start and stop in `WorkingSet.variants`, and a seed
    slots: np.ndarray  # indices into `rows` and `scaling`, defined for the requested variants of these stripes
    rows: np.ndarray
    scaling: np.ndarray

    def find_indices(self, variant_mask: np.ndarray) -> np.ndarray:
        """Return the indices of the variants of this chunk that are in `variant_mask`."""
        return np.concatenate(
            [start + np.flatnonzero(variant_mask[start:stop]) for start, stop, _ in self.stripe_ranges.tolist()]
        )


def _allocate_rows(stripes: Stripes, row_count: int) -> np.ndarray:
    """Allocate `row_count` uninitialized rows for the genotypes of `stripes`."""
    return allocate_rows(stripes.reader.block_type, row_count, stripes.n_samples)


@functools.lru_cache(maxsize=256)
def _draw_stripe_order(stripe_count: int, seed: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the stripes in a random order, and a seed for the order of the variants within each.

    In a fixed order, correlations from ancestry and kinship make coordinate descent converge very slowly.
    """
    rng = np.random.default_rng(seed)
    return rng.permutation(stripe_count), rng.integers(2**63, size=stripe_count)


class WorkingSet:
    """The ascending `variants` of `stripes`, whose genotypes are the rows `slots` of `rows` and `scaling`."""

    def __init__(
        self, stripes: Stripes, variants: np.ndarray, slots: np.ndarray, rows: np.ndarray, scaling: np.ndarray
    ) -> None:
        self._stripes = stripes
        self.variants = variants
        self._stripe_offsets = np.searchsorted(variants, stripes.offsets)
        self._slots = slots
        self._rows = rows
        self._scaling = scaling

    def select_variants(self, variants: np.ndarray) -> WorkingSet:
        """Return the subset of the ascending `variants`, which shares the rows."""
        slots = self._slots[np.searchsorted(self.variants, variants)]
        return WorkingSet(self._stripes, variants, slots, self._rows, self._scaling)

    def _list_stripe_ranges(self, seed: tuple[int, ...] | None) -> np.ndarray:
        """Return the `RowChunk.stripe_ranges` of all stripes: shuffled by `seed`, or in order if that is None."""
        stripe_count = len(self._stripes)
        order, seeds = _draw_stripe_order(stripe_count, seed) if seed else (np.arange(stripe_count),) * 2
        return np.column_stack([self._stripe_offsets[order], self._stripe_offsets[order + 1], seeds])

    def iterate_chunks(self, variant_mask: np.ndarray, seed: tuple[int, ...] | None = None) -> Iterator[list[RowChunk]]:
        """Yield lists of chunks that have the rows of the variants in `variant_mask`, shuffled if `seed` is given."""
        yield [RowChunk(self._list_stripe_ranges(seed), self._slots, self._rows, self._scaling)]


class _TransposedGenotypes:
    """An entry of the block cache with the rows of all variants. It is filled only once the cache has accepted it."""

    def __init__(self, stripes: Stripes) -> None:
        self._rows = _allocate_rows(stripes, len(stripes.variant_indices))
        self.nbytes = self._rows.nbytes
        self._lock = threading.Lock()
        self._is_filled = False

    def load_rows(self, stripes: Stripes) -> np.ndarray:
        def transpose_stripe(stripe_index: int) -> None:
            block = stripes[stripe_index]
            fill_rows(block, np.arange(block.n_variants), self._rows[stripes.get_variant_slice(stripe_index)])

        with self._lock:
            if not self._is_filled:
                stripes.map_indices(transpose_stripe, range(len(stripes)))
                self._is_filled = True
        return self._rows


def load_resident_working_set(stripes: Stripes, variants: np.ndarray) -> WorkingSet | None:
    """Return `variants` on rows that stay in the block cache between tasks, or None if it does not hold them.

    The rows are a second copy of the genotypes, so they are only requested if both copies fit.
    """
    variant_count = len(stripes.variant_indices)
    total_bytes = stripes.nbytes + variant_count * _allocate_rows(stripes, 1).nbytes
    if len(variants) < _MIN_FRACTION_TO_TRANSPOSE * variant_count or total_bytes > BLOCK_CACHE.max_bytes:
        return None
    key = (stripes.key, "variant rows")
    cache: BlockCache[Any] = BLOCK_CACHE
    transposed = cache.get_or_load(key, 0, lambda: _TransposedGenotypes(stripes))
    if cache.get_all(key, [0]) is None:
        return None
    rows = transposed.load_rows(stripes)
    scaling = compute_row_scaling(rows, stripes.center, stripes.scale)
    return WorkingSet(stripes, variants, variants.astype(np.int64), rows, scaling)


def _count_in_ranges(variant_mask: np.ndarray, stripe_ranges: np.ndarray) -> np.ndarray:
    """Count the variants of `variant_mask` in each of the `stripe_ranges`."""
    cumulative_counts = np.concatenate([[0], np.cumsum(variant_mask)])
    return cumulative_counts[stripe_ranges[:, 1]] - cumulative_counts[stripe_ranges[:, 0]]


class WorkingSetCache(WorkingSet):
    """A fixed number of slots for the genotype rows of `variants`. A variant that is not cached has slot -1."""

    def __init__(self, stripes: Stripes, variants: np.ndarray, max_bytes: float, thread_pool: TaskThreadPool) -> None:
        """`variants` holds ascending indices. If all their rows fit in `max_bytes`, they are cached immediately."""
        slot_count = int(np.clip(max_bytes // _allocate_rows(stripes, 1).nbytes, 0, len(variants)))
        scaling = np.empty((slot_count, 2), np.float32)
        super().__init__(stripes, variants, np.full(len(variants), -1), _allocate_rows(stripes, slot_count), scaling)
        self._thread_pool = thread_pool
        self._used_slot_count = 0
        self.is_complete = slot_count == len(variants)
        if self.is_complete:
            is_cached = np.ones(slot_count, bool)
            for chunks in self.iterate_chunks(is_cached):
                self.cache_rows(chunks, is_cached)

    def _load_chunk(self, stripe_ranges: np.ndarray, variant_mask: np.ndarray) -> RowChunk:
        """Return the variants in `variant_mask` of `stripe_ranges`: either cached ones, or those of a single stripe."""
        chunk = RowChunk(stripe_ranges, self._slots, self._rows, self._scaling)
        indices = chunk.find_indices(variant_mask)
        if self._slots[indices].min() >= 0:
            return chunk
        stripes = self._stripes
        variants = self.variants[indices]
        stripe_index = bisect.bisect_right(stripes.offsets, variants[0]) - 1
        rows = _allocate_rows(stripes, len(variants))
        start = 0
        for block, indices_in_block in stripes.iterate_selections(stripe_index, variants):
            fill_rows(block, indices_in_block, rows[start : start + len(indices_in_block)])
            start += len(indices_in_block)
        slots = np.empty_like(self._slots)
        slots[indices] = np.arange(len(indices))
        scaling = compute_row_scaling(rows, stripes.center[variants], stripes.scale[variants])
        return RowChunk(stripe_ranges, slots, rows, scaling)

    def iterate_chunks(self, variant_mask: np.ndarray, seed: tuple[int, ...] | None = None) -> Iterator[list[RowChunk]]:
        """Act as the base class. Each list reads up to a stripe per thread."""
        stripe_ranges = self._list_stripe_ranges(seed)
        stripe_ranges = stripe_ranges[_count_in_ranges(variant_mask, stripe_ranges) > 0]
        needs_read = _count_in_ranges(variant_mask & (self._slots < 0), stripe_ranges) > 0
        sources = np.where(needs_read, np.arange(len(needs_read)), -1)  # adjacent cached stripes form one chunk
        chunk_starts = np.flatnonzero(np.diff(sources, prepend=-2))
        batch_indices = (np.cumsum(needs_read[chunk_starts]) - 1).clip(min=0) // len(self._thread_pool)
        chunk_ranges = zip(batch_indices, np.split(stripe_ranges, chunk_starts[1:]), strict=False)
        load_chunk = functools.partial(self._load_chunk, variant_mask=variant_mask)
        for _, batch in itertools.groupby(chunk_ranges, lambda pair: pair[0]):
            yield self._thread_pool.map(load_chunk, [ranges for _, ranges in batch])

    def cache_rows(self, chunks: Sequence[RowChunk], variant_mask: np.ndarray) -> None:
        """Cache the rows of `chunks` that are in `variant_mask`, skipping a chunk whose rows do not all fit."""
        pending_copies = []
        for chunk in chunks:
            indices = chunk.find_indices(variant_mask)
            indices = indices[self._slots[indices] < 0]
            stop = self._used_slot_count + len(indices)
            if stop <= len(self._rows):
                pending_copies.append((chunk, chunk.slots[indices], slice(self._used_slot_count, stop)))
                self._slots[indices] = np.arange(self._used_slot_count, stop)
                self._used_slot_count = stop
        self._thread_pool.map(lambda arguments: self._copy_rows(*arguments), pending_copies)

    def _copy_rows(self, chunk: RowChunk, slots: np.ndarray, target_slice: slice) -> None:
        np.take(chunk.rows, slots, axis=0, out=self._rows[target_slice], mode="clip")
        self._scaling[target_slice] = chunk.scaling[slots]

    def clear_cache(self) -> None:
        self._slots[:] = -1
        self._used_slot_count = 0
