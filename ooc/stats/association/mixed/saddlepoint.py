"""The saddlepoint approximation to the tail of a binary trait's score, and Firth's estimate of the effect.

The score is S = sum of x_i (y_i - p_i), where x is a variant less its weighted regression on the covariates, and the
y_i are independent. Samples with similar x and p are merged into binomial cells, so that the iterations cost the same
for any number of samples. Each variant's x is scaled so that S has variance 1.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from ooc.stats.association.mixed.null_model import CaseModel

MIN_Z = 2.0  # below it, the normal approximation is accurate enough
_VALUE_BIN_COUNT = 48
_PROBABILITY_BIN_COUNT = 8
_LOG_ODDS_RANGE = 8.0  # below the maximum; lower probabilities share the first bin
_MAX_STEPS = 100
_TOLERANCE = 1e-4  # of the equations, in standard deviations of S
_MAX_LOG_ODDS_STEP = 2.0


class _Cells(NamedTuple):
    """Each field is (variants, cells). An empty cell has the count 0."""

    counts: np.ndarray
    values: np.ndarray  # x
    probabilities: np.ndarray
    log_odds: np.ndarray

    def take_variants(self, indices: np.ndarray) -> Self:
        return type(self)(*(field[indices] for field in self))

    def compute_tilted_probabilities(self, tilts: np.ndarray) -> np.ndarray:
        return special.expit(self.log_odds + tilts[:, None] * self.values)

    def compute_cumulants(self, tilted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of S, each (variants,), if the cells had the probabilities `tilted`."""
        weighted_values = self.counts * self.values
        return (
            np.vecdot(weighted_values, tilted - self.probabilities),
            np.vecdot(weighted_values * self.values, tilted * (1 - tilted)),
        )


def _build_cells(adjusted: np.ndarray, case_model: CaseModel) -> tuple[_Cells, np.ndarray]:
    """Return the cells of `adjusted` (variants, samples), and each variant's observed S in terms of those cells."""
    log_odds = special.logit(case_model.probabilities)
    low = max(log_odds.min(), log_odds.max() - _LOG_ODDS_RANGE)
    edges = np.linspace(low, log_odds.max() + 1e-6, _PROBABILITY_BIN_COUNT + 1)[1:-1]
    offsets = np.searchsorted(edges, log_odds, side="right") * _VALUE_BIN_COUNT
    case_indices = np.flatnonzero(case_model.residuals > 0)
    cell_count = _VALUE_BIN_COUNT * _PROBABILITY_BIN_COUNT
    sums = np.empty((4, len(adjusted), cell_count))
    for index, row in enumerate(adjusted):
        minimum = row.min()
        cell_indices = ((row - minimum) * ((_VALUE_BIN_COUNT - 0.5) / (row.max() - minimum))).astype(np.intp) + offsets
        for out, weights in zip(sums[:3, index], (None, row, case_model.probabilities), strict=True):
            out[:] = np.bincount(cell_indices, weights, cell_count)
        sums[3, index] = np.bincount(cell_indices[case_indices], minlength=cell_count)
    is_empty = sums[0] == 0
    order = np.argsort(is_empty, axis=1, kind="stable")[:, : cell_count - is_empty.sum(axis=1).min()]
    counts, value_sums, expected_counts, case_counts = np.take_along_axis(sums, order[None], axis=2)
    probabilities = np.where(counts > 0, expected_counts / counts.clip(min=1), 0.5)
    values = value_sums / counts.clip(min=1)
    values /= np.sqrt(np.vecdot(counts * values**2, probabilities * (1 - probabilities)))[:, None]
    cells = _Cells(counts, values, probabilities, special.logit(probabilities))
    return cells, np.vecdot(values, case_counts - expected_counts)


