"""The command `grm`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.engine.checkpoints.storage import FileCheckpoint
from ooc.engine.disk import require_disk_space
from ooc.engine.events import track_stage
from ooc.engine.memory.budget import format_bytes
from ooc.errors import InputError
from ooc.formats.writers.grm import ZarrMatrixWriter, compute_triangle_bytes, write_triangle_tile
from ooc.formats.writers.tsv import prepend_sample_ids, write_table
from ooc.genotypes.view import Genotypes
from ooc.options import commands
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.outputs import OutputFiles, open_output_prefix
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.run_record import add_counts, get_logger
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.relatedness.grm import compute_pairwise_relationships, plan_grm_tiles, write_symmetric_tile
from ooc.stats.relatedness.tiles import Tile, map_tiles

logger = get_logger(__name__)

_GRM_STAGE = "Relationship matrix"
_SUFFIXES_BY_FORMAT = {"gcta": [".grm.bin", ".grm.N.bin", ".grm.id"], "zarr": [".grm.zarr/zarr.json", ".grm.id"]}
_TILES_PER_SLOT = 8  # between checkpoints: minutes of work for the largest tiles


@dataclass(frozen=True)
class GrmResult(SummarizedResult):
    """The result of `grm`."""

    samples: pd.DataFrame  # FID and IID, in the matrix's order
    n_variants: int
    mean_diagonal: float
    matrix: np.ndarray | None  # float32 (samples, samples); None if it was written to `out`

    def summary(self) -> Summary:
        return [
            f"Relationships of {len(self.samples):,} samples from {self.n_variants:,} variants; "
            f"the diagonal averages {self.mean_diagonal:.3f}"
        ]


def _check_capacity(genotypes: Genotypes, output_format: str, outputs: OutputFiles | None) -> None:
    """Raise InputError if the matrix does not fit on disk or, without `outputs`, in memory."""
    sample_count = genotypes.n_samples
    required_bytes = 2 * compute_triangle_bytes(sample_count)
    description = f"the matrix of {sample_count:,} samples"
    if outputs is None:
        if required_bytes > genotypes.get_memory_budget().work_bytes:
            raise InputError(
                f"The memory budget has no room for {description} ({format_bytes(required_bytes)}). "
                "Give `out` to write it."
            )
        return
    if output_format == "zarr":  # chunks at the edges are padded
        required_bytes = 4 * (sample_count + -sample_count % plan_grm_tiles(genotypes)[0].shape[0]) ** 2
    advice = "give --out on another disk. `ooc kinship` lists related pairs in little space"
    require_disk_space(
        outputs.state_directory.parents[1], required_bytes - FileCheckpoint.get_existing_bytes(), description, advice
    )
    logger.info(f"Disk needed for {description}: {format_bytes(required_bytes)}")


@dataclass
class _GrmProgress:
    """The checkpointed state. It counts rows, not tiles, so that a run with another tile size can resume from it."""

    finished_row_count: int
    diagonal: np.ndarray
    disjoint_counts: np.ndarray  # for each row, the number of earlier samples with no variant called in both

    @classmethod
    def from_sample_count(cls, sample_count: int) -> _GrmProgress:
        return cls(0, np.zeros(sample_count), np.zeros(sample_count, np.int64))


def _iterate_unfinished_tiles(
    genotypes: Genotypes, tiles: list[Tile], progress: _GrmProgress
) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
    """Yield each tile that has unfinished rows, with its relationships and variant counts. Update `progress`."""
    tiles = [tile for tile in tiles if tile.rows.stop > progress.finished_row_count]
    with genotypes.use_engine() as engine:
        batch_size = _TILES_PER_SLOT * engine.slot_count
    for start in range(0, len(tiles), batch_size):
        tile_batch = tiles[start : start + batch_size]
        for tile, (values, counts) in map_tiles(
            compute_pairwise_relationships, tile_batch, genotypes, result_bytes_per_pair=8
        ):
            if not tile.columns.start:
                progress.disjoint_counts[tile.rows] = 0
            if not counts.all():
                progress.disjoint_counts[tile.rows] += np.tril(counts == 0, tile.offset - 1).sum(axis=1)
            if tile.is_on_diagonal:
                progress.diagonal[tile.rows] = values.diagonal(tile.offset)
            progress.finished_row_count = tile.rows.stop if tile.is_on_diagonal else tile.rows.start
            yield tile, values, counts


def _write_grm(genotypes: Genotypes, tiles: list[Tile], output_format: str, outputs: OutputFiles) -> _GrmProgress:
    """Write the matrix tile by tile, resuming from a checkpoint if there is one. Return the final state."""
    sample_count = genotypes.n_samples
    tile_height = tiles[0].shape[0]
    is_zarr = output_format == "zarr"
    # A Zarr chunk is one tile high, so the height is part of that format's checkpoint key.
    checkpoint = FileCheckpoint(_GRM_STAGE, genotypes.stripes, output_format, tile_height if is_zarr else False)
    progress = checkpoint.load_state() or _GrmProgress.from_sample_count(sample_count)
    zarr_writer = None
    if is_zarr:
        zarr_writer = ZarrMatrixWriter(
            sample_count, tile_height, lambda key: checkpoint.get_file_path(f".grm.zarr/{key}")
        )
    for tile, values, counts in _iterate_unfinished_tiles(genotypes, tiles, progress):
        if zarr_writer:
            zarr_writer.write_tile(*tile, values)
        else:
            write_triangle_tile(checkpoint.get_file_path(".grm.bin"), *tile, values)
            write_triangle_tile(checkpoint.get_file_path(".grm.N.bin"), *tile, counts)
        if checkpoint.is_due:
            checkpoint.save_state(progress)
    checkpoint.commit_files(outputs.stage_file)
    return progress


@define_job(commands.GrmOptions)
def grm(context: JobContext[commands.GrmOptions]) -> GrmResult:
    """Compute the genomic relationship matrix. Without `out`, it is returned in memory.

    Entry (i, k) is the mean of z_i z_k over the variants called in both samples, as GCTA defines it.
    """
    options = context.options
    matrix = None
    with open_output_prefix("grm", options.out, _SUFFIXES_BY_FORMAT[options.format]) as outputs:
        _check_capacity(context.genotypes, options.format, outputs)
        genotypes = apply_qc_filters(context.genotypes, options)
        tiles = plan_grm_tiles(genotypes)
        sample_ids = prepend_sample_ids(genotypes.samples)
        with track_stage(_GRM_STAGE):
            if outputs:
                progress = _write_grm(genotypes, tiles, options.format, outputs)
                write_table(sample_ids, outputs.stage_file(".grm.id"), header=False)
            else:
                matrix = np.empty((len(sample_ids), len(sample_ids)), np.float32)
                progress = _GrmProgress.from_sample_count(len(sample_ids))
                for tile, values, _ in _iterate_unfinished_tiles(genotypes, tiles, progress):
                    write_symmetric_tile(matrix, tile, values)
        if disjoint_pair_count := int(progress.disjoint_counts.sum()):
            logger.warning(
                f"{disjoint_pair_count:,} pairs have no variant called in both samples. "
                "Their relationship is given as 0."
            )
            add_counts({"pairs_without_shared_calls": disjoint_pair_count})
    return GrmResult(sample_ids, genotypes.n_variants, float(progress.diagonal.mean()), matrix)
