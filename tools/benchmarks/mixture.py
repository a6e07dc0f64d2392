"""Rows for the mixture: accuracy on coalescent LD, the speed-up from a second worker, and a tall cohort in 4 GB."""

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import MEDIUM, Cohort
from benchmarks.row import GB, BenchmarkRow, Job, build_ooc_job, build_script_job

_CV = "cv {store} --pheno {pheno} --trait mixed --folds 5 --pcs 0 --model mixture"
_MIN_R_DIFFERENCES = {
    f"{trait}{suffix}, r less the prototype's": -0.005
    for trait in ("sparse", "mixed", "dense")
    for suffix in ("", " with annotations")
} | {"dense, r less gblup's": -0.005}


def _build_coalescent_row(name: str, seed: int, chromosome_count: int, estimated_minutes: float) -> BenchmarkRow:
    """The script simulates its own cohort, so the row's cohort is unused and its time is not a result."""
    job = build_script_job(f"coalescent_accuracy.py {{shared}} {seed} {chromosome_count}")
    check = check_printed_figures(minimum=_MIN_R_DIFFERENCES)
    return BenchmarkRow(name, MEDIUM, job, check=check, estimated_minutes=estimated_minutes)


def _build_workers_row(name: str, cohort: Cohort, min_speedup: float | None, estimated_minutes: float) -> BenchmarkRow:
    two_workers, one_worker = (
        Job(job_name, f"{{ooc}} {_CV} --set cluster.workers={worker_count} --out out", worker_count)
        for job_name, worker_count in (("ooc", 2), ("ooc, one worker", 1))
    )
    return BenchmarkRow(name, cohort, two_workers, one_worker, min_speedup, estimated_minutes=estimated_minutes)


def _build_memory_row(name: str, cohort: Cohort, estimated_minutes: float) -> BenchmarkRow:
    job = build_ooc_job(f"{_CV} --memory 4GB", threads=2)
    return BenchmarkRow(name, cohort, job, max_peak_bytes=4 * GB, estimated_minutes=estimated_minutes)


GROUPS = {
    "mixture-full": [
        *(_build_coalescent_row(f"coalescent-{seed}", seed, 20, 15) for seed in (1, 2, 3)),
        _build_workers_row("mixture-workers", Cohort(30_000, 60_000), 1.7, 3),
        _build_memory_row("mixture-4gb", Cohort(500_000, 50_000), 12),
    ],
    "mixture-reduced": [
        _build_coalescent_row("coalescent-reduced", 1, 3, 2),
        _build_workers_row("mixture-workers-reduced", Cohort(20_000, 20_000), None, 1),
        _build_memory_row("mixture-4gb-reduced", Cohort(500_000, 5_000), 2),
    ],
}
