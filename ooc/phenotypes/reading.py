"""Reading traits and covariates for a cohort."""

import re
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import pandas as pd

from ooc.engine.session import get_memory_budget
from ooc.errors import InputError
from ooc.formats.samples.sample_ids import IS_GENOTYPED
from ooc.formats.samples.sample_table import SampleTable, read_sample_table
from ooc.options.commands import TrainingOptions
from ooc.options.groups import PhenotypeOptions
from ooc.phenotypes.design import COVARIATES_TERM, PCS_TERM, Design, Trait, count_design_columns
from ooc.phenotypes.record_reading import get_random_terms, get_weight_column, has_repeated_records, read_records
from ooc.phenotypes.records import Records, TraitRecords
from ooc.run_record import add_counts, get_logger
from ooc.stats.regression import compute_gram_matrix, compute_whitening_matrix

logger = get_logger(__name__)

GROUP_TERM = "group"  # the term for the column that --group names
MAX_GROUP_COUNT = 100
UNKNOWN_GROUP = "unknown"
_BYTES_PER_CELL = 16  # of the work budget, for a cell as text and as float64
# Work budget in multiples of the design matrix: for any analysis, and in addition for logistic null models and folds.
_DESIGN_COPY_COUNT = 3
_LOGISTIC_COPY_COUNT = 2
_FOLD_COPY_COUNT = 1
_RECORD_COPY_COUNT = 2  # for the record-level mixed model


class LabelTable(Protocol):
    """The label columns (groups, families, strata) of a phenotype table, or of several cohorts' tables."""

    name: str
    columns: list[str]
    is_present: np.ndarray  # bool (samples,): the sample has a row in the table

    def read_labels(self, column: str) -> pd.Categorical: ...


