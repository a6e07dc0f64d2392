"""The declaration of options as dataclass fields, and the parsers that validate their values."""

import dataclasses
import enum
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from pathlib import Path
from typing import Annotated, Any, dataclass_transform

import msgspec

from ooc.errors import InputError, OptionValueError, format_suggestion
from ooc.run_record import add_input_paths

# Takes a value from the command line, a study file or Python. Returns it in the option's type, or raises ValueError.
ValueParser = Callable[[Any], Any]

_UNBOUNDED = 1e300  # finite, so that infinity is rejected


class PathKind(enum.Enum):
    """What the value of an option that names input files may be."""

    FILE = enum.auto()
    FILES = enum.auto()
    GENOTYPES = enum.auto()  # files, a PLINK prefix or a store
    NUMBER_OR_FILE = enum.auto()
    IDS_OR_FILE = enum.auto()
    DIRECTORY = enum.auto()  # not read as data


def declare_option(
    default: Any,
    help: str,
    parser: ValueParser,
    *,
    metavar: str | None = None,
    path: PathKind | None = None,
    repeatable: bool = False,
) -> Any:
    """Return a dataclass field that users may set. With an empty `help` it has no flag.

    `path` marks an option that names inputs. Each occurrence of the flag of a `repeatable` option adds to a
    comma-separated list. An option whose `default` is True has the flag --no-NAME, which is what `help` describes.
    """
    metadata = {"help": help, "parser": parser, "metavar": metavar, "path": path, "repeatable": repeatable}
    return dataclasses.field(default=default, metadata=metadata)


def get_path_kind(field: dataclasses.Field[Any]) -> PathKind | None:
    return field.metadata.get("path")


def _list_names(value: Any) -> list[str]:
    """Return the strings and paths nested in `value`."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [name for item in value for name in _list_names(item)]
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def list_input_names(options: Any, field: dataclasses.Field[Any]) -> list[str]:
    """Return the names of input files in one `field` of `options`. The files need not exist."""
    kind = get_path_kind(field)
    value = getattr(options, field.name)
    if kind in (None, PathKind.DIRECTORY) or (kind is PathKind.IDS_OR_FILE and isinstance(value, tuple)):
        return []
    return _list_names(value)


def add_option_inputs(options: Any) -> None:
    """Add the files that the option group `options` names to the inputs of the running job."""
    add_input_paths(name for field in dataclasses.fields(options) for name in list_input_names(options, field))


def _get_compared_values(options: Any) -> tuple[Any, ...]:
    return tuple(getattr(options, field.name) for field in dataclasses.fields(options) if field.compare)


def _are_options_equal(options: Any, other: Any) -> bool:
    return type(other) is type(options) and _get_compared_values(options) == _get_compared_values(other)


def _hash_options(options: Any) -> int:
    return hash(_get_compared_values(options))


def _format_options(options: Any) -> str:
    arguments = (
        f"{field.name}={getattr(options, field.name)!r}" for field in dataclasses.fields(options) if field.repr
    )
    return f"{type(options).__qualname__}({', '.join(arguments)})"


# `dataclass` would compile these for each of over 60 classes, at every start.
_SHARED_METHODS = {"__eq__": _are_options_equal, "__hash__": _hash_options, "__repr__": _format_options}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def option_group[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass of options."""
    for name, method in _SHARED_METHODS.items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


def _normalize_number(text: str) -> str:
    """Rewrite spellings such as `-.25`, `+3` and `5.` in the JSON number syntax that msgspec requires."""
    match = re.fullmatch(r"\s*(?:\+|(-))?(?=\.?\d)0*(\d*)(?:\.|(\.\d+))?([eE][-+]?\d+)?\s*", text)
    if not match:
        return text
    sign, integer_digits, fraction, exponent = match.groups("")
    return f"{sign}{integer_digits or 0}{fraction}{exponent}"


def _convert_scalar(value: Any, target_type: Any, description: str) -> Any:
    """Return `value` as `target_type`, or raise ValueError with the `description` of a valid value."""
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    if isinstance(value, str):
        value = _normalize_number(value)
    try:
        return msgspec.convert(value, target_type, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"expected {description}") from None


class IntegerParser:
    """Parses an integer of at least `minimum`."""

    def __init__(self, minimum: int = 0) -> None:
        self._type = Annotated[int, msgspec.Meta(ge=minimum)]
        self._description = f"a whole number of {minimum} or more"

    def __call__(self, value: Any) -> int:
        return _convert_scalar(value, self._type, self._description)


class NumberParser:
    """Parses a float between `minimum` and `maximum`. The bounds themselves are valid if `inclusive`."""

    def __init__(self, minimum: float = 0.0, maximum: float = _UNBOUNDED, *, inclusive: bool = True) -> None:
        has_maximum = maximum < _UNBOUNDED
        if inclusive:
            bounds = msgspec.Meta(ge=minimum, le=maximum)
            range_text = f"from {minimum:g} to {maximum:g}" if has_maximum else f"from {minimum:g} up"
        else:
            bounds = msgspec.Meta(gt=minimum, lt=maximum)
            range_text = f"above {minimum:g} and below {maximum:g}" if has_maximum else f"above {minimum:g}"
        self._type = Annotated[float, bounds]
        self._description = f"a number {range_text}"

    def __call__(self, value: Any) -> float:
        return _convert_scalar(value, self._type, self._description)


