"""Options for the threads, memory and cluster of a job."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ooc.options.declare import (
    ChoiceParser,
    IntegerParser,
    NumberParser,
    PathKind,
    declare_option,
    option_group,
    parse_byte_count,
    parse_options,
    parse_string,
)


def _parse_lines(value: Any) -> tuple[str, ...]:
    """Return a string, or a list of strings, as a tuple. Commas do not separate items."""
    return tuple(map(parse_string, value if isinstance(value, list | tuple) else [value]))


def _parse_single_line(value: Any) -> str:
    """Return `value`, which goes into a job script, where a line break would start a shell command."""
    line = parse_string(value)
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", line):
        raise ValueError("expected one line, without a newline or other control character")
    return line


def _parse_directives(value: Any) -> tuple[str, ...]:
    return tuple(map(_parse_single_line, _parse_lines(value)))


def _parse_interface(value: Any) -> str:
    """Return `value`, which becomes an unquoted word of a shell command."""
    if not re.fullmatch(r"[\w.:@-]+", _parse_single_line(value)):
        raise ValueError("expected the name of a network interface, such as ib0")
    return parse_string(value)


@option_group
class ClusterOptions:
    """The table `[cluster]`: workers that ooc starts and stops."""

    kind: str = declare_option(
        "local", "local processes, or a batch system", ChoiceParser("local", "slurm", "pbs", "sge", "lsf")
    )
    workers: int = declare_option(2, "number of worker processes; on a queue, each is a job", IntegerParser(1))
    threads: int = declare_option(1, "number of threads of each worker", IntegerParser(1))
    memory: int | None = declare_option(None, "memory of each worker", parse_byte_count)
    gpus: int | None = declare_option(
        None, "GPUs to request for each job (default: 1 with --device gpu, or else 0)", IntegerParser(0)
    )
    walltime: str | None = declare_option(None, "time limit of each job", _parse_single_line)
    queue: str | None = declare_option(None, "queue or partition", _parse_single_line)
    account: str | None = declare_option(None, "account or project to charge", _parse_single_line)
    directives: Sequence[str] = declare_option((), "additional directives for the queue", _parse_directives)
    prologue: Sequence[str] = declare_option((), "shell lines that run before a worker", _parse_lines)
    interface: str | None = declare_option(None, "network interface of the scheduler and workers", _parse_interface)
    dashboard: str | None = declare_option(None, "address at which to serve Dask's dashboard", _parse_single_line)


def _parse_cluster(value: Any) -> ClusterOptions:
    if not isinstance(value, Mapping | ClusterOptions):
        raise ValueError("expected a table, such as cluster.workers=4")
    raw_options = dataclasses.asdict(value) if isinstance(value, ClusterOptions) else value
    return parse_options(ClusterOptions, raw_options, "cluster.")


@option_group
class ResourceOptions:
    """Resources"""

    threads: int | None = declare_option(
        None, "number of threads (default: all available cores)", IntegerParser(1), metavar="N"
    )
    memory: int | str | None = declare_option(
        None, "memory budget, such as 2GB (default: most of the available memory)", parse_byte_count, metavar="SIZE"
    )
    device: str = declare_option(
        "cpu", "cpu, or gpu to multiply genotypes on an NVIDIA GPU", ChoiceParser("cpu", "gpu"), metavar="NAME"
    )
    scheduler: str | None = declare_option(
        None, "address or scheduler file of a Dask cluster", parse_string, metavar="ADDRESS"
    )
    tls: str | None = declare_option(
        None, "directory with that cluster's cert.pem and key.pem", parse_string, metavar="DIR", path=PathKind.DIRECTORY
    )
    cluster: ClusterOptions | Mapping[str, Any] | None = declare_option(None, "", _parse_cluster)
    worker_wait: float | None = declare_option(
        None,
        "timeout in seconds while the cluster has no worker (default: 60, or a day on a queue)",
        NumberParser(1),
        metavar="S",
    )
    save_every: float = declare_option(
        60.0, "seconds between checkpoints within a long stage", NumberParser(), metavar="S"
    )
