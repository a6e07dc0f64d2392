"""Relationships that are free of population structure, and the level that they reach by chance.

With K = Z Z' / m, and P the projection on the constant and the ancestry axes, the matrix is (I - P) K (I - P): the GRM
of the genotypes' residuals on ancestry. Where there are axes, it is scaled to a constant diagonal, because populations
differ in the variance of Z. Without axes it is the GRM.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from ooc.backends.protocol import Backend
from ooc.engine.base import get_blas_controller, track_resumable_stage
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.products.relationship import find_cross_fold_maxima
from ooc.options.relatives import THIRD_DEGREE_KINSHIP
from ooc.run_record import get_logger
from ooc.stats.pca.ancestry_axes import estimate_noise_variance, find_ancestry_axes
from ooc.stats.relatedness.families import (
    cluster_by_average_linkage,
    collect_closest_pairs,
    find_king_pairs,
    reassign_to_closest_cluster,
)
from ooc.stats.relatedness.grm import (
    SamplePairs,
    compute_diagonal,
    compute_relationships,
    compute_subset_grm,
    plan_grm_tiles,
)
from ooc.stats.relatedness.kinship import MAX_OUTBRED_INBREEDING
from ooc.stats.relatedness.tiles import Tile, map_tiles

logger = get_logger(__name__)

_FALSE_DISCOVERY_RATE = 0.01  # among the pairs above the chance level
_NULL_SAMPLE_COUNT = 1000
_MIN_RELATED_FRACTION = 0.8  # of the samples of a breeding population have a relative beyond chance
_NULL_QUANTILES = (0.05, 0.25)  # low enough to be unrelated pairs even in a cohort of a few families
_NULL_MARGIN = 1.1  # on the standard deviation, for tails that LD and rare variants make heavier than normal
_MIN_DIAGONAL_FRACTION = 0.5  # of the mean: bounds the rescaling of a sample that the axes nearly explain
# Mean kinship within a family; more distant links would chain the sibships of a breeding population. The families of
# an inbred panel often share a parent, which lowers kinship relative to the panel.
_MIN_FAMILY_KINSHIP = 0.125
_MIN_INBRED_FAMILY_KINSHIP = 0.03
_MIN_INBRED_DIAGONAL = 1.5  # 1 + F
# KING is 2.5 times as fast as the GRM, and with this many variants chance does not reach the third degree.
_MIN_KING_VARIANTS = 50_000
_MIN_KING_SAMPLES = 2000
_ADJUSTED_ROWS = 16  # of a tile at a time, so that they stay in the cache


class _Adjustment(NamedTuple):
    """Entry (i, k) is scale_i scale_k (K_ik - left_i . right_k)."""

    left: np.ndarray  # float32 (samples, rank)
    right: np.ndarray
    scale: np.ndarray  # float32 (samples,)

    def adjust_entries(self, values: np.ndarray, rows: slice | np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
        """Adjust `values`, the entries of K for `rows` and `columns`, in place."""
        left = self.left[rows]
        right = self.right[columns].T
        row_scale = self.scale[rows, None]
        column_scale = self.scale[columns]
        for start in range(0, len(values), _ADJUSTED_ROWS):
            band = slice(start, start + _ADJUSTED_ROWS)
            band_values = values[band]
            band_values -= left[band] @ right
            band_values *= row_scale[band]
            band_values *= column_scale
        return values


def _fit_adjustment(genotypes: Genotypes, axes: np.ndarray) -> tuple[_Adjustment, np.ndarray]:
    """Return the adjustment for `axes` (samples, axes) and the diagonal of the adjusted matrix."""
    with get_blas_controller().limit(limits=1):
        basis = np.linalg.qr(np.column_stack([np.ones(len(axes)), axes])).Q
        correction = genotypes.compute_gram_product(basis) / genotypes.n_variants
        correction -= basis @ (basis.T @ correction) / 2
    left = np.hstack([basis, correction], dtype=np.float32)
    right = np.hstack([correction, basis], dtype=np.float32)
    diagonal = (compute_diagonal(genotypes) - 2 * (basis * correction).sum(axis=1)).clip(min=0)
    scale = np.ones(len(diagonal))
    if axes.shape[1]:
        scale = np.maximum(diagonal / diagonal.mean(), _MIN_DIAGONAL_FRACTION) ** -0.5
    return _Adjustment(left, right, scale.astype(np.float32)), diagonal * scale**2


def _compute_discovery_threshold(
    genotypes: Genotypes, descending_values: np.ndarray, mean: float, deviation: float
) -> float:
    """Compute the lowest value above which at most `_FALSE_DISCOVERY_RATE` of the pairs are unrelated.

    This is the Benjamini-Hochberg threshold of `descending_values`, a sample of relationships divided by the mean
    diagonal; if that has no relatives, Bonferroni's for all pairs. The null distribution is normal with `mean` and
    standard `deviation`, plus a Cornish-Fisher term for the skewness that rare alleles cause.
    """
    # A product z_i z_k has skewness (1 - 2p)^2 / 2p(1 - p), and a relationship is a mean of 1 / deviation^2 of them.
    frequency = (genotypes.center / 2).clip(0.01, 0.99)
    skewness = np.mean((1 - 2 * frequency) ** 2 / (2 * frequency * (1 - frequency))) * deviation
    value_count = len(descending_values)
    pair_fractions = np.r_[1 / math.comb(genotypes.n_samples, 2), np.arange(1, value_count + 1) / value_count]
    z = -ndtri(_FALSE_DISCOVERY_RATE * pair_fractions)
    levels = mean + _NULL_MARGIN * deviation * (z + skewness * (z**2 - 1) / 6)
    return float(levels[1:][descending_values >= levels[1:]].min(initial=levels[0]))


def _estimate_chance_level(genotypes: Genotypes, adjustment: _Adjustment, diagonal: np.ndarray) -> float:
    """Estimate the relationship that unrelated pairs rarely reach, from the pairs of a subset of the samples."""
    mean_diagonal = float(diagonal.mean())
    if genotypes.n_samples < 2 or mean_diagonal <= 0:
        return 0.0
    sample_indices, matrix = compute_subset_grm(genotypes, 0, _NULL_SAMPLE_COUNT)
    matrix = adjustment.adjust_entries(matrix, sample_indices, sample_indices) / mean_diagonal
    np.fill_diagonal(matrix, -np.inf)
    values = np.sort(matrix[np.tri(len(matrix), k=-1, dtype=bool)])[::-1].astype(float)
    quantiles = np.quantile(values, _NULL_QUANTILES)
    normal_quantiles = ndtri(_NULL_QUANTILES)
    deviation = (quantiles[1] - quantiles[0]) / (normal_quantiles[1] - normal_quantiles[0])
    mean = quantiles[1] - deviation * normal_quantiles[1]
    # Part of that variation can be distant relatedness, which the two halves of the genome agree on.
    deviation = min(deviation, np.sqrt(estimate_noise_variance(genotypes) / genotypes.n_samples) / mean_diagonal)
    independent_deviation = genotypes.n_variants**-0.5
    level = _compute_discovery_threshold(genotypes, values, mean, max(deviation, independent_deviation))
    if (matrix.max(axis=1) >= level).mean() >= _MIN_RELATED_FRACTION:
        # In a breeding population, shared segments are descent, so only the sampling of single variants is chance.
        level = _compute_discovery_threshold(genotypes, values, mean, independent_deviation)
    if level > 1:  # not even duplicates stand out, so no pair may count: no entry exceeds the largest on the diagonal
        return float(math.ceil(diagonal.max() + 1))
    return math.ceil(1000 * level * mean_diagonal) / 1000


def _compute_tile(tile: Tile, stripes: Stripes, backend: Backend, adjustment: _Adjustment) -> np.ndarray:
    return adjustment.adjust_entries(compute_relationships(tile, stripes, backend), tile.rows, tile.columns)


def _extract_pairs(tile: Tile, values: np.ndarray, threshold: float) -> SamplePairs:
    indices = np.flatnonzero(values >= threshold)
    rows, columns = (array.astype(np.int32) for array in np.divmod(indices, tile.shape[1]))
    pairs = SamplePairs(rows + tile.rows.start, columns + tile.columns.start, values[rows, columns])
    return pairs.take(pairs.first > pairs.second)


def _find_pairs_in_tile(
    tile: Tile, stripes: Stripes, backend: Backend, adjustment: _Adjustment, threshold: float
) -> SamplePairs:
    return _extract_pairs(tile, _compute_tile(tile, stripes, backend, adjustment), threshold)


def _find_closest_in_tile(
    tile: Tile, stripes: Stripes, backend: Backend, adjustment: _Adjustment, threshold: float, splits: np.ndarray
) -> tuple[list[tuple[np.ndarray, np.ndarray]], SamplePairs]:
    values = _compute_tile(tile, stripes, backend, adjustment)
    maxima = [
        find_cross_fold_maxima(values, folds[tile.rows].copy(), folds[tile.columns].copy(), tile.offset)
        for folds in splits
    ]
    return maxima, _extract_pairs(tile, values, threshold)


@dataclass(frozen=True, eq=False)
class AdjustedRelationships:
    """The ancestry-adjusted relationship matrix of `genotypes`, whose entries are computed a tile at a time."""

    genotypes: Genotypes
    adjustment: _Adjustment
    diagonal: np.ndarray
    chance_level: float  # the relationship that unrelated pairs rarely reach

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes) -> Self:
        """Estimate the ancestry axes and the chance level of standardized `genotypes`."""
        axes = find_ancestry_axes(genotypes)
        with track_resumable_stage("Adjusting relationships for ancestry"):
            adjustment, diagonal = _fit_adjustment(genotypes, axes)
            chance_level = _estimate_chance_level(genotypes, adjustment, diagonal)
        logger.info(
            f"Relationships are adjusted for {axes.shape[1]} ancestry axes; chance gives up to {chance_level:g}"
        )
        return cls(genotypes, adjustment, diagonal, chance_level)

    @property
    def kinship_scale(self) -> float:
        """Relationship / kinship. Duplicates have kinship 1/2, as by KING, even if they are inbred."""
        return 2 * float(self.diagonal.mean()) or 2.0

    def resolve_threshold(self, threshold: float | None, default: float) -> float:
        """Return the user's `threshold`; if it is None, the larger of `default` and the chance level."""
        return max(default, self.chance_level) if threshold is None else threshold

    def iterate_pairs(self, threshold: float) -> Iterator[SamplePairs]:
        """Yield, for each tile, the pairs of distinct samples whose relationship reaches `threshold`."""
        tiles = plan_grm_tiles(self.genotypes)
        shared_arguments = self.adjustment, threshold
        for _, pairs in map_tiles(
            _find_pairs_in_tile, tiles, self.genotypes, *shared_arguments, result_bytes_per_pair=12
        ):
            yield pairs

    def collect_kinships(self, tile_pairs: Iterator[SamplePairs]) -> SamplePairs:
        """Concatenate `tile_pairs` within the memory budget, converting their relationships to kinships."""
        return collect_closest_pairs(
            (pairs._replace(value=pairs.value / self.kinship_scale) for pairs in tile_pairs),
            self.genotypes.get_memory_budget(),
        )

    def find_closest_relatives(self, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find each sample's largest relationship to another fold, and the label of its close family.

        `splits` is int32 (splits, samples) fold numbers, with -1 for no fold. The first result has the same shape.
        """
        closest = np.full(splits.shape, -np.inf, np.float32)
        tiles = plan_grm_tiles(self.genotypes)
        shared_arguments = (
            self.adjustment,
            self.resolve_threshold(None, THIRD_DEGREE_KINSHIP * self.kinship_scale),
            splits,
        )
        bytes_per_pair = 12 + 8 * len(splits) / tiles[0].shape[0]

        def reduce_tiles() -> Iterator[SamplePairs]:
            results = map_tiles(
                _find_closest_in_tile, tiles, self.genotypes, *shared_arguments, result_bytes_per_pair=bytes_per_pair
            )
            for tile, (maxima, pairs) in results:
                for split_closest, sides in zip(closest, maxima, strict=True):
                    for samples, side in zip(tile, sides, strict=True):
                        np.maximum(split_closest[samples], side, out=split_closest[samples])
                yield pairs

        graph = self.collect_kinships(reduce_tiles()).to_sparse_matrix(self.genotypes.n_samples).astype(float)
        is_inbred = self.diagonal.mean() >= _MIN_INBRED_DIAGONAL
        min_kinship = _MIN_INBRED_FAMILY_KINSHIP if is_inbred else _MIN_FAMILY_KINSHIP
        families = cluster_by_average_linkage(graph, self.genotypes.n_samples, min_kinship)
        return closest, reassign_to_closest_cluster(graph, families, min_kinship)


def find_related_pairs(genotypes: Genotypes, min_kinship: float | None) -> SamplePairs:
    """Find the pairs whose kinship reaches `min_kinship`; if it is None, the third degree and the chance level."""
    if genotypes.n_variants >= _MIN_KING_VARIANTS and genotypes.n_samples >= _MIN_KING_SAMPLES:
        with track_resumable_stage("Finding families by KING"):
            pairs = find_king_pairs(genotypes, min_kinship or THIRD_DEGREE_KINSHIP, MAX_OUTBRED_INBREEDING)
        if pairs is not None:
            return pairs
    relatedness = AdjustedRelationships.from_genotypes(genotypes)
    scale = relatedness.kinship_scale
    threshold = relatedness.resolve_threshold(min_kinship and min_kinship * scale, THIRD_DEGREE_KINSHIP * scale)
    with track_resumable_stage("Finding families"):
        return relatedness.collect_kinships(relatedness.iterate_pairs(threshold))
