"""Write a store so that an interrupted conversion can resume.

Until the root manifest is written, the directory `unfinished` holds the origin of the conversion, and a manifest
for each completed stripe with the digests of its chunks.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ooc.engine.disk import require_disk_space
from ooc.engine.session import use_engine
from ooc.errors import InputError, OocError
from ooc.genotypes.store.checksummed_store import ChecksummedStore
from ooc.genotypes.store.reading import (
    ARRAY_NAMES,
    MANIFEST_KEY,
    STORE_FORMAT,
    STORE_VERSION,
    TABLE_COLUMNS,
    StoreLayout,
    StoreReader,
    get_stored_columns,
)
from ooc.kernels.blocks import Block, CallBlock, DosageBlock
from ooc.kernels.encoding.dosage_codes import encode_dosage_chunk
from ooc.kernels.products.lookup import VARIANTS_PER_BLOCK
from ooc.run_record import get_logger

if TYPE_CHECKING:
    import zarr

logger = get_logger(__name__)
RangeReader = Callable[[int, int], Block]  # reads the unscaled block of the variants in range(start, stop)

_UNFINISHED_DIRECTORY = "unfinished"
_ORIGIN_KEY = f"{_UNFINISHED_DIRECTORY}/ooc-origin"


class _FractionalDosageError(Exception):
    """Raised when a stripe has fractional dosages but the store is laid out for hard calls."""


def is_unfinished(store: ChecksummedStore) -> bool:
    return store.has_key(_ORIGIN_KEY)


def _get_stripe_manifest_key(layout: StoreLayout, stripe_index: int) -> str:
    array_name = ARRAY_NAMES[layout.block_type]
    return f"{_UNFINISHED_DIRECTORY}/{array_name}-{layout.stripe_length}-{layout.chunk_width}-{stripe_index}"


def _verify_written_stripe(stripe_index: int, store: ChecksummedStore, layout: StoreLayout) -> dict[str, str] | None:
    """Return the chunk digests of a stripe that an earlier run wrote, or None if it is absent or corrupt.

    The chunks are read back: after a power failure, a stripe manifest may be on disk without them.
    """
    with suppress(ValueError, InputError):
        digests = json.loads(store.read_unchecked(_get_stripe_manifest_key(layout, stripe_index)) or b"")
        StoreReader(store, layout, digests).read_stripe(stripe_index, None)
        return digests
    return None


def _write_stripe(
    stripe_index: int, read_range: RangeReader, store: ChecksummedStore, layout: StoreLayout
) -> dict[str, str]:
    """Write the chunks and the manifest of stripe `stripe_index`, and return the digests by key."""
    block = read_range(*layout.get_variant_range(stripe_index))
    if not isinstance(block, layout.block_type):
        if layout.block_type is CallBlock:
            raise _FractionalDosageError
        block = DosageBlock.from_calls(block)
    digests = {}
    chunk_shape = (layout.count_array_rows(layout.stripe_length), layout.chunk_width)
    for key, first_sample_index in layout.list_chunks(stripe_index):
        chunk = block.data[:, first_sample_index : first_sample_index + layout.chunk_width]
        if chunk.shape != chunk_shape:
            chunk = np.pad(
                chunk,
                [(0, padded_length - length) for padded_length, length in zip(chunk_shape, chunk.shape, strict=True)],
            )
        chunk = np.require(chunk, requirements=["C", "W"])
        digests[key] = store.write_file(key, encode_dosage_chunk(chunk) if layout.block_type is DosageBlock else chunk)
    store.write_file(_get_stripe_manifest_key(layout, stripe_index), json.dumps(digests).encode())
    return digests


def _estimate_stripe_bytes(read_range: RangeReader, layout: StoreLayout) -> int:
    """Return the size of a stored stripe. That of dosages is extrapolated from the first variants."""
    if layout.block_type is CallBlock:
        return layout.stripe_bytes
    block = read_range(0, min(VARIANTS_PER_BLOCK, layout.n_variants))
    dosages = block if isinstance(block, DosageBlock) else DosageBlock.from_calls(block)
    encoded_bytes = encode_dosage_chunk(np.require(dosages.data, requirements=["C", "W"])).nbytes
    return min(layout.stripe_bytes, encoded_bytes * layout.stripe_length // block.n_variants)


def _write_genotypes(read_range: RangeReader, store: ChecksummedStore, layout: StoreLayout) -> dict[str, str]:
    """Write every stripe that an earlier run did not complete, and return the digests of all chunks by key."""
    stripe_digests: list[dict[str, str] | None] = [None] * layout.stripe_count
    with use_engine() as engine:
        if store.has_key(ARRAY_NAMES[layout.block_type]):
            stripe_digests = engine.map(_verify_written_stripe, range(layout.stripe_count), store, layout)
        pending_indices = [stripe_index for stripe_index, digests in enumerate(stripe_digests) if digests is None]
        if len(pending_indices) < len(stripe_digests):
            progress = f"{len(pending_indices):,} of {len(stripe_digests):,} stripes left"
            logger.info(f"Converting: resuming from an earlier run, with {progress}")
        if not store.is_url:
            advice = "give --cache or --out on another disk"
            require_disk_space(
                Path(store.location),
                len(pending_indices) * _estimate_stripe_bytes(read_range, layout),
                "the converted genotypes",
                advice,
            )
        pass_size = (layout.n_samples * layout.n_variants * len(pending_indices) / len(stripe_digests), "genotypes")
        stripe_digests += engine.map(_write_stripe, pending_indices, read_range, store, layout, size=pass_size)
    return dict(sorted(entry for digests in stripe_digests if digests for entry in digests.items()))


def _encode_metadata(layout: StoreLayout, tables: dict[str, pd.DataFrame], files: dict[str, Any]) -> zarr.Group:
    """Encode everything but the genotype chunks into the in-memory store `files`, and return its root group."""
    import zarr  # slow to import, and commands that stream their files need no store

    from ooc.genotypes.store.dosage_codec import DosageCodec

    root = zarr.create_group(files)
    root.create_array(
        ARRAY_NAMES[layout.block_type],
        shape=(layout.count_array_rows(layout.n_variants), layout.n_samples),
        chunks=(layout.count_array_rows(layout.stripe_length), layout.chunk_width),
        dtype=layout.allocate_array(0, 0).dtype,
        serializer=DosageCodec() if layout.block_type is DosageBlock else "auto",
        compressors=None,
    )
    for name, table in tables.items():
        group = root.create_group(name)
        for column in get_stored_columns(name, table.columns):
            values = table[column].to_numpy()
            group.create_array(
                column,
                shape=values.shape,
                chunks=(min(len(values), 2**20),),
                dtype=str if values.dtype == object else values.dtype,
            )[:] = values
    return root


def _remove_unused_files(store: ChecksummedStore, key: str) -> None:
    """Delete files that the manifest does not list. The store is valid with them: an S3 role may lack DeleteObject."""
    try:
        store.remove_key(key)
    except OocError as error:
        logger.warning(f"The store's temporary files under {key}/ were not deleted: {error}")


def write_chunks(
    store: ChecksummedStore, read_range: RangeReader, variant_count: int, sample_count: int
) -> tuple[StoreLayout, dict[str, str]]:
    """Write the genotype chunks as hard calls, unless any block has dosages. Return their layout and digests by key."""
    if store.has_key(ARRAY_NAMES[DosageBlock]):
        block_type: type[Block] = DosageBlock
    else:
        # Probe the first variants, so that a stripe sized for calls is seldom read as dosages, at 8 times the size.
        block_type = type(read_range(0, min(VARIANTS_PER_BLOCK, variant_count)))
    layout = StoreLayout.from_shape(block_type, variant_count, sample_count)
    try:
        digests = _write_genotypes(read_range, store, layout)
    except _FractionalDosageError:
        _remove_unused_files(store, ARRAY_NAMES[CallBlock])
        layout = StoreLayout.from_shape(DosageBlock, variant_count, sample_count)
        digests = _write_genotypes(read_range, store, layout)
        _remove_unused_files(store, ARRAY_NAMES[CallBlock])  # chunks from tasks that were still running
    return layout, digests


def write_store(
    store: ChecksummedStore,
    samples: pd.DataFrame,
    variants: pd.DataFrame,
    ploidy: int,
    read_range: RangeReader,
    origin: str,
) -> StoreReader:
    """Write the blocks of `read_range` to `store`, with the tables and the manifest.

    `store` must be empty or unfinished. `origin` identifies the input: an unfinished store with the same non-empty
    origin is resumed.
    """
    if not origin or store.read_unchecked(_ORIGIN_KEY) != origin.encode():
        for array_name in [*ARRAY_NAMES.values(), *TABLE_COLUMNS]:
            store.remove_key(array_name)
        store.remove_key(_UNFINISHED_DIRECTORY)
        store.write_file(_ORIGIN_KEY, origin.encode())
    layout, digests = write_chunks(store, read_range, len(variants), len(samples))
    files: dict[str, Any] = {}
    root = _encode_metadata(layout, {"samples": samples, "variants": variants}, files)
    digests |= {key: store.write_file(key, content.to_bytes()) for key, content in files.items() if key != MANIFEST_KEY}
    root.attrs.update(
        {"format": STORE_FORMAT, "version": STORE_VERSION, "origin": origin, "ploidy": ploidy, "digests": digests}
    )
    store.write_file(MANIFEST_KEY, files[MANIFEST_KEY].to_bytes())
    _remove_unused_files(store, _UNFINISHED_DIRECTORY)
    return StoreReader(store, layout, digests)
