"""Resolve the paths that a user gives to genotype file sets, and open them."""

import importlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.genotype_file import DIPLOID, GenotypeFile
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.run_record import create_thread_initializer, get_logger

logger = get_logger(__name__)

_FORMAT_BY_SUFFIX = {
    ".bed": "bed",
    ".pgen": "pgen",
    ".vcf": "vcf",
    ".vcf.gz": "vcf",
    ".vcf.bgz": "vcf",
    ".bcf": "bcf",
    ".bcf.gz": "bcf",
    ".bgen": "bgen",
}
_READER_MODULES = {
    "bed": "bed",
    "pgen": "pgen",
    "bgen": "bgen",
    "vcf": "vcf.text",
    "bcf": "vcf.bcf",
    "vcf_zarr": "vcf.vcf_zarr",
    "ped": "matrix.ped",
    "matrix": "matrix.table",
}
_DIPLOID_FORMATS = ("bed", "pgen", "bgen")  # their readers take no hints
_METADATA_SUFFIXES = {"bed": ((".bim", ".pvar"), (".fam", ".psam")), "pgen": ((".pvar", ".bim"), (".psam", ".fam"))}
_PED_SUFFIX = re.compile(r"\.(ped|map)(\.zst|\.gz)?$")
_SIDECAR_SUFFIX = re.compile(r"\.(bim|fam|pvar|psam|sample)(\.zst|\.gz)?$|\.(tbi|csi|bgi)$")


class _FileSet(NamedTuple):
    """A genotype file and its sidecar files, such as a .bed with its .bim and .fam."""

    format: str  # a key of _READER_MODULES; that module's `open_file` takes `paths`
    paths: tuple[str, ...]


def _get_absolute_path(path: str) -> str:
    # Symlinks are not resolved: the .bim and .fam of a linked .bed are in the link's directory.
    return str(Path(path).expanduser().absolute())


def _find_sidecar_file(prefix: str, suffixes: Sequence[str]) -> str | None:
    """Return the first existing file named `prefix` plus one of `suffixes`, plain or compressed, or None."""
    candidates = (
        prefix + suffix + compression_suffix for suffix in suffixes for compression_suffix in ("", ".zst", ".gz")
    )
    return next((path for path in candidates if Path(path).is_file()), None)


def _get_format_suffix(path: str) -> str | None:
    return next((suffix for suffix in _FORMAT_BY_SUFFIX if path.lower().endswith(suffix)), None)


def _resolve_text_files(path: str) -> _FileSet | None:
    """Return the .ped and .map that `path` identifies, or `path` as a matrix if it has no other format's suffix."""
    is_file = Path(path).is_file()
    if _get_format_suffix(path) or (is_file and _SIDECAR_SUFFIX.search(path)):
        return None
    if is_file and not _PED_SUFFIX.search(path):
        return None if _find_sidecar_file(path, [".bed", ".pgen"]) else _FileSet("matrix", (path,))
    if not is_file and _find_sidecar_file(path, list(_FORMAT_BY_SUFFIX)):
        return None
    prefix = _PED_SUFFIX.sub("", path) if is_file else path
    ped_path = path if is_file and ".ped" in path[len(prefix) :] else _find_sidecar_file(prefix, [".ped"])
    if ped_path is None:
        return None
    if (map_path := _find_sidecar_file(prefix, [".map"])) is None:
        raise InputError(f"{ped_path} needs {prefix}.map beside it, which does not exist.")
    return _FileSet("ped", (ped_path, map_path))


def _find_main_file(path: str) -> str:
    """Return the genotype file that `path` identifies. `path` is that file, a prefix or a sidecar file."""
    if _get_format_suffix(path) and Path(path).is_file():
        return path
    prefix = _SIDECAR_SUFFIX.sub("", path) if Path(path).is_file() else path
    suffixes: Sequence[str] = ("", *_FORMAT_BY_SUFFIX)
    candidates = [
        prefix + suffix
        for suffix in suffixes
        if _get_format_suffix(prefix + suffix) and Path(prefix + suffix).is_file()
    ]
    if len(candidates) > 1:
        main_suffix_by_sidecar = {"bim": ".bed", "fam": ".bed", "pvar": ".pgen", "psam": ".pgen"}
        sidecar_extension = path[len(prefix) :].removeprefix(".").partition(".")[0]
        preferred_suffixes = main_suffix_by_sidecar.get(sidecar_extension) or (".bed", ".pgen")
        candidates = [name for name in candidates if name.endswith(preferred_suffixes)] or candidates
    if len(candidates) > 1:
        raise InputError(f"{path} could mean {' or '.join(candidates)}. Name the file in full.")
    if candidates:
        return candidates[0]
    if not Path(path).exists():
        detail = "" if _get_format_suffix(path) else ", as a file or as a PLINK prefix"
        raise InputError(f"{path} does not exist{detail}.")
    raise InputError(
        f"{path} is not in a supported genotype format: "
        f"{', '.join(_FORMAT_BY_SUFFIX)}, .ped or a text matrix (regular files, not pipes) "
        "or a VCF Zarr store (a directory or .vcz.zip)."
    )


