"""The command `convert`."""

import os

from ooc.api.info import InfoResult, describe_genotypes
from ooc.errors import InputError
from ooc.genotypes.store.conversion import check_destination, save_genotypes
from ooc.options.commands import ConvertOptions
from ooc.pipeline.job_context import JobContext, define_job
from ooc.stats.qc.filters import apply_qc_filters, has_explicit_filters

_MAX_CACHED_BYTES = 1 << 30  # larger files are decoded twice, so that the variants that fail are never written


@define_job(ConvertOptions)
def convert(context: JobContext[ConvertOptions]) -> InfoResult:
    """Write a genotype store to `out`. Only the filters that are requested apply."""
    options = context.options
    if options.out is None:
        raise InputError("Give the store's name with --out.")
    store_location = os.fspath(options.out)
    check_destination(store_location)
    genotypes = context.genotypes
    if has_explicit_filters(options) and genotypes.stream().stripes.nbytes > _MAX_CACHED_BYTES:
        genotypes = genotypes.stream()
    genotypes = apply_qc_filters(genotypes, options, standard=False)
    return describe_genotypes(save_genotypes(genotypes, store_location))
