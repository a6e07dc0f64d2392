"""The GWAS pre-filter: each fit may use only the variants that are most significant in its training rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc.options.declare import IntegerParser, ListParser, declare_option, option_group
from ooc.predictors.marginal import compute_marginal_effects
from ooc.predictors.protocol import Fit, FitBatch, Predictor

SWEEP = "sweep"
ALL = "all"
RANKING_BYTES = 12  # per variant and fit, while ranking; a third of it is kept


def _parse_prefilter_size(value: Any) -> int | str:
    if isinstance(value, str) and value.lower() in (SWEEP, ALL):
        return value.lower()
    try:
        return IntegerParser(1)(value)
    except ValueError:
        raise ValueError(f"expected whole numbers of 1 or more, {ALL} or {SWEEP}") from None


def resolve_prefilter_sizes(top: Sequence[int | str], variant_count: int) -> list[int]:
    """Return the ascending sizes that `top` names, capped at `variant_count`. A sweep is 5, 10, 20, 50, ... and all."""
    sizes = {size if isinstance(size, int) else variant_count for size in top}
    if SWEEP in top:
        sizes |= {digit * 10**power for power in range(len(str(variant_count))) for digit in (5, 10, 20)}
    return sorted({min(size, variant_count) for size in sizes})


@dataclass(frozen=True)
class VariantPrefilter:
    """One size of the pre-filter, for every fit of a batch."""

    variant_count: int
    top_count: int | None = None  # None: no pre-filter was requested
    # For each fit, (variants,) with 0 for the most significant. None if all variants are allowed.
    ranks: Mapping[Fit, np.ndarray] | None = None

    @property
    def setting(self) -> dict[str, float]:
        """The leading entries of each `TuningStep.setting`."""
        return {} if self.top_count is None else {"top": self.top_count}

    def get_allowed_mask(self, fit: Fit) -> np.ndarray:
        """Return the (variants,) mask of the variants that `fit` may use."""
        return np.ones(self.variant_count, bool) if self.ranks is None else self.ranks[fit] < self.top_count

    def get_union_indices(self, fits: Sequence[Fit]) -> np.ndarray:
        """Return the indices of the variants that any of `fits` may use: a pass needs no others."""
        is_used = np.zeros(self.variant_count, bool)
        for fit in fits:
            is_used |= self.get_allowed_mask(fit)
        return np.flatnonzero(is_used)


def _rank_variants(abs_t: np.ndarray) -> np.ndarray:
    """Return each variant's rank by descending `abs_t`, from 0. Ties are broken by file order."""
    ranks = np.empty(len(abs_t), np.int32)
    ranks[np.argsort(-abs_t, kind="stable")] = np.arange(len(abs_t))
    return ranks


@option_group
class PrefilteredPredictor(Predictor):
    """A predictor that can be restricted to the top variants of a GWAS."""

    top: Sequence[int | str] = declare_option(
        (),
        "use each training set's M strongest variants: a number, a list to tune, or sweep",
        ListParser(_parse_prefilter_size, max_length=100),
    )

    def get_prefilter_sizes(self, variant_count: int) -> list[int]:
        return resolve_prefilter_sizes(self.top or [ALL], variant_count)

    def iterate_prefilters(self, batch: FitBatch) -> Iterator[VariantPrefilter]:
        """Yield the pre-filters by ascending size; without `top`, one that allows every variant.

        The caller must have split `batch` to allow for RANKING_BYTES.
        """
        variant_count = batch.genotypes.n_variants
        if not self.top:
            yield VariantPrefilter(variant_count)
            return
        top_counts = self.get_prefilter_sizes(variant_count)
        ranks = None
        if top_counts[0] < variant_count:
            abs_t_by_fit = compute_marginal_effects(batch.genotypes, batch.fits).abs_t.T
            ranks = {fit: _rank_variants(abs_t) for fit, abs_t in zip(batch.fits, abs_t_by_fit, strict=True)}
            del abs_t_by_fit
        for top_count in top_counts:
            yield VariantPrefilter(variant_count, top_count, ranks if top_count < variant_count else None)
