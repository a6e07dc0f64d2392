"""The interface between validation and a predictor.

A predictor turns a batch of fits into steps. A step is one setting (a threshold, a penalty) with every active
fit's score at that setting. Nesting, tuning, scaling, ancestry terms and stacking belong to `ooc.validation`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.phenotypes.design import Trait
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.record_effects import compute_record_offsets
from ooc.predictors.variant_weights import VariantWeights

if TYPE_CHECKING:
    from ooc.predictors.sumstats.alignment import AlignedGwas


class FitScore(NamedTuple):
    """The parts of a fit's score Z w that validation needs."""

    held_out: np.ndarray  # the score of the rows `fit.test_indices`
    moments: np.ndarray  # design' score over the rows `fit.candidate_mask`, to residualise it on any covariates
    variant_count: int  # with a weight other than 0

    def add_score(self, other: FitScore) -> FitScore:
        """Return the sum of this score and `other`, which uses different variants."""
        return FitScore(
            self.held_out + other.held_out, self.moments + other.moments, self.variant_count + other.variant_count
        )


@dataclass(frozen=True, eq=False)
class Folds:
    """The assignment of samples to cross-validation folds."""

    fold_indices: np.ndarray  # of each sample, from 0
    labels: tuple[str, ...]
    sample_indices: tuple[np.ndarray, ...]  # of each fold

    @classmethod
    def from_fold_indices(cls, fold_indices: np.ndarray, labels: Sequence[str]) -> Self:
        sample_indices = tuple(np.flatnonzero(fold_indices == fold) for fold in range(len(labels)))
        return cls(fold_indices, tuple(labels), sample_indices)

    @property
    def max_size(self) -> int:
        return max(map(len, self.sample_indices))


@dataclass(frozen=True, eq=False)
class Fit:
    """A set of training rows and its response. Each property access allocates a new array, so do not retain them."""

    trait: Trait
    covariate_indices: tuple[int, ...]  # of the trait's design: the covariates of this fit, starting with the intercept
    held_out_folds: tuple[int, ...]  # empty for a model trained on all samples
    folds: Folds
    # Trims or transforms the response, given it and the covariates on the training rows. NaN drops a row.
    transform_response: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    withheld_folds: tuple[int, ...] = ()  # the `held_out_folds` that make up another cohort, on which no fit trains

    @property
    def is_inner(self) -> bool:
        """Whether it holds out a validation fold besides a test fold, so that it only tunes or weights other fits."""
        return len(self.held_out_folds) - len(self.withheld_folds) > 1

    @property
    def candidate_mask(self) -> np.ndarray:
        """Mask of the rows that have the trait and are not held out."""
        mask = self.trait.is_observed
        for fold in self.held_out_folds:
            mask[self.folds.sample_indices[fold]] = False
        return mask

    @property
    def response(self) -> np.ndarray:
        """(samples,), NaN outside the training rows. A predictor reads no other phenotypes."""
        candidate_mask = self.candidate_mask
        response = np.where(candidate_mask, self.trait.values, np.nan)
        if self.trait.has_record_effects:
            response -= compute_record_offsets(self.trait, self.held_out_folds)
        if self.transform_response:
            design = self.trait.design
            response[candidate_mask] = self.transform_response(
                response[candidate_mask], design.matrix[np.ix_(candidate_mask, np.array(design.get_column_indices()))]
            )
        return response

    @property
    def train_mask(self) -> np.ndarray:
        """Mask of the training rows."""
        return ~np.isnan(self.response) if self.transform_response else self.candidate_mask

    @property
    def test_indices(self) -> np.ndarray:
        """The indices of the held-out rows, concatenated in the order of `held_out_folds`."""
        return np.concatenate([np.empty(0, int), *(self.folds.sample_indices[fold] for fold in self.held_out_folds)])

    @property
    def covariates(self) -> np.ndarray:
        """(samples, columns), centred and scaled. They may be collinear."""
        return self.trait.design.matrix[:, self.covariate_indices]

    def derive_seed(self, seed: int) -> int:
        """Return a seed for this fit's Markov chains, from the job's `seed` and the held-out folds."""
        return int(np.random.SeedSequence([seed, len(self.held_out_folds), *self.held_out_folds]).generate_state(1)[0])

    def summarize_score(self, values: np.ndarray, variant_count: int) -> FitScore:
        """Build a `FitScore` from `values` = Z w (samples,), where w has `variant_count` non-zero weights."""
        moments = np.dot(values * self.candidate_mask, self.trait.design.matrix)  # `@` would hold the GIL
        return FitScore(values[self.test_indices], moments, variant_count)


class TuningStep(NamedTuple):
    """One setting of a predictor, with the scores of the fits at that setting.

    A fit's result must not depend on which other fits are in the batch, nor on how long they run. A grid is therefore
    relative to the fit's training rows, and each fit has a separate convergence test.
    """

    setting: Mapping[str, float | str]
    scores: Mapping[Fit, FitScore]  # for a trait and its covariates: all the active fits, or none
    get_weights: Callable[[Fit], VariantWeights] | None  # valid until the next step is taken
    # Steps on one path go from simple to complex, and validation may stop the path early. None: never stopped.
    path: Hashable = None
    # The external score or GWAS that the step comes from. A stack gets the best step of each source as a member.
    source: str | None = None


