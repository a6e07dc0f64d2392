"""Rows for summary statistics: building the LD, one fit against three peers, and ten traits against one."""

from pathlib import Path

import pandas as pd

from benchmarks.cohorts import Cohort
from benchmarks.row import GB, BenchmarkRow, Figure, Job, JobOutputs, build_script_job
from benchmarks.tiled_gwas import TRAIT_COUNT, compute_accuracy

MILLION = Cohort(1_000, 1_000_000)
TWIN = Cohort(1_000, 66_000)
SCRIPT = "sumstats_methods.py"
FIT = "{ooc} fit {tiled} --threads {threads} --cache {ooc_ld} --out model --sumstats "
FIRST_GWAS = "{tiled_gwas1}"
ALL_GWAS = ",".join(f"{{tiled_gwas{index + 1}}}" for index in range(TRAIT_COUNT))


def _format_peer_fit(method: str) -> str:
    return f"{{python}} {{scripts}}/{SCRIPT} {method} {{{method}_ld}} --gwas {FIRST_GWAS}"


PEER_FITS = {
    "megaprs": Job("LDAK --mega-prs", _format_peer_fit("megaprs"), program="ldak"),
    "ldpred2": Job("LDpred2-auto", _format_peer_fit("ldpred2"), program="Rscript"),
    "viprs": Job("VIPRS", _format_peer_fit("viprs"), program="viprs_fit"),
}


def compare_accuracy(outputs: JobOutputs) -> list[Figure]:
    """Return each method's r with the true genetic value. The speed-up binds only if the peer is within 0.01."""

    def read_accuracy(directory: Path) -> float:
        weights = pd.read_csv(directory / "weights.tsv", sep=r"\s+")
        return compute_accuracy(Path(f"{outputs.cohort_prefix}.tiled"), weights.iloc[:, :3])

    if outputs.peer_directory is None:
        return [Figure("r", read_accuracy(outputs.ooc_directory))]
    peer_accuracy = read_accuracy(outputs.peer_directory)
    return [Figure("r", read_accuracy(outputs.ooc_directory), minimum=peer_accuracy), Figure("peer r", peer_accuracy)]


def _build_rows(suffix: str, cohort: Cohort, minutes_per_row: float) -> list[BenchmarkRow]:
    min_speedup = 2 if cohort == MILLION else None  # start-up and learning the prior dominate a small job
    exporting_fit = Job("ooc", f"{FIT}{FIRST_GWAS} --export weights.tsv --export-format plink2")
    return [
        BenchmarkRow(
            f"ld-blocks{suffix}",
            cohort,
            build_script_job(f"{SCRIPT} ooc ld --reference {{tiled}}"),
            Job(
                "LDAK --calc-cors", f"{{python}} {{scripts}}/{SCRIPT} megaprs ld --reference {{tiled}}", program="ldak"
            ),
            min_speedup=min_speedup,
            max_peak_bytes=4 * GB,
            estimated_minutes=minutes_per_row / 4,
        ),
        *(
            BenchmarkRow(
                f"sumstats-{method}{suffix}",
                cohort,
                exporting_fit,
                peer,
                min_speedup=None if method == "viprs" else min_speedup,  # VIPRS is not within 0.01 of ooc's r
                max_peak_bytes=4 * GB,
                check=compare_accuracy,
                estimated_minutes=minutes_per_row,
            )
            for method, peer in PEER_FITS.items()
        ),
        BenchmarkRow(
            f"sumstats-ten-traits{suffix}",
            cohort,
            Job("ooc", FIT + ALL_GWAS),
            Job("ooc, one trait", FIT + FIRST_GWAS),
            min_speedup=1 / 3,
            max_peak_bytes=4 * GB,
            estimated_minutes=minutes_per_row / 2,
        ),
    ]


GROUPS = {"sumstats": _build_rows("-twin", TWIN, 2), "sumstats-large": _build_rows("", MILLION, 20)}
