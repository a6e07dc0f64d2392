"""Plans in which some samples only train: `cv --test`, and the cohorts of a study."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_sample_list
from ooc.formats.writers.tsv import prepend_sample_ids
from ooc.genotypes.pedigree_samples import get_genotyped_mask
from ooc.genotypes.view import Genotypes
from ooc.options.commands import CvOptions
from ooc.options.groups import TableSource
from ooc.phenotypes.design import PCS_TERM, Trait
from ooc.pipeline.cohort_preparation import FilteredCohort, prepare_cohort
from ooc.pipeline.pedigree_cohort import add_pedigree_animals
from ooc.pipeline.training_plan import TrainingPlan
from ooc.predictors.protocol import Folds
from ooc.run_record import add_counts, get_logger
from ooc.validation.splits.nesting import NestingScheme
from ooc.validation.training.nested import TrainingCohort, TraitModels

logger = get_logger(__name__)

# The two sides of a split. An undivided side is one fold with this label; training folds are train:1, train:2, ...
TRAIN = "train"
TEST = "test"
COHORT = "cohort"  # as a column: the name of each sample's cohort
_MIN_TEST_SAMPLES = 4  # for an interval of r


def read_test_mask(source: TableSource, samples: pd.DataFrame) -> np.ndarray:
    """Return the mask of the `samples` that --test lists. Raise InputError if it lists none or all of them."""
    mask = read_sample_list(source, samples)
    if mask.all() or not mask.any():
        raise InputError(
            f"--test lists {mask.sum():,} of the {len(mask):,} samples. It must list some, and leave others to train."
        )
    return mask


@dataclass(frozen=True, kw_only=True)
class HoldOutPlan(TrainingPlan):
    """A plan that evaluates only the samples in `test_mask`. The others only train."""

    test_mask: np.ndarray  # over the input samples
    excludes_test_samples: bool = True  # from training; otherwise they are cross-validated
    tuning_side: str = TRAIN  # the side whose samples choose the settings, if `excludes_test_samples`

    @classmethod
    def from_test_list(cls, genotypes: Genotypes, options: CvOptions) -> HoldOutPlan:
        """Plan one hold-out test on the samples that `options.test` lists."""
        assert options.test is not None
        genotypes = add_pedigree_animals(genotypes, options)
        return cls.from_options(genotypes, options, test_mask=read_test_mask(options.test, genotypes.samples))

    @property
    def _has_test_folds(self) -> bool:
        """Whether the tested samples are divided into folds, which is needed only if something is fitted on them."""
        return not self.excludes_test_samples or self.tuning_side == TEST

    def _assign_folds(self, trait: Trait, sample_indices: np.ndarray, pending_pc_count: int = 0) -> pd.Categorical:
        """Assign folds separately to the test and training sides, test folds first."""
        is_test = self.test_mask[sample_indices]
        if is_test.all():
            return super()._assign_folds(trait, sample_indices, pending_pc_count)
        if (test_count := int((trait.is_observed & is_test).sum())) < _MIN_TEST_SAMPLES:
            raise InputError(
                f"{trait.name} is known, with all covariates, for {test_count} test samples. "
                f"Measuring accuracy needs at least {_MIN_TEST_SAMPLES}; `ooc fit` and `ooc predict` need none."
            )
        codes = np.full(len(sample_indices), -1)
        labels: list[str] = []
        sides = [
            (TEST, is_test, self._has_test_folds),
            (TRAIN, ~is_test, self.excludes_test_samples and self.tuning_side == TRAIN),
        ]
        for side, mask, is_split in sides:
            side_folds = pd.Categorical([side] * mask.sum())
            if is_split:
                side_trait = replace(trait, values=trait.values[mask], design=trait.design.select_rows(mask))
                side_folds = super()._assign_folds(
                    side_trait, sample_indices[mask], pending_pc_count if side == TRAIN else 0
                )
                if side == TRAIN:
                    side_folds = side_folds.rename_categories(lambda label: f"{TRAIN}:{label}")
            codes[mask] = np.where(side_folds.codes < 0, -1, side_folds.codes.astype(int) + len(labels))
            labels += list(side_folds.categories)
        return pd.Categorical.from_codes(codes, labels)

    def _select_genotyped(self) -> Self:
        return replace(super()._select_genotyped(), test_mask=self.test_mask[get_genotyped_mask(self.genotypes)])

    def _filter_cohort(self) -> FilteredCohort:
        """Filter, prune and find PCs in the training samples, as `fit` does, and keep every test sample."""
        if self.test_mask.all() or not self.test_mask.any():
            return super()._filter_cohort()
        training_indices = np.flatnonzero(~self.test_mask)
        training_cohort = prepare_cohort(
            self.genotypes.select(training_indices), self.phenotypes.select_rows(training_indices), self.options
        )
        cohort = self.add_test_samples(
            training_cohort,
            np.union1d(training_indices[training_cohort.sample_indices], np.flatnonzero(self.test_mask)),
        )
        logger.info(f"{len(training_cohort.sample_indices):,} samples train, and {self.test_mask.sum():,} are tested")
        add_counts({"samples_after_qc": len(cohort.sample_indices)})
        return cohort

    def add_test_samples(self, training_cohort: FilteredCohort, sample_indices: np.ndarray) -> FilteredCohort:
        """Extend `training_cohort` to the sorted input `sample_indices`, projecting the new samples on its PCs."""
        genotypes = replace(training_cohort.genotypes, sample_indices=self.genotypes.sample_indices[sample_indices])
        phenotypes = self.phenotypes.select_rows(sample_indices)
        structure = training_cohort.structure
        if structure.pc_count:
            is_test = self.test_mask[sample_indices]
            scores = np.empty((len(sample_indices), structure.pc_count))
            scores[~is_test] = structure.scores
            scores[is_test] = structure.pc_loadings.match_genotypes(genotypes.select(is_test)).compute_pcs()
            phenotypes = phenotypes.add_term(PCS_TERM, pd.DataFrame(scores, columns=structure.pc_names))
        return replace(training_cohort, genotypes=genotypes, sample_indices=sample_indices, phenotypes=phenotypes)

    def get_untested_folds(self, folds: Folds) -> frozenset[int]:
        """Return the indices of the folds that only train."""
        labels = () if self.test_mask.all() else folds.labels
        return frozenset(index for index, label in enumerate(labels) if label.partition(":")[0] == TRAIN)

    def count_fits(self, trait: Trait, *, is_tuned: bool, iterative: bool) -> int:
        if not self.excludes_test_samples:
            return super().count_fits(trait, is_tuned=is_tuned, iterative=iterative)
        return 1 + self.fold_count if is_tuned and self.tuning_side == TRAIN else 1

    def create_nesting(self, folds: Folds) -> NestingScheme:
        return NestingScheme(self.get_untested_folds(folds), self.tuning_side == TRAIN, None, None)

    def create_training_cohort(
        self, genotypes: Genotypes, get_pruned_indices: Callable[[], np.ndarray], folds: Folds
    ) -> TrainingCohort:
        test_folds = frozenset(range(len(folds.labels))) - self.get_untested_folds(folds)
        withheld_folds = tuple(sorted(test_folds)) if self.excludes_test_samples and self._has_test_folds else ()
        return replace(
            super().create_training_cohort(genotypes, get_pruned_indices, folds),
            nesting=self.create_nesting(folds),
            withheld_folds=withheld_folds,
        )

    def train_models(
        self, cohort: FilteredCohort, *, final: bool = False
    ) -> Iterator[tuple[TrainingCohort, TraitModels]]:
        """Train as `TrainingPlan` does, and restrict each result to the tested samples."""
        for training_cohort, trait_models in super().train_models(cohort, final=final):
            test_folds = set(range(len(training_cohort.folds.labels))) - self.get_untested_folds(training_cohort.folds)
            yield training_cohort, replace(trait_models, baselines=trait_models.baselines.select_folds(test_folds))

    def list_untested_samples(self, cohort: FilteredCohort) -> pd.DataFrame | None:
        """Return FID, IID and trait of the samples that only train, or None if there are none."""
        if self.test_mask.all():
            return None
        tables = []
        for trait in cohort.phenotypes.build_traits():
            is_untested = trait.is_observed & ~self.test_mask[cohort.sample_indices]
            tables.append(
                prepend_sample_ids(
                    cohort.genotypes.samples[is_untested], pd.DataFrame({"trait": [trait.name] * is_untested.sum()})
                )
            )
        return pd.concat(tables, ignore_index=True)
