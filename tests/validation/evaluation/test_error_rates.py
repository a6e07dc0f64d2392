"""Type I error rates and interval coverage of complete cross-validations on many simulated traits."""

import numpy as np
import pandas as pd
import pytest

import ooc

pytestmark = pytest.mark.slow
SAMPLE_COUNT = 200
VARIANT_COUNT = 40
TRAITS_PER_COHORT = 100
VARIANT_HALVES = {"first": range(VARIANT_COUNT // 2), "second": range(VARIANT_COUNT // 2, VARIANT_COUNT)}


def cross_validate_simulated_cohorts(cohort_count, h2, binary, fold_count, **options):
    """Return the metrics and comparisons of all traits in `cohort_count` simulated cohorts.

    All effects have the same magnitude and random signs, so the two halves of the variants predict equally well.
    """
    results = []
    for seed in range(cohort_count):
        rng = np.random.default_rng([seed, binary])
        copies = rng.binomial(2, 0.5, (VARIANT_COUNT, SAMPLE_COUNT)).astype(float)
        genetic = (
            (copies.T - 1) @ rng.choice([-1, 1], (VARIANT_COUNT, TRAITS_PER_COHORT)) * np.sqrt(2 * h2 / VARIANT_COUNT)
        )
        values = genetic + np.sqrt(1 - h2) * rng.normal(size=genetic.shape)
        traits = pd.DataFrame((values > 0.5).astype(int) if binary else values).add_prefix("t")
        samples = pd.DataFrame({"FID": "f", "IID": [f"i{index}" for index in range(SAMPLE_COUNT)]})
        variants = pd.DataFrame({"chrom": "1", "pos": 1 + np.arange(VARIANT_COUNT), "ref": "A", "alt": "G"})
        genotypes = ooc.open(
            copies, samples=samples, variants=variants.assign(id=[f"v{index}" for index in variants.index])
        )
        table = samples.join(traits).assign(age=rng.normal(size=SAMPLE_COUNT))
        common_options = {"pheno": table, "trait": list(traits), "covar": "age", "prune": False, "threads": 1}
        results.append(
            ooc.cross_validate(
                genotypes, folds=samples.assign(fold=samples.index % fold_count), **common_options, **options
            )
        )
    return (
        pd.concat([getattr(result, name) for result in results], ignore_index=True)
        for name in ("metrics", "comparisons")
    )


def build_half_score_options():
    scores = {
        name: {"predictor": "grs", "variants": [f"v{index}" for index in half]} for name, half in VARIANT_HALVES.items()
    }
    return {"settings": {"models": scores}, "pcs": 0}


def compute_max_rate(flags, metrics):
    """Return the highest fraction of true `flags` that any model has."""
    return flags.groupby(metrics["model"]).mean().max()


@pytest.mark.parametrize(("binary", "fold_count"), [(False, 10), (True, 5)])
def test_cv_controls_type_i_error_on_null_traits(binary, fold_count):
    models = {"model": "ancestry,prs.unadj", "pcs": 5, "settings": {"prs": {"thresholds": [0.05, 1]}}}
    metrics, comparisons = cross_validate_simulated_cohorts(4, 0, binary, fold_count, **models)
    assert compute_max_rate(metrics["p"] < 0.05, metrics) <= 0.07
    assert compute_max_rate((metrics["r_low"] > 0) | (metrics["r_high"] < 0), metrics) <= 0.07
    assert (comparisons["p"] < 0.05).mean() <= 0.07
    assert ((comparisons["low"] > 0) | (comparisons["high"] < 0)).mean() <= 0.07
    if binary:
        assert compute_max_rate(~(metrics["auc_low"].le(0.5) & metrics["auc_high"].ge(0.5)), metrics) <= 0.07


@pytest.mark.parametrize(("binary", "h2", "cohort_count"), [(False, 0.25, 10), (False, 0.8, 3), (True, 0.7, 3)])
def test_cv_controls_error_rates_for_equally_accurate_models(binary, h2, cohort_count):
    """The true value is a method's mean accuracy over traits. A weak signal is the hardest case."""
    metrics, comparisons = cross_validate_simulated_cohorts(cohort_count, h2, binary, 5, **build_half_score_options())
    assert (comparisons["p"] < 0.05).mean() <= 0.07
    for name in ["r", "auc"] if binary else ["r"]:
        expected = metrics[name].mean()
        assert ((metrics[f"{name}_low"] <= expected) & (expected <= metrics[f"{name}_high"])).mean() >= 0.93
    assert h2 < 0.5 or (metrics["p"] < 0.05).mean() > 0.5  # the tests also have power