def parse_boolean(value: Any) -> bool:
    return _convert_scalar(value, bool, "true or false")


def parse_string(value: Any) -> str:
    """Return a nonempty string or path as a string."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("expected a name")
    return os.fspath(value)


class ChoiceParser:
    """Accepts one of `choices`."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def __call__(self, value: Any) -> str:
        if value not in self.choices:
            raise ValueError(f"no such choice. {format_suggestion(str(value), self.choices)}")
        return value


def split_comma_separated(text: str) -> list[str]:
    """Return the nonempty items of `text`, without surrounding whitespace."""
    return [item.strip() for item in text.split(",") if item.strip()]


class ListParser:
    """Parses a list or a comma-separated string into a tuple without duplicates, applying `item_parser` to each item.

    With `max_length`, the tuple must have from 1 to that many items.
    """

    def __init__(self, item_parser: ValueParser, max_length: int | None = None) -> None:
        self._item_parser = item_parser
        self._max_length = max_length

    def __call__(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = split_comma_separated(value)
        elif not isinstance(value, Iterable):
            value = [value]
        items = tuple(dict.fromkeys(map(self._item_parser, value)))
        if self._max_length and not 0 < len(items) <= self._max_length:
            raise ValueError(f"expected from 1 to {self._max_length} values")
        return items


def parse_file_or_ids(value: Any) -> str | tuple[str, ...]:
    """Return the name of an existing file, or else a tuple of IDs."""
    if not isinstance(value, list | tuple):
        value = parse_string(value)
        if os.path.exists(Path(value).expanduser()):  # noqa: PTH110 (Path.exists fails on a list too long for a name)
            return value
    return ListParser(parse_string)(value)


def parse_table(value: Any) -> Any:
    """Return a file name or a pandas object."""
    return value if hasattr(value, "iloc") else parse_string(value)


def parse_table_or_array(value: Any) -> Any:
    """Return a file name, a pandas object, or an array that `label_sample_values` will give sample IDs."""
    if hasattr(value, "iloc") or isinstance(value, str | os.PathLike):
        return parse_table(value)
    import numpy as np

    array = np.asanyarray(value)
    if array.ndim not in (1, 2):
        raise ValueError("expected a file name, a DataFrame, a Series, or an array with a row for each sample")
    return array


class CountOrTableParser:
    """Parses an integer of at least `minimum`, or any value that `parse_table_or_array` accepts."""

    def __init__(self, minimum: int) -> None:
        self._parse_count = IntegerParser(minimum)

    def __call__(self, value: Any) -> Any:
        if hasattr(value, "eigenvalues"):  # the result of `ooc.pca`
            return value.scores
        if isinstance(value, Number) or (isinstance(value, str) and re.fullmatch(r"[-\d.]+", value)):
            return self._parse_count(value)
        return parse_table_or_array(value)


def parse_byte_count(value: Any) -> int:
    """Return the bytes in a size such as 2GB or 500MiB. Less than 1MB is rejected, as a size that lacks its unit."""
    from dask.utils import parse_bytes

    try:
        byte_count = parse_bytes(value)
    except ValueError, TypeError, AttributeError:
        byte_count = 0
    if byte_count < 10**6:
        raise ValueError("expected an amount with its unit, such as 2GB")
    return byte_count


def parse_sections(value: Any) -> dict[str, dict[str, Any]]:
    """Return a mapping of names to tables as nested dictionaries. The contents of the tables are not validated."""
    if not isinstance(value, Mapping) or not all(isinstance(section, Mapping) for section in value.values()):
        raise ValueError("expected a table of settings for each name")
    return {name: dict(section) for name, section in value.items()}


def _abbreviate_value(value: Any) -> str:
    """Return the repr of `value`, or its type if that takes several lines."""
    return f"<{type(value).__name__}>" if "\n" in repr(value) else repr(value)


def parse_options[T](cls: type[T], raw_options: Mapping[str, Any], key_prefix: str = "") -> T:
    """Return an instance of the option group `cls` from `raw_options`, in which None selects the default.

    If `cls` has a field `settings`, it receives each table under an unknown key, which the model of that name validates
    later. `key_prefix` precedes each key in error messages. Input files are added to the running job's record.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    values: dict[str, Any] = {}
    model_settings = {}
    for key, value in raw_options.items():
        name = key.replace("-", "_")
        if name not in fields and "settings" in fields and isinstance(value, Mapping):
            model_settings[key] = dict(value)
        elif name not in fields:
            advice = format_suggestion(name, fields) if fields else "There are none here."
            raise InputError(f"Unknown option {key_prefix}{key}. {advice}")
        elif value is not None:
            try:
                values[name] = fields[name].metadata["parser"](value)
            except ValueError as error:
                raise OptionValueError(f"{key_prefix}{key}", _abbreviate_value(value), str(error)) from None
    if model_settings:
        values["settings"] = {**values.get("settings", {}), **model_settings}
    options = cls(**values)
    add_option_inputs(options)
    return options
