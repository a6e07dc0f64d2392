"""Present a selection of genotypes as a sequence of blocks that any worker can load."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.engine.tasks import TaskThreadPool, send_heartbeat
from ooc.engine.thread_pool import add_arrays
from ooc.genotypes.source import BlockReader
from ooc.kernels.blocks import Block, CallBlock, DosageBlock


@dataclass(frozen=True, eq=False)
class Stripes:
    """A sequence of stripes. A stripe is a range of the selected variants, for all the selected samples.

    Each stripe covers whole stripes of the source, so that a pass reads none of them twice.
    """

    reader: BlockReader
    sample_indices: np.ndarray | None  # indices in the source, or None for all samples in order
    n_samples: int
    variant_indices: np.ndarray  # indices in the source, ascending
    center: np.ndarray
    scale: np.ndarray
    reader_variant_indices: np.ndarray | None = None  # the source's variants that `reader` has, or None for all
    is_streamed: bool = False  # whether each read decodes the original files, and stripes may differ in block type

    @cached_property
    def key(self) -> str:
        """A cache key that is equal only for equal genotypes and selections. It ignores the scaling."""
        sample_digest = (
            "all" if self.sample_indices is None else xxhash.xxh3_64_hexdigest(self.sample_indices.tobytes())
        )
        return f"{self.reader.key}-{sample_digest}-{xxhash.xxh3_64_hexdigest(self.variant_indices.tobytes())}"

    @property
    def identity(self) -> tuple[str, np.ndarray, np.ndarray]:
        """The values on which a result computed from these genotypes depends, for checkpoint digests."""
        return self.key, self.center, self.scale

    @cached_property
    def offsets(self) -> list[int]:
        """The index of each stripe's first variant within the selection, followed by the variant count."""
        offsets = [0]
        stripe_length = self.reader.stripe_length
        # Merge consecutive source stripes as long as their selected variants fit in one stripe.
        stripe_indices = self._find_reader_indices(self.variant_indices) // stripe_length
        stops = [*(np.flatnonzero(np.diff(stripe_indices)) + 1).tolist(), len(self.variant_indices)]
        for stop, next_stop in zip(stops, [*stops[1:], np.inf], strict=True):
            if next_stop - offsets[-1] > stripe_length and stop > offsets[-1]:
                offsets.append(stop)
        return offsets

    def _find_reader_indices(self, source_variant_indices: np.ndarray) -> np.ndarray:
        """Return the index in `reader` of each of `source_variant_indices`."""
        if self.reader_variant_indices is None:
            return source_variant_indices
        return np.searchsorted(self.reader_variant_indices, source_variant_indices)

    @property
    def nbytes(self) -> int:
        return int(self.n_samples * len(self.variant_indices) * self.reader.block_type.bytes_per_call)

    def __getstate__(self) -> dict[str, Any]:
        """Include the cached properties in the pickle, so that workers do not recompute them."""
        return vars(self) | {"key": self.key, "offsets": self.offsets}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def get_variant_slice(self, stripe_index: int) -> slice:
        """Return the slice of the selected variants that stripe `stripe_index` covers."""
        return slice(self.offsets[stripe_index], self.offsets[stripe_index + 1])

    def __getitem__(self, stripe_index: int) -> Block:
        """Return the scaled block of stripe `stripe_index`, through the block cache."""
        send_heartbeat()
        variant_slice = self.get_variant_slice(stripe_index)
        data = BLOCK_CACHE.get_or_load(
            self.key, stripe_index, lambda: self.read_variants(self.variant_indices[variant_slice]).data, self.nbytes
        )
        return self._wrap_data(data, variant_slice)

    def _wrap_data(self, data: np.ndarray, variant_slice: slice) -> Block:
        """Return the scaled block of the variants `variant_slice`, whose `Block.data` is `data`."""
        block_type = DosageBlock if data.dtype == np.uint16 else CallBlock
        return block_type(data, self.center[variant_slice], self.scale[variant_slice])

    def __iter__(self) -> Iterator[Block]:
        return (self[index] for index in range(len(self)))

    @property
    def thread_count(self) -> int:
        """The number of threads of the running task."""
        return len(TaskThreadPool())

    def add_arrays(self, total: np.ndarray, terms: Sequence[np.ndarray]) -> None:
        """Add each of `terms` to `total`, on the threads of the running task."""
        add_arrays(total, terms, self.thread_count)

    def report_progress(self, completed_fraction: float) -> None:
        """Report that the running task has completed `completed_fraction` of a product's stripes."""
        send_heartbeat(completed_fraction)

    def map_indices[T](self, function: Callable[[int], T], stripe_indices: Sequence[int]) -> list[T]:
        """Return `function(index)` for each of `stripe_indices`, on the threads of the running task."""
        return TaskThreadPool().map(function, stripe_indices)

    def take_variants(self, variant_indices: np.ndarray) -> Block:
        """Return one scaled block of `variant_indices`, which are ascending indices within the selection."""
        stripe_indices = np.searchsorted(self.offsets, variant_indices, side="right") - 1
        selections = (
            (self[index], variant_indices[stripe_indices == index] - self.offsets[index])
            for index in np.unique(stripe_indices).tolist()
        )
        return self._concatenate_variants(selections, len(variant_indices), self.n_samples)

    def iterate_selections(self, stripe_index: int, variant_indices: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield blocks, each with the indices in it of the next `variant_indices`, for a caller that copies these.

        `variant_indices` are ascending indices within the selection, all in stripe `stripe_index`. Unless that is
        cached, the blocks are the source's own stripes, which spares a copy. Ignore their scaling.
        """
        send_heartbeat()
        if BLOCK_CACHE.get_all(self.key, [stripe_index]):
            yield self[stripe_index], variant_indices - self.offsets[stripe_index]
        else:
            yield from self._read_selections(self.variant_indices[variant_indices], self.sample_indices)

    def _read_selections(
        self, source_variant_indices: np.ndarray, source_sample_indices: np.ndarray | None
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield each stripe of the source that has some of `source_variant_indices`, with their indices in it."""
        reader_indices = self._find_reader_indices(source_variant_indices)
        stripe_indices, indices_in_stripe = np.divmod(reader_indices, self.reader.stripe_length)
        for index in np.unique(stripe_indices).tolist():
            yield self.reader.read_stripe(index, source_sample_indices), indices_in_stripe[stripe_indices == index]

    def _concatenate_variants(
        self, selections: Iterable[tuple[Block, np.ndarray]], variant_count: int, sample_count: int
    ) -> Block:
        """Act as `Block.from_selections`. If any block of a stream has dosages, so has the result."""
        if not self.is_streamed:
            return self.reader.block_type.from_selections(selections, variant_count, sample_count)
        blocks = [block.take_variants(variant_indices) for block, variant_indices in selections]
        block_type = DosageBlock if any(isinstance(block, DosageBlock) for block in blocks) else CallBlock
        converted_blocks = (
            block if isinstance(block, block_type) else DosageBlock.from_calls(block) for block in blocks
        )
        return block_type.from_selections(
            ((block, np.arange(block.n_variants)) for block in converted_blocks), variant_count, sample_count
        )

    def read_variants(self, source_variant_indices: np.ndarray, sample_indices: np.ndarray | None = None) -> Block:
        """Read the unscaled block of the ascending `source_variant_indices`, bypassing the block cache.

        `sample_indices` are indices within the selected samples; None selects all of them.
        """
        if sample_indices is None:
            source_sample_indices = self.sample_indices
        elif self.sample_indices is None:
            source_sample_indices = sample_indices
        else:
            source_sample_indices = self.sample_indices[sample_indices]
        selections = self._read_selections(source_variant_indices, source_sample_indices)
        if len(np.unique(self._find_reader_indices(source_variant_indices) // self.reader.stripe_length)) == 1:
            block, indices_in_stripe = next(selections)
            return block if block.n_variants == len(indices_in_stripe) else block.take_variants(indices_in_stripe)
        sample_count = self.n_samples if source_sample_indices is None else len(source_sample_indices)
        return self._concatenate_variants(selections, len(source_variant_indices), sample_count)
