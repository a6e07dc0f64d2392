"""KING-robust kinship (Manichaikul et al. 2010), in the between-family form that plink2 uses.

Over the variants called in both samples, with D the sum of (x_i - x_k)^2 and H each sample's heterozygous calls:

    kinship = 1/2 - D / (4 min(H_i, H_k))

One sweep over all pairs finds D + X, where X counts the heterozygous calls paired with a missing one. With H now over
all of a sample's calls and M its missing calls, X <= M_i + M_k, and the minimum above is at most (H_i + H_k - X) / 2.
So a pair at the cut-off c or above has D + X <= a_i + a_k, for a = (1 - 2c) H + 2 max(c, 0) M. Where missing calls
outnumber heterozygous ones most pairs are within that bound, and another sweep computes X to replace M_i + M_k.
A last sweep computes the exact counts for the remaining pairs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ooc.backends.protocol import Backend
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.products import king
from ooc.options.relatives import THIRD_DEGREE_KINSHIP
from ooc.run_record import get_logger
from ooc.stats.qc.filters import count_calls
from ooc.stats.relatedness.tiles import Tile, map_tiles, plan_tiles

logger = get_logger(__name__)

DEGREES = ("unrelated", "third", "second", "first", "duplicate")
_CUTOFF_TOLERANCE = 1e-12  # a kinship this far below a cut-off still reaches it
SECOND_DEGREE = 2**-3.5
DEGREE_LIMITS = np.array([THIRD_DEGREE_KINSHIP - _CUTOFF_TOLERANCE, SECOND_DEGREE, 2**-2.5, 2**-1.5])
MAX_OUTBRED_INBREEDING = 0.25  # beyond this F, full sibs no longer look first-degree, and half sibs are lost
_MAX_BIAS = 0.01  # in the kinship of the average pair
_NEGLIGIBLE_UNCERTAIN_RATIO = 0.02  # uncertain dosages per heterozygous call, too few to cause a bias
_MIN_VARIANTS = 1000
_BYTES_PER_PAIR = 128  # if every pair is kept
_SECOND_SWEEP_FRACTION = 0.1  # fraction of the pairs whose exact counts cost as much as a sweep


class KinshipPairs(NamedTuple):
    """Pairs of samples with `first` > `second`."""

    first: np.ndarray
    second: np.ndarray
    kinship: np.ndarray
    called_count: np.ndarray  # variants called in both samples
    both_heterozygous_count: np.ndarray
    opposite_homozygous_count: np.ndarray


def select_well_called_variants(genotypes: Genotypes) -> Genotypes | None:
    """Drop the most uncertain variants until KING is unbiased; return None if too few remain.

    Whether a dosage is uncertain depends on the genotype, so the remaining calls can make unrelated samples appear
    related. The genotype counts give the kinship of the average pair, which measures that bias.
    """
    if genotypes.stripes.reader.block_type is CallBlock:
        return genotypes
    hom_ref, het, hom_alt, _, dosage_count, *_ = np.concatenate(genotypes.map_stripes(count_calls)).T
    call_count = hom_ref + het + hom_alt
    uncertain_call_ratio = (dosage_count - call_count) / (het + 1)
    order = np.argsort(uncertain_call_ratio, kind="stable")
    # D and H of each variant, summed over ordered pairs of samples.
    distance = 2 * (het * (hom_ref + hom_alt) + 4 * hom_ref * hom_alt)
    heterozygous = het * (call_count - 1)
    is_unbiased = distance[order].cumsum() >= 4 * (0.5 - _MAX_BIAS) * heterozygous[order].cumsum()
    retained_count = (
        np.flatnonzero(is_unbiased | (uncertain_call_ratio[order] <= _NEGLIGIBLE_UNCERTAIN_RATIO)).max(initial=-1) + 1
    )
    if retained_count == len(order):
        return genotypes
    logger.info(f"{retained_count:,} of {len(order):,} variants have dosages certain enough for KING")
    if retained_count < min(_MIN_VARIANTS, len(order) / 2):
        return None
    return genotypes.select(variants=np.sort(order[:retained_count]))


def _add_call_counts(block: Block, out: np.ndarray) -> None:
    """Add each sample's heterozygous and missing call counts to the two rows of `out` (2, samples + 1).

    `out[0, -1]` accumulates the expected heterozygous count of the whole cohort.
    """
    calls = block.to_calls()
    king.add_heterozygous_counts(calls.data, out[0, :-1])
    out[1, :-1] += calls.count_missing_by_sample()
    counts = calls.count_codes()[:, :3]
    alt_counts = counts @ [0.0, 1, 2]
    allele_counts = 2 * counts.sum(axis=1)
    out[0, -1] += (alt_counts * (allele_counts - alt_counts) / np.maximum(allele_counts - 1, 1)).sum()


class CohortHeterozygosity(NamedTuple):
    """Call counts by sample, each (samples,), and the inbreeding coefficient of the cohort."""

    heterozygous_counts: np.ndarray  # of each sample
    missing_counts: np.ndarray
    inbreeding: float  # of the cohort: 1 - observed / expected

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes) -> CohortHeterozygosity:
        sums = genotypes.sum_stripes(_add_call_counts, (2, genotypes.n_samples + 1))
        heterozygous_counts, missing_counts = sums[:, :-1]
        return cls(heterozygous_counts, missing_counts, float(1 - heterozygous_counts.sum() / max(sums[0, -1], 1)))

    @property
    def is_inbred(self) -> bool:
        """Whether heterozygotes are too few for KING, which estimates the genotype variance from their fraction."""
        return self.inbreeding > MAX_OUTBRED_INBREEDING

    def compute_distance_bounds(self, cutoff: float) -> np.ndarray:
        """Return each sample's bound a (see the module docstring), rounded up to int32.

        Kinship is undefined for a sample without a heterozygous call, so its bound excludes every pair.
        """
        bounds = (1 - 2 * cutoff) * self.heterozygous_counts + 2 * max(cutoff, 0) * self.missing_counts + 1
        return np.where(self.heterozygous_counts > 0, bounds, -bounds.max() - 1).astype(np.int32)


def _compute_excess_distances(
    tile: Tile, stripes: Stripes, backend: Backend, bounds: np.ndarray, *, include_calls: bool
) -> np.ndarray:
    """Return each pair's distance minus the `bounds` of its two samples, in the layout of `king.add_distances`.

    The distance is D + X if `include_calls`, and otherwise X.
    """
    row_bounds = np.pad(bounds[tile.rows], (0, -tile.shape[0] % king.ROWS_PER_PANEL)).reshape(
        -1, 1, king.ROWS_PER_PANEL
    )
    excess = -row_bounds - bounds[tile.columns, None]
    backend.add_king_distances(tile.iterate_blocks(stripes, calls=True), tile.offset, excess, include_calls)
    return excess


def _extract_pair_indices(tile: Tile, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tile's row and column indices of the pairs below the diagonal in `mask` (panels, columns, lanes)."""
    for panel, panel_mask in enumerate(mask):
        panel_mask[tile.offset + (panel + 1) * king.ROWS_PER_PANEL :] = False  # above the diagonal, so not computed
    panels, columns, lanes = np.unravel_index(np.flatnonzero(mask), mask.shape)
    rows = panels * king.ROWS_PER_PANEL + lanes
    is_valid = (rows < tile.shape[0]) & (columns < rows + tile.offset)
    return rows[is_valid].astype(np.int32), columns[is_valid].astype(np.int32)


