"""The plan of one experiment in a study: which cohorts train, which validate and which are tested."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ooc.errors import InputError, format_suggestion
from ooc.options.commands import StudyOptions
from ooc.options.groups import FilterOptions
from ooc.options.studies import AVERAGED, ExperimentOptions
from ooc.phenotypes.design import COVARIATES_TERM, PCS_TERM, Design, Trait
from ooc.phenotypes.reading import GROUP_TERM, PhenotypeData, build_group_term
from ooc.phenotypes.transforms import ResponseTransform
from ooc.pipeline.cohort_preparation import FilteredCohort, prepare_cohort
from ooc.pipeline.holdout import TEST, TRAIN, HoldOutPlan, read_test_mask
from ooc.pipeline.training_plan import TrainingPlan
from ooc.predictors.model_specs import MODELS, build_model_specs, collect_terms
from ooc.predictors.protocol import Folds
from ooc.predictors.wrappers import PerTraitPredictor
from ooc.study.cohorts import CohortPool, StudyCohort
from ooc.study.pooled_phenotypes import pool_phenotypes
from ooc.validation.evaluation.refits import list_score_models, parse_formulas
from ooc.validation.splits.nesting import NestingScheme

_NO_FILTER_OPTIONS: dict[str, Any] = vars(FilterOptions(qc=False))


def _add_level_interactions(phenotypes: PhenotypeData, column: str) -> PhenotypeData:
    """Add covariates that give each level of `column` a separate intercept and a separate effect of every covariate."""
    levels = phenotypes.table.read_labels(column)
    covariates = phenotypes.terms[COVARIATES_TERM].drop(columns=column, errors="ignore")
    design = Design.from_intercept(len(levels)).add_term(COVARIATES_TERM, covariates)
    new_columns = {column: levels}
    for level in levels.categories[1:]:
        for index, design_column in enumerate(design.columns[1:], 1):
            name = ":".join(filter(None, [design_column.name, design_column.level, f"{column}={level}"]))
            new_columns[name] = design.matrix[:, index] * (levels == level)
    return phenotypes.add_term(COVARIATES_TERM, covariates.join(pd.DataFrame(new_columns)))


def _deduplicate_top_series(
    settings: Mapping[str, Mapping[str, Any]], variant_count: int
) -> dict[str, Mapping[str, Any]]:
    """In each series over `top`, merge the sizes of at least `variant_count` into "all": they are one model."""
    models = dict(settings.get(MODELS, {}))
    for name, model_options in models.items():
        if model_options.get("vary") == "top" and isinstance(model_options["top"], list):
            sizes = (
                "all" if isinstance(size, int) and size >= variant_count else size for size in model_options["top"]
            )
            models[name] = {**model_options, "top": list(dict.fromkeys(sizes))}
    return {**settings, MODELS: models}


def _resolve_cohort_names(
    name: str, experiment: ExperimentOptions, cohorts: Mapping[str, StudyCohort]
) -> tuple[list[str], list[str]]:
    """Return the validated names of the training cohorts and of the test cohorts of the experiment `name`."""
    table_name = f"experiments.{name}"
    test_names = list(experiment.test or cohorts)
    training_names = list(experiment.train or test_names)
    for key, cohort_names in [("test", test_names), ("train", training_names)]:
        if unknown_names := [cohort_name for cohort_name in cohort_names if cohort_name not in cohorts]:
            hint = "The study has no [cohorts.NAME] tables."
            if any(cohorts):
                hint = format_suggestion(unknown_names[0], cohorts)
            raise InputError(f"{table_name}.{key} has {unknown_names[0]!r}, which is not a cohort. {hint}")
    has_overlap = not set(test_names).isdisjoint(training_names)
    if has_overlap and not set(test_names).issubset(training_names):
        raise InputError(f"{table_name}.train must have all the cohorts in {table_name}.test, or none of them.")
    if has_overlap and experiment.validate == TEST:
        raise InputError(f'{table_name}.validate = "test" is for training on other cohorts only. Leave it out.')
    return training_names, test_names


@dataclass(frozen=True, kw_only=True)
class StudyPlan(HoldOutPlan):
    """The plan of one experiment, on the pooled cohorts that it trains on or tests."""

    options: StudyOptions
    pool: CohortPool

    @classmethod
    def from_experiment(
        cls, name: str, experiment: ExperimentOptions, cohorts: Mapping[str, StudyCohort], options: StudyOptions
    ) -> StudyPlan:
        """Read and validate the inputs of the experiment `name`, without a pass over the genotypes."""
        training_names, test_names = _resolve_cohort_names(name, experiment, cohorts)
        pool = CohortPool.from_cohorts(
            [cohorts[cohort_name] for cohort_name in dict.fromkeys([*training_names, *test_names])]
        )
        pooled_phenotypes = None
        if (
            options.cohorts
            or options.log_transform
            or options.square
            or options.remove_outliers
            or options.adjust_within
        ):
            pooled_phenotypes = pool_phenotypes(pool.cohorts, options)
        settings = _deduplicate_top_series(options.settings or {}, pool.genotypes.n_variants)
        model_names = [spec.name for spec in build_model_specs(experiment.model or options.model, settings)]
        tables = options.tables or {}
        is_default = not (experiment.model or options.model or tables)  # then `TrainingPlan` chooses the models
        model_names = [] if is_default else [*model_names, *list_score_models(tables)]
        options = replace(options, settings=settings, model=tuple(model_names))
        base_plan = TrainingPlan.from_options(pool.genotypes, options, pooled_phenotypes)
        test_mask = pool.get_sample_mask(test_names)
        if options.test is not None:
            if experiment.test or experiment.train:
                raise InputError(f"test and experiments.{name} both choose the test samples. Leave one of them out.")
            test_mask = read_test_mask(options.test, pool.genotypes.samples)

        phenotypes = base_plan.phenotypes
        if options.adjust_within:
            phenotypes = _add_level_interactions(phenotypes, options.adjust_within)
        if any(GROUP_TERM in formula.terms for formula in parse_formulas(tables)):
            phenotypes = phenotypes.add_term(GROUP_TERM, build_group_term(phenotypes.table, options.group))
        averaged_tables = {key: table for key, table in tables.items() if table.design == AVERAGED}
        specs = [
            replace(
                spec,
                keep_scores=spec.name in list_score_models(tables),
                keep_inner_fits=spec.name in list_score_models(averaged_tables),
            )
            for spec in base_plan.specs
        ]
        fields = {
            field.name: getattr(base_plan, field.name) for field in dataclasses.fields(TrainingPlan) if field.init
        }
        fields |= {"specs": specs, "phenotypes": phenotypes}
        plan = cls(
            **fields,
            pool=pool,
            test_mask=test_mask,
            excludes_test_samples=test_names[0] not in training_names or options.test is not None,
            tuning_side=experiment.validate,
        )
        plan._check_design(f"experiments.{name}", list(averaged_tables))
        return plan

    @property
    def pc_count(self) -> int:
        return self.options.pcs if isinstance(self.options.pcs, int) else self.phenotypes.terms[PCS_TERM].shape[1]

    def _check_design(self, table_name: str, averaged_table_names: list[str]) -> None:
        """Raise InputError if the folds, models or refit tables do not suit the experiment `table_name`."""
        pending_pc_count = self.options.pcs if isinstance(self.options.pcs, int) else 0
        for trait in self.phenotypes.build_traits():
            self._assign_provisional_folds(trait, pending_pc_count)
            for spec in self.specs:
                if isinstance(spec.predictor, PerTraitPredictor):
                    spec.predictor.get_predictor(trait.name)
        for spec in self.specs:
            if spec.keep_scores and not spec.predictor:
                raise InputError(f"tables: {spec.name} has no score of its own. Name the models that it is made of.")
        formulas = parse_formulas(self.options.tables or {})
        for term in collect_terms(self.specs).union(*(formula.terms for formula in formulas)):
            if int(term.partition(":")[2] or 0) > self.pc_count:
                raise InputError(f"The term {term} needs more than the {self.pc_count} PCs that there are. Raise pcs.")
        if self.excludes_test_samples and averaged_table_names:
            raise InputError(
                f'tables.{averaged_table_names[0]}.design = "{AVERAGED}" is within cohorts, '
                f"but {table_name} is across them."
            )
        if self.excludes_test_samples and self.tuning_side == TRAIN and self._has_test_folds:
            for spec in self.specs:
                if GROUP_TERM in spec.added_terms or (spec.added_terms and self.pc_count and not spec.combination):
                    raise InputError(
                        f"{table_name}: with adjust_within, the terms that {spec.name} adds would be fitted on the "
                        'tested cohorts too. Use pcs = 0, models that add no terms, or validate = "test".'
                    )

    @property
    def _has_test_folds(self) -> bool:
        """Whether the test cohorts are divided into folds; `adjust_within` also fits terms on them."""
        return super()._has_test_folds or bool(self.options.adjust_within)

    def prepare_cohort(self) -> FilteredCohort:
        """Filter each cohort separately. Across cohorts, frequencies, pruning and PCs use only the training ones."""
        if not self.options.cohorts:
            return super().prepare_cohort()
        sample_mask, variant_mask = self.pool.compute_filter_masks()
        training_mask = sample_mask & ~self.test_mask if self.excludes_test_samples else sample_mask
        training_cohort = prepare_cohort(
            self.genotypes.select(training_mask, variant_mask),
            self.phenotypes.select_rows(np.flatnonzero(training_mask)),
            replace(self.options, **_NO_FILTER_OPTIONS),
        )
        sample_indices = np.flatnonzero(sample_mask)
        if self.excludes_test_samples:
            return self.add_test_samples(training_cohort, sample_indices)
        return replace(training_cohort, sample_indices=sample_indices)

    def create_response_transform(self, design: Design) -> ResponseTransform | None:
        """Return the base class's transform, applied within each level of `adjust_within` if that is set."""
        transform = super().create_response_transform(design)
        level_column_indices = tuple(
            index
            for index, column in enumerate(design.columns)
            if column.term == COVARIATES_TERM and column.name == self.options.adjust_within
        )
        if not level_column_indices:
            return transform
        return replace(transform or ResponseTransform(None, False), level_column_indices=level_column_indices)

    def count_fits(self, trait: Trait, *, is_tuned: bool, iterative: bool) -> int:
        if self.excludes_test_samples or not is_tuned:
            return super().count_fits(trait, is_tuned=is_tuned, iterative=iterative)
        return self._count_nested_fits(self._create_within_cohort_nesting(frozenset()), trait, iterative)

    def _create_within_cohort_nesting(self, untested_folds: frozenset[int]) -> NestingScheme:
        """Return the nesting within cohorts, which follows `options.inner_folds` and `options.tune`."""
        tuning_seed = self.options.seed if self.options.tune == "one-fold" else None
        return NestingScheme(untested_folds, False, self.options.inner_folds, tuning_seed)

    def create_nesting(self, folds: Folds) -> NestingScheme:
        if self.excludes_test_samples:
            return super().create_nesting(folds)
        return self._create_within_cohort_nesting(self.get_untested_folds(folds))
