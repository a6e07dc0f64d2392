"""The correlation matrices of a reference's LD blocks, as a Zarr group in the cache directory.

    correlations  int16: r x 32767. Each block's lower triangle, by columns, starts at a chunk boundary
    boundaries    int64 (blocks + 1,): indices in map order
    ld_scores     float32 (variants,): the sum of r2 within the block, in map order
    zarr.json     written last, with a digest of every chunk

Correlations are multiplied by exp(-distance / length), which removes most of the sampling noise between distant
variants and keeps each matrix positive semidefinite.
"""

import json
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from scipy.linalg import blas

from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.disk import require_disk_space
from ooc.engine.events import track_stage
from ooc.engine.session import get_job_cache_directory
from ooc.errors import InputError
from ooc.genotypes.opening import create_private_directory
from ooc.genotypes.store.checksummed_store import ChecksummedStore
from ooc.genotypes.store.reading import MANIFEST_KEY
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.products.correlation_blocks import (
    SignPlanes,
    compute_upper_correlations,
    pack_tapered_correlations,
    unpack_correlations,
)
from ooc.run_record import get_logger
from ooc.stats.ld.block_boundaries import VariantMap, find_block_boundaries, read_block

logger = get_logger(__name__)

_FORMAT = "ooc-ld-blocks"
_VERSION = 3  # part of the cache key: increment it whenever the stored values change
_CHUNK_LENGTH = 2**16
_TAPER_LENGTHS = 2 ** np.arange(-4, 7, dtype=np.float32)  # candidates, relative to the length of the block
_TAPER_COLUMN_COUNT = 24  # columns of a block on which its taper is chosen


