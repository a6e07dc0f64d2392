"""Quality control: statistics of variants and samples, and the filters on them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ooc.engine.base import track_resumable_stage
from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.chromosomes import ChromosomeType
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.region_lists import read_region_list
from ooc.formats.samples.id_lists import read_removal_list, read_sample_list, read_variant_list
from ooc.genotypes.variants.index import Loci
from ooc.genotypes.variants.regions import find_covering_regions
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.options.groups import FilterOptions, SelectionOptions
from ooc.run_record import add_counts, get_logger
from ooc.stats.qc import missingness
from ooc.stats.qc.chromosome_numbering import infer_autosome_count
from ooc.stats.qc.hardy_weinberg import log_untested_chromosomes
from ooc.stats.qc.heterozygosity import check_heterozygosity, check_sex
from ooc.stats.qc.missingness import RATE_TOLERANCE, STANDARD_LIMIT
from ooc.stats.qc.variant_filters import FAILURE_DESCRIPTIONS, VariantLimits, is_ambiguous, label_first_failure
from ooc.stats.qc.variant_scan import VariantScan, scan_variant_statistics, select_counted_variants

logger = get_logger(__name__)

STANDARD_FILTERS = {"maf": 0.01, "geno": STANDARD_LIMIT, "mind": STANDARD_LIMIT}
_MAX_LISTED_CHROMOSOMES = 30


@dataclass(frozen=True)
class QcStatistics:
    """A row for every variant and sample. `failed` names the first filter that it failed, or is empty."""

    variants: pd.DataFrame
    samples: pd.DataFrame
    passed: Genotypes  # standardised by the frequencies in the samples that passed


def _match_chromosome_option(genotypes: Genotypes, selection: SelectionOptions) -> np.ndarray:
    """Return the mask of variants on the chromosomes in --chr."""
    assert isinstance(selection.chr, tuple)
    names = genotypes.variants["chrom"]
    is_selected, unmatched_patterns = chromosomes.match_chromosomes(names, selection.chr)
    if unmatched_patterns:
        present_names = sorted(names.unique(), key=chromosomes.get_chromosome_sort_key)
        listing = ", ".join(present_names[:_MAX_LISTED_CHROMOSOMES])
        if len(present_names) > _MAX_LISTED_CHROMOSOMES:
            listing += ", ..."
        message = f"--chr {','.join(unmatched_patterns)} matches no chromosome of {genotypes.source.name}: {listing}."
        if not is_selected.any():
            raise InputError(message)
        logger.warning(message)
    return is_selected


def select_variants(genotypes: Genotypes, selection: SelectionOptions) -> np.ndarray:
    """Return the mask of variants that --extract, --exclude, --chr and --region leave."""
    is_selected = np.ones(genotypes.n_variants, bool)
    if selection.extract is not None:
        is_selected &= read_variant_list(selection.extract, genotypes.variants)
    if selection.exclude is not None:
        is_selected &= ~read_variant_list(selection.exclude, genotypes.variants)
    if selection.chr:
        is_selected &= _match_chromosome_option(genotypes, selection)
    if selection.region is not None:
        regions = read_region_list(selection.region)
        is_selected &= find_covering_regions(regions, Loci(genotypes.variants)) >= 0
    return is_selected


def apply_selection(genotypes: Genotypes, selection: SelectionOptions) -> Genotypes:
    """Apply the lists of samples and variants. This reads no genotypes."""
    sample_mask = np.ones(genotypes.n_samples, bool)
    if selection.keep is not None:
        sample_mask &= read_sample_list(selection.keep, genotypes.samples)
    if selection.remove is not None:
        sample_mask &= ~read_removal_list(selection.remove, genotypes.samples)
    variant_mask = select_variants(genotypes, selection)
    for axis_name, flags, mask in [
        ("samples", "--keep and --remove", sample_mask),
        ("variants", "--extract, --exclude, --chr and --region", variant_mask),
    ]:
        if not mask.any():
            raise InputError(f"{flags} leave none of the {len(mask):,} {axis_name} in {genotypes.source.name}.")
        add_counts({f"{axis_name}_given": len(mask), f"{axis_name}_selected": int(mask.sum())})
        logger.info(f"{len(mask):,} {axis_name}" + ("" if mask.all() else f", {mask.sum():,} selected"))
    return genotypes if sample_mask.all() and variant_mask.all() else genotypes.select(sample_mask, variant_mask)


def has_explicit_filters(filters: FilterOptions) -> bool:
    """Return whether `filters` sets any filter explicitly."""
    limits = [filters.maf, filters.geno, filters.mind, filters.hwe, filters.min_info, filters.autosomes]
    return any(limit is not None for limit in limits) or not filters.ambiguous


def count_calls(block: Block) -> np.ndarray:
    """Return (variants, 7): the counts of the four call codes, then the columns of `Block.compute_allele_sums`."""
    return np.column_stack([block.to_calls().count_codes(), block.compute_allele_sums()])


def classify_variants(genotypes: Genotypes, filters: FilterOptions) -> np.ndarray:
    """Return each variant's `ChromosomeType`, by --autosomes or else by the evidence in the genotypes."""
    autosome_count = filters.autosomes or infer_autosome_count(genotypes)
    return chromosomes.classify_chromosomes(genotypes.variants["chrom"], autosome_count)


