"""The command `predict`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Concatenate

import numpy as np
import pandas as pd
from scipy.special import ndtr

from ooc.formats.samples.id_lists import read_removal_list, read_sample_list
from ooc.formats.samples.sample_table import read_sample_table
from ooc.formats.writers.tsv import prepend_sample_ids, write_table
from ooc.genotypes.opening import GenotypeSource
from ooc.genotypes.variants.matching import VariantMatch
from ooc.models.coding_checks import check_counted_alleles
from ooc.models.equation import Covariates, Equation
from ooc.models.model import Model
from ooc.models.model_file import read_model
from ooc.models.sample_scores import SampleScores, compute_sample_scores, estimate_memory
from ooc.models.sample_uncertainty import (
    ExtendedScores,
    iterate_extended_scores,
    list_ungenotyped_samples,
    predict_ungenotyped_samples,
)
from ooc.options.commands import PredictOptions
from ooc.options.declare import parse_options
from ooc.options.groups import FileName
from ooc.pipeline.job_context import JobContext, open_job_context
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.prediction_accuracy import measure_accuracy, read_observed_trait
from ooc.pipeline.public_api import make_public
from ooc.pipeline.read_hints import build_read_hints
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.run_record import add_counts, add_input_paths, get_logger
from ooc.stats.regression import apply_inverse_link
from ooc.validation.evaluation.trait_metrics import build_printed_tables

logger = get_logger(__name__)

_VARIANTS_SUFFIX = ".variants.tsv"
_METRICS_SUFFIX = ".metrics.tsv"
_MIN_CALL_RATE = 0.25  # below this, a prediction is mostly the training mean


def load_model(path: FileName) -> Model:
    """Open the model that `fit` or `Model.save` wrote to `path`."""
    return Model(**vars(read_model(path)))


@dataclass(frozen=True)
class PredictResult(SummarizedResult):
    """The result of `predict`."""

    # FID, IID, trait (if there are several), genetic, predicted, score, ancestry, z, percentile, call_rate; then
    # score_sd and reliability, if the model gives them
    predictions: pd.DataFrame
    variance_matched: dict[str, float]  # for each trait
    match: VariantMatch
    metrics: pd.DataFrame | None = None  # a row for each trait that `pheno` has

    @cached_property
    def variants(self) -> pd.DataFrame:
        """The outcome of matching each of the model's variants."""
        return self.match.to_table()

    def summary(self) -> Summary:
        counts = f"{self.match.is_matched.sum():,} of {len(self.match.is_matched):,} variants matched"
        summary: Summary = [
            f"{trait}: {counts}, with {fraction:.1%} of the score's variance"
            for trait, fraction in self.variance_matched.items()
        ]
        if self.metrics is not None:
            summary += ["Accuracy, if none of these samples was in training:", *build_printed_tables(self.metrics)]
        return summary


def _find_uncalled_samples(
    samples: pd.DataFrame, call_rate: np.ndarray, min_matched: float, has_ids: bool
) -> np.ndarray:
    """Return a mask of the samples with too low a `call_rate` to use. Warn about rates under `min_matched`.

    `has_ids` says whether the model can predict them by ID.
    """
    is_uncalled = (call_rate == 0) | (call_rate < min(_MIN_CALL_RATE, min_matched))
    add_counts({"samples.without_calls": int(is_uncalled.sum())})
    outcomes = [
        (is_uncalled, "they are predicted by ID alone" if has_ids else "their predictions are NA"),
        ((call_rate < min_matched) & ~is_uncalled, "their scores are shrunk toward the training mean"),
    ]
    for is_affected, outcome in outcomes:
        if is_affected.any():
            index = is_affected.argmax()
            logger.warning(
                f"{is_affected.sum():,} samples have a low call rate at the model's variants, such as "
                f"{samples['IID'].iloc[index]!r} with {call_rate[index]:.1%}: {outcome}"
            )
    return is_uncalled


def _tabulate_predictions(
    equation: Equation, covariates: Covariates, scores: SampleScores, equation_index: int, extended: ExtendedScores
) -> pd.DataFrame:
    """Return the columns from `genetic` on for `equation`, which is column `equation_index` of `scores`."""
    genetic = scores.genetic[:, equation_index] + extended.added_score
    is_predicted = ~np.isnan(extended.added_score)
    z = scores.z[:, equation_index]
    columns = {
        "genetic": genetic,
        "predicted": apply_inverse_link(equation.evaluate(covariates, len(genetic)) + genetic, equation.binary),
        "score": scores.score[:, equation_index] + extended.added_score,
        "ancestry": np.where(is_predicted, scores.ancestry[:, equation_index], np.nan),
        "z": z,
        "percentile": 100 * ndtr(z),
        "call_rate": scores.call_rate,
        "score_sd": np.sqrt(extended.error_variance),
        "reliability": extended.reliability,
    }
    return pd.DataFrame(columns)


def _select_ungenotyped_samples(model: Model, context: JobContext[PredictOptions]) -> pd.DataFrame:
    """Return the animals of a pedigree model that the genotypes lack, subject to --keep and --remove."""
    options = context.options
    samples = list_ungenotyped_samples(model, context.genotypes.source.samples)
    if len(samples) and options.keep is not None:
        samples = samples[read_sample_list(options.keep, samples)]
    if len(samples) and options.remove is not None:
        samples = samples[~read_removal_list(options.remove, samples)]
    if len(samples):
        logger.info(f"{len(samples):,} animals of the model's pedigree have no genotypes here, and are predicted by ID")
    return samples


