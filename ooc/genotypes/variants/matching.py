"""Match query variants and their effect alleles to the rows of a cohort. Every command uses this matcher."""

import logging
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.variants.allele_matching import (
    AlleleComparison,
    AlleleRole,
    MatchLevel,
    Strand,
    compare_alleles,
    make_mask,
)
from ooc.genotypes.variants.index import UNKNOWN_ALLELE, Loci, VariantIndex
from ooc.genotypes.variants.query_loci import fill_loci_from_ids, fill_refs_from_ids, trim_shared_prefixes
from ooc.options.scoring import MIN_MATCHED_FRACTION
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

MIN_SHARED_VARIANT_FRACTION = 0.02  # of the smaller cohort's variants; fewer in common suggest two builds
_MAX_ID_CONFLICT_FRACTION = 0.001  # real data has a few IDs with incorrect positions
_MIN_RECURRING_ID_FRACTION = 0.1
_MIN_BLOCK_MATCHES_TO_CHECK = 50
_MIN_VARIANT_RECORD_FRACTION = 0.02  # of the matches in a gVCF; on another build, nearly all fall in blocks


class MatchStatus(IntEnum):
    """Whether a query variant was matched, or why it was not. The lower-case names appear in output files."""

    MATCHED = 0
    CHROMOSOME_ABSENT = 1
    NOT_FOUND = 2
    ALLELES_DIFFER = 3
    STRAND_AMBIGUOUS = 4
    ID_AMBIGUOUS = 5
    INDEL_AMBIGUOUS = 6
    REFERENCE_UNKNOWN = 7
    ID_CONFLICT = 8
    REPEATED = 9
    WEIGHTS_CONFLICT = 10


_STATUS_DESCRIPTIONS = {
    MatchStatus.CHROMOSOME_ABSENT: "on chromosomes that the genotypes lack",
    MatchStatus.NOT_FOUND: "not found by position or ID",
    MatchStatus.ALLELES_DIFFER: "with other alleles",
    MatchStatus.STRAND_AMBIGUOUS: "A/T or C/G among mixed strands",
    MatchStatus.ID_AMBIGUOUS: "whose ID fits several variants",
    MatchStatus.INDEL_AMBIGUOUS: "that fit several indels at their position",
    MatchStatus.REFERENCE_UNKNOWN: "at gVCF reference calls, with no column REF to say which allele is the reference",
    MatchStatus.ID_CONFLICT: "whose ID is at another position in the genotypes",
    MatchStatus.REPEATED: "that repeat an earlier row",
    MatchStatus.WEIGHTS_CONFLICT: "that give one variant different weights",
}


class CohortWeights(NamedTuple):
    """Weights on a cohort's rows.

    score = constant + sum over `variant_indices` of (per_alt x copies of ALT if called, else if_missing)
    """

    variant_indices: np.ndarray  # rows of the cohort, ascending
    per_alt: np.ndarray  # (variants,) or (variants, scores)
    if_missing: np.ndarray  # the same shape
    constant: np.ndarray  # () or (scores,)


