"""Open a store directly, or genotype files through the conversion cache."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from ooc.engine.session import get_job_cache_directory, get_memory_budget
from ooc.errors import InputError
from ooc.formats.genotypes.detect import open_genotype_files, resolve_genotype_paths
from ooc.formats.genotypes.genotype_file import GenotypeFile
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.formats.read_errors import translate_read_errors
from ooc.genotypes.file_source import FileSource
from ooc.genotypes.source import BlockReader, BlockSource
from ooc.genotypes.store.cache import CacheEntry
from ooc.genotypes.store.conversion import convert_to_chunks
from ooc.genotypes.store.reading import MANIFEST_KEY, open_store, read_manifest
from ooc.genotypes.view import DaskArray, Genotypes
from ooc.options.groups import FileName
from ooc.run_record import add_input_paths, get_logger, record_run

logger = get_logger(__name__)

type GenotypeSource = Genotypes | FileName | Sequence[FileName] | np.ndarray | pd.DataFrame | DaskArray


def find_store(paths: Sequence[str]) -> BlockSource | None:
    """Open the store that `paths` name, or return None if they name none."""
    locations = [path if "://" in path else str(Path(path).expanduser().absolute()) for path in paths]
    for location in locations:
        if manifest := read_manifest(location):
            if len(paths) > 1:
                raise InputError(
                    f"{location} is a store, which cannot be joined to others. Convert the files together."
                )
            return open_store(location, manifest)
    return None


def create_private_directory(path: FileName) -> Path:
    """Create the writable directory `path` with mode 0700, since genotypes are personal data, and return it."""
    directory = Path(path).expanduser().absolute()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"Cannot write in {directory}: {error.strerror}. Give --cache a writable directory.") from None
    return directory


def _convert_temporarily(
    file: GenotypeFile, cache: FileName | None, variant_indices: np.ndarray | None = None
) -> BlockReader:
    """Convert `file` into a store that is deleted when its reader is garbage-collected.

    The store is created under `cache`, or under the system's temporary directory if `cache` is None.
    """
    directory = tempfile.mkdtemp(prefix="ooc-", dir=cache and create_private_directory(cache))
    try:
        reader = convert_to_chunks(file, directory, variant_indices)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    weakref.finalize(reader, shutil.rmtree, directory, ignore_errors=True)
    return reader


def open_with_temporary_store(file: GenotypeFile, name: str, cache: FileName | None = None) -> Genotypes:
    """Open the array `file`, which has no fingerprint, through a temporary store under `cache`."""
    open_reader = partial(_convert_temporarily, file, cache)
    return Genotypes.from_source(BlockSource(name, file.samples, file.variants, open_reader, file, ploidy=file.ploidy))


def _open_remote_file(file: GenotypeFile, name: str, cache: Path) -> BlockSource:
    """Open `file`, which is at a URL and has no fingerprint, so that no conversion or checkpoint outlives it."""
    convert = partial(_convert_temporarily, file, cache)
    return FileSource(
        name,
        file.samples,
        file.variants,
        convert,
        file,
        ploidy=file.ploidy,
        key=uuid.uuid4().hex,
        convert_variants=convert,
    )


def _get_file_versions(files: Sequence[str]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def _open_through_cache(paths: Sequence[str], files: Sequence[str], cache: Path, hints: ReadHints) -> BlockSource:
    """Open the genotypes `paths`, which consist of the local `files`, from their entry in the directory `cache`."""
    name = ", ".join(paths)
    entry = CacheEntry.from_files(cache, files)
    if hints.cache_tag:
        entry = entry.derive_entry(hints.cache_tag)
    if store := entry.open_store():
        logger.info("Reusing the conversion of %s", name)
        entry.replay_warnings()
        store.name = name
        return store
    opened_versions = _get_file_versions(files)
    scope = hints.get_scope()
    thread_count = get_memory_budget().thread_count
    with record_run() as record:
        file = open_genotype_files(paths, thread_count, replace(hints, scope=scope))
        if scope is not None and file.is_partial and not scope.is_sufficient(file.variants):
            logger.info("%s: the job needs variants outside the indexed selection, so all records are scanned", name)
            file = open_genotype_files(paths, thread_count, hints)
    if file.is_partial:
        entry = entry.derive_entry(file.variants)

    def check_unchanged() -> None:
        with translate_read_errors(name):
            if _get_file_versions(files) != opened_versions:
                raise InputError(f"{name} has changed since it was opened. Open it again.")

    def convert(variant_indices: np.ndarray | None = None) -> BlockReader:
        target = entry if variant_indices is None else entry.select_variants(variant_indices)
        create_private_directory(cache)  # it may exist and be shared, so the entry is private too
        with FileLock(create_private_directory(target.directory) / "lock"):  # concurrent runs convert only once
            store = target.open_store()
            if store is None:
                return target.write_store(file, record)
            logger.info("Reusing the conversion of %s", name)
            return store.reader

    return FileSource(
        name,
        file.samples,
        file.variants,
        convert,
        file,
        ploidy=file.ploidy,
        key=entry.origin,
        convert_variants=convert,
        check_unchanged=check_unchanged,
    )


def open_genotypes(paths: Sequence[str], cache: FileName | None = None, hints: ReadHints = NO_HINTS) -> Genotypes:
    """Open the store or genotype files at `paths`.

    Files are validated now. The first pass converts the variants that it uses, unless it is streamed or the directory
    `cache` has an up-to-date conversion. `cache` defaults to the running job's cache directory.
    """
    cache = Path(cache or get_job_cache_directory()).expanduser().absolute()
    hints = replace(hints, temporary_directory=str(cache))
    if source := find_store(paths):
        if hints.ploidy not in (None, source.ploidy):
            raise InputError(
                f"{source.name} was converted with ploidy {source.ploidy}, which contradicts --ploidy {hints.ploidy}."
            )
        files = [source.name, f"{source.name}/{MANIFEST_KEY}"]
    else:
        files = list(resolve_genotype_paths(paths))
        if any("://" in file for file in files):
            return Genotypes.from_source(
                _open_remote_file(open_genotype_files(paths, hints=hints), ", ".join(paths), cache)
            )
        source = _open_through_cache(paths, files, cache, hints)
    source.paths = tuple(files)
    add_input_paths(files)
    return Genotypes.from_source(source)
