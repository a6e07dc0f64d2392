"""Per-variant logistic regression by maximum likelihood, or by Firth's method where that has no finite solution.

Q is a basis of the covariates with Q'WQ = I under the null model. One variant changes Q'WQ little, so approximate
Newton steps replace it with I, and cost samples x covariates instead of samples x covariates^2. That slows convergence
but keeps the fixed point: there the score is 0, and u, the variant minus its projection on Q, has Q'Wu = 0, so the
effect's variance is 1 / u'Wu. Variants for which these steps do not converge get full Newton steps in float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from ooc.kernels.blocks import Block, as_float32
from ooc.kernels.solvers.logistic import build_sample_tiles, compute_newton_sums
from ooc.phenotypes.design import PCS_TERM, Trait
from ooc.stats.regression import compute_logistic_loss, compute_whitening_matrix, fit_regression

MAXIMUM_LIKELIHOOD, FIRTH, CONSTANT, UNCONVERGED = range(4)  # the status of a variant's fit
_COLLINEARITY_TOLERANCE = 1e-4  # fraction of x'Wx below which float32 sums cannot separate x from the covariates
# Size of the last step, in log odds. That step is applied, so the error of the effect is about its square, and that of
# the SE under half of it.
_STEP_TOLERANCE = 4e-4
_MAX_APPROXIMATE_STEPS = 15
_MAX_NEWTON_STEPS = 25
_MAX_FIRTH_STEPS = 200


@dataclass(frozen=True)
class NullModel:
    """The logistic regression of a trait on its covariates, over the samples with an observed value."""

    sample_indices: np.ndarray
    cases: np.ndarray  # (samples,), 0 or 1
    response: np.ndarray  # `cases`, adjusted for the small penalty that keeps a category without cases finite
    link: np.ndarray  # (samples,), the fitted log odds
    basis: np.ndarray  # Q, (samples, covariates)
    total_weight: float  # sum of W
    skew_sum: float  # sum of W', the derivative of W with respect to the link
    columns: np.ndarray  # float32 (samples, 2 covariates + 3): WQ, W'Q, W, W' and the residual
    tiles: np.ndarray  # `link`, `response` and `basis` in the layout of `build_sample_tiles`

    @classmethod
    def from_trait(cls, trait: Trait) -> Self:
        sample_indices = np.flatnonzero(trait.is_observed)
        design = trait.design.matrix[np.ix_(sample_indices, np.array(trait.design.get_column_indices([PCS_TERM])))]
        cases = trait.values[sample_indices]
        design = design @ compute_whitening_matrix(design.T @ design).T
        link = design @ fit_regression(design, cases, binary=True)
        mean = expit(link)
        weight = mean * (1 - mean)
        skew = weight * (1 - 2 * mean)
        basis = design @ compute_whitening_matrix((design.T * weight) @ design).T
        response = cases - weight * (basis @ ((cases - mean) @ basis))
        columns = np.column_stack([basis * weight[:, None], basis * skew[:, None], weight, skew, response - mean])
        tiles = build_sample_tiles(link, response, basis)
        return cls(sample_indices, cases, response, link, basis, weight.sum(), skew.sum(), as_float32(columns), tiles)


class _InitialEstimate(NamedTuple):
    effects: np.ndarray  # (variants, covariates + 1): of Q, then of the variant
    projection: np.ndarray  # (variants, covariates)
    has_variance: np.ndarray  # bool (variants,): whether variance remains after regression on the covariates


def _compute_initial_estimate(block: Block, null_model: NullModel) -> _InitialEstimate:
    """Expand the likelihood to third order about the null model. From this estimate, most variants need one step."""
    products, squares, missing = block.compute_moments(null_model.columns)
    covariate_count = null_model.basis.shape[1]
    center = block.center
    projection = products[:, :covariate_count]
    curvature = squares[:, covariate_count : 2 * covariate_count]
    weighted_squares = squares[:, -3]
    information = weighted_squares - (projection**2).sum(axis=1)
    # Hard calls have g (g - 1) (g - 2) = 0, which gives the sum of W' x^3 from those of the lower powers.
    cubes = (3 - 3 * center) * squares[:, -2] - (3 * center**2 - 6 * center + 2) * products[:, -2]
    cubes -= center * (center - 1) * (center - 2) * (null_model.skew_sum - missing[:, -2])
    curvature = curvature * (information / weighted_squares)[:, None]
    beta = products[:, -1] / information
    beta /= (1 + beta * (cubes - 3 * (projection * curvature).sum(axis=1)) / (2 * information)).clip(0.7, 3)
    beta = beta.clip(-2, 2)[:, None]
    effects = np.hstack([-beta * projection - beta**2 / 2 * curvature, beta])
    return _InitialEstimate(
        effects, projection + beta * curvature, information > _COLLINEARITY_TOLERANCE * weighted_squares
    )


def _fit_by_approximate_newton(
    block: Block, null_model: NullModel, initial: _InitialEstimate, active_indices: np.ndarray
) -> np.ndarray:
    """Return beta and its SE as (2, variants); NaN unless the variant is in `active_indices` and converges."""
    estimates = np.full((2, block.n_variants), np.nan)
    effects = initial.effects[active_indices]
    projection = initial.projection[active_indices]
    for _ in range(_MAX_APPROXIMATE_STEPS):
        if not len(active_indices):
            break
        score, cross_products = compute_newton_sums(
            block.data, active_indices, block.center[active_indices], null_model.tiles, effects, projection
        )
        projection_update = cross_products[:, :-1]
        explained_information = (projection_update**2).sum(axis=1)
        information = cross_products[:, -1] - explained_information
        step = ((score[:, -1] - (projection_update * score[:, :-1]).sum(axis=1)) / information).clip(-1, 1)[:, None]
        covariate_step = score[:, :-1] - projection_update * step
        effects += np.hstack([covariate_step - projection * step, step])
        projection += projection_update
        change = np.maximum(np.abs(step[:, 0]), np.sqrt((covariate_step**2).sum(axis=1) / null_model.total_weight))
        has_converged = (change < _STEP_TOLERANCE) & (explained_information < _STEP_TOLERANCE / 4 * information)
        estimates[:, active_indices[has_converged]] = effects[has_converged, -1], information[has_converged] ** -0.5
        is_active = ~has_converged & (information > 0)
        active_indices = active_indices[is_active]
        effects = effects[is_active]
        projection = projection[is_active]
    return estimates


def _fit_by_full_newton(variant: np.ndarray, null_model: NullModel, firth: bool) -> tuple[float, float] | None:
    """Return beta and its SE for the dosages `variant` (samples,), or None if Newton's method does not converge.

    With `firth`, maximize the log-likelihood + log det(X'WX) / 2. That equals the ordinary fit to data in which each
    sample has weight 1 + h, where h is its leverage, and half of the extra weight h counts as a case. The steps use
    that fit; the SE is from X'WX.
    """
    design = np.vstack([null_model.basis.T, variant])
    response = null_model.cases if firth else null_model.response

    def evaluate_likelihood(effects: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log-likelihood, its gradient and the inverse information matrix at `effects`."""
        link = null_model.link + effects @ design
        mean = expit(link)
        weighted_design = design * (mean * (1 - mean))
        log_likelihood = -compute_logistic_loss(link, response)
        residual = response - mean
        if firth:
            information = weighted_design @ design.T
            leverage = np.einsum("ci,ci->i", np.linalg.inv(information) @ design, weighted_design)
            log_likelihood += np.linalg.slogdet(information)[1] / 2
            residual = residual + leverage * (0.5 - mean)
            weighted_design = weighted_design * (1 + leverage)
        return log_likelihood, design @ residual, np.linalg.inv(weighted_design @ design.T)

    effects = np.zeros(len(design))
    try:
        log_likelihood, score, covariance = evaluate_likelihood(effects)
        for _ in range(_MAX_FIRTH_STEPS if firth else _MAX_NEWTON_STEPS):
            step = covariance @ score
            max_link_change = np.abs(step @ design).max()
            if max_link_change < 1e-5:
                mean = expit(null_model.link + effects @ design)
                return effects[-1] + step[-1], np.sqrt(np.linalg.inv(design * mean * (1 - mean) @ design.T)[-1, -1])
            step *= min(1, 5 / max_link_change)
            while (trial := evaluate_likelihood(effects + step))[0] < log_likelihood - 1e-9 * abs(log_likelihood):
                step /= 2
            effects = effects + step
            log_likelihood, score, covariance = trial
    except np.linalg.LinAlgError:  # the weights have vanished, as they do under separation
        pass
    return None


def _fit_trait(block: Block, null_model: NullModel) -> np.ndarray:
    """Return the (5, variants) results of `fit_block` for one trait."""
    if len(null_model.sample_indices) != block.n_samples:
        block = block.take_samples(null_model.sample_indices)
    call_counts, alt_counts, squares = block.compute_allele_sums().T
    block = block.with_scaling(alt_counts / np.maximum(call_counts, 1), np.ones(block.n_variants))
    case_call_counts, case_alt_counts, _ = block.take_samples(np.flatnonzero(null_model.cases)).compute_allele_sums().T
    # An allele that only cases or only controls carry. Imputed calls would mask that separation, not remove it.
    case_allele_counts = np.array([case_alt_counts, 2 * case_call_counts - case_alt_counts])
    is_separated = ((case_allele_counts == 0) | (case_allele_counts == [alt_counts, 2 * call_counts - alt_counts])).any(
        axis=0
    )

    initial = _compute_initial_estimate(block, null_model)
    has_variance = initial.has_variance & (squares - alt_counts * block.center > 1e-12 * squares)
    beta, se = _fit_by_approximate_newton(block, null_model, initial, np.flatnonzero(has_variance & ~is_separated))
    status = np.where(has_variance, MAXIMUM_LIKELIHOOD, CONSTANT)
    for index in np.flatnonzero(has_variance & np.isnan(beta)):
        variant = block.take_variants(np.array([index])).decode()[0]
        fit = None if is_separated[index] else _fit_by_full_newton(variant, null_model, firth=False)
        if fit is None:
            fit = _fit_by_full_newton(variant, null_model, firth=True)
            status[index] = FIRTH if fit else UNCONVERGED
        beta[index], se[index] = fit or (np.nan, np.nan)
    return np.array([alt_counts / (2 * call_counts), call_counts, beta, se, status])


def fit_block(block: Block, null_models: Sequence[NullModel]) -> np.ndarray:
    """Return (traits, 5, variants): ALT's frequency, called samples, the log odds ratio, its SE, and the status."""
    with np.errstate(all="ignore"):
        return np.array([_fit_trait(block, null_model) for null_model in null_models])
