"""External GWAS and published scores in `cv` and `fit`: the default set, the stack, and overlap with the cohort."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.pipeline import gwas_overlap
from ooc.stats.sample_overlap import OverlapEstimate
from tests.external_gwas import OTHER_ROWS, TARGET_ROWS, compute_gwas, select_target, simulate_population
from tests.models.helpers import read_output_table

POPULATION = simulate_population()
TARGET = select_target(POPULATION)
GWAS = compute_gwas(POPULATION, OTHER_ROWS)
OVERLAPPING_GWAS = compute_gwas(POPULATION, np.r_[TARGET_ROWS, OTHER_ROWS[:1000]])
OPTIONS = {"pheno": TARGET.table, "trait": "y", "covar": "sex", "pcs": 1, "folds": TARGET.folds, "threads": 1}


def run_cross_validation(**options):
    return ooc.cross_validate(TARGET.open(), **OPTIONS | options)


def get_accuracy(result):
    return result.metrics.set_index("model")["r"]


def get_member_weights(result):
    rows = result.choices.query("model == 'stack'")
    return rows.groupby(rows["setting"].str.removeprefix("member="))["scale"].mean()


def compute_oracle_accuracy(predictions):
    """Return `r` in `predictions` of least squares on the true causal variants, fitted to the GWAS samples."""
    table = POPULATION.table
    copies = POPULATION.copies[POPULATION.variants["id"].isin(POPULATION.causal_ids)].T
    design = np.column_stack([copies, np.ones(len(table)), table["sex"], table["group"] == "north"])
    effects = np.linalg.lstsq(design[OTHER_ROWS], table["y"].iloc[OTHER_ROWS])[0][: copies.shape[1]]
    scores = pd.Series(copies @ effects, index=table["IID"])
    return np.corrcoef(scores[predictions["IID"]], predictions["observed"] - predictions["baseline"])[0, 1]


def test_cv_adds_a_gwas_to_the_default_models_and_the_stack():
    result = run_cross_validation(sumstats=GWAS)
    accuracy = get_accuracy(result)
    assert {"sumstats", "sumstats_joint", "mixture", "gblup", "stack"} <= set(accuracy.index)
    assert accuracy["sumstats"] > compute_oracle_accuracy(result.predictions) - 0.01
    assert result.metrics.set_index("model").loc["sumstats", "r_low"] > accuracy["mixture"]
    assert accuracy["stack"] > accuracy["sumstats"] - 0.01
    assert get_member_weights(result)[["sumstats", "sumstats_joint"]].sum() > 0.7
    assert not result.tables["sumstats"]["withheld"].any()
    assert any("variants used" in line for line in result.summary() if isinstance(line, str))


def test_cv_stacks_each_of_several_gwas():
    """The first GWAS has the odd chromosomes, and the second the even ones."""
    is_odd = GWAS["chromosome"].astype(int) % 2 == 1
    result = run_cross_validation(sumstats=[GWAS[is_odd], GWAS[~is_odd]], model="clump,stack")
    assert get_accuracy(result)["stack"] > get_accuracy(result)["clump"] + 0.05
    assert (get_member_weights(result)[["clump:table#1", "clump:table#2"]] > 0.7).all()


def test_fit_saves_the_stack_of_many_published_scores():
    hits = GWAS.loc[GWAS["p_value"] < 1e-4, "chromosome":"beta"]
    scores = [rows for _, rows in hits.groupby(hits["chromosome"].astype(int) % 3)]
    rng = np.random.default_rng(0)
    scores += [GWAS.loc[:, "chromosome":"beta"].assign(beta=rng.normal(size=len(GWAS))) for _ in range(10)]
    options = OPTIONS | {"weights": scores, "model": "external,stack"}
    accuracy = get_accuracy(ooc.cross_validate(TARGET.open(), **options))
    assert accuracy["stack"] > accuracy["external"] + 0.05
    model = ooc.fit(TARGET.open(), **options)
    is_hit = model.variants["pos"].isin(hits["base_pair_location"]).to_numpy()
    assert is_hit.sum() == len(hits)
    assert np.abs(model.score_weights[is_hit]).min() > np.abs(model.score_weights[~is_hit]).max()


def test_external_hands_a_raw_gwas_to_sumstats(caplog):
    actual = run_cross_validation(weights=GWAS, model="external").predictions["external"]
    assert "marginal effects of a GWAS" in caplog.text
    expected = run_cross_validation(sumstats=GWAS, model="sumstats").predictions["sumstats"]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_cv_withholds_a_gwas_that_included_the_cohort(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TARGET.write_bed("c")
    OVERLAPPING_GWAS.to_csv("g.tsv", sep="\t", index=False)
    command = "cv c.bed --pheno c.pheno.tsv --trait y --covar sex --pcs 1 --folds c.folds.tsv --threads 1"
    assert run_cli(f"{command} --sumstats g.tsv --model sumstats,gblup,stack --out with".split()) == 0
    assert "g.tsv overlaps this cohort" in " ".join(capsys.readouterr().out.split())
    assert run_cli(f"{command} --model gblup,stack --out without".split()) == 0
    pd.testing.assert_frame_equal(*(read_output_table(f"{name}/predictions.tsv") for name in ("with", "without")))
    row = read_output_table("with/metrics.tsv").set_index("model").loc["sumstats"]
    assert np.isnan(row["r"])
    assert "withheld" in row["note"]
    assert read_output_table("with/sumstats.tsv")["withheld"].item()
    assert "g.tsv overlaps this cohort" in (tmp_path / "with/report.html").read_text()


def test_cv_keeps_the_independent_one_of_two_gwas():
    actual = run_cross_validation(sumstats=[OVERLAPPING_GWAS, GWAS], model="clump,stack")
    assert actual.tables["sumstats"]["withheld"].tolist() == [True, False]
    expected = run_cross_validation(sumstats=GWAS, model="clump,stack")
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions)


def test_cv_reports_the_enrichments_of_an_independent_gwas_and_does_not_fit_a_withheld_one(tmp_path):
    annotations = pd.DataFrame({"id": GWAS["rsid"], "<i>coding": 1 * (GWAS["p_value"] < 1e-3)})
    result = run_cross_validation(
        sumstats=[OVERLAPPING_GWAS, GWAS], model="sumstats", annotations=annotations, out=tmp_path / "results"
    )
    assert len(result.tables["enrichments"]) == 1
    assert "&lt;i&gt;coding" in (tmp_path / "results/report.html").read_text().partition("External GWAS</h")[2]


def test_cv_warns_about_an_inconclusive_overlap(monkeypatch, caplog):
    monkeypatch.setattr(gwas_overlap, "estimate_overlap", lambda *arguments: OverlapEstimate(0.45, 0.13))
    result = run_cross_validation(sumstats=GWAS, model="clump")
    assert get_accuracy(result)["clump"] > 0.3
    assert "may overlap this cohort" in caplog.text
    assert not any("No sign" in note for note in result.notes)


def test_cv_reports_the_pcs_alone_if_every_model_is_withheld():
    accuracy = get_accuracy(run_cross_validation(sumstats=OVERLAPPING_GWAS, model="clump,stack"))
    assert accuracy.dropna().index.tolist() == ["ancestry"]
    assert set(accuracy.index) == {"ancestry", "clump", "stack"}


def test_cv_tests_but_does_not_stack_a_gwas_that_included_only_the_training_samples():
    gwas = compute_gwas(POPULATION, np.r_[TARGET_ROWS[:300], OTHER_ROWS[:1000]])
    result = run_cross_validation(sumstats=gwas, model="clump,gblup,stack", test=TARGET.samples[300:][["FID", "IID"]])
    assert get_accuracy(result)["clump"] > 0.3
    assert "clump" not in get_member_weights(result)


def test_fit_refuses_to_scale_a_gwas_on_its_own_samples():
    with pytest.raises(ooc.InputError, match="overlaps this cohort"):
        ooc.fit(TARGET.open(), sumstats=OVERLAPPING_GWAS, model="sumstats", **OPTIONS)


def test_cv_refuses_a_gwas_that_no_model_uses():
    with pytest.raises(ooc.InputError, match="configures the models sumstats and clump"):
        run_cross_validation(sumstats=GWAS, model="gblup")
    with pytest.raises(ooc.InputError, match="sumstats=FILE"):
        run_cross_validation(model="sumstats")


def test_run_reads_a_gwas_relative_to_the_study_file_and_reports_its_qc(tmp_path):
    TARGET.write_bed(tmp_path / "c")
    GWAS.to_csv(tmp_path / "g.tsv", sep="\t", index=False)
    (tmp_path / "study.toml").write_text(
        'genotypes = "c.bed"\npheno = "c.pheno.tsv"\ntrait = "y"\npcs = 1\nfolds = 4\nsumstats = "g.tsv"\n'
        'model = ["sumstats", "clump", "stack"]\nout = "results"\n'
    )
    assert run_cli(["run", str(tmp_path / "study.toml"), "--threads", "1"]) == 0
    assert (read_output_table(tmp_path / "results/metrics.tsv")["r"] > 0.5).all()
    report = (tmp_path / "results/report.html").read_text()
    assert all(text in report for text in ["Variants used", "No sign that the GWAS g.tsv", "Weights in the stack"])


def test_score_sums_a_raw_gwas_and_says_what_it_is(caplog):
    sums = ooc.score(TARGET.open(), weights=GWAS).scores["SCORE1_SUM"]
    np.testing.assert_allclose(sums, GWAS["beta"] @ TARGET.copies, atol=1e-3)
    assert "marginal effects of a GWAS" in caplog.text


def test_cv_reports_the_enrichment_of_annotations(tmp_path):
    annotations = pd.DataFrame({"id": GWAS["rsid"], "significant": 1 * (GWAS["p_value"] < 1e-3)})
    result = run_cross_validation(model="mixture", annotations=annotations, out=tmp_path / "results")
    assert "Enrichment of the annotations:" in [line for line in result.summary() if isinstance(line, str)]
    enrichment = result.tables["enrichments"]["enrichment"].item()
    assert enrichment > 2
    assert "Enrichment is the odds ratio" in (tmp_path / "results/report.html").read_text()
