"""Interpret the cells of a text matrix as named alleles, such as AG, A/G or the IUPAC code R."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, MAX_ALLELES, GenotypeFile, check_limit
from ooc.formats.genotypes.genotype_rows import to_dosages
from ooc.formats.genotypes.matrix.cell_scan import CellScan, Token
from ooc.formats.genotypes.matrix.numeric_calls import MISSING_CALLS
from ooc.formats.genotypes.matrix.reader import CallCodes, MatrixLabels
from ooc.formats.genotypes.read_hints import ReadHints
from ooc.kernels.text_cells import MAX_TOKEN_COUNT, count_codes_by_row

type Call = tuple[str, ...]  # its alleles; empty if it is missing

_GAP = "-"  # a deletion at a marker that declares it, and otherwise a missing allele
_HETEROZYGOUS_CODES = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC", "H": "AB", "0": "+-"}
_ALLELE_LETTERS = re.compile(r"[ACGTBID+\-12]{1,12}")
_UNKNOWN_ALLELES = re.compile(r"[ACGTB]*[N0?.X][ACGTBN0?.X]*")
_MAX_COUNTS_PER_READ = 1 << 21


def parse_call(text: str) -> Call | None:
    """Return the alleles of the cell `text`, or None if it is not a call. A single letter is a diploid call."""
    letters = re.sub(r"[/|: _]", "", text.upper())
    letters = _HETEROZYGOUS_CODES.get(letters, letters)
    if _ALLELE_LETTERS.fullmatch(letters):
        return tuple(letters * DIPLOID if len(letters) == 1 else letters)
    return () if text.upper() in MISSING_CALLS or _UNKNOWN_ALLELES.fullmatch(letters) else None


def parse_call_token(token: Token) -> Call:
    """Return the alleles of `token`, or raise InputError."""
    call = parse_call(token.text)
    if call is None or (len(token.text) == 1 and token.text in "12"):
        raise InputError(f"{token.location}: {token.text[:40]!r} is not a call such as AG, A/G or R, nor NN or NA.")
    return call


def _count_alleles(calls: CallCodes, copies: np.ndarray, table_indices: np.ndarray) -> np.ndarray:
    """Count each marker's alleles: (markers, alleles), from `copies` (tables, codes, alleles) of its table."""
    allele_counts = np.empty((calls.marker_count, copies.shape[2]), np.float32)
    step = max(1, min(calls.markers_per_read, _MAX_COUNTS_PER_READ // copies.shape[1]))
    for start in range(0, calls.marker_count, step):
        codes = calls.read_calls(start, min(start + step, calls.marker_count))
        code_counts = np.zeros((len(codes), copies.shape[1]), np.int64)
        count_codes_by_row(codes, code_counts)
        counts_by_table = code_counts.astype(np.float32) @ copies
        allele_counts[start : start + step] = counts_by_table[
            table_indices[start : start + step], np.arange(len(codes))
        ]
    return allele_counts


def _order_alleles(allele_counts: np.ndarray, declared_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each marker's allele indices with REF first, and how many of them it has.

    `declared_indices` (markers, 2) are the REF and ALT that the file declares, or -1. They apply unless the calls have
    other alleles but not both of these, as on the other strand. Otherwise the order is by descending count.
    """
    marker_indices = np.arange(len(allele_counts))[:, None]
    is_observed = np.pad(allele_counts > 0, ((0, 0), (0, 1)))  # index -1 selects the padding
    observed_declared_count = is_observed[marker_indices, declared_indices].sum(axis=1)
    is_consistent = (observed_declared_count == is_observed.sum(axis=1)) | (observed_declared_count == 2)
    priorities = np.pad(allele_counts, ((0, 0), (0, 1)))
    priorities[marker_indices, np.where(is_consistent[:, None], declared_indices, -1)] = [2e30, 1e30]
    priorities = priorities[:, :-1]
    return np.argsort(-priorities, axis=1, kind="stable"), (priorities > 0).sum(axis=1)


def _resolve_ploidy(path: str, calls: Sequence[Call], requested_ploidy: int | None) -> int:
    ploidy = max([DIPLOID, *(len(call) for call in calls if _GAP not in call)])
    if requested_ploidy not in (None, ploidy) and (requested_ploidy, ploidy) != (1, DIPLOID):
        raise InputError(f"{path} has calls of {ploidy} alleles, which contradicts --ploidy {requested_ploidy}.")
    return requested_ploidy or ploidy


def open_allele_matrix(
    scan: CellScan, labels: MatrixLabels, hints: ReadHints, token_calls: Sequence[Call], *, is_paired: bool = False
) -> GenotypeFile:
    """Open `scan`, whose tokens are `token_calls`. With `is_paired`, two consecutive cells are one call.

    Both alleles of each variant are named, so the result is the same whichever of them a file happens to count.
    """
    if scan.code_counts[MAX_TOKEN_COUNT:].any():
        raise InputError(f"{scan.path} mixes decimal numbers with calls of named alleles.")
    calls = CallCodes(scan.code_file, len(token_calls) if is_paired else 0)
    if is_paired:
        check_limit(scan.path, len(token_calls), MAX_ALLELES, "distinct alleles")
        token_calls = [
            (*first, *second) if first and second else () for first, second in itertools.product(token_calls, repeat=2)
        ]
    declared = (
        labels.markers.reindex(columns=["ref", "alt"])
        .astype("str")
        .fillna(".")
        .apply(lambda column: column.str.upper())
    )
    alleles = pd.Index(
        sorted({*itertools.chain(*token_calls), *declared["ref"].unique(), *declared["alt"].unique()} - {"."})
    )
    check_limit(scan.path, len(alleles), MAX_ALLELES, "distinct alleles")
    # Table 0 is for markers at which a gap is missing, and table 1 for those at which it is an allele.
    copies = np.zeros((2, len(token_calls), len(alleles) + 2), np.float32)  # two columns of no allele
    for code, call in enumerate(token_calls):
        for allele in call:
            copies[int(_GAP in call) :, code, alleles.get_loc(allele)] += 1
    has_gap_allele = (declared == _GAP).any(axis=1).to_numpy(np.int64)
    order, allele_counts = _order_alleles(
        _count_alleles(calls, copies, has_gap_allele),
        np.column_stack([alleles.get_indexer(declared[name]) for name in ("ref", "alt")]),
    )
    is_absent = np.arange(order.shape[1]) >= allele_counts[:, None]
    order[is_absent] = len(alleles)
    names = np.array([*alleles, "."], object)
    alts = names[order[:, 1]]
    for marker_index in np.flatnonzero(allele_counts > 2):
        alts[marker_index] = ",".join(names[order[marker_index, 1 : allele_counts[marker_index]]])
    is_variant = ~is_absent[:, 1:]
    is_variant[:, 0] = True
    table_indices = (has_gap_allele[:, None] * copies.shape[2] + order[:, 1:])[is_variant]
    call_lengths = copies.sum(axis=2, keepdims=True)
    fractions = (copies / np.where(call_lengths > 0, call_lengths, np.nan)).transpose(0, 2, 1)
    dosage_tables = to_dosages(2 * fractions.reshape(-1, len(token_calls)), scan.path)
    labels = replace(labels, markers=labels.markers.assign(ref=names[order[:, 0]], alt=alts))
    return labels.build_file(calls, dosage_tables, table_indices, _resolve_ploidy(scan.path, token_calls, hints.ploidy))
