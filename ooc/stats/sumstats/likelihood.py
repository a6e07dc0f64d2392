"""The likelihood of one LD block's effects, given z-scores and a reference's correlation matrix R.

With N the block's sample size and b the standardised effects,

    z ~ N(sqrt(N) R b, s (R + d I))

The ridge d absorbs the differences between the reference's LD and the GWAS's. With P = (R + d I)^-1, the Gram matrix
G = R P R = R - d I + d^2 P does not depend on the trait, so all traits share one factorisation. A variant with a
smaller sample, an absent one and a rejected one have additional noise; their z-scores become conditional means.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import blas, lapack

from ooc.kernels.blocks import as_float32
from ooc.kernels.solvers.ld_inverse import invert_with_ridge, quantize_gram
from ooc.stats.gibbs.block import GramBlock

RIDGES = (0.05, 0.2, 0.8, 3.2)  # a block takes the first under which its z-scores are plausible
_FULL_SAMPLE_QUANTILE = 0.8  # of the block's sample sizes, which defines N
_MIN_EXCESS_VARIANCE = 0.03  # of a z-score, N / n - 1; less is ignored
_ABSENT_VARIANCE = 1e6
_SIGNAL_INFLATION = 2.0  # of the covariance of z, by true effects, in conditional means and tests
_MAX_SIGN_GAIN = 5.0  # in log likelihood, from reversing a z-score's sign
_MAX_RESIDUAL_CHI2 = 25.0  # of a z-score given all others
_SCREENING_FACTOR = 0.3  # of that limit, for an approximate statistic
_MAX_REJECTED_FRACTION = 0.05
_MAX_RESIDUAL_INFLATION = 1.5
_RIDGE_PER_NOISE_VARIANCE = 3  # errors in LD are heavy-tailed and correlated, so the ridge must exceed their variance


@dataclass(frozen=True, eq=False)
class FactorizedBlock:
    """R and P for one ridge d, as C-ordered float32. P is symmetric, and only the upper triangle of R is defined."""

    correlations: np.ndarray
    ridge: float
    precision: np.ndarray

    @classmethod
    def from_correlations(cls, correlations: np.ndarray, ridge: float) -> Self:
        """Invert R + `ridge` I. `correlations` is the lower triangle of R, preferably in Fortran order."""
        upper_correlations = as_float32(correlations.T)
        precision = np.empty_like(upper_correlations)
        if not invert_with_ridge(upper_correlations, ridge, precision):
            raise np.linalg.LinAlgError(f"An LD block of {len(precision)} variants is not positive semidefinite.")
        return cls(upper_correlations, ridge, precision)

    def multiply_precision(self, vector: np.ndarray) -> np.ndarray:
        return blas.ssymv(1.0, self.precision.T, vector, lower=1)

    def select_precision(self, row_indices: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Return the submatrix of P in Fortran order."""
        return self.precision[column_indices].take(row_indices, axis=1).T

    @cached_property
    def squared_precision_trace(self) -> float:
        """tr(PP)."""
        values = self.precision.reshape(-1)
        return float(values @ values)

    def build_gram(self) -> GramBlock:
        correlations = GramBlock.allocate_correlations(len(self.precision))
        return GramBlock(correlations, quantize_gram(self.correlations, self.precision, self.ridge, correlations))


class BlockScores(NamedTuple):
    """One trait's log likelihood scores'b - gram_scale b'Gb / 2."""

    scores: np.ndarray  # (variants,)
    gram_scale: float
    is_rejected: np.ndarray  # (variants,): the z-score contradicts its neighbours
    is_plausible: bool  # under the block's ridge


class _Denoiser:
    """Removes the expected additional noise from z-scores whose noise variances are `excess_variances`."""

    def __init__(self, block: FactorizedBlock, excess_variances: np.ndarray) -> None:
        self._block = block
        self._indices = np.flatnonzero(excess_variances > _MIN_EXCESS_VARIANCE)
        if len(self._indices):
            matrix = block.select_precision(self._indices, self._indices)
            np.fill_diagonal(matrix, np.diagonal(matrix) + _SIGNAL_INFLATION / excess_variances[self._indices])
            self._factor = lapack.spotrf(matrix, lower=1, overwrite_a=1)[0]

    def denoise(self, z: np.ndarray) -> np.ndarray:
        if not len(self._indices):
            return z
        denoised = z.copy()
        right_side = self._block.multiply_precision(z)[self._indices]
        denoised[self._indices] -= lapack.spotrs(self._factor, right_side, lower=1)[0]
        return denoised

    def compute_noisy_precision(self, indices: np.ndarray) -> np.ndarray:
        """Return the submatrix `indices` of the precision Q of z with its additional noise: Qz = P denoise(z)."""
        precision = self._block.select_precision(indices, indices).astype(float)
        if len(self._indices):
            whitened = blas.strsm(1.0, self._factor, self._block.select_precision(self._indices, indices), lower=1)
            precision -= whitened.T @ whitened
        return precision


