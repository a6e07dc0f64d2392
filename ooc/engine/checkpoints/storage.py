"""Checkpoints: results and solver states saved beside a job's output, from which a rerun resumes.

Each file is named by a digest of its dependencies and of ooc's source code, and holds a value that `encoding` supports.
Outside `enable_checkpoints`, nothing is saved.
"""

import contextlib
import functools
import hashlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from ooc.engine.checkpoints import encoding
from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.disk import TEMPORARY_SUFFIX, replace_via_temporary_file
from ooc.engine.permissions import set_permissions
from ooc.run_record import ReplayableEntries, get_logger, record_run

logger = get_logger(__name__)

_MIN_COMPUTE_SECONDS = 0.25  # a result that takes less is not saved
_MAX_BYTES_PER_COMPUTE_SECOND = 20e6  # a tenth of a slow disk's throughput; a result produced faster is not saved
_MIN_INTERVAL_TO_SAVE_RATIO = 20  # saving a solver's state takes at most 5% of the time
_DIGEST_BYTES = 16
_READ_CHUNK_BYTES = 2**20
_STAT_BLOCK_BYTES = 512  # the unit of st_blocks


@dataclass(frozen=True)
class _CheckpointContext:
    directory: Path
    interval_seconds: float  # between saves of a solver's state
    result_digest: str = ""  # of the result being computed; once that is saved, its solver states are deleted


_checkpoint_context: ContextVar[_CheckpointContext | None] = ContextVar("checkpoints", default=None)


@functools.cache
def _get_source_digest() -> str:
    """Return a digest of ooc's source code, so that any change of it invalidates all checkpoints."""
    source_paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in source_paths))


