"""Connection to a user's cluster, and the start of a private one whose ports accept only this run."""

import asyncio
import contextlib
import json
import logging
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Security, Status

from ooc.engine import dedicated
from ooc.engine.cluster import worker
from ooc.engine.cluster.engine import ClusterEngine, wait_for_workers
from ooc.engine.cluster.job_scripts import build_job_options
from ooc.engine.cluster.job_supervisor import JobSupervisor, create_job_class
from ooc.engine.memory.budget import MemoryBudget, resolve_memory_limit
from ooc.errors import InputError, OocError
from ooc.options.resources import ClusterOptions

_LOOPBACK_ADDRESS = "127.0.0.1"
# The defaults of --worker-wait, in seconds
_DEFAULT_WORKER_TIMEOUT = 60
_QUEUE_WORKER_TIMEOUT = 86400
_WORKER_MEMORY_FRACTION = 0.75  # of a user's worker's limit. Dask pauses a worker at 0.8
_MATRIX_COPY_COUNT = 2  # see `MemoryBudget.copy_count`
# ooc enforces its own budget. Dask's memory manager would spill genotypes to /tmp, or pause a worker indefinitely.
_WORKER_SETTINGS = {
    **{f"distributed.worker.memory.{action}": False for action in ("target", "spill", "pause", "terminate")},
    "distributed.worker.profile.enabled": False,
}
_DRIVER_SETTINGS = {
    "distributed.nanny.pre-spawn-environ": {},  # it would stay in this process's environment
    "distributed.diagnostics.computations.nframes": 0,
    "distributed.admin.tick.limit": "1h",
}
# Dask stops restarting a local worker that is down again when this timeout expires after an earlier failure.
_LOCAL_RESTART_SETTINGS = {"distributed.deploy.lost-worker-timeout": "1h"}


def create_engine_on_client(
    client: Client, memory_bytes: int | None, worker_timeout: float | None, *, owns_client: bool = False
) -> ClusterEngine:
    """Return an engine on the running cluster of `client`. With `owns_client`, closing the engine closes `client`.

    The driver and all workers have the same budget, which fits both `memory_bytes` and the smallest worker.
    """
    worker_timeout = worker_timeout or _DEFAULT_WORKER_TIMEOUT
    with ExitStack() as on_failure:
        if owns_client:
            on_failure.callback(client.close)
        thread_counts = wait_for_workers(client, worker_timeout)
        worker_infos = client.scheduler_info(n_workers=-1)["workers"].values()
        worker_limits = [
            int(_WORKER_MEMORY_FRACTION * info["memory_limit"]) for info in worker_infos if info["memory_limit"]
        ]
        total_bytes = min([resolve_memory_limit(memory_bytes), *worker_limits])
        if total_bytes == memory_bytes:
            setting_name = "--memory"
        else:
            setting_name = f"the workers' memory limit, of which ooc takes {_WORKER_MEMORY_FRACTION:.0%}"
        budget = MemoryBudget(total_bytes, max(thread_counts.values()), _MATRIX_COPY_COUNT, setting_name=setting_name)
        on_failure.pop_all()
    cluster = contextlib.closing(client) if owns_client else contextlib.nullcontext(client)
    engine = ClusterEngine(cluster, budget, len(thread_counts), worker_timeout)
    _ = engine.client  # enters `cluster`, so that closing the engine exits it
    return engine


def _load_security(tls_directory: Path) -> Security:
    """Return the TLS settings in `tls_directory`. Without a ca.pem, cert.pem is self-signed and shared by all peers."""
    certificate_path = tls_directory / "cert.pem"
    key_path = tls_directory / "key.pem"
    ca_path = tls_directory / "ca.pem"
    if not certificate_path.is_file() or not key_path.is_file():
        raise InputError(f"--tls {tls_directory}: that directory must contain cert.pem and key.pem.")
    return Security(
        require_encryption=True,
        tls_ca_file=str(ca_path if ca_path.exists() else certificate_path),
        tls_client_cert=str(certificate_path),
        tls_client_key=str(key_path),
    )


def _resolve_scheduler_address(scheduler: str) -> str:
    """Return `scheduler` if it is an address, or else the address in the scheduler file that it names."""
    path = Path(scheduler).expanduser()
    if "://" in scheduler or (":" in scheduler and not path.exists()):
        return scheduler
    try:
        return json.loads(path.read_bytes())["address"]
    except OSError, ValueError, LookupError, TypeError:
        raise InputError(
            f"--scheduler {scheduler} is neither a Dask scheduler file nor an address such as tls://node1:8786."
        ) from None


def connect_to_scheduler(scheduler: str, tls_directory: str | None) -> Client:
    """Return a new client of `scheduler`, an address or a scheduler file."""
    address = _resolve_scheduler_address(scheduler)
    security = _load_security(Path(tls_directory).expanduser()) if tls_directory else Security()
    if address.startswith("tls://") and not security.tls_ca_file:  # type: ignore[attr-defined]
        raise InputError(f"The scheduler at {address} uses TLS. Give the directory with its certificate as --tls.")
    url = f"tls://{address}" if tls_directory and "://" not in address else address
    try:
        return Client(url, security=security, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"The Dask scheduler at {address} does not answer, or refuses this client: {error}") from None


def _build_scheduler_options(settings: ClusterOptions) -> dict[str, Any]:
    return {"dashboard": bool(settings.dashboard), "dashboard_address": settings.dashboard or f"{_LOOPBACK_ADDRESS}:0"}


