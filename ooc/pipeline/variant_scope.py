"""The part of the genome that a job uses, which lets an indexed VCF or BCF be opened without reading the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ooc.formats import chromosomes
from ooc.formats.genotypes.read_hints import VariantScope
from ooc.formats.region_lists import MAX_POSITION, read_region_list
from ooc.genotypes.variants.index import Loci, VariantIndex
from ooc.genotypes.variants.query_loci import fill_loci_from_ids
from ooc.genotypes.variants.regions import find_covering_regions
from ooc.options.groups import JobOptions, SelectionOptions

# The commands that use no variant outside their selection. `gwas` is one only if it computes no PCs and no model.
_SELF_CONTAINED_COMMANDS = ("convert", "qc", "score", "predict", "pca", "grm", "kinship")
# With fewer query loci in the file, the query may be on another build, and is then matched by rsID.
_MIN_PRESENT_FRACTION = 0.75
_SERIAL_ID = r"^([A-Za-z_]+)\d+$"  # such as rs123; the group is its naming scheme


def _find_region_ranges(regions: pd.DataFrame, chromosome_names: Sequence[str]) -> list[np.ndarray]:
    """Act as `VariantScope.find_ranges` for `regions`, a table of chrom, start and end, 0-based and half-open."""
    region_loci = Loci(regions.assign(pos=regions["end"]))
    file_loci = Loci(pd.DataFrame({"chrom": chromosome_names, "pos": 1}))
    aliases = region_loci.find_chromosome_aliases(file_loci)
    bounds = regions[["start", "end"]].to_numpy(np.int64) + np.array([1, 0])
    ranges = []
    for chromosome_index in file_loci.chrom:
        selected = (
            bounds[np.isin(region_loci.chrom, aliases[chromosome_index])] if aliases[chromosome_index] else bounds[:0]
        )
        starts, ends = selected[np.argsort(selected[:, 0])].T
        ends = np.maximum.accumulate(ends)
        is_first = starts > np.append(-1, ends[:-1])
        ranges.append(np.column_stack([starts[is_first], ends[np.roll(is_first, -1)]]))
    return ranges


def _needs_genome_wide_evidence(variants: pd.DataFrame) -> bool:
    """Return whether QC may have to tell from other chromosomes what 23 to 26 are."""
    return chromosomes.may_be_human_numbering(variants["chrom"])


@dataclass(frozen=True)
class _SelectionScope:
    """The variants of --chr and --region."""

    chromosome_patterns: Sequence[str]
    regions: pd.DataFrame | None

    def find_ranges(self, chromosome_names: Sequence[str]) -> list[np.ndarray]:
        ranges = [np.array([[0, MAX_POSITION]])] * len(chromosome_names)
        if self.regions is not None:
            ranges = _find_region_ranges(self.regions, chromosome_names)
        if not self.chromosome_patterns:
            return ranges
        is_selected, _ = chromosomes.match_chromosomes(
            pd.Series(chromosome_names, dtype="str"), self.chromosome_patterns
        )
        return [bounds if selected else bounds[:0] for bounds, selected in zip(ranges, is_selected, strict=True)]

    def is_sufficient(self, variants: pd.DataFrame) -> bool:
        return not _needs_genome_wide_evidence(variants)


def _build_query_regions(query: pd.DataFrame) -> pd.DataFrame:
    """Return the regions that the rows of `query` may match: trimming shared bases moves a variant forward."""
    positions = query["pos"].fillna(0).to_numpy(np.int64)
    lengths = query["effect"].astype("str").str.len().fillna(1).to_numpy(np.int64)
    return pd.DataFrame({"chrom": query["chrom"].to_numpy(), "start": positions - 1, "end": positions + lengths - 1})


@dataclass(frozen=True)
class _QueryScope:
    """The variants at the positions of `queries`, which are tables for `match_variants`."""

    queries: Sequence[pd.DataFrame]

    def find_ranges(self, chromosome_names: Sequence[str]) -> list[np.ndarray]:
        regions = pd.concat(map(_build_query_regions, self.queries), ignore_index=True)
        return _find_region_ranges(regions, chromosome_names)

    def is_sufficient(self, variants: pd.DataFrame) -> bool:
        index = VariantIndex(variants)
        if _needs_genome_wide_evidence(variants) or not index.loci.is_mapped.all():
            return False
        return all(_is_decided_by_position(query, index) for query in self.queries)


def _is_decided_by_position(query: pd.DataFrame, index: VariantIndex) -> bool:
    """Return whether matching `query` would not search the cohort for IDs, of which `index` has only some."""
    query_rows, variant_rows = index.find_by_locus(Loci(query), np.arange(len(query)))
    if len(np.unique(query_rows)) < _MIN_PRESENT_FRACTION * len(query):
        return False
    query_ids = query["id"].astype("str").iloc[query_rows].reset_index(drop=True)
    cohort_ids = index.variants["id"].iloc[variant_rows].reset_index(drop=True)
    is_renamed = ~np.isin(query_rows, query_rows[(query_ids == cohort_ids).to_numpy(bool)])
    query_schemes, cohort_schemes = (ids[is_renamed].str.extract(_SERIAL_ID)[0] for ids in (query_ids, cohort_ids))
    return not (query_schemes == cohort_schemes).any()


def _is_self_contained(options: JobOptions) -> bool:
    if options.command_name != "gwas":
        return options.command_name in _SELF_CONTAINED_COMMANDS
    pcs = getattr(options, "pcs", None)
    computes_pcs = pcs is None or (isinstance(pcs, int) and pcs > 0)
    if getattr(options, "model_genotypes", None) is not None:
        return getattr(options, "panel", None) is None
    return not computes_pcs and not getattr(options, "mixed", None)


def find_variant_scope(options: JobOptions, queries: Sequence[pd.DataFrame] = ()) -> VariantScope | None:
    """Return the scope of a job with `options`, or None if it may use any variant.

    `queries` are the variants of the weights or the model that the job applies, if it reads no others.
    """
    if not isinstance(options, SelectionOptions) or not _is_self_contained(options):
        return None
    region = options.region
    if isinstance(region, str) and Path(region).exists() and not Path(region).is_file():
        return None  # a pipe can be read only once
    if options.chr or region is not None:
        regions = None if region is None else read_region_list(region)
        return _SelectionScope(options.chr, regions)  # type: ignore[arg-type]
    uses_other_variants = options.extract is not None or getattr(options, "mind", None) is not None
    if uses_other_variants or getattr(options, "match_by", None) == "id":
        return None
    return _QueryScope(queries) if queries and all(Loci(query).is_mapped.all() for query in queries) else None


def find_candidate_variants(queries: Sequence[pd.DataFrame], variants: pd.DataFrame) -> np.ndarray:
    """Return a mask of `variants` that includes each one that a row of `queries` could match, by position or by ID."""
    index = VariantIndex(variants)
    is_candidate = index.is_reference_call.copy()
    for query in queries:
        regions = _build_query_regions(fill_loci_from_ids(query, Loci(query), index))
        is_candidate |= find_covering_regions(regions, index.loci) >= 0
        for column in query.columns.intersection(["id", "alternate_id"]):
            is_candidate[index.find_by_id(query[column], np.arange(len(query)))[1]] = True
    return np.isin(index.locus_keys, index.locus_keys[is_candidate])  # with the other ALTs of their sites