def _reject_outliers(
    z: np.ndarray, gradients: np.ndarray, precision: np.ndarray, chi2_limits: np.ndarray
) -> np.ndarray:
    """Return the indices of the z-scores that contradict the others, removing the most extreme one at a time.

    `precision` is Q for these z-scores, and `gradients` is Qz. One error makes its neighbours look wrong too, so both
    are updated after each removal.
    """
    is_rejected = np.zeros(len(z), bool)
    while True:
        diagonal = np.diagonal(precision).clip(min=1e-9)
        chi2 = gradients**2 / diagonal / _SIGNAL_INFLATION
        sign_gains = 2 * z * (gradients - z * diagonal) / _SIGNAL_INFLATION
        is_suspect = ((sign_gains > _MAX_SIGN_GAIN) | (chi2 > chi2_limits)) & ~is_rejected
        if not is_suspect.any():
            return np.flatnonzero(is_rejected)
        worst = np.where(is_suspect, chi2, -1).argmax()
        is_rejected[worst] = True
        coefficients = precision[worst] / diagonal[worst]
        gradients = gradients - coefficients * gradients[worst]
        precision = precision - np.outer(coefficients, precision[worst])


def _compute_chi2_limits(z: np.ndarray) -> np.ndarray:
    """Return the largest residual chi-square of each z-score that true effects nearby could explain."""
    window_size = 32
    window_maxima = np.maximum.reduceat(z**2, np.arange(0, len(z), window_size))
    padded = np.concatenate([[0], window_maxima, [0]], dtype=z.dtype)
    nearby_maxima = np.maximum(window_maxima, np.maximum(padded[2:], padded[:-2]))
    return _MAX_RESIDUAL_CHI2 + np.repeat(nearby_maxima, window_size)[: len(z)] / _SIGNAL_INFLATION


def _is_ridge_sufficient(block: FactorizedBlock, z: np.ndarray, gradients: np.ndarray, ld_score: float) -> bool:
    """Return whether the ridge covers the noise by which `z` exceeds what R predicts. `gradients` is Pz.

    If R is right and the effects have the variance v, E |Pz|^2 = tr(PRP) + v tr(PRRP). Independent noise of variance e
    adds e tr(PP).
    """
    diagonal = np.diagonal(block.precision).astype(float)
    effect_variance = max(float(z @ z) / len(z) - 1, 0) / ld_score
    ridge = block.ridge
    expected = diagonal.sum() - ridge * block.squared_precision_trace
    expected += effect_variance * (len(z) - 2 * ridge * diagonal.sum() + ridge**2 * block.squared_precision_trace)
    observed = np.minimum(gradients**2, _MAX_RESIDUAL_CHI2 * (diagonal + effect_variance)).sum()
    noise_variance = (observed - expected) / block.squared_precision_trace
    max_inflation = _MAX_RESIDUAL_INFLATION + 3 * (2 / len(z)) ** 0.5
    return bool(observed <= max_inflation * expected or _RIDGE_PER_NOISE_VARIANCE * noise_variance <= ridge)


def compute_block_scores(
    block: FactorizedBlock, marginal_effects: np.ndarray, sample_sizes: np.ndarray, ld_score: float, reference_size: int
) -> BlockScores:
    """Return the likelihood of one trait, after rejecting the variants that contradict their neighbours.

    `marginal_effects` (variants,) are correlations with the trait, NaN where absent, and `sample_sizes` their n.
    `ld_score` is the block's mean, and `reference_size` the number of samples from which R was estimated.
    """
    is_present = ~np.isnan(marginal_effects)
    present_sizes = np.sort(sample_sizes[is_present])
    full_size = float(present_sizes[int(_FULL_SAMPLE_QUANTILE * len(present_sizes))])
    z = np.where(is_present, marginal_effects * full_size**0.5, 0).astype(np.float32)
    excess_variances = np.where(is_present, (full_size / sample_sizes - 1).clip(min=0), _ABSENT_VARIANCE)
    denoiser = _Denoiser(block, excess_variances)
    denoised = denoiser.denoise(z)
    gradients = block.multiply_precision(denoised)

    diagonal = np.diagonal(block.precision)
    chi2_limits = _compute_chi2_limits(z)
    approximate_chi2 = gradients**2 * (1 / diagonal + excess_variances / _SIGNAL_INFLATION) / _SIGNAL_INFLATION
    may_be_reversed = (2 * z * gradients > _MAX_SIGN_GAIN * _SIGNAL_INFLATION) & (approximate_chi2 > _MAX_SIGN_GAIN / 2)
    candidates = np.flatnonzero(is_present & (may_be_reversed | (approximate_chi2 > _SCREENING_FACTOR * chi2_limits)))
    is_rejected = np.zeros(len(z), bool)
    if len(candidates):
        precision = denoiser.compute_noisy_precision(candidates)
        rejected = _reject_outliers(z[candidates], gradients[candidates], precision, chi2_limits[candidates])
        if len(rejected):
            is_rejected[candidates[rejected]] = True
            z[candidates[rejected]] -= np.linalg.solve(
                precision[np.ix_(rejected, rejected)], gradients[candidates[rejected]]
            )
            denoised = denoiser.denoise(z)
            gradients = block.multiply_precision(denoised)

    is_plausible = is_rejected.sum() <= _MAX_REJECTED_FRACTION * len(z) + 2 and _is_ridge_sufficient(
        block, denoised, gradients, ld_score
    )
    # The error of the reference's R times the effects has the covariance R N b'Rb / reference_size.
    explained_chi2 = max(float(denoised @ gradients) - len(z) + block.ridge * float(diagonal.sum()), 0)
    gram_scale = full_size / (1 + explained_chi2 / reference_size)
    scores = (denoised - block.ridge * gradients) * (gram_scale / full_size**0.5)
    return BlockScores(scores, gram_scale, is_rejected, bool(is_plausible))
