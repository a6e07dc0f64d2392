"""The command `prune`."""

from dataclasses import dataclass

import pandas as pd

from ooc.formats.samples.id_lists import get_unique_variant_ids
from ooc.formats.writers.tsv import write_table
from ooc.options import commands
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.stats.ld import pruning
from ooc.stats.qc.filters import apply_qc_filters


@dataclass(frozen=True)
class PruneResult(SummarizedResult):
    """The result of `prune`."""

    variants: pd.DataFrame  # the retained variants

    def summary(self) -> Summary:
        return [f"{len(self.variants):,} variants kept"]


@define_job(commands.PruneOptions)
def prune(context: JobContext[commands.PruneOptions]) -> PruneResult:
    """Select variants that pass the filters, such that no pair within the window exceeds `r2`."""
    with open_output_prefix("prune", context.options.out, [".prune.in"]) as outputs:
        genotypes = apply_qc_filters(context.genotypes, context.options)
        pruned_genotypes = genotypes.select(variants=pruning.prune_variants(genotypes, context.options))
        if outputs:
            variant_ids = get_unique_variant_ids(pruned_genotypes.source.variants).iloc[
                pruned_genotypes.variant_indices
            ]
            write_table(variant_ids.to_frame(), outputs.stage_file(".prune.in"), header=False)
    return PruneResult(pruned_genotypes.variants)
