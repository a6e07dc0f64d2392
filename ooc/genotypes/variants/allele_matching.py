"""Compare the alleles of query variants with those of candidate rows of a cohort."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ooc.genotypes.variants.index import UNKNOWN_ALLELE, VariantIndex, complement_alleles, is_base, is_sequence

Strand = Literal["same", "opposite", "mixed", "unknown"]

# Among many SNPs a few disagree on strand or REF by chance, at sites with a third allele.
_MAX_OUTLIER_FRACTION = 0.005
_MAX_REF_DISAGREEMENT_FRACTION = 0.05  # above it, a declared REF is provisional
_MIN_SNPS_TO_CONFIRM_REF = 20
_MIN_SNPS_TO_INFER_REF = 30
_INSERTION_CODE = re.compile(r"I\d*|INS")
_DELETION_CODE = re.compile(r"D\d*|DEL")


class MatchLevel(IntEnum):
    """How closely the alleles of a cohort row match those of a query. Higher is better."""

    REFERENCE_UNKNOWN = -1  # a reference call at an indel, where the query does not specify which allele is REF
    NONE = 0
    WILDCARD = 1  # the row lacks an allele, which may be the query's
    TWO_ALTS = 2  # both query alleles are ALTs of the row's site
    INDEL_CODE = 3  # one side specifies only which allele is longer
    FULL = 4


class AlleleRole(IntEnum):
    """Whether a query's effect allele is the reference genome's."""

    UNKNOWN = -1
    ALT = 0
    REF = 1


class IndelComparison(NamedTuple):
    level: MatchLevel
    is_alt: bool  # the effect allele is the row's ALT
    is_other_variant: bool = False  # the row is a reference call whose REF has another length than the query's


@dataclass(frozen=True)
class AlleleComparison:
    """The outcome for each (query, cohort row) pair."""

    level: np.ndarray  # MatchLevel
    is_alt: np.ndarray  # the effect allele is the row's ALT
    is_flipped: np.ndarray
    is_palindromic: np.ndarray  # matches on both strands, and counts another allele on each
    is_indel: np.ndarray
    is_verbatim: np.ndarray  # matches without trimming or decoding
    is_other_variant: np.ndarray  # see IndelComparison; the site's other ALTs then do not reduce the copies of REF
    strand: Strand  # this and the following fields describe the whole query, not one pair
    effect_role: np.ndarray  # AlleleRole, for each query row
    is_ref_confirmed: bool  # both sides name the reference genome's allele as REF
    has_mixed_roles: bool  # the effect alleles of SNPs are REF in some rows and ALT in others


def make_mask(indices: np.ndarray, size: int) -> np.ndarray:
    """Return a Boolean array of length `size` that is true at `indices`."""
    mask = np.zeros(size, bool)
    mask[indices] = True
    return mask


def trim_suffix(first: str, second: str) -> tuple[str, str]:
    """Remove the trailing bases that two alleles share, leaving each at least one."""
    count = 0
    while count + 1 < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return first[: len(first) - count], second[: len(second) - count]


def _decode_length_order(first: str, second: str) -> int:
    """Return 1 if codes such as I, D, R and - make `first` the longer allele, -1 the shorter, and 0 without codes."""

    def get_sign(allele: str) -> int:
        if _INSERTION_CODE.fullmatch(allele):
            return 1
        return -1 if allele == "-" or _DELETION_CODE.fullmatch(allele) else 0

    return int(np.sign(get_sign(first) - get_sign(second)))


def _compare_coded_indel(effect: str, other: str, ref: str, alt: str) -> IndelComparison | None:
    """Compare an indel that one side or both give as codes."""
    length_orders = []
    for first, second, counterpart in ((effect, other, (ref, alt)), (alt, ref, (effect, other))):
        if "-" in (first, second) and all(map(is_sequence, counterpart)):
            shorter, longer = sorted(counterpart, key=len)
            if longer != shorter + (first + second).strip("-"):
                return None
        has_sequences = is_sequence(first) and is_sequence(second)
        length_orders.append(
            int(np.sign(len(first) - len(second))) if has_sequences else _decode_length_order(first, second)
        )
    return IndelComparison(MatchLevel.INDEL_CODE, length_orders[0] == length_orders[1]) if all(length_orders) else None


def _compare_reference_call(effect: str, other: str, ref: str, role: int, is_gvcf_row: bool) -> IndelComparison | None:
    """Compare a query with a cohort row that has the allele `ref` and no known ALT."""
    if not all(map(is_sequence, (effect, other, ref))):
        return None
    if len(effect) == len(other) == 1 and is_gvcf_row:
        return IndelComparison(MatchLevel.WILDCARD, effect != ref[0], True) if ref[0] in (effect, other) else None
    if role == AlleleRole.UNKNOWN:
        # A block's REF is one base, which is the first of both alleles of an indel.
        is_ambiguous = is_gvcf_row and len(ref) == 1 and effect[0] == other[0] == ref
        return IndelComparison(MatchLevel.REFERENCE_UNKNOWN, False) if is_ambiguous else None
    query_ref = effect if role == AlleleRole.REF else other
    if query_ref != ref and (query_ref.startswith(ref) or ref.startswith(query_ref)):
        return IndelComparison(MatchLevel.WILDCARD, role == AlleleRole.ALT, True)
    return None


def _compare_indel(effect: str, other: str, ref: str, alt: str, role: int, is_gvcf_row: bool) -> IndelComparison | None:
    """Compare alleles that do not match verbatim. Return None to keep the result of the verbatim comparison."""
    if alt == ".":
        return _compare_reference_call(effect, other, ref, role, is_gvcf_row)
    if not all(map(is_sequence, (effect, other, ref, alt))):
        return _compare_coded_indel(effect, other, ref, alt)
    query = trim_suffix(effect, other)
    row = trim_suffix(alt, ref)
    return IndelComparison(MatchLevel.FULL, query == row) if query in (row, row[::-1]) else None


def _compare_verbatim(
    index: VariantIndex, variant_indices: np.ndarray, effect: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compare the allele codes `effect` and `other` with the rows `variant_indices` of `index`, element by element.

    Return each pair's `MatchLevel`, and whether the effect allele is then the cohort's ALT.
    """
    ref = index.ref[variant_indices]
    alt = index.alt[variant_indices]
    alt[alt == ref] = UNKNOWN_ALLELE
    is_alt = effect == alt
    is_ref = effect == ref
    is_ref_unknown = ref == UNKNOWN_ALLELE
    is_alt_unknown = alt == UNKNOWN_ALLELE
    is_other_unknown = other == UNKNOWN_ALLELE
    matches_as_alt = (is_alt | (is_alt_unknown & ~is_ref)) & (is_other_unknown | (other == ref) | is_ref_unknown)
    matches_as_ref = (is_ref | (is_ref_unknown & ~is_alt)) & (is_other_unknown | (other == alt) | is_alt_unknown)
    level = np.where(is_ref_unknown | is_alt_unknown, np.int8(MatchLevel.WILDCARD), np.int8(MatchLevel.FULL)) * (
        matches_as_alt | matches_as_ref
    )
    alt_only_pairs = np.flatnonzero(is_alt & ~matches_as_alt)
    input_indices, other_alt_indices = index.find_other_alts(variant_indices[alt_only_pairs])
    has_other_allele = index.alt[other_alt_indices] == other[alt_only_pairs[input_indices]]
    level[alt_only_pairs[input_indices[has_other_allele]]] = MatchLevel.TWO_ALTS
    # Without an effect allele, a query matches only a row with no ALT either, as from an array without alleles.
    is_allowed = (effect != UNKNOWN_ALLELE) | (is_alt_unknown & (other == ref) & (is_ref_unknown | ~is_other_unknown))
    return level * is_allowed, matches_as_alt | is_alt


