"""Linkage disequilibrium (LD) between nearby variants: pruning, and the graph of all linked pairs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.engine.base import track_resumable_stage
from ooc.errors import InputError
from ooc.formats.chromosomes import canonicalize_chromosomes
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.products.linkage import (
    LinkageLimits,
    VariantPlanes,
    build_bit_planes,
    build_sketches,
    find_earlier_links,
    prune_linked_variants,
)
from ooc.options.groups import LdWindowOptions
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)
_KB_PER_UNMAPPED_VARIANT = 5  # about the spacing of a genotyping array
# The default window. Sparse maps tend to have long-range LD, so it also spans a minimum number of variants.
_DEFAULT_KB = 500
_DEFAULT_NEIGHBOR_COUNT = 50
_MAX_STEP_VARIANTS = 256  # pruning holds all variants of a step in memory
_PLANE_BITS = 3  # per call
_VariantRange = tuple[int, int]  # start and stop, in map order


def sort_by_map(chromosome: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the indices that sort by `chromosome` and `position`. Position 0 keeps its rank within its chromosome."""
    indices = np.argsort(chromosome, kind="stable")
    is_mapped = position[indices] > 0
    mapped_indices = indices[is_mapped]
    indices[is_mapped] = mapped_indices[np.lexsort((position[mapped_indices], chromosome[mapped_indices]))]
    return indices


@dataclass(frozen=True)
class LdWindows:
    """The window of each variant: by position, or by map order if either variant of a pair has no position.

    Variants are numbered in map order throughout, so the order of a file's mapped variants does not matter.
    """

    file_indices: np.ndarray  # of each variant in map order
    variant_coordinates: np.ndarray  # int64 (variants, 3): chromosome code, position and index in map order
    limits: LinkageLimits
    window_end_indices: np.ndarray  # no variant after window_end_indices[j] is in the window of j

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes, options: LdWindowOptions) -> LdWindows:
        variants = genotypes.variants
        window_kb = options.window_kb or _DEFAULT_KB
        names = canonicalize_chromosomes(variants["chrom"])
        chromosome = pd.factorize(names)[0]
        map_indices = np.arange(len(variants))
        position = np.where(names == "0", 0, variants["pos"].to_numpy().clip(min=0))
        file_indices = sort_by_map(chromosome, position)
        chromosome = chromosome[file_indices]
        position = position[file_indices]
        window_bases = round(1000 * window_kb)
        unmapped_neighbor_count = max(1, round(window_kb / _KB_PER_UNMAPPED_VARIANT))
        neighbor_count = 0 if options.window_kb else _DEFAULT_NEIGHBOR_COUNT

        key = chromosome * (position.max() + window_bases + 1) + position
        mapped_indices = np.flatnonzero(position)
        end_indices = map_indices.copy()
        end_indices[mapped_indices] = mapped_indices[
            np.searchsorted(key[mapped_indices], key[mapped_indices] + window_bases, side="right") - 1
        ]
        has_unmapped = pd.Series(position == 0).groupby(chromosome).transform("any").to_numpy()
        end_indices = np.maximum(
            end_indices, map_indices + np.where(has_unmapped, unmapped_neighbor_count, neighbor_count)
        )
        last_of_chromosome = pd.Series(map_indices).groupby(chromosome).transform("max").to_numpy()
        coordinates = np.ascontiguousarray(np.column_stack([chromosome, position, map_indices]), np.int64)
        limits = LinkageLimits(
            window_bases, unmapped_neighbor_count, neighbor_count, float(options.r2), genotypes.n_samples
        )
        return cls(file_indices, coordinates, limits, np.minimum(end_indices, last_of_chromosome))

    def is_file_order(self, variant_range: _VariantRange) -> bool:
        """Return whether the file indices of `variant_range` are ascending."""
        return bool((np.diff(self.file_indices[slice(*variant_range)]) > 0).all())

    def split_independent_ranges(self, min_length: int) -> list[_VariantRange]:
        """Split the variants into ranges that no window crosses. All but the last have at least `min_length`."""
        variant_count = len(self.window_end_indices)
        is_range_end = np.maximum.accumulate(self.window_end_indices) == np.arange(variant_count)
        edges = [0]
        for stop in (np.flatnonzero(is_range_end) + 1).tolist():
            if stop - edges[-1] >= min_length or stop == variant_count:
                edges.append(stop)
        return list(itertools.pairwise(edges))

    def compute_step_edges(self, variant_range: _VariantRange) -> np.ndarray:
        """Return the boundaries of the steps in which variants enter a window that slides along `variant_range`."""
        edges = np.unique(
            np.r_[variant_range[0], np.maximum.accumulate(self.window_end_indices[slice(*variant_range)]) + 1]
        )
        long_step_indices = np.flatnonzero(np.diff(edges) > _MAX_STEP_VARIANTS)
        extra_edges = [np.arange(edges[index], edges[index + 1], _MAX_STEP_VARIANTS) for index in long_step_indices]
        return np.unique(np.concatenate([edges, *extra_edges]))

    def find_window_starts(self, map_indices: np.ndarray) -> np.ndarray:
        """Return, for each of the ascending `map_indices`, the index of the first entry whose window may contain it."""
        return np.searchsorted(np.maximum.accumulate(self.window_end_indices[map_indices]), map_indices)


