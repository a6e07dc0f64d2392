"""The engine's use of threads, memory and disk space."""

import os
import re
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import ooc
from benchmarks.measure import measure_command
from ooc.backends.block_cache import BlockCache
from ooc.engine.memory.budget import MemoryBudget, Workload, resolve_memory_limit
from ooc.engine.memory.limits import get_cpu_count, get_system_memory_limit
from ooc.engine.session import open_session
from ooc.engine.tasks import open_thread_group
from ooc.kernels.simd.barrier import wait_at_barrier
from ooc.options.resources import ResourceOptions
from tests.engine.processes import OOC_COMMAND, open_namespace, run_process

GB = 10**9


def _record_execution(item):
    """Return the thread ID and the time."""
    time.sleep(0.001)
    return threading.get_ident(), time.monotonic()


def test_thread_engine_runs_items_in_ascending_order_on_each_thread():
    with open_session(ResourceOptions(threads=3)) as engine:
        executions = pd.DataFrame(engine.map(_record_execution, range(120)), columns=["thread", "time"])
    assert 1 < executions["thread"].nunique() <= 3
    assert executions.groupby("thread")["time"].is_monotonic_increasing.all()


def _sum_in_thread_group(values):
    def sum_slice(thread_index, sample_slice, partial_sums):
        partial_sums[thread_index] = values[sample_slice].sum()
        wait_at_barrier(thread_group.barrier, thread_index)
        return partial_sums.sum()

    with open_thread_group(len(values), min_samples_per_thread=64) as thread_group:
        return thread_group.run_on_threads(sum_slice, np.zeros(len(thread_group)))


def test_thread_group_of_a_single_task_gets_the_idle_threads():
    with open_session(ResourceOptions(threads=3)) as engine:
        assert engine.map(_sum_in_thread_group, [np.arange(1000)]) == [[499_500] * 3]
        assert engine.map(_sum_in_thread_group, [np.arange(1000)] * 3) == [[499_500]] * 3


def test_block_cache_retains_the_blocks_that_fit():
    cache = BlockCache()
    loaded_indices = []
    cache.max_bytes = 3 * 80
    for _ in range(5):
        loaded_indices.clear()
        for index in range(5):
            cache.get_or_load("owner", index, lambda index=index: loaded_indices.append(index) or np.zeros(10), 5 * 80)
    assert loaded_indices == [3, 4]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": GB}),
        ("3:cpu:/x\n4:memory:/job", {"memory/job/memory.limit_in_bytes": GB, "memory/memory.limit_in_bytes": 2**63}),
    ],
)
def test_get_system_memory_limit_reads_the_jobs_cgroup(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_system_memory_limit(tmp_path) == GB


@pytest.mark.parametrize(
    "variables", [{"MEM_PER_NODE": "800", "CPUS_PER_TASK": "1"}, {"MEM_PER_CPU": "800", "CPUS_ON_NODE": "1"}]
)
def test_resolve_memory_limit_follows_slurm(monkeypatch, caplog, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert get_cpu_count() == 1 and 500e6 <= resolve_memory_limit(None) < 800 * 2**20
    assert resolve_memory_limit(8 * GB) < 800 * 2**20 and "lowered" in caplog.text


@pytest.mark.parametrize("name", ["NSLOTS", "NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC"])
@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("99", 16), ("", 16), ("0", 16), ("all", 16)])
def test_get_cpu_count_follows_the_batch_system(monkeypatch, name, value, expected):
    monkeypatch.setattr("ooc.engine.memory.limits.CPU_COUNT", 16)
    monkeypatch.setattr(os, "environ", {name: value})
    assert get_cpu_count() == expected


@pytest.mark.slow
def test_resolve_memory_limit_can_be_allocated_under_ulimit(input_directory, tmp_path):
    script = (
        "import numpy, ooc, psutil; from ooc.engine.memory.budget import resolve_memory_limit; "
        f"ooc.qc({str(input_directory / 'cohort.bed')!r}, threads=1, cache={str(tmp_path)!r}); "
        "print(numpy.empty(resolve_memory_limit(None) - psutil.Process().memory_info().rss, 'u1').nbytes)"
    )
    output = run_process(
        "sh", "-c", 'ulimit -v 3000000 && exec "$@"', "sh", sys.executable, "-c", script, env={"NSLOTS": "1"}
    )
    assert int(output.split()[-1]) > 0.5 * GB


