"""Project samples onto PCs that were computed in other samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats.text.table_reader import TextTable, open_table
from ooc.genotypes.variants.matching import match_variants
from ooc.genotypes.view import Genotypes
from ooc.models.scoring import MatchedWeights, sum_scores
from ooc.run_record import get_logger

logger = get_logger(__name__)

LOADINGS_SUFFIX = ".loadings.tsv"
SHRINKAGE_SUFFIX = ".shrinkage.tsv"
_VARIANT_COLUMNS = ["chrom", "pos", "id", "ref", "alt", "alt_freq"]
_MIN_MATCHED_FRACTION = 0.25


class LinearPcs(NamedTuple):
    """The PCs of a new sample are offset + (copies of ALT - the cohort's center) @ per_alt."""

    variant_indices: np.ndarray  # of the cohort
    per_alt: np.ndarray  # (variants, PCs)
    offset: np.ndarray


def _open_pca_table(path: str, columns: list[str]) -> TextTable:
    """Load the table at `path`, whose header must contain `columns`."""
    table = open_table(path, lambda cells: int(set(columns) <= set(cells)))
    if table.dialect.header is None:
        raise InputError(f"{path} lacks the columns {' '.join(columns)}. Give a file that `ooc pca` wrote.")
    table.load_columns(range(len(table.columns)))
    return table


@dataclass(frozen=True, eq=False)
class PcLoadings:
    """A PC is the sum over variants of loading x (copies of ALT - 2p) / sqrt(2p(1 - p)), with p = alt_freq."""

    name: str
    loadings: pd.DataFrame  # chrom, pos, id, ref, alt, alt_freq, PC1, ...
    shrinkage: np.ndarray

    @classmethod
    def from_file(cls, path: str, pc_count: int) -> Self:
        """Read the first `pc_count` PCs from the loadings file at `path`, and the shrinkage file next to it."""
        table = _open_pca_table(path, [*_VARIANT_COLUMNS, "PC1"])
        pc_names = [f"PC{index + 1}" for index in range(pc_count)]
        if pc_names[-1] not in table.columns:
            available_count = sum(name in table.columns for name in pc_names)
            raise InputError(
                f"{pc_count} PCs were asked for, but {path} has {available_count}. Pass --pcs {available_count}."
            )
        loadings = pd.DataFrame({name: table.read_text(name).to_pandas() for name in _VARIANT_COLUMNS})
        loadings = loadings.assign(**{name: table.read_numbers(name) for name in ["pos", "alt_freq", *pc_names]})
        is_invalid = loadings.isna().any(axis=1) | ~loadings["alt_freq"].between(0, 1, "neither")
        if is_invalid.any():
            location = table.format_location(is_invalid.argmax())
            raise InputError(f"{path}, {location}: a number is missing, or alt_freq is no frequency.")
        shrinkage_path = path.rpartition(LOADINGS_SUFFIX)[0] + SHRINKAGE_SUFFIX
        if not Path(shrinkage_path).is_file():
            logger.warning(
                f"{shrinkage_path} is absent, so projected PCs are not corrected for their shrinkage toward 0"
            )
            return cls(path, loadings, np.ones(pc_count))
        factors = _open_pca_table(shrinkage_path, ["PC", "shrinkage"]).read_numbers("shrinkage")[:pc_count]
        if len(factors) < pc_count or not (factors > 0).all():
            raise InputError(f"{shrinkage_path} needs a shrinkage above 0 for each of {pc_count} PCs. Rerun `ooc pca`.")
        return cls(path, loadings, factors)

    @property
    def eigenvalues(self) -> np.ndarray:
        """The eigenvalues, which follow from the norms of the loadings because each PC has norm 1."""
        return 1 / (len(self.loadings) * (self.loadings.drop(columns=_VARIANT_COLUMNS).to_numpy() ** 2).sum(axis=0))

    def match_genotypes(self, genotypes: Genotypes) -> PcProjection:
        """Match the variants to `genotypes`. Each PC is rescaled for its unmatched variants and for its shrinkage."""
        query_variants = self.loadings[_VARIANT_COLUMNS].rename(columns={"alt": "effect", "ref": "other"})
        match = match_variants(query_variants, genotypes.variants, name=self.name, min_matched=0)
        loadings = self.loadings.drop(columns=_VARIANT_COLUMNS).to_numpy()
        frequency = query_variants["alt_freq"].to_numpy()
        matched_fractions = match.is_matched @ loadings**2 / (loadings**2).sum(axis=0)
        if not matched_fractions.min() >= _MIN_MATCHED_FRACTION:
            raise InputError(
                f"{self.name}: only {matched_fractions.min():.1%} of a PC's loadings match {genotypes.source.name}, "
                f"under the limit of {_MIN_MATCHED_FRACTION:.0%}.{match.describe_unmatched()} Check that both are on "
                "one build, or give --panel the panel's genotypes, to find its PCs on the variants in common."
            )
        factors = ", ".join(f"{factor:.3f}" for factor in self.shrinkage)
        logger.info(f"Projecting on the PCs of {self.name}, each divided by its shrinkage: {factors}")
        weights = loadings / np.sqrt(2 * frequency * (1 - frequency))[:, None] / (matched_fractions * self.shrinkage)
        return PcProjection(genotypes, MatchedWeights(match, weights, frequency), matched_fractions)


@dataclass(frozen=True, eq=False)
class PcProjection:
    """`PcLoadings` matched to the variants of `genotypes`."""

    genotypes: Genotypes
    matched_weights: MatchedWeights
    matched_fractions: np.ndarray  # of each PC's squared loadings that matched

    def compute_pcs(self) -> np.ndarray:
        """Return (samples, PCs). A missing call counts the panel's mean, so no sample affects another."""
        return sum_scores(self.genotypes, [self.matched_weights]) - self.matched_weights.mean_scores

    def to_linear_pcs(self) -> LinearPcs:
        """Return the projection as a linear function of the cohort's centred genotypes."""
        cohort_weights = self.matched_weights.match.compute_cohort_weights(
            self.matched_weights.weights, self.matched_weights.frequency
        )
        offset = (
            cohort_weights.constant
            - self.matched_weights.mean_scores
            + self.genotypes.center[cohort_weights.variant_indices] @ cohort_weights.per_alt
        )
        return LinearPcs(cohort_weights.variant_indices, cohort_weights.per_alt, offset)
