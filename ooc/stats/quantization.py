"""Matrices stored as one byte per entry."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

_MAX_CODE = 127


class QuantizedMatrix(msgspec.Struct, frozen=True, eq=False):
    """The matrix `codes` * `steps`, where `steps` has the shape (1, columns) or (rows, 1)."""

    codes: np.ndarray  # int8 (rows, columns)
    steps: np.ndarray

    def __post_init__(self) -> None:
        row_count, column_count = self.codes.shape
        if self.steps.shape not in ((1, column_count), (row_count, 1)):
            raise ValueError(f"steps of shape {self.steps.shape} do not fit codes of shape {self.codes.shape}")

    @classmethod
    def from_values(cls, values: np.ndarray, *, axis: int = 0) -> Self:
        """Round `values` to 255 levels, which span the largest absolute value along `axis`."""
        steps = (np.abs(values).max(axis=axis, keepdims=True, initial=0) / _MAX_CODE).astype(np.float32)
        return cls(np.rint(values / np.where(steps > 0, steps, 1)).astype(np.int8), steps)

    @classmethod
    def concatenate_columns(cls, matrices: Sequence[Self]) -> Self:
        """Join `matrices`, each of which has a step per column."""
        return cls(np.hstack([matrix.codes for matrix in matrices]), np.hstack([matrix.steps for matrix in matrices]))

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the `rows`, given as indices, of a matrix with a step per row."""
        return type(self)(self.codes.take(rows, axis=0), self.steps[rows])

    def scale_rows(self, factors: np.ndarray | float) -> Self:
        """Return a matrix with a step per row times `factors`, a scalar or (rows,). It shares `codes`."""
        return type(self)(self.codes, (self.steps * np.reshape(factors, (-1, 1))).astype(np.float32))

    @property
    def column_count(self) -> int:
        return self.codes.shape[1]

    def take_leading_columns(self, count: int) -> Self:
        """Return a copy of the first `count` columns, of a matrix with a step per column."""
        return type(self)(self.codes[:, :count].copy(), self.steps[:, :count].copy())

    def decode(self, rows: np.ndarray | slice = slice(None), columns: slice = slice(None)) -> np.ndarray:
        """Return the selected `rows` and `columns` as float32."""
        return self.codes[rows, columns] * np.broadcast_to(self.steps, self.codes.shape)[rows, columns]