def test_resolve_memory_limit_ignores_small_changes_in_free_memory(monkeypatch):
    def resolve_default(available_gb):
        system_memory = types.SimpleNamespace(total=64 * GB, available=available_gb * GB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: system_memory)
        return resolve_memory_limit(None)

    monkeypatch.setattr("ooc.engine.memory.budget.get_system_memory_limit", lambda: 64 * GB)
    assert resolve_default(63) == resolve_default(58) > resolve_default(50) == resolve_default(41)
    assert all(0.55 * free_gb * GB < resolve_default(free_gb) <= 0.8 * free_gb * GB for free_gb in range(1, 65))


def test_plan_workload_reduces_threads_before_rejecting_a_job():
    workload = Workload(500_000, 650_000, 32_000_000, 16 * 500_000)
    assert MemoryBudget(64 * GB, 64).plan_workload(workload).thread_count == 64
    assert 1 < MemoryBudget(4 * GB, 64).plan_workload(workload).thread_count < 64


def test_split_into_batches_requires_one_item_to_fit_beside_the_block_cache():
    budget = MemoryBudget(2 * GB, 1)
    available_bytes = budget.total_bytes - budget.reserved_bytes - budget.block_cache_bytes
    assert len(budget.split_into_batches(3, 0.99 * available_bytes)) == 3
    with pytest.raises(ooc.InputError, match="the smallest batch"):
        budget.split_into_batches(3, 1.01 * available_bytes)


def test_memory_error_precedes_conversion_and_names_a_sufficient_budget(tmp_path):
    copies = np.random.default_rng(0).integers(3, size=(4, 200_000)).astype(float)
    genotypes = ooc.open(copies, cache=tmp_path / "cache")
    options = {"pcs": 1, "prune": False, "threads": 1}
    with pytest.raises(ooc.InputError, match=r"500MB is too small: a job on 200,000 samples") as error:
        ooc.pca(genotypes, memory="500MB", **options)
    assert not (tmp_path / "cache").exists()
    required_memory = re.search(r"needs (\S+)\. Raise memory=", str(error.value))[1]
    assert len(ooc.pca(genotypes, memory=required_memory, **options).scores) == 200_000


@pytest.mark.slow
def test_peak_memory_stays_within_a_small_budget(tmp_path):
    run_process(*OOC_COMMAND, "simulate", "--samples", "60000", "--variants", "6000", "--out", tmp_path / "c")
    command = [*OOC_COMMAND, "cv", "c.bed", "--pheno", "c.pheno.tsv", "--trait", "mixed,dense,sparse", "--model", "prs"]
    command += ["--threads", "2"]
    run_process(*command, "--out", "unlimited", cwd=tmp_path)  # also compiles the kernels
    assert measure_command([*command, "--out", "limited", "--memory", "650MB"], tmp_path, 2).peak_bytes < 1.1 * 650e6
    expected = pd.read_csv(tmp_path / "unlimited/metrics.tsv", sep="\t")["r"]
    actual = pd.read_csv(tmp_path / "limited/metrics.tsv", sep="\t")["r"]
    np.testing.assert_allclose(actual, expected, atol=2e-3)  # PCA restarts when its memory is full


@pytest.fixture
def small_disk(tmp_path):
    """A 2 MB file system in a mount namespace: the command prefix, its path inside, and its path from the test."""
    disk = tmp_path / "disk"
    disk.mkdir()
    with open_namespace() as (prefix, pid):
        run_process(*prefix, "mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk)
        yield prefix, disk, Path(f"/proc/{pid}/root{disk}")


@pytest.mark.slow
def test_disk_full_error_names_the_disk_and_preserves_earlier_results(input_directory, small_disk, tmp_path):
    prefix, disk, external_path = small_disk
    bed = input_directory / "cohort.bed"
    qc_command = [*prefix, *OOC_COMMAND, "qc", bed, "--cache", tmp_path / "cache", "--out", disk / "qc"]
    convert_command = [*prefix, *OOC_COMMAND, "convert", bed, "--out", disk / "store"]
    run_process(*qc_command)
    run_process(*convert_command)

    def read_results():
        return {
            path: path.read_bytes() for path in external_path.rglob("*") if path.is_file() and ".ooc/" not in str(path)
        }

    disk_status = os.statvfs(external_path)
    (external_path / "filler").write_bytes(bytes(disk_status.f_bavail * disk_status.f_frsize - 100_000))
    expected = read_results()
    output = run_process(*qc_command, "--maf", "0.3", status=1)
    assert f"The disk that holds {disk} is full" in output and "Traceback" not in output
    assert re.search(r"has 0MB free, and the converted genotypes needs? \d+MB", run_process(*convert_command, status=2))
    assert read_results() == expected
