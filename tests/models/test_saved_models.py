"""`fit`, the model file and `predict`."""

import base64
import json
import pickle
import re
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.predictors.registry import PREDICTORS
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import run_plink2
from tests.models.helpers import (
    build_weights_table,
    impute_missing,
    isolate_sample,
    read_output_table,
    recode_variants,
    select_subset,
)

DENSE = simulate_cohort(400, 300, fold_count=4, h2=0.7)
TRAINING = select_subset(DENSE, slice(320))
NEW = select_subset(DENSE, slice(320, None))
VERSION_1 = Path(__file__).with_name("version_1.model")
VERSION_2 = Path(__file__).with_name("version_2.model")
FLOAT32 = {"rtol": 0, "atol": 2e-5}


def fit_model(genotypes=None, **options):
    defaults = {"pheno": DENSE.table, "trait": "y", "covar": "age,group", "pcs": 1, "folds": 4, "threads": 1}
    return ooc.fit(genotypes or TRAINING.open(), **defaults | {"model": "prs"} | options)


def predict_samples(model, dense, **options):
    return ooc.predict(model, dense.open(), **{"pheno": DENSE.table, "threads": 1} | options).predictions


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return fit_model(covar="age,sex", model="prs,ancestry,stack")


@pytest.fixture(scope="module")
def expected(model):
    return predict_samples(model, NEW)


def test_fit_estimates_covariate_and_pc_effects_by_least_squares():
    genotypes = TRAINING.open()
    pca = ooc.pca(genotypes, pcs=1)

    def build_design(dense, pcs):
        return np.column_stack([np.ones(len(pcs)), dense.table["age"], dense.table["sex"] == 2, pcs["PC1"]])

    slopes = np.linalg.lstsq(build_design(TRAINING, pca.scores), TRAINING.table["y"])[0]
    table = DENSE.table.assign(sex=DENSE.table["sex"].map({1: "male", 2: "female"}))
    actual = predict_samples(fit_model(genotypes, pheno=table, covar="age,sex", model="ancestry"), NEW, pheno=table)
    np.testing.assert_allclose(actual["predicted"], build_design(NEW, pca.project(NEW.open())) @ slopes, **FLOAT32)


@pytest.mark.parametrize("trait", ["y", "disease"])
@pytest.mark.parametrize(
    "name", ["stack", *(pytest.param(name, marks=pytest.mark.slow) for name in PREDICTORS if name != "pedigree")]
)
def test_predict_reproduces_a_cross_validation_fold_for_any_model(name, trait):
    """Without that fold's phenotypes, `fit` has the training rows and inner folds that `cv` had for it."""
    effects = (impute_missing(DENSE.copies) - np.nanmean(DENSE.copies, axis=1)[:, None]) @ DENSE.table["y"] / 400
    z_scores = 20 * effects * (np.abs(effects) > 0.15) + np.random.default_rng(0).normal(size=len(effects))
    gwas = DENSE.variants.rename(columns={"alt": "effect_allele", "ref": "other_allele"}).assign(z=z_scores, n=2000)
    settings = {
        "sumstats": {"sumstats": gwas},
        "sumstats_joint": {"sumstats": gwas},
        "external": {"weights": build_weights_table(DENSE, effects)},
        "clump": {"window_kb": 15, "r2": 0.05},  # neighbours, whose LD is far above that in any of the folds
        "grs": {"variants": DENSE.variants["id"][np.abs(effects) > 0.15].tolist()},
    }
    models = ["prs", "external", "grs", "stack"] if name == "stack" else [name]
    options = {"trait": trait, "covar": "sex,group", "pcs": 0, "folds": DENSE.folds, "model": models}
    options |= {"settings": {key: value for key, value in settings.items() if key in models}, "threads": 1, "maf": 0.1}
    validated = ooc.cross_validate(DENSE.open(), pheno=DENSE.table, **options).predictions.query("fold == '1'")
    is_first_fold = (DENSE.table["fold"] == 1).to_numpy()
    fit_model(DENSE.open(), pheno=DENSE.table[~is_first_fold], out="m", **options)
    actual = predict_samples("m", recode_variants(select_subset(DENSE, is_first_fold)))["predicted"].to_numpy()
    increment = (validated[name] - validated["baseline"]).to_numpy()
    assert increment.std() > 0.01
    if name in ("mixture", "sumstats_joint"):  # their LD blocks come from the samples with the trait, which differ here
        assert np.sqrt(np.mean((actual - validated[name]) ** 2)) < 0.15 * increment.std()
    else:
        np.testing.assert_allclose(actual, validated[name], rtol=0, atol=2e-3)  # the solvers' tolerance


