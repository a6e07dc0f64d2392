"""The command `run`: check a whole study, then run its experiments and its simulation."""

from collections.abc import Mapping
from typing import Any

from ooc.options.commands import StudyOptions
from ooc.options.declare import parse_options
from ooc.options.groups import FileName
from ooc.pipeline.cv_result import CvResult
from ooc.pipeline.job_context import open_job_session
from ooc.pipeline.public_api import declare_keywords
from ooc.run_record import add_input_paths
from ooc.study.dry_run import Estimate, estimate_study_cost
from ooc.study.execution import SIMULATED_DATA_NOTE, parse_study, plan_experiments, run_study
from ooc.study.loading import read_study
from ooc.study.result import StudyResult
from ooc.study.simulated_inputs import list_simulated_keys, substitute_simulated_inputs


@declare_keywords(StudyOptions)
def run(
    study: FileName | Mapping[str, Any], /, *, default_out: FileName | None = None, **overrides: Any
) -> CvResult | StudyResult | Estimate:
    """Run a study file, or a dictionary of its keys. Keywords replace the study's own keys; tables are merged.

    The result is that of `cross_validate` with additional `tables`, or one of those for each of the `experiments`.
    Files go to `default_out` if neither the study nor a keyword gives `out`.
    """
    raw_options = {"out": default_out} | read_study(study, overrides)
    options = parse_study(raw_options)
    with open_job_session(options) as record:
        add_input_paths([] if isinstance(study, Mapping) else [study])
        if list_simulated_keys(raw_options):
            notes = [SIMULATED_DATA_NOTE]
            plans = plan_experiments(parse_options(StudyOptions, substitute_simulated_inputs(raw_options, options)))
        else:
            notes = []
            plans = plan_experiments(options)
        if options.dry_run:
            return estimate_study_cost(plans, options.ancestry_simulation)
        return run_study(plans, options, record, notes)
