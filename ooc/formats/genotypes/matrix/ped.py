"""Read PLINK's text format: a .ped file with a row of alleles for each sample, and a .map file of its markers."""

from functools import partial

import pandas as pd

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import MAX_VARIANTS, GenotypeFile
from ooc.formats.genotypes.matrix.allele_calls import Call, open_allele_matrix, parse_call_token
from ooc.formats.genotypes.matrix.cell_scan import CellScan, MatrixLayout, Token
from ooc.formats.genotypes.matrix.preview import read_first_lines
from ooc.formats.genotypes.matrix.reader import MatrixLabels
from ooc.formats.genotypes.metadata import build_sample_table, iterate_line_chunks, parse_positions
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.formats.text.delimited import open_text

_LABEL_COUNT = 6  # FID, IID, father, mother, sex, phenotype
_MISSING_ALLELES = ("0", "N", ".", "-", "?", "NA", "-9")


def _read_map(path: str) -> pd.DataFrame:
    """Return the chrom, id and pos of a .map file, whose column of cM is optional."""
    tables = []
    for chunk in iterate_line_chunks(path, MAX_VARIANTS, "variants"):
        column_count = 3 if len(chunk.get_first_fields()) == 3 else 4
        chunk.require_columns(column_count, allow_extra=True)
        positions = parse_positions(chunk.get_column(column_count - 1), chunk.format_location)
        chrom, ids = (pd.array(chunk.get_column(index), "str") for index in (0, 1))
        tables.append(pd.DataFrame({"chrom": chrom, "id": ids, "pos": positions.clip(0)}))
    return pd.concat(tables, ignore_index=True)


def _parse_allele_token(token: Token) -> Call:
    allele = token.text.upper()
    if "," in allele:
        raise InputError(f"{token.location}: {token.text[:40]!r} is not an allele.")
    return () if allele in _MISSING_ALLELES else (allele,)


def open_file(path: str, map_path: str, *, hints: ReadHints = NO_HINTS) -> GenotypeFile:
    """Open the .ped file `path`. A call is two cells, as in `A G`, or one, as in `AG`."""
    markers = _read_map(map_path)
    with open_text(path) as stream:
        rows = [(number, line) for number, line in read_first_lines(stream).items() if not line.startswith("#")]
    if not rows:
        raise InputError(f"{path} lists no samples.")
    line_number, line = rows[0]
    cell_count = len(line.split()) - _LABEL_COUNT
    is_paired = cell_count == 2 * len(markers)
    if not is_paired and (cell_count != len(markers) or len(line.split()[-1]) == 1):
        raise InputError(
            f"{path}, line {line_number}: {cell_count + _LABEL_COUNT:,} columns, but the {len(markers):,} markers of "
            f"{map_path} need {_LABEL_COUNT + 2 * len(markers):,}: FID, IID, father, mother, sex, phenotype "
            "and two alleles each."
        )
    parse_token = _parse_allele_token if is_paired else parse_call_token
    layout = MatrixLayout(" ", line_number - 1, _LABEL_COUNT, cell_count, has_marker_rows=False)
    scan = CellScan(path, partial(open_text, path), layout, parse_token, hints.temporary_directory)
    fid, iid, _, _, sex, _ = scan.labels
    labels = MatrixLabels((path, map_path), build_sample_table(path, iid, fid, sex), markers)
    return open_allele_matrix(scan, labels, hints, [parse_token(token) for token in scan.tokens], is_paired=is_paired)
