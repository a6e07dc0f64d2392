"""The variants and scaling of a part of a model, and other samples' genotypes on that scale."""

from collections.abc import Iterator
from operator import methodcaller
from typing import NamedTuple, Self

import msgspec
import numpy as np

from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.stats.quantization import QuantizedMatrix

_MAX_COLUMNS_PER_PASS = 256
_CONSTANT_SIGN = 1e-7  # stands for 0, where the count of the effect allele does not depend on the call


class AlignedGenotypes(NamedTuple):
    """Other samples' Z at the matched variants of a `VariantScaling`."""

    genotypes: Genotypes
    indices: np.ndarray  # for each variant of `genotypes`, its index in the scaling

    def iterate_products(self, matrix: QuantizedMatrix) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the columns of `matrix`, which has a row per variant of the scaling, with Z times them."""
        genotypes = self.genotypes
        if not genotypes.n_variants:
            return
        budget = genotypes.get_memory_budget()
        bytes_per_column = 8 * (budget.thread_count + 2) * genotypes.n_samples + 16 * genotypes.n_variants
        bytes_per_column = max(bytes_per_column, budget.work_bytes // _MAX_COLUMNS_PER_PASS)
        for columns in budget.split_into_batches(matrix.column_count, bytes_per_column, genotypes.get_column_width()):
            yield columns, genotypes.combine(matrix.decode(self.indices, columns))


def read_dense(genotypes: Genotypes, missing: float = 0.0) -> np.ndarray:
    """Return Z' as float32 (variants, samples), with the value `missing` for a missing call."""
    return np.concatenate(genotypes.map_stripes(methodcaller("decode", missing)))


class VariantScaling(msgspec.Struct, frozen=True, eq=False):
    """z = (copies of the effect allele - `center`) * `scale`, at the model's variants `rows`."""

    rows: np.ndarray
    center: np.ndarray
    scale: np.ndarray

    def __post_init__(self) -> None:
        if self.rows.dtype.kind != "i" or not self.rows.shape == self.center.shape == self.scale.shape == (len(self),):
            raise ValueError("rows, center and scale must be vectors of equal length, and rows must be integers")

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes) -> Self:
        """Return the scaling of `genotypes`, for a model with a row for each variant of their source."""
        center = genotypes.center.astype(np.float32)
        return cls(genotypes.variant_indices.astype(np.int32), center, genotypes.scale.astype(np.float32))

    def check_row_count(self, name: str, values: np.ndarray) -> None:
        """Raise ValueError unless the array `values`, called `name`, has a row for each variant."""
        if len(values) != len(self):
            raise ValueError(f"{name} has {len(values)} rows for {len(self)} variants")

    def compute_matched_fraction(self, match: VariantMatch) -> float:
        """Return the fraction of the variants that are matched; 1 if there are none."""
        return float(match.is_matched[self.rows].mean()) if len(self) else 1.0

    def align_genotypes(self, genotypes: Genotypes, match: VariantMatch) -> AlignedGenotypes:
        """Return the view of `genotypes` whose Z is z, given the `match` of the model's variants to `genotypes`.

        Where the effect allele is the REF of a multi-allelic site, the site's other ALT alleles count as REF.
        """
        first_terms = slice(int(match.is_matched.sum()))
        signs = np.zeros(len(match.status))
        signs[match.term_query_indices[first_terms]] = match.term_signs[first_terms]
        indices = np.flatnonzero(match.is_matched[self.rows])
        variant_indices, first_occurrences = np.unique(match.variant_indices[self.rows[indices]], return_index=True)
        indices = indices[first_occurrences]
        rows = self.rows[indices]
        signs = np.where(signs[rows] == 0, _CONSTANT_SIGN, signs[rows])  # copies = offset + sign x ALT
        center = (self.center[indices] - match.offset[rows]) / signs
        view = genotypes.select(variants=variant_indices).with_scaling(center, signs * self.scale[indices])
        return AlignedGenotypes(view, indices)
