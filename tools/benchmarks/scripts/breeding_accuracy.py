"""breeding_accuracy.py DIRECTORY [DATA_SET ...]: print the default stack's r less the best reference, by trait."""

import sys
from pathlib import Path

import pandas as pd

import ooc

directory = Path(sys.argv[1])
reference = pd.read_csv(directory / "reference.tsv", sep="\t").set_index("trait")
differences = []
for name in sys.argv[2:] or reference["dataset"].unique():
    best_r = reference.loc[reference["dataset"] == name, ["ooc_gblup", "ooc_stack", "rkhs"]].max(axis=1)
    prefix = directory / name / name
    metrics = ooc.cross_validate(
        f"{prefix}.bed",
        pheno=f"{prefix}.pheno.tsv",
        trait=list(best_r.index),
        folds=f"{prefix}.folds.tsv",
        cache="cache",
        threads=1,
    ).metrics
    for trait, difference in (metrics.query("model == 'stack'").set_index("trait")["r"] - best_r).items():
        print(f"{name} {trait}\t{difference:.4f}", flush=True)
        differences.append(difference)
print(f"mean difference\t{sum(differences) / len(differences):.4f}")
print(f"lowest difference\t{min(differences):.4f}")
