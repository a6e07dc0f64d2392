"""The first section of the report: the best model, and the uncertainty of its accuracy."""

from collections.abc import Mapping

import pandas as pd

from ooc.report.charts import plots
from ooc.report.charts.svg import BLUE, GRAY, GREEN
from ooc.report.elements import Figure, ReportElement
from ooc.report.report_data import ReportData, TraitReportData
from ooc.report.summary_text import (
    NO_PCS_SENTENCE,
    find_tied_models,
    flag_predictive_models,
    has_values,
    join_names,
    select_best_models,
    summarize_best_model,
)
from ooc.validation.evaluation.trait_metrics import BEYOND_PCS, WITHIN_FAMILY

_MAX_CHART_ROWS = 40
_HEADINGS = {
    "model": "Model",
    "r": "r",
    "interval": "95% interval",
    BEYOND_PCS: "r beyond the PCs",
    WITHIN_FAMILY: "r within families",
    "r_as_given": "r as given",
    "r_fold_mean": "r, mean of folds",
    "r2": "R²",
    "slope": "Calibration slope",
}
_BINARY_HEADINGS = {
    "model": "Model",
    "auc": "AUC",
    "auc_interval": "95% interval",
    "odds_ratio_per_sd": "Odds ratio per SD",
    "r2_liability": "Liability R²",
}
_GAIN_HEADINGS = {
    "model": "Model",
    BEYOND_PCS: "r beyond the PCs",
    f"{BEYOND_PCS}_interval": "95% interval",
    "p_beyond_pcs": "p",
    "r2_over_pcs": "R² gain over the PCs",
    "auc_over_pcs": "AUC gain over the PCs",
}
_SERIES_STYLES = {"r": (GRAY, "total"), BEYOND_PCS: (BLUE, "beyond the PCs"), WITHIN_FAMILY: (GREEN, "within families")}


def format_intervals(rows: pd.DataFrame, column: str = "r") -> list[str]:
    """Format the interval of `column` in each of `rows` as "low to high", or "NA"."""
    bounds = zip(rows[f"{column}_low"], rows[f"{column}_high"], strict=True)
    return [f"{low:.3f} to {high:.3f}" if pd.notna(low) else "NA" for low, high in bounds]


def format_metrics(rows: pd.DataFrame, headings: Mapping[str, str]) -> pd.DataFrame:
    """Return the columns of `rows` that `headings` renames, with intervals as text and without all-NaN columns."""
    rows = rows.assign(interval=format_intervals(rows))
    for column in ("auc", BEYOND_PCS):
        if has_values(rows, column):
            rows[f"{column}_interval"] = format_intervals(rows, column)
    return rows.filter(headings).dropna(axis=1, how="all").rename(columns=headings)


def format_best_models(best: pd.DataFrame) -> pd.DataFrame:
    """Return the report's table for `best`, the metrics of each trait's best model."""
    headings = {"trait": "Trait", "n": "Samples", "model": "Best model"}
    headings |= {name: _HEADINGS[name] for name in ("r", "interval", *_SERIES_STYLES, "r_as_given")}
    return format_metrics(best, headings)


