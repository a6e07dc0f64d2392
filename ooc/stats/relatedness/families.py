"""The graph of related pairs: a set of unrelated samples, and families."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ooc.engine.memory.budget import MemoryBudget
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.genotypes.view import Genotypes
from ooc.run_record import get_logger
from ooc.stats.relatedness.grm import SamplePairs
from ooc.stats.relatedness.kinship import (
    SECOND_DEGREE,
    CohortHeterozygosity,
    iterate_related_pairs,
    select_well_called_variants,
)

logger = get_logger(__name__)
_BYTES_PER_PAIR = 160  # while families are merged
_BUCKET_SIZE = 512
_MAX_REASSIGNMENT_ROUNDS = 10
_MAX_INBREEDING = 0.5  # population structure alone, which KING tolerates, rarely gives a larger F
_CHANCE_KINSHIP = 3.0  # times 1 / sqrt(variants): about four standard deviations of KING between unrelated samples


def select_unrelated_samples(graph: sparse.csr_array) -> np.ndarray:
    """Return the mask of a maximal independent set of `graph` (samples, samples).

    The greedy algorithm adds the sample with the fewest undecided relatives next. If the graph has no cycles, the set
    is a maximum one.
    """
    sample_count = graph.shape[0]
    degree = np.pad(np.diff(graph.indptr).astype(float), (0, -sample_count % _BUCKET_SIZE))  # infinite once decided
    is_selected = degree == 0
    degree[is_selected] = np.inf
    buckets = degree.reshape(-1, _BUCKET_SIZE)
    # The minimum degree of each bucket. A heap would cost a Python operation for each removed edge.
    min_degrees = buckets.min(axis=1)

    def get_undecided_relatives(sample: int) -> np.ndarray:
        neighbors = graph.indices[graph.indptr[sample] : graph.indptr[sample + 1]]
        return neighbors[degree[neighbors] < np.inf]

    while min_degrees[bucket_index := min_degrees.argmin()] < np.inf:
        sample = int(bucket_index * _BUCKET_SIZE + buckets[bucket_index].argmin())
        if degree[sample] > min_degrees[bucket_index]:
            min_degrees[bucket_index] = degree[sample]
            continue
        excluded = get_undecided_relatives(sample)
        is_selected[sample] = True
        degree[sample] = np.inf
        degree[excluded] = np.inf
        for affected in map(get_undecided_relatives, excluded):
            degree[affected] -= 1
            np.minimum.at(min_degrees, affected // _BUCKET_SIZE, degree[affected])
    return is_selected[:sample_count]


def collect_closest_pairs(chunks: Iterable[SamplePairs], budget: MemoryBudget) -> SamplePairs:
    """Concatenate `chunks`, whose values are kinships, dropping the lowest values if `budget` is exceeded."""
    max_pair_count = budget.work_bytes // _BYTES_PER_PAIR
    retained: list[SamplePairs] = []
    pair_count = 0
    threshold = -np.inf
    for chunk in chunks:
        retained.append(chunk.take(chunk.value > threshold))
        pair_count += len(retained[-1].value)
        if pair_count > max_pair_count:
            pairs = SamplePairs.concatenate(retained)
            threshold = np.partition(pairs.value, -max_pair_count // 2)[-max_pair_count // 2]
            retained = [pairs.take(pairs.value > threshold)]
            pair_count = len(retained[0].value)
    if np.isfinite(threshold):
        logger.warning(
            f"Related pairs are too many for --memory: families use only those with kinship above {threshold:.3f}"
        )
    return SamplePairs.concatenate(retained)


def find_king_pairs(
    genotypes: Genotypes, min_kinship: float, max_inbreeding: float = _MAX_INBREEDING
) -> SamplePairs | None:
    """Find the pairs whose KING kinship reaches `min_kinship`.

    Return None where KING does not apply: to polyploids, to uncertain dosages, or if F exceeds `max_inbreeding`.
    """
    if genotypes.ploidy > DIPLOID:
        return None
    well_called = select_well_called_variants(genotypes)
    if well_called is None:
        return None
    heterozygosity = CohortHeterozygosity.from_genotypes(well_called)
    if heterozygosity.inbreeding > max_inbreeding:
        return None
    tile_pairs = iterate_related_pairs(well_called, heterozygosity, min_kinship)
    return collect_closest_pairs(
        (SamplePairs(pairs.first, pairs.second, pairs.kinship) for pairs in tile_pairs), genotypes.get_memory_budget()
    )


def find_close_relatives(genotypes: Genotypes) -> SamplePairs | None:
    """Find second-degree or closer pairs by KING; with few variants, only those that chance rarely produces."""
    return find_king_pairs(genotypes, max(SECOND_DEGREE, _CHANCE_KINSHIP / np.sqrt(genotypes.n_variants)))


def cluster_by_average_linkage(graph: sparse.csr_array, max_size: int, min_mean_weight: float = 0.0) -> np.ndarray:
    """Label each sample with a cluster of at most `max_size`, merging while the mean edge reaches `min_mean_weight`.

    Each round merges the clusters that are each other's closest. An absent edge has weight 0.
    """
    labels = np.arange(graph.shape[0])
    edges = graph.tocoo()
    sizes = np.ones(len(labels), np.int64)
    while True:
        rows, columns = edges.coords
        is_mergeable = (rows != columns) & (sizes[rows] + sizes[columns] <= max_size)
        is_mergeable &= edges.data >= min_mean_weight * sizes[rows] * sizes[columns]
        if not is_mergeable.any():
            return labels
        rows = rows[is_mergeable]
        columns = columns[is_mergeable]
        total_weights = edges.data[is_mergeable]
        mean_weights = total_weights / (sizes[rows] * sizes[columns])
        # Both ends of an edge must rank it equally, or there may be no mutual choice.
        tie_break = (rows ^ columns).astype(np.int64)
        is_lower = rows > columns
        max_weights = np.zeros(len(sizes))
        best_tie_break = np.full(len(sizes), 2 * len(sizes))
        np.maximum.at(max_weights, rows, mean_weights)
        is_best = mean_weights == max_weights[rows]
        np.minimum.at(best_tie_break, rows[is_best], tie_break[is_best])
        is_mutual = is_lower & is_best & (best_tie_break[rows] == tie_break) & (best_tie_break[columns] == tie_break)
        merged_labels = np.arange(len(sizes))
        merged_labels[rows[is_mutual]] = columns[is_mutual]
        labels = merged_labels[labels]
        sizes = np.bincount(merged_labels, sizes, len(sizes)).astype(np.int64)
        # One direction is summed and then mirrored, so that rounding leaves the two equal.
        endpoints = merged_labels[rows[is_lower]], merged_labels[columns[is_lower]]
        one_direction = sparse.csr_array((total_weights[is_lower], endpoints), shape=graph.shape)
        edges = (one_direction + one_direction.T).tocoo()


def find_families(graph: sparse.csr_array, max_component_size: int, max_family_size: int) -> np.ndarray:
    """Return a family label for each sample. A connected component of at most `max_component_size` is one family.

    A larger component is split where kinship is weakest, into families of at most `max_family_size`.
    """
    component_count, labels = connected_components(graph, directed=False)
    oversized_indices = np.flatnonzero(np.bincount(labels)[labels] > max_component_size)
    if len(oversized_indices):
        subgraph = graph[oversized_indices][:, oversized_indices].astype(float)
        labels[oversized_indices] = component_count + cluster_by_average_linkage(subgraph, max_family_size)
    return labels


def reassign_to_closest_cluster(graph: sparse.csr_array, labels: np.ndarray, min_mean_weight: float) -> np.ndarray:
    """Move each sample to the closest cluster to which its mean edge reaches `min_mean_weight`; return the labels.

    This corrects the early merges of average linkage, which rest on single noisy edges. Closeness is the mean edge
    times sqrt(cluster size), since the mean is less noisy in a larger cluster.
    """
    sample_count = len(labels)
    for _ in range(_MAX_REASSIGNMENT_ROUNDS):
        membership = sparse.csr_array((np.ones(sample_count), (np.arange(sample_count), labels)), shape=graph.shape)
        totals = (graph @ membership).tocoo()
        samples, clusters = totals.coords
        is_current = clusters == labels[samples]
        sizes = np.bincount(labels)[clusters] - is_current
        scores = np.where(totals.data >= min_mean_weight * sizes, totals.data / np.sqrt(sizes), 0)
        order = np.lexsort((is_current, scores))
        order = order[scores[order] > 0]
        reassigned = labels.copy()
        reassigned[samples[order]] = clusters[order]  # the last assignment, which has the highest score, holds
        if np.array_equal(reassigned, labels):
            break
        labels = reassigned
    return labels
