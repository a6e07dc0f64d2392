"""Options for scoring and for projecting on a panel."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from ooc.errors import InputError
from ooc.options.declare import (
    ChoiceParser,
    ListParser,
    NumberParser,
    PathKind,
    declare_option,
    option_group,
    parse_string,
    parse_table,
)
from ooc.options.groups import ModelingOptions, NameList, TableSource

MIN_MATCHED_FRACTION = 0.75


def _rename_gwas_columns(value: Any) -> Any:
    """Return a table from `ooc.gwas` with the standard column names of weights. Return any other `value` unchanged."""
    columns = set(getattr(value, "columns", ()))
    if not columns >= {"ref", "alt", "beta", "log10_p"} or "effect_allele" in columns:
        return value
    column_names = {"alt": "effect_allele", "alt_freq": "effect_allele_frequency", "log10_p": "neg_log10_p"}
    # An array without alleles has "." for ALT, which would be read as a missing value.
    renamed = value.assign(other_allele=value["ref"], alt=value["alt"].replace(".", "ALT"), log10_p=-value["log10_p"])
    return renamed.rename(columns=column_names)


def parse_weight_tables(value: Any) -> tuple[Any, ...]:
    """Return file names or DataFrames of weights."""
    return tuple(map(_rename_gwas_columns, parse_tables(value)))


def parse_tables(value: Any) -> tuple[Any, ...]:
    """Return file names or pandas objects. A string is split at commas, unless it names an existing file."""
    if isinstance(value, list | tuple):
        return tuple(map(parse_table, value))
    if isinstance(value, str) and not os.path.exists(value):  # noqa: PTH110
        return ListParser(parse_string)(value)
    return (parse_table(value),)


def parse_genotype_source(value: Any) -> Any:
    """Return a `Genotypes` object unchanged, or else a tuple of file names."""
    return value if hasattr(value, "n_variants") else tuple(map(parse_string, parse_tables(value)))


@option_group
class VariantMatchingOptions:
    """Weights"""

    match_by: str = declare_option(
        "auto",
        "auto, or position or id to match variants by that alone",
        ChoiceParser("auto", "position", "id"),
        metavar="KEY",
    )


@option_group
class WeightLayoutOptions(VariantMatchingOptions):
    """Weights"""

    weight_columns: NameList = declare_option(
        (),
        "weight columns of those files (default: the format's standard column, or else all)",
        ListParser(parse_string),
        metavar="A,B",
        repeatable=True,
    )
    effect_allele_column: str | None = declare_option(
        None,
        "effect allele column of those files (default: the format's standard column)",
        parse_string,
        metavar="NAME",
    )
    weight_scale: str = declare_option(
        "auto", "auto, beta, or ratio to take the natural log", ChoiceParser("auto", "beta", "ratio"), metavar="SCALE"
    )


@option_group
class WeightOptions(WeightLayoutOptions):
    """Weights"""

    weights: TableSource | Sequence[TableSource] = declare_option(
        (),
        "PGS Catalog scoring files, GWAS results or plain lists of weights",
        parse_weight_tables,
        metavar="FILE,FILE",
        path=PathKind.FILES,
        repeatable=True,
    )
    min_matched: float = declare_option(
        MIN_MATCHED_FRACTION,
        "minimum fraction of a file's variants that must match",
        NumberParser(0, 1),
        metavar="FRACTION",
    )


@option_group
class ExternalModelOptions(ModelingOptions, WeightOptions):
    """Models and validation"""

    def __post_init__(self) -> None:
        """Copy each of the `WeightOptions` that is not at its default into `settings["external"]`."""
        defaults = {field.name: field.default for field in dataclasses.fields(WeightOptions)}
        changed_values = {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}
        layout_names = {field.name for field in dataclasses.fields(WeightLayoutOptions)}
        if not changed_values or (getattr(self, "sumstats", None) and changed_values.keys() <= layout_names):
            return
        settings = dict(self.settings or {})
        has_custom_models = "models" in settings or getattr(self, "experiments", None)
        joins_default_models = not self.model and "weights" in changed_values
        if not (has_custom_models or joins_default_models) and not any(
            name.partition(".")[0] == "external" for name in self.model
        ):
            flag = next(iter(changed_values)).replace("_", "-")
            raise InputError(f"--{flag} configures the model external. Add it, as in --model external,gblup,stack.")
        settings["external"] = {**settings.get("external", {}), **changed_values}
        object.__setattr__(self, "settings", settings)


@option_group
class PanelOptions:
    """PCs from a reference panel"""

    panel: Any = declare_option(
        None,
        "project on the PCs of these genotypes, or on the PREFIX.loadings.tsv of an earlier `ooc pca`",
        parse_genotype_source,
        metavar="GENO",
        path=PathKind.GENOTYPES,
        repeatable=True,
    )
