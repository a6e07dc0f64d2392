"""The division of a process's memory budget between the block cache, work arrays and fixed overhead."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import psutil

from ooc.engine.memory.limits import get_system_memory_limit
from ooc.errors import InputError
from ooc.run_record import get_logger

logger = get_logger(__name__)

_PROGRAM_BYTES = 350 * 10**6  # Python, its libraries and the compiled kernels
_MIN_BUDGET_BYTES = 500 * 10**6
_TABLE_BYTES_PER_SAMPLE = 500
_TABLE_BYTES_PER_VARIANT = 400
_STRIPES_PER_THREAD = 3  # one as read, one as selected, and one as the task rearranges it
# Fractions of the unreserved bytes. The remainder is for results and temporary copies.
_BLOCK_CACHE_FRACTION = 0.3
_WORK_FRACTION = 0.45


def resolve_memory_limit(requested_bytes: int | None) -> int:
    """Return the bytes that a job may use: `requested_bytes` if the system allows that many, or else a default."""
    system_limit = get_system_memory_limit()
    if requested_bytes:
        if requested_bytes <= system_limit:
            return requested_bytes
        logger.warning(
            f"--memory is more than the {format_bytes(system_limit)} that this job is allowed, and is lowered to fit"
        )
    # The default is quantized. Batches depend on the budget, and a rerun reuses only identical batches.
    system_memory = psutil.virtual_memory()
    default_bytes = 0.7 * system_memory.total
    while default_bytes > max(_MIN_BUDGET_BYTES, 0.8 * system_memory.available):
        default_bytes *= 0.7
    return int(min(0.9 * system_limit, max(_MIN_BUDGET_BYTES, default_bytes)))


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in the syntax of --memory, rounded up to 10MB, or to 0.1GB above 1GB."""
    if byte_count > 1e9:
        return f"{math.ceil(byte_count / 1e8) / 10:g}GB"
    return f"{10 * math.ceil(byte_count / 1e7)}MB"


class Workload(NamedTuple):
    """The dimensions of a job that determine its memory use."""

    sample_count: int
    variant_count: int
    stripe_bytes: int
    min_matrix_elements: int  # of the narrowest matrix that a pass multiplies by; 0 if the job computes no products
    reserved_bytes: int = 0  # held by the job throughout
    work_bytes: int = 0  # the minimum of `MemoryBudget.work_bytes`


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that one process may use, and the number of tasks that it runs concurrently."""

    total_bytes: int
    thread_count: int
    copy_count: int = 1  # of a pass's matrices: a cluster also holds their serialized form
    process_count: int = 1  # that divide the value of `setting_name` equally
    setting_name: str = "--memory"  # the option that error messages advise raising
    reserved_bytes: int = _PROGRAM_BYTES  # `plan_workload` adds the tables and the stripes being processed

    def __post_init__(self) -> None:
        self._require_total_bytes(_MIN_BUDGET_BYTES, "ooc")

    def _require_total_bytes(self, required_bytes: float, description: str) -> None:
        if required_bytes > self.total_bytes:
            raise InputError(
                f"A memory budget of {format_bytes(self.total_bytes * self.process_count)} is too small: {description} "
                f"needs {format_bytes(required_bytes * self.process_count)}. Raise {self.setting_name}."
            )

    @property
    def block_cache_bytes(self) -> int:
        """The bytes for blocks that are cached between passes."""
        return int(_BLOCK_CACHE_FRACTION * (self.total_bytes - self.reserved_bytes))

    @property
    def work_bytes(self) -> int:
        """The bytes for the matrices of a pass, over all threads."""
        return int(_WORK_FRACTION * (self.total_bytes - self.reserved_bytes) / self.copy_count)

    def require_work_bytes(self, work_bytes: float, description: str) -> None:
        """Raise InputError unless `work_bytes` are available. Its message has `description` and a sufficient budget."""
        self._require_total_bytes(self.reserved_bytes + work_bytes * self.copy_count / _WORK_FRACTION, description)

    def plan_workload(self, workload: Workload) -> Self:
        """Return a budget that reserves the tables and stripes of `workload`, with fewer threads if they do not fit."""
        table_bytes = (
            _TABLE_BYTES_PER_SAMPLE * workload.sample_count + _TABLE_BYTES_PER_VARIANT * workload.variant_count
        )
        fixed_bytes = _PROGRAM_BYTES + table_bytes + workload.reserved_bytes
        for thread_count in range(self.thread_count, 0, -1):
            stripe_bytes = thread_count * _STRIPES_PER_THREAD * workload.stripe_bytes
            budget = replace(self, thread_count=thread_count, reserved_bytes=fixed_bytes + stripe_bytes)
            # Each thread holds a float64 sum, and a solver's iteration holds about ten float32 matrices.
            bytes_per_element = 8 * thread_count + 40 / self.copy_count
            required_work_bytes = max(workload.work_bytes, workload.min_matrix_elements * bytes_per_element)
            if budget.work_bytes >= required_work_bytes:
                break
        budget.require_work_bytes(
            required_work_bytes, f"a job on {workload.sample_count:,} samples and {workload.variant_count:,} variants"
        )
        if thread_count < self.thread_count:
            logger.warning(f"Using {thread_count} of {self.thread_count} threads, to stay within the memory budget")
        return budget

    def split_into_batches(self, item_count: int, bytes_per_item: float, multiple: int = 1) -> list[slice]:
        """Split range(item_count) into slices that each fit in `work_bytes`, or that hold a single item.

        The length of every slice but the last is a multiple of `multiple` if that many items fit. Raise InputError if
        `bytes_per_item` exceeds the memory outside the block cache.
        """
        min_batch_bytes = bytes_per_item if item_count else 0
        self._require_total_bytes(
            self.reserved_bytes + min_batch_bytes / (1 - _BLOCK_CACHE_FRACTION), "the smallest batch of this stage"
        )
        batch_size = max(1, int(self.work_bytes // max(bytes_per_item, 1)))
        if multiple < batch_size < item_count:
            batch_size -= batch_size % multiple
        return [slice(start, min(start + batch_size, item_count)) for start in range(0, item_count, batch_size)]
