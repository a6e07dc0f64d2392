"""Build LD, or fit a GWAS-SSF file to built LD, with one thread. A fit writes weights.tsv: ID, allele, weight."""

import argparse
import subprocess
from pathlib import Path

import pandas as pd

WINDOW_KB = 3000
LDPRED2_CHAIN_COUNT = 3  # its tutorial runs 30, which takes ten times as long


def run_command(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True)


def write_weights(table: pd.DataFrame) -> None:
    table.to_csv("weights.tsv", sep="\t", index=False)


def build_ooc(reference: Path, ld_directory: Path) -> None:
    """Do what the first `ooc fit --sumstats` does before it can reuse the LD blocks."""
    from ooc.options.groups import FilterOptions, JobOptions
    from ooc.pipeline.job_context import open_job_context
    from ooc.predictors.sumstats.reference import LdReference
    from ooc.stats.ld.block_store import open_ld_blocks
    from ooc.stats.qc.filters import apply_qc_filters

    with open_job_context(reference, JobOptions(threads=1, cache=ld_directory)) as context:
        cohort = apply_qc_filters(context.genotypes, FilterOptions())
        open_ld_blocks(LdReference.from_genotypes(cohort, cohort).genotypes)


def build_megaprs(reference: Path, ld_directory: Path) -> None:
    flags = ["--bfile", reference.with_suffix(""), "--window-kb", WINDOW_KB, "--max-threads", 1]
    run_command("ldak", "--calc-cors", ld_directory / "ld", *flags)


def fit_megaprs(ld_directory: Path, gwas_path: Path, *extra_flags: str) -> None:
    gwas = pd.read_csv(gwas_path, sep="\t")
    headings = {"rsid": "Predictor", "effect_allele": "A1", "other_allele": "A2", "effect_allele_frequency": "A1Freq"}
    summary = gwas[[*headings, "n"]].rename(columns=headings).assign(Z=gwas["beta"] / gwas["standard_error"])
    summary.to_csv("summary", sep=" ", index=False)
    flags = ["--summary", "summary", "--cors", ld_directory / "ld", "--power", -0.25, "--max-threads", 1]
    run_command("ldak", "--mega-prs", "fit", *flags, *extra_flags)
    write_weights(pd.read_csv("fit.effects", sep=r"\s+").iloc[:, [0, 1, -1]])


def build_ldpred2(reference: Path, ld_directory: Path) -> None:
    run_command("Rscript", Path(__file__).with_name("ldpred2.R"), "build", reference.with_suffix(""), ld_directory)


def fit_ldpred2(ld_directory: Path, gwas_path: Path) -> None:
    script = Path(__file__).with_name("ldpred2.R")
    run_command("Rscript", script, "fit", ld_directory, gwas_path, "weights.tsv", LDPRED2_CHAIN_COUNT)


def build_viprs(reference: Path, ld_directory: Path) -> None:
    import magenpy

    loader = magenpy.GWADataLoader(str(reference.with_suffix("")), temp_dir=str(ld_directory / "temporary"))
    loader.compute_ld("windowed", str(ld_directory), kb_window_size=WINDOW_KB, compute_spectral_properties=True)


def fit_viprs(ld_directory: Path, gwas_path: Path) -> None:
    flags = ["--sumstats-format", "gwas-ssf", "--output-dir", ".", "--lambda-min", "infer", "--threads", 1]
    run_command("viprs_fit", "-l", ld_directory / "chr_*", "-s", gwas_path, *flags)
    (fit_path,) = Path().glob("*.fit.gz")
    write_weights(pd.read_csv(fit_path, sep="\t")[["SNP", "A1", "BETA"]])


BUILDERS = {"ooc": build_ooc, "megaprs": build_megaprs, "ldpred2": build_ldpred2, "viprs": build_viprs}
FITTERS = {"megaprs": fit_megaprs, "ldpred2": fit_ldpred2, "viprs": fit_viprs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=BUILDERS)
    parser.add_argument("ld_directory", type=Path)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--reference", type=Path, help="a .bed file to build the LD from")
    inputs.add_argument("--gwas", type=Path, help="a GWAS to fit")
    options = parser.parse_args()
    if options.reference:
        options.ld_directory.mkdir(exist_ok=True)
        BUILDERS[options.method](options.reference, options.ld_directory)
    else:
        FITTERS[options.method](options.ld_directory, options.gwas)


if __name__ == "__main__":
    main()
