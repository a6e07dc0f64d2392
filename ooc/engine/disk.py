"""File output: free-space checks, atomic writes and directory locks."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ooc.engine.memory.budget import format_bytes
from ooc.errors import InputError, OocError
from ooc.run_record import get_job_record

TEMPORARY_SUFFIX = ".tmp"  # of the directory that `replace_via_temporary_file` leaves behind if it is killed
_LOCK_FILE_NAME = "lock"


def require_disk_space(
    directory: Path, required_bytes: float, description: str, advice: str = "give --out on another disk"
) -> None:
    """Raise InputError unless the existing `directory` has `required_bytes` free. `description` names the output."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"The disk that holds {directory} has {free_bytes // 10**6:,}MB free, and {description} needs "
            f"{format_bytes(required_bytes)}. Free some disk space, or {advice}."
        )


def is_input_path(path: Path) -> bool:
    """Return whether the running job reads `path`, under any name."""
    for input_path in get_job_record().input_paths:
        with suppress(OSError):
            if path.samefile(input_path):
                return True
    return False


def check_not_input(path: Path) -> None:
    """Raise InputError if the output `path` is an input of the running job."""
    if is_input_path(path):
        raise InputError(f"{path} is an input of this run, and the output would replace it. Give another --out.")


def is_disk_full_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def translate_disk_full_error(directory: Path) -> Iterator[None]:
    """Replace the OSError for a full disk, which names no path, with an OocError that names `directory`."""
    try:
        yield
    except OSError as error:
        if not is_disk_full_error(error):
            raise
        raise OocError(
            f"The disk that holds {directory} is full ({error.strerror}). Earlier results are unchanged. "
            "Free some disk space, and run the same command again."
        ) from None


@contextmanager
def replace_via_temporary_file(target: Path, temporary_name: str = "") -> Iterator[Path]:
    """Yield a temporary path, and rename it to `target` on success. An existing `target` keeps its mode.

    The temporary file is named `temporary_name`, or like `target`: writers choose their compression by the suffix.
    """
    with tempfile.TemporaryDirectory(prefix=".ooc-", suffix=TEMPORARY_SUFFIX, dir=target.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, temporary_name or target.name)
        yield temporary_path
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


@contextmanager
def write_file_atomically(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write, which replaces the user's output file `name` on success.

    Symbolic links are followed. A device or a pipe cannot be replaced, so its own path is yielded.
    """
    path = Path(name).expanduser()
    if path.is_relative_to("/dev/fd") or path.parent == Path("/dev") or (path.exists() and not path.is_file()):
        yield path
        return
    target = path.resolve()
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {name}: its directory is missing or read-only.")
    with translate_disk_full_error(target.parent), replace_via_temporary_file(target, path.name) as temporary_path:
        yield temporary_path


@contextmanager
def lock_directory(directory: Path, output_name: str) -> Iterator[None]:
    """Create and lock `directory`, the staging area of `output_name`. Raise InputError if another run holds the lock.

    If it is empty on exit, it is removed along with the parents that were created for it. The operating system
    releases the lock when the process dies.
    """
    removable_directories = [directory, *(parent for parent in directory.parents if not parent.exists())]
    lock_path = directory / _LOCK_FILE_NAME
    lock = FileLock(lock_path, timeout=0)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run of ooc is writing to {output_name}. Give this one another --out.") from None
    except OSError as error:
        if is_disk_full_error(error):
            raise
        raise InputError(f"Cannot write {output_name}: {error.strerror}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if all(path.name == _LOCK_FILE_NAME for path in directory.iterdir()):
                lock_path.unlink(missing_ok=True)
                for empty_directory in removable_directories:
                    empty_directory.rmdir()
        lock.release()
