"""MODEL.private: the part of a model's reliabilities that describes individual training samples."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from ooc.models.array_table import ArrayTable
from ooc.models.extensions import ReliabilityForm
from ooc.options.groups import FileName

PRIVATE_SUFFIX = ".private"
_FORMAT = "ooc-model-private"
_HEADER = f'{{"format":"{_FORMAT}"'.encode()
_MAX_HEADER_BYTES = 1024  # up to the end of `model_digest`
_NOTICE = "Training samples' genotypes may be recoverable from this file. Protect it like the training data."

type PrivateForms = tuple[ReliabilityForm | None, ...]  # one for each equation


class _PrivateFile(msgspec.Struct):
    format: str
    notice: str
    model_digest: str
    forms: ArrayTable


def get_private_path(model_path: FileName) -> Path:
    return Path(f"{Path(model_path).expanduser()}{PRIVATE_SUFFIX}")


def find_private_path(model_path: FileName) -> Path:
    """Return the private path beside `model_path` or, if there is no such file, beside a symbolic link's target."""
    path = get_private_path(model_path)
    model_path = Path(model_path).expanduser()
    return get_private_path(model_path.resolve()) if model_path.is_symlink() and not path.exists() else path


def has_private_header(content: bytes | bytearray) -> bool:
    """Return whether `content` starts as a private file does."""
    return content.startswith(_HEADER)


def remove_stale_private_file(path: Path, model_digest: str) -> None:
    """Delete the file at `path` if it is the private file of a model other than that with `model_digest`."""
    with suppress(OSError):
        with path.open("rb") as file:
            content = file.read(_MAX_HEADER_BYTES)
        if has_private_header(content) and model_digest.encode() not in content:
            path.unlink()


def compute_model_digest(*arrays: np.ndarray) -> str:
    """Return a digest of the `arrays` of a model, which stays the same when the model is saved and read."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<f8").tobytes())
    return digest.hexdigest()


def write_private_forms(forms: PrivateForms, model_digest: str, path: Path) -> None:
    """Write the `forms` of the model with `model_digest` to `path`."""
    path.write_bytes(msgspec.json.encode(_PrivateFile(_FORMAT, _NOTICE, model_digest, ArrayTable.from_value(forms))))


def read_private_forms(path: Path, model_digest: str) -> PrivateForms:
    """Read the forms at `path`. Raise ValueError or msgspec.DecodeError if they are damaged or of another model."""
    content = msgspec.json.decode(path.read_bytes(), type=_PrivateFile)
    if content.model_digest != model_digest:
        raise ValueError("it belongs to another model")
    return content.forms.decode(tuple[ReliabilityForm | None, ...])
