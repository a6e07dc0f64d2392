"""What a model holds for an equation besides weights: their uncertainty, and terms that need the training samples."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from ooc.models.kernel_term import KernelTerm
from ooc.models.sample_effects import SampleEffectsTerm
from ooc.models.training_lookup import TrainingLookup
from ooc.models.variant_scaling import VariantScaling
from ooc.stats.quantization import QuantizedMatrix


class ReliabilityForm(msgspec.Struct, frozen=True, eq=False):
    """A GBLUP's reliability = (sum of `gains` x (V'z)^2 + `tail_gain` x (z'z - |V'z|^2)) / z'z, with V = `basis`."""

    scaling: VariantScaling
    basis: QuantizedMatrix  # (variants, rank), with orthonormal columns
    gains: np.ndarray  # (rank,)
    tail_gain: float
    genetic_variance: float  # on the link scale, of a sample whose mean z^2 is 1
    training_reliabilities: TrainingLookup | None = None  # replace the formula, unless it is exact

    def __post_init__(self) -> None:
        self.scaling.check_row_count("basis", self.basis.codes)
        if self.gains.shape != (self.basis.column_count,):
            raise ValueError("gains must have a value for each column of basis")


class PosteriorDraws(msgspec.Struct, frozen=True, eq=False):
    """The posterior distribution of the weights, on the link scale."""

    scaling: VariantScaling
    inclusion_probabilities: np.ndarray
    deviations: QuantizedMatrix  # (variants, draws): draws minus their mean, per unit of z; may be empty
    genetic_variance: float | None  # of a sample whose mean z^2 is 1
    unmodeled_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]  # of that variance, which `score_sd` adds

    def __post_init__(self) -> None:
        self.scaling.check_row_count("inclusion_probabilities", self.inclusion_probabilities)
        self.scaling.check_row_count("deviations", self.deviations.codes)


class EquationExtension(msgspec.Struct, frozen=True, eq=False, omit_defaults=True):
    """The optional parts of one equation."""

    posterior: PosteriorDraws | None = None
    reliability: ReliabilityForm | None = None  # of low rank, and with nothing per sample
    # Exact, or with a higher rank and the training samples' values. It is kept out of a model file that is not private.
    private_reliability: ReliabilityForm | None = None
    error_ratio: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0  # the stack's error variance over its GBLUP's
    stack_gain: float = 0.0  # the error variance that the stack removes from the member of `posterior`
    kernels: tuple[KernelTerm, ...] = ()
    sample_effects: tuple[SampleEffectsTerm, ...] = ()

    @property
    def private_contents(self) -> list[str]:
        """Noun phrases for the data of training samples that its score needs."""
        contents = ["the training genotypes and their coefficients"] if self.kernels else []
        return [*contents, "sample IDs with their predictions"] if self.sample_effects else contents

    @property
    def is_empty(self) -> bool:
        return not (self.posterior or self.reliability or self.kernels or self.sample_effects)

    @property
    def has_added_score(self) -> bool:
        """Whether the score of a genotyped sample has a term besides the weights."""
        return any(kernel.factor for kernel in self.kernels) or any(term.factor for term in self.sample_effects)

    @property
    def scalings(self) -> list[VariantScaling]:
        """The variants of all its parts."""
        return [part for part in iterate_parts(self) if isinstance(part, VariantScaling)]

    def renumber_variants(self, new_rows: np.ndarray) -> Self:
        """Return a copy in which the model's variant i is the variant `new_rows`[i]."""
        return _map_scalings(
            self, lambda scaling: msgspec.structs.replace(scaling, rows=new_rows[scaling.rows].astype(np.int32))
        )


def iterate_parts(value: Any) -> Iterator[Any]:
    """Yield `value` and everything in its nested structs and tuples."""
    yield value
    fields = msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value
    if isinstance(fields, tuple):
        for field in fields:
            yield from iterate_parts(field)


def _map_scalings(value: Any, function: Callable[[VariantScaling], VariantScaling]) -> Any:
    """Return `value` with `function` applied to each `VariantScaling` in its nested structs and tuples."""
    if isinstance(value, VariantScaling):
        return function(value)
    if isinstance(value, msgspec.Struct):
        return type(value)(*(_map_scalings(field, function) for field in msgspec.structs.astuple(value)))
    return tuple(_map_scalings(item, function) for item in value) if isinstance(value, tuple) else value
