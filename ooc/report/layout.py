"""The sections of a cross-validation report, and their order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ooc.report.elements import Section
from ooc.report.page import write_page
from ooc.report.report_data import ReportData, TraitReportData
from ooc.report.sections.accuracy_sources import (
    describe_accuracy_sources,
    describe_population_structure,
    describe_relationships,
)
from ooc.report.sections.diagnostics import describe_calibration, describe_tuning
from ooc.report.sections.external_evidence import describe_enrichments, describe_gwas, describe_stack_weights
from ooc.report.sections.methods import describe_methods, describe_quality_control
from ooc.report.sections.strata import describe_groups, describe_risk
from ooc.report.sections.summary import summarize_trait, summarize_traits
from ooc.validation.evaluation.notes import NoteTopic

MAX_TRAIT_CHAPTERS = 24  # further traits appear only in the overview
_SOURCES_TITLE = "Ancestry and relatives"
_TUNING_TITLE = "Accuracy by setting"


def _build_calibration_section(trait: TraitReportData) -> Section:
    return Section("Calibration and ROC" if trait.binary else "Calibration", describe_calibration(trait))


def _build_strata_sections(trait: TraitReportData) -> list[Section]:
    return [Section("Accuracy by group", describe_groups(trait)), Section("Risk by score", describe_risk(trait))]


def _build_evidence_sections(trait: TraitReportData) -> list[Section]:
    return [
        Section("Weights in the stack", describe_stack_weights(trait)),
        Section("Annotations", describe_enrichments(trait)),
    ]


def _build_cohort_section(report_data: ReportData) -> Section:
    return Section(
        "The cohort",
        [
            *describe_population_structure(report_data.context),
            *describe_relationships(report_data.tables.get("relationships")),
        ],
    )


def _build_single_trait_sections(report_data: ReportData) -> list[Section]:
    (trait,) = report_data.iterate_traits()
    return [
        Section("The answer", [*summarize_trait(trait), *report_data.get_general_notes(NoteTopic.GENERAL)]),
        Section(_SOURCES_TITLE, describe_accuracy_sources(trait, report_data.get_general_notes(NoteTopic.RELATIVES))),
        *_build_strata_sections(trait),
        _build_cohort_section(report_data),
        *_build_evidence_sections(trait),
        Section(_TUNING_TITLE, describe_tuning(trait)),
        _build_calibration_section(trait),
    ]


def _build_multi_trait_sections(report_data: ReportData) -> list[Section]:
    notes = report_data.get_general_notes(NoteTopic.GENERAL)
    if len(report_data.trait_names) > MAX_TRAIT_CHAPTERS:
        notes.append(
            f"The first {MAX_TRAIT_CHAPTERS} traits are described below. The tables beside this report cover them all."
        )
    sections = [Section("The answer", [*summarize_traits(report_data), *notes])]
    for trait in islice(report_data.iterate_traits(), MAX_TRAIT_CHAPTERS):
        trait_sections = [
            Section("", summarize_trait(trait)),
            Section(
                _SOURCES_TITLE, describe_accuracy_sources(trait, report_data.get_general_notes(NoteTopic.RELATIVES))
            ),
            *_build_strata_sections(trait),
            *_build_evidence_sections(trait),
            Section(_TUNING_TITLE, describe_tuning(trait)),
            _build_calibration_section(trait),
        ]
        sections += [replace(section, trait=trait.name) for section in trait_sections]
    return [*sections, _build_cohort_section(report_data)]


def _format_title(report_data: ReportData) -> str:
    names = report_data.trait_names
    title = f"Predicting {names[0]}" if len(names) == 1 else f"Predicting {len(names):,} traits"
    if experiment := report_data.run_record.get("experiment"):
        return f"{title}: {experiment}"
    return report_data.run_record["settings"].get("title") or title


def _format_subtitle(report_data: ReportData) -> str:
    """Return the numbers of samples, variants and models on one line."""
    metrics = report_data.tables["metrics"]
    samples = f"{metrics['n'].max():,} samples"
    facts = [f"Up to {samples}" if metrics["n"].nunique() > 1 else samples]
    if variant_count := report_data.run_record["counts"].get("variants_after_qc"):
        facts.append(f"{variant_count:,} variants")
    model_count = metrics["model"].nunique()
    noun = "models" if model_count > 1 else "model"
    facts.append(f"{model_count} {noun}, tested on samples held out of training")
    return " · ".join(facts)


def write_report(
    get_path: Callable[[str], Path], report_data: ReportData, extra_sections: Sequence[Section] = ()
) -> None:
    """Write report.html and its figures. `get_path` maps a file name to its path; `extra_sections` follow results."""
    if len(report_data.trait_names) == 1:
        sections = _build_single_trait_sections(report_data)
        sections += [replace(section, trait=None) for section in extra_sections]
    else:
        sections = [*_build_multi_trait_sections(report_data), *extra_sections]
    sections += [
        Section("External GWAS", describe_gwas(report_data)),
        Section("Quality control", describe_quality_control(report_data.run_record)),
        Section("Methods", describe_methods(report_data)),
    ]
    sections = [section for section in sections if section.elements]
    write_page(get_path, _format_title(report_data), sections, _format_subtitle(report_data))
