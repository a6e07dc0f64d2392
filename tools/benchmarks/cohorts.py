"""The synthetic cohorts that rows run on. Each file is generated on first use and cached on disk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pgenlib

from benchmarks.imputed_files import write_imputed_cohort
from benchmarks.livestock import write_livestock
from benchmarks.tiled_gwas import TRAIT_COUNT, build_ld, write_tiled_gwas

SHARED_DIRECTORY = Path(os.environ.get("OOC_SHARED", Path(__file__).resolve().parents[3] / "shared"))
MISSING = -9


@dataclass(frozen=True)
class Cohort:
    samples: int
    variants: int

    def __str__(self) -> str:
        return f"{self.samples}x{self.variants}"


STANDARD = Cohort(10_000, 72_000)
LARGE = Cohort(100_000, 72_000)
MEDIUM = Cohort(5_000, 20_000)


def read_table(path: Path | str) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t")


def iterate_calls(prefix: Path, block_length: int = 1000) -> Iterator[np.ndarray]:
    """Yield the .bed file at `prefix` in blocks: int8 (variants, samples) copies of A1, or MISSING."""
    sample_count = len(Path(f"{prefix}.fam").read_bytes().splitlines())
    with pgenlib.PgenReader(f"{prefix}.bed".encode(), raw_sample_ct=sample_count) as reader:
        variant_count = reader.get_variant_ct()
        for start in range(0, variant_count, block_length):
            calls = np.empty((min(block_length, variant_count - start), sample_count), np.int8)
            reader.read_range(start, start + len(calls), calls)
            yield calls


def _write_table(table: pd.DataFrame, path: str) -> None:
    table.to_csv(path, sep="\t", index=False, float_format="%.4g", na_rep="NA")


def _run_plink2(*arguments: object) -> None:
    command = ["plink2", "--silent", "--threads", "1", "--memory", "4000", *map(str, arguments)]
    subprocess.run(command, check=True)


# Called as (cohort, source, out): writes files with the prefix `out` from the .bed fileset with the prefix `source`.
FileWriter = Callable[[Cohort, Path, Path], None]


def _write_bed(cohort: Cohort, source: Path, out: Path) -> None:
    size_flags = ["--samples", str(cohort.samples), "--variants", str(cohort.variants)]
    # The generator's directory may be read-only, and numba would cache in it.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(out.parent / "numba")}
    subprocess.run(
        [sys.executable, SHARED_DIRECTORY / "tools/make_cohort.py", out, *size_flags], env=environment, check=True
    )


def _write_simulated_store(cohort: Cohort, source: Path, out: Path) -> None:
    """Simulate a store directly, on all cores: the other generator would take hours, and twice the disk."""
    size_flags = ["--samples", str(cohort.samples), "--variants", str(cohort.variants)]
    output_flags = ["--format", "zarr", "--out", f"{out}.simulated"]
    subprocess.run([sys.executable, "-m", "ooc", "simulate", *size_flags, "--related", "0", *output_flags], check=True)


def _write_livestock(cohort: Cohort, source: Path, out: Path) -> None:
    write_livestock(Path(f"{out}.livestock"), cohort.samples, cohort.variants)


def _write_imputed(cohort: Cohort, source: Path, out: Path) -> None:
    write_imputed_cohort(Path(f"{out}.imputed"), cohort.samples, cohort.variants)


def _write_pgen(cohort: Cohort, source: Path, out: Path) -> None:
    _run_plink2("--bfile", source, "--make-pgen", "--out", out)


def _write_vcf(cohort: Cohort, source: Path, out: Path) -> None:
    _run_plink2("--bfile", source, "--export", "vcf", "bgz", "id-paste=iid", "--out", out)
    subprocess.run(["tabix", f"{out}.vcf.gz"], check=True)  # bio2zarr needs the index


def _write_bgen(cohort: Cohort, source: Path, out: Path) -> None:
    """Write imputation-like dosages: the posterior mean given a noisy call, with noise that varies by variant."""
    rng = np.random.default_rng(1)
    pgen_path = out.parent / "dosages.pgen"
    with pgenlib.PgenWriter(bytes(pgen_path), cohort.samples, cohort.variants, dosage_present=True) as writer:
        for calls in iterate_calls(source):
            is_called = calls != MISSING
            mean = calls.mean(1, where=is_called, keepdims=True, dtype=np.float32)
            noise = rng.uniform(0.05, 0.5, mean.shape).astype(np.float32)
            noisy_calls = calls + noise * rng.standard_normal(calls.shape, np.float32)
            priors = (2 - mean) ** 2, 2 * mean * (2 - mean), mean**2
            hom_ref, het, hom_alt = (
                prior * np.exp(is_called * (noisy_calls - copies) ** 2 / (-2 * noise**2))
                for copies, prior in enumerate(priors)
            )
            writer.append_dosages_batch(((het + 2 * hom_alt) / (hom_ref + het + hom_alt)).clip(0, 2))
    table_flags = ["--bim", f"{source}.bim", "--fam", f"{source}.fam"]
    _run_plink2("--pgen", pgen_path, *table_flags, "--export", "bgen-1.2", "bits=8", "ref-first", "--out", out)


def _build_transformed_bed_writer(
    name: str, transform: Callable[[np.ndarray, np.random.Generator], np.ndarray]
) -> FileWriter:
    """Build a writer of the .bed fileset `name`, which applies `transform` to each block of the source's calls."""

    def write_files(cohort: Cohort, source: Path, out: Path) -> None:
        rng = np.random.default_rng(1)
        pgen_path = out.parent / "calls.pgen"
        with pgenlib.PgenWriter(bytes(pgen_path), cohort.samples, cohort.variants) as writer:
            for block in iterate_calls(source):
                writer.append_biallelic_batch(transform(block, rng).astype(np.int8))
        table_flags = ["--bim", f"{source}.bim", "--fam", f"{source}.fam"]
        _run_plink2("--pgen", pgen_path, *table_flags, "--make-bed", "--out", f"{out}.{name}")

    return write_files


