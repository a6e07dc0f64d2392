"""The preload module for Dask workers that run only ooc: `dask worker --preload ooc.engine.dedicated`."""

from typing import Any

from ooc.engine.memory.allocator import tune_allocator


def dask_setup(worker: Any) -> None:
    """Apply the process-wide settings that cannot be undone, and so are not applied to a user's shared workers."""
    tune_allocator()
