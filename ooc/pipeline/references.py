"""Build the ancestry and family references that a plan's models are compared with, from its fitted baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ooc.genotypes.pedigree_samples import has_pedigree
from ooc.phenotypes.design import PCS_TERM, Trait
from ooc.pipeline.cohort_preparation import FilteredCohort, find_sample_indices
from ooc.pipeline.family_validation import predict_with_family_folds
from ooc.pipeline.training_plan import TrainingPlan
from ooc.predictors.record_effects import compute_record_offsets
from ooc.stats.regression import apply_inverse_link
from ooc.validation.evaluation.beyond_pcs import residualize_columns
from ooc.validation.evaluation.trait_metrics import EvaluationReferences
from ooc.validation.evaluation.within_families import (
    count_families,
    has_families,
    needs_family_folds,
    parse_family_ids,
    predict_family_means,
)
from ooc.validation.training.nested import TrainingCohort, TraitModels

_MIN_FAMILIES_PER_POPULATION = 5


class FamilyAssignment(NamedTuple):
    """The families within which accuracy is measured."""

    labels: np.ndarray  # a non-negative integer for each input sample
    source: str  # completes the sentence "Families were ..."
    predictions: Mapping[str, pd.DataFrame] = {}  # from family folds, for the traits whose own folds separate relatives

    def summarize(self) -> list[str]:
        sentences = [f"Families were {self.source}."]
        if self.predictions:
            sentences.append(
                "Few relatives share a fold, so accuracy within families is from a second cross-validation, "
                "which holds out whole families."
            )
        return sentences


def _label_singletons(labels: np.ndarray) -> np.ndarray:
    """Replace each -1 in `labels` by a unique label."""
    return np.where(labels < 0, labels.max() + 1 + np.arange(len(labels)), labels)


def select_families(
    plan: TrainingPlan, cohort: FilteredCohort, inferred_labels: np.ndarray | None
) -> FamilyAssignment | None:
    """Choose the first source that has families: --families, the pedigree, the FIDs, or `inferred_labels`.

    `inferred_labels` has a label for each input sample, or -1 where the sample was not compared. It overrides FIDs that
    each span many of its families, as the names of populations do.
    """
    if plan.options.families:
        assert plan.families is not None
        return FamilyAssignment(plan.families, f"read from {plan.options.families}")
    if has_pedigree(plan.genotypes) and plan.families is not None:
        is_grouped = has_families(plan.families[cohort.sample_indices])
        return FamilyAssignment(plan.families, "read from the pedigree, as full sibs") if is_grouped else None
    candidates = [
        FamilyAssignment(_label_singletons(labels), source)
        for labels, source in [
            (parse_family_ids(plan.genotypes.samples["FID"]), "read from FID"),
            (inferred_labels, "found from the genotypes"),
        ]
        if labels is not None and has_families(_label_singletons(labels)[cohort.sample_indices])
    ]
    counts = [count_families(candidate.labels[cohort.sample_indices]) for candidate in candidates]
    if len(candidates) == 2 and counts[1] >= _MIN_FAMILIES_PER_POPULATION * counts[0]:
        return candidates[1]
    return next(iter(candidates), None)


@dataclass(frozen=True)
class TraitBaselines:
    """The values that one trait's evaluation needs from its fits, copied so that the fits can be released."""

    trait: Trait  # observed in the tested samples only
    test_indices: np.ndarray  # indices of those among the input samples
    pc_baseline: np.ndarray  # their out-of-fold prediction from the covariates and PCs
    untested_indices: np.ndarray  # indices of the samples that only train, among the input samples
    untested_residuals: np.ndarray  # their trait minus its regression on the covariates

    @classmethod
    def from_trained(cls, plan: TrainingPlan, training_cohort: TrainingCohort, trait_models: TraitModels) -> Self:
        baselines = trait_models.baselines
        trait = baselines.trait
        input_indices = find_sample_indices(training_cohort.genotypes, plan.genotypes)
        tested_folds = [fold for fold, rows in enumerate(baselines.rows) if len(rows)]
        pc_baseline = np.zeros(len(input_indices))
        for fold in tested_folds:
            rows = baselines.rows[fold]
            pc_baseline[rows] = baselines.predict_mean((fold,), trait.design.get_column_indices([PCS_TERM]), fold)
            pc_baseline[rows] -= compute_record_offsets(trait, (fold,))[rows]
        values = plan.phenotypes.values[trait.name].to_numpy()[input_indices]
        values = values - compute_record_offsets(trait, (tested_folds[0],))
        is_untested = ~trait.is_observed & ~np.isnan(values) & trait.design.is_complete
        coefficients = baselines.get_coefficients((tested_folds[0],), baselines.covariate_columns)
        residuals = values[is_untested] - apply_inverse_link(
            trait.design.matrix[is_untested] @ coefficients, trait.is_binary
        )
        return cls(
            trait,
            input_indices[trait.is_observed],
            pc_baseline[trait.is_observed],
            input_indices[is_untested],
            residuals,
        )

    def get_design(self, columns: tuple[int, ...] | list[int]) -> np.ndarray:
        """Return `columns` of the design, for the tested samples."""
        return self.trait.design.matrix[np.ix_(self.trait.is_observed, np.array(columns))]

    def build_references(
        self, predictions: pd.DataFrame, families: FamilyAssignment | None, excludes_test_samples: bool
    ) -> EvaluationReferences:
        """Align the references with this trait's `predictions`. With `excludes_test_samples`, no test sample trains."""
        covariate_columns = self.trait.design.get_column_indices()
        pcs = labels = family_means = family_fold_scores = None
        if pc_columns := sorted({*self.trait.design.get_column_indices([PCS_TERM])} - {*covariate_columns}):
            pcs = residualize_columns(self.get_design(pc_columns), self.get_design(covariate_columns))
        if families:
            labels = families.labels[self.test_indices]
            is_untested = np.arange(len(self.test_indices) + len(self.untested_indices)) >= len(self.test_indices)
            family_means = predict_family_means(
                np.r_[predictions["observed"] - predictions["baseline"], self.untested_residuals],
                np.r_[labels, families.labels[self.untested_indices]],
                np.r_[1 + pd.factorize(predictions["fold"])[0], np.zeros(len(self.untested_indices), int)],
                is_untested | (not excludes_test_samples),
            )[~is_untested]
            if (table := families.predictions.get(self.trait.name)) is not None:
                values = table.loc[:, "observed":].drop(columns="baseline").to_numpy(float)
                family_fold_scores = values - table[["baseline"]].to_numpy(float)
        return EvaluationReferences(pcs, self.pc_baseline, labels, family_means, family_fold_scores)


def add_family_fold_predictions(
    families: FamilyAssignment,
    plan: TrainingPlan,
    cohort: FilteredCohort,
    tables: Sequence[pd.DataFrame],
    baselines: Sequence[TraitBaselines],
) -> FamilyAssignment:
    """Return `families` with `predictions` for the traits that need them. `tables` and `baselines` are by trait."""
    traits = [
        trait_baselines.trait.name
        for table, trait_baselines in zip(tables, baselines, strict=True)
        if needs_family_folds(families.labels[trait_baselines.test_indices], pd.factorize(table["fold"])[0])
    ]
    predictions = predict_with_family_folds(plan, cohort, families.labels) if traits else {}
    return families._replace(predictions={trait: table for trait, table in predictions.items() if trait in traits})
