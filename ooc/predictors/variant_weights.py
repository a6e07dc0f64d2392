"""The weights per variant of a fitted score."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ooc.predictors.score_components import ScoreComponent


class ScaledComponent(NamedTuple):
    """A predictor's component, and the factor by which rescaling and stacking multiplied that predictor's score."""

    component: ScoreComponent
    factor: float


@dataclass(frozen=True, eq=False)
class VariantWeights:
    """Represents the score Z @ `standardized` + X @ `per_alt_copy`, where X holds uncentred copies of ALT."""

    standardized: np.ndarray  # (variants of the batch,), per unit of Z
    # (variants of the source,). Only an external score has these: it also uses variants that the filters removed.
    per_alt_copy: np.ndarray | None = None
    components: tuple[ScaledComponent, ...] = ()  # kept at a factor of 0 too: they still describe the trait

    def attach_components(self, *components: ScoreComponent) -> Self:
        """Return a copy that also carries `components`, which are on the scale of these weights."""
        added = tuple(ScaledComponent(component, 1.0) for component in components)
        return type(self)(self.standardized, self.per_alt_copy, self.components + added)

    def __add__(self, other: Self) -> Self:
        terms = [term for term in (self.per_alt_copy, other.per_alt_copy) if term is not None]
        per_alt_copy = np.sum(terms, axis=0) if terms else None
        return type(self)(self.standardized + other.standardized, per_alt_copy, self.components + other.components)

    def __mul__(self, factor: float) -> Self:
        per_alt_copy = None if self.per_alt_copy is None else self.per_alt_copy * factor
        components = tuple(scaled._replace(factor=scaled.factor * factor) for scaled in self.components)
        return type(self)(self.standardized * factor, per_alt_copy, components)
