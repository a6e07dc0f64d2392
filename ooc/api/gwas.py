"""The command `gwas`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ooc.engine.base import track_resumable_stage
from ooc.errors import InputError
from ooc.formats.writers.plink_results import write_glm_linear, write_glm_logistic
from ooc.genotypes.view import Genotypes
from ooc.options.commands import GwasOptions
from ooc.phenotypes.design import PCS_TERM, Trait
from ooc.phenotypes.reading import PhenotypeData
from ooc.pipeline.cohort_preparation import find_sample_indices
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.mixed_gwas_cohort import open_model_genotypes, prepare_mixed_cohort, should_use_mixed_model
from ooc.pipeline.outputs import OutputFiles, open_output_prefix, sanitize_file_name
from ooc.pipeline.pc_adjustment import prepare_adjusted_cohort, read_phenotypes
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.pipeline.trait_tables import TraitTables
from ooc.report.charts.gwas import GwasPlotter
from ooc.run_record import add_counts, get_logger
from ooc.stats.association.genome_scan import AssociationTest, scan_genome
from ooc.stats.association.gwas import GENOME_WIDE_LOG10_P, compute_lambda_gc, iterate_regression_passes
from ooc.stats.association.mixed.groups import assign_loco_groups
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.qc.streamed_filters import StreamedFilter, plan_streamed_filter

logger = get_logger(__name__)

_RETAINED_FRACTION = 0.25  # of the working memory, for finished tables; it fits the budget's margin for results


@dataclass(frozen=True)
class GwasResult(SummarizedResult):
    """The result of `gwas`. Index it by trait name to get that trait's table."""

    tables: Mapping[str, pd.DataFrame]  # for each trait, a row per variant; effects are per copy of ALT
    overview: pd.DataFrame  # a row for each trait, as printed
    is_mixed: bool = False  # whether the tests used a mixed model

    def __getitem__(self, trait: str) -> pd.DataFrame:
        return self.tables[trait]

    @property
    def lambda_gc(self) -> dict[str, float]:
        """The genomic inflation factor of each trait."""
        return dict(zip(self.overview["trait"], self.overview["lambda GC"], strict=True))

    def summary(self) -> Summary:
        return [self.overview]


def _get_table_name(trait_name: str, is_binary: bool) -> str:
    return f".{sanitize_file_name(trait_name)}.glm.{'logistic.hybrid' if is_binary else 'linear'}"


def _get_plot_names(trait_name: str) -> tuple[str, str]:
    return f".{sanitize_file_name(trait_name)}.manhattan.svg", f".{sanitize_file_name(trait_name)}.qq.svg"


def _list_output_names(is_binary: Mapping[str, bool], with_plots: bool) -> list[str]:
    """Return the names of all files for the traits in `is_binary`, or raise InputError if two traits share one."""
    names = [_get_table_name(trait_name, is_binary[trait_name]) for trait_name in is_binary]
    if with_plots:
        names += [name for trait_name in is_binary for name in _get_plot_names(trait_name)]
    if len(set(names)) < len(names):
        raise InputError(f"Some of the traits {', '.join(is_binary)} would share a file name. Rename them.")
    return names


@dataclass
class _ResultWriter:
    """Appends each segment of results to `tables` and to any `outputs`, and finally summarizes and plots each trait."""

    tables: TraitTables
    outputs: OutputFiles | None
    with_plots: bool
    ploidy: int
    _started_names: set[str] = field(default_factory=set)

    @cached_property
    def _plotter(self) -> GwasPlotter:
        return GwasPlotter(self.tables.variants)

    def append_results(self, trait: Trait, variants: pd.DataFrame, statistics: dict[str, np.ndarray]) -> None:
        statistics = statistics | {name: statistics[name] * (2 / self.ploidy) for name in ("beta", "se")}  # per copy
        self.tables.append_rows(trait.name, statistics)
        if self.outputs:
            write_table = write_glm_logistic if trait.is_binary else write_glm_linear
            path = self.outputs.stage_file(_get_table_name(trait.name, trait.is_binary))
            write_table(variants.assign(**statistics), path, append=trait.name in self._started_names)
            self._started_names.add(trait.name)

    def finish_trait(self, trait: Trait) -> dict[str, Any]:
        """Write the plots of `trait`, and return its row of the overview."""
        log10_p = self.tables.read_column(trait.name, "log10_p")
        lambda_gc = compute_lambda_gc(log10_p)
        if trait.is_binary:
            _log_firth_counts(trait.name, self.tables)
        manhattan_name, qq_name = _get_plot_names(trait.name)
        if self.outputs and self.with_plots:
            self._plotter.write_manhattan(log10_p, trait.name, self.outputs.stage_file(manhattan_name))
            self._plotter.write_qq(log10_p, f"{trait.name}: λ GC = {lambda_gc:.3f}", self.outputs.stage_file(qq_name))
        elif self.outputs:
            self.outputs.discard_file(manhattan_name)
            self.outputs.discard_file(qq_name)
        return {
            "trait": trait.name,
            "samples": int(trait.is_observed.sum()),
            "PCs added": sum(column.term == PCS_TERM for column in trait.design.columns),
            "variants tested": int((~np.isnan(self.tables.read_column(trait.name, "beta"))).sum()),
            "p <= 5e-8": int((log10_p <= GENOME_WIDE_LOG10_P).sum()),
            "lambda GC": lambda_gc,
        }


