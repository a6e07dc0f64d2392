"""Scores from dominant and recessive weights, which are not linear in the copies of an allele."""

import numpy as np

from ooc.formats.weights.reading import Inheritance
from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block

_BYTES_PER_CALL = 48  # of the float32 and float64 temporaries of one batch


def _decode_alt_copies(block: Block) -> np.ndarray:
    return block.from_data(block.data, block.n_variants).decode(np.nan)


def _count_effect_alleles(genotypes: Genotypes, match: VariantMatch, rows: np.ndarray) -> np.ndarray:
    """Return float64 (rows, samples): the copies of the effect allele of the query `rows`, NaN for a missing call."""
    output_indices = np.full(len(match.status), -1)
    output_indices[rows] = np.arange(len(rows))
    terms = np.flatnonzero(output_indices[match.term_query_indices] >= 0)
    cohort_indices, variant_indices = np.unique(match.term_variant_indices[terms], return_inverse=True)
    alt_copies = np.concatenate(genotypes.select(variants=cohort_indices).map_stripes(_decode_alt_copies))
    copies = np.repeat(match.offset[rows, None], genotypes.n_samples, axis=1)
    for term, variant_index in zip(terms, variant_indices, strict=True):
        copies[output_indices[match.term_query_indices[term]]] += match.term_signs[term] * alt_copies[variant_index]
    return copies


def sum_non_additive(
    genotypes: Genotypes, match: VariantMatch, weights: np.ndarray, frequency: np.ndarray, inheritance: np.ndarray
) -> np.ndarray:
    """Return float64 (samples, scores): the sum over the matched variants whose `inheritance` is not additive.

    With d copies of the effect allele, a dominant weight counts min(d, 1) times and a recessive one max(d - 1, 0)
    times. A missing call counts its expectation under Hardy-Weinberg at `frequency`, or at the cohort's if that is NaN.
    """
    rows = np.flatnonzero(match.is_matched & (inheritance != Inheritance.ADDITIVE))
    rows = rows[np.argsort(match.variant_indices[rows], kind="stable")]  # so that each batch reads its own stripes
    sums = np.zeros((genotypes.n_samples, weights.shape[1]))
    for batch_slice in genotypes.get_memory_budget().split_into_batches(
        len(rows), _BYTES_PER_CALL * genotypes.n_samples
    ):
        batch_rows = rows[batch_slice]
        copies = _count_effect_alleles(genotypes, match, batch_rows)
        is_missing = np.isnan(copies)
        call_counts = (~is_missing).sum(axis=1)
        cohort_frequency = np.where(call_counts, np.nansum(copies, axis=1) / (2 * call_counts.clip(min=1)), 0.5)
        p = np.where(np.isnan(frequency[batch_rows]), cohort_frequency, frequency[batch_rows])[:, None]
        is_dominant = (inheritance[batch_rows] == Inheritance.DOMINANT)[:, None]
        coded = np.clip(copies - ~is_dominant, 0, 1)
        np.copyto(coded, np.where(is_dominant, p * (2 - p), p**2), where=is_missing)
        sums += coded.T @ weights[batch_rows]
    return sums
