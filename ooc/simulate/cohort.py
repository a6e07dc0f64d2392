"""A simulated cohort with population structure, LD, families and traits of known genetic architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.genotypes.source import BlockReader, BlockSource
from ooc.genotypes.view import Genotypes
from ooc.options.simulation import PopulationOptions, TraitArchitectureOptions
from ooc.simulate.blocks import MosaicReader, assign_chromosomes

_ALLELE_PAIRS = np.array([["A", "G"], ["C", "T"], ["G", "A"], ["T", "C"], ["A", "C"], ["G", "T"]])
_VARIANT_SPACING = 5000  # base pairs
_MIN_EXTERNAL_Z = 3.29  # the external study reports the causal variants with p < 0.001
_SAMPLE_COLUMNS = ("FID", "IID", "sex", "age", "population", "cohort", "family")
_VARIANT_COLUMNS = ("chrom", "pos", "id", "ref", "alt")
_PGS_CATALOG_COLUMNS = {
    "id": "rsID",
    "chrom": "chr_name",
    "pos": "chr_position",
    "alt": "effect_allele",
    "ref": "other_allele",
}


@dataclass(frozen=True)
class SimulatedCohort:
    """Simulated genotypes and traits, with the true effects."""

    genotypes: Genotypes  # generated when read
    table: pd.DataFrame  # FID IID sex age population cohort family, then each TRAIT and its genetic value true_TRAIT
    effects: pd.DataFrame  # the variants, then each trait's effect per copy of ALT (on the liability, if binary)
    external_weights: Mapping[str, pd.DataFrame]  # by trait: an external study's estimates, in PGS Catalog columns

    def summary(self) -> list[str]:
        return [f"{self.genotypes!r}", f"Traits: {', '.join(self.external_weights)}"]


def _format_labels(prefix: str, indices: np.ndarray) -> pd.Series:
    """Return `prefix` followed by each of `indices` plus 1."""
    return prefix + pd.Series(indices + 1).astype("int64[pyarrow]").astype("str")


def build_simulated_genotypes(
    reader: BlockReader, family: np.ndarray, variant_count: int, chromosome_count: int, seed: int
) -> Genotypes:
    """Wrap `reader` with synthetic IDs, sexes, positions and alleles. `family` is each sample's family index."""
    samples = pd.DataFrame(
        {
            "FID": _format_labels("f", family),
            "IID": _format_labels("s", np.arange(len(family))),
            "sex": np.random.default_rng([seed, 1]).integers(1, 3, len(family), dtype=np.int8),
        }
    )
    variant_indices = np.arange(variant_count)
    chromosome = assign_chromosomes(variant_indices, variant_count, chromosome_count)
    alleles = _ALLELE_PAIRS[np.random.default_rng([seed, 2]).integers(len(_ALLELE_PAIRS), size=variant_count)]
    variants = pd.DataFrame(
        {
            "chrom": _format_labels("", chromosome),
            "pos": _VARIANT_SPACING * (1 + variant_indices - np.searchsorted(chromosome, chromosome)),
            "id": _format_labels("v", variant_indices),
            "ref": pd.array(alleles[:, 0], "str"),
            "alt": pd.array(alleles[:, 1], "str"),
        }
    )
    return Genotypes.from_source(BlockSource("a simulation", samples, variants, lambda: reader))


