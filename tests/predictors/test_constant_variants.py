"""A variant that is constant among a training set's calls gets weight 0, whatever its missing calls."""

from dataclasses import replace

import numpy as np
import pytest

from ooc.engine.session import open_session
from ooc.predictors.constant_variants import find_constant_variants
from ooc.predictors.registry import PREDICTORS, load_predictor_class
from tests.cohorts import simulate_cohort, standardize_copies
from tests.predictors.lasso.test_lasso import build_batch

CONSTANT_INDICES = [0, 31, 70, 99]
SETTINGS = {
    "grs": [{"variants": ["rs0", "rs5", "rs31", "rs99"], "joint": joint} for joint in (False, True)],
    "gblup": [{}, {"method": "matrix-free"}, {"fixed": ["rs5", "rs31"]}],
    "ridge": [{"penalties": [1, 0.1]}, {"penalties": [1], "top": [50, 99]}],
    "lasso": [{"smallest": 0.05}],
    "enet": [{"smallest": 0.05, "alpha": [0.1]}],
}
# External data also weight such variants, and a private predictor, or one that is not portable, has none.
FITTED_PREDICTORS = [
    name
    for name, predictor_class in zip(PREDICTORS, map(load_predictor_class, PREDICTORS), strict=True)
    if predictor_class.is_portable
    and not (predictor_class.is_external or predictor_class.refits_gwas or predictor_class.is_private)
]
CASES = [(name, settings) for name in FITTED_PREDICTORS for settings in SETTINGS.get(name, [{}])]


def make_cohort(dosages):
    """Return a cohort with variants that vary only in fold 1, and whose missingness elsewhere predicts the traits."""
    dense = simulate_cohort(200, 100, dosages=dosages)
    is_training = (dense.table["fold"] != 1).to_numpy()
    values = [0, 1, 2, 0.25 if dosages else 0]
    for index, value, quantile in zip(CONSTANT_INDICES, values, [0.7, 0.8, 0.9, 1], strict=True):
        dense.copies[index, is_training] = value
        dense.copies[index, is_training & (dense.table["y"] > dense.table["y"].quantile(quantile))] = np.nan
    return dense


@pytest.mark.parametrize(("dosages", "trait"), [(False, "y"), (True, "disease")])
@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_predictors_give_weight_0_to_a_variant_constant_in_training(name, settings, dosages, trait):
    dense = make_cohort(dosages)
    batch = replace(build_batch(dense, trait, held_out=((0,), (1,))), get_pruned_indices=lambda: np.arange(100))
    z = standardize_copies(dense.copies)
    is_used = dict.fromkeys(batch.fits, np.zeros(100, bool))
    with open_session():
        for step in load_predictor_class(name)(**settings).iterate_steps(batch):
            for fit, score in step.scores.items():
                weights = step.get_weights(fit).standardized
                is_used[fit] = is_used[fit] | (weights != 0)
                expected = fit.summarize_score(z @ weights, np.count_nonzero(weights))
                np.testing.assert_allclose(score.held_out, expected.held_out, atol=1e-3)
                np.testing.assert_allclose(score.moments, expected.moments, atol=0.05)
                assert score.variant_count == expected.variant_count
    constant_fit, varying_fit = batch.fits
    assert is_used[constant_fit].any()
    assert not is_used[constant_fit][CONSTANT_INDICES].any()
    assert is_used[varying_fit][CONSTANT_INDICES].any()


@pytest.mark.parametrize("dosages", [False, True])
def test_find_constant_variants_matches_the_dense_range(dosages):
    dense = simulate_cohort(40, 4500, missing_rate=0.6)
    if dosages:
        dense.copies *= 0.75
    dense.copies[7, dense.table["fold"] > 2] = np.nan
    batch = build_batch(dense, held_out=((0, 1), (2, 3, 4), ()))
    assert len(batch.genotypes.stripes) > 1
    actual = find_constant_variants(batch.genotypes, batch.fits)
    for fit in batch.fits:
        calls = dense.copies[:, fit.train_mask]
        expected = np.flatnonzero(~(np.fmax.reduce(calls, axis=1) > np.fmin.reduce(calls, axis=1)))
        assert len(expected)
        np.testing.assert_array_equal(actual[fit], expected)
