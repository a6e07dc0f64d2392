"""`fit --export` and `Model.export`, as plink2 and pgscatalog-core read them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pgscatalog.core import ScoringFile

import ooc
from ooc.cli.main import run_cli
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import run_plink2
from tests.models.helpers import build_weights_table, read_output_table, select_subset

DENSE = simulate_cohort(400, 300, fold_count=4, h2=0.7)
TRAINING = select_subset(DENSE, slice(320))
NEW = select_subset(DENSE, slice(320, None))
FIT_COMMAND = "fit c --pheno c.pheno.tsv --trait y --covar sex --pcs 2 --folds 4 --threads 1 --out m"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAINING.write_bed("c")


def run_fit(arguments):
    assert run_cli(f"{FIT_COMMAND} {arguments}".split()) == 0


@pytest.mark.parametrize(("flag", "column"), [("", "score"), ("--export-ancestry", "genetic")])
def test_export_gives_the_column_of_predict_in_plink2_and_score(program, flag, column):
    run_fit(f"--model prs --export w.tsv --export-format plink2 {flag}")
    predictions = ooc.predict("m", NEW.write_bed("new")).predictions
    assert min(predictions["score"].std(), predictions["ancestry"].std()) > 0.05
    run_plink2(program, "--bfile", "new", "--read-freq", "w.tsv", "--score", "w.tsv", "header", "cols=scoresums")
    expected = read_output_table("plink2.sscore")["SCORE1_SUM"]
    assert np.ptp(expected - predictions[column]) < 1e-4
    ooc.load_model("m").export("w.pgs.txt", export_ancestry=bool(flag))
    for path in ["w.pgs.txt", "w.tsv"]:
        np.testing.assert_allclose(ooc.score("new", weights=path).scores["SCORE1_SUM"], expected, atol=1e-4)


@pytest.mark.parametrize(("build", "expected"), [("grch38.p14", "GRCh38"), ("Sscrofa11.1", "None"), (None, "None")])
def test_export_is_read_by_pgscatalog_core(build, expected):
    table = DENSE.table.rename(columns={"y": "height (z=1)"})
    model = ooc.fit("c", pheno=table, trait="height (z=1)", model="prs", pcs=1, build=build, export="w.txt", threads=1)
    scoring_file = ScoringFile("w.txt")
    assert str(scoring_file.genome_build) == expected
    actual = {variant.rsID: float(variant.effect_weight) for variant in scoring_file.normalise()}
    weights = pd.Series(model.score_weights[:, 0], model.variants["id"])
    assert actual == pytest.approx(weights[weights != 0].to_dict(), rel=1e-6)


def test_export_of_an_external_score_is_proportional_to_it():
    effects = np.nan_to_num(DENSE.copies - np.nanmean(DENSE.copies, axis=1)[:, None]) @ DENSE.table["y"] / 400
    settings = {"external": {"weights": build_weights_table(DENSE, effects)}}
    ooc.fit("c", pheno=DENSE.table, trait="y", model="external", settings=settings, pcs=2, export="w.txt", threads=1)
    ratios = pd.read_csv("w.txt", sep="\t", comment="#")["effect_weight"] / effects
    assert ratios.std() < 1e-5 * ratios.mean()


def test_fit_leaves_no_stale_export(capsys):
    run_fit("--model prs --export w.txt")
    assert Path("w.txt").exists()
    run_fit("--model ancestry")
    assert "It is now w.txt.stale" in " ".join(capsys.readouterr().err.split())
    assert not Path("w.txt").exists()
    run_fit("--model prs --export w.txt")
    run_fit("--model ancestry --export w.txt")
    assert not Path("w.txt").exists()
