"""The command `cv`."""

import pandas as pd

from ooc.options.commands import CvOptions
from ooc.pipeline.cross_validation import evaluate_plan, read_groups
from ooc.pipeline.cv_result import CV_FILE_NAMES, CvResult, finalize_result, list_existing_figures
from ooc.pipeline.holdout import TEST, HoldOutPlan
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.outputs import open_output_directory
from ooc.pipeline.training_plan import TrainingPlan
from ooc.pipeline.training_size import check_training_memory


@define_job(CvOptions)
def cross_validate(context: JobContext[CvOptions]) -> CvResult:
    """Cross-validate each model: for each fold, tune and train on the other folds, then evaluate on that fold."""
    options = context.options
    if options.test is None:
        plan = TrainingPlan.from_options(context.genotypes, options)
        cohort_labels = None
    else:
        plan = HoldOutPlan.from_test_list(context.genotypes, options)
        cohort_labels = pd.Categorical([TEST] * plan.genotypes.n_samples)
    prevalences = options.resolve_prevalences(plan.phenotypes.is_binary)
    read_groups(plan)  # validates --group before the first pass
    check_training_memory(plan)
    with open_output_directory(options.out, [*CV_FILE_NAMES, *list_existing_figures(options.out)]) as outputs:
        result = evaluate_plan(plan, plan.prepare_cohort(), prevalences, cohort_labels=cohort_labels)
        return finalize_result(result, context, outputs.stage_file if outputs else None)
