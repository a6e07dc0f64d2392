"""Both papers' unmodified study files, and the second paper's findings in simulated cohorts."""

from pathlib import Path

import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def read_table(path):
    return pd.read_csv(path, sep="\t")


@pytest.mark.parametrize("study", sorted(CONFIG_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_dry_run_accepts_each_study_file(study):
    assert ooc.run(study, dry_run=True, threads=1).stages["fits"].max() > 10


@pytest.mark.slow
def test_chen2015_study_reproduces_the_papers_tables(tmp_path):
    assert run_cli(["run", str(CONFIG_DIRECTORY / "chen2015.toml"), "--out", str(tmp_path / "out")]) == 0
    refits = read_table(tmp_path / "out/refits.tsv")
    r2 = refits.query("trait == 'hair' and table == 'Table S3'").set_index("model")["r2"]
    assert r2["prs.adj + pcs"] > max(r2["prs.unadj"], r2["prs.adj"])
    assert len(refits.query("table == 'Figure 2'")) == 3 * 6 * 11
    with_pcs = read_table(tmp_path / "out/scores_and_pcs.tsv").set_index(["trait", "model"])["all"]
    assert with_pcs["hair", "prs.unadj"] > 3 * with_pcs["hair", "prs.adj"]
    assert list(read_table(tmp_path / "out/group_tests.tsv")["test"]) == ["Wald", "Wald", "chi-square"]
    page = (tmp_path / "out/report.html").read_text()
    assert all(title in page for title in [*refits["table"].unique(), "Simulation"])


@pytest.mark.slow
def test_spiliopoulou2015_study_recovers_the_simulated_signal(tmp_path):
    assert run_cli(["run", str(CONFIG_DIRECTORY / "spiliopoulou2015.toml"), "--out", str(tmp_path / "out")]) == 0
    metrics = read_table(tmp_path / "out/metrics.tsv")
    assert (metrics.query("model == 'penalised' and trait == 'hdl'")["r_low"] > 0).sum() == 5
    heritability = read_table(tmp_path / "out/croatia/heritability.tsv")
    assert ((heritability["h2"] - [0.8, 0.4, 0.55]).abs() < 3 * heritability["se"]).all()
    assert read_table(tmp_path / "out/orkney/series.tsv")["group"].nunique() == 3


@pytest.fixture(scope="module")
def study_results():
    """The r of each experiment, trait and model, and the result of the experiment `within`."""
    traits = {
        "polygenic": {"h2": 0.8, "causal": 0.1, "ancestry": 0},
        "major": {"h2": 0.5, "causal": 0.1, "major": 3, "major_share": 0.5, "ancestry": 0},
    }
    study = {
        "genotypes": "simulated:genotypes",
        "pheno": "simulated:pheno",
        "trait": list(traits),
        "pcs": 0,
        "folds": 5,
        "inner_folds": 2,
        "relatives": True,
        "relative_threshold": 0.25,
        "cohorts": {name: {"keep": f"simulated:samples.{number}"} for number, name in enumerate("ab", 1)},
        "experiments": {"within": {"test": "a"}, "across": {"train": "a", "test": "b"}},
        "models": {
            "dense": {"predictor": "gblup"},
            "sparse": {"predictor": "lasso", "top": [20], "per_decade": 5, "smallest": 0.1},
            "gwama": {"predictor": "external", "weights": {name: f"simulated:weights.{name}" for name in traits}},
            "penalised": {"members": ["dense", "sparse"], "combine": "best"},
            "meta": {"members": ["gwama", "penalised"]},
        },
        "simulate": {
            **{"samples": 2400, "variants": 24_000, "cohorts": 2, "populations": 1, "related": 0.6, "sibship": 5},
            **{"outside_samples": 10_000, "traits": traits},
        },
    }
    result = ooc.run(study)
    return result.metrics.set_index(["experiment", "trait", "model"])["r"].sort_index(), result.experiments["within"]


@pytest.mark.slow
def test_dense_models_win_with_relatives_and_a_polygenic_trait(study_results):
    r, within = study_results
    assert r["within", "polygenic", "dense"] > r["within", "polygenic", "sparse"] + 0.1
    assert r["within", "polygenic", "dense"] > r["across", "polygenic", "dense"] + 0.1
    by_group = within.tables["relatives"].set_index(["trait", "model", "group"])["r"]
    assert by_group["polygenic", "dense", "with_relative"] > by_group["polygenic", "dense", "without_relative"] + 0.1


@pytest.mark.slow
def test_sparse_models_win_with_large_effects_and_more_so_across_cohorts(study_results):
    r, _ = study_results
    sparse_gains = {
        experiment: r[experiment, "major", "sparse"] - r[experiment, "major", "dense"]
        for experiment in ("within", "across")
    }
    assert sparse_gains["across"] > sparse_gains["within"] > 0


@pytest.mark.slow
def test_meta_model_is_at_least_as_good_as_its_members(study_results):
    """Use the paired gains in r. For `major`, both members have the three large effects, so a tie is possible."""
    _, within = study_results
    comparisons = within.comparisons.query("model == 'meta' and other in ['gwama', 'penalised']")
    gains = comparisons.set_index(["trait", "other"])
    assert len(gains) == 4
    assert (gains["difference"] > 0).all(), gains
    assert (gains.loc["polygenic", "low"] > 0).all(), gains
    assert (gains.loc["major", "low"] > -0.02).all(), gains
