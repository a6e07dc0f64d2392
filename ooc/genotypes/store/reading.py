"""Define the layout of the Zarr v3 store, and read it.

    calls      uint64 (variants / 32, samples): the packed words of `kernels.products.lookup`; or
    dosages    uint16 (variants, samples): steps of 1/16384, and 65535 for missing. From format 2 on, its chunks
               are encoded as `kernels.encoding.dosage_codes` defines
    variants/  chrom, pos, id, ref, alt; end, if there are gVCF reference blocks; info and cm, if the input had them
    samples/   FID, IID, sex
    zarr.json  written last: the format version and a digest of every other file

zarr encodes the metadata and the tables. Genotype chunks are read and written directly:
zarr itself would read a missing chunk as zeros, and copy each one twice.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from ooc.errors import InputError
from ooc.genotypes.source import BlockSource
from ooc.genotypes.store.checksummed_store import ChecksummedStore
from ooc.kernels.blocks import Block, CallBlock, DosageBlock
from ooc.kernels.encoding.dosage_codes import decode_chunk
from ooc.kernels.products.lookup import VARIANTS_PER_BLOCK

STORE_FORMAT = "ooc-genotypes"
STORE_VERSION = 2
MANIFEST_KEY = "zarr.json"
ARRAY_NAMES: dict[type[Block], str] = {CallBlock: "calls", DosageBlock: "dosages"}
TABLE_COLUMNS = {"samples": ("FID", "IID", "sex"), "variants": ("chrom", "pos", "id", "ref", "alt")}
_OPTIONAL_COLUMNS = {"samples": (), "variants": ("end", "info", "cm")}
_TARGET_STRIPE_BYTES = 32 * 2**20
_MIN_CALL_STRIPE_LENGTH = 256
_MAX_STRIPE_LENGTH = 4096
_MAX_CHUNK_SAMPLES = 32768


def get_stored_columns(table_name: str, available: Container[str]) -> list[str]:
    """Return the required columns of "samples" or "variants", then the optional ones that are in `available`."""
    return [*TABLE_COLUMNS[table_name], *(column for column in _OPTIONAL_COLUMNS[table_name] if column in available)]


def _compute_chunk_length(length: int, max_chunk_length: int, multiple: int = 1) -> int:
    """Return the multiple of `multiple` that splits `length` most evenly into chunks of at most `max_chunk_length`.

    Even chunks save space, because Zarr pads the last chunk to full size.
    """
    chunk_count = -(-length // max_chunk_length)
    return multiple * -(-length // (multiple * chunk_count))


@dataclass(frozen=True)
class StoreLayout:
    """The shape and chunking of a store's genotype array. A stripe is one row of chunks."""

    block_type: type[Block]
    n_variants: int
    n_samples: int
    stripe_length: int  # variants in a chunk
    chunk_width: int  # samples in a chunk

    @classmethod
    def from_shape(cls, block_type: type[Block], n_variants: int, n_samples: int) -> StoreLayout:
        """Choose stripes long enough to amortize reading a column panel, and small enough to hold one per thread."""
        min_length = _MIN_CALL_STRIPE_LENGTH if block_type is CallBlock else VARIANTS_PER_BLOCK
        target_length = _TARGET_STRIPE_BYTES / (n_samples * block_type.bytes_per_call)
        max_length = (
            int(np.clip(target_length, min_length, _MAX_STRIPE_LENGTH)) // VARIANTS_PER_BLOCK * VARIANTS_PER_BLOCK
        )
        return cls(
            block_type,
            n_variants,
            n_samples,
            _compute_chunk_length(n_variants, max_length, VARIANTS_PER_BLOCK),
            _compute_chunk_length(n_samples, _MAX_CHUNK_SAMPLES),
        )

    @property
    def stripe_count(self) -> int:
        return -(-self.n_variants // self.stripe_length)

    @property
    def stripe_bytes(self) -> int:
        return int(self.stripe_length * self.n_samples * self.block_type.bytes_per_call)

    def get_variant_range(self, stripe_index: int) -> tuple[int, int]:
        return stripe_index * self.stripe_length, min((stripe_index + 1) * self.stripe_length, self.n_variants)

    def count_array_rows(self, variant_count: int) -> int:
        """Return the number of array rows that hold `variant_count` variants."""
        return len(self.block_type.allocate_data(variant_count, 0))

    def allocate_array(self, row_count: int, sample_count: int) -> np.ndarray:
        return np.empty((row_count, sample_count), self.block_type.allocate_data(0, 0).dtype)

    def list_chunks(self, stripe_index: int) -> list[tuple[str, int]]:
        """Return the key and the first sample index of each chunk in stripe `stripe_index`."""
        starts = range(0, self.n_samples, self.chunk_width)
        return [
            (f"{ARRAY_NAMES[self.block_type]}/c/{stripe_index}/{column}", start) for column, start in enumerate(starts)
        ]


@dataclass(frozen=True, eq=False)
class StoreReader:
    """A `BlockReader` over a store. `digests` maps each file's key to its digest."""

    store: ChecksummedStore
    layout: StoreLayout
    digests: Mapping[str, str]
    version: int = STORE_VERSION

    @cached_property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.digests, sort_keys=True).encode())

    @property
    def block_type(self) -> type[Block]:
        return self.layout.block_type

    @property
    def stripe_length(self) -> int:
        return self.layout.stripe_length

    @property
    def has_encoded_chunks(self) -> bool:
        """Whether the chunks are encoded dosages, which vary in size, rather than raw arrays."""
        return self.block_type is DosageBlock and self.version >= 2

    def _read_chunk(self, key: str, out: np.ndarray) -> np.ndarray:
        """Verify the chunk `key`, and return it in `out`."""
        if not self.has_encoded_chunks:
            return self.store.read_file(key, self.digests.get(key), out)
        if not decode_chunk(self.store.read_file(key, self.digests.get(key)), out):
            raise InputError(f"{self.store.location} is damaged: chunk {key} does not have the shape {out.shape}.")
        return out

    def read_stripe(self, stripe_index: int, sample_indices: np.ndarray | None) -> Block:
        layout = self.layout
        start, stop = layout.get_variant_range(stripe_index)
        row_count = layout.count_array_rows(stop - start)
        chunks = layout.list_chunks(stripe_index)
        chunk_buffer = layout.allocate_array(layout.count_array_rows(layout.stripe_length), layout.chunk_width)
        if len(chunks) == 1:
            key, _ = chunks[0]
            data = self._read_chunk(key, chunk_buffer)[:row_count]
            block = self.block_type.from_data(data, stop - start)
            return block if sample_indices is None else block.take_samples(sample_indices)
        if sample_indices is not None and (np.diff(sample_indices) < 0).any():
            order = np.argsort(sample_indices)
            return self.read_stripe(stripe_index, sample_indices[order]).take_samples(np.argsort(order))
        data = layout.allocate_array(row_count, layout.n_samples if sample_indices is None else len(sample_indices))
        for key, first_sample_index in chunks:
            sample_range = [first_sample_index, min(first_sample_index + layout.chunk_width, layout.n_samples)]
            column_start, column_stop = (
                sample_range if sample_indices is None else np.searchsorted(sample_indices, sample_range)
            )
            if column_stop > column_start:
                chunk = self._read_chunk(key, chunk_buffer)[:row_count]
                if sample_indices is None:
                    data[:, column_start:column_stop] = chunk[:, : column_stop - column_start]
                else:
                    data[:, column_start:column_stop] = chunk.take(
                        sample_indices[column_start:column_stop] - first_sample_index, 1
                    )
        return self.block_type.from_data(data, stop - start)


