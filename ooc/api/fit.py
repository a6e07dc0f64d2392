"""The command `fit`: train one model on all samples, and save it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ooc.api.pca import PcaResult
from ooc.engine.checkpoints.digests import compute_digest
from ooc.errors import InputError
from ooc.models.model import Model
from ooc.models.pc_projection import LOADINGS_SUFFIX, PcLoadings
from ooc.options.commands import FitOptions
from ooc.options.model_export import EXPORT_FORMATS
from ooc.options.scoring import parse_weight_tables
from ooc.phenotypes.design import PCS_TERM
from ooc.pipeline.cohort_preparation import FilteredCohort, find_sample_indices
from ooc.pipeline.gwas_overlap import screen_gwas
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.model_export import TrainedTrait, build_model
from ooc.pipeline.outputs import OutputFiles, open_output_prefix
from ooc.pipeline.saved_files import OUTPUT_SUFFIXES, stage_model_files
from ooc.pipeline.stale_exports import update_exports
from ooc.pipeline.training_plan import TrainingPlan
from ooc.pipeline.training_size import check_training_memory
from ooc.predictors.model_specs import ModelSpec
from ooc.run_record import get_job_record, get_logger

logger = get_logger(__name__)

# Limits within which a supplied PC counts as reproduced by its loadings. The ratio is of supplied to projected SD.
_MIN_PC_CORRELATION = 0.95
_MIN_PC_SD_RATIO = 0.8  # multiplied by the PC's shrinkage
_MAX_PC_SD_RATIO = 1.25


def _create_missing_loadings_error(model_name: str) -> InputError:
    return InputError(
        f"{model_name} uses PCs that came from a file without loadings, so new samples could not be projected on them. "
        "Use --pcs N, or the PREFIX.eigenvec of `ooc pca` with its other files beside it, or a model ending in .adj."
    )


def _select_saved_spec(specs: Sequence[ModelSpec]) -> ModelSpec:
    """Return the spec to save: the only one, or a final stack of the others."""
    if len(specs) > 1 and not specs[-1].members:
        names = ",".join(spec.name for spec in specs if not spec.members)
        raise InputError(f"fit saves one model. Name one, or end the list with stack: --model {names},stack.")
    return specs[-1]


def _build_export_spec(specs: Sequence[ModelSpec]) -> ModelSpec | None:
    """Return the final stack of `specs` without its private members, or None if it has none or only those."""
    stack = specs[-1]
    predictors = {spec.name: spec.predictor for spec in specs if spec.predictor and spec.name in stack.members}
    private_names = [name for name, predictor in predictors.items() if predictor.is_private]
    if not 0 < len(private_names) < len(predictors):
        return None
    logger.warning(
        f"An export is a weight per variant, so it leaves out {', '.join(private_names)} and stacks the other models. "
        "Its sums differ from the model's `score`."
    )
    members = tuple(name for name in stack.members if name not in private_names)
    return replace(stack, name=f"{stack.name}.export", members=members)


def _log_model_notes(model: Model, spec: ModelSpec) -> None:
    """Warn if `model`, which was fitted as `spec`, is private or has a score of 0."""
    for equation, extension, weights in zip(
        model.equations, model.get_extensions(), model.score_weights.T, strict=True
    ):
        if not weights.any() and not extension.has_added_score and (spec.predictor or spec.members):
            logger.warning(f"{equation.trait}: no variant helped in cross-validation, so the score is 0")
    if model.is_private:
        logger.warning(model.describe_privacy())


def _check_portable(plan: TrainingPlan) -> None:
    """Raise InputError if a model of `plan` cannot be saved as weights per variant."""
    for spec in plan.specs:
        if spec.predictor is None:
            continue
        if not spec.predictor.is_portable:
            raise InputError(f"{spec.name} can be evaluated, but has no weights per variant to save.")
        spec.predictor.check_saving(plan.genotypes)


def _load_supplied_pcs(
    plan: TrainingPlan, model_name: str, pca: PcaResult | None
) -> Callable[[FilteredCohort], FilteredCohort]:
    """Load the loadings of user-supplied PCs, from `pca` or from the sidecar of the PC file.

    Returns a function that attaches them to a cohort, after checking that they reproduce the supplied PCs.
    """
    pc_source = plan.options.pcs
    pc_count = plan.phenotypes.terms[PCS_TERM].shape[1]
    loadings_source = f"{pc_source.rpartition('.eigenvec')[0]}{LOADINGS_SUFFIX}" if isinstance(pc_source, str) else ""
    if pca is not None:
        pc_source = "pcs"
        loadings_source = "The PCA"
        loadings = pca.to_pc_loadings()
    elif Path(loadings_source).is_file():
        loadings = PcLoadings.from_file(loadings_source, pc_count)
    else:
        raise _create_missing_loadings_error(model_name)

    def attach_loadings(cohort: FilteredCohort) -> FilteredCohort:
        structure = replace(cohort.structure, pc_count=pc_count, panel_loadings=loadings)
        supplied_pcs = cohort.phenotypes.terms[PCS_TERM]
        projected_pcs = structure.scores.set_axis(supplied_pcs.columns, axis=1)[supplied_pcs.notna()]
        sd_ratios = (supplied_pcs.std() / projected_pcs.std()).to_numpy()
        is_reproduced = (
            (supplied_pcs.corrwith(projected_pcs).to_numpy() > _MIN_PC_CORRELATION)
            & (sd_ratios > _MIN_PC_SD_RATIO * loadings.shrinkage)
            & (sd_ratios < _MAX_PC_SD_RATIO)
        )
        if not is_reproduced.all():
            pc_name = supplied_pcs.columns[is_reproduced.argmin()]
            raise InputError(f"{loadings_source} does not give the {pc_name} of {pc_source}. Use --pcs {pc_count}.")
        return replace(cohort, structure=structure)

    return attach_loadings


def _use_cohort_pcs(cohort: FilteredCohort) -> FilteredCohort:
    """Make `cohort` compute as many PCs as the user supplied, for a model that needs them only for `z`."""
    genotypes = cohort.genotypes
    pc_count = min(cohort.phenotypes.terms[PCS_TERM].shape[1], genotypes.n_samples // 10, genotypes.n_variants // 10)
    return replace(cohort, structure=replace(cohort.structure, pc_count=pc_count))


def _choose_pc_source(
    plan: TrainingPlan, spec: ModelSpec, pca: PcaResult | None
) -> Callable[[FilteredCohort], FilteredCohort]:
    """Return a function that gives a filtered cohort the PCs on which new samples will be projected."""
    if PCS_TERM not in plan.phenotypes.terms:
        return lambda cohort: cohort
    if any(term.startswith(PCS_TERM) for term in spec.added_terms):
        return _load_supplied_pcs(plan, spec.name, pca)
    return _use_cohort_pcs


def _write_export(model: Model, options: FitOptions, export_outputs: OutputFiles) -> None:
    """Write the export or, if it has no weights, delete an earlier fit's."""
    if (model.weights if options.export_ancestry else model.score_weights).any():
        model.export(
            export_outputs.stage_file(""), export_ancestry=options.export_ancestry, export_format=options.export_format
        )
    else:
        reason = f", and an export leaves out {' and '.join(model.private_contents)}" if model.is_private else ""
        logger.warning(f"{options.export} is not written: there are no weights to export{reason}")
        export_outputs.discard_file("")


