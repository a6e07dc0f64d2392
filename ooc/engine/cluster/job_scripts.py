"""The resource requests and the commands in a worker's job script, for Slurm, PBS, SGE and LSF."""

import math
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask

from ooc.engine.memory.limits import estimate_unused_address_space
from ooc.options.resources import ClusterOptions

_DEATH_TIMEOUT = 60  # seconds for which a worker waits for its scheduler
_MEBIBYTE = 2**20
_GPU_DIRECTIVES = {"slurm": "--gres=gpu:{}", "pbs": "-l ngpus={}", "sge": "-l gpu={}", "lsf": '-gpu "num={}"'}


def _build_resource_directives(settings: ClusterOptions) -> list[str]:
    """Return the requests that dask-jobqueue omits, except those that `settings.directives` already makes."""
    memory = settings.memory or 0
    site_resources = dask.config.get(f"jobqueue.{settings.kind}.resource-spec", None) or ""
    user_requests = " ".join([*settings.directives, site_resources])
    requests = {}  # default directives, by a pattern that matches the user's equivalent
    if settings.kind in ("pbs", "sge"):  # SGE ignores the #! line, and may start csh
        requests[r"(^|\s)-S\s"] = "-S /bin/bash"
    if settings.kind == "sge":
        if settings.threads > 1:
            requests[r"(^|\s)-pe\s"] = f"-pe smp {settings.threads}"
        # Both are per slot. h_vmem limits the address space, which is larger than the memory in use.
        address_space = memory + estimate_unused_address_space(settings.threads)
        mem_free, h_vmem = (math.ceil(size / settings.threads / _MEBIBYTE) for size in (memory, address_space))
        requests[r"(mem|rss|data|virtual_free|\bvf|\bmf)\w*="] = f"-l mem_free={mem_free}M,h_vmem={h_vmem}M"
    if settings.kind == "lsf":  # -M only sets a limit
        requests[r"rusage\[[^]]*mem="] = f'-R "rusage[mem={math.ceil(memory / _MEBIBYTE)}MB]"'
    if settings.gpus:
        requests[r"gres[= ]\S*gpu|--gpus|(^|\s)-(G|gpu\s)|gpus?="] = _GPU_DIRECTIVES[settings.kind].format(
            settings.gpus
        )
    return [directive for pattern, directive in requests.items() if not re.search(pattern, user_requests)]


def build_job_options(
    settings: ClusterOptions, tls_directory: Path, log_directory: Path, dask_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a dask-jobqueue cluster, which quotes nothing that it writes into a job's script."""
    certificate_path = shlex.quote(str(tls_directory / "cert.pem"))
    key_path = shlex.quote(str(tls_directory / "key.pem"))
    account_keyword = "account" if settings.kind in ("slurm", "pbs") else "project"
    environment = {f"DASK_{name.upper().replace('.', '__')}": value for name, value in dask_settings.items()}
    return {
        "cores": settings.threads,
        "processes": 1,
        "memory": f"{settings.memory}B",
        "queue": settings.queue,
        account_keyword: settings.account,
        "walltime": settings.walltime or ("12:00" if settings.kind == "lsf" else "12:00:00"),
        "job_name": "ooc-worker",
        "python": shlex.quote(sys.executable),
        "protocol": "tls://",
        "interface": settings.interface,
        "death_timeout": _DEATH_TIMEOUT,
        "job_extra_directives": [
            "-o /dev/null",
            "-e /dev/null",
            *_build_resource_directives(settings),
            *settings.directives,
        ],
        "job_script_prologue": [
            f'exec >>{shlex.quote(str(log_directory))}/"$(hostname)-$$.log" 2>&1',
            *(f"export {name}={value}" for name, value in environment.items()),
            *settings.prologue,
        ],
        "worker_extra_args": [
            *([] if settings.interface else ['--host "$(hostname)"']),
            "--dashboard-address 127.0.0.1:0 --no-dashboard",
            "--preload ooc.engine.tls --preload-nanny ooc.engine.tls --preload ooc.engine.dedicated",
            f"--tls-ca-file {certificate_path} --tls-cert {certificate_path} --tls-key {key_path}",
        ],
    }
