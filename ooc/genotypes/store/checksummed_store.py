"""Write files under a directory or URL with a digest each, and verify the digests on reading."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
import xxhash
from fsspec.implementations.local import LocalFileSystem

from ooc.errors import InputError, OocError

_NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True)
class ChecksummedStore:
    """A key-value file store. It holds only `location`, so that each worker resolves its own credentials."""

    location: str

    def __post_init__(self) -> None:
        if self.is_url and re.search(r"://[^/@]*:.*@|\?", self.location):
            raise InputError(
                "A store's URL must hold no password or query, which would reach logs and workers. "
                "Put keys in the environment, as in AWS_ACCESS_KEY_ID, or in fsspec's configuration."
            )

    @property
    def is_url(self) -> bool:
        return "://" in self.location

    @contextmanager
    def _open_filesystem(self, key: str = "") -> Iterator[tuple[Any, str]]:
        """Yield the fsspec file system and the path of `key`. Translate remote errors into OocError."""
        try:
            filesystem, root = fsspec.url_to_fs(self.location) if self.is_url else (LocalFileSystem(), self.location)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self.location} cannot be opened: {error}") from None
        try:
            yield filesystem, f"{root.rstrip('/')}/{key}" if key else root
        except _NOT_FOUND_ERRORS:
            raise
        except Exception as error:  # each storage service defines different exception classes
            if isinstance(filesystem, LocalFileSystem):
                raise
            raise OocError(f"{self.location} cannot be reached: {error}") from None

    def has_key(self, key: str) -> bool:
        with self._open_filesystem(key) as (filesystem, path):
            filesystem.invalidate_cache()
            return bool(filesystem.exists(path))

    def is_empty(self) -> bool:
        """Return whether the location is absent or an empty directory."""
        with self._open_filesystem() as (filesystem, path):
            filesystem.invalidate_cache()
            return not filesystem.exists(path) or (filesystem.isdir(path) and not filesystem.ls(path))

    def remove_key(self, key: str) -> None:
        """Delete the file or directory `key`, if it exists."""
        if self.has_key(key):
            with self._open_filesystem(key) as (filesystem, path):
                filesystem.rm(path, recursive=True)

    def read_unchecked(self, key: str) -> bytes | None:
        """Return the content of `key` without verifying it, or None if it does not exist."""
        with suppress(*_NOT_FOUND_ERRORS), self._open_filesystem(key) as (filesystem, path):
            return filesystem.cat_file(path)
        return None

    def write_file(self, key: str, content: bytes | np.ndarray) -> str:
        """Write `content` to `key` and return its digest."""
        data = memoryview(content).cast("B")
        try:
            with self._open_filesystem(key) as (filesystem, path):
                if is_local := isinstance(filesystem, LocalFileSystem):
                    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
                filesystem.pipe_file(path, data if is_local else data.tobytes())
        except _NOT_FOUND_ERRORS as error:
            raise InputError(f"Cannot write in {self.location}: {error}") from None
        return xxhash.xxh3_64_hexdigest(data)

    def read_file(self, key: str, digest: str | None, out: np.ndarray | None = None) -> Any:
        """Return the content of `key`: as bytes, or in the contiguous array `out` if it is given.

        Raise InputError if the file is missing, differs in size from `out`, or does not match `digest`.
        """
        try:
            with self._open_filesystem(key) as (filesystem, path):
                if out is None or self.is_url:
                    content = filesystem.cat_file(path)
                    has_expected_size = out is None or len(content) == out.nbytes
                    if has_expected_size and out is not None:
                        out.reshape(-1)[:] = np.frombuffer(content, out.dtype)
                else:
                    with filesystem.open(path, "rb") as file:
                        has_expected_size = file.readinto(memoryview(out).cast("B")) == out.nbytes and not file.read(1)
        except _NOT_FOUND_ERRORS:
            raise self._create_corruption_error(key, "is missing") from None
        content = content if out is None else out
        if not has_expected_size:
            raise self._create_corruption_error(key, "has the wrong length")
        if xxhash.xxh3_64_hexdigest(content) != digest:
            raise self._create_corruption_error(key, "does not match its digest")
        return content

    def _create_corruption_error(self, key: str, reason: str) -> InputError:
        return InputError(
            f"{self.location} is damaged: chunk {key} {reason}. Copy the store again, or delete it and convert again."
        )
