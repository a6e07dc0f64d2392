"""Validate the FORMAT and sample columns of VCF text, and normalize them for htslib."""

import re

import numpy as np

from ooc.errors import InputError
from ooc.kernels.encoding.vcf_records import count_columns

_LEADING_PHASE = re.compile(rb"\t[/|]")
_EMPTY_VALUE = re.compile(rb"(?<=[:,])(?=[:,\t]|\Z)")


def normalize_cells(source_location: str, cells: bytes, sample_count: int) -> bytes:
    """Return `cells`, a record's columns from FORMAT on, in a form that htslib parses correctly.

    htslib rejects the leading phase indicator of VCF 4.4 (`|0|1`), and reads an empty Float as 0, not as missing.
    """
    column_count, irregular_count = count_columns(np.frombuffer(cells, np.uint8))
    if column_count != sample_count + 1:
        raise InputError(f"{source_location}: the number of columns is not the header's; it may be cut short.")
    keys = cells[: cells.index(b"\t")].split(b":")
    # htslib would abort the process on such a record.
    if b"GT" in keys[1:] and any(cell.count(b":") != len(keys) - 1 for cell in cells.split(b"\t")):
        raise InputError(f"{source_location}: GT is not first in FORMAT, and some samples omit fields.")
    if irregular_count:
        return _EMPTY_VALUE.sub(b".", _LEADING_PHASE.sub(b"\t", cells))
    return cells


def _count_gt_alleles(cell: bytes) -> int:
    return len(re.findall(rb"[^/|]+", cell.partition(b":")[0]))


def is_last_cell_truncated(last_line: bytes, previous_line: bytes | None) -> bool:
    """Return whether the file's `last_line` ends inside its last cell, although what remains would parse.

    That is so if it has no newline, and the cell ends in a delimiter, has fewer fields than every other one, or has
    fewer GT alleles than the same sample has in `previous_line` on the same chromosome.
    """
    if last_line.endswith(b"\n"):
        return False
    chrom, *_, cells = last_line.split(b"\t", 8)
    *other_cells, last_cell = cells.rstrip(b"\t\r").split(b"\t")
    if last_cell.endswith((b":", b",")):
        return True
    if last_cell.strip(b"./|") and all(last_cell.count(b":") < cell.count(b":") for cell in other_cells):
        return True
    if previous_line is None or not previous_line.startswith(chrom + b"\t") or not cells.startswith(b"GT"):
        return False
    previous_cell = previous_line.rstrip().rpartition(b"\t")[2]
    return b":" not in last_cell and _count_gt_alleles(last_cell) < _count_gt_alleles(previous_cell)
