"""`gwas --mixed` against dense oracles, GEMMA and simulated truth."""

import subprocess
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import ooc
from ooc.cli.parser import parse_command_line
from ooc.errors import InputError
from ooc.pipeline import mixed_gwas
from ooc.stats.association.mixed import exact
from tests.cohorts import standardize_copies
from tests.families import compute_dense_grm
from tests.family_cohorts import simulate_family_cohort


@pytest.fixture(scope="module")
def cohort():
    return simulate_family_cohort(300, 2000, chromosome_count=4)[0]


@pytest.fixture(scope="module")
def mixed_table(cohort):
    return ooc.gwas(cohort.open(), pheno=cohort.table, trait="mixed", covar="sex", mixed=True)["mixed"]


def fit_dense_loco(cohort, chromosome):
    """Return the GLS effects and SEs of the variants of `chromosome`, at the REML h2 of the other chromosomes."""
    is_tested = (cohort.variants["chrom"] == chromosome).to_numpy()
    is_common = np.abs(cohort.copies.mean(axis=1) - 1) <= 0.98
    grm = compute_dense_grm(cohort.copies[~is_tested & is_common])
    design = np.column_stack([np.ones(len(grm)), cohort.table["sex"]])
    complement = np.linalg.svd(design)[0][:, 2:]
    y = cohort.table["mixed"].to_numpy() @ complement

    def build_covariance(ratio):
        return ratio * complement.T @ grm @ complement + np.eye(len(y))

    def compute_deviance(ratio):
        covariance = build_covariance(ratio)
        return len(y) * np.log(y @ np.linalg.solve(covariance, y)) + np.linalg.slogdet(covariance)[1]

    precision = np.linalg.inv(build_covariance(optimize.minimize_scalar(compute_deviance, bounds=(0, 20)).x))
    x = cohort.copies[is_tested & is_common] @ complement
    information = np.sum(x @ precision * x, axis=1)
    beta = x @ precision @ y / information
    return is_tested & is_common, beta, np.sqrt((y @ precision @ y / information - beta**2) / (len(y) - 1))


def test_mixed_gwas_matches_dense_generalized_least_squares(cohort, mixed_table):
    mask, beta, se = fit_dense_loco(cohort, "3")
    np.testing.assert_allclose(mixed_table["beta"][mask], beta, atol=1e-3)
    np.testing.assert_allclose(mixed_table["se"][mask], se, rtol=1e-3)


def test_mixed_gwas_shares_decompositions_among_traits_with_different_samples(cohort, monkeypatch):
    rng = np.random.default_rng(1)
    is_missing = rng.random((3, 300)) < 0.1
    table = cohort.table.assign(
        mixed=cohort.table["mixed"].mask(is_missing[0]),
        dense=cohort.table["dense"].mask(is_missing[1]),
        status=np.where(is_missing[2], np.nan, rng.random(300) < 0.3),
        batch=np.where(is_missing[0], "rare", rng.choice(["a", "b"], 300)),  # `mixed` lacks a level
    )
    copies = np.where(rng.random(cohort.copies.shape) < 0.01, np.nan, cohort.copies)
    genotypes = ooc.open(copies, samples=cohort.samples, variants=cohort.variants)
    options = {"pheno": table, "trait": "mixed,dense,status", "covar": "sex,batch", "mixed": True}
    with mock.patch.object(exact, "diagonalize_in_place", wraps=exact.diagonalize_in_place) as decompose:
        actual = ooc.gwas(genotypes, **options)
    assert decompose.call_count == 4  # one for each chromosome
    monkeypatch.setattr(exact, "_MAX_MISSING_FRACTION", 0)
    expected = ooc.gwas(genotypes, **options)
    for trait in ("mixed", "dense", "status"):
        np.testing.assert_allclose(actual[trait]["se"], expected[trait]["se"], rtol=2e-4)
        np.testing.assert_allclose(actual[trait]["beta"], expected[trait]["beta"], rtol=1e-3, atol=2e-4)


