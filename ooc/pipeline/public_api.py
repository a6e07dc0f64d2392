"""The boundary of the Python API: signatures, docstrings and error messages, all from the option declarations."""

import annotationlib
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Concatenate

from ooc.errors import OocError, OptionValueError
from ooc.options.messages import drop_unavailable_advice, list_strings, rewrite_flags_as_keywords

# Descriptions of the parameters that have no flag, and so no help text.
_PARAMETER_HELP = {
    "genotypes": "`Genotypes`, or anything that `ooc.open` takes",
    "model": "a `Model`, or the path of a saved one",
    "study": "the path of a study file, or a dictionary of its keys",
    "settings": 'settings by model name, such as {"gblup": {"h2": 0.5}}',
    "cluster": 'workers to start, such as {"kind": "slurm", "workers": 4}',
}
_PYTHON_VALUE_HELP = {
    "pheno": "a path, a DataFrame or Series with sample IDs, or an array in sample order",
    "covar_file": "takes the same types as `pheno`",
    "pcs": "the result of `ooc.pca`, a DataFrame or an array also serves as the file",
    "weights": "a DataFrame, such as `ooc.gwas(...)[trait]`, also serves as a file",
}


def translate_errors[**Arguments, Result](
    options_class: Any,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Make a function's errors name the keywords of `options_class`. The command line prints `flag_message`."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except OocError as error:
                if not isinstance(error, OptionValueError):
                    user_strings = list_strings([args, kwargs])
                    # After nested public calls, the outermost one decides the wording.
                    error.original_message = error.original_message or str(error)
                    error.flag_message = drop_unavailable_advice(error.original_message, options_class, user_strings)
                    error.args = (rewrite_flags_as_keywords(error.flag_message, options_class, user_strings),)
                raise

        return wrapper

    return decorate


def _describe_option(field: dataclasses.Field[Any], options_class: Any) -> str:
    """Return the help text of `field` for Python callers."""
    if not field.metadata["help"]:
        return _PARAMETER_HELP.get(field.name, f"the table [{field.name}] of a study file")
    description = rewrite_flags_as_keywords(field.metadata["help"], options_class, ())
    if isinstance(field.default, bool):
        return f"if {not field.default}, {description}"
    if field.name in _PYTHON_VALUE_HELP and field.metadata["path"]:
        return f"{description}; {_PYTHON_VALUE_HELP[field.name]}"
    return description


def _format_parameters(positional_names: list[str], options_class: Any) -> str:
    """Return a docstring's Parameters section, in the NumPy style."""
    entries = [(name, _PARAMETER_HELP[name]) for name in positional_names]
    for field in dataclasses.fields(options_class):
        heading = field.name if field.default in (None, ()) else f"{field.name} : default {field.default!r}"
        entries.append((heading, _describe_option(field, options_class)))
    lines = ["Parameters", "----------"]
    for heading, description in entries:
        lines += [heading, textwrap.indent(textwrap.fill(description, 100), "    ")]
    return "\n".join(lines)


def make_public(entry_point: Callable[..., Any], function: Callable[..., Any], options_class: Any) -> Any:
    """Return `entry_point` with the name, docs and result type of `function` and the keywords of `options_class`."""
    parameters = inspect.signature(entry_point).parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
    result_type = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)["return"]
    public: Any = translate_errors(options_class)(entry_point)
    functools.update_wrapper(public, function, ("__module__", "__name__", "__qualname__"))
    keywords = inspect.signature(options_class).parameters.values()
    public.__signature__ = inspect.Signature([*positional, *keywords], return_annotation=result_type)
    section = _format_parameters([parameter.name for parameter in positional], options_class)
    public.__doc__ = f"{inspect.getdoc(function)}\n\n{section}"
    return public


def declare_keywords[**Keywords, First, Result](
    options_class: Callable[Keywords, object],
) -> Callable[[Callable[Concatenate[First, ...], Result]], Callable[Concatenate[First, Keywords], Result]]:
    """Make public a function of one positional argument and `**keywords`, which `options_class` declares."""
    return lambda function: make_public(function, function, options_class)