def draw_accuracy(name: str, caption: str, rows: pd.DataFrame, label_column: str) -> Figure:
    """Chart r for each of `rows` and, where they are known, r beyond the PCs and within families."""
    columns = [column for column in _SERIES_STYLES if has_values(rows, column)]
    rows = rows.head(_MAX_CHART_ROWS // len(columns))
    r, low, high = (
        rows[[column + suffix for column in columns]].to_numpy().ravel() for suffix in ("", "_low", "_high")
    )
    if len(columns) == 1:
        color_indices = [BLUE if is_predictive else GRAY for is_predictive in flag_predictive_models(rows)]
        return plots.draw_interval_plot(name, caption, rows[label_column], r, low, high, color_indices=color_indices)
    labels = [text for label in rows[label_column] for text in (label, *[""] * (len(columns) - 1))]
    legend_labels = dict(_SERIES_STYLES[column] for column in columns)
    return plots.draw_interval_plot(
        name, caption, labels, r, low, high, color_indices=list(legend_labels) * len(rows), legend_labels=legend_labels
    )


def describe_partial_accuracy(row: pd.Series) -> str:
    """Return the row's r beyond the PCs and within families in parentheses, or "" if neither is known."""
    descriptions = [
        f"{row[column]:.3f} {_SERIES_STYLES[column][1]}"
        for column in (BEYOND_PCS, WITHIN_FAMILY)
        if pd.notna(row.get(column))
    ]
    return f" ({', '.join(descriptions)})" if descriptions else ""


def summarize_trait(trait: TraitReportData) -> list[ReportElement]:
    """Return one trait's summary paragraph, plots of r and of differences from the best r, and tables of metrics."""
    ranking = trait.ranking
    comparisons = trait.tables["comparisons"]
    best_model = ranking["model"].iloc[0]
    caption = "Accuracy in held-out samples, beyond the covariates, with 95% intervals."
    elements: list[ReportElement] = [
        " ".join(summarize_best_model(ranking, comparisons)),
        draw_accuracy(f"{trait.name}-accuracy", caption, ranking, "model"),
    ]
    pairs = comparisons[comparisons["model"] == best_model].head(_MAX_CHART_ROWS - 1)
    if len(pairs):
        caption = (
            f"How far each model's total r is behind {best_model}'s. All predict the same samples, so a gap can be "
            "clear even where two models' own intervals overlap."
        )
        tied_models = find_tied_models(best_model, comparisons)
        elements.append(
            plots.draw_interval_plot(
                f"{trait.name}-gaps",
                caption,
                pairs["other"],
                pairs["difference"],
                pairs["low"],
                pairs["high"],
                axis_title="gap in r",
                color_indices=[BLUE if model in tied_models else GRAY for model in pairs["other"]],
            )
        )
    for column, headings in [("r", _HEADINGS), ("auc", _BINARY_HEADINGS), (BEYOND_PCS, _GAIN_HEADINGS)]:
        if has_values(ranking, column):
            elements.append(format_metrics(ranking, headings))
    return elements


def summarize_traits(report_data: ReportData) -> list[ReportElement]:
    """Return a paragraph, a plot and a table on the best model of each of several traits."""
    metrics = report_data.tables["metrics"]
    comparisons = report_data.tables["comparisons"]
    best = select_best_models(metrics)
    predictive = best[best["is_predictive"]]
    has_pcs = has_values(metrics, BEYOND_PCS)
    reference = "covariates and ancestry (the PCs)" if has_pcs else "covariates"
    paragraph = f"None of the {len(best):,} traits is predicted clearly better than by its {reference} alone."
    if len(predictive):
        highest = predictive.iloc[0]
        trait_counts = predictive["model"].value_counts()
        quantifier = f"{len(predictive):,} of the" if len(predictive) < len(best) else "all"
        paragraph = (
            f"Genotypes clearly add to the {reference} for {quantifier} {len(best):,} traits. The most predictable is "
            f"{highest['trait']}, with r = {highest['r']:.3f}{describe_partial_accuracy(highest)} "
            f"from {highest['model']}."
        )
        if highest.get("r_family_mean", 0) > 0:
            paragraph += f" Family means alone give r = {highest['r_family_mean']:.3f} for it."
        if metrics["model"].nunique() > 1 and len(predictive) > 1:
            count_phrases = [f"{model} for {count:,}" for model, count in trait_counts.items()]
            winners = join_names(count_phrases) if len(trait_counts) > 1 else f"{trait_counts.index[0]} for each"
            paragraph += f" The best model is {winners} of them."
    if not has_pcs:
        paragraph += f" {NO_PCS_SENTENCE}"
    if has_values(metrics, "r_as_given"):
        reversed_traits = join_names(metrics["trait"][metrics["r_as_given"].notna()].unique().tolist())
        paragraph += f" An outside score is negatively correlated with {reversed_traits}, so its sign is reversed."
    caption = "Accuracy of each trait's best model in held-out samples, beyond the covariates, with 95% intervals."
    chart = draw_accuracy("traits", caption, best, "trait")
    comparisons_by_trait = dict(list(comparisons.groupby("trait", sort=False)))
    tied_models = [
        join_names(find_tied_models(model, comparisons_by_trait[trait])) if trait in comparisons_by_trait else ""
        for trait, model in zip(best["trait"], best["model"], strict=True)
    ]
    return [paragraph, chart, format_best_models(best).assign(**{"Not clearly behind": tied_models})]
