"""Selection of the engine, and access to it for the duration of a job."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow

from ooc.backends.cpu import CpuBackend
from ooc.backends.protocol import Backend
from ooc.engine.base import Engine, get_blas_controller
from ooc.engine.binding import EngineBinding
from ooc.engine.memory.budget import MemoryBudget, resolve_memory_limit
from ooc.engine.memory.limits import get_cpu_count
from ooc.engine.threads import ThreadEngine
from ooc.errors import InputError
from ooc.options.declare import parse_options
from ooc.options.resources import ClusterOptions, ResourceOptions

CACHE_DIRECTORY_NAME = ".ooc-cache"


class _Session(NamedTuple):
    engine: Engine
    binding: EngineBinding
    resources: ResourceOptions
    cache_directory: Path


_active_session: ContextVar[_Session | None] = ContextVar("session", default=None)


def _get_user_client() -> Any:
    """Return the calling program's default Dask client, or None."""
    # A program with a client has already imported distributed. Other programs avoid the import time.
    if "distributed" in sys.modules:
        with contextlib.suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


def _create_backend(device: str) -> Backend:
    """Return the back end for the value `device` of --device."""
    if device == "cpu":
        return CpuBackend()
    try:
        from ooc.backends.gpu.backend import GpuBackend
    except ModuleNotFoundError as error:
        raise InputError(
            f"--device gpu needs the package {error.name}. "
            "Install the extra ooc[gpu]: in ooc's directory, pip install '.[gpu]'."
        ) from None
    return GpuBackend()


def _create_engine(resources: ResourceOptions, thread_count: int, cache_directory: Path) -> Engine:
    """Return a cluster engine if `resources` or the user's Dask client provides workers, or else a thread engine."""
    memory_bytes = int(resources.memory or 0)
    worker_timeout = resources.worker_wait
    if resources.scheduler and resources.cluster:
        raise InputError("Give --scheduler, to use a running cluster, or [cluster], to start one; not both.")
    if not (resources.scheduler or resources.cluster or _get_user_client()):
        return ThreadEngine(MemoryBudget(resolve_memory_limit(memory_bytes), thread_count))
    from ooc.engine.cluster import launching

    if isinstance(resources.cluster, ClusterOptions):
        settings = resources.cluster
        if settings.gpus is None:
            settings = dataclasses.replace(settings, gpus=int(resources.device == "gpu"))
        return launching.create_cluster_engine(settings, memory_bytes, worker_timeout, cache_directory)
    if resources.scheduler:
        client = launching.connect_to_scheduler(resources.scheduler, resources.tls)
        return launching.create_engine_on_client(client, memory_bytes, worker_timeout, owns_client=True)
    return launching.create_engine_on_client(_get_user_client(), memory_bytes, worker_timeout)


@functools.cache
def _get_default_engine() -> Engine:
    """Return the engine for passes outside a job. It is never closed, so its block cache lasts between calls."""
    return ThreadEngine(MemoryBudget(resolve_memory_limit(None), get_cpu_count()))


@contextmanager
def use_engine() -> Iterator[Engine]:
    """Yield the running job's engine. Outside a job, yield one on the user's Dask client, or the default engine."""
    if session := _active_session.get():
        yield session.engine
    elif _get_user_client():
        with open_session() as engine:
            yield engine
    else:
        yield _get_default_engine()


def _extract_resource_options(options: ResourceOptions | None) -> ResourceOptions:
    """Return the validated resource fields of `options`, which may be an instance of a subclass."""
    if options is None:
        return ResourceOptions()
    raw_options = {field.name: getattr(options, field.name) for field in dataclasses.fields(ResourceOptions)}
    return parse_options(ResourceOptions, raw_options)


@contextmanager
def open_session(
    resources: ResourceOptions | None = None, cache_directory: str | os.PathLike[str] | None = None
) -> Iterator[Engine]:
    """Yield the running job's engine, or a new one if there is none or `resources` requests a different one.

    `cache_directory` holds converted genotypes, and the TLS certificate and the logs of batch-queue workers.
    """
    resources = _extract_resource_options(resources)
    cache_path = Path(cache_directory).expanduser() if cache_directory else get_job_cache_directory()
    outer_session = _active_session.get()
    if outer_session and resources in (ResourceOptions(), outer_session.resources):
        token = _active_session.set(outer_session._replace(cache_directory=cache_path))
        try:
            yield outer_session.engine
        finally:
            _active_session.reset(token)
        return
    thread_count = resources.threads or get_cpu_count()
    original_arrow_thread_count = pyarrow.cpu_count()
    backend = _create_backend(resources.device)
    with (
        closing(_create_engine(resources, thread_count, cache_path)) as engine,
        closing(EngineBinding(engine)) as binding,
        get_blas_controller().limit(limits=thread_count),
    ):
        engine.use_backend(backend)
        token = _active_session.set(_Session(engine, binding, resources, cache_path))
        pyarrow.set_cpu_count(thread_count)
        try:
            yield engine
        finally:
            pyarrow.set_cpu_count(original_arrow_thread_count)
            _active_session.reset(token)


def get_job_binding() -> EngineBinding:
    """Return the binding to the running job's engine, or an empty one outside a job."""
    session = _active_session.get()
    return session.binding if session else EngineBinding()


def get_memory_budget() -> MemoryBudget:
    """Return the budget of `use_engine()`. Code that has genotypes calls `Genotypes.get_memory_budget` instead."""
    with use_engine() as engine:
        return engine.budget


def get_driver_thread_count() -> int:
    """Return the number of threads for the driver's own array work: the job's --threads, or else all cores."""
    session = _active_session.get()
    return (session and session.resources.threads) or get_cpu_count()


def get_job_cache_directory() -> Path:
    """Return the running job's cache directory, or the default one outside a job."""
    session = _active_session.get()
    return session.cache_directory if session else Path(CACHE_DIRECTORY_NAME)


def get_checkpoint_interval() -> float:
    """Return the running job's --save-every in seconds, or its default outside a job."""
    session = _active_session.get()
    resources = session.resources if session else ResourceOptions()
    return resources.save_every
