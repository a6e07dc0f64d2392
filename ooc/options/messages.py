"""Adapt messages, which are written with flags, to a command and to Python callers."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ooc.options import commands

type FieldsByFlag = Mapping[str, dataclasses.Field[Any]]

_QUOTED = r"`[^`]*`|(?<!\w)'[^']*'(?!\w)|(?<!\w)\"[^\"]*\"(?!\w)"
_FLAG = r"(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*)(?![\w/=-]|\.\w)"
_NEXT_WORD = re.compile(r" (\S+?)(?=[.,;:)]*(?:\s|$))")
_PLACEHOLDER = re.compile(r"(N|FILE|PATH|COLUMN|DIR|NAME|PREFIX)(\.\w+)?")
_CLAUSE_START = re.compile(r"(?<=\.) (?=[A-Z-])|, (?:or|and) |; ")


def get_flag(field: dataclasses.Field[Any]) -> str:
    """Return the command-line flag of the option `field`."""
    name = field.name.replace("_", "-")
    return f"--no-{name}" if field.default is True else f"--{name}"


def is_optional_switch(field: dataclasses.Field[Any]) -> bool:
    """Return whether the option `field` is true, false or unset, and so has the flags --NAME and --no-NAME."""
    return field.type == bool | None


def get_negated_flag(field: dataclasses.Field[Any]) -> str:
    """Return the flag that sets the optional switch `field` to False."""
    return get_flag(field).replace("--", "--no-")


def _get_fields_by_flag(options_class: Any) -> FieldsByFlag:
    fields = dataclasses.fields(options_class)
    negated_fields = {get_negated_flag(field): field for field in fields if is_optional_switch(field)}
    return {get_flag(field): field for field in fields} | negated_fields


def list_strings(value: Any) -> list[str]:
    """Return the strings, paths and column names nested in `value`, a caller's arguments."""
    if isinstance(value, str | os.PathLike):
        return [str(value)]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "columns"):
        value = list(value.columns)
    return [string for item in value for string in list_strings(item)] if isinstance(value, list | tuple) else []


def _find_flags(message: str, user_strings: Iterable[str]) -> list[re.Match[str]]:
    """Return the flags in `message` that are outside quotes and outside each of `user_strings`."""
    protected_strings = sorted({string for string in user_strings if "--" in string}, key=len, reverse=True)
    pattern = "|".join([*map(re.escape, protected_strings), _QUOTED, _FLAG])
    return [match for match in re.finditer(pattern, message) if match["flag"]]


def drop_unavailable_advice(message: str, options_class: Any, user_strings: Iterable[str]) -> str:
    """Return `message` without the clauses that recommend a flag which only other commands have."""
    all_flags = {
        flag for cls in vars(commands).values() if dataclasses.is_dataclass(cls) for flag in _get_fields_by_flag(cls)
    }
    unavailable_flags = all_flags - _get_fields_by_flag(options_class).keys()
    separators = list(_CLAUSE_START.finditer(message))
    dropped_ranges = set()
    for match in _find_flags(message, user_strings):
        earlier_separators = [separator for separator in separators if separator.end() <= match.start()]
        if match["flag"] in unavailable_flags and earlier_separators:
            separator = earlier_separators[-1]
            # The period is dropped with a whole sentence, but not with a final clause.
            is_sentence = separator[0] == " "
            sentence_end = re.compile(r"\.(?=\s|$)|$").search(message, match.end())
            assert sentence_end is not None
            dropped_ranges.add((separator.start(), sentence_end.end() if is_sentence else sentence_end.start()))
    dropped_indices = {index for start, stop in dropped_ranges for index in range(start, stop)}
    return "".join(character for index, character in enumerate(message) if index not in dropped_indices)


def _is_option_value(
    word: str, field: dataclasses.Field[Any], following_text: str, user_strings: Iterable[str]
) -> bool:
    """Return whether `word`, between the flag of `field` and `following_text`, is a value and not prose."""
    if word[0].isdigit() or _PLACEHOLDER.fullmatch(word) or word in user_strings or re.search(r"\w[,/|]\w", word):
        return True
    metavar_words = re.findall(r"[\w-]+", field.metadata["metavar"] or "")
    if word in metavar_words or word in getattr(field.metadata["parser"], "choices", ()):
        return True
    takes_names = field.metadata["metavar"] in ("A,B", "COLUMN", "NAME")
    return takes_names and (following_text[:1] in ("", ".") or not word.islower())


def _format_value(word: str) -> str:
    return word if re.fullmatch(r"[\d.]+", word) or _PLACEHOLDER.fullmatch(word) else f'"{word}"'


def _format_setting(assignment: str) -> str:
    """Rewrite MODEL.KEY or MODEL.KEY=VALUE, the value of --set, as the keyword `settings`."""
    key, _, value = assignment.partition("=")
    model, _, setting = key.partition(".")
    return f'settings={{"{model}": {{"{setting}": {_format_value(value) if value else "..."}}}}}'


def rewrite_flags_as_keywords(message: str, options_class: Any, user_strings: Iterable[str]) -> str:
    """Return `message` with `pcs=0` for `--pcs 0` and `qc=False` for `--no-qc`. `user_strings` stay unchanged."""
    fields = _get_fields_by_flag(options_class)
    for match in reversed(_find_flags(message, user_strings)):
        field = fields.get(match["flag"])
        next_word = _NEXT_WORD.match(message, match.end())
        stop = match.end()
        if match["flag"] == "--set" and next_word:
            keyword = _format_setting(next_word[1])
            stop = next_word.end()
        elif field is None:
            continue
        elif isinstance(field.default, bool):
            keyword = f"{field.name}={not field.default}"
        elif is_optional_switch(field):
            keyword = f"{field.name}={match['flag'] == get_flag(field)}"
        elif next_word and _is_option_value(next_word[1], field, message[next_word.end() :], user_strings):
            keyword = f"{field.name}={_format_value(next_word[1])}"
            stop = next_word.end()
        else:
            keyword = f"{field.name}="
        message = message[: match.start()] + keyword + message[stop:]
    return message
