"""Read BLUPF90's SNP file: an ID, spaces, and then all of the sample's genotypes without delimiters."""

import re

import pandas as pd

from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.formats.genotypes.matrix.cell_scan import CellScan, MatrixLayout, StreamOpener
from ooc.formats.genotypes.matrix.labels import number_markers
from ooc.formats.genotypes.matrix.numeric_calls import open_numeric_matrix, parse_numeric_token
from ooc.formats.genotypes.matrix.reader import MatrixLabels
from ooc.formats.genotypes.metadata import build_sample_table
from ooc.formats.genotypes.read_hints import ReadHints

_PATTERNS_BY_CELL_WIDTH = {1: re.compile(r"[0-9]{4,}"), 4: re.compile(r"(?:\d\.\d\d){2,}")}


def detect_layout(lines_by_number: dict[int, str]) -> MatrixLayout | None:
    """Return the layout if the first of `lines_by_number`, or the second after a header, is a BLUPF90 row."""
    for line_number, line in list(lines_by_number.items())[:2]:
        fields = line.split(maxsplit=2)
        for cell_width, pattern in _PATTERNS_BY_CELL_WIDTH.items():
            if len(fields) == 2 and pattern.fullmatch(fields[1]):
                return MatrixLayout(" ", line_number - 1, 1, len(fields[1]) // cell_width, False, cell_width)
    return None


def open_matrix(path: str, open_stream: StreamOpener, layout: MatrixLayout, hints: ReadHints) -> GenotypeFile:
    """Open the BLUPF90 file `path`, in which 5 is a missing call."""
    scan = CellScan(path, open_stream, layout, parse_numeric_token, hints.temporary_directory)
    markers = pd.DataFrame({"id": pd.array(number_markers(layout.cell_count), "str")})
    return open_numeric_matrix(scan, MatrixLabels((path,), build_sample_table(path, scan.labels[0]), markers), hints)