def read_manifest(location: str) -> dict[str, Any] | None:
    """Return the root attributes of the complete store at `location`, or None if there is no such store."""
    content = ChecksummedStore(location).read_unchecked(MANIFEST_KEY)
    try:
        attributes = {} if content is None else json.loads(content).get("attributes", {})
        return attributes if attributes.get("format") == STORE_FORMAT else None
    except ValueError, AttributeError:
        raise InputError(f"{location} is damaged: {MANIFEST_KEY} cannot be read.") from None


def open_store(location: str, manifest: Mapping[str, Any]) -> BlockSource:
    """Read the tables of the store at `location`, whose root attributes are `manifest`. Genotypes are read lazily."""
    import zarr  # slow to import, and commands that stream their files need no store
    from zarr.core.buffer.cpu import Buffer

    import ooc.genotypes.store.dosage_codec  # noqa: F401  # registers the codec

    if manifest["version"] > STORE_VERSION:
        raise InputError(
            f"{location} has store format {manifest['version']}, and this ooc reads up to {STORE_VERSION}. Upgrade ooc."
        )
    store = ChecksummedStore(location)
    digests = manifest["digests"]
    chunk_prefixes = tuple(f"{name}/c/" for name in ARRAY_NAMES.values())
    files = {
        key: Buffer.from_bytes(store.read_file(key, digest))
        for key, digest in digests.items()
        if not key.startswith(chunk_prefixes)
    }

    def open_array(path: str) -> Any:
        return zarr.open_array(files, path=path, mode="r", zarr_format=3)

    def read_table(name: str) -> pd.DataFrame:
        stored_columns = {key.split("/")[1] for key in files if key.startswith(f"{name}/")}
        columns = {column: open_array(f"{name}/{column}")[:] for column in get_stored_columns(name, stored_columns)}
        return pd.DataFrame(
            {
                key: pd.array(values.astype(object), "str") if values.dtype.kind == "T" else values
                for key, values in columns.items()
            }
        )

    samples = read_table("samples")
    variants = read_table("variants")
    block_type = next(block_type for block_type, name in ARRAY_NAMES.items() if f"{name}/zarr.json" in files)
    chunk_row_count, chunk_width = open_array(ARRAY_NAMES[block_type]).chunks
    stripe_length = chunk_row_count * VARIANTS_PER_BLOCK // len(block_type.allocate_data(VARIANTS_PER_BLOCK, 0))
    layout = StoreLayout(block_type, len(variants), len(samples), stripe_length, chunk_width)
    return BlockSource(
        location,
        samples,
        variants,
        lambda: StoreReader(store, layout, digests, manifest["version"]),
        ploidy=manifest.get("ploidy", 2),
    )
