"""The parsed traits, covariates and labels of a study's cohorts, concatenated in the order of the cohorts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ooc.errors import InputError, format_suggestion
from ooc.formats.samples.sample_table import MAX_LEVEL_COUNT, get_natural_sort_key, normalize_label
from ooc.options.commands import StudyOptions
from ooc.phenotypes.design import COVARIATES_TERM
from ooc.phenotypes.reading import PhenotypeData
from ooc.pipeline.holdout import COHORT
from ooc.run_record import add_counts
from ooc.study.cohorts import StudyCohort


def _read_labels(cohort: StudyCohort, column: str) -> pd.Categorical:
    """Return `column` as labels: the cohort's name, a sample ID, a covariate, or a column of the phenotype table."""
    samples = cohort.genotypes.samples
    covariates = cohort.phenotypes.terms[COVARIATES_TERM]
    if column == COHORT and cohort.name:
        return pd.Categorical([cohort.name] * len(samples))
    if column == "FID":
        return pd.Categorical(samples["FID"].mask(samples["FID"] == ""))
    if column not in covariates:
        return cohort.phenotypes.table.read_labels(column)
    if covariates[column].dtype == "category":
        return pd.Categorical(covariates[column])
    return pd.Categorical(covariates[column].map("{:.15g}".format, na_action="ignore"))


def _concatenate_labels(cohort_labels: Sequence[pd.Categorical], column: str) -> pd.Categorical:
    """Concatenate `cohort_labels`. Raise InputError for two spellings of one label."""
    levels = pd.Index(
        sorted({level for labels in cohort_labels for level in labels.categories}, key=get_natural_sort_key),
        dtype="str",
    )
    if len(levels) <= MAX_LEVEL_COUNT and (keys := levels.map(normalize_label)).has_duplicates:
        first, second = levels[keys == keys[keys.duplicated()][0]][:2]
        raise InputError(
            f"The cohorts' {column} has both {first[:60]!r} and {second[:60]!r}. "
            "Spell them alike if they are one category, and rename one if they are two."
        )
    return pd.Categorical.from_codes(
        np.concatenate([labels.set_categories(levels).codes for labels in cohort_labels]), levels
    )


class PooledLabelTable:
    """A `LabelTable` over the samples of all `cohorts`."""

    def __init__(self, cohorts: Sequence[StudyCohort]) -> None:
        self._cohorts = cohorts
        self.name = ", ".join(dict.fromkeys(cohort.phenotypes.table.name for cohort in cohorts))
        self.columns = cohorts[0].phenotypes.table.columns
        self.is_present = np.ones(sum(cohort.genotypes.n_samples for cohort in cohorts), bool)

    def read_labels(self, column: str) -> pd.Categorical:
        return _concatenate_labels([_read_labels(cohort, column) for cohort in self._cohorts], column)


def _pool_covariates(cohorts: Sequence[StudyCohort], options: StudyOptions) -> pd.DataFrame:
    """Concatenate the sample-level covariates of `cohorts`."""
    frames = [cohort.phenotypes.terms[COVARIATES_TERM] for cohort in cohorts]
    covariates = pd.concat(frames, ignore_index=True)
    for name in frames[0]:
        if name == COHORT and options.cohorts and COHORT in (options.group, options.adjust_within, options.families):
            covariates[name] = PooledLabelTable(cohorts).read_labels(COHORT)
        elif frames[0][name].dtype == "category":
            covariates[name] = _concatenate_labels([pd.Categorical(frame[name]) for frame in frames], str(name))
    return covariates


def _append_squares(covariates: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return `covariates` with the centered square of each column that is in `names`."""
    columns = [covariates[name] for name in names if name in covariates]
    return covariates.assign(**{f"{column.name}^2": (column - column.mean()) ** 2 for column in columns})


def _check_squared_names(names: Sequence[str], frames: Sequence[pd.DataFrame]) -> None:
    """Raise InputError unless each of `names` is a numeric column of one of `frames`."""
    numeric_names = [str(name) for frame in frames for name in frame.select_dtypes(exclude="category")]
    for name in names:
        if name not in numeric_names:
            raise InputError(
                f"square has {name!r}, which is not a numeric covariate. {format_suggestion(name, numeric_names)}"
            )


def pool_phenotypes(cohorts: Sequence[StudyCohort], options: StudyOptions) -> PhenotypeData:
    """Return the traits and covariates of all `cohorts`. Raise InputError if they are coded differently."""
    first = cohorts[0]
    for cohort in cohorts:
        if cohort.phenotypes.records is not None and options.cohorts:
            raise InputError(
                f"{cohort.phenotypes.table.name}: repeated records, record_weights and random cannot be combined with "
                "cohorts. Give one genotypes file, and choose the test samples with test."
            )
        if cohort.column_types != first.column_types:
            raise InputError(
                f"The cohorts {first.name} and {cohort.name} differ in their traits or covariates, or in which of "
                "them are binary or text. Code them alike."
            )
    values = pd.concat([cohort.transformed_phenotypes.values for cohort in cohorts], ignore_index=True)
    is_binary = first.phenotypes.is_binary
    for name in is_binary:
        if is_binary[name]:
            case_count = int(values[name].eq(1).sum())
            control_count = int(values[name].eq(0).sum())
            add_counts({f"{name}.cases": case_count, f"{name}.controls": control_count})
    covariates = _pool_covariates(cohorts, options)
    records = first.transformed_phenotypes.records
    _check_squared_names(options.square, [covariates, records.covariates] if records else [covariates])
    records = records and replace(records, covariates=_append_squares(records.covariates, options.square))
    terms = {COVARIATES_TERM: _append_squares(covariates, options.square)}
    return PhenotypeData(PooledLabelTable(cohorts), values, is_binary, terms, records)
