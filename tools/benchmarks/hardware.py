"""Rows that need a GPU or 16 cores, and their projection from two cores."""

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import Cohort
from benchmarks.measure import Measurement
from benchmarks.row import BenchmarkRow, Figure, Job, build_ooc_job, build_script_job

BIOBANK = Cohort(400_000, 300_000)
SCALING = Cohort(100_000, 50_000)
CORE_COUNT = 16
MIN_SCALING = 11
_CV = "cv {simulated} --pheno {simulated_pheno} --trait mixed --covar sex,age --model"
_SCALING_COMMANDS = {"pca": "pca {simulated}"} | {
    name: f"{_CV} {name}" for name in ("prs", "gblup", "lasso", "mixture")
}


def _build_gpu_row(model: str) -> BenchmarkRow:
    return BenchmarkRow(
        f"gpu-{model}",
        BIOBANK,
        build_ooc_job(f"{_CV} {model} --device gpu", CORE_COUNT),
        build_ooc_job(f"{_CV} {model}", CORE_COUNT, "ooc, CPU"),
        min_speedup=5,
        max_seconds=120,
        estimated_minutes=15,
    )


def _build_scaling_rows(name: str, arguments: str) -> list[BenchmarkRow]:
    threads_job = build_ooc_job(arguments, CORE_COUNT)
    workers_job = Job("ooc", f"{threads_job.command} --set cluster.workers=4 --set cluster.threads=4", CORE_COUNT)
    serial_job = build_ooc_job(arguments, name="ooc, one thread")
    return [
        BenchmarkRow(f"cores-{name}", SCALING, threads_job, serial_job, min_speedup=MIN_SCALING, estimated_minutes=5),
        BenchmarkRow(
            f"cores-{name}-workers",
            SCALING,
            workers_job,
            build_ooc_job(arguments, CORE_COUNT, "ooc, one process"),
            min_speedup=1 / 1.25,
        ),
    ]


def project_scaling(run: Measurement) -> list[Figure]:
    """Return the serial fraction of a `run` on two idle cores, and the speed-up that Amdahl's law then allows.

    One core is idle for as long as the job is serial. Unlike a ratio of two runs, this ignores the host's speed.
    """
    serial_fraction = max(0, 2 * run.seconds - run.cpu_seconds) / run.cpu_seconds
    speedup = 1 / (serial_fraction + (1 - serial_fraction) / CORE_COUNT)
    return [
        Figure("CPU seconds", run.cpu_seconds),
        Figure("serial fraction", serial_fraction),
        Figure(f"projected speed-up on {CORE_COUNT} cores", speedup, MIN_SCALING),
    ]


GROUPS = {
    "gpu": [
        BenchmarkRow(
            "gpu-products",
            BIOBANK,
            build_script_job("gpu_products.py {simulated}", CORE_COUNT),
            check=check_printed_figures(minimum={f"{name}, 10^12 calls/s": 2 for name in ("Z'V", "ZW")}),
        ),
        *map(_build_gpu_row, ["gblup", "mixture"]),
    ],
    "cores": [row for name, arguments in _SCALING_COMMANDS.items() for row in _build_scaling_rows(name, arguments)],
    "serial": [
        BenchmarkRow(f"serial-{name}", SCALING, build_ooc_job(arguments, 2), check_timing=project_scaling)
        for name, arguments in _SCALING_COMMANDS.items()
    ],
}