@pytest.mark.slow
@pytest.mark.parametrize("pcs", [0, 5])
def test_predict_reproduces_a_gblup_fold_of_mice_from_separate_files(program, mouse, pcs):
    folds = read_output_table(mouse / "mouse.folds.tsv")
    folds.query("fold == 1")[["FID", "IID"]].to_csv("tenth.txt", sep="\t", index=False, header=False)
    for name, flag in [("nine", "--remove"), ("tenth", "--keep")]:
        run_plink2(program, "--bfile", mouse / "mouse", flag, "tenth.txt", "--make-bed", "--out", name)
    options = {"pheno": mouse / "mouse.pheno.tsv", "trait": "CD8", "covar": (), "model": "gblup", "pcs": pcs}
    validated = ooc.cross_validate(mouse / "mouse", folds=folds, threads=1, **options).predictions.query("fold == '1'")
    fit_model("nine", folds=folds, out="m", **options)
    merged = validated.merge(ooc.predict("m", "tenth").predictions)
    assert len(merged) == len(validated)
    assert merged["genetic"].corr(merged["gblup"]) > 0.99


def test_predict_is_invariant_to_variant_order_allele_order_and_strand(model, expected):
    pd.testing.assert_frame_equal(predict_samples(model, recode_variants(NEW)), expected, atol=2e-5)


@pytest.mark.parametrize("unseen", [".", "0"])
def test_predict_gives_a_single_sample_its_batch_prediction(model, expected, unseen):
    actual = ooc.predict(
        model, isolate_sample(recode_variants(NEW), 7, unseen).write_bed("one"), pheno=DENSE.table
    ).predictions
    pd.testing.assert_frame_equal(actual, expected[7:8].reset_index(drop=True), atol=2e-5)


def test_predict_skips_absent_variants_and_reports_the_matched_fraction(model):
    is_kept = np.arange(300) % 10 > 0
    result = ooc.predict(model, select_subset(NEW, variants=is_kept).open())
    rows = model.variants["id"].str[2:].astype(int)
    p = model.variants["frequency"].to_numpy()
    weights = model.weights[:, 0]
    centred = np.nan_to_num(NEW.copies[rows] - 2 * p[:, None])
    np.testing.assert_allclose(result.predictions["genetic"], (weights * is_kept[rows]) @ centred, **FLOAT32)
    variance = 2 * p * (1 - p) * weights**2
    assert result.variance_matched["y"] == pytest.approx(variance[is_kept[rows]].sum() / variance.sum())
    assert result.variance_matched["y"] < 1


def test_predict_refuses_a_missing_chromosome_unless_allowed(model):
    first_chromosome = select_subset(NEW, variants=slice(150)).open()
    with pytest.raises(ooc.InputError, match=r"of the variance.*chromosomes that the genotypes lack \(2\)"):
        ooc.predict(model, first_chromosome)
    assert ooc.predict(model, first_chromosome, min_matched=0).predictions["genetic"].std() > 0


def test_predict_reports_the_count_and_cause_of_na_predictions(capsys):
    fit_model(out="m")
    table = NEW.table[1:].copy()
    table.loc[[1, 2], "age"] = np.nan
    table.loc[3, "group"] = "east"
    table.to_csv("p.tsv", sep="\t", index=False)
    assert run_cli(["predict", "m", NEW.write_bed("new"), "--pheno", "p.tsv", "--out", "o.tsv"]) == 0
    actual = read_output_table("o.tsv")
    error_text = " ".join(capsys.readouterr().err.split())
    assert list(actual) == ["FID", "IID", "genetic", "predicted", "score", "ancestry", "z", "percentile", "call_rate"]
    assert actual["genetic"].notna().all()
    assert actual.index[actual["predicted"].isna()].tolist() == [0, 1, 2, 3]
    assert "NA for 4 of 80 samples: 3 lack age; 1 have a group that training did not see, such as 'east'" in error_text
    assert run_cli(["predict", "m", "new", "--out", "o.tsv"]) == 0
    assert "age needs --pheno" in " ".join(capsys.readouterr().err.split())
    pd.testing.assert_frame_equal(read_output_table("o.tsv"), actual.assign(predicted=np.nan))


def test_fit_stores_several_traits_in_one_model():
    two_traits = predict_samples(fit_model(trait="y,disease"), NEW)
    expected = predict_samples(fit_model(trait="disease"), NEW)
    actual = two_traits.query("trait == 'disease'").drop(columns="trait").reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, atol=2e-5)
    assert actual["predicted"].between(0, 1).all()


@pytest.mark.parametrize("name", ["m.json", "m.json.gz"])
def test_load_model_gives_identical_predictions(model, expected, name):
    model.save(name)
    pd.testing.assert_frame_equal(predict_samples(ooc.load_model(name), NEW), expected, check_exact=True)


