"""Open a genotype matrix in text or in a workbook, whose format is detected from its content."""

import io
from contextlib import nullcontext
from functools import partial

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.formats.genotypes.matrix import blupf90, dart
from ooc.formats.genotypes.matrix.allele_calls import open_allele_matrix, parse_call_token
from ooc.formats.genotypes.matrix.cell_scan import CellScan, MatrixLayout, StreamOpener
from ooc.formats.genotypes.matrix.labels import build_labels
from ooc.formats.genotypes.matrix.numeric_calls import open_numeric_matrix, parse_numeric_token
from ooc.formats.genotypes.matrix.orientation import has_marker_rows
from ooc.formats.genotypes.matrix.preview import detect_matrix, read_first_lines
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.formats.text.delimited import open_text
from ooc.formats.text.workbooks import read_workbook_as_text

_MIN_WORKBOOK_COLUMN_COUNT = 10  # of the sheet with genotypes, among several; a map or a trait table has fewer


def _create_stream_opener(path: str) -> StreamOpener:
    if not path.lower().endswith(".xlsx"):
        return partial(open_text, path)
    text = read_workbook_as_text(path, lambda cells: int(len(cells) >= _MIN_WORKBOOK_COLUMN_COUNT))
    return lambda: nullcontext(io.StringIO(text))


def open_file(path: str, *, hints: ReadHints = NO_HINTS) -> GenotypeFile:
    """Open the matrix `path`, parsing all of it once."""
    open_stream = _create_stream_opener(path)
    with open_stream() as stream:
        first_lines = read_first_lines(stream)
    if layout := blupf90.detect_layout(first_lines):
        return blupf90.open_matrix(path, open_stream, layout, hints)
    preview = detect_matrix(path, first_lines)
    if preview is None:
        raise InputError(
            f"{path} is not in a supported genotype format. A matrix needs delimited cells such as 0, 1, 2 or AG, "
            "after any columns of IDs. Other formats need their suffix: .bed, .pgen, .ped, .vcf, .bcf or .bgen."
        )
    if preview.header and preview.header[:2] == ["#CHROM", "POS"] and "FORMAT" in preview.header[:9]:
        raise InputError(f"{path} is a VCF file. Give it a name that ends in .vcf or .vcf.gz.")
    layout = MatrixLayout(
        preview.delimiter,
        preview.skipped_line_count,
        preview.label_count,
        preview.cell_count,
        has_marker_rows(path, preview, hints),
    )
    parse_token = parse_numeric_token if preview.has_numbers else parse_call_token
    scan = CellScan(path, open_stream, layout, parse_token, hints.temporary_directory)
    labels = build_labels(scan, preview)
    if not preview.has_numbers:
        return open_allele_matrix(scan, labels, hints, [parse_call_token(token) for token in scan.tokens])
    if dart.is_snp_report(preview):
        return dart.open_snp_report(scan, preview, labels, hints)
    return open_numeric_matrix(scan, labels, hints)
