"""Phenotypes, covariates and folds, joined to a cohort."""

import copy
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError, format_suggestion
from ooc.formats.samples.sample_ids import IdColumns, join_rows, normalize_column_name, open_sample_table
from ooc.formats.samples.value_codes import (
    ValueRange,
    find_missing_codes,
    is_coding_changed,
    is_unit_changed,
    map_case_labels,
)
from ooc.formats.text.cells import ParsedNumbers, is_missing, match_pattern
from ooc.formats.text.table_reader import Table
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

MAX_LEVEL_COUNT = 1000  # of a categorical covariate
_MAX_CASE_LABEL_COUNT = 20  # spellings of case and control in one column
_PLINK_MISSING_CODE = -9
_NUMBER_WITH_UNIT = re.compile(r"([$€£]?) ?[-+]?\d[\d.,]* ?([^\d.,]*)")
# Missing only in a table of samples: in a table of variants, "-" is an allele.
_PLACEHOLDER_PATTERN = (
    r"(?i)^([-\x{2010}-\x{2015}\x{2212}]+|\?+|\*|\.+|n\.a\.?|n/a|nan|null|missing|#div/0!|#value!|#num!)$"
)
_SEX_COLUMN = re.compile(r"(reported|genetic|inferred)?(sex|gender)(code)?")
_CATEGORY_COLUMN = re.compile(r".*(batch|site|cent(er|re)|plate|array|chip|cohort|region|herd|location)(id|code)?")
# Normalized column names, in order of preference. plink2 writes PCn_AVG, PCn_SUM or SCOREn_AVG to an .sscore.
_PC_COLUMN_PATTERNS = (r"pc\d+", r"pc\d+avg", r".+avg", r".*\d+sum", r"(pca|ev|c|u|v|dim|.*principalcomponents?)\d+")
_NON_PC_COLUMNS = ("sid", "sol", "pat", "mat", "sex", "allelect", "nmissallelect", "denom", "namedalleledosagesum")


