"""What a job knows about genotypes whose format does not state their ploidy or orientation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd


class ExpectedIds(NamedTuple):
    """IDs from a job's other inputs, such as its phenotype table or model."""

    samples: Collection[str] = ()
    variants: Collection[str] = ()


class VariantScope(Protocol):
    """The part of the genome that a job uses. A reader with an index may omit the other variants."""

    def find_ranges(self, chromosome_names: Sequence[str]) -> list[np.ndarray]:
        """Return the positions used on each chromosome: int64 (k, 2), disjoint, ascending, 1-based and inclusive."""

    def is_sufficient(self, variants: pd.DataFrame) -> bool:
        """Return whether the job's result on `variants`, which were read for this scope, is that on the whole file."""


@dataclass(frozen=True)
class ReadHints:
    """The settings of a reader that are not in the file."""

    ploidy: int | None = None  # --ploidy
    fallback_ploidy: int | None = None  # without --ploidy, for values above 2: that of the model being applied
    get_expected_ids: Callable[[], ExpectedIds] = ExpectedIds  # called only to find a matrix's orientation
    temporary_directory: str | None = None  # for a parsed text matrix; workers must be able to read it
    get_scope: Callable[[], VariantScope | None] = lambda: None  # called once, before files are opened
    scope: VariantScope | None = None  # its result, for readers

    @property
    def cache_tag(self) -> str:
        """The part of a conversion's cache key that these hints determine; empty for the defaults."""
        return f"ploidy {self.ploidy} {self.fallback_ploidy}" if self.ploidy or self.fallback_ploidy else ""


NO_HINTS = ReadHints()
