"""Genetic and residual correlations of pairs of traits, by bivariate REML."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.options.heritability import EXACT
from ooc.stats.mixed_model.average_information import pack_gradient
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.variance_components import ComponentFit, fit_variance_components

MIN_SHARED_SAMPLES = 10  # with both traits; with fewer, no residual correlation is estimated
_MIN_VARIANCE_FRACTION = 1e-4  # a smaller component is 0 up to the optimizer's tolerance


class Correlation(NamedTuple):
    """An estimate and its standard error, which are NaN if either trait lacks the component."""

    value: float = np.nan
    se: float = np.nan


class PairCorrelations(NamedTuple):
    genetic: Correlation
    residual: Correlation
    converged: bool = True


def differentiate_correlation(covariances: np.ndarray, component_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one component's correlation in `covariances` (..., components, 2, 2) and its gradient (..., 2, 2).

    Both are NaN if that component of either trait has no variance. The gradient is symmetric.
    """
    all_variances = covariances.diagonal(axis1=-2, axis2=-1)
    variances = all_variances[..., component_index, :]
    has_variance = variances > _MIN_VARIANCE_FRACTION * np.abs(all_variances.sum(axis=-2))
    deviations = np.sqrt(np.where(has_variance.all(axis=-1, keepdims=True), variances, np.nan))
    scales = deviations[..., :, None] * deviations[..., None, :]
    values = np.clip(covariances[..., component_index, 0, 1] / scales[..., 0, 1], -1, 1)
    return values, np.where(np.eye(2, dtype=bool), -values[..., None, None], 1) / scales / 2


def _compute_correlation(fit: ComponentFit, component_index: int) -> Correlation:
    """Return the correlation of one component of the bivariate `fit`, with its standard error by the delta method."""
    gradients = np.zeros(fit.covariances.shape)
    value, gradients[component_index] = differentiate_correlation(fit.covariances, component_index)
    if np.isnan(value):
        return Correlation()
    gradient = pack_gradient(gradients)
    return Correlation(float(value), float(np.sqrt(gradient @ fit.compute_sampling_covariance() @ gradient)))


def estimate_exact_correlations(model: CovarianceModel, problems: Sequence[ComponentProblem]) -> list[PairCorrelations]:
    """Fit each of the bivariate `problems` by exact REML, for a `model` whose only effect is genetic."""
    results = []
    for problem, fit in zip(problems, fit_variance_components(model, problems, 0, "Correlations", EXACT), strict=True):
        has_residual = problem.training_mask.all(axis=1).sum() >= MIN_SHARED_SAMPLES
        residual = _compute_correlation(fit, 1) if has_residual else Correlation()
        results.append(PairCorrelations(_compute_correlation(fit, 0), residual, fit.converged))
    return results