def test_mixed_gwas_is_the_default_only_with_relatives_and_no_choice(cohort, mixed_table, caplog):
    options = {"pheno": cohort.table, "trait": "mixed", "covar": "sex"}
    with caplog.at_level("INFO", "ooc"):
        pd.testing.assert_frame_equal(ooc.gwas(cohort.open(), **options)["mixed"], mixed_table)
    assert "Using a mixed model" in caplog.text
    assert not ooc.gwas(cohort.open(), pcs=0, **options).is_mixed
    assert not ooc.gwas(cohort.open(), mixed=False, **options).is_mixed
    unrelated = simulate_family_cohort(300, 2000, related_fraction=0)[0]
    assert not ooc.gwas(unrelated.open(), pheno=unrelated.table, trait="mixed").is_mixed


def test_mixed_gwas_writes_the_columns_of_regression(cohort, tmp_path):
    for name, mixed in {"mixed": True, "plain": False}.items():
        options = {"pheno": cohort.table, "trait": "dense,common", "pcs": 0, "plots": False}
        ooc.gwas(cohort.open(), mixed=mixed, out=tmp_path / name, **options)
    for suffix in ("dense.glm.linear", "common.glm.logistic.hybrid"):
        actual, expected = (pd.read_csv(tmp_path / f"{name}.{suffix}", sep="\t") for name in ("mixed", "plain"))
        assert list(actual) == list(expected)
        pd.testing.assert_frame_equal(
            *(table[["ID", "A1_FREQ", "OBS_CT", "ERRCODE"]] for table in (actual, expected)), rtol=1e-4
        )
    assert (np.log(actual["OR"]) / np.log(expected["OR"])).median() == pytest.approx(1, abs=0.25)


def test_mixed_gwas_tests_other_files_and_one_chromosome_against_the_same_model(cohort, mixed_table):
    is_tested = (cohort.variants["chrom"] == "2").to_numpy()
    options = {"pheno": cohort.table, "trait": "mixed", "covar": "sex"}
    tested = ooc.open(cohort.copies[is_tested, ::-1], samples=cohort.samples[::-1], variants=cohort.variants[is_tested])
    for result in (
        ooc.gwas(tested, model_genotypes=cohort.open(), **options),
        ooc.gwas(cohort.open(), chr="2", mixed=True, **options),
    ):
        np.testing.assert_allclose(result["mixed"]["t"], mixed_table["t"][is_tested], atol=2e-3)
    with pytest.raises(InputError, match="mixed=False turns off"):
        ooc.gwas(tested, model_genotypes=cohort.open(), mixed=False, **options)


def test_mixed_gwas_leaves_out_segments_without_a_map(cohort, mixed_table, caplog):
    genotypes = ooc.open(cohort.copies, samples=cohort.samples)
    table = ooc.gwas(genotypes, pheno=cohort.table, trait="mixed", covar="sex", mixed=True)["mixed"]
    assert "segments" in caplog.text
    assert table["t"].corr(mixed_table["t"]) > 0.97


def test_mixed_gwas_on_the_mixture_agrees_with_the_exact_test_and_ignores_other_traits(cohort, monkeypatch):
    table = cohort.table.assign(dense=cohort.table["dense"].mask(np.arange(300) % 10 == 0))
    options = {"pheno": table, "covar": "sex", "mixed": True}
    # The mixture's model has the two axes of ancestry as fixed effects.
    expected = ooc.gwas(cohort.open(), trait="dense", pcs=2, **options)["dense"]
    monkeypatch.setattr(mixed_gwas, "MAX_EXACT_SAMPLE_COUNT", 0)
    actual = ooc.gwas(cohort.open(), trait="dense", **options)["dense"]
    assert actual["t"].corr(expected["t"]) > 0.96
    assert (actual["se"] / expected["se"]).median() == pytest.approx(1, abs=0.05)
    with_others = ooc.gwas(cohort.open(), trait="common,dense", **options)["dense"]
    np.testing.assert_allclose(with_others["t"], actual["t"], atol=1e-3)


@pytest.mark.parametrize(("flags", "expected"), [([], None), (["--mixed"], True), (["--no-mixed"], False)])
def test_parse_command_line_reads_both_forms_of_mixed(flags, expected):
    assert parse_command_line(["gwas", "cohort.bed", "--out", "study", *flags])[2].get("mixed") is expected