def _has_sample_filter(filters: FilterOptions, use_defaults: bool) -> bool:
    return use_defaults if filters.mind is None else filters.mind < 1


def _is_autosomes_only(filters: FilterOptions, use_defaults: bool) -> bool:
    has_chromosome_list = isinstance(filters, SelectionOptions) and bool(filters.chr)
    return (use_defaults or filters.autosomes is not None) and not has_chromosome_list


def classify_for_filters(
    genotypes: Genotypes, filters: FilterOptions, use_defaults: bool, describe: bool = False
) -> np.ndarray:
    """Return the result of `classify_variants`, or AUTOSOME for all if neither `describe` nor a filter needs it."""
    if filters.hwe and genotypes.ploidy != DIPLOID:
        raise InputError(f"--hwe tests diploid genotypes, but these have ploidy {genotypes.ploidy}.")
    needs_types = _is_autosomes_only(filters, use_defaults) or _has_sample_filter(filters, use_defaults)
    if describe or needs_types or filters.hwe or filters.min_info:
        return classify_variants(genotypes, filters)
    return np.full(genotypes.n_variants, ChromosomeType.AUTOSOME, np.int8)


def find_table_failures(
    variants: pd.DataFrame, chromosome_types: np.ndarray, filters: FilterOptions, use_defaults: bool
) -> dict[str, np.ndarray]:
    """Return the mask of `variants` that fail each of the filters that need no genotypes, by cause."""
    failures = {}
    is_autosomal = chromosome_types == ChromosomeType.AUTOSOME
    has_region = isinstance(filters, SelectionOptions) and filters.region is not None
    if _is_autosomes_only(filters, use_defaults) and (is_autosomal.any() or not has_region):
        failures["chromosome"] = ~is_autosomal
    if not filters.ambiguous:
        failures["ambiguous"] = is_ambiguous(variants)
    return failures


def get_variant_limits(filters: FilterOptions, standard: bool) -> VariantLimits:
    """Return the limits that `filters` sets. With `standard`, the others are standard, and --geno is not relaxed."""
    defaults = STANDARD_FILTERS if standard and filters.qc else {}
    return VariantLimits(
        min_info=filters.min_info,
        max_missing_rate=defaults.get("geno") if filters.geno is None else filters.geno,
        excludes_monomorphic=standard,
        min_frequency=defaults.get("maf") if filters.maf is None else filters.maf,
        min_hardy_weinberg_p=filters.hwe,
    )


def _compute_sample_statistics(scan: VariantScan, filters: FilterOptions, use_defaults: bool) -> pd.DataFrame:
    """Return each sample's missing calls, and whether it fails --mind on the variants that pass --geno.

    `scan` has the statistics over all samples. With `use_defaults`, limits that `filters` lacks are chosen here.
    """
    genotypes = scan.genotypes
    is_counted = select_counted_variants(scan.chromosome_types)
    variant_rates = scan.statistics["missing_rate"][is_counted]
    variant_limit = filters.geno
    if variant_limit is None:
        variant_limit = missingness.choose_variant_limit(variant_rates) if use_defaults else 1.0
    is_reference = is_counted.copy()
    is_reference[is_counted] = missingness.select_reference_variants(variant_rates, variant_limit)
    missing_counts = scan.count_missing_by_sample(is_reference)
    rates = missing_counts[:, 0] / is_reference.sum()

    if filters.mind is None and use_defaults:
        limit = missingness.choose_sample_limit(rates)
        missingness.log_relaxed_limit("mind", limit, rates, "samples")
        has_failed = (rates > limit + RATE_TOLERANCE) | (rates == 1)
    else:
        limit = 1.0 if filters.mind is None else filters.mind
        has_failed = rates > limit + RATE_TOLERANCE
    if has_failed.all():
        raise InputError(
            f"Every sample in {genotypes.source.name} has more missing calls than --mind {limit:g} allows: "
            f"the lowest missing rate is {rates.min():.3g}."
        )
    return genotypes.samples.assign(
        n_missing=missing_counts.sum(axis=1),
        missing_rate=missing_counts.sum(axis=1) / is_counted.sum(),
        filtered_missing_rate=rates,
        failed=label_first_failure({"mind": has_failed}, len(rates)),
    )


