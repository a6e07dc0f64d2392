"""Cross-validate LDAK: one fit per training set, then one pass that scores all samples with all the fits."""

import argparse
import subprocess

import pandas as pd
from peer_cv import PeerDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("prefix", "trait", "label", "--method", "--threads"):
        parser.add_argument(name)
    options = parser.parse_args()
    dataset = PeerDataset(options.prefix, options.trait)

    def run_ldak(flags: str) -> None:
        common_flags = ["--bfile", options.prefix, "--max-threads", options.threads]
        subprocess.run(["ldak", *flags.split(), *common_flags], check=True)

    def write_table(table: pd.DataFrame, path: str) -> None:
        table.to_csv(path, sep=" ", index=False)

    write_table(dataset.ids.join(dataset.covariates), "covariates")
    effects = {}
    for fold in dataset.folds:
        write_table(dataset.ids.assign(y=dataset.y)[dataset.fold != fold], "training")
        run_ldak(f"--{options.method} fit --pheno training --covar covariates --LOCO NO")
        fit = pd.read_csv("fit.effects", sep=r"\s+", index_col=["Predictor", "A1", "A2"])
        effects[fold] = fit.iloc[:, -1]
    write_table(pd.DataFrame(effects).fillna(0).assign(Centre="NA")[["Centre", *effects]].reset_index(), "effects")
    run_ldak("--calc-scores scores --scorefile effects --power 0")
    profile = pd.read_csv("scores.profile", sep=r"\s+").filter(like="Profile")
    print(f"{options.label}\t{dataset.compute_r(dict(zip(effects, profile.to_numpy().T, strict=True))):.4f}")


if __name__ == "__main__":
    main()
