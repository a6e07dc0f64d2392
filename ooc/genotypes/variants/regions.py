"""Find the variants that lie in genomic regions."""

import numpy as np
import pandas as pd

from ooc.genotypes.variants.index import Loci


def find_covering_regions(regions: pd.DataFrame, loci: Loci) -> np.ndarray:
    """Return, for each of `loci`, the row index of a region that contains it, or -1.

    `regions` has chrom, start and end, 0-based and half-open. Of overlapping regions, the one that ends last is chosen.
    """
    region_loci = Loci(regions.assign(pos=regions["end"]))
    starts = regions["start"].to_numpy()
    ends = regions["end"].to_numpy()
    region_indices = np.full(len(loci.pos), -1)
    for chromosome_index, aliases in enumerate(region_loci.find_chromosome_aliases(loci)):
        if not aliases:
            continue
        variant_indices = np.flatnonzero((loci.chrom == chromosome_index) & loci.is_mapped)
        candidates = np.flatnonzero(np.isin(region_loci.chrom, aliases))
        candidates = candidates[np.argsort(starts[candidates], kind="stable")]
        is_running_maximum = ends[candidates] == np.maximum.accumulate(ends[candidates])
        furthest_regions = candidates[np.maximum.accumulate(np.arange(len(candidates)) * is_running_maximum)]
        positions = loci.pos[variant_indices]
        preceding_indices = np.searchsorted(starts[candidates], positions) - 1
        is_covered = (preceding_indices >= 0) & (positions <= ends[furthest_regions[preceding_indices]])
        region_indices[variant_indices[is_covered]] = furthest_regions[preceding_indices[is_covered]]
    return region_indices