def find_passing_samples(genotypes: Genotypes, chromosome_types: np.ndarray, filters: FilterOptions) -> np.ndarray:
    """Return the mask of samples that pass an explicit --mind. Without one, this takes no pass."""
    if not _has_sample_filter(filters, use_defaults=False):
        return np.ones(genotypes.n_samples, bool)
    with track_resumable_stage("Quality control"):
        limits = get_variant_limits(FilterOptions(), standard=False)
        scan = scan_variant_statistics(genotypes, chromosome_types, limits, np.zeros(genotypes.n_variants, bool), False)
        return (_compute_sample_statistics(scan, filters, use_defaults=False)["failed"] == "").to_numpy()


def _relax_missing_rate_limit(limits: VariantLimits, candidate_rates: np.ndarray) -> VariantLimits:
    """Return `limits` with the default --geno for variants whose missing rates are `candidate_rates`."""
    max_missing_rate = missingness.choose_variant_limit(candidate_rates)
    missingness.log_relaxed_limit("geno", max_missing_rate, candidate_rates, "variants")
    return replace(limits, max_missing_rate=max_missing_rate)


def _check_samples(scan: VariantScan, has_passed: np.ndarray) -> pd.DataFrame:
    """Return the heterozygosity check, on the autosomal variants in the mask `has_passed`, and the sex check."""
    is_usable = has_passed & (scan.chromosome_types == ChromosomeType.AUTOSOME)
    heterozygosity = check_heterozygosity(scan.measure_heterozygosity(is_usable))
    if scan.genotypes.ploidy != DIPLOID:
        heterozygosity = heterozygosity.assign(inbreeding_f=np.nan, het_outlier=np.int8(0))
    inbreeding = heterozygosity["inbreeding_f"].to_numpy()
    return heterozygosity.join(check_sex(scan.genotypes, scan.chromosome_types, inbreeding))