def _count_chunks(variant_counts: Any) -> Any:
    """Return the number of chunks that hold the triangle of each of the blocks' `variant_counts`."""
    return -(-(variant_counts * (variant_counts + 1) // 2) // _CHUNK_LENGTH)


def _get_chunk_key(chunk_index: int) -> str:
    return f"correlations/c/{chunk_index}"


class LdBlockReader(NamedTuple):
    """Reads one block's correlations, in any process."""

    store: ChecksummedStore
    variant_count: int
    first_chunk_index: int
    chunk_digests: list[str]

    def read_correlations(self) -> np.ndarray:
        """Return the lower triangle of the correlation matrix as Fortran-ordered float32, with 0 above it."""
        chunks = np.empty((len(self.chunk_digests), _CHUNK_LENGTH), np.int16)
        for offset, digest in enumerate(self.chunk_digests):
            self.store.read_file(_get_chunk_key(self.first_chunk_index + offset), digest, chunks[offset])
        return unpack_correlations(chunks.reshape(-1), self.variant_count).T


@dataclass(frozen=True, eq=False)
class LdBlocks:
    """The LD blocks of some genotypes. Arrays by variant are in map order."""

    variant_indices: np.ndarray  # in the genotypes
    boundaries: np.ndarray
    ld_scores: np.ndarray
    readers: list[LdBlockReader]
    sample_count: int

    def get_variant_slice(self, block_index: int) -> slice:
        return slice(self.boundaries[block_index], self.boundaries[block_index + 1])


def _compute_offsets(variant_map: VariantMap) -> np.ndarray:
    """Return float32 (variants,) distances along the map, ascending from 0 to 1. Chromosomes are joined end to end."""
    steps = np.abs(np.diff(variant_map.get_coordinates())) * (np.diff(variant_map.chromosome_codes) == 0)
    return (np.cumsum(np.r_[0, steps]) / (steps.sum() or 1)).astype(np.float32)


def _choose_taper_length(correlations: np.ndarray, offsets: np.ndarray, sample_count: int) -> float:
    """Return the length that minimises Stein's unbiased estimate of the squared error of the tapered `correlations`.

    `correlations` is a lower triangle, of which a few columns are used.
    """
    columns = slice(0, None, -(-len(offsets) // _TAPER_COLUMN_COUNT))
    r2 = np.square(correlations[:, columns].T)
    distances = np.abs(offsets[columns, None] - offsets)[r2 > 0]
    r2 = r2[r2 > 0]
    weights = np.exp(np.outer(-1 / _TAPER_LENGTHS, distances))
    risks = np.square(1 - weights) @ r2 + weights @ (np.square(1 - r2) * np.float32(2 / sample_count))
    return float(_TAPER_LENGTHS[risks.argmin()])


def _compute_correlations(block: Block) -> np.ndarray:
    """Return the lower triangle of the correlations as Fortran-ordered float32, with missing calls at the mean."""
    call_counts, sums, square_sums = block.compute_allele_sums().T
    if isinstance(block, CallBlock) and (call_counts == block.n_samples).all():
        return compute_upper_correlations(SignPlanes.from_block(block)).T
    means = sums / np.maximum(call_counts, 1)
    centered_squares = square_sums - means * sums
    scales = np.where(centered_squares > 1e-6, centered_squares, np.inf) ** -0.5
    return blas.ssyrk(1.0, block.with_scaling(means, scales).decode().T, trans=1, lower=1)


def _write_block(
    item: tuple[VariantMap, int], stripes: Stripes, store: ChecksummedStore
) -> tuple[list[str], np.ndarray]:
    """Write the block of `item`, its variants and first chunk index. Return the chunks' digests and the LD scores."""
    variant_map, first_chunk_index = item
    correlations = _compute_correlations(read_block(stripes, variant_map.variant_indices))
    for chromosome_start in np.flatnonzero(np.diff(variant_map.chromosome_codes)) + 1:
        correlations[chromosome_start:, :chromosome_start] = 0
    offsets = _compute_offsets(variant_map)
    # Below the diagonal, exp(-distance / length) is a product of a row factor and a column factor.
    factors = np.exp(offsets / _choose_taper_length(correlations, offsets, stripes.n_samples))
    chunks = np.zeros((_count_chunks(len(variant_map)), _CHUNK_LENGTH), np.int16)
    ld_scores = pack_tapered_correlations(correlations.T, factors, chunks.reshape(-1))
    digests = [store.write_file(_get_chunk_key(index), chunk) for index, chunk in enumerate(chunks, first_chunk_index)]
    return digests, ld_scores


def _write_metadata(store: ChecksummedStore, chunk_digests: list[str], arrays: dict[str, np.ndarray]) -> None:
    """Write `arrays`, each as one chunk, and then the manifest that completes the store."""
    import zarr

    files: dict[str, Any] = {}
    root = zarr.create_group(files)
    shape = (len(chunk_digests) * _CHUNK_LENGTH,)
    root.create_array("correlations", shape=shape, chunks=(_CHUNK_LENGTH,), dtype=np.int16, compressors=None)
    for name, values in arrays.items():
        root.create_array(name, data=values, chunks=values.shape, compressors=None)
    digests = {key: store.write_file(key, content.to_bytes()) for key, content in files.items() if key != MANIFEST_KEY}
    root.attrs.update({"format": _FORMAT, "version": _VERSION, "digests": digests, "chunk_digests": chunk_digests})
    store.write_file(MANIFEST_KEY, files[MANIFEST_KEY].to_bytes())


def _write_store(genotypes: Genotypes, variant_map: VariantMap, store: ChecksummedStore) -> None:
    """Replace `store` by the LD blocks of `genotypes`, in two passes."""
    shutil.rmtree(store.location, ignore_errors=True)
    with track_stage("LD blocks"), genotypes.use_engine() as engine:
        boundaries = find_block_boundaries(genotypes, variant_map)
        chunk_offsets = np.cumsum([0, *_count_chunks(np.diff(boundaries))]).tolist()
        byte_count = 2 * _CHUNK_LENGTH * chunk_offsets[-1]
        require_disk_space(Path(store.location).parent, byte_count, "the LD blocks", "give --cache on another disk")
        items = [
            (variant_map[start:stop], chunk_offset)
            for start, stop, chunk_offset in zip(boundaries, boundaries[1:], chunk_offsets, strict=False)
        ]
        results = engine.map(_write_block, items, genotypes.stripes, store, size=genotypes.pass_size)
    chunk_digests = [digest for digests, _ in results for digest in digests]
    ld_scores = np.concatenate([scores for _, scores in results], dtype=np.float32)
    _write_metadata(store, chunk_digests, {"boundaries": boundaries.astype(np.int64), "ld_scores": ld_scores})


def _read_store(store: ChecksummedStore, variant_map: VariantMap, sample_count: int) -> LdBlocks:
    """Open `store`. Raise OSError, ValueError, LookupError or InputError if it is absent or incomplete."""
    attributes = json.loads(store.read_unchecked(MANIFEST_KEY) or b"")["attributes"]
    boundaries, ld_scores = (
        np.frombuffer(store.read_file(key, attributes["digests"][key]), dtype)
        for key, dtype in (("boundaries/c/0", np.int64), ("ld_scores/c/0", np.float32))
    )
    chunk_digests = attributes["chunk_digests"]
    for chunk_index in range(len(chunk_digests)):
        if (size := Path(store.location, _get_chunk_key(chunk_index)).stat().st_size) != 2 * _CHUNK_LENGTH:
            raise ValueError(f"chunk {chunk_index} of {store.location} has {size} bytes")
    chunk_offsets = np.cumsum([0, *_count_chunks(np.diff(boundaries))]).tolist()
    readers = [
        LdBlockReader(store, variant_count, start, chunk_digests[start:stop])
        for variant_count, (start, stop) in zip(np.diff(boundaries).tolist(), pairwise(chunk_offsets), strict=True)
    ]
    return LdBlocks(variant_map.variant_indices, boundaries, ld_scores, readers, sample_count)


def open_ld_blocks(genotypes: Genotypes) -> LdBlocks:
    """Return the LD blocks of `genotypes`, from the job's cache directory. They are built if it lacks them."""
    variant_map = VariantMap.from_variants(genotypes.variants)
    key = compute_digest(_VERSION, genotypes.stripes.key, variant_map)
    directory = create_private_directory(get_job_cache_directory()) / f"ld-{key}"
    store = ChecksummedStore(str(directory / "ld.zarr"))
    with FileLock(create_private_directory(directory) / "lock"):  # concurrent runs build only once
        try:
            blocks = _read_store(store, variant_map, genotypes.n_samples)
            logger.info(f"Reusing the LD blocks of {genotypes.source.name}")
        except OSError, ValueError, LookupError, InputError:
            _write_store(genotypes, variant_map, store)
            blocks = _read_store(store, variant_map, genotypes.n_samples)
    logger.info(
        f"LD reference: {genotypes.n_samples:,} samples and {genotypes.n_variants:,} variants in "
        f"{len(blocks.readers):,} blocks"
    )
    return blocks
