"""One trait's accuracy: overall, beyond the PCs, within families and by group."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from ooc.stats.regression import apply_inverse_link, fit_regression
from ooc.validation.evaluation.beyond_pcs import AdjustedScores, adjust_scores
from ooc.validation.evaluation.metrics import (
    Z_95,
    Accuracy,
    compute_auc,
    compute_correlation,
    compute_metrics,
    compute_r2,
    get_variance_inflation,
)
from ooc.validation.evaluation.risk import estimate_odds_ratio_per_sd, tabulate_risk
from ooc.validation.evaluation.within_families import MIN_DEGREES_OF_FREEDOM, center_within_families, count_families

BEYOND_PCS = "r_beyond_pcs"
WITHIN_FAMILY = "r_within_family"
_PC_COLUMNS = [BEYOND_PCS, f"{BEYOND_PCS}_low", f"{BEYOND_PCS}_high", "p_beyond_pcs", "r2_over_pcs", "r_pcs"]
_FAMILY_COLUMNS = [WITHIN_FAMILY, f"{WITHIN_FAMILY}_low", f"{WITHIN_FAMILY}_high", "r_family_mean", "families"]
_PRINTED_COLUMNS = ["n", "r", "r_low", "r_high", BEYOND_PCS, WITHIN_FAMILY, "r_as_given", "r2", "auc", "r2_liability"]
_PRINTED_GAIN_COLUMNS = [*_PC_COLUMNS[1:-1], "auc_over_pcs", "odds_ratio_per_sd"]
_MIN_GROUP_SIZE = 10
_R2_DECIMALS = 12  # so that a model of the PCs alone gains exactly 0
_MIN_PROBABILITY = 1e-12  # keeps log odds finite


@dataclass(frozen=True)
class EvaluationReferences:
    """The ancestry and family data that models are compared with. Each array has a row for each prediction."""

    pcs: np.ndarray | None = None  # (rows, PCs)
    pc_baseline: np.ndarray | None = None  # prediction from covariates and PCs; default: regressed in these rows
    families: np.ndarray | None = None  # non-negative integer labels
    family_means: np.ndarray | None = None  # of observed - baseline, among relatives in the training set
    family_fold_scores: np.ndarray | None = None  # (rows, 1 + models): observed and models - baseline, by family folds

    def select_rows(self, rows: np.ndarray) -> Self:
        arrays = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(None if array is None else array[rows] for array in arrays))


@dataclass(frozen=True)
class TraitEvaluation:
    metrics: pd.DataFrame  # a row for each model
    risk: pd.DataFrame  # a row for each model and stratum; empty for a quantitative trait


@dataclass(frozen=True)
class _Evaluator:
    """Computes the columns that compare one trait's models with `references`."""

    table: pd.DataFrame
    models: Sequence[str]
    references: EvaluationReferences
    binary: bool
    external_models: Collection[str]
    cross_validated: bool

    def get_column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy(float)

    def get_fold_indices(self) -> np.ndarray:
        return pd.factorize(self.table["fold"])[0] if "fold" in self.table else np.zeros(len(self.table), int)

    def apply_link(self, predictions: np.ndarray) -> np.ndarray:
        return logit(predictions.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)) if self.binary else predictions

    def predict_reference(self) -> np.ndarray:
        """Return the prediction from the covariates and any PCs."""
        baseline = self.get_column("baseline")
        if self.references.pcs is None:
            return baseline
        if self.references.pc_baseline is not None:
            return self.references.pc_baseline
        design = np.column_stack([np.ones(len(baseline)), self.apply_link(baseline), self.references.pcs])
        return apply_inverse_link(
            design @ fit_regression(design, self.get_column("observed"), self.binary), self.binary
        )

    def adjust_within_folds(self, reference: np.ndarray, pcs: np.ndarray | None) -> AdjustedScores:
        """Residualise the trait and each model's link-scale increment on `reference`'s PC term and `pcs`."""
        baseline_link = self.apply_link(self.get_column("baseline"))
        scores = self.apply_link(self.table[list(self.models)].to_numpy(float)) - baseline_link[:, None]
        # The PC term also changes the covariates' coefficients, so it is not in the span of the PCs.
        pc_term = (self.apply_link(reference) - baseline_link)[:, None]
        regressors = pc_term if pcs is None else np.hstack([pcs, pc_term])
        folds = self.get_fold_indices()
        fold_rows = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
        return adjust_scores(self.get_column("observed") - reference, scores, regressors, fold_rows)

    def get_inflation(self, model: str) -> float:
        return get_variance_inflation(model, self.external_models, self.cross_validated)

    def correlate_residuals(
        self, name: str, model: str, target: np.ndarray, score: np.ndarray, degrees_of_freedom: int
    ) -> tuple[dict[str, float], float]:
        """Return the columns `name`, `name_low` and `name_high`, and the p-value.

        `score` has unit variance on `degrees_of_freedom`, except in rows where the model adds nothing.
        """
        accuracy = Accuracy.from_standardized(
            target * np.sqrt(len(target)) / (np.linalg.norm(target) or np.inf),
            score * np.sqrt(len(target) / max(degrees_of_freedom, 1)),
            self.get_inflation(model),
            self.cross_validated,
            degrees_of_freedom + 1,
        )
        interval = accuracy.compute_interval()
        return {name: accuracy.r, f"{name}_low": interval["r_low"], f"{name}_high": interval["r_high"]}, interval["p"]

    def compare_with_pcs(self, reference: np.ndarray, center: bool) -> pd.DataFrame:
        """Return each model's r beyond the PCs and its gains over the prediction `reference`; NaN without PCs."""
        columns = [*_PC_COLUMNS, "auc_over_pcs"] if self.binary else _PC_COLUMNS
        if self.references.pcs is None:
            return pd.DataFrame(np.nan, range(len(self.models)), columns)
        adjusted = self.adjust_within_folds(reference, self.references.pcs)
        observed = self.get_column("observed")
        baseline = self.get_column("baseline")
        reference_r = compute_correlation(observed - baseline, reference - baseline)
        reference_r2 = compute_r2(observed, reference, baseline, center)
        reference_auc = compute_auc(observed == 1, reference)[0] if self.binary else np.nan
        rows = []
        for model, score in zip(self.models, adjusted.scores.T, strict=True):
            predicted = self.get_column(model)
            row, p = self.correlate_residuals(BEYOND_PCS, model, adjusted.target, score, adjusted.degrees_of_freedom)
            r2_gain = round(compute_r2(observed, predicted, baseline, center) - reference_r2, _R2_DECIMALS)
            row |= {"p_beyond_pcs": p, "r2_over_pcs": r2_gain, "r_pcs": reference_r}
            if self.binary:
                row["auc_over_pcs"] = compute_auc(observed == 1, predicted)[0] - reference_auc
            rows.append(row)
        return pd.DataFrame(rows, columns=columns)

    def estimate_risks(self, reference: np.ndarray, prevalence: float | None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the odds ratio per SD of each model's score, and the rows of risk.tsv.

        Only the PC term is regressed out within folds. Doing so for every PC would remove enough of the score's
        variance to attenuate an odds ratio.
        """
        observed = self.get_column("observed")
        design = np.ones((len(observed), 1))
        if self.references.pcs is not None:
            design = np.hstack([design, self.references.pcs])
        scores = self.adjust_within_folds(reference, None).scores
        scores = adjust_scores(observed, scores, design[:, 1:], [np.arange(len(observed))]).scores
        design = np.column_stack([design, self.apply_link(reference)])
        odds_ratios = []
        risk_rows = []
        for model, score in zip(self.models, scores.T, strict=True):
            critical_value = Z_95 * np.sqrt(self.get_inflation(model))
            odds_ratios.append(estimate_odds_ratio_per_sd(observed, score, design, critical_value))
            strata = tabulate_risk(observed, score, prevalence, critical_value)
            risk_rows += [{"trait": self.table["trait"].iloc[0], "model": model, **row} for row in strata]
        return pd.DataFrame(odds_ratios), pd.DataFrame(risk_rows)

    def compare_with_families(self) -> pd.DataFrame:
        """Return each model's r within families and the r of family means; NaN if there are no families."""
        families = self.references.families
        family_means = self.references.family_means
        if families is None or not (family_count := count_families(families)):
            return pd.DataFrame(np.nan, range(len(self.models)), _FAMILY_COLUMNS)
        values = self.table[["observed", *self.models]].to_numpy(float) - self.get_column("baseline")[:, None]
        common_columns: dict[str, float] = {"families": family_count}
        if family_means is not None and family_means.any():
            common_columns["r_family_mean"] = compute_correlation(values[:, 0], family_means)
        folds = self.get_fold_indices()
        if self.references.family_fold_scores is not None:
            values = self.references.family_fold_scores
            folds = np.zeros_like(folds)
        centered, degrees_of_freedom = center_within_families(values, families, folds)
        if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
            return pd.DataFrame([common_columns] * len(self.models), columns=_FAMILY_COLUMNS)
        norms = np.linalg.norm(centered, axis=0)
        centered *= np.sqrt(degrees_of_freedom) / np.where(norms > 1e-9 * norms[0], norms, np.inf)
        rows = [
            common_columns
            | self.correlate_residuals(WITHIN_FAMILY, model, centered[:, 0], score, degrees_of_freedom)[0]
            for model, score in zip(self.models, centered.T[1:], strict=True)
        ]
        return pd.DataFrame(rows, columns=_FAMILY_COLUMNS)


def evaluate_trait(
    table: pd.DataFrame,
    models: Sequence[str],
    references: EvaluationReferences,
    *,
    binary: bool = False,
    prevalence: float | None = None,
    external_models: Collection[str] = (),
    cross_validated: bool = True,
    center: bool = False,
) -> TraitEvaluation:
    """Compute all columns of metrics.tsv and risk.tsv from `table`, which has one trait's predictions.

    `table`, `external_models`, `cross_validated` and `center` are as for `compute_metrics`. A column whose `references`
    are absent is NaN.
    """
    trait = table["trait"].iloc[0]
    center = center or not cross_validated
    evaluator = _Evaluator(table, models, references, binary, external_models, cross_validated)
    reference = evaluator.predict_reference()
    prevalences = {trait: prevalence} if binary else {}
    tables = [
        compute_metrics(
            table, models, prevalences, external_models=external_models, cross_validated=cross_validated, center=center
        ),
        evaluator.compare_with_pcs(reference, center),
        evaluator.compare_with_families(),
    ]
    if not binary:
        return TraitEvaluation(pd.concat(tables, axis=1), pd.DataFrame())
    odds_ratios, risk = evaluator.estimate_risks(reference, prevalence)
    return TraitEvaluation(pd.concat([*tables, odds_ratios], axis=1), risk)


def evaluate_groups(
    table: pd.DataFrame,
    models: Sequence[str],
    references: EvaluationReferences,
    groupings: Mapping[str, pd.Categorical],
    **options: Any,
) -> pd.DataFrame:
    """Compute one trait's metrics in each group of each of `groupings`, which label the rows of `table`.

    `options` are those of `evaluate_trait`. R2 ignores each group's mean.
    A group of under 10 rows, or in which the trait is constant, gets only its n.
    """
    options["center"] = True
    tables = []
    for grouping, labels in groupings.items():
        for code in np.unique(labels.codes):
            rows = np.flatnonzero(labels.codes == code)
            metrics = pd.DataFrame({"trait": table["trait"].iloc[0], "model": models, "n": len(rows), "r": np.nan})
            if len(rows) >= _MIN_GROUP_SIZE and table["observed"].iloc[rows].nunique() > 1:
                group_references = references.select_rows(rows)
                metrics = evaluate_trait(table.iloc[rows], models, group_references, **options).metrics
            metrics.insert(1, "group", labels.categories[code])
            metrics.insert(3, "grouping", grouping)
            tables.append(metrics)
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def select_printed_columns(metrics: pd.DataFrame, columns: Sequence[str] = _PRINTED_COLUMNS) -> pd.DataFrame:
    """Return the key columns of `metrics` and those of `columns` that are not all NaN."""
    return metrics.filter(["trait", "group", "model", *columns]).dropna(axis=1, how="all")


def build_printed_tables(metrics: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the accuracy table and, if any is known, a table of gains: together they are too wide for a terminal."""
    tables = [select_printed_columns(metrics)]
    if metrics.filter(_PRINTED_GAIN_COLUMNS).notna().any(axis=None):
        tables.append(select_printed_columns(metrics, _PRINTED_GAIN_COLUMNS))
    return tables
