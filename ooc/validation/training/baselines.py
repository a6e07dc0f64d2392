"""Regressions on covariates and added terms in every training set, and residuals from them."""

import copy
import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Self

import numpy as np

from ooc.engine.driver_threads import map_on_driver
from ooc.phenotypes.design import Trait, compute_minimal_extrapolation_map
from ooc.phenotypes.transforms import ResponseTransform
from ooc.predictors.protocol import Fit, FitScore, Folds
from ooc.predictors.record_effects import compute_record_offsets
from ooc.stats.regression import apply_inverse_link, compute_whitening_matrix, fit_regression

HeldOutFolds = tuple[int, ...]
DesignColumns = tuple[int, ...]


class Baselines:
    """Regressions of one trait on columns of its design matrix, cached for each training set.

    `rows`, `design` and `values` are lists by fold that cover only the samples with an observed trait. A coefficient
    vector has an entry for every design column, which is 0 outside the `columns` that were fitted. A training set is
    identified by `held_out`, the folds that it excludes.
    """

    def __init__(self, trait: Trait, folds: Folds, response_transform: ResponseTransform | None) -> None:
        self.trait = trait
        self.folds = folds
        self.response_transform = response_transform
        self.covariate_columns = trait.design.get_column_indices()
        self._observed_masks = [~np.isnan(trait.values[rows]) for rows in folds.sample_indices]
        self.rows = [
            rows[is_observed] for rows, is_observed in zip(folds.sample_indices, self._observed_masks, strict=True)
        ]
        # Column-major order makes the product with a coefficient vector twice as fast.
        self.design = map_on_driver(
            lambda rows: np.asfortranarray(trait.design.matrix[rows]), self.rows, folds.max_size
        )
        self.values = [trait.values[rows] for rows in self.rows]
        self._grams = np.array([design.T @ design for design in self.design])
        self._moments = np.array([values @ design for values, design in zip(self.values, self.design, strict=True)])
        self.get_coefficients = functools.cache(self._compute_coefficients)
        self._get_inverse_gram = functools.cache(self._compute_inverse_gram)
        self._get_level_standard_deviations = functools.cache(self._compute_level_standard_deviations)

    def select_folds(self, folds: Collection[int]) -> Self:
        """Return a view with the same regressions, in which the trait is missing outside `folds`."""

        def clear_other_folds(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return [array if fold in folds else array[:0] for fold, array in enumerate(arrays)]

        is_selected = np.isin(self.folds.fold_indices, list(folds))
        view = copy.copy(self)
        view.trait = replace(self.trait, values=np.where(is_selected, self.trait.values, np.nan))
        view.rows = clear_other_folds(self.rows)
        view.design = clear_other_folds(self.design)
        view.values = clear_other_folds(self.values)
        return view

    def create_fit(self, columns: DesignColumns, held_out: HeldOutFolds) -> Fit:
        return Fit(self.trait, columns, held_out, self.folds, self.response_transform)

    def _list_training_folds(self, held_out: HeldOutFolds) -> list[int]:
        return [fold for fold in range(len(self.rows)) if fold not in held_out]

    def _compute_inverse_gram(self, held_out: HeldOutFolds, columns: DesignColumns) -> np.ndarray:
        """Return a generalized inverse of the training set's X'X in `columns`, with zeros in the other columns."""
        submatrix_indices = np.ix_(columns, columns)
        inverse = np.zeros(self._grams.shape[1:])
        gram = self._grams[self._list_training_folds(held_out)].sum(axis=0)[submatrix_indices]
        whitening_matrix = compute_whitening_matrix(gram)
        inverse[submatrix_indices] = (
            self._compute_min_extrapolation_map(gram, columns) @ whitening_matrix.T @ whitening_matrix
        )
        return inverse

    def _compute_min_extrapolation_map(self, gram: np.ndarray, columns: DesignColumns) -> np.ndarray:
        return compute_minimal_extrapolation_map(gram, self._grams.sum(axis=0)[np.ix_(columns, columns)])

    def _compute_coefficients(self, held_out: HeldOutFolds, columns: DesignColumns) -> np.ndarray:
        if not (self.trait.is_binary or self.response_transform or self.trait.has_record_effects):
            moments = self._moments[self._list_training_folds(held_out)].sum(axis=0)
            return self._get_inverse_gram(held_out, columns) @ moments
        train_mask = self.create_fit(columns, held_out).train_mask
        coefficients = np.zeros(self._grams.shape[1])
        design = self.trait.design.matrix[np.ix_(train_mask, np.array(columns))]
        values = self.trait.values - compute_record_offsets(self.trait, held_out)
        fitted_coefficients = fit_regression(design, values[train_mask], self.trait.is_binary)
        coefficients[list(columns)] = (
            self._compute_min_extrapolation_map(design.T @ design, columns) @ fitted_coefficients
        )
        return coefficients

    def predict_link(self, held_out: HeldOutFolds, columns: DesignColumns, fold: int) -> np.ndarray:
        """Return the linear predictor for the samples of `fold`, from the regression on `columns`.

        It includes the samples' record-level effects, as estimated in the same training set.
        """
        link = self.design[fold] @ self.get_coefficients(held_out, columns)
        if self.trait.has_record_effects:
            link += compute_record_offsets(self.trait, held_out)[self.rows[fold]]
        return link

    def predict_mean(self, held_out: HeldOutFolds, columns: DesignColumns, fold: int) -> np.ndarray:
        """Return `predict_link` on the trait's scale: a probability, for a binary trait."""
        return apply_inverse_link(self.predict_link(held_out, columns, fold), self.trait.is_binary)

    def regress_score(self, score: FitScore, held_out: HeldOutFolds, columns: DesignColumns) -> np.ndarray:
        """Return the coefficients of the regression of `score` on `columns`, in its training set."""
        return self._get_inverse_gram(held_out, columns) @ score.moments

    def residualize_score(
        self, score: FitScore, held_out: HeldOutFolds, columns: DesignColumns, fold: int
    ) -> np.ndarray:
        """Return `score` for the samples of `fold`, minus its regression on `columns` in the training set.

        Without this step, a score could gain r by cancelling the estimation error of those columns' coefficients.
        """
        start = sum(len(self._observed_masks[earlier_fold]) for earlier_fold in held_out[: held_out.index(fold)])
        values = score.held_out[start : start + len(self._observed_masks[fold])]
        if len(self.rows[fold]) < len(values):
            values = values[self._observed_masks[fold]]
        values = values - self.design[fold] @ self.regress_score(score, held_out, columns)
        transform = self.response_transform
        if transform and transform.level_column_indices:
            # The score is in units of each level's standard deviation.
            level_indices = transform.compute_level_indices(self.design[fold])
            values *= self._get_level_standard_deviations(held_out)[level_indices]
        return values

    def _compute_level_standard_deviations(self, held_out: HeldOutFolds) -> np.ndarray:
        """Return the training set's residual standard deviation in each level of the response transform."""
        assert self.response_transform
        train_mask = self.create_fit(self.covariate_columns, held_out).train_mask
        design = self.trait.design.matrix[train_mask]
        residual = self.trait.values[train_mask] - design @ self.get_coefficients(held_out, self.covariate_columns)
        return self.response_transform.compute_level_scales(
            residual, self.response_transform.compute_level_indices(design)
        )