@dataclass(frozen=True)
class VariantMatch:
    """The linear expression that counts each query variant's effect allele in a cohort.

        copies[q] = offset[q] + sum of term_signs[t] x ALT[term_variant_indices[t]] where term_query_indices[t] = q

    An effect allele that is ALT has one term of +1. One that is REF has offset 2 and a term of -1 for each
    ALT of its site. Where the cohort's REF equals its ALT, the term is 0, and the offset is 2 or 0.
    """

    query_variants: pd.DataFrame
    cohort_variants: pd.DataFrame
    status: np.ndarray  # MatchStatus; this and the next six arrays have shape (query variants,)
    variant_indices: np.ndarray  # the cohort's row, or -1
    is_swapped: np.ndarray  # the effect allele is not the cohort's ALT
    is_flipped: np.ndarray  # matched on the other strand
    is_id_match: np.ndarray  # matched on ID, not position
    is_exact: np.ndarray  # the cohort's row has both alleles, so it identifies the variant
    offset: np.ndarray
    term_query_indices: np.ndarray  # one term per matched variant, then the terms of its site's other ALTs
    term_variant_indices: np.ndarray
    term_signs: np.ndarray
    strand: Strand  # of the query variants relative to the cohort's

    @cached_property
    def is_matched(self) -> np.ndarray:
        return self.status == MatchStatus.MATCHED

    @property
    def counts(self) -> dict[str, int]:
        """The variant counts by outcome. The keys appear in run.json; "wanted" is the number of query variants."""
        status_counts = np.bincount(self.status, minlength=len(MatchStatus))
        return {
            "wanted": len(self.status),
            **{status.name.lower(): int(status_counts[status]) for status in MatchStatus},
            "swapped": int(self.is_swapped.sum()),
            "flipped": int(self.is_flipped.sum()),
            "by_id": int(self.is_id_match.sum()),
        }

    def describe_unmatched(self) -> str:
        """Return a sentence, with a leading space, that counts the unmatched variants by cause, or "" if none."""
        counts = self.counts
        descriptions = dict(_STATUS_DESCRIPTIONS)
        if counts["chromosome_absent"]:
            absent_chromosomes = self.query_variants["chrom"][self.status == MatchStatus.CHROMOSOME_ABSENT].unique()
            descriptions[MatchStatus.CHROMOSOME_ABSENT] += f" ({', '.join(map(str, absent_chromosomes[:30]))})"
        clauses = [
            f"{count:,} {description}"
            for status, description in descriptions.items()
            if (count := counts[status.name.lower()])
        ]
        return f" Left out: {'; '.join(clauses)}." if clauses else ""

    def exclude_rows(self, rows: np.ndarray, status: MatchStatus) -> Self:
        """Return a copy in which the query row indices `rows` are unmatched, with `status`."""
        if not len(rows):
            return self
        is_kept = ~make_mask(rows, len(self.status))
        is_kept_term = is_kept[self.term_query_indices]
        return replace(
            self,
            status=np.where(is_kept, self.status, np.int8(status)),
            variant_indices=np.where(is_kept, self.variant_indices, -1),
            is_swapped=self.is_swapped & is_kept,
            is_flipped=self.is_flipped & is_kept,
            is_id_match=self.is_id_match & is_kept,
            is_exact=self.is_exact & is_kept,
            offset=self.offset * is_kept,
            term_query_indices=self.term_query_indices[is_kept_term],
            term_variant_indices=self.term_variant_indices[is_kept_term],
            term_signs=self.term_signs[is_kept_term],
        )

    def to_table(self) -> pd.DataFrame:
        """Return one row per query variant, with its status and the cohort variant that it matched."""
        table = self.query_variants[["chrom", "pos", "id", "effect", "other"]].reset_index(drop=True)
        table = table.rename(columns={"effect": "effect_allele", "other": "other_allele"})
        table["status"] = pd.Categorical.from_codes(self.status, [status.name.lower() for status in MatchStatus])
        table["matched_by"] = pd.Categorical.from_codes(
            np.where(self.is_matched, self.is_id_match, -1), ["position", "id"]
        )
        table["swapped"] = self.is_swapped.astype(np.int8)
        table["flipped"] = self.is_flipped.astype(np.int8)
        for name in ("id", "pos", "ref", "alt"):
            column = self.cohort_variants[name].astype("Int64" if name == "pos" else "str")
            table[f"cohort_{name}"] = column.array.take(self.variant_indices, allow_fill=True)
        return table

    @cached_property
    def _unique_term_variants(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.term_variant_indices, return_inverse=True)

    def compute_cohort_weights(self, weights: np.ndarray, frequency: np.ndarray) -> CohortWeights:
        """Convert `weights` per effect allele, (query variants[, scores]), into weights on the cohort's rows.

        A missing call counts twice the effect allele's `frequency`, and nothing where that is NaN. Unmatched
        variants add nothing. The rows of a multi-allelic site are assumed to be missing together.
        """
        variant_indices, inverse = self._unique_term_variants
        columns = np.asarray(weights, np.float64).reshape(len(self.status), -1).T
        matched_rows = self.term_query_indices[: self.is_matched.sum()]
        imputed_copies = 2 * np.nan_to_num(frequency[matched_rows]) - self.offset[matched_rows]
        per_alt, if_missing = np.empty((2, len(columns), len(variant_indices)))
        for score_index, column in enumerate(columns):
            per_alt[score_index] = np.bincount(
                inverse, column[self.term_query_indices] * self.term_signs, len(variant_indices)
            )
            if_missing[score_index] = np.bincount(
                inverse[: len(matched_rows)], column[matched_rows] * imputed_copies, len(variant_indices)
            )
        shape = (len(variant_indices), *np.shape(weights)[1:])
        constant = (columns @ self.offset).reshape(shape[1:])
        return CohortWeights(variant_indices, per_alt.T.reshape(shape), if_missing.T.reshape(shape), constant)


