"""Genomic BLUP, with the heritability estimated by REML in every training set."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_variant_list
from ooc.genotypes.view import Genotypes
from ooc.options.declare import NumberParser, PathKind, declare_option, option_group, parse_file_or_ids
from ooc.options.heritability import EXACT, EstimationOptions
from ooc.predictors.blup.problems import (
    BlupProblem,
    BlupSolution,
    build_blup_problems,
    compute_scores,
    estimate_output_size,
)
from ooc.predictors.constant_variants import find_constant_variants
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.protocol import Fit, FitBatch, Predictor, TuningStep
from ooc.predictors.score_components import MixedModelFit
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import EXACT_BYTES_PER_PAIR
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import RemlEstimate, create_relationship_operator, fit_mixed_models, is_exact
from ooc.stats.mixed_model.reml_likelihood import MAX_H2
from ooc.stats.mixed_model.solver import PROBLEM_BYTES_PER_SAMPLE, estimate_work_bytes
from ooc.stats.regression import solve_normal_equations

logger = get_logger(__name__)

_MAX_EXACT_SAMPLES = 2000  # samples with the trait
# One probe adds about as much error to h2 as sampling does, and that falls as 1 / samples. From this many samples
# on it is about 0.02, which costs no accuracy that could be measured.
_SINGLE_PROBE_SAMPLES = 12_500
_MAX_PROBES = 15
# Inner fits are many, and only set stacking weights, which the error of their h2 barely affects.
_MAX_EXACT_INNER_SAMPLES = 1000
_MAX_INNER_PROBES = 7
_MAX_FIXED_VARIANTS = 1000


def _estimate_fixed_effects(problem: BlupProblem, output: np.ndarray, is_varying: np.ndarray) -> np.ndarray:
    """Estimate the effects of the last len(`is_varying`) covariates, which are variants.

    A variant gets 0 where `is_varying` is false, or if the other covariates explain it in the training rows.
    """
    fixed_count = len(is_varying)
    covariates = problem.covariates[problem.subspace.sample_mask]
    gram = covariates.T @ covariates
    moments = problem.compute_residual_moments(output)
    effects = np.zeros(fixed_count)
    projection = solve_normal_equations(gram[:-fixed_count, :-fixed_count], gram[:-fixed_count, -fixed_count:])
    residual_gram = gram[-fixed_count:, -fixed_count:] - gram[-fixed_count:, :-fixed_count] @ projection
    moments = moments[-fixed_count:] - moments[:-fixed_count] @ projection
    is_estimable = is_varying & (residual_gram.diagonal() > 1e-6 * len(covariates))
    if is_estimable.any():
        effects[is_estimable] = solve_normal_equations(
            residual_gram[np.ix_(is_estimable, is_estimable)], moments[is_estimable]
        )
    return effects


def _log_estimates(fits: Sequence[Fit], estimates: Sequence[RemlEstimate]) -> None:
    h2_by_trait: dict[str, list[float]] = {}
    for fit, estimate in zip(fits, estimates, strict=True):
        h2_by_trait.setdefault(fit.trait.name, []).append(estimate.h2)
    for trait, h2_values in h2_by_trait.items():
        range_text = ""
        if len(h2_values) > 1:
            range_text = f" ({min(h2_values):.3f} to {max(h2_values):.3f} in {len(h2_values)} training sets)"
        logger.info(f"gblup of {trait}: h2 {np.mean(h2_values):.3f}{range_text}")
        if max(h2_values) >= MAX_H2:
            logger.warning(
                f"gblup of {trait}: h2 reached its limit of {MAX_H2}. `ooc kinship` finds duplicated samples."
            )


@option_group
class Gblup(EstimationOptions, Predictor):
    """y = X b + Z w + e with normal w. The weights are (vg / m) Z' V^-1 (y - X b), with b by GLS."""

    description: ClassVar[str] = "Best linear unbiased prediction from all variants"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=15, product_count=60, step_count=1)
    is_iterative: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 4

    h2: float | None = declare_option(
        None, "heritability; by default, each training set's REML estimate", NumberParser(0, MAX_H2)
    )
    fixed: str | Sequence[str] = declare_option(
        (), "variants to fit as fixed effects", parse_file_or_ids, metavar="IDS|FILE", path=PathKind.IDS_OR_FILE
    )

    @property
    def is_calibrated(self) -> bool:
        return True

    def _read_fixed_mask(self, genotypes: Genotypes) -> np.ndarray:
        """Return the mask of the variants of `genotypes` that the option `fixed` names."""
        if not self.fixed:
            return np.zeros(genotypes.n_variants, bool)
        source = self.fixed if isinstance(self.fixed, str) else pd.DataFrame({"id": self.fixed})
        return read_variant_list(source, genotypes.variants)

    def check_inputs(self, genotypes: Genotypes) -> None:
        if not isinstance(self.fixed, str) and self.fixed:
            unknown_ids = set(self.fixed) - set(genotypes.variants["id"])
            if unknown_ids:
                raise InputError(
                    f"gblup.fixed: {min(unknown_ids)!r} is no file, and no variant of {genotypes.source.name}."
                )
        fixed_count = int(self._read_fixed_mask(genotypes).sum())
        if self.fixed and not fixed_count:
            raise InputError(f"gblup.fixed: {genotypes.source.name} has none of the IDs in {self.fixed}.")
        if fixed_count > _MAX_FIXED_VARIANTS:
            raise InputError(f"gblup.fixed names {fixed_count:,} variants, and takes {_MAX_FIXED_VARIANTS:,} at most.")
        if fixed_count:
            genotypes.get_memory_budget().require_work_bytes(
                64 * fixed_count * genotypes.n_samples, f"gblup with {fixed_count:,} fixed variants"
            )

    def _count_probes(self, observed_count: int, degrees_of_freedom: int, *, is_inner: bool = False) -> int:
        """Return the number of probes for REML's traces, or 0 for exact traces or a given h2."""
        max_exact_count = _MAX_EXACT_INNER_SAMPLES if is_inner else _MAX_EXACT_SAMPLES
        if self.h2 is not None or is_exact(self.method, observed_count, max_exact_count):
            return 0
        max_probe_count = _MAX_INNER_PROBES if is_inner else _MAX_PROBES
        return self.probes or min(max_probe_count, math.ceil((_SINGLE_PROBE_SAMPLES / degrees_of_freedom) ** 2))

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        if self.method == EXACT and self.h2 is None:
            work_bytes: float = EXACT_BYTES_PER_PAIR * size.observed_count**2
        else:
            training_count = max(1, size.observed_count - 2 * size.max_fold_size)
            probe_count = self._count_probes(size.observed_count, training_count)
            work_bytes = estimate_work_bytes(size.sample_count, estimate_output_size(size), probe_count)
        return MinimumMemory(work_bytes, size.fit_count * PROBLEM_BYTES_PER_SAMPLE * size.sample_count)

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        genotypes = batch.genotypes
        is_fixed = self._read_fixed_mask(batch.genotypes)
        fixed_columns = None
        if is_fixed.all():
            raise InputError("gblup.fixed leaves no variant for the random effect. Use the model grs.")
        if is_fixed.any():
            fixed_columns = np.concatenate(
                genotypes.select(variants=is_fixed).map_stripes(operator.methodcaller("decode"))
            ).T
            genotypes = genotypes.select(variants=~is_fixed)
        elif self.fixed:
            raise InputError("gblup.fixed: none of its variants passes the filters.")
        relationships: RelationshipOperator | None = None
        for sub_batch in batch.split_by_memory(PROBLEM_BYTES_PER_SAMPLE * genotypes.n_samples):
            constant_variants = find_constant_variants(genotypes, sub_batch.fits)
            keep_solutions = {fit for fit, indices in constant_variants.items() if len(indices)}
            problems = build_blup_problems(sub_batch.fits, "gblup", fixed_columns, keep_solutions)
            probe_counts = [
                self._count_probes(
                    int(problem.observed_mask.sum()), problem.subspace.degrees_of_freedom, is_inner=fit.is_inner
                )
                for fit, problem in zip(sub_batch.fits, problems, strict=True)
            ]
            relationships = relationships or create_relationship_operator(
                self.method, genotypes, problems, probe_counts, self.h2
            )
            with track_stage("GBLUP"):
                results = fit_mixed_models(relationships, problems, probe_counts, batch.seed, "GBLUP", self.h2)
            if self.h2 is None:
                _log_estimates(sub_batch.fits, [estimate for estimate, _ in results])
            solutions = {
                fit: BlupSolution(problem, output, estimate.ratio, genotypes.n_variants, constant_variants[fit])
                for fit, problem, (estimate, output) in zip(sub_batch.fits, problems, results, strict=True)
            }
            estimates = {fit: estimate for fit, (estimate, _) in zip(sub_batch.fits, results, strict=True)}
            yield self._build_step(solutions, estimates, batch.genotypes, is_fixed, fixed_columns)

    def _build_step(
        self,
        solutions: Mapping[Fit, BlupSolution],
        estimates: Mapping[Fit, RemlEstimate],
        genotypes: Genotypes,
        is_fixed: np.ndarray,
        fixed_columns: np.ndarray | None,
    ) -> TuningStep:
        """Score `solutions`, adding the effects of the variants in the mask `is_fixed`, whose Z is `fixed_columns`."""
        random_genotypes = genotypes if fixed_columns is None else genotypes.select(variants=~is_fixed)
        scores = compute_scores(random_genotypes, solutions)
        effects = {}
        if fixed_columns is not None:
            constant_variants = find_constant_variants(genotypes.select(variants=is_fixed), list(solutions))
            for fit, solution in solutions.items():
                is_varying = ~np.isin(np.arange(fixed_columns.shape[1]), constant_variants[fit])
                effects[fit] = _estimate_fixed_effects(solution.problem, solution.output, is_varying)
                scores[fit] = scores[fit].add_score(
                    fit.summarize_score(fixed_columns @ effects[fit], int(np.count_nonzero(effects[fit])))
                )

        def compute_weights(fit: Fit) -> VariantWeights:
            weights = np.zeros(len(is_fixed))
            weights[~is_fixed] = solutions[fit].compute_weights(random_genotypes)
            weights[is_fixed] = effects.get(fit, 0)
            estimate = estimates[fit]
            covariates = solutions[fit].problem.covariates
            return VariantWeights(weights).attach_components(
                MixedModelFit(
                    random_genotypes, fit.train_mask, covariates, estimate.genetic_variance, estimate.residual_variance
                )
            )

        return TuningStep({"h2": "reml" if self.h2 is None else self.h2}, scores, compute_weights)
