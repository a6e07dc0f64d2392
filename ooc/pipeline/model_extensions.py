"""Convert the components that predictors attach to their weights into the extensions of a `Model`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
from scipy.special import expit

from ooc.models.extensions import EquationExtension, PosteriorDraws
from ooc.models.kernel_term import KernelTerm, encode_copies
from ooc.models.sample_effects import SampleEffectsTerm, find_sample_rows
from ooc.models.variant_scaling import VariantScaling
from ooc.phenotypes.design import PCS_TERM
from ooc.pipeline.reliability_forms import ReliabilityBuilder
from ooc.predictors.model_specs import ModelSpec
from ooc.predictors.score_components import (
    KernelFit,
    MixedModelFit,
    MultitraitFit,
    SampleEffects,
    ScoreComponent,
    WeightPosterior,
)
from ooc.stats.quantization import QuantizedMatrix
from ooc.validation.training.increments import PredictionIncrement
from ooc.validation.training.nested import TraitModels

_MIN_SAME_COLUMN_CORRELATION = 0.9999
_MIN_GAIN_Z_SCORE = 3
_MIN_ERROR_RATIO = 0.1
_MIN_EXTERNAL_VARIANCE_FRACTION = 0.7
# Fractions of the genetic variance that draws omit: effects that the variants do not tag and, in a cohort, the error of
# its heritability. Genotypes cannot show them. The values calibrate simulated arrays (docs/reliability.md).
_GWAS_UNMODELED_FRACTION = 0.05
_COHORT_UNMODELED_FRACTION = 0.08


class _Gain(NamedTuple):
    value: float
    standard_error: float


class _Member(NamedTuple):
    """A component of the saved score, and the model that it comes from."""

    component: ScoreComponent
    spec: ModelSpec
    increment: PredictionIncrement  # of that model alone
    link_scale: float  # the component's factor in `increment`
    factor: float  # its factor in the saved score

    @property
    def has_gwas_prior(self) -> bool:
        """Whether the component's effects are modelled on an external GWAS, which may be of another trait."""
        return self.spec.is_external or self.spec.refits_gwas

    @property
    def stack_weight(self) -> float:
        return self.factor / self.link_scale if self.link_scale else 0.0


def _list_members(models: TraitModels, specs: Sequence[ModelSpec], model_name: str) -> list[_Member]:
    """Return the components of the model `model_name`, by descending weight in the stack and then by priority."""
    factors: dict[ScoreComponent, float] = {}
    if weights := models.increments[model_name][()].weights:
        for component, factor in weights.components:
            factors[component] = factors.get(component, 0.0) + factor
    members: dict[ScoreComponent, _Member] = {}
    for spec in sorted(specs, key=lambda spec: -spec.predictor.stack_priority if spec.predictor else 0):
        if spec.predictor is None:
            continue
        for increment in [
            models.increments[spec.name][()],
            *models.source_increments.get((spec.name, ()), {}).values(),
        ]:
            for component, link_scale in increment.weights.components if increment.weights else ():
                if component in factors:
                    members.setdefault(component, _Member(component, spec, increment, link_scale, factors[component]))
    return sorted(members.values(), key=lambda member: -member.stack_weight)


def _drop_pc_covariates[Fit: MixedModelFit | MultitraitFit | KernelFit](
    fit: Fit, spec: ModelSpec, pcs: pd.DataFrame
) -> Fit:
    """Remove from the fixed effects of `fit` the `pcs`, indexed by source sample, if `spec` adds them back.

    The PC terms then restore the differences in `genetic` that adjusting for the PCs removed, so those differences
    are predicted, not unknown.
    """
    if pcs.empty or not any(term.startswith(PCS_TERM) for term in spec.added_terms):
        return fit
    values = pcs.reindex(fit.genotypes.sample_indices).to_numpy()
    has_pcs = ~np.isnan(values).any(axis=1)

    def normalize_columns(matrix: np.ndarray) -> np.ndarray:
        centered = matrix[has_pcs] - matrix[has_pcs].mean(axis=0)
        return centered / np.linalg.norm(centered, axis=0).clip(min=1e-9)

    correlations = normalize_columns(fit.covariates).T @ normalize_columns(values)
    return replace(fit, covariates=fit.covariates[:, np.abs(correlations).max(axis=1) < _MIN_SAME_COLUMN_CORRELATION])


