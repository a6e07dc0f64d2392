"""The PCs that `gwas` and `reml` adjust for: the user's choice, or else genome-wide PCs."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import DosageBlock
from ooc.options.commands import GwasOptions, RemlOptions
from ooc.options.groups import DEFAULT_PC_COUNT
from ooc.phenotypes.design import COVARIATES_TERM, PCS_TERM
from ooc.phenotypes.reading import PhenotypeData, read_phenotype_data
from ooc.pipeline.cohort_preparation import prepare_cohort
from ooc.pipeline.population_structure import PopulationStructure
from ooc.predictors.record_effects import collapse_records
from ooc.run_record import get_logger
from ooc.stats.qc.filters import apply_qc_filters, estimate_passing_fraction, select_variants

logger = get_logger(__name__)

# Matched against a name in lower case without punctuation. 22009 is UK Biobank's field of genetic PCs.
_PC_NAME = re.compile(
    r"(g|gen|geno|genotype|genetic|genomic|anc|ancestry|global|proj|projected)?"
    r"(pcs?|pca|eigenvec|eigenvector|evec|principalcomponents?)\d+(avg|sum)?"
    r"|(geneticprincipalcomponents)?[fpx]?22009a?\d+"
)
_MIN_DISTINCT_VALUES = 10  # of a covariate that may be a PC; group codes have fewer
_MIN_PC_R2 = 0.9  # of such a covariate on the computed PCs
_MIN_PC_R2_ONE_CHROMOSOME = 0.5  # one chromosome's PCs are noisy estimates of the genome's
_MAX_CHROMOSOME_FRACTION = 0.9  # of the variants: with more on one chromosome, they are not genome-wide
_MIN_EXTRACTED_VARIANTS = 10_000  # a shorter --extract list is taken for candidate variants
_MIN_SAMPLES_PER_PC = 10
_MIN_VARIANTS_PER_PC = 20
_MIN_THINNED_VARIANTS = 50_000  # left for default PCs; a cohort with more samples keeps one variant per sample
_THINNING_MARGIN = 1.2
_PROBE_VARIANT_COUNT = 2000
_DOSAGE_PROBE_VARIANT_COUNT = 64
_MAX_TINY_SAMPLES = 100  # a source within this limit and the next is analyzed even without genome-wide PCs
_MAX_TINY_VARIANTS = 500


def read_phenotypes(options: GwasOptions | RemlOptions, samples: pd.DataFrame) -> PhenotypeData:
    """Read the traits, the covariates and any file of PCs for `samples`. `gwas` gets adjusted means of records."""
    phenotypes = read_phenotype_data(replace(options, pcs=0) if options.pcs is None else options, samples)
    return collapse_records(phenotypes) if isinstance(options, GwasOptions) else phenotypes


def _is_pc_name(name: str) -> bool:
    return _PC_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower())) is not None


def _find_pc_candidates(covariates: pd.DataFrame) -> pd.DataFrame:
    """Return the numeric `covariates` that are continuous and roughly centered, as PCs are."""
    is_continuous = covariates.nunique() >= _MIN_DISTINCT_VALUES
    return covariates.loc[:, is_continuous & (covariates.mean().abs() < covariates.std())]


def _compute_r2(covariate: pd.Series, pcs: pd.DataFrame) -> float:
    """Return the adjusted R^2 of the known values of `covariate` on `pcs`."""
    is_known = covariate.notna().to_numpy()
    values = covariate.to_numpy(float)[is_known]
    design = np.column_stack([np.ones(len(values)), pcs.to_numpy()[is_known]])
    if len(values) < 2 * design.shape[1]:
        return 0.0
    residuals = values - design @ np.linalg.lstsq(design, values)[0]
    return 1 - residuals.var(ddof=design.shape[1]) / values.var(ddof=1)


def find_coverage_problem(genotypes: Genotypes) -> str | None:
    """Return a sentence on why `genotypes` are not genome-wide, or None. Unmapped variants count as genome-wide."""
    variants = genotypes.variants
    autosomal = variants[chromosomes.is_autosome(variants["chrom"], numbered_sex=False)]
    if autosomal.empty:
        return f"{genotypes.source.name} has no autosomal variants."
    counts = autosomal["chrom"][chromosomes.is_mapped(autosomal)].value_counts()
    if len(counts) and counts.iloc[0] > _MAX_CHROMOSOME_FRACTION * len(autosomal):
        return (
            f"{genotypes.source.name} covers a single chromosome: {counts.iloc[0]:,} of {len(autosomal):,} "
            f"autosomal variants are on {counts.index[0]}."
        )
    return None


def select_pc_variants(genotypes: Genotypes, options: GwasOptions | RemlOptions) -> Genotypes:
    """Return the samples of `genotypes` at the variants for PCs, which --chr and --region do not restrict.

    For default PCs, neither does an --extract list that is short or covers one chromosome.
    """
    source = genotypes.get_source_view().select(genotypes.sample_indices)
    if options.chr or options.region is not None:
        genotypes = source.select(variants=select_variants(source, replace(options, chr=(), region=None)))
    is_short_list = options.extract is not None and genotypes.n_variants < _MIN_EXTRACTED_VARIANTS
    if options.pcs is None and (is_short_list or find_coverage_problem(genotypes)):
        return source.select(variants=select_variants(source, replace(options, chr=(), region=None, extract=None)))
    return genotypes


def _thin_variants(genotypes: Genotypes) -> Genotypes:
    """Keep every k-th variant of dense `genotypes`. The time of LD pruning is quadratic in the variant density."""
    stride = genotypes.n_variants // max(_MIN_THINNED_VARIANTS, genotypes.n_samples)
    if stride < 2:
        return genotypes
    logger.info(f"Using 1 in {stride} variants for the default PCs; `ooc pca` uses all")
    return genotypes.select(variants=np.arange(0, genotypes.n_variants, stride))


def _probe_variants(genotypes: Genotypes, variant_count: int) -> Genotypes:
    """Return a streamed view of at most `variant_count` evenly spaced variants of `genotypes`."""
    indices = np.unique(np.linspace(0, genotypes.n_variants - 1, variant_count).astype(np.int64))
    return genotypes.stream().select(variants=indices)


def has_dosages(genotypes: Genotypes) -> bool:
    """Return whether `genotypes` have fractional values. In unconverted files, only a few variants are examined."""
    stripes = _probe_variants(genotypes, _DOSAGE_PROBE_VARIANT_COUNT).stripes
    if not stripes.is_streamed:
        return stripes.reader.block_type is DosageBlock
    return any(isinstance(block, DosageBlock) for block in stripes)


def _get_thinning_target(genotypes: Genotypes) -> float:
    """Return the number of passing variants that `thin_before_filtering` aims to leave."""
    return _THINNING_MARGIN * max(_MIN_THINNED_VARIANTS, genotypes.n_samples)


def thin_before_filtering(genotypes: Genotypes, options: GwasOptions | RemlOptions, purpose: str) -> Genotypes:
    """Keep every k-th variant of dense `genotypes`, so that few are read and converted. The log names `purpose`.

    The fraction that passes the filters is estimated from a small sample. k leaves a margin over the number that
    `_thin_variants` retains.
    """
    target_count = _get_thinning_target(genotypes)
    if genotypes.n_variants < 2 * target_count:
        return genotypes
    probe = _probe_variants(genotypes, _PROBE_VARIANT_COUNT)
    passing_fraction = estimate_passing_fraction(probe, replace(options, chr=(), region=None))
    stride = int(passing_fraction * genotypes.n_variants / target_count)
    if stride < 2:
        return genotypes
    logger.info(f"Using 1 in {stride} variants for {purpose}")
    return genotypes.select(variants=slice(None, None, stride))


def _is_tiny(genotypes: Genotypes) -> bool:
    """Return whether the source of `genotypes` is too small to be one chromosome of a genome-wide study."""
    source = genotypes.source
    return len(source.samples) <= _MAX_TINY_SAMPLES and len(source.variants) <= _MAX_TINY_VARIANTS


def _compute_pcs(genotypes: Genotypes, options: GwasOptions | RemlOptions) -> pd.DataFrame:
    """Compute --pcs PCs of filtered `genotypes`, or the default number, which is lower for small data."""
    pc_count = options.pcs
    if not isinstance(pc_count, int):
        supported_count = min(genotypes.n_samples // _MIN_SAMPLES_PER_PC, genotypes.n_variants // _MIN_VARIANTS_PER_PC)
        pc_count = min(DEFAULT_PC_COUNT, max(1, supported_count))
        genotypes = _thin_variants(genotypes)
    return PopulationStructure(genotypes, options, pc_count, options.seed).scores


def _create_default_pcs_error(reason: str) -> InputError:
    return InputError(
        f"Cannot compute the genome-wide PCs that adjust for ancestry. {reason} "
        "Run `ooc pca` on all chromosomes and pass --pcs PREFIX.eigenvec, or give all chromosomes' files and "
        "choose with --chr. Pass --pcs 0 if the covariates already adjust for ancestry, or if no adjustment is needed."
    )


def _filter_pc_variants(pc_genotypes: Genotypes, options: GwasOptions | RemlOptions) -> Genotypes:
    """Apply the standard filters to the variants, and keep every sample."""
    logger.info("Filtering the variants for PCs")
    try:
        is_dense = pc_genotypes.n_variants >= 2 * _get_thinning_target(pc_genotypes)
        if is_dense and (options.pcs is None or has_dosages(pc_genotypes)):
            pc_genotypes = thin_before_filtering(pc_genotypes, options, "the PCs; `ooc pca` uses all")
        return apply_qc_filters(pc_genotypes.stream(False), replace(options, mind=1.0, chr=(), region=None))
    except InputError as error:
        if options.pcs is None:
            raise _create_default_pcs_error(str(error)) from None
        raise


def prepare_adjusted_cohort(
    genotypes: Genotypes, phenotypes: PhenotypeData, options: GwasOptions | RemlOptions, *, standard_filters: bool
) -> tuple[Genotypes, PhenotypeData]:
    """Filter `genotypes`, and return them with `phenotypes` for the same samples, PCs included.

    Without `standard_filters`, the variants analyzed are not filtered. The variants for PCs always are.
    """
    unadjusted_options = replace(options, pcs=0)
    if options.panel is not None or not isinstance(options.pcs, int | None) or options.pcs == 0:
        chosen_options = unadjusted_options if options.pcs is None else options
        cohort = prepare_cohort(genotypes, phenotypes, chosen_options, standard_filters=standard_filters)
        return cohort.genotypes, cohort.phenotypes

    uses_default = options.pcs is None
    covariates = phenotypes.terms[COVARIATES_TERM].select_dtypes("number")
    if uses_default and (pc_names := list(filter(_is_pc_name, covariates))):
        logger.info(f"No PCs are added, because these covariates are named as PCs: {', '.join(pc_names)}")
        return prepare_adjusted_cohort(genotypes, phenotypes, unadjusted_options, standard_filters=standard_filters)

    pc_genotypes = select_pc_variants(genotypes, options)
    candidate_names = list(_find_pc_candidates(covariates)) if uses_default else []
    coverage_problem = find_coverage_problem(pc_genotypes)
    if coverage_problem and uses_default and _is_tiny(genotypes):
        logger.warning(f"No PCs are added, so the results are not adjusted for ancestry. {coverage_problem}")
        return prepare_adjusted_cohort(genotypes, phenotypes, unadjusted_options, standard_filters=standard_filters)
    if coverage_problem and uses_default and not candidate_names:  # before any pass
        raise _create_default_pcs_error(coverage_problem)

    cohort = prepare_cohort(genotypes, phenotypes, unadjusted_options, standard_filters=standard_filters)
    if standard_filters and pc_genotypes is genotypes:
        pc_genotypes = cohort.genotypes
    else:
        pc_genotypes = _filter_pc_variants(pc_genotypes.select(cohort.sample_indices), options)
    coverage_problem = find_coverage_problem(pc_genotypes)
    pcs = _compute_pcs(pc_genotypes, options)

    min_r2 = _MIN_PC_R2_ONE_CHROMOSOME if coverage_problem else _MIN_PC_R2
    covariates = cohort.phenotypes.terms[COVARIATES_TERM]
    if pc_names := [name for name in candidate_names if _compute_r2(covariates[name], pcs) >= min_r2]:
        logger.info(f"No PCs are added, because these covariates are PCs of the genotypes: {', '.join(pc_names)}")
        return cohort.genotypes, cohort.phenotypes
    if coverage_problem and uses_default:
        raise _create_default_pcs_error(coverage_problem)
    if coverage_problem:
        logger.warning(f"{coverage_problem} Its PCs may describe local LD instead of ancestry.")
    logger.info(f"Adjusting for PCs: {pcs.shape[1]} (set with --pcs)")
    return cohort.genotypes, cohort.phenotypes.add_term(PCS_TERM, pcs)
