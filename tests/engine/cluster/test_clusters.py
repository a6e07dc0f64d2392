"""Jobs on worker processes of this machine: the results are unchanged when workers join, leave or fail."""

import contextlib
import logging
import os
import signal
import threading
import time
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, Security, WorkerPlugin

import ooc
from ooc.engine.base import get_blas_controller
from ooc.engine.cluster.worker import _ThreadLimiter
from ooc.engine.events import register_progress_callback
from ooc.engine.memory import allocator
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import open_session
from ooc.options.resources import ClusterOptions, ResourceOptions
from tests.engine.jobs import assert_same_results, copy_inputs, run_all_commands
from tests.engine.processes import (
    TIMEOUT_SECONDS,
    ManagedProcess,
    assert_same_predictions,
    is_alive,
    run_process,
    wait_until,
)

pytestmark = pytest.mark.slow
LOCAL_CLUSTER_FLAGS = ["--set", "cluster.workers=2"]


@contextlib.contextmanager
def open_user_client(worker_count, thread_count=1, **options):
    """Start a local cluster as a user would, and yield its client, which becomes the default."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        # Dask stops restarting a worker that is down again when this timeout expires after an earlier failure.
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}, "distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=worker_count, threads_per_worker=thread_count, memory_limit="4GB", **loopback, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


class KillWorkerPlugin(WorkerPlugin):
    """Kills the worker that deletes `trigger_path`, after it computes a task and before it sends the result."""

    def __init__(self, trigger_path):
        self.trigger_path = trigger_path

    def transition(self, key, start, finish, **_):
        if start == "executing" and key.startswith("run_task-"):
            with contextlib.suppress(FileNotFoundError):
                self.trigger_path.unlink()
                os.kill(os.getpid(), signal.SIGKILL)


def test_cluster_engine_matches_the_thread_engine_on_all_commands(input_directory, expected_results, tmp_path):
    with open_user_client(2, thread_count=2) as client:
        assert_same_results(run_all_commands(copy_inputs(input_directory, tmp_path)), expected_results)
        assert min(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 50


def test_worker_settings_are_restored_on_a_users_cluster():
    def get_settings(_=None):
        return {library["num_threads"] for library in get_blas_controller().info()}, logging.getLogger("ooc").level

    with open_user_client(1, thread_count=2) as client:
        client.run(lambda: get_blas_controller().limit(limits=2) and None)
        with open_session(ResourceOptions()) as engine:
            assert engine.map(get_settings, range(4)) == [({1}, logging.INFO)] * 4
        assert list(client.run(get_settings).values()) == [({2}, logging.NOTSET)]
        assert list(client.run(lambda: allocator.tune_allocator.cache_info().misses).values()) == [0]
    with open_session(ResourceOptions(cluster=ClusterOptions(workers=1))) as engine:
        assert engine.map(lambda _: allocator.tune_allocator.cache_info().misses, [0]) == [1]


def test_cluster_engine_survives_a_killed_worker_in_every_stage(input_directory, expected_results, tmp_path):
    trigger_path = tmp_path / "trigger"
    interrupted_stages = set()

    def schedule_kill(progress):
        # By its third pass, PCA has blocks and arguments cached on the workers.
        if progress.stage not in interrupted_stages and progress.pass_number == (3 if progress.stage == "PCA" else 1):
            assert not trigger_path.exists()
            interrupted_stages.add(progress.stage)
            trigger_path.touch()

    with open_user_client(2) as client, register_progress_callback(schedule_kill):
        client.register_plugin(KillWorkerPlugin(trigger_path))
        actual = run_all_commands(copy_inputs(input_directory, tmp_path), worker_wait=TIMEOUT_SECONDS)
    assert not trigger_path.exists()
    assert {"Converting", "Quality control", "LD pruning", "PCA", "GWAS"} < interrupted_stages
    assert len(interrupted_stages) >= 20
    assert_same_results(actual, expected_results)


def _record_execution(item):
    """Return the process ID, the thread ID and the time."""
    time.sleep(0.005)
    return os.getpid(), threading.get_ident(), time.monotonic()


def _record_time_interval(item):
    start = time.monotonic()
    time.sleep(0.05)
    return start, time.monotonic()


def test_cluster_engine_follows_workers_that_join_and_leave(tmp_path):
    scheduler_path = tmp_path / "scheduler.json"
    with open_user_client(1) as client:
        client.write_scheduler_file(scheduler_path)
        with open_session(ResourceOptions(scheduler=str(scheduler_path))) as engine:
            for worker_count in (1, 2, 1):
                client.cluster.scale(worker_count)
                wait_until(lambda count=worker_count: len(client.nthreads()) == count, "the workers")
                assert len({pid for pid, _, _ in engine.map(_record_execution, range(40))}) == worker_count


def _sleep_until_two_workers(item, directory, _):
    (directory / str(os.getpid())).touch()
    if len(list(directory.iterdir())) < 2:
        time.sleep(0.5)
    return os.getpid()


def test_cluster_engine_rebalances_a_long_pass_when_a_worker_joins(tmp_path):
    with (
        open_user_client(1) as client,
        open_session() as engine,
        register_progress_callback(lambda progress: progress.completed and client.cluster.scale(2)),
    ):
        assert len(set(engine.map(_sleep_until_two_workers, range(64), tmp_path, np.zeros(10**6)))) == 2


def test_cluster_engine_finishes_a_pass_after_losing_all_workers(tmp_path):
    with open_user_client(1) as client, open_session(ResourceOptions(worker_wait=TIMEOUT_SECONDS)) as engine:
        client.register_plugin(KillWorkerPlugin(tmp_path / "trigger"))
        (tmp_path / "trigger").touch()
        assert engine.map(abs, range(-40, 0)) == list(range(40, 0, -1))
        assert not (tmp_path / "trigger").exists()


def test_cluster_engine_fails_only_if_a_task_repeatedly_kills_workers(tmp_path):
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),  # the first failure raises KilledWorker
        open_user_client(1) as client,
        open_session(ResourceOptions(worker_wait=TIMEOUT_SECONDS)) as engine,
    ):
        client.register_plugin(KillWorkerPlugin(tmp_path / "trigger"))
        (tmp_path / "trigger").touch()
        assert engine.map(abs, [-1, -2]) == [1, 2]
        with pytest.raises(ooc.OocError, match="killed every worker that ran it"):
            engine.map(os._exit, [1])


def test_cluster_engine_enforces_item_order_thread_limit_and_version(monkeypatch):
    with open_user_client(1, thread_count=3), open_session() as engine:
        executions = pd.DataFrame(engine.map(_record_execution, range(200)), columns=["process", "thread", "time"])
        assert executions["thread"].nunique() > 1
        assert executions.groupby("thread")["time"].is_monotonic_increasing.all()

        engine.budget = MemoryBudget(engine.budget.total_bytes, thread_count=1)
        intervals = np.array(sorted(engine.map(_record_time_interval, range(8))))
        assert (intervals[1:, 0] >= intervals[:-1, 1]).all()

        monkeypatch.setattr("ooc.engine.cluster.engine.__version__", "0.0.1")
        with pytest.raises(ooc.OocError, match=r"has ooc .*, not 0\.0\.1"):
            engine.map(_record_execution, [0])


def test_thread_limiter_blocks_until_enough_threads_are_free():
    limiter = _ThreadLimiter(2)
    entered = threading.Event()

    def acquire_both_threads():
        with limiter.acquire_threads(2):
            entered.set()

    with limiter.acquire_threads(1):
        threading.Thread(target=acquire_both_threads).start()
        assert not entered.wait(0.2)
    assert entered.wait(TIMEOUT_SECONDS)


def test_local_cluster_rejects_other_clients():
    with open_session(ResourceOptions(cluster=ClusterOptions(workers=1))) as engine:
        assert engine.map(abs, [-1, -2]) == [1, 2]
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [
            connection for process in filter(is_alive, processes) for connection in process.net_connections()
        ]
        listening_hosts = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
        assert listening_hosts == {"127.0.0.1"}
        address = engine.client.scheduler.address
        assert all(url.startswith("tls://127.0.0.1:") for url in [address, *engine.client.nthreads()])
        other_security = Security.temporary()
        untrusted_security = Security(
            tls_ca_file=engine.client.security.tls_ca_file,
            tls_client_cert=other_security.tls_client_cert,
            tls_client_key=other_security.tls_client_key,
        )
        for url, security in [(address, untrusted_security), (address.replace("tls", "tcp"), None)]:
            with pytest.raises(OSError):
                Client(url, security=security, timeout=2, set_as_default=False)


def test_local_cluster_matches_the_thread_engine(cv_command, expected_cv_output, tmp_path):
    output = run_process(*cv_command("prs", tmp_path / "out"), *LOCAL_CLUSTER_FLAGS)
    assert "Workers: 2, threads: 2" in output and "Traceback" not in output
    assert_same_predictions(tmp_path / "out", expected_cv_output("prs"))


@pytest.mark.parametrize(
    ("flags", "signal_number", "status"),
    [
        (["--threads", "2"], signal.SIGINT, 1),
        (LOCAL_CLUSTER_FLAGS, signal.SIGINT, 1),
        (LOCAL_CLUSTER_FLAGS, signal.SIGTERM, 1),
        (LOCAL_CLUSTER_FLAGS, signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_signal_stops_the_job_within_seconds_and_leaves_no_workers(
    expected_cv_output, long_cv_command, tmp_path, flags, signal_number, status
):
    expected_cv_output("prs,gblup,lasso,mixture")  # compiles the kernels, which cannot be interrupted
    command = [*long_cv_command, "--model", "mixture,lasso", "--out", tmp_path / "out"]
    with ManagedProcess(*command, *flags) as job:
        job.wait_for_output("PCA: ")
        start_cpu_seconds = job.get_cpu_seconds()
        wait_until(lambda: job.get_cpu_seconds() > start_cpu_seconds + 1, "the job to compute after the PCA")
        workers = job.list_descendants()
        assert bool(workers) == (flags == LOCAL_CLUSTER_FLAGS)
        if signal_number == signal.SIGINT:
            job.signal_group(signal_number)
        else:
            job.popen.send_signal(signal_number)
        output = job.wait_for_exit(status, timeout=20)
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to end", 20)
    assert signal_number == signal.SIGKILL or (output.endswith("Stopped.\n") and "Traceback" not in output), output
    assert not list(Path(tmp_path, "out").glob("*.*sv"))
