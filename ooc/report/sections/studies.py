"""The sections that a study adds to the report, from its tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from ooc.options.studies import AVERAGED, IN_SAMPLE
from ooc.report.charts import plots
from ooc.report.charts.svg import COLORS
from ooc.report.elements import Link, ReportElement, Section
from ooc.report.layout import MAX_TRAIT_CHAPTERS
from ooc.report.sections.summary import describe_partial_accuracy, format_best_models, format_intervals
from ooc.report.summary_text import NO_PCS_SENTENCE, has_values, join_names, select_best_models
from ooc.validation.evaluation.notes import Note
from ooc.validation.evaluation.relatives import WITH_RELATIVE, WITHOUT_RELATIVE
from ooc.validation.evaluation.trait_metrics import BEYOND_PCS

_DESIGN_DESCRIPTIONS = {  # a label and an explanation
    IN_SAMPLE: (
        "In-sample.",
        "The coefficients were refitted on the pooled test samples, which biases larger models' accuracy upward. "
        "The likelihood-ratio test's p allows for folds that train on each other. The plain p does not, and is too "
        "small for a score.",
    ),
    AVERAGED: (
        "Out of sample.",
        "The coefficients came from each inner fold in turn, and the predictions were averaged.",
    ),
}
_REFIT_HEADINGS = {
    "model": "Model",
    "against": "Tested against",
    "r2": "R²",
    "r2_liability": "Liability R²",
    "r": "r",
    "interval": "95% interval",
    "p": "p",
    "p_plain": "Plain p",
}
_GROUP_DESCRIPTIONS = {
    "all": "all test samples",
    WITH_RELATIVE: "test samples with a relative in training",
    WITHOUT_RELATIVE: "test samples without a relative in training",
}
_MAX_SUMMARIZED_TRAITS = 5  # described in the first paragraph
Tables = Mapping[str, pd.DataFrame]


def _drop_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the trait column and all-NaN columns from one trait's `table`, and convert counts back to integers."""
    table = table.drop(columns="trait").dropna(axis=1, how="all")
    return table.astype(dict.fromkeys(table.columns.intersection(["cases", "controls", "df"]), "int64"))


def _build_group_sections(tables: Tables) -> Iterator[Section]:
    for trait, rows in tables["groups"].groupby("trait", sort=False):
        tests = tables.get("group_tests", pd.DataFrame(columns=["trait"]))
        sentences = [
            f"{test.test} test of equal groups: {test.statistic:.1f} on {test.df} degrees of freedom, "
            f"p = {test.p:.2g}. Each group is compared with {test.reference}."
            for test in tests[tests["trait"] == trait].itertuples()
        ]
        rows = _drop_empty_columns(rows).filter(regex="(?<!_sd)$")
        rows = rows.drop(columns=["mean", "sd"]) if "cases" in rows else rows
        headings = {"low": "95% from", "high": "to"} | {name: name.replace("_", " ") for name in rows if "_" in name}
        yield Section("By group", [*sentences, rows.rename(columns=headings)], str(trait))


def _build_refit_sections(refits: pd.DataFrame) -> Iterator[Section]:
    """Yield a section for each trait and table of `refits`. Each design is explained in its first table."""
    explained_tables = refits.drop_duplicates("design")["table"].tolist()
    for (trait, name), rows in refits.groupby(["trait", "table"], sort=False):
        label, explanation = _DESIGN_DESCRIPTIONS[rows["design"].iloc[0]]
        elements: list[ReportElement] = [f"{label} {explanation}" if name in explained_tables else label]
        rows = _drop_empty_columns(rows)
        r2_column, axis_title = ("r2_liability", "liability R²") if "r2_liability" in rows else ("r2", "R²")
        if "value" in rows and rows.duplicated(["model", "against"]).any():
            series = {
                model: (model_rows["value"], model_rows[r2_column])
                for model, model_rows in rows.groupby("model", sort=False)
            }
            key = rows["setting"].dropna().iloc[0].rpartition("=")[0].rpartition(",")[2]
            elements.append(
                plots.draw_line_plot(
                    f"{trait}-{name}", f"{trait}: {axis_title} by {key}.", series, key, axis_title, log_x=True
                )
            )
        else:
            rows = rows.assign(interval=format_intervals(rows)) if "r_low" in rows else rows
            elements.append(rows.filter(_REFIT_HEADINGS).rename(columns=_REFIT_HEADINGS))
        yield Section(str(name), elements, str(trait))


def _build_series_sections(series: pd.DataFrame) -> Iterator[Section]:
    """Yield plots of r along each series. Published scores are horizontal lines; a trait's plots share a y range."""
    series = series.assign(value=pd.to_numeric(series["value"], errors="coerce")).dropna(subset="r")
    max_sample_counts = series.groupby("trait")["n"].transform("max")
    # A group that has all samples would duplicate the plot of "all".
    series = series[(series["group"] == "all") | (series["n"] < max_sample_counts)]
    published = series[series["key"].isna()]
    for (trait, key), rows in series.dropna(subset="value").groupby(["trait", "key"], sort=False):
        axis_title = "input variants" if key == "top" else f"{key} of {join_names(rows['series'].unique())}"
        elements: list[ReportElement] = []
        trait_published = published[published["trait"] == trait]
        required_y_values = [0, rows["r_low"].min(), rows["r_high"].max(), *trait_published["r"]]
        for group, group_rows in rows.groupby("group", sort=False):
            lines: dict[Any, tuple[ArrayLike, ...]] = {
                name: tuple(line[column] for column in ("value", "r", "r_low", "r_high"))
                for name, line in group_rows.groupby("series", sort=False)
            }
            for name, r in trait_published.loc[trait_published["group"] == group, ["series", "r"]].to_numpy():
                lines[name] = [group_rows["value"].min(), group_rows["value"].max()], [r, r]
            caption = f"Accuracy by {axis_title}, in {_GROUP_DESCRIPTIONS[str(group)]}, with 95% intervals."
            elements.append(
                plots.draw_line_plot(
                    f"{trait}-{key}-{group}",
                    caption,
                    lines,
                    axis_title,
                    "r",
                    key == "top",
                    required_y_values=required_y_values,
                )
            )
        yield Section(f"Accuracy by {axis_title}", elements, str(trait))