_IDENTIFYING_COLUMNS = ["pos", "chrom", "id", "effect", "other", "ref"]
_last_matches: WeakKeyDictionary[VariantIndex, tuple[VariantMatch, np.ndarray, bool]] = WeakKeyDictionary()


def match_variants(
    query_variants: pd.DataFrame,
    cohort: VariantIndex | pd.DataFrame,
    *,
    name: str = "the weights",
    build: str | None = None,
    min_matched: float = MIN_MATCHED_FRACTION,
    match_by: str | None = None,
    expects_unmatched: bool = False,
) -> VariantMatch:
    """Match `query_variants` (chrom, pos, id, effect, other; optionally ref) to `cohort` (chrom, pos, id, ref, alt).

    Pass a VariantIndex to match many lists to one cohort. The outcome is logged under `name`. Raise InputError if a
    smaller fraction than `min_matched` is matched or if IDs contradict positions. `match_by` is the option --match-by,
    or None on a command without it. With `expects_unmatched`, unmatched variants are logged without a warning.
    """
    index = cohort if isinstance(cohort, VariantIndex) else VariantIndex(cohort)
    loci = Loci(query_variants)
    query = query_variants
    if match_by != "id":
        for normalize in (fill_refs_from_ids, fill_loci_from_ids, trim_shared_prefixes):
            if (normalized := normalize(query, loci, index)) is not query:
                query = normalized
                loci = Loci(query)
    use_position = loci.is_mapped & (match_by != "id")
    match = _match_or_reuse(query, loci, index, use_position, use_ids=match_by != "position")
    if match_by in (None, "auto"):
        match = _retry_with_rsids(match, loci, index, name)
        match = _check_ids_against_positions(match, index, name, has_match_by_flag=match_by is not None)
        _check_block_matches(match, name, has_match_by_flag=match_by is not None)
    _report_match(match, name, build, min_matched, match_by, expects_unmatched)
    return match


def _match_or_reuse(
    query: pd.DataFrame, loci: Loci, index: VariantIndex, use_position: np.ndarray, use_ids: bool
) -> VariantMatch:
    """Act as `_match_rows`, but reuse the last match to `index` if it had the same variants, as one study's GWAS do."""
    # `compare_alleles` reads the frequencies only if no row names an allele.
    names_allele = query["effect"].head().isin(list("ACGT")).any()
    identifiers = query.filter(_IDENTIFYING_COLUMNS if names_allele else [*_IDENTIFYING_COLUMNS, "frequency"])
    if index in _last_matches:
        match, last_use_position, last_use_ids = _last_matches[index]
        is_same_mode = use_ids == last_use_ids and np.array_equal(use_position, last_use_position)
        if is_same_mode and identifiers.equals(match.query_variants):
            return replace(match, query_variants=query)
    match = _match_rows(query, loci, index, use_position, use_ids)
    _last_matches[index] = replace(match, query_variants=identifiers), use_position, use_ids
    return match


def _retry_with_rsids(match: VariantMatch, loci: Loci, index: VariantIndex, name: str) -> VariantMatch:
    """Return a match on rsIDs if it has more than twice as many matched rows as `match`, or else `match`.

    It is attempted only if fewer than half of the mapped rows of `loci` matched on position, as on another build.
    """
    if 2 * (match.is_matched & ~match.is_id_match).sum() >= loci.is_mapped.sum():
        return match
    has_rsid = match.query_variants["id"].astype("str").str.fullmatch(r"rs\d+").to_numpy(bool, na_value=False)
    if not (has_rsid & loci.is_mapped).any():
        return match
    rsid_match = _match_rows(match.query_variants, loci, index, loci.is_mapped & ~has_rsid, use_ids=True)
    if rsid_match.is_matched.sum() <= 2 * match.is_matched.sum():
        return match
    logger.warning(f"{name}: positions differ from the genotypes', as on another build; using rsIDs")
    return rsid_match


