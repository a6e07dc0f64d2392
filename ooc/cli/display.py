"""Log lines and progress on stderr, and results on stdout."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ooc.engine.events import Progress, register_progress_callback

_PROGRESS_LINE_INTERVAL_SECONDS = 10
_SI_PREFIXES = ((1e9, "G "), (1e6, "M "), (1e3, "k "))


def _format_title(progress: Progress) -> str:
    return f"{progress.stage}, pass {progress.pass_number}" if progress.pass_number > 1 else progress.stage


def _format_rate(progress: Progress) -> str:
    """Return the throughput and the remaining time, such as "1.2 G genotypes/s, 0:00:07 left", or "" at the start."""
    if progress.remaining_seconds is None:
        return ""
    scale, prefix = next(((scale, prefix) for scale, prefix in _SI_PREFIXES if progress.rate >= scale), (1, ""))
    remaining_time = timedelta(seconds=round(progress.remaining_seconds))
    return f"{progress.rate / scale:.3g} {prefix}{progress.unit}/s, {remaining_time} left"


class _ConsoleHandler(logging.Handler):
    """Prints log records and progress as plain lines."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._last_print_time = time.monotonic()

    def _print_line(self, line: str, style: str = "") -> None:
        self._last_print_time = time.monotonic()
        self._console.print(Text(line, style), soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._print_line(f"Warning: {record.getMessage()}", "yellow")
        else:
            self._print_line(record.getMessage())

    def print_progress(self, progress: Progress) -> None:
        """Print `progress`, unless a line was printed recently."""
        if progress.completed and time.monotonic() - self._last_print_time > _PROGRESS_LINE_INTERVAL_SECONDS:
            completed_fraction = progress.completed / progress.total
            self._print_line(f"{_format_title(progress)}: {completed_fraction:.0%}, {_format_rate(progress)}")


@contextmanager
def _open_progress_bar(console: Console) -> Iterator[Callable[[Progress], None]]:
    """Show a progress bar, and yield the function that updates it."""
    import rich.progress

    columns = [
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
    ]
    with rich.progress.Progress(*columns, "{task.fields[rate]}", console=console, transient=True) as bar:
        task_id = bar.add_task("Reading", total=None, rate="")

        def update_bar(progress: Progress) -> None:
            bar.update(
                task_id,
                description=_format_title(progress),
                total=progress.total,
                completed=progress.completed,
                rate=_format_rate(progress),
            )

        yield update_bar


@contextmanager
def display_progress() -> Iterator[None]:
    """Show ooc's log on stderr, with progress as a bar on a terminal, or else as plain lines for a log file."""
    console = Console(stderr=True)
    handler = _ConsoleHandler(console)
    logger = logging.getLogger("ooc")
    with ExitStack() as stack:
        callback = stack.enter_context(_open_progress_bar(console)) if sys.stderr.isatty() else handler.print_progress
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False  # the BGEN library gives the root logger a handler, which would repeat every line
        stack.enter_context(register_progress_callback(callback))
        yield


def _format_cell(value: Any) -> Text:
    if not isinstance(value, float):
        return Text(str(value))
    if math.isnan(value):
        return Text("NA")
    return Text(f"{value:.4f}" if value == 0 or abs(value) >= 1e-4 else f"{value:.1e}")


def print_summary(summary: Iterable[Any]) -> None:
    """Print the elements of `summary`, which are strings and DataFrames."""
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    for element in summary:
        if isinstance(element, str):
            console.print(Text(element))
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name, dtype in element.dtypes.items():
            table.add_column(Text(str(name)), justify="right" if dtype.kind in "iuf" else "left", overflow="fold")
        for row in element.itertuples(index=False):
            table.add_row(*map(_format_cell, row))
        console.print(table)
