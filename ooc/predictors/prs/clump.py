"""Polygenic scores by clumping and thresholding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy import special

from ooc.formats.weights.gwas import read_gwas
from ooc.genotypes.opening import open_genotypes
from ooc.genotypes.source import BlockSource
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.variants.matching import MIN_SHARED_VARIANT_FRACTION, match_variants
from ooc.genotypes.view import Genotypes
from ooc.kernels.products.linkage import select_index_variants
from ooc.options.declare import option_group
from ooc.options.groups import LdWindowOptions
from ooc.options.sumstats import GwasSource, SumstatsOptions
from ooc.predictors.costs import PredictorCost
from ooc.predictors.marginal import TrainingEffects
from ooc.predictors.protocol import FitBatch, Predictor, TuningStep
from ooc.predictors.prs.thresholding import Prs
from ooc.predictors.sumstats.alignment import AlignedGwas, align_gwas
from ooc.predictors.variant_weights import VariantWeights
from ooc.stats.ld.pruning import build_ld_graph


def _sort_by_significance(abs_t: np.ndarray, min_abs_t: float) -> np.ndarray:
    """Return the indices where the float32 `abs_t` is at least `min_abs_t`, by descending `abs_t`.

    Non-negative floats sort as their bit patterns do. The index in the low bits breaks ties by file order.
    """
    indices = np.flatnonzero(abs_t >= min_abs_t)
    keys = (~abs_t[indices].view(np.uint32)).astype(np.uint64) << np.uint64(32) | indices.astype(np.uint64)
    return np.sort(keys).astype(np.uint32)


@option_group
class Clump(SumstatsOptions, LdWindowOptions, Prs):
    """Like `Prs`, but each fit keeps the most significant variant of an LD clump, where pruning keeps the commonest.

    With `sumstats`, the model catalog replaces it by a `GwasClump` for each GWAS.
    """

    description: ClassVar[str] = "Marginal effects of the strongest variant in each LD clump, under a p-value threshold"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=3, product_count=8, step_count=11)

    def select_candidates(self, batch: FitBatch) -> np.ndarray:
        return np.arange(batch.genotypes.n_variants)

    def exclude_candidates(self, batch: FitBatch, marginals: TrainingEffects) -> None:
        """Set beta to 0 except for index variants. Traits that are observed in the same samples share an LD graph."""
        min_abs_t = marginals.compute_critical_values(max(self.thresholds)).astype(np.float32)
        fits_by_samples = defaultdict(list)
        for fit_index, fit in enumerate(batch.fits):
            fits_by_samples[np.packbits(fit.trait.is_observed).tobytes()].append(fit_index)
        for fit_indices in fits_by_samples.values():
            is_observed = batch.fits[fit_indices[0]].trait.is_observed
            ld_graph = build_ld_graph(
                batch.genotypes if is_observed.all() else batch.genotypes.select(is_observed), self
            )
            for fit_index in fit_indices:
                marginals.beta[:, fit_index] *= select_index_variants(
                    _sort_by_significance(marginals.abs_t[:, fit_index], min_abs_t[fit_index]), *ld_graph
                )


@dataclass(frozen=True, eq=False)
class GwasClump(Predictor):
    """Clumping and thresholding of an external GWAS. Training rows choose only the threshold and the scale."""

    description: ClassVar[str] = "An external GWAS's strongest variant in each LD clump, under a p-value threshold"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=2, product_count=1, step_count=11)
    is_external: ClassVar[bool] = True

    options: Clump
    source: GwasSource
    _aligned_gwas: dict[BlockSource, AlignedGwas] = field(default_factory=dict)

    def get_aligned_gwas(self, cohort: Genotypes) -> AlignedGwas:
        """Return the GWAS on the variants of `cohort.source`. The file is read on the first call."""
        if cohort.source not in self._aligned_gwas:
            self._aligned_gwas[cohort.source] = align_gwas(
                read_gwas(self.source), VariantIndex(cohort.source.variants), match_by=self.source.layout.match_by
            )
        return self._aligned_gwas[cohort.source]

    def check_inputs(self, genotypes: Genotypes) -> None:
        self.get_aligned_gwas(genotypes)
        self._select_ld_genotypes(genotypes)

    def _select_ld_genotypes(self, cohort: Genotypes) -> tuple[Genotypes, np.ndarray]:
        """Return the genotypes that give the LD of `cohort`'s variants, and each LD variant's index in `cohort`."""
        reference = self.source.ld_reference
        if reference is None:
            return cohort, np.arange(cohort.n_variants)
        if not isinstance(reference, Genotypes):
            reference = open_genotypes(reference)
        match = match_variants(
            cohort.variants.rename(columns={"alt": "effect", "ref": "other"}),
            reference.variants,
            name=f"{cohort.source.name}, in the LD reference {reference.source.name}",
            min_matched=MIN_SHARED_VARIANT_FRACTION * min(1, reference.n_variants / cohort.n_variants),
            match_by=self.source.layout.match_by,
            expects_unmatched=True,
        )
        reference_indices, first_rows = np.unique(match.variant_indices[match.is_matched], return_index=True)
        return reference.select(variants=reference_indices), np.flatnonzero(match.is_matched)[first_rows]

    def _find_index_variants(self, cohort: Genotypes, abs_z: np.ndarray, min_abs_z: float) -> np.ndarray:
        """Return the indices of the variants of `cohort` that lead a clump and have `abs_z` >= `min_abs_z`."""
        candidates = np.flatnonzero(abs_z >= min_abs_z)
        if not len(candidates):
            return candidates
        ld_genotypes, indices = self._select_ld_genotypes(cohort.select(variants=candidates))
        candidates = candidates[indices]
        order = _sort_by_significance(abs_z[candidates].astype(np.float32), 0)
        return candidates[select_index_variants(order, *build_ld_graph(ld_genotypes, self.options))]

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        genotypes = batch.genotypes
        gwas = self.get_aligned_gwas(genotypes)
        z, standard_errors, sample_sizes = (
            values[genotypes.variant_indices] for values in (gwas.z, gwas.standard_errors, gwas.sample_sizes)
        )
        thresholds = sorted(self.options.thresholds)
        critical_values = -special.ndtri(np.array(thresholds) / 2)
        indices = self._find_index_variants(genotypes, np.abs(z), critical_values[-1])
        # Per unit of Z. A file of z-scores alone gives the effects on a trait of variance 1.
        effects = z * standard_errors / genotypes.scale if np.isfinite(standard_errors).any() else z / sample_sizes**0.5
        weights = np.zeros((genotypes.n_variants, len(thresholds)), np.float32)
        weights[indices] = np.nan_to_num(effects[indices, None]) * (np.abs(z[indices, None]) >= critical_values)
        for threshold, column, values in zip(thresholds, weights.T, genotypes.combine(weights).T, strict=True):
            scores = {fit: fit.summarize_score(values, int(np.count_nonzero(column))) for fit in batch.fits}
            get_weights = dict.fromkeys(batch.fits, VariantWeights(column.astype(float))).__getitem__
            yield TuningStep({"threshold": threshold}, scores, get_weights)
