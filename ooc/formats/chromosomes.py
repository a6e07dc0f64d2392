"""Chromosome names: normalization, classification by inheritance, matching and sorting."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import pandas as pd

_ALIASES = {"23": "X", "24": "Y", "25": "XY", "26": "MT", "M": "MT", "MITO": "MT", "PAR1": "XY", "PAR2": "XY"}
_SEX_AND_ORGANELLES = frozenset(
    {"X", "Y", "XY", "PAR", "PAR1", "PAR2", "Z", "W"}
    | {"M", "MT", "MTDNA", "MITO", "MITOCHONDRIA", "MITOCHONDRION", "MITOCHONDRION_GENOME"}
    | {"PT", "PLTD", "CP", "PLASTID", "CHLOROPLAST"}
)
_UNPLACED_NAMES = frozenset({"", ".", "0", "-9", "NA", "NAN", "U", "UN", "UNK", "UNKNOWN"})
HUMAN_AUTOSOME_COUNT = 22
_MAX_HUMAN_CODE = 26
UNKNOWN_SEX = 0  # this and the next two are the values of a sample table's `sex`
MALE = 1
FEMALE = 2


class ChromosomeType(IntEnum):
    """The pattern of inheritance of a chromosome."""

    AUTOSOME = 0
    PSEUDOAUTOSOMAL = 1
    X = 2
    Z = 3
    HAPLOID = 4  # Y, W and organelles


HEMIZYGOUS_SEX = {ChromosomeType.X: MALE, ChromosomeType.Z: FEMALE}
_TYPES_BY_NAME = {"X": ChromosomeType.X, "Z": ChromosomeType.Z} | dict.fromkeys(
    ["XY", "PAR", "PAR1", "PAR2"], ChromosomeType.PSEUDOAUTOSOMAL
)


def _normalize_name(name: str) -> str:
    """Return `name` in upper case, without a `chr` prefix or leading zeros."""
    return re.sub(r"^(CHR(OM(OSOME)?)?_?(?=.))?(0+(?=\d))?", "", str(name).strip().upper())


def _parse_number(normalized_name: str) -> int:
    return int(normalized_name) if normalized_name.isdecimal() else 0


def canonicalize_chromosomes(names: pd.Series) -> pd.Series:
    """Return `names` in the canonical form used to compare two files. The form does not imply a species.

    The pseudo-autosomal regions, which PLINK 1 calls 25 or XY and plink2 PAR1 and PAR2, all become XY.
    """
    codes, unique_names = pd.factorize(names)
    canonical_names = pd.array([_ALIASES.get(name, name) for name in map(_normalize_name, unique_names)], dtype="str")
    return pd.Series(canonical_names.take(codes, allow_fill=True), index=names.index, name=names.name)


def may_be_human_numbering(names: pd.Series) -> bool:
    """Return whether 23 to 26 in `names` could mean X, Y, XY and MT: one occurs, and no higher number does."""
    max_number = max((_parse_number(_normalize_name(name)) for name in names.unique()), default=0)
    return HUMAN_AUTOSOME_COUNT < max_number <= _MAX_HUMAN_CODE


def parse_chromosome_numbers(names: pd.Series) -> np.ndarray:
    """Return the number of each chromosome in `names`, or 0 where its name is not a number."""
    codes, unique_names = pd.factorize(names, use_na_sentinel=False)
    return np.array([min(_parse_number(_normalize_name(name)), 2**62) for name in unique_names], dtype=np.int64)[codes]


def _classify_name(name: str, autosome_count: int | None) -> ChromosomeType:
    if str(name).upper() == "CHRC":  # the chloroplast of Arabidopsis and rice; C alone may be an autosome
        return ChromosomeType.HAPLOID
    normalized_name = _normalize_name(name)
    if autosome_count is not None and _parse_number(normalized_name) > autosome_count:
        normalized_name = _ALIASES.get(
            str(_parse_number(normalized_name) - autosome_count + HUMAN_AUTOSOME_COUNT), "MT"
        )
    if normalized_name in _SEX_AND_ORGANELLES:
        return _TYPES_BY_NAME.get(normalized_name, ChromosomeType.HAPLOID)
    return ChromosomeType.AUTOSOME


def classify_chromosomes(names: pd.Series, autosome_count: int | None) -> np.ndarray:
    """Return the `ChromosomeType` of each of `names` as int8. Unplaced variants and scaffolds count as autosomal.

    The numbers that follow `autosome_count` stand for X, Y, XY and MT, as in PLINK. With None, all are autosomes.
    """
    codes, unique_names = pd.factorize(names, use_na_sentinel=False)
    return np.array([_classify_name(name, autosome_count) for name in unique_names], dtype=np.int8)[codes]


def is_autosome(names: pd.Series, numbered_sex: bool, autosomes: int | None = None) -> np.ndarray:
    """Return the mask of `names` other than sex chromosomes and organelles.

    Unplaced variants and scaffolds count as autosomal.
    Numbers above `autosomes` are not autosomes. If it is None, `numbered_sex` sets that limit to 22.
    """
    if autosomes is None and numbered_sex:
        autosomes = HUMAN_AUTOSOME_COUNT
    return classify_chromosomes(names, autosomes) == ChromosomeType.AUTOSOME


def is_mapped(variants: pd.DataFrame) -> np.ndarray:
    """Return the mask of `variants` on a named chromosome. A name without any positive `pos` is a placeholder."""
    codes, unique_names = pd.factorize(variants["chrom"], use_na_sentinel=False)
    is_placed = np.array([_normalize_name(name) not in _UNPLACED_NAMES for name in unique_names], dtype=bool)
    has_positions = np.bincount(codes, variants["pos"].to_numpy() > 0, len(unique_names)) > 0
    return (is_placed & has_positions)[codes]


def match_chromosomes(names: pd.Series, patterns: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return the mask of `names` that match any of `patterns`, and the patterns that match none.

    A pattern is a name, or a range of numbers such as 1-22. X and 23, and the like, match each other only if `names`
    lacks the spelling given and has no number above 26.
    """
    codes, unique_names = pd.factorize(names, use_na_sentinel=False)
    normalized_names = pd.Series([_normalize_name(name) for name in unique_names], dtype="str")
    numbers = parse_chromosome_numbers(normalized_names)
    aliases = canonicalize_chromosomes(normalized_names)
    if numbers.max(initial=0) > _MAX_HUMAN_CODE:
        aliases = aliases.mask(numbers > 0, normalized_names)
    is_selected = np.zeros(len(normalized_names), bool)
    unmatched_patterns = []
    for pattern in patterns:
        normalized_pattern = _normalize_name(pattern)
        first, _, last = (_normalize_name(bound) for bound in pattern.partition("-"))
        if normalized_pattern in normalized_names.to_numpy():
            is_match = normalized_names == normalized_pattern
        elif first.isdecimal() and last.isdecimal():
            is_match = normalized_names.str.isdecimal() & (numbers >= int(first)) & (numbers <= int(last))
        else:
            is_match = aliases == _ALIASES.get(normalized_pattern, normalized_pattern)
        is_selected |= is_match.to_numpy()
        if not is_match.any():
            unmatched_patterns.append(pattern)
    return is_selected[codes], unmatched_patterns


def get_chromosome_sort_key(name: str) -> tuple[bool, list[str]]:
    """Return a key that sorts chromosome names in natural order: 1, 2, 10, X."""
    normalized_name = _normalize_name(name)
    tokens = [token.zfill(12) if token.isdecimal() else token for token in re.split(r"(\d+)", normalized_name)]
    return not normalized_name[:1].isdecimal(), tokens


def may_be_haploid(names: pd.Series) -> np.ndarray:
    """Return the mask of `names` that may be haploid in some samples, inferred from the names alone."""
    return ~is_autosome(names, numbered_sex=may_be_human_numbering(names))
