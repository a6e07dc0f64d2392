"""`fit` and `cv` on summary statistics, against simulated truth."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError
from ooc.predictors.sumstats import estimation, reference
from ooc.run_record import record_run
from ooc.stats.sumstats import regression
from tests.gwas_cohorts import VARIANT_COUNT, VARIANTS, compute_gwas, open_copies, simulate_copies, simulate_study

STUDY = simulate_study()
Z = (STUDY.gwas["beta"] / STUDY.gwas["standard_error"]).to_numpy()
MIN_ACCURACY = 0.93  # the sum of marginal effects has about 0.7


@pytest.fixture(scope="module")
def fit_gwas(tmp_path_factory):
    """A function that fits tables without phenotypes, and returns the model, the QC counts and the warnings."""
    cache_directory = tmp_path_factory.mktemp("cache")

    def fit_tables(tables=STUDY.gwas, genotypes=None, **options):
        genotypes = genotypes or open_copies(STUDY.reference_copies)
        with record_run() as record:
            model = ooc.fit(genotypes, sumstats=tables, cache=cache_directory, **{"pcs": 0, "threads": 1} | options)
        counts = {name.partition(".sumstats_")[2]: count for name, count in record.counts.items()}
        return model, counts, " ".join(record.warnings)

    return fit_tables


def test_fit_without_phenotypes_is_accurate_and_calibrated(fit_gwas, tmp_path):
    model, counts, warnings = fit_gwas(out=tmp_path / "model", export=tmp_path / "weights.txt", pcs=2)
    assert not warnings
    assert counts["used"] == VARIANT_COUNT
    assert STUDY.compute_accuracy(model) > MIN_ACCURACY
    targets = open_copies(STUDY.target_copies)
    table = ooc.predict(tmp_path / "model", targets, threads=1).predictions
    assert np.polyfit(table["score"], STUDY.target_values, 1)[0] == pytest.approx(1, abs=0.1)
    assert table["z"].mean() == pytest.approx(0, abs=0.2)
    assert table["z"].std() == pytest.approx(1, abs=0.2)
    error_deviation = (table["score"] - STUDY.target_values).std()
    assert 0.5 < table["score_sd"].mean() / error_deviation < 2
    exported_scores = ooc.score(targets, weights=tmp_path / "weights.txt", threads=1).scores.iloc[:, -1]
    assert np.corrcoef(exported_scores, table["score"])[0, 1] > 0.9999


def test_fit_is_robust_to_unequal_n_wrong_signs_and_wrong_frequencies(fit_gwas):
    sample_sizes = np.random.default_rng(0).choice([5000, 4000, 2500], VARIANT_COUNT, p=[0.6, 0.25, 0.15])
    gwas = compute_gwas(STUDY.gwas_copies, STUDY.trait, sample_sizes)
    reversed_rows = np.argsort(-np.abs(Z))[[3, 30, 60]]
    gwas.loc[reversed_rows, "beta"] *= -1
    gwas.loc[gwas["effect_allele_frequency"].idxmin(), "effect_allele_frequency"] = 0.9
    gwas.loc[500, "standard_error"] /= 10
    model, counts, _ = fit_gwas(gwas)
    assert counts["neighbour_mismatch"] == 3
    assert counts["frequency_mismatch"] == counts["standard_error_mismatch"] == 1
    assert counts["low_n"] == pytest.approx((sample_sizes < 5000).sum(), abs=2)
    assert not model.variants["id"].isin(gwas["rsid"][reversed_rows]).any()
    assert STUDY.compute_accuracy(model) > MIN_ACCURACY


def test_fit_gives_each_gwas_the_weights_that_it_has_alone_on_any_number_of_threads(fit_gwas):
    tables = [STUDY.gwas[::3], STUDY.gwas, STUDY.gwas.drop(columns="n"), STUDY.gwas[:300]]
    model, _, _ = fit_gwas(tables, threads=2, trait="sparse,full,no_n,one_block")
    alone, _, _ = fit_gwas()
    np.testing.assert_allclose(model.only("full").score_weights, alone.score_weights, atol=1e-6)
    assert STUDY.compute_accuracy(model, 0) > 0.8
    assert STUDY.compute_accuracy(model, 2) > MIN_ACCURACY
    assert len(model.only("one_block").variants) == 300


def test_fit_weights_only_the_variants_of_an_array_with_other_allele_coding(fit_gwas):
    array_variants = VARIANTS[::3].assign(ref="G", alt="A").reset_index(drop=True)
    array = open_copies(2 - STUDY.target_copies[::3], array_variants)
    model, _, warnings = fit_gwas(genotypes=array, ld_reference=open_copies(STUDY.reference_copies))
    assert not warnings
    assert model.variants["id"].tolist() == array_variants["id"].tolist()
    assert STUDY.compute_accuracy(model) > 0.8


def test_fit_selects_the_reference_samples_with_the_ancestry_of_the_gwas(fit_gwas):
    mixed_copies = np.hstack([simulate_copies(700, seed=5, population=1), STUDY.reference_copies])
    model, counts, _ = fit_gwas(genotypes=open_copies(mixed_copies))
    assert counts["reference_samples"] == 500
    assert STUDY.compute_accuracy(model) > MIN_ACCURACY


@pytest.mark.parametrize(
    ("dropped_columns", "message"), [([], "differ in ancestry"), (["effect_allele_frequency"], "reference's LD")]
)
def test_fit_warns_about_a_reference_of_another_ancestry_and_stays_bounded(fit_gwas, dropped_columns, message):
    other_reference = open_copies(simulate_copies(500, seed=5, population=1))
    model, _, warnings = fit_gwas(STUDY.gwas.drop(columns=dropped_columns), other_reference)
    assert message in warnings
    assert STUDY.compute_accuracy(model) > 0.5


def test_fit_thins_variants_that_are_too_dense_for_its_blocks(fit_gwas, monkeypatch):
    monkeypatch.setattr(reference, "_DENSE_VARIANT_COUNT", 100)
    monkeypatch.setattr(reference, "_THINNING_OPTIONS", reference.LdWindowOptions(window_kb=100, r2=0.5))
    model, _, _ = fit_gwas()
    assert len(model.variants) < VARIANT_COUNT
    assert STUDY.compute_accuracy(model) > 0.85


def test_fit_raises_an_error_if_every_block_diverges(fit_gwas, monkeypatch):
    monkeypatch.setattr(regression, "_MAX_CANCELLED_CHI2", -np.inf)
    with pytest.raises(InputError, match="diverged in 3 of 3 LD blocks"):
        fit_gwas()


def test_fit_gains_from_an_informative_annotation(fit_gwas):
    weak_gwas = compute_gwas(STUDY.gwas_copies[:, :800], STUDY.trait[:800])
    is_annotated = (STUDY.effects != 0) | (np.random.default_rng(0).random(VARIANT_COUNT) < 0.03)
    annotations = VARIANTS[["id"]].assign(functional=is_annotated.astype(int))
    plain, annotated = (fit_gwas(weak_gwas, annotations=table)[0] for table in (None, annotations))
    assert STUDY.compute_accuracy(annotated) > STUDY.compute_accuracy(plain) + 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "sumstats,gblup"}, "gblup needs pheno"),
        ({"covar": "age"}, "no effect"),
        ({"random": "herd"}, "no effect"),
    ],
)
def test_fit_without_phenotypes_refuses_options_that_need_them(fit_gwas, options, message):
    with pytest.raises(InputError, match=message):
        fit_gwas(**options)


def test_cross_validate_fits_a_gwas_once_for_all_folds_traits_and_models(tmp_path, monkeypatch):
    calls = []

    def count_call(*arguments):
        calls.append(arguments)
        return regression.estimate_joint_effects(*arguments)

    monkeypatch.setattr(estimation, "estimate_joint_effects", count_call)
    genotypes = open_copies(STUDY.target_copies)
    noise = np.random.default_rng(0).normal(0, 2, (2, genotypes.n_samples))
    noise[1, :100] = np.nan
    pheno = pd.DataFrame(dict(zip("ab", STUDY.target_values + noise, strict=True))).join(genotypes.samples["IID"])
    options = {
        "model": "sumstats,sumstats.unadj,sumstats_joint,stack",
        "pcs": 2,
        "folds": 4,
        "threads": 1,
        "cache": tmp_path,
    }
    metrics = ooc.cross_validate(genotypes, pheno=pheno, trait="a,b", sumstats=STUDY.gwas, **options).metrics
    assert len(calls) == 1
    assert metrics["r"].min() > 0.62  # the true genetic value has 0.75
