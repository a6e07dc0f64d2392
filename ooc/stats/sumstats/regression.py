"""Bayesian regression on summary statistics, for several GWAS on the same LD blocks.

Each GWAS's prior is learned on a sample of the blocks. With the priors fixed, blocks are independent, so one pass
samples each in turn, and memory does not grow with the size of the LD matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc.engine.base import Engine, track_resumable_stage
from ooc.engine.tasks import TaskThreadPool, send_heartbeat
from ooc.stats.gibbs.block import BlockSample, derive_keys, sample_block
from ooc.stats.gibbs.prior import Enrichments, MixturePrior, PriorEvidence, PriorValues, VariantFeatures
from ooc.stats.ld.block_store import LdBlocks
from ooc.stats.quantization import QuantizedMatrix
from ooc.stats.sumstats.gwas_blocks import GwasBlock, MarginalEffects, build_likelihoods, split_into_blocks
from ooc.stats.sumstats.likelihood import RIDGES

DRAW_COUNT = 32
RELOCATION_INTERVAL = 4  # iterations. More frequent Metropolis moves do not lower the Monte Carlo error
_BURN_IN_COUNT = 24
# Averaged iterations. A small genome gets more, up to this many updates of a variant, to remove Monte Carlo error.
_ITERATION_RANGE = (128, 384)
_UPDATE_COUNT = 12_000_000
_LEARNING_STEP_SIZES = (0.8,) * 8 + (0.4,) * 4  # one for each update of the priors
_LEARNING_ITERATION_COUNT = 6  # between updates
_LEARNING_VARIANT_COUNT = 100_000
_ANNOTATED_LEARNING_VARIANT_COUNT = 300_000
_MIN_EXCESS_CHI2 = 0.02  # in the initial estimate of the heritability
_MIN_OUTLIER_SLAB_CHI2 = 100.0  # n times the variance of a slab for effects that the learning blocks may lack
_MAX_CANCELLED_CHI2 = 200.0


@dataclass(frozen=True, eq=False)
class JointEffects:
    """The posterior of one GWAS's standardised effects, in map order."""

    means: np.ndarray  # float32 (variants,)
    inclusion_probabilities: np.ndarray  # float32 (variants,)
    deviations: QuantizedMatrix  # (variants, draws): draws minus `means`
    is_rejected: np.ndarray  # (variants,): the statistic contradicts its neighbours
    heritability: float  # the posterior mean of b'Rb
    enrichments: Enrichments  # of the annotations
    prior: PriorValues
    iteration_count: int  # averaged in each block
    blocks: Sequence[GwasBlock]
    gwas_index: int  # in the arrays of `blocks`
    ridge_indices: np.ndarray  # (blocks,): in RIDGES; -1 if the GWAS lacks the block, and len(RIDGES) if it diverged

    @property
    def block_count(self) -> int:
        """The number of blocks with any variant of the GWAS."""
        return int(np.count_nonzero(self.ridge_indices >= 0))

    @property
    def mismatched_block_count(self) -> int:
        """The number of blocks that needed more than the smallest ridge."""
        return int(np.count_nonzero(self.ridge_indices > 0))

    @property
    def diverged_block_count(self) -> int:
        """The number of blocks whose effects were set to 0, since they cancelled each other under every ridge."""
        return int(np.count_nonzero(self.ridge_indices == len(RIDGES)))


class _BlockPosterior(NamedTuple):
    """Fields of `JointEffects` for one block, with the GWAS as the first axis."""

    means: np.ndarray
    inclusion_probabilities: np.ndarray
    deviation_codes: np.ndarray
    deviation_steps: np.ndarray
    is_rejected: np.ndarray
    heritabilities: np.ndarray
    ridge_indices: np.ndarray


