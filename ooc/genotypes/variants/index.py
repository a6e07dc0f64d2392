"""Index a cohort's variants once, for any number of lookups by locus or ID."""

import re
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.formats.chromosomes import canonicalize_chromosomes
from ooc.formats.genotypes.vcf.reference_blocks import UNOBSERVED_ALLELES
from ooc.formats.text.cells import to_strings

UNKNOWN_ALLELE = 0  # the code of an allele that is not known; A, C, G and T are 1 to 4
_PREDEFINED_ALLELES = [".", "A", "C", "G", "T"]
_MISSING_NAMES = ["", ".", "0"]
_MISSING_ALLELES = [*_MISSING_NAMES, *UNOBSERVED_ALLELES]
_POSITION_BITS = 40
_HUMAN_NON_AUTOSOME_NAMES = ("X", "Y", "XY", "MT")


def is_base(allele_codes: np.ndarray) -> np.ndarray:
    """Return the mask of `allele_codes` that are A, C, G or T."""
    return (allele_codes >= 1) & (allele_codes <= 4)


def is_sequence(allele: str) -> bool:
    """Return whether `allele` consists only of A, C, G, T and N."""
    return bool(allele) and not allele.strip("ACGTN")


def complement_alleles(allele_codes: np.ndarray) -> np.ndarray:
    """Return `allele_codes` with each single base replaced by its complement."""
    return np.where(is_base(allele_codes), 5 - allele_codes, allele_codes)


