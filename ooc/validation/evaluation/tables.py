"""The output tables of cross-validation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ooc.formats.writers.tsv import prepend_sample_ids
from ooc.stats.regression import apply_inverse_link
from ooc.validation.training.nested import TraitModels

CURVE_COLUMNS = ["trait", "model", "setting", "n", "r", "folds", "variants"]
CHOICE_COLUMNS = ["trait", "model", "fold", "setting", "scale", "variants"]
_RELATIONSHIP_BIN_COUNT = 60


def bin_relationships(relationships: np.ndarray) -> pd.DataFrame:
    """Return a histogram of `relationships`, with the columns low, high and pairs."""
    pair_counts, edges = np.histogram(relationships.astype(float), _RELATIONSHIP_BIN_COUNT)
    return pd.DataFrame({"low": edges[:-1], "high": edges[1:], "pairs": pair_counts})


def build_prediction_table(trait_models: TraitModels, samples: pd.DataFrame, models: Sequence[str]) -> pd.DataFrame:
    """Return the out-of-fold predictions of the baseline and of `models`, for the `samples` with an observed trait."""
    baselines = trait_models.baselines
    trait = trait_models.baselines.trait
    links = np.zeros((len(samples), 1 + len(models)))
    for fold, rows in enumerate(baselines.rows):
        if len(rows):
            increments = [
                np.zeros(len(rows)),
                *(trait_models.increments[model][(fold,)].by_fold[fold] for model in models),
            ]
            links[rows] = (baselines.predict_link((fold,), baselines.covariate_columns, fold) + np.array(increments)).T
    rows = trait.is_observed
    table = pd.DataFrame(apply_inverse_link(links[rows], trait.is_binary), columns=["baseline", *models])
    table.insert(0, "observed", trait.values[rows])
    table.insert(0, "fold", pd.array(baselines.folds.labels, "str").take(baselines.folds.fold_indices[rows]))
    table.insert(0, "trait", trait.name)
    return prepend_sample_ids(samples[rows], table)
