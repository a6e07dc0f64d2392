"""Reading a pedigree: a table of animal, sire and dam, in any row order."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import find_indices, normalize_column_name
from ooc.formats.text.cells import MISSING_MARKERS, is_missing, match_pattern
from ooc.formats.text.table_reader import FrameTable, Table, open_table
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

UNKNOWN_PARENT = -1
# Normalized column names. Those of the animal are in order of preference.
_ANIMAL_NAMES = (
    *("iid", "animal", "animalid", "id", "individual", "individualid", "indiv", "ind", "progeny", "offspring"),
    *("child", "sample", "sampleid", "line", "genotype", "gid", "clone", "tree", "variety", "name", "label"),
)
_SIRE_COLUMN = re.compile(
    r"(id)?(sire|father|dad|pat|paternal|male|pollen|par(ent)?(1|a))(parent)?(i?id|name|no|code)?"
)
_DAM_COLUMN = re.compile(
    r"(id)?(dam|mother|m[ou]m|mat|maternal|female|seed|par(ent)?(2|b))(parent)?(i?id|name|no|code)?"
)
_ROW_LABEL_NAMES = ("", "fid", "familyid", "famid", "family", "unnamed0")
_UNKNOWN_PATTERN = r"(?i)^(-+|\?+|\*|-[0-9]+(\.0+)?|unk|unknown|none|missing|n\.a\.?)$"
_ZERO_PATTERN = r"^0+(\.0+)?$"
_SPREADSHEET_NUMBER_PATTERN = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_MAX_NAMED_ANIMALS = 10  # of a loop, in a message


@dataclass(frozen=True, eq=False)
class Pedigree:
    """Animals in an order in which parents precede their offspring."""

    name: str  # for messages
    ids: pa.Array  # of strings
    parents: np.ndarray  # int32 (animals, 2): the indices of sire and dam, or UNKNOWN_PARENT

    def __len__(self) -> int:
        return len(self.parents)

    def find_animals(self, ids: pa.Array) -> np.ndarray:
        """Return the index of each of `ids`, or -1 for one that the pedigree lacks."""
        return find_indices(ids, self.ids)

    def add_founders(self, ids: pa.Array) -> Self:
        """Return a copy with `ids` appended as animals with unknown parents."""
        parents = np.vstack([self.parents, np.full((len(ids), 2), UNKNOWN_PARENT, np.int32)])
        return type(self)(self.name, pa.concat_arrays([self.ids, ids.cast(self.ids.type)]), parents)


def reorder_parents(parents: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the rows `order` of `parents` (animals, 2), with the parents renumbered to match."""
    new_indices = np.full(len(parents) + 1, UNKNOWN_PARENT, np.int32)
    new_indices[order] = np.arange(len(order))
    return new_indices[parents[order]]


def _find_parent_columns(headings: list[str]) -> list[int] | None:
    """Return the indices of the sire and dam columns, or None unless `headings` name both."""
    names = [normalize_column_name(heading) for heading in headings[:1000]]
    matches = [
        [index for index, name in enumerate(names) if pattern.fullmatch(name)]
        for pattern in (_SIRE_COLUMN, _DAM_COLUMN)
    ]
    return [indices[0] for indices in matches] if all(matches) else None


def _score_header(cells: list[str]) -> int:
    """Score `cells` as a header. Parent names alone are not enough, since founders can be called `sire` and `dam`."""
    has_animal_name = any(normalize_column_name(cell) in _ANIMAL_NAMES for cell in cells[:2])
    return has_animal_name * (1 + (_find_parent_columns(cells) is not None))


def _select_columns(table: Table, headings: list[str]) -> list[int]:
    """Return the column indices of animal, sire and dam: by `headings` if possible, and otherwise by position."""
    if len(headings) < 3:
        raise InputError(
            f"{table.name} has {len(headings)} columns, but a pedigree has three: animal, sire and dam. "
            "Write 0 for an unknown parent."
        )
    names = [normalize_column_name(heading) for heading in headings]
    named_indices = [names.index(name) for name in _ANIMAL_NAMES if name in names]
    if parent_indices := _find_parent_columns(headings):
        other_indices = [index for index in range(len(names)) if index not in parent_indices]
        unlabelled_indices = [index for index in other_indices if names[index] not in _ROW_LABEL_NAMES]
        return [(named_indices + unlabelled_indices + other_indices)[0], *parent_indices]
    if named_indices and named_indices[0] + 2 < len(names):
        start = named_indices[0]
    else:
        start = int(len(names) > 3 and _has_leading_labels(table))
    if table.has_header:
        logger.info(f"{table.name}: taking {', '.join(headings[start : start + 3])} as animal, sire and dam")
    return [start, start + 1, start + 2]


