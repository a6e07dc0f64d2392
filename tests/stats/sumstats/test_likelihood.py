"""The block likelihood against dense float64 algebra."""

import numpy as np
import pytest

from ooc.stats.sumstats import likelihood
from ooc.stats.sumstats.likelihood import FactorizedBlock, compute_block_scores

VARIANT_COUNT = 200
SAMPLE_SIZE = 10_000.0
RIDGE = 0.05
IDENTITY = np.eye(VARIANT_COUNT)
LD = 0.95 ** np.abs(np.subtract.outer(np.arange(VARIANT_COUNT), np.arange(VARIANT_COUNT)))
BLOCK = FactorizedBlock.from_correlations(np.asfortranarray(np.tril(LD), np.float32), RIDGE)
Z = 9 * LD[100] + np.linalg.cholesky(LD) @ np.random.default_rng(0).normal(size=VARIANT_COUNT)


def compute_scores(z, sample_sizes=SAMPLE_SIZE):
    sample_sizes = np.broadcast_to(sample_sizes, z.shape)
    return compute_block_scores(BLOCK, z / SAMPLE_SIZE**0.5, sample_sizes, 20.0, reference_size=10**9)


@pytest.mark.parametrize("variant_count", [1, 32, 33, VARIANT_COUNT])
def test_from_correlations_equals_the_dense_inverse(variant_count):
    correlations = np.atleast_2d(np.corrcoef(np.random.default_rng(0).normal(size=(variant_count, 20))))  # singular
    actual = FactorizedBlock.from_correlations(np.tril(correlations), RIDGE).precision
    expected = np.linalg.inv(correlations + RIDGE * np.eye(variant_count))
    np.testing.assert_allclose(actual, expected, atol=5e-4)  # float32, on values of up to 20


def test_from_correlations_refuses_an_indefinite_matrix():
    with pytest.raises(np.linalg.LinAlgError, match="not positive semidefinite"):
        FactorizedBlock.from_correlations(np.tril(2 * IDENTITY - 1), RIDGE)


def test_build_gram_equals_the_dense_product():
    expected = LD @ np.linalg.solve(LD + RIDGE * IDENTITY, LD)
    np.testing.assert_allclose(BLOCK.build_gram().multiply(IDENTITY.astype(np.float32)), expected, atol=1e-4)  # int16


def test_compute_block_scores_uses_conditional_means_for_small_samples_and_absent_variants():
    sample_sizes = np.where(np.arange(VARIANT_COUNT) % 7, SAMPLE_SIZE, SAMPLE_SIZE / 2)
    is_present = np.arange(VARIANT_COUNT) != 99
    covariance = likelihood._SIGNAL_INFLATION * (LD + RIDGE * IDENTITY)
    noisy_covariance = (covariance + np.diag(SAMPLE_SIZE / sample_sizes - 1))[np.ix_(is_present, is_present)]
    denoised = covariance[:, is_present] @ np.linalg.solve(noisy_covariance, Z[is_present])
    expected = SAMPLE_SIZE**0.5 * LD @ np.linalg.solve(LD + RIDGE * IDENTITY, denoised)
    actual = compute_scores(np.where(is_present, Z, np.nan), sample_sizes)
    np.testing.assert_allclose(actual.scores, expected, atol=0.05)  # float32, on values of up to 1,000


def test_compute_block_scores_rejects_only_a_reversed_sign_and_an_isolated_outlier():
    assert not compute_scores(Z).is_rejected.any()
    z = Z.copy()
    z[101] *= -1
    z[20] += 12
    actual = compute_scores(z)
    assert np.flatnonzero(actual.is_rejected).tolist() == [20, 101]
    assert actual.is_plausible
    z[[20, 101]] = np.nan
    np.testing.assert_allclose(actual.scores, compute_scores(z).scores, atol=0.05)


def test_compute_block_scores_finds_z_scores_of_other_ld_implausible():
    assert not compute_scores(np.random.default_rng(1).permutation(Z)).is_plausible