def _write_checkpoint(path: Path, value: Any, max_bytes: float = math.inf) -> bool:
    """Write `value` and then its digest, unless it exceeds `max_bytes`. Return whether the file was written.

    A failure only logs a warning, because the job can finish without checkpoints.
    """
    try:
        encoded_value = encoding.EncodedValue(value)
        if encoded_value.nbytes > max_bytes:
            return False
        with replace_via_temporary_file(path) as temporary_path, temporary_path.open("w+b") as file:
            set_permissions(temporary_path, 0o600)
            encoded_value.dump(file)
            file.seek(0)
            file.write(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    except (OSError, TypeError) as error:
        logger.warning("Cannot save progress in %s (%s). The job continues without it.", path.parent, error)
        return False
    return True


def _read_checkpoint(path: Path) -> Any:
    """Return the value saved at `path`, or None if the file is missing or corrupt."""
    try:
        with path.open("rb") as file:
            hasher = xxhash.xxh3_128()
            remaining_bytes = os.fstat(file.fileno()).st_size - _DIGEST_BYTES
            while remaining_bytes > 0 and (chunk := file.read(min(remaining_bytes, _READ_CHUNK_BYTES))):
                hasher.update(chunk)
                remaining_bytes -= len(chunk)
            if file.read() != hasher.digest():
                raise ValueError("it does not match its digest")
            file.seek(0)
            value = encoding.load_value(file)
        os.utime(path)  # `enable_checkpoints` deletes the results whose mtime has not changed
    except FileNotFoundError:
        return None
    except (OSError, TypeError, ValueError, LookupError) as error:
        logger.warning("The checkpoint %s is not used: %s", path, error)
        return None
    return value


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def enable_checkpoints(directory: Path, interval_seconds: float = 60.0) -> Iterator[None]:
    """Save and load checkpoints in `directory`, which no other run may be using.

    Solver states are saved every `interval_seconds`. With 0, every state and result is saved, however cheap it is.
    On success, only the results that this run computed or reused are retained.
    """
    directory.mkdir(mode=0o700, exist_ok=True)
    for temporary_path in directory.glob(f"*{TEMPORARY_SUFFIX}"):
        _remove_path(temporary_path)
    initial_mtimes = {path: path.stat().st_mtime_ns for path in directory.iterdir()}
    token = _checkpoint_context.set(_CheckpointContext(directory.absolute(), interval_seconds))
    try:
        yield
        for path in directory.iterdir():
            if path.suffix != ".result" or initial_mtimes.get(path) == path.stat().st_mtime_ns:
                _remove_path(path)
    finally:
        _checkpoint_context.reset(token)
        with contextlib.suppress(OSError):
            directory.rmdir()


def load_or_compute_result[T](name: str, dependencies: Any, compute: Callable[[], T]) -> T:
    """Return the result that an earlier run saved for the same `name` and `dependencies`, or else `compute()`.

    Call this on the driver. `compute` must have no side effects except warnings and counts, which are replayed on
    reuse. `name` appears in the log, and `dependencies` is any value that `compute_digest` accepts.
    """
    context = _checkpoint_context.get()
    if context is None:
        return compute()
    result_digest = compute_digest(_get_source_digest(), name, dependencies)
    result_path = context.directory / f"{result_digest}.result"
    if saved_content := _read_checkpoint(result_path):
        logger.info("%s: reusing an earlier run's result", name)
        saved_result, saved_entries = saved_content
        ReplayableEntries(*saved_entries).replay()
        return saved_result

    start_time = time.perf_counter()
    token = _checkpoint_context.set(replace(context, result_digest=result_digest))
    try:
        with record_run() as record:
            result = compute()
    finally:
        _checkpoint_context.reset(token)

    max_bytes = math.inf
    if context.interval_seconds:
        max_bytes = (time.perf_counter() - start_time - _MIN_COMPUTE_SECONDS) * _MAX_BYTES_PER_COMPUTE_SECOND
    content = (result, tuple(ReplayableEntries.from_record(record)))
    if max_bytes > 0 and _write_checkpoint(result_path, content, max_bytes):
        for state_path in context.directory.glob(f"{result_digest}-*.state"):
            state_path.unlink(missing_ok=True)
    return result


class Checkpoint:
    """The saved state of one long computation, identified by `name` and `dependencies`.

    Create it on the driver, and use it there or send it to a task. On a worker without access to the output directory,
    it loads and saves nothing.
    """

    def __init__(self, name: str, *dependencies: Any) -> None:
        self._name = name
        self._path: Path | None = None
        self._interval_seconds = 0.0
        self._next_save_time = 0.0
        if context := _checkpoint_context.get():
            state_digest = compute_digest(_get_source_digest(), name, dependencies)
            self._path = context.directory / f"{context.result_digest}-{state_digest}.state"
            self._interval_seconds = context.interval_seconds
        self._schedule_next_save()

    def _schedule_next_save(self, last_save_seconds: float = 0.0) -> None:
        self._next_save_time = time.time()
        if self._interval_seconds:
            self._next_save_time += max(self._interval_seconds, _MIN_INTERVAL_TO_SAVE_RATIO * last_save_seconds)

    def load_state(self) -> Any:
        """Return the last saved state, or None. Call it before computing: it restarts the interval to the next save."""
        state = _read_checkpoint(self._path) if self._path else None
        if state is not None:
            logger.info("%s: resuming from an earlier run", self._name)
        self._schedule_next_save()
        return state

    @property
    def is_due(self) -> bool:
        """Whether to save now. The interval is lengthened if saving would take more than 5% of the time."""
        return self._path is not None and time.time() >= self._next_save_time

    def save_state(self, state: Any) -> None:
        start_time = time.perf_counter()
        if self._path and os.access(self._path.parent, os.W_OK):
            self._write_state(self._path, state)
        self._schedule_next_save(time.perf_counter() - start_time)

    def _write_state(self, path: Path, state: Any) -> None:
        _write_checkpoint(path, state)


class FileCheckpoint(Checkpoint):
    """A checkpoint for a computation that writes files incrementally. The partial files are retained after a failure.

    Use it on the driver, inside `enable_checkpoints`. Writes must be idempotent: a rerun repeats the unsaved ones.
    """

    def __init__(self, name: str, *dependencies: Any) -> None:
        super().__init__(name, *dependencies)
        assert self._path
        self._directory = self._path.with_suffix(".partial")

    @staticmethod
    def get_existing_bytes() -> int:
        """Return the disk usage of earlier runs' partial files, which `load_state` either reuses or deletes."""
        context = _checkpoint_context.get()
        if context is None:
            return 0
        return sum(_STAT_BLOCK_BYTES * path.stat().st_blocks for path in context.directory.glob("*.partial/**/*"))

    def get_file_path(self, name: str) -> Path:
        """Return the path of the partial file `name`, and create its parent directories."""
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _get_file_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each partial file, by name."""
        paths = (path for path in self._directory.rglob("*") if path.is_file())
        return {path.relative_to(self._directory).as_posix(): path.stat().st_size for path in paths}

    def load_state(self) -> Any:
        """Return the last saved state if its files are intact, or else None. Delete all other partial files."""
        state, saved_sizes = super().load_state() or (None, {})
        actual_sizes = self._get_file_sizes()
        if any(actual_sizes.get(name, -1) < size for name, size in saved_sizes.items()):
            logger.warning("%s: restarting, since files of the earlier run are missing or truncated", self._name)
            state = None
        for directory in self._directory.parent.glob("*.partial"):
            if state is None or directory != self._directory:
                directory.with_suffix(".state").unlink(missing_ok=True)
                _remove_path(directory)
        self._directory.mkdir(mode=0o700, exist_ok=True)
        return state

    def _write_state(self, path: Path, state: Any) -> None:
        file_sizes = self._get_file_sizes()
        for name in file_sizes:  # without fsync, a power failure could leave a state that describes unwritten data
            with self.get_file_path(name).open("rb") as file:
                os.fsync(file.fileno())
        _write_checkpoint(path, (state, file_sizes))

    def commit_files(self, get_destination: Callable[[str], Path]) -> None:
        """Move each finished file to `get_destination(name)`, and delete the saved state."""
        self._directory.with_suffix(".state").unlink(missing_ok=True)
        for name in self._get_file_sizes():
            self.get_file_path(name).replace(get_destination(name))
