"""Build the sample and variant tables of genotype files, and parse the whitespace-separated text they come from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import (
    MAX_ALLELES,
    MAX_SAMPLES,
    MAX_TABLE_LINE_LENGTH,
    MAX_VARIANTS,
    check_limit,
)
from ooc.formats.genotypes.imputation_quality import parse_quality
from ooc.formats.genotypes.vcf.reference_blocks import resolve_block_ends
from ooc.formats.text.delimited import open_text
from ooc.formats.text.lines import iterate_text_chunks, split_lines
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_READ_CHARACTERS = 1 << 24  # characters split at a time
_SEX_CODES = {"1": 1, "m": 1, "male": 1, "2": 2, "f": 2, "female": 2}


@dataclass(frozen=True)
class LineChunk:
    """Consecutive lines of a file, split into fields."""

    path: str
    fields: pa.LargeListArray
    line_numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_first_fields(self) -> list[str]:
        return self.fields[0].as_py()

    def skip_lines(self, line_count: int) -> LineChunk:
        """Return the lines after the first `line_count`."""
        return LineChunk(self.path, self.fields[line_count:], self.line_numbers[line_count:])

    def format_location(self, index: int) -> str:
        return f"{self.path}, line {self.line_numbers[index]}"

    def get_column(self, index: int) -> pa.Array:
        """Return field `index` of every line. Call `require_columns` first: the index is not checked per line."""
        return self.fields.values.take(self.fields.offsets.to_numpy()[:-1] + index)

    def require_columns(self, column_count: int, allow_extra: bool = False) -> None:
        """Raise InputError unless every line has `column_count` fields, or at least that many with `allow_extra`."""
        actual_counts = np.diff(self.fields.offsets.to_numpy())
        invalid_indices = np.flatnonzero(actual_counts < column_count if allow_extra else actual_counts != column_count)
        if len(invalid_indices):
            raise InputError(
                f"{self.format_location(invalid_indices[0])}: "
                f"{actual_counts[invalid_indices[0]]} columns where {column_count} are expected. "
                "Look for an empty cell, a space inside a name, or a truncated file."
            )


def iterate_line_chunks(path: str, max_line_count: int, unit: str) -> Iterator[LineChunk]:
    """Yield non-empty chunks of the plain or compressed file `path`, without blank and `##` lines.

    Raise InputError if it has no lines or more than `max_line_count`. `unit` names the lines in that message.
    """
    next_line_number = 1
    line_count = 0
    with open_text(path) as file:
        for text in iterate_text_chunks(file, _READ_CHARACTERS, MAX_TABLE_LINE_LENGTH):
            lines = pc.ascii_trim_whitespace(split_lines(text))
            last_line_length = len(text) - text.rfind("\n", 0, -1) - 1
            last_line_location = f"{path}, line {next_line_number + len(lines) - 1}"
            check_limit(last_line_location, last_line_length, MAX_TABLE_LINE_LENGTH, "characters")
            is_kept = pc.and_not(pc.not_equal(lines, ""), pc.starts_with(lines, "##"))
            line_numbers = next_line_number + np.flatnonzero(is_kept.to_numpy(zero_copy_only=False))
            next_line_number += len(lines)
            line_count += len(line_numbers)
            check_limit(path, line_count, max_line_count, unit)
            if len(line_numbers):
                yield LineChunk(path, pc.ascii_split_whitespace(lines.filter(is_kept)), line_numbers)
    if not line_count:
        raise InputError(f"{path} lists no {unit}.")


def parse_positions(strings: pa.Array, format_location: Callable[[int], str]) -> np.ndarray:
    """Parse `strings` as int64, accepting R's notation (1e+05). `format_location(index)` locates an invalid one."""
    is_numeric = pc.match_substring_regex(strings, r"^[+-]?\d+(\.\d*)?([eE]\+?\d+)?$")
    values = pc.if_else(is_numeric, strings, "nan").cast(pa.float64()).to_numpy()
    invalid_indices = np.flatnonzero((values != np.floor(values)) | (np.abs(values) > 2**53))
    if len(invalid_indices):
        index = invalid_indices[0]
        raise InputError(
            f"{format_location(index)}: the position {strings[index].as_py()[:40]!r} is not a whole number."
        )
    return values.astype(np.int64)


