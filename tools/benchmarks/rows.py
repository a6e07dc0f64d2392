"""Every row of the benchmark, by group. `row.Job` lists the placeholders.

A row's job is an ooc command, `build_ooc_job(...)`, or a file in scripts/, `build_script_job("name.py {store}")`.
With `check=accuracy.check_printed_figures()`, the `name<tab>value` lines that a script prints become its figures.
"""

from benchmarks import accuracy
from benchmarks.breeding import GROUPS as BREEDING_GROUPS
from benchmarks.cohorts import LARGE, MEDIUM, STANDARD, Cohort, format_trait_names
from benchmarks.default_stack import GROUPS as DEFAULT_STACK_GROUPS
from benchmarks.hardware import GROUPS as HARDWARE_GROUPS
from benchmarks.imputed import GROUPS as IMPUTED_GROUPS
from benchmarks.mixed_gwas import GROUPS as MIXED_GWAS_GROUPS
from benchmarks.mixture import GROUPS as MIXTURE_GROUPS
from benchmarks.pedigrees import GROUPS as PEDIGREE_GROUPS
from benchmarks.row import GB, BenchmarkRow, Job, build_ooc_job, build_plink2_job
from benchmarks.scaling import ROWS as SCALING_ROWS
from benchmarks.sumstats import GROUPS as SUMSTATS_GROUPS
from benchmarks.untuned import GROUPS as UNTUNED_GROUPS

THIN = Cohort(500_000, 10_000)
TALL = Cohort(500_000, 50_000)
WIDE = Cohort(100_000, 200_000)
DOSAGES = Cohort(20_000, 50_000)

CV = "cv {bed} --pheno {pheno} --folds {folds}"
PRS = f"{CV} --covar sex,age --model prs,prs.unadj"
NO_PCS = "--covar sex,age,origin --pcs 0"
GWAS = "gwas {bed} --pheno {pheno} --covar-file {covar} --covar sex,age,south,east,noise --pcs 0"
GLM = "--bfile {prefix} --pheno {pheno} --covar {covar} --glm hide-covar"
PLINK2_PRS = "{python} {shared}/tools/plink2_prs.py {prefix} mixed work --threads {threads}"
PFILE = "--pgen {pgen} --pvar {prefix}.pvar --psam {prefix}.psam"
MAX_PEAK_TO_BUDGET_RATIO = 1.1


def build_ldak_job(method: str, trait: str, model: str) -> Job:
    arguments = f"{{prefix}} {trait} {model} --method {method} --threads {{threads}}"
    return Job(f"LDAK --{method}", f"{{python}} {{scripts}}/ldak_cv.py {arguments}", program="ldak")


def build_accuracy_row(trait: str, min_r: float) -> BenchmarkRow:
    job = build_ooc_job(f"{CV} --trait {trait} {NO_PCS} --model gblup,lasso,mixture,stack", threads=2)
    return BenchmarkRow(
        f"accuracy-{trait}", STANDARD, job, check=accuracy.check_mixture_and_stack(min_r), estimated_minutes=2
    )


def build_score_row(score_count: int, estimated_minutes: float) -> BenchmarkRow:
    weights = f"{{scores{score_count}}}"
    columns = ",".join(str(column) for column in range(3, score_count + 3))
    return BenchmarkRow(
        f"score-{score_count}",
        WIDE,
        build_ooc_job(f"score {{store}} --weights {weights}"),
        build_plink2_job("--score", f"{PFILE} --score {weights} 1 2 header cols=scoresums --score-col-nums {columns}"),
        min_speedup=2,
        check=accuracy.compare_scores,
        estimated_minutes=estimated_minutes,
    )


def build_budget_row(
    name: str, cohort: Cohort, arguments: str, gigabytes: int, estimated_minutes: float
) -> BenchmarkRow:
    job = build_ooc_job(f"{arguments} --memory {gigabytes}GB", threads=2)
    return BenchmarkRow(
        name, cohort, job, max_peak_bytes=MAX_PEAK_TO_BUDGET_RATIO * gigabytes * GB, estimated_minutes=estimated_minutes
    )


