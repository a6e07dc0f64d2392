"""Compilation and on-disk caching of numba kernels."""

import atexit
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import platformdirs
import xxhash
from numba.core import codegen, event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from ooc.run_record import get_logger


def _compute_cache_key() -> str:
    """Return a digest of the source of all kernels, and of the compiler and the CPU that they are compiled for.

    numba notices edits to a kernel's source file only, not to what it calls in the others. And it numbers a kernel's
    files without a lock, so nodes of different CPU types in one directory can load each other's code.
    """
    config: Any = numba.config
    cpu_name = config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    cpu_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    target = f"{numba.__version__} {llvmlite.binding.get_process_triple()} {cpu_name} {cpu_features}"
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return xxhash.xxh3_64_hexdigest(b"".join([target.encode(), *sources]))


def _create_writable_directory(directory: Path) -> str:
    """Create `directory` and return its name, or raise OSError if no file can be written in it."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()
    return str(directory)


def _create_private_temporary_directory() -> Path:
    """Return this user's directory under TMPDIR, or raise OSError if others could put code in it."""
    directory = Path(tempfile.gettempdir()) / f"ooc-kernels-{os.getuid()}"
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{directory} is not a private directory")
    return directory


@functools.cache
def get_cache_directory() -> str:
    """Return a writable directory for compiled kernels, which later processes share wherever that is safe."""
    key = _compute_cache_key()
    with suppress(OSError):
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("ooc")
        return _create_writable_directory(Path(root) / key)
    with suppress(OSError):  # compute nodes often mount the home directory read-only
        return _create_writable_directory(_create_private_temporary_directory() / key)
    directory = tempfile.mkdtemp(prefix="ooc-kernels-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


class _CompilationLogger(event.Listener):
    """Logs once that kernels are being compiled, which explains why the first run is slow."""

    has_logged = False

    def on_start(self, start_event: Any) -> None:
        if not self.has_logged and start_event.data["dispatcher"].py_func.__module__.startswith("ooc."):
            self.has_logged = True
            get_logger(__name__).info("Compiling kernels for this processor. Later runs reuse them.")

    def on_end(self, end_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())


class _KernelCache(FunctionCache):
    """Loads a compiled kernel without importing the compiler's implementations of Python and NumPy, which takes 0.25 s.

    Machine code needs only numba's runtime. After a cache miss, the compiler imports them itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _DeferredKernelCache:
    """Creates the `_KernelCache` of `function` on first use: that tests its directory, and most kernels are not run."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._directory = get_cache_directory()  # of the source as it is imported

    @functools.cached_property
    def _cache(self) -> _KernelCache:
        config: Any = numba.config
        with global_compiler_lock:
            previous_directory = config.CACHE_DIR
            config.CACHE_DIR = self._directory
            try:
                return _KernelCache(self._function)
            finally:
                config.CACHE_DIR = previous_directory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def kernel[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `function` as a cached, serial kernel that releases the GIL: Dask supplies the threads."""
    # Full fastmath would assume that NaN never occurs.
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
    dispatcher._cache = _DeferredKernelCache(function)
    return dispatcher
