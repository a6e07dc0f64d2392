"""External scores in validation, from the cohort's genotypes or from a second set."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.options.groups import LdWindowOptions
from ooc.stats.ld.pruning import prune_variants
from tests.cohorts import simulate_cohort
from tests.models.helpers import build_weights_table, impute_missing, read_output_table, recode_variants, select_subset

DENSE = simulate_cohort(600, 200, fold_count=4, dosages=True)
DISCOVERY = select_subset(DENSE, slice(400))
IMPUTED = select_subset(DENSE, slice(400, None))
EFFECTS = np.cov(impute_missing(DISCOVERY.copies), DISCOVERY.table["y"])[-1, :-1]
WEIGHTS = build_weights_table(DENSE, EFFECTS)
CHIP = select_subset(IMPUTED, variants=slice(None, None, 4))
OPTIONS = {"pheno": DENSE.table, "trait": "y", "model": "external", "pcs": 0, "folds": DENSE.folds, "threads": 1}


def run_cross_validation(dense, external, **options):
    return ooc.cross_validate(dense.open(), settings={"external": external}, **OPTIONS | options)


@pytest.fixture(scope="module")
def expected():
    return run_cross_validation(IMPUTED, {"weights": WEIGHTS}).predictions


def test_external_rescales_the_score_to_the_trait_in_each_fold(expected):
    score = pd.Series(EFFECTS @ impute_missing(IMPUTED.copies))
    for _, rows in expected.groupby("fold"):
        assert rows["external"].corr(score) == pytest.approx(1, abs=1e-8)
    assert np.polyfit(expected["external"], expected["observed"], 1)[0] == pytest.approx(1, abs=0.1)


def test_external_ignores_the_variant_filters(expected):
    pd.testing.assert_frame_equal(run_cross_validation(IMPUTED, {"weights": WEIGHTS}, maf=0.4).predictions, expected)


def test_external_joins_a_second_genotype_set_by_id(expected):
    second = recode_variants(select_subset(DENSE, np.arange(599, 399, -1)))
    actual = run_cross_validation(CHIP, {"weights": WEIGHTS, "genotypes": second.open()}).predictions
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


def test_external_streams_a_second_genotype_set_without_converting_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = simulate_cohort(200, 200)
    select_subset(calls, variants=slice(50)).write_bed("chip")
    calls.write_bed("imputed")
    WEIGHTS.to_csv("w.tsv", sep="\t", index=False)
    command = "cv chip --pheno chip.pheno.tsv --trait y --pcs 0 --model external --cache cache --out o --threads 1"
    assert (
        run_cli([*command.split(), "--set", "external.weights=w.tsv", "--set", "external.genotypes=imputed.bed"]) == 0
    )
    assert set(read_output_table("o/choices.tsv")["variants"]) == {200}
    assert [store.parent.name.partition("-")[0] for store in tmp_path.rglob("store.zarr")] == ["chip.bed"]


def test_external_chooses_among_several_scores_on_inner_folds(expected):
    noise = build_weights_table(DENSE, np.random.default_rng(0).normal(size=200))
    pd.testing.assert_frame_equal(
        run_cross_validation(IMPUTED, {"weights": [noise, WEIGHTS]}).predictions, expected, atol=1e-5
    )


def test_external_refuses_missing_weights_variants_or_samples():
    with pytest.raises(ooc.InputError, match='"weights": FILE'):
        run_cross_validation(CHIP, {})
    with pytest.raises(ooc.InputError, match="50 of 200 variants"):
        run_cross_validation(CHIP, {"weights": WEIGHTS})
    with pytest.raises(ooc.InputError, match="lacks 10 of the 200 samples"):
        run_cross_validation(CHIP, {"weights": WEIGHTS, "genotypes": select_subset(IMPUTED, slice(10, None)).open()})
    with pytest.raises(ooc.InputError, match="lacks 150 variants"):
        ooc.fit(CHIP.open(), settings={"external": {"weights": WEIGHTS, "genotypes": IMPUTED.open()}}, **OPTIONS)


NEGATED = build_weights_table(DENSE, -EFFECTS)


@pytest.mark.parametrize("trait", ["y", "disease"])
def test_external_uses_a_clearly_negative_score_with_its_sign(trait, caplog):
    options = {"trait": trait, "model": "external,prs,stack", "pcs": 2}
    expected = run_cross_validation(DISCOVERY, {"weights": WEIGHTS}, **options)
    assert "sign reversed" not in caplog.text
    actual = run_cross_validation(DISCOVERY, {"weights": NEGATED}, **options)
    assert "sign reversed in 4 of 4" in caplog.text
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, atol=1e-6)
    expected_scales, actual_scales = (
        result.choices.query("model == 'external'")["scale"] for result in (expected, actual)
    )
    assert (expected_scales > 0).all()
    np.testing.assert_allclose(actual_scales, -expected_scales)


@pytest.mark.parametrize("model", ["external", "external,prs,stack"])
def test_fit_saves_a_negative_score_with_its_sign(model):
    expected, actual = (
        ooc.fit(DISCOVERY.open(), settings={"external": {"weights": weights}}, **OPTIONS | {"model": model})
        for weights in (WEIGHTS, NEGATED)
    )
    assert np.corrcoef(actual.weights[:, 0], EFFECTS)[0, 1] > 0.5
    np.testing.assert_allclose(actual.weights, expected.weights, atol=1e-8)


@pytest.mark.slow
def test_external_keeps_its_error_rates_on_null_traits():
    traits = pd.DataFrame(np.random.default_rng(1).standard_t(4, (600, 200))).add_prefix("t")
    result = run_cross_validation(IMPUTED, {"weights": WEIGHTS}, pheno=DENSE.samples.join(traits), trait=list(traits))
    assert (result.choices["scale"] < 0).mean() < 0.01
    assert (result.metrics["p"] < 0.05).mean() <= 0.05


def assert_same_score(dense, keys, is_kept, second=None, maf=None):
    """Assert that `external` with the model `keys` equals `external` on the variants in the mask `is_kept`."""
    assert 0 < is_kept.sum() < len(is_kept)
    results = []
    for model in [{"weights": WEIGHTS, **keys}, {"weights": build_weights_table(DENSE, EFFECTS * is_kept)}]:
        model |= {"predictor": "external", "genotypes": second}
        settings = {"models": {"score": model}, "grs": {"variants": KNOWN_IDS}}
        arguments = OPTIONS | {"model": "score", "settings": settings, "maf": maf}
        results.append(ooc.cross_validate(dense.open(), **arguments).predictions)
        if dense is IMPUTED:
            results.append(pd.DataFrame(ooc.fit(dense.open(), **arguments).weights))
    for actual, expected in zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-6)


KNOWN_INDICES = [index for index in range(0, 200, 4) if abs(np.nanmean(IMPUTED.copies[index]) - 1) < 0.2]
KNOWN_IDS = DENSE.variants["id"][KNOWN_INDICES].tolist()


@pytest.mark.parametrize("is_second_set", [False, True])
def test_external_without_drops_known_variants_and_their_partners(is_second_set):
    """With maf 0.35, some partners fail the filters. With a second set, most are absent from the cohort."""
    is_kept = (np.corrcoef(impute_missing(IMPUTED.copies))[KNOWN_INDICES] ** 2).max(axis=0) <= 0.15
    keys = {"without": "grs", "partner_r2": 0.15}
    if is_second_set:
        assert_same_score(CHIP, keys, is_kept, second=IMPUTED.open())
    else:
        assert_same_score(IMPUTED, keys, is_kept, maf=0.35)


def test_external_pruned_keeps_only_the_pruned_variants():
    is_kept = np.isin(np.arange(200), prune_variants(IMPUTED.open(), LdWindowOptions()))
    assert_same_score(IMPUTED, {"pruned": True}, is_kept)