def _has_same_id(
    query: pd.DataFrame, index: VariantIndex, query_indices: np.ndarray, variant_indices: np.ndarray
) -> np.ndarray:
    """Return, for each k, whether query_indices[k] and variant_indices[k] have equal IDs other than "."."""
    ids = query["id"].astype("str").array.take(query_indices)
    return np.asarray((ids == index.variants["id"].astype("str").array.take(variant_indices)) & (ids != "."), bool)


def _check_ids_against_positions(
    match: VariantMatch, index: VariantIndex, name: str, has_match_by_flag: bool
) -> VariantMatch:
    """Raise InputError if IDs and positions identify different loci. If only a few rows do, exclude them."""
    query = match.query_variants
    matched_rows = np.flatnonzero(match.is_matched & ~match.is_id_match)
    renamed_rows = matched_rows[~_has_same_id(query, index, matched_rows, match.variant_indices[matched_rows])]
    query_indices, variant_indices = index.find_by_id(query["id"], renamed_rows)
    matched_locus_keys = index.locus_keys[match.variant_indices[query_indices]]
    is_same_locus = (index.locus_keys[variant_indices] == matched_locus_keys) | ~index.loci.is_mapped[variant_indices]
    conflicts = np.setdiff1d(query_indices, query_indices[is_same_locus])
    # Under two naming schemes nearly every ID differs, and a few recur elsewhere by chance.
    renamed_count = (index.variants["id"].iloc[match.variant_indices[renamed_rows]] != ".").sum()
    if len(conflicts) < _MIN_RECURRING_ID_FRACTION * renamed_count:
        return match
    if len(conflicts) <= max(1, _MAX_ID_CONFLICT_FRACTION * len(matched_rows)):
        return match.exclude_rows(conflicts, MatchStatus.ID_CONFLICT)
    example = query.iloc[conflicts[0]]
    id_variant = index.variants.iloc[variant_indices[query_indices == conflicts[0]][0]]
    remedy = (
        "Pass --match-by id or --match-by position to select which takes precedence"
        if has_match_by_flag
        else "Correct one of them"
    )
    id_at_position = index.variants["id"].iloc[match.variant_indices[conflicts[0]]]
    raise InputError(
        f"{name}: IDs contradict positions for {len(conflicts):,} variants. For example, {example['id']} is at "
        f"{example['chrom']}:{example['pos']}, but the genotypes have it at "
        f"{id_variant['chrom']}:{id_variant['pos']} and {id_at_position} at that position. {remedy}."
    )


def _check_block_matches(match: VariantMatch, name: str, has_match_by_flag: bool) -> None:
    """Raise InputError if nearly every match to a gVCF is in a reference block, as any position would be."""
    if "end" not in match.cohort_variants or match.cohort_variants["end"].all():
        return
    is_record = match.cohort_variants["end"].to_numpy()[match.variant_indices[match.is_matched]] == 0
    if len(is_record) >= _MIN_BLOCK_MATCHES_TO_CHECK and is_record.mean() < _MIN_VARIANT_RECORD_FRACTION:
        remedy = " If they are, and the variants are rare, pass --match-by position." if has_match_by_flag else ""
        raise InputError(
            f"{name}: {(~is_record).sum():,} of {len(is_record):,} matched variants fall in reference blocks of the "
            f"gVCF, as positions on another build would. Check that both are on one build.{remedy}"
        )


def _report_match(
    match: VariantMatch, name: str, build: str | None, min_matched: float, match_by: str | None, expects_unmatched: bool
) -> None:
    """Log and record the counts of `match`. Raise InputError if the matched fraction is below `min_matched`."""
    counts = match.counts
    summary = f"{name}: {counts['matched']:,} of {counts['wanted']:,} variants match the genotypes"
    unmatched_text = match.describe_unmatched()
    if counts["matched"] < min_matched * counts["wanted"]:
        id_hint = " If the IDs agree but the positions do not, pass --match-by id." if match_by == "auto" else ""
        raise InputError(
            f"{summary}, under the limit of {min_matched:.0%}.{unmatched_text} "
            f"{f'The declared build is {build}' if build else 'No build is declared'}. Check that both are "
            f"on one build and that every chromosome is given, or lower the limit with --min-matched.{id_hint}"
        )
    logger.log(
        logging.WARNING if unmatched_text and not expects_unmatched else logging.INFO,
        f"{summary} ({counts['swapped']:,} swapped, {counts['flipped']:,} flipped, "
        f"{counts['by_id']:,} by ID; strand: {match.strand}).{unmatched_text}",
    )
    add_counts({f"{Path(name).name}.{key}": count for key, count in counts.items()})