class _FittedModel(NamedTuple):
    model: Model
    exported: Model  # the model whose weights --export writes


def _fit_and_save(options: FitOptions, fit_model: Callable[[], _FittedModel]) -> Model:
    """Lock the outputs, call `fit_model`, and write the model and its export."""
    with (
        open_output_prefix("fit", options.out, OUTPUT_SUFFIXES) as outputs,
        open_output_prefix("export", options.export, [""]) as export_outputs,
    ):
        model, exported = fit_model()
        if outputs:
            stage_model_files(model, outputs)
        if export_outputs:
            _write_export(exported, options, export_outputs)
    if outputs:
        export_path = Path(options.export).expanduser().absolute() if options.export else None
        update_exports(outputs.state_directory, compute_digest(model.weights, model.score_weights), export_path)
    return model


def _fit_without_phenotypes(context: JobContext[FitOptions]) -> Model:
    """Fit and save a model of the GWAS of --sumstats."""
    from ooc.pipeline import sumstats_model  # its readers are slow to import

    options = context.options
    sumstats_model.check_sumstats_options(options)
    if options.export and len(options.list_gwas_sources()) > 1:
        raise InputError("--export writes one score. Give --sumstats one file at a time.")

    def fit_model() -> _FittedModel:
        model = sumstats_model.fit_sumstats_model(context.genotypes, options)
        return _FittedModel(model, model)

    return _fit_and_save(options, fit_model)


