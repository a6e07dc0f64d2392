"""Each metric and test against SciPy, scikit-learn, statsmodels, a published figure or simulated truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.metrics import explained_variance_score, r2_score, roc_auc_score

import ooc
from ooc.errors import InputError
from ooc.stats.liability import compute_liability_factor, compute_liability_r2
from ooc.validation.evaluation.comparisons import compare_models, compute_williams_variance
from ooc.validation.evaluation.metrics import compute_auc, compute_metrics
from tests.cohorts import simulate_cohort


def simulate_predictions(sample_count, seed, trait_count=1, distribution="standard_normal"):
    """Return predictions of models a and b, which each have r = 0.5 with the trait minus its baseline."""
    rng = np.random.default_rng(seed)
    baseline, signal, noise, first, second = getattr(rng, distribution)(size=(5, sample_count * trait_count))
    columns = {"observed": signal + noise, "baseline": 0, "a": signal + first, "b": signal + second}
    labels = {
        "trait": np.repeat(np.arange(trait_count), sample_count).astype(str),
        "fold": np.arange(sample_count * trait_count) % 3,
    }
    return pd.DataFrame(labels | {name: baseline + values for name, values in columns.items()})


def test_compute_metrics_matches_reference_libraries():
    table = simulate_predictions(500, 0, distribution="random")
    row = compute_metrics(table, ["a"], external_models=["a"]).iloc[0]
    target = table["observed"] - table["baseline"]
    increment = table["a"] - table["baseline"]
    pearson = stats.pearsonr(target, increment)
    total_r2, baseline_r2 = (r2_score(table["observed"], table[name]) for name in ("a", "baseline"))
    expected = {
        "r": pearson.statistic,
        "r_low": pearson.confidence_interval().low,
        "r_high": pearson.confidence_interval().high,
        "r_raw": table["observed"].corr(table["a"]),
        "r_fold_mean": target.groupby(table["fold"]).corr(increment).mean(),
        "r2": 1 - (1 - total_r2) / (1 - baseline_r2),
        "r2_total": total_r2,
        "r2_gain": total_r2 - baseline_r2,
        "slope": sm.OLS(target, sm.add_constant(increment)).fit().params.iloc[1],
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9)


def test_compute_metrics_doubles_the_variance_of_cross_validated_models_only():
    metrics = compute_metrics(
        simulate_predictions(300, 1, distribution="random").assign(b=lambda table: table["a"]),
        ["a", "b"],
        external_models=["b"],
    )
    lower_margins = np.arctanh(metrics["r"]) - np.arctanh(metrics["r_low"])
    assert lower_margins[0] / lower_margins[1] == pytest.approx(np.sqrt(2))


def test_compute_metrics_gives_zero_r_for_a_model_equal_to_the_baseline():
    table = simulate_predictions(100, 2).assign(a=lambda table: table["baseline"], b=lambda table: table["baseline"])
    assert compute_metrics(table, ["a"]).iloc[0][["r", "r2", "p"]].tolist() == [0, 0, 1]
    assert compare_models(table, ["a", "b"]).iloc[0][["difference", "p"]].tolist() == [0, 1]


def test_compute_auc_handles_ties_and_gives_the_delong_variance():
    rng = np.random.default_rng(0)
    case = rng.random(200) < 0.3
    score = np.round(case + rng.normal(size=200), 1)
    wins = (np.sign(score[case, None] - score[~case]) + 1) / 2
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    assert compute_auc(case, score) == pytest.approx((roc_auc_score(case, score), variance))


def test_compute_williams_variance_matches_simulated_differences():
    matrix = np.array([[1, 0.5, 0.45], [0.5, 1, 0.7], [0.45, 0.7, 1]])
    sample_count = 200
    draws = stats.zscore(np.random.default_rng(0).multivariate_normal([0, 0, 0], matrix, (5000, sample_count)), axis=1)
    differences = (draws[..., 0] * (draws[..., 1] - draws[..., 2])).mean(axis=1)
    # The tolerance is three standard errors.
    assert compute_williams_variance(0.5, 0.45, 0.7, sample_count) == pytest.approx(differences.var(), rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["standard_normal", "laplace"])
def test_intervals_and_comparisons_have_nominal_error_rates_for_fixed_scores(distribution):
    table = simulate_predictions(200, 3, trait_count=2000, distribution=distribution)
    metrics = compute_metrics(table, ["a"], cross_validated=False)
    assert 0.93 <= ((metrics["r_low"] < 0.5) & (metrics["r_high"] > 0.5)).mean() <= 0.97
    assert 0.03 <= (compare_models(table, ["a", "b"], cross_validated=False)["p"] < 0.05).mean() <= 0.07


@pytest.mark.parametrize(("prevalence", "case_fraction"), [(0.3, 0.25), (0.05, 0.5), (0.2, 0.2)])
def test_compute_liability_r2_recovers_the_simulated_value(prevalence, case_fraction):
    score, noise = np.random.default_rng(0).normal(size=(2, 1_000_000))
    case = np.sqrt(0.2) * score + np.sqrt(0.8) * noise > stats.norm.isf(prevalence)
    sampled = np.r_[
        np.flatnonzero(case)[: int(90_000 * case_fraction)], np.flatnonzero(~case)[: int(90_000 * (1 - case_fraction))]
    ]
    observed = np.corrcoef(score[sampled], case[sampled])[0, 1] ** 2
    assert compute_liability_r2(observed, prevalence, case_fraction) == pytest.approx(0.2, abs=0.008)


def test_compute_liability_factor_matches_chen_2015():
    assert compute_liability_factor(0.3, 0.25) == pytest.approx(1.9456, abs=1e-4)


@pytest.fixture(scope="module")
def case_control():
    cohort = simulate_cohort(2000, 100, seed=4, h2=0.5, causal_fraction=0.2)
    options = {"pheno": cohort.table, "trait": "disease,y", "covar": "sex", "pcs": 2, "folds": 5, "prevalence": 0.1}
    return cohort, ooc.cross_validate(cohort.open(), model="ancestry,prs,prs.unadj", **options)


def test_cv_predicts_calibrated_probabilities(case_control):
    _, result = case_control
    table = result.predictions[result.predictions["trait"] == "disease"]
    assert np.ptp(table.groupby("fold")["observed"].sum()) <= 1
    for model in ("prs", "prs.unadj"):
        row = result.metrics.set_index(["trait", "model"]).loc["disease", model]
        assert row["auc"] == pytest.approx(roc_auc_score(table["observed"], table[model]))
        assert row["auc_low"] > row["auc_baseline"]
        assert row["r2_liability"] == pytest.approx(compute_liability_r2(row["r2"], 0.1, 0.3))
        log_odds = sm.add_constant(np.log(table[model] / (1 - table[model])))
        intercept, slope = sm.Logit(table["observed"], log_odds).fit(disp=0).params
        assert (intercept, slope) == pytest.approx((0, 1), abs=0.1)
    assert result.metrics[result.metrics["trait"] == "y"]["auc"].isna().all()


def test_pc_share_is_the_r2_of_the_prediction_on_the_pcs(case_control):
    cohort, result = case_control
    table = result.predictions[result.predictions["trait"] == "y"].reset_index()
    design = sm.add_constant(result.context.pcs.assign(sex=cohort.table["sex"]))
    expected = sm.OLS(table["prs.unadj"] - table["baseline"], design).fit().rsquared
    row = result.tables["beyond_pcs"].set_index(["trait", "model"]).loc["y", "prs.unadj"]
    assert row["pc_share"] == pytest.approx(expected, abs=1e-6)


def test_compute_metrics_ignores_a_mean_shift_in_another_cohort():
    table = simulate_predictions(500, 0)
    shifted = table.assign(observed=table["observed"] + 5, a=table["a"] + 5)
    expected = explained_variance_score(table["observed"] - table["baseline"], table["a"] - table["baseline"])
    actual = compute_metrics(shifted, ["a"], cross_validated=False).iloc[0]
    assert actual["r2"] == pytest.approx(expected)
    assert actual["r2_total"] == pytest.approx(explained_variance_score(table["observed"], table["a"]))


@pytest.mark.parametrize(
    ("trait", "prevalence", "message"),
    [
        ("y", 0.1, "none of the traits is binary"),
        ("disease", "diseas=0.1", "disease"),
        ("disease", "0.1,0.2", "has 2 numbers"),
        ("disease", 10, "prevalence"),
    ],
)
def test_cv_rejects_an_invalid_prevalence(trait, prevalence, message):
    cohort = simulate_cohort(100, 20)
    with pytest.raises(InputError, match=message):
        ooc.cross_validate(cohort.open(), pheno=cohort.table, trait=trait, prevalence=prevalence, model="prs")
