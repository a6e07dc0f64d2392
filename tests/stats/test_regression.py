"""Weighted linear and logistic regression against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit

from ooc.stats.regression import backtrack_step, compute_logistic_loss, fit_regression


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("has_offset", [False, True])
def test_fit_regression_matches_statsmodels(binary, is_weighted, has_offset):
    rng = np.random.default_rng(0)
    design = sm.add_constant(rng.normal(size=(800, 3)))
    offset = rng.normal(size=800) if has_offset else np.zeros(800)
    sample_weights = rng.integers(0, 4, 800).astype(float) if is_weighted else None
    link = design @ [-0.5, 1, 0, -0.7] + offset
    response = rng.binomial(1, expit(link)).astype(float) if binary else rng.normal(link)
    family = sm.families.Binomial() if binary else sm.families.Gaussian()
    expected = sm.GLM(response, design, family, offset=offset, freq_weights=sample_weights).fit()

    coefficients = fit_regression(design, response, binary, sample_weights=sample_weights, offset=offset)

    np.testing.assert_allclose(coefficients, expected.params, atol=1e-4 if binary else 1e-10)
    if binary:
        loss = compute_logistic_loss(design @ expected.params + offset, response, sample_weights)
        assert loss == pytest.approx(-expected.llf)


def test_backtrack_step_halves_until_the_loss_does_not_increase():
    step = backtrack_step(lambda point: point @ point, np.array([1.0]), np.array([-12.0]))
    assert step.tolist() == [-1.5]
