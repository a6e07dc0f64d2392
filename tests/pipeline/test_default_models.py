"""The default models of a small cohort and of the scheme cv2, and the default stack's accuracy on breeding data."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.pipeline import default_models
from tests.cohorts import simulate_cohort

COHORT = simulate_cohort(150, 200, fold_count=3)
OPTIONS = {"pheno": COHORT.table, "trait": "y", "folds": COHORT.folds, "pcs": 1, "threads": 1}
LARGE_COHORT_MODELS = {"ancestry", "prs", "gblup", "mixture"}


def list_stack_members(result):
    return set(result.choices.query("model == 'stack'")["setting"].str.removeprefix("member="))


def test_cv_adds_the_kernel_and_unreported_twins_in_a_small_cohort():
    result = ooc.cross_validate(COHORT.open(), **OPTIONS)
    assert set(result.metrics["model"]) == set(result.choices["model"]) | {"ancestry"}
    assert set(result.metrics["model"]) == LARGE_COHORT_MODELS | {"rkhs", "stack"}
    assert list_stack_members(result) == LARGE_COHORT_MODELS | {"rkhs", "rkhs.unadj", "mixture.unadj"}


def test_cv_adds_nothing_in_a_large_cohort(monkeypatch):
    monkeypatch.setattr(default_models, "MAX_SMALL_COHORT_SAMPLES", 149)
    assert list_stack_members(ooc.cross_validate(COHORT.open(), **OPTIONS)) == LARGE_COHORT_MODELS


def test_fit_leaves_out_the_kernel_and_says_so(caplog):
    caplog.set_level("INFO")
    assert not ooc.fit(COHORT.open(), **OPTIONS).is_private
    assert "also has rkhs" in caplog.text
    assert "--model prs,gblup,mixture,rkhs,mixture.unadj,rkhs.unadj,stack" in caplog.text


def test_cv2_adds_multitrait_to_the_default_models_and_to_the_anchor_of_the_stack():
    noise = np.random.default_rng(0).normal(size=150) * COHORT.table["y"].std()
    options = OPTIONS | {"pheno": COHORT.table.assign(other=COHORT.table["y"] + 1.5 * noise), "trait": "y,other"}
    result = ooc.cross_validate(COHORT.open(), cv_scheme="cv2", **options)
    accuracy = result.metrics.groupby("model")["r"].mean()
    assert accuracy["multitrait"] > accuracy["rkhs"] + 0.1
    assert accuracy["stack"] > accuracy["multitrait"] - 0.02


@pytest.mark.slow
def test_default_stack_matches_the_best_reference_on_wheat(shared, tmp_path):
    directory = shared / "data/breeding"
    reference = pd.read_csv(directory / "reference.tsv", sep="\t").set_index("trait").loc["yield_E2"]
    metrics = ooc.cross_validate(
        directory / "wheat_htp/wheat_htp.bed",
        pheno=directory / "wheat_htp/wheat_htp.pheno.tsv",
        trait="yield_E2",
        folds=directory / "wheat_htp/wheat_htp.folds.tsv",
        cache=tmp_path,
        threads=1,
    ).metrics.set_index("model")
    assert metrics.loc["stack", "r"] > reference[["ooc_gblup", "ooc_stack", "rkhs"]].max() - 0.01
