"""Chen et al.'s tables: regressions of the trait on unscaled out-of-fold scores and on terms such as PCs."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ooc.errors import InputError
from ooc.options.studies import AVERAGED, RefitTableOptions
from ooc.phenotypes.design import PCS_TERM
from ooc.predictors.model_specs import is_term
from ooc.stats.liability import compute_liability_r2
from ooc.stats.regression import compute_logistic_loss, compute_whitening_matrix, fit_regression
from ooc.validation.evaluation.comparisons import compare_models
from ooc.validation.evaluation.metrics import iterate_accuracies
from ooc.validation.training.baselines import HeldOutFolds
from ooc.validation.training.curves import format_setting
from ooc.validation.training.nested import Setting, TraitModels


class Formula(NamedTuple):
    """A regression on scores and terms, and the nested regression that it is tested against."""

    scores: tuple[str, ...]  # names of models
    terms: tuple[str, ...]
    null_formula: Formula | None = None

    def __str__(self) -> str:
        return " + ".join([*self.scores, *self.terms]) or "covariates"


def _includes_term(term: str, other: str) -> bool:
    """Return whether `term` has every column of `other`, as "pcs" has those of "pcs:2"."""
    (name, _, count) = term.partition(":")
    (other_name, _, other_count) = other.partition(":")
    return name == other_name and float(count or "inf") >= float(other_count or "inf")


def parse_formula(text: str, source_location: str) -> Formula:
    """Parse `text` of the form `A + B` or `A + B vs A`. Error messages start with `source_location`."""
    sides = [[name.strip() for name in side.split("+")] for side in re.split(r"\s+vs\s+", text)]
    if len(sides) > 2 or not all(re.fullmatch(r"\S+", name) for side in sides for name in side):
        raise InputError(f"{source_location} has {text!r}. Write `A + B`, or `A + B vs A`.")
    formula, *null_formulas = (
        Formula(tuple(name for name in side if not is_term(name)), tuple(filter(is_term, side))) for side in sides
    )
    if not null_formulas:
        return formula
    (null_formula,) = null_formulas
    includes_terms = all(
        any(_includes_term(term, null_term) for term in formula.terms) for null_term in null_formula.terms
    )
    if not includes_terms or set(null_formula.scores) - set(formula.scores) or null_formula == formula:
        raise InputError(f"{source_location} has {text!r}: what follows vs must be a smaller part of what precedes it.")
    return formula._replace(null_formula=null_formula)


def parse_formulas(tables: Mapping[str, RefitTableOptions]) -> list[Formula]:
    return [parse_formula(text, f"tables.{name}.models") for name, table in tables.items() for text in table.models]


def list_score_models(tables: Mapping[str, RefitTableOptions]) -> list[str]:
    """Return the distinct names of the models whose scores the formulas of `tables` use."""
    return list(dict.fromkeys(name for formula in parse_formulas(tables) for name in formula.scores))


def _compute_residual_sum_of_squares(design: np.ndarray, values: np.ndarray) -> float:
    return float(np.square(values - design @ fit_regression(design, values, False)).sum())


def _compute_deviance(design: np.ndarray, values: np.ndarray, binary: bool) -> float:
    """Return -2 times the maximized log likelihood, up to a constant."""
    if not binary:
        return len(values) * np.log(_compute_residual_sum_of_squares(design, values))
    link = design @ fit_regression(design, values, True)
    return 2 * compute_logistic_loss(link, values)


def run_likelihood_ratio_test(
    null_design: np.ndarray, terms: np.ndarray, scores: np.ndarray, values: np.ndarray, binary: bool
) -> dict[str, float]:
    """Test the addition of the columns `terms` and `scores` to `null_design`. `p_plain` is the unadjusted p-value.

    Folds train on each other, which up to doubles the variance of a pooled score's effect and gives it a long
    negative tail. So for `p`, the scores' contribution to the statistic is halved, and negative effects are excluded.
    """
    terms_design = np.hstack([null_design, terms])
    full_design = np.hstack([terms_design, scores])
    is_positive = fit_regression(full_design, values, binary)[terms_design.shape[1] :] > 0
    positive_design = np.hstack([terms_design, scores[:, is_positive]])
    null_deviance, terms_deviance, positive_deviance, full_deviance = (
        _compute_deviance(design, values, binary)
        for design in (null_design, terms_design, positive_design, full_design)
    )
    full_rank, null_rank = (len(compute_whitening_matrix(design.T @ design)) for design in (full_design, null_design))
    degrees_of_freedom = full_rank - null_rank
    statistic = max(null_deviance - full_deviance, 0)
    adjusted_statistic = max(null_deviance - terms_deviance + (terms_deviance - positive_deviance) / 2, 0)
    p = p_plain = 1.0
    if degrees_of_freedom:
        p, p_plain = chdtrc(degrees_of_freedom, [adjusted_statistic, statistic]).clip(min=np.finfo(float).tiny)
    return {"chi2": statistic, "df": degrees_of_freedom, "p": p, "p_plain": p_plain}


class Refitter:
    """Evaluates formulas for one trait. Each score is residualized on the covariates in its training set."""

    def __init__(self, trait_models: TraitModels, prevalence: float | None) -> None:
        self._trait_models = trait_models
        self._baselines = trait_models.baselines
        self._prevalence = prevalence
        self._folds = [fold for fold, rows in enumerate(self._baselines.rows) if len(rows)]
        self._values = np.concatenate(self._baselines.values)
        self._design = np.vstack(self._baselines.design)
        self._get_score = functools.cache(self._residualize_score)

    def _residualize_score(self, model: str, setting: Setting, held_out: HeldOutFolds, fold: int) -> np.ndarray:
        """Return the score of `model` in `fold`, at `setting` or, if the model lacks that, at its last setting."""
        scores_by_setting = self._trait_models.scores[model]
        score = (scores_by_setting.get(setting) or scores_by_setting[next(reversed(scores_by_setting))])[held_out]
        return self._baselines.residualize_score(score, held_out, self._baselines.covariate_columns, fold)

    def _pool_scores(self, models: tuple[str, ...], setting: Setting) -> np.ndarray:
        """Return the out-of-fold scores (samples, models), with the samples in fold order."""
        columns = [
            np.concatenate([self._get_score(name, setting, (fold,), fold) for fold in self._folds]) for name in models
        ]
        return np.reshape(columns, (len(models), len(self._values))).T

    def _get_term_columns(self, terms: tuple[str, ...]) -> list[int]:
        return list(self._baselines.trait.design.get_column_indices(terms))

    def _evaluate_in_sample(self, formula: Formula, setting: Setting) -> dict[str, float]:
        """Refit `formula` on the pooled test folds, and test it against its null formula.

        R2 is the explained fraction of the covariates' residual variance, by least squares also for a binary trait.
        """
        null_formula = formula.null_formula or Formula((), ())
        design = self._design
        values = self._values
        null_design = np.hstack(
            [design[:, self._get_term_columns(null_formula.terms)], self._pool_scores(null_formula.scores, setting)]
        )
        terms = design[
            :, sorted({*self._get_term_columns(formula.terms)} - {*self._get_term_columns(null_formula.terms)})
        ]
        scores = self._pool_scores(tuple(name for name in formula.scores if name not in null_formula.scores), setting)
        residual_sum_of_squares = _compute_residual_sum_of_squares(np.hstack([null_design, terms, scores]), values)
        r2 = 1 - residual_sum_of_squares / _compute_residual_sum_of_squares(
            design[:, self._get_term_columns(())], values
        )
        return {
            "r2": r2,
            **run_likelihood_ratio_test(null_design, terms, scores, values, self._baselines.trait.is_binary),
        }

    def predict_averaged_increment(self, formula: Formula, setting: Setting) -> np.ndarray:
        """Return the increment of `formula` over the baseline, with the samples in fold order.

        Each fit that holds out a test fold and an inner fold gives a prediction, with coefficients from the inner fold.
        These predictions are averaged. A formula without scores needs no inner fold.
        """
        baselines = self._baselines
        covariate_columns = self._baselines.covariate_columns
        if not formula.scores:
            added_columns = tuple(self._get_term_columns(formula.terms))
            return np.concatenate(
                [
                    baselines.predict_mean((fold,), added_columns, fold)
                    - baselines.predict_mean((fold,), covariate_columns, fold)
                    for fold in self._folds
                ]
            )
        term_columns = [
            0,
            *(index for index in self._get_term_columns(formula.terms) if index not in covariate_columns),
        ]
        fits = sorted(
            set.intersection(*(set(next(iter(self._trait_models.scores[model].values()))) for model in formula.scores))
        )

        def build_design(held_out: HeldOutFolds, fold: int) -> np.ndarray:
            scores = [self._get_score(name, setting, held_out, fold) for name in formula.scores]
            return np.column_stack([baselines.design[fold][:, term_columns], *scores])

        def predict_fold(held_out: HeldOutFolds, fold: int) -> np.ndarray:
            inner_folds = [other for other in held_out if other != fold]
            target = np.concatenate(
                [
                    baselines.values[inner_fold] - baselines.predict_mean(held_out, covariate_columns, inner_fold)
                    for inner_fold in inner_folds
                ]
            )
            inner_design = np.vstack([build_design(held_out, inner_fold) for inner_fold in inner_folds])
            return build_design(held_out, fold) @ fit_regression(inner_design, target, False)

        return np.concatenate(
            [
                np.mean([predict_fold(fit, fold) for fit in fits if fold in fit and len(fit) > 1], axis=0)
                for fold in self._folds
            ]
        )

    def _evaluate_out_of_sample(self, formula: Formula, setting: Setting) -> dict[str, float]:
        """Evaluate the averaged predictions of `formula`. R2 is the square of r, or 0 if r is negative."""
        baselines = self._baselines
        formulas = {"model": formula, "against": formula.null_formula}
        baseline = np.concatenate(
            [baselines.predict_mean((fold,), baselines.covariate_columns, fold) for fold in self._folds]
        )
        predicted = {
            name: baseline + self.predict_averaged_increment(model_formula, setting)
            for name, model_formula in formulas.items()
            if model_formula
        }
        table = pd.DataFrame({"trait": "", "observed": self._values, "baseline": baseline, **predicted})
        _, accuracy = next(iterate_accuracies(table, ["model"], (), True))
        row = {"r2": accuracy.clipped_r**2, "r": accuracy.r, **accuracy.compute_interval()}
        if formula.null_formula:
            row["p"] = compare_models(table, list(predicted))["p"].iloc[0]
        return row

    def iterate_table_rows(self, name: str, table: RefitTableOptions) -> Iterator[dict[str, Any]]:
        """Yield a row for each formula of `table` and each setting that it reports."""
        trait = self._baselines.trait
        case_fraction = float(self._values.mean())
        for formula in parse_formulas({name: table}):
            settings = max((list(self._trait_models.scores[model]) for model in formula.scores), key=len, default=[()])
            for setting in settings if table.settings == "all" else settings[-1:]:
                if table.design == AVERAGED:
                    row = self._evaluate_out_of_sample(formula, setting)
                else:
                    row = self._evaluate_in_sample(formula, setting)
                if trait.is_binary:
                    row["r2_liability"] = compute_liability_r2(
                        row["r2"], self._prevalence or case_fraction, case_fraction
                    )
                numeric_values = [value for _, value in setting if not isinstance(value, str)]
                yield {
                    "table": name,
                    "design": table.design,
                    "trait": trait.name,
                    "model": str(formula),
                    "against": str(formula.null_formula or Formula((), ())),
                    "setting": format_setting(dict(setting)) or None,
                    "value": numeric_values[-1] if numeric_values else np.nan,
                    "n": len(self._values),
                    **row,
                }

    def iterate_pc_r2_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each stored score, at its last setting, with its R2 on each PC and on all PCs."""
        design_columns = self._baselines.trait.design.columns
        pc_indices = {column.name: index for index, column in enumerate(design_columns) if column.term == PCS_TERM}
        if not pc_indices:
            return
        regressors = {name: [0, index] for name, index in pc_indices.items()} | {"all": [0, *pc_indices.values()]}
        for model in self._trait_models.scores:
            score = self._pool_scores((model,), ())[:, 0]
            r2 = dict.fromkeys(regressors, 0.0)
            if sum_of_squares := len(score) * score.var():
                for name, columns in regressors.items():
                    r2[name] = 1 - _compute_residual_sum_of_squares(self._design[:, columns], score) / sum_of_squares
            yield {"trait": self._baselines.trait.name, "model": model, **r2}
