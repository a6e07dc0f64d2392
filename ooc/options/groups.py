"""Groups of options. Each stage takes the group that it needs, and `commands` combines the groups by inheritance.

The docstring of a group that a command inherits, here and in the other modules, is its heading in --help.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from ooc.options.declare import (
    ChoiceParser,
    CountOrTableParser,
    IntegerParser,
    ListParser,
    NumberParser,
    PathKind,
    declare_option,
    option_group,
    parse_boolean,
    parse_sections,
    parse_string,
    parse_table,
    parse_table_or_array,
)
from ooc.options.resources import ResourceOptions

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

type FileName = str | PathLike[str]
type TableSource = FileName | pd.DataFrame
type SampleValues = TableSource | pd.Series | np.ndarray  # an array has a row for each sample, in order


class PcScores(Protocol):
    """The result of `ooc.pca`."""

    @property
    def scores(self) -> pd.DataFrame: ...


type NameList = Sequence[str]  # or one comma-separated string

DEFAULT_PC_COUNT = 10  # of gwas and reml


def _parse_chromosome(value: Any) -> str:
    """Return a chromosome's name or number, or a range of numbers, as a string."""
    return str(value) if isinstance(value, Integral) else parse_string(value)


def _parse_regions(value: Any) -> Any:
    """Return a file name, a pandas object, or ranges as one comma-separated string."""
    return ",".join(map(parse_string, value)) if isinstance(value, list | tuple) else parse_table(value)


@option_group
class JobOptions(ResourceOptions):
    """Output"""

    command_name: ClassVar[str] = "job"  # as on the command line; output manifests record it
    computes_products: ClassVar[bool] = True  # whether the memory plan includes columns for Z'V and ZW
    plans_own_memory: ClassVar[bool] = False  # whether the command calls `plan_memory` itself, after reading traits

    out: FileName | None = declare_option(None, "output path", parse_string)
    cache: FileName | None = declare_option(
        None,
        "directory for converted genotypes (default: .ooc-cache beside the output)",
        parse_string,
        metavar="DIR",
        path=PathKind.DIRECTORY,
    )
    ploidy: int | None = declare_option(
        None,
        "copies of each chromosome, for a matrix of dosages (default: 2, or as the calls show)",
        IntegerParser(1),
        metavar="N",
    )
    seed: int = declare_option(1, "seed of all random number generators", IntegerParser(), metavar="N")


@option_group
class SelectionOptions:
    """Selection"""

    keep: TableSource | None = declare_option(
        None, "use only these samples", parse_table, metavar="FILE", path=PathKind.FILE
    )
    remove: TableSource | None = declare_option(
        None, "exclude these samples", parse_table, metavar="FILE", path=PathKind.FILE
    )
    extract: TableSource | None = declare_option(
        None, "use only these variants", parse_table, metavar="FILE", path=PathKind.FILE
    )
    exclude: TableSource | None = declare_option(
        None, "exclude these variants", parse_table, metavar="FILE", path=PathKind.FILE
    )
    chr: Sequence[str | int] | int = declare_option(
        (),
        "use only these chromosomes, such as 1-22,X; the filters then keep any sex chromosomes listed",
        ListParser(_parse_chromosome),
        metavar="LIST",
        repeatable=True,
    )
    region: TableSource | Sequence[str] | None = declare_option(
        None,
        "use only these regions: a BED file, a file of CHROM START END, or text such as 6:25000000-34000000",
        _parse_regions,
        metavar="FILE",
        path=PathKind.IDS_OR_FILE,
        repeatable=True,
    )


@option_group
class FilterOptions:
    """Quality control"""

    maf: float | None = declare_option(None, "minimum minor allele frequency (standard: 0.01)", NumberParser(0, 0.5))
    geno: float | None = declare_option(
        None, "maximum missing rate of a variant (standard: 0.1, higher if few variants pass)", NumberParser(0, 1)
    )
    mind: float | None = declare_option(
        None, "maximum missing rate of a sample (standard: 0.1, higher if over 5% of samples fail)", NumberParser(0, 1)
    )
    hwe: float | None = declare_option(
        None, "minimum Hardy-Weinberg p-value (standard: no filter)", NumberParser(0, 1), metavar="P"
    )
    min_info: float | None = declare_option(
        None,
        "minimum imputation quality: the file's INFO, R2 or DR2, or else computed (standard: no filter)",
        NumberParser(0, 1),
        metavar="X",
    )
    ambiguous: bool = declare_option(True, "exclude strand-ambiguous (A/T and C/G) SNPs", parse_boolean)
    autosomes: int | None = declare_option(
        None,
        "chromosomes numbered above N are sex chromosomes or MT (default: inferred from the data)",
        IntegerParser(1),
        metavar="N",
    )
    qc: bool = declare_option(
        True, "skip the standard filters: use every sample and polymorphic variant", parse_boolean
    )


