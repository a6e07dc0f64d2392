"""The command `info`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ooc.engine.events import track_stage
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import CallBlock
from ooc.options.commands import InfoOptions
from ooc.pipeline.job_context import JobContext, define_job, scale_to_copies
from ooc.pipeline.summary import SummarizedResult, Summary

_MAX_LISTED_CHROMOSOMES = 40


@dataclass(frozen=True)
class InfoResult(SummarizedResult):
    """The result of `info` and `convert`."""

    genotypes: Genotypes
    facts: dict[str, Any]

    def summary(self) -> Summary:
        return [
            f"{name}: {value:,}" if isinstance(value, int) else f"{name}: {value}" for name, value in self.facts.items()
        ]


def describe_genotypes(genotypes: Genotypes) -> InfoResult:
    """Return the dimensions, encoding, size and digest of `genotypes`."""
    stripes = genotypes.stripes
    chromosomes = pd.unique(genotypes.variants["chrom"])
    chromosome_list = ", ".join(chromosomes[:_MAX_LISTED_CHROMOSOMES])
    if len(chromosomes) > _MAX_LISTED_CHROMOSOMES:
        chromosome_list += f" and {len(chromosomes) - _MAX_LISTED_CHROMOSOMES:,} more"
    facts = {
        "genotypes": genotypes.source.name,
        "samples": genotypes.n_samples,
        "variants": genotypes.n_variants,
        "chromosomes": chromosome_list,
        "encoding": "packed calls" if stripes.reader.block_type is CallBlock else "dosages",
        "size": f"{stripes.nbytes / 1e6:,.1f} MB",
        "digest": stripes.reader.key,
    }
    if genotypes.ploidy != DIPLOID:
        facts["ploidy"] = genotypes.ploidy
    return InfoResult(scale_to_copies(genotypes), facts)


def _verify_block(block: Any) -> None:
    """Do nothing: loading `block` has already checked its digests."""


@define_job(InfoOptions)
def info(context: JobContext[InfoOptions]) -> InfoResult:
    """Describe genotypes; with `verify`, read and check every chunk."""
    description = describe_genotypes(context.genotypes)
    if context.options.verify:
        with track_stage("Verifying"):
            context.genotypes.map_stripes(_verify_block)
        description.facts["verified"] = "every chunk matches its digest"
    return description
