"""Turn a fitted GBLUP into the quadratic forms from which `predict` computes reliabilities."""

from typing import NamedTuple

import numpy as np

from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.events import track_stage
from ooc.genotypes.view import Genotypes
from ooc.models.extensions import ReliabilityForm
from ooc.models.training_lookup import TrainingLookup
from ooc.models.variant_scaling import VariantScaling
from ooc.predictors.score_components import MixedModelFit, MultitraitFit
from ooc.stats.quantization import QuantizedMatrix
from ooc.stats.reliability.design import TrainingDesign
from ooc.stats.reliability.exact import Spectrum, decompose_design, decompose_multitrait
from ooc.stats.reliability.low_rank import LowRankSpectrum

_MAX_EXACT_RANK = 3000  # the smaller of samples and variants
_MAX_EXACT_RECORDS = 8000  # of a multi-trait model
_MAX_EXACT_BASIS_BYTES = 1.2e8
_MAX_EXACT_WORK = 3e11  # samples x variants x rank
_EXACT_BYTES_PER_PAIR = 40
_MAX_APPROXIMATE_RANK = 1024
_MAX_APPROXIMATE_BASIS_BYTES = 2.5e7
_MAX_APPROXIMATE_WORK = 5e10
_MIN_APPROXIMATE_RANK = 16
# The model file gets a basis that spans too little of the training genotypes to recover them.
_MAX_PUBLIC_RANK = 48
_SAMPLES_PER_PUBLIC_DIRECTION = 20


class ReliabilityForms(NamedTuple):
    public: ReliabilityForm
    private: ReliabilityForm | None
    new_error_variance: float  # the mean PEV of samples without records, on the link scale


def _is_exact(genotypes: Genotypes, record_count: int = 0) -> bool:
    """Return whether to decompose the training `genotypes` in full. A multi-trait model gives its `record_count`."""
    rank = genotypes.n_samples if record_count else min(genotypes.n_samples, genotypes.n_variants)
    basis_bytes = rank * genotypes.n_variants
    required_bytes = _EXACT_BYTES_PER_PAIR * rank**2 + 20 * record_count**2 + 2 * basis_bytes
    return (
        rank <= _MAX_EXACT_RANK
        and record_count <= _MAX_EXACT_RECORDS
        and basis_bytes <= _MAX_EXACT_BASIS_BYTES
        and basis_bytes * genotypes.n_samples <= _MAX_EXACT_WORK
        and required_bytes <= genotypes.get_memory_budget().work_bytes
    )


