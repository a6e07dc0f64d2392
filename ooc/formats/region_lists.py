"""Read the value of --region: a BED file, a table of 1-based ranges, or text such as 6:25000000-34000000."""

import re
from pathlib import Path

import pandas as pd

from ooc.errors import InputError
from ooc.formats.regions import REGION_SUFFIX, read_regions
from ooc.formats.samples.sample_ids import normalize_column_name
from ooc.formats.text.table_reader import FrameTable, Table, open_table

MAX_POSITION = (1 << 40) - 1
_NUMBER = r"\d{1,3}(?:,\d{3})+(?![\d:])|\d[\d_]*(?:\.\d+)?(?:[eE]\+?\d+)?(?:[kKmM][bB]?)?"
_REGION_TEXT = re.compile(rf"[\s,;]*([^\s,;]+?):({_NUMBER})(?:(-|\u2013|\.\.)({_NUMBER})?)?(?=[\s,;]|$)[\s,;]*")
_MULTIPLIERS = {"k": 10**3, "m": 10**6}
_CHROMOSOME_NAMES = ("chrom", "chr", "chromosome", "seqnames", "contig")
_START_NAMES = ("start", "from", "begin", "beg", "bp1", "startpos", "startbp", "chromstart", "pos", "position", "bp")
_END_NAMES = ("end", "stop", "to", "bp2", "endpos", "endbp", "chromend")


def _parse_position(text: str) -> int | None:
    """Return the position written as 1500000, 1,500,000, 1.5e6 or 1.5Mb, or None if `text` is not a position."""
    if not re.fullmatch(_NUMBER, text) or re.fullmatch(r"\d{1,3}\.\d{3}", text):  # 20.000 may mean 20 or 20,000
        return None
    digits = re.sub("[,_bB]", "", text).lower()
    value = min(float(digits.rstrip("km")) * _MULTIPLIERS.get(digits[-1], 1), MAX_POSITION)
    return round(value) if abs(value - round(value)) < 1e-3 else None


def _build_region(source_location: str, chrom: str, first: str, last: str) -> tuple[str, int, int]:
    """Return the 0-based, half-open region of the 1-based, inclusive positions `first` and `last`."""
    start, end = map(_parse_position, (first, last))
    if start is None or end is None or end < start or not chrom:
        raise InputError(
            f"{source_location}: chromosome {chrom!r} from {first!r} to {last!r} is not a region. "
            "It needs a chromosome and whole positions with start <= end."
        )
    return chrom, max(start - 1, 0), end


def _parse_region_text(source_location: str, text: str) -> list[tuple[str, int, int]] | None:
    """Parse a list of chr:start-end, chr:start- and chr:position. Return None if `text` is not such a list."""
    regions = []
    offset = 0
    while offset < len(text):
        if not (match := _REGION_TEXT.match(text, offset)):
            return None
        chrom, first, separator, last = match.groups()
        regions.append(
            _build_region(source_location, chrom, first, last or (str(MAX_POSITION) if separator else first))
        )
        offset = match.end()
    return regions or None


def _score_header(cells: list[str]) -> int:
    known_names = {*_CHROMOSOME_NAMES, *_START_NAMES, *_END_NAMES}
    return sum(normalize_column_name(cell) in known_names for cell in cells[:100])


def _read_range_table(table: Table) -> list[tuple[str, int, int]]:
    """Read a chromosome, a start and an end from each row: by column name, or else from the first three columns."""
    names = [normalize_column_name(column) for column in table.columns]
    chrom_index, start_index, end_index = (
        next((names.index(name) for name in candidates if name in names), None)
        for candidates in (_CHROMOSOME_NAMES, _START_NAMES, _END_NAMES)
    )
    column_indices = list(range(min(3, len(names))))
    if chrom_index is not None and start_index is not None:
        column_indices = [chrom_index, start_index, start_index if end_index is None else end_index]
    table.load_columns(sorted(set(column_indices)))
    columns = [table.read_text(index).fill_null("").to_pylist() for index in column_indices]
    start_offset = names[column_indices[:2][-1]] == "chromstart"  # the UCSC browser's name for a 0-based start
    regions = []
    for row_number, (chrom, *positions) in enumerate(zip(*columns, strict=True), 1):
        source_location = f"{table.name}, region {row_number}"
        if parsed_regions := _parse_region_text(source_location, chrom):
            regions += parsed_regions
            continue
        first, last = (positions[0], positions[-1]) if positions else ("", "")
        chrom, start, end = _build_region(source_location, chrom, first, last)
        regions.append((chrom, start + (start_offset and first != "0"), end))
    return regions


def read_region_list(source: str | Path | pd.DataFrame) -> pd.DataFrame:
    """Return the chrom, start and end of each region in `source`, 0-based and half-open.

    A file is 0-based if it is named as a BED file. Every other source is 1-based and inclusive, as in PLINK.
    """
    if isinstance(source, pd.DataFrame | pd.Series):
        regions = _read_range_table(FrameTable(pd.DataFrame(source), "the table of regions"))
    elif (path := Path(source).expanduser()).exists():
        if REGION_SUFFIX.search(path.name):
            return read_regions(str(path))[["chrom", "start", "end"]]
        regions = _read_range_table(open_table(source, _score_header))
    elif (parsed_regions := _parse_region_text("--region", str(source))) is not None:
        regions = parsed_regions
    else:
        raise InputError(f"--region {source} is neither a file nor a range such as 6:25000000-34000000.")
    return pd.DataFrame(regions, columns=["chrom", "start", "end"]).astype({"chrom": "str", "start": int, "end": int})