def _resolve_file_set(location: str) -> _FileSet:
    """Detect the format of the path, prefix or URL `location`, and find its sidecar files."""
    if "://" in location:
        if _get_format_suffix(location) or location.lower().endswith(".zip"):
            raise InputError(
                f"{location.rpartition('/')[2]}: only unzipped Zarr stores are read from URLs. Download the file."
            )
        return _FileSet("vcf_zarr", (location,))
    path = _get_absolute_path(location)
    is_zip_store = path.lower().endswith((".vcz.zip", ".zarr.zip")) and Path(path).is_file()
    if is_zip_store or any(array.is_dir() for array in Path(path).glob("call_*")):
        return _FileSet("vcf_zarr", (path,))
    if text_files := _resolve_text_files(path):
        return text_files
    path = _find_main_file(path)
    suffix = _get_format_suffix(path) or ""
    format_name = _FORMAT_BY_SUFFIX[suffix]
    prefix = path[: -len(suffix)]
    paths = [path]
    for suffixes in _METADATA_SUFFIXES.get(format_name, ()):
        sidecar_path = _find_sidecar_file(prefix, suffixes)
        if sidecar_path is None:
            raise InputError(f"{path} needs {prefix}{suffixes[0]} beside it, which does not exist.")
        paths.append(sidecar_path)
    if format_name == "bgen" and (sidecar_path := _find_sidecar_file(prefix, [".sample", ".bgen.sample"])):
        paths.append(sidecar_path)
    return _FileSet(format_name, tuple(paths))


def _resolve_file_sets(paths: Sequence[str]) -> list[_FileSet]:
    """Return each file set in `paths` once, even if a shell glob lists several of its files."""
    names = [os.fspath(path) for path in paths]
    # The chromosomes of a cohort often share one .sample file, whose name matches none of the .bgen files.
    sample_files = [name for name in names if name.endswith(".sample") and Path(name).is_file()]
    file_sets = list(dict.fromkeys(_resolve_file_set(name) for name in names if name not in sample_files))
    resolved_paths = {path for file_set in file_sets for path in file_set.paths}
    shared_sample_files = sorted({_get_absolute_path(name) for name in sample_files} - resolved_paths)
    if not file_sets:
        detail = f", only {shared_sample_files[0]}" if shared_sample_files else ""
        raise InputError(f"No genotype file was given{detail}.")
    if len(shared_sample_files) > 1:
        first_path, second_path = shared_sample_files[:2]
        raise InputError(f"{first_path} and {second_path}: give one .sample file, or name each after its .bgen.")
    return [
        _FileSet("bgen", (file_set.paths[0], *shared_sample_files))
        if shared_sample_files and file_set.format == "bgen"
        else file_set
        for file_set in file_sets
    ]


def resolve_genotype_paths(paths: Sequence[str]) -> tuple[str, ...]:
    """Return every file that opening `paths` reads, without parsing any. A VCF Zarr is its directory or URL."""
    return tuple(dict.fromkeys(path for file_set in _resolve_file_sets(paths) for path in file_set.paths))


def _open_file_set(file_set: _FileSet, hints: ReadHints) -> GenotypeFile:
    module = importlib.import_module(f"ooc.formats.genotypes.{_READER_MODULES[file_set.format]}")
    if file_set.format not in _DIPLOID_FORMATS:
        return module.open_file(*file_set.paths, hints=hints)
    ploidy = hints.ploidy or DIPLOID
    if ploidy > DIPLOID:
        raise InputError(
            f"{file_set.paths[0]} holds diploid genotypes, which contradicts --ploidy {ploidy}. "
            "Give polyploid genotypes as a VCF or as a matrix of dosages."
        )
    return replace(module.open_file(*file_set.paths), ploidy=ploidy)


def _check_same_ploidy(files: Sequence[GenotypeFile]) -> None:
    paths_by_ploidy = {file.ploidy: file.paths[0] for file in files}
    if len(paths_by_ploidy) > 1:
        descriptions = (f"{path} has ploidy {ploidy}" for ploidy, path in paths_by_ploidy.items())
        raise InputError(f"{' and '.join(descriptions)}. Files that are read together need the same ploidy.")


def open_genotype_files(paths: Sequence[str], thread_count: int = 1, hints: ReadHints = NO_HINTS) -> GenotypeFile:
    """Open and validate one file, or several that hold different variants of the same samples."""
    file_sets = _resolve_file_sets(paths)
    if len(file_sets) == 1:
        file = _open_file_set(file_sets[0], hints)
    else:
        from ooc.formats.genotypes.concatenation import concatenate_files

        with ThreadPoolExecutor(thread_count, initializer=create_thread_initializer()) as pool:
            files = list(pool.map(partial(_open_file_set, hints=hints), file_sets))
        _check_same_ploidy(files)
        file = replace(concatenate_files(files), ploidy=files[0].ploidy)
    if not chromosomes.is_autosome(file.variants["chrom"].drop_duplicates(), numbered_sex=False).all():
        logger.info("Haploid calls, such as those of males on X, count as 0 or 2 copies")
    return file
