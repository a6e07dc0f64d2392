"""Estimate weights on a cohort's variants from GWAS summary statistics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ooc.errors import InputError
from ooc.formats.weights.gwas import read_gwas
from ooc.formats.weights.reading import ExternalWeights
from ooc.genotypes.annotations.reading import Annotations
from ooc.genotypes.view import Genotypes
from ooc.kernels.simd.vectors import LANES
from ooc.options.sumstats import GwasSource
from ooc.predictors.enrichments import report_enrichments
from ooc.predictors.score_components import WeightPosterior
from ooc.predictors.sumstats.alignment import align_gwas
from ooc.predictors.sumstats.quality import CheckedGwas, check_gwas
from ooc.predictors.sumstats.reference import LdReference, open_reference
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import add_counts, get_logger
from ooc.stats.gibbs.prior import VariantFeatures
from ooc.stats.ld.block_store import open_ld_blocks
from ooc.stats.sumstats.frequencies import MAX_MATCHED_FST
from ooc.stats.sumstats.gwas_blocks import MarginalEffects
from ooc.stats.sumstats.regression import JointEffects, estimate_joint_effects

logger = get_logger(__name__)

_MAX_MISMATCHED_BLOCK_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class GwasWeights:
    """The posterior of one GWAS's weights on a standardised cohort. The score has the units of the GWAS's effects."""

    cohort: Genotypes
    cohort_indices: np.ndarray  # of each variant of `effects`
    factors: np.ndarray  # convert `effects` to weights per copy of the cohort's ALT
    effects: JointEffects
    trait_deviation: float
    sample_size: float  # the median

    def bind_cohort(self, cohort: Genotypes) -> Self:
        """Return these weights for `cohort`, which has the same variants but may differ in samples and scaling."""
        return replace(self, cohort=cohort)

    def compute_standardized_factors(self) -> np.ndarray:
        """Return the factors that convert `effects` to weights per unit of the cohort's Z."""
        scales = self.cohort.scale[self.cohort_indices]
        return np.divide(self.factors, scales, out=np.zeros(len(scales)), where=scales != 0)

    @property
    def standardized(self) -> np.ndarray:
        """The posterior mean weights, (variants of the cohort,)."""
        weights = np.zeros(self.cohort.n_variants)
        weights[self.cohort_indices] = self.effects.means * self.compute_standardized_factors()
        return weights

    def build_posterior(self) -> WeightPosterior:
        """Return the posterior of the variants that have a weight."""
        order = np.argsort(self.cohort_indices)
        order = order[self.effects.inclusion_probabilities[order] > 0]
        return WeightPosterior(
            self.cohort.select(variants=self.cohort_indices[order]),
            self.effects.inclusion_probabilities[order],
            self.effects.deviations.take_rows(order).scale_rows(self.compute_standardized_factors()[order]),
            self.effects.heritability * self.trait_deviation**2,
        )

    def build_variant_weights(self) -> VariantWeights:
        """Return the posterior mean weights, with their posterior as a component."""
        return VariantWeights(self.standardized).attach_components(self.build_posterior())


class _PreparedGwas(NamedTuple):
    gwas_index: int
    reference: LdReference
    checked: CheckedGwas