def _add_missing_calls(calls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random(calls.shape) < 0.05, MISSING, calls)


def _make_variants_rare(calls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Downsample the alleles of nine variants in ten to a frequency of 0.1% to 1%."""
    copies = calls.clip(min=0)
    keep_probability = 10 ** rng.uniform(-3, -2, len(calls)) / (copies.mean(1) / 2).clip(min=0.01)
    keep_probability[::10] = 1
    return np.where(calls == MISSING, MISSING, rng.binomial(copies, keep_probability[:, None]))


def _write_sample_subset(cohort: Cohort, source: Path, out: Path) -> None:
    _write_table(read_table(f"{source}.pheno.tsv")[["FID", "IID"]].sample(frac=0.1, random_state=1), f"{out}.tenth.tsv")


def _write_40_covariates(cohort: Cohort, source: Path, out: Path) -> None:
    noise = pd.DataFrame(np.random.default_rng(1).standard_normal((cohort.samples, 40)), columns=range(1, 41))
    _write_table(read_table(f"{source}.pheno.tsv").join(noise.add_prefix("c")), f"{out}.covariates40.tsv")


def _write_covariates(cohort: Cohort, source: Path, out: Path) -> None:
    pheno = read_table(f"{source}.pheno.tsv")
    table = pheno[["FID", "IID", "sex", "age"]].assign(
        south=(pheno.origin == "south").astype(int),
        east=(pheno.origin == "east").astype(int),
        noise=np.random.default_rng(1).standard_normal(cohort.samples),
    )
    _write_table(table, f"{out}.covar.tsv")


def format_trait_names(count: int) -> str:
    return ",".join(f"t{trait + 1}" for trait in range(count))


def _build_trait_writer(name: str, count: int, missing_rate: float = 0) -> FileWriter:
    """Build a writer of `count` traits t1, t2, ...: the genetic value of `mixed`, with independent noise and NaNs."""

    def write_files(cohort: Cohort, source: Path, out: Path) -> None:
        pheno = read_table(f"{source}.pheno.tsv")
        rng = np.random.default_rng(1)
        noise = rng.normal(0, 0.5**0.5, (cohort.samples, count))
        noise[rng.random(noise.shape) < missing_rate] = np.nan
        traits = pd.DataFrame(pheno[["true_mixed"]].to_numpy() + noise, columns=range(1, count + 1))
        table = pheno[["FID", "IID", "sex", "age", "origin"]].join(traits.round(2).add_prefix("t"))
        _write_table(table, f"{out}.{name}{count}.tsv")

    return write_files


def _build_score_writer(count: int) -> FileWriter:
    """Build a writer of `count` scores on every variant, in plink2's layout: ID, A1, SCORE1, SCORE2, ..."""

    def write_files(cohort: Cohort, source: Path, out: Path) -> None:
        variants = pd.read_csv(f"{source}.bim", sep="\t", usecols=[1, 4], names=["ID", "A1"])
        weights = np.random.default_rng(1).normal(0, 0.01, (cohort.variants, count))
        scores = pd.DataFrame(weights, columns=range(1, count + 1)).add_prefix("SCORE")
        _write_table(variants.join(scores), f"{out}.scores{count}.tsv")

    return write_files


def _write_tiled_gwas(cohort: Cohort, source: Path, out: Path) -> None:
    generator_path = SHARED_DIRECTORY / "tools/make_coalescent_cohort.py"
    write_tiled_gwas(Path(f"{out}.tiled"), cohort.samples, cohort.variants, generator_path)


def _write_ld(method: str, cohort: Cohort, source: Path, out: Path) -> None:
    build_ld(method, get_or_create_cohort_file(source.parent, cohort, "tiled"), Path(f"{out}.{method}_ld"))


# The files of COHORT_FILES that are not derived from the cohort's .bed.
_SUMSTATS_FILES: dict[str, tuple[str, FileWriter]] = {
    "tiled": (".tiled.bed", _write_tiled_gwas),
    **{f"tiled_gwas{number}": (f".tiled.t{number}.tsv", _write_tiled_gwas) for number in range(1, TRAIT_COUNT + 1)},
    **{f"{name}_ld": (f".{name}_ld", partial(_write_ld, name)) for name in ("ooc", "megaprs", "ldpred2", "viprs")},
}

# For each placeholder of `Job.command`: the file's suffix and its writer.
COHORT_FILES: dict[str, tuple[str, FileWriter]] = {
    "bed": (".bed", _write_bed),
    "pheno": (".pheno.tsv", _write_bed),
    "folds": (".folds.tsv", _write_bed),
    "simulated": (".simulated.zarr", _write_simulated_store),
    "simulated_pheno": (".simulated.pheno.tsv", _write_simulated_store),
    "livestock": (".livestock.pgen", _write_livestock),
    "imputed": (".imputed.bgen", _write_imputed),
    "imputed_sample": (".imputed.sample", _write_imputed),
    "imputed_pheno": (".imputed.pheno.tsv", _write_imputed),
    "imputed_weights": (".imputed.weights.tsv", _write_imputed),
    "pgen": (".pgen", _write_pgen),
    "vcf": (".vcf.gz", _write_vcf),
    "bgen": (".bgen", _write_bgen),
    "covar": (".covar.tsv", _write_covariates),
    "traits10": (".traits10.tsv", _build_trait_writer("traits", 10)),
    "traits100": (".traits100.tsv", _build_trait_writer("traits", 100)),
    "ragged50": (".ragged50.tsv", _build_trait_writer("ragged", 50, missing_rate=0.1)),
    "covariates40": (".covariates40.tsv", _write_40_covariates),
    "tenth": (".tenth.tsv", _write_sample_subset),
    "gaps": (".gaps.bed", _build_transformed_bed_writer("gaps", _add_missing_calls)),
    "rare": (".rare.bed", _build_transformed_bed_writer("rare", _make_variants_rare)),
    "scores1": (".scores1.tsv", _build_score_writer(1)),
    "scores100": (".scores100.tsv", _build_score_writer(100)),
    **_SUMSTATS_FILES,
}


def get_or_create_cohort_file(data_directory: Path, cohort: Cohort, name: str) -> Path:
    """Return the path of the file `name` of COHORT_FILES, generating it in `data_directory` if it does not exist."""
    suffix, write_files = COHORT_FILES[name]
    path = data_directory / f"{cohort}{suffix}"
    if path.exists():
        return path
    independent_writers = _write_bed, _write_imputed, _write_livestock, _write_simulated_store
    if write_files not in independent_writers and name not in _SUMSTATS_FILES:
        get_or_create_cohort_file(data_directory, cohort, "bed")
    print(f"Making {path}", file=sys.stderr)
    data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory) as staging_directory:
        write_files(cohort, data_directory / str(cohort), Path(staging_directory, str(cohort)))
        # Move the requested file last, so that it never exists without its sidecar files.
        for generated_path in sorted(
            Path(staging_directory).glob(f"{cohort}.*"), key=lambda file: file.name == path.name
        ):
            if generated_path.suffix != ".log":
                generated_path.replace(data_directory / generated_path.name)
    return path
