"""Supervision of the worker jobs of a dask-jobqueue cluster.

Dask notices the end of a job only through its worker's connection. For a job that never connects there are two other
signals: a file that its script writes on exit, and its absence from the queue's listing, which also covers one that was
cancelled while pending or was killed.
"""

import asyncio
import getpass
import re
import shlex
import subprocess
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

from ooc.errors import OocError
from ooc.options.resources import ClusterOptions
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MAX_FAILED_STARTS = 3  # consecutive, of one worker
_MAX_REJECTED_SUBMISSIONS = 10  # consecutive, with no worker connected
_POLL_INTERVAL_SECONDS = 0.5
_MIN_QUERY_INTERVAL_SECONDS = 5
_MAX_QUERY_INTERVAL_SECONDS = 60
_RESUBMIT_DELAY_SECONDS = 30  # after a rejected submission
_LIST_COMMANDS = {
    "slurm": ["squeue", "--all", "--noheader", "--format=%i %r", "-u"],
    "pbs": ["qstat", "-u"],
    "sge": ["qstat", "-u"],
    "lsf": ["bjobs", "-w", "-u"],
}
# Jobs that stay listed but will never run: SGE's error state, Torque's completed state, and Slurm's failed launch.
_TERMINAL_STATE_PATTERN = re.compile(r"\s(Eqw|C)\s|launch.failed.requeued.held")


def list_live_jobs(settings: ClusterOptions) -> set[str] | None:
    """Return the IDs of this user's pending and running jobs, or None if the query fails."""
    requests = " ".join(settings.directives)
    if "@" in (settings.queue or "") or (settings.kind == "slurm" and re.search(r"(^|\s)(-M|--cluster)", requests)):
        return None  # the jobs are on another server
    try:
        command = [*_LIST_COMMANDS[settings.kind], getpass.getuser()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=False)
    except OSError, subprocess.TimeoutExpired:
        return None
    if result.returncode and "No unfinished job" not in result.stderr:
        return None
    lines = (line for line in result.stdout.splitlines() if not _TERMINAL_STATE_PATTERN.search(line))
    return {match[1] for line in lines if (match := re.match(r"\s*(\d+)", line))}


def create_job_class(base_class: Any, marker_directory: Path) -> Any:
    """Return a subclass of the dask-jobqueue job `base_class` whose script creates a file when it exits."""

    class SupervisedJob(base_class):
        def __init__(self, *args: Any, job_script_prologue: list[str], **options: Any) -> None:
            self.exit_marker = marker_directory / f"exited-{uuid.uuid4().hex}"
            self.has_connected = False
            self.absence_count = 0  # consecutive queue listings that lack this job
            on_exit = f"touch {shlex.quote(str(self.exit_marker))} 2>/dev/null"
            prologue = [f"trap {shlex.quote(on_exit)} EXIT", *job_script_prologue]
            super().__init__(*args, job_script_prologue=prologue, **options)

        def has_failed_to_start(self) -> bool:
            # One absence may be a listing that lags behind the submission.
            return not self.has_connected and (self.absence_count > 1 or self.exit_marker.exists())

    return SupervisedJob


class JobSupervisor:
    """Replaces the jobs that end, except for a worker whose jobs repeatedly end before it connects."""

    def __init__(self, settings: ClusterOptions, log_directory: Path) -> None:
        self._settings = settings
        self._log_directory = log_directory
        self._failed_start_counts: Counter[str] = Counter()  # by worker name
        self._rejection_count = 0
        self._last_submission_time = self._next_query_time = time.monotonic()
        self._error: str | None = None

    def raise_if_failed(self) -> None:
        """Raise an OocError if no worker is ever going to connect."""
        if self._error:
            raise OocError(self._error)

    async def supervise_jobs(self, cluster: Any) -> None:
        """Keep the jobs of `cluster` submitted until cancelled. It runs on the cluster's event loop."""
        self._last_submission_time = time.monotonic()
        try:
            while not self._error:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                await self._query_queue(cluster)
                self._record_connections(cluster)
                await self._remove_failed_jobs(cluster)
                await self._submit_missing_jobs(cluster)
        except Exception as error:
            # Nothing awaits this coroutine, so the driver would otherwise wait for workers until its timeout.
            self._error = f"Cannot keep workers running with {self._settings.kind}: {error!r}"

    def _record_connections(self, cluster: Any) -> None:
        for worker in cluster.scheduler.workers.values():
            if job := cluster.workers.get(worker.name):
                job.has_connected = True
                self._failed_start_counts[worker.name] = 0

    async def _query_queue(self, cluster: Any) -> None:
        """Count the absences of jobs that have not connected. The query interval grows with the time in the queue."""
        waiting_jobs = [job for job in cluster.workers.values() if job.job_id and not job.has_connected]
        now = time.monotonic()
        if not waiting_jobs or now < self._next_query_time:
            return
        interval = min(
            max((now - self._last_submission_time) / 10, _MIN_QUERY_INTERVAL_SECONDS), _MAX_QUERY_INTERVAL_SECONDS
        )
        self._next_query_time = now + interval
        live_ids = await asyncio.to_thread(list_live_jobs, self._settings)
        if live_ids is not None:
            for job in waiting_jobs:
                job.absence_count = 0 if job.job_id in live_ids else job.absence_count + 1

    async def _remove_failed_jobs(self, cluster: Any) -> None:
        for name, job in list(cluster.workers.items()):
            if not job.has_failed_to_start():
                continue
            await job.close()
            cluster.workers.pop(name, None)
            self._failed_start_counts[name] += 1
            if self._failed_start_counts[name] < _MAX_FAILED_STARTS:
                logger.warning(f"Job {job.job_id} ended before its worker connected. Submitting another")
            else:
                logger.warning(
                    f"Job {job.job_id} ended before its worker connected, as did those before. Not replacing it"
                )
                del cluster.worker_spec[name]
        if not cluster.worker_spec:
            self._error = (
                f"Cannot start workers with {self._settings.kind}: {_MAX_FAILED_STARTS} jobs in a row ended before "
                f"their worker connected. The workers' logs are in {self._log_directory}.{self._format_log_tail()}"
            )

    async def _submit_missing_jobs(self, cluster: Any) -> None:
        """Submit a job for each worker without one. Dask itself drops the job of a worker that it has lost."""
        if not self._rejection_count and cluster.worker_spec.keys() <= cluster.workers.keys():
            return
        self._last_submission_time = time.monotonic()
        try:
            await asyncio.shield(cluster)  # an interrupted submission would leave a job that cannot be cancelled
            self._rejection_count = 0
        except (RuntimeError, OSError, ValueError) as error:
            message = f"Cannot replace a worker with {self._settings.kind}: {str(error).strip()}"
            if not self._rejection_count:
                logger.warning(message)
            self._rejection_count += 1
            for name in [name for name, job in cluster.workers.items() if not job.job_id]:
                del cluster.workers[name]
            if self._rejection_count >= _MAX_REJECTED_SUBMISSIONS and not cluster.workers:
                self._error = message
            await asyncio.sleep(_RESUBMIT_DELAY_SECONDS)

    def _format_log_tail(self) -> str:
        """Return the last lines of the newest worker log as a clause for an error message, or "" without any."""
        try:
            newest_path = max(self._log_directory.glob("*.log"), key=lambda path: path.stat().st_mtime)
            lines = newest_path.read_text(errors="replace").strip().splitlines()[-5:]
        except OSError, ValueError:
            return ""
        return "\n".join([f" {newest_path.name} ends:", *lines]) if lines else ""
