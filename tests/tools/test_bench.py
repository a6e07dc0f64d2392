"""The benchmark harness. A biased measurement or a skipped check would otherwise go unnoticed."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import accuracy, machine, report
from benchmarks.cohorts import Cohort
from benchmarks.hardware import project_scaling
from benchmarks.measure import AVX2_VARIABLES, Measurement, measure_command
from benchmarks.row import BenchmarkRow, Job, JobOutputs
from benchmarks.rows import GROUPS
from benchmarks.runner import BenchmarkRunner
from ooc.kernels.jit import get_cache_directory

ROWS = {row.name: row for rows in GROUPS.values() for row in rows}
TINY = Cohort(300, 440)
NO_OP_JOB = Job("nothing", "{python} -c pass")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cohorts")


@pytest.fixture
def runner(data_directory, tmp_path):
    return BenchmarkRunner(data_directory, tmp_path, include_peers=True, warm_up=False, repeat_seconds=0)


def test_groups_and_their_rows_have_distinct_names():
    names = [row.name for rows in GROUPS.values() for row in rows] + [*GROUPS, "all"]
    assert len(names) == len(set(names))


def test_project_scaling_recovers_the_serial_part_of_a_job_on_two_cores():
    figures = project_scaling(Measurement(seconds=4 + 96 / 2, cpu_seconds=100, peak_bytes=0))
    assert [figure.value for figure in figures] == pytest.approx([100, 0.04, 100 / (4 + 96 / 16)])


@pytest.mark.slow
@pytest.mark.skipif(not machine.has_avx2(), reason="The processor lacks AVX2.")
def test_measure_command_restricts_numba_numpy_and_blas_to_avx2(tmp_path, monkeypatch):
    code = (
        "import json, threadpoolctl\n"
        "from numpy.lib.introspect import opt_func_info\n"
        "from ooc.kernels.jit import get_cache_directory\n"
        "from ooc.kernels.simd.targets import is_compiled_with\n"
        "targets = {loop['current'] for function in opt_func_info().values() for loop in function.values()}\n"
        "features = [name for name in ('avx2', 'fma', 'bmi2', 'avx512f', 'avx512vnni') if is_compiled_with(name)]\n"
        "blas = threadpoolctl.threadpool_info()[0]['architecture']\n"
        "print(json.dumps([features, blas, ' '.join(targets), get_cache_directory()]))"
    )
    for name, value in AVX2_VARIABLES.items():
        monkeypatch.setenv(name, value)
    measure_command([sys.executable, "-c", code], tmp_path, threads=1)
    features, blas, numpy_targets, cache_directory = json.loads((tmp_path / "stdout").read_text())
    assert features == ["avx2", "fma", "bmi2"]
    assert blas == "Haswell"
    assert "AVX512" not in numpy_targets and "X86_V4" not in numpy_targets
    assert Path(cache_directory).name != Path(get_cache_directory()).name
    assert "restricted to AVX2" in machine.describe_machine()["processor"]


def test_measure_command_sums_peak_memory_over_processes(tmp_path):
    child = "import time; held = b'x' * 100_000_000; time.sleep(2)"
    parent = (
        "import subprocess, sys\n"
        f"for child in [subprocess.Popen([sys.executable, '-c', {child!r}]) for _ in range(3)]: child.wait()"
    )
    assert 300e6 < measure_command([sys.executable, "-c", parent], tmp_path, threads=1).peak_bytes < 400e6


def test_measure_command_sets_thread_limits_and_unsets_blas_core_type(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    measure_command(["env"], tmp_path, threads=2)
    environment = (tmp_path / "stdout").read_text()
    assert "OPENBLAS_NUM_THREADS=2" in environment
    assert "OPENBLAS_CORETYPE=" not in environment


def test_run_row_skips_a_missing_peer_unless_peers_are_excluded(runner):
    row = BenchmarkRow("row", TINY, NO_OP_JOB, Job("peer", "no-such-peer", program="no-such-peer"), min_speedup=2)
    assert "no-such-peer is not on PATH" in report.format_results([runner.run_row(row)])
    result = replace(runner, include_peers=False).run_row(row)
    assert result.ooc_runs and not result.skip_reason
    assert [figure.name for figure in result.figures] == ["peak GB"]


def test_run_row_reports_a_failed_job_without_timings(runner):
    result = runner.run_row(BenchmarkRow("row", TINY, Job("ooc", "{python} -c 'raise SystemExit(\"no disk\")'")))
    assert "exit 1: no disk" in result.error
    assert not result.ooc_runs
    assert "FAILED" in report.format_results([result])


def test_reports_show_a_missed_threshold(runner):
    result = runner.run_row(BenchmarkRow("row", TINY, NO_OP_JOB, NO_OP_JOB, min_speedup=1e9, max_peak_bytes=1e12))
    assert "MISSED" in report.format_results([result])
    figures = json.loads(report.format_json([result], {}))["rows"][0]["figures"]
    assert {figure["name"]: figure["met"] for figure in figures} == {"speed-up": False, "peak GB": True}


@pytest.mark.parametrize("name", ["pca", "gwas", "gwas-logistic", "grm", "kinship", "score-1", "score-100"])
def test_accuracy_checks_pass_for_plink2_against_itself(name, runner, shared, program):
    program("plink2")
    row = ROWS[name]
    result = runner.run_row(replace(row, cohort=TINY, job=row.peer, min_speedup=None, max_peak_bytes=None))
    assert result.error is None
    assert {figure.is_met for figure in result.figures} == {None, True}


def test_compare_captured_variance_fails_for_random_directions(runner, data_directory, tmp_path, shared, program):
    program("plink2")
    runner.run_row(replace(ROWS["pca"], cohort=TINY, job=NO_OP_JOB, check=None))
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(TINY.samples, 10))).add_prefix("PC")
    noise.to_csv(tmp_path / "ooc/out.eigenvec", sep="\t", index=False)
    [figure] = accuracy.compare_captured_variance(
        JobOutputs(data_directory / str(TINY), tmp_path / "ooc", tmp_path / "peer")
    )
    assert figure.is_met is False


@pytest.mark.slow
def test_bench_command_runs_the_core_rows(data_directory, tmp_path, shared, program):
    program("plink2")
    bench = Path(__file__).parents[2] / "tools/bench"
    options = ["--small", "--data", data_directory, "--json", tmp_path / "rows.json"]
    subprocess.run([sys.executable, bench, "core", *options], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["name"] for row in rows if row["runs"] and row["peer_runs"]] == [
        "prs",
        "prs-pruned",
        "pca",
        "gwas",
    ]