def test_model_file_has_no_sample_ids_or_per_sample_lists(model):
    model.save("m")
    content = json.loads(Path("m").read_text())
    assert list(content) == [
        "format",
        "format_version",
        "written_by",
        "build",
        "equations",
        "variants",
        "weights",
        "pcs",
    ]
    assert {len(base64.b64decode(text)) for pc in content["pcs"] for text in pc.values()} == {4 * len(model.variants)}
    assert {len(values) for values in [*content["variants"].values(), *content["weights"]]} == {len(model.variants)}
    assert not [name for name in DENSE.samples["IID"] if f'"{name}"' in Path("m").read_text()]


def test_read_model_opens_format_1():
    """The fixture represents users' saved models, and must never be regenerated."""
    sites = pd.DataFrame({"chrom": "1", "pos": [100, 200], "id": ".", "ref": ["A", "T"], "alt": ["G", "C"]})
    table = pd.DataFrame({"IID": ["a", "b"], "age": [50, 60], "site": ["north", "south"]})
    genotypes = ooc.open(np.array([[2, np.nan], [2, 1]]), samples=table[["IID"]], variants=sites)
    actual = ooc.predict(VERSION_1, genotypes, pheno=table).predictions
    genetic = np.array([0.5 * (2 - 0.5) - 0.25 * (0 - 1.5), -0.25 * (1 - 1.5)])
    np.testing.assert_allclose(actual["genetic"], [*genetic, 1.5, 0])
    np.testing.assert_allclose(actual["predicted"][:2], 170 - 0.1 * table["age"] + [0, 2] + genetic)
    np.testing.assert_allclose(actual["predicted"][2:], 1 / (1 + np.exp([1 - 1.5, 1])))
    assert actual[["score", "ancestry", "z", "percentile"]].isna().all(axis=None)
    assert actual["call_rate"].tolist() == [1, 0.5, 1, 0.5]

    model = ooc.load_model(VERSION_1)
    model.save("copy.model")
    pd.testing.assert_frame_equal(ooc.predict("copy.model", genotypes, pheno=table).predictions, actual)
    model.only("height").export("height.txt")
    assert pd.read_csv("height.txt", sep="\t", comment="#")["effect_weight"].tolist() == [0.5, -0.25]


def test_read_model_opens_format_2():
    """The fixture stands for users' saved models, and is never rewritten. Expected values follow the formula."""
    sites = pd.DataFrame({"chrom": "1", "pos": [100, 200], "id": ".", "ref": ["A", "T"], "alt": ["G", "C"]})
    table = pd.DataFrame({"IID": ["a"], "age": [50]})
    genotypes = ooc.open(np.array([[2.0], [1.0]]), samples=table[["IID"]], variants=sites)
    (actual,) = ooc.predict(VERSION_2, genotypes, pheno=table).predictions.itertuples()
    score = 0.5 * 1.5 - 0.25 * -0.5
    pc = 1 * 1.5 + 2 * -0.5
    z = (score - (0.5 * 0.5 - 0.25 * 0.25) * pc) / np.exp((-1 + 0.5 * pc) / 2)
    assert (actual.score, actual.ancestry, actual.z) == pytest.approx((score, 3 * pc, z))
    assert actual.predicted == pytest.approx(170 - 0.1 * 50 + score + 3 * pc)
    assert actual.percentile == pytest.approx(100 * NormalDist().cdf(z))


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"pc_slopes":[3.0]', b'"pc_slopes":[]'), (b"AACAPwAAAEA=", b"AACAPw=="), (b"AACAPwAAAEA=", b"AACAPwAAwH8=")],
)
def test_read_model_refuses_damaged_pcs(old, new):
    Path("other.model").write_bytes(VERSION_2.read_bytes().replace(old, new))
    with pytest.raises(ooc.InputError, match="damaged"):
        ooc.load_model("other.model")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text.replace(b'"format_version":1', b'"format_version":3'), "model format version 3"),
        (lambda text: text[:-40], "damaged"),
        (lambda text: text.replace(b"[100,200]", b"[100]"), "differ in length"),
        (lambda text: text.replace(b"0.75", b"7.5"), r"damaged.*frequency"),
        (lambda text: b"rsID\teffect_allele\teffect_weight\n", "ooc score --weights"),
        (lambda text: pickle.dumps({"format": "ooc-model"}), "not a model"),
    ],
)
def test_load_model_refuses_other_files_by_name(corrupt, message):
    Path("other.model").write_bytes(corrupt(VERSION_1.read_bytes()))
    with pytest.raises(ooc.InputError, match=rf"other\.model.*{message}"):
        ooc.load_model("other.model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "prs,ancestry"}, "fit saves one model"),
        ({"model": "pedigree"}, "no weights per variant"),
        ({"trait": "y,disease", "export": "e.txt"}, "one trait= at a time"),
        ({"pcs": DENSE.table[["IID", "age"]], "covar": "sex"}, "without loadings"),
    ],
)
def test_fit_refuses_an_unsavable_model_before_any_pass(options, message, tmp_path):
    with pytest.raises(ooc.InputError, match=message):
        fit_model(TRAINING.write_bed("c"), out="m", **options)
    assert not list(tmp_path.glob(".ooc*"))


