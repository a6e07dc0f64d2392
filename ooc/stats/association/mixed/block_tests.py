"""Test the variants of a block against a fitted mixed model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ooc.backends.partition import split_range
from ooc.backends.protocol import Backend
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, as_float32
from ooc.phenotypes.design import Trait
from ooc.stats.association import logistic
from ooc.stats.association.genome_scan import AssociationTest
from ooc.stats.association.gwas import tabulate_linear, tabulate_logistic
from ooc.stats.association.mixed import saddlepoint
from ooc.stats.association.mixed.exact_forms import compute_exact_forms
from ooc.stats.association.mixed.null_model import CaseModel, LocoFit, MixedNullModel, SamplePool, TraitModel
from ooc.stats.association.scan import get_backend

_COLLINEARITY_TOLERANCE = 1e-4  # fraction of x'x below which float32 sums cannot separate x from the covariates
_DECODED_CELL_COUNT = 1 << 20
_REFERENCE_VARIANT_COUNT = 2000


def _split_for_decoding(block: Block, variant_indices: np.ndarray) -> list[np.ndarray]:
    """Split `variant_indices` into chunks that are small enough to decode."""
    chunk_count = -(-len(variant_indices) * block.n_samples // _DECODED_CELL_COUNT)
    return [variant_indices[part] for part in split_range(len(variant_indices), chunk_count)] if chunk_count else []


def _compute_squared_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float((first @ second) ** 2 / (first @ first) / (second @ second))


def _approximate_precision_forms(residual_squares: np.ndarray, fits: Sequence[LocoFit]) -> np.ndarray:
    """Return x'P_c x as (`fits`, variants). `residual_squares` are x'x after the covariates."""
    # x'x is about the minor allele count. The fewer the carriers, the fewer of them can be relatives.
    return np.array([fit.precisions for fit in fits]) @ [
        (residual_squares - 1).clip(min=0),
        residual_squares.clip(max=1),
    ]


def _subtract_projections(squares: np.ndarray, projections: np.ndarray) -> np.ndarray:
    """Return `squares` (variants,) less those of `projections` (variants, rank), or NaN if nothing remains."""
    remainders = squares - np.sum(projections**2, axis=1)
    return np.where(remainders > np.maximum(_COLLINEARITY_TOLERANCE * squares, 1e-15), remainders, np.nan)


def _compute_information(block: Block, case_model: CaseModel, backend: Backend) -> tuple[np.ndarray, np.ndarray]:
    """Return x'Wx after the covariates (variants,), and x's coefficients (variants, rank) on `case_model.basis`."""
    weights = as_float32(case_model.weights)[:, None]
    products, squares, _ = backend.compute_moments(block, np.hstack([weights, weights * case_model.basis]), [0])
    return _subtract_projections(squares[:, 0], products[:, 1:]), products[:, 1:]


def _compute_scores(
    block: Block, residuals: Sequence[np.ndarray], basis: np.ndarray, backend: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """Return x'r as (`residuals`, variants), and x'x after the covariates with the orthonormal `basis`."""
    columns = np.column_stack([np.ones(block.n_samples, np.float32), *residuals, basis])
    products, squares, _ = backend.compute_moments(block, columns, [0])
    scores, projections = np.hsplit(products[:, 1:], [len(residuals)])
    return scores.T, _subtract_projections(squares[:, 0], projections)


def _convert_to_log_odds(
    block: Block,
    beta: np.ndarray,
    z: np.ndarray,
    residual_squares: np.ndarray,
    trait: TraitModel,
    group: int,
    backend: Backend,
) -> np.ndarray:
    """Return (3, variants): the log odds ratio, its SE and the status, from the linear model's `beta` and `z`."""
    case_model = trait.case_model
    assert case_model is not None
    information, projections = _compute_information(block, case_model, backend)
    # A score's variance has a part from its carriers' own statuses, which is proportional to their mean p (1 - p).
    # The rest is from the linear model's predictions, and remains where p is nearly 0.
    own_fraction = _compute_squared_cosine(trait.fits[group].residuals, case_model.residuals)
    weights = own_fraction * information / residual_squares + (1 - own_fraction) * trait.reference_weight
    beta = beta / weights
    z = z * np.sqrt(trait.reference_weight / weights)
    standard_error = beta / z
    status = np.where(np.isnan(beta), logistic.CONSTANT, logistic.MAXIMUM_LIKELIHOOD)
    for indices in _split_for_decoding(block, np.flatnonzero(np.abs(z) >= saddlepoint.MIN_Z)):
        adjusted = block.take_variants(indices).decode() - as_float32(projections[indices]) @ case_model.basis.T
        z_factors, effect_factors = saddlepoint.compute_correction_factors(adjusted, z[indices], case_model)
        beta[indices] *= effect_factors.clip(min=1e-3)
        standard_error[indices] = beta[indices] / (z[indices] * z_factors)
        status[indices] = logistic.FIRTH
    return np.array([beta, standard_error, status])


