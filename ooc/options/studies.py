"""Options that are specific to study files."""

from collections.abc import Callable, Mapping
from typing import Any

from ooc.options.declare import (
    ChoiceParser,
    IntegerParser,
    ListParser,
    NumberParser,
    PathKind,
    declare_option,
    option_group,
    parse_boolean,
    parse_options,
    parse_sections,
    parse_string,
    parse_table,
)
from ooc.options.groups import FilterOptions, NameList, SelectionOptions, TableSource
from ooc.options.scoring import parse_genotype_source
from ooc.options.simulation import AncestrySimulationOptions, PopulationOptions

IN_SAMPLE = "in-sample"
AVERAGED = "averaged"


def _create_section_parser[T](cls: type[T], key: str) -> Callable[[Any], T]:
    """Return a parser of the table [`key`] into the option group `cls`."""

    def parse_section(value: Any) -> T:
        if isinstance(value, cls):
            return value
        raw_options = parse_sections({key: value})[key]
        return parse_options(cls, raw_options, f"{key}.")

    return parse_section


def _create_named_sections_parser[T](cls: type[T], key: str) -> Callable[[Any], dict[str, T]]:
    """Return a parser of the tables [`key`.NAME] into instances of the option group `cls`, by NAME."""

    def parse_named_sections(value: Any) -> dict[str, T]:
        if not isinstance(value, Mapping):
            raise ValueError(f"expected tables such as [{key}.NAME]")
        return {name: _create_section_parser(cls, f"{key}.{name}")(section) for name, section in value.items()}

    return parse_named_sections


def _parse_study_keys(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a table of the study's keys")
    return dict(value)


@option_group
class GroupingOptions:
    """Groups"""

    group: str | None = declare_option(
        None, "column of self-reported groups, such as ancestry", parse_string, metavar="COLUMN"
    )


@option_group
class CustomModelOptions:
    """A table [models.NAME]. Its other keys are settings of its predictor."""

    predictor: str | None = declare_option(None, "predictor to fit (default: only the added terms)", parse_string)
    adjust: NameList = declare_option(("pcs",), "terms that are covariates while fitting", ListParser(parse_string))
    add: NameList = declare_option(("pcs",), "terms added to the prediction", ListParser(parse_string))
    pruned: bool = declare_option(False, "use the LD-pruned variants only", parse_boolean)
    without: str | None = declare_option(
        None, "a grs model whose variants and their LD partners are excluded", parse_string
    )
    partner_r2: float = declare_option(
        0.2, "squared correlation above which a variant is a partner", NumberParser(0, 1)
    )
    conditional: bool = declare_option(False, "make the variants of `without` covariates while fitting", parse_boolean)
    plus: str | None = declare_option(None, "a grs model whose score is added before any scaling", parse_string)
    vary: str | None = declare_option(None, "a setting, each of whose values becomes a model NAME_VALUE", parse_string)
    members: NameList = declare_option((), "models to combine", ListParser(parse_string))
    combine: str = declare_option("stack", "how to combine them", ChoiceParser("stack", "best", "subfolds"))


@option_group
class RefitTableOptions:
    """A table [tables.NAME]: regressions of the trait on out-of-fold scores and terms."""

    models: NameList = declare_option(
        (), "each as `A + B`, or `A + B vs A` to name what it is tested against", ListParser(parse_string)
    )
    design: str = declare_option(IN_SAMPLE, "where the coefficients are fitted", ChoiceParser(IN_SAMPLE, AVERAGED))
    settings: str = declare_option(
        "last", "a row for the last setting of the scores, or for all", ChoiceParser("last", "all")
    )


@option_group
class CohortOptions(FilterOptions, SelectionOptions):
    """A table [cohorts.NAME]. Omitted keys are inherited from the top level of the study file."""

    genotypes: Any = declare_option(
        (), "a store or genotype files", parse_genotype_source, metavar="GENO", path=PathKind.GENOTYPES, repeatable=True
    )
    pheno: TableSource | None = declare_option(
        None, "table of traits and covariates", parse_table, metavar="FILE", path=PathKind.FILE
    )
    covar_file: TableSource | None = declare_option(
        None, "a second table, of covariates", parse_table, metavar="FILE", path=PathKind.FILE
    )


@option_group
class ExperimentOptions:
    """A table [experiments.NAME]."""

    test: NameList = declare_option((), "cohorts to predict", ListParser(parse_string))
    train: NameList = declare_option(
        (), "cohorts to train on (default: those tested, by cross-validation)", ListParser(parse_string)
    )
    validate: str = declare_option(
        "train", "across cohorts, the samples on which settings are tuned", ChoiceParser("train", "test")
    )
    model: NameList = declare_option((), "models (default: the study's)", ListParser(parse_string))


@option_group
class StudyFileOptions:
    """Study"""

    genotypes: Any = declare_option(
        (), "a store or genotype files", parse_genotype_source, metavar="GENO", path=PathKind.GENOTYPES, repeatable=True
    )
    title: str | None = declare_option(None, "heading of the report", parse_string, metavar="TEXT")
    dry_run: bool = declare_option(
        False, "check the study and print its stages, passes, time and memory", parse_boolean
    )
    reference_group: str | None = declare_option(
        None, "group that the others are compared with", parse_string, metavar="LABEL"
    )
    log_transform: NameList = declare_option(
        (), "traits to analyse as their logarithm", ListParser(parse_string), metavar="A,B", repeatable=True
    )
    square: NameList = declare_option(
        (), "covariates whose square is a covariate too", ListParser(parse_string), metavar="A,B", repeatable=True
    )
    adjust_within: str | None = declare_option(
        None, "column within whose levels traits are adjusted and standardised", parse_string, metavar="COLUMN"
    )
    remove_outliers: float | None = declare_option(
        None,
        "exclude samples beyond this many standard deviations, also from testing (biases accuracy upward; see --trim)",
        NumberParser(1),
        metavar="SD",
    )
    inner_folds: int | None = declare_option(
        None, "number of inner folds in each training set", IntegerParser(2), metavar="N"
    )
    tune: str = declare_option(
        "every-fold",
        "every-fold, or one-fold (biases accuracy upward)",
        ChoiceParser("every-fold", "one-fold"),
        metavar="WHERE",
    )
    heritability: bool = declare_option(False, "also estimate each trait's SNP heritability", parse_boolean)
    tables: Mapping[str, RefitTableOptions] | None = declare_option(
        None, "", _create_named_sections_parser(RefitTableOptions, "tables")
    )
    cohorts: Mapping[str, Mapping[str, Any]] | None = declare_option(None, "", parse_sections)  # of CohortOptions
    experiments: Mapping[str, ExperimentOptions] | None = declare_option(
        None, "", _create_named_sections_parser(ExperimentOptions, "experiments")
    )
    # Keys that override the study's when its inputs are simulated.
    stand_in: Mapping[str, Any] | None = declare_option(None, "", _parse_study_keys)
    simulate: PopulationOptions | None = declare_option(None, "", _create_section_parser(PopulationOptions, "simulate"))
    ancestry_simulation: AncestrySimulationOptions | None = declare_option(
        None, "", _create_section_parser(AncestrySimulationOptions, "ancestry_simulation")
    )
