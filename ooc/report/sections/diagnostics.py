"""Report elements on accuracy by setting, calibration and ROC curves."""

import numpy as np
import pandas as pd

from ooc.report.charts import plots
from ooc.report.charts.svg import COLORS
from ooc.report.elements import ReportElement
from ooc.report.report_data import TraitReportData
from ooc.validation.evaluation.tables import CURVE_COLUMNS
from ooc.validation.training.curves import format_setting

_AXIS_TITLES = {
    "threshold": "p-value threshold",
    "lambda": "penalty",
    "lambda_ratio": "penalty, relative to the largest",
    "shrinkage": "ridge penalty",
    "top": "variants kept by the pre-filter",
    "variants": "variants in the model",
}
_MAX_BIN_COUNT = 10
_MIN_BIN_SIZE = 20
_MAX_CHARTED_MODELS = 3


def _collect_tuning_series(curves: pd.DataFrame) -> dict[str, dict[str, tuple[pd.Series, pd.Series]]]:
    """Return the lines (x, r) of one trait's `curves`, keyed by the setting on the x axis and then by label.

    A model's numeric setting with the most values is the x axis. Each combination of its other settings is a line.
    """
    series_by_axis: dict[str, dict[str, tuple[pd.Series, pd.Series]]] = {}
    for model, rows in curves.groupby("model", sort=False):
        # At a setting that some folds did not reach, r is of other samples and is not comparable.
        rows = rows[rows["folds"] == rows["folds"].max()]
        value_counts = rows.drop(columns=CURVE_COLUMNS).nunique(dropna=False)
        varied_keys = value_counts[value_counts > 1].sort_values(ascending=False, kind="stable").index.tolist()
        axis_key = next((key for key in varied_keys if rows[key].dtype.kind in "iuf"), None)
        if not axis_key:
            continue
        other_keys = [key for key in varied_keys if key != axis_key]
        lines = rows.groupby(other_keys, sort=False, dropna=False) if other_keys else [((), rows)]
        for values, line in lines:
            setting = {key: value for key, value in zip(other_keys, values, strict=True) if pd.notna(value)}
            label = f"{model} {format_setting(setting)}".strip()
            series_by_axis.setdefault(axis_key, {})[label] = line[axis_key], line["r"]
            if line["variants"].nunique() > 1:
                points = line[line["variants"] >= 1]  # a mean below 1 implies that some folds had no variants
                series_by_axis.setdefault("variants", {})[label] = points["variants"], points["r"]
        if "top" in other_keys:
            peaks = rows.groupby("variants")["r"].max()
            if peaks.size == rows["top"].nunique(dropna=False):
                series_by_axis.setdefault("variants", {})[f"{model}, at its peak"] = peaks.index, peaks
    return series_by_axis


def describe_tuning(trait: TraitReportData) -> list[ReportElement]:
    """Plot r against each setting that was tuned, and against the number of variants in the model."""
    if "curves" not in trait.tables:
        return []
    series_by_axis = _collect_tuning_series(trait.tables["curves"])
    figures: list[ReportElement] = []
    for key in sorted(series_by_axis, key=lambda key: key == "variants"):
        series = dict(list(series_by_axis[key].items())[: len(COLORS)])
        title = _AXIS_TITLES.get(key, key)
        x = np.concatenate([x for x, _ in series.values()])
        log_x = key in _AXIS_TITLES or bool(x.min() > 0 and x.max() > 20 * x.min())
        caption = f"Accuracy by {title}."
        if len(series) < len(series_by_axis[key]):
            caption += " More lines are in curves.tsv."
        figures.append(plots.draw_line_plot(f"{trait.name}-by-{key}", caption, series, title, "r", log_x))
    introduction = (
        "Each fold chose its own setting inside its training set. The peak of a curve is found with hindsight, "
        "so it is no fair estimate of accuracy."
    )
    return [introduction, *figures] if figures else []


def compute_calibration_points(predicted: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of `predicted` and `observed` in quantile bins of `predicted`. Ties are in the same bin."""
    bin_count = int(np.clip(len(predicted) // _MIN_BIN_SIZE, 2, _MAX_BIN_COUNT))
    bins = np.searchsorted(np.quantile(predicted, np.arange(1, bin_count) / bin_count), predicted)
    sizes = np.bincount(bins)
    is_nonempty = sizes > 0
    return np.bincount(bins, predicted)[is_nonempty] / sizes[is_nonempty], np.bincount(bins, observed)[
        is_nonempty
    ] / sizes[is_nonempty]


def compute_roc_points(score: np.ndarray, is_case: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractions of controls and of cases whose `score` exceeds each threshold, in ascending order."""
    thresholds = np.r_[np.unique(score)[::-1], -np.inf]
    false_positive_rates, true_positive_rates = (
        1 - np.asarray(np.searchsorted(np.sort(scores), thresholds, "right")) / len(scores)
        for scores in (score[~is_case], score[is_case])
    )
    return false_positive_rates, true_positive_rates


def describe_calibration(trait: TraitReportData) -> list[ReportElement]:
    """Plot the calibration of the best models and, for a binary trait, their ROC curves."""
    if (table := trait.tables.get("predictions")) is None:
        return []
    observed = table["observed"].to_numpy(float)
    models = [model for model in trait.ranking["model"] if model in table][:_MAX_CHARTED_MODELS]
    predicted = {model: table[model].to_numpy(float) for model in models}
    points = {model: compute_calibration_points(values, observed) for model, values in predicted.items()}
    titles = ("predicted probability", "share of cases") if trait.binary else ("mean prediction", "mean observed value")
    caption = "Calibration, with samples binned by their prediction. On the diagonal, predictions mean what they say."
    figures: list[ReportElement] = [
        plots.draw_line_plot(f"{trait.name}-calibration", caption, points, *titles, diagonal=True)
    ]
    if trait.binary:
        predicted["covariates alone"] = table["baseline"].to_numpy(float)
        points = {model: compute_roc_points(values, observed == 1) for model, values in predicted.items()}
        caption = "ROC curves. The diagonal is chance."
        titles = ("false positive rate", "true positive rate")
        figures.append(plots.draw_line_plot(f"{trait.name}-roc", caption, points, *titles, diagonal=True))
    return figures
