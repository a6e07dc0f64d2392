"""The argument parser, generated from the option declarations."""

import annotationlib
import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ooc
from ooc.cli.commands import COMMANDS, Command
from ooc.errors import InputError, format_suggestion
from ooc.options.messages import get_flag, get_negated_flag, is_optional_switch


class _StoreOnce(argparse.Action):
    """Stores a flag's value, and rejects a second occurrence rather than overwriting the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            if self.nargs == 0 and getattr(namespace, self.dest) != self.const:
                raise InputError(f"{flag} contradicts an earlier flag. Give only one of them.")
            raise InputError(f"{flag} is given more than once, but it takes one value. Give it once.")
        setattr(namespace, self.dest, self.const if self.nargs == 0 else value)


class _ExtendList(argparse.Action):
    """Joins the values of all occurrences of a flag into one comma-separated list."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        earlier_value = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, value if earlier_value is None else f"{earlier_value},{value}")


def _add_option(section: Any, field: dataclasses.Field[Any], command: Command) -> None:
    """Add the flag of `field` to `section`, a parser or an argument group. An option without help text has no flag."""
    flag = get_flag(field)
    help_text = field.metadata["help"].replace("%", "%%")
    if isinstance(field.default, bool):
        section.add_argument(flag, dest=field.name, action=_StoreOnce, nargs=0, const=not field.default, help=help_text)
    elif is_optional_switch(field):
        section.add_argument(flag, dest=field.name, action=_StoreOnce, nargs=0, const=True, help=help_text)
        section.add_argument(
            get_negated_flag(field), dest=field.name, action=_StoreOnce, nargs=0, const=False, help=f"turn {flag} off"
        )
    elif field.name == "out":
        metavar = command.out_metavar or "DIR"
        section.add_argument(
            flag, action=_StoreOnce, metavar=metavar, required=bool(command.out_metavar), help=help_text
        )
    elif help_text:
        if field.default not in (None, ()):
            help_text += f" (default: {field.default})"
        action = _ExtendList if field.metadata["repeatable"] else _StoreOnce
        section.add_argument(flag, action=action, metavar=field.metadata["metavar"] or "X", help=help_text)


def _get_section_title(options_class: type) -> str:
    """Return the heading of an option group in --help, from its docstring, or "" for the class of a command."""
    if options_class.__module__.endswith(".commands") or not options_class.__doc__:
        return ""
    return options_class.__doc__.lower()


def _add_command_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    for argument in command.arguments:
        parser.add_argument(argument.name, nargs="+" if argument.is_variadic else None, help=argument.help)
    remaining_fields = {field.name: field for field in dataclasses.fields(command.options_class)}
    sections: dict[str, Any] = {"": parser}  # by title
    for options_class in command.options_class.__mro__[:-1]:
        title = _get_section_title(options_class)
        for name in annotationlib.get_annotations(options_class, format=annotationlib.Format.FORWARDREF):
            if name in remaining_fields:
                if title not in sections:
                    sections[title] = parser.add_argument_group(title)
                _add_option(sections[title], remaining_fields.pop(name), command)
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="any key of a study file, such as gblup.h2=0.5"
    )


def _apply_assignment(raw_options: dict[str, Any], assignment: str) -> None:
    """Add the KEY=VALUE of one --set to `raw_options`. A dotted KEY creates nested tables."""
    key, equals_sign, value = assignment.partition("=")
    *table_names, name = key.strip().split(".")
    table = raw_options
    for table_name in table_names:
        table = table.setdefault(table_name, {})
        if not isinstance(table, dict):
            raise InputError(f"--set {assignment}: {table_name} is a single value, not a table.")
    if not equals_sign:
        raise InputError(f"--set {assignment}: write it as KEY=VALUE, such as gblup.h2=0.5.")
    if name.replace("-", "_") in {existing_name.replace("-", "_") for existing_name in table}:
        raise InputError(f"--set {assignment}: {key.strip()} is given more than once. Give it once.")
    table[name] = value.strip()


def _suggest_correction(argument: str, command_parser: argparse.ArgumentParser) -> str:
    """Return advice on an `argument` that `command_parser` does not recognize."""
    if not argument.startswith("-"):
        return "Separate a list with commas, without spaces."
    flags = [flag for flag in command_parser._option_string_actions if flag.startswith("--")]
    return format_suggestion(argument, flags)


def parse_command_line(argv: Sequence[str] | None) -> tuple[Command, list[Any], dict[str, Any]]:
    """Return the command in `argv`, its positional arguments, and its options, whose values are not yet validated."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="ooc", description=ooc.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"ooc {ooc.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        description = command.options_class.__doc__
        command_parser = subparsers.add_parser(
            name, help=description, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        if name in argv:  # declaring every command's flags would slow each start
            _add_command_arguments(command_parser, command)

    namespace, unknown_arguments = parser.parse_known_args(argv)
    raw_options = vars(namespace)
    command_name = raw_options.pop("command")
    if unknown_arguments:
        advice = _suggest_correction(unknown_arguments[0], subparsers.choices[command_name])
        raise InputError(f"`ooc {command_name}` does not take {unknown_arguments[0]}. {advice}")
    for assignment in raw_options.pop("set", []):
        _apply_assignment(raw_options, assignment)
    if command_name == "run":  # a study can take hours, so its results are always saved
        raw_options["default_out"] = f"{Path(raw_options['STUDY']).stem}-results"
    command = COMMANDS[command_name]
    arguments = [raw_options.pop(argument.name) for argument in command.arguments]
    return command, arguments, raw_options
