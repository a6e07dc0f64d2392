"""Fit single-step BLUP to a population from livestock.py, predict every animal, and print the accuracy.

Usage: single_step.py PREFIX.pgen THREADS
"""

import sys
import time

import pandas as pd

import ooc


def main(genotypes: str, threads: str) -> None:
    prefix = genotypes.removesuffix(".pgen")
    resources = {"threads": int(threads), "memory": "4GB", "cache": "cache"}
    start = time.perf_counter()
    inputs = {"pheno": f"{prefix}.records.tsv", "pedigree": f"{prefix}.pedigree.tsv"}
    ooc.fit(genotypes, trait="y", random="group", pcs=0, out="model", **inputs, **resources)
    print(f"fit seconds\t{time.perf_counter() - start:.1f}")
    predictions = ooc.predict("model", genotypes, **resources).predictions
    table = pd.read_csv(f"{prefix}.truth.tsv", sep="\t", dtype={"IID": str}).merge(predictions, on="IID")
    print(f"animals\t{len(table)}")
    for label, rows in table.groupby(table["genotyped"].map({1: "genotyped", 0: "ungenotyped"})):
        print(f"r, {label}\t{rows['genetic'].corr(rows['value']):.3f}")
        print(f"root mean reliability, {label}\t{rows['reliability'].mean() ** 0.5:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
