"""Finding the ID columns of a table, and joining its rows to a cohort's samples."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.samples.near_matches import MISSING_FIDS, find_near_match
from ooc.formats.text.cells import MISSING_MARKERS, match_pattern, to_trimmed_strings
from ooc.formats.text.delimited import is_numeric_text, split_line
from ooc.formats.text.table_reader import FrameTable, Table, TextTable, open_table
from ooc.run_record import get_logger

logger = get_logger(__name__)

# Normalized column names, in order of preference.
_IID_NAMES = (
    *("iid", "id2", "individualid", "sampleid", "eid", "feid", "participantid", "subjectid", "personid"),
    *("animalid", "id", "sample", "samplename", "individual", "subject", "animal", "taxa"),
    *("patientid", "line", "lineid", "accession", "gid"),
)
# Columns that can hold sample IDs without identifying the row's sample.
_ROW_NUMBER_COLUMN = re.compile(r"|x|unnamed0|index|row(no|num|number|id)?|obs")
_RELATIVE_COLUMN = re.compile(r"[pm](at|id)(id)?|.*(sire|dam|father|mother|parent|twin|spouse|partner|sibling).*")
_MAX_SEARCHED_COLUMNS = 50  # for IDs under a name that is not in _IID_NAMES
_MIN_NUMERIC_ID_MATCHES = 20  # fewer distinct integers can equal sample IDs by chance
_FID_NAMES = ("fid", "id1", "familyid", "famid")
IS_GENOTYPED = "is_genotyped"  # an optional column of samples. Those without genotypes come from a pedigree


@dataclass(frozen=True)
class IdColumns:
    """The column indices of a table's family IDs (None if it has none) and individual IDs."""

    fid_index: int | None
    iid_index: int

    @property
    def indices(self) -> list[int]:
        return [self.iid_index] if self.fid_index is None else [self.fid_index, self.iid_index]


def normalize_column_name(heading: object) -> str:
    """Return `heading` in lower case, with only its letters and digits."""
    return "".join(filter(str.isalnum, str(heading)[:200])).lower()


def _score_header(cells: list[str]) -> int:
    # ID_2 is a column name, but ID2 is more likely a sample ID, although both normalize to "id2".
    names = {normalize_column_name(cell) for cell in cells[:1000] if not re.fullmatch(r"(?i)id\d", cell)}
    return 2 * ("iid" in names) + ("fid" in names) + (not names.isdisjoint(_IID_NAMES))


def open_sample_table(
    source: str | Path | pd.DataFrame, samples: pd.DataFrame, *, has_values: bool
) -> tuple[Table, IdColumns]:
    """Open `source` and find its ID columns. `has_values` is false for a list of samples without other columns."""
    if isinstance(source, pd.DataFrame | pd.Series):
        return _open_frame(pd.DataFrame(source), samples)
    table = open_table(source, _score_header)
    if table.dialect.header is None:
        return table, _find_id_columns_by_content(table, samples, has_values)
    return table, _find_id_columns_by_name(table, samples)


def _find_id_columns_by_name(table: Table, samples: pd.DataFrame) -> IdColumns:
    names = [normalize_column_name(column) for column in table.columns]

    def find_column(candidate_names: tuple[str, ...]) -> int | None:
        name = next((candidate for candidate in candidate_names if candidate in names), None)
        if names.count(name) > 1:  # type: ignore[arg-type]
            raise InputError(f"{table.name} has two columns called {str(name).upper()}. Remove one.")
        return None if name is None else names.index(name)

    fid_index = find_column(_FID_NAMES)
    iid_index = find_column(_IID_NAMES)
    if iid_index is None and fid_index is not None:
        raise InputError(f"{table.name} has family IDs but no column IID. Give the sample IDs that heading.")
    if "iid" in names or ("id2" in names and "id1" in names):
        return IdColumns(fid_index, iid_index or 0)
    return IdColumns(fid_index, _select_id_column(table, iid_index or 0, fid_index, samples))


