"""The analyses that a study adds to cross-validation: group comparisons, refits, heritability and model series."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ooc.errors import InputError, format_suggestion
from ooc.genotypes.pedigree_samples import has_pedigree
from ooc.options.commands import RemlOptions
from ooc.phenotypes.design import COVARIATES_TERM, PCS_TERM
from ooc.phenotypes.reading import GROUP_TERM, build_group_term
from ooc.pipeline.cohort_preparation import FilteredCohort
from ooc.pipeline.cross_validation import evaluate_plan
from ooc.pipeline.cv_result import CvResult
from ooc.pipeline.heritability import estimate_heritability
from ooc.pipeline.holdout import TRAIN
from ooc.stats.group_tests import compare_groups
from ooc.study.experiments import StudyPlan
from ooc.validation.evaluation.notes import Note
from ooc.validation.evaluation.refits import Refitter
from ooc.validation.training.nested import TrainingCohort, TraitModels

STUDY_TABLE_NAMES = (
    "groups",
    "group_tests",
    "refits",
    "scores_and_pcs",
    "heritability",
    "series",
    "cohorts",
    "shared_variants",
)
Prevalences = Mapping[str, float | None]


def read_study_groups(plan: StudyPlan) -> pd.Series | None:
    """Return the group of each input sample, if any. Raise InputError if `reference_group` is not a group."""
    column = plan.options.group
    reference = plan.options.reference_group
    if column is None and reference is None:
        return None
    groups = build_group_term(plan.phenotypes.table, column).iloc[:, 0]
    if reference is not None and reference not in groups.cat.categories:
        raise InputError(
            f"reference_group = {reference!r} is not in {column}. {format_suggestion(reference, groups.cat.categories)}"
        )
    return groups


def _compare_groups(plan: StudyPlan, cohort: FilteredCohort) -> dict[str, list[Any]]:
    """Return the rows of groups.tsv and group_tests.tsv, by table name."""
    groups = read_study_groups(plan)
    group_rows = []
    test_rows = []
    if groups is not None:
        groups = groups.iloc[cohort.sample_indices].reset_index(drop=True)
        pcs = cohort.phenotypes.terms.get(PCS_TERM, pd.DataFrame(index=groups.index)).iloc[:, :2]
        for trait in cohort.phenotypes.build_traits():
            table, test = compare_groups(trait.values, trait.is_binary, groups, pcs, plan.options.reference_group)
            group_rows += [{"trait": trait.name, **row} for row in table.to_dict("records")]
            if test:
                test_rows.append({"trait": trait.name, **test})
    return {"groups": group_rows, "group_tests": test_rows}


def _estimate_record_heritability(plan: StudyPlan, cohort: FilteredCohort, prevalences: Prevalences) -> pd.DataFrame:
    """Estimate h2 from all records, as transformed for training. With a pedigree there are no PCs, as in `reml`."""
    from ooc.pipeline.record_heritability import estimate_record_heritability  # slow to import

    phenotypes = cohort.phenotypes
    records = phenotypes.records
    assert records is not None
    values = records.values.copy()
    for trait in phenotypes.build_traits():
        assert trait.records is not None
        design = trait.design
        if (transform_response := plan.create_response_transform(design)) and not trait.is_binary:
            is_used = values[trait.name].notna() & design.is_complete[records.sample_indices]
            covariates = trait.records.build_fixed_design(design.matrix[:, design.get_column_indices()])
            values.loc[is_used, trait.name] = transform_response(trait.records.values, covariates)
    omitted_terms = (GROUP_TERM, PCS_TERM) if has_pedigree(cohort.genotypes) else (GROUP_TERM,)
    terms = {name: frame for name, frame in phenotypes.terms.items() if name not in omitted_terms}
    records = replace(records, values=values)
    phenotypes = replace(
        phenotypes, values=records.compute_trait_means(cohort.genotypes.n_samples), terms=terms, records=records
    )
    options = RemlOptions(qc=False, pcs=0, seed=plan.options.seed)
    return estimate_record_heritability(cohort.genotypes, phenotypes, options, prevalences)[0]


def _estimate_test_heritability(plan: StudyPlan, cohort: FilteredCohort, prevalences: Prevalences) -> pd.DataFrame:
    """Estimate h2 in the test samples, given the covariates and PCs, of the traits as transformed for training."""
    traits = cohort.phenotypes.build_traits()
    is_test = plan.test_mask[cohort.sample_indices]
    design = traits[0].design
    responses = {}
    transform_response = plan.create_response_transform(design)
    for trait in traits:
        is_used = trait.is_observed & is_test
        values = responses[trait.name] = np.where(is_used, trait.values, np.nan)
        if transform_response and not trait.is_binary:
            covariate_matrix = design.matrix[np.ix_(is_used, np.array(design.get_column_indices()))]
            values[is_used] = transform_response(values[is_used], covariate_matrix)
    covariates = {
        f"covariate {index}": design.matrix[:, index]
        for index, column in enumerate(design.columns)
        if index and column.term != GROUP_TERM and np.ptp(design.matrix[is_test, index])
    }
    values_by_trait = pd.DataFrame(responses)
    terms = {COVARIATES_TERM: pd.DataFrame(covariates, index=values_by_trait.index)}
    phenotypes = replace(cohort.phenotypes, values=values_by_trait, terms=terms).select_rows(np.flatnonzero(is_test))
    options = RemlOptions(qc=False, pcs=0, seed=plan.options.seed)
    return estimate_heritability(cohort.genotypes.select(is_test), phenotypes, options, prevalences)[0]


def _tabulate_series(plan: StudyPlan, cohort: FilteredCohort, result: CvResult) -> list[dict[str, Any]]:
    """Return the accuracy of each model in a series: in all test samples and, if known, with and without a relative.

    External scores are included as references, without a key or value.
    """
    series_points = {spec.name: spec.series_point for spec in plan.specs if spec.series_point}
    external_models = [spec.name for spec in plan.specs if series_points and spec.is_external]
    points_by_model = {name: (name, None, None) for name in external_models} | series_points
    accuracy = pd.concat([result.metrics.assign(group="all"), result.tables.get("relatives")])
    rows = []
    for row in accuracy[["trait", "model", "group", "n", "r", "r_low", "r_high"]].to_dict("records"):
        if row["model"] in points_by_model:
            series, key, value = points_by_model[row["model"]]
            value = cohort.genotypes.n_variants if value == "all" else value
            rows.append({**row, "series": series, "key": key, "value": value})
    return rows


def _describe_design(plan: StudyPlan) -> list[str]:
    """Return notes on the roles of the cohorts, and on any procedure that biases accuracy upward."""
    options = plan.options
    notes = []
    if options.tune == "one-fold" and not plan.excludes_test_samples:
        notes.append("Settings were tuned in one training set, which holds the other test folds. That biases r upward.")
    if options.remove_outliers:
        notes.append(
            f"Samples beyond {options.remove_outliers:g} SD were removed from testing too, "
            "so the accuracy does not apply to all samples."
        )
    if options.cohorts and options.test is None:
        names = [cohort.name for cohort in plan.pool.cohorts]
        test_names = [name for name in names if plan.test_mask[plan.pool.get_sample_mask([name])].all()]
        training_names = [name for name in names if not (plan.excludes_test_samples and name in test_names)]
        tuning_names = training_names if plan.excludes_test_samples and plan.tuning_side == TRAIN else test_names
        if plan.test_mask.all():
            notes.append(f"Cross-validated within {', '.join(test_names)}.")
        else:
            notes.append(
                f"Trained on {', '.join(training_names)}; tuned on {', '.join(tuning_names)}; "
                f"tested on {', '.join(test_names)}."
            )
    return notes


def analyze_experiment(plan: StudyPlan, prevalences: Prevalences) -> CvResult:
    """Evaluate the models of `plan`, and add the study's tables and notes to the result."""
    cohort = plan.prepare_cohort()
    rows_by_table: dict[str, list[Any]] = {"refits": [], "scores_and_pcs": []}

    def collect_refit_rows(_: TrainingCohort, trait_models: TraitModels) -> None:
        refitter = Refitter(trait_models, prevalences.get(trait_models.baselines.trait.name))
        for name, table in (plan.options.tables or {}).items():
            rows_by_table["refits"] += refitter.iterate_table_rows(name, table)
        rows_by_table["scores_and_pcs"] += refitter.iterate_pc_r2_rows()

    cohort_labels = plan.pool.label_samples() if plan.options.cohorts else None
    result = evaluate_plan(
        plan, cohort, prevalences, collect_refit_rows if plan.options.tables else None, cohort_labels
    )
    rows_by_table |= _compare_groups(plan, cohort) | {"series": _tabulate_series(plan, cohort, result)}
    tables = {name: pd.DataFrame(rows) for name, rows in rows_by_table.items() if rows}
    if plan.options.heritability and plan.test_mask.all():
        estimate = _estimate_record_heritability if cohort.phenotypes.records else _estimate_test_heritability
        tables["heritability"] = estimate(plan, cohort, prevalences)
    if plan.options.cohorts:
        tables["cohorts"] = pd.DataFrame(
            [{"cohort": study_cohort.name, **study_cohort.filter_counts} for study_cohort in plan.pool.cohorts]
        )
        tables["shared_variants"] = plan.pool.tabulate_frequencies()
    return replace(
        result,
        tables={**result.tables, **tables},
        typed_notes=[*map(Note, _describe_design(plan)), *result.typed_notes],
    )
