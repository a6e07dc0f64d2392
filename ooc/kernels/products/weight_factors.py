"""Express real weights as products of two 7-bit integers and a scale that a group of variants shares.

One scale matches a weight to about 1 part in 4,000. Each variant joins the group whose scale matches best, and one
that still misses its tolerance gets a further term for its remainder.
"""

import functools
from typing import NamedTuple

import numpy as np

from ooc.kernels.jit import kernel

TERMS_PER_STEP = 4  # each group is padded to a multiple of this, with terms of weight 0
_MAX_FACTOR = 127
_TERMS_PER_GROUP = 192  # on average. Fewer give more scales to choose from, and more conversions of integer sums
_TYPICAL_PRODUCT = 6000  # products of two factors are densest, relative to their size, from 3,000 to 12,000


class WeightTerms(NamedTuple):
    """Term t adds scales[group of t] * first_factors[t] * second_factors[t] to the weight of variant_indices[t]."""

    variant_indices: np.ndarray  # int64 (terms,)
    first_factors: np.ndarray  # int64 (terms,), from 0 to 127
    second_factors: np.ndarray  # int64 (terms,), from -127 to 127
    scales: np.ndarray  # float32 (groups,)
    step_offsets: np.ndarray  # int64 (groups + 1,): the bounds of the groups, in units of TERMS_PER_STEP terms
    weights: np.ndarray  # float64 (variants,): the sums of the terms


@functools.cache
def _tabulate_factors() -> np.ndarray:
    """Return int64 (2 * 127 ** 2 + 1, 2): in row k, the two factors whose product is nearest to k / 2 + 1 / 4."""
    factors = np.indices((_MAX_FACTOR + 1,) * 2).reshape(2, -1).T
    products, indices = np.unique(factors.prod(axis=1), return_index=True)
    targets = np.arange(2 * _MAX_FACTOR**2 + 1) / 2 + 0.25
    return factors[indices[np.searchsorted((products[:-1] + products[1:]) / 2, targets)]]


@kernel
def _choose_groups(weights: np.ndarray, scales: np.ndarray, factor_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of the positive `weights` the best of `scales` and the best row of `factor_table`, as indices."""
    group_indices = np.zeros(len(weights), np.int64)
    table_rows = np.zeros(len(weights), np.int64)
    for index in range(len(weights)):
        min_error = np.inf
        for group in range(len(scales)):
            row = int(min(2 * weights[index] / scales[group], len(factor_table) - 1))
            error = abs(weights[index] - scales[group] * (factor_table[row, 0] * factor_table[row, 1]))
            if error < min_error:
                min_error = error
                group_indices[index] = group
                table_rows[index] = row
    return group_indices, table_rows


def factorize_weights(weights: np.ndarray, tolerances: np.ndarray) -> WeightTerms:
    """Return terms that sum to within `tolerances` of `weights`. A tolerance is over 1e-30, unless its weight is 0."""
    remainders = weights.copy()
    scales = np.empty(0, np.float32)
    rounds = [np.empty((4, 0), np.int64)]  # of terms: the group, the variant and the two factors
    while len(variant_indices := np.flatnonzero(np.abs(remainders) > tolerances)):
        magnitudes = np.abs(remainders[variant_indices])
        new_scales = (np.sort(magnitudes)[::-_TERMS_PER_GROUP] / _TYPICAL_PRODUCT).astype(np.float32)
        group_indices, table_rows = _choose_groups(magnitudes, new_scales.astype(float), _tabulate_factors())
        first, second = _tabulate_factors()[table_rows].T
        second = np.where(remainders[variant_indices] < 0, -second, second)
        remainders[variant_indices] -= new_scales[group_indices].astype(float) * first * second
        rounds.append(np.stack([len(scales) + group_indices, variant_indices, first, second])[:, first * second != 0])
        scales = np.r_[scales, new_scales]
    terms = np.hstack(rounds)
    term_counts = np.bincount(terms[0], minlength=len(scales))
    padding_groups = np.repeat(np.arange(len(scales)), -term_counts % TERMS_PER_STEP)
    terms = np.hstack([terms, np.pad(padding_groups[None], ((0, 3), (0, 0)))])
    _, variant_indices, first, second = np.ascontiguousarray(terms[:, np.argsort(terms[0], kind="stable")])
    step_offsets = np.r_[0, (-(-term_counts // TERMS_PER_STEP)).cumsum()]
    return WeightTerms(variant_indices, first, second, scales, step_offsets, weights - remainders)
