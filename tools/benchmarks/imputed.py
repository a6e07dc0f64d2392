"""Rows on imputed variants: a score of a few in an indexed BGEN, a streamed GWAS of all, and the dosage products."""

import numpy as np

from benchmarks.accuracy import check_printed_figures
from benchmarks.cohorts import Cohort, read_table
from benchmarks.row import GB, BenchmarkRow, Figure, JobOutputs, build_ooc_job, build_plink2_job, build_script_job

IMPUTED = Cohort(20_000, 1_000_000)
REDUCED = Cohort(20_000, 40_000)
_PLINK2_INPUT = "--bgen {imputed} ref-first --sample {imputed_sample}"


def _measure_written_megabytes(outputs: JobOutputs, maximum: float | None = None) -> Figure:
    byte_count = sum(path.stat().st_size for path in outputs.ooc_directory.rglob("*") if path.is_file())
    return Figure("MB written", byte_count / 1e6, maximum=maximum)


def _check_score(outputs: JobOutputs) -> list[Figure]:
    return [_measure_written_megabytes(outputs, maximum=100)]


def _check_gwas(outputs: JobOutputs) -> list[Figure]:
    figures = [_measure_written_megabytes(outputs)]
    if outputs.peer_directory:
        actual, expected = (
            read_table(directory / "out.y.glm.linear") for directory in (outputs.ooc_directory, outputs.peer_directory)
        )
        signs = np.where(actual["A1"] == expected["A1"], 1, -1)
        difference = (actual["T_STAT"] - signs * expected["T_STAT"]).abs().max()
        figures.append(Figure("largest difference from plink2's t", difference, maximum=1e-3))
    return figures


def _build_rows(suffix: str, cohort: Cohort, gwas_minutes: float) -> list[BenchmarkRow]:
    return [
        BenchmarkRow(
            f"imputed-score{suffix}",
            cohort,
            build_ooc_job("score {imputed} --weights {imputed_weights}"),
            max_seconds=5,
            check=_check_score,
        ),
        BenchmarkRow(
            f"imputed-gwas{suffix}",
            cohort,
            build_ooc_job("gwas {imputed} --pheno {imputed_pheno} --trait y --covar c1,c2,c3,c4 --pcs 0 --memory 2GB"),
            build_plink2_job(
                "--glm",
                f"{_PLINK2_INPUT} --pheno {{imputed_pheno}} --pheno-name y --covar {{imputed_pheno}} "
                "--covar-name c1,c2,c3,c4 --glm hide-covar",
            ),
            min_speedup=2,
            max_peak_bytes=2 * GB,
            check=_check_gwas,
            estimated_minutes=gwas_minutes,
        ),
    ]


_PRODUCTS_ROW = BenchmarkRow(
    "dosage-products",
    Cohort(10_000, 16_000),
    build_script_job("dosage_products.py {bed} {bgen}"),
    check=check_printed_figures(maximum={f"{name}, dosages over calls": 2 for name in ("Z'V", "ZW", "both")}),
    estimated_minutes=0.5,
)
GROUPS = {
    "imputed": [*_build_rows("", IMPUTED, 15), _PRODUCTS_ROW],
    "imputed-reduced": _build_rows("-reduced", REDUCED, 1),
}
