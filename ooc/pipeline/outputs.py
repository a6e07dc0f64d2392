"""Result files: staged, committed together, and replacing only an earlier result of the same command."""

import contextlib
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from ooc.engine.checkpoints.storage import enable_checkpoints
from ooc.engine.disk import check_not_input, is_input_path, lock_directory, translate_disk_full_error
from ooc.engine.permissions import compute_permission_mask, set_permissions
from ooc.engine.session import get_checkpoint_interval
from ooc.errors import InputError
from ooc.options.groups import FileName
from ooc.pipeline.output_manifest import FileVersion, ManifestEntries, OutputManifest, compute_signature
from ooc.run_record import get_job_record, get_logger

logger = get_logger(__name__)
_MAX_LOGGED_PATHS = 4


def sanitize_file_name(name: str) -> str:
    """Replace the characters of `name` that are unsafe in a file name, and truncate it to 100 characters."""
    return re.sub(r"[^\w.+-]", "_", name)[:100]


class OutputFiles:
    """The files `prefix + name` that `command` writes in `directory`.

    `state_directory` is a hidden sibling that holds their manifest, the staged files and the checkpoints.
    """

    def __init__(self, directory: Path, prefix: str, command: str) -> None:
        self._directory = directory
        self._prefix = prefix
        self._command = command
        self.state_directory = directory / ".ooc" / (f"prefix-{prefix}" if prefix else "folder")
        self._staging_directory = self.state_directory / "staging"
        self._manifest = OutputManifest(self.state_directory)
        self._entries: ManifestEntries = {}
        self._written_names: set[str] = set()
        self._discarded_names: set[str] = set()
        self._private_names: set[str] = set()

    def _get_target(self, name: str) -> Path:
        return self._directory / (self._prefix + name)

    def _get_staged_path(self, name: str) -> Path:
        return self._staging_directory / (self._prefix + name)

    def _find_version(self, name: str) -> FileVersion | None:
        """Return the manifest's entry for the present content of the file `name`, if ooc wrote that content."""
        target = self._get_target(name)
        if not target.is_file() or target.is_symlink():
            return None
        signature = compute_signature(target)
        return next((version for version in self._entries.get(name, ()) if version.signature == signature), None)

    def _is_replaceable(self, name: str) -> bool:
        version = self._find_version(name)
        return (
            version is not None and version.command in ("", self._command) and not is_input_path(self._get_target(name))
        )

    def check_overwrite(self, names: Iterable[str]) -> None:
        """Raise InputError if a file of `names` exists and must not be replaced."""
        for name in names:
            target = self._get_target(name)
            if not target.exists(follow_symlinks=False) or self._is_replaceable(name):
                continue
            check_not_input(target)
            if version := self._find_version(name):
                reason = f"is a result of `ooc {version.command}`, and this command would overwrite it"
            else:
                reason = "exists, and ooc did not write it or it has been changed since"
            raise InputError(f"{target} {reason}. Move it, or give another --out.")

    def stage_file(self, name: str, *, is_private: bool = False) -> Path:
        """Return the staging path of the file `name`. It moves to its target when the job has succeeded.

        With `is_private`, only its owner has access, even if the user had widened access to an earlier version.
        """
        self.check_overwrite([name])
        self._written_names.add(name)
        if is_private:
            self._private_names.add(name)
        path = self._get_staged_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def discard_file(self, name: str) -> None:
        """On success, delete an earlier run's file `name`, unless this run writes it or it is not replaceable."""
        self._discarded_names.add(name)

    def _prepare_version(self, name: str) -> FileVersion:
        """Set the permissions of the staged file `name`, and return its manifest entry."""
        staged_path = self._get_staged_path(name)
        target = self._get_target(name)
        status = staged_path.stat()
        mode = status.st_mode & compute_permission_mask(get_job_record().input_paths, target, status.st_gid)
        if name in self._private_names:
            mode &= stat.S_IRWXU
            set_permissions(staged_path, mode)
        elif earlier_version := self._find_version(name):
            earlier_status = target.stat()
            earlier_mode = stat.S_IMODE(earlier_status.st_mode)
            if earlier_version.mode in (None, earlier_mode):
                mode &= earlier_mode
                set_permissions(staged_path, mode, earlier_status.st_gid)
            else:  # the user ran chmod
                mode = earlier_version.mode
                set_permissions(staged_path, earlier_mode, earlier_status.st_gid)
        else:
            set_permissions(staged_path, mode)
        return FileVersion(compute_signature(staged_path), self._command, mode)

    def _find_stale_names(self) -> list[str]:
        """Return earlier files that could be mistaken for this run's. A directory holds the files of one run only."""
        candidates = self._discarded_names if self._prefix else set(self._entries)
        return [name for name in candidates - self._written_names if self._is_replaceable(name)]

    def _commit_files(self) -> None:
        """Move the staged files to their targets, delete stale files, and update the manifest."""
        self.check_overwrite(self._written_names)
        new_entries = {name: [self._prepare_version(name)] for name in sorted(self._written_names)}
        stale_names = self._find_stale_names()
        # Both versions are listed until all files have moved, in case the process dies in between.
        self._manifest.write_entries(
            {name: self._entries.get(name, []) + new_entries.get(name, []) for name in self._entries | new_entries}
        )
        for name in new_entries:
            self._get_target(name).parent.mkdir(parents=True, exist_ok=True)
            self._get_staged_path(name).replace(self._get_target(name))
        for name in stale_names:
            self._get_target(name).unlink()
        entries = self._entries | new_entries
        self._manifest.write_entries({name: entries[name] for name in entries if self._get_target(name).exists()})
        paths = [str(self._get_target(name)) for name in new_entries] if self._prefix else [f"{self._directory}/"]
        if paths:
            suffix = " and more" if len(paths) > _MAX_LOGGED_PATHS else ""
            logger.info(f"Wrote {', '.join(paths[:_MAX_LOGGED_PATHS])}{suffix}")

    @contextlib.contextmanager
    def _open_transaction(self, names: Iterable[str]) -> Iterator[OutputFiles]:
        """Lock the outputs, check `names` for overwriting, and commit the staged files if the block succeeds.

        Commands often share a prefix. Each has its own checkpoints, since success deletes the unused ones.
        """
        with (
            translate_disk_full_error(self._directory),
            lock_directory(self.state_directory, str(self._get_target(""))),
        ):
            self._entries = self._manifest.read_entries()
            self.check_overwrite(names)
            shutil.rmtree(self._staging_directory, ignore_errors=True)  # left by a killed run
            try:
                self._staging_directory.mkdir(mode=0o700)
                with enable_checkpoints(
                    self.state_directory / f"{self._command}-checkpoints", get_checkpoint_interval()
                ):
                    yield self
                    self._commit_files()
            finally:
                shutil.rmtree(self._staging_directory, ignore_errors=True)


def _parse_local_path(out: FileName) -> Path:
    if "://" in str(out):
        raise InputError("--out must be on a disk. Only `ooc convert` writes to a URL.")
    return Path(out).expanduser()


def open_output_prefix(
    command: str, out: FileName | None, names: Iterable[str]
) -> contextlib.AbstractContextManager[OutputFiles | None]:
    """Open a transaction on the files `out + name`, where the name "" is `out` itself. Yields None without `out`."""
    if out is None:
        return contextlib.nullcontext()
    path = _parse_local_path(out)
    if str(out).endswith("/") or path.name in ("", ".."):
        raise InputError(f"--out {out} is a directory. Give a file name prefix too, such as {path / 'study'}.")
    return OutputFiles(path.parent, path.name, command)._open_transaction(names)


def open_output_directory(
    out: FileName | None, names: Iterable[str]
) -> contextlib.AbstractContextManager[OutputFiles | None]:
    """Open a transaction on the files `names` in the directory `out`. Yields None without `out`."""
    if out is None:
        return contextlib.nullcontext()
    return OutputFiles(_parse_local_path(out), "", get_job_record().command)._open_transaction(names)
