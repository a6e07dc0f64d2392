"""Check that genotypes have the ploidy and count the alleles that a model was trained on."""

import numpy as np

from ooc.errors import InputError
from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.models.scoring import MatchedWeights, sum_scores
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_MIN_VARIANT_COUNT = 20
_POPULATION_VARIANCE = 0.02  # of an allele's frequency between populations
_MAX_SAMPLE_VARIANCE = 0.25  # of one inbred sample's frequency of an allele
_MAX_INDEPENDENT_MARKER_COUNT = 50  # LD leaves about this many in a biparental family
_MIN_Z_SCORE = 3
# Limits on the slope of these frequencies on those in training. It is 1 for the same alleles, and -1 for the others.
_REFUSED_SLOPE = 0.15
_SUSPECT_SLOPE = 0.5
# Limits on the difference between the mean frequencies. Reading -1/0/1 as 0/1/2 shifts it by 0.5.
_REFUSED_SHIFT = 0.35
_SUSPECT_SHIFT = 0.12


def check_ploidy(model_name: str, model_ploidy: int, genotypes: Genotypes) -> None:
    """Raise InputError unless `genotypes` have `model_ploidy`."""
    if genotypes.ploidy != model_ploidy:
        raise InputError(
            f"{model_name} was trained at ploidy {model_ploidy}, but {genotypes.source.name} is read with ploidy "
            f"{genotypes.ploidy}. Give genotypes that count 0 to {model_ploidy} copies, with --ploidy {model_ploidy}."
        )


def _find_unnamed_matches(match: VariantMatch) -> np.ndarray:
    """Return the mask of matched query variants for which the model or the genotypes name no allele."""
    query = match.query_variants
    cohort = match.cohort_variants
    is_query_unnamed = ((query["effect"] == ".") & (query["other"] == ".")).to_numpy()
    is_cohort_unnamed = ((cohort["ref"] == ".") & (cohort["alt"] == ".")).to_numpy()
    return match.is_matched & (is_query_unnamed | is_cohort_unnamed[match.variant_indices])


def check_counted_alleles(model_name: str, match: VariantMatch, frequency: np.ndarray, genotypes: Genotypes) -> None:
    """Compare the training `frequency` of the effect alleles with `genotypes`, at the markers without named alleles.

    Raise InputError if the frequencies show another coding, and warn if they suggest one. This takes one pass, unless
    all alleles are named.
    """
    is_unnamed = _find_unnamed_matches(match)
    marker_count = int(is_unnamed.sum())
    if not marker_count:
        return
    add_counts({"variants.without_alleles": marker_count})
    logger.info(f"{marker_count:,} markers lack alleles on one side, and are assumed to count the same allele on both")
    if marker_count < _MIN_VARIANT_COUNT:
        return
    contrast = np.where(is_unnamed, frequency - frequency[is_unnamed].mean(), 0)
    weights = MatchedWeights(match, np.column_stack([contrast, is_unnamed / marker_count]), frequency)
    contrast_difference, shift = (sum_scores(genotypes, [weights]).mean(axis=0) - weights.mean_scores) / 2
    sum_of_squares = max(float(contrast @ contrast), 1e-12)
    slope = 1 + contrast_difference / sum_of_squares
    noise_variance = _POPULATION_VARIANCE + _MAX_SAMPLE_VARIANCE / genotypes.n_samples
    noise_variance *= max(1, marker_count / _MAX_INDEPENDENT_MARKER_COUNT)
    is_slope_significant = 1 - slope > _MIN_Z_SCORE * np.sqrt(noise_variance / sum_of_squares)
    is_shift_significant = abs(shift) > _MIN_Z_SCORE * np.sqrt(noise_variance / marker_count)

    def exceeds_limits(min_slope: float, max_shift: float) -> bool:
        return (is_slope_significant and slope < min_slope) or (is_shift_significant and abs(shift) > max_shift)

    evidence = (
        f"the allele frequencies in {genotypes.source.name} have a slope of {slope:.2f} on those of {model_name}, and "
        f"differ by {shift:+.2f} on average, at {marker_count:,} markers whose alleles are not named"
    )
    if exceeds_limits(_REFUSED_SLOPE, _REFUSED_SHIFT):
        raise InputError(
            f"The allele coding differs from that in training: {evidence}. Count the same allele of each marker on the "
            "same scale in both files, or give both in a format that names alleles. If the coding is the same and the "
            "populations differ this much, pass --no-coding-check."
        )
    if exceeds_limits(_SUSPECT_SLOPE, _SUSPECT_SHIFT):
        logger.warning(f"Check that the allele coding is the same as in training: {evidence}")
