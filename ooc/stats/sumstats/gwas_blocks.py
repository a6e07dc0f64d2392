"""The statistics of several GWAS by LD block, and their likelihoods in the form that the Gibbs sampler takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.stats.gibbs.block import BlockLikelihood
from ooc.stats.gibbs.prior import VariantFeatures
from ooc.stats.ld.block_store import LdBlockReader, LdBlocks
from ooc.stats.sumstats.likelihood import RIDGES, BlockScores, FactorizedBlock, compute_block_scores

_MIN_IMPUTED_COVERAGE = 0.8  # of a block's variants in a GWAS. With less, the absent variants are left out of R
_MIN_SAMPLE_FRACTION = 0.2  # of the block's median n, for a variant to have an effect


class MarginalEffects(NamedTuple):
    """Several GWAS on the variants of some LD blocks, in map order. Arrays are float32 (variants, GWAS)."""

    correlations: np.ndarray  # with the trait; NaN for an absent variant
    sample_sizes: np.ndarray


class GwasBlock(NamedTuple):
    """The inputs of one LD block."""

    block_index: int
    variants: slice  # in map order
    reader: LdBlockReader
    marginal: MarginalEffects
    features: VariantFeatures
    ld_score: float
    reference_size: int


class SharedLikelihood(NamedTuple):
    """The likelihoods of the GWAS that have one Gram matrix in a block."""

    likelihood: BlockLikelihood
    gwas_indices: list[int]
    variant_indices: np.ndarray  # in the block
    ridge_index: int
    is_rejected: np.ndarray  # (variants of `variant_indices`, GWAS)


def split_into_blocks(ld: LdBlocks, marginal: MarginalEffects, features: VariantFeatures) -> list[GwasBlock]:
    """Return the rows of `marginal` and `features`, which are in map order, for each block of `ld`."""
    blocks = []
    for index, reader in enumerate(ld.readers):
        variants = ld.get_variant_slice(index)
        block_marginal = MarginalEffects(marginal.correlations[variants], marginal.sample_sizes[variants])
        ld_score = float(ld.ld_scores[variants].mean())
        blocks.append(GwasBlock(index, variants, reader, block_marginal, features[variants], ld_score, ld.sample_count))
    return blocks


def _group_by_coverage(block: GwasBlock, gwas_indices: Sequence[int]) -> list[tuple[np.ndarray, list[int]]]:
    """Return each set of variants on which R is factorised, with the `gwas_indices` that use it."""
    groups: dict[bytes, tuple[np.ndarray, list[int]]] = {}
    for gwas_index in gwas_indices:
        is_used = ~np.isnan(block.marginal.correlations[:, gwas_index])
        if is_used.any():
            is_used |= is_used.mean() >= _MIN_IMPUTED_COVERAGE
            groups.setdefault(is_used.tobytes(), (np.flatnonzero(is_used), []))[1].append(gwas_index)
    return list(groups.values())


def _combine_scores(
    block: GwasBlock, factorized: FactorizedBlock, variant_indices: np.ndarray, scores: dict[int, BlockScores]
) -> SharedLikelihood:
    """Return the likelihood of `scores`, which are keyed by GWAS index."""
    gwas_indices = list(scores)
    score_columns, gram_scales, is_rejected, _ = (np.array(field).T for field in zip(*scores.values(), strict=True))
    sample_sizes = block.marginal.sample_sizes[np.ix_(variant_indices, gwas_indices)]
    # NaN sorts last. np.median would take longer than the products with P.
    median_rows = np.count_nonzero(~np.isnan(sample_sizes), axis=0) // 2
    median_sizes = np.sort(sample_sizes, axis=0)[median_rows, np.arange(len(gwas_indices))]
    is_usable = (sample_sizes >= _MIN_SAMPLE_FRACTION * median_sizes) & ~is_rejected
    likelihood = BlockLikelihood(factorized.build_gram(), score_columns, gram_scales, is_usable)
    return SharedLikelihood(likelihood, gwas_indices, variant_indices, RIDGES.index(factorized.ridge), is_rejected)


def build_likelihoods(
    block: GwasBlock, gwas_indices: Sequence[int], first_ridge_index: int = 0
) -> list[SharedLikelihood]:
    """Return the likelihoods of `gwas_indices`, each under the first plausible ridge from `first_ridge_index`."""
    groups = _group_by_coverage(block, gwas_indices)
    if not groups:
        return []
    all_correlations = block.reader.read_correlations()
    likelihoods = []
    for variant_indices, pending_indices in groups:
        correlations = all_correlations
        if len(variant_indices) < len(correlations):
            correlations = correlations.T[np.ix_(variant_indices, variant_indices)].T
        ld_score = 1 + (block.ld_score - 1) * len(correlations) / len(all_correlations)
        for ridge in RIDGES[first_ridge_index:]:
            factorized = FactorizedBlock.from_correlations(correlations, ridge)
            accepted = {}
            for gwas_index in pending_indices:
                effects, sample_sizes = (array[variant_indices, gwas_index] for array in block.marginal)
                scores = compute_block_scores(factorized, effects, sample_sizes, ld_score, block.reference_size)
                if scores.is_plausible or ridge == RIDGES[-1]:
                    accepted[gwas_index] = scores
            if accepted:
                likelihoods.append(_combine_scores(block, factorized, variant_indices, accepted))
            pending_indices = [gwas_index for gwas_index in pending_indices if gwas_index not in accepted]
            if not pending_indices:
                break
    return likelihoods