def _select_id_column(table: Table, default_index: int, fid_index: int | None, samples: pd.DataFrame) -> int:
    """Return the index of the sample IDs in a table without a column IID. `default_index` is the likeliest by name.

    Raise InputError if two columns hold the genotypes' IDs and assign rows to different samples.
    """
    names = [normalize_column_name(column) for column in table.columns]
    named_indices = [default_index] + [
        index for index, name in enumerate(names) if name in _IID_NAMES and index != default_index
    ]
    other_indices = [
        index
        for index, name in enumerate(names[:_MAX_SEARCHED_COLUMNS])
        if index not in (fid_index, *named_indices)
        and not (_ROW_NUMBER_COLUMN.fullmatch(name) or _RELATIVE_COLUMN.fullmatch(name))
        and _may_be_ids(table.preview_cells(index))
    ]
    if len(named_indices + other_indices) == 1:
        return default_index
    table.load_columns(named_indices + other_indices)
    genotype_ids = to_trimmed_strings(samples["IID"])
    joins = {index: find_indices(table.read_text(index), genotype_ids) for index in named_indices + other_indices}
    match_counts = {index: len(np.unique(join[join >= 0])) for index, join in joins.items()}
    is_numeric = {
        index: match_pattern(table.read_text(index), r"^[0-9]+$")[join >= 0].all() for index, join in joins.items()
    }

    def is_id_column(index: int) -> bool:
        if not is_numeric[index]:
            return True
        is_unique = match_counts[index] >= 0.98 * (joins[index] >= 0).sum()
        is_complete = match_counts[index] >= 0.9 * len(genotype_ids)
        return bool(match_counts[index] >= _MIN_NUMERIC_ID_MATCHES and (is_unique or is_complete))

    other_indices = [index for index in other_indices if is_id_column(index)]
    if _ROW_NUMBER_COLUMN.fullmatch(names[default_index]) and is_numeric[default_index] and other_indices:
        named_indices.remove(default_index)  # row numbers, as R and pandas write them
    best_index, *alternative_indices = sorted(named_indices + other_indices, key=match_counts.__getitem__, reverse=True)
    for index in alternative_indices:
        both_join = (joins[best_index] >= 0) & (joins[index] >= 0)
        is_different = (joins[best_index] != joins[index])[both_join].any() or not both_join.any()
        # Integers under an unknown name, such as plot numbers, never override a column named as IDs.
        is_override = best_index in other_indices and is_numeric[best_index] and index in named_indices
        if is_different and (is_override or 2 * match_counts[index] > match_counts[best_index]):
            first_name, second_name = (
                table.columns[column] or "the unnamed column" for column in sorted((best_index, index))
            )
            raise InputError(
                f"{table.name}: both {first_name} and {second_name} could be the sample IDs, and they join rows to "
                "different genotyped samples. Rename the right one to IID."
            )
    logger.info(f"{table.name}: the sample IDs are in the column {table.columns[best_index] or best_index + 1}")
    return best_index


def _may_be_ids(cells: list[str]) -> bool:
    """Return whether a column that starts with `cells` is varied, and free of decimals, as IDs are."""
    cells = [cell for cell in cells if cell not in MISSING_MARKERS]
    is_decimal = any(is_numeric_text(cell) and not cell.isdecimal() for cell in cells)
    return bool(cells) and 5 * len(set(cells)) > len(cells) and not is_decimal


def _open_frame(frame: pd.DataFrame, samples: pd.DataFrame) -> tuple[Table, IdColumns]:
    """Wrap `frame` as a table and find its ID columns, which may be levels of its index."""
    if any(normalize_column_name(column) in _IID_NAMES for column in frame.columns):
        index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
        table = FrameTable(frame.reset_index(index_names) if index_names else frame)
        return table, _find_id_columns_by_name(table, samples)
    level_count = frame.index.nlevels
    # Unnamed integers are most likely row numbers, which would join numbered samples wrongly.
    if (pd.api.types.is_integer_dtype(frame.index) and frame.index.name is None) or level_count > 2:
        raise InputError(
            "The table has no sample IDs. Put them in a column called IID (with FID, if the genotypes "
            f"have family IDs) or in an index so named. "
            f"Its columns are: {', '.join(map(str, frame.columns[:10]))}."
        )
    if not any(normalize_column_name(name) in _IID_NAMES for name in frame.index.names):
        frame = frame.rename_axis(["FID", "IID"][-level_count:])
    table = FrameTable(frame.reset_index(allow_duplicates=True))
    return table, _find_id_columns_by_name(table, samples)


