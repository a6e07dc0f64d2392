"""The record of one job: its messages, counts, timings and input paths.

The active record is a context variable, so it is independent of the logging configuration and of jobs on other threads.
"""

import copy
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Message(NamedTuple):
    timestamp: float  # seconds since the epoch
    logger_name: str
    level: int  # as in `logging`
    text: str


@dataclass
class RunRecord:
    command: str = ""  # the command that owns the job's output files
    messages: list[Message] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)  # seconds by stage name
    input_paths: set[Path] = field(default_factory=set)  # absolute paths of files and stores
    file_digests: dict[str, str] = field(default_factory=dict)  # by file name, as of the start of the job
    table_rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by table name
    forwards_counts: bool = True  # to the records that enclose it
    start_time: float = field(default_factory=time.perf_counter)

    @property
    def warnings(self) -> list[str]:
        return [message.text for message in self.messages if message.level >= logging.WARNING]

    def copy(self) -> RunRecord:
        """Return a record that starts with the current entries and then grows independently."""
        return copy.deepcopy(self)


# The innermost record is last.
_active_records: ContextVar[tuple[RunRecord, ...]] = ContextVar("run_records", default=())


@contextmanager
def record_run(record: RunRecord | None = None) -> Iterator[RunRecord]:
    """Activate `record`, or a new one. Enclosing records also receive its entries."""
    record = record or RunRecord()
    token = _active_records.set((*_active_records.get(), record))
    try:
        yield record
    finally:
        _active_records.reset(token)


def get_job_record() -> RunRecord:
    """Return the outermost active record, or an empty one outside a job."""
    return next(iter(_active_records.get()), RunRecord())


def create_thread_initializer() -> Callable[[], object]:
    """Return an `initializer` for `ThreadPoolExecutor` that activates the caller's records in each pool thread."""
    records = _active_records.get()
    return lambda: _active_records.set(records)


def add_counts(counts: Mapping[str, int]) -> None:
    """Set entries of `counts` in run.json."""
    for record in reversed(_active_records.get()):
        record.counts.update(counts)
        if not record.forwards_counts:
            break


def add_table_rows(table_name: str, rows: list[dict[str, Any]]) -> None:
    """Append `rows` to an output table, for results that a predictor's steps do not carry."""
    for record in _active_records.get():
        record.table_rows.setdefault(table_name, []).extend(rows)


def add_timing(stage_name: str, seconds: float) -> None:
    for record in _active_records.get():
        record.timings[stage_name] = record.timings.get(stage_name, 0.0) + seconds


def add_input_paths(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Declare that the job reads `paths`: its outputs must not replace them, or have wider permissions."""
    absolute_paths = {Path(path).expanduser().absolute() for path in paths if "://" not in str(path)}
    for record in _active_records.get():
        record.input_paths |= absolute_paths


class RecordingLogger(logging.LoggerAdapter[logging.Logger]):
    """Adds each message to the active records, even if the logging configuration filters it out."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if level >= logging.INFO:
            message = Message(time.time(), self.logger.name, level, str(msg) % args if args else str(msg))
            for record in _active_records.get():
                record.messages.append(message)
        super().log(level, msg, *args, **kwargs)


def get_logger(name: str) -> RecordingLogger:
    return RecordingLogger(logging.getLogger(name))


class ReplayableEntries(NamedTuple):
    """The warnings and counts of a computation, saved with its result so that a job that reuses it reports them too."""

    warnings: list[str]
    counts: dict[str, int]

    @classmethod
    def from_record(cls, record: RunRecord) -> ReplayableEntries:
        """Exclude the engine's warnings, which describe one run's resources and not its data."""
        warnings = [
            message.text
            for message in record.messages
            if message.level >= logging.WARNING and not message.logger_name.startswith("ooc.engine")
        ]
        return cls(warnings, {name: int(count) for name, count in record.counts.items()})

    def replay(self) -> None:
        for warning in self.warnings:
            get_logger(__name__).warning(warning)
        add_counts(self.counts)