def _learn_priors(
    blocks: Sequence[tuple[GwasBlock, list[int]]], variances_per_variant: Sequence[float], seed: int
) -> list[tuple[PriorValues, Enrichments]]:
    """Return each GWAS's prior and enrichments. `blocks` pairs a block with the GWAS indices that learn from it."""
    features = []
    for gwas_index in range(len(variances_per_variant)):
        parts = [
            block.features[~np.isnan(block.marginal.correlations[:, gwas_index])]
            for block, gwas_indices in blocks
            if gwas_index in gwas_indices
        ]
        log_heterozygosity = np.concatenate([part.log_heterozygosity for part in parts])
        annotations = np.concatenate([part.annotations for part in parts])
        features.append(VariantFeatures(log_heterozygosity, annotations, parts[0].annotation_units))
    priors = [
        MixturePrior(gwas_features, variance * len(gwas_features))
        for gwas_features, variance in zip(features, variances_per_variant, strict=True)
    ]

    def continue_chain(chain_index: int) -> BlockSample:
        send_heartbeat()
        block, shared = chains[chain_index]
        return sample_block(
            shared.likelihood,
            block.features[shared.variant_indices],
            [priors[gwas_index].values for gwas_index in shared.gwas_indices],
            effects[chain_index],
            derive_keys([seed] * len(shared.gwas_indices), block.block_index, update_index + 1),
            _LEARNING_ITERATION_COUNT,
            burn_in_count=0 if update_index else _LEARNING_ITERATION_COUNT,
            relocation_interval=RELOCATION_INTERVAL,
        )

    pool = TaskThreadPool()
    likelihoods = pool.map(lambda item: build_likelihoods(*item), blocks)
    chains = [(block, shared) for (block, _), group in zip(blocks, likelihoods, strict=True) for shared in group]
    effects = [np.zeros(shared.likelihood.scores.shape, np.float32) for _, shared in chains]
    for update_index, step_size in enumerate(_LEARNING_STEP_SIZES):
        samples = pool.map(continue_chain, range(len(chains)))
        effects = [sample.effects for sample in samples]
        evidence: list[list[PriorEvidence]] = [[] for _ in priors]
        for (_, shared), sample in zip(chains, samples, strict=True):
            gradients, outer_products, window_count = sample.evidence
            for column, gwas_index in enumerate(shared.gwas_indices):
                evidence[gwas_index].append(PriorEvidence(gradients[[column]], outer_products[[column]], window_count))
        for prior, gwas_features, gwas_evidence in zip(priors, features, evidence, strict=True):
            prior.update(PriorEvidence.from_sum(gwas_evidence), 0, gwas_features, step_size)
        send_heartbeat((update_index + 1) / len(_LEARNING_STEP_SIZES))
    return [(prior.values, prior.enrichments) for prior in priors]


def _select_learning_blocks(blocks: Sequence[GwasBlock]) -> list[tuple[GwasBlock, list[int]]]:
    """Pair blocks with the GWAS that learn from them. Each GWAS takes the first blocks of one fixed random order."""
    has_annotations = len(blocks[0].features.annotation_units) > 0
    target_count = _ANNOTATED_LEARNING_VARIANT_COUNT if has_annotations else _LEARNING_VARIANT_COUNT
    variant_counts = np.zeros(blocks[0].marginal.correlations.shape[1], int)
    selected = []
    for block_index in np.random.default_rng(0).permutation(len(blocks)):
        block = blocks[block_index]
        added_counts = (~np.isnan(block.marginal.correlations)).sum(axis=0) * (variant_counts < target_count)
        variant_counts += added_counts
        if added_counts.any():
            selected.append((block, np.flatnonzero(added_counts).tolist()))
    return selected


def _sample_block_posterior(
    block: GwasBlock, priors: Sequence[PriorValues], iteration_count: int, seed: int
) -> _BlockPosterior:
    """Sample each GWAS's effects in `block`. A fit whose large effects cancel is repeated with a larger ridge."""
    shape = (len(priors), block.reader.variant_count)
    posterior = _BlockPosterior(
        np.zeros(shape, np.float32),
        np.zeros(shape, np.float32),
        np.zeros((*shape, DRAW_COUNT), np.int8),
        np.zeros((*shape, 1), np.float32),
        np.zeros(shape, bool),
        np.zeros(len(priors)),
        np.full(len(priors), -1),
    )
    pending = build_likelihoods(block, range(len(priors)))
    while pending:
        likelihood, gwas_indices, variant_indices, ridge_index, is_rejected = pending.pop()
        sample = sample_block(
            likelihood,
            block.features[variant_indices],
            [priors[gwas_index] for gwas_index in gwas_indices],
            np.zeros(likelihood.scores.shape, np.float32),
            derive_keys([seed] * len(gwas_indices), block.block_index, 0),
            iteration_count,
            _BURN_IN_COUNT,
            draw_count=DRAW_COUNT,
            relocation_interval=RELOCATION_INTERVAL,
        )
        explained_variances = likelihood.gram.compute_quadratic_forms(sample.means)
        cancelled_chi2 = likelihood.gram_scales * ((sample.means**2).sum(axis=0) - 4 * explained_variances)
        heritabilities = likelihood.gram.compute_quadratic_forms(sample.effects)
        codes, steps = sample.quantize_deviations()
        for column, gwas_index in enumerate(gwas_indices):
            if not cancelled_chi2[column] <= _MAX_CANCELLED_CHI2:  # also if it is NaN
                posterior.ridge_indices[gwas_index] = ridge_index + 1
                pending += build_likelihoods(block, [gwas_index], ridge_index + 1)
                continue
            posterior.means[gwas_index, variant_indices] = sample.means[:, column]
            posterior.inclusion_probabilities[gwas_index, variant_indices] = sample.inclusion_probabilities[:, column]
            posterior.deviation_codes[gwas_index, variant_indices] = codes[column]
            posterior.deviation_steps[gwas_index, variant_indices] = steps[column]
            posterior.is_rejected[gwas_index, variant_indices] = is_rejected[:, column]
            posterior.heritabilities[gwas_index] = heritabilities[column]
            posterior.ridge_indices[gwas_index] = ridge_index
    return posterior


