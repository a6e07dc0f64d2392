"""The non-genetic effects of records: their covariance model, and the estimates that adjust sample means."""

import numpy as np

from ooc.options.heritability import AUTO, EXACT, MATRIX_FREE
from ooc.phenotypes.design import compute_minimal_extrapolation_map
from ooc.phenotypes.records import TraitRecords
from ooc.stats.mixed_model.covariance import CovarianceModel, CovarianceOperator, GroupOperator
from ooc.stats.mixed_model.equation_plan import select_exact_method
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.mean_equations import MeanEquations
from ooc.stats.mixed_model.variance_components import fit_variance_components
from ooc.stats.regression import solve_normal_equations

GENETIC_EFFECT = "genetic"
PERMANENT_EFFECT = "permanent"
RANDOM_PREFIX = "random:"  # followed by a term of --random, which may itself be called "genetic"
_PROBE_COUNT = 3  # adjusted means barely depend on the variances
_MAX_EXACT_COST_PER_RECORD = 50_000  # that of 100 fixed effects and levels
_MAX_EXACT_BYTES = 2**26


def build_record_model(trait_records: TraitRecords, genetic: CovarianceOperator | None = None) -> CovarianceModel:
    """Return the model with any `genetic` effect, a sample effect if records repeat, and the --random effects."""
    records = trait_records.records
    effects = {} if genetic is None else {GENETIC_EFFECT: genetic}
    if records.has_repeats:
        effects[PERMANENT_EFFECT] = GroupOperator(np.unique(records.sample_indices, return_inverse=True)[1])
    for term, levels in records.groups.items():
        effects[RANDOM_PREFIX + term] = GroupOperator(np.unique(levels, return_inverse=True)[1])
    return CovarianceModel(effects, records.weights)


def _is_exact_reml_fastest(model: CovarianceModel, problem: ComponentProblem) -> bool:
    """Return whether the grouping factors of `model`, besides its largest, have few enough levels for that."""
    exact = select_exact_method(model, problem)
    return (
        exact.equation_class is MeanEquations
        and exact.cost <= _MAX_EXACT_COST_PER_RECORD * model.row_count
        and exact.work_bytes <= min(_MAX_EXACT_BYTES, model.operators[0].get_memory_budget().work_bytes)
    )


def estimate_record_effects(
    trait_records: TraitRecords, sample_columns: np.ndarray, held_out_folds: tuple[int, ...]
) -> np.ndarray:
    """Return each record's effects of the record-level covariates and --random, estimated outside `held_out_folds`."""
    design = trait_records.build_fixed_design(sample_columns)
    is_training = trait_records.get_training_mask(held_out_folds)
    model = build_record_model(trait_records)
    residuals = trait_records.values.copy()
    effects = np.zeros(len(design))
    if model.effects:
        name = f"Record effects of {trait_records.trait_name}"
        problem = ComponentProblem(name, np.where(is_training, trait_records.values, np.nan), design)
        method, probe_count = (MATRIX_FREE, _PROBE_COUNT) if held_out_folds else (AUTO, None)
        if _is_exact_reml_fastest(model, problem):
            method = EXACT
        (estimate,) = fit_variance_components(model, [problem], trait_records.seed, name, method, probe_count)
        for index, (effect_name, operator) in enumerate(model.effects.items()):
            predictions = operator.multiply(estimate.compute_effect_weights(index)[:, None])[:, 0]
            residuals -= predictions
            if effect_name != PERMANENT_EFFECT:
                effects += predictions
    weights = trait_records.records.weights
    weighted_design = design * (is_training if weights is None else is_training * weights)[:, None]
    gram = weighted_design.T @ design
    coefficients = solve_normal_equations(gram, residuals @ weighted_design)
    coefficients = compute_minimal_extrapolation_map(gram, design.T @ design) @ coefficients
    effects += trait_records.record_design @ coefficients[sample_columns.shape[1] :]
    return effects - effects[is_training].mean()


def compute_mean_error_variances(
    trait_records: TraitRecords, model: CovarianceModel, variances: np.ndarray, is_training: np.ndarray
) -> np.ndarray:
    """Approximate the non-genetic variance of each sample's adjusted mean; infinite without a record in `is_training`.

    `variances` are those of `model`, whose first effect is genetic. A random effect contributes its variance given the
    other samples' records in its level.
    """
    sample_indices = trait_records.records.sample_indices[is_training]
    weights = 1 / model.residual_diagonal[is_training]
    totals = np.bincount(sample_indices, weights, trait_records.sample_count)
    errors = np.divide(variances[-1], totals, out=np.full(len(totals), np.inf), where=totals > 0)
    variance_by_effect = dict(zip(model.effects, variances, strict=False))
    permanent_variance = variance_by_effect.get(PERMANENT_EFFECT, 0.0)
    for name, operator in model.effects.items():
        if name.startswith(RANDOM_PREFIX):
            assert isinstance(operator, GroupOperator)
            keys = sample_indices * operator.incidence.shape[1] + operator.level_indices[is_training]
            cell_keys, cell_indices = np.unique(keys, return_inverse=True)
            samples, levels = np.divmod(cell_keys, operator.incidence.shape[1])
            cell_weights = np.bincount(cell_indices, weights)
            precisions = 1 / (variances[-1] / cell_weights + permanent_variance + variances[0] / 2)
            other_precisions = np.bincount(levels, precisions)[levels] - precisions
            level_variances = variance_by_effect[name] / (1 + variance_by_effect[name] * other_precisions)
            errors += np.bincount(samples, (cell_weights / totals[samples]) ** 2 * level_variances, len(errors))
    return errors + permanent_variance