def _choose_approximate_rank(genotypes: Genotypes) -> int:
    """Return the largest rank within the limits on time, file size and memory."""
    sample_count = genotypes.n_samples
    variant_count = genotypes.n_variants
    rank = min(
        _MAX_APPROXIMATE_RANK,
        _MAX_APPROXIMATE_BASIS_BYTES / variant_count,
        _MAX_APPROXIMATE_WORK / (sample_count * variant_count),
    )
    rank = _MIN_APPROXIMATE_RANK * max(1, int(rank // _MIN_APPROXIMATE_RANK))
    while rank > 1 and 40 * rank * (sample_count + variant_count) > genotypes.get_memory_budget().work_bytes:
        rank //= 2
    return min(rank, sample_count, variant_count)


def _reduce_to_one_trait(fit: MultitraitFit) -> MixedModelFit:
    """Replace each sample's records by one record of the predicted trait, which is as informative about that sample."""
    genetic = fit.genetic_covariance
    genetic_variance = float(genetic[fit.trait_index, fit.trait_index])
    patterns, pattern_indices = np.unique(fit.train_masks, axis=0, return_inverse=True)
    explained = np.zeros(len(patterns))
    for index, is_observed in enumerate(patterns):
        covariances = genetic[fit.trait_index, is_observed]
        phenotypic = (genetic + fit.residual_covariance)[np.ix_(is_observed, is_observed)]
        explained[index] = covariances @ np.linalg.pinv(phenotypic, hermitian=True) @ covariances
    explained = explained[pattern_indices]
    is_informative = explained > 1e-6 * genetic_variance
    residual_variance = genetic_variance * (genetic_variance / np.where(is_informative, explained, np.nan) - 1)
    return MixedModelFit(fit.genotypes, is_informative, fit.covariates, genetic_variance, residual_variance)


def _create_zero_form(genotypes: Genotypes) -> ReliabilityForm:
    """Return the form of a trait without genetic variance, whose reliability is 0."""
    scaling = VariantScaling.from_genotypes(genotypes.select(variants=slice(0)))
    return ReliabilityForm(scaling, QuantizedMatrix.from_values(np.empty((0, 0))), np.empty(0), 0.0, 0.0)


class ReliabilityBuilder:
    """Builds forms. Consecutive traits with the same samples and covariates share one decomposition."""

    def __init__(self) -> None:
        self._design_digest = ""
        self._low_rank: LowRankSpectrum | None = None
        self._exact: Spectrum | None = None

    def _decompose(self, design: TrainingDesign, rank: int, is_exact: bool) -> tuple[LowRankSpectrum, Spectrum | None]:
        genotypes = design.genotypes
        digest = compute_digest(
            genotypes.sample_indices,
            genotypes.variant_indices,
            design.covariates,
            design.record_weights,
            rank,
            is_exact,
        )
        if self._low_rank is None or digest != self._design_digest:
            self._design_digest = digest
            self._low_rank = LowRankSpectrum(design, rank)
            self._exact = decompose_design(design) if is_exact else None
        return self._low_rank, self._exact

    def build_forms(self, fit: MixedModelFit | MultitraitFit, link_scale: float) -> ReliabilityForms:
        """Return the forms of `fit`. `link_scale` converts its score to the link scale."""
        single = _reduce_to_one_trait(fit) if isinstance(fit, MultitraitFit) else fit
        if not single.genetic_variance > 0 or single.train_mask.sum() < 2:
            return ReliabilityForms(_create_zero_form(fit.genotypes), None, 0.0)
        genotypes = single.genotypes.select(single.train_mask)
        residual_variances = np.broadcast_to(single.residual_variance, single.train_mask.shape)[single.train_mask]
        residual_variances = residual_variances.clip(min=1e-6 * single.genetic_variance)
        reference_variance = residual_variances.min()
        design = TrainingDesign(
            genotypes, single.covariates[single.train_mask], reference_variance / residual_variances
        )
        penalty = float(genotypes.n_variants * reference_variance / single.genetic_variance)
        scaling = VariantScaling.from_genotypes(genotypes)
        genetic_variance = float(single.genetic_variance * link_scale**2)

        is_multitrait_exact = isinstance(fit, MultitraitFit) and _is_exact(genotypes, int(fit.train_masks.sum()))
        is_exact = not is_multitrait_exact and _is_exact(genotypes)
        rank = _choose_approximate_rank(genotypes)
        public_rank = min(rank, _MAX_PUBLIC_RANK, genotypes.n_samples // _SAMPLES_PER_PUBLIC_DIRECTION)
        rank = max(public_rank, 1) if is_exact or is_multitrait_exact else rank
        with track_stage("Reliabilities"):
            low_rank, exact = self._decompose(design, rank, is_exact)
            public, full = low_rank.approximate(penalty, (public_rank, rank))
            if isinstance(fit, MultitraitFit) and is_multitrait_exact:
                has_record = fit.train_masks.any(axis=1)
                basis, gains = decompose_multitrait(
                    fit.genotypes.select(has_record),
                    fit.train_masks[has_record],
                    fit.covariates[has_record],
                    (fit.genetic_covariance, fit.residual_covariance),
                    fit.trait_index,
                )
                private = ReliabilityForm(scaling, basis, gains, 0.0, genetic_variance)
            elif exact:
                gains = exact.eigenvalues / (exact.eigenvalues + penalty)
                private = ReliabilityForm(scaling, exact.basis, gains, 0.0, genetic_variance)
            else:
                lookup = TrainingLookup.from_genotypes(genotypes, full.training_reliabilities)
                private = ReliabilityForm(scaling, low_rank.basis, full.gains, full.tail_gain, genetic_variance, lookup)
        public_basis = low_rank.basis.take_leading_columns(public_rank)
        return ReliabilityForms(
            ReliabilityForm(scaling, public_basis, public.gains, public.tail_gain, genetic_variance),
            private,
            genetic_variance * full.new_error,
        )
