"""Assignment of samples to folds, and of inner fits to outer fits."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.samples.sample_table import read_sample_table
from ooc.options.groups import TableSource
from ooc.phenotypes.design import Trait
from ooc.predictors.protocol import Folds
from ooc.run_record import get_logger

logger = get_logger(__name__)

MIN_FOLD_COUNT = 3
MAX_FOLD_COUNT = 200
_MIN_SAMPLES_FOR_RING = 5000  # applies to iterative predictors
_MAX_FOLDS_FOR_ALL_PAIRS = 10
_MAX_RING_DISTANCE = 4  # inner folds on each side of an outer fold
_NUMBERED_FOLD = re.compile(r"((fold|cv|split|k|f)[\W_]*)?[0-9]+", re.IGNORECASE)
_ROLE_LABEL = re.compile(
    r"(h[oe]ld[\W_]*out|test(ing)?|train(ing)?|val(id(ation)?)?|exclude[d]?|unused|unassigned|skip)([\W_]*set)?|-1",
    re.IGNORECASE,
)


class NestedSplit(NamedTuple):
    """An outer fit and its inner fits, each identified by the folds that it holds out."""

    outer: tuple[int, ...]  # one fold, or none for a model trained on all samples
    inner: dict[int, tuple[int, ...]]  # for each inner fold, the fit that predicts it


def find_invalid_fold_labels(labels: list[str]) -> list[str]:
    """Return the fold `labels` that name a role, such as holdout, or are unnumbered where most are numbered."""
    unnumbered = [label for label in labels if not _NUMBERED_FOLD.fullmatch(label)]
    if 2 * len(unnumbered) < len(labels):
        return unnumbered
    return [label for label in labels if _ROLE_LABEL.fullmatch(label)]


def read_folds(source: TableSource, samples: pd.DataFrame) -> pd.Categorical:
    """Read a fold label for each of `samples` from `source`. A sample without one gets NaN."""
    table = read_sample_table(source, samples, may_repeat=True)
    fold_columns = [column for column in table.columns if column.lower() in ("fold", "folds")] or table.columns
    if len(fold_columns) != 1:
        raise InputError(f"{table.name} needs the columns FID, IID and fold, but has: {', '.join(table.columns[:20])}.")
    labels = table.read_labels(fold_columns[0])
    if invalid_labels := find_invalid_fold_labels(labels.remove_unused_categories().categories.tolist()):
        raise InputError(
            f"{table.name}: {fold_columns[0]} has {', '.join(repr(label[:60]) for label in invalid_labels[:5])} in "
            f"{labels.isin(invalid_labels).sum():,} rows. Every label is a fold that is both tested and trained on. "
            "Give these rows a fold number, or NA to leave them out. For a single hold-out set, use "
            "`ooc cv --test FILE`."
        )
    return labels


def assign_random_folds(
    fold_count: int, sample_count: int, seed: int, strata: np.ndarray | None = None
) -> pd.Categorical:
    """Assign samples at random to `fold_count` folds of equal size, overall and within each value of `strata`."""
    order = np.random.default_rng(seed).permutation(sample_count)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    fold_indices = np.empty(sample_count, int)
    fold_indices[order] = np.arange(sample_count) % fold_count
    return pd.Categorical.from_codes(fold_indices, [str(fold + 1) for fold in range(fold_count)])


def combine_case_strata(statuses: np.ndarray) -> np.ndarray:
    """Return one stratum for each row of `statuses` (samples, binary traits), which hold 0, 1 or NaN.

    Strata sort by the rarest trait first, so that its cases are spread evenly over the folds. A sample that is a case
    of any trait has a stratum of at least 1, and the others have less.
    """
    statuses = np.nan_to_num(statuses, nan=-1)
    is_case = statuses == 1
    order = np.argsort(is_case.sum(axis=0), kind="stable")
    ranks = np.unique(np.hstack([is_case[:, order], statuses[:, order]]), axis=0, return_inverse=True)[1]
    return ranks - ranks[~is_case.any(axis=1)].max(initial=-1)


def find_usable_folds(folds: Folds, trait: Trait) -> list[int]:
    """Return the indices of the `folds` in which any sample has an observed `trait`."""
    return np.unique(folds.fold_indices[trait.is_observed]).tolist()


def check_folds(trait: Trait, labels: pd.Categorical, source_name: str, pending_pc_count: int = 0) -> None:
    """Raise InputError unless the fold `labels` allow nested validation of `trait`.

    `source_name` describes the origin of the folds in the message. `pending_pc_count` is the number of PCs that will be
    added to the trait's design.
    """
    fold_indices = labels.codes[trait.is_observed & (labels.codes >= 0)]
    sizes = np.sort(np.unique(fold_indices, return_counts=True)[1])
    description = f"{trait.name} has {len(fold_indices):,} samples in {len(sizes)} folds ({source_name})"
    if not MIN_FOLD_COUNT <= len(sizes) <= MAX_FOLD_COUNT:
        raise InputError(f"{description}. Nested validation takes from {MIN_FOLD_COUNT} to {MAX_FOLD_COUNT} folds.")
    min_training_size = trait.design.matrix.shape[1] + pending_pc_count + 3
    if len(fold_indices) < 2 * len(labels.categories) or sizes[:-2].sum() < min_training_size:
        raise InputError(
            f"{description}: too few. Nested validation needs two samples per fold on average, and "
            f"{min_training_size} in every inner training set. Use fewer folds, covariates or PCs."
        )
    if trait.is_binary:
        for value, class_name in [(1, "cases"), (0, "controls")]:
            if len(np.unique(labels.codes[(trait.values == value) & (labels.codes >= 0)])) < MIN_FOLD_COUNT:
                raise InputError(
                    f"{description}, and {class_name} in fewer than {MIN_FOLD_COUNT} of them: "
                    "some training sets would have none."
                )


def build_nested_splits(folds: list[int], sample_count: int, *, iterative: bool, final: bool) -> list[NestedSplit]:
    """Return a split for each of `folds` or, if `final`, one split that is tuned on the ordinary folds.

    The fit without folds k and j predicts j for outer fold k, and k for outer fold j. With up to ten folds, all pairs
    are used. With more, and for `iterative` predictors on many samples, the folds form a ring and each is paired with
    its neighbors.
    """
    if final:
        return [NestedSplit((), {fold: (fold,) for fold in folds})]
    max_distance = len(folds) if len(folds) <= _MAX_FOLDS_FOR_ALL_PAIRS else _MAX_RING_DISTANCE
    if iterative and sample_count >= _MIN_SAMPLES_FOR_RING:
        max_distance = min(_MAX_RING_DISTANCE, math.ceil(len(folds) / 10))
    inner: dict[int, dict[int, tuple[int, ...]]] = {fold: {} for fold in folds}
    for (first_index, first), (second_index, second) in itertools.combinations(enumerate(folds), 2):
        if min(second_index - first_index, len(folds) - second_index + first_index) <= max_distance:
            inner[first][second] = inner[second][first] = (first, second)
    return [NestedSplit((fold,), inner[fold]) for fold in folds]
