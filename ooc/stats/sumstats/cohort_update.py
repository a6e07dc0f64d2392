"""The posterior of a GWAS's effects b after adding the likelihood of a cohort's training rows, for many fits.

The posterior mean m from the GWAS is independent of the cohort's phenotypes. So the residual of its score is
out-of-sample, and its variance includes the uncertainty of every block. Given that residual, the blocks are sampled
independently, in one pass. In a block, a fit adds this to the GWAS's log likelihood:

    g'(b - m) - k (b - m)'C(b - m) / 2

The gradient g is exact. C, the covariance of the genotypes, only multiplies the small change b - m, so a subsample
gives it for all fits. Fits whose k round to the same power of 2 share a Gram matrix, as lanes of the sampler must.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.backends.protocol import Backend
from ooc.engine.base import track_resumable_stage
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.stats.gibbs.block import BlockLikelihood, GramBlock, derive_keys, sample_block
from ooc.stats.gibbs.prior import PriorValues
from ooc.stats.ld.block_boundaries import read_block
from ooc.stats.regression import orthonormalize_columns
from ooc.stats.sumstats.gwas_blocks import GwasBlock, build_likelihoods
from ooc.stats.sumstats.likelihood import RIDGES
from ooc.stats.sumstats.regression import DRAW_COUNT, RELOCATION_INTERVAL, JointEffects

_BURN_IN_COUNT = 8  # the chains start from a draw of the GWAS's posterior
_MIN_COVARIANCE_SAMPLES = 2048
_MAX_SAMPLE_STRIDE = 16  # the error of C, relative to the noise of g, grows with the square root of the stride


class CohortVariants(NamedTuple):
    """The cohort's genotypes at the variants of a `JointEffects`, which has the order of the arrays."""

    genotypes: Genotypes
    variant_indices: np.ndarray  # in `genotypes`
    factors: np.ndarray  # convert effects to weights per unit of Z
    covariates: np.ndarray  # (samples, columns), which are regressed out of C


class CohortLikelihoods(NamedTuple):
    """The terms that each fit adds to the GWAS's log likelihood."""

    gradients: np.ndarray  # g: float32 (variants, fits)
    precisions: np.ndarray  # k: (fits,), positive
    seeds: np.ndarray  # (fits,)
    needs_draws: np.ndarray  # bool (fits,)


class EffectUpdates(NamedTuple):
    """The change of each fit's posterior. The last three fields only have the fits that need draws."""

    changes: np.ndarray  # float32 (variants, fits): the posterior mean less m
    curvatures: np.ndarray  # (fits,): k d'Cd for d = `changes`, summed over the blocks
    inclusion_probabilities: np.ndarray  # float32 (fits, variants)
    deviation_codes: np.ndarray  # these two are from `BlockSample.quantize_deviations`
    deviation_steps: np.ndarray


class _BlockTask(NamedTuple):
    """One block's rows of the inputs."""

    block: GwasBlock
    ridge_index: int
    cohort_indices: np.ndarray
    factors: np.ndarray
    means: np.ndarray
    initial_effects: np.ndarray
    gradients: np.ndarray


class _SharedInputs(NamedTuple):
    stripes: Stripes  # of the subsample
    basis: np.ndarray  # float32 (samples of `stripes`, columns): of the covariates, orthonormal
    backend: Backend
    gwas_index: int
    prior: PriorValues
    iteration_count: int
    precisions: np.ndarray
    seeds: np.ndarray
    needs_draws: np.ndarray


def _compute_covariance(cohort_indices: np.ndarray, factors: np.ndarray, shared: _SharedInputs) -> np.ndarray:
    """Return C as float32 (variants, variants), for Z times `factors` at `cohort_indices`."""
    genotypes = read_block(shared.stripes, cohort_indices)
    projections = as_float32(genotypes.correlate(shared.basis))
    covariance = shared.backend.compute_variant_gram(genotypes)
    covariance -= projections @ projections.T
    scaled_factors = as_float32(factors / max(len(shared.basis) - shared.basis.shape[1], 1) ** 0.5)
    covariance *= np.outer(scaled_factors, scaled_factors)
    return covariance