def _tabulate_variants(scan: VariantScan, failures: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return the variants with their statistics, `failed` and `info`. With `hwe_p`, also add `ambiguous`."""
    statistics = dict(scan.statistics)
    info = statistics.pop("info")
    variants = scan.genotypes.variants.drop(columns="info", errors="ignore").assign(**statistics)
    if "hwe_p" in statistics:
        variants["ambiguous"] = is_ambiguous(variants).astype(np.int8)
    return variants.assign(failed=label_first_failure(failures, len(variants)), info=info)


def run_quality_control(
    genotypes: Genotypes, filters: FilterOptions, *, standard: bool = True, describe: bool = False
) -> QcStatistics:
    """Filter samples by their calls at well-called variants, then filter variants in the samples that are left.

    With `standard`, filters not given take their standard values, and monomorphic variants fail. With `describe`,
    statistics are computed even where no filter needs them. This takes one pass, and two if a sample fails.
    """
    use_defaults = standard and filters.qc
    tests_hardy_weinberg = describe or bool(filters.hwe)
    limits = get_variant_limits(filters, standard)
    _ = genotypes.stripes  # convert first, as a stage of its own
    with track_resumable_stage("Quality control"):
        chromosome_types = classify_for_filters(genotypes, filters, use_defaults, describe)
        failures = find_table_failures(genotypes.variants, chromosome_types, filters, use_defaults)
        is_candidate = describe & (chromosome_types == ChromosomeType.AUTOSOME)
        is_candidate &= label_first_failure(failures, genotypes.n_variants) == ""
        scan_arguments = genotypes, chromosome_types, limits, is_candidate, tests_hardy_weinberg
        scan = scan_variant_statistics(*scan_arguments)
        if _has_sample_filter(filters, use_defaults) or describe:
            samples = _compute_sample_statistics(scan, filters, use_defaults)
        else:
            samples = genotypes.samples.assign(failed=label_first_failure({}, genotypes.n_samples))
        retained_indices = np.flatnonzero(samples["failed"] == "")
        retained = genotypes
        if len(retained_indices) < genotypes.n_samples:
            retained = genotypes.select(retained_indices)
            scan = scan_variant_statistics(*scan_arguments, retained_indices)
        if tests_hardy_weinberg:
            log_untested_chromosomes(chromosome_types, retained.samples["sex"].to_numpy())
        if filters.geno is None and use_defaults:
            is_excluded = failures.get("chromosome", np.zeros(genotypes.n_variants, bool))
            limits = _relax_missing_rate_limit(limits, scan.statistics["missing_rate"][~is_excluded])
        variants = _tabulate_variants(scan, failures | limits.find_failures(scan.statistics))
        has_passed = (variants["failed"] == "").to_numpy()
        if describe:
            samples = samples.join(_check_samples(scan, has_passed))

    log_filter_counts(variants["failed"], genotypes.n_samples - retained.n_samples, retained.n_samples)
    standardized = retained.standardised(variants["alt_freq"].to_numpy())
    return QcStatistics(variants, samples, standardized.select(variants=has_passed))


def log_filter_counts(failure_causes: pd.Series, failed_sample_count: int, retained_sample_count: int) -> None:
    """Log and record the counts of removed variants by cause, given each variant's label in `failure_causes`."""
    cause_counts = failure_causes.value_counts(sort=False)
    counts = {f"variants_failed_{cause}": int(count) for cause, count in cause_counts.items() if cause}
    counts |= {
        "samples_failed_mind": failed_sample_count,
        "samples_after_qc": retained_sample_count,
        "variants_after_qc": int(cause_counts[""]),
    }
    removals = [
        f"{count:,} variants {FAILURE_DESCRIPTIONS[cause]}" for cause, count in cause_counts.items() if cause and count
    ]
    if failed_sample_count:
        removals.append(f"{failed_sample_count:,} samples {FAILURE_DESCRIPTIONS['geno']}")
    suffix = f"; left out {', '.join(removals)}" if removals else ""
    logger.info(f"{retained_sample_count:,} samples and {cause_counts['']:,} variants pass the filters{suffix}")
    add_counts(counts)


def estimate_passing_fraction(genotypes: Genotypes, filters: FilterOptions) -> float:
    """Return the fraction of variants that pass the standard filters if no sample fails. One pass; logs no counts."""
    chromosome_types = chromosomes.classify_chromosomes(genotypes.variants["chrom"], filters.autosomes)
    limits = get_variant_limits(filters, standard=True)
    is_candidate = np.zeros(genotypes.n_variants, bool)
    scan = scan_variant_statistics(genotypes, chromosome_types, limits, is_candidate, bool(filters.hwe))
    failures = find_table_failures(genotypes.variants, chromosome_types, filters, filters.qc)
    failure_causes = label_first_failure(failures | limits.find_failures(scan.statistics), genotypes.n_variants)
    return float(np.mean(failure_causes == ""))


def require_passing_variants(failure_causes: pd.Series, source_name: str) -> None:
    """Raise InputError if every variant has a label in `failure_causes`."""
    cause_counts = failure_causes.value_counts()
    if not cause_counts[""]:
        causes = ", ".join(f"{count:,} {FAILURE_DESCRIPTIONS[cause]}" for cause, count in cause_counts.items() if count)
        hint = " List sex chromosomes in --chr to use them." if cause_counts.get("chromosome") else ""
        raise InputError(f"No variant in {source_name} passes the filters: {causes}.{hint}")


def apply_qc_filters(genotypes: Genotypes, filters: FilterOptions, *, standard: bool = True) -> Genotypes:
    """Return the standardized genotypes that pass `run_quality_control`.

    Without `standard` and without an explicit filter, return `genotypes` unchanged.
    """
    if not standard and not has_explicit_filters(filters):
        return genotypes
    statistics = run_quality_control(genotypes, filters, standard=standard)
    require_passing_variants(statistics.variants["failed"], genotypes.source.name)
    return statistics.passed