def _draw_families_and_populations(
    options: PopulationOptions, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's family index and population index.

    The size of a cohort's k-th population is proportional to 1 / k. Population indices continue across cohorts.
    """
    cohort = np.arange(options.samples) * options.cohorts // options.samples
    cohort_start = np.searchsorted(cohort, cohort)
    cohort_size = np.bincount(cohort)[cohort]
    index_in_cohort = np.arange(options.samples) - cohort_start
    has_siblings = index_in_cohort < (options.related * cohort_size) // options.sibship * options.sibship
    first_sibling = np.where(has_siblings, index_in_cohort - index_in_cohort % options.sibship, index_in_cohort)
    _, family = np.unique(cohort_start + first_sibling, return_inverse=True)
    relative_sizes = 1 / np.arange(1, options.populations + 1)
    population = rng.choice(options.populations, family.max() + 1, p=relative_sizes / relative_sizes.sum())[family]
    return family, cohort * options.populations + population


def _resolve_architectures(options: PopulationOptions) -> Mapping[str, TraitArchitectureOptions]:
    """Validate and return `options.traits`, or four default traits if it is empty."""
    architectures = options.traits or {
        "dense": TraitArchitectureOptions(h2=options.h2, causal=1.0),
        "mixed": TraitArchitectureOptions(h2=options.h2, causal=0.02),
        "sparse": TraitArchitectureOptions(h2=options.h2, causal=0.002),
        "disease": TraitArchitectureOptions(h2=options.h2, causal=0.02, prevalence=0.25),
    }
    for name, trait in architectures.items():
        if name in _SAMPLE_COLUMNS or name in _VARIANT_COLUMNS:
            raise InputError(f"traits.{name}: the simulated tables already have a column of that name.")
        if trait.h2 + trait.ancestry > 1:
            raise InputError(
                f"traits.{name}: h2 = {trait.h2:g} and ancestry = {trait.ancestry:g} are fractions of the variance, "
                "but add up to more than 1."
            )
    return architectures


def _draw_effects(trait: TraitArchitectureOptions, variant_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the effects of `trait` per standard deviation of each variant, with an expected sum of squares of 1."""
    order = rng.permutation(variant_count)
    major_indices = order[: trait.major]
    minor_indices = order[trait.major :][: max(1, round(trait.causal * variant_count))]
    major_count = len(major_indices)
    minor_count = len(minor_indices)
    major_fraction = trait.major_share if major_count else 0.0
    effects = np.zeros(variant_count)
    effects[major_indices] = rng.choice([-1, 1], major_count) * np.sqrt(major_fraction / max(major_count, 1))
    effects[minor_indices] = rng.standard_normal(minor_count) * np.sqrt((1 - major_fraction) / max(minor_count, 1))
    return effects


def _standardize_values(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)


def _draw_external_weights(
    genotypes: Genotypes, standardized_effects: np.ndarray, sample_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Draw the estimates of an external study of `sample_count` samples, as a PGS Catalog table.

    The table has the causal variants that reach _MIN_EXTERNAL_Z, or the strongest one if none does.
    """
    estimates = standardized_effects + rng.standard_normal(genotypes.n_variants) / np.sqrt(sample_count)
    is_causal = standardized_effects * genotypes.scale != 0
    absolute_z = np.where(is_causal, np.abs(estimates) * np.sqrt(sample_count), 0.0)
    is_reported = absolute_z >= min(_MIN_EXTERNAL_Z, absolute_z.max())
    weights = genotypes.variants[list(_PGS_CATALOG_COLUMNS)].rename(columns=_PGS_CATALOG_COLUMNS)
    weights = weights.assign(effect_weight=estimates * genotypes.scale, allelefrequency_effect=genotypes.center / 2)
    return weights[is_reported].reset_index(drop=True)


def generate_cohort(options: PopulationOptions, seed: int) -> SimulatedCohort:
    """Simulate a cohort in two passes, for the allele frequencies and the genetic values, storing no genotypes."""
    architectures = _resolve_architectures(options)
    if options.cohorts > min(26, options.samples):
        raise InputError(f"cohorts = {options.cohorts}: at most 26, and no more than there are samples.")
    rng = np.random.default_rng([seed, 0])
    family, population = _draw_families_and_populations(options, rng)
    # Traits depend on the complete genotypes. Only the returned genotypes have missing calls.
    reader = MosaicReader(
        options.samples,
        options.variants,
        seed,
        family,
        population,
        options.fst,
        options.inbreeding,
        missing_rate=0.0,
        chromosome_count=options.chromosomes,
    )
    genotypes = build_simulated_genotypes(reader, family, options.variants, options.chromosomes, seed)
    with track_stage("Simulating"):
        alt_counts = np.concatenate(genotypes.map_stripes(methodcaller("compute_allele_sums")))[:, 1]
        genotypes = genotypes.standardised(alt_counts / (2 * options.samples))
        raw_effects = np.column_stack([_draw_effects(trait, options.variants, rng) for trait in architectures.values()])
        raw_genetic_values = genotypes.combine(raw_effects)

    cohort_names = pd.array([chr(ord("A") + index) for index in range(options.cohorts)], "str")
    table = genotypes.samples.assign(
        age=rng.integers(40, 70, options.samples),
        population=_format_labels("pop", population),
        cohort=cohort_names.take(population // options.populations),
        family=genotypes.samples["FID"],
    )
    effects = genotypes.variants.copy()
    external_weights = {}
    for column, (name, trait) in enumerate(architectures.items()):
        # Scale the genetic values to a variance of h2 within populations.
        raw_values = raw_genetic_values[:, column]
        population_means = pd.Series(raw_values).groupby(population).transform("mean")
        scale = np.sqrt(trait.h2) / ((raw_values - population_means).std() or 1.0)
        genetic_values = scale * raw_values
        standardized_effects = scale * raw_effects[:, column]

        population_ranks = rng.permutation(population.max() + 1)[population].astype(float)
        ancestry_effect = _standardize_values(population_ranks) * np.sqrt(trait.ancestry)
        noise = rng.standard_normal(options.samples) * np.sqrt(1 - trait.h2 - trait.ancestry)
        liability = genetic_values + ancestry_effect + noise + 0.2 * table["sex"] + 0.01 * table["age"]
        if trait.prevalence is None:
            table[name] = liability
        else:
            table[name] = (liability > liability.quantile(1 - trait.prevalence)).astype(int)
        table[f"true_{name}"] = genetic_values
        effects[name] = standardized_effects * genotypes.scale
        external_weights[name] = _draw_external_weights(genotypes, standardized_effects, options.outside_samples, rng)
    source = replace(genotypes.source, open_reader=lambda: replace(reader, missing_rate=options.missing))
    return SimulatedCohort(Genotypes.from_source(source), table, effects, external_weights)