def build_budget_rows(shape: str, cohort: Cohort) -> list[BenchmarkRow]:
    traits = "{store} --pheno {pheno} --trait mixed"
    cv = f"cv {traits} --folds {{folds}}"
    jobs = [
        ("convert", "convert {bed}", 2, 1),
        ("qc", "qc {store}", 2, 1),
        ("pca", "pca {store} --pcs 10", 2, 2),
        ("gwas", f"gwas {traits} {NO_PCS}", 2, 1),
        ("prs", f"{cv} --covar sex,age --model prs", 2, 3),
        ("gblup", f"{cv} {NO_PCS} --model gblup", 4, 12),
        ("lasso", f"{cv} {NO_PCS} --model lasso", 4, 15),
        ("mixture", f"{cv} {NO_PCS} --model mixture", 4, 10),
    ]
    return [
        build_budget_row(f"{shape}-{name}", cohort, arguments, gigabytes, estimated_minutes)
        for name, arguments, gigabytes, estimated_minutes in jobs
    ]


GROUPS: dict[str, list[BenchmarkRow]] = {
    "core": [
        BenchmarkRow(
            "prs",
            STANDARD,
            build_ooc_job(f"{PRS} --trait mixed --no-prune"),
            Job("plink2_prs.py", f"{PLINK2_PRS} --no-prune", program="plink2"),
            min_speedup=25,
            max_peak_bytes=GB,
            check=accuracy.check_r_against_peer("prs", "prs.unadj", margin=0.005),
            estimated_minutes=3.5,
        ),
        BenchmarkRow(
            "prs-pruned",
            STANDARD,
            build_ooc_job(f"{PRS} --trait mixed"),
            Job("plink2_prs.py", PLINK2_PRS, program="plink2"),
            min_speedup=10,
            max_peak_bytes=GB,
            check=accuracy.check_r_against_peer("prs", "prs.unadj", margin=0.005),
            estimated_minutes=1.5,
        ),
        BenchmarkRow(
            "pca",
            STANDARD,
            build_ooc_job("pca {bed} --pcs 10 --no-prune"),
            build_plink2_job("--pca approx", "--bfile {prefix} --maf 0.01 --pca approx 10"),
            min_speedup=10,
            max_peak_bytes=GB,
            check=accuracy.compare_captured_variance,
        ),
        BenchmarkRow(
            "gwas",
            STANDARD,
            build_ooc_job(f"{GWAS} --trait mixed"),
            build_plink2_job("--glm", f"{GLM} --pheno-name mixed"),
            min_speedup=4,
            max_peak_bytes=GB,
            check=accuracy.compare_associations,
            estimated_minutes=0.5,
        ),
    ],
    "relatives": [
        BenchmarkRow(
            "grm",
            STANDARD,
            build_ooc_job("grm {bed}"),
            build_plink2_job("--make-grm-bin", "--bfile {prefix} --maf 0.01 --make-grm-bin"),
            min_speedup=4,
            check=accuracy.compare_grm,
            estimated_minutes=2,
        ),
        BenchmarkRow(
            "kinship",
            STANDARD,
            build_ooc_job("kinship {bed}"),
            build_plink2_job(
                "--make-king-table", "--bfile {prefix} --maf 0.01 --make-king-table --king-table-filter 0.044"
            ),
            min_speedup=3,
            check=accuracy.compare_related_pairs,
            estimated_minutes=2,
        ),
        BenchmarkRow(
            "gblup",
            STANDARD,
            build_ooc_job(f"{CV} --trait dense {NO_PCS} --model gblup"),
            build_ldak_job("ridge", "dense", "gblup"),
            min_speedup=8,
            check=accuracy.check_r_against_peer("gblup", margin=0.003),
            estimated_minutes=5,
        ),
        BenchmarkRow(
            "reml",
            STANDARD,
            build_ooc_job(f"reml {{bed}} --pheno {{pheno}} --trait dense {NO_PCS}"),
            Job(
                "BOLT-LMM --reml",
                "bolt --reml --bfile {prefix} --phenoFile {pheno} --phenoCol dense --covarFile {pheno} "
                "--qCovarCol sex --qCovarCol age --covarCol origin --numThreads {threads}",
                program="bolt",
            ),
            min_speedup=10,
            check=accuracy.compare_h2,
            estimated_minutes=3.5,
        ),
    ],
    "predictors": [
        BenchmarkRow(
            "lasso",
            STANDARD,
            build_ooc_job(f"{CV} --trait mixed {NO_PCS} --model lasso"),
            Job(
                "adelie",
                "{peer_python} {scripts}/adelie_cv.py {prefix} mixed --threads {threads}",
                module="adelie",
            ),
            min_speedup=25,
            check=accuracy.check_r_against_peer("lasso", margin=0.005),
            estimated_minutes=5.5,
        ),
        BenchmarkRow(
            "mixture",
            STANDARD,
            build_ooc_job(f"{CV} --trait mixed {NO_PCS} --model mixture"),
            build_ldak_job("elastic", "mixed", "mixture"),
            min_speedup=20,
            check=accuracy.check_r_against_peer("mixture", margin=0),
            estimated_minutes=5.5,
        ),
        BenchmarkRow(
            "ten-traits",  # ten traits cost less than ten runs
            STANDARD,
            build_ooc_job(f"cv {{bed}} --pheno {{traits10}} --trait {format_trait_names(10)} {NO_PCS} --model mixture"),
            build_ooc_job(
                f"cv {{bed}} --pheno {{traits10}} --trait t1 {NO_PCS} --model mixture", name="ooc, one trait"
            ),
            min_speedup=1 / 10,
            estimated_minutes=4,
        ),
    ],
    "accuracy": [
        build_accuracy_row("mixed", 0.475),
        build_accuracy_row("sparse", 0.598),
        build_accuracy_row("dense", 0.349),
    ],
    "binary": [
        BenchmarkRow(
            "gwas-logistic",
            STANDARD,
            build_ooc_job(f"{GWAS} --trait disease"),
            build_plink2_job("--glm", f"{GLM} --pheno-name disease --1"),
            min_speedup=4,
            check=accuracy.compare_associations,
        ),
        BenchmarkRow(
            "prs-binary",
            STANDARD,
            build_ooc_job(f"{PRS} --trait disease --no-prune"),
            build_ooc_job(f"{PRS} --trait mixed --no-prune", name="ooc, quantitative"),
            min_speedup=1 / 4,
        ),
    ],
    "formats": [
        BenchmarkRow(
            "convert-bed",
            WIDE,
            build_ooc_job("convert {bed}"),
            build_plink2_job("--make-pgen", "--bfile {prefix} --make-pgen"),
            min_speedup=1 / 2,
        ),
        BenchmarkRow(
            "convert-pgen",
            WIDE,
            build_ooc_job("convert {pgen}"),
            build_plink2_job("--make-pgen", f"{PFILE} --make-pgen"),
            min_speedup=1,
        ),
        build_score_row(1, estimated_minutes=1.5),
        build_score_row(100, estimated_minutes=3),
        BenchmarkRow(
            "convert-vcf",
            MEDIUM,
            build_ooc_job("convert {vcf}"),
            Job(
                "bio2zarr",
                "{python} -m bio2zarr vcf2zarr convert --no-progress {vcf} out",
                module="bio2zarr",
            ),
            min_speedup=2,
        ),
        BenchmarkRow(
            "convert-bgen",
            DOSAGES,
            build_ooc_job("convert {bgen}"),
            build_plink2_job("--bgen", "--bgen {bgen} ref-first --sample {prefix}.sample --make-pgen"),
            min_speedup=1 / 2,
        ),
    ],
    "threads": [
        BenchmarkRow(
            "two-threads",
            LARGE,
            build_ooc_job(f"{PRS} --trait mixed --no-prune", threads=2),
            build_ooc_job(f"{PRS} --trait mixed --no-prune", name="ooc, one thread"),
            min_speedup=1.6,
            estimated_minutes=2,
        ),
    ],
    "columns": [  # both products at 100 columns
        build_budget_row(
            "thin-gwas-100",
            THIN,
            f"gwas {{store}} --pheno {{traits100}} --trait {format_trait_names(100)} --pcs 0",
            gigabytes=2,
            estimated_minutes=1,
        ),
        build_budget_row(
            "thin-score-100", THIN, "score {store} --weights {scores100}", gigabytes=2, estimated_minutes=1
        ),
    ],
    "scaling": SCALING_ROWS,
    **UNTUNED_GROUPS,
    **HARDWARE_GROUPS,
    **IMPUTED_GROUPS,
    **MIXTURE_GROUPS,
    **MIXED_GWAS_GROUPS,
    **PEDIGREE_GROUPS,
    **BREEDING_GROUPS,
    **SUMSTATS_GROUPS,
    **DEFAULT_STACK_GROUPS,
    "tall": build_budget_rows("tall", TALL),
    "wide": build_budget_rows("wide", WIDE),
}
DEFAULT_GROUPS = ["core"]
