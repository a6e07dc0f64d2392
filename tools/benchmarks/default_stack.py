"""Rows that compare the default stack with the reference accuracies of the shared breeding data."""

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import Cohort
from benchmarks.row import BenchmarkRow, build_script_job

UNUSED_COHORT = Cohort(300, 2_000)
SCRIPT = "breeding_accuracy.py {shared}/data/breeding"
CHECK = check_printed_figures({"mean difference": -0.003, "lowest difference": -0.02})

GROUPS = {
    "default-stack": [
        BenchmarkRow("breeding-stack-pine", UNUSED_COHORT, build_script_job(f"{SCRIPT} pine"), check=CHECK),
        BenchmarkRow("breeding-stack", UNUSED_COHORT, build_script_job(SCRIPT), check=CHECK, estimated_minutes=8),
    ]
}
