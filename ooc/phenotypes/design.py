"""The design matrix of the covariates, and traits paired with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from ooc.errors import InputError, format_suggestion
from ooc.phenotypes.collinearity import orthogonalize_collinear_columns
from ooc.stats.regression import compute_whitening_matrix

if TYPE_CHECKING:
    from ooc.phenotypes.records import TraitRecords

COVARIATES_TERM = "covariates"
PCS_TERM = "pcs"
_TIE_BREAK_PENALTY = 1e-6  # ridge penalty that determines the coefficients on which no row depends


@dataclass(frozen=True)
class DesignColumn:
    """The column (value - center) / standard_deviation, where value is the covariate or the indicator of `level`."""

    term: str
    name: str
    level: str | None = None
    center: float = 0.0
    standard_deviation: float = 1.0


class BasisChange(NamedTuple):
    """The design's columns `indices` hold the standardized covariates times `transform`."""

    indices: list[int]
    transform: np.ndarray


def count_design_columns(covariates: pd.DataFrame) -> int:
    """Return the number of design columns for `covariates`: one for a number, and levels - 1 for a category."""
    return sum(
        max(cells.nunique() - 1, 0) if isinstance(cells.dtype, pd.CategoricalDtype) else 1
        for _, cells in covariates.items()
    )


def _standardize_column(values: np.ndarray, term: str, name: str) -> tuple[DesignColumn, np.ndarray]:
    """Return the column's description, and `values` with mean 0 and variance 1, and 0 in place of NaN."""
    observed_values = values[~np.isnan(values)]
    if not len(observed_values):
        column = DesignColumn(term, name)
    elif observed_values.std() <= 1e-12 * abs(observed_values.mean()):  # constant up to rounding
        column = DesignColumn(term, name, center=float(observed_values[0]))
    else:
        column = DesignColumn(
            term, name, center=float(observed_values.mean()), standard_deviation=float(observed_values.std())
        )
    return column, np.nan_to_num((values - column.center) / column.standard_deviation)


def _fill_indicators(out: np.ndarray, labels: pd.Categorical, term: str, name: str) -> list[DesignColumn]:
    """Write standardized indicators of every level but the first to `out` (samples, levels - 1), and describe them."""
    if not out.shape[1]:
        return []
    codes = labels.codes
    frequencies = np.bincount(codes[codes >= 0])[1:] / (codes >= 0).sum()
    standard_deviations = np.sqrt(frequencies * (1 - frequencies))
    out[:] = (-frequencies / standard_deviations).astype(np.float32)
    row_indices = np.flatnonzero(codes > 0)
    column_indices = codes[row_indices] - 1
    out[row_indices, column_indices] = ((1 - frequencies) / standard_deviations).astype(np.float32)[column_indices]
    out[codes < 0] = 0
    return [
        DesignColumn(term, name, level, float(frequency), float(standard_deviation))
        for level, frequency, standard_deviation in zip(
            labels.categories[1:], frequencies, standard_deviations, strict=True
        )
    ]


