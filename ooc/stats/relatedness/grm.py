"""The genomic relationship matrix K = Z Z' / m of standardized genotypes, a tile at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ooc.backends.protocol import Backend
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.encoding.dosages import NEAREST_CALL_TOLERANCE
from ooc.kernels.products import lookup, relationship
from ooc.stats.relatedness.tiles import Tile, map_tiles, plan_tiles

_BYTES_PER_PAIR = 32  # sums, counts and results, in addition to the buffered results of a round
_SAMPLED_PRODUCTS = 1.5e10  # multiplications for a random subset of samples: about 0.05 s
_ALL_PAIRS_PRODUCTS = 1e11  # multiplications up to which all samples are used
_DECODED_VARIANTS = 16  # at a time
_MIRRORED_ROWS = 64  # at a time, so that the transposition stays in the cache


def _mirror_diagonal_square(tile: Tile, values: np.ndarray) -> np.ndarray:
    """Fill the entries of `values` above the matrix diagonal by symmetry, in place."""
    if tile.is_on_diagonal:
        square = values[:, tile.offset :]
        for start in range(0, len(square), _MIRRORED_ROWS):
            band = slice(start, start + _MIRRORED_ROWS)
            square[:start, band] = square[band, :start].T
            corner = square[band, band]
            np.copyto(corner, corner.T, where=~np.tri(len(corner), dtype=bool))
    return values


def compute_relationships(tile: Tile, stripes: Stripes, backend: Backend) -> np.ndarray:
    """Return `tile` of Z Z' / m as float32 (rows, columns), with z = 0 for a missing call."""
    values = _mirror_diagonal_square(tile, backend.compute_gram_tile(tile.iterate_blocks(stripes), tile.offset))
    values /= len(stripes.variant_indices)
    return values


def _compute_tiles(tiles: list[Tile], genotypes: Genotypes) -> Iterator[tuple[Tile, np.ndarray]]:
    """Yield each of `tiles` with its entries of Z Z' / m, computed by the engine's back end."""
    return map_tiles(compute_relationships, tiles, genotypes, result_bytes_per_pair=4)


def compute_pairwise_relationships(tile: Tile, stripes: Stripes, backend: Backend) -> tuple[np.ndarray, np.ndarray]:
    """Return `tile` of Z Z' / N and of N, the variants called in both samples, as GCTA defines it; 0 where N is 0."""
    called_counts = np.zeros(tile.shape, np.int32)
    missing_counts = [np.zeros(length, np.int32) for length in tile.shape]

    def iterate_block_pairs() -> Iterator[tuple[Block, Block]]:
        """Yield the tile's block pairs, and count their missing calls in the same pass."""
        for rows, columns in tile.iterate_blocks(stripes):
            yield rows, columns
            missing_lists = [
                relationship.list_missing_calls(block.to_calls(NEAREST_CALL_TOLERANCE).data)
                for block in (rows, columns)
            ]
            relationship.add_both_missing_counts(
                missing_lists[0], missing_lists[1], rows.n_variants, tile.offset, called_counts
            )
            for total, (starts, _) in zip(missing_counts, missing_lists, strict=True):
                total += np.diff(starts)

    values = _mirror_diagonal_square(tile, backend.compute_gram_tile(iterate_block_pairs(), tile.offset))
    called_counts += len(stripes.variant_indices) - missing_counts[0][:, None]
    called_counts -= missing_counts[1]
    counts = _mirror_diagonal_square(tile, called_counts.astype(np.float32))
    return np.divide(values, counts, out=values, where=counts > 0), counts


def plan_grm_tiles(genotypes: Genotypes) -> list[Tile]:
    return plan_tiles(genotypes, _BYTES_PER_PAIR)


def write_symmetric_tile(matrix: np.ndarray, tile: Tile, values: np.ndarray) -> None:
    """Write `values` to `tile` of `matrix`, and their transpose to the mirrored position."""
    matrix[tile.rows, tile.columns] = values
    matrix[tile.columns, tile.rows] = values.T


def compute_grm_matrix(genotypes: Genotypes) -> np.ndarray:
    """Return Z Z' / m as float32 (samples, samples), with z = 0 for a missing call. The caller checks the memory."""
    matrix = np.empty((genotypes.n_samples,) * 2, np.float32)
    for tile, values in _compute_tiles(plan_grm_tiles(genotypes), genotypes):
        write_symmetric_tile(matrix, tile, values)
    return matrix


class SamplePairs(NamedTuple):
    """Pairs of samples with `first` >= `second`, and a value for each."""

    first: np.ndarray
    second: np.ndarray
    value: np.ndarray

    @classmethod
    def concatenate(cls, chunks: Iterable[SamplePairs]) -> SamplePairs:
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def take(self, selection: np.ndarray) -> SamplePairs:
        """Select pairs by a mask or by indices."""
        return SamplePairs(*(array[selection] for array in self))

    def to_sparse_matrix(self, sample_count: int) -> sparse.csr_array:
        """Return the symmetric (sample_count, sample_count) matrix of the values, with 0 for all other pairs."""
        lower = sparse.csr_array((self.value, (self.first, self.second)), shape=(sample_count, sample_count))
        return lower + sparse.tril(lower, -1, "csr").T


def _add_squares(block: Block, out: np.ndarray) -> None:
    """Add each sample's sum of z^2 over `block` to `out` (samples, 1)."""
    if isinstance(block, CallBlock):
        lookup.add_product(
            block.data, block.compute_code_values() ** 2, np.ones((block.n_variants, 1), np.float32), out
        )
        return
    for start in range(0, block.n_variants, _DECODED_VARIANTS):
        z = block.take_variants(np.arange(start, min(start + _DECODED_VARIANTS, block.n_variants))).decode()
        out[:, 0] += np.einsum("vs,vs->s", z, z)


def compute_diagonal(genotypes: Genotypes) -> np.ndarray:
    """Compute the diagonal of Z Z' / m, in one pass."""
    return genotypes.sum_stripes(_add_squares, (genotypes.n_samples, 1))[:, 0] / genotypes.n_variants


def compute_subset_grm(genotypes: Genotypes, seed: int, max_sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the Z Z' / m of all samples, or of a random subset if that would be slow or too large."""
    sample_count = genotypes.n_samples
    variant_count = genotypes.n_variants
    sample_indices = np.arange(sample_count)
    if sample_count**2 * variant_count > _ALL_PAIRS_PRODUCTS or sample_count > max_sample_count:
        subset_size = min(
            sample_count, max_sample_count, int(np.clip(np.sqrt(_SAMPLED_PRODUCTS / variant_count), 100, 1000))
        )
        sample_indices = np.sort(np.random.default_rng(seed).choice(sample_count, subset_size, replace=False))
        genotypes = genotypes.select(sample_indices)
    all_samples = slice(0, genotypes.n_samples)
    ((_, matrix),) = _compute_tiles([Tile(all_samples, all_samples)], genotypes)
    return sample_indices, matrix


def sample_relationships(genotypes: Genotypes, seed: int, max_sample_count: int = 2000) -> np.ndarray:
    """Return the entries below the diagonal of the matrix of `compute_subset_grm`."""
    _, matrix = compute_subset_grm(genotypes, seed, max_sample_count)
    return matrix[np.tri(len(matrix), k=-1, dtype=bool)]
