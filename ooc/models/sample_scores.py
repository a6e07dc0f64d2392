"""Apply a model's weights to samples: score, ancestry, call rate and z, in one pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.models.model import Model
from ooc.models.scoring import MatchedWeights, sum_scores
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MIN_PC_FRACTION = 0.25  # of a PC's squared loadings: less does not locate a sample
_MIN_SCORE_FRACTION = 1e-3  # of the score's variance: less cannot be told from rounding
_MATCH_BYTES_PER_VARIANT = 250  # the model's table of variants, the match and its temporary arrays
_PASS_BYTES_PER_VARIANT = 80  # two columns of weights


class SampleScores(NamedTuple):
    """The arrays are (samples, equations), unless noted. NaN marks an undefined value."""

    score: np.ndarray
    ancestry: np.ndarray
    genetic: np.ndarray
    z: np.ndarray
    call_rate: np.ndarray  # (samples,), among the model's matched variants
    pcs: np.ndarray  # (samples, PCs), without a correction for unobserved variants
    lost_variance: np.ndarray  # of the score, over the variants at which a sample has no call

    def clear_rows(self, mask: np.ndarray) -> SampleScores:
        """Return a copy with scores of 0 and an undefined `z` in the rows of `mask`, which may append rows."""
        padded = SampleScores(*(pad_rows(array, len(mask)) for array in self))
        for array in (padded.score, padded.ancestry, padded.genetic, padded.pcs):
            array[mask] = 0
        padded.z[mask] = np.nan
        return padded


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return a copy of `array` with rows of 0 appended up to `row_count`."""
    return np.concatenate([array, np.zeros((row_count - len(array), *array.shape[1:]))])


@dataclass(frozen=True, eq=False)
class _MissingCallSums(MatchedWeights):
    """Sums of `weights` over the matched variants at which a sample has no call."""

    def fill_table(self, table: np.ndarray, variant_indices: np.ndarray) -> np.ndarray:
        unit_fill = (self.match.offset + 1) / 2  # the frequency at which a missing call adds one copy
        for column in range(self.column_count):
            cohort_weights = self.match.compute_cohort_weights(self.weights[:, column], unit_fill)
            table[1, np.searchsorted(variant_indices, cohort_weights.variant_indices), column] = (
                cohort_weights.if_missing
            )
        return np.zeros(self.column_count)


def _build_summands(model: Model, calibrated_indices: list[int]) -> np.ndarray:
    """Return float32 (variants, columns) values to sum over each sample's called variants.

    The first column is 1. Each equation in `calibrated_indices` adds a column for the variance of its score, and one
    for the score's slope on each PC.
    """
    summands = np.ones((len(model.variants), 1 + len(calibrated_indices) * (1 + model.pc_count)), np.float32, "F")
    for start, index in zip(range(1, summands.shape[1], 1 + model.pc_count), calibrated_indices, strict=True):
        weights = model.score_weights[:, index]
        variances = weights**2 * model.genotype_variances
        summands[:, start] = variances / variances.sum()
        np.multiply(model.pc_effects, weights[:, None], out=summands[:, start + 1 : start + 1 + model.pc_count])
    return summands


def _sum_matched(values: np.ndarray, match: VariantMatch) -> np.ndarray:
    """Return the float64 column sums of `values`, (model variants, columns), over the matched variants."""
    return values.sum(axis=0, dtype=np.float64, where=match.is_matched[:, None])


def _compute_neighbor_fraction(weights: np.ndarray, match: VariantMatch) -> float:
    """Return the fraction of matched variants with a weight whose successor with a weight is matched too."""
    is_matched = match.is_matched[weights != 0]
    successors = is_matched[1:][is_matched[:-1]]
    return float(successors.mean()) if len(successors) else 1.0


