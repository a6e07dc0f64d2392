"""Turn the arrays and unnamed Series that Python callers give as options into tables with sample IDs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.options.groups import JobOptions

# The options that take arrays, and the prefixes of their numbered columns.
_COLUMN_PREFIXES = {"pheno": "PHENO", "covar_file": "COVAR", "pcs": "PC", "folds": "FOLD"}


def _name_columns(option_name: str, column_count: int, trait_names: tuple[str, ...]) -> list[str]:
    """Return the column names of an array: `trait_names` for a `pheno` that has one for each column, or numbers."""
    numbered_names = [f"{_COLUMN_PREFIXES[option_name]}{number + 1}" for number in range(column_count)]
    if option_name == "pheno" and len(trait_names) == column_count and not set(trait_names) & set(numbered_names):
        return list(trait_names)
    return numbered_names


def _label_array(name: str, array: np.ndarray, samples: pd.DataFrame, trait_names: tuple[str, ...]) -> pd.DataFrame:
    """Return `array`, of shape (samples,) or (samples, columns), as a table with the IDs of `samples`."""
    if len(array) != len(samples):
        raise InputError(
            f"{name} has shape {array.shape}, but the genotypes have {len(samples):,} samples. An array needs a row "
            "for each sample, in order. To join by ID, pass a Series or DataFrame indexed by sample ID."
        )
    matrix = array.reshape(len(array), -1)
    values = pd.DataFrame(matrix, columns=_name_columns(name, matrix.shape[1], trait_names))
    id_columns = ["FID", "IID"] if (samples["FID"] != "").any() else ["IID"]
    return pd.concat([samples[id_columns], values], axis=1)


def label_sample_values[Options: JobOptions](
    options: Options, genotypes: Genotypes, trait_names: tuple[str, ...] = ()
) -> Options:
    """Return `options` with each array labelled by the samples of `genotypes`, and each Series named.

    Without `trait`, every column of a `pheno` array that is not a covariate is a trait. `trait_names` stands for
    `trait` on a command that has no such option.
    """
    trait_names = tuple(getattr(options, "trait", trait_names))
    changes: dict[str, Any] = {}
    for name in _COLUMN_PREFIXES:
        value = getattr(options, name, None)
        if isinstance(value, pd.Series) and value.name is None:
            changes[name] = value.rename(_name_columns(name, 1, trait_names)[0])
        elif isinstance(value, np.ndarray):
            changes[name] = _label_array(name, value, genotypes.samples, trait_names)
            if name == "pheno" and hasattr(options, "trait") and not trait_names:
                other_columns = {"FID", "IID", *getattr(options, "covar", ()), *getattr(options, "categorical", ())}
                changes["trait"] = tuple(column for column in changes[name] if column not in other_columns)
    return replace(options, **changes) if changes else options