def _has_leading_labels(table: Table) -> bool:
    """Return whether column 0 holds family IDs or row numbers: column 1 is then as distinct, and never unknown."""
    table.load_columns([0, 1])
    first, second = map(table.read_text, (0, 1))
    is_unknown = is_missing(second) | match_pattern(second, _ZERO_PATTERN)
    return not is_unknown.any() and len(pc.unique(second)) >= len(pc.unique(first))


def _starts_with_header(rows: list[list[str]]) -> bool:
    """Return whether the first of `rows` names the parents' columns, or is words above IDs that all have digits."""
    first_row, *other_rows = rows
    has_words = all(re.fullmatch(r"\D+", cell) and cell not in MISSING_MARKERS for cell in first_row[:3])
    has_numbered_ids = bool(other_rows) and all(re.search(r"\d", cells[0]) for cells in other_rows)
    is_referenced = any(cell in first_row[:3] for cells in other_rows for cell in cells[:3])
    return _find_parent_columns(first_row) is not None or (has_words and has_numbered_ids and not is_referenced)


def _open_pedigree(source: str | Path | pd.DataFrame) -> tuple[Table, list[int]]:
    """Open `source`, and return it with the column indices of animal, sire and dam."""
    if isinstance(source, pd.DataFrame):
        has_id_index = source.index.name is not None or not pd.api.types.is_integer_dtype(source.index)
        frame_table = FrameTable(source.reset_index(allow_duplicates=True) if has_id_index else source, "the pedigree")
        return frame_table, _select_columns(frame_table, frame_table.columns)
    table = open_table(source, _score_header)
    if not table.has_header and _starts_with_header(table.dialect.preview_rows):
        table.use_first_row_as_header()
    return table, _select_columns(table, table.columns)


def _restore_integers(cells: pa.Array) -> pa.Array:
    """Remove the `.0` that pandas writes after every integer of a column with missing values."""
    if not (match_pattern(cells, r"^-?[0-9]+\.0$") | is_missing(cells)).all():
        return cells
    return pc.replace_substring_regex(cells, r"\.0$", "")


def _read_id_columns(table: Table, column_indices: list[int]) -> list[pa.Array]:
    """Return the columns of animal, sire and dam, with null for an unknown animal.

    0 is an ID only if it has a row and unknown parents have another code, as in a pedigree numbered from 0.
    """
    table.load_columns(column_indices)
    columns = [_restore_integers(table.read_text(index).cast(pa.string())) for index in column_indices]
    for cells in columns:
        if (is_rounded := match_pattern(cells, _SPREADSHEET_NUMBER_PATTERN)).any():
            row_index = int(is_rounded.argmax())
            raise InputError(
                f"{table.name}, {table.format_location(row_index)}: the ID {cells[row_index].as_py()!r} was rewritten "
                "by a spreadsheet, which can lose digits. Export the pedigree again with its IDs as text."
            )
    unknown_masks = [is_missing(cells) | match_pattern(cells, _UNKNOWN_PATTERN) for cells in columns]
    zero_masks = [match_pattern(cells, _ZERO_PATTERN) for cells in columns]
    if not (zero_masks[0].any() and (unknown_masks[1] & unknown_masks[2] & ~zero_masks[0]).any()):
        unknown_masks = list(map(np.logical_or, unknown_masks, zero_masks, strict=True))
    has_parents_only = unknown_masks[0] & ~(unknown_masks[1] & unknown_masks[2])
    if has_parents_only.any():
        row_index = int(has_parents_only.argmax())
        raise InputError(
            f"{table.name}, {table.format_location(row_index)}: the animal's ID is {columns[0][row_index].as_py()!r}, "
            "which means unknown, but it has parents. Give it another ID."
        )
    return [pc.if_else(mask, None, cells) for mask, cells in zip(unknown_masks, columns, strict=True)]


