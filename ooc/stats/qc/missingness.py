"""Missing rates by sample, and the standard limits on missing rates, which adapt to sparsely called data."""

import math

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

STANDARD_LIMIT = 0.1
RATE_TOLERANCE = 1e-12  # a rate exactly at its limit passes
_MIN_RELAXED_LIMIT = 0.5
_MAX_VARIANT_LOSS = 0.75  # the fraction of variants that the standard --geno may remove
_MIN_TYPICAL_FRACTION = 0.15  # of the variants, with rates from 0.05 to 0.1, and again from 0.1 to 0.15
_MAX_SAMPLE_LOSS = 0.05  # the fraction of samples that the standard --mind may remove
_MAX_RELAXED_SAMPLE_LOSS = 0.1
_MIN_REFERENCE_FRACTION = 0.1


def _count_failures(rates: np.ndarray, limit: float) -> int:
    return int((rates > limit + RATE_TOLERANCE).sum())


def _relax_limit(rates: np.ndarray, max_loss: float) -> float:
    """Return the lowest limit from 0.5 up, in whole percent, that at most the fraction `max_loss` of `rates` exceed."""
    quantile = np.quantile(rates, 1 - max_loss, method="inverted_cdf")
    return max(_MIN_RELAXED_LIMIT, math.ceil(100 * (quantile - RATE_TOLERANCE)) / 100)


def choose_variant_limit(rates: np.ndarray) -> float:
    """Return the default --geno for variants with these missing `rates`.

    Failed assays, and variants that only some of several merged arrays have, are far from the other variants' rates.
    Where many variants are just on either side of the standard limit, such rates are normal for the technology.
    """
    counts = [_count_failures(rates, factor * STANDARD_LIMIT) for factor in (0.5, 1, 1.5)]
    is_limit_typical = -np.diff(counts).max() > _MIN_TYPICAL_FRACTION * len(rates)
    if counts[1] <= _MAX_VARIANT_LOSS * len(rates) and not is_limit_typical:
        return STANDARD_LIMIT
    return _relax_limit(rates, _MAX_VARIANT_LOSS)


def choose_sample_limit(rates: np.ndarray) -> float:
    """Return the default --mind for samples with these missing `rates`. Samples without any call are not counted."""
    rates = rates[rates < 1]
    if _count_failures(rates, STANDARD_LIMIT) <= max(1, _MAX_SAMPLE_LOSS * len(rates)):
        return STANDARD_LIMIT
    return _relax_limit(rates, _MAX_RELAXED_SAMPLE_LOSS)


def log_relaxed_limit(option: str, limit: float, rates: np.ndarray, unit: str) -> None:
    """Warn if the default `limit` of `option` (geno or mind) is not the standard one. `unit` names the rows."""
    if limit != STANDARD_LIMIT:
        logger.warning(
            f"--{option} is {limit:g}, because the standard {STANDARD_LIMIT:g} would remove "
            f"{_count_failures(rates, STANDARD_LIMIT):,} of {len(rates):,} {unit}. Give --{option} to set the limit."
        )
        add_counts({f"{option}_limit_percent": round(100 * limit)})


def select_reference_variants(rates: np.ndarray, limit: float) -> np.ndarray:
    """Return the mask of variants on which samples are judged: those whose missing `rates` are within `limit`.

    Failed samples can push nearly every variant over the limit, so the best-called tenth is always included.
    """
    return rates <= max(limit, np.quantile(rates, _MIN_REFERENCE_FRACTION, method="inverted_cdf")) + RATE_TOLERANCE


def add_missing_counts(block: Block, masks: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` (samples, k) the missing calls at each of the k sets of variants in `masks` (variants, k)."""
    for column, mask in enumerate(masks.T):
        if mask.any():
            out[:, column] += block.count_missing_by_sample(mask)


def count_missing_by_sample(genotypes: Genotypes, masks: np.ndarray, missing_by_variant: np.ndarray) -> np.ndarray:
    """Return int64 (samples, k): missing calls in each of k sets of variants, given as bool `masks` (variants, k).

    Takes one pass, or none if `missing_by_variant` shows that those variants have no missing call.
    """
    shape = (genotypes.n_samples, masks.shape[1])
    if not missing_by_variant[masks.any(axis=1)].any():
        return np.zeros(shape, np.int64)
    return genotypes.sum_stripes(add_missing_counts, shape, by_variant=[masks]).astype(np.int64)
