"""The types that define a benchmark row: jobs, figures and checks."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cohorts import Cohort
from benchmarks.measure import Measurement

GB = 10**9


@dataclass(frozen=True)
class Job:
    """One command, run in an empty directory and timed as a whole process.

    `command` may contain the placeholders of `cohorts.COHORT_FILES`, and these:
    {prefix}       the cohort's files without their suffix
    {store}        the cohort as an ooc store, converted beforehand
    {samples}      the cohort's number of samples
    {threads}      the job's thread count
    {ooc} {python} the ooc command and its interpreter
    {peer_python}  the interpreter that has the peers from PyPI
    {scripts} {shared}  tools/benchmarks/scripts, and the shared directory
    """

    name: str
    command: str
    threads: int = 1
    program: str | None = None  # a peer that must be on PATH
    module: str | None = None  # a peer that {peer_python} must be able to import

    @property
    def is_external(self) -> bool:
        return bool(self.program or self.module)

    @property
    def placeholders(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.command)


def build_ooc_job(arguments: str, threads: int = 1, name: str = "ooc") -> Job:
    """Build a job that runs an ooc command with an empty conversion cache, writing to `out`."""
    return Job(name, f"{{ooc}} {arguments} --threads {{threads}} --cache cache --out out", threads)


def build_script_job(arguments: str, threads: int = 1) -> Job:
    """Build a job that runs a file in scripts/ with ooc's interpreter. See `accuracy.check_printed_figures`."""
    return Job("ooc", f"{{python}} {{scripts}}/{arguments}", threads)


def build_plink2_job(name: str, arguments: str) -> Job:
    command = f"plink2 {arguments} --threads {{threads}} --memory 8000 --out out"
    return Job(f"plink2 {name}", command, program="plink2")


@dataclass(frozen=True)
class Figure:
    """A measured value, with an optional threshold."""

    name: str
    value: float
    minimum: float | None = None
    maximum: float | None = None

    @property
    def is_met(self) -> bool | None:
        """Whether `value` satisfies the threshold, or None without one."""
        if self.minimum is not None:
            return bool(self.value >= self.minimum)
        return None if self.maximum is None else bool(self.value <= self.maximum)


@dataclass(frozen=True)
class JobOutputs:
    """The working directories of a row's jobs, each with a file `stdout`."""

    cohort_prefix: Path
    ooc_directory: Path
    peer_directory: Path | None  # None if the peer did not run


Check = Callable[[JobOutputs], list[Figure]]


@dataclass(frozen=True)
class BenchmarkRow:
    """One benchmark: an ooc job on a cohort, an optional peer job, and their thresholds."""

    name: str
    cohort: Cohort
    job: Job
    peer: Job | None = None
    min_speedup: float | None = None  # the peer's time divided by ooc's
    max_seconds: float | None = None
    max_peak_bytes: float | None = None
    check: Check | None = None
    estimated_minutes: float = 1  # including the peer
    check_timing: Callable[[Measurement], list[Figure]] | None = None  # takes ooc's fastest run
