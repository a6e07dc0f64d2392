"""Options for pedigrees and for tables with several records of a sample."""

from ooc.options.declare import ListParser, PathKind, declare_option, option_group, parse_string, parse_table
from ooc.options.groups import NameList, TableSource


@option_group
class RecordOptions:
    """Records"""

    record_weights: str | None = declare_option(
        None,
        "column of --pheno with each record's weight: its residual variance is proportional to 1 / weight",
        parse_string,
        metavar="COLUMN",
    )
    random: NameList = declare_option(
        (),
        "columns to fit as random effects, such as blocks or contemporary groups; A:B is B within A",
        ListParser(parse_string),
        metavar="A,B",
        repeatable=True,
    )


@option_group
class PedigreeOptions:
    """Pedigree"""

    pedigree: TableSource | None = declare_option(
        None,
        "table of animal, sire and dam: adds ungenotyped animals, and makes gblup single-step",
        parse_table,
        metavar="FILE",
        path=PathKind.FILE,
    )
