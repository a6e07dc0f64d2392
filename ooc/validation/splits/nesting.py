"""Non-default nested splits: fewer inner folds, tuning once, and samples that train but are never tested."""

from dataclasses import dataclass

import numpy as np

from ooc.validation.splits.folds import NestedSplit, build_nested_splits


def _build_grouped_split(fold: int, inner_folds: list[int], group_count: int) -> NestedSplit:
    """Return the split for the test fold `fold`, with `inner_folds` merged into `group_count` near-equal groups."""
    groups = [group.tolist() for group in np.array_split(inner_folds, min(group_count, len(inner_folds)))]
    return NestedSplit((fold,), {inner: tuple(sorted([fold, *group])) for group in groups for inner in group})


@dataclass(frozen=True)
class NestingScheme:
    """Builds the nested splits of a hold-out test or a study."""

    untested_folds: frozenset[int]  # folds that only train, or train and validate
    validate_untested: bool  # whether the inner folds are `untested_folds` rather than the other test folds
    inner_fold_count: int | None
    # If set, it selects one outer fold whose inner fits tune all outer folds. This leaks test phenotypes.
    tune_once_seed: int | None

    def __call__(self, folds: list[int], sample_count: int, iterative: bool) -> list[NestedSplit]:
        """Return a split for each of `folds` that is tested. The arguments are those of `build_nested_splits`."""
        test_folds = [fold for fold in folds if fold not in self.untested_folds]
        if self.validate_untested:
            inner_folds = [fold for fold in folds if fold in self.untested_folds]
            return [_build_grouped_split(fold, inner_folds, len(inner_folds)) for fold in test_folds]
        if self.inner_fold_count:
            splits = [
                _build_grouped_split(fold, [other for other in test_folds if other != fold], self.inner_fold_count)
                for fold in test_folds
            ]
        else:
            splits = build_nested_splits(test_folds, sample_count, iterative=iterative, final=False)
        if self.tune_once_seed is None:
            return splits
        inner = splits[np.random.default_rng(self.tune_once_seed).integers(len(splits))].inner
        return [
            NestedSplit((fold,), {other: fit for other, fit in inner.items() if other != fold}) for fold in test_folds
        ]
