"""Single-step rows. A cohort's samples are the genotyped animals, and the pedigree has twenty times as many."""

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import Cohort
from benchmarks.livestock import ANIMALS_PER_GENOTYPED
from benchmarks.row import GB, BenchmarkRow, build_script_job


def _build_row(name: str, cohort: Cohort, estimated_minutes: float) -> BenchmarkRow:
    minimum = {"animals": ANIMALS_PER_GENOTYPED * cohort.samples, "r, genotyped": 0.6, "r, ungenotyped": 0.5}
    return BenchmarkRow(
        name,
        cohort,
        build_script_job("single_step.py {livestock} {threads}"),
        max_peak_bytes=4 * GB,
        check=check_printed_figures(minimum),
        estimated_minutes=estimated_minutes,
    )


GROUPS = {
    "single-step": [_build_row("single-step-twin", Cohort(5_000, 10_000), 2)],
    "single-step-large": [
        _build_row("single-step-few-variants", Cohort(50_000, 2_000), 15),
        _build_row("single-step-million", Cohort(50_000, 50_000), 30),
    ],
}
