"""`sumstats_joint`, against simulated truth and against one GWAS of the pooled samples."""

import numpy as np
import pandas as pd
import pytest

import ooc
from tests.gwas_cohorts import VARIANT_COUNT, VARIANTS, compute_gwas, open_copies, simulate_copies, simulate_study

STUDY = simulate_study()
GWAS_SIZE = 700
COHORT_COPIES = STUDY.gwas_copies[:, GWAS_SIZE:2000]
COHORT_TRAIT = STUDY.trait[GWAS_SIZE:2000]
GWAS = compute_gwas(STUDY.gwas_copies[:, :GWAS_SIZE], STUDY.trait[:GWAS_SIZE])
REFERENCE = open_copies(STUDY.reference_copies)


@pytest.fixture(scope="module")
def fit_cohort(tmp_path_factory):
    """A function that fits `model` to a cohort's `trait` and `gwas`. Other keywords are covariates."""
    options = {"cache": tmp_path_factory.mktemp("cache"), "pcs": 0, "threads": 1, "folds": 4, "hwe": 0}

    def fit_model(model="sumstats_joint", trait=COHORT_TRAIT, gwas=GWAS, copies=COHORT_COPIES, **covariates):
        genotypes = open_copies(copies)
        pheno = pd.DataFrame({"IID": genotypes.samples["IID"], "y": trait, **covariates})
        inputs = {"pheno": pheno, "trait": "y", "covar": list(covariates), "sumstats": gwas, "ld_reference": REFERENCE}
        return ooc.fit(genotypes, model=model, **inputs, **options)

    return fit_model


def test_joint_fit_is_as_accurate_as_a_gwas_of_the_pooled_samples(fit_cohort, tmp_path):
    pooled_gwas = compute_gwas(STUDY.gwas_copies[:, :2000], STUDY.trait[:2000])
    pooled = ooc.fit(REFERENCE, sumstats=pooled_gwas, pcs=0, threads=1, cache=tmp_path)
    joint = fit_cohort()
    assert STUDY.compute_accuracy(joint) > STUDY.compute_accuracy(pooled) - 0.01
    assert STUDY.compute_accuracy(joint) > STUDY.compute_accuracy(fit_cohort("sumstats")) + 0.03
    table = ooc.predict(joint, open_copies(STUDY.target_copies), threads=1).predictions
    assert np.polyfit(table["score"], STUDY.target_values, 1)[0] == pytest.approx(1, abs=0.15)
    assert 0.5 < table["score_sd"].mean() / (table["score"] - STUDY.target_values).std() < 2


def test_joint_fit_does_not_depend_on_the_scale_of_the_gwas_or_on_covariate_effects(fit_cohort):
    gwas = GWAS.assign(beta=-100 * GWAS["beta"], standard_error=100 * GWAS["standard_error"])
    age = np.random.default_rng(0).normal(size=len(COHORT_TRAIT))
    actual = STUDY.score_targets(fit_cohort(trait=COHORT_TRAIT + 30 * age, gwas=gwas, age=age))
    expected = STUDY.score_targets(fit_cohort())
    assert (actual - expected).std() < 0.1 * expected.std()  # Monte Carlo error


def test_joint_fit_gains_from_a_binary_trait(fit_cohort):
    is_case = 1 * (np.quantile(COHORT_TRAIT, 0.7) < COHORT_TRAIT)
    joint, separate = (fit_cohort(model, is_case) for model in ("sumstats_joint", "sumstats"))
    assert STUDY.compute_accuracy(joint) > STUDY.compute_accuracy(separate) + 0.02


def test_joint_fit_gains_in_a_cohort_whose_ancestries_differ_in_mean(fit_cohort):
    other_copies = simulate_copies(300, seed=5, population=1)
    other_trait = STUDY.effects @ other_copies + np.random.default_rng(0).normal(10, 4.5, 300)
    inputs = {"trait": np.r_[COHORT_TRAIT, other_trait], "copies": np.hstack([COHORT_COPIES, other_copies])}
    joint = fit_cohort(**inputs, is_other=np.arange(len(inputs["trait"])) >= len(COHORT_TRAIT))
    assert STUDY.compute_accuracy(joint) > STUDY.compute_accuracy(fit_cohort()) - 0.02


@pytest.mark.parametrize("case", ["unrelated trait", "a third of the genome"])
def test_stack_is_not_harmed_by_the_joint_fit_of_an_unsuitable_gwas(fit_cohort, case):
    gwas = GWAS[: VARIANT_COUNT // 3]
    if case == "unrelated trait":
        copies = STUDY.gwas_copies[:, 2000:]
        rng = np.random.default_rng(0)
        gwas = compute_gwas(copies, rng.permutation(STUDY.effects) @ copies + rng.normal(0, 4.5, copies.shape[1]))
    actual, expected = (
        STUDY.compute_accuracy(fit_cohort(f"{models},mixture,stack", gwas=gwas))
        for models in ("sumstats,sumstats_joint", "sumstats")
    )
    assert actual > expected - 0.005


def test_joint_fit_gives_no_weight_to_variants_that_the_gwas_lacks(fit_cohort):
    is_present = np.arange(VARIANT_COUNT) % 3 > 0
    joint, separate = (fit_cohort(model, gwas=GWAS[is_present]) for model in ("sumstats_joint", "sumstats"))
    assert joint.variants["id"][joint.score_weights[:, 0] != 0].isin(VARIANTS["id"][is_present]).all()
    assert STUDY.compute_accuracy(joint) > STUDY.compute_accuracy(separate) + 0.02


def test_joint_fit_reads_no_test_phenotype_and_no_other_trait(tmp_path):
    genotypes = open_copies(COHORT_COPIES)
    pheno = genotypes.samples[["IID"]].assign(y=COHORT_TRAIT, fold=np.arange(len(COHORT_TRAIT)) % 4)
    pheno["changed"] = pheno["y"].mask(pheno["fold"] == 0, -3 * pheno["y"])
    options = {
        "sumstats": GWAS,
        "model": "sumstats_joint",
        "folds": pheno[["IID", "fold"]],
        "pcs": 0,
        "cache": tmp_path,
    }
    alone = ooc.cross_validate(genotypes, pheno=pheno, trait="y", threads=1, **options).predictions
    both = ooc.cross_validate(genotypes, pheno=pheno, trait="changed,y", threads=2, **options).predictions
    np.testing.assert_allclose(both.query("trait == 'y'")["sumstats_joint"], alone["sumstats_joint"], atol=1e-5)
    actual, expected = (rows.query("fold == '0'")["sumstats_joint"] for rows in (both.query("trait != 'y'"), alone))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