class LdGraph(NamedTuple):
    """Variant j is linked to predecessors[starts[j] : stops[j]], which precede it on the map. All are file indices."""

    starts: np.ndarray
    stops: np.ndarray
    predecessors: np.ndarray


def _read_planes(stripes: Stripes, file_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `build_bit_planes` of the variants at `file_indices`, in that order, reading each stripe once."""
    order = np.argsort(file_indices, kind="stable")
    bounds = np.searchsorted(file_indices[order], stripes.offsets)
    gathered: tuple[np.ndarray, ...] = ()
    for stripe_index in np.flatnonzero(np.diff(bounds)).tolist():
        rows = order[bounds[stripe_index] : bounds[stripe_index + 1]]
        block = stripes[stripe_index]
        if len(rows) < block.n_variants:
            block = block.take_variants(file_indices[rows] - stripes.offsets[stripe_index])
        arrays = build_bit_planes(block)
        if np.array_equal(rows, np.arange(len(file_indices))):
            return arrays
        gathered = gathered or tuple(np.empty((len(order), *array.shape[1:]), array.dtype) for array in arrays)
        for destination, array in zip(gathered, arrays, strict=True):
            destination[rows] = array
    return gathered[0], gathered[1]


def _iterate_planes(
    variant_range: _VariantRange, stripes: Stripes, windows: LdWindows, batch_size: int
) -> Iterator[VariantPlanes]:
    """Yield the variants of `variant_range` in map order, at most one stripe length at a time.

    A range in file order is read stripe by stripe. Any other is gathered `batch_size` variants at a time.
    """
    file_indices = windows.file_indices[slice(*variant_range)]
    coordinates = windows.variant_coordinates[slice(*variant_range)]
    if windows.is_file_order(variant_range):
        bounds = np.unique(np.searchsorted(file_indices, stripes.offsets)).tolist()
    else:
        bounds = [*range(0, len(file_indices), batch_size), len(file_indices)]
    for start, stop in itertools.pairwise(bounds):
        bits, summary = _read_planes(stripes, file_indices[start:stop])
        for offset in range(0, stop - start, stripes.reader.stripe_length):
            rows = slice(offset, offset + stripes.reader.stripe_length)
            yield VariantPlanes(
                bits[rows], summary[rows], *build_sketches(bits[rows]), np.array(coordinates[start:stop][rows])
            )


def _append_planes(buffered: VariantPlanes | None, new_planes: VariantPlanes) -> tuple[VariantPlanes, int]:
    """Return the concatenation of `buffered` and `new_planes`, and the index at which the latter start."""
    if buffered is None:
        return new_planes, 0
    return VariantPlanes(*map(np.concatenate, zip(buffered, new_planes, strict=True))), len(buffered.bits)


def _select_reaching_planes(
    planes: VariantPlanes, windows: LdWindows, map_index: int, mask: np.ndarray | bool = True
) -> VariantPlanes:
    """Select the variants of `planes` that are in `mask` and whose windows extend to `map_index`."""
    is_selected = mask & (windows.window_end_indices[planes.coordinates[:, 2]] >= map_index)
    return VariantPlanes(*(array[is_selected] for array in planes))


def _prune_range(variant_range: _VariantRange, stripes: Stripes, windows: LdWindows, batch_size: int) -> np.ndarray:
    """Return the file indices of the variants in `variant_range` that pruning retains.

    Memory holds the bit planes of one stripe, and of the retained variants whose windows extend beyond it.
    """
    is_retained = np.zeros(variant_range[1] - variant_range[0], bool)
    buffered = None
    edges = windows.compute_step_edges(variant_range)
    for new_planes in _iterate_planes(variant_range, stripes, windows, batch_size):
        planes, _ = _append_planes(buffered, new_planes)
        map_indices = planes.coordinates[:, 2]
        # A step that continues in the next stripe is deferred.
        edge_count = np.searchsorted(edges, map_indices[-1] + 1, side="right")
        is_unlinked = prune_linked_variants(
            planes,
            np.searchsorted(map_indices, edges[:edge_count]),
            windows.find_window_starts(map_indices),
            windows.limits,
        )
        is_retained[map_indices - variant_range[0]] = is_unlinked
        edges = edges[edge_count - 1 :]
        buffered = _select_reaching_planes(planes, windows, edges[0], is_unlinked)
    return windows.file_indices[variant_range[0] + np.flatnonzero(is_retained)]


def _split_into_tasks(genotypes: Genotypes, windows: LdWindows, slot_count: int) -> list[_VariantRange]:
    """Split the variants into tasks. On an unsorted map each task may read every stripe, so there are fewer."""
    task_count = 4 * slot_count if windows.is_file_order((0, genotypes.n_variants)) else slot_count
    return windows.split_independent_ranges(
        max(genotypes.stripes.reader.stripe_length, genotypes.n_variants // task_count)
    )


def _get_batch_size(genotypes: Genotypes) -> int:
    """Return how many variants of an unsorted map a task gathers at once, in half of its work memory."""
    memory_budget = genotypes.get_memory_budget()
    variant_bytes = _PLANE_BITS * genotypes.n_samples // 8 + 64
    return max(
        genotypes.stripes.reader.stripe_length,
        memory_budget.work_bytes // (2 * memory_budget.thread_count * variant_bytes),
    )


def prune_variants(genotypes: Genotypes, options: LdWindowOptions) -> np.ndarray:
    """Return the ascending indices of variants of which no two are linked. One pass, parallel by chromosome."""
    with track_resumable_stage("LD pruning"), genotypes.use_engine() as engine:
        windows = LdWindows.from_genotypes(genotypes, options)
        variant_ranges = _split_into_tasks(genotypes, windows, engine.slot_count)
        range_results = engine.map(
            _prune_range,
            variant_ranges,
            genotypes.stripes,
            windows,
            _get_batch_size(genotypes),
            size=genotypes.pass_size,
        )
        retained_indices = np.sort(np.concatenate(range_results))
    logger.info(
        f"{len(retained_indices):,} of {genotypes.n_variants:,} variants are left by pruning to r2 {options.r2:g}"
    )
    add_counts({"variants_after_pruning": len(retained_indices)})
    return retained_indices


def _find_links_in_range(
    variant_range: _VariantRange, stripes: Stripes, windows: LdWindows, batch_size: int, max_total_bytes: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the link counts and the predecessors of the variants in `variant_range`, in chunks.

    `max_total_bytes` limits the links of all ranges together, each in proportion to its length.
    """
    chunks = []
    buffered = None
    used_bytes = 0
    for new_planes in _iterate_planes(variant_range, stripes, windows, batch_size):
        planes, first_new_index = _append_planes(buffered, new_planes)
        counts, links = find_earlier_links(
            planes, first_new_index, windows.find_window_starts(planes.coordinates[:, 2]), windows.limits
        )
        predecessors = windows.file_indices[links].astype(np.int32)
        chunks.append((counts, predecessors))
        buffered = _select_reaching_planes(planes, windows, planes.coordinates[-1, 2] + 1)
        used_bytes += predecessors.nbytes
        if (
            used_bytes
            > max_total_bytes * (variant_range[1] - variant_range[0]) / len(windows.window_end_indices) + 2**20
        ):
            raise InputError(
                "Too many pairs of variants are in LD for the memory budget. "
                "Narrow clump.window_kb, raise clump.r2, or give more --memory."
            )
    return chunks


def build_ld_graph(genotypes: Genotypes, options: LdWindowOptions) -> LdGraph:
    """Find every pair of variants within a window whose squared correlation exceeds `options.r2`."""
    with track_resumable_stage("LD graph"), genotypes.use_engine() as engine:
        windows = LdWindows.from_genotypes(genotypes, options)
        variant_ranges = _split_into_tasks(genotypes, windows, engine.slot_count)
        max_total_bytes = engine.budget.work_bytes // 2
        range_results = engine.map(
            _find_links_in_range,
            variant_ranges,
            genotypes.stripes,
            windows,
            _get_batch_size(genotypes),
            max_total_bytes,
            size=genotypes.pass_size,
        )
    counts, predecessors = map(np.concatenate, zip(*itertools.chain(*range_results), strict=True))
    map_indices = np.argsort(windows.file_indices)
    stops = np.cumsum(counts)
    return LdGraph((stops - counts)[map_indices], stops[map_indices], predecessors)
