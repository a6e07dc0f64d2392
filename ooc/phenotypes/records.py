"""Records: the rows of a phenotype table, where a sample has several or they have weights or random effects."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ooc.engine.checkpoints.digests import compute_digest
from ooc.phenotypes.design import COVARIATES_TERM, Design

ALWAYS_TRAINS = -1  # as a sample's fold index


@dataclass(frozen=True, eq=False)
class Records:
    """The records of all traits. Each has its covariates, a positive weight, and a level of every random effect."""

    sample_indices: np.ndarray  # (records,)
    values: pd.DataFrame  # a column for each trait
    covariates: pd.DataFrame  # those that vary within a sample; the others belong to the samples' design
    weights: np.ndarray | None  # (records,)
    groups: dict[str, np.ndarray]  # each record's level of each random effect, from 0

    @property
    def has_repeats(self) -> bool:
        """Whether any sample has several records."""
        return bool(np.bincount(self.sample_indices).max(initial=0) > 1)

    @property
    def is_plain(self) -> bool:
        """Whether each sample has at most one record, without a weight or a random effect."""
        return self.weights is None and not self.groups and not self.has_repeats

    def select_samples(self, selected_indices: np.ndarray, sample_count: int) -> Self:
        """Return the records of `selected_indices`, out of `sample_count` samples, renumbered in that order."""
        new_indices = np.full(sample_count, -1)
        new_indices[selected_indices] = np.arange(len(selected_indices))
        return replace(self, sample_indices=new_indices[self.sample_indices]).select_records(
            new_indices[self.sample_indices] >= 0
        )

    def select_records(self, mask: np.ndarray) -> Self:
        return type(self)(
            self.sample_indices[mask],
            self.values[mask].reset_index(drop=True),
            self.covariates[mask].reset_index(drop=True),
            None if self.weights is None else self.weights[mask],
            {name: levels[mask] for name, levels in self.groups.items()},
        )

    def compute_sample_means(self, values: np.ndarray, sample_count: int) -> np.ndarray:
        """Return each sample's weighted mean of `values` (records,), ignoring NaN; NaN for a sample without any."""
        weights = ~np.isnan(values) * (1.0 if self.weights is None else self.weights)
        totals = np.bincount(self.sample_indices, weights, sample_count)
        sums = np.bincount(self.sample_indices, weights * np.nan_to_num(values), sample_count)
        return np.divide(sums, totals, out=np.full(sample_count, np.nan), where=totals > 0)

    def compute_trait_means(self, sample_count: int) -> pd.DataFrame:
        """Return the weighted means (samples, traits) of all traits."""
        return pd.DataFrame(
            {name: self.compute_sample_means(values.to_numpy(), sample_count) for name, values in self.values.items()}
        )


@dataclass(frozen=True, eq=False)
class TraitRecords:
    """One trait's records. Sample indices are those of `Design.row_indices`, which a selection of rows preserves."""

    records: Records  # whose only trait has no missing value
    sample_design: np.ndarray  # the design matrix of all samples, before any selection
    fold_indices: np.ndarray  # (samples,): each one's fold, or ALWAYS_TRAINS
    source_indices: np.ndarray | None = None  # (samples,): each one's index in the source of the genotypes
    seed: int = 1
    # `compute_record_offsets` stores its results here, by held-out folds.
    offset_cache: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_records(cls, records: Records, trait_name: str, design: Design) -> Self:
        """Select the records that have the trait, of the samples that are complete in `design`."""
        values = records.values[[trait_name]]
        is_used = values[trait_name].notna().to_numpy() & design.is_complete[records.sample_indices]
        fold_indices = np.full(len(design.matrix), ALWAYS_TRAINS)
        return cls(replace(records, values=values).select_records(is_used), design.matrix, fold_indices)

    def assign_folds(
        self, fold_indices: np.ndarray, is_used: np.ndarray, source_indices: np.ndarray, seed: int
    ) -> Self:
        """Return the records of the samples in the mask `is_used`, with the fields of a cross-validation."""
        records = self.records.select_records(is_used[self.records.sample_indices])
        return type(self)(records, self.sample_design, fold_indices, source_indices, seed)

    @cached_property
    def identity(self) -> str:
        return compute_digest(self.records, self.sample_design, self.fold_indices, self.source_indices, self.seed)

    @property
    def trait_name(self) -> str:
        return str(self.records.values.columns[0])

    @property
    def values(self) -> np.ndarray:
        return self.records.values.iloc[:, 0].to_numpy()

    @property
    def sample_count(self) -> int:
        return len(self.sample_design)

    @property
    def has_record_effects(self) -> bool:
        """Whether the samples' means need adjusting for covariates that vary within a sample or for random effects."""
        return bool(self.records.groups or self.records.covariates.shape[1])

    @cached_property
    def record_design(self) -> np.ndarray:
        """The standardized columns (records, columns) of the covariates that vary within a sample."""
        covariates = self.records.covariates
        return Design.from_intercept(len(covariates)).add_term(COVARIATES_TERM, covariates).matrix[:, 1:]

    def build_fixed_design(self, sample_columns: np.ndarray) -> np.ndarray:
        """Return X (records, columns): `sample_columns` (samples, any) for each record, then `record_design`."""
        return np.hstack([sample_columns[self.records.sample_indices], self.record_design])

    def get_training_mask(self, held_out_folds: tuple[int, ...]) -> np.ndarray:
        """Return the mask of the records whose samples are outside `held_out_folds`."""
        return ~np.isin(self.fold_indices, held_out_folds)[self.records.sample_indices]
