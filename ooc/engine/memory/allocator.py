"""The settings of malloc, and the release of freed memory."""

import ctypes
import functools
import os
import platform

# Parameters of glibc's mallopt
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_CORES_PER_ARENA = 16
_MIN_MMAP_THRESHOLD = 32 * 2**20
_MAX_MMAP_THRESHOLD = 500 * 2**20  # the trim threshold must fit in a C int


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@functools.cache
def tune_allocator() -> None:
    """Configure glibc's malloc for large blocks. This is irreversible, so call it only in a process dedicated to ooc.

    With an arena per thread, one thread cannot reuse the memory that another has freed. With the default thresholds,
    blocks are mapped anew in each pass, at the cost of page faults for which threads wait on each other.
    """
    if glibc := _load_glibc():
        glibc.mallopt(_M_ARENA_MAX, 1 + len(os.sched_getaffinity(0)) // _CORES_PER_ARENA)
        _set_allocator_thresholds(glibc, _MIN_MMAP_THRESHOLD)


def _set_allocator_thresholds(glibc: ctypes.CDLL, mmap_threshold: int) -> None:
    glibc.mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
    glibc.mallopt(_M_TRIM_THRESHOLD, 4 * mmap_threshold)


def adapt_allocator(budget_bytes: int) -> None:
    """After `tune_allocator`, let malloc keep about 3% of a memory budget of `budget_bytes` for reuse."""
    if tune_allocator.cache_info().currsize and (glibc := _load_glibc()):
        _set_allocator_thresholds(glibc, min(max(budget_bytes // 128, _MIN_MMAP_THRESHOLD), _MAX_MMAP_THRESHOLD))


def release_memory() -> None:
    """Return freed memory to the operating system."""
    import pyarrow  # here, so that the command line can tune malloc before any library is loaded

    pyarrow.default_memory_pool().release_unused()
    if glibc := _load_glibc():
        glibc.malloc_trim(0)
