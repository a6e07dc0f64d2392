"""Shared by the peers' cross-validation scripts: a cohort's tables, and r as ooc defines it."""

import numpy as np
import pandas as pd


class PeerDataset:
    """One trait of a benchmark cohort, with its folds and the covariates sex, age and origin."""

    def __init__(self, prefix: str, trait: str) -> None:
        table = pd.read_csv(f"{prefix}.pheno.tsv", sep="\t")
        self.ids = table[["FID", "IID"]]
        self.y = table[trait].to_numpy(float)
        self.covariates = pd.get_dummies(table[["sex", "age", "origin"]], drop_first=True, dtype=float)
        self.fold = pd.read_csv(f"{prefix}.folds.tsv", sep="\t").fold.to_numpy()
        self.folds = np.unique(self.fold)

    def compute_r(self, scores: dict[int, np.ndarray]) -> float:
        """Compute the pooled r of trait and score, each adjusted for the covariates as fitted on the training folds.

        scores : for each fold, all samples' scores from the model that was trained without that fold.
        """
        design = np.column_stack([np.ones(len(self.y)), self.covariates])
        residuals = np.empty((len(self.y), 2))
        for fold, score in scores.items():
            is_held_out = self.fold == fold
            trait_and_score = np.column_stack([self.y, score])
            residuals[is_held_out] = (
                trait_and_score[is_held_out]
                - design[is_held_out]
                @ np.linalg.lstsq(design[~is_held_out], trait_and_score[~is_held_out], rcond=None)[0]
            )
        return pd.Series(residuals[:, 0]).corr(pd.Series(residuals[:, 1]))
