"""Genotypes on the GPU, as the 2-bit codes of `kernels.gpu.code_products`.

A call is one code. A uint16 dosage is its eight digits of base 4, the highest of which is 3 only if it is missing. So
the same kernels multiply both, exactly.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from ooc.backends.gpu.device import Device
from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.encoding.dosages import DOSAGE_ONE
from ooc.kernels.gpu import code_products
from ooc.kernels.gpu.code_products import CODES_PER_BYTE, SAMPLE_ALIGNMENT

_DECODED_BYTES_PER_CALL = 16  # with temporaries
_MAX_FLOAT32_TERMS = 8192  # of a sum over samples, after which it continues in float64


class Encoding(NamedTuple):
    """An integer of `code_count` codes for each genotype. Its largest value means missing."""

    code_count: int
    unit: float  # in copies of ALT

    @property
    def missing_value(self) -> int:
        return 4**self.code_count - 1


_CALLS = Encoding(1, 1.0)
_DOSAGES = Encoding(8, 1 / DOSAGE_ONE)


class PackedStripe(NamedTuple):
    """The unscaled genotypes of one block."""

    rows: torch.Tensor  # uint8 (rows, padded samples)
    encoding: Encoding
    variant_count: int
    sample_count: int

    @classmethod
    def from_block(cls, block: Block, device: Device) -> Self:
        """Upload `block`, and split each row of its data into one row for each byte of an element."""
        data = np.ascontiguousarray(block.data)
        elements = device.upload(data.view(np.uint8)).view(len(data), block.n_samples, data.itemsize)
        rows = elements.new_zeros(len(data), data.itemsize, block.n_samples + -block.n_samples % SAMPLE_ALIGNMENT)
        rows[:, :, : block.n_samples] = elements.transpose(1, 2)
        encoding = _CALLS if isinstance(block, CallBlock) else _DOSAGES
        return cls(rows.flatten(0, 1), encoding, block.n_variants, block.n_samples)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def decode(self, center: torch.Tensor, scale: torch.Tensor, samples: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return Z' as float32 (variants, `samples`), scaled by `center` and `scale`, and its missing mask."""
        rows = self.rows[:, : self.sample_count][:, samples]
        if self.encoding == _CALLS:
            shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=rows.device)[:, None]
            integers = (rows[:, None] >> shifts).bitwise_and_(3).flatten(0, 1)[: self.variant_count]
        else:
            integers = rows[0::2] + 256 * rows[1::2].int()
        is_missing = integers == self.encoding.missing_value
        values = integers - (center / self.encoding.unit).float()[:, None]
        values *= (scale * self.encoding.unit).float()[:, None]
        return values.masked_fill_(is_missing, 0), is_missing


class ScaledStripe(NamedTuple):
    """A block on the device. `center` and `scale` are float64 (variants,)."""

    packed: PackedStripe
    center: torch.Tensor
    scale: torch.Tensor
    device: Device

    @classmethod
    def from_block(cls, block: Block, device: Device) -> Self:
        return cls(
            PackedStripe.from_block(block, device), device.upload(block.center), device.upload(block.scale), device
        )

    def iterate_tiles(self, max_length: int = _MAX_FLOAT32_TERMS) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Yield slices of at most `max_length` samples, each with the results of `PackedStripe.decode`."""
        affordable_length = self.device.batch_bytes // (_DECODED_BYTES_PER_CALL * len(self.center))
        tile_length = min(max_length, max(1, affordable_length))
        for start in range(0, self.packed.sample_count, tile_length):
            samples = slice(start, start + tile_length)
            yield samples, *self.packed.decode(self.center, self.scale, samples)

    def decode(self) -> torch.Tensor:
        """Return Z' as float32 (variants, samples)."""
        return torch.cat([values for _, values, _ in self.iterate_tiles(self.packed.sample_count)], dim=1)

    def compute_gram(self) -> np.ndarray:
        """Return Z'Z as float32 (variants, variants)."""
        terms = ((values @ values.T).double() for _, values, _ in self.iterate_tiles(8 * _MAX_FLOAT32_TERMS))
        return functools.reduce(torch.Tensor.add_, terms).float().cpu().numpy()


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray, step: int, device: Device) -> torch.Tensor:
    """Return the concatenation of `start` + `step` * arange(`length`) over `starts` and `lengths`, as int64."""
    offsets = device.upload(starts - step * (np.cumsum(lengths) - lengths))
    total_length = int(lengths.sum())
    repeated_offsets = offsets.repeat_interleave(device.upload(lengths), output_size=total_length)
    return repeated_offsets + step * torch.arange(total_length, device=offsets.device)


