"""Rows that time single passes, and how they scale with the cohort size and the worker count."""

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import LARGE, STANDARD, Cohort
from benchmarks.row import GB, BenchmarkRow, Check, build_ooc_job, build_script_job


def _build_pass_row(name: str, cohort: Cohort, check: Check, estimated_minutes: float) -> BenchmarkRow:
    return BenchmarkRow(
        name, cohort, build_script_job(f"passes.py {name} {{store}}"), check=check, estimated_minutes=estimated_minutes
    )


ROWS = [
    _build_pass_row("products", STANDARD, check_printed_figures(), 0.5),
    _build_pass_row(
        "tenfold", LARGE, check_printed_figures(maximum={"cost of 10x samples": 12, "cost of 10x variants": 12}), 0.5
    ),
    _build_pass_row("streaming", LARGE, check_printed_figures(maximum={"streamed over resident": 1.3}), 0.5),
    _build_pass_row(
        "workers",
        LARGE,
        check_printed_figures(minimum={"speed-up of two workers": 1.7}, maximum={"two workers over two threads": 1.15}),
        1,
    ),
    _build_pass_row("traffic", LARGE, check_printed_figures(), 1.5),
    BenchmarkRow(
        "chen-million",
        Cohort(1_000_000, 100_000),
        build_ooc_job("run {scripts}/chen_row.toml --set ancestry_simulation.sizes={samples}"),
        max_seconds=300,
        max_peak_bytes=2 * GB,
        estimated_minutes=2,
    ),
]
