"""Training and evaluation of a plan's models, for `cv` and for studies."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.genotypes.pedigree_samples import get_genotyped_mask, select_genotyped
from ooc.phenotypes.design import COVARIATES_TERM, PCS_TERM
from ooc.phenotypes.reading import build_group_term
from ooc.pipeline.cohort_preparation import FilteredCohort
from ooc.pipeline.cv_result import CvResult
from ooc.pipeline.gwas_overlap import screen_gwas
from ooc.pipeline.holdout import COHORT, TEST, TRAIN, HoldOutPlan
from ooc.pipeline.record_plan import describe_records, subtract_record_offsets
from ooc.pipeline.references import TraitBaselines, add_family_fold_predictions, select_families
from ooc.pipeline.training_plan import TrainingPlan
from ooc.report.report_data import ReportContext
from ooc.run_record import get_logger, record_run
from ooc.stats.relatedness.grm import sample_relationships
from ooc.validation.evaluation.beyond_pcs import compute_explained_fractions
from ooc.validation.evaluation.comparisons import compare_models
from ooc.validation.evaluation.notes import Note
from ooc.validation.evaluation.relatives import check_relatives, describe_unchecked_cohort
from ooc.validation.evaluation.tables import CHOICE_COLUMNS, CURVE_COLUMNS, bin_relationships, build_prediction_table
from ooc.validation.evaluation.trait_metrics import (
    BEYOND_PCS,
    evaluate_groups,
    evaluate_trait,
)
from ooc.validation.training.nested import TrainingCohort, TraitModels

logger = get_logger(__name__)


def _build_table(rows: list[dict[str, Any]], empty_columns: list[str]) -> pd.DataFrame:
    """Return `rows` as a table, or a table with `empty_columns` if there are none."""
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=empty_columns)


def _list_external_models(plan: TrainingPlan, cohort: FilteredCohort) -> list[str]:
    """Return the external scores to which no fitted term is added, so that the folds share only a scale."""
    terms = {name for name, frame in cohort.phenotypes.terms.items() if frame.shape[1]}
    return [spec.name for spec in plan.specs if spec.is_external and not terms & {*spec.added_terms}]


def read_groups(plan: TrainingPlan) -> pd.Series | None:
    """Return the --group label of each input sample, or None without that option."""
    return build_group_term(plan.phenotypes.table, plan.options.group).iloc[:, 0] if plan.options.group else None


def _build_report_context(plan: TrainingPlan, cohort: FilteredCohort, cross_validated: bool) -> ReportContext:
    terms = cohort.phenotypes.terms
    groups = read_groups(plan)
    if groups is not None:
        groups = groups.iloc[cohort.sample_indices]
    return ReportContext(
        terms.get(PCS_TERM, pd.DataFrame()), groups, list(terms[COVARIATES_TERM]), plan.specs, cross_validated
    )


def _get_groupings(
    plan: TrainingPlan, cohort: FilteredCohort, cohort_labels: pd.Categorical | None
) -> dict[str, pd.Categorical]:
    """Return the labels of the input samples, for each grouping in group_metrics.tsv."""
    groupings = {}
    if (groups := read_groups(plan)) is not None:
        groupings[str(groups.name)] = pd.Categorical(groups)
    if cohort_labels is not None:
        groupings.setdefault(COHORT, cohort_labels)
    if not (is_genotyped := get_genotyped_mask(cohort.genotypes)).all():
        groupings.setdefault("genotyping", pd.Categorical.from_codes(1 - is_genotyped, ["genotyped", "ungenotyped"]))
    return groupings


def _tabulate_beyond_pcs(
    metrics: pd.DataFrame, table: pd.DataFrame, baselines: TraitBaselines, models: list[str]
) -> pd.DataFrame:
    """Return one trait's rows of beyond_pcs.tsv for `models`, from its `metrics` and its predictions `table`."""
    columns = {BEYOND_PCS: "r", f"{BEYOND_PCS}_low": "r_low", f"{BEYOND_PCS}_high": "r_high"}
    rows = metrics.loc[metrics["model"].isin(models), ["trait", "model", *columns]].rename(columns=columns).dropna()
    increments = table[rows["model"].tolist()].to_numpy(float) - table[["baseline"]].to_numpy(float)
    design = baselines.get_design(baselines.trait.design.get_column_indices([PCS_TERM]))
    return rows.assign(pc_share=compute_explained_fractions(increments, design))


def _add_reversed_scores(metrics: pd.DataFrame, choices: pd.DataFrame) -> pd.DataFrame:
    """Add `r_as_given` to `metrics` if any model has a negative scale in most folds of `choices`."""
    fractions = choices["scale"].lt(0).groupby([choices["trait"], choices["model"]]).mean()
    is_reversed = pd.MultiIndex.from_frame(metrics[["trait", "model"]]).isin(fractions.index[fractions > 0.5])
    if not is_reversed.any():
        return metrics
    return metrics.assign(r_as_given=-metrics[BEYOND_PCS].fillna(metrics["r"]).where(is_reversed))


def _concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table for table in tables if len(table)] or [pd.DataFrame()], ignore_index=True)


