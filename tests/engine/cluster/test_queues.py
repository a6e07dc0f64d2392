"""deploy/slurm on a real Slurm of one node; PBS, SGE and LSF on stub commands that run the job's script."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.engine.processes import (
    DEPLOY_DIRECTORY,
    OOC_COMMAND,
    ManagedProcess,
    assert_same_predictions,
    is_alive,
    open_namespace,
    run_process,
    wait_until,
)

pytestmark = pytest.mark.slow
SLURM_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={0}/munge.sock
StateSaveLocation={0}
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=200000
PartitionName=p Nodes=ALL Default=YES State=UP
"""
SUBMIT_SCRIPT = """\
#!/bin/sh
script=$(mktemp -p "$(dirname "$0")" job-XXXX)
for last; do :; done
cat "${last:-/dev/stdin}" >"$script"
setsid sh "$script" </dev/null >/dev/null 2>&1 &
echo $! | tee -a "$(dirname "$0")/started"
"""
CANCEL_SCRIPT = '#!/bin/sh\nkill -KILL "-$1" 2>/dev/null || true\n'


def build_cluster_flags(kind, worker_count):
    assignments = [f"kind={kind}", f"workers={worker_count}", "memory=4GB"]
    return [argument for assignment in assignments for argument in ("--set", f"cluster.{assignment}")]


@pytest.fixture(scope="module")
def slurm_prefix(program):
    """The prefix that runs a command in the namespace of a running Slurm."""
    with contextlib.ExitStack() as stack:
        prefix, _ = stack.enter_context(open_namespace())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        directory.chmod(0o755)  # required by munge
        (directory / "slurm.conf").write_text(SLURM_CONFIGURATION.format(directory))
        prefix = [*prefix, "env", f"SLURM_CONF={directory}/slurm.conf"]
        run_process(program("mungekey"), "--create", "--keyfile", directory / "key")
        file_flags = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(
            ManagedProcess(*prefix, "munged", "--foreground", f"--socket={directory}/munge.sock", *file_flags)
        )
        wait_until((directory / "munge.sock").exists, "munge")
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(ManagedProcess(*prefix, program(daemon), "-D"))
        wait_until(lambda: "idle" in run_process(*prefix, "sinfo", "--noheader", "--format=%T"), "Slurm")
        yield prefix
        run_process(*prefix, "scancel", "--partition=p")
        wait_until(lambda: not list_job_ids(prefix), "the jobs to end")


def build_qc_command(input_directory, output_directory):
    return [*OOC_COMMAND, "qc", input_directory / "cohort.bed", "--out", output_directory / "qc"]


def list_job_ids(slurm_prefix, *filters):
    return run_process(*slurm_prefix, "squeue", "--noheader", "--format=%i", *filters).split()


def test_sbatch_script_runs_the_study_file(slurm_prefix, input_directory, tmp_path):
    directory = tmp_path / "a study"
    shutil.copytree(input_directory, directory)
    shutil.copytree(DEPLOY_DIRECTORY / "slurm", directory, dirs_exist_ok=True)
    flags = ["--folds", "3", "--set", "cluster.workers=2"]
    with ManagedProcess(
        *slurm_prefix, "sbatch", "--parsable", "run.sbatch", "study.toml", *flags, cwd=directory
    ) as submission:
        log_path = directory / f"ooc-{submission.wait_for_exit().strip()}.log"
    wait_until(lambda: not list_job_ids(slurm_prefix), lambda: log_path.read_text())
    assert "Workers: " in log_path.read_text() and "Wrote " in log_path.read_text(), log_path.read_text()
    assert not list(directory.rglob("*.pem"))

    study = (directory / "study.toml").read_text()
    (directory / "local.toml").write_text(study[: study.index("[cluster]")])
    run_process(*OOC_COMMAND, "run", "local.toml", "--folds", "3", "--threads", "1", "--out", "local", cwd=directory)
    assert_same_predictions(directory / "results", directory / "local")


