"""Read genotype files in proportion to what is used: stream them, or convert only the selected variants."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash

from ooc.formats.genotypes.genotype_file import RowReader
from ooc.formats.genotypes.genotype_rows import read_selected_rows
from ooc.genotypes.source import BlockReader, BlockSource, SelectionReader
from ooc.genotypes.store.reading import StoreLayout
from ooc.kernels.blocks import Block, CallBlock, DosageBlock
from ooc.kernels.products.lookup import VARIANTS_PER_BLOCK

_MIN_FULL_CONVERSION_FRACTION = 0.9  # of the variants. A full conversion serves every later selection too
_MAX_PARTIAL_CONVERSIONS = 64
_MAX_STRIPE_GROWTH = 4  # in bytes, if a stripe that was sized for calls has dosages


@dataclass(frozen=True, eq=False)
class FileRangeReader:
    """Reads ranges of the ascending `variant_indices` of a genotype file, or of all its variants if that is None."""

    read_rows: RowReader
    n_samples: int
    variant_indices: np.ndarray | None = None

    def __call__(self, start: int, stop: int) -> Block:
        """Return the unscaled block of range(start, stop): hard calls, unless it has a fractional dosage."""
        if self.variant_indices is None:
            rows = self.read_rows(start, stop)
        else:
            rows = read_selected_rows(self.read_rows, self.variant_indices[start:stop], self.n_samples)
        if rows.dtype == np.uint8:
            return CallBlock.from_bed_rows(rows, self.n_samples)
        return DosageBlock.from_data(np.require(rows, requirements=["C", "W"]), len(rows))


@dataclass(frozen=True, eq=False)
class StreamReader:
    """A `BlockReader` that decodes a file on every read. Stripes may differ in type; `block_type` is the likely one."""

    read_range: FileRangeReader
    key: str
    block_type: type[Block]
    stripe_length: int

    def read_stripe(self, stripe_index: int, sample_indices: np.ndarray | None) -> Block:
        block = self.read_range(stripe_index * self.stripe_length, (stripe_index + 1) * self.stripe_length)
        return block if sample_indices is None else block.take_samples(sample_indices)


@dataclass(eq=False, kw_only=True)
class FileSource(BlockSource):
    """Genotype files without a full conversion."""

    key: str  # equal only for equal files
    convert_variants: Callable[[np.ndarray], BlockReader]  # takes ascending variant indices
    check_unchanged: Callable[[], None] = lambda: None  # raises InputError if the files changed since opening
    _conversions: list[SelectionReader] = field(default_factory=list)
    _requested_count: int = 0  # variants, summed over the conversions
    _streamed_block_type: type[Block] | None = None

    def select_reader(self, variant_indices: np.ndarray, is_streamed: bool) -> SelectionReader:
        """Return an earlier conversion that has `variant_indices`. Without one, stream them or convert them."""
        if "reader" in vars(self):
            return SelectionReader(self.reader, None)
        for conversion in self._conversions:
            if conversion.has_variants(variant_indices):
                return conversion
        self.check_unchanged()
        if is_streamed or not len(variant_indices):
            return self._open_stream(variant_indices)
        # Counting earlier selections bounds the work of any sequence of them at about two full conversions.
        self._requested_count += len(variant_indices)
        is_nearly_all = self._requested_count >= _MIN_FULL_CONVERSION_FRACTION * len(self.variants)
        if is_nearly_all or len(self._conversions) >= _MAX_PARTIAL_CONVERSIONS:
            return SelectionReader(self.reader, None)
        self._conversions.append(SelectionReader(self.convert_variants(variant_indices), variant_indices))
        return self._conversions[-1]

    @cached_property
    def _stripe_lengths(self) -> dict[type[Block], int]:
        call_length, dosage_length = (
            StoreLayout.from_shape(block_type, len(self.variants), len(self.samples)).stripe_length
            for block_type in (CallBlock, DosageBlock)
        )
        return {CallBlock: min(call_length, _MAX_STRIPE_GROWTH * dosage_length), DosageBlock: dosage_length}

    def _open_stream(self, variant_indices: np.ndarray) -> SelectionReader:
        assert self.file is not None
        read_range = FileRangeReader(self.file.read_rows, len(self.samples), variant_indices)
        if self._streamed_block_type is None and len(variant_indices):
            self._streamed_block_type = type(read_range(0, VARIANTS_PER_BLOCK))
        block_type = self._streamed_block_type or CallBlock
        key = f"{self.key}-{xxhash.xxh3_64_hexdigest(variant_indices.tobytes())}"
        reader = StreamReader(read_range, key, block_type, self._stripe_lengths[block_type])
        return SelectionReader(reader, variant_indices, is_streamed=True)
