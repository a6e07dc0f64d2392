"""The manifest of the output files that ooc wrote, and may therefore replace."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
import xxhash

from ooc.engine.disk import write_file_atomically

_DIGESTED_BYTES = 2**26  # with the size, enough to identify a file that may hold terabytes
_VARIANT_TABLE = ".variants.tsv"
_VARIANT_TABLE_SIBLINGS = {".samples.tsv": "qc", ".sscore": "score", "": "predict"}


def compute_signature(path: Path) -> str:
    """Return the size of `path` and a digest of its first `_DIGESTED_BYTES`."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{xxhash.xxh3_64_hexdigest(file.read(_DIGESTED_BYTES))}"


class FileVersion(NamedTuple):
    """One content of an output file."""

    signature: str
    command: str = ""  # that wrote it; empty if unknown
    mode: int | None = None  # as ooc computed it, so that any other mode is the user's


type ManifestEntries = dict[str, list[FileVersion]]


def _read_entries(path: Path) -> ManifestEntries:
    """Return no entries if the file is missing or damaged. A version is a list, or a signature alone."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {
            name: [FileVersion(version) if isinstance(version, str) else FileVersion(*version) for version in versions]
            for name, versions in json.loads(path.read_bytes()).items()
        }
    return {}


def _infer_variant_table_command(entries: ManifestEntries) -> ManifestEntries:
    """Name the command of a `.variants.tsv` listed by signature alone, if the other files identify it."""
    commands = [command for name, command in _VARIANT_TABLE_SIBLINGS.items() if name in entries]
    if len(commands) != 1 or _VARIANT_TABLE not in entries:
        return entries
    versions = [version._replace(command=version.command or commands[0]) for version in entries[_VARIANT_TABLE]]
    return entries | {_VARIANT_TABLE: versions}


class OutputManifest:
    """written.json in `state_directory`, with a backup in the user's state directory in case that is deleted."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "written.json"
        backup_name = xxhash.xxh3_128_hexdigest(bytes(state_directory.resolve()))
        self._backup_path = platformdirs.user_state_path("ooc") / "outputs" / f"{backup_name}.json"

    def read_entries(self) -> ManifestEntries:
        return _infer_variant_table_command(_read_entries(self._path) or _read_entries(self._backup_path))

    def write_entries(self, entries: ManifestEntries) -> None:
        content = json.dumps(entries)
        with write_file_atomically(self._path) as temporary_path:
            temporary_path.write_text(content)
        with suppress(OSError):  # compute nodes often mount the home directory read-only
            self._backup_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._backup_path.write_text(content)
