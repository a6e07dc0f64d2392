"""Assemble a range of variants from chunks of rows, in the smallest encoding that holds it exactly."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import RowReader
from ooc.kernels.encoding.packing import pack_dosages, quantize_dosages, unpack_dosages

_MAX_CALLS_PER_RANGE = 1 << 18  # this many floats and their dosages fit in the L2 cache
_MAX_CACHED_CALLS = 1 << 26  # per thread, between reads


class ThreadLocalHandle(threading.local):
    """Holds a handle that threads must not share. The handle is not pickled."""

    handle: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ThreadLocalHandle, ()


def iterate_variant_ranges(start: int, stop: int, sample_count: int) -> Iterator[tuple[int, int]]:
    """Split range(start, stop) into (start, stop) pairs of about _MAX_CALLS_PER_RANGE calls, none empty."""
    step = max(1, _MAX_CALLS_PER_RANGE // sample_count)
    return ((range_start, min(range_start + step, stop)) for range_start in range(start, stop, step))


def to_dosages(copies: np.ndarray, source_location: str) -> np.ndarray:
    """Convert `copies` of ALT to uint16 dosages. NaN and negative values are missing; above 2 is an InputError."""
    copies = np.ascontiguousarray(copies, np.float32)
    dosages = np.empty(copies.shape, np.uint16)
    if quantize_dosages(copies.ravel(), dosages.ravel()):
        raise InputError(
            f"{source_location}: a genotype is {np.nanmax(copies):g}, but must count 0 to 2 copies of an allele."
        )
    return dosages


def stack_rows(chunks: Iterable[np.ndarray], variant_count: int, sample_count: int) -> np.ndarray:
    """Stack `chunks` of packed uint8 or dosage uint16 rows. The result is packed unless some value is fractional."""
    rows = np.empty((variant_count, (sample_count + 3) // 4), np.uint8)
    filled_count = 0
    for chunk in chunks:
        row_slice = slice(filled_count, filled_count + len(chunk))
        if chunk.dtype == np.uint8:
            rows[row_slice] = chunk if rows.dtype == np.uint8 else unpack_dosages(chunk, sample_count)
        elif rows.dtype == np.uint16:
            rows[row_slice] = chunk
        elif not pack_dosages(np.ascontiguousarray(chunk), rows[row_slice]):
            # The first fractional value: switch the result to dosages.
            packed_rows = rows[:filled_count]
            rows = np.empty((variant_count, sample_count), np.uint16)
            rows[:filled_count] = unpack_dosages(packed_rows, sample_count)
            rows[row_slice] = chunk
        filled_count = row_slice.stop
    if filled_count != variant_count:
        raise IndexError(f"expected {variant_count} variants, but the chunks have {filled_count}")
    return rows


def pack_if_calls(dosages: np.ndarray) -> np.ndarray:
    """Return the contiguous uint16 `dosages` as packed rows, or unchanged if some value is fractional."""
    packed = np.empty((len(dosages), (dosages.shape[1] + 3) // 4), np.uint8)
    return packed if pack_dosages(dosages, packed) else dosages


def list_extra_alts(alt_counts: np.ndarray) -> np.ndarray:
    """Return the indices of the variants that are a second or later ALT, for sites with `alt_counts` ALT alleles."""
    is_extra_alt = np.ones(alt_counts.sum(), bool)
    is_extra_alt[alt_counts.cumsum() - alt_counts] = False
    return np.flatnonzero(is_extra_alt)


def locate_variants(variant_indices: np.ndarray, extra_alt_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the site of each of `variant_indices`, and its index among that site's ALTs. See `list_extra_alts`."""
    extra_counts = np.searchsorted(extra_alt_indices, variant_indices, side="right")
    site_indices = variant_indices - extra_counts
    extra_alt_sites = extra_alt_indices - np.arange(1, len(extra_alt_indices) + 1)
    return site_indices, extra_counts - np.searchsorted(extra_alt_sites, site_indices)


def iterate_consecutive_ranges(indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) for each maximal range of consecutive values in the ascending, non-empty `indices`."""
    gap_indices = np.flatnonzero(np.diff(indices) > 1)
    starts = indices[np.append(0, gap_indices + 1)]
    stops = indices[np.append(gap_indices, -1)] + 1
    return zip(starts.tolist(), stops.tolist(), strict=True)


def read_selected_rows(read_rows: RowReader, variant_indices: np.ndarray, sample_count: int) -> np.ndarray:
    """Read the rows of the ascending, non-empty `variant_indices`, encoded as by `RowReader`.

    A reader for which short ranges are expensive has a method `read_variants(variant_indices)`, which is then used.
    """
    if variant_indices[-1] - variant_indices[0] + 1 == len(variant_indices):
        return read_rows(int(variant_indices[0]), int(variant_indices[-1]) + 1)
    if read_variants := getattr(read_rows, "read_variants", None):
        return read_variants(variant_indices)
    chunks = (read_rows(start, stop) for start, stop in iterate_consecutive_ranges(variant_indices))
    return stack_rows(chunks, len(variant_indices), sample_count)


@dataclass(frozen=True)
class ChunkCachingReader:
    """Caches each thread's last chunk, for a source that decodes `chunk_length` variants even for a shorter range."""

    read_rows: RowReader
    variant_count: int
    sample_count: int
    chunk_length: int
    cached_chunk: ThreadLocalHandle = field(default_factory=ThreadLocalHandle)  # holds (chunk start, rows)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return stack_rows(self._iterate_chunks(start, stop), stop - start, self.sample_count)

    def _iterate_chunks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        split_count = -(-self.chunk_length * self.sample_count // _MAX_CACHED_CALLS)
        step = -(-self.chunk_length // split_count)
        for chunk_start in range(start // step * step, stop, step):
            if self.cached_chunk.handle is None or self.cached_chunk.handle[0] != chunk_start:
                self.cached_chunk.handle = None  # free the previous chunk before reading the next
                self.cached_chunk.handle = (
                    chunk_start,
                    self.read_rows(chunk_start, min(chunk_start + step, self.variant_count)),
                )
            yield self.cached_chunk.handle[1][max(0, start - chunk_start) : stop - chunk_start]
