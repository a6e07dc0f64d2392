"""Polygenic scores by pruning and thresholding."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ooc.options.declare import ListParser, NumberParser, declare_option, option_group
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.marginal import TrainingEffects, compute_marginal_effects
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Predictor, TuningStep
from ooc.predictors.prs.binned import iterate_cumulative_scores
from ooc.predictors.variant_weights import VariantWeights

THRESHOLDS = (5e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.05, 0.1, 0.5, 1.0)
_EFFECT_BYTES = 17  # per variant and fit


@option_group
class Prs(Predictor):
    """The sum of marginal effects over the LD-pruned variants whose p in the training rows is at most a threshold."""

    description: ClassVar[str] = "Marginal effects of the pruned variants under a p-value threshold"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=2, product_count=2, step_count=11)
    can_pool_samples: ClassVar[bool] = True

    thresholds: Sequence[float] = declare_option(
        THRESHOLDS, "p-value thresholds", ListParser(NumberParser(1e-300, 1), max_length=250)
    )

    def select_candidates(self, batch: FitBatch) -> np.ndarray:
        """Return the indices of the variants to test."""
        return batch.get_pruned_indices()

    def exclude_candidates(self, batch: FitBatch, marginals: TrainingEffects) -> None:
        """Set beta to 0 for the candidates that a fit is not to use."""

    def _get_score_bytes(self, max_fold_size: int) -> int:
        """Return the bytes of one fit's held-out scores at all thresholds."""
        return 8 * len(self.thresholds) * max_fold_size

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        return MinimumMemory(batch_bytes=size.fit_count * self._get_score_bytes(size.max_fold_size))

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        variant_indices = self.select_candidates(batch)
        for sub_batch in batch.split_by_memory(
            self._get_score_bytes(batch.folds.max_size), _EFFECT_BYTES * len(variant_indices)
        ):
            yield from self._generate_steps(sub_batch, variant_indices)

    def _estimate_effects(self, batch: FitBatch, variant_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return beta and the index of the first threshold that each effect passes, both (variants, fits)."""
        marginals = compute_marginal_effects(batch.genotypes.select(variants=variant_indices), batch.fits)
        self.exclude_candidates(batch, marginals)
        bins = np.zeros(marginals.beta.shape, np.uint8)
        for threshold in self.thresholds:
            bins += marginals.abs_t < marginals.compute_critical_values(threshold).astype(np.float32)
        bins[marginals.beta == 0] = len(self.thresholds)
        return marginals.beta, bins

    def _generate_steps(self, batch: FitBatch, variant_indices: np.ndarray) -> Iterator[TuningStep]:
        """Estimate effects for as many fits at a time as the budget allows. Only a final fit retains its effects."""
        genotypes = batch.genotypes.select(variants=variant_indices)
        scores: list[dict[Fit, FitScore]] = [{} for _ in self.thresholds]
        final_effects: dict[Fit, tuple[np.ndarray, np.ndarray]] = {}
        work_bytes = genotypes.get_memory_budget().work_bytes
        score_bytes = len(batch.fits) * self._get_score_bytes(batch.folds.max_size)
        available_bytes = max(work_bytes - score_bytes, work_bytes // 4)
        batch_size = max(1, available_bytes // (_EFFECT_BYTES * len(variant_indices) or 1))
        for fits in itertools.batched(batch.fits, batch_size, strict=False):
            beta, bins = self._estimate_effects(replace(batch, fits=fits), variant_indices)
            for threshold_scores, new_scores in zip(
                scores, iterate_cumulative_scores(genotypes, fits, beta, bins, len(scores)), strict=True
            ):
                threshold_scores.update(new_scores)
            for fit_index, fit in enumerate(fits):
                if not fit.held_out_folds:
                    final_effects[fit] = beta[:, fit_index].copy(), bins[:, fit_index].copy()
            del beta, bins

        def compute_weights(threshold_index: int, fit: Fit) -> VariantWeights:
            beta, bins = final_effects.get(fit) or self._estimate_effects(replace(batch, fits=[fit]), variant_indices)
            weights = np.zeros(batch.genotypes.n_variants)
            weights[variant_indices] = (beta * (bins <= threshold_index)).ravel()
            return VariantWeights(weights)

        for index, threshold in enumerate(sorted(self.thresholds)):
            yield TuningStep({"threshold": threshold}, scores[index], functools.partial(compute_weights, index))
