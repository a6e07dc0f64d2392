"""The command `pca`."""

from dataclasses import dataclass

import pandas as pd

from ooc.formats.writers.plink_results import write_eigenvec
from ooc.formats.writers.tsv import prepend_sample_ids, write_table
from ooc.genotypes.opening import GenotypeSource
from ooc.genotypes.view import Genotypes
from ooc.models.pc_projection import LOADINGS_SUFFIX, SHRINKAGE_SUFFIX, PcLoadings
from ooc.options import commands
from ooc.pipeline.job_context import JobContext, define_job, open
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.population_structure import PopulationStructure, build_panel_structure, open_panel
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.stats.qc.filters import apply_qc_filters


@dataclass(frozen=True)
class PcaResult(SummarizedResult):
    """The result of `pca`.

    A PC is the sum over variants of loading * (ALT copies - 2p) / sqrt(2p(1 - p)), with p = alt_freq.
    """

    scores: pd.DataFrame  # FID, IID, PC1, ...
    eigenvalues: pd.Series
    loadings: pd.DataFrame  # chrom, pos, id, ref, alt, alt_freq, PC1, ...
    shrinkage: pd.Series  # the factor by which new samples' PCs shrink toward 0; `project` corrects for it
    panel_scores: pd.DataFrame | None = None  # of the panel's own samples

    def summary(self) -> Summary:
        return [pd.concat([self.eigenvalues, self.shrinkage], axis=1).reset_index()]

    def to_pc_loadings(self) -> PcLoadings:
        """Return the loadings on which new samples are projected."""
        return PcLoadings("the PCA", self.loadings, self.shrinkage.to_numpy())

    def project(self, genotypes: GenotypeSource) -> pd.DataFrame:
        """Return FID, IID, PC1, ... for the samples of `genotypes`, which must not have been in this PCA."""
        genotypes = open(genotypes)
        pcs = self.to_pc_loadings().match_genotypes(genotypes).compute_pcs()
        return prepend_sample_ids(genotypes.samples, pd.DataFrame(pcs, columns=list(self.shrinkage.index)))


@define_job(commands.PcaOptions)
def pca(context: JobContext[commands.PcaOptions]) -> PcaResult:
    """Compute principal components of the filtered and pruned genotypes, or project them on those of `panel`."""
    options = context.options
    panel = open_panel(options)
    suffixes = [".eigenvec", ".eigenval", LOADINGS_SUFFIX, SHRINKAGE_SUFFIX]
    if isinstance(panel, Genotypes):
        suffixes.append(".panel.eigenvec")
    with open_output_prefix("pca", options.out, suffixes) as outputs:
        # The standard filters use cohort statistics, so a projection would depend on the other samples.
        genotypes = apply_qc_filters(context.genotypes, options, standard=panel is None)
        panel_structure = None
        if isinstance(panel, Genotypes):
            panel_structure = build_panel_structure(panel, genotypes, options)
            panel = panel_structure.pc_loadings
        structure = PopulationStructure(genotypes, options, options.pcs, options.seed, panel)
        scores = structure.scores
        pc_loadings = structure.pc_loadings
        eigenvalues = pc_loadings.eigenvalues if panel else structure.decomposition.eigenvalues
        pc_index = pd.Index(structure.pc_names, name="PC")
        result = PcaResult(
            prepend_sample_ids(genotypes.samples, scores),
            pd.Series(eigenvalues, pc_index, name="eigenvalue"),
            pc_loadings.loadings,
            pd.Series(pc_loadings.shrinkage, pc_index, name="shrinkage"),
            prepend_sample_ids(panel_structure.genotypes.samples, panel_structure.scores) if panel_structure else None,
        )
        if outputs:
            write_eigenvec(genotypes.samples, scores, outputs.stage_file(".eigenvec"))
            write_table(result.eigenvalues.to_frame(), outputs.stage_file(".eigenval"), header=False)
            write_table(result.loadings, outputs.stage_file(LOADINGS_SUFFIX))
            write_table(result.shrinkage.reset_index(), outputs.stage_file(SHRINKAGE_SUFFIX))
            if panel_structure:
                write_eigenvec(
                    panel_structure.genotypes.samples, panel_structure.scores, outputs.stage_file(".panel.eigenvec")
                )
    return result