def _report_effects(gwas: CheckedGwas, effects: JointEffects) -> None:
    """Log and count the outcome of the fit of `gwas`. Raise InputError if most of it diverged."""
    rejected_count = int(effects.is_rejected.sum())
    counts = {
        "neighbour_mismatch": rejected_count,
        "used": int((~np.isnan(gwas.correlations)).sum()) - rejected_count,
        "blocks": effects.block_count,
        "mismatched_blocks": effects.mismatched_block_count,
        "diverged_blocks": effects.diverged_block_count,
    }
    add_counts({f"{gwas.label}.sumstats_{name}": count for name, count in counts.items()})
    logger.info(
        f"{gwas.name}: fitted on {counts['used']:,} variants, without {rejected_count:,} that contradict their "
        f"neighbours; h2 {effects.heritability:.3g}"
    )
    block_text = f"of {effects.block_count:,} LD blocks"
    advice = "Check the GWAS's alleles, and give --ld-reference genotypes of its ancestry."
    if 2 * effects.diverged_block_count > effects.block_count:
        raise InputError(f"{gwas.name}: the fit diverged in {effects.diverged_block_count:,} {block_text}. {advice}")
    if effects.diverged_block_count:
        logger.warning(
            f"{gwas.name}: the fit diverged in {effects.diverged_block_count:,} {block_text}, whose weights are 0. "
            f"{advice}"
        )
    is_mismatched = effects.mismatched_block_count > _MAX_MISMATCHED_BLOCK_FRACTION * effects.block_count
    if is_mismatched and not gwas.fst > MAX_MATCHED_FST:
        logger.warning(
            f"{gwas.name}: the statistics disagree with the reference's LD in {effects.mismatched_block_count:,} "
            f"{block_text}, which lowers the score's accuracy. {advice}"
        )


def _estimate_group(
    group: Sequence[_PreparedGwas], cohort: Genotypes, annotations: Annotations, seed: int
) -> Iterator[tuple[int, GwasWeights]]:
    """Yield the index and the weights of each GWAS of `group`, which all have the same reference."""
    reference = group[0].reference
    ld = open_ld_blocks(reference.genotypes)
    order = ld.variant_indices
    cohort_indices = reference.cohort_indices[order]
    frequency = reference.frequency[order]
    features = VariantFeatures.from_values(2 * frequency * (1 - frequency), annotations.values[cohort_indices])
    signs = np.where(reference.is_swapped[order], -1, 1)
    for start in range(0, len(group), LANES):
        batch = group[start : start + LANES]
        marginal = MarginalEffects(
            np.column_stack([gwas.checked.correlations[order] for gwas in batch]),
            np.column_stack([gwas.checked.sample_sizes[order] for gwas in batch]),
        )
        with cohort.use_engine() as engine:
            all_effects = estimate_joint_effects(engine, ld, marginal, features, seed)
        for (gwas_index, _, gwas), effects in zip(batch, all_effects, strict=True):
            _report_effects(gwas, effects)
            report_enrichments("sumstats", gwas.label, annotations.names, [effects.enrichments])
            factors = signs * gwas.trait_deviation / gwas.genotype_deviations[order]
            sample_size = float(np.nanmedian(gwas.sample_sizes))
            yield gwas_index, GwasWeights(cohort, cohort_indices, factors, effects, gwas.trait_deviation, sample_size)


def estimate_weights(
    sources: Sequence[GwasSource],
    cohort: Genotypes,
    default_reference: Genotypes,
    annotations: Annotations,
    seed: int,
    read_file: Callable[[GwasSource], ExternalWeights] = read_gwas,
) -> list[GwasWeights]:
    """Return weights on the variants of the standardised `cohort` for each of `sources`.

    `default_reference` gives the LD for a source without a reference. `annotations` are of the variants of `cohort`.
    GWAS with the same reference share its LD blocks and their factorisation, but no result depends on another GWAS.
    """
    references: dict[Any, LdReference] = {}
    groups: dict[str, list[_PreparedGwas]] = {}
    for gwas_index, source in enumerate(sources):
        file = read_file(source)
        if source.ld_reference not in references:
            genotypes = open_reference(source.ld_reference, default_reference)
            references[source.ld_reference] = LdReference.from_genotypes(genotypes, cohort)
        reference = references[source.ld_reference]
        gwas = align_gwas(file, reference.variant_index, reference.frequency, source.layout.match_by)
        selected = reference.select_for_gwas(gwas)
        checked = check_gwas(gwas, reference.find_indices(selected), selected)
        key = f"{list(references).index(source.ld_reference)}-{selected.genotypes.stripes.key}"
        groups.setdefault(key, []).append(_PreparedGwas(gwas_index, selected, checked))
    weights = dict(pair for group in groups.values() for pair in _estimate_group(group, cohort, annotations, seed))
    return [weights[gwas_index] for gwas_index in range(len(sources))]
