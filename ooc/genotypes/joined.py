"""Join the samples of several sources on their common variants, without copying genotypes to disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from ooc.genotypes.stripes import Stripes
from ooc.kernels.blocks import Block, CallBlock, DosageBlock
from ooc.kernels.encoding.bits import LOW_BITS
from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.products.lookup import VARIANTS_PER_WORD


class JoinInput(NamedTuple):
    """One source of a join, and the mapping from the joined variants to its variants."""

    stripes: Stripes  # the source's selected samples
    variant_indices: np.ndarray  # for each joined variant, its index in the source
    is_swapped: np.ndarray  # for each joined variant, whether the source's ALT is its REF


def _swap_alleles(block: Block, is_swapped: np.ndarray) -> None:
    """Recode `block` in place, so that the variants in the mask `is_swapped` count the other allele."""
    if isinstance(block, DosageBlock):
        rows = block.data[is_swapped]
        block.data[is_swapped] = np.where(rows == DOSAGE_MISSING, rows, 2 * DOSAGE_ONE - rows)
        return
    is_high_bit_swapped = np.zeros((len(block.data) * VARIANTS_PER_WORD, 2), bool)
    is_high_bit_swapped[: len(is_swapped), 1] = is_swapped
    swap_words = np.packbits(is_high_bit_swapped, bitorder="little").view("<u8")
    # Only codes 0 and 2 are exchanged: flip the high bit wherever the low bit is clear.
    block.data[:] ^= ((~block.data & LOW_BITS) << np.uint64(1)) & swap_words[:, None]


@dataclass(frozen=True, eq=False)
class JoinedReader:
    """A `BlockReader` that concatenates the samples of `inputs`."""

    inputs: Sequence[JoinInput]

    @cached_property
    def key(self) -> str:
        input_keys = [
            (source.stripes.key.encode(), source.variant_indices.tobytes(), source.is_swapped.tobytes())
            for source in self.inputs
        ]
        return xxhash.xxh3_128_hexdigest(b"".join(b"".join(input_key) for input_key in input_keys))

    @property
    def block_type(self) -> type[Block]:
        has_dosages = any(source.stripes.reader.block_type is DosageBlock for source in self.inputs)
        return DosageBlock if has_dosages else CallBlock

    @property
    def stripe_length(self) -> int:
        return min(source.stripes.reader.stripe_length for source in self.inputs)

    def read_stripe(self, stripe_index: int, sample_indices: np.ndarray | None) -> Block:
        variant_slice = slice(stripe_index * self.stripe_length, (stripe_index + 1) * self.stripe_length)
        arrays = []
        for source in self.inputs:
            unique_indices, inverse = np.unique(source.variant_indices[variant_slice], return_inverse=True)
            block = source.stripes.read_variants(unique_indices).take_variants(inverse)  # a copy: safe to modify
            _swap_alleles(block, source.is_swapped[variant_slice])
            if not isinstance(block, self.block_type):
                block = DosageBlock.from_calls(block)
            arrays.append(block.data)
        joined = self.block_type.from_data(np.hstack(arrays), len(inverse))
        return joined if sample_indices is None else joined.take_samples(sample_indices)