def evaluate_plan(
    plan: TrainingPlan,
    cohort: FilteredCohort,
    prevalences: Mapping[str, float | None],
    on_trained: Callable[[TrainingCohort, TraitModels], object] | None = None,
    cohort_labels: pd.Categorical | None = None,
) -> CvResult:
    """Train and test the plan's models. `on_trained` is called with each trait's fits before they are released.

    `cohort_labels` names the cohort of each input sample, for accuracy by test cohort.
    """
    plan, gwas_screening = screen_gwas(plan.resolve_families(cohort), cohort)
    holdout = plan if isinstance(plan, HoldOutPlan) else None
    is_external_test = bool(holdout and holdout.excludes_test_samples)
    cross_validated = not (holdout and is_external_test and holdout.tuning_side == TRAIN)
    untested_samples = holdout.list_untested_samples(cohort) if holdout else None
    models = [spec.name for spec in plan.reported_specs]
    genetic_models = [spec.name for spec in plan.reported_specs if spec.predictor or spec.members]
    external_models = _list_external_models(plan, cohort)

    results_by_trait = {}
    with record_run() as training_record:
        for training_cohort, trait_models in plan.train_models(cohort):
            table = build_prediction_table(trait_models, training_cohort.genotypes.samples, models)
            subtract_record_offsets(table, trait_models.baselines)
            baselines = TraitBaselines.from_trained(plan, training_cohort, trait_models)
            results_by_trait[baselines.trait.name] = table, baselines, trait_models.curves, trait_models.choices
            if on_trained:
                on_trained(training_cohort, trait_models)
    trait_tables, trait_baselines, curves, choices = zip(
        *map(results_by_trait.get, plan.phenotypes.is_binary), strict=True
    )
    predictions = pd.concat(trait_tables, ignore_index=True)
    for name, prevalence in prevalences.items():
        if prevalence is None:
            logger.info(f"{name}: without --prevalence, the liability scale uses the fraction of cases in the sample")

    test_predictions = predictions.assign(fold=TEST) if is_external_test else predictions
    genotyped = select_genotyped(cohort.genotypes)
    has_ungenotyped = genotyped.n_samples < cohort.genotypes.n_samples
    relatives_check = None
    if not has_ungenotyped:
        relatives_check = check_relatives(
            genotyped,
            test_predictions,
            models,
            plan.options,
            external_models=external_models,
            untested=untested_samples,
        )
    inferred_families = plan.families
    if relatives_check:
        inferred_families = np.full(plan.genotypes.n_samples, -1)
        inferred_families[np.concatenate([baselines.test_indices for baselines in trait_baselines])] = (
            relatives_check.families
        )
    families = select_families(plan, cohort, inferred_families)
    notes = describe_records(plan.phenotypes, has_ungenotyped)
    if not has_ungenotyped:
        notes += relatives_check.build_notes() if relatives_check else describe_unchecked_cohort(genotyped)
    if families:
        # Like the relatives check, a second cross-validation is automatic only where it is quick.
        if relatives_check and not holdout:
            families = add_family_fold_predictions(families, plan, cohort, trait_tables, trait_baselines)
        notes += map(Note, families.summarize())
    notes += gwas_screening.build_notes()
    if any(spec.predictor and spec.is_external and not spec.predictor.has_only_gwas for spec in plan.specs):
        notes.append(
            Note("If the external weights were estimated on any of these samples, their accuracy is overstated.")
        )

    groupings = _get_groupings(plan, cohort, cohort_labels)
    frames_by_table: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for table, baselines in zip(trait_tables, trait_baselines, strict=True):
        references = baselines.build_references(table, families, is_external_test)
        evaluation_keywords: dict[str, Any] = {
            "binary": baselines.trait.is_binary,
            "prevalence": prevalences.get(baselines.trait.name),
            "external_models": external_models,
            "cross_validated": cross_validated,
            "center": untested_samples is not None,
        }
        evaluation = evaluate_trait(table, models, references, **evaluation_keywords)
        trait_groupings = {name: labels[baselines.test_indices] for name, labels in groupings.items()}
        frames_by_table["metrics"].append(evaluation.metrics)
        frames_by_table["risk"].append(evaluation.risk)
        frames_by_table["beyond_pcs"].append(_tabulate_beyond_pcs(evaluation.metrics, table, baselines, genetic_models))
        frames_by_table["group_metrics"].append(
            evaluate_groups(table, models, references, trait_groupings, **evaluation_keywords)
        )
    tables = {name: _concatenate_tables(frames) for name, frames in frames_by_table.items()}
    tables = {name: table for name, table in tables.items() if len(table)}
    metrics = tables.pop("metrics")
    if plan.options.out is not None:
        with track_stage("Relationships of sampled pairs"):
            pairs = sample_relationships(genotyped, plan.options.seed, max_sample_count=1000)
            tables["relationships"] = bin_relationships(pairs)
    if relatives_check:
        tables |= {"relatives": relatives_check.accuracy, "closest_relatives": relatives_check.closest_relationships}
    if gwas_screening.checks:
        tables["sumstats"] = gwas_screening.build_table()
    tables |= {name: pd.DataFrame(rows) for name, rows in training_record.table_rows.items()}
    choice_table = _build_table([row for rows in choices for row in rows], CHOICE_COLUMNS)
    return CvResult(
        predictions,
        gwas_screening.add_withheld_rows(_add_reversed_scores(metrics, choice_table)),
        compare_models(predictions, models, external_models=external_models, cross_validated=cross_validated),
        _build_table([row for rows in curves for row in rows], CURVE_COLUMNS),
        choice_table,
        tables,
        notes,
        context=_build_report_context(plan, cohort, cross_validated),
    )