def _test_group(
    block: Block, model: MixedNullModel, group: int, backend: Backend, exact_forms: np.ndarray | None
) -> np.ndarray:
    """Return (traits, 3, variants): beta, its SE and a logistic status, for a centered `block` of one `group`."""
    fits = [trait.fits[group] for trait in model.traits]
    scores, residual_squares = _compute_scores(block, [fit.residuals for fit in fits], model.basis, backend)
    if exact_forms is None:
        precision_forms = _approximate_precision_forms(residual_squares, fits)
    else:
        precision_forms = np.where(np.isnan(residual_squares), np.nan, exact_forms)
    out = np.zeros((len(fits), 3, block.n_variants))
    for index, (trait, fit, precision_form) in enumerate(zip(model.traits, fits, precision_forms, strict=True)):
        score = scores[index]
        score[score == 0] = np.finfo(np.float32).tiny  # keeps beta / z defined
        beta = score / precision_form
        if trait.case_model is None:
            total_squares = fit.variance * (model.degrees_of_freedom + 1)
            variance = (total_squares - beta * score).clip(min=1e-6 * total_squares) / model.degrees_of_freedom
            out[index, :2] = beta, np.sqrt(variance / precision_form)
        else:
            z = score / np.sqrt(fit.variance * precision_form)
            out[index] = _convert_to_log_odds(block, beta, z, residual_squares, trait, group, backend)
    return out


def _fit_block(
    block: Block, labels: np.ndarray, model: MixedNullModel, backend: Backend, exact_forms: np.ndarray | None = None
) -> np.ndarray:
    """Return (traits, 5, variants): mean copies of ALT, called samples, beta, its SE and a logistic status.

    `exact_forms` (traits, variants) are x'P_c x, if `model` is exact.
    """
    if len(model.sample_indices) != block.n_samples:
        block = block.take_samples(model.sample_indices)
    call_counts, alt_counts, _ = block.compute_allele_sums().T
    block = block.with_scaling(alt_counts / np.maximum(call_counts, 1), np.ones(block.n_variants))
    out = np.empty((len(model.traits), 5, block.n_variants))
    with np.errstate(all="ignore"):
        out[:, :2] = alt_counts / call_counts, call_counts
        for group in np.unique(labels).tolist():
            indices = np.flatnonzero(labels == group)
            group_block = block if len(indices) == block.n_variants else block.take_variants(indices)
            group_forms = None if exact_forms is None else exact_forms[:, indices]
            out[:, 2:, indices] = _test_group(group_block, model, group, backend, group_forms)
    return out


