"""Deciding whether the rows of a phenotype table are repeated records, and reading their weights and random effects."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import normalize_column_name
from ooc.formats.samples.sample_table import SampleTable
from ooc.options.groups import PhenotypeOptions
from ooc.phenotypes.records import Records
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_MIN_REPEATED_FRACTION = 0.2  # of the samples: with fewer, several rows for one may be an accident
_MIN_REPEAT_COUNT = 5
_DESIGN_COLUMN = re.compile(
    r".*(year|season|env(ironment)?|loc(ation)?|trial|block|rep(licate|lication)?|plot|harvest|parity|lactation|visit)"
    r"(id|no|number|code|name)?"
)
_INTERACTION_SEPARATOR = ":"


def get_random_terms(options: PhenotypeOptions) -> Sequence[str]:
    return tuple(dict.fromkeys(getattr(options, "random", ())))


def get_weight_column(options: PhenotypeOptions) -> str | None:
    return getattr(options, "record_weights", None)


def _split_term(term: str, tables: Sequence[SampleTable]) -> list[str]:
    """Return the column names of a random effect: `term` itself if one of `tables` has it, or else its factors."""
    return [term] if any(table.find_column(term) for table in tables) else term.split(_INTERACTION_SEPARATOR)


def has_repeated_records(table: SampleTable, options: PhenotypeOptions) -> bool:
    """Return whether a sample's rows in `table` are separate records. Raise InputError if they may be an accident.

    They are if --record-weights is given, if many samples have rows that differ, or if a column of the trial's design
    that the options name tells the rows apart. Otherwise identical rows count once.
    """
    repeated_samples = table.repeated_sample_indices
    if not len(repeated_samples):
        return False
    random_columns = [name for term in get_random_terms(options) for name in _split_term(term, [table])]
    covariates = [*options.covar, *options.categorical]
    weight_column = get_weight_column(options)
    table.load_columns(
        filter(table.find_column, [*options.trait, *covariates, *random_columns, *filter(None, [weight_column])])
    )
    is_different = table.find_different_repeats()
    if not is_different.any():
        logger.info(f"{table.name}: {len(repeated_samples):,} repeated rows count once")
        return False
    has_pedigree = getattr(options, "pedigree", None) is not None
    design_columns = random_columns + [
        name for name in covariates if has_pedigree or _DESIGN_COLUMN.fullmatch(normalize_column_name(name))
    ]
    is_explained = table.find_different_repeats(list(filter(table.find_column, design_columns)))
    sample_count = int(table.is_present.sum())
    repeated_count = len(np.unique(repeated_samples[is_different]))
    is_common = repeated_count >= max(_MIN_REPEATED_FRACTION * sample_count, min(_MIN_REPEAT_COUNT, sample_count), 2)
    explained_count = int(is_explained.sum())
    is_designed = explained_count >= _MIN_REPEAT_COUNT or (
        bool(random_columns or has_pedigree) and explained_count == is_different.sum()
    )
    if not (weight_column or is_common or is_designed):
        table.check_repeated_rows(
            f" Only {repeated_count:,} of {sample_count:,} samples have rows that differ. If those are repeated "
            "records, name the column that tells them apart with --random, or give --record-weights."
        )
    message = (
        f"{table.name}: {repeated_count:,} of {sample_count:,} samples have several rows, which are taken as repeated "
        "records"
    )
    if weight_column or (is_common and explained_count):
        logger.info(message)
    else:
        logger.warning(f"{message}. If they are accidental duplicates, keep one row for each sample.")
    if identical_count := int((~is_different).sum()):
        logger.info(f"{table.name}: {identical_count:,} rows equal their sample's first row, and are records too")
    return True


def _read_levels(term: str, tables: Sequence[SampleTable], trait_names: Sequence[str]) -> np.ndarray:
    """Return each record's level of the random effect `term`, or -1. The first of `tables` with a column gives it."""
    levels = np.zeros(len(tables[0].is_present), np.int64)
    is_missing = np.zeros(len(levels), bool)
    for name in _split_term(term, tables):
        table = next((table for table in tables if table.find_column(name)), tables[0])
        if table is tables[0] and table.find_column(name) in trait_names:
            raise InputError(f"{name} is both a trait and a random effect (from {table.name}).")
        labels = table.read_labels(name)
        is_missing |= labels.isna()
        levels = np.unique(levels * (len(labels.categories) + 1) + labels.codes + 1, return_inverse=True)[1]
    if is_missing.all():
        raise InputError(f"--random {term}: no sample has a value in {tables[0].name}.")
    return np.where(is_missing, -1, levels)


