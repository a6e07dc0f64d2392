"""Partition the variants into LD blocks, with boundaries where little LD is lost."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ooc.formats.chromosomes import canonicalize_chromosomes
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.kernels.products.correlation_blocks import SignPlanes, sum_r2_differences
from ooc.stats.ld.pruning import sort_by_map

MAX_BLOCK_SIZE = 2048
_WINDOW_SIZE = 256  # variants on each side of a boundary whose LD counts as lost
_MAX_SAMPLE_COUNT = 256  # enough to locate the minima of LD
_MIN_R2_IN_NOISE_UNITS = 12  # a pair counts if r2 exceeds this over the sample count
_TASK_SIZE = 16 * _WINDOW_SIZE
_CANDIDATE_SPACING = 16  # one candidate boundary in each run of this many variants
# A block of B variants costs _SIZE_COST (B^2 + _PREFERRED_MIN_SIZE^2), in units of lost r2.
_SIZE_COST = 3e-5
_PREFERRED_MIN_SIZE = 250


@dataclass(frozen=True, eq=False)
class VariantMap:
    """Variants in map order. Each array is (variants,)."""

    variant_indices: np.ndarray  # in the genotypes
    chromosome_codes: np.ndarray
    positions: np.ndarray  # base pairs, or 0 if unknown
    centimorgans: np.ndarray  # 0 without a genetic map

    @classmethod
    def from_variants(cls, variants: pd.DataFrame) -> Self:
        raw_codes, raw_names = pd.factorize(variants["chrom"])
        names = canonicalize_chromosomes(pd.Series(raw_names, dtype="str"))
        chromosome_codes = pd.factorize(names)[0][raw_codes]
        positions = np.where((names == "0").to_numpy()[raw_codes], 0, variants["pos"].to_numpy().clip(min=0))
        centimorgans = np.nan_to_num(variants["cm"].to_numpy(float)) if "cm" in variants else np.zeros(len(variants))
        order = sort_by_map(chromosome_codes, positions)
        return cls(order, chromosome_codes[order], positions[order], centimorgans[order])

    def __len__(self) -> int:
        return len(self.variant_indices)

    def __getitem__(self, variants: slice) -> Self:
        return type(self)(*(array[variants] for array in vars(self).values()))

    def get_coordinates(self) -> np.ndarray:
        """Return the genetic positions if they are complete, else the physical ones, else the ranks."""
        for coordinates in (self.centimorgans, self.positions):
            # Only the start of a chromosome is at 0 in a complete map.
            is_zero = coordinates == 0
            follows_nonzero = is_zero[1:] & ~is_zero[:-1] & (np.diff(self.chromosome_codes) == 0)
            if 2 * is_zero.sum() < len(self) and not follows_nonzero.any():
                return coordinates.astype(float)
        return np.arange(len(self), dtype=float)


def read_block(stripes: Stripes, variant_indices: np.ndarray) -> Block:
    """Return the block of `variant_indices`, which may have any order."""
    order = np.argsort(variant_indices)
    block = stripes.take_variants(variant_indices[order])
    return block if (np.diff(order) > 0).all() else block.take_variants(np.argsort(order))


def _sum_linked_r2(item: tuple[VariantMap, int], stripes: Stripes) -> np.ndarray:
    """For the variants of `item`, return the summed r2 with later variants minus that with earlier ones.

    `item` is a range of the map, and the number of its first variants at which pairs start. The others are the window
    of the last of those.
    """
    variant_map, first_count = item
    sample_indices = np.arange(0, stripes.n_samples, -(-stripes.n_samples // _MAX_SAMPLE_COUNT))
    planes = SignPlanes.from_block(read_block(stripes, variant_map.variant_indices).take_samples(sample_indices))
    chromosome_codes = variant_map.chromosome_codes
    chromosome_stops = np.searchsorted(chromosome_codes, chromosome_codes[:first_count], side="right")
    window_stops = np.minimum(np.arange(first_count) + _WINDOW_SIZE + 1, chromosome_stops)
    return sum_r2_differences(planes, window_stops, min(_MIN_R2_IN_NOISE_UNITS / len(sample_indices), 0.5))


def _compute_cut_costs(genotypes: Genotypes, variant_map: VariantMap) -> np.ndarray:
    """Return (variants + 1,): the summed r2 of the pairs that a boundary before each variant would separate."""
    starts = range(0, len(variant_map), _TASK_SIZE)
    items = [
        (variant_map[start : start + _TASK_SIZE + _WINDOW_SIZE], min(_TASK_SIZE, len(variant_map) - start))
        for start in starts
    ]
    with genotypes.use_engine() as engine:
        results = engine.map(_sum_linked_r2, items, genotypes.stripes, size=genotypes.pass_size)
    differences = np.zeros(len(variant_map) + 1)
    for start, result in zip(starts, results, strict=True):
        differences[start + 1 : start + 1 + len(result)] += result
    return np.cumsum(differences).round(2)  # so that rounding errors do not decide between ties


def choose_boundaries(cut_costs: np.ndarray) -> np.ndarray:
    """Return the ascending block boundaries, from 0 to the variant count, with the least cut and size costs."""
    variant_count = len(cut_costs) - 1
    padded = np.pad(cut_costs[:-1], (0, -variant_count % _CANDIDATE_SPACING), constant_values=np.inf)
    run_minima = padded.reshape(-1, _CANDIDATE_SPACING).argmin(axis=1) + np.arange(0, len(padded), _CANDIDATE_SPACING)
    candidates = np.unique(np.r_[0, run_minima, variant_count])
    first_reachable = np.searchsorted(candidates, candidates - MAX_BLOCK_SIZE)
    total_costs = np.zeros(len(candidates))
    predecessors = np.zeros(len(candidates), int)
    for index in range(1, len(candidates)):
        reachable = slice(first_reachable[index], index)
        costs = total_costs[reachable] + _SIZE_COST * (candidates[index] - candidates[reachable]) ** 2
        best = costs.argmin()
        predecessors[index] = reachable.start + best
        total_costs[index] = costs[best] + cut_costs[candidates[index]] + _SIZE_COST * _PREFERRED_MIN_SIZE**2
    chosen = [len(candidates) - 1]
    while chosen[-1]:
        chosen.append(int(predecessors[chosen[-1]]))
    return candidates[chosen[::-1]]


def find_block_boundaries(genotypes: Genotypes, variant_map: VariantMap) -> np.ndarray:
    """Return the boundaries of the LD blocks, as indices in `variant_map`. A block may hold several short contigs."""
    return choose_boundaries(_compute_cut_costs(genotypes, variant_map))
