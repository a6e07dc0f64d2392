"""The setup shared by all commands on genotypes: parsed options, an engine, a run record and selected genotypes."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Concatenate

import numpy as np
import pandas as pd

from ooc.engine.memory.budget import Workload
from ooc.engine.session import CACHE_DIRECTORY_NAME, get_job_binding, open_session
from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.genotypes.read_hints import ReadHints
from ooc.genotypes.opening import GenotypeSource, open_genotypes, open_with_temporary_store
from ooc.genotypes.store.reading import StoreLayout
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import CallBlock
from ooc.options.declare import add_option_inputs, parse_options
from ooc.options.groups import FileName, JobOptions, SelectionOptions
from ooc.pipeline.public_api import make_public, translate_errors
from ooc.pipeline.read_hints import build_read_hints
from ooc.pipeline.run_files import digest_input_files
from ooc.pipeline.sample_values import label_sample_values
from ooc.run_record import RunRecord, add_input_paths, record_run
from ooc.stats.qc.filters import apply_selection

type Labels = Sequence[str] | np.ndarray | pd.Index | pd.Series | pd.DataFrame


@dataclass(frozen=True)
class JobContext[Options: JobOptions]:
    """The inputs of a command's implementation."""

    genotypes: Genotypes  # after --keep, --remove, --extract and --exclude; not yet converted or filtered
    options: Options
    record: RunRecord
    keywords: Mapping[str, Any] = field(default_factory=dict)  # the caller's arguments, before parsing


@translate_errors(JobOptions)
def open(
    source: GenotypeSource,
    *,
    cache: FileName | None = None,
    samples: Labels | None = None,
    variants: Labels | None = None,
    ploidy: int | None = None,
) -> Genotypes:
    """Open genotypes. Files are converted at the first pass, and the conversion is reused while they are unchanged.

    Parameters
    ----------
    source
        A store, genotype files, or ALT allele counts of shape (variants, samples) as a NumPy array, a Dask array or a
        DataFrame. A DataFrame's index has the variant IDs and its columns the sample IDs. NaN is a missing call, and
        so is a negative value unless the array is coded -1/0/1.
    cache
        The directory for converted genotypes.
    samples
        For an array: the sample IDs, or a DataFrame with IID and optionally FID and sex.
    variants
        For an array: the variant IDs, or a DataFrame with any of chrom, pos, id, ref and alt.
    ploidy
        For an array or a matrix of polyploid dosages: the maximum number of copies.
    """
    hints = build_read_hints(parse_options(JobOptions, {"ploidy": ploidy}))
    return scale_to_copies(open_source(source, cache, hints, samples, variants))


def scale_to_copies(genotypes: Genotypes) -> Genotypes:
    """Return `genotypes` for users, to whom an unscaled view gives copies of ALT. Diploids need no change."""
    if genotypes.ploidy == DIPLOID:
        return genotypes
    return genotypes.with_scaling(np.zeros(genotypes.n_variants), np.full(genotypes.n_variants, genotypes.ploidy / 2))


def open_source(
    source: GenotypeSource,
    cache: FileName | None,
    hints: ReadHints,
    samples: Labels | None = None,
    variants: Labels | None = None,
) -> Genotypes:
    """Act as `open` for a job, in which unscaled genotypes range from 0 to 2 at any ploidy."""
    if isinstance(source, Genotypes):
        add_input_paths(source.source.paths)
        if hints.ploidy not in (None, source.ploidy):
            raise InputError(f"The genotypes were opened with ploidy {source.ploidy}, not --ploidy {hints.ploidy}.")
        source = source.stream(False)  # the job decides: most need one block type, which a stream may not have
        if source.ploidy == DIPLOID:
            return source
        return source.with_scaling(np.zeros(source.n_variants), np.ones(source.n_variants))
    if getattr(source, "ndim", 1) != 1:
        from ooc.formats.genotypes.arrays import open_array

        return open_with_temporary_store(open_array(source, samples, variants, hints), "the array", cache)
    paths = [source] if isinstance(source, str | os.PathLike) else source
    return open_genotypes([os.fspath(path) for path in paths], cache, hints)


def get_cache_directory(options: JobOptions) -> FileName:
    """Return --cache. The default is next to a local --out, or else in the working directory."""
    parent_directory = Path()
    if options.out is not None and "://" not in str(options.out):
        parent_directory = Path(options.out).expanduser().parent
    return options.cache or parent_directory / CACHE_DIRECTORY_NAME


@contextmanager
def open_job_session(options: JobOptions) -> Iterator[RunRecord]:
    """Start the engine and the run record for `options`, and yield the record."""
    if "://" in str(options.cache):
        raise InputError("--cache must be on a disk. To keep genotypes at a URL, write them there with `ooc convert`.")
    with (
        record_run(RunRecord(options.command_name)) as record,
        open_session(options, get_cache_directory(options)),
    ):
        add_option_inputs(options)
        digest_input_files(record, options)
        yield record


def plan_memory(genotypes: Genotypes, options: JobOptions, reserved_bytes: int = 0, work_bytes: int = 0) -> None:
    """Size the engine's memory budget for `genotypes`, or raise InputError with the amount required. Makes no pass."""
    sample_count = len(genotypes.source.samples)
    variant_count = len(genotypes.source.variants)
    # A stripe of dosages has about as many bytes as a stripe of calls.
    stripe_bytes = StoreLayout.from_shape(CallBlock, variant_count, sample_count).stripe_bytes
    with genotypes.use_engine() as engine:
        column_count = engine.backend.column_width if options.computes_products else 0
        reserved_bytes += engine.backend.host_bytes
        workload = Workload(
            sample_count, variant_count, stripe_bytes, column_count * genotypes.n_samples, reserved_bytes, work_bytes
        )
        engine.plan_memory(workload)


@contextmanager
def open_job_context[Options: JobOptions](
    source: GenotypeSource,
    options: Options,
    *,
    reserved_bytes: int = 0,
    work_bytes: int = 0,
    trait_names: tuple[str, ...] = (),
    hints: ReadHints | None = None,
) -> Iterator[JobContext[Options]]:
    """Start a session, open, bind and select the genotypes of `source`, plan memory, and yield the context.

    `reserved_bytes` and `work_bytes` are passed to `plan_memory`, and `trait_names` to `label_sample_values`.
    `hints` default to those that `options` give.
    """
    with open_job_session(options) as record:
        hints = hints or build_read_hints(options)
        genotypes = open_source(source, get_cache_directory(options), hints).bind_engine(get_job_binding())
        options = label_sample_values(options, genotypes, trait_names)
        genotypes = apply_selection(genotypes, options) if isinstance(options, SelectionOptions) else genotypes
        if not options.plans_own_memory:
            plan_memory(genotypes, options, reserved_bytes, work_bytes)
        yield JobContext(genotypes, options, record)


def define_job[**Keywords, Options: JobOptions, Result](
    options_class: Callable[Keywords, Options],
) -> Callable[[Callable[[JobContext[Options]], Result]], Callable[Concatenate[GenotypeSource, Keywords], Result]]:
    """Return a decorator that turns a function of a `JobContext` into a public `ooc.*` function.

    The public function takes genotypes and the keywords that `options_class` declares.
    """

    def decorate(function: Callable[[JobContext[Options]], Result]) -> Any:
        def run_job(genotypes: GenotypeSource, /, **keywords: Any) -> Result:
            options: Options = parse_options(options_class, keywords)  # type: ignore[arg-type]
            with open_job_context(genotypes, options) as context:
                return function(replace(context, keywords=keywords))

        return make_public(run_job, function, options_class)

    return decorate