def _merge_rows(table: Table, ids: pa.Array, animals: np.ndarray, row_parents: np.ndarray) -> np.ndarray:
    """Return each animal's parents, from its row with the most known ones. Raise InputError if another contradicts it.

    `animals` (rows,) and `row_parents` (rows, 2) hold indices of `ids`, or -1.
    """
    ranked_rows = np.argsort(-(row_parents >= 0).sum(axis=1), kind="stable")
    ranked_rows = ranked_rows[animals[ranked_rows] >= 0]
    listed_animals, first_occurrences = np.unique(animals[ranked_rows], return_index=True)
    best_rows = np.zeros(len(ids), int)
    best_rows[listed_animals] = ranked_rows[first_occurrences]
    parents = np.full((len(ids), 2), UNKNOWN_PARENT, np.int32)
    parents[listed_animals] = row_parents[best_rows[listed_animals]]

    def find_agreeing_rows(expected: np.ndarray) -> np.ndarray:
        return ((row_parents == expected) | (row_parents < 0)).all(axis=1)

    is_conflicting = ~find_agreeing_rows(parents[animals]) & ~find_agreeing_rows(parents[animals, ::-1])
    if is_conflicting.any():
        animal = animals[is_conflicting.argmax()]
        row_indices = sorted([int(best_rows[animal]), int(is_conflicting.argmax())])
        first_cross, second_cross = (
            " x ".join(repr(ids[parent].as_py()) if parent >= 0 else "unknown" for parent in row_parents[row_index])
            for row_index in row_indices
        )
        raise InputError(
            f"{table.name}, {table.format_location(*row_indices)}: animal {ids[animal].as_py()!r} is listed twice, "
            f"with the parents {first_cross} and {second_cross}. Keep the correct row."
        )
    if duplicate_count := len(ranked_rows) - len(listed_animals):
        logger.info(f"{table.name}: {duplicate_count:,} repeated rows count once")
    return parents


def _create_loop_error(name: str, ids: pa.Array, parents: np.ndarray, is_unsorted: np.ndarray) -> InputError:
    """Name the animals of one loop. Each animal in the mask `is_unsorted` has a parent in it."""
    path: dict[int, int] = {}  # the position of each visited animal
    animal = int(is_unsorted.argmax())
    while animal not in path:
        path[animal] = len(path)
        animal = next(int(parent) for parent in parents[animal] if parent >= 0 and is_unsorted[parent])
    names = [repr(ids[member].as_py()) for member in list(path)[path[animal] :]]
    shown_names = names if len(names) <= _MAX_NAMED_ANIMALS else [*names[:_MAX_NAMED_ANIMALS], "..."]
    return InputError(
        f"{name}: the pedigree has a loop: {names[0]} is its own ancestor ({' -> '.join([*shown_names, names[0]])}, "
        "each an offspring of the next). Correct one of these parents, or write 0 for it."
    )


def _compute_generations(name: str, ids: pa.Array, parents: np.ndarray) -> np.ndarray:
    """Return each animal's longest distance from a founder. Raise InputError if the pedigree has a loop."""
    generations = np.full(len(parents) + 1, -1)
    generations[UNKNOWN_PARENT] = 0
    pending_indices = np.arange(len(parents))
    generation = 0
    while len(pending_indices):
        is_ready = (generations[parents[pending_indices]] >= 0).all(axis=1)
        if not is_ready.any():
            raise _create_loop_error(name, ids, parents, generations < 0)
        generations[pending_indices[is_ready]] = generation
        pending_indices = pending_indices[~is_ready]
        generation += 1
    return generations[:-1]


def read_pedigree(source: str | Path | pd.DataFrame) -> Pedigree:
    """Read, check and sort the pedigree in a file or a DataFrame. Its order does not depend on the order of the rows.

    A parent without a row is a founder. Each unknown parent is a different, unrelated and non-inbred founder.
    """
    table, column_indices = _open_pedigree(source)
    columns = _read_id_columns(table, column_indices)
    ids = pc.unique(pa.concat_arrays(columns)).drop_null().sort()
    if not len(ids):
        raise InputError(f"{table.name} has no animals.")
    animals, *parent_columns = (find_indices(cells, ids).astype(np.int32) for cells in columns)
    parents = _merge_rows(table, ids, animals, np.column_stack(parent_columns))
    generations = _compute_generations(table.name, ids, parents)
    order = np.argsort(generations, kind="stable")
    known_parent_counts = np.bincount((parents >= 0).sum(axis=1), minlength=3).tolist()
    counts = {
        "animals": len(ids),
        "founders": known_parent_counts[0],
        "with_one_parent": known_parent_counts[1],
        "parents_without_row": len(ids) - len(np.unique(animals[animals >= 0])),
    }
    logger.info(
        f"{table.name}: {len(ids):,} animals in {generations.max() + 1} generations; {counts['founders']:,} founders, "
        f"of which {counts['parents_without_row']:,} have no row; {counts['with_one_parent']:,} with one known parent"
    )
    add_counts({f"pedigree.{key}": count for key, count in counts.items()})
    return Pedigree(table.name, ids.take(order), reorder_parents(parents, order))
