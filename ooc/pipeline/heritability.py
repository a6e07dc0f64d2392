"""REML estimates of SNP heritability, for `reml` and for studies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.genotypes.view import Genotypes
from ooc.options.commands import RemlOptions
from ooc.options.heritability import EXACT, MATRIX_FREE
from ooc.phenotypes.design import Trait
from ooc.phenotypes.reading import PhenotypeData
from ooc.pipeline.pc_adjustment import prepare_adjusted_cohort
from ooc.run_record import get_logger
from ooc.stats.liability import compute_liability_factor
from ooc.stats.mixed_model.covariance import CovarianceOperator
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import RemlEstimate, create_relationship_operator, fit_mixed_models, is_exact
from ooc.stats.mixed_model.reml_likelihood import MAX_H2
from ooc.stats.mixed_model.solver import PROBLEM_BYTES_PER_SAMPLE, MixedModelProblem, compute_max_probe_count

logger = get_logger(__name__)

_MAX_EXACT_SAMPLES = 3000  # samples with the trait
# The Monte Carlo error is about se / sqrt(probes), at any sample size. With the response, these fill whole panels.
_PROBE_COUNTS = (31, 63, 127, 255)
_MAX_CORRELATED_TRAITS = 64  # the pairs of more would take longer than the heritabilities
_MAX_RELATIVE_MC_ERROR = 0.25  # of the standard error


def _compute_required_probes(estimate: RemlEstimate) -> float:
    """Return the probe count at which the Monte Carlo error would be `_MAX_RELATIVE_MC_ERROR` of the SE."""
    return estimate.probes * (estimate.mc_error / estimate.se / _MAX_RELATIVE_MC_ERROR) ** 2


def _is_noisy(estimate: RemlEstimate) -> bool:
    return estimate.probes < _compute_required_probes(estimate)


def find_used_samples(traits: Sequence[Trait]) -> np.ndarray:
    """Return the mask of the samples with any of `traits`."""
    return np.any([trait.is_observed for trait in traits], axis=0)


def _fit_trait_batch(
    genotypes: Genotypes, traits: Sequence[Trait], options: RemlOptions
) -> tuple[list[RemlEstimate], RelationshipOperator]:
    """Estimate h2 for each of `traits`. Unless `options.probes` is set, refit noisy estimates with more probes.

    Also returns the operator of the samples with any of the `traits`, which may hold their relationship matrix.
    """
    is_used = find_used_samples(traits)
    genotypes = genotypes.select(is_used)
    covariates = traits[0].design.matrix[is_used]
    problems = [
        MixedModelProblem(trait.name, trait.values[is_used], covariates, trait.is_observed[is_used]) for trait in traits
    ]
    initial_probe_count, *retry_probe_counts = [options.probes] if options.probes else _PROBE_COUNTS
    probe_counts = [
        0 if is_exact(options.method, int(problem.observed_mask.sum()), _MAX_EXACT_SAMPLES) else initial_probe_count
        for problem in problems
    ]
    operator = create_relationship_operator(options.method, genotypes, problems, probe_counts)
    estimates = [estimate for estimate, _ in fit_mixed_models(operator, problems, probe_counts, options.seed, "REML")]
    for probe_count in retry_probe_counts:
        noisy_indices = [
            index
            for index, estimate in enumerate(estimates)
            if estimate.probes < _compute_required_probes(estimate) <= probe_count
        ]
        if noisy_indices and probe_count <= compute_max_probe_count(operator):
            noisy_problems = [problems[index] for index in noisy_indices]
            refits = fit_mixed_models(
                operator, noisy_problems, [probe_count] * len(noisy_indices), options.seed, "REML"
            )
            for index, (estimate, _) in zip(noisy_indices, refits, strict=True):
                estimates[index] = estimate
    return estimates, operator


def _format_warnings(estimate: RemlEstimate) -> str:
    """Return the `note` column for `estimate`, which is empty if no warning applies."""
    notes = {
        "h2 cannot be estimated: given the covariates, all samples are equally related": np.isnan(estimate.se),
        "the solver did not converge": not estimate.converged,
        "h2 is at its lower limit, where the standard error is only a guide": estimate.h2 == 0 and estimate.se > 0,
        "h2 is at its upper limit, where the standard error is only a guide; "
        "duplicated samples can cause this (ooc kinship finds them)": estimate.h2 == MAX_H2,
        "the Monte Carlo error is over a quarter of the standard error; raise --probes": _is_noisy(estimate),
    }
    return ". ".join(note for note, applies in notes.items() if applies)


def build_liability_columns(trait: Trait, h2: float, se: float, prevalence: float | None) -> dict[str, float]:
    """Return the columns of .reml.tsv on the liability scale, which are none for a quantitative `trait`."""
    if not trait.is_binary:
        return {}
    case_fraction = float(np.nanmean(trait.values))
    if prevalence is None:
        logger.info(f"{trait.name}: without --prevalence, the liability scale uses the fraction of cases in the sample")
    factor = compute_liability_factor(prevalence or case_fraction, case_fraction)
    return {
        "h2_liability": factor * h2,
        "se_liability": factor * se,
        "prevalence": prevalence or case_fraction,
        "case_share": case_fraction,
    }


def _build_row(trait: Trait, estimate: RemlEstimate, prevalence: float | None) -> dict[str, Any]:
    """Return the row of .reml.tsv for `trait`, without its `note`."""
    h2 = np.nan if np.isnan(estimate.se) else estimate.h2
    vg = np.nan if np.isnan(h2) else estimate.genetic_variance
    ve = np.nan if np.isnan(h2) else estimate.residual_variance
    row = {
        "trait": trait.name,
        "n": int(trait.is_observed.sum()),
        "h2": h2,
        "se": estimate.se,
        "mc_error": estimate.mc_error,
        "vg": vg,
        "ve": ve,
        "h2_unscaled": vg / (vg + ve),
        "mean_diagonal": estimate.diagonal,
        "method": MATRIX_FREE if estimate.probes else EXACT,
        "probes": estimate.probes,
        "steps": estimate.steps,
    }
    return row | build_liability_columns(trait, h2, estimate.se, prevalence)


def check_reml_method(phenotypes: PhenotypeData, options: RemlOptions) -> None:
    """Raise InputError, before any pass, if `options.method` cannot handle a trait's sample count."""
    for trait in phenotypes.build_traits():
        is_exact(options.method, int(trait.is_observed.sum()), _MAX_EXACT_SAMPLES)


