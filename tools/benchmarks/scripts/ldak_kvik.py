"""Run both steps of LDAK-KVIK on one trait of a cohort, with the covariates sex and age."""

import argparse
import subprocess

import pandas as pd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("prefix", "trait", "--threads"):
        parser.add_argument(name)
    options = parser.parse_args()
    table = pd.read_csv(f"{options.prefix}.pheno.tsv", sep="\t")
    table[["FID", "IID", options.trait]].to_csv("trait", sep=" ", index=False)
    table[["FID", "IID", "sex", "age"]].to_csv("covariates", sep=" ", index=False)
    flags = ["--bfile", options.prefix, "--pheno", "trait", "--covar", "covariates", "--max-threads", options.threads]
    for step in ("--kvik-step1", "--kvik-step2"):
        subprocess.run(["ldak", step, "out", *flags], check=True)


if __name__ == "__main__":
    main()
