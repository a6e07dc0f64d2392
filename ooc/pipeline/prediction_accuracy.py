"""The accuracy of a saved model in samples whose trait is known."""

import numpy as np
import pandas as pd
from scipy.special import logit

from ooc.errors import InputError
from ooc.formats.samples.sample_table import SampleTable
from ooc.models.equation import Covariates, Equation
from ooc.run_record import get_logger
from ooc.stats.regression import apply_inverse_link
from ooc.validation.evaluation.trait_metrics import EvaluationReferences, evaluate_trait

logger = get_logger(__name__)

_MIN_SAMPLE_COUNT = 10
_MODEL_COLUMN = "predicted"  # a model's own name could equal another column's


def read_observed_trait(table: SampleTable | None, equation: Equation) -> np.ndarray | None:
    """Return the equation's trait from `table`; None if it is absent or unreadable, since predicting needs none."""
    if table is None or not table.find_column(equation.trait):
        return None
    try:
        return table.read_trait(equation.trait, "binary" if equation.binary else "quantitative")[0]
    except InputError as error:
        logger.warning(f"Accuracy is not measured. {error}")
        return None


def measure_accuracy(
    equation: Equation, covariates: Covariates, observed: np.ndarray, genetic: np.ndarray, pcs: np.ndarray
) -> pd.DataFrame | None:
    """Return the row of metrics.tsv for `equation`, or None if too few samples have both a trait and a prediction.

    `observed` and `genetic` are (samples,), with NaN where unknown, and `pcs` is (samples, PCs).
    """
    baseline = (equation.baseline or equation).evaluate(covariates, len(observed))
    link = equation.evaluate(covariates, len(observed)) + genetic
    has_covariates = not np.isnan(link).all()
    is_used = ~np.isnan(observed) & ~np.isnan(link if has_covariates else genetic)
    observed = observed[is_used]
    if len(observed) < _MIN_SAMPLE_COUNT or not np.ptp(observed):
        logger.warning(
            f"{equation.trait}: accuracy is not measured. It needs {_MIN_SAMPLE_COUNT} predicted samples with the "
            f"trait, and two distinct values; there are {len(observed):,} samples."
        )
        return None
    mean_link = logit(observed.mean()) if equation.binary else observed.mean()
    if not has_covariates:
        logger.warning(
            f"{equation.trait}: without the covariates, accuracy is that of `genetic` for the unadjusted trait"
        )
        baseline = np.full(len(genetic), mean_link)
        link = baseline + genetic
    # Absolute risks are converted to this sample's fraction of cases.
    shift = mean_link - logit(equation.prevalence) if equation.prevalence and has_covariates else 0.0
    columns = {"baseline": baseline, _MODEL_COLUMN: link}
    table = pd.DataFrame(
        {name: apply_inverse_link(values[is_used] + shift, equation.binary) for name, values in columns.items()}
    )
    evaluation = evaluate_trait(
        table.assign(trait=equation.trait, observed=observed),
        [_MODEL_COLUMN],
        EvaluationReferences(pcs=pcs[is_used] if pcs.any() else None),
        binary=equation.binary,
        prevalence=equation.prevalence,
        cross_validated=False,
    )
    logger.warning(
        f"{equation.trait}: accuracy is valid only if none of these {len(observed):,} samples was used in training. "
        "The model has no sample IDs to check that; --remove leaves samples out."
    )
    return evaluation.metrics.assign(model=equation.model)
