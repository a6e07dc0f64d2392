"""Test each external GWAS of a plan for overlap with the cohort, and withhold those that included it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.genotypes.pedigree_samples import get_genotyped_mask, select_genotyped
from ooc.pipeline.cohort_preparation import FilteredCohort
from ooc.pipeline.holdout import HoldOutPlan
from ooc.pipeline.training_plan import TrainingPlan
from ooc.predictors.model_specs import ANCESTRY, ModelCatalog, ModelSpec
from ooc.run_record import get_logger
from ooc.stats.sample_overlap import OverlapEstimate, estimate_overlap
from ooc.validation.evaluation.notes import Note, NoteTopic

logger = get_logger(__name__)

_WITHHELD_NOTE = "withheld: the GWAS overlaps these samples"
_CONFIDENCE_Z = 1.96
_MAX_INFORMATIVE_ERROR = 0.15  # of the fraction; with more, the test can miss an overlap of half the cohort


class GwasCheck(NamedTuple):
    """The overlap of one GWAS with the cohort."""

    name: str
    variant_count: int  # shared with the filtered cohort
    sample_size: float  # the median over those variants
    tested: OverlapEstimate  # with the samples whose accuracy is reported
    training: OverlapEstimate  # with the samples that only train; NaN if there are none

    @property
    def is_detected(self) -> bool:
        return self.tested.is_detected or self.training.is_detected

    @property
    def is_suspected(self) -> bool:
        """Whether the GWAS is withheld, or has weaker evidence of overlap with the tested samples."""
        return self.is_detected or self.tested.is_suspected

    def describe_overlap(self) -> str:
        """Return the sentences that state the outcome and its consequence."""
        estimate = self.training if self.training.is_detected and not self.tested.is_detected else self.tested
        fraction = np.clip(estimate.fraction, 0, 1)
        if self.tested.is_detected:
            return (
                f"The GWAS {self.name} overlaps this cohort: it appears to include about {fraction:.0%} of the samples "
                f"or their close relatives (z = {estimate.z:.1f}). Its accuracy would be inflated, so it is withheld "
                "and left out of the stack. Use a GWAS without this cohort, or --remove the samples that it included."
            )
        if self.is_detected:
            return (
                f"The GWAS {self.name} overlaps about {fraction:.0%} of the training samples (z = {estimate.z:.1f}), "
                "which would inflate its weight, so it is left out of the stack. The test samples show no sign of that."
            )
        if self.is_suspected:
            return (
                f"The GWAS {self.name} may overlap this cohort: the estimate is {fraction:.0%} of the samples or their "
                f"close relatives (z = {estimate.z:.1f}), which is not conclusive, so it is used. If it included them, "
                "its accuracy and that of the stack are overstated. Check the list of its cohorts."
            )
        if not estimate.standard_error < _MAX_INFORMATIVE_ERROR:
            return (
                f"There are too few samples or mapped variants to rule out that the GWAS {self.name} included these "
                "samples. If it did, its accuracy is overstated."
            )
        upper_limit = min(1, fraction + _CONFIDENCE_Z * estimate.standard_error)
        return f"No sign that the GWAS {self.name} included these samples: at most about {upper_limit:.0%} of them."


class GwasScreening(NamedTuple):
    """The checks of a plan's GWAS, and the models that they removed from it."""

    checks: list[GwasCheck]
    withheld_models: list[str]

    def build_notes(self) -> list[Note]:
        return [
            Note(check.describe_overlap(), NoteTopic.GENERAL if check.is_suspected else NoteTopic.GWAS)
            for check in self.checks
        ]

    def require_models(self, model_names: Sequence[str]) -> None:
        """Raise InputError if any of `model_names`, which are to be saved, was withheld."""
        if any(name in self.withheld_models for name in model_names):
            names = ", ".join(check.name for check in self.checks if check.is_detected)
            raise InputError(
                f"The GWAS {names} overlaps this cohort, whose phenotypes would therefore overstate the score's scale. "
                "Run fit --sumstats without --pheno, or --remove the samples that the GWAS included."
            )

    def build_table(self) -> pd.DataFrame:
        """Return the rows of sumstats.tsv."""
        return pd.DataFrame(
            {
                "gwas": check.name,
                "variants": check.variant_count,
                "n": round(check.sample_size),
                "overlap": check.tested.fraction,
                "overlap_se": check.tested.standard_error,
                "overlap_z": check.tested.z,
                "withheld": check.is_detected,
            }
            for check in self.checks
        )

    def add_withheld_rows(self, metrics: pd.DataFrame) -> pd.DataFrame:
        """Append to `metrics` a row without accuracy, and with a `note`, for each trait and withheld model."""
        if not self.withheld_models:
            return metrics
        traits = metrics[["trait", "n"]].drop_duplicates("trait")
        rows = [traits.assign(model=model, note=_WITHHELD_NOTE) for model in self.withheld_models]
        return pd.concat([metrics, *rows], ignore_index=True)


