"""Validation and execution of a study: its experiments, its simulation and its files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ooc.errors import InputError
from ooc.formats.writers.tsv import write_table
from ooc.options.commands import StudyOptions
from ooc.options.declare import parse_options
from ooc.options.studies import ExperimentOptions
from ooc.pipeline.cv_result import CV_FILE_NAMES, CvResult, finalize_result, list_existing_figures
from ooc.pipeline.job_context import JobContext
from ooc.pipeline.outputs import OutputFiles, open_output_directory
from ooc.pipeline.run_files import describe_run, write_run_files
from ooc.pipeline.training_size import check_training_memory
from ooc.predictors.model_specs import build_model_specs
from ooc.report.elements import Section
from ooc.report.page import write_page
from ooc.report.sections.studies import build_experiment_sections, build_simulation_section, build_study_sections
from ooc.run_record import RunRecord, get_logger, record_run
from ooc.study.analyses import STUDY_TABLE_NAMES, analyze_experiment, read_study_groups
from ooc.study.chen2015 import run_ancestry_simulation
from ooc.study.cohorts import open_cohorts
from ooc.study.experiments import StudyPlan
from ooc.study.result import StudyResult
from ooc.validation.evaluation.notes import Note
from ooc.validation.evaluation.refits import list_score_models

logger = get_logger(__name__)
_SIMULATION_TABLE_NAME = "ancestry_simulation"
_STUDY_FILE_NAMES = (*CV_FILE_NAMES, *(f"{name}.tsv" for name in (*STUDY_TABLE_NAMES, _SIMULATION_TABLE_NAME)))
SIMULATED_DATA_NOTE = Note(
    "The data are a simulated stand-in. They show that the study runs, and nothing about real traits."
)


def _get_experiment_path(outputs: OutputFiles, experiment_name: str, file_name: str) -> Path:
    return outputs.stage_file(f"{experiment_name}/{file_name}" if experiment_name else file_name)


def parse_study(raw_options: Mapping[str, Any]) -> StudyOptions:
    """Parse `raw_options`, and run the checks that need no input file."""
    options = parse_options(StudyOptions, raw_options)
    for name in options.experiments or {}:
        if not re.fullmatch(r"\w[\w-]*", name) or name == "figures":
            raise InputError(f"experiments.{name} names a directory: use letters, digits, _ and -, and not 'figures'.")
    experiment_models = [name for experiment in (options.experiments or {}).values() for name in experiment.model]
    build_model_specs([*options.model, *experiment_models, *list_score_models(options.tables or {})], options.settings)
    return options


def plan_experiments(options: StudyOptions) -> dict[str, StudyPlan]:
    """Return a validated plan by experiment name. A study without [experiments] has one, named ""."""
    if options.ancestry_simulation and not (options.genotypes or options.cohorts or options.pheno is not None):
        return {}
    cohorts = open_cohorts(options)
    experiments = options.experiments or {"": ExperimentOptions()}
    plans = {
        name: StudyPlan.from_experiment(name, experiment, cohorts, options) for name, experiment in experiments.items()
    }
    for plan in plans.values():  # both calls only validate
        plan.options.resolve_prevalences(plan.phenotypes.is_binary)
        read_study_groups(plan)
    check_training_memory(*plans.values())
    return plans


def _run_experiment(name: str, plan: StudyPlan, record: RunRecord, notes: Sequence[Note]) -> CvResult:
    if name:
        logger.info(f"Experiment {name}")
    result = analyze_experiment(plan, plan.options.resolve_prevalences(plan.phenotypes.is_binary))
    if name:
        result.run["experiment"] = name
    if plan.options.cohorts:  # run.json lists each cohort's counts and inputs under its name
        result.run["cohorts"] = {
            cohort.name: {
                "counts": cohort.filter_counts,
                "inputs": describe_run(record, cohort.options, cohort.genotypes)["inputs"],
            }
            for cohort in plan.pool.cohorts
        }
    return replace(result, typed_notes=[*notes, *result.typed_notes])


def _write_overview(
    result: StudyResult, options: StudyOptions, extra_sections: list[Section], outputs: OutputFiles
) -> None:
    """Write the study's top-level tables and report.html, which ends with `extra_sections`."""
    tables = dict(result.tables)
    sections = extra_sections
    if result.experiments:
        tables |= {"metrics": result.metrics, "predictions": result.predictions}
        notes = {name: experiment.typed_notes for name, experiment in result.experiments.items()}
        sections = [*build_experiment_sections(result.main_metrics, notes), *extra_sections]
    for name, table in tables.items():
        write_table(table, outputs.stage_file(f"{name}.tsv"))
    write_page(outputs.stage_file, options.title or "Study", sections)


def run_study(
    plans: Mapping[str, StudyPlan], options: StudyOptions, record: RunRecord, notes: Sequence[Note]
) -> CvResult | StudyResult:
    """Run the simulation and the `plans`, and write the files. `notes` are added to every experiment's result."""
    experiment_file_names = [f"{name}/{file_name}" for name in plans if name for file_name in _STUDY_FILE_NAMES]
    file_names = [*_STUDY_FILE_NAMES, *experiment_file_names, *list_existing_figures(options.out, {"", *plans})]
    with open_output_directory(options.out, file_names) as outputs:
        results: dict[str, CvResult] = {}
        tables: dict[str, pd.DataFrame] = {}
        extra_sections: list[Section] = []
        if options.ancestry_simulation:
            tables[_SIMULATION_TABLE_NAME] = run_ancestry_simulation(options.ancestry_simulation, options.seed)
            extra_sections.append(build_simulation_section(tables[_SIMULATION_TABLE_NAME]))
        setup_record = record.copy()
        for name, plan in plans.items():
            with record_run(setup_record.copy()) as experiment_record:
                result = _run_experiment(name, plan, experiment_record, notes)
            context = JobContext(plan.genotypes, options, experiment_record if name else record)
            sections = build_study_sections(result.tables)
            get_path = partial(_get_experiment_path, outputs, name) if outputs else None
            if not name:  # the only experiment, so its files are the study's
                result = replace(result, tables={**result.tables, **tables})
                return finalize_result(result, context, get_path, [*sections, *extra_sections])
            results[name] = finalize_result(result, context, get_path, sections)
        study_result = StudyResult(results, tables)
        if outputs:
            _write_overview(study_result, options, extra_sections, outputs)
            description = describe_run(record, options, next((plan.genotypes for plan in plans.values()), None))
            write_run_files(record, description, outputs.stage_file("run.json"), outputs.stage_file("run.log"))
        return study_result
