"""Options for the evaluation of accuracy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ooc.errors import InputError, format_suggestion
from ooc.options.declare import (
    ChoiceParser,
    NumberParser,
    PathKind,
    declare_option,
    option_group,
    parse_table,
    split_comma_separated,
)
from ooc.options.groups import TableSource

CV1 = "cv1"
CV2 = "cv2"

type PrevalenceValues = float | Sequence[float] | Mapping[str, float] | str
_parse_fraction = NumberParser(0, 1, inclusive=False)


def _parse_prevalences(value: Any) -> tuple[float, ...] | dict[str, float]:
    """Return prevalences in trait order, or by trait name for a mapping or a string of TRAIT=K items."""
    if isinstance(value, str):
        value = split_comma_separated(value)
        if value and all("=" in item for item in value):
            pairs = [[side.strip() for side in item.rsplit("=", 1)] for item in value]
            value = dict(pairs)
            if len(value) < len(pairs):
                raise ValueError("a trait is named twice")
    if isinstance(value, Mapping):
        return {str(trait): _parse_fraction(prevalence) for trait, prevalence in value.items()}
    return tuple(map(_parse_fraction, value if isinstance(value, Iterable) else [value]))


@option_group
class HoldoutOptions:
    """Models and validation"""

    test: TableSource | None = declare_option(
        None,
        "use these samples as a single test set, and train on the rest",
        parse_table,
        metavar="FILE",
        path=PathKind.FILE,
    )
    cv_scheme: str = declare_option(
        CV1,
        f"what multitrait knows of a test sample: {CV1}, no phenotype; {CV2}, its other traits",
        ChoiceParser(CV1, CV2),
        metavar="NAME",
    )


@option_group
class PrevalenceOptions:
    """Binary traits"""

    prevalence: PrevalenceValues | None = declare_option(
        None,
        "fraction of cases in the population, for the liability scale: one number, one for each binary trait, "
        "or TRAIT=K,... (default: the fraction in the sample)",
        _parse_prevalences,
        metavar="K",
        repeatable=True,
    )

    def resolve_prevalences(self, is_binary_by_trait: Mapping[str, bool]) -> dict[str, float | None]:
        """Return the prevalence of each binary trait, or None where --prevalence gives none.

        `is_binary_by_trait` has every trait, in order.
        """
        binary_traits = [trait for trait, is_binary in is_binary_by_trait.items() if is_binary]
        prevalences = _parse_prevalences(() if self.prevalence is None else self.prevalence)
        if not prevalences:
            return dict.fromkeys(binary_traits)
        if not binary_traits:
            raise InputError("--prevalence is for binary traits, and none of the traits is binary. Leave it out.")
        if isinstance(prevalences, dict):
            unknown_traits = [trait for trait in prevalences if trait not in binary_traits]
            if unknown_traits:
                suggestion = format_suggestion(unknown_traits[0], binary_traits)
                raise InputError(f"--prevalence names {unknown_traits[0]!r}, which is not a binary trait. {suggestion}")
            return {trait: prevalences.get(trait) for trait in binary_traits}
        if len(prevalences) == 1:
            return dict.fromkeys(binary_traits, prevalences[0])
        if len(prevalences) != len(binary_traits):
            raise InputError(
                f"--prevalence has {len(prevalences)} numbers, but the binary traits are: {', '.join(binary_traits)}. "
                "Give one number, one for each of those, or TRAIT=K."
            )
        return dict(zip(binary_traits, prevalences, strict=True))
