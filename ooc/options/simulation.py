"""Options for simulated cohorts."""

from collections.abc import Mapping, Sequence
from typing import Any

from ooc.options.declare import (
    ChoiceParser,
    IntegerParser,
    ListParser,
    NumberParser,
    declare_option,
    option_group,
    parse_options,
    parse_sections,
)


@option_group
class TraitArchitectureOptions:
    """A simulated trait. Fractions of variance exclude the effects of sex and age."""

    h2: float = declare_option(
        0.5, "fraction of variance explained by the variants, within populations", NumberParser(0, 1)
    )
    causal: float = declare_option(0.02, "fraction of variants with an effect", NumberParser(0, 1))
    major: int = declare_option(0, "number of additional variants with a large effect", IntegerParser())
    major_share: float = declare_option(0.3, "fraction of h2 explained by the large effects", NumberParser(0, 1))
    ancestry: float = declare_option(
        0.04, "fraction of variance from population differences that the variants do not explain", NumberParser(0, 1)
    )
    prevalence: float | None = declare_option(
        None, "fraction of cases, for a binary trait", NumberParser(0, 1, inclusive=False)
    )


def parse_architectures(value: Any) -> dict[str, TraitArchitectureOptions]:
    """Return the options of each table [traits.NAME], by trait name."""
    if isinstance(value, Mapping) and all(isinstance(trait, TraitArchitectureOptions) for trait in value.values()):
        return dict(value)
    return {
        name: parse_options(TraitArchitectureOptions, raw_options, f"traits.{name}.")
        for name, raw_options in parse_sections(value).items()
    }


@option_group
class PopulationOptions:
    """Cohort"""

    samples: int = declare_option(2000, "number of samples, over all cohorts", IntegerParser(2), metavar="N")
    variants: int = declare_option(10_000, "number of variants, in LD blocks of 64", IntegerParser(1), metavar="N")
    chromosomes: int = declare_option(22, "number of chromosomes", IntegerParser(1), metavar="N")
    populations: int = declare_option(3, "number of diverged populations in each cohort", IntegerParser(1), metavar="N")
    fst: float = declare_option(0.02, "Fst of each population from the common ancestor", NumberParser(0, 0.9))
    cohorts: int = declare_option(
        1, "number of cohorts with the same variants and effects", IntegerParser(1), metavar="N"
    )
    related: float = declare_option(0.2, "fraction of samples that have siblings", NumberParser(0, 1))
    sibship: int = declare_option(2, "number of siblings in each sibship", IntegerParser(2), metavar="N")
    inbreeding: float = declare_option(
        0.0, "fraction of the genome homozygous by descent; 1 for inbred lines", NumberParser(0, 1)
    )
    missing: float = declare_option(0.002, "fraction of missing calls", NumberParser(0, 0.5))
    h2: float = declare_option(
        0.5, "heritability of the standard traits: dense, mixed, sparse and disease", NumberParser(0, 0.9)
    )
    outside_samples: int = declare_option(
        20_000, "sample size of the external GWAS that provides the weights", IntegerParser(1), metavar="N"
    )
    traits: Mapping[str, Any] | None = declare_option(None, "", parse_architectures)  # replaces the standard traits


@option_group
class CohortFileOptions:
    """Files"""

    format: str = declare_option("bed", "bed, or zarr for a store", ChoiceParser("bed", "zarr"), metavar="NAME")


@option_group
class AncestrySimulationOptions:
    """The simulation of Chen et al. (2015), Table 5."""

    sizes: Sequence[int] = declare_option(
        (1000, 5000, 10_000, 50_000, 100_000, 500_000, 1_000_000),
        "training sample sizes",
        ListParser(IntegerParser(10), max_length=100),
    )
    variants: int = declare_option(100_000, "number of independent SNPs, all causal", IntegerParser(2500))
    validation: int = declare_option(10_000, "number of validation samples", IntegerParser(10))
    replicates: int = declare_option(100, "number of replicates at each size up to 100,000", IntegerParser(1))
    large_replicates: int = declare_option(14, "number of replicates at each larger size", IntegerParser(1))
