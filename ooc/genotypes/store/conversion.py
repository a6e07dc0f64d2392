"""Convert genotype files or a selection into a store, atomically."""

import functools
import shutil
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ooc.engine.checkpoints.digests import compute_digest, get_file_fingerprints
from ooc.engine.disk import check_not_input, is_disk_full_error, lock_directory, translate_disk_full_error
from ooc.engine.events import track_stage
from ooc.engine.permissions import compute_permission_mask, restrict_tree, set_permissions
from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, GenotypeFile
from ooc.genotypes.file_source import FileRangeReader, StreamReader
from ooc.genotypes.source import BlockSource
from ooc.genotypes.store.checksummed_store import ChecksummedStore
from ooc.genotypes.store.reading import MANIFEST_KEY, STORE_VERSION, StoreReader, read_manifest
from ooc.genotypes.store.writing import RangeReader, is_unfinished, write_chunks, write_store
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, DosageBlock
from ooc.run_record import get_job_record, get_logger
from ooc.version import __version__

logger = get_logger(__name__)
_PARTIAL_SUFFIX = ".ooc-partial"


@dataclass(frozen=True)
class _SelectionRangeReader:
    """A `RangeReader` over a selection of genotypes."""

    stripes: Stripes

    def __call__(self, start: int, stop: int) -> Block:
        reader = self.stripes.reader
        if isinstance(reader, StreamReader):  # its stripes differ from the store's, and would be decoded repeatedly
            block = reader.read_range(start, stop)
            return block if self.stripes.sample_indices is None else block.take_samples(self.stripes.sample_indices)
        return self.stripes.read_variants(self.stripes.variant_indices[start:stop])


def compute_origin(paths: Sequence[str]) -> str:
    """Return a digest of the fingerprints of `paths` and the ooc version, or "" if they are not all local files."""
    if not paths or any("://" in path for path in paths):
        return ""
    return compute_digest(STORE_VERSION, __version__, get_file_fingerprints(paths))


def check_destination(location: str) -> None:
    """Raise InputError unless a store may be written at `location`.

    It must be empty, an unfinished remote store, or a local store that holds only the files in its manifest.
    """
    store = ChecksummedStore(location if "://" in location else str(Path(location).expanduser()))
    if store.is_empty() or (store.is_url and is_unfinished(store) and not store.has_key(MANIFEST_KEY)):
        return
    check_not_input(Path(store.location))
    manifest = None if store.is_url else read_manifest(store.location)
    if manifest is None:
        reason = "exists" if store.is_url else "exists and is not a store that ooc wrote"
        raise InputError(f"{location} {reason}. Choose another name, or remove it yourself.")
    store_keys = {*manifest["digests"], MANIFEST_KEY}
    for path in Path(store.location).rglob("*"):
        if not path.is_dir() and path.relative_to(store.location).as_posix() not in store_keys:
            raise InputError(f"{location} holds {path.name}, which ooc did not write. Move it, or choose another name.")


def _set_store_permissions(new_store: Path, target: Path) -> None:
    """Limit the permissions of `new_store` to those of the job's inputs, and of the store `target` that it replaces.

    If both stores have the same origin and no input changed since `target` was written, only the permissions of
    `target` apply: if they are wider, the user set them.
    """
    input_paths = [path for path in get_job_record().input_paths if path.exists()]
    mask = compute_permission_mask(input_paths, target, new_store.stat().st_gid)
    earlier_manifest = read_manifest(str(target))
    if earlier_manifest is None:
        restrict_tree(new_store, mask)
        return
    root_status = target.stat()
    file_status = (target / MANIFEST_KEY).stat()
    new_manifest = read_manifest(str(new_store)) or {}
    has_same_origin = earlier_manifest["origin"] and earlier_manifest["origin"] == new_manifest["origin"]
    if has_same_origin and all(path.stat().st_ctime_ns <= file_status.st_mtime_ns for path in input_paths):
        restrict_tree(new_store, file_status.st_mode, root_status.st_gid)
        set_permissions(new_store, stat.S_IMODE(root_status.st_mode) | stat.S_IRWXU)
    else:
        restrict_tree(new_store, mask & file_status.st_mode & root_status.st_mode, root_status.st_gid)


