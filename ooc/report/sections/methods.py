"""The report's quality control section, and a methods paragraph that is suitable for a paper."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ooc.predictors.model_specs import BEST, SUBFOLDS, ModelSpec
from ooc.report.elements import ReportElement
from ooc.report.report_data import ReportData
from ooc.report.summary_text import join_names
from ooc.stats.qc.filters import FAILURE_DESCRIPTIONS, STANDARD_FILTERS

_MAX_WARNINGS = 20
_COMBINATION_TEMPLATES: dict[str | None, str] = {
    None: "Weighted combination of {}, from inner predictions.",
    BEST: "The best of {} on inner predictions.",
    SUBFOLDS: "Regression on {}, cross-validated inside each test fold.",
}
_STUDY_KEY_TEMPLATES = {
    "log_transform": "Logarithms were taken of {}.",
    "square": "Squares were added for {}.",
    "adjust_within": "Traits were adjusted and standardised within each {}.",
    "inner_folds": "Each training set had {} inner folds.",
}
_FILTER_TEMPLATES = {
    "mind": "a missing rate of at most {:g} per sample",
    "geno": "a missing rate of at most {:g} per variant",
    "maf": "a minor allele frequency of at least {:g}",
    "hwe": "a Hardy-Weinberg p of at least {:g}",
}


def describe_quality_control(run_record: Mapping[str, Any]) -> list[ReportElement]:
    """Return a table of the samples and variants excluded for each cause, and the run's warnings."""
    counts = run_record["counts"]
    rows = []
    for unit in ("samples", "variants"):
        if "cohorts" in run_record or f"{unit}_given" not in counts or f"{unit}_after_qc" not in counts:
            continue
        input_count = counts[f"{unit}_given"]
        excluded_counts = {"not selected": input_count - counts[f"{unit}_selected"]}
        causes = FAILURE_DESCRIPTIONS if unit == "variants" else {"mind": FAILURE_DESCRIPTIONS["geno"]}
        excluded_counts |= {
            description: counts.get(f"{unit}_failed_{cause}", 0) for cause, description in causes.items()
        }
        exclusions = "; ".join(f"{count:,} {cause}" for cause, count in excluded_counts.items() if count) or "none"
        rows.append((unit.capitalize(), input_count, counts[f"{unit}_after_qc"], exclusions))
    elements: list[ReportElement] = [pd.DataFrame(rows, columns=["", "Given", "Used", "Left out"])] if rows else []
    warnings = list(dict.fromkeys(run_record["warnings"]))
    elements += [f"Warning: {warning}" for warning in warnings[:_MAX_WARNINGS]]
    if len(warnings) > _MAX_WARNINGS:
        elements.append("More warnings are in run.log.")
    return elements


def _format_terms(terms: tuple[str, ...]) -> str:
    return join_names(
        [f"{term.partition(':')[2]} PCs".strip() if term.startswith("pcs") else "the group" for term in terms]
    )


def _describe_model(spec: ModelSpec) -> str:
    if spec.members:
        return _COMBINATION_TEMPLATES[spec.combination].format(join_names(spec.members))
    if spec.predictor is None:
        return f"Regression on {_format_terms(spec.added_terms) or 'the covariates'} alone."
    adjusted = (
        f"adjusted for {_format_terms(spec.adjusted_terms)}" if spec.adjusted_terms else "not adjusted for ancestry"
    )
    clauses = [spec.predictor.description, adjusted]
    if spec.added_terms:
        clauses.append(f"plus {_format_terms(spec.added_terms)}")
    return f"{'; '.join(clauses)}."


