"""What the fits on one set of samples and covariates share: LD, and the axes of ancestry and kinship.

The sampler sees one LD block at a time, so it cannot see that distant blocks all carry the same ancestry or family.
The strongest such axes T = ZW therefore become covariates, with the shrinkage of ridge regression. Their coefficients
a add Wa to the weights.
"""

import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ooc.backends.protocol import Backend
from ooc.engine.base import get_blas_controller
from ooc.engine.memory.budget import MemoryBudget
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.predictors.mixture.ld_blocks import BLOCK_LENGTH, BlockedGenotypes, LdBlocks
from ooc.stats.gibbs.block import GramBlock
from ooc.stats.gibbs.prior import VariantFeatures
from ooc.stats.regression import orthonormalize_columns

MAX_AXIS_COUNT = 16
_PROBLEM_BYTES_PER_VARIANT = 2 * BLOCK_LENGTH + 4 * MAX_AXIS_COUNT + 32
_POWER_ITERATIONS = 2
_MIN_AXIS_COHERENCE = 4.0  # an axis's variance, over its variance with the sign of every other block reversed
_MIN_AXIS_PROMINENCE = 1.5  # an axis's variance, over the largest among unrelated samples and unlinked variants
_MIN_VARIANCE_FRACTION = 1e-4  # a variant with less of its variance left by the covariates is excluded
_MIN_ROUND_COUNT = 4
_MAX_ROUND_COUNT = 16
_MIN_PARALLEL_GENOTYPES = 2e8  # in a pass. Below this, a round is too short to divide among tasks


class StructureAxes(NamedTuple):
    loadings: np.ndarray  # W: float32 (variants, axes), with orthogonal columns
    scores: np.ndarray  # ZW less its regression on the covariates: (samples, axes), with mean square 1


@dataclass(frozen=True, eq=False)
class BlockData:
    """The inputs of the tasks, which a cluster's workers keep between rounds."""

    blocks: LdBlocks
    grams: list[GramBlock]  # Z'Z of each block, with the covariates and axes regressed out
    features: VariantFeatures
    backend: Backend
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True, eq=False)
class MixtureProblem:
    data: BlockData
    design: np.ndarray  # float32 (samples, covariates + axes)
    axis_loadings: np.ndarray
    mean_squares: np.ndarray  # (variants,): of Z over the samples
    round_count: int  # a round updates every round_count-th block

    @property
    def is_divisible(self) -> bool:
        """Whether a round has enough work for several tasks."""
        return len(self.design) * len(self.mean_squares) >= _MIN_PARALLEL_GENOTYPES


def estimate_problem_bytes(variant_count: int, budget: MemoryBudget) -> int:
    """Return the bytes of a problem's arrays by variant. A cluster's processes also hold their serialized form."""
    return budget.copy_count * _PROBLEM_BYTES_PER_VARIANT * variant_count


def find_structure_axes(genotypes: BlockedGenotypes, basis: np.ndarray, seed: int) -> StructureAxes:
    """Find the leading axes of Z that are shared among blocks and orthogonal to the orthonormal covariates `basis`."""

    def remove_covariates(columns: np.ndarray) -> np.ndarray:
        columns -= basis @ (basis.T @ columns)
        return columns

    no_axes = StructureAxes(np.zeros((genotypes.n_variants, 0), np.float32), np.zeros((genotypes.n_samples, 0)))
    if len(genotypes.stripes) < 2 or genotypes.n_samples < basis.shape[1] + 2 * MAX_AXIS_COUNT:
        return no_axes
    columns = remove_covariates(np.random.default_rng([seed, *b"axes"]).normal(size=(len(basis), MAX_AXIS_COUNT)))
    for _ in range(_POWER_ITERATIONS):
        columns = orthonormalize_columns(remove_covariates(genotypes.compute_gram_product(columns)))
        if not columns.size:
            return no_axes
    loadings = orthonormalize_columns(genotypes.correlate(columns))
    signs = 1 - 2 * (np.arange(genotypes.n_variants) // genotypes.stripes.block_length % 2)
    products = remove_covariates(genotypes.combine(np.hstack([loadings, loadings * signs[:, None]])))
    scores, alternating_scores = np.hsplit(products, 2)
    variances, rotation = np.linalg.eigh(scores.T @ scores)
    is_shared = variances > _MIN_AXIS_COHERENCE * np.sum((alternating_scores @ rotation) ** 2, axis=0)
    noise_variance = (genotypes.n_samples**0.5 + genotypes.n_variants**0.5) ** 2  # the Marchenko-Pastur edge
    is_shared &= variances > _MIN_AXIS_PROMINENCE * noise_variance
    rotation = rotation[:, is_shared] * np.sqrt(genotypes.n_samples / variances[is_shared])
    return StructureAxes(as_float32(loadings @ rotation), scores @ rotation)


def _describe_block(item: tuple[int, np.ndarray], blocks: LdBlocks, backend: Backend) -> tuple[GramBlock, np.ndarray]:
    """Return Z'Z - BB' and each variant's mean square, for `item`: the index in `blocks`, and B (variants, k)."""
    block_index, projections = item
    gram = backend.compute_stripe_gram(block_index, blocks)
    squares = gram.diagonal().copy()
    gram -= projections @ projections.T
    np.fill_diagonal(gram, gram.diagonal() * (gram.diagonal() > _MIN_VARIANCE_FRACTION * squares))
    return GramBlock.from_matrix(gram), squares / blocks.n_samples


def build_problem(
    genotypes: Genotypes, covariates: np.ndarray, annotations: np.ndarray | None, seed: int, *, use_axes: bool
) -> MixtureProblem:
    """Compute what fits on `genotypes` and `covariates` (samples, k) share, in up to six passes.

    No phenotype is read. `annotations` is (variants, columns).
    """
    blocked = BlockedGenotypes.from_genotypes(genotypes)
    with genotypes.use_engine() as engine, get_blas_controller().limit(limits=1):
        basis = orthonormalize_columns(covariates)
        axes = StructureAxes(np.zeros((genotypes.n_variants, 0), np.float32), basis[:, :0])
        if use_axes:
            axes = find_structure_axes(blocked, basis, seed)
        # Each axis is regressed out as far as ridge regression would fit it at a heritability of 0.5.
        penalties = genotypes.n_variants * np.sum(axes.loadings**2, axis=0, dtype=float)
        basis = np.hstack([basis, axes.scores / np.sqrt(genotypes.n_samples + penalties)])
        projections = as_float32(blocked.correlate(basis))
        items = list(enumerate(np.split(projections, blocked.stripes.offsets[1:-1])))
        grams, mean_squares = zip(
            *engine.map(_describe_block, items, blocked.stripes, engine.backend, size=blocked.pass_size), strict=True
        )
    heterozygosity = np.divide(1, genotypes.scale**2, out=np.zeros(genotypes.n_variants), where=genotypes.scale > 0)
    features = VariantFeatures.from_values(heterozygosity, annotations)
    has_more_axes = not use_axes or axes.scores.shape[1] >= MAX_AXIS_COUNT - 2
    is_small = genotypes.n_samples * genotypes.n_variants < _MIN_PARALLEL_GENOTYPES
    return MixtureProblem(
        BlockData(blocked.stripes, list(grams), features, engine.backend),
        as_float32(np.hstack([covariates, axes.scores])),
        axes.loadings,
        np.concatenate(mean_squares),
        round_count=min(len(grams), _MAX_ROUND_COUNT if has_more_axes or is_small else _MIN_ROUND_COUNT),
    )
