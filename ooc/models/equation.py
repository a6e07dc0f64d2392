"""One trait's equation, and evaluating its covariate terms for new samples."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import msgspec
import numpy as np
import pandas as pd

from ooc.formats.samples.sample_table import SampleTable, normalize_label
from ooc.models.score_distribution import ScoreDistribution
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

type Covariates = Mapping[str, np.ndarray | pd.Categorical]  # by name, a value for each sample

# Distances beyond a covariate's training range, in widths of that range.
_EXTRAPOLATED_DISTANCE = 1
_IMPLAUSIBLE_DISTANCE = 10  # such as another unit, or an unconventional missing-value code


class CovariateTerms(msgspec.Struct, frozen=True):
    """intercept + slopes x numeric covariates + the effects of categories, on the link scale."""

    intercept: float
    slopes: dict[str, float]
    categories: dict[str, dict[str, float]]  # the effect of each level that training saw in several samples

    def evaluate(self, covariates: Covariates, sample_count: int) -> np.ndarray:
        """Return the (samples,) sum of the terms; NaN where a covariate is missing, or absent from `covariates`."""
        if not covariates.keys() >= {*self.slopes, *self.categories}:
            return np.full(sample_count, np.nan)
        total = np.full(sample_count, self.intercept)
        for name, slope in self.slopes.items():
            total += slope * covariates[name]
        for name in self.categories:
            total += self.get_category_effects(name, covariates[name])
        return total

    def get_category_effects(self, name: str, labels: pd.Categorical) -> np.ndarray:
        """Return the effect of each of `labels` of the covariate `name`; NaN for a missing or unknown label."""
        effects = {normalize_label(level): effect for level, effect in self.categories[name].items()}
        return np.array([*(effects.get(normalize_label(level), np.nan) for level in labels.categories), np.nan])[
            labels.codes
        ]

    def shift_intercept(self, constant: float) -> Self:
        return msgspec.structs.replace(self, intercept=self.intercept + constant)


class Equation(CovariateTerms, frozen=True):
    """link(trait) = the covariate terms + genetic. The fields with defaults are absent from format 1."""

    trait: str
    model: str
    binary: bool  # the link is then the log odds
    samples: int  # that it was trained on
    pc_slopes: tuple[float, ...] | None = None  # None: any PC terms are part of the variants' weights
    distribution: ScoreDistribution | None = None  # None if the score is constant
    ranges: dict[str, tuple[float, float]] = {}  # of each numeric covariate in training, rounded outward
    baseline: CovariateTerms | None = None  # fitted without genotypes
    prevalence: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None  # that the intercepts are adjusted to

    def read_covariates(self, tables: Sequence[SampleTable], sample_count: int) -> Covariates:
        """Read each covariate from the first of `tables` that has it. Warn about samples that cannot be predicted."""
        covariates: dict[str, np.ndarray | pd.Categorical] = {}
        causes = []
        names = [*self.slopes, *self.categories]
        for source_table in tables:
            source_table.load_columns(filter(source_table.find_column, names))
        for name in names:
            table = next((table for table in tables if table.find_column(name)), None)
            if table is None:
                table_names = " or ".join(table.name for table in tables)
                causes.append(f"{name} is not in {table_names}" if tables else f"{name} needs --pheno")
                continue
            if name in self.slopes:
                values = table.read_numeric_covariate(name, self.ranges.get(name))
                is_implausible = self._find_implausible_values(name, values)
                covariates[name] = np.where(is_implausible, np.nan, values)
                if is_implausible.any():
                    causes.append(
                        f"{is_implausible.sum():,} have a {name} far outside the training range of "
                        f"{self._format_range(name)}, such as {values[is_implausible][0]:g}"
                    )
            else:
                values = covariates[name] = table.read_categorical_covariate(name, self.categories[name])
                is_new = np.isnan(self.get_category_effects(name, values)) & ~pd.isna(values)
                if is_new.any():
                    causes.append(
                        f"{is_new.sum():,} have a {name} that training did not see, such as {values[is_new][0]!r}"
                    )
            if missing_count := pd.isna(values).sum():
                causes.append(f"{missing_count:,} lack {name}")
        if unpredicted_count := int(np.isnan(self.evaluate(covariates, sample_count)).sum()):
            add_counts({f"{self.trait}.not_predicted": unpredicted_count})
            logger.warning(
                f"{self.trait}: predicted is NA for {unpredicted_count:,} of {sample_count:,} samples: "
                f"{'; '.join(causes)}"
            )
        return covariates

    def _format_range(self, name: str) -> str:
        minimum, maximum = self.ranges[name]
        return f"{minimum:g} to {maximum:g}"

    def _find_implausible_values(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` of covariate `name` that get no prediction. Warn about lesser extrapolation."""
        minimum, maximum = self.ranges.get(name, (0, 0))
        if minimum >= maximum or not self.slopes[name]:
            return np.zeros(len(values), bool)
        distances = np.maximum(minimum - values, values - maximum) / (maximum - minimum)
        is_implausible = distances > _IMPLAUSIBLE_DISTANCE
        is_extrapolated = (distances > _EXTRAPOLATED_DISTANCE) & ~is_implausible
        if is_extrapolated.any():
            logger.warning(
                f"{self.trait}: {is_extrapolated.sum():,} samples have a {name} well outside the training range of "
                f"{self._format_range(name)}, such as {values[is_extrapolated][0]:g}. Check its unit."
            )
        return is_implausible
