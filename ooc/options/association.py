"""Options of the mixed model in `gwas`."""

from typing import Any

from ooc.options.declare import PathKind, declare_option, option_group, parse_boolean
from ooc.options.scoring import parse_genotype_source


@option_group
class MixedModelOptions:
    """Mixed model"""

    mixed: bool | None = declare_option(
        None, "test against a mixed model (default: if many samples have close relatives, unless --pcs)", parse_boolean
    )
    model_genotypes: Any = declare_option(
        None,
        "fit the mixed model on these genotypes of the same samples, such as array variants",
        parse_genotype_source,
        metavar="GENO",
        path=PathKind.GENOTYPES,
        repeatable=True,
    )