def correlate_traits(
    traits: Sequence[Trait], operator: CovarianceOperator, options: RemlOptions
) -> pd.DataFrame | None:
    """Return the table of genetic correlations, or None for one trait or too many.

    The rows of `operator` are the samples with any of `traits`.
    """
    if len(traits) > _MAX_CORRELATED_TRAITS:
        logger.info(f"Genetic correlations are estimated for at most {_MAX_CORRELATED_TRAITS} traits at a time")
    if not 1 < len(traits) <= _MAX_CORRELATED_TRAITS:
        return None
    from ooc.pipeline.genetic_correlations import estimate_genetic_correlations  # one trait needs none of its imports

    is_used = find_used_samples(traits)
    responses = pd.DataFrame({trait.name: trait.values[is_used] for trait in traits})
    with track_stage("Genetic correlations"):
        return estimate_genetic_correlations(operator, responses, traits[0].design.matrix[is_used], options)


def estimate_heritability(
    genotypes: Genotypes,
    phenotypes: PhenotypeData,
    options: RemlOptions,
    prevalences: Mapping[str, float | None],
    *,
    with_correlations: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Filter `genotypes` and add PCs as `options` specify, and return a row of .reml.tsv for each trait.

    The second table has the genetic correlations, if `with_correlations` is set and there are several traits.
    """
    genotypes, phenotypes = prepare_adjusted_cohort(genotypes, phenotypes, options, standard_filters=True)
    traits = phenotypes.build_traits()
    estimates: list[RemlEstimate] = []
    operator = RelationshipOperator(genotypes)
    with track_stage("REML"):
        for trait_slice in genotypes.get_memory_budget().split_into_batches(
            len(traits), PROBLEM_BYTES_PER_SAMPLE * genotypes.n_samples
        ):
            operator.release_matrix()
            batch_estimates, operator = _fit_trait_batch(genotypes, traits[trait_slice], options)
            estimates += batch_estimates
    rows = [
        _build_row(trait, estimate, prevalences.get(trait.name))
        for trait, estimate in zip(traits, estimates, strict=True)
    ]
    table = pd.DataFrame(rows).assign(note=[_format_warnings(estimate) or None for estimate in estimates])
    for name, note in table[["trait", "note"]].dropna().to_numpy():
        logger.warning(f"{name}: {note}")
    if not with_correlations:
        return table, None
    is_used = find_used_samples(traits)
    if operator.row_count < is_used.sum():  # the last batch lacks some samples
        operator = RelationshipOperator(genotypes.select(is_used))
    return table, correlate_traits(traits, operator, options)