def _find_saddlepoints(cells: _Cells, scores: np.ndarray) -> np.ndarray:
    """Return the tilts at which S has the positive means `scores`, by Newton's method safeguarded with bisection."""
    tilts = np.minimum(scores, 2 * _MAX_LOG_ODDS_STEP / np.abs(cells.values).max(axis=1))
    lows = np.zeros(len(scores))
    highs = np.full(len(scores), np.inf)
    active = np.arange(len(scores))
    for _ in range(_MAX_STEPS):
        current = tilts[active]
        means, variances = cells.compute_cumulants(cells.compute_tilted_probabilities(current))
        errors = means - scores[active]
        lows[active] = np.where(errors < 0, current, lows[active])
        highs[active] = np.where(errors < 0, highs[active], current)
        proposals = np.minimum(current - errors / variances, 4 * current)
        is_inside = (proposals > lows[active]) & (proposals < highs[active])
        is_active = np.abs(errors) > _TOLERANCE * np.sqrt(variances)
        active = active[is_active]
        if not len(active):
            break
        tilts[active] = np.where(is_inside[is_active], proposals[is_active], (lows[active] + highs[active]) / 2)
        cells = cells.take_variants(is_active)
    return tilts


def _compute_log_tail(cells: _Cells, scores: np.ndarray) -> np.ndarray:
    """Return log P(S >= `scores`), for positive `scores`, by Barndorff-Nielsen's formula."""
    is_positive = cells.values > 0
    maxima = np.vecdot(cells.counts * cells.values, is_positive - cells.probabilities)
    log_extreme = np.vecdot(cells.counts, special.log_expit(np.where(is_positive, cells.log_odds, -cells.log_odds)))
    log_tail = np.where(scores <= maxima * (1 + 1e-6), log_extreme, -np.inf)  # at the maximum, and beyond it
    is_interior = scores < maxima * (1 - 1e-6)
    cells = cells.take_variants(is_interior)
    scores = scores[is_interior]
    tilts = _find_saddlepoints(cells, scores)
    shifts = tilts[:, None] * cells.values
    log_ratios = special.log_expit(-cells.log_odds) - special.log_expit(-cells.log_odds - shifts)
    root = np.sqrt(2 * (tilts * scores - np.vecdot(cells.counts, log_ratios - shifts * cells.probabilities)))
    _, variances = cells.compute_cumulants(cells.compute_tilted_probabilities(tilts))
    approximation = special.log_ndtr(-root - np.log(tilts * np.sqrt(variances) / root) / root)
    log_tail[is_interior] = np.fmin(approximation, -(root**2) / 2)  # Chernoff's bound
    return log_tail


def _estimate_by_firth(cells: _Cells, scores: np.ndarray) -> np.ndarray:
    """Return the tilts that maximize the likelihood of `scores` with Firth's penalty."""
    tilts = np.zeros(len(scores))
    max_steps = _MAX_LOG_ODDS_STEP / np.abs(cells.values).max(axis=1)
    active = np.arange(len(scores))
    for _ in range(_MAX_STEPS):
        tilted = cells.compute_tilted_probabilities(tilts[active])
        means, variances = cells.compute_cumulants(tilted)
        leverages = cells.values**2 * tilted * (1 - tilted) / variances[:, None]
        gradients = scores[active] - means + np.vecdot(cells.counts * leverages, cells.values * (0.5 - tilted))
        curvatures = variances * (1 + np.vecdot(cells.counts, leverages**2))
        tilts[active] += (gradients / curvatures).clip(-max_steps[active], max_steps[active])
        is_active = np.abs(gradients) > _TOLERANCE
        active = active[is_active]
        if not len(active):
            break
        cells = cells.take_variants(is_active)
    return tilts


def compute_correction_factors(
    adjusted: np.ndarray, z: np.ndarray, case_model: CaseModel
) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors (variants,) that correct the score statistics `z`, and the one-step effects.

    `adjusted` (variants, samples) holds x, and |`z`| is at least MIN_Z. A mixed model's z can exceed what independent
    samples can attain, so the factors are evaluated at no more than the observed |S|.
    """
    cells, observed_scores = _build_cells(adjusted * np.sign(z, dtype=np.float32)[:, None], case_model)
    scores = np.minimum(np.abs(z), np.maximum(np.abs(observed_scores), MIN_Z))
    tails = _compute_log_tail(cells, scores), _compute_log_tail(cells._replace(values=-cells.values), scores)
    log_p = np.logaddexp(*tails).clip(max=np.log(0.5))
    # Neither factor may grow where the score exceeds what a rare variant's carriers can attain.
    z_factors = np.fmin(-special.ndtri_exp(log_p - np.log(2)) / scores, 1)
    effect_factors = _estimate_by_firth(cells, scores) / scores
    return z_factors, np.where(scores > observed_scores + _TOLERANCE, np.fmin(effect_factors, 1), effect_factors)
