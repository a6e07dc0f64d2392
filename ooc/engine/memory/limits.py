"""The CPU and memory limits from the hardware, cgroups, ulimit and the batch system."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
from dask.system import CPU_COUNT

# Slurm (two), SGE, PBS Pro, Torque and LSF
_CPU_COUNT_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)
_UNUSED_ADDRESS_SPACE = 1500 * 10**6  # libraries, and the 1 GiB arena of Arrow's allocator
_UNUSED_ADDRESS_SPACE_PER_THREAD = 150 * 10**6  # stacks, a malloc arena and BLAS buffers


def _get_environment_integer(name: str) -> int:
    """Return the environment variable `name` as an integer, or 0 if it is unset or not a count."""
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else 0


def get_cpu_count() -> int:
    """Return the number of CPUs to use. Batch systems grant a number without always enforcing it."""
    return min(count for count in [CPU_COUNT, *map(_get_environment_integer, _CPU_COUNT_VARIABLES)] if count)


def estimate_unused_address_space(thread_count: int) -> int:
    """Return the bytes that a process with `thread_count` compute threads maps without making them resident."""
    return _UNUSED_ADDRESS_SPACE + thread_count * _UNUSED_ADDRESS_SPACE_PER_THREAD


def _iterate_ulimits() -> Iterator[int]:
    """Yield the resident bytes that `ulimit -v` and `ulimit -d` allow. Both limits count mapped bytes."""
    for resource_type in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        limit, _ = resource.getrlimit(resource_type)
        if limit != resource.RLIM_INFINITY:
            yield max(limit - estimate_unused_address_space(get_cpu_count()), limit // 3)


def _iterate_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the byte limits of this process's cgroups and their ancestors. `root` contains proc/ and sys/."""
    membership_path = root / "proc/self/cgroup"
    if not membership_path.exists():
        return
    for line in membership_path.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount_directory = root / "sys/fs/cgroup"
            limit_file_name = "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount_directory = root / "sys/fs/cgroup/memory"
            limit_file_name = "memory.limit_in_bytes"
        else:
            continue
        process_cgroup = Path(cgroup_name.lstrip("/"))
        for cgroup in [process_cgroup, *process_cgroup.parents]:
            limit_path = mount_directory / cgroup / limit_file_name
            if os.access(limit_path, os.R_OK):
                limit = limit_path.read_text().strip()
                if limit.isdigit():  # "max" means unlimited
                    yield int(limit)


def get_system_memory_limit(root: Path = Path("/")) -> int:
    """Return the bytes above which this process is killed or its allocations fail. `root` contains proc/ and sys/."""
    slurm_mebibytes = _get_environment_integer("SLURM_MEM_PER_NODE")
    if not slurm_mebibytes:
        slurm_cpu_count = _get_environment_integer("SLURM_CPUS_ON_NODE") or 1
        slurm_mebibytes = _get_environment_integer("SLURM_MEM_PER_CPU") * slurm_cpu_count
    physical_bytes = psutil.virtual_memory().total
    limits = [physical_bytes, slurm_mebibytes * 2**20, *_iterate_cgroup_limits(root), *_iterate_ulimits()]
    return min(limit for limit in limits if limit)