@define_job(FitOptions)
def fit(context: JobContext[FitOptions]) -> Model:
    """Train one model on all samples, tuning it by cross-validation, and save it.

    With `sumstats` and no `pheno`, the model is fitted to those summary statistics alone.
    """
    options = context.options
    if not options.export and (options.export_ancestry or options.export_format != EXPORT_FORMATS[0]):
        raise InputError("--export-ancestry and --export-format have no effect without --export PATH.")
    if options.export and options.out and Path(options.export).resolve() == Path(options.out).resolve():
        raise InputError(f"--out and --export are both {options.out}. Give them different names.")
    if options.pheno is None and parse_weight_tables(options.sumstats):
        return _fit_without_phenotypes(context)
    plan = TrainingPlan.from_options(context.genotypes, options)
    spec = _select_saved_spec(plan.specs)
    export_spec = _build_export_spec(plan.specs) if options.export else None
    # Out-of-fold scores calibrate `z`, even where no setting is tuned on them. A pedigree model has no `z`.
    saved_spec = replace(spec, keep_inner_fits=not (spec.predictor and spec.predictor.unwrap().uses_ungenotyped))
    plan = replace(plan, specs=[*plan.specs[:-1], *filter(None, [export_spec]), saved_spec])
    trait_names = list(plan.phenotypes.is_binary)
    prevalences = options.resolve_prevalences(plan.phenotypes.is_binary)
    if options.export and len(trait_names) > 1:
        raise InputError("--export writes one score. Fit one --trait at a time.")
    _check_portable(plan)
    check_training_memory(plan, final=True)
    pcs_argument = context.keywords.get("pcs")
    attach_pcs = _choose_pc_source(plan, spec, pcs_argument if isinstance(pcs_argument, PcaResult) else None)

    def fit_model() -> _FittedModel:
        cohort = attach_pcs(plan.prepare_cohort())
        screened_plan, gwas_screening = screen_gwas(plan, cohort)
        gwas_screening.require_models([saved.name for saved in (spec, export_spec) if saved])
        traits = {
            trait_models.baselines.trait.name: TrainedTrait(
                trait_models, find_sample_indices(training_cohort.genotypes, cohort.genotypes)
            )
            for training_cohort, trait_models in screened_plan.train_models(cohort, final=True)
        }
        choices = pd.DataFrame([row for trait in traits.values() for row in trait.models.choices])
        for row in choices.itertuples():
            logger.info(f"{row.trait}, {row.model}: {row.setting or 'one setting'}, scaled by {row.scale:.3g}")

        def build_saved_model(name: str, *, with_extensions: bool) -> Model:
            ordered = [traits[trait_name] for trait_name in trait_names]
            model = build_model(
                cohort, ordered, screened_plan.specs, name, prevalences, options.build, with_extensions=with_extensions
            )
            return replace(model, input_paths=frozenset(get_job_record().input_paths))

        model = build_saved_model(spec.name, with_extensions=True)
        _log_model_notes(model, spec)
        return _FittedModel(model, build_saved_model(export_spec.name, with_extensions=False) if export_spec else model)

    return _fit_and_save(options, fit_model)
