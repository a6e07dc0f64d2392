"""Options that name GWAS summary statistics and their LD references."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ooc.errors import InputError
from ooc.options.declare import NumberParser, PathKind, declare_option, option_group, split_comma_separated
from ooc.options.groups import TableSource
from ooc.options.scoring import WeightLayoutOptions, parse_genotype_source, parse_weight_tables

SHARED_SETTINGS = {"sumstats_joint": "sumstats"}  # by predictor: the one whose settings it takes as defaults
_MIN_SAMPLE_SIZE = 10


class GwasSource(NamedTuple):
    """The inputs of one GWAS."""

    table: TableSource
    ld_reference: Any  # `Genotypes`, a tuple of file names, or None for the analysed genotypes
    sample_size: float | None  # None: read from the table, or inferred
    layout: WeightLayoutOptions = WeightLayoutOptions()


def _parse_ld_references(value: Any) -> tuple[Any, ...]:
    """Return a tuple, duplicates included, in which each item is `Genotypes` or a tuple of file names."""
    if isinstance(value, str) and not os.path.exists(value):  # noqa: PTH110
        value = split_comma_separated(value)
    return tuple(map(parse_genotype_source, value if isinstance(value, list | tuple) else [value]))


def _parse_sample_sizes(value: Any) -> tuple[float, ...]:
    """Return a tuple of sample sizes, duplicates included."""
    if isinstance(value, str):
        value = split_comma_separated(value)
    return tuple(map(NumberParser(_MIN_SAMPLE_SIZE), value if isinstance(value, Iterable) else [value]))


@option_group
class SumstatsOptions(WeightLayoutOptions):
    """Summary statistics"""

    sumstats: TableSource | Sequence[TableSource] = declare_option(
        (),
        "results of GWAS in other samples",
        parse_weight_tables,
        metavar="FILE,FILE",
        path=PathKind.FILES,
        repeatable=True,
    )
    ld_reference: Any = declare_option(
        (),
        "genotypes of the GWAS's ancestry, one set for all GWAS or one for each (default: the analysed genotypes)",
        _parse_ld_references,
        metavar="GENO",
        path=PathKind.GENOTYPES,
        repeatable=True,
    )
    sumstats_n: float | Sequence[float] = declare_option(
        (),
        "effective sample size, one for all GWAS or one for each (default: read from the file, or inferred)",
        _parse_sample_sizes,
        metavar="N",
        repeatable=True,
    )

    def list_gwas_sources(self) -> list[GwasSource]:
        """Pair each table of `sumstats` with its LD reference and sample size. Raise InputError if counts differ."""
        tables = parse_weight_tables(self.sumstats)
        references = _parse_ld_references(self.ld_reference)
        sample_sizes = _parse_sample_sizes(self.sumstats_n)
        if not tables and (references or sample_sizes):
            flag = "--ld-reference" if references else "--sumstats-n"
            raise InputError(f"{flag} describes a GWAS, but none is given. Add --sumstats FILE.")
        if len(sample_sizes) not in (0, 1, len(tables)):
            raise InputError(
                f"--sumstats-n has {len(sample_sizes)} values for the {len(tables)} files of --sumstats. "
                "Give one for all, or one for each."
            )
        if len(references) not in (0, 1, len(tables)):
            if not all(isinstance(reference, tuple) for reference in references):
                raise InputError(
                    f"--ld-reference has {len(references)} sets of genotypes for the {len(tables)} files of "
                    "--sumstats. Give one for all, or one for each."
                )
            references = (sum(references, ()),)  # the files of one reference, such as one per chromosome
        layout = WeightLayoutOptions(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(WeightLayoutOptions)}
        )
        return [
            GwasSource(
                table,
                references[index % len(references)] if references else None,
                sample_sizes[index % len(sample_sizes)] if sample_sizes else None,
                layout,
            )
            for index, table in enumerate(tables)
        ]