def _add_outlier_slab(prior: PriorValues, sample_size: float, variant_count: int) -> PriorValues:
    """Return `prior` with a wider slab, which is expected to hold one variant."""
    variance = max(4 * prior.variances[-1], _MIN_OUTLIER_SLAB_CHI2 / sample_size)
    return prior._replace(variances=np.r_[prior.variances, variance], odds=np.r_[prior.odds, 1 / variant_count])


def _estimate_variance_per_variant(effects: np.ndarray, sample_sizes: np.ndarray, ld_scores: np.ndarray) -> float:
    """Return the mean squared effect, from the mean chi-square statistic of the present variants."""
    is_present = ~np.isnan(effects)
    excess_chi2 = max(np.mean((sample_sizes * effects**2)[is_present], dtype=float) - 1, _MIN_EXCESS_CHI2)
    return excess_chi2 / np.mean((sample_sizes * ld_scores)[is_present], dtype=float)


def estimate_joint_effects(
    engine: Engine, ld: LdBlocks, marginal: MarginalEffects, features: VariantFeatures, seed: int
) -> list[JointEffects]:
    """Return the posterior of each GWAS of `marginal`, which must have some variant. It depends on no other GWAS."""
    blocks = split_into_blocks(ld, marginal, features)
    variances = [
        _estimate_variance_per_variant(effects, sample_sizes, ld.ld_scores)
        for effects, sample_sizes in zip(marginal.correlations.T, marginal.sample_sizes.T, strict=True)
    ]
    sample_sizes = np.array([np.nanmean(sizes, dtype=float) for sizes in marginal.sample_sizes.T])
    iteration_count = int(np.clip(_UPDATE_COUNT // len(features), *_ITERATION_RANGE))
    learning_blocks = _select_learning_blocks(blocks)
    gram_bytes = sum(2 * block.reader.variant_count**2 for block, _ in learning_blocks)
    engine.budget.require_work_bytes(gram_bytes, "the prior of the summary statistics")
    with track_resumable_stage("Summary statistics"):
        (learned,) = engine.map(_learn_priors, [learning_blocks], variances, seed)
        priors = [
            _add_outlier_slab(prior, sample_size, len(features))
            for (prior, _), sample_size in zip(learned, sample_sizes, strict=True)
        ]
        posteriors = engine.map(
            _sample_block_posterior,
            blocks,
            priors,
            iteration_count,
            seed,
            size=(len(features), "variants"),
        )

    def collect_effects(gwas_index: int) -> JointEffects:
        means, inclusion_probabilities, codes, steps, is_rejected, heritabilities, ridge_indices = (
            [field[gwas_index] for field in fields] for fields in zip(*posteriors, strict=True)
        )
        return JointEffects(
            np.concatenate(means),
            np.concatenate(inclusion_probabilities),
            QuantizedMatrix(np.concatenate(codes), np.concatenate(steps)),
            np.concatenate(is_rejected),
            float(sum(heritabilities)),
            learned[gwas_index][1],
            priors[gwas_index],
            iteration_count,
            blocks,
            gwas_index,
            np.array(ridge_indices),
        )

    return [collect_effects(gwas_index) for gwas_index in range(len(priors))]