@dataclass(frozen=True)
class PhenotypeData:
    """Trait values and covariate terms as read from the input tables, with one row per sample."""

    table: LabelTable  # aligned with the original samples: `select_rows` does not subset it
    values: pd.DataFrame  # a column for each trait
    is_binary: dict[str, bool]
    terms: dict[str, pd.DataFrame]  # the covariates, then PCs and any other terms
    # Set with repeated, weighted or grouped records, or a pedigree. `values` are then their means.
    records: Records | None = None

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the values and terms of `rows` (indices or a mask)."""
        terms = {name: frame.iloc[rows].reset_index(drop=True) for name, frame in self.terms.items()}
        records = self.records and self.records.select_samples(np.arange(len(self.values))[rows], len(self.values))
        return replace(self, values=self.values.iloc[rows].reset_index(drop=True), terms=terms, records=records)

    def add_term(self, name: str, frame: pd.DataFrame) -> Self:
        """Return a copy with the columns of `frame` as the term `name`."""
        return replace(self, terms={**self.terms, name: frame})

    def build_traits(self) -> list[Trait]:
        """Build the traits with their shared design. Raise InputError for a trait that leaves nothing to predict."""
        design = Design.from_intercept(len(self.values))
        for name, frame in self.terms.items():
            design = design.add_term(name, frame)
        traits = [
            Trait(
                name,
                np.where(design.is_complete, self.values[name], np.nan),
                is_binary,
                design,
                None if self.records is None else TraitRecords.from_records(self.records, name, design),
            )
            for name, is_binary in self.is_binary.items()
        ]
        for trait in traits:
            self._check_trait(trait)
        return traits

    def _check_trait(self, trait: Trait) -> None:
        """Raise InputError if `trait` has too few samples, is constant, or is a linear function of its design."""
        message_prefix = f"{self.table.name}: {trait.name}"
        matrix = trait.design.matrix
        values = trait.values[trait.is_observed]
        if len(values):
            whitening = compute_whitening_matrix(compute_gram_matrix(matrix, trait.is_observed))
        else:
            whitening = np.eye(matrix.shape[1])
        if len(values) < len(whitening) + 2:
            raise InputError(
                f"{message_prefix} is known, with all covariates, for {len(values)} genotyped samples: "
                f"too few for {matrix.shape[1] - 1} covariates and PCs."
            )
        if values.min() == values.max():
            raise InputError(f"{message_prefix} has the same value in all {len(values):,} samples that can be used.")
        centered = np.nan_to_num(trait.values - values.mean())
        residual = (centered - matrix @ (whitening.T @ (whitening @ (centered @ matrix))))[trait.is_observed]
        if np.linalg.norm(residual) < 1e-5 * np.linalg.norm(centered):
            raise InputError(
                f"{message_prefix} is fully determined by the covariates. Is it among them under another name?"
            )


def _read_covariates(options: PhenotypeOptions, table: SampleTable, covariate_table: SampleTable) -> pd.DataFrame:
    """Read the columns of --covar and --categorical, from `covariate_table` if it has them, else from `table`.

    Unless --covar names a column of the covariate file, all of its columns are used.
    """
    sources = dict.fromkeys(options.covar, table)
    if covariate_table is not table:
        names = [name for name in options.covar if covariate_table.find_column(name) or not table.find_column(name)]
        if not names:
            names = covariate_table.columns
            if not covariate_table.has_header:  # as plink2 names them, apart from the traits' PHENO1, PHENO2, ...
                names = [re.sub(r"^PHENO(?=\d+$)", "COVAR", name) for name in names]
        sources |= dict.fromkeys(names, covariate_table)

    categorical_names = set()
    for name in options.categorical:
        aliases = [
            covariate_name
            for covariate_name, source in sources.items()
            if (source.find_column(covariate_name) or covariate_name) == source.find_column(name)
        ]
        if not aliases:
            sources[name] = covariate_table if covariate_table.find_column(name) else table
        categorical_names.update(aliases or [name])

    trait_columns = {table.find_column(name) or name for name in options.trait}
    for name, source in sources.items():
        if name in options.trait or (source is table and table.find_column(name) in trait_columns):
            raise InputError(
                f"{name} is both a trait and a covariate (from {source.name}). List covariates with --covar."
            )
    column_count = len(options.trait) + len(sources)
    get_memory_budget().require_work_bytes(
        _BYTES_PER_CELL * len(table.is_present) * column_count, f"reading {column_count:,} traits and covariates"
    )
    table.load_columns([*options.trait, *(name for name, source in sources.items() if source is table)])
    covariate_table.load_columns(name for name, source in sources.items() if source is covariate_table)
    covariates = {
        name: source.read_covariate(name, categorical=name in categorical_names) for name, source in sources.items()
    }
    return pd.DataFrame(covariates, index=range(len(table.is_present)))


def _require_design_memory(options: PhenotypeOptions, phenotypes: PhenotypeData) -> None:
    """Raise InputError unless the design matrix, with the copies that the analysis makes of it, fits the budget."""
    column_count = 1 + sum(map(count_design_columns, phenotypes.terms.values()))
    column_count += options.pcs if isinstance(options.pcs, int) else 0
    sample_count = len(phenotypes.values)
    copy_count = _DESIGN_COPY_COUNT
    if any(phenotypes.is_binary.values()):
        copy_count += _LOGISTIC_COPY_COUNT
    if isinstance(options, TrainingOptions):
        copy_count += _FOLD_COPY_COUNT
    row_description = f"{sample_count:,} samples"
    if phenotypes.records is not None:
        sample_count = max(sample_count, len(phenotypes.records.sample_indices))
        column_count += count_design_columns(phenotypes.records.covariates)
        copy_count += _RECORD_COPY_COUNT
        row_description = f"{sample_count:,} records"
    get_memory_budget().require_work_bytes(
        8 * copy_count * sample_count * column_count,
        f"a design matrix of {row_description} and {column_count:,} columns (covariates, levels and PCs)",
    )


def build_group_term(table: LabelTable, column: str | None) -> pd.DataFrame:
    """Return the group labels in `column` as a term. Missing labels become `UNKNOWN_GROUP`, so no sample is dropped."""
    if column is None:
        raise InputError(f"The term {GROUP_TERM} needs the column that has the groups: give --group COLUMN.")
    labels = pd.Series(table.read_labels(column))
    if len(labels.cat.categories) > MAX_GROUP_COUNT:
        raise InputError(f"{table.name}: {column} has {labels.nunique():,} groups; the maximum is {MAX_GROUP_COUNT}.")
    if labels.hasnans:
        if UNKNOWN_GROUP not in labels.cat.categories:
            labels = labels.cat.add_categories([UNKNOWN_GROUP])
        labels = labels.fillna(UNKNOWN_GROUP)
    return labels.to_frame(column)


def _summarize_records(phenotypes: PhenotypeData, records: Records, covariates: pd.DataFrame) -> PhenotypeData:
    """Return `phenotypes` by sample: the means of `records`, with the samples' `covariates`."""
    means = records.compute_trait_means(len(covariates))
    is_binary = {name: is_coded and records.is_plain for name, is_coded in phenotypes.is_binary.items()}
    for name in (name for name in is_binary if is_binary[name] != phenotypes.is_binary[name]):
        logger.warning(
            f"{name}: with repeated, weighted or grouped records, it is analysed as a quantitative 0/1 trait"
        )
    return PhenotypeData(phenotypes.table, means, is_binary, {COVARIATES_TERM: covariates}, records)


