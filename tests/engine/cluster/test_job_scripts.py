"""Job scripts and queue listings, tested without a cluster."""

import os

import pytest

from ooc.engine.cluster.job_scripts import build_job_options
from ooc.engine.cluster.job_supervisor import list_live_jobs
from ooc.errors import InputError
from ooc.options.declare import parse_options
from ooc.options.resources import ClusterOptions, ResourceOptions


def build_directives(tmp_path, kind, directives=()):
    settings = ClusterOptions(kind=kind, threads=4, memory=8 * 2**30, directives=directives)
    return build_job_options(settings, tmp_path, tmp_path, {})["job_extra_directives"][2:]


def test_build_job_options_requests_a_shell_cores_and_memory(tmp_path):
    shell, cores, memory = build_directives(tmp_path, "sge")
    assert (shell, cores) == ("-S /bin/bash", "-pe smp 4")
    prefix, _, address_space = memory.partition(",h_vmem=")
    assert prefix == "-l mem_free=2048M" and 2048 < int(address_space.removesuffix("M")) < 3072
    assert build_directives(tmp_path, "lsf") == ['-R "rusage[mem=8192MB]"']


@pytest.mark.parametrize(
    ("kind", "directives"),
    [("sge", ["-S /bin/sh", "-pe shmem 4", "-l h_rss=2G"]), ("lsf", ['-R "select[mem>9] rusage[tmp=1:mem=2000]"'])],
)
def test_build_job_options_keeps_the_users_requests(tmp_path, kind, directives):
    assert build_directives(tmp_path, kind, directives) == directives


@pytest.mark.parametrize("key", ["queue", "account", "walltime", "interface", "dashboard", "directives"])
@pytest.mark.parametrize("value", ["a\nb", "a\r", "a\n"])
@pytest.mark.parametrize("table_type", [dict, ClusterOptions])
def test_cluster_options_reject_a_line_break(key, value, table_type):
    with pytest.raises(InputError, match=f"cluster.{key} = .*one line"):
        parse_options(ResourceOptions, {"cluster": table_type(**{key: value})})


@pytest.mark.parametrize(
    ("kind", "program", "script", "expected"),
    [
        ("pbs", "qstat", "echo 'Job ID User S'; echo '12.head me Q 0'; echo '13.head me C 0'", {"12"}),
        ("sge", "qstat", "echo '  7 0.5 ooc me qw today'; echo '  8 0.5 ooc me Eqw today'", {"7"}),
        ("lsf", "bjobs", "echo 'No unfinished job found' >&2; exit 255", set()),
        ("slurm", "squeue", "echo 'Unable to contact slurm controller' >&2; exit 1", None),
        ("slurm", "other", "", None),
    ],
)
def test_list_live_jobs_distinguishes_an_empty_queue_from_a_failed_query(
    tmp_path, monkeypatch, kind, program, script, expected
):
    (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert list_live_jobs(ClusterOptions(kind=kind)) == expected


@pytest.mark.parametrize(
    ("kind", "default_request", "user_request"),
    [
        ("slurm", "--gres=gpu:1", "--gpus=h100:1"),
        ("pbs", "-l ngpus=1", "-l select=1:ngpus=1"),
        ("sge", "-l gpu=1", "-l gpus=1"),
        ("lsf", '-gpu "num=1"', '-gpu "gmodel=H100"'),
    ],
)
def test_build_job_options_requests_a_gpu_unless_the_user_does(tmp_path, kind, default_request, user_request):
    def build_gpu_directives(**settings):
        options = build_job_options(ClusterOptions(kind=kind, memory=2**33, **settings), tmp_path, tmp_path, {})
        return [directive for directive in options["job_extra_directives"] if "gpu" in directive]

    assert build_gpu_directives(gpus=1) == [default_request]
    assert build_gpu_directives(gpus=1, directives=[user_request]) == [user_request]
    assert build_gpu_directives(gpus=0) == []
