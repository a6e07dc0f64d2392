"""The exact mixed model of a small cohort: an eigendecomposition and a REML estimate for each group left out.

Traits with slightly different samples form a pool, which shares the eigendecompositions of the union of those samples.
Giving each sample that a trait lacks a fixed effect of its own is equivalent to removing it. For the pool's
eigenvectors U and precisions D, and W = U' times those samples' indicators, P_c = U (D - D W (W'DW)^-1 W'D) U'.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.engine.driver_threads import map_on_driver
from ooc.engine.session import get_driver_thread_count
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.phenotypes.design import Trait
from ooc.run_record import get_logger
from ooc.stats.association.mixed.groups import LocoGroups
from ooc.stats.association.mixed.null_model import (
    LocoFit,
    MixedNullModel,
    SamplePool,
    TraitModel,
    WorkingResponse,
    compute_basis,
)
from ooc.stats.mixed_model.lanczos import Spectrum
from ooc.stats.mixed_model.reml_likelihood import maximize_likelihood, search_h2_with_fixed_effects
from ooc.stats.relatedness.grm import compute_grm_matrix
from ooc.stats.symmetric_eigen import diagonalize_in_place

logger = get_logger(__name__)

_WORK_MATRIX_COUNT = 6
_MATRICES_PER_THREAD = 3
_THREAD_MEMORY_FRACTION = 0.2  # of the work memory, for the decompositions after the first that run concurrently
_MAX_MISSING_FRACTION = 0.25  # of a pool's samples, summed over a set's traits. With more, its own pool is faster

type SampleSet = Sequence[Trait]  # traits that are observed in the same samples


def _get_pool_mask(sample_sets: Sequence[SampleSet]) -> np.ndarray:
    return np.any([traits[0].is_observed for traits in sample_sets], axis=0)


def estimate_exact_bytes(sample_sets: Sequence[SampleSet], groups: LocoGroups) -> int:
    """Return the peak bytes of `fit_exact_models` for the pool `sample_sets`."""
    sample_count = int(_get_pool_mask(sample_sets).sum())
    correction_size = sum(len(traits) * (sample_count - traits[0].is_observed.sum()) ** 2 for traits in sample_sets)
    return int(
        4 * (len(groups.tested_groups) * (sample_count**2 + correction_size) + _WORK_MATRIX_COUNT * sample_count**2)
    )


def plan_pools(sample_sets: Sequence[SampleSet], groups: LocoGroups, max_bytes: float) -> list[list[SampleSet]]:
    """Add each of `sample_sets`, from the largest, to the first pool with similar samples that fits `max_bytes`."""

    def is_valid_pool(pool: Sequence[SampleSet]) -> bool:
        sample_count = _get_pool_mask(pool).sum()
        missing_count = max(len(traits) * (sample_count - traits[0].is_observed.sum()) for traits in pool)
        return missing_count <= _MAX_MISSING_FRACTION * sample_count and estimate_exact_bytes(pool, groups) <= max_bytes

    pools: list[list[SampleSet]] = []
    for traits in sorted(sample_sets, key=lambda traits: -traits[0].is_observed.sum()):
        if pool := next((pool for pool in pools if is_valid_pool([*pool, traits])), None):
            pool.append(traits)
        else:
            pools.append([traits])
    return pools


class _Decomposition(NamedTuple):
    """A pool's relationships without one group, orthogonal to the covariates."""

    eigenvalues: np.ndarray  # (degrees of freedom,)
    eigenvectors: np.ndarray  # float32 (pool samples, degrees of freedom)
    diagonal: np.ndarray  # (pool samples,), before the covariates are removed


def _decompose_relationships(matrix: np.ndarray, basis: np.ndarray) -> _Decomposition:
    """Decompose `matrix` in place, scaled to a mean diagonal of 1 and orthogonal to `basis`."""
    matrix /= max(matrix.diagonal().mean(), np.float32(1e-12))
    diagonal = matrix.diagonal().astype(float)
    matrix -= basis @ (basis.T @ matrix)
    matrix -= (matrix @ basis + basis) @ basis.T  # the covariates get the eigenvalue -1, and so come first
    eigenvalues = diagonalize_in_place(matrix, with_vectors=True)
    rank = basis.shape[1]
    return _Decomposition(eigenvalues[rank:].astype(float).clip(min=0), matrix[rank:].T, diagonal)