def _update_block(task: _BlockTask, shared: _SharedInputs) -> EffectUpdates:
    """Sample the block of `task` for every fit. A block that the GWAS lacks, or in which it diverged, stays at 0."""
    variant_count, fit_count = task.gradients.shape
    draw_fit_count = int(shared.needs_draws.sum())
    updates = EffectUpdates(
        np.zeros((variant_count, fit_count), np.float32),
        np.zeros(fit_count),
        np.zeros((draw_fit_count, variant_count), np.float32),
        np.zeros((draw_fit_count, variant_count, DRAW_COUNT), np.int8),
        np.zeros((draw_fit_count, variant_count, 1), np.float32),
    )
    if not 0 <= task.ridge_index < len(RIDGES):
        return updates
    ((gwas, _, rows, _, _),) = build_likelihoods(task.block, [shared.gwas_index], task.ridge_index)
    gwas_scale = float(gwas.gram_scales[0])
    gwas_gram = gwas.gram.to_matrix()
    covariance = _compute_covariance(task.cohort_indices[rows], task.factors[rows], shared)
    means = task.means[rows, None]
    gradients = gwas.scores - gwas_scale * gwas.gram.multiply(means) + task.gradients[rows]
    total_precisions = gwas_scale * np.trace(gwas_gram) + shared.precisions * np.trace(covariance)
    rounded_precisions = 2 ** np.log2(shared.precisions).round()
    draw_indices = np.cumsum(shared.needs_draws) - 1
    for precision in np.unique(rounded_precisions).tolist():
        fits = np.flatnonzero(rounded_precisions == precision)
        gram = gwas_gram + np.float32(precision / gwas_scale) * covariance
        likelihood = BlockLikelihood(
            GramBlock.from_matrix(gram),
            gradients[:, fits],
            total_precisions[fits] / np.trace(gram),  # corrects the rounding, on average over the variants
            None if gwas.is_usable is None else gwas.is_usable.repeat(len(fits), axis=1),
            centers=means.repeat(len(fits), axis=1),
        )
        needs_draws = shared.needs_draws[fits]
        sample = sample_block(
            likelihood,
            task.block.features[rows],
            [shared.prior] * len(fits),
            task.initial_effects[rows, None].repeat(len(fits), axis=1),
            derive_keys(shared.seeds[fits].tolist(), task.block.block_index),
            shared.iteration_count,
            _BURN_IN_COUNT,
            draw_count=DRAW_COUNT if needs_draws.any() else 0,
            relocation_interval=RELOCATION_INTERVAL,
        )
        changes = sample.means - means
        updates.changes[np.ix_(rows, fits)] = changes
        updates.curvatures[fits] = shared.precisions[fits] * np.sum(covariance @ changes * changes, axis=0, dtype=float)
        if needs_draws.any():
            indices = np.ix_(draw_indices[fits[needs_draws]], rows)
            codes, steps = sample.quantize_deviations()
            updates.inclusion_probabilities[indices] = sample.inclusion_probabilities.T[needs_draws]
            updates.deviation_codes[indices] = codes[needs_draws]
            updates.deviation_steps[indices] = steps[needs_draws]
    return updates


def _concatenate_updates(parts: Sequence[EffectUpdates]) -> EffectUpdates:
    changes, curvatures, *posterior_fields = zip(*parts, strict=True)
    return EffectUpdates(
        np.concatenate(changes), np.sum(curvatures, axis=0), *(np.hstack(field) for field in posterior_fields)
    )


def update_effects(effects: JointEffects, cohort: CohortVariants, likelihoods: CohortLikelihoods) -> EffectUpdates:
    """Return the change of `effects` for each fit of `likelihoods`, which depends on no other fit."""
    stride = int(np.clip(cohort.genotypes.n_samples // _MIN_COVARIANCE_SAMPLES, 1, _MAX_SAMPLE_STRIDE))
    subsample = cohort.genotypes.select(slice(None, None, stride))
    initial_effects = effects.means + effects.deviations.decode(columns=slice(1))[:, 0]
    by_variant = cohort.variant_indices, cohort.factors, effects.means, initial_effects, likelihoods.gradients
    tasks = [
        _BlockTask(block, ridge_index, *(array[block.variants] for array in by_variant))
        for block, ridge_index in zip(effects.blocks, effects.ridge_indices.tolist(), strict=True)
    ]
    with track_resumable_stage("Joint fit of the GWAS and the cohort"), subsample.use_engine() as engine:
        shared = _SharedInputs(
            subsample.stripes,
            as_float32(orthonormalize_columns(cohort.covariates[::stride])),
            engine.backend,
            effects.gwas_index,
            effects.prior,
            effects.iteration_count,
            likelihoods.precisions,
            likelihoods.seeds,
            likelihoods.needs_draws,
        )
        return _concatenate_updates(engine.map(_update_block, tasks, shared, size=(len(effects.means), "variants")))