def _read_weights(table: SampleTable, column: str, trait_names: Sequence[str]) -> np.ndarray:
    """Return each record's weight, with NaN for one that is missing or 0."""
    if table.find_column(column) in trait_names:
        raise InputError(f"{column} is both a trait and --record-weights (from {table.name}).")
    weights = table.read_numbers(column)
    if (weights < 0).any():
        index = int((weights < 0).argmax())
        raise InputError(f"{table.describe_row(index)} {column} = {weights[index]:g}, but a weight cannot be negative.")
    if not (weights > 0).any():
        raise InputError(f"--record-weights {column}: no record of {table.name} has a weight above 0.")
    return np.where(weights > 0, weights, np.nan)


def _drop_unidentified_effects(records: Records) -> None:
    """Remove the random effects that another variance already covers, with a message."""
    record_count = len(records.sample_indices)
    sample_count = len(np.unique(records.sample_indices))
    for term, levels in list(records.groups.items()):
        level_count = len(np.unique(levels))
        pair_count = len(np.unique(records.sample_indices * (levels.max(initial=0) + 1) + levels))
        if level_count == 1:
            reason = "has one level, so it is part of the mean"
        elif level_count == record_count and records.weights is None:
            reason = "has a level for each record, so it is part of the residual"
        elif level_count == sample_count == pair_count < record_count:
            reason = "has a level for each sample, so it is the permanent-environment effect, which is always fitted"
        else:
            logger.info(f"Random effect {term}: {level_count:,} levels")
            continue
        logger.warning(f"--random {term} {reason}")
        del records.groups[term]


def read_records(
    options: PhenotypeOptions,
    tables: Sequence[SampleTable],
    sample_indices: np.ndarray,
    sample_count: int,
    values: pd.DataFrame,
    covariates: pd.DataFrame,
) -> tuple[Records, pd.DataFrame]:
    """Return the usable records, and those of the `covariates` that are constant within each sample, by sample.

    `tables` are --pheno and any --covar-file. Like `values` and `covariates`, they have a row for each record, whose
    sample is in `sample_indices`.
    """
    trait_names = [tables[0].find_column(name) or name for name in values]
    groups = {term: _read_levels(term, tables, trait_names) for term in get_random_terms(options)}
    if fixed_terms := [term for term in groups if term.casefold() in map(str.casefold, covariates)]:
        if options.covar_file is None or options.covar:
            raise InputError(f"{fixed_terms[0]} is both a covariate and in --random. Choose one of the two.")
        covariates = covariates[[name for name in covariates if name.casefold() not in map(str.casefold, fixed_terms)]]
    weight_column = get_weight_column(options)
    weights = _read_weights(tables[0], weight_column, trait_names) if weight_column else None
    has_value = values.notna().any(axis=1).to_numpy()
    is_usable = np.ones(len(values), bool)  # whichever traits are analysed, so that none affects another's model
    requirements = {
        "covariate": covariates.notna().all(axis=1).to_numpy(),
        "level": np.all([levels >= 0 for levels in groups.values()], axis=0),
        "weight": np.True_ if weights is None else ~np.isnan(weights),
    }
    for name, is_met in requirements.items():
        if dropped_count := int((has_value & is_usable & ~is_met).sum()):
            logger.warning(f"{tables[0].name}: {dropped_count:,} records lack a {name} and are left out")
            add_counts({f"records_lacking_{name}": dropped_count})
        is_usable &= is_met
    add_counts({"records": int((has_value & is_usable).sum())})

    if not is_usable.any():
        raise InputError(f"{tables[0].name}: no record has every covariate, random effect and weight.")

    by_sample = covariates[is_usable].groupby(sample_indices[is_usable], observed=True)
    varying_names = [name for name in covariates if by_sample[name].nunique().max() > 1]
    if varying_names:
        logger.info(f"These covariates vary within samples, so they apply to records: {', '.join(varying_names)}")
    records = Records(sample_indices, values, covariates[varying_names], weights, groups).select_records(is_usable)
    _drop_unidentified_effects(records)
    sample_covariates = by_sample.first().drop(columns=varying_names).reindex(range(sample_count))
    return records.select_records(has_value[is_usable]), sample_covariates.reset_index(drop=True)