@dataclass(frozen=True)
class PackedGenotypes:
    """The (samples, variants) matrices X, of ALT copies with 0 for a missing call, and M, which is 1 where it is."""

    addresses: torch.Tensor  # int64 (rows,)
    code_indices: torch.Tensor  # int64 (variants, codes of a genotype), which skip the padding of each stripe
    stripes: Sequence[PackedStripe]  # the owners of the memory at `addresses`

    @classmethod
    def from_stripes(cls, stripes: Sequence[PackedStripe], device: Device) -> Self:
        """Concatenate `stripes`, which have one encoding and the same samples, without copying them."""
        code_count = stripes[0].encoding.code_count
        row_counts = np.array([len(stripe.rows) for stripe in stripes])
        code_counts = code_count * np.array([stripe.variant_count for stripe in stripes])
        first_addresses = np.array([stripe.rows.data_ptr() for stripe in stripes])
        first_codes = CODES_PER_BYTE * (np.cumsum(row_counts) - row_counts)
        return cls(
            _concatenate_ranges(first_addresses, row_counts, stripes[0].rows.shape[1], device),
            _concatenate_ranges(first_codes, code_counts, 1, device).view(-1, code_count),
            stripes,
        )

    def _compute_code_values(self) -> torch.Tensor:
        """Return the copies of ALT that 1 stands for in each code of a genotype: float64 (codes, 1)."""
        encoding = self.stripes[0].encoding
        exponents = torch.arange(encoding.code_count, dtype=torch.float64, device=self.addresses.device)
        return (encoding.unit * 4**exponents)[:, None]

    def sum_by_variant(self, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return X'V and M'V as float64 (variants, k), for V = `columns` (samples, k)."""
        code_values = self._compute_code_values()
        sums = code_products.sum_by_code(self.addresses, columns)
        missing_sums = sums[self.code_indices[:, -1], 1]
        alt_sums = (sums[self.code_indices, 0] * code_values).sum(1) - 3 * code_values.sum() * missing_sums
        return alt_sums, missing_sums

    def sum_by_sample(self, alt_weights: torch.Tensor, missing_weights: torch.Tensor) -> torch.Tensor:
        """Return X `alt_weights` + M `missing_weights` as float64 (samples, k). Both are float64 (variants, k)."""
        code_values = self._compute_code_values()
        weights = alt_weights.new_zeros(CODES_PER_BYTE * len(self.addresses), 2, alt_weights.shape[1])
        weights[self.code_indices, 0] = alt_weights[:, None] * code_values
        weights[self.code_indices[:, -1], 1] = missing_weights - 3 * code_values.sum() * alt_weights
        return code_products.sum_by_sample(self.addresses, weights, self.stripes[0].sample_count)


class ScaledGenotypes(NamedTuple):
    """Z = (X - (1 - M) center) scale. `center` and `scale` are float64 (variants, 1)."""

    packed: PackedGenotypes
    center: torch.Tensor
    scale: torch.Tensor

    def correlate(self, columns: torch.Tensor) -> torch.Tensor:
        """Return Z'V as float64 (variants, k), for V = `columns` (samples, k)."""
        alt_sums, missing_sums = self.packed.sum_by_variant(columns)
        return self.scale * (alt_sums - self.center * (columns.sum(0, dtype=torch.float64) - missing_sums))

    def combine(self, weights: torch.Tensor) -> torch.Tensor:
        """Return ZW as float64 (samples, k), for W = `weights` (variants, k)."""
        alt_weights = self.scale * weights
        mean_scores = self.center * alt_weights
        return self.packed.sum_by_sample(alt_weights, mean_scores) - mean_scores.sum(0)
