"""The setup for commands that take no genotypes."""

from collections.abc import Callable
from typing import Any

from ooc.engine.session import open_session
from ooc.options.declare import parse_options
from ooc.options.groups import JobOptions
from ooc.pipeline.public_api import make_public
from ooc.run_record import RunRecord, record_run


def define_standalone_job[**Keywords, Options: JobOptions, Result](
    options_class: Callable[Keywords, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Keywords, Result]]:
    """Return a decorator that turns a function of parsed options into a public function of their keywords."""

    def decorate(function: Callable[[Options], Result]) -> Any:
        def run_job(**keywords: Any) -> Result:
            options: Options = parse_options(options_class, keywords)  # type: ignore[arg-type]
            with record_run(RunRecord(options.command_name)), open_session(options):
                return function(options)

        return make_public(run_job, function, options_class)

    return decorate