def _fit_pooled_block(
    block: Block, labels: np.ndarray, models: Sequence[MixedNullModel], pool: SamplePool, backend: Backend
) -> np.ndarray:
    """Return the results of `_fit_block` for the traits of all the exact `models` of `pool`."""
    pool_block = block if len(pool.sample_indices) == block.n_samples else block.take_samples(pool.sample_indices)
    pool_block = pool_block.center_on_means()
    trait_counts = [len(model.traits) for model in models]
    forms = np.empty((sum(trait_counts), block.n_variants))
    for group in np.unique(labels).tolist():
        for indices in _split_for_decoding(pool_block, np.flatnonzero(labels == group)):
            forms[:, indices] = compute_exact_forms(pool_block.take_variants(indices), group, pool, models)
    return np.concatenate(
        [
            _fit_block(block, labels, model, backend, model_forms)
            for model, model_forms in zip(models, np.split(forms, np.cumsum(trait_counts)[:-1]), strict=True)
        ]
    )


def _tabulate(models: Sequence[MixedNullModel], trait_index: int, statistics: np.ndarray) -> dict[str, np.ndarray]:
    model, trait = [(model, trait) for model in models for trait in model.traits][trait_index]
    if trait.case_model is None:
        return tabulate_linear([model.degrees_of_freedom], 0, statistics[[2, 3, 0, 1]])
    return tabulate_logistic(trait_index, np.vstack([statistics[0] / 2, statistics[1:]]))


def _compute_variant_weights(block: Block, model: MixedNullModel, backend: Backend) -> np.ndarray:
    """Return (variants, traits): each variant's mean p (1 - p) over the samples that inform it; 0 if not binary."""
    _, residual_squares = _compute_scores(block, [], model.basis, backend)
    weights = np.zeros((block.n_variants, len(model.traits)))
    for index, trait in enumerate(model.traits):
        if trait.case_model is not None:
            weights[:, index] = _compute_information(block, trait.case_model, backend)[0] / residual_squares
    return weights


def _add_reference_weights(genotypes: Genotypes, model: MixedNullModel) -> MixedNullModel:
    """Return `model` with the `reference_weight` of each binary trait.

    Where h2 is 0, the variance of the scores is that of the mean weight over the samples. Elsewhere REML matches it to
    the variants of `genotypes`, and so to their mean weight. The lower of the two is valid in both cases.
    """
    if all(trait.case_model is None for trait in model.traits):
        return model
    stride = max(1, genotypes.n_variants // _REFERENCE_VARIANT_COUNT)
    reference = genotypes.select(model.sample_indices, slice(None, None, stride))
    covariate_model = replace(model, traits=[replace(trait, fits={}) for trait in model.traits])
    weights = np.concatenate(reference.map_stripes(_compute_variant_weights, covariate_model, get_backend(genotypes)))
    traits = list(model.traits)
    for index, variant_weight in enumerate(np.ma.masked_invalid(weights).mean(axis=0).filled(np.inf)):
        if (case_model := traits[index].case_model) is not None:
            traits[index] = replace(traits[index], reference_weight=min(variant_weight, case_model.weights.mean()))
    return replace(model, traits=traits)


def build_mixed_test(genotypes: Genotypes, traits: Sequence[Trait], model: MixedNullModel) -> AssociationTest:
    """Return the test of `traits` against their `model` on `genotypes`. The scan's labels must be the groups."""
    model = _add_reference_weights(genotypes, model)
    fit_block = partial(_fit_block, model=model, backend=get_backend(genotypes))
    return AssociationTest(traits, fit_block, partial(_tabulate, [model]))


def build_exact_test(
    genotypes: Genotypes, traits: Sequence[Trait], models: Sequence[MixedNullModel], pool: SamplePool
) -> AssociationTest:
    """Like `build_mixed_test`, for the exact `models` of `pool`. `traits` are those of all `models`, in order."""
    models = [_add_reference_weights(genotypes, model) for model in models]
    fit_block = partial(_fit_pooled_block, models=models, pool=pool, backend=get_backend(genotypes))
    return AssociationTest(traits, fit_block, partial(_tabulate, models))