def _find_candidate_pairs(
    tile: Tile, stripes: Stripes, backend: Backend, heterozygosity: CohortHeterozygosity, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tile's row and column indices of a superset of the pairs whose kinship reaches `cutoff`."""
    excess = _compute_excess_distances(
        tile, stripes, backend, heterozygosity.compute_distance_bounds(cutoff), include_calls=True
    )
    pairs = _extract_pair_indices(tile, excess <= 0)
    if cutoff > 0 and len(pairs[0]) > _SECOND_SWEEP_FRACTION * excess.size:
        missing_excess = _compute_excess_distances(
            tile, stripes, backend, heterozygosity.missing_counts.astype(np.int32), include_calls=False
        )
        return _extract_pair_indices(tile, excess <= 2 * cutoff * missing_excess)
    return pairs


def _find_related_in_tile(
    tile: Tile, stripes: Stripes, backend: Backend, heterozygosity: CohortHeterozygosity, cutoff: float
) -> KinshipPairs:
    """Return the pairs of `tile` whose kinship reaches `cutoff`."""
    rows, columns = _find_candidate_pairs(tile, stripes, backend, heterozygosity, cutoff)
    counts = np.zeros((len(rows), king.COUNTS_PER_PAIR), np.int32)
    if len(rows):
        row_samples, row_indices = np.unique(rows, return_inverse=True)
        column_samples, column_indices = np.unique(columns, return_inverse=True)
        for row_block, column_block in tile.iterate_blocks(stripes, calls=True):
            row_planes = king.build_sample_planes(row_block.data, row_samples)
            column_planes = king.build_sample_planes(column_block.data, column_samples)
            king.add_pair_counts(row_planes, column_planes, row_indices, column_indices, counts)
    missing, both_het, row_het, column_het, opposite = counts.T
    with np.errstate(divide="ignore", invalid="ignore"):
        kinship = 0.5 - (row_het + column_het + 4.0 * opposite) / (4.0 * (both_het + np.minimum(row_het, column_het)))
    is_related = kinship >= cutoff - _CUTOFF_TOLERANCE
    called = len(stripes.variant_indices) - missing
    candidates = KinshipPairs(rows + tile.rows.start, columns + tile.columns.start, kinship, called, both_het, opposite)
    return KinshipPairs(*(array[is_related] for array in candidates))


def iterate_related_pairs(
    genotypes: Genotypes, heterozygosity: CohortHeterozygosity, cutoff: float
) -> Iterator[KinshipPairs]:
    """Yield, for each tile, the pairs whose kinship reaches `cutoff`. Dosages near an integer count as hard calls."""
    tiles = plan_tiles(genotypes, _BYTES_PER_PAIR)
    for _, pairs in map_tiles(
        _find_related_in_tile, tiles, genotypes, heterozygosity, cutoff, result_bytes_per_pair=28
    ):
        yield pairs