@pytest.mark.parametrize("site", ["alone", "own"])  # before the other levels, and after one
def test_fit_does_not_leak_the_trait_of_a_single_sample_category(site):
    def fit_equation(shift):
        table = DENSE.table.copy()
        table.loc[0, ["group", "y"]] = site, table["y"][0] + shift
        return fit_model(pheno=table, model="ancestry").equations[0]

    original = fit_equation(0)
    shifted = fit_equation(3)
    assert list(original.categories["group"]) == ["north", "south"]
    assert original.categories["group"] == pytest.approx(shifted.categories["group"], abs=1e-4)
    assert original.intercept == pytest.approx(shifted.intercept, abs=1e-4)


def test_predict_refuses_another_coding(model):
    with pytest.raises(ooc.InputError, match=r"sex is coded 0/1.*coding 1/2"):
        predict_samples(model, NEW, pheno=NEW.table.assign(sex=NEW.table["sex"] % 2))


@pytest.mark.parametrize("code", [9999, -1])
def test_predict_refuses_a_missing_value_code_in_a_single_sample(model, code):
    with pytest.raises(ooc.InputError, match=rf"age = {code}\b"):
        predict_samples(model, select_subset(NEW, [0]), pheno=NEW.table.assign(age=code))


def test_predict_gives_na_for_an_implausible_covariate(model, expected, caplog):
    table = NEW.table.copy()
    table.loc[0, "age"] = 18_250  # in days
    table.loc[1, "age"] = 20
    actual = predict_samples(model, NEW, pheno=table)["predicted"]
    assert actual.index[actual.isna()].tolist() == [0]
    pd.testing.assert_series_equal(actual[2:], expected["predicted"][2:])
    assert "far outside the training range" in caplog.text


def test_predict_gives_na_for_a_sample_with_few_or_no_calls(model, expected):
    copies = NEW.copies.copy()
    copies[:, 0] = np.nan
    copies[10:, 1] = np.nan
    copies[::2, 2] = np.nan
    actual = predict_samples(model, replace(NEW, copies=copies))
    model_rows = model.variants["id"].str[2:].astype(int)
    np.testing.assert_allclose(actual["call_rate"], np.isfinite(copies[model_rows]).mean(axis=0))
    assert actual.loc[:1, "genetic":"percentile"].isna().all(axis=None)
    assert actual.loc[2].notna().all()
    pd.testing.assert_frame_equal(actual[3:], expected[3:], atol=2e-5)


def test_fit_saves_nearly_collinear_covariates_in_their_own_units():
    years = 2020.0 - DENSE.table["age"]
    table = DENSE.table.assign(year=years, squared=years**2, cubed=years**3)
    actual = predict_samples(
        fit_model(pheno=table, covar="year,squared,cubed", model="ancestry", pcs=0), NEW, pheno=table
    )
    polynomial = np.polynomial.Polynomial.fit(TRAINING.table["age"], TRAINING.table["y"], 3)
    np.testing.assert_allclose(actual["predicted"], polynomial(NEW.table["age"]), atol=1e-3)


def test_save_and_export_are_no_more_open_than_the_inputs():
    TRAINING.write_bed("c")
    Path("c.pheno.tsv").chmod(0o600)
    fit_model("c", pheno="c.pheno.tsv").save("m")
    ooc.load_model("m").export("weights.txt")
    ooc.predict("m", NEW.open(), out="o.tsv")
    assert {Path(name).stat().st_mode & 0o777 for name in ["m", "weights.txt", "o.tsv"]} == {0o600}


def test_predict_matches_categories_case_insensitively():
    model = fit_model()
    actual = predict_samples(model, NEW, pheno=NEW.table.assign(group=NEW.table["group"].str.upper()))
    assert actual["predicted"].notna().all()
    pd.testing.assert_frame_equal(actual, predict_samples(model, NEW))


def test_predict_counts_the_model_in_its_first_memory_refusal(model, monkeypatch):
    monkeypatch.setattr("ooc.api.predict.estimate_memory", lambda model: (400 * 10**6, 90 * 10**6))
    with pytest.raises(ooc.InputError, match="too small") as refusal:
        predict_samples(model, NEW, memory="500MB")
    required_megabytes = re.search(r"needs (\d+)MB", str(refusal.value))[1]
    assert int(required_megabytes) >= 950
    assert predict_samples(model, NEW, memory=f"{required_megabytes}MB")["genetic"].notna().all()
