"""Convert genomic regions to annotation columns."""

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.text.cells import parse_numbers, to_trimmed_strings
from ooc.genotypes.annotations.columns import MAX_CATEGORY_COUNT, AnnotationColumns, get_file_stem
from ooc.genotypes.variants.index import Loci
from ooc.genotypes.variants.regions import find_covering_regions


def _describe_mismatch(regions: pd.DataFrame, loci: Loci) -> str:
    """Return the reason why no variant of `loci` lies in `regions`."""
    if not loci.is_mapped.any():
        return "The genotypes have no positions. Annotate them with a table of variant IDs."
    region_loci = Loci(regions.assign(pos=regions["end"]))
    if not any(region_loci.find_chromosome_aliases(loci)):
        return (
            f"Its chromosomes ({', '.join(region_loci.chromosome_names[:3])}) are not those of the genotypes "
            f"({', '.join(loci.chromosome_names[:3])})."
        )
    return "Check its genome build, and that its starts are 0-based."


def look_up_region_values(regions: pd.DataFrame, values: np.ndarray, loci: Loci) -> np.ndarray:
    """Return float32 (loci,): the value of a region that covers each locus, or NaN. A value other than 0 prevails."""
    column = np.full(len(loci.pos), np.nan, np.float32)
    for row_indices in (np.flatnonzero(values == 0), np.flatnonzero(np.abs(values) > 0)):
        if len(row_indices):
            region_indices = find_covering_regions(regions.iloc[row_indices], loci)
            is_covered = region_indices >= 0
            column[is_covered] = values[row_indices[region_indices[is_covered]]]
    return column


def annotate_by_regions(regions: pd.DataFrame, path: str, loci: Loci) -> AnnotationColumns:
    """Return the annotations that the `regions` of the file `path` give to `loci`.

    That is an indicator per name if the names are a few repeated categories, the fourth column of a bedGraph, and
    otherwise one indicator for the file.
    """
    is_covered = find_covering_regions(regions, loci) >= 0
    if not is_covered.any():
        raise InputError(f"{path}: none of its regions contains a variant. {_describe_mismatch(regions, loci)}")
    stem = get_file_stem(path)
    if ".bedgraph" in path.lower():
        values = parse_numbers(to_trimmed_strings(regions["name"])).values
        return {stem: look_up_region_values(regions, values, loci)}
    category_count = regions["name"].nunique()
    if not 1 < category_count <= min(MAX_CATEGORY_COUNT, len(regions) / 2):
        return {stem: is_covered.astype(np.float32)}
    return {
        stem if name in ("", ".") else str(name): (find_covering_regions(category, loci) >= 0).astype(np.float32)
        for name, category in regions.groupby("name", sort=False)
    }
