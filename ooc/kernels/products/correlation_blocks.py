"""Correlations between all variants of a range, by two popcounts for each pair and 64 samples."""

from typing import NamedTuple, Self

import numpy as np

from ooc.kernels.blocks import Block
from ooc.kernels.jit import kernel
from ooc.kernels.products.linkage import build_bit_planes
from ooc.kernels.simd.vectors import popcount

CORRELATION_ONE = 32767  # the int16 that stands for r = 1
_SAMPLES_PER_WORD = 64


class SignPlanes(NamedTuple):
    """Calls coded as x = copies - 1. Samples are padded to whole words with x = -1."""

    is_homozygous: np.ndarray  # uint64 (words, variants), one bit per sample
    is_positive: np.ndarray  # likewise; undefined for a heterozygous call
    means: np.ndarray  # float64 (variants,), of x without the padding
    scales: np.ndarray  # float64 (variants,): 1 / the norm of the centered x, or 0 for a constant variant
    sample_count: int

    @classmethod
    def from_block(cls, block: Block) -> Self:
        """Encode `block`. Dosages are rounded, and a missing call becomes the call nearest to the variant's mean."""
        planes, summary = build_bit_planes(block)
        is_heterozygous, is_positive, is_missing = planes.transpose(1, 2, 0)
        means, totals, _, square_sums = summary.T
        imputed_copies = np.rint(means)
        missing_counts = np.bitwise_count(is_missing).sum(axis=0)
        totals = totals + missing_counts * imputed_copies
        centered_squares = square_sums + missing_counts * imputed_copies**2 - totals**2 / block.n_samples
        return cls(
            np.invert(is_heterozygous | is_missing * (imputed_copies == 1), order="C"),
            np.bitwise_or(is_positive, is_missing * (imputed_copies == 2), order="C"),
            totals / block.n_samples - 1,
            np.where(centered_squares > 1e-6, centered_squares, np.inf) ** -0.5,
            block.n_samples,
        )


@kernel
def _correlate_with_successors(planes: SignPlanes, variant: int, products: np.ndarray, out: np.ndarray) -> None:
    """Set out[k] to r between `variant` and `variant` + k. `products` is an int64 buffer at least as long as `out`."""
    word_count = planes.is_homozygous.shape[0]
    stop = variant + out.size
    products[: out.size] = planes.sample_count - _SAMPLES_PER_WORD * word_count  # cancels the padding
    for word in range(word_count):
        is_homozygous = planes.is_homozygous[word, variant:stop]
        is_positive = planes.is_positive[word, variant:stop]
        first_is_homozygous = is_homozygous[0]
        first_is_positive = is_positive[0]
        for index in range(out.size):
            is_nonzero = is_homozygous[index] & first_is_homozygous
            is_negative = is_nonzero & (is_positive[index] ^ first_is_positive)
            products[index] += np.int64(popcount(is_nonzero)) - 2 * np.int64(popcount(is_negative))
    means = planes.means[variant:stop]
    scales = planes.scales[variant:stop]
    first_total = means[0] * planes.sample_count
    first_scale = scales[0]
    for index in range(out.size):
        out[index] = (products[index] - first_total * means[index]) * first_scale * scales[index]


@kernel
def compute_upper_correlations(planes: SignPlanes) -> np.ndarray:
    """Return the upper triangle of the correlation matrix as C-ordered float32, with 0 below it."""
    variant_count = planes.means.size
    correlations = np.zeros((variant_count, variant_count), np.float32)
    products = np.empty(variant_count, np.int64)
    for variant in range(variant_count):
        _correlate_with_successors(planes, variant, products, correlations[variant, variant:])
    return correlations


@kernel
def sum_r2_differences(planes: SignPlanes, window_stops: np.ndarray, min_r2: float) -> np.ndarray:
    """Return each variant's summed r2 with later variants minus that with earlier ones, over pairs above `min_r2`.

    Variant j < len(`window_stops`) starts a pair with each variant from j + 1 to window_stops[j] - 1.
    """
    differences = np.zeros(planes.means.size)
    products = np.empty(planes.means.size, np.int64)
    buffer = np.empty(planes.means.size, np.float32)
    for variant in range(window_stops.size):
        correlations = buffer[: window_stops[variant] - variant]
        _correlate_with_successors(planes, variant, products, correlations)
        correlations[0] = 0
        window_differences = differences[variant:]
        total = 0.0
        for index in range(correlations.size):
            r2 = np.float64(correlations[index]) ** 2
            r2 = r2 if r2 > min_r2 else np.float64(0)
            window_differences[index] -= r2
            total += r2
        differences[variant] += total
    return differences


@kernel
def pack_tapered_correlations(correlations: np.ndarray, factors: np.ndarray, packed: np.ndarray) -> np.ndarray:
    """Write the upper triangle of `correlations` by rows to the int16 `packed`, and return float32 LD scores.

    Entry (i, j) is multiplied by factors[i] / factors[j], and the diagonal is set to 1.
    """
    variant_count = factors.size
    inverse_factors = np.float32(1) / factors
    ld_scores = np.ones(variant_count, np.float32)
    offset = 0
    for row in range(variant_count):
        packed[offset] = CORRELATION_ONE
        source = correlations[row, row + 1 :]
        target = packed[offset + 1 : offset + 1 + source.size]
        column_factors = inverse_factors[row + 1 :]
        column_scores = ld_scores[row + 1 :]
        row_factor = factors[row]
        row_score = np.float32(0)
        for index in range(source.size):
            value = min(max(source[index] * row_factor * column_factors[index], np.float32(-1)), np.float32(1))
            target[index] = np.int32(np.rint(value * np.float32(CORRELATION_ONE)))
            column_scores[index] += value * value
            row_score += value * value
        ld_scores[row] += row_score
        offset += 1 + source.size
    return ld_scores


@kernel
def unpack_correlations(packed: np.ndarray, variant_count: int) -> np.ndarray:
    """Return the upper triangle that `pack_tapered_correlations` wrote, as C-ordered float32 with 0 below it."""
    correlations = np.zeros((variant_count, variant_count), np.float32)
    offset = 0
    for row in range(variant_count):
        target = correlations[row, row:]
        source = packed[offset : offset + target.size]
        for index in range(target.size):
            target[index] = np.float32(source[index]) * np.float32(1 / CORRELATION_ONE)
        offset += target.size
    return correlations
