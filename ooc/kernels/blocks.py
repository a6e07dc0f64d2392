"""A range of variants for all samples, as packed calls or as dosages, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ooc.kernels.encoding import bits
from ooc.kernels.encoding.dosages import (
    DEFAULT_CALL_TOLERANCE,
    DOSAGE_MISSING,
    DOSAGE_ONE,
    decode_dosages,
    round_dosages,
    sum_dosages,
)
from ooc.kernels.products import dosage_tiles, lookup
from ooc.kernels.simd.vectors import LANES

type PreparedProduct = Callable[[slice, np.ndarray], None]  # (samples, out): adds those rows of a product to `out`


class BlockMoments(NamedTuple):
    """Sums over the samples for a matrix V (samples, columns). Each is float64 (variants, columns)."""

    products: np.ndarray  # Z'V
    squares: np.ndarray  # (Z * Z)'V
    missing: np.ndarray  # the sum of V over the samples with a missing call


def as_float32(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` as writable, C-contiguous float32, so that each kernel is compiled for one array type."""
    return np.require(matrix, np.float32, ["C", "W"])


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """The (samples, variants) matrix Z = (copies of ALT - center) * scale, with 0 for a missing call."""

    data: np.ndarray  # the unscaled genotypes, with samples as the last axis
    center: np.ndarray  # float64 (variants,)
    scale: np.ndarray  # float64 (variants,)
    bytes_per_call: ClassVar[float]
    variants_per_row: ClassVar[int]  # of `data`

    @classmethod
    def from_data(cls, data: np.ndarray, variant_count: int) -> Self:
        """Wrap `data` as an unscaled block, with center 0 and scale 1."""
        return cls(data, np.zeros(variant_count), np.ones(variant_count))

    @classmethod
    def from_selections(
        cls, selections: Iterable[tuple[Block, np.ndarray]], variant_count: int, sample_count: int
    ) -> Self:
        """Concatenate the variants of `selections`, pairs (block, variant_indices), which are read one at a time."""
        result = cls.from_data(cls.allocate_data(variant_count, sample_count), variant_count)
        offset = 0
        for block, variant_indices in selections:
            target_slice = slice(offset, offset + len(variant_indices))
            cls._copy_variants(block.data, np.require(variant_indices, np.int64, ["C", "W"]), result.data, offset)
            result.center[target_slice] = block.center[variant_indices]
            result.scale[target_slice] = block.scale[variant_indices]
            offset = target_slice.stop
        return result

    @property
    def n_variants(self) -> int:
        return len(self.center)

    @property
    def n_samples(self) -> int:
        return self.data.shape[1]

    def with_scaling(self, center: np.ndarray, scale: np.ndarray) -> Self:
        return replace(self, center=center, scale=scale)

    def center_on_means(self) -> Self:
        """Return this block centered on each variant's mean over its samples, with scale 1."""
        called_count, alt_count, _ = self.compute_allele_sums().T
        return self.with_scaling(alt_count / np.maximum(called_count, 1), np.ones(self.n_variants))

    def take_samples(self, sample_indices: np.ndarray) -> Self:
        return replace(self, data=np.take(self.data, sample_indices, axis=1))

    def take_variants(self, variant_indices: np.ndarray) -> Self:
        return self.from_selections([(self, variant_indices)], len(variant_indices), self.n_samples)

    def slice_variants(self, variants: slice) -> Self:
        """Return a view of `variants`, whose bounds are multiples of `lookup.VARIANTS_PER_BLOCK`."""
        rows = slice(variants.start // self.variants_per_row, variants.stop // self.variants_per_row)
        return type(self)(self.data[rows], self.center[variants], self.scale[variants])

    def combine(self, weights: np.ndarray, out: np.ndarray) -> None:
        """Add Z `weights` (variants, columns) to `out`, float64 (samples, columns)."""
        self.prepare_product(weights)(slice(0, self.n_samples), out)

    def prepare_product(self, weights: np.ndarray) -> PreparedProduct:
        """Return `combine` for any slice of the samples. It skips the zero rows of `weights` if that is faster."""
        nonzero_indices = np.flatnonzero(weights.any(axis=1))
        panel_count = -(-weights.shape[1] // LANES)
        # Copying a variant costs about as much as multiplying it by one panel of columns.
        if len(nonzero_indices) * (panel_count + 1) >= self.n_variants * panel_count:
            return self._prepare_dense_product(as_float32(weights))
        if len(nonzero_indices):
            return self.take_variants(nonzero_indices)._prepare_dense_product(as_float32(weights[nonzero_indices]))
        return lambda samples, out: None

    @abstractmethod
    def correlate(self, columns: np.ndarray) -> np.ndarray:
        """Return Z'V as float64 (variants, columns), for V = `columns` (samples, columns)."""

    @abstractmethod
    def compute_moments(self, columns: np.ndarray, square_indices: Sequence[int] | None = None) -> BlockMoments:
        """Compute the three sums of `BlockMoments` in one pass, for V = `columns` (samples, columns).

        With `square_indices`, only those columns of the squares are defined, which saves time on dosages.
        """

    @abstractmethod
    def decode(self, missing: float = 0.0) -> np.ndarray:
        """Return Z' as dense float32 (variants, samples), with the value `missing` for a missing call."""

    @abstractmethod
    def compute_allele_sums(self) -> np.ndarray:
        """Return float64 (variants, 3): the count, sum and sum of squares of the non-missing copies of ALT."""

    @abstractmethod
    def count_missing_by_sample(self, variant_mask: np.ndarray | bool = True) -> np.ndarray:
        """Count each sample's missing calls at the variants in `variant_mask`: integers (samples,)."""

    @abstractmethod
    def to_calls(self, tolerance: float = DEFAULT_CALL_TOLERANCE) -> CallBlock:
        """Round to hard calls. A dosage more than `tolerance` copies from the nearest call becomes missing."""

    @staticmethod
    @abstractmethod
    def allocate_data(variant_count: int, sample_count: int) -> np.ndarray:
        """Allocate zeroed `data` for a block of this type."""

    @staticmethod
    @abstractmethod
    def _copy_variants(data: np.ndarray, variant_indices: np.ndarray, out: np.ndarray, offset: int, /) -> None:
        """Copy the variants `variant_indices` of `data` to the variants from `offset` of the zeroed `out`."""

    @abstractmethod
    def _prepare_dense_product(self, weights: np.ndarray) -> PreparedProduct:
        """Act as `prepare_product` without skipping rows, for `weights` from `as_float32`."""


class CallBlock(Block):
    """Hard calls. `data` has the layout of `words` in `products.lookup`."""

    bytes_per_call = 0.25
    variants_per_row = lookup.VARIANTS_PER_WORD
    allocate_data = staticmethod(bits.allocate_words)
    _copy_variants = staticmethod(bits.copy_variants)

    @classmethod
    def from_bed_rows(cls, bed_rows: np.ndarray, sample_count: int) -> Self:
        """Pack `bed_rows`, uint8 (variants, ceil(sample_count / 4)) in the encoding of .bed files."""
        words = cls.allocate_data(len(bed_rows), sample_count)
        bits.pack_bed_rows(np.require(bed_rows, np.uint8, ["C", "W"]), words)
        return cls.from_data(words, len(bed_rows))

    def compute_code_values(self, missing_value: float = 0.0) -> np.ndarray:
        """Return the value in Z of each code: float32 (padded variants, 4)."""
        code_values = np.zeros((lookup.VARIANTS_PER_WORD * len(self.data), 4), np.float32)
        for copies in range(3):
            code_values[: self.n_variants, copies] = (copies - self.center) * self.scale
        code_values[: self.n_variants, lookup.MISSING_CODE] = missing_value
        return code_values

    def count_codes(self) -> np.ndarray:
        """Count the samples with 0, 1 and 2 copies of ALT, and with a missing call: int64 (variants, 4)."""
        return bits.count_codes_by_variant(self.data)[: self.n_variants]

    def sum_by_sample(self, codes: Sequence[int], weights: np.ndarray) -> np.ndarray:
        """Sum `weights` (variants, k) over the variants where a sample's call is in `codes`: float64 (samples, k)."""
        code_values = np.zeros((lookup.VARIANTS_PER_WORD * len(self.data), 4), np.float32)
        code_values[: self.n_variants, codes] = 1
        sums = np.zeros((self.n_samples, weights.shape[1]))
        lookup.add_product(self.data, code_values, as_float32(weights), sums)
        return sums

    def correlate(self, columns: np.ndarray) -> np.ndarray:
        codings = self.compute_code_values()[None]
        return lookup.compute_transposed_product(self.data, codings, as_float32(columns), self.n_variants)[0]

    def compute_moments(self, columns: np.ndarray, square_indices: Sequence[int] | None = None) -> BlockMoments:
        code_values = self.compute_code_values()
        codings = np.stack([code_values, code_values**2, np.zeros_like(code_values)])
        codings[2, :, lookup.MISSING_CODE] = 1
        moments = lookup.compute_transposed_product(self.data, codings, as_float32(columns), self.n_variants)
        return BlockMoments(*moments)

    def decode(self, missing: float = 0.0) -> np.ndarray:
        out = np.empty((self.n_variants, self.n_samples), np.float32)
        bits.decode_calls(self.data, self.compute_code_values(missing), out)
        return out

    def compute_allele_sums(self) -> np.ndarray:
        return self.sum_counted_alleles(self.count_codes())

    @staticmethod
    def sum_counted_alleles(counts: np.ndarray) -> np.ndarray:
        """Return the result of `compute_allele_sums`, given the `counts` from `count_codes`."""
        return counts[:, :3] @ np.array([[1.0, 0, 0], [1, 1, 1], [1, 2, 4]])

    def count_missing_by_sample(self, variant_mask: np.ndarray | bool = True) -> np.ndarray:
        bit_mask = np.zeros((lookup.VARIANTS_PER_WORD * len(self.data), 2), bool)
        bit_mask[: self.n_variants, 0] = variant_mask
        return bits.count_missing_by_sample(self.data, np.packbits(bit_mask, bitorder="little").view(np.uint64))

    def to_calls(self, tolerance: float = DEFAULT_CALL_TOLERANCE) -> CallBlock:
        return self

    def _prepare_dense_product(self, weights: np.ndarray) -> PreparedProduct:
        return partial(lookup.add_product_rows, self.data, self.compute_code_values(), weights)


class DosageBlock(Block):
    """Dosages. `data` is uint16 (variants, samples)."""

    bytes_per_call = 2.0
    variants_per_row = 1

    @classmethod
    def from_calls(cls, block: Block) -> Self:
        """Convert a `block` of hard calls to dosages with the same scaling."""
        in_dosage_units = block.with_scaling(np.zeros(block.n_variants), np.full(block.n_variants, float(DOSAGE_ONE)))
        return cls(in_dosage_units.decode(DOSAGE_MISSING).astype(np.uint16), block.center, block.scale)

    @staticmethod
    def allocate_data(variant_count: int, sample_count: int) -> np.ndarray:
        return np.zeros((variant_count, sample_count), np.uint16)

    @staticmethod
    def _copy_variants(data: np.ndarray, variant_indices: np.ndarray, out: np.ndarray, offset: int, /) -> None:
        np.take(data, variant_indices, axis=0, out=out[offset : offset + len(variant_indices)], mode="clip")

    def correlate(self, columns: np.ndarray) -> np.ndarray:
        return dosage_tiles.compute_transposed_product(self.data, self.center, self.scale, as_float32(columns))

    def compute_moments(self, columns: np.ndarray, square_indices: Sequence[int] | None = None) -> BlockMoments:
        indices = list(range(columns.shape[1]) if square_indices is None else square_indices)
        return BlockMoments(
            *dosage_tiles.compute_moments(self.data, self.center, self.scale, as_float32(columns), indices)
        )

    def decode(self, missing: float = 0.0) -> np.ndarray:
        out = np.empty(self.data.shape, np.float32)
        decode_dosages(self.data, 0, self.center, self.scale, float(missing), out)
        return out

    def compute_allele_sums(self) -> np.ndarray:
        return sum_dosages(self.data)

    def count_missing_by_sample(self, variant_mask: np.ndarray | bool = True) -> np.ndarray:
        is_missing = self.data == DOSAGE_MISSING
        is_missing[~np.broadcast_to(variant_mask, self.n_variants)] = False
        return is_missing.sum(axis=0, dtype=np.int32)

    def to_calls(self, tolerance: float = DEFAULT_CALL_TOLERANCE) -> CallBlock:
        words = CallBlock.allocate_data(self.n_variants, self.n_samples)
        round_dosages(self.data, tolerance, words)
        return CallBlock(words, self.center, self.scale)

    def _prepare_dense_product(self, weights: np.ndarray) -> PreparedProduct:
        return dosage_tiles.prepare_product(self.data, self.center, self.scale, weights)
