"""Decide whether `gwas` uses a mixed model, and select the genotypes that it is fitted on."""

from dataclasses import replace

import numpy as np

from ooc.engine.session import get_job_binding
from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.samples.sample_ids import join_rows, open_sample_table
from ooc.genotypes.view import Genotypes
from ooc.options.commands import GwasOptions
from ooc.phenotypes.design import PCS_TERM
from ooc.phenotypes.reading import PhenotypeData
from ooc.pipeline.job_context import get_cache_directory, open_source
from ooc.pipeline.pc_adjustment import (
    find_coverage_problem,
    has_dosages,
    prepare_adjusted_cohort,
    select_pc_variants,
    thin_before_filtering,
)
from ooc.pipeline.population_structure import PopulationStructure
from ooc.pipeline.read_hints import build_read_hints
from ooc.run_record import add_counts, get_logger
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.relatedness.close_relatives import estimate_related_fraction

logger = get_logger(__name__)

_MIN_RELATED_FRACTION = 0.1
_MAX_UNTHINNED_CALL_COUNT = 1_000_000  # variants: arrays have fewer, and sequenced or imputed genomes more
_MIN_MODEL_VARIANT_COUNT = 20


def should_use_mixed_model(genotypes: Genotypes, options: GwasOptions) -> bool:
    """Return the user's choice, or else whether many samples of `genotypes` have close relatives."""
    if options.model_genotypes is not None:
        return True
    if options.mixed is not None or options.pcs is not None:
        return bool(options.mixed)
    candidates = select_pc_variants(genotypes, options)
    if find_coverage_problem(candidates):
        return False
    is_autosomal = chromosomes.is_autosome(candidates.variants["chrom"], numbered_sex=False)
    fraction = estimate_related_fraction(candidates.select(variants=is_autosomal), options.seed)
    if fraction < _MIN_RELATED_FRACTION:
        return False
    logger.info(
        f"Using a mixed model, because about {fraction:.0%} of the samples have a close relative "
        "(set with --mixed or --no-mixed)"
    )
    return True


def open_model_genotypes(genotypes: Genotypes, options: GwasOptions) -> tuple[Genotypes, Genotypes | None]:
    """Return `genotypes` and any --model-genotypes, both for the samples that they share and in the same order."""
    if options.model_genotypes is None:
        return genotypes, None
    if options.mixed is False:
        raise InputError("--model-genotypes is for the mixed model, which --no-mixed turns off. Remove one of them.")
    hints = build_read_hints(replace(options, chr=(), region=None))
    model = open_source(options.model_genotypes, get_cache_directory(options), hints).bind_engine(get_job_binding())
    table, id_columns = open_sample_table(genotypes.samples[["FID", "IID"]], model.samples, has_values=False)
    model_indices = join_rows(table, id_columns, model.samples, allow_no_match=True)
    shared_indices = np.flatnonzero(model_indices >= 0)
    if not len(shared_indices):
        raise InputError(f"--model-genotypes {model.source.name} has none of the samples of {genotypes.source.name}.")
    if missing_count := genotypes.n_samples - len(shared_indices):
        add_counts({"samples not in the model's genotypes": missing_count})
        logger.warning(f"{missing_count:,} samples are not in {model.source.name}, and are left out")
    return genotypes.select(shared_indices), model.select(model_indices[shared_indices])


def _filter_model_variants(candidates: Genotypes, options: GwasOptions, max_variant_count: int) -> Genotypes:
    """Thin dosages and dense calls, apply the standard filters to the variants, and keep every sample."""
    logger.info("Filtering the variants for the mixed model")
    # --maf selects the tested variants. The model keeps the standard limit, whether rare variants are tested or not.
    filters = replace(options, mind=1.0, maf=None, chr=(), region=None)
    if candidates.n_variants > _MAX_UNTHINNED_CALL_COUNT or has_dosages(candidates):
        candidates = thin_before_filtering(candidates, filters, "the mixed model; --model-genotypes selects others")
    elif candidates.n_variants > max_variant_count:
        stride = -(-candidates.n_variants // max_variant_count)
        logger.warning(f"Using 1 in {stride} variants for the mixed model, because more do not fit --memory")
        candidates = candidates.select(variants=slice(None, None, stride))
    advice = "Pass genome-wide common variants with --model-genotypes, or use --no-mixed."
    try:
        model = apply_qc_filters(candidates.stream(False), filters)
    except InputError as error:
        raise InputError(f"Cannot fit the mixed model. {error} {advice}") from None
    if model.n_variants < _MIN_MODEL_VARIANT_COUNT:
        raise InputError(f"Cannot fit the mixed model on the {model.n_variants} variants that pass. {advice}")
    add_counts({"mixed model variants": model.n_variants})
    return model


def prepare_mixed_cohort(
    genotypes: Genotypes,
    model_genotypes: Genotypes | None,
    phenotypes: PhenotypeData,
    options: GwasOptions,
    max_variant_count: int,
) -> tuple[Genotypes, PhenotypeData]:
    """Return the standardized genotypes of the model, and `phenotypes` with the PCs that `options` request, if any.

    `genotypes` are those to test. `model_genotypes`, if given, have the same samples. The model's calls are thinned
    to `max_variant_count`.
    """
    if model_genotypes is None:
        model_genotypes = select_pc_variants(genotypes, replace(options, pcs=None))
    model = _filter_model_variants(model_genotypes, options, max_variant_count)
    if options.panel is not None:
        _, phenotypes = prepare_adjusted_cohort(genotypes, phenotypes, options, standard_filters=False)
    elif isinstance(options.pcs, int) and options.pcs:
        phenotypes = phenotypes.add_term(
            PCS_TERM, PopulationStructure(model, options, options.pcs, options.seed).scores
        )
    return model, phenotypes