def _find_id_columns_by_content(table: TextTable, samples: pd.DataFrame, has_values: bool) -> IdColumns:
    """Infer the ID columns of a `table` without a recognized header, and set `table.columns`.

    If the first line is not a header either, the columns get PLINK's default names.
    """
    dialect = table.dialect
    genotype_iids = to_trimmed_strings(samples["IID"])
    rows = [cells for cells in dialect.preview_rows if len(cells) == dialect.column_count]

    def count_iid_matches(column_index: int) -> int:
        return pc.sum(pc.is_in(pc.unique(table.read_text(column_index)), genotype_iids)).as_py() or 0

    def is_value(cell: str) -> bool:
        return is_numeric_text(cell) or cell in MISSING_MARKERS

    ids = IdColumns(None, 0)
    if dialect.column_count > 1:
        table.load_columns([0, 1])
        first_match_count = count_iid_matches(0)
        second_match_count = count_iid_matches(1)
        may_have_fids = dialect.column_count > 2 or not has_values or not first_match_count
        if may_have_fids and (
            second_match_count >= first_match_count or (second_match_count and _has_fid_iid_columns(table, samples))
        ):
            ids = IdColumns(0, 1)

    first_row = rows[0]
    value_indices = range(ids.iid_index + 1, dialect.column_count)
    title_cells = split_line(dialect.title_lines[-1], dialect.delimiter) if dialect.title_lines else []
    if ids.fid_index is None and len(title_cells) == len(value_indices) > 0 and not any(map(is_value, title_cells)):
        table.columns = ["", *title_cells]  # R's write.table, with the IDs as row names
        return ids

    first_id = first_row[ids.iid_index]
    is_first_row_header = not pc.is_in(pa.scalar(first_id), genotype_iids).as_py() and any(
        not is_value(first_row[index]) and all(is_value(cells[index]) for cells in rows[1:6]) for index in value_indices
    )
    if is_first_row_header:
        table.use_first_row_as_header()
        if ids.fid_index is None or not _has_fid_iid_columns(table, samples):
            ids = IdColumns(None, _select_id_column(table, 0, None, samples))
        logger.info(f"{table.name} has no column IID: taking {first_row[ids.iid_index] or 'row names'!r} as sample IDs")
    else:
        suffixes = Path(table.name).suffixes
        prefix = "PC" if ".eigenvec" in suffixes else "PHENO"
        id_names = ["IID"] if ids.fid_index is None else ["FID", "IID"]
        table.columns = id_names + [f"{prefix}{index - ids.iid_index}" for index in value_indices]
        if ".fam" in suffixes and dialect.column_count >= 5:
            table.columns[2:] = ["PAT", "MAT", "SEX", *table.columns[2:-3]]
        logger.info(f"{table.name} has no header: its columns are taken as {' '.join(table.columns[:8])}")
    return ids


def _has_fid_iid_columns(table: Table, samples: pd.DataFrame) -> bool:
    """Return whether columns 0 and 1 match `samples` as FID and IID over half as often as column 0 does as IID."""
    genotype_iids = to_trimmed_strings(samples["IID"])
    genotype_keys = _build_join_keys(to_trimmed_strings(samples["FID"]), genotype_iids)
    is_pair_match = pc.is_in(_build_join_keys(table.read_text(0), table.read_text(1)), genotype_keys)
    is_iid_match = pc.is_in(table.read_text(0), genotype_iids)
    return 2 * pc.sum(is_pair_match, min_count=0).as_py() > pc.sum(is_iid_match, min_count=0).as_py()


def _build_join_keys(fids: pa.Array, iids: pa.Array) -> pa.Array:
    """Return tab-separated FID and IID keys, with "0" for a missing FID."""
    return pc.binary_join_element_wise(pc.if_else(pc.is_in(fids, pa.array(MISSING_FIDS)), "0", fids), iids, "\t")


def _has_fids(fids: pa.Array) -> bool:
    return not pc.all(pc.is_in(fids, pa.array(MISSING_FIDS)), min_count=0).as_py()


def find_indices(keys: pa.Array, values: pa.Array) -> np.ndarray:
    """Return the index of the first occurrence of each of `keys` in `values`, or -1, as int64."""
    return pc.index_in(keys, values).fill_null(-1).to_numpy().astype(np.int64)


def _find_duplicates(keys: pa.Array) -> np.ndarray:
    """Return the mask of `keys` that equal an earlier key."""
    return find_indices(keys, keys) != np.arange(len(keys))


