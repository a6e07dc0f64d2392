"""The result of cross-validation, and its files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ooc.formats.writers.tsv import write_table
from ooc.options.groups import FileName
from ooc.pipeline.job_context import JobContext
from ooc.pipeline.run_files import describe_run, write_run_files
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.report.elements import Section
from ooc.report.layout import write_report
from ooc.report.page import FIGURE_FILE_PATTERNS
from ooc.report.report_data import ReportContext, ReportData
from ooc.report.sections.external_evidence import summarize_gwas_qc
from ooc.report.summary_text import select_best_models, summarize_best_model
from ooc.validation.evaluation.notes import Note
from ooc.validation.evaluation.trait_metrics import (
    build_printed_tables,
    select_printed_columns,
)

_MAIN_TABLE_NAMES = ("predictions", "metrics", "comparisons", "curves", "choices")
_OPTIONAL_TABLE_NAMES = (
    "beyond_pcs",
    "group_metrics",
    "risk",
    "relationships",
    "relatives",
    "closest_relatives",
    "enrichments",
    "sumstats",
)
# Checked for overwriting before the first pass.
CV_FILE_NAMES = (
    *(f"{name}.tsv" for name in _MAIN_TABLE_NAMES + _OPTIONAL_TABLE_NAMES),
    "report.html",
    "run.json",
    "run.log",
)


@dataclass(frozen=True, repr=False)
class CvResult(SummarizedResult):
    """The result of `cross_validate`, or of one experiment in a study."""

    predictions: pd.DataFrame  # a row for each trait and sample, a column for each model; all out of fold
    metrics: pd.DataFrame  # a row for each trait and model
    comparisons: pd.DataFrame  # a row for each trait and pair of models
    curves: pd.DataFrame  # r at every setting tried
    choices: pd.DataFrame  # the setting and scale that each outer fold chose
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # any others, by the name of their file
    typed_notes: Sequence[Note] = ()  # `notes`, each with its topic and trait
    run: dict[str, Any] = field(default_factory=dict)  # as in run.json
    context: ReportContext = field(default_factory=ReportContext)

    @property
    def notes(self) -> list[str]:
        """The sentences that qualify the result, as in the summary and the report."""
        return [str(note) for note in self.typed_notes]

    def __repr__(self) -> str:
        return repr(self.metrics)

    def select_main_tables(self) -> dict[str, pd.DataFrame]:
        """Return `metrics` and `comparisons` without the models of a series, unless there are no others.

        Choosing the best model of a series by its test accuracy would bias that accuracy upward. The rows of withheld
        models, which have a `note` and no accuracy, are also left out.
        """
        series_models = [spec.name for spec in self.context.specs if spec.series_point]
        metrics = self.metrics[self.metrics["note"].isna()] if "note" in self.metrics else self.metrics
        if metrics["model"].isin(series_models).all():
            series_models = []
        is_series_metric = metrics["model"].isin(series_models)
        is_series_comparison = self.comparisons[["model", "other"]].isin(series_models).any(axis=1)
        return {"metrics": metrics[~is_series_metric], "comparisons": self.comparisons[~is_series_comparison]}

    def summary(self) -> Summary:
        metrics, comparisons = self.select_main_tables().values()
        lines: Summary = [*build_printed_tables(metrics)]
        groups = self.tables.get("group_metrics")
        if groups is not None and groups["group"].nunique() > 1:
            best_groups = groups.merge(select_best_models(metrics)[["trait", "model"]])
            lines += ["By group, for the best model:", select_printed_columns(best_groups)]
        for trait, rows in metrics.groupby("trait", sort=False):
            lines.append(f"{trait}: {' '.join(summarize_best_model(rows, comparisons[comparisons['trait'] == trait]))}")
        if (enrichments := self.tables.get("enrichments")) is not None:
            lines += ["Enrichment of the annotations:", enrichments[["trait", "model", "annotation", "enrichment"]]]
        return [*lines, *summarize_gwas_qc(self.run.get("counts", {})), *self.notes]


def finalize_result(
    result: CvResult, context: JobContext[Any], get_path: Callable[[str], Path] | None, sections: Sequence[Section] = ()
) -> CvResult:
    """Fill in `result.run`, and write every table and the report, with `sections` added to it.

    `get_path` maps a file name to its output path. Without it, nothing is written.
    """
    result.run.update(describe_run(context.record, context.options, context.genotypes))
    if get_path:
        tables = {name: getattr(result, name) for name in _MAIN_TABLE_NAMES} | dict(result.tables)
        for name, table in tables.items():
            write_table(table, get_path(f"{name}.tsv"))
        report_data = ReportData(tables | result.select_main_tables(), result.typed_notes, result.run, result.context)
        write_report(get_path, report_data, sections)
        write_run_files(context.record, result.run, get_path("run.json"), get_path("run.log"))
    return result


def list_existing_figures(out: FileName | None, subdirectories: Iterable[str] = ("",)) -> list[str]:
    """List the figure files in `subdirectories` of `out`, relative to `out`.

    New figures are named only when they are drawn, so the early overwrite check uses the existing names.
    """
    if out is None:
        return []
    output_directory = Path(out).expanduser()
    return [
        path.relative_to(output_directory).as_posix()
        for subdirectory in subdirectories
        for pattern in FIGURE_FILE_PATTERNS
        for path in (output_directory / subdirectory).glob(pattern)
    ]
