"""A study's cohorts, each with its own files and filters, and their concatenation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ooc.engine.session import get_job_binding
from ooc.errors import InputError, format_suggestion
from ooc.genotypes.joined import JoinedReader, JoinInput
from ooc.genotypes.source import BlockSource
from ooc.genotypes.variants.matching import MIN_SHARED_VARIANT_FRACTION, match_variants
from ooc.genotypes.view import Genotypes
from ooc.options.commands import StudyOptions
from ooc.options.declare import parse_options
from ooc.options.studies import CohortOptions
from ooc.phenotypes.design import COVARIATES_TERM
from ooc.phenotypes.reading import PhenotypeData, read_phenotype_data
from ooc.pipeline.job_context import get_cache_directory, open_source
from ooc.pipeline.pedigree_cohort import add_pedigree_animals
from ooc.pipeline.read_hints import build_read_hints
from ooc.run_record import RunRecord, get_logger, record_run
from ooc.stats.qc.filters import apply_qc_filters, apply_selection

logger = get_logger(__name__)


@dataclass(frozen=True, eq=False)
class StudyCohort:
    """One [cohorts.NAME] table. A study without such tables has one cohort, whose name is empty."""

    name: str
    genotypes: Genotypes  # selected, not yet filtered
    options: StudyOptions  # the study's, overridden by the cohort's keys

    @cached_property
    def _filter_result(self) -> tuple[Genotypes, dict[str, int]]:
        logger.info(f"Cohort {self.name}")
        with record_run(RunRecord(forwards_counts=False)) as record:
            return apply_qc_filters(self.genotypes, self.options), record.counts

    @property
    def filtered_genotypes(self) -> Genotypes:
        return self._filter_result[0]

    @property
    def filter_counts(self) -> dict[str, int]:
        return {"samples": self.genotypes.n_samples, "variants": self.genotypes.n_variants, **self._filter_result[1]}

    @property
    def column_types(self) -> tuple[dict[str, bool], dict[str, bool]]:
        """Whether each trait is binary, and whether each covariate is categorical."""
        return self.phenotypes.is_binary, (self.phenotypes.terms[COVARIATES_TERM].dtypes == "category").to_dict()

    @cached_property
    def phenotypes(self) -> PhenotypeData:
        return read_phenotype_data(replace(self.options, pcs=0), self.genotypes.samples)

    @cached_property
    def transformed_phenotypes(self) -> PhenotypeData:
        """The phenotypes after `remove_outliers` and `log_transform`, which apply to the records if there are any."""
        phenotypes = self.phenotypes
        sample_ids = self.genotypes.samples["IID"]
        if (records := phenotypes.records) is None:
            return replace(phenotypes, values=self._transform_traits(phenotypes.values, sample_ids))
        values = self._transform_traits(records.values, sample_ids.iloc[records.sample_indices])
        records = replace(records, values=values)
        return replace(phenotypes, values=records.compute_trait_means(len(sample_ids)), records=records)

    def _transform_traits(self, values: pd.DataFrame, sample_ids: pd.Series) -> pd.DataFrame:
        """Return a transformed copy of `values` (rows, traits). `sample_ids` has the IID of each row."""
        options = self.options
        table_name = self.phenotypes.table.name
        values = values.copy()
        quantitative_names = [name for name, is_binary in self.phenotypes.is_binary.items() if not is_binary]
        if options.remove_outliers:
            for name in quantitative_names:
                is_outlier = (values[name] - values[name].mean()).abs() > options.remove_outliers * values[name].std()
                values.loc[is_outlier, name] = np.nan
                logger.info(f"{table_name}: {is_outlier.sum():,} outliers of {name} are removed")
        for name in options.log_transform:
            if name not in quantitative_names:
                raise InputError(
                    f"log_transform has {name!r}, which is not a quantitative trait. "
                    f"{format_suggestion(name, quantitative_names)}"
                )
            is_nonpositive = values[name].le(0).to_numpy()
            if is_nonpositive.any():
                raise InputError(
                    f"{table_name}: sample {sample_ids[is_nonpositive].iloc[0]!r} has {name} = "
                    f"{values[name][is_nonpositive].iloc[0]:g}, but log_transform needs values above 0."
                )
            values[name] = np.log(values[name])
        return values


def open_cohorts(options: StudyOptions) -> dict[str, StudyCohort]:
    """Open the study's cohorts, by name. The study's sample and variant lists apply in addition to a cohort's."""
    if options.cohorts and options.pedigree is not None:
        raise InputError(
            "pedigree cannot be combined with cohorts, because an ungenotyped animal belongs to none. "
            "Give one genotypes file, and choose the test animals with test."
        )
    genotypes_by_source: dict[Any, Genotypes] = {}
    cohorts = {}
    for name, raw_options in (options.cohorts or {"": {}}).items():
        cohort_options = parse_options(CohortOptions, raw_options, f"cohorts.{name}.")
        field_names = [key.replace("-", "_") for key in raw_options]
        merged_options = replace(options, **{field: getattr(cohort_options, field) for field in field_names})
        source = merged_options.genotypes
        if not source:
            location = f", for cohorts.{name}" if name else ""
            raise InputError(f'Give the genotypes, as in genotypes = "cohort.bed"{location}.')
        if source not in genotypes_by_source:
            opened = open_source(source, get_cache_directory(options), build_read_hints(merged_options))
            genotypes_by_source[source] = apply_selection(opened.bind_engine(get_job_binding()), options)
        genotypes = genotypes_by_source[source]
        genotypes = apply_selection(genotypes, cohort_options) if name else add_pedigree_animals(genotypes, options)
        cohorts[name] = StudyCohort(name, genotypes, merged_options)
    return cohorts