def build_study_sections(tables: Tables) -> list[Section]:
    """Return the sections for those of a study's optional `tables` that are present."""
    sections = list(_build_group_sections(tables)) if "groups" in tables else []
    if "refits" in tables:
        sections += _build_refit_sections(tables["refits"])
    if "scores_and_pcs" in tables:
        for trait, rows in tables["scores_and_pcs"].groupby("trait", sort=False):
            sections.append(Section("R² between scores and PCs", [_drop_empty_columns(rows)], str(trait)))
    if "series" in tables:
        sections += _build_series_sections(tables["series"])
    if "heritability" in tables:
        columns = ["trait", "n", "h2", "se", "h2_liability", "se_liability"]
        sections.append(Section("SNP heritability", [tables["heritability"].filter(columns)]))
    if "cohorts" in tables:
        description = f"Each cohort was filtered on its own. {len(tables['shared_variants']):,} variants pass in all."
        sections.append(
            Section("Cohorts", [description, tables["cohorts"].rename(columns=lambda name: name.replace("_", " "))])
        )
    return sections


def _build_experiment_comparison(trait: str, rows: pd.DataFrame, models: list[str]) -> Section:
    """Plot r in all experiments of `trait`, for as many of `models` as there are colors."""
    color_indices = {model: index for index, model in enumerate(models[: len(COLORS)])}
    charted_rows = rows[rows["model"].isin(color_indices)]
    labels = charted_rows["experiment"].mask(charted_rows["experiment"].duplicated(), "")
    chart = plots.draw_interval_plot(
        f"{trait}-experiments",
        "Accuracy in held-out samples in each experiment, beyond the covariates, with 95% intervals.",
        labels,
        charted_rows["r"],
        charted_rows["r_low"],
        charted_rows["r_high"],
        color_indices=charted_rows["model"].map(color_indices),
        legend_labels=dict(enumerate(color_indices)),
    )
    if len(charted_rows) < len(rows):
        return Section(trait, [chart, "More models are in metrics.tsv."])
    return Section(trait, [chart])


def build_experiment_sections(metrics: pd.DataFrame, notes: Mapping[str, Sequence[Note]]) -> list[Section]:
    """Return the sections that compare experiments. `metrics` has an experiment column, which also keys `notes`."""
    traits = metrics["trait"].unique().tolist()
    models = metrics["model"].unique().tolist()
    best = select_best_models(metrics, ["experiment", "trait"]).sort_index()
    sentences = []
    for trait, rows in list(best.groupby("trait", sort=False))[:_MAX_SUMMARIZED_TRAITS]:
        highest = rows.loc[rows["r"].idxmax()]
        lowest = rows.loc[rows["r"].idxmin()]
        extremes = dict.fromkeys(
            f"{row['r']:.3f} ({row['model']}, in {row['experiment']})" for row in (lowest, highest)
        )
        r_range = " to ".join(extremes)
        if len(extremes) > 1:
            r_range = f"from {r_range}"
        sentences.append(f"For {trait}, the best model's r is {r_range}.")
        if partial_accuracy := describe_partial_accuracy(highest):
            sentences.append(f"The highest includes ancestry and family{partial_accuracy}.")
        if not rows["is_predictive"].any():
            sentences.append(f"No model is clearly predictive of {trait}.")
    if not has_values(metrics, BEYOND_PCS):
        sentences.append(NO_PCS_SENTENCE)
    table = format_best_models(best)
    table.insert(0, "Experiment", best["experiment"])
    general_notes = {name: [note.text for note in notes[name] if note.trait is None] for name in notes}
    common_notes = [
        note
        for note in next(iter(general_notes.values()))
        if all(note in experiment_notes for experiment_notes in general_notes.values())
    ]
    links = [
        Link(name, f"{name}/report.html", " ".join(note for note in experiment_notes if note not in common_notes))
        for name, experiment_notes in general_notes.items()
    ]
    return [
        Section("The answer", [" ".join(sentences), *common_notes, table]),
        Section("The experiments", ["Each has a full report of its own.", *links]),
        *(
            _build_experiment_comparison(trait, metrics[metrics["trait"] == trait], models)
            for trait in traits[:MAX_TRAIT_CHAPTERS]
        ),
    ]


def build_simulation_section(table: pd.DataFrame) -> Section:
    """Return the section for the results `table` of the ancestry simulation."""
    lines = {model: (rows["training_samples"], rows["r2"]) for model, rows in table.groupby("model", sort=False)}
    description = (
        "Polygenic scores in two simulated populations, as in Table 5 of Chen et al. (2015). prs.unadj ignores "
        "ancestry, prs.adj is adjusted for it, and prs also adds it back as a term of its own."
    )
    caption = "Mean R² over the replicates, in new samples."
    figure = plots.draw_line_plot("ancestry-simulation", caption, lines, "training samples", "R²", log_x=True)
    return Section("Simulation", [description, figure, table])
