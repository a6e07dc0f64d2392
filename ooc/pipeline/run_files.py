"""Describe a run in run.json and run.log."""

import dataclasses
import hashlib
import json
import logging
import time
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash

from ooc.genotypes.view import Genotypes
from ooc.options.declare import PathKind, get_path_kind
from ooc.options.groups import JobOptions
from ooc.run_record import Message, RunRecord
from ooc.version import __version__


def digest_input_files(record: RunRecord, options: JobOptions) -> dict[str, dict[str, str]]:
    """Return the name and digest of each table that `options` names, by option.

    `record` keeps the first digest of each file, because a file may be edited during a long run.
    """
    files = {}
    for field in dataclasses.fields(options):
        name = getattr(options, field.name)
        if get_path_kind(field) in (None, PathKind.DIRECTORY) or not isinstance(name, str):
            continue
        path = Path(name).expanduser()
        if name not in record.file_digests and path.is_file():
            with path.open("rb") as file:
                record.file_digests[name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        if name in record.file_digests:
            files[field.name] = {"name": name, "digest": record.file_digests[name]}
    return files


def describe_run(record: RunRecord, options: JobOptions, genotypes: Genotypes | None) -> dict[str, Any]:
    """Return the content of run.json."""
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    inputs = {}
    if genotypes is not None:
        inputs["genotypes"] = {"name": genotypes.source.name, "digest": genotypes.stripes.reader.key}
    for name, value in settings.items():
        if isinstance(value, pd.DataFrame | pd.Series):
            settings[name] = f"a table of shape {value.shape}"
            digest = xxhash.xxh3_128_hexdigest(pd.util.hash_pandas_object(value).to_numpy().tobytes())
            inputs[name] = {"name": settings[name], "digest": digest}
    inputs |= digest_input_files(record, options)
    timings = {**record.timings, "total": time.perf_counter() - record.start_time}
    return {
        "version": __version__,
        "seed": options.seed,
        "settings": settings,
        "inputs": inputs,
        "counts": dict(record.counts),
        "warnings": record.warnings,
        "timings": {name: round(seconds, 3) for name, seconds in timings.items()},
    }


def _format_log_line(message: Message) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(message.timestamp))
    return f"{timestamp} {logging.getLevelName(message.level)} {message.text}\n"


def write_run_files(record: RunRecord, description: dict[str, Any], json_path: Path, log_path: Path) -> None:
    """Write `description`, from `describe_run`, and the messages of `record`."""
    json_path.write_text(json.dumps(description, indent=2, default=str) + "\n", encoding="utf-8")
    log_path.write_text("".join(map(_format_log_line, record.messages)), encoding="utf-8", errors="backslashreplace")
