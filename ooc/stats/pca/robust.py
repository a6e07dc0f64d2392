"""PCs fitted without outlying samples and long-range LD regions, on which all samples are then projected."""

from dataclasses import dataclass

import numpy as np

from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.run_record import add_counts, get_logger
from ooc.stats.pca.krylov import PcaDecomposition, build_components, compute_components, select_centered_samples
from ooc.stats.pca.outliers import find_long_range_ld, find_outlier_samples
from ooc.stats.pca.shrinkage import estimate_shrinkage_factors

logger = get_logger(__name__)

_MAX_REFITS = 6
_MAX_REGION_FRACTION = 0.3  # of the variants. Beyond it, long-range LD is the norm, as in a biparental cross


@dataclass(frozen=True)
class _SubsetPca:
    """A plain PCA of the samples and variants in two masks."""

    sample_mask: np.ndarray
    variant_mask: np.ndarray
    genotypes: Genotypes  # that selection, centered
    components: PcaDecomposition


@dataclass(frozen=True)
class RobustPca:
    """`components` has scores for all samples, equal to Z loadings over the variants in `variant_mask`."""

    components: PcaDecomposition
    _fit: _SubsetPca

    @property
    def variant_mask(self) -> np.ndarray:
        return self._fit.variant_mask

    def estimate_shrinkage(self) -> np.ndarray:
        """Estimate each PC's shrinkage factor from the samples that determined the loadings."""
        factors = estimate_shrinkage_factors(self._fit.components.eigenvalues, self._fit.components.noise)
        if self.components is self._fit.components:
            return factors
        # The final PCs are a rotation of the fitted ones.
        squared_cosines = (_normalize_loadings(self._fit.components).T @ _normalize_loadings(self.components)) ** 2
        return 1 - (1 - factors) @ squared_cosines


def _normalize_loadings(components: PcaDecomposition) -> np.ndarray:
    return components.loadings / np.linalg.norm(components.loadings, axis=0)


def _fit_subset(
    genotypes: Genotypes, sample_mask: np.ndarray, variant_mask: np.ndarray, pc_count: int, seed: int
) -> _SubsetPca:
    subset = genotypes if variant_mask.all() else genotypes.select(variants=variant_mask)
    if not sample_mask.all():
        subset = select_centered_samples(subset, sample_mask)
    return _SubsetPca(sample_mask, variant_mask, subset, compute_components(subset, pc_count, seed))


def _refit_without_outliers(genotypes: Genotypes, fit: _SubsetPca, seed: int) -> _SubsetPca:
    """Repeat `fit` until no outlier is found, for at most `_MAX_REFITS` rounds and while the rank suffices."""
    pc_count = fit.components.count
    is_ld_pervasive = False
    for _ in range(_MAX_REFITS):
        sample_mask = fit.sample_mask.copy()
        sample_mask[fit.sample_mask] = ~find_outlier_samples(fit.genotypes, fit.components, seed)
        variant_mask = fit.variant_mask.copy()
        if not is_ld_pervasive:
            variant_mask[fit.variant_mask] = ~find_long_range_ld(fit.genotypes.variants, fit.components)
        if 1 - variant_mask.mean() > _MAX_REGION_FRACTION:
            is_ld_pervasive = True
            variant_mask[:] = True
        if np.array_equal(sample_mask, fit.sample_mask) and np.array_equal(variant_mask, fit.variant_mask):
            break
        refit = _fit_subset(genotypes, sample_mask, variant_mask, pc_count, seed)
        if refit.components.count < pc_count:
            break
        fit = refit
    return fit


def _log_exclusions(genotypes: Genotypes, fit: _SubsetPca) -> None:
    if sample_count := int((~fit.sample_mask).sum()):
        logger.info(
            f"PCA: {sample_count:,} duplicates, close relatives or outliers had PCs of their own, "
            "so they are left out of the fit and projected"
        )
        add_counts({"pca_projected_samples": sample_count})
    if variant_count := int((~fit.variant_mask).sum()):
        chromosomes = ", ".join(map(str, genotypes.variants["chrom"][~fit.variant_mask].unique()))
        logger.info(f"PCA: {variant_count:,} variants in long-range LD are left out (chromosomes: {chromosomes})")
        add_counts({"pca_long_range_ld_variants": variant_count})


def compute_robust_pca(genotypes: Genotypes, pc_count: int, seed: int) -> RobustPca:
    """Compute `pc_count` PCs of standardized `genotypes`. If no outlier is found, they are the plain PCs."""
    rank = min(genotypes.n_samples - 1, genotypes.n_variants)
    if pc_count <= rank:
        fit = _fit_subset(
            genotypes, np.ones(genotypes.n_samples, bool), np.ones(genotypes.n_variants, bool), pc_count, seed
        )
        rank = fit.components.count
    if pc_count > rank:
        raise InputError(
            f"{pc_count} PCs were requested, but {genotypes.n_samples:,} samples at {genotypes.n_variants:,} variants "
            f"have only {rank}. Lower --pcs."
        )
    fit = _refit_without_outliers(genotypes, fit, seed)
    _log_exclusions(genotypes, fit)
    if fit.sample_mask.all():
        return RobustPca(fit.components, fit)
    # Rotating within the fitted span makes the scores of all samples orthonormal, as those of a plain PCA are.
    selected = genotypes.select(variants=fit.variant_mask)
    directions = _normalize_loadings(fit.components)
    components = build_components(selected, directions, pc_count, fit.components.pass_count, fit.components.noise)
    return RobustPca(components, fit)