def _write_store_atomically(
    target: Path, write: Callable[[ChecksummedStore], StoreReader], is_resumable: bool
) -> StoreReader:
    """Call `write` on a staging directory, then rename the result to `target`.

    If `is_resumable`, an interrupted write is kept for the next run, unless invalid input or a full disk caused it.
    """
    staging_directory = target.with_name(target.name + _PARTIAL_SUFFIX)
    new_path = staging_directory / "new"
    old_path = staging_directory / "old"
    with translate_disk_full_error(target.parent), lock_directory(staging_directory, str(target)):
        set_permissions(staging_directory, staging_directory.stat().st_mode & (stat.S_ISGID | stat.S_IRWXU))
        try:
            if not is_unfinished(ChecksummedStore(str(new_path))):
                shutil.rmtree(new_path, ignore_errors=True)
            reader = write(ChecksummedStore(str(new_path)))
            _set_store_permissions(new_path, target)
            shutil.rmtree(old_path, ignore_errors=True)
            if target.exists():
                target.rename(old_path)
            new_path.rename(target)
        except BaseException as error:
            if not is_resumable or isinstance(error, InputError) or is_disk_full_error(error):
                shutil.rmtree(new_path, ignore_errors=True)
            raise
        shutil.rmtree(old_path, ignore_errors=True)
    return replace(reader, store=ChecksummedStore(str(target)))


def _log_dosages(reader: StoreReader, ploidy: int) -> None:
    if reader.block_type is DosageBlock and ploidy == DIPLOID:
        logger.info("The genotypes have fractional values: they are stored and used as dosages")


def _convert_to_store(
    location: str, samples: pd.DataFrame, variants: pd.DataFrame, ploidy: int, read_range: RangeReader, origin: str
) -> StoreReader:
    """Write the blocks of `read_range` as a store at the path or URL `location`. `origin` is as for `write_store`."""
    check_destination(location)
    write = functools.partial(
        write_store, samples=samples, variants=variants, ploidy=ploidy, read_range=read_range, origin=origin
    )
    with track_stage("Converting"):
        if "://" in location:  # object stores cannot rename; writing the manifest last commits the store
            reader = write(ChecksummedStore(location))
        else:
            reader = _write_store_atomically(Path(location).expanduser().resolve(), write, bool(origin))
    _log_dosages(reader, ploidy)
    return reader


def convert_file(
    file: GenotypeFile, location: str, origin: str = "", variant_indices: np.ndarray | None = None
) -> StoreReader:
    """Convert the ascending `variant_indices` of `file`, or all its variants, into a store at `location`.

    `origin` defaults to a digest of the file's fingerprint, its ploidy and any indexed selection.
    """
    if not origin and (origin := compute_origin(file.paths)) and (file.ploidy != DIPLOID or file.is_partial):
        origin = compute_digest(origin, file.ploidy, file.variants)
    variants = file.variants
    if variant_indices is not None:
        variants = variants.iloc[variant_indices].reset_index(drop=True)
    read_range = FileRangeReader(file.read_rows, len(file.samples), variant_indices)
    return _convert_to_store(location, file.samples, variants, file.ploidy, read_range, origin)


def convert_to_chunks(file: GenotypeFile, directory: str, variant_indices: np.ndarray | None = None) -> StoreReader:
    """Like `convert_file`, but write no tables or manifest, so that only the returned reader can read `directory`."""
    store = ChecksummedStore(directory)
    variants = file.variants if variant_indices is None else file.variants.iloc[variant_indices]
    read_range = FileRangeReader(file.read_rows, len(file.samples), variant_indices)
    with track_stage("Converting"), translate_disk_full_error(Path(directory)):
        layout, digests = write_chunks(store, read_range, len(variants), len(file.samples))
    # The reader's key must cover the tables, as that of a whole store does.
    reader = StoreReader(store, layout, digests | {"tables": compute_digest(file.samples, variants)})
    _log_dosages(reader, file.ploidy)
    return reader


def save_genotypes(genotypes: Genotypes, location: str) -> Genotypes:
    """Write the unscaled `genotypes` as a store at `location`. Files are converted directly, not through the cache."""
    source = genotypes.source
    samples = genotypes.samples
    variants = genotypes.variants
    if source.file and genotypes.has_all_samples and len(variants) == len(source.variants):
        reader = convert_file(source.file, location)
    else:
        stripes = genotypes.stream().stripes
        reader = _convert_to_store(
            location, samples, variants, source.ploidy, _SelectionRangeReader(stripes), stripes.key
        )
    saved_source = BlockSource(location, samples, variants, lambda: reader, paths=(location,), ploidy=source.ploidy)
    return Genotypes.from_source(saved_source)