def join_rows(
    table: Table, ids: IdColumns, samples: pd.DataFrame, *, allow_no_match: bool = False, strict: bool = False
) -> np.ndarray:
    """Return the index in `samples` of each row of `table`, or -1 for a row without a match.

    Rows join on FID and IID if both sides have family IDs, and otherwise on IID, as ungenotyped animals always do.
    Unless `allow_no_match` is set, at least one row must match. A near match is never joined: it logs a warning or, if
    `strict`, raises InputError.
    """
    table.load_columns(ids.indices)
    table_iids = table.read_text(ids.iid_index)
    table_fids = None if ids.fid_index is None else table.read_text(ids.fid_index)
    genotype_iids = to_trimmed_strings(samples["IID"])
    genotype_fids = to_trimmed_strings(samples["FID"])
    table_pairs = _build_join_keys(table_fids, table_iids) if table_fids is not None and _has_fids(table_fids) else None
    use_fids = table_pairs is not None and _has_fids(genotype_fids)
    table_keys = table_pairs if use_fids else table_iids
    genotype_keys = _build_join_keys(genotype_fids, genotype_iids) if use_fids else genotype_iids
    assert table_keys is not None
    sample_indices = find_indices(table_keys, genotype_keys)
    if table_fids is not None and not use_fids and not (sample_indices >= 0).any():
        concatenated_id_indices = find_indices(pc.binary_join_element_wise(table_fids, table_iids, "_"), genotype_keys)
        if (concatenated_id_indices >= 0).any():
            logger.info(f"{table.name}: rows join on FID_IID, which is how PLINK names the samples of a VCF or BGEN")
            sample_indices = concatenated_id_indices
            table_pairs = None
    if use_fids and IS_GENOTYPED in samples:
        ungenotyped_ids = pc.if_else(samples[IS_GENOTYPED].to_numpy(bool), None, genotype_iids)
        sample_indices = np.where(sample_indices < 0, find_indices(table_iids, ungenotyped_ids), sample_indices)
    is_joined = sample_indices >= 0

    is_duplicate_sample = _find_duplicates(genotype_keys)
    if is_duplicate_sample.any():
        is_ambiguous = np.isin(sample_indices, find_indices(genotype_keys, genotype_keys)[is_duplicate_sample])
        if is_ambiguous.any():
            row_index = int(is_ambiguous.argmax())
            advice = "Give them distinct IDs." if use_fids or not _has_fids(genotype_fids) else "Add a column FID."
            raise InputError(
                f"{table.name}, {table.format_location(row_index)}: several samples of the genotypes are called "
                f"{table_iids[row_index].as_py()!r}. {advice}"
            )
    if table_pairs is not None and not use_fids:
        first_row_indices = find_indices(table_iids, table_iids)
        is_ambiguous = is_joined & (first_row_indices != find_indices(table_pairs, table_pairs))
        if is_ambiguous.any():
            row_index = int(is_ambiguous.argmax())
            location = table.format_location(int(first_row_indices[row_index]), row_index)
            raise InputError(
                f"{table.name}, {location}: two families have a sample {table_iids[row_index].as_py()!r}, "
                "and the genotypes have no family IDs to distinguish them."
            )

    if not len(sample_indices) and not allow_no_match:
        raise InputError(f"{table.name} has a header but no rows.")
    near_match_message = _describe_near_match(table, ids, samples, sample_indices)
    if near_match_message and strict:
        raise InputError(
            f"{table.name}: {near_match_message} They would stay in the analysis. Write their IDs exactly as the "
            "genotypes do, or delete those rows if they are other samples."
        )
    if not is_joined.any() and len(sample_indices) and (near_match_message or not allow_no_match):
        key_names = "FID and IID" if use_fids else "IID"
        raise InputError(
            f"{table.name} has no sample in common with the genotypes. Its IDs ({key_names}) begin "
            f"{_format_example_keys(table_keys)}; those of the genotypes begin "
            f"{_format_example_keys(genotype_keys)}. {near_match_message}".strip()
        )
    if near_match_message:
        logger.warning(f"{table.name}: {near_match_message}")
    return sample_indices


def _format_example_keys(keys: pa.Array) -> str:
    return ", ".join(repr(key.replace("\t", " ")[:60]) for key in keys[:3].to_pylist())


def _describe_near_match(table: Table, ids: IdColumns, samples: pd.DataFrame, sample_indices: np.ndarray) -> str:
    """Return a sentence on rows that nearly match an unjoined sample, or "". `sample_indices` is -1 for no match."""
    row_indices = np.flatnonzero(sample_indices < 0)
    is_unjoined = np.ones(len(samples), bool)
    is_unjoined[sample_indices[sample_indices >= 0]] = False
    if not len(row_indices) or not is_unjoined.any():
        return ""
    row_iids = table.read_text(ids.iid_index).take(row_indices)
    row_fids = (
        pa.repeat("", len(row_indices)) if ids.fid_index is None else table.read_text(ids.fid_index).take(row_indices)
    )
    sample_fids = to_trimmed_strings(samples["FID"])
    sample_iids = to_trimmed_strings(samples["IID"])
    match = find_near_match(row_fids, row_iids, sample_fids, sample_iids, is_unjoined)
    if match is None:
        return ""
    row_id = f"{row_fids[match.row_index]} {row_iids[match.row_index]}".strip()[:120]
    sample_id = f"{sample_fids[match.sample_index]} {sample_iids[match.sample_index]}".strip()
    location = table.format_location(int(row_indices[match.row_index]))
    return (
        f"{match.row_count:,} rows, such as {row_id!r} on {location}, resemble a "
        f"genotyped sample ({sample_id!r}) but were not joined: {match.cause}."
    )
