"""The exceptions for expected failures, whose messages are addressed to users."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 20


class OocError(Exception):
    """A failure that its message explains in full. The command exits with status 1.

    Messages are written with flags. A public function rewrites them as keywords, and keeps the original.
    """

    original_message: str | None = None
    flag_message: str | None = None  # for the command line: the original, without flags that the command lacks


class InputError(OocError):
    """Invalid input. The message names the file, the location and the cause. The command exits with status 2."""


class OptionValueError(InputError):
    """An invalid value of one option. The arguments are the option's key, the value's repr and the reason."""

    def __str__(self) -> str:
        return "{} = {}: {}".format(*self.args)


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `choices` closest to the mistyped `name`, or else lists them."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    close_matches = difflib.get_close_matches(name.lower(), choices_by_lowercase, n=1)
    if close_matches:
        return f"Did you mean {choices_by_lowercase[close_matches[0]]!r}?"
    listed_choices = list(choices_by_lowercase.values())
    if len(listed_choices) > _MAX_LISTED_CHOICES:
        listed_choices = [*listed_choices[:_MAX_LISTED_CHOICES], "..."]
    return f"Choose from: {', '.join(listed_choices)}."
