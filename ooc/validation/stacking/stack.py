"""Stacking: a weighted combination of models, fitted on their inner predictions.

Weights estimated from a few hundred samples add more variance than they remove bias, and so does selecting the member
that is best on those samples. The weights are therefore shrunk toward an anchor, a combination that is usually near
the best. The shrinkage decreases as the likelihood ratio against the anchor increases.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ooc.predictors.model_specs import ANCESTRY, ModelSpec
from ooc.validation.splits.folds import NestedSplit
from ooc.validation.stacking.anchor import (
    select_cohort_anchors,
    weight_cohort_anchors,
    weight_cohort_and_external,
    weight_scores,
    weight_separate_and_joint,
)
from ooc.validation.stacking.inner_data import InnerData
from ooc.validation.training.baselines import Baselines
from ooc.validation.training.increments import PredictionIncrement, fit_nonnegative_weights, sum_increments

# The anchor has all the weight until the likelihood ratio statistic exceeds this plus the number of members.
_BASE_LIKELIHOOD_RATIO_THRESHOLD = 12


class _Members:
    """The members of one outer fit's stack. A combination of them is a vector of factors, one for each member."""

    def __init__(self, increments: Mapping[str, PredictionIncrement], specs: Sequence[ModelSpec]) -> None:
        self.increments = list(increments.values())
        specs_by_name = {spec.name: spec for spec in specs}
        self.specs = [specs_by_name[name] for name in increments]
        self.unit_factors = dict(zip(increments, np.eye(len(increments)), strict=True))
        self.term_factors = self.unit_factors.get(ANCESTRY, np.zeros(len(increments)))
        self._terms = specs_by_name[ANCESTRY].added_terms if ANCESTRY in increments else ()

    def combine(self, factors: np.ndarray) -> PredictionIncrement:
        """Return the combination `factors` without weights per variant, on the folds that its members all have."""
        indices = np.flatnonzero(factors) if factors.any() else [self._find_most_folds()]
        increments = [
            PredictionIncrement(self.increments[index].by_fold, self.increments[index].coefficients)
            for index in indices
        ]
        return sum_increments(increments, factors[indices].tolist())

    def _find_most_folds(self) -> int:
        return int(np.argmax([len(increment.by_fold) for increment in self.increments]))

    def remove_terms(self, spec: ModelSpec) -> np.ndarray:
        """Return the factors of the member `spec`, less the PC terms if it predicts them."""
        has_terms = spec.added_terms == self._terms or not (spec.added_terms or spec.adjusted_terms or spec.is_external)
        return self.unit_factors[spec.name] - has_terms * self.term_factors


def _compute_anchor(members: _Members, data: InnerData, baselines: Baselines, split: NestedSplit) -> np.ndarray | None:
    """Return the anchor's factors, or None if no member can be one."""
    deviances = {
        spec.name: data.compute_deviance(increment)
        for spec, increment in zip(members.specs, members.increments, strict=True)
    }
    cohort_specs = select_cohort_anchors(members.specs, deviances)
    cohort_units = [members.unit_factors[spec.name] for spec in cohort_specs]
    cohort_increments = list(map(members.combine, cohort_units))
    cohort_weights = weight_cohort_anchors(cohort_specs, cohort_increments, data) if cohort_specs else None
    if not any(spec.is_external or spec.refits_gwas for spec in members.specs):
        return None if cohort_weights is None else cohort_weights @ np.array(cohort_units)
    terms = members.combine(members.term_factors)

    def add_scores(score_specs: Sequence[ModelSpec]) -> np.ndarray:
        """Return the factors of the cohort's anchor combined with the scores of `score_specs`."""
        external = np.zeros(len(members.specs))
        if score_specs:
            score_factors = np.array([members.remove_terms(spec) for spec in score_specs])
            external = weight_scores(list(map(members.combine, score_factors)), terms, baselines, split) @ score_factors
        if cohort_weights is None:
            return members.term_factors + external
        cohort = cohort_weights @ np.array([members.remove_terms(spec) for spec in cohort_specs])
        cohort_factor, external_factor = weight_cohort_and_external(
            members.combine(cohort), members.combine(external), terms, data
        )
        return members.term_factors + cohort_factor * cohort + external_factor * external

    # Without a cohort anchor, a model such as `prs` is weighted like an external score.
    separate_specs = [
        spec
        for spec in members.specs
        if spec.is_external or (spec.predictor and not cohort_specs and not spec.refits_gwas)
    ]
    separate = add_scores(separate_specs)
    joint_specs = [spec for spec in members.specs if spec.refits_gwas]
    if not joint_specs:
        return separate
    joint = add_scores([*separate_specs, *joint_specs])
    return weight_separate_and_joint(members.combine(separate), members.combine(joint), data) @ [separate, joint]


def stack_models(
    increments: Mapping[str, PredictionIncrement], specs: Sequence[ModelSpec], baselines: Baselines, split: NestedSplit
) -> tuple[PredictionIncrement, dict[str, float]]:
    """Combine `increments`, which `specs` define, for one outer fit. Return the combination and each member's factor.

    External scores are independent evidence, so their factors may sum to over 1. Each includes the PC terms, and the
    member `ancestry` takes the surplus back: its factor is the only one that can be negative.
    """
    members = _Members(increments, specs)
    basis = np.array(
        [members.remove_terms(spec) if spec.is_external else members.unit_factors[spec.name] for spec in members.specs]
    )
    columns = list(map(members.combine, basis))
    basis_factors, constant = fit_nonnegative_weights(columns, baselines, split, baselines.covariate_columns)
    factors = basis_factors @ basis
    data = InnerData.from_increments(members.increments, baselines, split)
    if (anchor := _compute_anchor(members, data, baselines, split)) is not None:
        unshrunk = sum_increments(columns, basis_factors.tolist(), constant)
        anchored = members.combine(anchor)
        likelihood_ratio = data.compute_deviance(anchored) - data.compute_deviance(unshrunk)
        likelihood_ratio /= data.estimate_design_effect(anchored)
        threshold = _BASE_LIKELIHOOD_RATIO_THRESHOLD + len(columns)
        shrinkage = (threshold / max(likelihood_ratio, threshold)) ** 2
        factors = (1 - shrinkage) * factors + shrinkage * anchor
        constant *= 1 - shrinkage
    combined = sum_increments(members.increments, factors.tolist(), constant)
    return combined, dict(zip(increments, factors.tolist(), strict=True))
