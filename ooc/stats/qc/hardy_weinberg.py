"""Hardy-Weinberg p-values that respect each chromosome's ploidy."""

import numpy as np

from ooc.formats.chromosomes import FEMALE, HEMIZYGOUS_SEX, MALE, ChromosomeType
from ooc.kernels.blocks import CallBlock
from ooc.kernels.hardy_weinberg import compute_hardy_weinberg_log_p
from ooc.run_record import get_logger

logger = get_logger(__name__)


def compute_hardy_weinberg_p(
    calls: CallBlock, counts: np.ndarray, chromosome_types: np.ndarray, sex: np.ndarray
) -> np.ndarray:
    """Return the exact p of each variant of `calls`, or NaN where no test applies.

    `counts` is `calls.count_codes()`. X and Z are counted again by `sex`, without the samples of unknown sex.
    """
    log_p = np.full(calls.n_variants, np.nan)
    is_diploid = np.isin(chromosome_types, [ChromosomeType.AUTOSOME, ChromosomeType.PSEUDOAUTOSOMAL])
    diploid_counts = counts[is_diploid]
    log_p[is_diploid] = compute_hardy_weinberg_log_p(diploid_counts, np.zeros_like(diploid_counts))
    for chromosome_type, haploid_sex in HEMIZYGOUS_SEX.items():
        is_linked = chromosome_types == chromosome_type
        if is_linked.any() and (has_sex := np.isin(sex, [MALE, FEMALE])).any():
            linked = calls.take_variants(np.flatnonzero(is_linked))
            log_p[is_linked] = compute_hardy_weinberg_log_p(
                linked.take_samples(np.flatnonzero(has_sex & (sex != haploid_sex))).count_codes(),
                linked.take_samples(np.flatnonzero(sex == haploid_sex)).count_codes(),
            )
    return np.exp(log_p).clip(min=np.finfo(float).tiny)


def log_untested_chromosomes(chromosome_types: np.ndarray, sex: np.ndarray) -> None:
    """Log the sex chromosomes among `chromosome_types` that get no test because no sample has a known `sex`."""
    for chromosome_type in HEMIZYGOUS_SEX:
        if (chromosome_types == chromosome_type).any() and not np.isin(sex, [MALE, FEMALE]).any():
            logger.info(f"No sample has a recorded sex, so {chromosome_type.name} gets no Hardy-Weinberg test")