def _describe_genotype_processing(report_data: ReportData) -> Iterator[str]:
    run_record = report_data.run_record
    settings = report_data.run_record["settings"]
    name = run_record["inputs"]["genotypes"]["name"]
    yield f"Genotypes from {name} were analysed with ooc {run_record['version']} (seed {run_record['seed']})."
    limits = STANDARD_FILTERS if settings["qc"] else {}
    counts = run_record["counts"]  # holds the default limits that were relaxed for sparse calls
    limits = limits | {
        key: counts[f"{key}_limit_percent"] / 100 for key in _FILTER_TEMPLATES if f"{key}_limit_percent" in counts
    }
    limits = limits | {key: settings[key] for key in _FILTER_TEMPLATES if settings[key] is not None}
    filters = [template.format(limits[key]) for key, template in _FILTER_TEMPLATES.items() if key in limits]
    if not settings["ambiguous"]:
        filters.append("no strand-ambiguous SNPs")
    if settings["chr"]:
        filters.append(f"chromosomes {', '.join(map(str, settings['chr']))}")
    elif settings["qc"] or settings["autosomes"] is not None:
        filters.append("autosomes only")
    yield f"The filters were: {'; '.join(filters)}." if filters else "Only monomorphic variants were left out."
    yield "Missing calls were set to the variant's mean."
    if pc_count := report_data.context.pcs.shape[1]:
        variants = f"variants pruned to r² at most {settings['r2']:g}" if settings["prune"] else "all variants"
        if not isinstance(settings["pcs"], int):
            source = f"read from {settings['pcs']}"
        elif settings["panel"] is not None:
            source = f"computed once, from an outside panel at {variants}"
        else:
            source = f"computed once, from {variants}"
        noun = "components" if pc_count > 1 else "component"
        yield f"Ancestry was described by {pc_count} principal {noun} (PCs), {source}."


def _describe_folds(folds: object, has_binary_trait: bool) -> str:
    """Describe the option `folds`: a count, "family", or a table."""
    if isinstance(folds, int):
        return f"{folds} random folds, stratified for binary traits" if has_binary_trait else f"{folds} random folds"
    return "folds that keep families whole" if folds == "family" else f"the folds in {folds}"


def _describe_validation(report_data: ReportData) -> Iterator[str]:
    settings = report_data.run_record["settings"]

    binary = "auc" in report_data.tables["metrics"]
    cross_validated = report_data.context.cross_validated
    covariates = report_data.context.covariates or settings["covar"]
    yield f"The covariates were {', '.join(covariates)}." if covariates else "There were no covariates."
    for key, template in _STUDY_KEY_TEMPLATES.items():
        if value := settings.get(key):
            yield template.format(value if isinstance(value, str | int) else ", ".join(value))
    if settings["trim"]:
        yield f"Quantitative traits' outliers beyond {settings['trim']:g} SD were left out of training."
    if settings["transform"] == "rank":
        yield "Quantitative traits were rank-transformed for training."
    if test := settings.get("test"):
        design = f"tested on the samples in {test}, and tuned"
    elif cross_validated:
        design = "compared by nested cross-validation"
    else:
        design = "tested outside their training cohort, and tuned"
    yield f"Models were {design} with {_describe_folds(settings['folds'], binary)}."
    if settings.get("tune") == "one-fold":
        yield (
            "Settings were tuned once for all folds, on samples that the other folds test. That biases accuracy upward."
        )
    else:
        yield "Effects, thresholds, penalties and weights came from each training set alone."
    variance_clause = ""
    if cross_validated:
        variance_clause = ", with cross-validated models' variances at least doubled, since folds train on each other"
    yield (
        "Accuracy r is the correlation, pooled over held-out samples, between the trait and the prediction, both less "
        "the prediction from the covariates. Intervals use Fisher's transformation, and models are compared by "
        f"Williams' test{variance_clause}. P-values are not corrected for the number of models or traits."
    )
    if report_data.context.pcs.shape[1]:
        yield (
            "Accuracy beyond the PCs is the partial correlation of the trait and the prediction given the PCs, "
            "computed within each fold and averaged."
        )
    if binary:
        yield (
            "For binary traits, scores were turned into probabilities by logistic regression on inner predictions, "
            "and liability R² follows Lee et al. (2012)."
        )
    if model_settings := list(_flatten_settings(settings["settings"] or {})):
        yield f"Model settings: {'; '.join(model_settings)}."


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield "dotted.key = value" for each leaf of the nested `settings`."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {'a table' if isinstance(value, pd.DataFrame) else str(value)[:200]}"


def describe_methods(report_data: ReportData) -> list[ReportElement]:
    """Return the methods paragraph and a table that describes each model."""
    paragraph = " ".join([*_describe_genotype_processing(report_data), *_describe_validation(report_data)])
    models = [(spec.name, _describe_model(spec)) for spec in report_data.context.specs]
    if not models:
        return [paragraph]
    return [paragraph, pd.DataFrame(models, columns=["Model", "What it is"])]
