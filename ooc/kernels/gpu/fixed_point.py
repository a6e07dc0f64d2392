"""Real matrices as 31-bit fixed point, split into the int8 digits that tensor cores multiply.

Each column has its own unit, so its rounding does not depend on the other columns. Sums of digits are exact, so they
do not depend on their order either.
"""

from typing import NamedTuple, Self

import torch

PANEL_WIDTH = 16  # columns that one program multiplies
DIGIT_COUNT = 4  # of base 256
_MAX_MAGNITUDE = 2**30
_DIGIT_BIAS = 0x808080  # carries into the next digit wherever a byte would be negative as int8


class FixedPointMatrix(NamedTuple):
    """A matrix whose entry (row, column) is units[column] * sum over d of 256^d digits[4 * column + d, row]."""

    digits: torch.Tensor  # int8 (padded columns * DIGIT_COUNT, rows)
    units: torch.Tensor  # float64 (columns,); NaN or infinite for a column that is not finite

    @classmethod
    def from_matrix(cls, matrix: torch.Tensor) -> Self:
        """Round `matrix` (rows, columns), and pad it with zero columns to a multiple of PANEL_WIDTH."""
        row_count, column_count = matrix.shape
        units = matrix.abs().amax(0).double() / _MAX_MAGNITUDE
        integers = matrix.new_zeros(row_count, column_count + -column_count % PANEL_WIDTH, dtype=torch.int32)
        integers[:, :column_count] = (matrix / units).nan_to_num_(0, 0, 0).round_()
        integers += _DIGIT_BIAS
        integers ^= _DIGIT_BIAS
        return cls(integers.view(torch.int8).T.contiguous(), units)

    @property
    def panel_count(self) -> int:
        return len(self.digits) // (PANEL_WIDTH * DIGIT_COUNT)

    def allocate_sums(self, *shape: int) -> torch.Tensor:
        """Return zeros of int64 (*shape, padded columns), for sums of this matrix's rows."""
        return self.digits.new_zeros(*shape, PANEL_WIDTH * self.panel_count, dtype=torch.int64)

    def scale_sums(self, sums: torch.Tensor) -> torch.Tensor:
        """Convert `sums` (..., padded columns) to float64 (..., columns)."""
        return sums[..., : len(self.units)] * self.units