def test_slurm_cluster_replaces_a_cancelled_worker_and_leaves_no_jobs_after_sigint(
    slurm_prefix, long_cv_command, tmp_path
):
    command = [*long_cv_command, "--model", "mixture,lasso", "--out", tmp_path / "out"]
    with ManagedProcess(*slurm_prefix, *command, *build_cluster_flags("slurm", 1)) as job:
        job.wait_for_output("Converting: ")
        (first_job_id,) = list_job_ids(slurm_prefix)
        run_process(*slurm_prefix, "scancel", first_job_id)
        wait_until(
            lambda: set(list_job_ids(slurm_prefix, "--states=running")) - {first_job_id}, lambda: job.output_text
        )
        job.wait_for_output("PCA: ")
        job.signal_group(signal.SIGINT)
        assert job.wait_for_exit(1, timeout=20).endswith("Stopped.\n")
    assert not list_job_ids(slurm_prefix, "--states=pending,running")
    assert not list(tmp_path.rglob("*.pem"))


def test_slurm_cluster_reports_a_rejected_submission(slurm_prefix, cv_command, tmp_path):
    output = run_process(
        *slurm_prefix,
        *cv_command("prs", tmp_path / "out"),
        *build_cluster_flags("slurm", 1),
        "--set",
        "cluster.queue=absent",
        status=1,
    )
    assert "Cannot start workers with slurm" in output and "absent" in output and "Traceback" not in output, output


def test_job_supervisor_replaces_a_job_cancelled_while_pending(slurm_prefix, input_directory, tmp_path):
    command = [*build_qc_command(input_directory, tmp_path), *build_cluster_flags("slurm", 1)]
    with ManagedProcess(*slurm_prefix, *command, "--set", "cluster.directives=--hold") as driver:
        (first_job_id,) = wait_until(lambda: list_job_ids(slurm_prefix), lambda: driver.output_text)
        run_process(*slurm_prefix, "scancel", first_job_id)
        (second_job_id,) = wait_until(
            lambda: set(list_job_ids(slurm_prefix)) - {first_job_id}, lambda: driver.output_text
        )
        run_process(*slurm_prefix, "scontrol", "release", second_job_id)
        assert f"Job {first_job_id} ended before its worker connected" in driver.wait_for_exit()


def install_queue_commands(directory):
    """Write stub commands for PBS, SGE and LSF into `directory`, and return the environment that finds them."""
    programs = {
        "qsub": SUBMIT_SCRIPT,
        "bsub": SUBMIT_SCRIPT,
        "qdel": CANCEL_SCRIPT,
        "bkill": CANCEL_SCRIPT,
        "lsid": "#!/bin/sh\necho LSF 10.1\n",
    }
    for name, text in programs.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    return {"PATH": f"{directory}:{os.environ['PATH']}"}


@pytest.mark.parametrize(("failure_count", "status"), [(2, 0), (3, 1)])
def test_job_supervisor_tries_three_jobs_for_a_worker(input_directory, tmp_path, failure_count, status):
    attempts_path = tmp_path / "attempts"
    prologue = (
        f"echo >>{attempts_path}; test $(wc -l <{attempts_path}) -gt {failure_count} || ! echo no such module || exit 1"
    )
    command = [*build_qc_command(input_directory, tmp_path), "--set", f"cluster.prologue={prologue}"]
    with open_namespace() as (prefix, _):
        output = run_process(
            *prefix, *command, *build_cluster_flags("pbs", 1), env=install_queue_commands(tmp_path), status=status
        )
    assert len((tmp_path / "started").read_text().split()) == 3
    assert ("ends:\nno such module" if status else "300 of 300 samples pass") in output


@pytest.mark.parametrize(("kind", "directive"), [("pbs", "#PBS -A"), ("sge", "#$ -P"), ("lsf", "#BSUB -P")])
def test_job_scripts_start_workers_on_pbs_sge_and_lsf(input_directory, tmp_path, kind, directive):
    command = [*build_qc_command(input_directory, tmp_path), "--set", "cluster.account=project1"]
    with open_namespace() as (prefix, _):
        output = run_process(*prefix, *command, *build_cluster_flags(kind, 1), env=install_queue_commands(tmp_path))
    assert "Workers: 1" in output and "300 of 300 samples pass" in output
    (script,) = tmp_path.glob("job-*")
    (pid,) = (tmp_path / "started").read_text().split()
    assert any(line.startswith(directive) and "project1" in line for line in script.read_text().splitlines())
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: not is_alive(psutil.Process(int(pid))), "the job to end", 20)
