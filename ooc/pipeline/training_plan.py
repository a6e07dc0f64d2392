"""The steps that `cv` and `fit` share: read the inputs, assign folds, and train the models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.pedigree_samples import get_genotyped_mask, has_pedigree, select_genotyped
from ooc.genotypes.view import Genotypes
from ooc.options.commands import CvOptions, TrainingOptions
from ooc.options.relatives import FAMILY_FOLDS
from ooc.options.reporting import CV2
from ooc.phenotypes.design import Design, Trait
from ooc.phenotypes.reading import GROUP_TERM, PhenotypeData, finalize_phenotype_data, read_phenotype_data
from ooc.phenotypes.transforms import ResponseTransform
from ooc.pipeline.cohort_preparation import FilteredCohort, prepare_cohort
from ooc.pipeline.default_models import extend_default_models
from ooc.pipeline.pedigree_cohort import add_pedigree_animals, find_full_sib_families, restore_ungenotyped
from ooc.pipeline.record_plan import assign_record_folds, resolve_record_specs
from ooc.predictors.model_specs import ModelSpec, build_model_specs, collect_terms
from ooc.predictors.protocol import Folds
from ooc.run_record import get_logger
from ooc.validation.splits.family_folds import assign_family_folds, infer_families, read_families
from ooc.validation.splits.folds import assign_random_folds, check_folds, combine_case_strata, read_folds
from ooc.validation.splits.nesting import NestingScheme
from ooc.validation.training.nested import TrainingCohort, TraitModels, has_multitrait_model, train_models

logger = get_logger(__name__)


def _uses_family_folds(options: TrainingOptions) -> bool:
    return isinstance(options.folds, str) and options.folds == FAMILY_FOLDS


@dataclass(frozen=True)
class TrainingPlan:
    """The inputs of training, read and validated without a pass over the genotypes."""

    genotypes: Genotypes  # before filtering; its samples are the "input samples"
    options: TrainingOptions
    specs: list[ModelSpec]
    phenotypes: PhenotypeData
    user_folds: pd.Categorical | None  # the label of each input sample, if --folds is a table
    families: np.ndarray | None  # the label of each input sample; `resolve_families` infers missing ones

    @classmethod
    def from_options(
        cls,
        genotypes: Genotypes,
        options: TrainingOptions,
        phenotypes: PhenotypeData | None = None,
        **subclass_fields: Any,
    ) -> Self:
        """Read and validate the inputs. `phenotypes` are parsed traits and covariates, in place of `options.pheno`."""
        if options.families and not _uses_family_folds(options) and not isinstance(options, CvOptions):
            raise InputError(f"--families {options.families} has no effect without --folds family.")
        genotypes = add_pedigree_animals(genotypes, options)
        specs = build_model_specs(options.model, options.settings)
        has_group_term = GROUP_TERM in collect_terms(specs)
        if phenotypes is None:
            phenotypes = read_phenotype_data(options, genotypes.samples, has_group_term=has_group_term)
        else:
            phenotypes = finalize_phenotype_data(phenotypes, options, genotypes.samples, has_group_term=has_group_term)
        if phenotypes.records is not None:
            specs = resolve_record_specs(specs, genotypes, phenotypes, options)
        specs = extend_default_models(specs, genotypes, phenotypes, options)
        generates_folds = isinstance(options.folds, int) or _uses_family_folds(options)
        folds = None if generates_folds else read_folds(options.folds, genotypes.samples)
        families = read_families(options.families, phenotypes.table, genotypes.samples) if options.families else None
        if families is None and has_pedigree(genotypes):
            families = find_full_sib_families(genotypes)
        plan = cls(genotypes, options, specs, phenotypes, folds, families, **subclass_fields)
        for trait in phenotypes.build_traits():
            labels = plan._assign_provisional_folds(trait, options.pcs if isinstance(options.pcs, int) else 0)
            is_unassigned = trait.is_observed & labels.isna()
            if unassigned_count := int((is_unassigned & get_genotyped_mask(genotypes)).sum()):
                logger.warning(f"{trait.name}: {unassigned_count:,} samples have no fold and are left out")
            if untested_count := int(is_unassigned.sum()) - unassigned_count:
                logger.info(f"{trait.name}: {untested_count:,} ungenotyped animals have no fold, and always train")
        for predictor in {spec.predictor for spec in specs if spec.predictor}:
            predictor.check_inputs(select_genotyped(genotypes))
        if plan.knows_other_traits and not has_multitrait_model(specs):
            logger.warning(f"--cv-scheme {CV2} has no effect: it needs several traits and the model multitrait")
        return plan

    @property
    def reported_specs(self) -> list[ModelSpec]:
        return [spec for spec in self.specs if spec.is_reported]

    @property
    def knows_other_traits(self) -> bool:
        """Whether a multi-trait model may read the other traits of test samples."""
        return isinstance(self.options, CvOptions) and self.options.cv_scheme == CV2

    @property
    def fold_count(self) -> int:
        if self.user_folds is not None:
            return len(self.user_folds.categories)
        return self.options.folds if isinstance(self.options.folds, int) else self.options.family_folds

    def count_fits(self, trait: Trait, *, is_tuned: bool, iterative: bool) -> int:
        """Count one predictor's outer fits of `trait` and, if `is_tuned`, its inner fits."""
        if not is_tuned:
            return self.fold_count
        return self._count_nested_fits(NestingScheme(frozenset(), False, None, None), trait, iterative)

    def _count_nested_fits(self, nesting: NestingScheme, trait: Trait, iterative: bool) -> int:
        splits = nesting(list(range(self.fold_count)), int(trait.is_observed.sum()), iterative)
        return len({fit for split in splits for fit in [split.outer, *split.inner.values()]})

    def _assign_provisional_folds(self, trait: Trait, pending_pc_count: int) -> pd.Categorical:
        """Assign folds to all input samples, to reject too small a cohort before any pass.

        Families that are not yet inferred are taken to be singletons, which is the most favorable case.
        """
        sample_indices = np.arange(self.genotypes.n_samples)
        plan = replace(self, families=sample_indices) if self.families is None else self
        return plan._assign_folds(trait, sample_indices, pending_pc_count)

    def resolve_families(self, cohort: FilteredCohort) -> Self:
        """Infer families for --folds family, among the samples in the phenotype table.

        Other samples would take time, and chain families together. Which traits are analyzed makes no difference.
        """
        if self.families is not None or not _uses_family_folds(self.options):
            return self
        is_used = self.phenotypes.table.is_present[cohort.sample_indices]
        families = np.full(self.genotypes.n_samples, -1)
        families[cohort.sample_indices[is_used]] = infer_families(cohort.genotypes.select(is_used), self.options)
        return replace(self, families=families)

    def _get_strata(self, trait: Trait, sample_indices: np.ndarray) -> np.ndarray | None:
        """Return the strata of generated folds. With a multi-trait model they are the same for every trait."""
        if not has_multitrait_model(self.specs):
            return trait.values if trait.is_binary else None
        names = [name for name, is_binary in self.phenotypes.is_binary.items() if is_binary]
        return combine_case_strata(self.phenotypes.values[names].to_numpy(float)[sample_indices]) if names else None

    def _assign_folds(self, trait: Trait, sample_indices: np.ndarray, pending_pc_count: int = 0) -> pd.Categorical:
        """Return the validated fold label of each input sample in `sample_indices`, to which `trait` is aligned.

        Generated folds depend only on the seed, the samples and, for a binary trait, the case status.
        `pending_pc_count` is the number of PCs still to be added to the trait's design.
        """
        options = self.options
        strata = self._get_strata(trait, sample_indices)
        if isinstance(options.folds, int):
            labels = assign_random_folds(options.folds, len(sample_indices), options.seed, strata)
            source_name = f"--folds {options.folds}"
        elif self.user_folds is None:
            assert self.families is not None, "call resolve_families first"
            is_case = None if strata is None else strata >= 1
            labels = assign_family_folds(options.family_folds, self.families[sample_indices], options.seed, is_case)
            source_name = f"--folds {FAMILY_FOLDS}"
        else:
            labels = self.user_folds[sample_indices]
            source_name = options.folds if isinstance(options.folds, str) else "the table given"
        check_folds(trait, labels, source_name, pending_pc_count)
        return labels

    def prepare_cohort(self) -> FilteredCohort:
        """Filter the genotypes and compute the PCs. Ungenotyped animals take no part in that, and are all kept."""
        if not has_pedigree(self.genotypes):
            return self._filter_cohort()
        cohort = self._select_genotyped()._filter_cohort()
        genotypes, phenotypes = restore_ungenotyped(
            self.genotypes, self.phenotypes, cohort.genotypes, cohort.phenotypes
        )
        sample_indices = np.arange(genotypes.n_samples)
        return replace(cohort, genotypes=genotypes, sample_indices=sample_indices, phenotypes=phenotypes)

    def _select_genotyped(self) -> Self:
        """Return a plan of the genotyped samples, for `_filter_cohort` alone."""
        phenotypes = self.phenotypes.select_rows(get_genotyped_mask(self.genotypes))
        return replace(self, genotypes=select_genotyped(self.genotypes), phenotypes=phenotypes)

    def _filter_cohort(self) -> FilteredCohort:
        return prepare_cohort(self.genotypes, self.phenotypes, self.options)

    def create_response_transform(self, design: Design) -> ResponseTransform | None:
        """Return the transform that --trim and --transform apply to a training set's response, if any."""
        trim = self.options.trim
        uses_ranks = self.options.transform == "rank"
        return ResponseTransform(trim, uses_ranks) if trim or uses_ranks else None

    def create_training_cohort(
        self, genotypes: Genotypes, get_pruned_indices: Callable[[], np.ndarray], folds: Folds
    ) -> TrainingCohort:
        return TrainingCohort(
            genotypes, get_pruned_indices, folds, self.options.seed, knows_other_traits=self.knows_other_traits
        )

    def train_models(
        self, cohort: FilteredCohort, *, final: bool = False
    ) -> Iterator[tuple[TrainingCohort, TraitModels]]:
        """Yield each trait's training cohort and trained models. With `final`, the outer fit uses all samples.

        Traits with identical folds share their passes, which omit the samples that none of those traits can use.
        """
        plan = self.resolve_families(cohort)
        traits_by_folds: dict[bytes, tuple[pd.Categorical, list[Trait]]] = {}
        for trait in cohort.phenotypes.build_traits():
            labels = plan._assign_folds(trait, cohort.sample_indices)
            _, traits = traits_by_folds.setdefault(labels.codes.tobytes(), (labels, []))
            traits.append(trait)
        for labels, traits in traits_by_folds.values():
            is_used = np.any([trait.is_observed for trait in traits], axis=0) & labels.notna()
            design = traits[0].design.select_rows(is_used)
            used_labels = labels[is_used].remove_unused_categories()
            traits = [
                assign_record_folds(trait, cohort.genotypes, labels, used_labels.categories, self.options.seed)
                for trait in traits
            ]
            traits = [replace(trait, values=trait.values[is_used], design=design) for trait in traits]
            folds = Folds.from_fold_indices(used_labels.codes.astype(np.int64), used_labels.categories)
            training_cohort = self.create_training_cohort(
                cohort.genotypes.select(is_used), lambda: cohort.structure.pruned_indices, folds
            )
            transform = self.create_response_transform(design)
            for trait_models in train_models(training_cohort, traits, self.specs, transform, final=final):
                yield training_cohort, trait_models
