"""A cohort's pruned variants and PCs, computed from the cohort or projected from a reference panel."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.variants.matching import MIN_SHARED_VARIANT_FRACTION, match_variants
from ooc.genotypes.view import Genotypes
from ooc.models.pc_projection import LOADINGS_SUFFIX, LinearPcs, PcLoadings, PcProjection
from ooc.options import commands
from ooc.options.groups import FilterOptions, PruningOptions
from ooc.pipeline.job_context import get_cache_directory, open_source
from ooc.pipeline.read_hints import build_read_hints
from ooc.run_record import get_logger
from ooc.stats.ld import pruning as ld
from ooc.stats.pca.krylov import PcaDecomposition
from ooc.stats.qc.filters import apply_qc_filters

if TYPE_CHECKING:
    from ooc.stats.pca.robust import RobustPca

logger = get_logger(__name__)


@dataclass(frozen=True)
class PopulationStructure:
    """The pruned variants and the PCs of filtered genotypes, each computed on first access.

    With `panel_loadings`, the PCs are projections on that panel's.
    """

    genotypes: Genotypes
    pruning_options: PruningOptions
    pc_count: int
    seed: int
    panel_loadings: PcLoadings | None = None

    @functools.cached_property
    def pruned_indices(self) -> np.ndarray:
        """The indices of the variants that LD pruning retains; all of them if pruning is off."""
        if not self.pruning_options.prune:
            return np.arange(self.genotypes.n_variants)
        return ld.prune_variants(self.genotypes, self.pruning_options)

    @functools.cached_property
    def _pca(self) -> RobustPca:
        from ooc.stats.pca.robust import compute_robust_pca  # imports scipy.sparse, which jobs without PCs do not need

        return compute_robust_pca(self.genotypes.select(variants=self.pruned_indices), self.pc_count, self.seed)

    @property
    def pc_variant_indices(self) -> np.ndarray:
        """The variants that have loadings: the pruned ones outside long-range LD regions."""
        return self.pruned_indices[self._pca.variant_mask]

    @property
    def decomposition(self) -> PcaDecomposition:
        """The PCA of `genotypes`, ignoring any panel. Its loadings are for `pc_variant_indices`."""
        return self._pca.components

    @functools.cached_property
    def pc_loadings(self) -> PcLoadings:
        """The loadings that project other samples on these PCs."""
        if self.panel_loadings:
            return self.panel_loadings
        genotypes = self.genotypes.select(variants=self.pc_variant_indices)
        loadings = genotypes.variants[["chrom", "pos", "id", "ref", "alt"]].assign(alt_freq=genotypes.center / 2)
        loadings = loadings.join(pd.DataFrame(self.decomposition.loadings, columns=self.pc_names))
        return PcLoadings(self.genotypes.source.name, loadings, self._pca.estimate_shrinkage())

    @functools.cached_property
    def projection(self) -> PcProjection:
        return self.pc_loadings.match_genotypes(self.genotypes)

    @property
    def pc_names(self) -> list[str]:
        return [f"PC{index + 1}" for index in range(self.pc_count)]

    @functools.cached_property
    def scores(self) -> pd.DataFrame:
        """The PCs of the cohort: (samples, `pc_count`)."""
        return pd.DataFrame(
            self.projection.compute_pcs() if self.panel_loadings else self.decomposition.scores, columns=self.pc_names
        )

    @property
    def linear_pcs(self) -> LinearPcs:
        """The PCs of new samples, as weights on these variants."""
        if self.panel_loadings:
            return self.projection.to_linear_pcs()
        weights_per_alt = (
            self.decomposition.loadings
            * self.genotypes.scale[self.pc_variant_indices, None]
            / self.pc_loadings.shrinkage
        )
        return LinearPcs(self.pc_variant_indices, weights_per_alt, np.zeros(self.pc_count))


def open_panel(options: commands.PcaOptions | commands.TraitAnalysisOptions) -> PcLoadings | Genotypes | None:
    """Open --panel as saved loadings or as genotypes, without a pass. Return None if it is not set."""
    source = options.panel
    pc_count = options.pcs
    if source is None:
        return None
    if not isinstance(pc_count, int) or not pc_count:
        raise InputError("--panel needs the number of its PCs to use, such as --pcs 5.")
    if isinstance(source, tuple) and len(source) == 1 and LOADINGS_SUFFIX in Path(source[0]).name:
        return PcLoadings.from_file(source[0], pc_count)
    return open_source(source, get_cache_directory(options), build_read_hints(options))


def build_panel_structure(
    panel: Genotypes, cohort: Genotypes, options: commands.PcaOptions | commands.TraitAnalysisOptions
) -> PopulationStructure:
    """Return the structure of `panel`, after the standard filters, on the variants that `cohort` also has."""
    assert isinstance(options.pcs, int)
    query_variants = panel.variants.rename(columns={"alt": "effect", "ref": "other"})
    match = match_variants(query_variants, cohort.variants, name=panel.source.name, min_matched=0)
    if match.is_matched.sum() < MIN_SHARED_VARIANT_FRACTION * min(panel.n_variants, cohort.n_variants):
        raise InputError(
            f"{panel.source.name} has only {match.is_matched.sum():,} variants in common with {cohort.source.name}."
            f"{match.describe_unmatched()} Check that both are on one build."
        )
    cohort_ids = pd.MultiIndex.from_frame(cohort.samples[["FID", "IID"]])
    panel_ids = pd.MultiIndex.from_frame(panel.samples[["FID", "IID"]])
    if overlap_count := int(cohort_ids.isin(panel_ids).sum()):
        logger.warning(
            f"{overlap_count:,} samples have IDs that the panel has too. "
            "If they are in it, their PCs are too far from 0"
        )
    logger.info(f"Finding the PCs of {panel.source.name}")
    filter_options = FilterOptions(qc=options.qc, autosomes=options.autosomes)
    return PopulationStructure(
        apply_qc_filters(panel.select(variants=match.is_matched), filter_options), options, options.pcs, options.seed
    )