class SampleTable:
    """A `table` joined to `samples`. Columns are returned in sample order, with missing values for unlisted samples.

    A sample's rows must agree in every column or, with `may_repeat`, in those that are read.
    """

    def __init__(self, table: Table, ids: IdColumns, samples: pd.DataFrame, *, may_repeat: bool = False) -> None:
        self.name = table.name
        self.columns = [name for index, name in enumerate(table.columns) if name and index not in ids.indices]
        self._table = table
        self._ids = ids
        self._columns_by_key: dict[str, list[str]] = {}
        for name in self.columns:
            self._columns_by_key.setdefault(name.casefold(), []).append(name)
        if table.is_small:
            table.load_columns(range(len(table.columns)))

        sample_indices = join_rows(table, ids, samples)
        self._is_joined = sample_indices >= 0  # (table rows,)
        joined_rows = np.flatnonzero(self._is_joined)
        joined_samples, first_occurrences = np.unique(sample_indices[joined_rows], return_index=True)
        self._row_indices = np.full(len(samples), -1)  # (samples,): the sample's first row in the table, or -1
        self._row_indices[joined_samples] = joined_rows[first_occurrences]
        self.is_present: np.ndarray = self._row_indices >= 0
        # Each later row of a sample, paired with its first row.
        self._duplicate_row_indices = joined_rows[self._row_indices[sample_indices[joined_rows]] != joined_rows]
        self._original_row_indices = self._row_indices[sample_indices[self._duplicate_row_indices]]
        self.joined_sample_indices = sample_indices[joined_rows]  # of each joined row
        self.repeated_sample_indices = sample_indices[self._duplicate_row_indices]  # of each later row
        if not may_repeat:
            self.check_repeated_rows()

        counts = {
            "joined": len(joined_samples),
            "not_genotyped": len(sample_indices) - len(joined_rows),
            "not_listed": len(samples) - len(joined_samples),
        }
        message = (
            f"{self.name}: {counts['joined']:,} samples joined; {counts['not_genotyped']:,} rows have no genotypes; "
            f"{counts['not_listed']:,} genotyped samples have no row"
        )
        if (duplicate_count := len(self._duplicate_row_indices)) and not may_repeat:
            message += f"; {duplicate_count:,} repeated rows count once"
        logger.info(message)
        add_counts({f"{Path(self.name).name}.{key}": count for key, count in counts.items()})

    @property
    def has_header(self) -> bool:
        return self._table.has_header

    def _list_loaded_indices(self) -> list[int]:
        """Return the indices of the loaded columns that have a name and hold no IDs."""
        table = self._table
        return [
            index for index in sorted(table.loaded_indices) if table.columns[index] and index not in self._ids.indices
        ]

    def check_repeated_rows(self, advice: str = "") -> None:
        """Raise InputError, ending with `advice`, if two rows of one sample differ in a loaded column."""
        for index in self._list_loaded_indices():
            self._check_duplicate_rows(index, advice)

    def find_different_repeats(self, columns: Iterable[str] | None = None) -> np.ndarray:
        """Return the mask of the later rows that differ from their sample's first, in `columns` or any loaded one."""
        indices = self._list_loaded_indices() if columns is None else map(self._get_column_index, columns)
        is_different = np.zeros(len(self._duplicate_row_indices), bool)
        for index in indices:
            is_different |= ~self._compare_duplicate_rows(index)
        return is_different

    def _select_table_rows(self, row_indices: np.ndarray) -> Self:
        view = copy.copy(self)
        view._row_indices = row_indices
        view.is_present = row_indices >= 0
        view._duplicate_row_indices = view._original_row_indices = row_indices[:0]
        return view

    def expand_repeats(self) -> Self:
        """Return a view whose columns have a value for each joined row, as in `joined_sample_indices`."""
        return self._select_table_rows(np.flatnonzero(self._is_joined))

    def select_samples(self, sample_indices: np.ndarray) -> Self:
        """Return a view whose columns have a value for each of `sample_indices`, which may repeat."""
        view = self._select_table_rows(self._row_indices[sample_indices])
        view._duplicate_row_indices = self._duplicate_row_indices
        view._original_row_indices = self._original_row_indices
        return view

    def describe_row(self, index: int) -> str:
        """Return the start of a message on the value at `index` of a column that was read: its file, line and ID."""
        return self._format_error_prefix(int(self._row_indices[index]))

    def find_column(self, column: str) -> str | None:
        """Return the column name `column`, or else the only one that differs from it just in letter case.

        Without a header, COVARn is an alias of PHENOn.
        """
        key = column.casefold()
        if not self.has_header and key not in self._columns_by_key:
            key = key.replace("covar", "pheno")
        similar_names = self._columns_by_key.get(key, [])
        if column in similar_names or column in (self._table.columns[index] for index in self._ids.indices):
            return column
        return similar_names[0] if len(similar_names) == 1 else None

    def load_columns(self, columns: Iterable[str]) -> None:
        """Load `columns` in one pass. This is optional, and avoids one pass per column on a large file."""
        self._table.load_columns(map(self._get_column_index, columns))

    def read_numbers(self, column: str) -> np.ndarray:
        """Return `column` as float64 (samples,), with NaN for missing values and for -9."""
        return self._reorder_by_sample(self._validate_numbers(column, self._parse_column(column)))

    def read_trait(
        self, column: str, kind: Literal["auto", "quantitative", "binary"] = "auto"
    ) -> tuple[np.ndarray, bool]:
        """Return `column` as float64 (samples,), and whether it is binary. Cases are recoded to 1 and controls to 0."""
        parsed = self._parse_column(column)
        case_status = self._read_case_labels(column, parsed) if parsed.is_unreadable.any() else None
        values = self._validate_numbers(column, parsed) if case_status is None else case_status
        self._require_values(column, values)
        self._check_missing_codes(column, values)
        # The coding is inferred from the whole table, so that it does not depend on which samples are genotyped.
        codes = set(np.unique(values[~np.isnan(values)])[:4].tolist())
        if kind == "quantitative" or (kind == "auto" and not codes <= {0, 1, 2}):
            return self._reorder_by_sample(values), False
        if not codes <= {0, 1, 2}:
            row_index = int((~np.isnan(values) & ~np.isin(values, (0, 1, 2))).argmax())
            raise InputError(
                f"{self._format_error_prefix(row_index)} {column} = {values[row_index]:g}, "
                "but a binary trait is coded 0/1 or 1/2. If it is a measurement, pass --trait-type quantitative."
            )
        if kind == "auto" and codes >= {0, 2}:
            raise InputError(
                f"{self.name}: {column} has the values {', '.join(f'{code:g}' for code in sorted(codes))}. "
                "Pass --trait-type binary if 1 is a control, 2 a case and 0 missing, as in PLINK, "
                "or --trait-type quantitative if they are counts or grades."
            )
        control_code = 1 if 2 in codes else 0
        values = self._reorder_by_sample(values) - control_code
        is_unknown = values < 0
        values[is_unknown] = np.nan
        case_count = int((values == 1).sum())
        control_count = int((values == 0).sum())
        logger.info(
            f"{column} is binary: {case_count:,} cases ({control_code + 1}) "
            f"and {control_count:,} controls ({control_code})"
            + (f"; {is_unknown.sum():,} with 0 are missing" if is_unknown.any() else "")
        )
        add_counts({f"{column}.cases": case_count, f"{column}.controls": control_count})
        return values, True

    def read_covariate(self, column: str, *, categorical: bool = False) -> np.ndarray | pd.Categorical:
        """Read a training covariate: as categories if it is text or `categorical` is set, otherwise as numbers."""
        if categorical or self._is_categorical(column, self._parse_column(column)):
            labels = self.read_categorical_covariate(column)
            self._check_levels(column, labels, is_declared=categorical)
            levels = labels.categories
            logger.info(
                f"{self.name}: covariate {column} is categorical, with {len(levels):,} levels "
                f"({', '.join(level[:30] for level in levels[:5])}{', ...' if len(levels) > 5 else ''}); "
                f"{(labels.isna() & self.is_present).sum():,} missing"
            )
            return labels
        values = self.read_numeric_covariate(column)
        distinct_values = np.unique(values[~np.isnan(values)])
        if not len(distinct_values):
            raise InputError(f"{self.name}: no genotyped sample has a value of {column}.")
        logger.info(
            f"{self.name}: covariate {column} is numeric, with {len(distinct_values):,} distinct values from "
            f"{distinct_values[0]:g} to {distinct_values[-1]:g}; "
            f"{(np.isnan(values) & self.is_present).sum():,} missing"
        )
        if (
            len(distinct_values) > 2
            and (distinct_values == distinct_values.round()).all()
            and _CATEGORY_COLUMN.fullmatch(normalize_column_name(column))
        ):
            logger.warning(
                f"{column} is fitted as a linear trend. If its numbers are labels, add --categorical {column}"
            )
        return values

    def read_numeric_covariate(self, column: str, training_range: ValueRange | None = None) -> np.ndarray:
        """Return float64 (samples,), NaN where missing. Raise InputError for a missing-value code such as 999.

        `training_range` is the column's `compute_value_range` in the training data of the model being applied.
        """
        values = self._validate_numbers(column, self._parse_column(column))
        values = np.where(self._find_unknown_sex(column, values), np.nan, values)
        self._check_missing_codes(column, values, training_range)
        if training_range and is_unit_changed(values, training_range):
            raise InputError(
                f"{self.name}: {column} runs from {np.nanmin(values):g} to {np.nanmax(values):g}, but the training "
                f"values run from {training_range[0]:g} to {training_range[1]:g}. Convert it to the unit of training."
            )
        return self._reorder_by_sample(values)

    def read_categorical_covariate(self, column: str, training_levels: Collection[str] = ()) -> pd.Categorical:
        """Return each sample's category. Raise InputError if the coding is not that of a model's `training_levels`."""
        labels = self.read_labels(column)
        if "0" in labels.categories and self._find_unknown_sex(column, self._parse_column(column).values).any():
            labels = labels.remove_categories("0")
        if is_coding_changed(labels.categories, training_levels):
            raise InputError(
                f"{self.name}: {column} is coded {'/'.join(level[:30] for level in labels.categories[:6])}, but the "
                f"model was fitted with the coding {'/'.join(list(training_levels)[:6])}. Recode the column as in "
                "training, with NA for unknown values."
            )
        return labels

    def _check_levels(self, column: str, labels: pd.Categorical, *, is_declared: bool) -> None:
        """Raise InputError unless `labels` can be fitted as categories. `is_declared` is set by --categorical."""
        level_count = len(labels.categories)
        sample_count = int(labels.notna().sum())
        if not level_count:
            raise InputError(f"{self.name}: no genotyped sample has a value of {column}.")
        example = labels.categories[0][:60]
        if level_count > MAX_LEVEL_COUNT or level_count > max(20, sample_count // 2):
            raise InputError(
                f"{self.name}: {column} {'has labels' if is_declared else 'is text'}, such as {example!r}, with "
                f"{level_count:,} different values among {sample_count:,} samples: too many for categories (at most "
                f"{MAX_LEVEL_COUNT:,}, and one for every two samples). "
                "Use it as a numeric covariate, or group its values."
            )
        units = {match and match.groups() for match in map(_NUMBER_WITH_UNIT.fullmatch, labels.categories)}
        if not is_declared and level_count > 4 and len(units) == 1 and any(units.pop() or ()):
            raise InputError(
                f"{self.name}: {column} has numbers with a unit, such as {example!r}. "
                f"Remove the unit or, if they are categories, pass --categorical {column}."
            )

    def _find_unknown_sex(self, column: str, values: np.ndarray) -> np.ndarray:
        """Return a mask of the rows with PLINK's code for unknown sex: 0 in a sex column that also has 1 and 2."""
        is_sex_column = _SEX_COLUMN.fullmatch(normalize_column_name(column))
        if not is_sex_column or np.unique(values[values >= 0]).tolist() != [0, 1, 2]:
            return np.zeros(len(values), bool)
        unknown_count = int((self._is_joined & (values == 0)).sum())
        logger.info(f"{self.name}: {unknown_count:,} values of 0 in {column}, beside 1 and 2, are missing, as in PLINK")
        add_counts({f"{column}.missing_as_0": unknown_count})
        return values == 0

    def read_pcs(self) -> pd.DataFrame:
        """Return the columns named as PCs, in order, or else every column that is not PLINK's metadata."""
        columns = [name for name in self.columns if normalize_column_name(name) not in _NON_PC_COLUMNS]
        for pattern in _PC_COLUMN_PATTERNS:
            if pc_columns := [name for name in columns if re.fullmatch(pattern, normalize_column_name(name))]:
                columns = sorted(pc_columns, key=get_natural_sort_key)
                break
        if not columns:
            raise InputError(f"{self.name} has no PCs. Name their columns PC1, PC2, ...")
        self.load_columns(columns)
        logger.info(f"{self.name}: {len(columns):,} PCs, from the columns {columns[0]} to {columns[-1]}")
        pcs = {name: self._validate_numbers(name, self._parse_column(name)) for name in columns}
        for name, values in pcs.items():
            self._check_missing_codes(name, values)
        return pd.DataFrame({name: self._require_values(name, values) for name, values in pcs.items()})

    def read_labels(self, column: str) -> pd.Categorical:
        """Return `column` as string categories (samples,), with levels in natural order: 10 follows 9."""
        cells = self._read_text(column)
        parsed = self._parse_column(column)
        missing_mask = self._find_missing(parsed)
        is_text = parsed.is_unreadable & self._is_joined
        if 0 < 10 * is_text.sum() <= (~missing_mask & self._is_joined).sum():
            row_index = int(is_text.argmax())
            cell = cells[row_index].as_py()[:60]
            logger.warning(f"{self._format_error_prefix(row_index)} {column} = {cell!r}, where most have a number")
        encoded = pc.dictionary_encode(
            cells.take(pa.array(self._row_indices, mask=~self.is_present | missing_mask[self._row_indices]))
        )
        names = [unicodedata.normalize("NFKC", name) for name in encoded.dictionary.to_pylist()]
        # pandas and spreadsheets write 3 as 3.0 or 3E+00. A plain 03 stays as it is.
        if all(re.fullmatch(r"[0-9]+([.,]0{1,2})?|[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}", name) for name in names):
            names = [name if name.isdecimal() else f"{float(name.replace(',', '.')):.15g}" for name in names]
        levels = pd.Index(sorted(set(names), key=get_natural_sort_key), dtype="str")
        # Labels with more levels than this are generated IDs, such as family IDs, and are not checked for typos.
        if len(levels) <= MAX_LEVEL_COUNT and (keys := levels.map(normalize_label)).has_duplicates:
            first_label, second_label = levels[keys == keys[keys.duplicated()][0]][:2]
            raise InputError(
                f"{self.name}: {column} has both {first_label[:60]!r} and {second_label[:60]!r}. "
                "Spell them alike if they are one category, and rename one if they are two."
            )
        codes = np.append(levels.get_indexer(names), -1)[encoded.indices.fill_null(-1).to_numpy()]
        return pd.Categorical.from_codes(codes, levels)

    def _get_column_index(self, column: str) -> int:
        if (heading := self.find_column(column)) is None:
            raise InputError(f"{self.name} has no column {column!r}. {format_suggestion(column, self.columns)}")
        return self._table.get_column_index(heading)

    def _read_text(self, column: str) -> pa.Array:
        index = self._get_column_index(column)
        self._check_duplicate_rows(index)
        return self._table.read_text(index)

    def _parse_column(self, column: str) -> ParsedNumbers:
        """Parse `column` as numbers. Placeholders such as "-" are missing, except in a column of "+" and "-"."""
        cells = self._read_text(column)
        parsed = self._table.parse_column(self._get_column_index(column))
        if not parsed.is_unreadable.any() or pc.any(pc.equal(cells, "+")).as_py():
            return parsed
        return replace(parsed, is_unreadable=parsed.is_unreadable & ~match_pattern(cells, _PLACEHOLDER_PATTERN))

    def _find_missing(self, parsed: ParsedNumbers) -> np.ndarray:
        """Return a mask of the rows with a missing marker, a placeholder or -9."""
        is_marker = np.isnan(parsed.values) & ~parsed.is_unreadable & ~parsed.is_ambiguous
        return is_marker | (parsed.values == _PLINK_MISSING_CODE)

    def _reorder_by_sample(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` (table rows,) to (samples,), with NaN for samples without a row."""
        return np.where(self.is_present, values[self._row_indices], np.nan)

    def _require_values(self, column: str, values: np.ndarray) -> np.ndarray:
        """Return `values` (table rows,) in sample order. Raise InputError if all of them are missing."""
        values = self._reorder_by_sample(values)
        if np.isnan(values).all():
            raise InputError(f"{self.name}: no genotyped sample has a value of {column}.")
        return values

    def _get_sample_id(self, row_index: int) -> str:
        return self._table.read_text(self._ids.iid_index)[row_index].as_py()

    def _format_error_prefix(self, row_index: int) -> str:
        return f"{self.name}, {self._table.format_location(row_index)}: sample {self._get_sample_id(row_index)!r} has"

    def _compare_duplicate_rows(self, column_index: int) -> np.ndarray:
        """Return the mask of the later rows that equal their sample's first row in column `column_index`."""
        originals = self._original_row_indices
        duplicates = self._duplicate_row_indices
        cells = self._table.read_text(column_index)
        values = self._table.parse_column(column_index).values
        missing_mask = is_missing(cells)
        is_equal = pc.equal(cells.take(originals), cells.take(duplicates)).to_numpy(zero_copy_only=False)
        return (
            is_equal | (values[originals] == values[duplicates]) | (missing_mask[originals] & missing_mask[duplicates])
        )

    def _check_duplicate_rows(self, column_index: int, advice: str = "") -> None:
        """Raise InputError, ending with `advice`, if two rows of one sample differ in column `column_index`."""
        if not len(self._duplicate_row_indices):
            return
        is_equal = self._compare_duplicate_rows(column_index)
        if not is_equal.all():
            cells = self._table.read_text(column_index)
            first_row = int(self._original_row_indices[is_equal.argmin()])
            second_row = int(self._duplicate_row_indices[is_equal.argmin()])
            raise InputError(
                f"{self.name}, {self._table.format_location(first_row, second_row)}: "
                f"sample {self._get_sample_id(first_row)!r} is listed twice, with "
                f"{self._table.columns[column_index]} = {cells[first_row].as_py()[:60]!r} and "
                f"{cells[second_row].as_py()[:60]!r}. Keep one row for each sample.{advice}"
            )

    def _validate_numbers(self, column: str, parsed: ParsedNumbers) -> np.ndarray:
        """Return the `parsed` values (table rows,) with NaN for -9. Raise InputError if a joined row is invalid."""
        is_invalid = (parsed.is_unreadable | parsed.is_ambiguous) & self._is_joined
        if is_invalid.any():
            row_index = int(is_invalid.argmax())
            description = self._table.describe_invalid_number(self._get_column_index(column), parsed, row_index)
            raise InputError(f"{self._format_error_prefix(row_index)} {description}")
        values = parsed.values
        is_code = values == _PLINK_MISSING_CODE
        if code_count := int((is_code & self._is_joined).sum()):
            is_near_code = ~is_code & (np.abs(values - _PLINK_MISSING_CODE) <= 1)
            if is_near_code.any():
                row_index = int((is_code & self._is_joined).argmax())
                raise InputError(
                    f"{self._format_error_prefix(row_index)} {column} = -9, which may mean missing or be real: "
                    f"{self._table.format_location(int(is_near_code.argmax()))} has {values[is_near_code][0]:g}. "
                    "Write NA where it is missing and -9.000001 where it is real."
                )
            logger.info(f"{self.name}: {code_count:,} values of -9 in {column} are taken as missing")
            add_counts({f"{column}.missing_as_minus_9": code_count})
        return np.where(is_code, np.nan, values)

    def _check_missing_codes(self, column: str, values: np.ndarray, training_range: ValueRange | None = None) -> None:
        """Raise InputError if a genotyped sample has a code such as -999. `values` has an entry per table row."""
        codes = find_missing_codes(values, training_range)
        is_code = np.isin(values, codes)
        if not (is_code & self._is_joined).any():
            return
        row_index = int((is_code & self._is_joined).argmax())
        other_values = values[~is_code & ~np.isnan(values)]
        minimum, maximum = training_range or (other_values.min(), other_values.max())
        value = values[row_index]
        raise InputError(
            f"{self._format_error_prefix(row_index)} {column} = {value:.12g}, which looks like a code for missing: the "
            f"{'training' if training_range else 'other'} values run from {minimum:g} to {maximum:g}, and "
            f"{(is_code & self._is_joined).sum():,} samples have {' or '.join(f'{code:.12g}' for code in codes)}. "
            f"Write NA where it is missing and {value + math.copysign(1e-6, value):.6f} where it is real."
        )

    def _read_case_labels(self, column: str, parsed: ParsedNumbers) -> np.ndarray | None:
        """Return 0, 1 or NaN for each table row if `column` has labels such as case and control, otherwise None."""
        encoded = pc.dictionary_encode(pc.if_else(self._find_missing(parsed), None, self._read_text(column)))
        if len(encoded.dictionary) > _MAX_CASE_LABEL_COUNT:
            return None
        labels = encoded.dictionary.to_pylist()
        if (status_by_label := map_case_labels(labels)) is None:
            if len(labels) == 2 and np.isnan(parsed.values).all():
                raise InputError(
                    f"{self.name}: {column} has the labels {labels[0][:60]!r} and {labels[1][:60]!r}, which do not "
                    "say which is the case. Write 1 for cases and 0 for controls."
                )
            return None
        readings = ", ".join(f"{label} is read as {status}" for label, status in status_by_label.items())
        logger.info(f"{self.name}: in {column}, {readings}")
        return np.array([*map(status_by_label.get, labels), np.nan])[encoded.indices.fill_null(-1).to_numpy()]

    def _is_categorical(self, column: str, parsed: ParsedNumbers) -> bool:
        """Return whether `column` has a categorical dtype or is mostly text."""
        if self._table.has_categorical_dtype(self._get_column_index(column)):
            return True
        # A mostly numeric column stays numeric: typos such as "6o", "<5" or "unknown" must not make each age a level.
        numbers = parsed.values[~np.isnan(parsed.values) & (parsed.values != _PLINK_MISSING_CODE)]
        text_cells = self._read_text(column).filter(parsed.is_unreadable)
        has_more_numeric_levels = len(np.unique(numbers)) > len(pc.unique(text_cells))
        return len(text_cells) > len(numbers) + parsed.is_ambiguous.sum() and not has_more_numeric_levels


def normalize_label(label: str) -> str:
    """Return `label` without differences in letter case, whitespace or a trailing period."""
    return " ".join(label.casefold().split()).removesuffix(".")


def get_natural_sort_key(label: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a key that sorts the numbers within `label` by value, so that 10 follows 9."""
    key: list[str | tuple[int, str]] = []
    for index, token in enumerate(re.split(r"([0-9]+)", label)):
        if index % 2:  # re.split puts the digit groups at odd indices
            digits = token.lstrip("0")
            key.append((len(digits), digits))
        else:
            key.append(token)
    return key, label


def read_sample_table(
    source: str | Path | pd.DataFrame, samples: pd.DataFrame, *, may_repeat: bool = False
) -> SampleTable:
    """Join a file or a DataFrame to `samples`, which has the text columns FID and IID."""
    return SampleTable(*open_sample_table(source, samples, has_values=True), samples, may_repeat=may_repeat)
