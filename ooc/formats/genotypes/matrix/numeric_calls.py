"""Interpret the cells of a text matrix as numbers of copies."""

import re
from dataclasses import replace

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, GenotypeFile
from ooc.formats.genotypes.genotype_rows import to_dosages
from ooc.formats.genotypes.matrix.cell_scan import CellScan, Token
from ooc.formats.genotypes.matrix.reader import CallCodes, MatrixLabels
from ooc.formats.genotypes.numeric_coding import infer_numeric_coding
from ooc.formats.genotypes.read_hints import ReadHints
from ooc.formats.text.cells import MISSING_MARKERS
from ooc.kernels.text_cells import CODE_COUNT, DECIMAL_MINIMUM, DECIMAL_STEPS_PER_UNIT, MAX_TOKEN_COUNT

MISSING_CALLS = frozenset(
    {*(marker.upper() for marker in MISSING_MARKERS), "?", "??", "-", "--", "N", "NN", "NC", "NOCALL", "FAILED"}
)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GT_CALL = re.compile(r"[01.]([/|][01.])+")  # as in VCF
_MAX_GENOTYPE = 16  # above this, a value that is no code for a missing call is an error in that cell


def parse_cell(text: str) -> float | None:
    """Return the number in the cell `text`, NaN for a missing call, or None if it is neither."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if text.upper() in MISSING_CALLS:
        return np.nan
    if _GT_CALL.fullmatch(text):
        return np.nan if "." in text else text.count("1")
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if abs(value) <= _MAX_GENOTYPE or set(f"{abs(value):g}") == {"9"} else None


def parse_numeric_token(token: Token) -> float:
    """Return the number in `token`, or NaN for a missing call. Raise InputError if it is neither."""
    value = parse_cell(token.text)
    if value is None:
        raise InputError(
            f"{token.location}: {token.text[:40]!r} is not a genotype. Write copies of an allele, or NA for a missing "
            "call, and put any other columns before the genotypes."
        )
    return value


def open_numeric_matrix(
    scan: CellScan, labels: MatrixLabels, hints: ReadHints, recoding: dict[float, float] | None = None
) -> GenotypeFile:
    """Open `scan`, whose cells are numbers. `recoding` replaces those values first."""
    values = DECIMAL_MINIMUM + (np.arange(CODE_COUNT) - MAX_TOKEN_COUNT) / DECIMAL_STEPS_PER_UNIT
    values[:MAX_TOKEN_COUNT] = np.nan
    values[: len(scan.tokens)] = [parse_numeric_token(token) for token in scan.tokens]
    if recoding:
        values = np.select([values == old for old in recoding], list(recoding.values()), values)
    call_lengths = [len(token.text) // 2 + 1 for token in scan.tokens if _GT_CALL.fullmatch(token.text)]
    if hints.ploidy is None and max(call_lengths, default=0) > DIPLOID:
        hints = replace(hints, ploidy=max(call_lengths))
    is_present = (scan.code_counts > 0) & ~np.isnan(values)
    coding = infer_numeric_coding(scan.path, values[is_present], scan.code_counts[is_present], hints)
    if "alt" in labels.markers and (is_multiallelic := labels.markers["alt"].str.contains(",")).any():
        marker_id = labels.markers["id"][is_multiallelic].iloc[0]
        raise InputError(f"{scan.path}: {marker_id} has several ALT alleles. Give a row of counts to each.")
    dosage_tables = to_dosages(coding.convert_values(values)[None], scan.path)
    return labels.build_file(
        CallCodes(scan.code_file), dosage_tables, np.zeros(len(labels.markers), np.int64), coding.ploidy
    )