@contextmanager
def _open_local_cluster(settings: ClusterOptions) -> Iterator[Client]:
    """Start worker processes on this machine, with TLS on the loopback interface, and yield their client."""
    scheduler_options = _build_scheduler_options(settings)
    with (
        dask.config.set(_WORKER_SETTINGS | _DRIVER_SETTINGS | _LOCAL_RESTART_SETTINGS),
        LocalCluster(
            n_workers=settings.workers,
            threads_per_worker=settings.threads,
            memory_limit=0,
            preload=[worker.__name__, dedicated.__name__],
            host=_LOOPBACK_ADDRESS,
            security=True,
            dashboard_address=scheduler_options.pop("dashboard_address"),
            worker_dashboard_address=f"{_LOOPBACK_ADDRESS}:0",
            scheduler_kwargs=scheduler_options,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        contextlib.closing(Client(cluster, set_as_default=False, direct_to_workers=True)) as client,
    ):
        yield client


def _import_cluster_class(kind: str) -> Any:
    """Return dask-jobqueue's cluster class for the batch system `kind`."""
    # The import installs a SIGINT handler that exits silently with status 0, which would look like success.
    original_handler = signal.getsignal(signal.SIGINT)
    import dask_jobqueue

    if signal.getsignal(signal.SIGINT) is not original_handler:
        signal.signal(signal.SIGINT, original_handler)
    return getattr(dask_jobqueue, f"{kind.upper()}Cluster")


@contextmanager
def _open_queue_cluster(
    settings: ClusterOptions, cache_directory: Path, log_directory: Path, supervisor: JobSupervisor
) -> Iterator[Client]:
    """Submit worker jobs to a batch system, with a temporary TLS certificate, and yield their client."""
    cluster_class = _import_cluster_class(settings.kind)
    for directory in (cache_directory, log_directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        tls_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_directory, prefix="tls-")))
        security = Security.temporary()
        (tls_directory / "cert.pem").write_text(security.tls_ca_file)
        (tls_directory / "key.pem").write_text(security.tls_client_key)
        tls_settings = {
            "distributed.comm.tls.ca-file": security.tls_ca_file,
            "distributed.comm.tls.client.cert": security.tls_client_cert,
            "distributed.comm.tls.client.key": security.tls_client_key,
        }
        stack.enter_context(dask.config.set(_DRIVER_SETTINGS | tls_settings))
        bind_options = {"interface": settings.interface} if settings.interface else {"host": socket.gethostname()}
        try:
            cluster = cluster_class(
                scheduler_options=_build_scheduler_options(settings) | bind_options | {"security": security},
                silence_logs=logging.CRITICAL,
                job_cls=create_job_class(cluster_class.job_cls, tls_directory),
                **build_job_options(settings, tls_directory, log_directory, _WORKER_SETTINGS),
            )
            stack.callback(_close_cluster, cluster)
            cluster.sync(_submit_jobs, cluster, settings.workers)
        except (RuntimeError, OSError, ValueError) as error:
            raise OocError(f"Cannot start workers with {settings.kind}: {str(error).strip()}") from None
        supervision = asyncio.run_coroutine_threadsafe(supervisor.supervise_jobs(cluster), cluster.loop.asyncio_loop)
        stack.callback(supervision.cancel)
        yield stack.enter_context(contextlib.closing(Client(cluster, set_as_default=False, direct_to_workers=True)))


def _close_cluster(cluster: Any) -> None:
    # After cancelling the jobs, Dask asserts that each is closed. That fails for a job whose submission was rejected.
    with contextlib.suppress(AssertionError):
        cluster.close()
    cluster.status = Status.closed


async def _submit_jobs(cluster: Any, job_count: int) -> None:
    cluster.scale(jobs=job_count)
    await cluster


def create_cluster_engine(
    settings: ClusterOptions, memory_bytes: int | None, worker_timeout: float | None, cache_directory: Path
) -> ClusterEngine:
    """Return an engine that starts its own workers at its first pass. They must have access to `cache_directory`."""
    if settings.kind == "local":
        # --memory is divided among the driver and the workers, unless cluster.memory gives each worker a budget.
        process_count = 1 if settings.memory else settings.workers + 1
        total_bytes = min(resolve_memory_limit(memory_bytes) // process_count, settings.memory or sys.maxsize)
        setting_name = "cluster.memory" if total_bytes == settings.memory else "--memory"
        budget = MemoryBudget(total_bytes, settings.threads, _MATRIX_COPY_COUNT, process_count, setting_name)
        cluster = _open_local_cluster(settings)
        return ClusterEngine(cluster, budget, settings.workers, worker_timeout or _DEFAULT_WORKER_TIMEOUT)

    if not settings.memory:
        raise InputError(f"A {settings.kind} cluster needs cluster.memory: the memory of each worker, such as 16GB.")
    driver_bytes = resolve_memory_limit(memory_bytes)
    total_bytes = min(driver_bytes, int(0.9 * settings.memory))
    setting_name = "--memory" if total_bytes == driver_bytes else "cluster.memory, of which ooc takes 90%"
    budget = MemoryBudget(total_bytes, settings.threads, _MATRIX_COPY_COUNT, setting_name=setting_name)
    log_directory = cache_directory.absolute() / "worker-logs"
    supervisor = JobSupervisor(settings, log_directory)
    return ClusterEngine(
        _open_queue_cluster(settings, cache_directory.absolute(), log_directory, supervisor),
        budget,
        settings.workers,
        worker_timeout or _QUEUE_WORKER_TIMEOUT,
        advice=f"The workers' logs are in {log_directory}.",
        raise_if_failed=supervisor.raise_if_failed,
    )
