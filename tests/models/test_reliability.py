"""`reliability` and `score_sd` of GBLUP models, against dense float64 equations."""

import json
import logging
import shutil
import stat

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.models.private_file import get_private_path
from ooc.pipeline import reliability_forms
from tests.cohorts import standardize_copies
from tests.models.breeding_population import compute_dense_reliabilities, simulate_breeding_cohort, solve_dense_blup
from tests.models.helpers import recode_variants, select_subset

H2 = 0.5
DENSE = simulate_breeding_cohort(400, 600, h2=H2, missing_rate=0.01)
IS_TRAINING = np.arange(400) < 320
NO_FILTERS = {"maf": 0, "geno": 1, "mind": 1, "threads": 1}
QUANTIZATION = 0.004  # the basis is stored as one byte per entry


def fit_gblup(dense=DENSE, is_training=IS_TRAINING, **options):
    defaults = {"trait": "y", "model": "gblup", "pcs": 0, "folds": 3, "settings": {"gblup": {"h2": H2}}}
    return ooc.fit(dense.open(), pheno=dense.table[is_training], **NO_FILTERS | defaults | options)


def predict_samples(model, dense=DENSE, **options):
    return ooc.predict(model, dense.open(), threads=1, **options).predictions


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "y.model"
    fit_gblup(out=path)
    return path


@pytest.fixture(scope="module")
def expected():
    return compute_dense_reliabilities(standardize_copies(DENSE.copies), IS_TRAINING, H2)


def test_predict_gives_exact_reliabilities_with_and_without_records(saved_path, expected):
    assert expected[IS_TRAINING].mean() > expected[~IS_TRAINING].mean() + 0.1
    np.testing.assert_allclose(predict_samples(saved_path)["reliability"], expected, atol=QUANTIZATION)


@pytest.mark.parametrize("variant_count", [150, 600])
def test_predict_allows_for_covariates_whether_samples_or_variants_are_fewer(variant_count):
    dense = select_subset(DENSE, variants=slice(variant_count))
    dense.table["sire_number"] = pd.factorize(dense.table["sire"])[0].astype(float)  # confounded with the genotypes
    actual = predict_samples(fit_gblup(dense, covar="sire_number"), dense)["reliability"]
    expected = compute_dense_reliabilities(
        standardize_copies(dense.copies), IS_TRAINING, H2, dense.table["sire_number"]
    )
    np.testing.assert_allclose(actual, expected, atol=QUANTIZATION)


def test_predict_counts_pcs_as_known_only_if_the_model_adds_them_back(expected):
    added = predict_samples(fit_gblup(pcs=5))["reliability"]
    adjusted = predict_samples(fit_gblup(pcs=5, model="gblup.adj"))["reliability"]
    np.testing.assert_allclose(added, expected, atol=QUANTIZATION)
    assert adjusted.mean() < expected.mean() - 0.1


def test_score_sd_of_gblup_covers_the_true_genetic_values():
    is_covered = []
    for seed in range(4):
        dense = simulate_breeding_cohort(400, 300, seed, h2=H2)
        table = predict_samples(fit_gblup(dense), dense)
        is_covered.append((table["genetic"] - dense.table["true"]).abs() < 1.645 * table["score_sd"])
    assert 0.85 < np.mean(is_covered) < 0.95


def test_reliability_ignores_the_coding_of_the_genotypes_and_the_other_samples(saved_path):
    reference = predict_samples(saved_path).iloc[318:322].reset_index(drop=True)
    actual = predict_samples(saved_path, recode_variants(select_subset(DENSE, slice(318, 322))))
    pd.testing.assert_frame_equal(actual, reference, atol=1e-4, rtol=0)


def test_absent_variants_lower_reliability_and_widen_score_sd(saved_path):
    complete = predict_samples(saved_path)
    partial = predict_samples(saved_path, select_subset(DENSE, variants=np.arange(600) % 5 > 0), min_matched=0.5)
    assert (partial["reliability"] < complete["reliability"]).all()
    assert (partial["score_sd"] > complete["score_sd"]).all()


def test_default_fit_gives_the_reliabilities_of_its_gblup(expected):
    table = predict_samples(fit_gblup(model=()))
    np.testing.assert_allclose(table["reliability"], expected, atol=QUANTIZATION)
    assert (table["score_sd"] > 0).all()


