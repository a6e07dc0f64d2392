"""Genome-wide association tests, with many traits in each pass over the genotypes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy import special

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.phenotypes.design import PCS_TERM, Trait
from ooc.stats.association import logistic
from ooc.stats.association.genome_scan import AssociationTest
from ooc.stats.association.scan import Regression, iterate_imputing_scans

GENOME_WIDE_LOG10_P = float(np.log10(5e-8))
_MODEL_FRACTION = 0.75  # of the working memory, for the per-sample arrays of the tests in one pass


def compute_t_log_p(t: np.ndarray, degrees_of_freedom: float) -> np.ndarray:
    """Return the natural log of the two-sided p of each `t` statistic, also where p underflows float64."""
    with np.errstate(divide="ignore"):
        log_p = np.log(2 * special.stdtr(degrees_of_freedom, -np.abs(t)))
    is_extreme = log_p < -690
    half_df = degrees_of_freedom / 2
    t_squared = t[is_extreme] ** 2
    # The incomplete beta function's expansion in 1 / t^2.
    log_p[is_extreme] = -half_df * np.log1p(t_squared / degrees_of_freedom) + 0.5 * np.log1p(
        degrees_of_freedom / t_squared
    )
    log_p[is_extreme] += (
        np.log1p(-half_df / (t_squared * (half_df + 1))) - np.log(half_df) - special.betaln(half_df, 0.5)
    )
    return log_p


def compute_lambda_gc(log10_p: np.ndarray) -> float:
    """Return the median chi-square (1 df) of the tests over its null value. NaN entries of `log10_p` are ignored."""
    tested = log10_p[~np.isnan(log10_p)]
    if not len(tested):
        return np.nan
    median_z = special.ndtri_exp(np.median(tested) * np.log(10) - np.log(2))
    return float((median_z / special.ndtri(0.25)) ** 2)


def _fit_linear_block(block: Block, _labels: np.ndarray, scan_block: Callable[[Block], np.ndarray]) -> np.ndarray:
    return scan_block(block).transpose(2, 0, 1)


def tabulate_linear(
    degrees_of_freedom: Sequence[float], trait_index: int, statistics: np.ndarray
) -> dict[str, np.ndarray]:
    """Return alt_freq, n (called samples), beta per copy of ALT, se, t and log10_p for each variant."""
    beta, standard_error = statistics[:2].astype(float)
    mean_copies, called_count = statistics[2:]
    return {
        "alt_freq": np.where(np.isfinite(mean_copies), mean_copies / 2, np.nan).clip(0, 1),
        "n": called_count.round().astype(np.int64),
        "beta": beta,
        "se": standard_error,
        "t": beta / standard_error,
        "log10_p": compute_t_log_p(beta / standard_error, degrees_of_freedom[trait_index]) / np.log(10),
    }


def _iterate_linear_tests(genotypes: Genotypes, traits: Sequence[Trait], max_bytes: float) -> Iterator[AssociationTest]:
    """Yield least-squares tests of `traits`. A missing call takes the mean of the samples that have the trait."""
    if not traits:
        return
    regressions = [
        Regression(trait.values, trait.design.matrix, trait.design.get_column_indices([PCS_TERM])) for trait in traits
    ]
    start = 0
    for scan_block, degrees_of_freedom in iterate_imputing_scans(genotypes, regressions, max_bytes):
        yield AssociationTest(
            traits[start : start + len(degrees_of_freedom)],
            partial(_fit_linear_block, scan_block=scan_block),
            partial(tabulate_linear, degrees_of_freedom),
        )
        start += len(degrees_of_freedom)


def _fit_logistic_block(block: Block, _labels: np.ndarray, null_models: Sequence[logistic.NullModel]) -> np.ndarray:
    return logistic.fit_block(block, null_models)


def tabulate_logistic(_trait_index: int, statistics: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns of `tabulate_linear`, with a log odds ratio for beta and z for t, firth and converged."""
    frequency, call_count, beta, standard_error, status = statistics
    return {
        "alt_freq": frequency,
        "n": call_count.astype(np.int64),
        "beta": beta,
        "se": standard_error,
        "z": beta / standard_error,
        "log10_p": (special.log_ndtr(-np.abs(beta / standard_error)) + np.log(2)) / np.log(10),
        "firth": np.isin(status, [logistic.FIRTH, logistic.UNCONVERGED]),
        "converged": status != logistic.UNCONVERGED,
    }


def _iterate_logistic_tests(
    genotypes: Genotypes, traits: Sequence[Trait], max_bytes: float
) -> Iterator[AssociationTest]:
    column_count = max((trait.design.matrix.shape[1] for trait in traits), default=0)
    trait_bytes = (20 * column_count + 52) * genotypes.n_samples
    for batch in itertools.batched(traits, max(1, int(max_bytes // trait_bytes)), strict=False):
        null_models = [logistic.NullModel.from_trait(trait) for trait in batch]
        yield AssociationTest(batch, partial(_fit_logistic_block, null_models=null_models), tabulate_logistic)


def iterate_regression_passes(genotypes: Genotypes, traits: Sequence[Trait]) -> Iterator[list[AssociationTest]]:
    """Yield the linear and logistic tests of `traits` for each pass. One pass takes all that fit the memory budget."""
    quantitative_traits = [trait for trait in traits if not trait.is_binary]
    binary_traits = [trait for trait in traits if trait.is_binary]
    kind_count = bool(quantitative_traits) + bool(binary_traits)
    max_bytes = _MODEL_FRACTION * genotypes.get_memory_budget().work_bytes / kind_count
    for tests in itertools.zip_longest(
        _iterate_linear_tests(genotypes, quantitative_traits, max_bytes),
        _iterate_logistic_tests(genotypes, binary_traits, max_bytes),
    ):
        yield [test for test in tests if test is not None]
