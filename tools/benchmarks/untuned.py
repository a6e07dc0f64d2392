"""Rows that time every command and model on input shapes and types that the rows with peers do not cover."""

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import MEDIUM, Cohort, format_trait_names
from benchmarks.row import BenchmarkRow, build_ooc_job, build_script_job

DEFAULT_OPTIONS = {"pheno": "{pheno}", "trait": "mixed", "covar": "sex,age"}
INPUTS = {
    "plain": {},
    "tiny": {"cohort": Cohort(300, 2_000)},
    "wide": {"cohort": Cohort(3_000, 268_000)},
    "tall": {"cohort": Cohort(50_000, 5_000), "skip": "rkhs"},  # whose kernels would not fit in memory
    "dosages": {"source": "{bgen}"},
    "missing": {"source": "{gaps}", "geno": 0.1, "mind": 0.1},
    "rare": {"source": "{rare}", "maf": 0.0005},
    "traits": {"pheno": "{ragged50}", "trait": format_trait_names(50)},
    "covariates": {"pheno": "{covariates40}", "covar": ",".join(f"c{index + 1}" for index in range(40))},
    "binary": {"trait": "disease"},
    "keep": {"cohort": Cohort(50_000, 20_000), "keep": "{tenth}"},
}
ESTIMATED_MINUTES = {"tiny": 1, "wide": 10, "tall": 10, "traits": 30}


def _build_survey_row(
    interface: str, name: str, cohort: Cohort = MEDIUM, source: str = "{bed}", **options: object
) -> BenchmarkRow:
    if (interface, name) == ("cluster", "tall"):
        # ooc rejects these jobs: the cohort's millions of spurious related pairs exceed a worker's memory budget.
        options["skip"] = f"{options['skip']},kinship,pedigree"
    assignments = " ".join(f"{key}={value}" for key, value in (DEFAULT_OPTIONS | options).items())
    job = build_script_job(f"survey.py {interface} {source} {{scores1}} threads={{threads}} {assignments}", threads=2)
    return BenchmarkRow(
        f"{interface}-{name}",
        cohort,
        job,
        check=check_printed_figures(),
        estimated_minutes=ESTIMATED_MINUTES.get(name, 3),
    )


def _build_model_row(model: str, name: str, estimated_minutes: float) -> BenchmarkRow:
    """Build a row for `cv` of one `model` on the input `name`, with two threads as in the survey."""
    options = DEFAULT_OPTIONS | INPUTS[name]
    flags = " ".join(f"--{key} {options[key]}" for key in DEFAULT_OPTIONS)
    job = build_ooc_job(f"cv {{bed}} {flags} --model {model}", threads=2)
    return BenchmarkRow(f"{model}-on-{name}", options.get("cohort", MEDIUM), job, estimated_minutes=estimated_minutes)


GROUPS = {
    interface: [_build_survey_row(interface, name, **overrides) for name, overrides in INPUTS.items()]
    for interface in ("api", "cli", "study", "cluster")
} | {
    "slowest": [
        _build_model_row("enet", "traits", 10),
        _build_model_row("lasso", "wide", 1),
        _build_model_row("pedigree", "tall", 1),
    ]
}
