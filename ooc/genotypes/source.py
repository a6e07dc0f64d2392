"""Define a source of genotype blocks: a store, unconverted files, or a simulator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.kernels.blocks import Block


class BlockReader(Protocol):
    """Reads a source one stripe at a time. It is pickled for workers, so it must be small and hold no credentials."""

    @property
    def key(self) -> str:
        """A cache key that is equal only for equal genotypes."""

    @property
    def block_type(self) -> type[Block]:
        """The class of the blocks: CallBlock or DosageBlock."""

    @property
    def stripe_length(self) -> int:
        """The number of variants in every stripe but the last."""

    def read_stripe(self, stripe_index: int, sample_indices: np.ndarray | None) -> Block:
        """Read the unscaled block that starts at variant `stripe_index * stripe_length`.

        `sample_indices` selects its samples; None selects all.
        """


class SelectionReader(NamedTuple):
    """A reader of some of a source's variants."""

    reader: BlockReader
    variant_indices: np.ndarray | None  # ascending: the source's index of each variant of `reader`; None for all
    is_streamed: bool = False  # whether each read decodes the original files

    def has_variants(self, variant_indices: np.ndarray) -> bool:
        """Return whether the reader has all the source's `variant_indices`."""
        if self.variant_indices is None:
            return True
        found_indices = self.variant_indices.take(np.searchsorted(self.variant_indices, variant_indices), mode="clip")
        return np.array_equal(found_indices, variant_indices)


@dataclass(eq=False)
class BlockSource:
    """Sample and variant tables with a lazy reader, so that input is validated before `open_reader` converts it."""

    name: str
    samples: pd.DataFrame  # FID (empty if the files have none), IID, sex
    variants: pd.DataFrame  # chrom, pos, id, ref, alt; end for a gVCF; info if the file has it. Genotypes count alt
    open_reader: Callable[[], BlockReader]
    file: GenotypeFile | None = None  # the unconverted input, if any
    paths: tuple[str, ...] = ()  # the local files or store that it was opened from
    ploidy: int = 2  # genotypes are copies of ALT x 2 / ploidy

    @cached_property
    def reader(self) -> BlockReader:
        """The reader of all variants. For files it converts them all, so passes use `select_reader`."""
        return self.open_reader()

    def select_reader(self, variant_indices: np.ndarray, is_streamed: bool) -> SelectionReader:
        """Return a reader that has the ascending `variant_indices`. With `is_streamed`, nothing is converted."""
        return SelectionReader(self.reader, None)
