"""Logistic GWAS against plink2's results on the mice, statsmodels, and Firth's objective maximized by SciPy."""

import subprocess

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special

import ooc
from ooc.cli.main import run_cli
from tests.cohorts import simulate_cohort


def build_designs(dense, covariates):
    """Build a design matrix per variant: an intercept, the `covariates`, and last the mean-imputed variant."""
    is_observed = dense.table["disease"].notna().to_numpy()
    covariate_matrix = sm.add_constant(pd.get_dummies(dense.table[covariates], drop_first=True).astype(float))[
        is_observed
    ]
    return [
        np.column_stack([covariate_matrix, np.nan_to_num(x, nan=np.nanmean(x))]) for x in dense.copies[:, is_observed]
    ]


def simulate_separated_cohort():
    """Simulate variants: 0 only in cases, 1 only in controls, 2 constant, and 3 equal to a covariate."""
    dense = simulate_cohort(400, 12, seed=3, missing_rate=0)
    is_case = dense.table["disease"].to_numpy() == 1
    dense.copies[:3] = 0
    dense.copies[0, np.flatnonzero(is_case)[:9]] = dense.copies[1, np.flatnonzero(~is_case)[:20]] = 1
    dense.copies[3] = dense.table["sex"]
    return dense


@pytest.mark.parametrize(
    ("file", "name", "suffix"),
    [("mouse.bed", "gwas_logistic", ""), ("reference/gaps.bed", "gaps_gwas_logistic", "_meanimpute")],
)
def test_logistic_gwas_matches_plink2_on_mice(mouse, tmp_path, file, name, suffix):
    expected = pd.read_csv(mouse / "reference" / f"{name}.tsv", sep="\t").dropna()
    pcs = pd.read_csv(mouse / "reference" / "pca_eigenvectors.tsv", sep="\t").iloc[:, :7]
    table = ooc.gwas(mouse / file, pheno=mouse / "mouse.pheno.tsv", trait="high", pcs=pcs, cache=tmp_path)["high"]
    assert table["converged"].all()
    actual = table.set_index("id").loc[expected["ID"]]
    beta, se, p = (expected[column + suffix].to_numpy() for column in ("BETA", "SE", "P"))
    np.testing.assert_allclose(actual["beta"] / se, beta / se, atol=1e-3)
    np.testing.assert_allclose(actual["se"], se, rtol=1e-3)
    np.testing.assert_allclose(actual["log10_p"], np.log10(p), atol=1e-2)


@pytest.mark.parametrize("dosages", [False, True])
def test_logistic_gwas_matches_statsmodels_maximum_likelihood(dosages):
    """Cover large effects, rare variants, missing calls and missing traits, with more samples than one tile."""
    dense = simulate_cohort(700, 60, seed=1, missing_rate=0.03, h2=0.9, dosages=dosages)
    rng = np.random.default_rng(0)
    is_case = dense.table["disease"].to_numpy()
    dense.copies[:8] = rng.random((8, 700)) < 0.015
    dense.copies[8] = rng.binomial(2, 0.05 + 0.85 * is_case)
    dense.table["disease"] = np.where(rng.random(700) < 0.1, np.nan, is_case)
    covariates = ["sex", "age", "group"]
    actual = ooc.gwas(dense.open(), pcs=0, pheno=dense.table, trait="disease", covar=covariates)["disease"]
    non_firth_indices = np.flatnonzero(~actual["firth"])
    assert len(non_firth_indices) >= 57
    assert actual["beta"].abs().max() > 3
    all_designs = build_designs(dense, covariates)
    response = dense.table["disease"].dropna().to_numpy()
    fits = [sm.Logit(response, all_designs[index]).fit(disp=0) for index in non_firth_indices]
    beta, se = np.array([(fit.params[-1], fit.bse[-1]) for fit in fits]).T
    np.testing.assert_allclose(actual["beta"][non_firth_indices] / se, beta / se, atol=1e-3)
    np.testing.assert_allclose(actual["se"][non_firth_indices], se, rtol=1e-3)