def _infer_strand(same_count: int, opposite_count: int) -> Strand:
    if not same_count + opposite_count:
        return "unknown"
    if min(same_count, opposite_count) > _MAX_OUTLIER_FRACTION * (same_count + opposite_count):
        return "mixed"
    return "same" if same_count > opposite_count else "opposite"


def _get_declared_roles(query: pd.DataFrame) -> np.ndarray:
    """Return the int8 `AlleleRole` of each row of `query`, from its optional column ref."""
    if "ref" not in query:
        return np.full(len(query), AlleleRole.UNKNOWN, np.int8)
    return np.where(query["ref"] == ".", AlleleRole.UNKNOWN, query["ref"] == query["effect"]).astype(np.int8)


def _resolve_roles(query: pd.DataFrame, snp_rows: np.ndarray, snp_is_ref: np.ndarray) -> tuple[np.ndarray, bool, bool]:
    """Return the `AlleleRole` of each query row, whether the declared REF is confirmed, and whether roles are mixed.

    The evidence is the matched SNPs `snp_rows`, whose effect allele is the cohort's REF where `snp_is_ref`. A declared
    REF that they contradict is dropped. If all have one role, rows without a declared REF have it too.
    """
    roles = _get_declared_roles(query)
    is_declared = roles[snp_rows] != AlleleRole.UNKNOWN
    declared_count = int(is_declared.sum())
    disagreement_count = int((is_declared & (roles[snp_rows] != snp_is_ref)).sum())
    if disagreement_count > _MAX_REF_DISAGREEMENT_FRACTION * declared_count:
        roles[:] = AlleleRole.UNKNOWN
    is_confirmed = (
        declared_count >= _MIN_SNPS_TO_CONFIRM_REF and disagreement_count <= _MAX_OUTLIER_FRACTION * declared_count
    )
    if len(snp_rows) < _MIN_SNPS_TO_INFER_REF:
        return roles, is_confirmed, False
    ref_fraction = snp_is_ref.mean()
    is_mixed = bool(_MAX_OUTLIER_FRACTION < ref_fraction < 1 - _MAX_OUTLIER_FRACTION)
    if not is_mixed:
        roles[roles == AlleleRole.UNKNOWN] = round(ref_fraction)
    return roles, is_confirmed, is_mixed