def _log_firth_counts(trait_name: str, tables: TraitTables) -> None:
    firth_count = int(tables.read_column(trait_name, "firth").sum())
    unconverged_count = int((~tables.read_column(trait_name, "converged")).sum())
    if firth_count:
        add_counts({f"{trait_name}.firth": firth_count, f"{trait_name}.unconverged": unconverged_count})
        logger.info(f"{trait_name}: {firth_count:,} variants needed Firth's regression")
    if unconverged_count:
        logger.warning(f"{trait_name}: {unconverged_count:,} variants did not converge, and have no result")


def _plan_filter(genotypes: Genotypes, options: GwasOptions) -> StreamedFilter:
    """Defer the variant filters to the scan, except with --panel, whose projection uses the variants that pass."""
    if options.panel is None:
        return plan_streamed_filter(genotypes, options)
    return StreamedFilter.without_filters(apply_qc_filters(genotypes, options, standard=False))


class _TestPlan(NamedTuple):
    traits: list[Trait]
    passes: Iterator[list[AssociationTest]]  # the tests of each pass, whose null models are fitted on demand
    labels: np.ndarray | None = None  # for a mixed model: the group that each variant's test leaves out


def _plan_tests(
    genotypes: Genotypes, model_genotypes: Genotypes | None, phenotypes: PhenotypeData, options: GwasOptions
) -> _TestPlan:
    """Choose between regression and a mixed model for `genotypes`. The other inputs have the same samples."""
    if not should_use_mixed_model(genotypes, options):
        _, phenotypes = prepare_adjusted_cohort(genotypes, phenotypes, options, standard_filters=False)
        traits = phenotypes.build_traits()
        return _TestPlan(traits, iterate_regression_passes(genotypes, traits))
    from ooc.pipeline import mixed_gwas  # imports the sampler, which regression does not need

    max_count = mixed_gwas.get_max_model_variant_count(genotypes.get_memory_budget())
    model_genotypes, phenotypes = prepare_mixed_cohort(genotypes, model_genotypes, phenotypes, options, max_count)
    traits = phenotypes.build_traits()
    groups = assign_loco_groups(model_genotypes, genotypes)
    passes = mixed_gwas.iterate_mixed_passes(model_genotypes, groups, traits, options.seed)
    return _TestPlan(traits, passes, groups.tested_labels)


@define_job(GwasOptions)
def gwas(context: JobContext[GwasOptions]) -> GwasResult:
    """Test each variant for each trait, with the covariates, and PCs or a mixed model. Only requested filters apply."""
    options = context.options
    phenotypes = read_phenotypes(options, context.genotypes.samples)
    trait_names = list(phenotypes.is_binary)
    with open_output_prefix("gwas", options.out, _list_output_names(phenotypes.is_binary, options.plots)) as outputs:
        shared_genotypes, model_genotypes = open_model_genotypes(context.genotypes, options)
        variant_filter = _plan_filter(shared_genotypes.stream(), options)
        genotypes = variant_filter.genotypes
        phenotypes = phenotypes.select_rows(find_sample_indices(genotypes, context.genotypes))
        if model_genotypes is not None:
            model_genotypes = model_genotypes.select(find_sample_indices(genotypes, shared_genotypes))
        plan = _plan_tests(genotypes, model_genotypes, phenotypes, options)
        max_bytes = int(_RETAINED_FRACTION * genotypes.get_memory_budget().work_bytes)
        tables = TraitTables(trait_names, max_bytes, outputs.state_directory if outputs else None)
        writer = _ResultWriter(tables, outputs, options.plots, genotypes.ploidy)
        for tests in plan.passes:
            with track_resumable_stage("GWAS"):
                failure_codes = scan_genome(variant_filter, tests, writer.append_results, plan.labels)
        variant_filter.report_failures(failure_codes)
        tables.variants = genotypes.select(variants=failure_codes == 0).variants
        overview = pd.DataFrame([writer.finish_trait(trait) for trait in plan.traits])
    return GwasResult(tables, overview, is_mixed=plan.labels is not None)
