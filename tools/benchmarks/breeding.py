"""Rows that compare ten folds of `rkhs` and `multitrait` with BGLR, on the public wheat data of 776 lines."""

from benchmarks.accuracy import read_printed_figures
from benchmarks.cohorts import Cohort, read_table
from benchmarks.row import BenchmarkRow, Figure, Job, JobOutputs, build_ooc_job

WHEAT = "{shared}/data/breeding/wheat_htp/wheat_htp"
WHEAT_COHORT = Cohort(776, 3_438)  # labels the rows; no cohort is generated
ENVIRONMENTS = ",".join(f"yield_E{index}" for index in range(1, 5))
# BGLR's default chain lengths, the shortest that its users would run.
RKHS_ITERATIONS = 1500
MULTITRAIT_ITERATIONS = 1000
MAX_R_DEFICIT = 0.005


def compare_mean_r(outputs: JobOutputs) -> list[Figure]:
    """Check that ooc's mean r over the traits is at least BGLR's, minus `MAX_R_DEFICIT`."""
    r = read_table(outputs.ooc_directory / "out/metrics.tsv").set_index("trait")["r"]
    if not outputs.peer_directory:
        return [Figure("mean r", r.mean())]
    peer_r = read_printed_figures(outputs.peer_directory)
    peer_mean = sum(peer_r[trait] for trait in r.index) / len(r)
    return [Figure("mean r", r.mean(), peer_mean - MAX_R_DEFICIT), Figure("mean r, BGLR", peer_mean)]


def _build_row(name: str, model_options: str, peer_model: str, traits: str, estimated_minutes: float) -> BenchmarkRow:
    inputs = f"{WHEAT}.bed --pheno {WHEAT}.pheno.tsv --folds {WHEAT}.folds.tsv --trait {traits}"
    iteration_count = RKHS_ITERATIONS if peer_model == "rkhs" else MULTITRAIT_ITERATIONS
    peer_command = f"Rscript {{scripts}}/bglr_cv.R {peer_model} {WHEAT} {traits} {iteration_count}"
    return BenchmarkRow(
        name,
        WHEAT_COHORT,
        build_ooc_job(f"cv {inputs} --pcs 0 --geno 1 --mind 1 {model_options}"),
        Job(f"BGLR, {iteration_count:,} iterations", peer_command, program="Rscript"),
        min_speedup=20,
        check=compare_mean_r,
        estimated_minutes=estimated_minutes,
    )


GROUPS = {
    "bglr": [
        _build_row("rkhs", "--model rkhs", "rkhs", "yield_E1", 2),
        _build_row("multitrait-cv1", "--model multitrait", "cv1", ENVIRONMENTS, 1),
        _build_row("multitrait-cv2", "--model multitrait --cv-scheme cv2", "cv2", ENVIRONMENTS, 2.5),
    ]
}