def build_sample_table(path: str, iid: Any, fid: Any = None, sex: Any = None) -> pd.DataFrame:
    """Build and validate `GenotypeFile.samples` from the string columns `iid`, `fid` and `sex` of the file `path`."""
    if not len(iid):
        raise InputError(f"{path} has no samples, and so no genotypes.")
    check_limit(path, len(iid), MAX_SAMPLES, "samples")
    samples = pd.DataFrame({"IID": pd.array(iid, dtype="str")})
    samples.insert(0, "FID", "" if fid is None else pd.array(fid, dtype="str"))
    is_duplicate = samples.duplicated()
    if is_duplicate.any():
        duplicate_id = samples.loc[is_duplicate.idxmax()]
        first, second = np.flatnonzero((samples == duplicate_id).all(axis=1))[:2] + 1
        raise InputError(
            f"{path}: samples {first} and {second} are both named {' '.join(duplicate_id).strip()!r}. "
            "Give each its own ID."
        )
    samples["sex"] = np.zeros(len(samples), np.int8)
    if sex is not None:
        codes, sex_labels = pd.factorize(pd.array(sex, dtype="str"), use_na_sentinel=False)
        samples["sex"] = np.array([_SEX_CODES.get(str(label).lower(), 0) for label in sex_labels], np.int8)[codes]
    return samples


def build_site_table(
    chrom: Any,
    pos: Any,
    ids: Any,
    ref: Any,
    alts: Any,
    ends: np.ndarray | None = None,
    quality: pa.Array | None = None,
) -> pa.Table:
    """Build a table of sites, each with its ALT alleles joined by commas.

    `ends` is INFO/END, or 0 without one. `quality` is from `extract_quality_text`.
    """
    string_columns = [pa.array(column, pa.large_string()) for column in (chrom, ids, ref, alts)]
    sites = pa.table(
        [string_columns[0], pa.array(pos, pa.int64()), *string_columns[1:]], names=["chrom", "pos", "id", "ref", "alt"]
    )
    if quality is not None:
        sites = sites.append_column("info", quality)
    return sites if ends is None else sites.append_column("end", pa.array(ends, pa.int64()))


def build_variant_table(path: str, site_tables: Sequence[pa.Table]) -> tuple[pd.DataFrame, np.ndarray]:
    """Build and validate `GenotypeFile.variants` from `site_tables`. Also return each site's number of rows in it."""
    if not sum(map(len, site_tables)):
        raise InputError(f"{path} has no variants.")
    table = resolve_block_ends(pa.concat_tables(site_tables, promote_options="default"))
    alt_counts = pc.count_substring(table["alt"], ",").to_numpy() + 1
    max_alt_index = int(alt_counts.argmax())
    check_limit(
        f"{path}, at {table['chrom'][max_alt_index]}:{table['pos'][max_alt_index]}",
        alt_counts[max_alt_index] + 1,
        MAX_ALLELES,
        "alleles",
    )
    check_limit(path, alt_counts.sum(), MAX_VARIANTS, "variants")
    quality = None
    if "info" in table.column_names:
        quality = parse_quality(table["info"], alt_counts)
        table = table.drop_columns("info")
    if alt_counts[max_alt_index] > 1:
        alts = pc.list_flatten(pc.split_pattern(table["alt"], ","))
        table = (
            table.drop_columns("alt").take(np.repeat(np.arange(len(alt_counts)), alt_counts)).add_column(4, "alt", alts)
        )
        multiallelic_count = int((alt_counts > 1).sum())
        logger.info("%s: %d multi-allelic sites give a variant for each ALT allele", path, multiallelic_count)
        add_counts({"multiallelic_sites": multiallelic_count})
    for column_index, name in enumerate(("ref", "alt"), 3):
        is_unknown = pc.or_(pc.equal(table[name], "0"), pc.equal(table[name], ""))
        table = table.set_column(column_index, name, pc.if_else(is_unknown, ".", table[name]))
    if quality is not None:
        table = table.append_column("info", pa.array(quality))
    return table.to_pandas(use_threads=False), alt_counts
