"""Marginal (single-variant) effects, estimated in each fit's training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from ooc.engine.base import track_resumable_stage
from ooc.genotypes.view import Genotypes
from ooc.predictors.protocol import Fit
from ooc.stats.association.scan import Regression, scan_variants
from ooc.stats.regression import fit_regression


class TrainingEffects(NamedTuple):
    """`beta` and `abs_t` are float32 (variants, fits), and 0 for a variant that is constant in training."""

    beta: np.ndarray  # per unit of Z
    abs_t: np.ndarray  # |beta / se|
    degrees_of_freedom: np.ndarray  # (fits,)

    def compute_critical_values(self, p: float) -> np.ndarray:
        """Return for each fit the `abs_t` at which the two-sided t-test has the p-value `p`."""
        return -special.stdtrit(self.degrees_of_freedom, p / 2)


def _can_share_sums(fit: Fit) -> bool:
    """Return whether `fit` regresses the raw trait, so that it can reuse per-fold sums of other fits."""
    return not (fit.trait.is_binary or fit.transform_response or fit.trait.has_record_effects)


def _build_regression(fit: Fit) -> Regression:
    """Build the per-variant regression of `fit`.

    A binary trait gets the score test: one weighted least-squares step from the covariates' logistic fit.
    """
    design = fit.trait.design.matrix
    if _can_share_sums(fit):
        return Regression(fit.trait.values, design, fit.covariate_indices, fit.held_out_folds)
    response = fit.response
    if not fit.trait.is_binary:
        return Regression(response, design, fit.covariate_indices)
    train_mask = ~np.isnan(response)
    covariates = fit.covariates
    coefficients = fit_regression(covariates[train_mask], response[train_mask], binary=True)
    mean = special.expit(covariates @ coefficients).clip(1e-6, 1 - 1e-6)
    variance = mean * (1 - mean)
    return Regression((response - mean) / variance, design, fit.covariate_indices, weights=variance)


def compute_marginal_effects(genotypes: Genotypes, fits: Sequence[Fit]) -> TrainingEffects:
    """Estimate every variant's marginal effect in the training rows of each of the `fits`.

    One pass serves all fits on a raw quantitative trait. A fit with a transformed response or with sample weights
    needs separate columns, so those fits are batched by memory.
    """
    shared_indices = [index for index, fit in enumerate(fits) if _can_share_sums(fit)]
    separate_indices = [index for index, fit in enumerate(fits) if not _can_share_sums(fit)]
    bytes_per_fit = 8 * genotypes.n_samples * (max(len(fit.covariate_indices) for fit in fits) + 4)
    batch_slices = genotypes.get_memory_budget().split_into_batches(len(separate_indices), bytes_per_fit)
    groups = [shared_indices, *(separate_indices[batch_slice] for batch_slice in batch_slices)]
    groups = [group for group in groups if group]
    group_effects = []
    with track_resumable_stage("GWAS in each training set"):
        for group in groups:
            beta, se, degrees_of_freedom = scan_variants(
                genotypes, [_build_regression(fits[index]) for index in group], fits[0].folds.fold_indices
            )
            is_undefined = ~(se > 0)
            beta[is_undefined] = 0
            se[is_undefined] = 1
            abs_t = np.abs(np.divide(beta, se, out=se), out=se)
            group_effects.append(TrainingEffects(beta, abs_t, degrees_of_freedom))
    if len(group_effects) == 1:
        return group_effects[0]
    fit_order = np.argsort(np.concatenate(groups))
    return TrainingEffects(
        *(np.concatenate(arrays, axis=-1).take(fit_order, axis=-1) for arrays in zip(*group_effects, strict=True))
    )