def compare_alleles(
    query: pd.DataFrame, index: VariantIndex, query_indices: np.ndarray, variant_indices: np.ndarray
) -> AlleleComparison:
    """Compare row query_indices[k] of `query` with variant variant_indices[k] of `index`, for each k.

    `query` has the columns effect, other and optionally ref.
    """
    effect_codes, other_codes, alleles = index.encode_alleles(query["effect"], query["other"])
    effect = effect_codes[query_indices]
    other = other_codes[query_indices]
    other[other == effect] = UNKNOWN_ALLELE
    is_other_unknown = other == UNKNOWN_ALLELE
    is_snp = is_base(effect) & (is_other_unknown | is_base(other))
    direct_level, direct_is_alt = _compare_verbatim(index, variant_indices, effect, other)
    flipped_level, flipped_is_alt = _compare_verbatim(
        index, variant_indices, complement_alleles(effect), complement_alleles(other)
    )
    flipped_level *= is_snp

    has_direct_match = make_mask(query_indices[(direct_level > 0) & is_snp], len(query))
    has_flipped_match = make_mask(query_indices[flipped_level > 0], len(query))
    strand = _infer_strand(
        int((has_direct_match & ~has_flipped_match).sum()), int((has_flipped_match & ~has_direct_match).sum())
    )
    if strand in ("same", "unknown"):
        flipped_level *= ~is_other_unknown  # one allele alone is no evidence of a flip
    is_flipped = (flipped_level >= direct_level if strand == "opposite" else flipped_level > direct_level) & (
        flipped_level > 0
    )
    level = np.where(is_flipped, flipped_level, direct_level)
    is_alt = np.where(is_flipped, flipped_is_alt, direct_is_alt)
    if "frequency" in query and not (effect_codes.any() or other_codes.any()) and query["frequency"].notna().all():
        level[:] = MatchLevel.WILDCARD  # a model of a matrix without alleles, whose frequencies can confirm ALT
        is_alt[:] = True
    counts_other_allele = (direct_is_alt != flipped_is_alt) | (other == complement_alleles(effect))
    is_palindromic = (direct_level > 0) & (flipped_level > 0) & counts_other_allele

    ref = index.ref[variant_indices]
    alt = index.alt[variant_indices]
    is_indel = ~is_snp | ~(is_base(ref) | (ref == UNKNOWN_ALLELE)) | ~(is_base(alt) | (alt == UNKNOWN_ALLELE))
    is_evidence = ~is_indel & (level > 0) & (level != MatchLevel.TWO_ALTS) & (ref != UNKNOWN_ALLELE) & ~is_palindromic
    is_evidence &= (level == MatchLevel.FULL) | ~make_mask(query_indices[level == MatchLevel.FULL], len(query))[
        query_indices
    ]
    roles, is_ref_confirmed, has_mixed_roles = _resolve_roles(query, query_indices[is_evidence], ~is_alt[is_evidence])

    is_verbatim = np.ones(len(query_indices), bool)
    is_other_variant = np.zeros(len(query_indices), bool)
    if len(indel_pairs := np.flatnonzero(is_indel & (level < MatchLevel.FULL))):
        columns = [codes[indel_pairs] for codes in (effect, other, ref, alt)]
        columns += [roles[query_indices[indel_pairs]], index.is_reference_call[variant_indices[indel_pairs]]]
        unique_keys, inverse = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
        allele_strings = alleles.tolist()
        results = [
            _compare_indel(*(allele_strings[code] for code in key[:4]), *key[4:]) for key in unique_keys.tolist()
        ]
        is_changed = np.array([result is not None for result in results])[inverse]
        unique_outcomes = np.array([result or IndelComparison(MatchLevel.NONE, False) for result in results], np.int8)
        outcomes = unique_outcomes[inverse[is_changed]]
        changed_pairs = indel_pairs[is_changed]
        level[changed_pairs], is_alt[changed_pairs], is_other_variant[changed_pairs] = outcomes.T
        is_verbatim[changed_pairs] = False
        is_flipped[changed_pairs] = False
    return AlleleComparison(
        level=level,
        is_alt=is_alt,
        is_flipped=is_flipped,
        is_palindromic=is_palindromic,
        is_indel=is_indel,
        is_verbatim=is_verbatim,
        is_other_variant=is_other_variant,
        strand=strand,
        effect_role=roles,
        is_ref_confirmed=is_ref_confirmed,
        has_mixed_roles=has_mixed_roles,
    )