def test_approximate_reliabilities_correlate_with_exact_ones(monkeypatch):
    monkeypatch.setattr(reliability_forms, "_MAX_EXACT_RANK", 0)
    monkeypatch.setattr(reliability_forms, "_MAX_APPROXIMATE_RANK", 256)
    dense = simulate_breeding_cohort(1200, 1000, seed=1, founder_count=60, missing_rate=0.01)
    is_training = np.random.default_rng(0).random(1200) < 0.75
    model = fit_gblup(dense, is_training)
    assert model.extensions[0].private_reliability.basis.column_count == 256
    actual = predict_samples(model, recode_variants(dense))["reliability"]
    expected = compute_dense_reliabilities(standardize_copies(dense.copies), is_training, H2)
    for mask in (is_training, ~is_training):
        assert np.corrcoef(actual[mask], expected[mask])[0, 1] > 0.98
        assert abs(np.mean(actual[mask] - expected[mask])) < 0.01


def test_model_file_holds_nothing_per_sample(saved_path):
    content = json.loads(saved_path.read_text())
    shapes = [array["shape"] for array in content["extensions"]["arrays"]]
    assert "private" not in content
    assert "animal" not in saved_path.read_text() + get_private_path(saved_path).read_text()
    assert {length for shape in shapes for length in shape} == {1, 320 // 20, len(content["weights"][0])}
    assert stat.S_IMODE(get_private_path(saved_path).stat().st_mode) == 0o600


def test_predict_approximates_new_samples_without_the_private_file(saved_path, expected, tmp_path):
    actual = predict_samples(shutil.copy(saved_path, tmp_path))["reliability"]
    assert np.abs(actual - expected)[~IS_TRAINING].mean() < 0.07


@pytest.mark.parametrize("damage", ["another model", "truncated"])
def test_predict_ignores_an_unusable_private_file(saved_path, tmp_path, caplog, damage):
    path = tmp_path / "other.model"
    fit_gblup(trait="y2").save(path)
    private_bytes = get_private_path(saved_path).read_bytes()
    get_private_path(path).write_bytes(private_bytes if damage == "another model" else private_bytes[:999])
    with caplog.at_level(logging.WARNING):
        assert ooc.load_model(path).extensions[0].private_reliability is None
    assert "other.model.private is ignored" in caplog.text


def test_fit_deletes_the_private_file_of_the_model_that_it_replaces(tmp_path):
    fit_gblup(out=tmp_path / "y.model")
    fit_gblup(out=tmp_path / "y.model", model="prs")
    assert [path.name for path in tmp_path.glob("y.*")] == ["y.model"]


def test_save_deletes_only_the_private_file_of_the_model_that_it_replaces(saved_path, tmp_path):
    path = tmp_path / "y.model"
    without_private_file = ooc.load_model(shutil.copy(saved_path, path))
    private_path = shutil.copy(get_private_path(saved_path), get_private_path(path))
    without_private_file.save(path)
    assert private_path.exists()
    other_model = fit_gblup(model="prs")
    other_model.save(path)
    assert not private_path.exists()
    private_path.write_text("notes")
    other_model.save(path)
    assert private_path.read_text() == "notes"


def test_load_model_finds_the_private_file_through_a_symbolic_link(saved_path, tmp_path):
    (tmp_path / "latest.model").symlink_to(saved_path)
    assert ooc.load_model(tmp_path / "latest.model").has_private_file


def test_load_model_identifies_a_private_file(saved_path):
    with pytest.raises(ooc.InputError, match="only the reliabilities"):
        ooc.load_model(get_private_path(saved_path))


def test_traits_share_a_basis_and_can_be_separated(tmp_path, expected):
    fit_gblup(trait="y,y2").save(tmp_path / "two.model")
    model = ooc.load_model(tmp_path / "two.model")
    first, second = (extension.private_reliability for extension in model.extensions)
    assert first.basis.codes is second.basis.codes
    np.testing.assert_allclose(predict_samples(model.only("y2"))["reliability"], expected, atol=QUANTIZATION)


def test_reliability_is_zero_without_heritability():
    assert (predict_samples(fit_gblup(settings={"gblup": {"h2": 0}}))["reliability"] == 0).all()


def test_predict_omits_the_uncertainty_on_request(saved_path):
    expected = predict_samples(saved_path).drop(columns=["score_sd", "reliability"])
    pd.testing.assert_frame_equal(predict_samples(saved_path, uncertainty=False), expected)


def test_load_model_refuses_damaged_extensions(saved_path, tmp_path):
    content = json.loads(saved_path.read_text())
    for change in ({"shape": [7]}, {"data": "AAAA"}, {"dtype": "|O"}):
        arrays = [content["extensions"]["arrays"][0] | change, *content["extensions"]["arrays"][1:]]
        (tmp_path / "damaged").write_text(
            json.dumps(content | {"extensions": content["extensions"] | {"arrays": arrays}})
        )
        with pytest.raises(ooc.InputError, match="damaged model"):
            ooc.load_model(tmp_path / "damaged")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pine", "mouse"])
def test_predict_gives_exact_reliabilities_on_real_data(shared, mouse, name):
    path = next(mouse.glob("*.bed")) if name == "mouse" else shared / "data" / "breeding" / name / f"{name}.bed"
    genotypes = ooc.open(path)
    rng = np.random.default_rng(0)
    is_training = rng.random(genotypes.n_samples) < 0.8
    table = genotypes.samples[["FID", "IID"]].assign(y=rng.normal(size=genotypes.n_samples))[is_training]
    model = ooc.fit(
        genotypes, pheno=table, trait="y", model="gblup", pcs=0, folds=3, settings={"gblup": {"h2": H2}}, **NO_FILTERS
    )
    actual = model.predict(genotypes, threads=1, min_matched=0).predictions["reliability"]
    copies = genotypes.select(variants=list(model.variants["id"])).to_dask().compute(scheduler="synchronous")
    expected = compute_dense_reliabilities(standardize_copies(copies.astype(float)), is_training, H2)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def compute_dense_multitrait_reliabilities(standardized, is_observed, genetic, residual):
    """Return the reliabilities of the first trait, given the mask `is_observed` (samples, traits)."""
    relationships = standardized @ standardized.T / standardized.shape[1]
    sample_count = len(relationships)
    records = is_observed.T.ravel()
    genetic_covariance = np.kron(genetic, relationships)
    covariance = (genetic_covariance + np.kron(residual, np.eye(sample_count)))[np.ix_(records, records)]
    intercepts = np.kron(np.eye(len(genetic)), np.ones((sample_count, 1)))[records]
    _, explained = solve_dense_blup(
        covariance, genetic_covariance[:sample_count, records], intercepts, np.zeros(len(covariance))
    )
    return explained / genetic_covariance.diagonal()[:sample_count]


@pytest.mark.parametrize("is_exact", [True, False])
def test_multitrait_reliabilities_use_the_other_traits_records(monkeypatch, is_exact):
    fits = []
    build_forms = reliability_forms.ReliabilityBuilder.build_forms

    def record_fit(builder, fit, link_scale):
        fits.append(fit)
        return build_forms(builder, fit, link_scale)

    monkeypatch.setattr(reliability_forms.ReliabilityBuilder, "build_forms", record_fit)
    if not is_exact:
        monkeypatch.setattr(reliability_forms, "_MAX_EXACT_RECORDS", 0)
    is_observed = np.random.default_rng(0).random((400, 2)) < [0.5, 0.8]
    table = DENSE.table.assign(**DENSE.table[["y", "y2"]].where(is_observed))
    model = ooc.fit(DENSE.open(), pheno=table, trait="y,y2", model="multitrait", pcs=0, folds=3, **NO_FILTERS)
    actual = predict_samples(model.only("y"))["reliability"]
    standardized = standardize_copies(DENSE.copies[DENSE.variants["id"].isin(model.variants["id"])])
    expected = compute_dense_multitrait_reliabilities(
        standardized, is_observed, fits[0].genetic_covariance, fits[0].residual_covariance
    )
    if is_exact:
        np.testing.assert_allclose(actual, expected, atol=QUANTIZATION)
    else:
        assert np.corrcoef(actual, expected)[0, 1] > 0.98
        assert abs(np.mean(actual - expected)) < 0.03
