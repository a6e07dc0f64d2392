"""Exports of a model that a refit has replaced."""

import json
from contextlib import suppress
from pathlib import Path

from ooc.engine.disk import is_input_path, write_file_atomically
from ooc.pipeline.output_manifest import compute_signature
from ooc.run_record import get_logger

logger = get_logger(__name__)

type _Exports = dict[str, tuple[str, str]]  # by absolute path: the file's signature and the digest of its weights


def _read_unchanged_exports(index_path: Path) -> _Exports:
    """Return the exports in `index_path` that still have the content that `fit` wrote."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {
            name: (signature, weights_digest)
            for name, (signature, weights_digest) in json.loads(index_path.read_bytes()).items()
            if Path(name).is_file() and compute_signature(Path(name)) == signature
        }
    return {}


def _rename_as_stale(path: Path) -> None:
    """Append `.stale` to the name of `path`, as often as it takes to replace no file."""
    new_path = path
    while new_path.exists(follow_symlinks=False):
        new_path = new_path.with_name(f"{new_path.name}.stale")
    try:
        path.rename(new_path)
    except OSError as error:
        logger.warning(f"{path} was exported from the model that this fit replaced, and cannot be renamed: {error}")
    else:
        logger.warning(f"{path} was exported from the model that this fit replaced. It is now {new_path.name}.")


def update_exports(state_directory: Path, weights_digest: str, export_path: Path | None) -> None:
    """Record `export_path` as the export of the model just saved, and rename the export of the model it replaced.

    An earlier export keeps its name if it has the same `weights_digest`, was edited, or is an input of this run.
    It also does if `export_path` is another file, as in a loop over traits that reuses one `--out`.
    """
    index_path = state_directory / "exports.json"
    exports: _Exports = {}
    for name, (signature, earlier_digest) in _read_unchanged_exports(index_path).items():
        path = Path(name)
        if earlier_digest == weights_digest:
            exports[name] = (signature, earlier_digest)
        elif export_path is None and not is_input_path(path):
            _rename_as_stale(path)
        elif path != export_path:
            logger.warning(f"{path} was exported from the model that this fit replaced.")
    if export_path and export_path.is_file():
        exports[str(export_path)] = (compute_signature(export_path), weights_digest)
    if exports:
        with write_file_atomically(index_path) as temporary_path:
            temporary_path.write_text(json.dumps(exports))
    else:
        index_path.unlink(missing_ok=True)
