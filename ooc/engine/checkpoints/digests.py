"""Digests of the values that a result depends on."""

import dataclasses
import enum
import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from ooc.formats.genotypes.detect import resolve_genotype_paths
from ooc.options.declare import PathKind, get_path_kind, list_input_names

_SCALAR_TYPES = (type(None), str, bytes, int, float, slice, range, enum.Enum, Path)  # identified by their repr


def get_file_fingerprints(paths: Iterable[str]) -> list[str]:
    """Return "path:size:mtime:ctime" for each file in `paths`, and for each entry under a directory in `paths`.

    The ctime detects a rewrite that preserved the size and the mtime.
    """
    fingerprints = []
    for path in map(Path, paths):
        file_paths = sorted(path.rglob("*")) if path.is_dir() else [path]
        for file_path in file_paths:
            status = file_path.stat()
            fingerprints.append(f"{file_path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")
    return fingerprints


def _find_input_files(options: Any, field: dataclasses.Field[Any]) -> list[str]:
    """Return the existing files and stores that one `field` of a dataclass names. Genotypes may be a prefix."""
    paths = []
    for name in list_input_names(options, field):
        path = os.path.expanduser(name)  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110
            paths.append(path)
        elif get_path_kind(field) is PathKind.GENOTYPES and "://" not in name:
            paths += resolve_genotype_paths([path])
    return paths


def _get_components(value: Any) -> Iterable[Any]:
    """Return the values that determine the digest of the composite `value`, or raise TypeError."""
    if hasattr(value, "identity"):
        return [value.identity]
    # The qualified name of a lambda or a nested function contains "<", and does not identify its behavior.
    if isinstance(value, type) or (inspect.isfunction(value) and "<" not in value.__qualname__):
        return [value.__module__, value.__qualname__]
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        input_files = [path for field in fields for path in _find_input_files(value, field)]
        return [*(getattr(value, field.name) for field in fields), *get_file_fingerprints(input_files)]
    if isinstance(value, pd.DataFrame | pd.Series):
        return [list(map(str, getattr(value, "columns", ()))), pd.util.hash_pandas_object(value).to_numpy()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(compute_digest, value))
    if isinstance(value, tuple | list | np.ndarray):
        return value
    raise TypeError(f"A {type(value).__name__} has no digest. Give it an `identity` attribute that has one.")


def compute_digest(*values: Any) -> str:
    """Return a 128-bit hexadecimal digest of `values`.

    They may be numbers, strings, arrays, pandas objects, importable functions, and containers and dataclasses of those.
    Any other object needs an `identity` attribute. An option that names a file also contributes the file's fingerprint.
    """
    # The value and its digest by id(), so that a shared object is hashed once. The reference prevents reuse of the id.
    memo: dict[int, tuple[Any, bytes]] = {}

    def hash_value(value: Any) -> bytes:
        if isinstance(value, np.generic):
            return xxhash.xxh3_128_digest(ascii(value.item()).encode())
        if isinstance(value, _SCALAR_TYPES):
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if id(value) not in memo:
            hasher = xxhash.xxh3_128(type(value).__name__.encode())
            if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":  # objects and strings are pointers
                hasher.update(f"{value.dtype}{value.shape}".encode())
                hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            else:
                for component in _get_components(value):
                    hasher.update(hash_value(component))
            memo[id(value)] = (value, hasher.digest())
        return memo[id(value)][1]

    return hash_value(values).hex()
