"""Accuracy within families, on simulated full sibs and on soybean families."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.validation.evaluation.trait_metrics import EvaluationReferences, evaluate_trait

FAMILY_COUNT = 30
FAMILY_SIZE = 16
VARIANT_COUNT = 1500
FAMILIES = np.repeat(np.arange(FAMILY_COUNT), FAMILY_SIZE)
IDS = [f"i{index}" for index in range(len(FAMILIES))]
FAMILY_IDS = [f"f{family}" for family in FAMILIES]


def simulate_sibs():
    """Return copies (variants, samples), and 20 traits that differ between families for no genetic reason."""
    rng = np.random.default_rng(0)
    parents = rng.integers(2, size=(VARIANT_COUNT, FAMILY_COUNT, 2, 2))[:, FAMILIES]
    copies = np.take_along_axis(parents, rng.integers(2, size=(*parents.shape[:3], 1)), 3).sum(axis=(2, 3))
    traits = 1.5 * rng.normal(size=(FAMILY_COUNT, 20))[FAMILIES] + rng.normal(size=(len(FAMILIES), 20))
    return copies.astype(float), pd.DataFrame(traits).add_prefix("null")


COPIES, TRAITS = simulate_sibs()


def run_cross_validation(family_ids=FAMILY_IDS, trait="null0", **options):
    samples = pd.DataFrame({"FID": family_ids, "IID": IDS})
    variants = pd.DataFrame({"chrom": "1", "pos": 1 + np.arange(VARIANT_COUNT), "ref": "A", "alt": "G"})
    genotypes = ooc.open(COPIES, samples=samples, variants=variants.assign(id=variants["pos"].map("v{}".format)))
    table = samples.join(TRAITS).assign(cross=FAMILY_IDS)
    options = {"pheno": table, "model": "gblup", "pcs": 0, "folds": 4, "threads": 1} | options
    return ooc.cross_validate(genotypes, trait=trait, **options)


@pytest.fixture(scope="module")
def result_by_fid():
    return run_cross_validation()


@pytest.mark.slow
def test_r_within_family_is_centered_on_zero_when_only_families_differ():
    metrics = run_cross_validation(trait=list(TRAITS)).metrics
    assert metrics["r"].min() > 0.5
    assert abs(metrics["r_within_family"].mean()) < 3 * np.sqrt(2 / 360 / len(metrics))
    assert (metrics["r_within_family_low"] > 0).sum() <= 1


def test_r_family_mean_uses_training_relatives_only(result_by_fid):
    table = result_by_fid.predictions.assign(residual=lambda rows: rows["observed"] - rows["baseline"])
    means = [
        table["residual"][(table["FID"] == row.FID) & (table["fold"] != row.fold)].mean() for row in table.itertuples()
    ]
    row = result_by_fid.metrics.iloc[0]
    assert row["r_family_mean"] == pytest.approx(table["residual"].corr(pd.Series(means)))
    summary = result_by_fid.summary()[1]
    assert f"Within the 30 families, r = {row['r_within_family']:.3f}" in summary
    assert f"Family means alone give r = {row['r_family_mean']:.3f}" in summary


def test_summary_omits_r_family_mean_of_a_trait_centered_within_families():
    centered = TRAITS["null0"] - TRAITS["null0"].groupby(FAMILIES).transform("mean")
    result = run_cross_validation(pheno=pd.DataFrame({"FID": FAMILY_IDS, "IID": IDS, "null0": centered}))
    assert result.metrics["r_family_mean"].item() < 0
    assert "Family means alone do not predict the trait." in result.summary()[1]


def test_families_option_needs_no_family_folds(result_by_fid):
    result = run_cross_validation(IDS, families="cross")
    pd.testing.assert_frame_equal(result.metrics, result_by_fid.metrics)
    assert "Families were read from cross." in result.notes


@pytest.mark.parametrize(
    "family_ids",
    ["0", "cohort", IDS, np.where(FAMILIES < 10, "AFR", "EUR")],
    ids=["zero", "constant", "iid", "population"],
)
def test_families_are_found_when_fids_are_not_families(result_by_fid, family_ids):
    result = run_cross_validation(family_ids)
    assert "Families were found from the genotypes." in result.notes
    columns = ["r_within_family", "r_family_mean"]
    np.testing.assert_allclose(result.metrics[columns], result_by_fid.metrics[columns], atol=0.03)


def test_r_family_mean_uses_the_training_set_of_a_hold_out_test():
    is_test = np.arange(len(IDS)) % 4 == 0
    result = run_cross_validation(test=pd.DataFrame({"FID": FAMILY_IDS, "IID": IDS})[is_test])
    means = TRAITS["null0"][~is_test].groupby(FAMILIES[~is_test]).mean()
    expected = np.corrcoef(means[FAMILIES[is_test]], TRAITS["null0"][is_test])[0, 1]
    assert result.metrics["r_family_mean"].item() == pytest.approx(expected)


def test_evaluate_trait_recovers_a_simulated_within_family_correlation():
    rng = np.random.default_rng(0)
    families = np.arange(20_000) // 4
    score, noise = rng.normal(size=(2, len(families)))
    family_effects = 3 * rng.normal(size=5000)[families]
    table = pd.DataFrame({"trait": "y", "baseline": 0.0, "score": family_effects + score})
    table["observed"] = family_effects + 0.6 * score + 0.8 * noise
    references = EvaluationReferences(families=families)
    row = evaluate_trait(table, ["score"], references, cross_validated=False).metrics.iloc[0]
    assert row["r_within_family_low"] < 0.6 < row["r_within_family_high"] < 0.63


@pytest.mark.slow
def test_report_starts_with_total_and_within_family_r_for_soybeans(shared, tmp_path):
    prefix = shared / "data/breeding/soynam/soynam"
    options = {"pheno": f"{prefix}.pheno.tsv", "folds": f"{prefix}.folds.tsv", "trait": "yield", "model": "gblup"}
    row = ooc.cross_validate(f"{prefix}.bed", out=tmp_path, **options).metrics.iloc[0]
    columns = ["r", "r_within_family", "r_family_mean"]
    assert row[columns].tolist() == pytest.approx([0.724, 0.18, 0.730], abs=0.03)
    first_paragraph = (tmp_path / "report.html").read_text().partition("<main>")[2].partition("</p>")[0]
    assert all(f"{row[column]:.3f}" in first_paragraph for column in columns)


def test_family_folds_do_not_depend_on_another_trait():
    table = pd.DataFrame({"FID": "0", "IID": IDS}).join(TRAITS)
    table.loc[::3, "null0"] = np.nan
    alone, joint = (
        run_cross_validation("0", trait, pheno=table, model="ancestry", folds="family").predictions
        for trait in ("null0", "null0,null1")
    )
    assert alone["fold"].tolist() == joint["fold"][: len(alone)].tolist()


def run_sib_pair_cross_validation(null_trait_count=0, **options):
    """Cross-validate 200 sib pairs: `heritable` has h2 = 0.8, and the null traits differ between pairs only."""
    rng = np.random.default_rng(1)
    pairs = np.arange(400) // 2
    copies = rng.binomial(1, rng.binomial(2, 0.5, (2, 300, 200))[..., pairs] / 2).sum(axis=0).astype(float)
    genetic = rng.normal(size=len(copies)) @ copies
    heritable = 2 * genetic / genetic.std() + rng.normal(size=len(pairs))
    nulls = 2 * rng.normal(size=(200, null_trait_count))[pairs] + rng.normal(size=(len(pairs), null_trait_count))
    traits = pd.DataFrame(nulls).add_prefix("null").assign(heritable=heritable)
    samples = pd.DataFrame({"FID": [f"f{pair}" for pair in pairs], "IID": IDS[: len(pairs)]})
    options = {"pheno": samples.join(traits), "trait": list(traits), "model": "gblup", "pcs": 0} | options
    return ooc.cross_validate(ooc.open(copies, samples=samples), threads=1, **options)


def test_r_within_family_uses_all_sib_pairs_with_random_folds():
    result = run_sib_pair_cross_validation()
    table = run_sib_pair_cross_validation(folds="family", families="FID").predictions
    values = table[["observed", "gblup"]].to_numpy()
    differences = values[::2] - values[1::2]
    expected = differences.prod(axis=1).sum() / np.linalg.norm(differences, axis=0).prod()
    row = result.metrics.iloc[0]
    assert row["r_within_family"] == pytest.approx(expected)
    assert row["r_within_family_low"] > 0.3
    assert (result.predictions.groupby("FID")["fold"].nunique() == 2).mean() > 0.8
    assert any("second cross-validation" in note for note in result.notes)


@pytest.mark.slow
def test_r_within_family_is_centered_on_zero_in_sib_pairs():
    metrics = run_sib_pair_cross_validation(null_trait_count=40).metrics.query("trait != 'heritable'")
    assert metrics["r"].mean() > 0.2
    assert abs(metrics["r_within_family"].mean()) < 3 * np.sqrt(2 / 200 / len(metrics))
    assert (metrics["r_within_family_low"] > 0).sum() <= 2
