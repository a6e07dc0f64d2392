"""Filter the input genotypes, and align traits, covariates and PCs with the samples that pass."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.genotypes.view import Genotypes
from ooc.options.commands import TraitAnalysisOptions
from ooc.phenotypes.design import PCS_TERM
from ooc.phenotypes.reading import PhenotypeData
from ooc.pipeline.population_structure import PopulationStructure, build_panel_structure, open_panel
from ooc.stats.qc.filters import apply_qc_filters


@dataclass(frozen=True)
class FilteredCohort:
    """Filtered genotypes, with phenotypes and population structure for the same samples."""

    genotypes: Genotypes
    sample_indices: np.ndarray  # the index of each sample in the unfiltered genotypes
    phenotypes: PhenotypeData
    structure: PopulationStructure


def find_sample_indices(subset: Genotypes, superset: Genotypes) -> np.ndarray:
    """Return the index in `superset` of each sample of `subset`. Both must be views of one source."""
    return pd.Index(superset.sample_indices).get_indexer(subset.sample_indices)


def prepare_cohort(
    genotypes: Genotypes, phenotypes: PhenotypeData, options: TraitAnalysisOptions, *, standard_filters: bool = True
) -> FilteredCohort:
    """Filter `genotypes`, select the same rows of `phenotypes`, and add the PCs to its terms.

    Without `standard_filters`, nothing is filtered, and `options` must not request PCs computed from this cohort.
    """
    panel = open_panel(options)
    pc_count = options.pcs if isinstance(options.pcs, int) else 0
    filtered_genotypes = apply_qc_filters(genotypes, options) if standard_filters else genotypes
    sample_indices = find_sample_indices(filtered_genotypes, genotypes)
    phenotypes = phenotypes.select_rows(sample_indices)
    if isinstance(panel, Genotypes):
        panel = build_panel_structure(panel, filtered_genotypes, options).pc_loadings
    structure = PopulationStructure(filtered_genotypes, options, pc_count, options.seed, panel)
    if pc_count:
        phenotypes = phenotypes.add_term(PCS_TERM, structure.scores)
    return FilteredCohort(filtered_genotypes, sample_indices, phenotypes, structure)
