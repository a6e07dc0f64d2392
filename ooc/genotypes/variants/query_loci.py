"""Complete and normalize the loci of query variants before they are matched."""

import os

import numpy as np
import pandas as pd

from ooc.formats.text.cells import to_strings
from ooc.formats.weights.variant_ids import parse_locus_ids
from ooc.genotypes.variants.allele_matching import trim_suffix
from ooc.genotypes.variants.index import Loci, VariantIndex, is_sequence


def _assign_rows(query: pd.DataFrame, rows: np.ndarray, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return a copy of `query` in which the row indices `rows` have the values of `columns`."""
    query = query.astype({name: "str" for name in columns if name != "pos"})
    for name, values in columns.items():
        query.iloc[rows, query.columns.get_loc(name)] = values
    return query


def fill_loci_from_ids(query: pd.DataFrame, loci: Loci, index: VariantIndex) -> pd.DataFrame:
    """Give each unmapped row of `query` the locus encoded in its ID, such as 1:123:A:G, unless `index` has that ID."""
    rows = np.flatnonzero(~loci.is_mapped)
    if not len(rows):
        return query
    rows = rows[query["id"].iloc[rows].astype("str").str.contains(r"[-:_]\d").to_numpy(bool, na_value=False)]
    rows = np.setdiff1d(rows, index.find_by_id(query["id"], rows)[0])
    if not len(rows):
        return query
    parsed = parse_locus_ids(to_strings(query["id"].iloc[rows])).to_pandas()
    rows = rows[parsed["pos"] > 0]
    chrom, pos, ref, alt = (column.to_numpy() for _, column in parsed[parsed["pos"] > 0].items())
    effect = query["effect"].iloc[rows].to_numpy()
    other = query["other"].iloc[rows].to_numpy()
    other = np.where(other == ".", np.select([effect == ref, effect == alt], [alt, ref], "."), other)
    columns = {"chrom": chrom, "pos": pos, "other": other}
    if "ref" not in query:
        query = query.assign(ref=".")
        columns["ref"] = np.where((ref == effect) | (ref == other), ref, ".")
    return _assign_rows(query, rows, columns)


def fill_refs_from_ids(query: pd.DataFrame, loci: Loci, index: VariantIndex) -> pd.DataFrame:
    """Give `query` the REF encoded in IDs such as 1:123:A:G, if it has none and `index` has gVCF reference blocks."""
    if "ref" in query or "end" not in index.variants:
        return query
    parsed = parse_locus_ids(to_strings(query["id"]))
    ref = parsed["ref"].to_numpy()
    is_known = (ref != ".") & (parsed["pos"].to_numpy() == loci.pos)
    is_known &= (ref == query["effect"].to_numpy()) | (ref == query["other"].to_numpy())
    return query.assign(ref=np.where(is_known, ref, ".")) if is_known.any() else query


def trim_shared_prefixes(query: pd.DataFrame, loci: Loci, index: VariantIndex) -> pd.DataFrame:
    """Move CAG/CA at position p to AG/A at p + 1, in the rows of `query` at whose position `index` has no variant."""
    is_padded = loci.is_mapped.copy()
    for name in ("effect", "other"):
        is_padded &= (query[name].astype("str").str.len() > 1).to_numpy(bool, na_value=False)
    rows = np.flatnonzero(is_padded)
    rows = np.setdiff1d(rows, index.find_by_locus(loci, rows)[0])
    changes = {}
    for row, effect, other in zip(rows, query["effect"].iloc[rows], query["other"].iloc[rows], strict=True):
        if is_sequence(effect) and is_sequence(other):
            trimmed = trim_suffix(effect, other)
            if shift := len(os.path.commonprefix([allele[:-1] for allele in trimmed])):  # noqa: RUF071
                changes[row] = (loci.pos[row] + shift, trimmed[0][shift:], trimmed[1][shift:])
    if not changes:
        return query
    rows = np.array(list(changes))
    columns = dict(zip(("pos", "effect", "other"), map(np.array, zip(*changes.values(), strict=True)), strict=True))
    if "ref" in query:
        is_ref = [(query["ref"].iloc[rows] == query[name].iloc[rows]).to_numpy() for name in ("effect", "other")]
        columns["ref"] = np.select(is_ref, [columns["effect"], columns["other"]], ".")
    return _assign_rows(query, rows, columns)