class VariantRestriction(NamedTuple):
    """The rule that selected a batch's variants, for a predictor that also reads variants outside the batch."""

    pruned_only: bool = False
    # Given any genotypes with the batch's samples, returns the mask of the variants to leave out.
    find_excluded: Callable[[Genotypes], np.ndarray] | None = None


@dataclass(frozen=True)
class FitBatch:
    """The input of a predictor: fits that share passes over the same genotypes."""

    genotypes: Genotypes  # standardised, with every variant that passed the filters
    get_pruned_indices: Callable[[], np.ndarray]  # of the LD-pruned variants, computed lazily
    fits: Sequence[Fit]  # all with the same folds; those of one trait and covariates are adjacent
    seed: int
    is_path_active: Callable[[Fit, Hashable], bool] = lambda fit, path: True
    restriction: VariantRestriction | None = None
    knows_other_traits: bool = False  # cv2: a multi-trait fit may read the other traits of its held-out rows
    withheld_sources: frozenset[str] = frozenset()  # names of the GWAS that included the cohort, which are not fitted

    @property
    def folds(self) -> Folds:
        return self.fits[0].folds

    def get_active_fits(self, path: Hashable) -> list[Fit]:
        """Return the fits that still need steps on `path`. The result can change after each step."""
        return [fit for fit in self.fits if self.is_path_active(fit, path)]

    def split_by_memory(self, bytes_per_fit: float, divisible_bytes_per_fit: float = 0) -> Iterator[Self]:
        """Split into batches that fit the memory budget, keeping together the fits of one trait and its covariates.

        `divisible_bytes_per_fit` limits how many traits share a batch, but never causes a refusal: the caller
        allocates it for fewer fits at a time where one trait exceeds the budget.
        """
        groups = [
            list(fits) for _, fits in itertools.groupby(self.fits, lambda fit: (fit.trait, fit.covariate_indices))
        ]
        memory_budget = self.genotypes.get_memory_budget()
        fit_count = max(map(len, groups))
        required_bytes = bytes_per_fit * fit_count
        preferred_bytes = min(required_bytes + divisible_bytes_per_fit * fit_count, memory_budget.work_bytes)
        for group_slice in memory_budget.split_into_batches(len(groups), max(required_bytes, preferred_bytes)):
            yield replace(self, fits=[fit for fits in groups[group_slice] for fit in fits])


class Predictor(ABC):
    """A prediction method. Subclasses are option groups: their fields are what `--set NAME.KEY=VALUE` sets."""

    description: ClassVar[str] = "A custom predictor"  # a noun phrase for the report's table of models
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=1, product_count=0, step_count=1)
    # Costly per fit, so that a large cohort gives each outer fold two inner folds rather than nine.
    is_iterative: ClassVar[bool] = False
    # Its weights were estimated on other data: they may have the wrong sign, and folds share only their scale.
    is_external: ClassVar[bool] = False
    # All its steps come from the GWAS of `collect_gwas`, so nothing is left of it if those included the cohort.
    has_only_gwas: ClassVar[bool] = False
    # It fits an external GWAS together with the training rows, so a stack may use it in place of that GWAS's score.
    refits_gwas: ClassVar[bool] = False
    # Its steps have `get_weights`, so that `fit` can save it.
    is_portable: ClassVar[bool] = True
    # Its saved model holds data of training samples (`KernelFit`, `SampleEffects`), so `fit` needs it to be named.
    is_private: ClassVar[bool] = False
    # Samples that lack a trait do not affect that trait's fits, so traits with different samples may share a batch.
    can_pool_samples: ClassVar[bool] = False
    # It trains on and predicts the ungenotyped animals of a pedigree. Other predictors never see them.
    uses_ungenotyped: ClassVar[bool] = False
    # It fits the traits jointly, so they share their folds and are all in one batch.
    is_multitrait: ClassVar[bool] = False
    # A stack is anchored at its member with the highest priority. With 0 it is never the anchor.
    stack_priority: ClassVar[float] = 0
    # It adapts to the genetic architecture, so a stack keeps it as the anchor without comparing the others.
    is_adaptive: ClassVar[bool] = False

    @property
    def is_calibrated(self) -> bool:
        """Whether there is one setting, whose score is on the trait's scale. Then no inner fits are needed."""
        return False

    def unwrap(self) -> Predictor:
        """Return the innermost predictor, if this one wraps another as `inner`, and otherwise itself."""
        inner = getattr(self, "inner", None)
        return inner.unwrap() if isinstance(inner, Predictor) else self

    def check_inputs(self, genotypes: Genotypes) -> None:  # noqa: B027
        """Refuse bad settings or files before any long work. `genotypes` are not yet filtered."""

    def check_saving(self, cohort: Genotypes) -> None:  # noqa: B027
        """Refuse, before any long work, inputs that cannot become weights on the unfiltered `cohort`."""

    def collect_gwas(self, cohort: Genotypes) -> list[tuple[str, AlignedGwas]]:
        """Return the step `source` of each external GWAS in use, and that GWAS on the variants of `cohort.source`."""
        return []

    def get_prefilter_sizes(self, variant_count: int) -> list[int]:
        """Return the ascending numbers of variants, out of `variant_count`, on which `cost` is incurred."""
        return [variant_count]

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        """Return the memory without which `iterate_steps` would refuse fits of this `size`."""
        return MinimumMemory()

    @abstractmethod
    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        """Yield a step for each setting, with the scores of the fits in `batch`.

        For a binary trait the score may be on any scale: validation calibrates it.
        """