@option_group
class LdWindowOptions:
    """LD pruning"""

    window_kb: float | None = declare_option(
        None,
        "maximum distance between compared variants (default: 500, or 50 variants if that is wider)",
        NumberParser(0, 1e9, inclusive=False),
        metavar="KB",
    )
    r2: float = declare_option(
        0.2, "maximum squared correlation between retained variants in a window", NumberParser(0, 1)
    )


@option_group
class PruningOptions(LdWindowOptions):
    """LD pruning"""

    prune: bool = declare_option(True, "use unpruned variants for PCs and prs", parse_boolean)


@option_group
class PhenotypeOptions:
    """Traits"""

    pheno: SampleValues | None = declare_option(
        None, "table of traits and covariates", parse_table_or_array, metavar="FILE", path=PathKind.FILE
    )
    trait: NameList = declare_option(
        (), "trait columns to analyse", ListParser(parse_string), metavar="A,B", repeatable=True
    )
    trait_type: str = declare_option(
        "auto", "auto, quantitative or binary", ChoiceParser("auto", "quantitative", "binary"), metavar="TYPE"
    )
    covar: NameList = declare_option(
        (),
        "columns to adjust for (default: all of --covar-file)",
        ListParser(parse_string),
        metavar="A,B",
        repeatable=True,
    )
    covar_file: SampleValues | None = declare_option(
        None, "a second table, of covariates", parse_table_or_array, metavar="FILE", path=PathKind.FILE
    )
    categorical: NameList = declare_option(
        (), "covariates whose numbers are category codes", ListParser(parse_string), metavar="A,B", repeatable=True
    )
    pcs: int | SampleValues | PcScores = declare_option(
        0,
        "number of PCs to compute, or a file of PCs",
        CountOrTableParser(0),
        metavar="N|FILE",
        path=PathKind.NUMBER_OR_FILE,
    )


@option_group
class DefaultPcOptions(PhenotypeOptions):
    """Traits"""

    pcs: int | SampleValues | PcScores | None = declare_option(
        None,
        f"number of PCs to compute, or a file of PCs (default: {DEFAULT_PC_COUNT}, or 0 if some covariates are PCs)",
        CountOrTableParser(0),
        metavar="N|FILE",
        path=PathKind.NUMBER_OR_FILE,
    )


@option_group
class PlotOptions:
    """Output"""

    plots: bool = declare_option(True, "skip the Manhattan and QQ plots", parse_boolean)


@option_group
class ModelingOptions(PhenotypeOptions):
    """Models and validation"""

    pcs: int | SampleValues | PcScores = declare_option(
        5,
        "number of PCs to compute, or a file of PCs",
        CountOrTableParser(0),
        metavar="N|FILE",
        path=PathKind.NUMBER_OR_FILE,
    )
    model: NameList = declare_option(
        (),
        "models, each with the suffix .adj or .unadj, or none",
        ListParser(parse_string),
        metavar="A,B",
        repeatable=True,
    )
    folds: int | SampleValues = declare_option(
        10,
        "number of folds, family to keep relatives together, or a file of FID IID fold",
        CountOrTableParser(3),
        metavar="N|family|FILE",
        path=PathKind.NUMBER_OR_FILE,
    )
    trim: float | None = declare_option(
        None,
        "train without outliers beyond this many standard deviations, after adjusting for covariates",
        NumberParser(1),
        metavar="SD",
    )
    transform: str = declare_option(
        "none", "none, or rank to train on normal scores of the trait", ChoiceParser("none", "rank"), metavar="NAME"
    )
    settings: Mapping[str, Mapping[str, Any]] | None = declare_option(None, "", parse_sections)
