"""The block Gibbs sampler against exact posteriors and simulated priors."""

import itertools

import numpy as np
import pytest

from ooc.stats.gibbs.block import BlockLikelihood, GramBlock, derive_keys, sample_block
from ooc.stats.gibbs.prior import MixturePrior, PriorEvidence, PriorValues, VariantFeatures


def build_autoregressive_matrix(size, correlation):
    return correlation ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def enumerate_posterior(gram, scores, variances, odds):
    """Return the exact means and inclusion probabilities. `variances` and `odds` are (variants, components)."""
    variants = np.arange(len(scores))
    log_weights, means, inclusions = [], [], []
    for components in itertools.product(range(variances.shape[1]), repeat=len(scores)):
        prior_covariance = np.diag(variances[variants, components])
        system = np.eye(len(scores)) + prior_covariance @ gram
        mean = np.linalg.solve(system, prior_covariance @ scores)
        log_weights.append(
            np.log(odds[variants, components]).sum() + (scores @ mean - np.linalg.slogdet(system)[1]) / 2
        )
        means.append(mean)
        inclusions.append(np.array(components) > 0)
    weights = np.exp(log_weights - np.max(log_weights))
    return weights @ means / weights.sum(), weights @ inclusions / weights.sum()


@pytest.mark.parametrize("correlation", [0.5, -0.97])
def test_sample_block_matches_the_enumerated_posterior(correlation):
    rng = np.random.default_rng(1)
    norms = rng.uniform(9, 11, 6)
    gram = build_autoregressive_matrix(6, correlation) * np.outer(norms, norms)
    scores = gram @ [0, 0, 0.7, 0, 0, 0] + np.linalg.cholesky(gram) @ rng.normal(size=6)
    features = VariantFeatures.from_values(rng.uniform(0.1, 0.5, 6), np.array([[0, 1, 0, 1, 0, 0]]).T)
    prior = PriorValues(np.array([0.01, 0.5]), np.array([0.05, 0.002]), 0.6, np.array([1.0]))
    expected_means, expected_inclusions = enumerate_posterior(
        gram,
        scores,
        np.outer(np.exp(0.6 * features.log_heterozygosity), [0, *prior.variances]),
        np.column_stack([np.ones(6), np.outer(np.exp(features.annotations), prior.odds)]),
    )
    likelihood = BlockLikelihood(GramBlock.from_matrix(gram / 4), np.tile(scores[:, None], 16), np.full(16, 4.0))

    sample = sample_block(likelihood, features, [prior] * 16, np.zeros((6, 16)), derive_keys(range(16)), 5000, 50)

    # 80,000 draws leave a Monte Carlo error of about 0.003.
    np.testing.assert_allclose(sample.means.mean(axis=1), expected_means, atol=0.01)
    np.testing.assert_allclose(sample.inclusion_probabilities.mean(axis=1), expected_inclusions, atol=0.01)


def simulate_blocks(rng, effects, sample_count):
    """Return the likelihoods of blocks of 100 variants, for `effects` (variants, fits)."""
    gram = sample_count * build_autoregressive_matrix(100, 0.8)
    factor = np.linalg.cholesky(gram)
    quantised = GramBlock.from_matrix(gram)
    return [
        BlockLikelihood(quantised, gram @ block + factor @ rng.normal(size=block.shape), np.ones(effects.shape[1]))
        for block in np.split(effects, len(effects) // 100)
    ]


def learn_priors(blocks, features, priors, seeds, update_count):
    """Alternate 8 iterations on each block with an update of `priors`, and return the last samples."""
    effects = [np.zeros(block.scores.shape) for block in blocks]
    for update_index in range(update_count):
        samples = [
            sample_block(
                block,
                features[100 * index : 100 * (index + 1)],
                [prior.values for prior in priors],
                effects[index],
                derive_keys(seeds, update_index, index),
                32 if update_index == update_count - 1 else 8,
                burn_in_count=2,
                draw_count=8,
            )
            for index, block in enumerate(blocks)
        ]
        effects = [sample.effects for sample in samples]
        evidence = PriorEvidence.from_sum(sample.evidence for sample in samples)
        for fit_index, prior in enumerate(priors):
            prior.update(evidence, fit_index, features, 0.7)
    return samples


def test_sample_block_depends_on_neither_lane_nor_neighbours():
    rng = np.random.default_rng(2)
    effects = rng.normal(0, 0.1, (300, 19)) * (rng.random((300, 19)) < 0.05)
    blocks = simulate_blocks(rng, effects, 3000)
    features = VariantFeatures.from_values(rng.uniform(0.05, 0.5, 300), rng.normal(size=(300, 2)))

    def sample_fits(fits):
        selected = [BlockLikelihood(block.gram, block.scores[:, fits], block.gram_scales[fits]) for block in blocks]
        samples = learn_priors(selected, features, [MixturePrior(features, 0.2) for _ in fits], fits, 5)
        return np.concatenate([sample.means for sample in samples])

    all_means = sample_fits(list(range(19)))
    np.testing.assert_array_equal(sample_fits([17, 3]), all_means[:, [17, 3]])
    np.testing.assert_array_equal(sample_fits([5]), all_means[:, [5]])


def test_gram_block_products_match_the_dense_matrix():
    rng = np.random.default_rng(4)
    design = rng.normal(size=(60, 37)).cumsum(axis=1) * (np.arange(37) != 5)
    columns = rng.normal(size=(37, 18))
    gram = GramBlock.from_matrix(design.T @ design)
    expected = design.T @ design @ columns

    # Correlations are rounded to 1 / 32767.
    np.testing.assert_allclose(gram.multiply(columns), expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(gram.compute_quadratic_forms(columns), (columns * expected).sum(axis=0), rtol=1e-3)


def test_mixture_prior_learns_the_simulated_prior():
    rng = np.random.default_rng(3)
    heterozygosity = rng.uniform(0.02, 0.5, 20_000)
    annotations = rng.random((20_000, 2)) < 0.1
    is_causal = rng.random(20_000) < np.where(annotations[:, 0], 0.1, 0.01)
    effects = rng.normal(size=20_000) * is_causal * heterozygosity ** (0.2 / 2)
    effects *= np.sqrt(0.4 / (effects @ effects))
    features = VariantFeatures.from_values(heterozygosity, annotations)
    prior = MixturePrior(features, 0.1)
    blocks = simulate_blocks(rng, effects[:, None], 30_000)

    samples = learn_priors(blocks, features, [prior], [1], 14)

    # Each tolerance is about 3 standard errors for 380 causal variants.
    assert prior.total_variance == pytest.approx(0.4, abs=0.08)
    assert prior.values.exponent == pytest.approx(0.2, abs=0.35)
    np.testing.assert_allclose(prior.enrichments.log_odds_ratios, [np.log(11), 0], atol=0.45)
    squared_error = np.sum((np.concatenate([sample.means[:, 0] for sample in samples]) - effects) ** 2)
    assert np.hstack([sample.draws for sample in samples]).var(axis=0, ddof=1).sum() == pytest.approx(
        squared_error, rel=0.25
    )
