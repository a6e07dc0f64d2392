"""Accuracy within families, and the accuracy of family means alone."""

import numpy as np
import pandas as pd

MIN_DEGREES_OF_FREEDOM = 10  # for a within-family correlation to be reported
_MIN_FAMILY_MEMBERS = 20
# A second cross-validation with family folds must multiply the degrees of freedom by this ratio and reach this minimum.
_MIN_DEGREES_OF_FREEDOM_RATIO = 3
_MIN_FAMILY_FOLD_DEGREES_OF_FREEDOM = 20
_SUFFICIENT_DEGREES_OF_FREEDOM = 400


def count_families(families: np.ndarray) -> int:
    """Count the labels in `families` that two or more samples share."""
    return int((np.unique(families, return_counts=True)[1] > 1).sum())


def has_families(families: np.ndarray) -> bool:
    """Return whether the labels `families` group 20 or more samples into at least two families.

    Labels that are all equal, or all different, do not.
    """
    sizes = np.unique(families, return_counts=True)[1]
    return count_families(families) >= 2 and int(sizes[sizes > 1].sum()) >= _MIN_FAMILY_MEMBERS


def parse_family_ids(family_ids: pd.Series) -> np.ndarray:
    """Return an integer label for each FID, or -1 where it is missing or a placeholder such as 0."""
    return pd.factorize(family_ids.mask(family_ids.isin(["", "0", "-9", ".", "NA"])))[0]


def center_within_families(values: np.ndarray, families: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, int]:
    """Centre `values` (samples, columns) in each combination of the integer labels `families` and `folds`.

    Relatives in different folds train each other's predictions, which makes their differences anticorrelate with
    the trait's. So only relatives in the same fold are compared.

    Returns the rows that share their combination with another, and their degrees of freedom.
    """
    _, cells, sizes = np.unique(families * (folds.max() + 1) + folds, return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(cells, column) / sizes for column in values.T])
    return (values - means[cells])[sizes[cells] > 1], len(cells) - len(sizes)


def needs_family_folds(families: np.ndarray, folds: np.ndarray) -> bool:
    """Return whether too few relatives share a fold for a precise comparison. The arguments are integer labels."""
    same_fold_degrees_of_freedom = center_within_families(np.zeros((len(folds), 1)), families, folds)[1]
    total_degrees_of_freedom = len(families) - len(np.unique(families))
    min_degrees_of_freedom = max(
        _MIN_FAMILY_FOLD_DEGREES_OF_FREEDOM, _MIN_DEGREES_OF_FREEDOM_RATIO * same_fold_degrees_of_freedom
    )
    return (
        same_fold_degrees_of_freedom < _SUFFICIENT_DEGREES_OF_FREEDOM
        and total_degrees_of_freedom >= min_degrees_of_freedom
    )


def predict_family_means(
    residuals: np.ndarray, families: np.ndarray, folds: np.ndarray, is_training: np.ndarray
) -> np.ndarray:
    """Return each sample's family mean of `residuals`, over the `is_training` samples outside its fold.

    `families` and `folds` are non-negative integer labels. A sample without such a relative gets 0.
    """
    cells = np.unique(families * (folds.max() + 1) + folds, return_inverse=True)[1]

    def sum_outside_fold(weights: np.ndarray) -> np.ndarray:
        return np.bincount(families, weights)[families] - np.bincount(cells, weights)[cells]

    counts = sum_outside_fold(is_training.astype(float))
    return np.divide(sum_outside_fold(residuals * is_training), counts, out=np.zeros(len(counts)), where=counts > 0)
