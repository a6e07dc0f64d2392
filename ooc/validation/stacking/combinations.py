"""Two alternatives to the stack. Each returns one outer fit's increment and each member's factor."""

from collections.abc import Callable, Mapping

import numpy as np

from ooc.errors import InputError
from ooc.predictors.model_specs import BEST, SUBFOLDS
from ooc.stats.regression import apply_inverse_link, fit_regression
from ooc.validation.splits.folds import NestedSplit
from ooc.validation.training.baselines import Baselines, DesignColumns
from ooc.validation.training.increments import PredictionIncrement

CombinationResult = tuple[PredictionIncrement, dict[str, float]]
CombinationFunction = Callable[
    [Mapping[str, PredictionIncrement], Baselines, NestedSplit, DesignColumns], CombinationResult
]
_SUBFOLD_COUNT = 10


def select_best_member(
    members: Mapping[str, PredictionIncrement], baselines: Baselines, split: NestedSplit, added_columns: DesignColumns
) -> CombinationResult:
    """Select the member with the smallest squared error on the inner folds that all `members` have."""
    squared_errors = dict.fromkeys(members, 0.0)
    for fold, held_out in split.inner.items():
        if all(fold in member.by_fold for member in members.values()):
            link = baselines.predict_link(held_out, baselines.covariate_columns, fold)
            for name, member in members.items():
                residuals = baselines.values[fold] - apply_inverse_link(
                    link + member.by_fold[fold], baselines.trait.is_binary
                )
                squared_errors[name] += residuals @ residuals
    name = min(squared_errors, key=squared_errors.__getitem__)
    return members[name], {name: 1.0}


def regress_on_subfolds(
    members: Mapping[str, PredictionIncrement], baselines: Baselines, split: NestedSplit, added_columns: DesignColumns
) -> CombinationResult:
    """Fit the meta-model of Spiliopoulou et al.: predict each tenth of the test fold from the other nine tenths."""
    if not split.outer:
        raise InputError('combine = "subfolds" is fitted inside test folds, so it cannot be saved. Use "stack".')
    (fold,) = split.outer
    binary = baselines.trait.is_binary
    link = baselines.predict_link(split.outer, baselines.covariate_columns, fold)
    matrix = np.column_stack([member.by_fold[fold] for member in members.values()])
    # A logistic fit has no offset here, so the baseline is one of its columns.
    design = np.column_stack([matrix, link]) if binary else matrix
    target = baselines.values[fold] - (0 if binary else link)
    subfold_indices = np.arange(len(link)) % _SUBFOLD_COUNT
    fitted = np.zeros(len(link))
    coefficients = []
    for subfold in np.unique(subfold_indices):
        coefficients.append(
            fit_regression(design[subfold_indices != subfold], target[subfold_indices != subfold], binary)
        )
        fitted[subfold_indices == subfold] = design[subfold_indices == subfold] @ coefficients[-1]
    if binary:
        fitted -= link
    increment = PredictionIncrement({fold: fitted}, np.zeros(baselines.design[fold].shape[1]))
    return increment, dict(zip(members, np.mean(coefficients, axis=0).tolist(), strict=False))


COMBINATIONS: Mapping[str, CombinationFunction] = {
    BEST: select_best_member,
    SUBFOLDS: regress_on_subfolds,
}  # by `ModelSpec.combination`
