"""What the scan needs from a fitted mixed model.

Without group c, a trait y has covariance s2 V_c. P_c is the inverse of V_c after projecting out the covariates. A
variant x of the group has the score x'P_c y, with variance s2 x'P_c x.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from ooc.kernels.blocks import as_float32
from ooc.phenotypes.design import Trait
from ooc.stats.regression import compute_gram_matrix, compute_whitening_matrix, fit_regression, orthonormalize_columns

_MIN_AXIS_Z = 2.0


def compute_basis(covariates: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return a basis Q (samples, rank) of `covariates` with Q'WQ = I, for W = diag(`weights`) or the identity."""
    if weights is None:
        return orthonormalize_columns(covariates)
    return covariates @ compute_whitening_matrix(compute_gram_matrix(covariates, weights)).T


def _fit_probabilities(status: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    design = compute_basis(covariates)
    return expit(design @ fit_regression(design, status, binary=True)).clip(1e-9, 1 - 1e-9)


def select_predictive_axes(status: np.ndarray, covariates: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return the columns of `axes` (samples, any) along which the prevalence of the 0/1 `status` varies.

    The variance of a score depends on that prevalence. With few cases, a regression on all axes would fit noise.
    """
    if not axes.shape[1]:
        return axes
    probabilities = _fit_probabilities(status, covariates)
    weights = probabilities * (1 - probabilities)
    basis = compute_basis(covariates, weights)
    adjusted = axes - basis @ ((basis.T * weights) @ axes)
    return axes[:, ((status - probabilities) @ adjusted) ** 2 > _MIN_AXIS_Z**2 * (weights @ adjusted**2) + 1e-9]


@dataclass(frozen=True)
class CaseModel:
    """The logistic regression of a binary trait on its covariates, over the samples with an observed value."""

    residuals: np.ndarray  # (samples,): the 0/1 status less `probabilities`
    probabilities: np.ndarray
    basis: np.ndarray  # float32 Q (samples, rank), with Q'WQ = I

    @classmethod
    def from_status(cls, status: np.ndarray, covariates: np.ndarray, axes: np.ndarray | None = None) -> Self:
        """Fit `status` (samples,). All `axes` are in the basis, but only the predictive ones in the regression."""
        axes = covariates[:, :0] if axes is None else axes
        probabilities = _fit_probabilities(
            status, np.hstack([covariates, select_predictive_axes(status, covariates, axes)])
        )
        basis = compute_basis(compute_basis(np.hstack([covariates, axes])), probabilities * (1 - probabilities))
        return cls(status - probabilities, probabilities, as_float32(basis))

    @property
    def weights(self) -> np.ndarray:
        """The diagonal of W."""
        return self.probabilities * (1 - self.probabilities)


class WorkingResponse(NamedTuple):
    """The response of the linear mixed model: a quantitative trait, or a binary trait's logistic residual."""

    values: np.ndarray  # (samples,), NaN where the trait is missing
    case_model: CaseModel | None

    @classmethod
    def from_trait(cls, trait: Trait, covariates: np.ndarray, axes: np.ndarray) -> Self:
        if not trait.is_binary:
            return cls(trait.values, None)
        is_observed = trait.is_observed
        case_model = CaseModel.from_status(trait.values[is_observed], covariates[is_observed], axes[is_observed])
        values = np.full(len(is_observed), np.nan)
        values[is_observed] = case_model.residuals
        return cls(values, case_model)


class LocoFit(NamedTuple):
    """One trait's model without one group."""

    residuals: np.ndarray  # float32 (observed samples,): P_c y
    variance: float  # s2
    # The eigenvalues of the pool's P_c. Unless the model is exact, it is (2,): the mean ratio of x'P_c x to x's
    # residual squares for a common variant, and for a variant with one carrier.
    precisions: np.ndarray
    # For an exact model whose pool has other samples, float32 T (those samples, rank): T T' is (W'DW)^-1 of `exact`.
    missing_factor: np.ndarray | None = None


@dataclass(frozen=True)
class TraitModel:
    fits: dict[int, LocoFit]  # by group
    case_model: CaseModel | None
    reference_weight: float = np.nan  # for a binary trait: the mean of p (1 - p) that the variance of `fits` assumes


class SamplePool(NamedTuple):
    """The union of the samples of some exact models."""

    sample_indices: np.ndarray
    eigenvectors: Mapping[int, np.ndarray]  # by group, float32 (samples, degrees of freedom): those of the pool's P_c


@dataclass(frozen=True)
class MixedNullModel:
    """The models of traits that are observed in the same samples."""

    sample_indices: np.ndarray
    basis: np.ndarray  # float32 (observed samples, rank): an orthonormal basis of the covariates
    traits: Sequence[TraitModel]

    @property
    def degrees_of_freedom(self) -> int:
        """Of a variant's t statistic."""
        return self.basis.shape[0] - self.basis.shape[1] - 1
