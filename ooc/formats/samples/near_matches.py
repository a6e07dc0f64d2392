"""Sample IDs that nearly match a genotyped sample, as after a spreadsheet or another tool rewrote them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ooc.formats.text.cells import MISSING_MARKERS, match_pattern

MISSING_FIDS = ("0", *MISSING_MARKERS)
_SCIENTIFIC_PATTERN = r"^\d([.,]\d+)?[eE]\+?\d\d?$"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class NearMatch(NamedTuple):
    """The first of `row_count` rows that differ from a sample by `cause`, and that sample."""

    row_index: int
    sample_index: int
    row_count: int
    cause: str


def _expand_decimals(ids: pa.Array) -> pa.Array:
    """Write numbers as plain integers. R writes 100000 as 1e+05, pandas 12 as 12.0, and a spreadsheet 1234 as 1,234."""
    ids = pc.replace_substring_regex(ids, r"^(\d+|[1-9]\d{0,2}(?:,\d{3})+)[.,](?:0{1,2}|0{4,})$", r"\1")
    is_grouped = match_pattern(ids, r"^[1-9]\d{0,2}([,.' ]\d{3})+$")
    ids = pc.if_else(is_grouped, pc.replace_substring_regex(ids, r"\D", ""), ids)
    is_scientific = match_pattern(ids, _SCIENTIFIC_PATTERN)
    integers = [f"{float(cell.replace(',', '.')):.0f}" for cell in ids.filter(is_scientific).to_pylist()]
    return pc.replace_with_mask(ids, pa.array(is_scientific), pa.array(integers, ids.type))


def _strip_leading_zeros(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, r"(^|\D)0+(\d)", r"\1\2")


def _strip_punctuation(ids: pa.Array) -> pa.Array:
    """Keep letters and digits, and one separator between two numbers, since 1_12 and 11_2 are different IDs."""
    ids = pc.replace_substring_regex(
        pc.utf8_normalize(ids, "NFKC"), r"[[:punct:]\s\x{2000}-\x{206f}\x{2212}\x{feff}]+", "_"
    )
    ids = pc.replace_substring_regex(ids, r"(^|\D)_", r"\1")
    return pc.replace_substring_regex(ids, r"_(\D|$)", r"\1")


def _strip_r_prefix(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, r"^x0*(\d)", r"\1")


def _remove_spaces(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, r"[\s\x{a0}\x{ad}\x{2000}-\x{200f}\x{202a}-\x{202f}\x{feff}]+", "")


# Each is applied on top of those before it, so that an ID with several differences is found too.
_NORMALIZATIONS: tuple[tuple[Callable[[pa.Array], pa.Array], str], ...] = (
    (pc.utf8_lower, "their letter case differs"),
    (_expand_decimals, "they were written as decimal numbers; save the IDs as text"),
    (_strip_leading_zeros, "their leading zeros differ, as after a spreadsheet read IDs as numbers"),
    (_strip_punctuation, "their spaces or punctuation differ"),
    (_strip_r_prefix, "one has the prefix X, which R adds to numeric names"),
)


def _normalize_ids(ids: pa.Array) -> pa.Array:
    for normalize, _ in _NORMALIZATIONS:
        ids = normalize(ids)
    return ids


def _join_ids(fids: pa.Array, iids: pa.Array, separator: str = "_") -> pa.Array:
    return pc.binary_join_element_wise(fids, iids, separator)


def _strip_fid_prefix(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, r"^[^_]*_", "")


def _is_fid_absent(fids: pa.Array) -> np.ndarray:
    return pc.is_in(fids, pa.array(MISSING_FIDS)).to_numpy(zero_copy_only=False)


def _are_mostly_unique(ids: pa.Array) -> bool:
    return 4 * len(pc.unique(ids)) >= 3 * len(ids)


def _generate_keys(
    row_fids: pa.Array, row_iids: pa.Array, sample_fids: pa.Array, sample_iids: pa.Array, is_candidate: np.ndarray
) -> Iterator[tuple[pa.Array, pa.Array, str]]:
    """Yield the rows' keys, the candidates' keys, and the difference that equal keys imply. Null matches nothing."""
    lacks_fid = _is_fid_absent(row_fids)
    samples_have_fids = not _is_fid_absent(sample_fids).all()
    are_iids_unique = _are_mostly_unique(sample_iids)
    has_underscores = 2 * match_pattern(sample_iids, "_").sum() > len(sample_iids)
    are_suffixes_unique = has_underscores and _are_mostly_unique(_strip_fid_prefix(sample_iids))
    sample_fids = sample_fids.filter(is_candidate)
    sample_iids = sample_iids.filter(is_candidate)
    # Where IIDs only number the members of each family, the same IID in another family is another sample.
    is_iid_sufficient = lacks_fid | pc.equal(row_fids, row_iids).to_numpy(zero_copy_only=False)
    row_keys = row_iids if are_iids_unique else pc.if_else(is_iid_sufficient, row_iids, None)
    sample_keys = sample_iids
    yield row_keys, sample_keys, "their FID differs; correct it, or remove the FID column to join on IID"
    yield _remove_spaces(row_keys), _remove_spaces(sample_keys), "their spaces differ"
    for normalize, cause in _NORMALIZATIONS:
        row_keys = normalize(row_keys)
        sample_keys = normalize(sample_keys)
        yield row_keys, sample_keys, cause

    row_pairs = pc.if_else(lacks_fid, None, _normalize_ids(_join_ids(row_fids, row_iids)))
    concatenation_cause = "one side has FID and IID joined into one ID, as in FID_IID"
    yield row_pairs, sample_keys, concatenation_cause
    if samples_have_fids:
        sample_pairs = _normalize_ids(_join_ids(sample_fids, sample_iids))
        yield row_keys, sample_pairs, concatenation_cause
        yield (
            _join_ids(_normalize_ids(row_fids), _normalize_ids(row_iids), "\t"),
            _join_ids(_normalize_ids(sample_fids), _normalize_ids(sample_iids), "\t"),
            "their FID or IID is spelled differently",
        )
        # Integers are excluded, since numeric FIDs and IIDs often overlap.
        is_family_only = (lacks_fid | ~match_pattern(row_iids, ".")) & match_pattern(
            _join_ids(row_fids, row_iids, ""), r"\D"
        )
        family_keys = pc.if_else(is_family_only, _join_ids(row_fids, row_iids, ""), None)
        yield family_keys, sample_fids, "they give only an FID; list each member of the family by its IID"
        is_distinct = pc.not_equal(row_fids, row_iids)
        swapped_pairs = pc.if_else(is_distinct, _join_ids(row_iids, row_fids), None)
        if are_iids_unique:
            yield swapped_pairs, _join_ids(sample_fids, sample_iids), "their FID and IID are swapped"
    elif are_suffixes_unique:
        yield row_keys, _normalize_ids(_strip_fid_prefix(sample_iids)), concatenation_cause
    if are_iids_unique and not has_underscores:
        yield _normalize_ids(_strip_fid_prefix(row_iids)), sample_keys, concatenation_cause
    replicate_cause = "the genotypes add a suffix to that ID, as for replicates named IID_SID"
    for pattern in (r"^([^_]+)_.*", r"^(.+)_[^_]*$"):  # either part may itself contain underscores
        base_ids = pc.if_else(
            match_pattern(sample_iids, pattern), pc.replace_substring_regex(sample_iids, pattern, r"\1"), None
        )
        yield row_iids, base_ids, replicate_cause
    yield from _generate_lossy_keys(row_iids, sample_iids)


def _generate_lossy_keys(row_iids: pa.Array, sample_iids: pa.Array) -> Iterator[tuple[pa.Array, pa.Array, str]]:
    """Yield keys as `_generate_keys` does, for IDs that a spreadsheet has rounded or turned into dates."""
    rounded_ids = row_iids.filter(match_pattern(row_iids, _SCIENTIFIC_PATTERN)).to_pylist()
    decimal_counts = [max(len(cell.lower().partition("e")[0]) - 2, 0) for cell in rounded_ids]
    if match_pattern(row_iids, r"^\d{15}0+$").any():  # a spreadsheet keeps 15 significant digits
        yield (
            pc.if_else(match_pattern(row_iids, r"^\d{15}0+$"), pc.utf8_slice_codeunits(row_iids, 0, 15), None),
            pc.utf8_slice_codeunits(sample_iids, 0, 15),
            "a spreadsheet kept only 15 digits; save the IDs as text",
        )
    if decimal_counts and (decimal_count := min(max(decimal_counts), 14)):

        def round_ids(ids: pa.Array, pattern: str) -> pa.Array:
            cells = pc.if_else(match_pattern(ids, pattern), pc.replace_substring(ids, ",", "."), None).to_pylist()
            return pa.array([cell and f"{float(cell):.{decimal_count}e}" for cell in cells], pa.string())

        cause = "a spreadsheet rounded them to scientific notation; save the IDs as text"
        yield round_ids(row_iids, _SCIENTIFIC_PATTERN), round_ids(sample_iids, r"^\d+([eE]\d+)?$"), cause
    if (is_date := match_pattern(row_iids, rf"(?i)^(\d\d?-({'|'.join(_MONTHS)})|({'|'.join(_MONTHS)})-\d\d)$")).any():
        cause = "a spreadsheet turned them into dates; save the IDs as text"
        yield pc.if_else(is_date, _convert_to_date_keys(row_iids), None), _convert_to_date_keys(sample_iids), cause


def _convert_to_date_keys(ids: pa.Array) -> pa.Array:
    """Return keys that are equal for 12-Mar, MAR12, 3-12 and 12/3."""
    ids = pc.utf8_lower(ids)
    for number, month in enumerate(_MONTHS, 1):
        ids = pc.replace_substring_regex(ids, f"{month}[a-z]*", f"-{number}-")
    date_fields = pc.split_pattern_regex(_strip_leading_zeros(ids), "[-/]+").to_pylist()
    return pa.array([" ".join(sorted(filter(None, numbers))) for numbers in date_fields], pa.string())


def find_near_match(
    row_fids: pa.Array, row_iids: pa.Array, sample_fids: pa.Array, sample_iids: pa.Array, is_candidate: np.ndarray
) -> NearMatch | None:
    """Return the closest kind of near match between unmatched rows and the samples in the mask `is_candidate`."""
    candidate_indices = np.flatnonzero(is_candidate)
    for row_keys, sample_keys, cause in _generate_keys(row_fids, row_iids, sample_fids, sample_iids, is_candidate):
        indices = pc.index_in(row_keys, sample_keys, skip_nulls=True).fill_null(-1).to_numpy()
        is_match = (indices >= 0) & match_pattern(row_keys, ".")
        if is_match.any():
            row_index = int(is_match.argmax())
            return NearMatch(row_index, int(candidate_indices[indices[row_index]]), int(is_match.sum()), cause)
    return None