def _decompose_groups(genotypes: Genotypes, groups: LocoGroups, basis: np.ndarray) -> dict[int, _Decomposition]:
    """Return the decomposition without each tested group."""
    whole_matrix = compute_grm_matrix(genotypes)

    def compute_matrix(group: int) -> np.ndarray:
        if fraction := float(groups.model_fractions[group]):
            return whole_matrix - fraction * compute_grm_matrix(genotypes.select(variants=groups.model_labels == group))
        return whole_matrix.copy()

    spare_bytes = _THREAD_MEMORY_FRACTION * genotypes.get_memory_budget().work_bytes
    batch_size = min(get_driver_thread_count(), 1 + int(spare_bytes // (_MATRICES_PER_THREAD * whole_matrix.nbytes)))
    decompositions: list[_Decomposition] = []
    for batch in itertools.batched(groups.tested_groups, batch_size, strict=False):
        matrices = [np.ascontiguousarray(compute_matrix(group)) for group in batch]
        decompositions += map_on_driver(
            lambda matrix: _decompose_relationships(matrix, basis), matrices, whole_matrix.size
        )
    return dict(zip(groups.tested_groups, decompositions, strict=True))


def _fit_complete_response(residual: np.ndarray, decomposition: _Decomposition) -> tuple[LocoFit, float]:
    """Return the REML fit and its h2, for a response in all the pool's samples, given its covariate `residual`."""
    eigenvalues, eigenvectors, _ = decomposition
    rotated = (as_float32(residual) @ eigenvectors).astype(float)
    count = len(eigenvalues)
    response_spectrum = Spectrum(eigenvalues, rotated**2 / (rotated @ rotated))
    h2 = maximize_likelihood(response_spectrum, [Spectrum(eigenvalues, np.full(count, 1 / count))], count).h2
    precisions = 1 / (h2 * eigenvalues + 1 - h2)
    residuals = eigenvectors @ as_float32(precisions * rotated)
    return LocoFit(residuals, float(precisions @ rotated**2 / count), as_float32(precisions)), h2


def _fit_incomplete_response(
    residual: np.ndarray, decomposition: _Decomposition, is_observed: np.ndarray, missing_effects: np.ndarray
) -> tuple[LocoFit, float]:
    """Like `_fit_complete_response`, for a `residual` that is 0 outside `is_observed` (pool samples,).

    `missing_effects` (missing samples, rank) combines the missing samples' indicators into independent fixed effects.
    """
    eigenvectors = decomposition.eigenvectors
    eigenvalues = decomposition.eigenvalues / max(decomposition.diagonal[is_observed].mean(), 1e-12)
    rotated = (as_float32(residual) @ eigenvectors).astype(float)
    effects = eigenvectors[~is_observed].T.astype(float) @ missing_effects
    h2 = search_h2_with_fixed_effects(eigenvalues, effects, rotated)
    precisions = 1 / (h2 * eigenvalues + 1 - h2)
    weighted_effects = effects.T * precisions
    whitening = np.linalg.inv(np.linalg.cholesky(weighted_effects @ effects))
    solution = precisions * rotated - whitening @ (weighted_effects @ rotated) @ whitening @ weighted_effects
    variance = float(solution @ rotated / (len(effects) - effects.shape[1]))
    residuals = (eigenvectors @ as_float32(solution))[is_observed]
    return LocoFit(residuals, variance, as_float32(precisions), as_float32(missing_effects @ whitening.T)), h2


def _fit_sample_set(
    traits: SampleSet,
    covariates: np.ndarray,
    axes: np.ndarray,
    pool_mask: np.ndarray,
    pool_basis: np.ndarray,
    decompositions: dict[int, _Decomposition],
) -> MixedNullModel:
    """Fit `traits` on their pool's `decompositions`. `pool_basis` is orthonormal and spans the fixed effects."""
    sample_indices = np.flatnonzero(traits[0].is_observed)
    is_observed = traits[0].is_observed[pool_mask]
    basis = compute_basis(np.hstack([covariates, axes])[sample_indices])
    # A covariate that is 0 in all observed samples is a combination of the indicators. Those eigenvalues are 0.
    missing_basis = pool_basis[~is_observed]
    _, directions = np.linalg.eigh(np.eye(len(missing_basis)) - missing_basis @ missing_basis.T)
    missing_effects = directions[:, max(pool_basis.shape[1] - basis.shape[1], 0) :]

    def fit_trait(trait: Trait) -> TraitModel:
        response = WorkingResponse.from_trait(trait, covariates, axes)
        values = response.values[sample_indices]
        residual = np.zeros(len(is_observed))
        residual[is_observed] = values - basis @ (values @ basis)

        def fit_group(decomposition: _Decomposition) -> tuple[LocoFit, float]:
            if is_observed.all():
                return _fit_complete_response(residual, decomposition)
            return _fit_incomplete_response(residual, decomposition, is_observed, missing_effects)

        element_count = len(is_observed) * len(missing_basis)
        fits, h2 = zip(*map_on_driver(fit_group, list(decompositions.values()), element_count), strict=True)
        logger.info(f"{trait.name}: exact mixed model, with a mean h2 of {np.mean(h2):.2f}")
        return TraitModel(dict(zip(decompositions, fits, strict=True)), response.case_model)

    return MixedNullModel(sample_indices, as_float32(basis), list(map(fit_trait, traits)))


def fit_exact_models(
    genotypes: Genotypes, groups: LocoGroups, sample_sets: Sequence[SampleSet], covariates: np.ndarray, axes: np.ndarray
) -> tuple[list[MixedNullModel], SamplePool]:
    """Return a model for each of `sample_sets` and their pool, on standardized `genotypes`.

    `covariates` and the ancestry `axes`, each (samples, any), are the fixed effects.
    """
    pool_mask = _get_pool_mask(sample_sets)
    pool_basis = compute_basis(np.hstack([covariates, axes])[pool_mask])
    decompositions = _decompose_groups(genotypes.select(pool_mask), groups, as_float32(pool_basis))
    models = [
        _fit_sample_set(traits, covariates, axes, pool_mask, pool_basis, decompositions) for traits in sample_sets
    ]
    eigenvectors = {group: decomposition.eigenvectors for group, decomposition in decompositions.items()}
    return models, SamplePool(np.flatnonzero(pool_mask), eigenvectors)
