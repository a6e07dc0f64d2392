"""Comparison of a trait between groups: summaries, contrasts with a reference group, and an omnibus test."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special


def _test_mean_differences(table: pd.DataFrame, reference: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the contrast columns and the omnibus test of a linear regression on the groups in `table`.

    The Wald statistic divided by its degrees of freedom follows an F distribution.
    """
    sample_counts = table["n"]
    mean = table["mean"]
    contrast_count = len(table) - 1
    residual_df = int(sample_counts.sum()) - len(table)
    variance = ((sample_counts - 1) * table["sd"] ** 2).sum() / residual_df if residual_df else np.nan
    difference = mean - mean[reference]
    standard_error = np.sqrt(variance * (1 / sample_counts + 1 / sample_counts[reference]))
    half_width = special.stdtrit(residual_df, 0.975) * standard_error
    wald = sample_counts @ (mean - sample_counts @ mean / sample_counts.sum()) ** 2 / variance
    p = 2 * special.stdtr(residual_df, -(difference / standard_error).abs())
    test = {
        "test": "Wald",
        "statistic": wald,
        "df": contrast_count,
        "p": special.fdtrc(contrast_count, residual_df, wald / contrast_count),
    }
    return {"difference": difference, "low": difference - half_width, "high": difference + half_width, "p": p}, test


def _test_odds_ratios(table: pd.DataFrame, reference: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the odds ratio columns and the chi-square test for the groups in `table`.

    The interval is Woolf's, which equals that of logistic regression. If a cell of a 2 x 2 table is 0, 0.5 is added to
    all four.
    """
    counts = table[["cases", "controls"]].to_numpy(float)
    cells = np.column_stack([counts, np.tile(counts[table.index.get_loc(reference)], (len(counts), 1))])
    cells += 0.5 * (cells == 0).any(axis=1, keepdims=True)
    log_ratio = np.log(cells) @ [1, -1, -1, 1]
    standard_error = np.sqrt((1 / cells).sum(axis=1))
    half_width = special.ndtri(0.975) * standard_error
    from scipy.stats import chi2_contingency  # slow to import, and only studies need it

    test = {"test": "chi-square", "statistic": np.nan, "df": len(counts) - 1, "p": np.nan}
    if counts.sum(axis=0).all():  # the test is undefined without cases or without controls
        result = chi2_contingency(counts, correction=False)
        test |= {"statistic": result.statistic, "p": result.pvalue}
    interval = {"low": np.exp(log_ratio - half_width), "high": np.exp(log_ratio + half_width)}
    return {
        "odds_ratio": np.exp(log_ratio),
        **interval,
        "p": 2 * special.ndtr(-np.abs(log_ratio) / standard_error),
    }, test


def compare_groups(
    values: np.ndarray, binary: bool, groups: pd.Series, pcs: pd.DataFrame, reference: str | None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a table with a row per group, and the omnibus test, for the trait `values` (samples,), NaN if missing.

    The reference group is `reference` if that is present in `groups`, and otherwise the largest one.
    """
    is_observed = ~np.isnan(values)
    grouped = pcs.assign(value=values)[is_observed].groupby(groups[is_observed].rename("group"), observed=True)
    table = grouped["value"].agg(n="size", mean="mean", sd="std")
    if binary:
        table["cases"] = grouped["value"].sum().astype(int)
        table["controls"] = table["n"] - table["cases"]
    test: dict[str, Any] = {}
    if len(table) > 1:
        if reference not in table.index:
            reference = table["n"].idxmax()
        test_groups = _test_odds_ratios if binary else _test_mean_differences
        columns, test = test_groups(table, str(reference))
        table = table.assign(**columns)
        table.loc[reference, ["low", "high", "p"]] = np.nan
        test["reference"] = reference
    for pc_name in pcs:
        table[f"{pc_name}_mean"] = grouped[pc_name].mean()
        table[f"{pc_name}_sd"] = grouped[pc_name].std()
    return table.reset_index().astype({"group": "str"}), test
