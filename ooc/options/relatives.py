"""Options about relationships between samples."""

from ooc.options.declare import (
    ChoiceParser,
    IntegerParser,
    NumberParser,
    declare_option,
    option_group,
    parse_boolean,
    parse_string,
)

# KING's lower limit for third-degree relatives is 2 ** -4.5 = 0.0442. This is its customary rounding.
THIRD_DEGREE_KINSHIP = 0.044
MIN_RELATIONSHIP = 0.1  # for a training sample to count as a relative; raised if sampling noise reaches it
FAMILY_FOLDS = "family"  # the value of --folds that keeps relatives together


@option_group
class GrmOutputOptions:
    """Matrix"""

    format: str = declare_option(
        "gcta", "gcta for its binary files, or zarr", ChoiceParser("gcta", "zarr"), metavar="NAME"
    )


@option_group
class KinshipCutoffOptions:
    """Pairs"""

    cutoff: float = declare_option(THIRD_DEGREE_KINSHIP, "minimum kinship of a related pair", NumberParser(-1, 0.5))


@option_group
class RelativeOptions:
    """Relatives"""

    relatives: bool = declare_option(
        False, "compare accuracy with and without a relative in training, even in a large cohort", parse_boolean
    )
    relative_threshold: float | None = declare_option(
        None,
        f"minimum relationship of such a relative (default: {MIN_RELATIONSHIP}, higher if noise reaches that)",
        NumberParser(0, 2, inclusive=False),
    )
    families: str | None = declare_option(
        None,
        "FID, or a column of --pheno, for accuracy within families and for --folds family "
        "(default: FID for accuracy if it groups samples, else inferred from the genotypes)",
        parse_string,
        metavar="COLUMN",
    )
    family_cutoff: float | None = declare_option(
        None,
        f"minimum kinship that joins two samples in a family "
        f"(default: {THIRD_DEGREE_KINSHIP}, higher if noise reaches that)",
        NumberParser(0.01, 0.5),
    )
    family_folds: int = declare_option(10, "number of family folds", IntegerParser(3), metavar="N")
