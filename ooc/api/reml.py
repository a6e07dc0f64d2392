"""The command `reml`."""

from dataclasses import dataclass

import pandas as pd

from ooc.formats.writers.tsv import write_table
from ooc.options.commands import RemlOptions
from ooc.pipeline.heritability import check_reml_method, estimate_heritability
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.pc_adjustment import read_phenotypes
from ooc.pipeline.pedigree_cohort import add_pedigree_animals
from ooc.pipeline.record_heritability import estimate_record_heritability
from ooc.pipeline.summary import SummarizedResult, Summary

_TABLE_SUFFIX = ".reml.tsv"
_CORRELATION_SUFFIX = ".genetic_correlations.tsv"
_MAX_PRINTED_PAIRS = 28


@dataclass(frozen=True)
class RemlResult(SummarizedResult):
    """The result of `reml`. Index it by trait name to get that trait's row."""

    table: pd.DataFrame  # a row for each trait, as in the file
    correlations: pd.DataFrame | None = None  # a row for each pair of traits, if there are several

    def __getitem__(self, trait: str) -> pd.Series:
        return self.table.set_index("trait").loc[trait]

    def summary(self) -> Summary:
        printed_columns = ["trait", "n", "h2", "se", "mc_error", "method", "h2_liability", "se_liability"]
        tables: Summary = [self.table[[column for column in printed_columns if column in self.table]]]
        if self.correlations is not None and len(self.correlations) <= _MAX_PRINTED_PAIRS:
            tables.append(self.correlations.drop(columns="note"))
        return tables


@define_job(RemlOptions)
def reml(context: JobContext[RemlOptions]) -> RemlResult:
    """Estimate the fraction of each trait's variance, after the covariates and PCs, that the variants explain.

    With several traits, also estimate the genetic correlation of each pair.
    """
    genotypes = add_pedigree_animals(context.genotypes, context.options)
    phenotypes = read_phenotypes(context.options, genotypes.samples)
    prevalences = context.options.resolve_prevalences(phenotypes.is_binary)
    check_reml_method(phenotypes, context.options)
    with open_output_prefix("reml", context.options.out, [_TABLE_SUFFIX, _CORRELATION_SUFFIX]) as outputs:
        estimate = estimate_heritability if phenotypes.records is None else estimate_record_heritability
        table, correlations = estimate(genotypes, phenotypes, context.options, prevalences, with_correlations=True)
        if outputs:
            write_table(table, outputs.stage_file(_TABLE_SUFFIX))
            outputs.discard_file(_CORRELATION_SUFFIX)
            if correlations is not None:
                write_table(correlations, outputs.stage_file(_CORRELATION_SUFFIX))
    return RemlResult(table, correlations)