@pytest.mark.slow
def test_mixed_gwas_matches_gemma_on_mice(mouse, program, tmp_path):
    genotypes = ooc.open(mouse / "mouse.bed", cache=tmp_path)
    table = ooc.gwas(genotypes, pheno=mouse / "mouse.pheno.tsv", trait="CD8", chr="2,17")["CD8"]
    copies = genotypes.to_dask().compute().astype(float)
    is_common = np.abs(np.nanmean(copies, axis=1) - 1) <= 0.98
    for chromosome in ("2", "17"):
        is_tested = (genotypes.variants["chrom"] == chromosome).to_numpy()
        z = standardize_copies(copies[is_common & ~is_tested])
        np.savetxt(tmp_path / "grm", z @ z.T / z.shape[1], "%.5f")
        genotypes.variants["id"][is_tested].to_csv(tmp_path / "ids", index=False, header=False)
        flags = ["-bfile", mouse / "mouse", "-k", "grm", "-snps", "ids", "-lmm", "1", "-o", "gemma"]
        subprocess.run([program("gemma"), *flags], cwd=tmp_path, check=True, capture_output=True)
        joined = pd.read_csv(tmp_path / "output/gemma.assoc.txt", sep="\t").merge(table, left_on="rs", right_on="id")
        assert len(joined) > 400
        np.testing.assert_allclose(joined["log10_p"], np.log10(joined["p_wald"]), rtol=0.05, atol=0.02)


@pytest.mark.slow
def test_mixed_gwas_is_calibrated_on_null_chromosomes_and_gains_power():
    cohort, effects = simulate_family_cohort(3000, 24_000, min_frequency=0.002)
    options = {"pheno": cohort.table, "covar": "sex"}
    genotypes = cohort.open()
    result = ooc.gwas(genotypes, trait="sparse,mixed,dense,common,rare", **options)
    is_null = cohort.variants["chrom"].astype(int) % 2 == 0
    p_values = pd.DataFrame({name: 10 ** table["log10_p"][is_null] for name, table in result.tables.items()})
    mean_chi_square = np.nanmean(special.chdtri(1, p_values.drop(columns="rare")))
    assert 0.97 < mean_chi_square < 1.03
    assert 0.005 < (p_values["rare"] < 0.01).mean() < 0.015
    assert p_values.min(axis=None) > 1e-6
    regression = ooc.gwas(genotypes, trait="sparse", pcs=2, **options)["sparse"]
    is_causal = effects["sparse"] != 0
    # The sampler's Monte Carlo error moves this ratio between 1.37 and 1.44.
    assert (result["sparse"]["t"][is_causal] ** 2).mean() > 1.3 * (regression["t"][is_causal] ** 2).mean()
    assert np.average(
        result["sparse"]["beta"][is_causal] / effects["sparse"][is_causal], weights=effects["sparse"][is_causal] ** 2
    ) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("max_exact_sample_count", [0, mixed_gwas.MAX_EXACT_SAMPLE_COUNT])
def test_mixed_gwas_is_calibrated_for_rare_variants_if_one_population_has_all_cases(
    max_exact_sample_count, monkeypatch
):
    monkeypatch.setattr(mixed_gwas, "MAX_EXACT_SAMPLE_COUNT", max_exact_sample_count)
    cohort = simulate_family_cohort(600, 6000, chromosome_count=2, min_frequency=0.005)[0]
    z = standardize_copies(cohort.copies[::4])
    ancestry = np.linalg.eigh(z @ z.T).eigenvectors[:, -1]
    ancestry *= np.sign(np.mean(ancestry**3))
    is_case = (ancestry > np.quantile(ancestry, 0.85)) & (np.random.default_rng(0).random(600) < 0.25)
    table = cohort.table.assign(disease=is_case.astype(int))
    log10_p = ooc.gwas(cohort.open(), pheno=table, trait="disease", mixed=True)["disease"]["log10_p"].dropna()
    assert log10_p.min() > -5
    assert 0.003 < (log10_p < -2).mean() < 0.015
