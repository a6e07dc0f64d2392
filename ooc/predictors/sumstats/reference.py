"""Choose the samples and variants of an LD reference for a cohort and a GWAS."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ooc.errors import InputError
from ooc.genotypes.opening import open_genotypes
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.variants.matching import MIN_SHARED_VARIANT_FRACTION, match_variants
from ooc.genotypes.view import Genotypes
from ooc.options.groups import LdWindowOptions
from ooc.predictors.sumstats.alignment import AlignedGwas
from ooc.run_record import RunRecord, add_input_paths, get_logger, record_run
from ooc.stats.ld.pruning import prune_variants
from ooc.stats.sumstats.frequencies import compute_alt_frequency, select_matching_samples

logger = get_logger(__name__)

_MIN_SAMPLE_COUNT = 20
_ADVISED_SAMPLE_COUNT = 200
_MAX_SAMPLE_COUNT = 10_000  # more would cost time, and hardly improve the correlations
_MIN_FREQUENCY = 0.01
_MIN_CALL_RATE = 0.5
_MIN_SHARED_COVERAGE = 0.5  # a GWAS with a smaller fraction of the variants gets LD blocks of its own variants
# Where this many variants span less than this many base pairs, LD would extend beyond the largest block.
_DENSE_VARIANT_COUNT = 1000
_DENSE_BASE_PAIRS = 1_000_000
_THINNING_OPTIONS = LdWindowOptions(window_kb=100, r2=0.9)


def open_reference(source: Any, cohort: Genotypes) -> Genotypes:
    """Open `source`, a `GwasSource.ld_reference`, without a pass. None stands for `cohort`."""
    if source is None:
        reference = cohort
    elif isinstance(source, Genotypes):
        add_input_paths(source.source.paths)
        reference = source
    else:
        reference = open_genotypes(source)
    if reference.n_samples < _MIN_SAMPLE_COUNT:
        raise InputError(
            f"{reference.source.name} has {reference.n_samples} samples, too few to estimate LD. Give --ld-reference "
            f"genotypes of at least {_ADVISED_SAMPLE_COUNT} samples with the ancestry of the GWAS."
        )
    return reference


def _is_dense(genotypes: Genotypes) -> bool:
    """Return whether the variants of `genotypes` have the density of imputed or sequenced data."""
    positions = genotypes.variants["pos"].to_numpy()
    spans = positions[_DENSE_VARIANT_COUNT:] - positions[:-_DENSE_VARIANT_COUNT]
    spans = spans[spans > 0]
    return len(spans) > _DENSE_VARIANT_COUNT and bool(np.median(spans) < _DENSE_BASE_PAIRS)


@dataclass(frozen=True, eq=False)
class LdReference:
    """Standardised reference genotypes on common variants that a cohort has too."""

    genotypes: Genotypes
    cohort_indices: np.ndarray  # of each variant
    is_swapped: np.ndarray  # the reference's ALT is the cohort's REF

    @classmethod
    def from_genotypes(cls, reference: Genotypes, cohort: Genotypes) -> Self:
        """Match `reference` to the variants of `cohort`, and filter it in one pass."""
        if reference.source is cohort.source:
            _, reference_indices, cohort_indices = np.intersect1d(
                reference.variant_indices, cohort.variant_indices, assume_unique=True, return_indices=True
            )
            is_swapped = np.zeros(len(cohort_indices), bool)
        else:
            query_variants = cohort.variants.rename(columns={"alt": "effect", "ref": "other"})
            name = f"{cohort.source.name} in the LD reference"
            match = match_variants(query_variants, reference.variants, name=name, min_matched=0, expects_unmatched=True)
            matched_indices = np.flatnonzero(match.is_matched)
            reference_indices, first_indices = np.unique(match.variant_indices[matched_indices], return_index=True)
            cohort_indices = matched_indices[first_indices]
            is_swapped = match.is_swapped[cohort_indices]
        if len(cohort_indices) <= MIN_SHARED_VARIANT_FRACTION * min(reference.n_variants, cohort.n_variants):
            raise InputError(
                f"The LD reference {reference.source.name} has only {len(cohort_indices):,} variants in common with "
                f"{cohort.source.name}. Check that both are on one build."
            )
        return cls(reference.select(variants=reference_indices), cohort_indices, is_swapped)._filter_variants()

    @property
    def frequency(self) -> np.ndarray:
        """The frequency of each variant's ALT."""
        return self.genotypes.center / 2

    @cached_property
    def variant_index(self) -> VariantIndex:
        return VariantIndex(self.genotypes.variants)

    def find_indices(self, subset: LdReference) -> np.ndarray:
        """Return the index of each variant of `subset`, which was selected from this reference."""
        return np.searchsorted(self.genotypes.variant_indices, subset.genotypes.variant_indices)

    def _select(self, samples: np.ndarray | slice = slice(None), variants: np.ndarray | slice = slice(None)) -> Self:
        genotypes = self.genotypes.select(samples, variants)
        return type(self)(genotypes, self.cohort_indices[variants], self.is_swapped[variants])

    def _filter_variants(self) -> Self:
        """Standardise the genotypes on their own frequencies, and drop rare and poorly called variants."""
        frequency, call_rate = compute_alt_frequency(self.genotypes)
        is_kept = (np.minimum(frequency, 1 - frequency) >= _MIN_FREQUENCY) & (call_rate >= _MIN_CALL_RATE)
        if not is_kept.any():
            raise InputError(
                f"The LD reference {self.genotypes.source.name} has no variant with a minor allele frequency of "
                f"{_MIN_FREQUENCY:g} or more and a call rate of {_MIN_CALL_RATE:g} or more."
            )
        standardized = type(self)(self.genotypes.standardised(frequency), self.cohort_indices, self.is_swapped)
        return standardized._select(variants=is_kept)

    def select_for_gwas(self, gwas: AlignedGwas) -> Self:
        """Return the samples and variants from which the LD of `gwas`, which is aligned to these variants, is built.

        The result is the same for all GWAS of one ancestry that have most of the variants, so they share LD blocks.
        """
        sample_indices = select_matching_samples(self.genotypes, gwas.frequency)
        if len(sample_indices) < self.genotypes.n_samples:
            logger.info(
                f"{gwas.name}: LD is estimated from the {len(sample_indices):,} of {self.genotypes.n_samples:,} "
                "reference samples that have the ancestry of the GWAS"
            )
        if len(sample_indices) < _ADVISED_SAMPLE_COUNT:
            logger.warning(
                f"{gwas.name}: the LD reference has only {len(sample_indices):,} samples. A larger one, given with "
                "--ld-reference, would give a more accurate score."
            )
        if len(sample_indices) > _MAX_SAMPLE_COUNT:
            sample_indices = sample_indices[np.linspace(0, len(sample_indices) - 1, _MAX_SAMPLE_COUNT).astype(int)]
        selected = self
        if gwas.is_present.mean() < _MIN_SHARED_COVERAGE or _is_dense(self.genotypes):
            selected = selected._select(variants=gwas.is_present)
        if len(sample_indices) < self.genotypes.n_samples:
            selected = selected._select(sample_indices)._filter_variants()
        if _is_dense(selected.genotypes):
            with record_run(RunRecord(forwards_counts=False)):
                selected = selected._select(variants=prune_variants(selected.genotypes, _THINNING_OPTIONS))
        return selected
