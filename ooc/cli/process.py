"""Fast start and exit of a process that is dedicated to one command."""

import atexit
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

_UNUSED_NUMPY_MODULES = ("f2py", "testing")  # SciPy imports them by `from numpy import *`
_COLLECTION_THRESHOLDS = (200_000, 20, 100)  # a job has few cycles, and allocates mostly arrays


def _defer_numpy_module(name: str) -> None:
    """Make the submodule `name` of NumPy execute on first use, instead of when it is imported."""
    import numpy as np

    if f"numpy.{name}" not in sys.modules and (spec := importlib.util.find_spec(f"numpy.{name}")) and spec.loader:
        spec.loader = importlib.util.LazyLoader(spec.loader)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        setattr(np, name, module)


def _cache_entry_points() -> None:
    """Scan the installed packages for entry points once. dask, fsspec, numba, numcodecs and zarr each ask for them."""
    from importlib import metadata

    metadata.entry_points = metadata.entry_points().select


@contextmanager
def optimize_imports() -> Iterator[None]:
    """Import without garbage collection, and then exclude the imported objects, which are never freed, from it."""
    gc.disable()
    try:
        for name in _UNUSED_NUMPY_MODULES:
            _defer_numpy_module(name)
        _cache_entry_points()
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*_COLLECTION_THRESHOLDS)
        gc.enable()


def _terminate_process(exit_status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)


def run_and_exit(function: Callable[[], int]) -> NoReturn:
    """Exit with the status that `function` returns, without destroying each object and module, which takes 0.1 s.

    As usual, threads are joined first, and the exit handlers that `function` has registered are run.
    """
    final_callbacks = ExitStack()
    atexit.register(final_callbacks.close)  # handlers run in the reverse order of their registration
    exit_status = function()
    final_callbacks.callback(_terminate_process, exit_status)
    sys.exit(exit_status)
