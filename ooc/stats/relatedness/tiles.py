"""All pairs of samples, partitioned into tiles of the lower triangle that the engine runs as tasks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.engine.tasks import send_heartbeat
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block

_MIN_ROWS = 128
_MAX_ROWS = 2048
_MAX_COLUMNS = 12288  # 16 sums for each column fit in the L2 cache
VARIANTS_PER_TILE_BLOCK = 4096  # about this many are processed together, to amortize the access to a tile's sums


class Tile(NamedTuple):
    """The sample ranges `rows` x `columns`. The last tile of a band of rows ends with its square on the diagonal."""

    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def offset(self) -> int:
        """The diagonal offset: row r and column r + offset are the same sample."""
        return self.rows.start - self.columns.start

    @property
    def is_on_diagonal(self) -> bool:
        return self.columns.stop == self.rows.stop

    def iterate_blocks(self, stripes: Stripes, *, calls: bool = False) -> Iterator[tuple[Block, Block]]:
        """Yield the scaled blocks of the rows and of the columns for each range of variants; hard calls if `calls`."""
        sample_indices = np.r_[self.columns] if self.is_on_diagonal else np.r_[self.columns, self.rows]
        variants_per_block = VARIANTS_PER_TILE_BLOCK
        if not calls:
            variants_per_block = int(VARIANTS_PER_TILE_BLOCK / 4 / stripes.reader.block_type.bytes_per_call)

        def read_stripe(index: int) -> Block:
            send_heartbeat()
            if stripes.nbytes <= BLOCK_CACHE.max_bytes:
                block = stripes[index].take_samples(sample_indices)
            else:  # leaves the chunks of other samples unread
                variant_slice = stripes.get_variant_slice(index)
                block = stripes.read_variants(stripes.variant_indices[variant_slice], sample_indices).with_scaling(
                    stripes.center[variant_slice], stripes.scale[variant_slice]
                )
            return block.to_calls() if calls else block

        # Blocks have equal lengths, since a short last one would miss the faster kernels.
        variant_count = len(stripes.variant_indices)
        block_count = max(1, round(variant_count / variants_per_block))
        for _, group in itertools.groupby(
            range(len(stripes)), lambda index: int(stripes.offsets[index]) * block_count // variant_count
        ):
            stripe_indices = list(group)
            send_heartbeat(stripe_indices[0] / len(stripes))  # here, since the pool's threads report no progress
            stripe_blocks = stripes.map_indices(read_stripe, stripe_indices)
            block = stripe_blocks[0]
            if len(stripe_blocks) > 1:
                selections = [(source, np.arange(source.n_variants)) for source in stripe_blocks]
                block = block.from_selections(
                    selections, sum(source.n_variants for source in stripe_blocks), len(sample_indices)
                )
            rows = block.take_samples(np.arange(len(sample_indices) - self.shape[0], len(sample_indices)))
            yield rows, block if self.is_on_diagonal else block.take_samples(np.arange(self.shape[1]))


def plan_tiles(genotypes: Genotypes, bytes_per_pair: float) -> list[Tile]:
    """Partition the lower triangle into tiles that fit the memory budget and occupy all workers.

    Tile boundaries are multiples of the height of the first tile.
    """
    sample_count = genotypes.n_samples
    with genotypes.use_engine() as engine:
        max_pair_count = engine.budget.work_bytes / engine.budget.thread_count / bytes_per_pair
        target_height = min(np.sqrt(max_pair_count / 4), sample_count / (4 * engine.slot_count))
    height = 2 ** int(np.log2(np.clip(target_height, _MIN_ROWS, _MAX_ROWS)))
    squares_per_tile = max(1, int(min(max_pair_count / height, _MAX_COLUMNS)) // height)
    tiles = []
    for square_count, start in enumerate(range(0, sample_count, height), 1):
        stop = min(start + height, sample_count)
        tile_count = -(-square_count // squares_per_tile)
        edges = [min(height * (square_count * index // tile_count), stop) for index in range(tile_count + 1)]
        tiles += [Tile(slice(start, stop), slice(*columns)) for columns in itertools.pairwise(edges)]
    return tiles


def map_tiles[T](
    function: Callable[..., T],
    tiles: list[Tile],
    genotypes: Genotypes,
    *shared_arguments: Any,
    result_bytes_per_pair: float,
) -> Iterator[tuple[Tile, T]]:
    """Yield each of `tiles` with the result of function(tile, stripes, backend, *shared_arguments).

    Tiles run in rounds whose results fit in half of the work memory.
    """
    with genotypes.use_engine() as engine:
        pair_counts = [tile.shape[0] * tile.shape[1] for tile in tiles]
        tiles_per_round = max(1, int(engine.budget.work_bytes / 2 / (max(pair_counts) * result_bytes_per_pair)))
        if tiles_per_round > engine.slot_count:
            tiles_per_round -= tiles_per_round % engine.slot_count
    for start in range(0, len(tiles), tiles_per_round):
        round_slice = slice(start, start + tiles_per_round)
        with genotypes.use_engine() as engine:
            results = engine.map(
                function,
                tiles[round_slice],
                genotypes.stripes,
                engine.backend,
                *shared_arguments,
                size=(sum(pair_counts[round_slice]), "pairs"),
            )
        results.reverse()
        for tile in tiles[round_slice]:
            yield tile, results.pop()