def convert_posterior(
    posterior: WeightPosterior, link_scale: float = 1.0, *, is_external: bool = True
) -> PosteriorDraws:
    """Convert `posterior`, for a model with a row per source variant. `link_scale` multiplies its weights.

    `is_external` says that it was fitted to a GWAS, not to the cohort.
    """
    variance = posterior.genetic_variance
    return PosteriorDraws(
        VariantScaling.from_genotypes(posterior.genotypes),
        posterior.inclusion_probabilities.astype(np.float32),
        posterior.deviations.scale_rows(link_scale),
        None if variance is None else float(variance * link_scale**2),
        _GWAS_UNMODELED_FRACTION if is_external else _COHORT_UNMODELED_FRACTION,
    )


def _convert_kernel(fit: KernelFit, member: _Member, is_leading: bool) -> KernelTerm:
    is_training = fit.train_mask
    return KernelTerm(
        scaling=VariantScaling.from_genotypes(fit.genotypes),
        copies=encode_copies(fit.genotypes.select(is_training)),
        coefficients=fit.coefficients[is_training].astype(float),
        covariates=fit.covariates[is_training].astype(float),
        residual_variances=np.broadcast_to(fit.residual_variance, is_training.shape)[is_training].astype(float),
        bandwidths=tuple(map(float, itertools.compress(fit.bandwidths, fit.variances))),
        variances=tuple(map(float, filter(None, fit.variances))),
        mean_score=float(fit.mean_score),
        linear_variance=float(fit.linear_variance),
        factor=float(member.factor),
        link_scale=float(member.link_scale),
        is_leading=is_leading,
    )


def _convert_sample_effects(
    effects: SampleEffects, member: _Member, is_leading: bool, genotyped_samples: pd.DataFrame
) -> SampleEffectsTerm:
    return SampleEffectsTerm(
        fids=effects.samples["FID"].tolist(),
        iids=effects.samples["IID"].tolist(),
        values=effects.values.astype(float),
        residual_values=effects.residual_values.astype(float),
        reliabilities=effects.reliabilities.astype(np.float32),
        genetic_variances=effects.genetic_variances.astype(np.float32),
        was_genotyped=find_sample_rows(genotyped_samples, effects.samples) >= 0,
        factor=float(member.factor),
        link_scale=float(member.link_scale),
        is_leading=is_leading,
    )


def _compute_stack_gain(models: TraitModels, stack: PredictionIncrement, member: PredictionIncrement) -> _Gain:
    """Estimate by how much `stack` has a lower out-of-fold error variance than `member`, on the link scale."""
    baselines = models.baselines
    folds = sorted(stack.by_fold.keys() & member.by_fold.keys())
    if stack is member or not folds:
        return _Gain(0.0, 0.0)
    values = np.concatenate([baselines.values[fold] for fold in folds])
    offsets = np.concatenate([baselines.predict_link((fold,), baselines.covariate_columns, fold) for fold in folds])
    member_link, stack_link = (
        offsets + np.concatenate([increment.by_fold[fold] for fold in folds]) for increment in (member, stack)
    )
    if baselines.trait.is_binary:
        # An error e in the log odds adds about p (1 - p) e^2 to the deviance.
        losses = np.logaddexp(0, member_link) - np.logaddexp(0, stack_link) - values * (member_link - stack_link)
        gains = 2 * losses / np.mean(expit(stack_link) * expit(-stack_link))
    else:
        gains = (values - member_link) ** 2 - (values - stack_link) ** 2
    return _Gain(max(0.0, float(gains.mean())), float(gains.std() / np.sqrt(len(gains))))


