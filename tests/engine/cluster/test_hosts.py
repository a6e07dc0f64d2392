"""deploy/hosts, with a network namespace for each machine."""

import contextlib
import shutil
import signal

import pytest

from tests.engine.processes import (
    DEPLOY_DIRECTORY,
    OOC_COMMAND,
    ManagedProcess,
    assert_same_predictions,
    open_namespace,
    run_process,
    wait_until,
)

pytestmark = pytest.mark.slow
HOSTS = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]  # the scheduler's, then the workers'
SCHEDULER = f"tls://{HOSTS[0]}:8786"
CONNECT_TIMEOUT_VARIABLE = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"
# So that an unresponsive worker is removed within seconds.
SHORT_TIMEOUTS = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s", CONNECT_TIMEOUT_VARIABLE: "10s"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, program):
    """The prefix that runs a command on each host, and the directory of the certificate."""
    program("ip")
    program("openssl")
    tls_directory = tmp_path_factory.mktemp("hosts") / "tls"
    run_process(DEPLOY_DIRECTORY / "hosts/certificate.sh", tls_directory)
    with contextlib.ExitStack() as stack:
        (scheduler_prefix, _), *worker_namespaces = (stack.enter_context(open_namespace()) for _ in HOSTS)
        run_process(
            *scheduler_prefix, "sh", "-ec", f"ip link add name lan up type bridge; ip addr add {HOSTS[0]}/24 dev lan"
        )
        command = [DEPLOY_DIRECTORY / "hosts/scheduler.sh", tls_directory, HOSTS[0]]
        scheduler = stack.enter_context(ManagedProcess(*scheduler_prefix, *command, env=SHORT_TIMEOUTS))
        scheduler.wait_for_output("Scheduler at")
        for host, (prefix, pid) in zip(HOSTS[1:], worker_namespaces, strict=True):
            run_process(
                *scheduler_prefix,
                *f"ip link add name to{pid} up master lan type veth peer name eth0 netns {pid}".split(),
            )
            run_process(*prefix, "sh", "-ec", f"ip addr add {host}/24 dev eth0; ip link set eth0 up")
            command = [DEPLOY_DIRECTORY / "hosts/worker.sh", tls_directory, host, SCHEDULER, 1, "4GB"]
            stack.enter_context(ManagedProcess(*prefix, *command, env=SHORT_TIMEOUTS))
        wait_until(
            lambda: scheduler.output_text.count("Starting worker compute stream") == 2, lambda: scheduler.output_text
        )
        yield [scheduler_prefix, *(prefix for prefix, _ in worker_namespaces)], tls_directory


def test_host_scripts_expose_only_tls_ports(cluster):
    prefixes, tls_directory = cluster
    assert (tls_directory / "key.pem").stat().st_mode & 0o077 == 0
    for prefix, host, port_count in zip(prefixes, HOSTS, [1, 2, 2], strict=True):  # a worker and its nanny
        listening_hosts = [
            line.split()[3].rpartition(":")[0] for line in run_process(*prefix, "ss", "-Hltn").splitlines()
        ]
        assert set(listening_hosts) == {host, "127.0.0.1"} and listening_hosts.count(host) == port_count


def test_scheduler_rejects_a_client_without_the_certificate(cluster, input_directory, tmp_path):
    (scheduler_prefix, *_), tls_directory = cluster
    run_process(DEPLOY_DIRECTORY / "hosts/certificate.sh", tmp_path / "other")
    # The client trusts the scheduler, which does not trust the client.
    shutil.copy(tls_directory / "cert.pem", tmp_path / "other/ca.pem")
    command = [*scheduler_prefix, *OOC_COMMAND, "qc", input_directory / "cohort.bed", "--out", tmp_path / "qc"]
    env = {CONNECT_TIMEOUT_VARIABLE: "3s"}
    assert "--tls" in run_process(*command, "--scheduler", SCHEDULER, status=2)
    for arguments in [[SCHEDULER, "--tls", tmp_path / "other"], [SCHEDULER.replace("tls", "tcp")]]:
        assert "refuses this client" in run_process(*command, "--scheduler", *arguments, status=2, env=env)


@pytest.mark.parametrize("disconnect_worker", [False, True])
def test_cv_on_separate_hosts_matches_the_thread_engine(
    cluster, cv_command, expected_cv_output, tmp_path, disconnect_worker
):
    (scheduler_prefix, _, worker_prefix), tls_directory = cluster
    with ManagedProcess(
        *scheduler_prefix, *cv_command("prs", tmp_path / "out"), "--scheduler", SCHEDULER, "--tls", tls_directory
    ) as job:
        job.wait_for_output("Converting: ")
        if disconnect_worker:
            job.signal_group(signal.SIGSTOP)  # so that the job cannot end first
            run_process(*worker_prefix, "ip", "link", "set", "eth0", "down")
            job.signal_group(signal.SIGCONT)
        output = job.wait_for_exit()
    assert "Workers: 2" in output and ("1 left or failed" in output) == disconnect_worker, output
    assert_same_predictions(tmp_path / "out", expected_cv_output("prs"))