def _trim_padded_snps(
    first_codes: np.ndarray, second_codes: np.ndarray, alleles: pd.Index
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce allele pairs such as AT>GT to A>G. `first_codes` and `second_codes` are indices in `alleles`.

    A SNP that shares its site with a deletion is padded with the deleted bases.
    """
    multibase_rows = np.flatnonzero(np.minimum(first_codes, second_codes) >= len(_PREDEFINED_ALLELES))
    if not len(multibase_rows):
        return first_codes, second_codes
    first_base_codes = pd.Index(_PREDEFINED_ALLELES).get_indexer(alleles.str[0])
    suffix_codes = pd.factorize(alleles.str[1:])[0]
    first = first_codes[multibase_rows]
    second = second_codes[multibase_rows]
    snp_rows = multibase_rows[
        (suffix_codes[first] == suffix_codes[second])
        & is_base(first_base_codes[first])
        & is_base(first_base_codes[second])
    ]
    first_codes = first_codes.copy()
    second_codes = second_codes.copy()
    first_codes[snp_rows] = first_base_codes[first_codes[snp_rows]]
    second_codes[snp_rows] = first_base_codes[second_codes[snp_rows]]
    return first_codes, second_codes


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges [start, start + count). Return each element's range index, and the elements."""
    range_indices = np.repeat(np.arange(len(starts)), counts)
    return range_indices, np.arange(len(range_indices)) + (starts - (np.cumsum(counts) - counts))[range_indices]


class IntegerMultimap:
    """An immutable mapping from integer keys to row indices, with vectorized lookup."""

    def __init__(self, keys: np.ndarray, rows: np.ndarray) -> None:
        order = np.argsort(keys, kind="stable")
        self._rows = rows[order]
        keys = keys[order]
        self._starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        self._counts = np.diff(self._starts, append=len(keys))
        self._keys = keys[self._starts]

    def find_rows_with_duplicate_keys(self) -> np.ndarray:
        """Return the rows whose key occurs more than once."""
        return self._rows[np.repeat(self._counts > 1, self._counts)]

    def find_rows(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays that list every pair of an index in `keys` and a row with that key."""
        if not len(self._keys):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        order = np.argsort(keys, kind="stable")  # searching in key order has better cache locality
        group_indices = np.empty(len(keys), np.int64)
        group_indices[order] = np.searchsorted(self._keys, keys[order]).clip(max=len(self._keys) - 1)
        key_indices, entry_indices = expand_ranges(
            self._starts[group_indices], np.where(self._keys[group_indices] == keys, self._counts[group_indices], 0)
        )
        return key_indices, self._rows[entry_indices]


class Loci:
    """The chromosomes and positions of a table of variants. `chrom` holds indices in `chromosome_names`."""

    def __init__(self, variants: pd.DataFrame) -> None:
        codes, raw_names = pd.factorize(variants["chrom"].astype("str").fillna("0"))
        names = canonicalize_chromosomes(pd.Series(raw_names, dtype="str")).tolist()
        # 23 to 26 are kept distinct from X to MT here: sheep have both.
        for index, name in enumerate(names):
            if name in _HUMAN_NON_AUTOSOME_NAMES and (number := re.search(r"2[3-6](?=\s*$)", raw_names[index])):
                names[index] = number[0]
        self.chromosome_names: list[str] = list(dict.fromkeys(names))
        self.chrom = pd.Index(self.chromosome_names, dtype="str").get_indexer(names)[codes]
        self.pos = variants["pos"].fillna(0).to_numpy(np.int64)
        self.is_mapped = (self.pos > 0) & ~np.isin(self.chromosome_names, _MISSING_NAMES)[self.chrom]
        self.may_be_human = not any(name.isdecimal() and int(name) > 26 for name in self.chromosome_names)

    def find_chromosome_aliases(self, query_loci: Loci) -> list[list[int]]:
        """Return, for each chromosome of `query_loci`, its indices in `chromosome_names`: same name, then aliases."""
        index_by_name = {name: index for index, name in enumerate(self.chromosome_names)}
        is_human = self.may_be_human and query_loci.may_be_human
        aliases: dict[str, list[int]] = {}
        for index, name in enumerate(self._get_alias_group_names(is_human)):
            aliases.setdefault(name, []).append(index)
        return [
            sorted(aliases.get(group_name, []), key=lambda index: index != index_by_name.get(name))
            for name, group_name in zip(
                query_loci.chromosome_names, query_loci._get_alias_group_names(is_human), strict=True
            )
        ]

    def _get_alias_group_names(self, is_human: bool) -> list[str]:
        """Return, for each chromosome, a name that it has in common with its aliases."""
        names = self.chromosome_names
        if is_human:
            names = canonicalize_chromosomes(pd.Series(names, dtype="str")).tolist()
        return ["X" if name == "XY" else name for name in names]  # the pseudo-autosomal part has X's positions


def _compute_locus_keys(chrom: np.ndarray, pos: np.ndarray) -> np.ndarray:
    """Pack the chromosome index `chrom` and the position `pos` into one sortable int64 key."""
    return (chrom << _POSITION_BITS) | pos


class VariantIndex:
    """An index of a table with chrom, pos, id, ref and alt. The attributes `ref` and `alt` hold allele codes."""

    def __init__(self, variants: pd.DataFrame) -> None:
        self.variants = variants
        self.loci = Loci(variants)
        self._alleles = pd.Index(_PREDEFINED_ALLELES, dtype="str")
        (self._untrimmed_ref, alt), self._alleles = self._encode_columns(variants["ref"], variants["alt"])
        self.ref, self.alt = _trim_padded_snps(self._untrimmed_ref, alt, self._alleles)
        self.locus_keys = _compute_locus_keys(self.loci.chrom, self.loci.pos)
        # Unmapped rows are at one locus only if they share an ID. No position has their keys.
        unmapped_rows = np.flatnonzero(~self.loci.is_mapped)
        ids = variants["id"].iloc[unmapped_rows]
        id_codes = pd.factorize(ids.mask(ids.isin(["", "."])))[0]
        self.locus_keys[unmapped_rows] = (-2 << _POSITION_BITS) + np.where(id_codes < 0, -1 - unmapped_rows, id_codes)
        self._rows_by_locus = IntegerMultimap(self.locus_keys, np.arange(len(variants)))

    def encode_alleles(self, effect: pd.Series, other: pd.Series) -> tuple[np.ndarray, np.ndarray, pd.Index]:
        """Return both columns as the codes of `ref` and `alt`, and each code's allele. New alleles get new codes."""
        (effect_codes, other_codes), alleles = self._encode_columns(effect, other)
        return *_trim_padded_snps(effect_codes, other_codes, alleles), alleles

    def _encode_columns(self, *columns: pd.Series) -> tuple[list[np.ndarray], pd.Index]:
        """Return the int32 allele codes of each of `columns`, and the allele table extended by their new alleles."""
        alleles = self._alleles
        encoded = []
        for column in columns:
            codes, unique_alleles = pd.factorize(column.astype("str").fillna("."))
            unique_alleles = unique_alleles.str.upper().where(~unique_alleles.isin(_MISSING_ALLELES), ".")
            if (is_new := alleles.get_indexer(unique_alleles) < 0).any():
                alleles = alleles.append(unique_alleles[is_new].unique())
            encoded.append(alleles.get_indexer(unique_alleles).astype(np.int32)[codes])
        return encoded, alleles

    def find_by_locus(self, loci: Loci, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every pair of one of `rows` of `loci` and a variant of the cohort at that position."""
        return self._search_loci(loci, rows, self._rows_by_locus.find_rows)

    def find_reference_blocks(self, loci: Loci, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of one of `rows` of `loci` and the gVCF reference block that covers that position."""
        ends = self.variants["end"].to_numpy() if "end" in self.variants else np.empty(0, np.int64)
        blocks = np.flatnonzero(ends > 0)
        blocks = blocks[self.loci.is_mapped[blocks]]
        if not len(blocks):
            return blocks, blocks
        blocks = blocks[np.argsort(self.locus_keys[blocks], kind="stable")]
        start_keys = self.locus_keys[blocks]
        end_keys = _compute_locus_keys(self.loci.chrom[blocks], np.minimum(ends[blocks], (1 << _POSITION_BITS) - 1))
        # Blocks may overlap, so each start maps to the block that ends last among those starting no later.
        is_running_maximum = end_keys == np.maximum.accumulate(end_keys)
        max_end_indices = np.maximum.accumulate(np.where(is_running_maximum, np.arange(len(blocks)), 0))

        def find_covering_blocks(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            preceding_indices = np.searchsorted(start_keys, keys, side="right") - 1
            covered = np.flatnonzero((preceding_indices >= 0) & (keys <= end_keys[max_end_indices[preceding_indices]]))
            return covered, blocks[max_end_indices[preceding_indices[covered]]]

        return self._search_loci(loci, rows, find_covering_blocks)

    def _search_loci(
        self, loci: Loci, rows: np.ndarray, find_keys: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply `find_keys` to the locus keys of `rows`, under each alias of their chromosome until one is found."""
        aliases = self.loci.find_chromosome_aliases(loci)
        pairs = [np.empty((2, 0), np.int64)]
        for alias_rank in range(max(map(len, aliases), default=0)):
            chrom = np.array([indices[alias_rank] if alias_rank < len(indices) else -1 for indices in aliases])[
                loci.chrom[rows]
            ]
            key_indices, variants = find_keys(_compute_locus_keys(chrom, loci.pos[rows]))
            pairs.append(np.stack([rows[key_indices], variants]))
            rows = np.delete(rows, key_indices)
        query_rows, variants = np.concatenate(pairs, axis=1)
        return query_rows, variants

    def find_by_id(self, ids: pd.Series, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every pair of one of `rows` of `ids` and a variant of the cohort with that ID."""
        if not len(rows):
            return rows, rows
        query = pc.dictionary_encode(to_strings(ids.iloc[rows].astype("str")).fill_null("."))
        codes = pc.index_in(pa.array(self.variants["id"].astype("str")), query.dictionary).fill_null(-1).to_numpy()
        is_named = ~pc.is_in(query.dictionary, pa.array(["", "."])).to_numpy(zero_copy_only=False)
        variants = np.flatnonzero((codes >= 0) & is_named[codes])
        query_indices, variants = IntegerMultimap(codes[variants], variants).find_rows(query.indices.to_numpy())
        return rows[query_indices], variants

    @cached_property
    def is_reference_call(self) -> np.ndarray:
        """The mask of gVCF rows, whose ALT stands for any allele that the caller did not observe."""
        mask = self.variants["alt"].isin(UNOBSERVED_ALLELES).to_numpy()
        return mask | (self.variants["end"].to_numpy() > 0) if "end" in self.variants else mask

    @cached_property
    def is_repeated(self) -> np.ndarray:
        """The mask of rows that share their locus and alleles with another, as repeated probes do."""
        rows = self._rows_by_locus.find_rows_with_duplicate_keys()
        frame = pd.DataFrame({"locus": self.locus_keys[rows], "ref": self.ref[rows], "alt": self.alt[rows]})
        mask = np.zeros(len(self.ref), bool)
        mask[rows] = frame.duplicated(keep=False)
        return mask

    def find_other_alts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every pair of an index in `rows` and the row of another ALT of that site, each ALT once."""
        site_ids, rows_by_site = self._multiallelic_sites
        multiallelic_indices = np.flatnonzero(site_ids[rows] >= 0)
        key_indices, site_rows = rows_by_site.find_rows(site_ids[rows[multiallelic_indices]])
        is_other_alt = self.alt[site_rows] != self.alt[rows[multiallelic_indices[key_indices]]]
        return multiallelic_indices[key_indices[is_other_alt]], site_rows[is_other_alt]

    @cached_property
    def _multiallelic_sites(self) -> tuple[np.ndarray, IntegerMultimap]:
        """Each row's site ID (-1 if its locus has one row), and a mapping from site ID to one row per ALT."""
        rows = self._rows_by_locus.find_rows_with_duplicate_keys()
        rows = rows[(self.ref[rows] != UNKNOWN_ALLELE) & (self.ref[rows] != self.alt[rows])]
        frame = pd.DataFrame({"locus": self.locus_keys[rows], "ref": self._untrimmed_ref[rows], "alt": self.alt[rows]})
        site_ids = np.full(len(self.ref), -1)
        site_ids[rows] = frame.groupby(["locus", "ref"], sort=False).ngroup()
        unique_alt_rows = rows[~frame.duplicated().to_numpy() & (self.alt[rows] != UNKNOWN_ALLELE)]
        return site_ids, IntegerMultimap(site_ids[unique_alt_rows], unique_alt_rows)