def _locate_variants(reference: Genotypes, cohort: StudyCohort) -> tuple[np.ndarray, np.ndarray]:
    """Return each `reference` variant's index in the source of `cohort` or -1, and whether its alleles are swapped."""
    target = cohort.genotypes
    if target.source is reference.source:
        is_present = np.isin(reference.variant_indices, target.variant_indices)
        return np.where(is_present, reference.variant_indices, -1), np.zeros(len(is_present), bool)
    query_variants = reference.variants.rename(columns={"alt": "effect", "ref": "other"})
    description = f"{reference.source.name} in cohort {cohort.name}"
    match = match_variants(query_variants, target.variants, name=description, min_matched=0)
    # REF at a multiallelic site spans several rows, and a variant with only one allele has no row to count.
    is_single_row = np.bincount(match.term_query_indices, np.abs(match.term_signs), len(query_variants)) == 1
    source_indices = np.where(match.is_matched & is_single_row, target.variant_indices[match.variant_indices], -1)
    return source_indices, match.is_swapped


@dataclass(frozen=True)
class CohortPool:
    """The concatenated samples of `cohorts`, on the variants that all have, with the first cohort's alleles."""

    cohorts: Sequence[StudyCohort]
    genotypes: Genotypes
    source_variant_indices: Sequence[np.ndarray]  # of the shared variants, in each cohort's source

    @classmethod
    def from_cohorts(cls, cohorts: Sequence[StudyCohort]) -> CohortPool:
        """Join `cohorts` without a pass. Raise InputError if they have a sample in common, or too few variants."""
        reference = cohorts[0].genotypes
        names = ", ".join(cohort.name for cohort in cohorts)
        samples = pd.concat([cohort.genotypes.samples for cohort in cohorts], ignore_index=True)
        is_duplicate = samples.duplicated(["FID", "IID"])
        if is_duplicate.any():
            raise InputError(
                f"{is_duplicate.sum():,} samples, such as {samples['IID'][is_duplicate].iloc[0]!r}, are in two of the "
                f"cohorts {names}. Exclude them from one with `remove`; if they are distinct, give them different IDs."
            )
        locations = [_locate_variants(reference, cohort) for cohort in cohorts]
        is_shared = np.all([source_indices >= 0 for source_indices, _ in locations], axis=0)
        if is_shared.sum() < MIN_SHARED_VARIANT_FRACTION * min(cohort.genotypes.n_variants for cohort in cohorts):
            raise InputError(f"The cohorts {names} share only {is_shared.sum():,} variants. Are they on one build?")

        def create_reader() -> JoinedReader:
            inputs = [
                JoinInput(cohort.genotypes.stripes, source_indices[is_shared], is_swapped[is_shared])
                for cohort, (source_indices, is_swapped) in zip(cohorts, locations, strict=True)
            ]
            return JoinedReader(inputs)

        genotypes = reference.select(variants=is_shared)
        if all(cohort.genotypes.source is reference.source for cohort in cohorts):
            sample_indices = np.concatenate([cohort.genotypes.sample_indices for cohort in cohorts])
            genotypes = replace(genotypes, sample_indices=sample_indices)
        else:
            if len(ploidies := {cohort.genotypes.ploidy for cohort in cohorts}) > 1:
                raise InputError(f"The cohorts {names} cannot be pooled: they have the ploidies {sorted(ploidies)}.")
            source = BlockSource(
                f"the cohorts {names}", samples, genotypes.variants, create_reader, ploidy=reference.ploidy
            )
            genotypes = Genotypes.from_source(source).bind_engine(get_job_binding())
        return cls(cohorts, genotypes, [source_indices[is_shared] for source_indices, _ in locations])

    def get_sample_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return the mask of the samples in the cohorts `names`."""
        return np.concatenate([np.full(cohort.genotypes.n_samples, cohort.name in names) for cohort in self.cohorts])

    def label_samples(self) -> pd.Categorical:
        """Return the name of each sample's cohort."""
        codes = np.repeat(np.arange(len(self.cohorts)), [cohort.genotypes.n_samples for cohort in self.cohorts])
        return pd.Categorical.from_codes(codes, [cohort.name for cohort in self.cohorts])

    def compute_filter_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the samples that pass their cohort's filters, and of the variants that pass in all."""
        sample_masks = [
            np.isin(cohort.genotypes.sample_indices, cohort.filtered_genotypes.sample_indices)
            for cohort in self.cohorts
        ]
        variant_masks = [
            np.isin(source_indices, cohort.filtered_genotypes.variant_indices)
            for cohort, source_indices in zip(self.cohorts, self.source_variant_indices, strict=True)
        ]
        if not np.all(variant_masks, axis=0).any():
            raise InputError(f"No variant passes the filters in all of {self.genotypes.source.name}.")
        return np.concatenate(sample_masks), np.all(variant_masks, axis=0)

    def tabulate_frequencies(self) -> pd.DataFrame:
        """Return the variants that pass in every cohort, with their minor allele frequency in each."""
        _, variant_mask = self.compute_filter_masks()
        table = self.genotypes.variants[variant_mask].reset_index(drop=True)
        for cohort, source_indices in zip(self.cohorts, self.source_variant_indices, strict=True):
            genotypes = cohort.filtered_genotypes
            frequency = genotypes.center[np.searchsorted(genotypes.variant_indices, source_indices[variant_mask])] / 2
            table[f"maf_{cohort.name}"] = np.minimum(frequency, 1 - frequency)
        return table