def _check_gwas(plan: TrainingPlan, cohort: FilteredCohort) -> Iterator[tuple[str, GwasCheck]]:
    """Yield the name of each model of `plan` with the check of each of its GWAS. Equal GWAS are tested once."""
    model_gwas = [
        (spec.name, name, gwas)
        for spec in plan.specs
        if spec.predictor
        for name, gwas in spec.predictor.collect_gwas(select_genotyped(plan.genotypes))
    ]
    if not model_gwas:
        return
    has_trait = np.any([trait.is_observed for trait in cohort.phenotypes.build_traits()], axis=0)
    has_trait &= get_genotyped_mask(cohort.genotypes)
    is_tested = plan.test_mask[cohort.sample_indices] if isinstance(plan, HoldOutPlan) else has_trait
    checks: dict[tuple[str, str], GwasCheck] = {}
    for model_name, name, gwas in model_gwas:
        z = gwas.z[cohort.genotypes.variant_indices]
        key = name, compute_digest(z)
        if key not in checks:
            sample_sizes = gwas.sample_sizes[cohort.genotypes.variant_indices]
            with track_stage("Testing for overlap with the GWAS"):
                tested, training = (
                    estimate_overlap(
                        select_genotyped(cohort.genotypes.select(mask)), z, sample_sizes, plan.options.seed
                    )
                    if mask.any()
                    else OverlapEstimate()
                    for mask in (has_trait & is_tested, has_trait & ~is_tested)
                )
            sample_size = float(np.nanmedian(gwas.sample_sizes))
            checks[key] = GwasCheck(name, int(np.isfinite(z).sum()), sample_size, tested, training)
        yield model_name, checks[key]


def _withhold_models(specs: Sequence[ModelSpec], model_checks: Sequence[tuple[str, GwasCheck]]) -> list[ModelSpec]:
    """Return `specs` without the GWAS in which overlap was detected, and without the models that have nothing else."""
    kept_specs = []
    unstackable_names = set()
    for spec in specs:  # a combination follows its members
        checks = [check for model_name, check in model_checks if model_name == spec.name]
        members = tuple(name for name in spec.members if name not in unstackable_names)
        if spec.predictor and spec.predictor.has_only_gwas and all(check.is_detected for check in checks):
            unstackable_names.add(spec.name)
            if not any(check.tested.is_detected for check in checks):
                kept_specs.append(spec)
            elif spec.keep_scores:
                raise InputError(f"A table needs the scores of {spec.name}. {checks[0].describe_overlap()}")
        elif spec.members and not members:
            unstackable_names.add(spec.name)
        else:
            withheld_sources = frozenset(check.name for check in checks if check.is_detected)
            kept_specs.append(replace(spec, members=members, withheld_sources=withheld_sources))
    return kept_specs


def screen_gwas(plan: TrainingPlan, cohort: FilteredCohort) -> tuple[TrainingPlan, GwasScreening]:
    """Return `plan` without the GWAS that included `cohort`, and the checks. No phenotype value affects the outcome.

    If no model is left, the plan has the model of the PCs alone.
    """
    model_checks = list(_check_gwas(plan, cohort))
    checks = list({id(check): check for _, check in model_checks}.values())
    for check in checks:
        if check.is_suspected:
            logger.warning(check.describe_overlap())
    if not any(check.is_detected for check in checks):
        return plan, GwasScreening(checks, [])
    specs = _withhold_models(plan.specs, model_checks) or [ModelCatalog(None).build_spec(ANCESTRY)]
    kept_names = {spec.name for spec in specs}
    withheld_models = [spec.name for spec in plan.specs if spec.name not in kept_names]
    return replace(plan, specs=specs), GwasScreening(checks, withheld_models)
