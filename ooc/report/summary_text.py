"""The sentences that summarize a trait's results, for the terminal and the report."""

from collections.abc import Iterator, Sequence

import pandas as pd

from ooc.validation.evaluation.trait_metrics import BEYOND_PCS, WITHIN_FAMILY

_SIGNIFICANCE_LEVEL = 0.05
NO_PCS_SENTENCE = "No PCs were used, so any accuracy may be due to ancestry, unless the covariates describe that."
_MAX_LISTED_NAMES = 6


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Join `names` as "a, b and c". The end of a list longer than `_MAX_LISTED_NAMES` is replaced by a count."""
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} others"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else "".join(names)


def has_values(metrics: pd.DataFrame, column: str) -> bool:
    return column in metrics and bool(metrics[column].notna().any())


def flag_predictive_models(metrics: pd.DataFrame) -> pd.Series:
    """Return whether each row's lower bound is above 0: that of r beyond the PCs, or of r where there are no PCs."""
    return metrics.get(f"{BEYOND_PCS}_low", metrics["r_low"]).fillna(metrics["r_low"]) > 0


def select_best_models(metrics: pd.DataFrame, keys: Sequence[str] = ("trait",)) -> pd.DataFrame:
    """Return a row for each value of `keys`: the predictive model with the highest r, or else any with the highest r.

    The rows are in descending order of r, predictive ones first. The model listed first wins a tie.
    """
    ranked = metrics.assign(is_predictive=flag_predictive_models(metrics))
    return ranked.sort_values(["is_predictive", "r"], ascending=False, kind="stable").drop_duplicates(list(keys))


def find_tied_models(best_model: str, comparisons: pd.DataFrame) -> list[str]:
    """Return the models whose r is not significantly below that of `best_model`, from one trait's `comparisons`."""
    tied = comparisons["other"][(comparisons["model"] == best_model) & (comparisons["p"] >= _SIGNIFICANCE_LEVEL)]
    return [*comparisons["model"][comparisons["other"] == best_model], *tied]


def _format_estimate(row: pd.Series, column: str) -> str:
    return f"{row[column]:.3f} (95% interval {row[f'{column}_low']:.3f} to {row[f'{column}_high']:.3f})"


def _describe_families(row: pd.Series) -> Iterator[str]:
    if pd.isna(row.get("families")):
        return
    families = f"the {row['families']:,.0f} families" if row["families"] > 1 else "the one family"
    if pd.isna(row[WITHIN_FAMILY]):
        yield f"Accuracy within {families} is unknown: too few relatives are tested in the same fold."
    else:
        yield f"Within {families}, r = {_format_estimate(row, WITHIN_FAMILY)}."
    if row["r_family_mean"] > 0:
        yield f"Family means alone give r = {row['r_family_mean']:.3f}."
    elif pd.notna(row["r_family_mean"]):  # negative if the trait is centred within families
        yield "Family means alone do not predict the trait."


def _describe_reversed_scores(metrics: pd.DataFrame) -> Iterator[str]:
    if has_values(metrics, "r_as_given"):
        for model, r in metrics[["model", "r_as_given"]].dropna().to_numpy():
            yield (
                f"The score of {model} is negatively correlated with the trait (r = {r:.3f} as given), and is used "
                "with its sign reversed: check its effect alleles and the coding of the trait."
            )


def _describe_null_result(metrics: pd.DataFrame, best: pd.Series) -> Iterator[str]:
    if not has_values(metrics, BEYOND_PCS):
        yield "No model predicts clearly better than the covariates alone."
        yield f"The nearest is {best['model']}, with r = {_format_estimate(best, 'r')}."
        return
    yield "No model predicts clearly better than the covariates and ancestry (the PCs) alone."
    yield f"The highest r is {best['r']:.3f}, from {best['model']}, and the PCs alone give {best['r_pcs']:.3f}."
    # A model of the PCs alone has exactly 0 beyond them, which says nothing about the others.
    genetic = metrics[metrics[BEYOND_PCS] != 0]
    nearest = genetic.loc[genetic[BEYOND_PCS].idxmax()] if len(genetic) else best
    yield f"Beyond the PCs, {nearest['model']} has r = {_format_estimate(nearest, BEYOND_PCS)}."


def _describe_ranking(best: pd.Series, comparisons: pd.DataFrame) -> Iterator[str]:
    tied_models = find_tied_models(best["model"], comparisons)
    worse_models = comparisons[comparisons["model"] == best["model"]]
    if tied_models:
        yield f"It is not clearly ahead of {join_names(tied_models, 'or')}."
    elif len(worse_models):
        second = worse_models.iloc[0]
        prefix = "every other model; next is " if len(worse_models) > 1 else ""
        yield f"It is clearly ahead of {prefix}{second['other']}, with r = {second['r_other']:.3f}."


def _describe_effect_size(best: pd.Series) -> Iterator[str]:
    has_pcs = pd.notna(best.get(BEYOND_PCS))
    if pd.notna(best.get("auc")):
        reference = f"{best['auc_baseline']:.3f} from the covariates alone"
        if has_pcs:
            reference += f", {best['auc'] - best['auc_over_pcs']:.3f} with the PCs"
        source = ", the share of cases in the sample" if best["prevalence"] == best["case_share"] else ""
        yield (
            f"Its AUC is {best['auc']:.3f} ({reference}), and its R2 on the liability scale "
            f"{best['r2_liability']:.3f} at a prevalence of {best['prevalence']:.3g}{source}."
        )
        if pd.notna(best.get("odds_ratio_per_sd")):
            yield f"The odds ratio per SD of its score is {_format_estimate(best, 'odds_ratio_per_sd')}."
    elif best["r2"] > 0:
        reference = f", and the PCs alone {max(best['r2'] - best['r2_over_pcs'], 0):.1%}" if has_pcs else ""
        yield f"It explains {best['r2']:.1%} of the variance that the covariates leave{reference}."


def _describe_predictive_model(metrics: pd.DataFrame, best: pd.Series, comparisons: pd.DataFrame) -> Iterator[str]:
    accuracy = f"r = {_format_estimate(best, 'r')}"
    if len(metrics) == 1:
        yield f"The model {best['model']} predicts with {accuracy}."
    elif best["r"] < metrics["r"].max():
        yield f"Of the models that are clearly predictive, the best is {best['model']}, with {accuracy}."
    else:
        yield f"The best model is {best['model']}, with {accuracy}."
    yield from _describe_families(best)
    if pd.notna(best.get(BEYOND_PCS)):
        yield (
            f"Beyond ancestry (the PCs), r = {_format_estimate(best, BEYOND_PCS)}; "
            f"the PCs alone give {best['r_pcs']:.3f}."
        )
    else:
        yield NO_PCS_SENTENCE
    yield from _describe_effect_size(best)
    yield from _describe_ranking(best, comparisons)


def summarize_best_model(metrics: pd.DataFrame, comparisons: pd.DataFrame) -> list[str]:
    """Describe one trait: whether any model is predictive, which is best, and how much is ancestry or family."""
    best = select_best_models(metrics).iloc[0]
    if best["is_predictive"]:
        sentences = list(_describe_predictive_model(metrics, best, comparisons))
    else:
        sentences = [*_describe_null_result(metrics, best), *_describe_families(best)]
        if not has_values(metrics, BEYOND_PCS):
            sentences.append("No PCs were used.")
    return [*_describe_reversed_scores(metrics), *sentences]
