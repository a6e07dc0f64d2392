"""A second cross-validation with family folds, for accuracy within families whose members seldom share a fold."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.options.relatives import FAMILY_FOLDS
from ooc.pipeline.cohort_preparation import FilteredCohort
from ooc.pipeline.training_plan import TrainingPlan
from ooc.run_record import get_logger
from ooc.validation.evaluation.tables import build_prediction_table

logger = get_logger(__name__)


def predict_with_family_folds(
    plan: TrainingPlan, cohort: FilteredCohort, families: np.ndarray
) -> dict[str, pd.DataFrame]:
    """Return each trait's predictions from folds that keep `families`, a label for each input sample, together.

    The tables have the same rows as those from `plan`'s folds. There are none if the families give too few folds.
    """
    if plan.user_folds is not None:
        families = np.where(plan.user_folds.isna(), -1, families)
    plan = replace(plan, options=replace(plan.options, folds=FAMILY_FOLDS), user_folds=None, families=families)
    models = [spec.name for spec in plan.reported_specs]
    logger.info("Few relatives share a fold, so the models are trained again with family folds to compare them")
    try:
        return {
            trait_models.baselines.trait.name: build_prediction_table(
                trait_models, training_cohort.genotypes.samples, models
            )
            for training_cohort, trait_models in plan.train_models(cohort)
        }
    except InputError as error:
        logger.info(f"Family folds cannot be used: {error}")
        return {}
