"""A view of genotypes whose stripes are the sampler's LD blocks, whatever the stripes of the file or store are."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block

BLOCK_LENGTH = 512  # variants, unless a block would exceed _MAX_BLOCK_BYTES
_MIN_BLOCK_LENGTH = 64
_MAX_BLOCK_BYTES = 2**26  # every thread holds a block


def _get_field_values(record: Any, record_class: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record_class)}


@dataclass(frozen=True, eq=False, kw_only=True)
class LdBlocks(Stripes):
    """Consecutive blocks of `block_length` variants, which are cut from the cached stripes of `source_stripes`."""

    source_stripes: Stripes

    @property
    def block_length(self) -> int:
        affordable_length = int(_MAX_BLOCK_BYTES * len(self.variant_indices) // max(self.source_stripes.nbytes, 1))
        return min(max(affordable_length - affordable_length % _MIN_BLOCK_LENGTH, _MIN_BLOCK_LENGTH), BLOCK_LENGTH)

    @cached_property
    def key(self) -> str:
        return f"{self.source_stripes.key}-blocks-{self.block_length}"

    @cached_property
    def offsets(self) -> list[int]:
        return [*range(0, len(self.variant_indices), self.block_length), len(self.variant_indices)]

    @property
    def is_cacheable(self) -> bool:
        """Whether this process can cache the blocks without evicting the stripes that they are cut from."""
        return 2 * self.nbytes <= BLOCK_CACHE.max_bytes

    def __getitem__(self, stripe_index: int) -> Block:
        variant_slice = self.get_variant_slice(stripe_index)

        def cut_block() -> Block:
            return self.source_stripes.take_variants(np.arange(variant_slice.start, variant_slice.stop))

        if not self.is_cacheable:
            return cut_block()
        return self._wrap_data(BLOCK_CACHE.get_or_load(self.key, stripe_index, lambda: cut_block().data), variant_slice)


class BlockedGenotypes(Genotypes):
    """Genotypes whose passes run on `LdBlocks`. Their rounding, and so every chain, is the same in any file format."""

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes) -> Self:
        return cls(**_get_field_values(genotypes, Genotypes))

    @cached_property
    def stripes(self) -> LdBlocks:
        source_stripes = Genotypes(**_get_field_values(self, Genotypes)).stripes
        return LdBlocks(**_get_field_values(source_stripes, Stripes), source_stripes=source_stripes)
