"""Accuracy beyond the PCs, by group and by risk stratum, against simulated truth and statsmodels."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import ooc
from ooc.validation.evaluation.trait_metrics import EvaluationReferences, evaluate_groups, evaluate_trait
from tests.two_populations import SAMPLE_COUNT, simulate_two_populations

COHORT = simulate_two_populations()
TABLE = COHORT.dense.table.assign(disease=lambda table: (table["heritable"] > table["heritable"].quantile(0.7)) * 1)
RANDOM_EFFECTS = np.random.default_rng(5).normal(size=len(COHORT.effects))


def run_cross_validation(trait, effects, model="external", pheno=TABLE, **options):
    settings = {"external": {"weights": COHORT.get_weights(effects)}, "prs": {"thresholds": [0.05, 1]}}
    return ooc.cross_validate(
        COHORT.dense.open(), pheno=pheno, trait=trait, model=model, settings=settings, threads=1, **options
    )


def get_summary_text(result):
    return " ".join(item for item in result.summary() if isinstance(item, str))


def read_first_paragraph(output_directory):
    return re.search(r"<main>.*?<p>(.*?)</p>", (output_directory / "report.html").read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def true_score_result():
    models = "ancestry,external,external.unadj"
    return run_cross_validation("heritable,disease", COHORT.effects, models, group="population")


def test_cv_does_not_call_random_weights_predictive(tmp_path):
    result = run_cross_validation("env", RANDOM_EFFECTS, out=tmp_path)
    row = result.metrics.iloc[0]
    assert row["r_low"] > 0.4
    assert row["r_beyond_pcs_low"] <= 0 <= row["r_beyond_pcs_high"]
    assert row["r2_over_pcs"] == pytest.approx(0, abs=0.01)
    assert pd.isna(row["r_within_family"])
    accuracy_table, gain_table = result.summary()[:2]
    assert {"r", "r_beyond_pcs"} <= set(accuracy_table)
    assert {"r_beyond_pcs_low", "r_beyond_pcs_high", "p_beyond_pcs", "r2_over_pcs"} <= set(gain_table)
    for text in (get_summary_text(result), read_first_paragraph(tmp_path)):
        assert "No model predicts clearly better than the covariates and ancestry" in text
        assert f"the PCs alone give {row['r_pcs']:.3f}" in text


def test_cv_reports_that_no_pcs_were_used(tmp_path):
    result = run_cross_validation("env,heritable", COHORT.effects, pcs=0, out=tmp_path)
    assert result.metrics[["r_beyond_pcs", "p_beyond_pcs", "r2_over_pcs"]].isna().all(axis=None)
    assert get_summary_text(result).count("No PCs were used") == 2
    assert "No PCs were used" in read_first_paragraph(tmp_path)


def test_r_beyond_pcs_recovers_the_accuracy_within_populations(true_score_result):
    metrics = true_score_result.metrics.query("trait == 'heritable'").set_index("model")
    values = pd.DataFrame({"trait": TABLE["heritable"], "genetic": COHORT.genetic})
    expected = (values - values.groupby(TABLE["population"]).transform("mean")).corr().iloc[0, 1]
    assert metrics["r_beyond_pcs"].tolist() == pytest.approx([0, expected, expected], abs=0.02)
    assert "The best model is external" in get_summary_text(true_score_result)


def test_gains_over_pcs_are_differences_from_the_ancestry_model(true_score_result):
    metrics = true_score_result.metrics.set_index(["trait", "model"])
    for trait, column in [("heritable", "r2"), ("disease", "r2"), ("disease", "auc")]:
        rows = metrics.loc[trait]
        np.testing.assert_allclose(rows[f"{column}_over_pcs"], rows[column] - rows[column]["ancestry"], atol=1e-9)
    assert metrics["r_pcs"]["heritable", "external"] == pytest.approx(metrics["r"]["heritable", "ancestry"])


def test_odds_ratio_per_sd_matches_logistic_regression(true_score_result):
    pcs = sm.add_constant(true_score_result.context.pcs)
    score = stats.zscore(sm.OLS(COHORT.genetic, pcs).fit().resid)
    fit = sm.Logit(TABLE["disease"], pcs.assign(score=score)).fit(disp=0)
    row = true_score_result.metrics.set_index(["trait", "model"]).loc["disease", "external"]
    assert np.log(row["odds_ratio_per_sd"]) == pytest.approx(fit.params["score"], abs=fit.bse["score"])


def test_group_metrics_describe_each_groups_predictions(true_score_result):
    predictions = true_score_result.predictions.merge(TABLE[["IID", "population"]])
    groups = true_score_result.tables["group_metrics"].set_index(["trait", "group", "model"])
    assert set(true_score_result.metrics) - {"trait", "model"} <= set(groups)
    for (trait, population), rows in predictions.groupby(["trait", "population"]):
        actual = groups.loc[trait, population, "external"]
        assert actual["n"] == len(rows)
        expected = (rows["observed"] - rows["baseline"]).corr(rows["external"] - rows["baseline"])
        assert actual["r"] == pytest.approx(expected)
        assert actual["r2"] <= expected**2
        if trait == "disease":
            assert actual["auc"] == pytest.approx(roc_auc_score(rows["observed"], rows["external"]))


def test_evaluate_groups_gives_only_n_for_a_tiny_or_constant_group():
    table = pd.DataFrame({"trait": "d", "observed": np.r_[np.ones(20), np.arange(23) % 2], "baseline": 0.5})
    table["score"] = np.linspace(0.1, 0.9, len(table))
    groups = pd.Categorical(["constant"] * 20 + ["mixed"] * 20 + ["tiny"] * 3)
    actual = evaluate_groups(table, ["score"], EvaluationReferences(), {"site": groups}, binary=True)
    assert actual["n"].tolist() == [20, 20, 3]
    assert actual["r2"].notna().tolist() == [False, True, False]


def test_cv_reports_a_negatively_correlated_external_score(tmp_path):
    result = run_cross_validation("heritable", -COHORT.effects, out=tmp_path)
    row = result.metrics.iloc[0]
    assert row["r_as_given"] == pytest.approx(-np.sqrt(0.5), abs=0.05)
    assert row["r"] > 0.7
    for text in (get_summary_text(result), read_first_paragraph(tmp_path)):
        assert f"negatively correlated with the trait (r = {row['r_as_given']:.3f} as given)" in text


def test_evaluate_trait_gives_the_partial_correlation_in_another_cohort():
    rng = np.random.default_rng(0)
    pcs = rng.normal(size=(300, 3))
    score = pcs[:, 0] + rng.normal(size=300)
    table = pd.DataFrame({"trait": "y", "baseline": 0.0, "score": score})
    table["observed"] = pcs.sum(axis=1) + 0.3 * score + rng.normal(size=300)
    fit = sm.OLS(table["observed"], np.column_stack([np.ones(300), pcs, score])).fit()
    t = fit.tvalues.iloc[-1]
    row = evaluate_trait(table, ["score"], EvaluationReferences(pcs), cross_validated=False).metrics.iloc[0]
    assert row["r_beyond_pcs"] == pytest.approx(t / np.sqrt(t**2 + fit.df_resid))


def test_risk_table_matches_counts_and_population_risks():
    rng = np.random.default_rng(0)
    score = rng.normal(size=200_000)
    risks = expit(-2 + 0.7 * score)
    table = pd.DataFrame({"trait": "d", "observed": rng.random(len(score)) < risks, "baseline": 0.1, "score": risks})
    evaluation = evaluate_trait(table, ["score"], EvaluationReferences(), binary=True, cross_validated=False)
    assert evaluation.metrics["odds_ratio_per_sd"].item() == pytest.approx(np.exp(0.7), rel=0.02)
    actual = evaluation.risk.set_index("stratum")
    for stratum, low, high in [("decile 1", 0, 0.1), ("decile 10", 0.9, 1), ("top 5%", 0.95, 1), ("top 1%", 0.99, 1)]:
        mask = (score >= np.quantile(score, low)) & (score <= np.quantile(score, high))
        expected = stats.contingency.odds_ratio(pd.crosstab(mask, table["observed"]), kind="sample")
        assert actual["risk"][stratum] == pytest.approx(table["observed"][mask].mean())
        bounds = actual.loc[stratum, ["odds_ratio_low", "odds_ratio_high"]].tolist()
        assert bounds == pytest.approx(list(expected.confidence_interval()))

    sample = table[table["observed"] | (rng.random(len(table)) < 0.2)]
    options = {"binary": True, "prevalence": risks.mean(), "cross_validated": False}
    reweighted = evaluate_trait(sample, ["score"], EvaluationReferences(), **options).risk.set_index("stratum")
    top_decile = sample["score"] > sample["score"].quantile(0.9)
    expected_risk = risks[risks >= sample["score"][top_decile].min()].mean()
    assert reweighted["risk"]["decile 10"] == pytest.approx(expected_risk, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("binary", "pcs_from_table", "trait_count"), [(False, False, 60), (True, True, 30)])
def test_r_beyond_pcs_is_centered_on_zero_for_null_traits(binary, pcs_from_table, trait_count):
    traits = COHORT.draw_null_traits(trait_count, seed=1, binary=binary)
    options = {"covar": "age", "folds": 5}
    if pcs_from_table:
        centered = COHORT.dense.copies.T - COHORT.dense.copies.mean(axis=1)
        pcs = pd.DataFrame(np.linalg.svd(centered, full_matrices=False)[0][:, :3], columns=["PC1", "PC2", "PC3"])
        options["pcs"] = TABLE[["FID", "IID"]].join(pcs)
    models = "external,external.unadj,prs,prs.adj,prs.unadj,stack"
    metrics = run_cross_validation(list(traits), RANDOM_EFFECTS, models, TABLE.join(traits), **options).metrics
    by_model = metrics["model"]
    standard_error = np.sqrt(2 / SAMPLE_COUNT / trait_count)
    assert metrics["r_beyond_pcs"].groupby(by_model).mean().abs().max() < 3 * standard_error
    assert (metrics["p_beyond_pcs"] < 0.05).groupby(by_model).mean().max() <= 0.07
    is_covered = (metrics["r_beyond_pcs_low"] <= 0) & (metrics["r_beyond_pcs_high"] >= 0)
    assert is_covered.groupby(by_model).mean().min() >= 0.93
