"""Decide whether the rows of a genotype matrix are markers or samples."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.matrix.allele_calls import parse_call
from ooc.formats.genotypes.matrix.headings import MAP_ROLES, PEDIGREE_ROLES
from ooc.formats.genotypes.matrix.numeric_calls import parse_cell
from ooc.formats.genotypes.matrix.preview import MatrixPreview
from ooc.formats.genotypes.read_hints import ExpectedIds, ReadHints
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MARKER_ID = re.compile(
    r"rs\d|ss\d{4}|.*(snp|marker|locus|variant)|(mk|mrk|m)[_.-]?\d+$|ax[-.]\d|[wtr]pt[-.]|chr|.*\d[_:]\d{5,}",
    re.IGNORECASE,
)
_SAMPLE_ID = re.compile(
    r"(sample|ind|indiv|line|animal|id|gid|taxa|geno|genotype|acc|clone|ril|dh)[_. -]?\d", re.IGNORECASE
)
_MAX_SAMPLED_ID_COUNT = 2000
_MIN_AXIS_LENGTH = 5  # for evidence from the genotypes
_MIN_VARIANCE_RATIO = 4  # of the means of markers to the means of samples
_MIN_MEAN_VARIANCE_FRACTION = 0.03  # of the total variance
_MIN_FRACTION_DIFFERENCE = 0.3
_MIN_PANEL_MARKER_COUNT = 100
# An ID from another input outweighs all other evidence. A heading outweighs any one other kind, but not two: some
# programs label the header row where others label the first column.
_EXPECTED_ID_WEIGHT, _HEADING_WEIGHT, _ID_PATTERN_WEIGHT, _GENOTYPE_WEIGHT = 10, 3, 2, 2

# Each `_vote` function returns 1 for markers in rows, -1 for samples in rows, and 0 without evidence.


def _compare_fractions(difference: float) -> int:
    return int(np.sign(difference)) if abs(difference) > _MIN_FRACTION_DIFFERENCE else 0


def _vote_by_patterns(row_ids: Sequence[str], column_ids: Sequence[str]) -> int:
    def score_as_markers(ids: Sequence[str]) -> float:
        scores = [bool(_MARKER_ID.match(name)) - bool(_SAMPLE_ID.match(name)) for name in ids[:_MAX_SAMPLED_ID_COUNT]]
        return sum(scores) / max(len(scores), 1)

    return _compare_fractions(score_as_markers(row_ids) - score_as_markers(column_ids))


def _vote_by_expected_ids(row_ids: Collection[str], column_ids: Collection[str], expected: ExpectedIds) -> int:
    def score_as_markers(ids: Collection[str]) -> float:
        id_set = set(ids)
        marker_fraction, sample_fraction = (
            len(id_set.intersection(known_ids)) / max(1, min(len(id_set), len(known_ids)))
            for known_ids in (expected.variants, expected.samples)
        )
        return marker_fraction - sample_fraction

    if all(map(str.isdecimal, [*row_ids, *column_ids])):
        return 0  # numbers on both axes match by chance
    return _compare_fractions(score_as_markers(row_ids) - score_as_markers(column_ids))


def _vote_by_alleles(cells: list[list[str]]) -> int:
    """Vote for the axis along which calls have at most two alleles, as those of a marker do."""

    def compute_biallelic_fraction(lines: Sequence[Sequence[str]]) -> float:
        allele_sets = ({allele for cell in set(line) for allele in parse_call(cell) or ()} - {"-"} for line in lines)
        return sum(len(alleles) <= 2 for alleles in allele_sets) / len(lines)

    return _compare_fractions(
        compute_biallelic_fraction(cells) - compute_biallelic_fraction([*zip(*cells, strict=True)])
    )


def _count_first_allele(cell: str) -> float | None:
    """Return the fraction of the call `cell` that is the allele A or 1, or None if it is missing."""
    call = [allele for allele in parse_call(cell) or () if allele != "-"]
    return sum(allele in "A1" for allele in call) / len(call) if call else None


def _vote_by_means(cells: list[list[str]], parse_value: Callable[[str], float | None]) -> int:
    """Vote for the axis whose means vary more: markers differ in frequency, while samples have similar means."""
    parse = cache(parse_value)
    values = np.array([[parse(cell) for cell in row] for row in cells], float)
    is_called = np.abs(values) < 5  # excludes NaN and the usual codes for missing calls
    if not is_called.any():
        return 0
    deviations = np.where(is_called, values - values[is_called].mean(), 0)
    total_variance = deviations.var()
    # Subtract the variance that each mean has by sampling alone.
    row_variance, column_variance = (
        max(0, deviations.mean(axis=axis).var() - total_variance / deviations.shape[axis]) for axis in (1, 0)
    )
    smaller, larger = sorted([row_variance, column_variance])
    if larger <= max(_MIN_VARIANCE_RATIO * smaller, _MIN_MEAN_VARIANCE_FRACTION * total_variance):
        return 0
    return 1 if row_variance > column_variance else -1


def _vote_by_genotypes(preview: MatrixPreview) -> int:
    cells = preview.sampled_cells
    if min(len(cells), preview.cell_count) >= _MIN_AXIS_LENGTH:
        if preview.has_numbers:
            return _vote_by_means(cells, parse_cell)
        return _vote_by_alleles(cells) or _vote_by_means(cells, _count_first_allele)
    # A few candidates on a whole panel are more common than a whole cohort at a few markers.
    return (len(cells) >= _MIN_PANEL_MARKER_COUNT) - (preview.cell_count >= _MIN_PANEL_MARKER_COUNT)


def has_marker_rows(path: str, preview: MatrixPreview, hints: ReadHints) -> bool:
    """Return whether the rows of `preview` are markers. Raise InputError if the evidence does not decide."""
    roles = set(preview.label_roles)
    if preview.header and preview.header[0].lower() == "<marker>":  # TASSEL's label of the header row
        return False
    if roles & MAP_ROLES or (
        preview.header
        and {"AlleleID", "CloneID"} & set(preview.header[: preview.label_count])
        and preview.label_count > 2
    ):
        return True
    if roles & PEDIGREE_ROLES:
        return False
    row_ids = preview.get_column(preview.label_count - 1) if preview.label_count else []
    column_ids = preview.header[preview.label_count :] if preview.header else []
    votes = (
        _EXPECTED_ID_WEIGHT * _vote_by_expected_ids(row_ids, column_ids, hints.get_expected_ids())
        + _HEADING_WEIGHT * (("marker" in roles) - ("sample" in roles))
        + _ID_PATTERN_WEIGHT * _vote_by_patterns(row_ids, column_ids)
        + _GENOTYPE_WEIGHT * _vote_by_genotypes(preview)
    )
    if not votes and row_ids and not column_ids:
        votes = -1  # without a header, only the rows have IDs, which samples need
    if not votes:
        raise InputError(
            f"{path}: the orientation is ambiguous: neither the IDs nor the genotypes show whether its rows are "
            "samples or markers. Start each row with an ID, and give that column the heading 'sample' or 'marker'."
        )
    logger.info("%s: reading its rows as %s", path, "markers" if votes > 0 else "samples")
    return votes > 0
