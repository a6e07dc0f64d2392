"""The best model's accuracy in each group, and the risk in each stratum of its score."""

import pandas as pd

from ooc.report.charts import plots
from ooc.report.elements import ReportElement
from ooc.report.report_data import TraitReportData
from ooc.report.sections.summary import draw_accuracy, format_metrics
from ooc.report.summary_text import select_best_models
from ooc.validation.evaluation.trait_metrics import BEYOND_PCS

_GROUP_HEADINGS = {
    "grouping": "By",
    "group": "Group",
    "n": "Samples",
    "r": "r",
    "interval": "95% interval",
    BEYOND_PCS: "r beyond the PCs",
    "r2": "R²",
    "auc": "AUC",
    "odds_ratio_per_sd": "Odds ratio per SD",
}
_RISK_HEADINGS = {
    "stratum": "Score",
    "n": "Samples",
    "cases": "Cases",
    "risk": "Risk",
    "odds_ratio": "Odds ratio against the rest",
    "odds_ratio_low": "95% from",
    "odds_ratio_high": "to",
}


def _select_best_rows(trait: TraitReportData, table_name: str) -> pd.DataFrame:
    """Return the rows of the trait's best model in the table `table_name`; none if that table is absent."""
    table = trait.tables.get(table_name, pd.DataFrame(columns=["model"]))
    return table[table["model"] == select_best_models(trait.ranking)["model"].iloc[0]]


def describe_groups(trait: TraitReportData) -> list[ReportElement]:
    rows = _select_best_rows(trait, "group_metrics")
    if len(rows) < 2 or rows["r"].isna().all():
        return []
    caption = f"Accuracy of {rows['model'].iloc[0]} in each group, with 95% intervals."
    return [draw_accuracy(f"{trait.name}-groups", caption, rows, "group"), format_metrics(rows, _GROUP_HEADINGS)]


def describe_risk(trait: TraitReportData) -> list[ReportElement]:
    rows = _select_best_rows(trait, "risk")
    if rows.empty:
        return []
    deciles = rows[rows["stratum"].str.startswith("decile")]
    points = {"": (deciles["stratum"].str.removeprefix("decile ").astype(int), deciles["risk"])}
    caption = (
        f"Risk by decile of the score of {rows['model'].iloc[0]}, adjusted for the covariates and any PCs, "
        f"at a prevalence of {trait.ranking['prevalence'].iloc[0]:.3g}."
    )
    figure = plots.draw_line_plot(
        f"{trait.name}-risk", caption, points, "decile of the score", "risk", required_y_values=[0]
    )
    return [figure, rows[list(_RISK_HEADINGS)].rename(columns=_RISK_HEADINGS)]
