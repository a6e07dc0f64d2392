"""The mixture-of-normals prior of one fit, and its empirical-Bayes update.

Variant j's effect is 0, or is drawn from slab c with odds exp(log_odds[c] + a_j'enrichments) against 0. Slab c has the
variance scale * grid[c] * heterozygosity_j^exponent, where the scale is such that the variances of all effects sum to
the total variance. Every parameter has a normal hyperprior, and is moved toward its posterior mode by Newton steps.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

# Indices in the parameter vector. The slabs' log odds follow, and then the log enrichments.
_TOTAL_VARIANCE = 0
_EXPONENT = 1
_FIRST_SLAB = 2
_EXPONENT_SD = 0.3
_LOG_TOTAL_VARIANCE_SD = 1.5
_LOG_ODDS_SD = 2.0
_MIN_SLAB_VARIANCE = 4.0  # in units of the mean variance of an effect
_MAX_SLAB_FRACTION = 0.05  # of the total variance
_LAST_SLAB_SHARE = 0.12  # its initial part of the total variance, relative to the first slab's
_MAX_STEP = 0.7
_DAMPING = 0.3
_MOMENTUM = 0.7
_MAX_ENRICHMENT_VARIANCE = 9.0
_MIN_ENRICHMENT_VARIANCE = 0.05  # summed over the annotations
_MAX_SUMMARY_VARIANTS = 8192


@dataclass(frozen=True, eq=False)
class VariantFeatures:
    """What the prior knows about each variant, on centered scales. Slicing selects variants."""

    log_heterozygosity: np.ndarray  # float32 (variants,)
    annotations: np.ndarray  # float32 (variants, annotations)
    annotation_units: np.ndarray  # (annotations,): the raw difference that is 1 in `annotations`

    @classmethod
    def from_values(cls, heterozygosity: np.ndarray, annotations: np.ndarray | None = None) -> Self:
        """Center `heterozygosity` (variants,) and `annotations` (variants, columns), in which NaN is the mean.

        A column with two values gets their difference as its unit, and any other column two standard deviations.
        """
        log_heterozygosity = np.log(np.clip(np.nan_to_num(heterozygosity), 1e-4, None))
        log_heterozygosity -= log_heterozygosity.sum() / max(len(log_heterozygosity), 1)
        raw_columns = np.empty((0, 0)) if annotations is None else annotations.T
        scaled = np.zeros((len(heterozygosity), len(raw_columns)), np.float32)
        units = np.ones(len(raw_columns))
        for index, column in enumerate(raw_columns):
            is_known = np.isfinite(column)
            values = column[is_known].astype(float)
            if not len(values) or values.min() == values.max():
                continue
            is_binary = np.all((values == values.min()) | (values == values.max()))
            units[index] = np.ptp(values) if is_binary else 2 * values.std()
            scaled[is_known, index] = np.clip((values - values.mean()) / units[index], -2.5, 2.5)
        return cls(log_heterozygosity.astype(np.float32), scaled, units)

    def __len__(self) -> int:
        return len(self.log_heterozygosity)

    def __getitem__(self, variants: slice | np.ndarray) -> Self:
        return type(self)(self.log_heterozygosity[variants], self.annotations[variants], self.annotation_units)

    @cached_property
    def subsample(self) -> Self:
        """A fixed random subset of the variants, on which means over all variants are estimated."""
        if len(self) <= _MAX_SUMMARY_VARIANTS:
            return self
        return self[np.sort(np.random.default_rng(0).choice(len(self), _MAX_SUMMARY_VARIANTS, replace=False))]


class PriorEvidence(NamedTuple):
    """Sums over windows of variants of the gradient g of the log marginal likelihood, for each fit."""

    gradients: np.ndarray  # (fits, parameters): the sum of g
    outer_products: np.ndarray  # (fits, parameters, parameters): the sum of gg', which estimates the information
    window_count: int

    @property
    def scale_gradients(self) -> np.ndarray:
        """(fits,): the derivative in the log of a common factor of all slab variances."""
        return self.gradients[:, _TOTAL_VARIANCE]

    @property
    def scale_information(self) -> np.ndarray:
        """(fits,): the variance of `scale_gradients`."""
        return self.outer_products[:, _TOTAL_VARIANCE, _TOTAL_VARIANCE]

    def create_zeros(self, fit_count: int) -> Self:
        """Return evidence of 0 for `fit_count` fits, with the same parameters and windows."""
        shape = fit_count, *self.outer_products.shape[1:]
        return self._replace(gradients=np.zeros(shape[:2]), outer_products=np.zeros(shape))

    @classmethod
    def from_sum(cls, parts: Iterable[PriorEvidence]) -> Self:
        """Return the sum of `parts`, of which there is at least one, in their order."""
        return cls._make(sum(values) for values in zip(*parts, strict=True))


class PriorValues(NamedTuple):
    """A prior as the sampler needs it."""

    variances: np.ndarray  # (slabs,), of a variant with the geometric mean heterozygosity
    odds: np.ndarray  # (slabs,), against 0, of a variant with the mean annotations
    exponent: float
    log_enrichments: np.ndarray  # (annotations,), per unit of `VariantFeatures.annotations`

    @property
    def large_slab_odds(self) -> np.ndarray:
        """The odds of the slabs whose variance is above the median."""
        return self.odds[(len(self.odds) + 1) // 2 :]

    def count_effective_parameters(self, precision: float) -> float:
        """Return the expected shrinkage factor of a typical variant whose likelihood has `precision`."""
        return float(self.odds @ (1 - 1 / (1 + precision * self.variances)) / (1 + self.odds.sum()))


class Enrichments(NamedTuple):
    """The log odds ratio of a nonzero effect, per unit of each raw annotation. Each field is (annotations,)."""

    log_odds_ratios: np.ndarray  # shrunk, as the prior uses them
    standard_errors: np.ndarray  # approximate, from the likelihood alone


@dataclass(init=False, eq=False)  # so that checkpoints can save it
class MixturePrior:
    """The prior of one fit. `values` holds its current state, and `update` learns from the sampler's evidence."""

    values: PriorValues

    def __init__(
        self,
        features: VariantFeatures,
        total_variance: float,
        *,
        is_total_fixed: bool = False,
        component_count: int = 6,
        exponent: float | None = None,
        expected_exponent: float = 0.7,
    ) -> None:
        """Start from `total_variance`, the expected sum of squared effects: h2 if all is standardised.

        `component_count` includes the point mass at 0, except that 1 is a single normal. `exponent` is 1 + alpha for
        standardised genotypes; None learns it, from `expected_exponent`. With `is_total_fixed`, the total variance is a
        nuisance parameter of each Newton step but does not move, so that a wrong total cannot distort the others.
        """
        self._is_total_fixed = is_total_fixed
        self._variant_count = max(len(features), 1)
        self._annotation_units = features.annotation_units
        annotation_count = len(features.annotation_units)
        slab_count = max(component_count - 1, 1)
        min_fraction = _MIN_SLAB_VARIANCE / self._variant_count
        self._grid = np.geomspace(min_fraction, max(_MAX_SLAB_FRACTION, 10 * min_fraction), slab_count)
        shares = np.geomspace(1, _LAST_SLAB_SHARE, slab_count)
        proportions = shares / shares.sum() / self._grid / self._variant_count
        is_mixture = component_count > 1
        log_odds = np.log(proportions / (1 - proportions.sum())) if is_mixture else [25.0]
        initial_exponent = expected_exponent if exponent is None else exponent
        self._hyperprior_means = np.array(
            [np.log(total_variance), initial_exponent, *log_odds, *[0] * annotation_count]
        )
        self._hyperprior_variances = np.array(
            [
                _LOG_TOTAL_VARIANCE_SD**2,
                _EXPONENT_SD**2 if exponent is None else 0,
                *[_LOG_ODDS_SD**2 if is_mixture else 0] * slab_count,
                *[1 if is_mixture else 0] * annotation_count,
            ]
        )
        self._slabs = slice(_FIRST_SLAB, _FIRST_SLAB + slab_count)
        self._annotations = slice(self._slabs.stop, None)
        self._information: np.ndarray | None = None
        self._last_step = np.zeros(len(self._hyperprior_means))
        self._enrichment_errors = np.full(annotation_count, np.inf)
        self._set_parameters(self._hyperprior_means.copy(), features)

    @property
    def total_variance(self) -> float:
        return float(np.exp(self._parameters[_TOTAL_VARIANCE]))

    @property
    def enrichments(self) -> Enrichments:
        units = self._annotation_units
        return Enrichments(self._parameters[self._annotations] / units, self._enrichment_errors / units)

    def _set_parameters(self, parameters: np.ndarray, features: VariantFeatures) -> None:
        """Set `values`, and the derivatives of the log scale in `parameters`."""
        subsample = features.subsample
        odds = np.exp(parameters[self._slabs])
        odds_factors = np.exp(np.einsum("va,a->v", subsample.annotations, parameters[self._annotations]).clip(max=14))
        null_probabilities = 1 / (1 + odds_factors * odds.sum())
        variances = np.exp(parameters[_EXPONENT] * subsample.log_heterozygosity) * odds_factors * null_probabilities
        mean_variance = variances.mean() * (odds @ self._grid)
        variances /= variances.sum()
        null_weights = variances * null_probabilities
        self._scale_derivatives = -np.concatenate(
            [
                [-1, (variances * subsample.log_heterozygosity).sum()],
                odds * self._grid / (odds @ self._grid) - (1 - null_weights.sum()) * odds / odds.sum(),
                np.einsum("va,v->a", subsample.annotations, null_weights),
            ]
        )
        self._parameters = parameters
        scale = self.total_variance / (mean_variance * self._variant_count)
        self.values = PriorValues(scale * self._grid, odds, parameters[_EXPONENT], parameters[self._annotations])

    def update(self, evidence: PriorEvidence, fit_index: int, features: VariantFeatures, step_size: float) -> None:
        """Take `step_size` of a Newton step, from row `fit_index` of `evidence`, which covers all of `features`."""
        is_free = self._hyperprior_variances > 0
        jacobian = np.eye(len(self._parameters))  # of the sampler's parameters, whose first is the log scale
        jacobian[0] = self._scale_derivatives
        gradient = evidence.gradients[fit_index] @ jacobian
        information = jacobian.T @ evidence.outer_products[fit_index] @ jacobian
        information -= np.outer(gradient, gradient) / (evidence.window_count + 1)
        self._information = information if self._information is None else (self._information + information) / 2

        precisions = 1 / self._hyperprior_variances[is_free]
        curvatures, directions = np.linalg.eigh(self._information[np.ix_(is_free, is_free)] + np.diag(precisions))
        slopes = (gradient[is_free] - precisions * (self._parameters - self._hyperprior_means)[is_free]) @ directions
        annotation_count = len(self._annotation_units)
        if annotation_count and is_free[-1]:
            annotation_directions = directions[-annotation_count:]
            modes = self._parameters[self._annotations] + annotation_directions @ (slopes / curvatures)
            self._update_enrichment_variances(modes, annotation_directions**2 @ (1 / curvatures))
        # Each eigendirection is limited separately, so that a poorly determined one does not slow the others.
        step = np.zeros(len(is_free))
        step[is_free] = directions @ (step_size * slopes / (curvatures + _DAMPING)).clip(-_MAX_STEP, _MAX_STEP)
        # Far from the mode, outer products overstate the curvature. Momentum makes up for it while a sign persists.
        step += _MOMENTUM * step_size * self._last_step * (step * self._last_step > 0)
        self._last_step = step
        if self._is_total_fixed:
            step[_TOTAL_VARIANCE] = 0
        parameters = self._parameters + step
        if is_free[_EXPONENT]:
            parameters[_EXPONENT] = parameters[_EXPONENT].clip(-0.5, 1.5)
        self._set_parameters(parameters, features)

    def _update_enrichment_variances(self, modes: np.ndarray, posterior_variances: np.ndarray) -> None:
        """Set each enrichment's hyperprior variance to the excess of its squared estimate over the expected noise.

        This is automatic relevance determination. The threshold grows with the number of annotations, as does the
        largest estimate among useless ones.
        """
        old_variances = self._hyperprior_variances[self._annotations]
        error_variances = 1 / np.maximum(1 / posterior_variances - 1 / old_variances, 1e-6)
        estimates = modes * (1 + error_variances / old_variances)
        excess = estimates**2 - (1 + np.log(len(modes))) * error_variances
        variances = excess.clip(_MIN_ENRICHMENT_VARIANCE / len(modes), _MAX_ENRICHMENT_VARIANCE)
        self._hyperprior_variances[self._annotations] = np.sqrt(old_variances * variances)
        self._enrichment_errors = np.sqrt(error_variances)