@dataclass(frozen=True, eq=False)
class Design:
    """An intercept, then named groups of columns ("terms"). `is_complete` marks rows without missing values.

    A numeric covariate that is nearly collinear with earlier ones is stored as its standardized residual on them,
    which spans the same space. `restore_coefficients` converts coefficients back to the columns as described.
    """

    matrix: np.ndarray  # float64 (samples, columns)
    columns: tuple[DesignColumn, ...]
    is_complete: np.ndarray  # bool (samples,)
    levels: Mapping[str, tuple[str, ...]]  # of each categorical covariate; the first has no column
    basis_changes: tuple[BasisChange, ...] = ()
    row_indices: np.ndarray | None = None  # of each row before `select_rows`; None if there was no selection

    @classmethod
    def from_intercept(cls, sample_count: int) -> Self:
        """Return a design with only the intercept column."""
        columns = (DesignColumn(COVARIATES_TERM, "intercept"),)
        return cls(np.ones((sample_count, 1)), columns, np.ones(sample_count, bool), {})

    def add_term(self, term: str, covariates: pd.DataFrame) -> Self:
        """Return this design with standardized columns for `covariates` (samples, any) appended as `term`."""
        columns = list(self.columns)
        levels = dict(self.levels)
        matrix = np.empty((len(self.matrix), len(columns) + count_design_columns(covariates)))
        matrix[:, : len(columns)] = self.matrix
        numeric_indices = [0]
        numeric_names = []
        for name, cells in covariates.items():
            if isinstance(cells.dtype, pd.CategoricalDtype):
                labels = cells.array.remove_unused_categories()
                levels[name] = tuple(labels.categories)
                indicators = matrix[:, len(columns) : len(columns) + max(len(levels[name]) - 1, 0)]
                columns += _fill_indicators(indicators, labels, term, name)
            else:
                column, values = _standardize_column(cells.to_numpy(float), term, name)
                # Rounded as the kernels will round it, so that both sides of a regression see the same numbers.
                matrix[:, len(columns)] = values.astype(np.float32)
                numeric_indices.append(len(columns))
                numeric_names.append(name)
                columns.append(column)
        is_complete = self.is_complete & covariates.notna().all(axis=1).to_numpy()
        basis_changes = self.basis_changes
        if term == COVARIATES_TERM and len(numeric_names) > 1 and is_complete.sum() > len(numeric_indices):
            raw_values = covariates.loc[is_complete, numeric_names].to_numpy(float)
            centers = np.array([columns[index].center for index in numeric_indices[1:]])
            scales = np.array([columns[index].standard_deviation for index in numeric_indices[1:]])
            if (result := orthogonalize_collinear_columns(raw_values, centers, scales)) is not None:
                conditioned_matrix, transform = result
                matrix[np.ix_(is_complete, np.array(numeric_indices))] = conditioned_matrix.astype(np.float32)
                basis_changes += (BasisChange(numeric_indices, transform),)
        return type(self)(matrix, tuple(columns), is_complete, levels, basis_changes, self.row_indices)

    def restore_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert `coefficients` (columns,) of `matrix` to those of the standardized covariates in `columns`."""
        restored = np.array(coefficients, float)
        for indices, transform in self.basis_changes:
            restored[indices] = transform @ restored[indices]
        return restored

    def get_column_indices(self, terms: Sequence[str] = ()) -> tuple[int, ...]:
        """Return the sorted column indices of the covariates and of `terms`. The term "pcs:2" is the first two PCs.

        The term "pcs" is valid even if the design has no PCs.
        """
        indices_by_term: dict[str, list[int]] = {PCS_TERM: []}
        for index, column in enumerate(self.columns):
            indices_by_term.setdefault(column.term, []).append(index)
        pc_indices = indices_by_term[PCS_TERM]
        selected_indices = set(indices_by_term[COVARIATES_TERM])
        for term in terms:
            name, _, pc_count = term.partition(":")
            if name == PCS_TERM and pc_count.isdecimal():
                if int(pc_count) > len(pc_indices):
                    raise InputError(
                        f"The term {term} needs {pc_count} PCs, but there are {len(pc_indices)}. Raise --pcs."
                    )
                selected_indices.update(pc_indices[: int(pc_count)])
            elif term in indices_by_term:
                selected_indices.update(indices_by_term[term])
            else:
                raise InputError(f"No term is called {term!r}. {format_suggestion(term, sorted(indices_by_term))}")
        return tuple(sorted(selected_indices))

    def get_row_indices(self) -> np.ndarray:
        """Return the index that each row had before any `select_rows`."""
        return np.arange(len(self.matrix)) if self.row_indices is None else self.row_indices

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the design for `rows` (indices or a mask), keeping the centers and scales of the full design."""
        row_indices = self.get_row_indices()[rows]
        return replace(self, matrix=self.matrix[rows], is_complete=self.is_complete[rows], row_indices=row_indices)


@dataclass(frozen=True, eq=False)
class Trait:
    """One trait's values (samples,) and the design matrix of its covariates."""

    name: str
    values: np.ndarray  # NaN where the trait or a covariate is missing; 0 or 1 if binary
    is_binary: bool
    design: Design
    records: TraitRecords | None = None  # if set, `values` are their weighted means

    @property
    def has_record_effects(self) -> bool:
        """Whether `values` need adjusting, in each training set, for effects that apply to records."""
        return self.records is not None and self.records.has_record_effects

    @property
    def is_observed(self) -> np.ndarray:
        return ~np.isnan(self.values)


def compute_minimal_extrapolation_map(training_gram: np.ndarray, full_gram: np.ndarray) -> np.ndarray:
    """Return a (columns, columns) matrix that maps coefficients to ones with the same fitted training values.

    `training_gram` and `full_gram` are X'X over the training rows and over all rows. A level that is absent from
    the training rows makes the coefficients non-unique, and an arbitrary solution can predict thousands of times the
    trait's mean for it. The mapped coefficients minimize the distance of the predictions from the training mean,
    whichever level is the reference.
    """
    identity = np.eye(len(training_gram))
    whitening = compute_whitening_matrix(training_gram)
    nullity = len(training_gram) - len(whitening)
    if nullity == 0:
        return identity
    null_basis = np.linalg.svd(identity - whitening.T @ whitening @ training_gram)[0][:, :nullity]
    centering = identity - np.outer(identity[0], training_gram[0] / training_gram[0, 0])
    cost = centering.T @ full_gram @ centering / full_gram[0, 0] + _TIE_BREAK_PENALTY * np.diag(1 - identity[0])
    return identity - null_basis @ np.linalg.solve(null_basis.T @ cost @ null_basis, null_basis.T @ cost)