def _select_posterior(members: Sequence[_Member], blup_variance: float) -> _Member | None:
    """Return the first of `members` with a posterior that covers the trait's genetic variance.

    The posterior from a GWAS of another trait or population omits part of `blup_variance`, which the cohort estimates.
    """
    candidates = [(member, member.component) for member in members if isinstance(member.component, WeightPosterior)]
    for member, posterior in candidates:
        variance = (posterior.genetic_variance or 0) * member.link_scale**2
        if not member.has_gwas_prior or variance >= _MIN_EXTERNAL_VARIANCE_FRACTION * blup_variance:
            return member
    return None


class ExtensionBuilder:
    """Builds the extension of each trait's model `model_name`, one of `specs`, with a row per source variant.

    `pcs` are the PCs of the design, indexed by source sample. `genotyped_samples` has the cohort's FID and IID.
    """

    def __init__(
        self, specs: Sequence[ModelSpec], model_name: str, pcs: pd.DataFrame, genotyped_samples: pd.DataFrame
    ) -> None:
        self._specs = specs
        self._model_name = model_name
        self._pcs = pcs
        self._genotyped_samples = genotyped_samples
        self._reliability_builder = ReliabilityBuilder()

    def _build_uncertainty(self, models: TraitModels, members: Sequence[_Member]) -> EquationExtension:
        """Return an extension with the posterior and the reliabilities of `members`.

        A GBLUP's error variance has no Monte Carlo noise and is exact with relatives. It therefore stands for the whole
        stack, unless the stack is clearly more accurate.
        """
        stack = models.increments[self._model_name][()]
        extension = EquationExtension()
        blup_variance = 0.0
        for member in members:
            if isinstance(member.component, MixedModelFit | MultitraitFit):
                fit = _drop_pc_covariates(member.component, member.spec, self._pcs)
                forms = self._reliability_builder.build_forms(fit, member.link_scale)
                blup_variance = forms.public.genetic_variance
                gain = _compute_stack_gain(models, stack, member.increment)
                error_ratio = 1.0
                if gain.value > _MIN_GAIN_Z_SCORE * gain.standard_error and forms.new_error_variance:
                    error_ratio = max(_MIN_ERROR_RATIO, 1 - gain.value / forms.new_error_variance)
                extension = EquationExtension(
                    reliability=forms.public, private_reliability=forms.private, error_ratio=error_ratio
                )
                break
        posterior_member = _select_posterior(members, blup_variance)
        if posterior_member is None:
            return extension
        posterior = posterior_member.component
        assert isinstance(posterior, WeightPosterior)
        if blup_variance and extension.error_ratio == 1:
            posterior = replace(
                posterior, deviations=QuantizedMatrix.from_values(posterior.deviations.codes[:, :0], axis=1)
            )
        return msgspec.structs.replace(
            extension,
            posterior=convert_posterior(
                posterior, posterior_member.link_scale, is_external=posterior_member.has_gwas_prior
            ),
            stack_gain=_compute_stack_gain(models, stack, posterior_member.increment).value,
        )

    def build_extension(self, models: TraitModels) -> EquationExtension:
        """Return the extension for the trait of `models`."""
        members = _list_members(models, self._specs, self._model_name)
        kernels = []
        sample_effects = []
        for member in members:
            is_leading = member.increment is members[0].increment
            if isinstance(member.component, KernelFit) and (member.factor or is_leading):
                fit = _drop_pc_covariates(member.component, member.spec, self._pcs)
                kernels.append(_convert_kernel(fit, member, is_leading))
            elif isinstance(member.component, SampleEffects):
                sample_effects.append(
                    _convert_sample_effects(member.component, member, is_leading, self._genotyped_samples)
                )
        return msgspec.structs.replace(
            self._build_uncertainty(models, members), kernels=tuple(kernels), sample_effects=tuple(sample_effects)
        )
