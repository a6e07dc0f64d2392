"""Scores of nested sets of variants, on held-out rows only: each bin is scored once, then summed cumulatively."""

from collections.abc import Iterator, Sequence

import numpy as np

from ooc.engine.base import track_resumable_stage
from ooc.engine.driver_threads import map_on_driver
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block, as_float32
from ooc.kernels.products.bins import split_by_bin, sum_by_bin
from ooc.predictors.protocol import Fit, FitScore

_FoldFits = tuple[np.ndarray, np.ndarray]  # a fold's rows, and the fits that hold it out


def _split_by_fold(flat_scores: np.ndarray, fold_fits: Sequence[_FoldFits], bin_count: int) -> list[np.ndarray]:
    """Return a (bins, rows, fits) view of `flat_scores` for each entry of `fold_fits`."""
    ends = np.cumsum([bin_count * len(rows) * len(fit_indices) for rows, fit_indices in fold_fits])
    sections = zip(np.split(flat_scores, ends[:-1]), fold_fits, strict=True)
    return [section.reshape(bin_count, len(rows), len(fit_indices)) for section, (rows, fit_indices) in sections]


def _add_scores(
    block: Block, weights: np.ndarray, bins: np.ndarray, out: np.ndarray, fold_fits: Sequence[_FoldFits], bin_count: int
) -> None:
    """Add the scores of each bin of `block` to `out`, which has the layout of `_split_by_fold`."""
    weights = as_float32(weights)
    bins = np.require(bins, requirements=["C", "W"])
    for (rows, fit_indices), scores in zip(fold_fits, _split_by_fold(out, fold_fits, bin_count), strict=True):
        fold_block = block.take_samples(rows)
        bin_offsets, variant_indices, binned_weights = split_by_bin(weights, bins, fit_indices, bin_count)
        for bin_index in np.flatnonzero(np.diff(bin_offsets)):
            bin_slice = slice(bin_offsets[bin_index], bin_offsets[bin_index + 1])
            fold_block.take_variants(variant_indices[bin_slice]).combine(binned_weights[bin_slice], scores[bin_index])


def _accumulate_bins(scores: np.ndarray) -> np.ndarray:
    """Return the cumulative sums of `scores` (bins, rows, fits) over bins, as float32 (fits, bins, rows)."""
    cumulative = np.empty((scores.shape[2], *scores.shape[:2]), np.float32)
    total = np.zeros(scores.shape[1:])
    for bin_index, bin_scores in enumerate(scores):
        total += bin_scores
        cumulative[:, bin_index] = total.T
    return cumulative


def _compute_held_out_scores(
    genotypes: Genotypes, fits: Sequence[Fit], weights: np.ndarray, bins: np.ndarray, bin_count: int
) -> dict[tuple[int, int], np.ndarray]:
    """Return (bins, rows) cumulative scores by (fit index, held-out fold). A pass takes as many folds as fit memory."""
    fits_by_fold = [
        np.flatnonzero([fold in fit.held_out_folds for fit in fits])
        for fold in range(len(fits[0].folds.sample_indices))
    ]
    fold_fits = {
        fold: (rows, fits_by_fold[fold])
        for fold, rows in enumerate(fits[0].folds.sample_indices)
        if len(fits_by_fold[fold])
    }
    sizes = [bin_count * len(rows) * len(fit_indices) for rows, fit_indices in fold_fits.values()]
    budget = genotypes.get_memory_budget()
    scores = dict[tuple[int, int], np.ndarray]()
    # Twice the partial sums, to allow for the results that are retained.
    for batch_slice in budget.split_into_batches(len(fold_fits), 2 * 8 * budget.thread_count * max(sizes, default=0)):
        folds = list(fold_fits)[batch_slice]
        batch_fold_fits = list(fold_fits.values())[batch_slice]
        flat_scores = genotypes.sum_stripes(
            _add_scores, (sum(sizes[batch_slice]),), batch_fold_fits, bin_count, by_variant=[weights, bins]
        )
        cumulative_scores = map_on_driver(
            _accumulate_bins, _split_by_fold(flat_scores, batch_fold_fits, bin_count), max(sizes, default=0)
        )
        for fold, cumulative in zip(folds, cumulative_scores, strict=True):
            scores |= {
                (fit_index, fold): cumulative[column] for column, fit_index in enumerate(fits_by_fold[fold].tolist())
            }
    return scores


def iterate_cumulative_scores(
    genotypes: Genotypes, fits: Sequence[Fit], weights: np.ndarray, bins: np.ndarray, bin_count: int
) -> Iterator[dict[Fit, FitScore]]:
    """Yield, for b = 0 to `bin_count` - 1, each fit's score from its variants in bins 0 to b.

    `weights` is (variants, fits), per unit of Z. `bins` is uint8 of the same shape; `bin_count` or more means unused.
    """
    # `totals` is (fits, bins, design columns + 1): the moments, then the variant count.
    weights = as_float32(weights)
    totals = np.empty((len(fits), bin_count, fits[0].trait.design.matrix.shape[1] + 1))
    with track_resumable_stage("Scoring held-out samples"):
        for trait in dict.fromkeys(fit.trait for fit in fits):
            fit_indices = np.flatnonzero([fit.trait is trait for fit in fits])
            design_products = genotypes.correlate(trait.design.matrix * trait.is_observed[:, None])
            totals[fit_indices] = sum_by_bin(weights, bins, fit_indices, bin_count, design_products).cumsum(axis=1)
        scores = _compute_held_out_scores(genotypes, fits, weights, bins, bin_count)

    def subtract_held_out_moments(fit_index: int) -> None:
        fit = fits[fit_index]
        for fold in fit.held_out_folds:
            rows = fit.folds.sample_indices[fold]
            design = fit.trait.design.matrix[rows]
            design[np.isnan(fit.trait.values[rows])] = 0
            totals[fit_index, :, :-1] -= np.dot(scores[fit_index, fold], design)

    map_on_driver(subtract_held_out_moments, range(len(fits)), bin_count * fits[0].folds.max_size)
    for bin_index in range(bin_count):
        yield {
            fit: FitScore(
                np.concatenate(
                    [np.empty(0, np.float32), *(scores[fit_index, fold][bin_index] for fold in fit.held_out_folds)]
                ),
                totals[fit_index, bin_index, :-1],
                int(totals[fit_index, bin_index, -1]),
            )
            for fit_index, fit in enumerate(fits)
        }