def _apply_model(model: Model, model_name: str, context: JobContext[PredictOptions]) -> PredictResult:
    """Predict the samples of `context`, and measure accuracy if `pheno` has the trait. `model_name` is for messages."""
    options = context.options
    ungenotyped_samples = _select_ungenotyped_samples(model, context)
    samples = context.genotypes.samples
    if len(ungenotyped_samples):
        samples = pd.concat([samples[["FID", "IID"]], ungenotyped_samples], ignore_index=True)
    match, variance_fractions = model.match_genotypes(
        context.genotypes, options.min_matched, model_name, options.match_by
    )
    if any(extension.kernels or (options.uncertainty and extension.scalings) for extension in model.extensions):
        # These take several passes, so the matched variants are converted once instead of being streamed.
        _ = context.genotypes.select(variants=np.unique(match.term_variant_indices)).stripes
    if options.coding_check:
        check_counted_alleles(model_name, match, model.variants["frequency"].to_numpy(), context.genotypes)
    covariate_table, phenotype_table = (
        None if source is None else read_sample_table(source, samples, may_repeat=True)
        for source in (options.covar_file, options.pheno)
    )
    tables = [table for table in (covariate_table, phenotype_table) if table is not None]
    covariates = [equation.read_covariates(tables, len(samples)) for equation in model.equations]
    if any(equation.pc_slopes is None for equation in model.equations):
        logger.warning(f"{model_name} is from model format 1, so score, ancestry, z and percentile are NA. Refit it.")

    scores = compute_sample_scores(model, context.genotypes, match)
    has_ids = any(extension.sample_effects for extension in model.extensions)
    is_uncalled = _find_uncalled_samples(samples, scores.call_rate, options.min_matched, has_ids)
    extended_scores = iterate_extended_scores(
        model, context.genotypes, match, scores, with_uncertainty=options.uncertainty
    )
    lacks_genotypes = np.r_[is_uncalled, np.ones(len(ungenotyped_samples), bool)]
    scores = scores.clear_rows(lacks_genotypes)
    predictions = []
    metrics = []
    for index, (equation, extension, extended) in enumerate(
        zip(model.equations, model.get_extensions(), extended_scores, strict=True)
    ):
        extended = extended.replace_rows(
            lacks_genotypes, predict_ungenotyped_samples(extension, samples[lacks_genotypes])
        )
        table = _tabulate_predictions(equation, covariates[index], scores, index, extended)
        if not (options.uncertainty and model.extensions):
            table = table.drop(columns=["score_sd", "reliability"])
        if len(model.equations) > 1:
            table.insert(0, "trait", equation.trait)
        predictions.append(prepend_sample_ids(samples, table))
        if (observed := read_observed_trait(phenotype_table, equation)) is not None:
            row = measure_accuracy(equation, covariates[index], observed, table["genetic"].to_numpy(), scores.pcs)
            if row is not None:
                metrics.append(row)
    return PredictResult(
        predictions=pd.concat(predictions, ignore_index=True),
        variance_matched=dict(
            zip((equation.trait for equation in model.equations), variance_fractions.tolist(), strict=True)
        ),
        match=match,
        metrics=pd.concat(metrics, ignore_index=True) if metrics else None,
    )


def _declare_keywords[**Keywords, Result](
    options_class: Callable[Keywords, PredictOptions],
) -> Callable[[Callable[..., Result]], Callable[Concatenate[Model | FileName, GenotypeSource, Keywords], Result]]:
    """Act as `declare_keywords`, for a function with two positional parameters."""
    return lambda function: make_public(function, function, options_class)


@_declare_keywords(PredictOptions)
def predict(model: Model | FileName, genotypes: GenotypeSource, /, **options: Any) -> PredictResult:
    """Apply a model to other samples. `genetic` is on the link scale, and `predicted` on the trait's."""
    parsed_options = parse_options(PredictOptions, options)
    model_name = "the model" if isinstance(model, Model) else str(model)
    model = model if isinstance(model, Model) else load_model(model)
    reserved_bytes, work_bytes = estimate_memory(model)
    trait_names = tuple(equation.trait for equation in model.equations)
    with open_job_context(
        genotypes,
        parsed_options,
        trait_names=trait_names,
        reserved_bytes=reserved_bytes,
        work_bytes=work_bytes,
        hints=build_read_hints(parsed_options, model.ploidy, lambda: [model.variants]),
    ) as context:
        add_input_paths(model.input_paths)
        with open_output_prefix("predict", context.options.out, ["", _VARIANTS_SUFFIX]) as outputs:
            result = _apply_model(model, model_name, context)
            if outputs:
                write_table(result.predictions, outputs.stage_file(""))
                write_table(result.match.to_table(), outputs.stage_file(_VARIANTS_SUFFIX))
                if result.metrics is None:
                    outputs.discard_file(_METRICS_SUFFIX)
                else:
                    write_table(result.metrics, outputs.stage_file(_METRICS_SUFFIX))
    return result
