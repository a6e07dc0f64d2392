"""Report elements on two sources of accuracy: ancestry and relatives."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ooc.report.charts import plots
from ooc.report.charts.svg import BLUE, GRAY
from ooc.report.elements import Figure, ReportElement
from ooc.report.report_data import ReportContext, TraitReportData
from ooc.validation.evaluation.relatives import WITH_RELATIVE, WITHOUT_RELATIVE

_MAX_CHARTED_MODELS = 10


def _draw_paired_accuracy(
    name: str, caption: str, first: pd.DataFrame, second: pd.DataFrame, legend_labels: list[str]
) -> Figure:
    """Plot two rows for each model of `first`: its r in `first`, then its r in `second`."""
    first = first.head(_MAX_CHARTED_MODELS)
    second = second.set_index("model").loc[first["model"]]
    r, low, high = (np.column_stack([first[column], second[column]]).ravel() for column in ("r", "r_low", "r_high"))
    labels = [label for model in first["model"] for label in (model, "")]
    return plots.draw_interval_plot(
        name,
        caption,
        labels,
        r,
        low,
        high,
        color_indices=[GRAY, BLUE] * len(first),
        legend_labels={GRAY: legend_labels[0], BLUE: legend_labels[1]},
    )


def _describe_ancestry(ranking: pd.DataFrame, beyond_pcs: pd.DataFrame) -> str:
    """Describe how much of the predictions the PCs explain. `beyond_pcs` has one trait's rows of beyond_pcs.tsv."""
    sentences = [f"The PCs alone reach r = {ranking['r_pcs'].iloc[0]:.3f}."]
    fractions = beyond_pcs.set_index("model")["pc_share"]
    models = [model for model in ranking["model"][ranking["r_low"] > 0] if model in fractions.index]
    if models:
        best = models[0]
        sentences.append(f"They account for {fractions[best]:.0%} of the variance that {best} adds to the covariates.")
        highest = fractions[models].idxmax()
        if highest != best and fractions[highest] > 0.5:
            sentences.append(f"What {highest} adds is mostly ancestry ({fractions[highest]:.0%} of its variance).")
    return " ".join(sentences)


def describe_accuracy_sources(trait: TraitReportData, notes: Sequence[str] = ()) -> list[ReportElement]:
    """Return the text on ancestry, the trait's notes, `notes`, and a plot of r with and without a relative."""
    ranking = trait.ranking
    elements: list[ReportElement] = []
    if "beyond_pcs" in trait.tables:
        elements.append(_describe_ancestry(ranking, trait.tables["beyond_pcs"]))
    elements += [*trait.notes, *notes]
    relatives = trait.tables.get("relatives")
    if relatives is not None and relatives["r"].notna().all():
        related, unrelated = (
            ranking[["model"]].merge(relatives[relatives["group"] == group])
            for group in (WITH_RELATIVE, WITHOUT_RELATIVE)
        )
        caption = (
            f"Accuracy in the {related['n'].iloc[0]:,} samples with a relative in their training set, and the "
            f"{unrelated['n'].iloc[0]:,} without. The second is the better guide for new, unrelated samples."
        )
        legend_labels = ["with a relative", "without"]
        elements.append(_draw_paired_accuracy(f"{trait.name}-relatives", caption, related, unrelated, legend_labels))
    return elements


def describe_population_structure(context: ReportContext) -> list[ReportElement]:
    """Plot the samples on PC1 and PC2, and on PC3 and PC4, if those exist."""
    pcs = context.pcs
    rows_by_group = {"": np.arange(len(context.pcs))}
    if context.groups is not None:
        rows_by_group = context.groups.groupby(context.groups, observed=True).indices
    figures: list[ReportElement] = []
    for pc_index in range(0, min(pcs.shape[1] - 1, 3), 2):
        x_name, y_name = pcs.columns[pc_index : pc_index + 2]
        points = {
            group: (pcs[x_name].to_numpy()[rows], pcs[y_name].to_numpy()[rows]) for group, rows in rows_by_group.items()
        }
        caption = f"Samples on {x_name} and {y_name}" + (
            ". --group COLUMN colours them." if context.groups is None else ", by group."
        )
        if len(pcs) > plots.MAX_SCATTER_POINTS:
            caption += f" About {plots.MAX_SCATTER_POINTS:,} of the {len(pcs):,} are drawn."
        figures.append(plots.draw_scatter_plot(f"pcs-{pc_index + 1}-{pc_index + 2}", caption, points, x_name, y_name))
    return figures


def describe_relationships(bins: pd.DataFrame | None) -> list[ReportElement]:
    """Plot the histogram `bins` from `bin_relationships`, if there is one."""
    if bins is None:
        return []
    caption = (
        f"Genomic relationships of {bins['pairs'].sum():,} pairs, which in a large cohort are a random sample and may "
        "miss rare relatives. Siblings are near 0.5 and cousins near 0.125. Shared ancestry also raises the value."
    )
    edges = np.r_[bins["low"], bins["high"].iloc[-1]]
    return [plots.draw_histogram("relationships", caption, edges, bins["pairs"], "relationship", "pairs")]