def _rescale_pcs(
    model: Model, match: VariantMatch, projections: np.ndarray, call_rate: np.ndarray
) -> np.ndarray | None:
    """Correct `projections`, (samples, PCs), for unobserved variants; None if too few match to locate a sample."""
    fractions = model.compute_matched_fractions(model.pc_loadings, match)
    if fractions.min(initial=1) < _MIN_PC_FRACTION:
        logger.warning(
            f"z and percentile are NA: only {fractions.min():.1%} of the loadings of PC{fractions.argmin() + 1} are "
            f"matched, under the limit of {_MIN_PC_FRACTION:.0%}. Give all of the model's variants."
        )
        return None
    return projections / fractions / np.where(call_rate > 0, call_rate, np.nan)[:, None]


def estimate_memory(model: Model) -> tuple[int, int]:
    """Return the bytes that applying `model` holds throughout, and the minimum for the matrices of a pass."""
    equation_count = len(model.equations)
    float32_column_count = 2 * model.pc_count + 1 + equation_count * (1 + model.pc_count)
    reserved_bytes = _MATCH_BYTES_PER_VARIANT + 16 * equation_count + 4 * float32_column_count
    return reserved_bytes * len(model.variants) + model.extension_bytes, _PASS_BYTES_PER_VARIANT * len(model.variants)


def compute_sample_scores(model: Model, genotypes: Genotypes, match: VariantMatch) -> SampleScores:
    """Apply `model` to `genotypes`, whose scaling is ignored. `match` is from `Model.match_genotypes`."""
    frequency = model.variants["frequency"].to_numpy()
    calibrated_indices = [index for index, equation in enumerate(model.equations) if equation.distribution]
    summands = _build_summands(model, calibrated_indices)
    column_groups = [
        MatchedWeights(match, model.score_weights, frequency),
        MatchedWeights(match, model.pc_loadings, frequency),
        _MissingCallSums(match, summands, frequency),
    ]
    sums = sum_scores(genotypes, [group for group in column_groups if group.column_count])
    score, projections, missing_sums = np.split(sums, np.cumsum([len(model.equations), model.pc_count]), axis=1)
    score = score - column_groups[0].mean_scores
    projections = projections - column_groups[1].mean_scores
    called_sums = _sum_matched(summands, match) - missing_sums
    call_rate = called_sums[:, 0].round() / (match.is_matched.sum() or np.nan)

    z = np.full(score.shape, np.nan)
    lost_variance = np.zeros(score.shape)
    for index, observed_fraction in zip(calibrated_indices, called_sums[:, 1 :: 1 + model.pc_count].T, strict=True):
        distribution = model.equations[index].distribution
        assert distribution
        lost_variance[:, index] = np.exp(distribution.log_variance) * (1 - observed_fraction).clip(min=0)
    pcs = _rescale_pcs(model, match, projections, call_rate) if calibrated_indices else None
    if pcs is not None:
        equation_sums = np.split(called_sums[:, 1:], len(calibrated_indices), axis=1)
        for index, columns in zip(calibrated_indices, equation_sums, strict=True):
            distribution = model.equations[index].distribution
            assert distribution
            observed_fraction = np.where(columns[:, 0] > _MIN_SCORE_FRACTION, columns[:, 0], np.nan)
            neighbor_fraction = _compute_neighbor_fraction(model.score_weights[:, index], match) * call_rate
            mean = (columns[:, 1:] * pcs).sum(axis=1)
            variance = distribution.compute_variance(pcs, observed_fraction, neighbor_fraction)
            z[:, index] = (score[:, index] - mean) / np.sqrt(variance)

    ancestry = projections @ model.pc_slopes
    is_separable = np.array([equation.pc_slopes is not None for equation in model.equations])
    return SampleScores(
        score=np.where(is_separable, score, np.nan),
        ancestry=np.where(is_separable, ancestry, np.nan),
        genetic=score + ancestry,
        z=z,
        call_rate=call_rate,
        pcs=projections,
        lost_variance=lost_variance,
    )
