"""The command `qc`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.formats.chromosomes import UNKNOWN_SEX
from ooc.formats.writers.tsv import prepend_sample_ids, write_table
from ooc.genotypes.view import Genotypes
from ooc.options import commands
from ooc.pipeline.job_context import JobContext, define_job, scale_to_copies
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.stats.qc.filters import run_quality_control

_MAX_LISTED_SAMPLES = 5


@dataclass(frozen=True)
class QcResult(SummarizedResult):
    """The result of `qc`. The column `failed` names the first filter that a row failed, and is "." otherwise."""

    variants: pd.DataFrame
    samples: pd.DataFrame
    passed: Genotypes

    def summary(self) -> Summary:
        tables = [("variants", self.variants), ("samples", self.samples)]
        lines: Summary = [f"{(table['failed'] == '.').sum():,} of {len(table):,} {name} pass" for name, table in tables]
        if self.samples["inbreeding_f"].notna().any():
            lines.append(self._describe_flag("het_outlier", "Heterozygosity outliers"))
        if ((self.samples["inferred_sex"] != UNKNOWN_SEX) & (self.samples["sex"] != UNKNOWN_SEX)).any():
            lines.append(self._describe_flag("sex_mismatch", "Samples whose genotypes contradict their recorded sex"))
        return lines

    def _describe_flag(self, column: str, label: str) -> str:
        """Count the samples flagged in `column`, and name the first few."""
        sample_ids = self.samples["IID"][self.samples[column] == 1].tolist()
        if not sample_ids:
            return f"{label}: 0"
        examples = ", ".join(sample_ids[:_MAX_LISTED_SAMPLES])
        if len(sample_ids) > _MAX_LISTED_SAMPLES:
            examples += ", ..."
        return f"{label}: {len(sample_ids):,} ({examples}); flagged in {column}, not removed"


@define_job(commands.QcOptions)
def qc(context: JobContext[commands.QcOptions]) -> QcResult:
    """Compute statistics of every variant and sample. Variant statistics use only the samples that pass."""
    with open_output_prefix("qc", context.options.out, [".variants.tsv", ".samples.tsv"]) as outputs:
        statistics = run_quality_control(context.genotypes.stream(), context.options, describe=True)
        variants, samples = (
            table.assign(failed=table["failed"].cat.rename_categories({"": "."}))
            for table in (statistics.variants, statistics.samples)
        )
        samples = prepend_sample_ids(samples, samples.drop(columns=["FID", "IID"]))
        if outputs:
            write_table(variants, outputs.stage_file(".variants.tsv"))
            write_table(samples, outputs.stage_file(".samples.tsv"))
    variant_count = statistics.passed.n_variants
    unscaled_genotypes = statistics.passed.stream(False).with_scaling(np.zeros(variant_count), np.ones(variant_count))
    return QcResult(variants, samples, scale_to_copies(unscaled_genotypes))
