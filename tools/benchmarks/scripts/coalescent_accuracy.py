"""Compare the mixture with the dense Gibbs prototype on a coalescent cohort, by r with the true genetic value.

    coalescent_accuracy.py SHARED_DIRECTORY SEED CHROMOSOME_COUNT

Both train on the European samples of folds 1 to 8, and are tested on the other Europeans.
"""

import io
import subprocess
import sys
from pathlib import Path

import pandas as pd

import ooc

PREFIX = "coalescent"
TRAITS = ["sparse", "mixed", "dense"]


def compute_accuracies(table: pd.DataFrame, is_test: pd.Series, models: list[str], **options: str) -> pd.DataFrame:
    """Return r in the European test samples, by trait and model."""
    test_ids = table.loc[is_test, ["FID", "IID"]]
    result = ooc.cross_validate(
        f"{PREFIX}.bed", pheno=table, trait=TRAITS, test=test_ids, pcs=0, model=models, threads=1, **options
    )
    europeans = table[table["ancestry"] == "EUR"].set_index("IID")
    accuracies = {
        trait: rows.set_index("IID")[models].corrwith(europeans[f"true_{trait}"])
        for trait, rows in result.predictions.groupby("trait")
    }
    return pd.DataFrame(accuracies).T


def main() -> None:
    shared_directory, seed, chromosome_count = sys.argv[1:]
    tools = Path(shared_directory) / "tools"
    size_flags = ["--seed", seed, "--chromosomes", chromosome_count]
    subprocess.run([sys.executable, tools / "make_coalescent_cohort.py", PREFIX, *size_flags], check=True)
    output = subprocess.check_output([sys.executable, tools / "gibbs_prototype.py", PREFIX], text=True)
    prototype = pd.read_csv(io.StringIO(output), sep="\t", index_col=["trait", "method"])["EUR"]
    table = pd.read_csv(f"{PREFIX}.pheno.tsv", sep="\t")
    is_test = (table["ancestry"] != "EUR") | (pd.read_csv(f"{PREFIX}.folds.tsv", sep="\t")["fold"] > 8)

    plain = compute_accuracies(table, is_test, ["mixture", "gblup"])
    annotated = compute_accuracies(table, is_test, ["mixture"], annotations=f"{PREFIX}.annotations.tsv")
    for trait in TRAITS:
        for suffix, method, accuracies in (
            ("", "individual", plain),
            (" with annotations", "individual+annotations", annotated),
        ):
            r = accuracies["mixture"][trait]
            print(f"{trait}{suffix}, r\t{r}")
            print(f"{trait}{suffix}, r less the prototype's\t{r - prototype[trait, method]}")
    print(f"dense, r less gblup's\t{plain['mixture']['dense'] - plain['gblup']['dense']}")


if __name__ == "__main__":
    main()