def _find_candidates(
    query: pd.DataFrame, loci: Loci, index: VariantIndex, use_position: np.ndarray, use_ids: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs of a query row and a cohort row that may be one variant, and whether each pairs by ID."""
    locus_query_indices, locus_variant_indices = index.find_by_locus(loci, np.flatnonzero(use_position))
    needs_id = ~use_position if index.loci.is_mapped.all() else np.ones(len(query), bool)
    id_query_indices, id_variant_indices = index.find_by_id(query["id"], np.flatnonzero(needs_id & use_ids))
    is_kept = ~use_position[id_query_indices] | ~index.loci.is_mapped[id_variant_indices]
    is_id_match = np.arange(len(locus_query_indices) + is_kept.sum()) >= len(locus_query_indices)
    return (
        np.concatenate([locus_query_indices, id_query_indices[is_kept]]),
        np.concatenate([locus_variant_indices, id_variant_indices[is_kept]]),
        is_id_match,
    )


def _match_rows(
    query: pd.DataFrame, loci: Loci, index: VariantIndex, use_position: np.ndarray, use_ids: bool
) -> VariantMatch:
    """Match the rows of `query` in the mask `use_position` on their loci and, with `use_ids`, the rest on their IDs."""
    query_count = len(query)
    query_indices, variant_indices, is_id_match = _find_candidates(query, loci, index, use_position, use_ids)
    status = np.where(
        make_mask(query_indices, query_count), np.int8(MatchStatus.ALLELES_DIFFER), np.int8(MatchStatus.NOT_FOUND)
    )
    is_absent = np.array([not aliases for aliases in index.loci.find_chromosome_aliases(loci)], bool)[loci.chrom]
    status[is_absent & use_position & (status == MatchStatus.NOT_FOUND)] = MatchStatus.CHROMOSOME_ABSENT

    comparison = compare_alleles(query, index, query_indices, variant_indices)
    status[query_indices[comparison.level == MatchLevel.REFERENCE_UNKNOWN]] = MatchStatus.REFERENCE_UNKNOWN
    best_pairs, is_locus_tied, is_indel_tied = _choose_pairs(query, index, query_indices, variant_indices, comparison)
    status[query_indices[best_pairs]] = MatchStatus.MATCHED
    status[query_indices[best_pairs[is_indel_tied]]] = MatchStatus.INDEL_AMBIGUOUS
    status[query_indices[best_pairs[is_locus_tied & is_id_match[best_pairs]]]] = MatchStatus.ID_AMBIGUOUS
    if comparison.strand == "mixed":
        status[query_indices[best_pairs[comparison.is_palindromic[best_pairs]]]] = MatchStatus.STRAND_AMBIGUOUS
    best_pairs = best_pairs[status[query_indices[best_pairs]] == MatchStatus.MATCHED]
    query_indices = query_indices[best_pairs]
    variant_indices = variant_indices[best_pairs]
    is_alt = comparison.is_alt[best_pairs]

    block_query_indices, block_indices = index.find_reference_blocks(
        loci, np.flatnonzero(use_position & (status == MatchStatus.NOT_FOUND))
    )
    has_role = comparison.effect_role[block_query_indices] != AlleleRole.UNKNOWN
    status[block_query_indices] = np.where(has_role, MatchStatus.MATCHED, MatchStatus.REFERENCE_UNKNOWN)
    block_query_indices = block_query_indices[has_role]
    block_indices = block_indices[has_role]
    block_is_alt = comparison.effect_role[block_query_indices] == AlleleRole.ALT

    is_constant = (index.ref[variant_indices] == index.alt[variant_indices]) & (
        index.ref[variant_indices] != UNKNOWN_ALLELE
    )
    ref_pairs = np.flatnonzero(~is_alt & ~is_constant & ~comparison.is_other_variant[best_pairs])
    input_indices, other_alt_indices = index.find_other_alts(variant_indices[ref_pairs])
    signs = [np.where(is_constant, 0, 2 * is_alt - 1), 2 * block_is_alt - 1, np.full(len(input_indices), -1)]
    matched_variant_indices = np.full(query_count, -1)
    matched_variant_indices[query_indices] = variant_indices
    matched_variant_indices[block_query_indices] = block_indices
    is_swapped = make_mask(np.concatenate([query_indices[~is_alt], block_query_indices[~block_is_alt]]), query_count)
    return VariantMatch(
        query_variants=query,
        cohort_variants=index.variants,
        status=status,
        variant_indices=matched_variant_indices,
        is_swapped=is_swapped,
        is_flipped=make_mask(query_indices[comparison.is_flipped[best_pairs]], query_count),
        is_id_match=make_mask(query_indices[is_id_match[best_pairs]], query_count),
        is_exact=make_mask(query_indices[comparison.level[best_pairs] >= MatchLevel.INDEL_CODE], query_count),
        offset=2.0 * is_swapped,
        term_query_indices=np.concatenate(
            [query_indices, block_query_indices, query_indices[ref_pairs[input_indices]]]
        ),
        term_variant_indices=np.concatenate([variant_indices, block_indices, other_alt_indices]),
        term_signs=np.concatenate(signs, dtype=np.int8, casting="unsafe"),
        strand=comparison.strand,
    )


def _choose_pairs(
    query: pd.DataFrame,
    index: VariantIndex,
    query_indices: np.ndarray,
    variant_indices: np.ndarray,
    comparison: AlleleComparison,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the best pair of each query row that has one, and whether another locus or another indel ties with it.

    Pairs are ranked by match level, strand, equal ID, equal REF (which distinguishes the insertion A>AT from the
    deletion AT>A) and verbatim alleles. A tie goes to the first pair whose ALT is the effect allele.
    """
    roles = comparison.effect_role[query_indices]
    has_other_ref = (roles != AlleleRole.UNKNOWN) & ((roles == AlleleRole.ALT) != comparison.is_alt)
    is_viable = comparison.level > MatchLevel.NONE
    if comparison.is_ref_confirmed or ("ref" in query and index.is_reference_call.any()):
        reversed_indel_pairs = np.flatnonzero(
            has_other_ref & comparison.is_indel & (comparison.level == MatchLevel.FULL)
        )
        is_viable[reversed_indel_pairs] = _has_same_id(
            query, index, query_indices[reversed_indel_pairs], variant_indices[reversed_indel_pairs]
        )
    pairs = np.flatnonzero(is_viable)
    has_multiple_candidates = np.bincount(query_indices[pairs], minlength=len(query))[query_indices[pairs]] > 1
    single_pairs = pairs[~has_multiple_candidates]
    competing_pairs = pairs[has_multiple_candidates]

    rank = comparison.level[competing_pairs].astype(np.int64)
    for criterion in (
        comparison.is_flipped[competing_pairs] == (comparison.strand == "opposite"),
        _has_same_id(query, index, query_indices[competing_pairs], variant_indices[competing_pairs]),
        ~has_other_ref[competing_pairs],
        comparison.is_verbatim[competing_pairs],
    ):
        rank = 2 * rank + criterion
    order = np.lexsort(
        (variant_indices[competing_pairs], ~comparison.is_alt[competing_pairs], -rank, query_indices[competing_pairs])
    )
    competing_pairs = competing_pairs[order]
    rank = rank[order]
    is_first = np.diff(query_indices[competing_pairs], prepend=-1) != 0
    group_indices = np.cumsum(is_first) - 1

    def is_different_from_first(values: np.ndarray) -> np.ndarray:
        return values != values[is_first][group_indices]

    def find_ties(is_different: np.ndarray) -> np.ndarray:
        tied_groups = make_mask(group_indices[is_different & ~is_different_from_first(rank)], int(is_first.sum()))
        return np.concatenate([np.zeros(len(single_pairs), bool), tied_groups])

    has_other_alleles = is_different_from_first(index.ref[variant_indices[competing_pairs]]) | is_different_from_first(
        index.alt[variant_indices[competing_pairs]]
    )
    is_reversed_indel = (
        comparison.is_indel[competing_pairs]
        & is_different_from_first(comparison.is_alt[competing_pairs])
        & comparison.has_mixed_roles
    )
    is_other_indel = is_reversed_indel | (
        has_other_alleles & (comparison.level[competing_pairs] == MatchLevel.INDEL_CODE)
    )
    is_other_locus = is_different_from_first(index.locus_keys[variant_indices[competing_pairs]])
    return (
        np.concatenate([single_pairs, competing_pairs[is_first]]),
        find_ties(is_other_locus),
        find_ties(is_other_indel),
    )
