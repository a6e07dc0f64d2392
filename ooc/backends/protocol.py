"""The operations that a back end provides to tasks.

Z is the scaled (samples, variants) matrix of the ascending stripes `stripe_indices`, with 0 for a missing call.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from ooc.kernels.blocks import Block, BlockMoments


class StripeSource(Protocol):
    """Scaled genotypes as a sequence of stripes: consecutive ranges of variants, each for all samples."""

    @property
    def key(self) -> str:
        """An identifier of the unscaled genotypes, under which a back end may cache them."""

    @property
    def center(self) -> np.ndarray:
        """The center of each variant, as in `Block`."""

    @property
    def scale(self) -> np.ndarray:
        """The scale of each variant, as in `Block`."""

    @property
    def nbytes(self) -> int:
        """The size of all stripes in memory."""

    @property
    def thread_count(self) -> int:
        """The number of threads of the running task."""

    def map_indices[T](self, function: Callable[[int], T], stripe_indices: Sequence[int]) -> list[T]:
        """Return `function(index)` for each of `stripe_indices`, on the threads of the running task."""

    def add_arrays(self, total: np.ndarray, terms: Sequence[np.ndarray]) -> None:
        """Add each of `terms` to `total`, on the threads of the running task."""

    def report_progress(self, completed_fraction: float) -> None:
        """Report that the running task has completed `completed_fraction` of a product's stripes."""

    def get_variant_slice(self, index: int) -> slice:
        """Return the variant range of stripe `index`."""

    def __getitem__(self, index: int) -> Block:
        """Return stripe `index` in host memory, through the block cache."""


class Backend(Protocol):
    """A small, picklable value that is sent to tasks. Caches belong to the process that runs them."""

    @property
    def column_width(self) -> int:
        """The number of columns that a product processes at once. Fewer columns cost as much."""

    @property
    def host_bytes(self) -> int:
        """The host memory that the back end's libraries take in each process."""

    @property
    def is_exclusive(self) -> bool:
        """Whether a process computes one product at a time, so that a pass should have one task for each worker."""

    def select_device(self, host_rank: int, host_worker_count: int) -> None:
        """Prepare this process, which has index `host_rank` among the `host_worker_count` workers of its host."""

    def correlate(self, stripe_indices: Sequence[int], stripes: StripeSource, columns: np.ndarray) -> np.ndarray:
        """Return Z'V as float64 (variants, k), for V = `columns`, float32 (samples, k)."""

    def add_product(
        self, stripe_indices: Sequence[int], stripes: StripeSource, weights: np.ndarray, out: np.ndarray
    ) -> None:
        """Add ZW to `out`, float64 (samples, k), for W = `weights`, float32 (variants, k)."""

    def add_gram_product(
        self,
        stripe_indices: Sequence[int],
        stripes: StripeSource,
        columns: np.ndarray,
        variant_mask: np.ndarray | None,
        out: np.ndarray,
    ) -> None:
        """Add ZZ'V to `out`. With `variant_mask`, bool (variants, k), each column uses only its selected variants."""

    def compute_moments(
        self, block: Block, columns: np.ndarray, square_indices: Sequence[int] | None = None
    ) -> BlockMoments:
        """Return `block.compute_moments(columns, square_indices)`, in a job that reads `block` once."""

    def add_scores(self, weighted_blocks: Sequence[tuple[Block, np.ndarray, np.ndarray]], out: np.ndarray) -> None:
        """Add the scores that `kernels.products.scoring.add_scores` defines to `out`."""

    def compute_variant_gram(self, block: Block) -> np.ndarray:
        """Return Z'Z of `block` as float32 (variants, variants)."""

    def compute_stripe_gram(self, stripe_index: int, stripes: StripeSource) -> np.ndarray:
        """Return `compute_variant_gram` of stripe `stripe_index`, without reading it if the back end holds it."""

    def compute_gram_tile(self, block_pairs: Iterable[tuple[Block, Block]], diagonal_offset: int) -> np.ndarray:
        """Return the sum of Z_r Z_c' over the pairs (Z_r, Z_c), as float32 (samples of Z_r, samples of Z_c).

        Entry (i, j) is undefined for j > i + `diagonal_offset`.
        """

    def add_king_distances(
        self, block_pairs: Iterable[tuple[Block, Block]], diagonal_offset: int, out: np.ndarray, include_calls: bool
    ) -> None:
        """Add the distances of `kernels.products.king.add_distances` to `out`, for each pair of blocks of calls."""

    def clear_cache(self) -> None:
        """Release the stripes that this process keeps between passes."""
