"""Running one row: generate its inputs, warm up, time ooc and the peer, and compute the figures."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cohorts import COHORT_FILES, SHARED_DIRECTORY, Cohort, get_or_create_cohort_file
from benchmarks.measure import JobFailedError, Measurement, measure_command
from benchmarks.row import GB, BenchmarkRow, Figure, Job, JobOutputs, build_ooc_job

SMALL = Cohort(1_000, 2_200)
# Enough samples for ooc to choose the methods, and so compile the kernels, that it uses on large cohorts.
WARM_UP = Cohort(6_000, 2_200)
MAX_RUNS = 5
OOC_EXECUTABLE = str(Path(sysconfig.get_path("scripts"), "ooc"))
PEER_PYTHON = os.environ.get("OOC_PEER_PYTHON", sys.executable)


@dataclass
class RowResult:
    row: BenchmarkRow
    ooc_runs: list[Measurement] = field(default_factory=list)
    peer_runs: list[Measurement] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    skip_reason: str | None = None
    error: str | None = None


def get_min_seconds(runs: list[Measurement]) -> float:
    return min(run.seconds for run in runs)


def uses_reference_blas(program: str) -> bool:
    """Return whether `program` is Debian's plink2, and the system's BLAS the slow reference implementation."""
    libraries = Path("/usr/lib").glob("*/libblas.so.3")
    return shutil.which(program) == "/usr/bin/plink2" and any(
        path.resolve().parent.name == "blas" for path in libraries
    )


def find_missing_dependency(job: Job) -> str | None:
    """Return a message if the program or module that `job` requires is not installed, and otherwise None."""
    if job.program and not shutil.which(job.program):
        return f"{job.program} is not on PATH"
    if job.program and uses_reference_blas(job.program):
        return f"{job.program} runs on the reference BLAS, which would flatter ooc; install libopenblas0-pthread"
    if job.module:
        needs_peer_python = "peer_python" in job.placeholders
        interpreter = PEER_PYTHON if needs_peer_python else sys.executable
        if subprocess.run([interpreter, "-c", f"import {job.module}"], capture_output=True).returncode:
            remedy = "run `make peers` or set OOC_PEER_PYTHON" if needs_peer_python else "use `make bench`"
            return f"{job.module} is not installed; {remedy}"
    return None


def _read_into_page_cache(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as source, Path(os.devnull).open("wb") as sink:
                shutil.copyfileobj(source, sink)


def _create_empty_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


@dataclass(frozen=True)
class BenchmarkRunner:
    data_directory: Path
    work_directory: Path
    include_peers: bool
    warm_up: bool
    repeat_seconds: float

    def run_row(self, row: BenchmarkRow) -> RowResult:
        result = RowResult(row)
        peer = row.peer if row.peer and (self.include_peers or not row.peer.is_external) else None
        if peer and (reason := find_missing_dependency(peer)):
            result.skip_reason = reason
            return result
        try:
            if self.warm_up:
                self._run_job(row.job, WARM_UP, "ooc")
            result.ooc_runs = self._run_job_repeatedly(row.job, row.cohort, "ooc")
            if peer:
                result.peer_runs = self._run_job_repeatedly(peer, row.cohort, "peer")
        except (JobFailedError, subprocess.CalledProcessError, FileNotFoundError) as error:
            result.error = str(error)
            return result
        if result.peer_runs:
            speedup = get_min_seconds(result.peer_runs) / get_min_seconds(result.ooc_runs)
            result.figures.append(Figure("speed-up", speedup, row.min_speedup))
        if row.max_seconds:
            result.figures.append(Figure("seconds", get_min_seconds(result.ooc_runs), maximum=row.max_seconds))
        peak_bytes = max(run.peak_bytes for run in result.ooc_runs)
        result.figures.append(
            Figure("peak GB", peak_bytes / GB, maximum=row.max_peak_bytes and row.max_peak_bytes / GB)
        )
        if row.check_timing:
            result.figures += row.check_timing(min(result.ooc_runs, key=lambda run: run.seconds))
        if row.check:
            peer_directory = self.work_directory / "peer" if peer else None
            outputs = JobOutputs(self.data_directory / str(row.cohort), self.work_directory / "ooc", peer_directory)
            try:
                result.figures += row.check(outputs)
            except (OSError, LookupError, ValueError) as error:  # keep the timings, which took minutes
                result.error = f"could not check the output: {error!r}"
        return result

    def _run_job_repeatedly(self, job: Job, cohort: Cohort, directory_name: str) -> list[Measurement]:
        """Run `job` once, and again while the total time fits in `repeat_seconds`, up to MAX_RUNS times."""
        runs = [self._run_job(job, cohort, directory_name)]
        while len(runs) < MAX_RUNS and (len(runs) + 1) * get_min_seconds(runs) < self.repeat_seconds:
            runs.append(self._run_job(job, cohort, directory_name))
        return runs

    def _run_job(self, job: Job, cohort: Cohort, directory_name: str) -> Measurement:
        inputs = {
            name: get_or_create_cohort_file(self.data_directory, cohort, name)
            for name in job.placeholders
            if name in COHORT_FILES
        }
        if "store" in job.placeholders:
            inputs["store"] = self._get_or_create_store(cohort)
        if "prefix" in job.placeholders and "pgen" not in inputs:
            inputs["bed"] = get_or_create_cohort_file(self.data_directory, cohort, "bed")
        values = inputs | {
            "prefix": self.data_directory / str(cohort),
            "samples": cohort.samples,
            "threads": job.threads,
            "ooc": OOC_EXECUTABLE,
            "python": sys.executable,
            "peer_python": PEER_PYTHON,
            "scripts": Path(__file__).with_name("scripts"),
            "shared": SHARED_DIRECTORY,
        }
        job_directory = _create_empty_directory(self.work_directory / directory_name)
        os.sync()  # so that flushing the previous job's output is not timed
        for path in inputs.values():
            _read_into_page_cache(path)
        try:
            return measure_command(
                [word.format_map(values) for word in shlex.split(job.command)], job_directory, job.threads
            )
        except JobFailedError as error:
            raise JobFailedError(f"{job.name} on {cohort}: {error}") from None

    def _get_or_create_store(self, cohort: Cohort) -> Path:
        """Return `cohort` as a store, converting it if needed. Only the latest large store is kept on disk."""
        directory_name = "small-store" if cohort == WARM_UP else "store"
        marker_path = self.work_directory / directory_name / str(cohort)
        if not marker_path.exists():
            self._run_job(build_ooc_job("convert {bed}", threads=2), cohort, directory_name)
            marker_path.touch()
        return self.work_directory / directory_name / "out"
