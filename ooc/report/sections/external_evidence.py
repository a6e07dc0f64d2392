"""The report's sections on external GWAS, on annotations, and on the weights of stacks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ooc.report.elements import ReportElement
from ooc.report.report_data import ReportData, TraitReportData
from ooc.validation.evaluation.notes import NoteTopic

# By the name of a count in run.json, which is GWAS.sumstats_NAME.
_QC_DESCRIPTIONS = {
    "reference_samples": "Samples in the LD reference",
    "reference_variants": "Variants in the LD reference",
    "absent": "Absent from the GWAS",
    "frequency_mismatch": "Left out: the frequency contradicts the reference",
    "standard_error_mismatch": "Left out: the standard error is too small for n",
    "neighbour_mismatch": "Left out: the z-score contradicts its neighbours",
    "used": "Variants used",
    "low_n": "Weighted down for a smaller n",
    "blocks": "LD blocks",
    "mismatched_blocks": "Blocks whose LD contradicts the GWAS",
    "diverged_blocks": "Blocks that diverged",
    "ancestry_mismatch": "The reference has another ancestry (1 = yes)",
}
_QC_SEPARATOR = ".sumstats_"
_OVERLAP_HEADINGS = {
    "gwas": "GWAS",
    "n": "Its samples",
    "variants": "Variants in this cohort",
    "overlap": "Estimated overlap",
    "overlap_se": "Standard error",
    "withheld": "Withheld",
}
_CONFIDENCE_Z = 1.96
_MAX_LOG_ENRICHMENT = 10  # of an interval's limits, which are unbounded without information
_MEMBER_PREFIX = "member="


def _group_qc_counts(counts: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Return the QC entries of a run's `counts`, by GWAS and then by check."""
    counts_by_gwas: dict[str, dict[str, int]] = {}
    for key, count in counts.items():
        gwas, separator, name = key.rpartition(_QC_SEPARATOR)
        if separator and name in _QC_DESCRIPTIONS:
            counts_by_gwas.setdefault(gwas, {})[name] = count
    return counts_by_gwas


def summarize_gwas_qc(counts: Mapping[str, int]) -> list[str]:
    """Return a sentence for each fitted GWAS in a run's `counts`, on the variants that were used and left out."""
    return [
        f"GWAS {gwas}: {checks['used']:,} variants used; left out {checks['frequency_mismatch']:,} for their "
        f"frequency, {checks['standard_error_mismatch']:,} for their standard error and "
        f"{checks['neighbour_mismatch']:,} that contradict their neighbours."
        for gwas, checks in _group_qc_counts(counts).items()
        if "used" in checks
    ]


def _tabulate_gwas_qc(counts: Mapping[str, int]) -> pd.DataFrame:
    """Return the QC `counts` with a row for each check and a column for each GWAS. It is empty without any."""
    table = pd.DataFrame(_group_qc_counts(counts), index=list(_QC_DESCRIPTIONS), dtype="Int64").dropna(how="all")
    return table.rename(index=_QC_DESCRIPTIONS).reset_index(names="Check")


def describe_gwas(report_data: ReportData) -> list[ReportElement]:
    """Return each external GWAS's overlap with the cohort, its QC counts and its enrichments."""
    overlap = report_data.tables.get("sumstats")
    if overlap is None:
        return []
    overlap = overlap.assign(withheld=overlap["withheld"].map({True: "yes", False: "no"}))
    quality = _tabulate_gwas_qc(report_data.run_record["counts"])
    return [
        "A GWAS that included these samples would inflate accuracy. The overlap is the fraction of the samples that it "
        "appears to include, from the correlation of its scores between chromosomes.",
        overlap[list(_OVERLAP_HEADINGS)].rename(columns=_OVERLAP_HEADINGS),
        *report_data.get_general_notes(NoteTopic.GWAS),
        *([quality] if len(quality) else []),
        *_describe_gwas_enrichments(report_data),
    ]


def describe_stack_weights(trait: TraitReportData) -> list[ReportElement]:
    """Return the weight of each member of each stack, over the training sets."""
    choices = trait.tables.get("choices")
    if choices is None or not (is_member := choices["setting"].str.startswith(_MEMBER_PREFIX, na=False)).any():
        return []
    members = choices[is_member].assign(member=lambda rows: rows["setting"].str.removeprefix(_MEMBER_PREFIX))
    weights = members.groupby(["model", "member"], sort=False)["scale"].agg(["mean", "min", "max"]).reset_index()
    weights.columns = ["Model", "Member", "Mean weight", "Lowest", "Highest"]
    paragraph = (
        "Each training set weights the members on its own inner folds. Similar members can trade weight, so a weight "
        "is not a measure of importance."
    )
    if (weights["Lowest"] < 0).any():
        paragraph += " A negative weight of ancestry takes back the PC terms that several members include."
    return [paragraph, weights]


def describe_enrichments(trait: TraitReportData) -> list[ReportElement]:
    """Return the enrichment that each model learned for each annotation."""
    enrichments = trait.tables.get("enrichments")
    return [] if enrichments is None else _format_enrichments(enrichments, "model", "Model")


def _describe_gwas_enrichments(report_data: ReportData) -> list[ReportElement]:
    """Return the enrichments that were learned from external GWAS, whose rows have the GWAS's name as `trait`."""
    enrichments = report_data.tables.get("enrichments")
    if enrichments is None or (is_of_trait := enrichments["trait"].isin(report_data.trait_names)).all():
        return []
    return _format_enrichments(enrichments[~is_of_trait], "trait", "GWAS")


def _format_enrichments(enrichments: pd.DataFrame, label_column: str, label_heading: str) -> list[ReportElement]:
    """Return a paragraph and a table of `enrichments`, whose first column is `label_column` under `label_heading`."""
    margins = _CONFIDENCE_Z * enrichments["log_enrichment_se"]
    headings = {label_column: label_heading, "annotation": "Annotation", "enrichment": "Enrichment"}
    table = enrichments[list(headings)].rename(columns=headings)
    table["95% low"] = np.exp((enrichments["log_enrichment"] - margins).clip(lower=-_MAX_LOG_ENRICHMENT))
    table["95% high"] = np.exp((enrichments["log_enrichment"] + margins).clip(upper=_MAX_LOG_ENRICHMENT))
    paragraph = (
        "Enrichment is the odds ratio that a variant has an effect, per unit of the annotation; 1 means none. It is "
        "learned without the test samples and shrunk toward 1. The intervals are approximate."
    )
    return [paragraph, table]
