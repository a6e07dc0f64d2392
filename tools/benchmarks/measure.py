"""Wall time and peak memory of a command, including all its descendant processes."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_INTERVAL_SECONDS = 0.025
SAMPLES_PER_SCAN = 8  # finding children reads the whole process table
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
# These pin OpenBLAS to older kernels, which would slow ooc and its peers unequally.
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.1,+sse4.2,+ssse3",
    # Each NumPy release ignores the names of the others: X86_V4 replaced the names before it in 2.4.
    "NPY_DISABLE_CPU_FEATURES": "AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class JobFailedError(Exception):
    """A benchmark job exited with a non-zero status."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def restrict_to_avx2() -> None:
    """Restrict numba, NumPy and BLAS to AVX2 in every job that this process starts, ooc's and its peers' alike."""
    os.environ.update(AVX2_VARIABLES)


def is_restricted_to_avx2() -> bool:
    return AVX2_VARIABLES.items() <= os.environ.items()


def build_job_environment(threads: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in UNSET_VARIABLES}
    if is_restricted_to_avx2():
        environment |= AVX2_VARIABLES
    return environment | dict.fromkeys(THREAD_LIMIT_VARIABLES, str(threads))


def _sample_memory(root: psutil.Process, finished: threading.Event, rss_samples: list[int]) -> None:
    """Append the total resident bytes of `root` and its descendants to `rss_samples` until `finished` is set."""
    processes = [root]
    while not finished.wait(SAMPLE_INTERVAL_SECONDS):
        if len(rss_samples) % SAMPLES_PER_SCAN == 1:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = [root, *root.children(recursive=True)]
        total_bytes = 0
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total_bytes += process.memory_info().rss
        rss_samples.append(total_bytes)


def measure_command(command: list[str], directory: Path, threads: int) -> Measurement:
    """Run `command` in `directory` with `threads` BLAS threads, writing the files `stdout` and `stderr` there."""
    finished = threading.Event()
    rss_samples = [0]
    with (directory / "stdout").open("wb") as stdout_file, (directory / "stderr").open("wb") as stderr_file:
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=build_job_environment(threads),
            stdin=subprocess.DEVNULL,
            stdout=stdout_file,
            stderr=stderr_file,
        )
        sampler_thread = threading.Thread(
            target=_sample_memory, args=(psutil.Process(process.pid), finished, rss_samples), daemon=True
        )
        sampler_thread.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    finished.set()
    sampler_thread.join()
    if process.returncode:
        stderr, stdout = ((directory / name).read_text(errors="replace").strip() for name in ("stderr", "stdout"))
        last_lines = " | ".join((stderr or stdout).splitlines()[-3:])
        raise JobFailedError(f"exit {process.returncode}: {last_lines}")
    # ru_maxrss catches spikes between samples, but a child inherits this process's value as its minimum.
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        rss_samples.append(usage.ru_maxrss * MAXRSS_BYTES)
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, max(rss_samples))
