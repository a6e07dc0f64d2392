"""The anchor of a stack: the weights that it has until the inner folds give clear evidence for others.

Models trained on the cohort estimate the same quantity from the same data, so the anchor averages the adaptive ones.
External scores bring independent data, so they are added to that average, with weights that depend on their accuracy.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from scipy.special import softmax

from ooc.predictors.model_specs import ModelSpec
from ooc.validation.splits.folds import NestedSplit
from ooc.validation.stacking.inner_data import InnerData
from ooc.validation.training.baselines import Baselines
from ooc.validation.training.increments import PredictionIncrement, fit_nonnegative_weights, sum_increments

_ANCHOR_DEVIANCE_OFFSET = 3  # about the deviance by which tuning on the inner folds favors a member there
# Averaged models are weighted by this power of their inner likelihood. It is small, because the average of two models
# usually beats both: the better one gets over 90% only when it leads by a deviance of 90.
_LIKELIHOOD_POWER = 1 / 20
# A multi-trait model has further data, so it can be far better than that average: a deviance of 18 gives it 90%.
_MULTITRAIT_LIKELIHOOD_POWER = 1 / 4
# A joint fit is the better model if its GWAS is of the same trait, and otherwise the worse: the likelihood decides.
_JOINT_LIKELIHOOD_POWER = 1 / 2
_CALIBRATION_ERROR = 0.1  # prior standard deviation of the trait's slope on a model trained on the cohort


def _is_multitrait(spec: ModelSpec) -> bool:
    return spec.predictor is not None and spec.predictor.unwrap().is_multitrait


def select_cohort_anchors(specs: Sequence[ModelSpec], deviances: Mapping[str, float]) -> list[ModelSpec]:
    """Return the `specs` to average, which may be none. `deviances` has the inner deviance of each by name.

    They are the adaptive predictors of the highest priority, with PC terms and unadjusted, and any multi-trait
    predictor, whose other traits are evidence that the rest lack. Without an adaptive one, it is the spec with the
    lowest deviance among those that have a priority.
    """
    predictors = {spec.name: spec.predictor for spec in specs if spec.predictor and spec.predictor.stack_priority}
    candidates = sorted((spec for spec in specs if spec.name in predictors), key=lambda spec: deviances[spec.name])
    if not candidates:
        return []

    def get_rank(spec: ModelSpec) -> tuple[float, bool]:
        return predictors[spec.name].stack_priority, spec.predicts_ancestry

    preferred = max(candidates, key=lambda spec: (get_rank(spec), bool(spec.added_terms)))
    if not predictors[preferred.name].is_adaptive:
        is_preferred_best = deviances[preferred.name] - _ANCHOR_DEVIANCE_OFFSET <= deviances[candidates[0].name]
        return [preferred if is_preferred_best else candidates[0]]
    anchors: dict[tuple[type, bool], ModelSpec] = {}  # of several settings of one predictor, the lowest deviance
    for spec in candidates:
        predictor = predictors[spec.name]
        is_preferred = predictor.is_adaptive and get_rank(spec) == get_rank(preferred)
        if is_preferred or (_is_multitrait(spec) and spec.predicts_ancestry == preferred.predicts_ancestry):
            anchors.setdefault((type(predictor.unwrap()), bool(spec.added_terms)), spec)
    return list(anchors.values())


def _weight_by_likelihood(increments: Sequence[PredictionIncrement], data: InnerData, power: float) -> np.ndarray:
    """Return factors that sum to 1, proportional to the inner likelihoods of `increments` to the `power`."""
    deviances = np.array([data.compute_deviance(increment) for increment in increments])
    design_effect = data.estimate_design_effect(increments[int(deviances.argmin())])
    return softmax(-power * deviances / (2 * design_effect))


def weight_cohort_anchors(
    specs: Sequence[ModelSpec], increments: Sequence[PredictionIncrement], data: InnerData
) -> np.ndarray:
    """Return a factor for each of `specs`, from `select_cohort_anchors`, given their `increments`. They sum to 1.

    The single-trait models are averaged, and so are the multi-trait ones. The two averages are then weighted.
    """
    is_multitrait = np.array([_is_multitrait(spec) for spec in specs])
    group_masks = [mask for mask in (~is_multitrait, is_multitrait) if mask.any()]
    group_factors = np.zeros((len(group_masks), len(specs)))
    for factors, mask in zip(group_factors, group_masks, strict=True):
        factors[mask] = _weight_by_likelihood(list(compress(increments, mask)), data, _LIKELIHOOD_POWER)
    averages = [sum_increments(increments, factors.tolist()) for factors in group_factors]
    return _weight_by_likelihood(averages, data, _MULTITRAIT_LIKELIHOOD_POWER) @ group_factors


def weight_separate_and_joint(separate: PredictionIncrement, joint: PredictionIncrement, data: InnerData) -> np.ndarray:
    """Return the factors, which sum to 1, of the anchors without and with the joint fits of a GWAS and the cohort."""
    return _weight_by_likelihood([separate, joint], data, _JOINT_LIKELIHOOD_POWER)


def weight_scores(
    scores: Sequence[PredictionIncrement], terms: PredictionIncrement, baselines: Baselines, split: NestedSplit
) -> np.ndarray:
    """Return a non-negative factor for each of `scores`, which are scaled to the trait and are added to `terms`.

    Of k scores, those with a chi-square under log k are dropped. The others' joint fit is shrunk as by James and Stein.
    """
    data = InnerData.from_increments([*scores, terms], baselines, split)
    offset = data.get_predictions(terms)

    def compute_chi_square(increment: PredictionIncrement) -> float:
        """Return the Wald statistic of `increment`, whose slope is 1."""
        predictions = data.get_predictions(increment)
        return data.compute_score_test(offset + predictions, predictions - predictions.mean())[1]

    factors = np.zeros(len(scores))
    indices = [index for index, score in enumerate(scores) if compute_chi_square(score) > math.log(len(scores))]
    if indices:
        selected = [scores[index] for index in indices]
        factors[indices] = fit_nonnegative_weights(selected, baselines, split, baselines.covariate_columns, terms)[0]
    chi_square = compute_chi_square(sum_increments(scores, factors.tolist()))
    return factors * max(0, 1 - np.count_nonzero(factors) / max(chi_square, 1e-300))


def weight_cohort_and_external(
    cohort: PredictionIncrement, external: PredictionIncrement, terms: PredictionIncrement, data: InnerData
) -> tuple[float, float]:
    """Return the factors of the scores `cohort` and `external`, which are both added to `terms`.

    A calibrated score's covariance with the trait is its own variance. So the optimal factors follow from the scores'
    covariance matrix, without phenotypes. That is the prior for the slope of the part of `cohort` that is uncorrelated
    with `external`, and the inner folds update it.
    """
    cohort_values, external_values = (
        values - values.mean() for values in map(data.get_predictions, [cohort, external])
    )
    if not external_values.any():
        return 1.0, 0.0
    covariance = cohort_values @ external_values
    regression_slope = covariance / (external_values @ external_values)
    residual = cohort_values - regression_slope * external_values
    cohort_squares = cohort_values @ cohort_values
    residual_squares = residual @ residual
    if residual_squares <= 1e-9 * cohort_squares:
        return 0.0, 1.0
    prior_mean = (cohort_squares - covariance) / residual_squares
    prior_precision = (residual_squares / (_CALIBRATION_ERROR * cohort_squares)) ** 2
    offset = data.get_predictions(terms) + data.get_predictions(external)
    score, information = data.compute_score_test(offset, residual)
    prior_precision *= data.estimate_design_effect(sum_increments([terms, external], [1, 1]))
    cohort_factor = float(np.clip((prior_precision * prior_mean + score) / (prior_precision + information), 0, 1))
    return cohort_factor, max(0.0, 1 - cohort_factor * regression_slope)
