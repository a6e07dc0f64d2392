"""Contract tests, parametrized over every registered predictor."""

import numpy as np
import pytest
from distributed import Client, LocalCluster

import ooc
from ooc.predictors.registry import PREDICTORS, load_predictor_class
from ooc.validation.splits import folds
from tests.cohorts import simulate_cohort

COHORT = simulate_cohort(240, 320, fold_count=4)


@pytest.fixture(scope="module")
def genotypes():
    return COHORT.open()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Settings for the predictors that require an input file."""
    directory = tmp_path_factory.mktemp("inputs")
    variants = COHORT.variants[::8]
    variants["id"].to_csv(directory / "known.txt", index=False, header=False)
    column_names = {
        "id": "rsID",
        "chrom": "chr_name",
        "pos": "chr_position",
        "alt": "effect_allele",
        "ref": "other_allele",
    }
    effects = np.nan_to_num(COHORT.copies[::8]) @ (COHORT.table["y"] - COHORT.table["y"].mean()).to_numpy() / 240
    variants.rename(columns=column_names).assign(effect_weight=effects).to_csv(
        directory / "weights.tsv", sep="\t", index=False
    )
    z_scores = np.random.default_rng(0).normal(0, 2, len(COHORT.variants))  # of a GWAS of other samples
    COHORT.variants.rename(columns=column_names).assign(z=z_scores, n=2000).to_csv(
        directory / "gwas.tsv", sep="\t", index=False
    )
    return {
        "grs": {"variants": str(directory / "known.txt")},
        "external": {"weights": str(directory / "weights.tsv")},
        "sumstats": {"sumstats": str(directory / "gwas.tsv")},
    }


def run_cross_validation(genotypes, settings, table=COHORT.table, **options):
    defaults = {"trait": "y", "covar": "sex,age", "folds": COHORT.folds, "pcs": 2, "threads": 1}
    model_settings = {
        name: predictor_settings for name, predictor_settings in settings.items() if name in str(options["model"])
    }
    return ooc.cross_validate(genotypes, pheno=table, settings=model_settings, **defaults | options)


def assert_no_leak(genotypes, settings, models, trait, **options):
    """Assert that changing the phenotypes of fold 1 changes the predictions of fold 2, but not those of fold 1."""
    scrambled = COHORT.table.copy()
    is_first_fold = COHORT.table["fold"] == 1
    values = np.random.default_rng(0).permutation(scrambled.loc[is_first_fold, trait])
    scrambled.loc[is_first_fold, trait] = 1 - values if trait == "disease" else 3 * values + 2
    before, after = (
        run_cross_validation(genotypes, settings, table, model=models, trait=trait, **options).predictions.set_index(
            "fold"
        )
        for table in (COHORT.table, scrambled)
    )
    columns = ["baseline", *models]
    # Fits share float32 products, which round with the set of variants in use. A leak shows as 1e-3 or more.
    np.testing.assert_allclose(after.loc["1", columns], before.loc["1", columns], atol=1e-6)
    assert (after.loc["2", columns] - before.loc["2", columns]).abs().max().min() > 1e-3


@pytest.mark.parametrize("trait", ["y", "disease"])
@pytest.mark.parametrize("name", PREDICTORS)
def test_predictor_does_not_leak_test_phenotypes(genotypes, settings, name, trait):
    assert_no_leak(genotypes, settings, [name, f"{name}.unadj", "stack"], trait)


@pytest.mark.parametrize("name", PREDICTORS)
def test_predictor_does_not_leak_with_ring_splits_trimming_and_a_transform(genotypes, settings, name, monkeypatch):
    monkeypatch.setattr(folds, "_MIN_SAMPLES_FOR_RING", 0)
    assert_no_leak(genotypes, settings, [f"{name}.adj", "ancestry", "stack"], "y", trim=2, transform="rank")


@pytest.mark.parametrize("noise_covariates", [0, 40])
@pytest.mark.parametrize("name", PREDICTORS)
def test_predictor_has_no_accuracy_on_permuted_traits(genotypes, settings, name, noise_covariates):
    rng = np.random.default_rng(1)
    traits = [f"null{index}" for index in range(4)]
    noise = {f"c{index}": rng.normal(size=240) for index in range(noise_covariates)}
    table = COHORT.table.assign(**{trait: rng.permutation(COHORT.table["y"]) for trait in traits}, **noise)
    metrics = run_cross_validation(
        genotypes, settings, table, model=[name, "stack"], trait=traits, covar=list(noise)
    ).metrics
    standard_error = np.sqrt(2 / 240 / len(traits))
    assert (metrics.groupby("model")["r"].mean().abs() < 3 * standard_error).all()


@pytest.mark.parametrize("name", [name for name in PREDICTORS if not load_predictor_class(name).is_multitrait])
def test_predictor_result_does_not_depend_on_other_traits(genotypes, settings, name):
    table = COHORT.table.assign(partial=COHORT.table["y"].mask(COHORT.table.index % 3 == 0))
    alone = run_cross_validation(genotypes, settings, table, model=name, trait="partial").predictions
    joint = run_cross_validation(genotypes, settings, table, model=name, trait="y,partial").predictions.query(
        "trait == 'partial'"
    )
    np.testing.assert_allclose(joint[name], alone[name], atol=1e-4)


@pytest.mark.parametrize("name", ["lasso", "enet", "grs", "pedigree"])
def test_unpooled_predictor_curves_do_not_depend_on_other_traits(genotypes, settings, name):
    """A difference in rounding would grow to the solver's tolerance, where it can change the tuned penalty."""
    table = COHORT.table.assign(partial=COHORT.table["y"].mask(COHORT.table.index % 3 == 0))
    alone, joint = (
        run_cross_validation(genotypes, settings, table, model=name, trait=traits).curves.query("trait == 'partial'")
        for traits in ("partial", "y,partial")
    )
    np.testing.assert_allclose(joint["r"], alone["r"], rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", PREDICTORS)
def test_predictor_does_not_extrapolate_for_a_category_absent_from_training(genotypes, settings, name):
    table = COHORT.table.assign(y=COHORT.table["y"] + 170, site=np.where(COHORT.table.index % 3, "m", "n"))
    rare_category_rows = table.index[table["fold"] == 1][:5]
    actual = []
    for label in ("a", "z"):  # the reference category, then not
        table.loc[rare_category_rows, "site"] = label
        actual.append(
            run_cross_validation(genotypes, settings, table, model=name, covar="sex,age,site").predictions[name]
        )
    assert actual[0].between(table["y"].min(), table["y"].max()).all()
    np.testing.assert_allclose(*actual, atol=0.02)


def test_predictors_agree_between_cluster_and_threads(genotypes, settings):
    models = [*PREDICTORS, "stack"]
    expected = run_cross_validation(genotypes, settings, model=models, threads=2).predictions
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster, Client(cluster) as client:
        actual = run_cross_validation(genotypes, settings, model=models, threads=None).predictions
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 10
    np.testing.assert_allclose(actual[models], expected[models], atol=1e-6)
