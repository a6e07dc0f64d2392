"""Selection of a predictor's setting for one outer fit, from its inner predictions alone."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ooc.errors import InputError
from ooc.predictors.protocol import Fit, TuningStep
from ooc.validation.splits.folds import NestedSplit
from ooc.validation.training.baselines import Baselines, DesignColumns, HeldOutFolds
from ooc.validation.training.curves import AccuracyCurve
from ooc.validation.training.increments import (
    PredictionIncrement,
    compute_term_increment,
    fit_nonnegative_weights,
    get_held_out_by_fold,
    sum_increments,
)

_MAX_SIGNIFICANTLY_WORSE_STEPS = 2  # consecutive steps more than a standard error below the path's best gain
_MAX_STEPS_WITHOUT_IMPROVEMENT = 8  # consecutive steps, however small their decline
_MIN_Z_TO_NEGATE = 3.0  # a score that is unrelated to the trait exceeds this in 0.13% of training sets


def _is_clearly_negative(score: np.ndarray, residual: np.ndarray) -> bool:
    """Test `score` for a negative association with `residual`, with the larger of the usual and the robust variance."""
    score = score - score.mean()
    residual = residual - residual.mean()
    products = score * residual
    variance = max((score @ score) * residual.var(), len(products) * products.var())
    return bool(products.sum() < -_MIN_Z_TO_NEGATE * np.sqrt(variance))


@dataclass
class _EarlyStopping:
    """Stops a path of settings once its inner validation accuracy is past its maximum."""

    best_gain: float = -np.inf
    best_predictions: np.ndarray | None = None  # the inner predictions that gave `best_gain`
    min_error: float = np.inf
    steps_without_improvement: int = 0
    significantly_worse_steps: int = 0

    @property
    def is_active(self) -> bool:
        return (
            self.significantly_worse_steps < _MAX_SIGNIFICANTLY_WORSE_STEPS
            and self.steps_without_improvement < _MAX_STEPS_WITHOUT_IMPROVEMENT
        )

    def record_step(self, predictions: np.ndarray, gain: float, error: float, residual_variance: float) -> None:
        """Update the counters with one step's inner `predictions`.

        `gain` is the reduction in squared error after rescaling the score. `error` is the squared error before
        rescaling, up to a constant: it still improves while a score only grows in scale.
        The difference of two gains has the variance 4 `residual_variance` |difference in predictions|^2.
        """
        if gain > self.best_gain or error < self.min_error:
            self.steps_without_improvement = 0
            self.significantly_worse_steps = 0
        else:
            self.steps_without_improvement += 1
            standard_error = 2 * np.sqrt(residual_variance) * np.linalg.norm(predictions - self.best_predictions)
            if self.best_gain - gain > standard_error:
                self.significantly_worse_steps += 1
            else:
                self.significantly_worse_steps = 0
        if gain > self.best_gain:
            self.best_gain = gain
            self.best_predictions = predictions.astype(np.float32)
        self.min_error = min(self.min_error, error)
        if not self.is_active:
            self.best_predictions = None


class _SelectedStep(NamedTuple):
    """The best step of one source."""

    gain: float  # the reduction in the inner squared error
    setting: Mapping[str, float | str]
    variant_count: int
    increment: PredictionIncrement  # unscaled
    sign: float


class TunedModel(NamedTuple):
    """One outer fit at its selected setting."""

    increment: PredictionIncrement  # the added terms plus the scaled score
    scale: float
    setting: Mapping[str, float | str]
    variant_count: int


@dataclass
class Tuner:
    """Receives the steps of one model for one outer fit, and keeps the steps with the best inner predictions."""

    baselines: Baselines
    split: NestedSplit
    fits: Mapping[HeldOutFolds, Fit]
    added_columns: DesignColumns
    rescale: bool  # whether the score's scale is fitted on the inner folds
    curve: AccuracyCurve
    may_negate: bool = False  # whether a score that is clearly negatively associated is used with its sign reversed
    max_source_count: int = 1  # of the sources whose best step is kept
    _selected_steps: dict[str | None, _SelectedStep] = field(default_factory=dict)  # by source, best first
    _early_stopping: dict[Hashable, _EarlyStopping] = field(default_factory=dict)
    _inner_residuals: dict[int, np.ndarray] = field(default_factory=dict)  # by fold, from the first step to the last

    def _get_inner_residuals(self) -> dict[int, np.ndarray]:
        """Return, for each inner fold, the trait minus its prediction from the added terms alone."""
        if not self._inner_residuals:
            self._inner_residuals = {
                fold: self.baselines.values[fold] - self.baselines.predict_mean(held_out, self.added_columns, fold)
                for fold, held_out in self.split.inner.items()
            }
        return self._inner_residuals

    def is_path_active(self, path: Hashable) -> bool:
        return path not in self._early_stopping or self._early_stopping[path].is_active

    def record_step(self, step: TuningStep) -> None:
        """Evaluate `step` on the inner folds, update early stopping and the curve, and keep the step if it is best."""
        baselines = self.baselines
        split = self.split
        outer_fit = self.fits[self.split.outer]
        if outer_fit not in step.scores or not self.is_path_active(step.path):
            return
        by_fold = {
            fold: baselines.residualize_score(step.scores[self.fits[held_out]], held_out, self.added_columns, fold)
            for fold, held_out in get_held_out_by_fold(split).items()
        }
        cross_product = score_sum_of_squares = residual_sum_of_squares = 0.0
        residuals = self._get_inner_residuals()
        for fold, residual in residuals.items():
            cross_product += by_fold[fold] @ residual
            score_sum_of_squares += by_fold[fold] @ by_fold[fold]
            residual_sum_of_squares += residual @ residual
        slope = max(cross_product, 0.0) / score_sum_of_squares if score_sum_of_squares else 0.0
        if self.may_negate and cross_product < 0:
            inner_score = np.concatenate([by_fold[fold] for fold in split.inner])
            if _is_clearly_negative(inner_score, np.concatenate(list(residuals.values()))):
                slope = cross_product / score_sum_of_squares
        gain = slope * cross_product  # the reduction in the inner squared error
        score = step.scores[outer_fit]
        if step.path is not None and split.inner:
            error = 0.0 if baselines.trait.is_binary else score_sum_of_squares - 2 * cross_product
            predictions = slope * np.concatenate([by_fold[fold] for fold in split.inner])
            residual_variance = max(residual_sum_of_squares - gain, 0.0) / len(predictions)
            self._early_stopping.setdefault(step.path, _EarlyStopping()).record_step(
                predictions, gain, error, residual_variance
            )
        for fold in split.outer:
            self.curve.record_fold(
                step.setting, fold, by_fold[fold], slope if self.rescale else 1.0, score.variant_count
            )
        if gain > self._get_required_gain(step.source):
            weights = None
            if not split.outer:
                if step.get_weights is None:
                    raise InputError(f"{self.curve.model} can be evaluated, but has no weights per variant to save.")
                weights = step.get_weights(outer_fit)
            increment = PredictionIncrement(
                by_fold, -baselines.regress_score(score, split.outer, self.added_columns), weights
            )
            self._selected_steps[step.source] = _SelectedStep(
                gain, step.setting, score.variant_count, increment, -1.0 if slope < 0 else 1.0
            )
            ranked_steps = sorted(self._selected_steps.items(), key=lambda item: -item[1].gain)
            self._selected_steps = dict(ranked_steps[: self.max_source_count])

    def _get_required_gain(self, source: str | None) -> float:
        """Return the gain that a step of `source` must exceed to be kept."""
        if source in self._selected_steps:
            return self._selected_steps[source].gain
        if len(self._selected_steps) < self.max_source_count:
            return -np.inf
        return min(step.gain for step in self._selected_steps.values())

    def _scale_step(self, step: _SelectedStep, term_increment: PredictionIncrement) -> TunedModel:
        signed_increment = step.increment if step.sign > 0 else sum_increments([step.increment], [step.sign])
        factors, constant = (
            fit_nonnegative_weights([signed_increment], self.baselines, self.split, self.added_columns)
            if self.rescale
            else ([1.0], 0.0)
        )
        increment = sum_increments([term_increment, signed_increment], [1.0, factors[0]], constant)
        return TunedModel(increment, step.sign * float(factors[0]), step.setting, step.variant_count)

    def build_models(self) -> dict[str | None, TunedModel]:
        """Return the tuned model of each kept source, best first. Without any step, it is the added terms alone."""
        self._inner_residuals = {}
        term_increment = compute_term_increment(self.baselines, self.split, self.added_columns)
        models = {source: self._scale_step(step, term_increment) for source, step in self._selected_steps.items()}
        return models or {None: TunedModel(term_increment, 0.0, {}, 0)}