def read_phenotype_data(
    options: PhenotypeOptions, samples: pd.DataFrame, *, has_group_term: bool = False
) -> PhenotypeData:
    """Read the traits and terms of `samples`. `has_group_term` adds the column `options.group` as a term."""
    if options.pheno is None:
        raise InputError("Give the table of traits with --pheno FILE, and its columns to analyse with --trait.")
    table = read_sample_table(options.pheno, samples, may_repeat=True)
    if not options.trait:
        other_columns = [get_weight_column(options), *get_random_terms(options)]
        trait_names = [
            name for name in table.columns if name not in map(table.find_column, filter(None, other_columns))
        ]
        if len(trait_names) != 1:
            raise InputError(f"Choose traits with --trait. {table.name} has: {', '.join(table.columns[:20])}.")
        options = replace(options, trait=trait_names)
    has_repeats = has_repeated_records(table, options)
    record_table = table.expand_repeats() if has_repeats else table
    sample_indices = table.joined_sample_indices if has_repeats else np.arange(len(samples))
    covariate_table = record_table
    if options.covar_file is not None:
        covariate_table = read_sample_table(options.covar_file, samples)
        covariate_table = covariate_table.select_samples(sample_indices) if has_repeats else covariate_table
    covariates = _read_covariates(options, record_table, covariate_table)
    traits = {name: record_table.read_trait(name, options.trait_type) for name in options.trait}  # type: ignore[arg-type]
    values = pd.DataFrame({name: values for name, (values, _) in traits.items()})
    is_binary_by_trait = {name: is_binary for name, (_, is_binary) in traits.items()}
    phenotypes = PhenotypeData(table, values, is_binary_by_trait, {COVARIATES_TERM: covariates})
    has_pedigree = getattr(options, "pedigree", None) is not None
    if has_repeats or has_pedigree or get_random_terms(options) or get_weight_column(options):
        tables = [record_table, covariate_table]
        records, covariates = read_records(options, tables, sample_indices, len(samples), values, covariates)
        phenotypes = _summarize_records(phenotypes, records, covariates)
    return finalize_phenotype_data(phenotypes, options, samples, has_group_term=has_group_term)


def finalize_phenotype_data(
    phenotypes: PhenotypeData, options: PhenotypeOptions, samples: pd.DataFrame, *, has_group_term: bool
) -> PhenotypeData:
    """Add any file of PCs and the group term to `phenotypes`, then validate the traits and record their counts."""
    if not isinstance(options.pcs, int):
        pcs = read_sample_table(options.pcs, samples).read_pcs()
        if IS_GENOTYPED in samples:  # a placeholder, until their PCs are imputed from their relatives'
            pcs.loc[~samples[IS_GENOTYPED].to_numpy()] = pcs.mean().to_numpy()
        phenotypes = phenotypes.add_term(PCS_TERM, pcs)
    if has_group_term:
        assert isinstance(options, TrainingOptions)
        phenotypes = phenotypes.add_term(GROUP_TERM, build_group_term(phenotypes.table, options.group))
    _require_design_memory(options, phenotypes)
    for trait in phenotypes.build_traits():
        sample_count = int(trait.is_observed.sum())
        dropped_count = int(phenotypes.values[trait.name].notna().sum()) - sample_count
        message = f"{trait.name}: {sample_count:,} samples"
        if trait.records and trait.records.records.has_repeats:
            message += f" with {len(trait.records.values):,} records"
        if dropped_count:
            message += f"; {dropped_count:,} more lack a covariate and are left out"
        logger.info(message)
        add_counts({f"{trait.name}.samples": sample_count, f"{trait.name}.lacking_covariates": dropped_count})
    return phenotypes
