"""Rows for `gwas --mixed`: one trait beside LDAK-KVIK's two steps, and ten traits beside one."""

from benchmarks.cohorts import LARGE, MEDIUM, STANDARD, Cohort, format_trait_names, read_table
from benchmarks.row import BenchmarkRow, Figure, Job, JobOutputs, build_ooc_job

_GWAS = "gwas {bed} --mixed --no-plots"
_KVIK = Job("LDAK-KVIK", "{python} {scripts}/ldak_kvik.py {prefix} sparse --threads {threads}", program="ldak")


def _compare_power(outputs: JobOutputs) -> list[Figure]:
    """Compare the mean chi-square at the causal variants that the cohort's weights file lists."""
    causal_ids = read_table(f"{outputs.cohort_prefix}.weights.tsv")["rsID"]
    statistics = read_table(outputs.ooc_directory / "out.sparse.glm.linear").set_index("ID")["T_STAT"]
    minimum = None
    if outputs.peer_directory:
        peer_statistics = read_table(outputs.peer_directory / "out.step2.assoc").set_index("Predictor")["Wald_Stat"]
        minimum = (peer_statistics.reindex(causal_ids) ** 2).mean()
    return [Figure("mean chi-square at causal variants", (statistics.reindex(causal_ids) ** 2).mean(), minimum=minimum)]


def _build_kvik_row(name: str, cohort: Cohort, estimated_minutes: float) -> BenchmarkRow:
    job = build_ooc_job(f"{_GWAS} --pheno {{pheno}} --trait sparse --covar sex,age")
    return BenchmarkRow(
        name, cohort, job, _KVIK, min_speedup=3, check=_compare_power, estimated_minutes=estimated_minutes
    )


def _build_ten_trait_row(name: str, cohort: Cohort, estimated_minutes: float) -> BenchmarkRow:
    ten_traits, one_trait = (f"{_GWAS} --pheno {{traits10}} --trait {format_trait_names(count)}" for count in (10, 1))
    return BenchmarkRow(
        name,
        cohort,
        build_ooc_job(ten_traits),
        build_ooc_job(one_trait, name="ooc, one trait"),
        min_speedup=1 / 4,
        estimated_minutes=estimated_minutes,
    )


GROUPS = {
    "mixed-gwas": [
        _build_kvik_row("gwas-mixed", STANDARD, 4),
        _build_ten_trait_row("gwas-mixed-ten-traits", STANDARD, 2),
        _build_kvik_row("gwas-mixed-large", LARGE, 40),
    ],
    "mixed-gwas-reduced": [_build_kvik_row("gwas-mixed-reduced", MEDIUM, 1)],
}
