"""The task of one round: for some LD blocks, Z'r, Gibbs iterations, and Z times the change of the posterior means."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ooc.backends.partition import split_range
from ooc.engine.tasks import TaskThreadPool
from ooc.engine.thread_pool import add_arrays
from ooc.kernels.blocks import Block, as_float32
from ooc.kernels.simd.vectors import LANES
from ooc.predictors.mixture.ld_blocks import LdBlocks
from ooc.predictors.mixture.problem import BlockData
from ooc.stats.gibbs.block import BlockLikelihood, BlockSample, derive_keys, sample_block
from ooc.stats.gibbs.prior import PriorEvidence, PriorValues


class BlockState(NamedTuple):
    """One block's rows of the fits' state. Arrays are (variants, fits)."""

    block_index: int
    means: np.ndarray  # the weights that the residuals include
    effects: np.ndarray  # the chains' last draws
    is_usable: np.ndarray


class RoundInputs(NamedTuple):
    weighted_residuals: np.ndarray  # float32 (samples, fits padded to whole panels)
    noise_variances: np.ndarray  # (fits,)
    gram_scales: np.ndarray  # (fits,): the multiple of a block's Gram matrix that is its effects' precision
    priors: Sequence[PriorValues]
    seeds: Sequence[int]
    pass_index: int
    iteration_counts: np.ndarray  # (fits,): 0 for a fit that has converged
    is_deterministic: bool


class BlockUpdate(NamedTuple):
    """Arrays are float32 (variants, fits), or (fits,) for the two sums."""

    changes: np.ndarray  # the posterior means less `BlockState.means`
    effects: np.ndarray
    inclusion_probabilities: np.ndarray
    change_squares: np.ndarray  # d'Gd for d = `changes`
    deviation_squares: np.ndarray  # d'Gd for d = the last draw less the posterior means


class RoundResult(NamedTuple):
    updates: list[BlockUpdate]
    product: np.ndarray  # Z times the changes: float64, of the shape of `RoundInputs.weighted_residuals`
    evidence: PriorEvidence


class _LastBlockCache:
    """Wraps `LdBlocks` so that the two products of a block cut it from its stripes only once."""

    def __init__(self, blocks: LdBlocks) -> None:
        self._blocks = blocks
        self._get_block = functools.lru_cache(maxsize=1)(blocks.__getitem__)

    def __getitem__(self, index: int) -> Block:
        return self._get_block(index)

    def __len__(self) -> int:
        return len(self._blocks)

    def report_progress(self, completed_fraction: float) -> None:
        """Ignore the `completed_fraction` of one product, since the task has many."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._blocks, name)


def _pad_columns(matrix: np.ndarray) -> np.ndarray:
    """Pad `matrix` to whole panels, so that a column's rounding in a BLAS product is the same in any company."""
    padded = np.zeros((len(matrix), matrix.shape[1] + -matrix.shape[1] % LANES), np.float32)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def _sample_active_fits(state: BlockState, scores: np.ndarray, data: BlockData, inputs: RoundInputs) -> BlockSample:
    """Run each fit's `inputs.iteration_counts` iterations. A fit with 0 keeps its `state`, and has no evidence."""
    gram = data.grams[state.block_index]
    features = data.features[data.blocks.get_variant_slice(state.block_index)]
    keys = derive_keys(inputs.seeds, inputs.pass_index, state.block_index)
    merged: BlockSample | None = None
    for iteration_count in set(inputs.iteration_counts.tolist()) - {0}:
        fits = np.flatnonzero(inputs.iteration_counts == iteration_count)
        sample = sample_block(
            BlockLikelihood(
                gram, scores[:, fits], inputs.gram_scales[fits], state.is_usable[:, fits], centers=state.means[:, fits]
            ),
            features,
            [inputs.priors[fit] for fit in fits.tolist()],
            state.effects[:, fits],
            keys[fits],
            iteration_count,
            burn_in_count=1,
            is_deterministic=inputs.is_deterministic,
        )
        merged = merged or sample._replace(
            effects=state.effects.copy(),
            means=state.means.copy(),
            inclusion_probabilities=np.zeros_like(state.means),
            evidence=sample.evidence.create_zeros(len(keys)),
        )
        merged.effects[:, fits] = sample.effects
        merged.means[:, fits] = sample.means
        merged.inclusion_probabilities[:, fits] = sample.inclusion_probabilities
        merged.evidence.gradients[fits] = sample.evidence.gradients
        merged.evidence.outer_products[fits] = sample.evidence.outer_products
    assert merged is not None, "iteration_counts are all 0"
    return merged


def _update_block(
    item: tuple[BlockState, np.ndarray], data: BlockData, inputs: RoundInputs
) -> tuple[BlockUpdate, PriorEvidence]:
    """Sample the block of `item`, which is its state and its Z'r."""
    state, products = item
    gram = data.grams[state.block_index]
    sample = _sample_active_fits(state, as_float32(products) / as_float32(inputs.noise_variances), data, inputs)
    changes = sample.means - state.means
    squares = gram.compute_quadratic_forms(changes), gram.compute_quadratic_forms(sample.effects - sample.means)
    return BlockUpdate(changes, sample.effects, sample.inclusion_probabilities, *squares), sample.evidence


def _run_batches(batches: Sequence[Sequence[BlockState]], data: BlockData, inputs: RoundInputs) -> RoundResult:
    """Update `batches` in turn, each with one call of the back end for Z'r and one for the product."""
    blocks = _LastBlockCache(data.blocks)
    update_block = functools.partial(_update_block, data=data, inputs=inputs)
    product = np.zeros(inputs.weighted_residuals.shape)
    updates: list[BlockUpdate] = []
    evidence: list[PriorEvidence] = []
    for states in batches:
        block_indices = [state.block_index for state in states]
        products = data.backend.correlate(block_indices, blocks, inputs.weighted_residuals)[:, : len(inputs.priors)]
        block_products = np.split(products, np.cumsum([len(state.means) for state in states[:-1]], dtype=int))
        batch_updates, batch_evidence = zip(
            *TaskThreadPool().map(update_block, list(zip(states, block_products, strict=True))), strict=True
        )
        changes = np.concatenate([update.changes for update in batch_updates])
        data.backend.add_product(block_indices, blocks, _pad_columns(changes), product)
        updates += batch_updates
        evidence = [PriorEvidence.from_sum([*evidence, *batch_evidence])]
    return RoundResult(updates, product, evidence[0])


def merge_results(results: Sequence[RoundResult], thread_count: int) -> RoundResult:
    """Concatenate the updates of `results` and add their sums, overwriting the first one's product."""
    product = np.require(results[0].product, requirements=["W", "A"])
    add_arrays(product, [result.product for result in results[1:]], thread_count)
    updates = [update for result in results for update in result.updates]
    return RoundResult(updates, product, PriorEvidence.from_sum(result.evidence for result in results))


def run_round(states: Sequence[BlockState], data: BlockData, inputs: RoundInputs) -> RoundResult:
    """Update the blocks of `states`, all from the same residuals, on the threads of the running task."""
    pool = TaskThreadPool()
    if data.backend.is_exclusive or (data.blocks.is_cacheable and len(pool) > 1):
        return _run_batches([states], data, inputs)
    batches = [[state] for state in states]
    run_batches = functools.partial(_run_batches, data=data, inputs=inputs)
    results = pool.map(run_batches, [batches[part] for part in split_range(len(batches), len(pool))])
    return merge_results(results, len(pool))
