"""Options for saving a model and for applying it."""

from ooc.options.declare import (
    ChoiceParser,
    NumberParser,
    PathKind,
    declare_option,
    option_group,
    parse_boolean,
    parse_string,
    parse_table_or_array,
)
from ooc.options.groups import FileName, SampleValues
from ooc.options.scoring import MIN_MATCHED_FRACTION, VariantMatchingOptions

EXPORT_FORMATS = ("pgs-catalog", "plink2")


@option_group
class ExportOptions:
    """Export"""

    export: FileName | None = declare_option(
        None, "also write the weights of the score to this file", parse_string, metavar="PATH"
    )
    export_format: str = declare_option(
        EXPORT_FORMATS[0], "pgs-catalog, or plink2 for its --score", ChoiceParser(*EXPORT_FORMATS), metavar="FORMAT"
    )
    export_ancestry: bool = declare_option(False, "include the PC terms in the exported weights", parse_boolean)
    build: str | None = declare_option(None, "genome build to record, such as GRCh38", parse_string, metavar="NAME")


@option_group
class NewSampleOptions(VariantMatchingOptions):
    """New samples"""

    pheno: SampleValues | None = declare_option(
        None,
        "table of the model's covariates, and of its trait to measure accuracy",
        parse_table_or_array,
        metavar="FILE",
        path=PathKind.FILE,
    )
    covar_file: SampleValues | None = declare_option(
        None, "a second table of covariates", parse_table_or_array, metavar="FILE", path=PathKind.FILE
    )
    min_matched: float = declare_option(
        MIN_MATCHED_FRACTION,
        "minimum fraction of the score's variance that must match",
        NumberParser(0, 1),
        metavar="FRACTION",
    )
    uncertainty: bool = declare_option(True, "skip score_sd and reliability", parse_boolean)
    coding_check: bool = declare_option(
        True, "accept markers without alleles even if their frequencies show another allele coding", parse_boolean
    )
