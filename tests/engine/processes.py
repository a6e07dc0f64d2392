"""Subprocesses for tests. Tests wait for conditions, with timeouts that only a hang reaches."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from tests.conftest import skip_or_fail

DEPLOY_DIRECTORY = Path(__file__).resolve().parents[2] / "deploy"
OOC_COMMAND = [sys.executable, "-m", "ooc"]
TIMEOUT_SECONDS = 300


def wait_until(condition, description, timeout=TIMEOUT_SECONDS):
    """Poll `condition` and return its first true value. `description` is a string, or a function that returns one."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"timed out waiting for {description() if callable(description) else description}")
        time.sleep(0.02)
    return value


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class ManagedProcess:
    """A subprocess in a new process group, which is killed on exit from the context."""

    def __init__(self, *command, cwd=None, env=None):
        default_env = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}", "OPENBLAS_NUM_THREADS": "1"}
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | default_env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._output_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores it
        )

    @property
    def output_text(self):
        """The stdout and stderr so far."""
        return os.pread(self._output_file.fileno(), 2**24, 0).decode(errors="replace")

    def has_exited(self):
        return self.popen.poll() is not None

    def wait_for_output(self, text):
        wait_until(lambda: self.has_exited() or text in self.output_text, lambda: f"{text!r} in:\n{self.output_text}")
        assert text in self.output_text, self.output_text

    def signal_group(self, signal_number):
        """Send `signal_number` to the whole process group, as a terminal does."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal_number)

    def list_descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def get_cpu_seconds(self):
        """Return the user CPU time of the process and its live descendants."""
        return sum(process.cpu_times().user for process in [psutil.Process(self.popen.pid), *self.list_descendants()])

    def wait_for_exit(self, status=0, timeout=TIMEOUT_SECONDS):
        """Assert that the process exits with `status`, and return its output."""
        wait_until(self.has_exited, lambda: f"the exit of:\n{self.output_text}", timeout)
        assert self.popen.returncode == status, f"{self.output_text}\nexit status {self.popen.returncode}"
        return self.output_text

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_group(signal.SIGKILL)
        self.popen.wait()
        self._output_file.close()


def run_process(*command, status=0, **options):
    """Run `command`, assert that it exits with `status`, and return its output."""
    with ManagedProcess(*command, **options) as process:
        return process.wait_for_exit(status)


@contextlib.contextmanager
def open_namespace():
    """Create Linux namespaces with the host name localhost, private mounts and only a loopback network.

    Yield the prefix that runs a command in them, and the ID of the process that keeps them alive.
    """
    setup = "hostname localhost && ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && exec sleep 1d"
    if sys.platform != "linux" or os.geteuid():
        skip_or_fail("creating namespaces needs root on Linux")
    with ManagedProcess("unshare", "--net", "--uts", "--mount", "sh", "-c", setup) as process:
        wait_until(lambda: "ready" in process.output_text or process.has_exited(), "a namespace")
        if "ready" not in process.output_text:
            skip_or_fail(f"cannot create a namespace: {process.output_text}")
        yield ["nsenter", "--target", process.popen.pid, "--net", "--uts", "--mount", "--wd=."], process.popen.pid


def assert_same_predictions(actual_directory, expected_directory):
    actual = pd.read_csv(Path(actual_directory, "predictions.tsv"), sep="\t")
    expected = pd.read_csv(Path(expected_directory, "predictions.tsv"), sep="\t")
    assert list(actual.columns) == list(expected.columns)
    assert np.ptp(expected.iloc[:, -1] - expected["baseline"]) > 0.1
    # The files have six significant digits, and sums over workers round differently from sums over threads.
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=2e-5)
