"""The heritability that each fit of the mixture takes as its prior's total variance."""

import math
from collections.abc import Sequence

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.predictors.protocol import Fit
from ooc.predictors.trait_samples import select_samples
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import fit_mixed_models
from ooc.stats.mixed_model.solver import PROBLEM_BYTES_PER_SAMPLE, MixedModelProblem

_H2_LIMITS = 0.002, 0.95
_SUBSAMPLE_SIZE = 40_000  # this many unrelated samples give h2 a standard error of about 0.01
_MIN_SUBSAMPLE_H2 = 0.15
_SINGLE_PROBE_SAMPLES = 7000
_MAX_PROBES = 7


def _run_reml(genotypes: Genotypes, fits: Sequence[Fit], seed: int) -> list[float]:
    """Return the REML h2 of each of the `fits`, clipped to _H2_LIMITS and rounded to two significant digits."""
    probe_count = min(_MAX_PROBES, math.ceil(_SINGLE_PROBE_SAMPLES / genotypes.n_samples))
    relationships = RelationshipOperator.from_column_count(genotypes, len(fits) * (1 + probe_count))
    estimates = list[float]()
    covariates = {columns: fit.covariates for columns, fit in {fit.covariate_indices: fit for fit in fits}.items()}
    for batch_slice in genotypes.get_memory_budget().split_into_batches(
        len(fits), PROBLEM_BYTES_PER_SAMPLE * genotypes.n_samples
    ):
        problems = [
            MixedModelProblem(
                f"mixture of {fit.trait.name}", fit.response, covariates[fit.covariate_indices], fit.trait.is_observed
            )
            for fit in fits[batch_slice]
        ]
        estimates += [
            estimate.h2
            for estimate, _ in fit_mixed_models(
                relationships, problems, [probe_count] * len(problems), seed, "mixture's h2"
            )
        ]
    # Rounded, so that the order of sums in a pass cannot affect the result.
    return [float(f"{h2:.2g}") for h2 in np.clip(estimates, *_H2_LIMITS)]


def estimate_heritabilities(genotypes: Genotypes, fits: Sequence[Fit], seed: int) -> list[float]:
    """Estimate h2 by REML for each of the `fits`, which share one design.

    A subsample of a large cohort is precise enough unless h2 is low, and then the whole cohort converges in few steps.
    """
    h2_by_fit: dict[Fit, float] = {}
    if genotypes.n_samples > 2 * _SUBSAMPLE_SIZE:
        draws = np.random.default_rng([seed, *b"part"]).random(genotypes.n_samples)
        subsample_h2 = _run_reml(*select_samples(genotypes, fits, draws < _SUBSAMPLE_SIZE / genotypes.n_samples), seed)
        h2_by_fit = {fit: h2 for fit, h2 in zip(fits, subsample_h2, strict=True) if h2 >= _MIN_SUBSAMPLE_H2}
    remaining_fits = [fit for fit in fits if fit not in h2_by_fit]
    if remaining_fits:
        h2_by_fit.update(zip(remaining_fits, _run_reml(genotypes, remaining_fits, seed), strict=True))
    return [h2_by_fit[fit] for fit in fits]