def compute_firth_effect(design, response):
    def compute_loss(effects):
        link = design @ effects
        weight = special.expit(link) * special.expit(-link)
        return (np.logaddexp(0, link) - link * response).sum() - np.linalg.slogdet(design.T * weight @ design)[1] / 2

    return optimize.minimize(compute_loss, np.zeros(design.shape[1]), jac="3-point", tol=1e-7).x[-1]


def test_logistic_gwas_uses_firth_regression_under_separation():
    dense = simulate_separated_cohort()
    dense.table["marker"] = np.random.default_rng(0).normal(size=400)
    # Both alleles occur in cases and in controls, but dosage and covariate together separate them linearly.
    dense.copies[4] = np.round(256 * (0.9 + 0.2 * dense.table["disease"] + 0.2 * dense.table["marker"])) / 256
    actual = ooc.gwas(dense.open(), pcs=0, pheno=dense.table, trait="disease", covar="sex,marker")["disease"]
    assert np.flatnonzero(actual["firth"]).tolist() == [0, 1, 4]
    assert np.flatnonzero(actual["beta"].isna()).tolist() == [2, 3]
    for index in (0, 1, 4):
        expected = compute_firth_effect(
            build_designs(dense, ["sex", "marker"])[index], dense.table["disease"].to_numpy()
        )
        assert actual["beta"][index] == pytest.approx(expected, abs=1e-3 * actual["se"][index])


def test_logistic_gwas_avoids_firth_for_a_category_without_cases():
    dense = simulate_cohort(400, 20, seed=2)
    control_indices = np.flatnonzero(dense.table["disease"] == 0)[:30]
    dense.table.loc[control_indices, "group"] = "west"
    dense.copies[np.isnan(dense.copies)] = 1
    options = {"pheno": dense.table, "trait": "disease", "covar": "group"}
    actual = ooc.gwas(dense.open(), pcs=0, **options)["disease"]
    expected = ooc.gwas(dense.open(), pcs=0, remove=dense.samples.loc[control_indices, ["FID", "IID"]], **options)[
        "disease"
    ]
    assert not actual["firth"].any()
    np.testing.assert_allclose(actual["z"], expected["z"], atol=5e-3)


def test_logistic_gwas_output_file_matches_plink2(tmp_path, program):
    bed = simulate_separated_cohort().write_bed(tmp_path / "c")
    table = f"{tmp_path}/c.pheno.tsv"
    flags = ["--pheno", table, "--trait", "disease,y", "--covar", "sex", "--pcs", "0"]
    assert run_cli(["gwas", bed, *flags, "--out", f"{tmp_path}/a"]) == 0
    assert (tmp_path / "a.y.glm.linear").exists()
    command = [program("plink2"), "--bfile", tmp_path / "c", "--pheno", table, "--pheno-name", "disease", "--1"]
    command += ["--covar", table, "--covar-name", "sex", "--glm", "hide-covar", "omit-ref", "--threads", "1"]
    subprocess.run([*command, "--memory", "640", "--out", tmp_path / "b"], check=True, capture_output=True)
    actual, expected = (pd.read_csv(tmp_path / f"{stem}.disease.glm.logistic.hybrid", sep="\t") for stem in "ab")
    assert set(expected) <= set(actual)
    assert actual["FIRTH?"][:2].tolist() == ["Y", "Y"]
    assert (actual["ERRCODE"] == ".").equals(expected["ERRCODE"] == ".")
    assert actual["A1"].equals(expected["A1"])
    for column in ("OR", "LOG(OR)_SE", "Z_STAT", "P"):  # the tolerance is that of plink2's float32 iterations
        np.testing.assert_allclose(actual[column], expected[column], rtol=5e-3, atol=1e-4)
