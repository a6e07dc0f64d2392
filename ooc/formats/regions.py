"""Read genomic regions from BED files, the text format that is unrelated to PLINK's binary .bed."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.genotypes.metadata import LineChunk, parse_positions
from ooc.formats.read_errors import translate_read_errors
from ooc.formats.text.cells import match_pattern
from ooc.formats.text.delimited import MAX_LINE_LENGTH, open_text
from ooc.formats.text.lines import iterate_text_chunks, split_lines

REGION_SUFFIX = re.compile(r"\.(bed\d*|bedgraph|narrowpeak|broadpeak)(\.(gz|bgz|zst|bz2|xz))?$", re.IGNORECASE)
_PLINK_MAGIC = b"\x6c\x1b"
_READ_CHARACTER_COUNT = 1 << 24
_IGNORED_LINE_PATTERN = r"(?i)^($|#|(track|browser)(\s|$)|\S+\s+(chrom_?)?start\s)"


def _split_fields(lines: pa.Array) -> pa.Array:
    """Split `lines` at tabs, so that names may contain spaces, or at any whitespace if a line has no tab."""
    return pc.split_pattern(lines, "\t") if match_pattern(lines, "\t.*\t").all() else pc.ascii_split_whitespace(lines)


def _parse_regions(chunk: LineChunk) -> pd.DataFrame:
    """Return the table of `read_regions` for the lines of `chunk`."""
    chunk.require_columns(3, allow_extra=True)
    starts, ends = (parse_positions(chunk.get_column(index), chunk.format_location) for index in (1, 2))
    if (is_invalid := (starts < 0) | (ends < starts)).any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"{chunk.format_location(index)}: start = {starts[index]} and end = {ends[index]}, "
            "but a BED region needs 0 <= start <= end."
        )
    names = pc.binary_join(pc.list_slice(chunk.fields, 3, 4), pa.scalar("", pa.large_string()))
    return pd.DataFrame(
        {"chrom": pd.array(chunk.get_column(0), "str"), "start": starts, "end": ends, "name": pd.array(names, "str")}
    )


def read_regions(path: str) -> pd.DataFrame:
    """Return the chrom, start, end and name (column 4, or "") of each region in the BED file `path`.

    Coordinates are 0-based and half-open: a region has the 1-based positions with start < position <= end.
    """
    if Path(path).is_file():
        with translate_read_errors(path), Path(path).open("rb") as file:
            if file.read(len(_PLINK_MAGIC)) == _PLINK_MAGIC:
                raise InputError(f"{path} is a PLINK genotype file, not a BED file of regions (chrom, start, end).")
    tables = []
    next_line_number = 1
    with open_text(path) as stream:
        for text in iterate_text_chunks(stream, _READ_CHARACTER_COUNT, MAX_LINE_LENGTH):
            lines = pc.ascii_trim_whitespace(split_lines(text))
            is_region = ~match_pattern(lines, _IGNORED_LINE_PATTERN)
            if is_region.any():
                line_numbers = next_line_number + np.flatnonzero(is_region)
                tables.append(_parse_regions(LineChunk(path, _split_fields(lines.filter(is_region)), line_numbers)))
            next_line_number += len(lines)
    if not tables:
        raise InputError(f"{path} lists no regions.")
    return pd.concat(tables, ignore_index=True)
