"""The cache of conversions. Any of its files may be missing: scratch file systems purge files one by one."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from ooc.engine.checkpoints.digests import compute_digest
from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.genotypes.source import BlockSource
from ooc.genotypes.store.conversion import compute_origin, convert_file
from ooc.genotypes.store.reading import StoreReader, open_store, read_manifest
from ooc.run_record import ReplayableEntries, RunRecord, record_run


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """The conversion of one set of genotype files, and the warnings that reading them produced."""

    directory: Path
    origin: str  # the fingerprint of the files, from `compute_origin`
    variant_indices: np.ndarray | None = None  # the variants that it holds, or None for all

    @classmethod
    def from_files(cls, cache_directory: Path, files: Sequence[str]) -> CacheEntry:
        name = f"{Path(files[0]).name}-{xxhash.xxh3_64_hexdigest(os.fsencode(':'.join(files)))}"
        return cls(cache_directory / name, compute_origin(files))

    def derive_entry(self, *settings: object) -> CacheEntry:
        """Return the entry of the same files when they are read with `settings`, which `compute_digest` must accept."""
        directory = self.directory.with_name(f"{self.directory.name}-{compute_digest(*settings)[:16]}")
        return CacheEntry(directory, compute_digest(self.origin, *settings))

    def select_variants(self, variant_indices: np.ndarray) -> CacheEntry:
        """Return the entry that holds only `variant_indices`."""
        return replace(self.derive_entry(variant_indices), variant_indices=variant_indices)

    @property
    def _store_path(self) -> Path:
        return self.directory / "store.zarr"

    @property
    def _warnings_path(self) -> Path:
        return self.directory / "warnings.json"

    @property
    def _size_path(self) -> Path:
        return self.directory / "chunk-bytes"

    def _read_warnings(self) -> ReplayableEntries:
        return ReplayableEntries(*json.loads(self._warnings_path.read_bytes()))

    def open_store(self) -> BlockSource | None:
        """Return the store, or None if it is absent, out of date or incomplete."""
        try:
            manifest = read_manifest(str(self._store_path))
            if not manifest or manifest["origin"] != self.origin:
                return None
            self._read_warnings()
            store = open_store(str(self._store_path), manifest)
            assert isinstance(store.reader, StoreReader)
            return store if self._measure_chunks(store.reader) == int(self._size_path.read_text()) else None
        except OSError, ValueError, TypeError, LookupError, InputError:
            return None

    def _measure_chunks(self, reader: StoreReader) -> int:
        """Return the total size in bytes of the genotype chunks. Raise OSError if one is missing."""
        keys = (key for index in range(reader.layout.stripe_count) for key, _ in reader.layout.list_chunks(index))
        return sum((self._store_path / key).stat().st_size for key in keys)

    def replay_warnings(self) -> None:
        self._read_warnings().replay()

    def write_store(self, file: GenotypeFile, record: RunRecord) -> StoreReader:
        """Replace the entry by a conversion of `file`. `record` has the warnings from opening it."""
        self._warnings_path.unlink(missing_ok=True)
        shutil.rmtree(self._store_path, ignore_errors=True)
        with record_run(record):
            reader = convert_file(file, str(self._store_path), self.origin, self.variant_indices)
        self._size_path.write_text(str(self._measure_chunks(reader)))
        self._warnings_path.write_text(json.dumps(ReplayableEntries.from_record(record)))
        return reader
