"""The `ooc` command. Its exit status is 0 on success, 2 for invalid input, and 1 for any other failure."""

import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import ooc
from ooc.cli.parser import parse_command_line
from ooc.cli.process import optimize_imports, run_and_exit
from ooc.engine.memory.allocator import tune_allocator
from ooc.errors import InputError, OocError, OptionValueError


def _format_error(error: Exception, argv: Sequence[str]) -> str:
    """Return the message of `error` for the command line `argv`."""
    if isinstance(error, OptionValueError):
        key, value, reason = error.args
        flag = f"--{key.replace('_', '-')}"
        if any(argument.partition("=")[0] == flag for argument in argv):  # otherwise it is from --set or a study file
            return f"{flag} {value}: {reason}"
    return getattr(error, "flag_message", None) or str(error) or "out of memory. Lower --memory or --threads."


def run_cli(
    argv: Sequence[str] | None = None, import_context: Callable[[], AbstractContextManager[None]] = nullcontext
) -> int:
    """Run the command line `argv`, by default `sys.argv[1:]`, and return the exit status.

    The command's modules are imported within `import_context()`.
    """
    try:
        command, arguments, raw_options = parse_command_line(argv)
        with import_context():  # after parsing, so that --help is fast
            from ooc.cli.display import display_progress, print_summary

            function = getattr(ooc, command.function_name)
        with display_progress():
            result = function(*arguments, **raw_options)
        print_summary(result.summary())
    except (OocError, OSError, MemoryError) as error:
        print(f"Error: {_format_error(error, sys.argv if argv is None else argv)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 1
    return 0


def main() -> None:
    """Apply the process-wide settings, run the command and exit."""
    soft_limits = [resource.getrlimit(resource_type)[0] for resource_type in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if any(limit != resource.RLIM_INFINITY for limit in soft_limits):
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own allocator maps 1 GiB at once
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a queue's wall time stops workers like Ctrl-C
    tune_allocator()
    run_and_exit(lambda: run_cli(import_context=optimize_imports))
