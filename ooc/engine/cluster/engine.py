"""The engine on a `distributed` cluster, whose workers read the genotypes themselves.

A slot is one thread of one worker. Each pass assigns contiguous ranges of items to the slots in the same way, so that
an item returns to the worker that has its block cached.
"""

import asyncio
import contextlib
import contextvars
import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.task_spec import TaskRef
from distributed import Client, Future, KilledWorker
from distributed.comm import get_address_host

from ooc.backends.partition import split_range
from ooc.engine.base import Engine, PassSize, ResultCallback
from ooc.engine.cluster import worker
from ooc.engine.cluster.graphs import KEY_MARKER, TaskGraph, choose_slots
from ooc.engine.cluster.worker import SerializedPayload, TaskConfig
from ooc.engine.events import begin_pass
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.tasks import run_map_task, run_sum_task
from ooc.errors import OocError
from ooc.run_record import get_logger
from ooc.version import __version__

logger = get_logger(__name__)

_GENOTYPES_PER_TASK = 4e9  # a few tenths of a second, against milliseconds of scheduling overhead
_MAX_TASKS_PER_SLOT = 16  # several, so that a long pass can be checkpointed, and rebalanced when workers join
_MAX_INLINE_BYTES = 2**21  # over all tasks. Smaller shared arguments are embedded in each task, not broadcast
_MAX_ATTEMPTS = 3  # of a pass in which Dask reports that a task killed its workers
# Rebalancing cancels the running tasks. It is worthwhile when the worker count has grown by this ratio, and more than
# this many tasks per slot are pending.
_REBALANCE_WORKER_RATIO = 1.5
_REBALANCE_PENDING_TASKS_PER_SLOT = 4
_MAX_CACHED_ARGUMENTS = 2  # selections of genotypes that stay on the workers between passes


def wait_for_workers(
    client: Client, timeout: float, advice: str = "", raise_if_failed: Callable[[], None] = lambda: None
) -> dict[str, int]:
    """Wait up to `timeout` seconds for at least one worker, and return the thread count of each, by address.

    `raise_if_failed` is polled, and may end the wait early. `advice` is appended to the messages.
    """
    start_time = time.monotonic()
    has_logged_wait = False
    while client.status == "running":
        with contextlib.suppress(OSError):
            if thread_counts := client.nthreads():
                return thread_counts
        raise_if_failed()
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > timeout:
            raise OocError(f"The cluster has had no worker for {timeout:g} s (--worker-wait). {advice}".strip())
        if not has_logged_wait and elapsed_seconds > 5:
            has_logged_wait = True
            logger.info(f"Waiting for a worker. {advice}".strip())
        time.sleep(0.2)
    raise OocError("The Dask scheduler was lost. Start it, and run the same command to resume.")


def _group_by_host(addresses: Iterable[str]) -> dict[str, list[str]]:
    """Return, for each of `addresses`, the sorted addresses of all workers on its host."""
    addresses_by_host: dict[str, list[str]] = {}
    for address in sorted(addresses):
        addresses_by_host.setdefault(get_address_host(address), []).append(address)
    return {address: group for group in addresses_by_host.values() for address in group}


class _StalledPassError(Exception):
    """Dask will not finish the submitted tasks, so the rest of the pass must be resubmitted."""


class _PlannedTask(NamedTuple):
    worker_address: str
    function: Callable[..., Any]  # `run_map_task` or `run_sum_task`, bound to its function and items
    on_progress: Callable[[float], None]  # takes the number of items completed so far


class _CachedArgument(NamedTuple):
    """A shared argument that stays on the workers between passes."""

    value: Any  # held to prevent the reuse of its id()
    copies: dict[str, TaskRef]  # by worker address
    futures: list[Future]  # Dask deletes the copies when these are released


class ClusterEngine(Engine):
    """Enters `cluster` only at the first pass, so that invalid input is rejected before any wait in a batch queue.

    `worker_timeout` (seconds), `advice` and `raise_if_failed` are the arguments of `wait_for_workers`.
    """

    def __init__(
        self,
        cluster: AbstractContextManager[Client],
        budget: MemoryBudget,
        worker_count: int,
        worker_timeout: float,
        advice: str = "",
        raise_if_failed: Callable[[], None] = lambda: None,
    ) -> None:
        self.budget = budget
        self._cluster = cluster
        self._initial_worker_count = worker_count
        self._worker_timeout = worker_timeout
        self._advice = advice
        self._raise_if_failed = raise_if_failed
        self._exit_stack = ExitStack()
        self._topic = f"ooc-{uuid.uuid4().hex}"  # of the events that workers send to this engine
        self._thread_counts: dict[str, int] = {}  # by worker address
        self._cached_arguments: dict[int, _CachedArgument] = {}  # by id(), least recently used first
        self._remaining_attempts = _MAX_ATTEMPTS
        self._progress_callbacks: dict[Any, Callable[[float], None]] = {}  # by task key

    @cached_property
    def client(self) -> Client:
        """The cluster's client. The first access starts the cluster."""
        client = self._exit_stack.enter_context(self._cluster)
        self._exit_stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
        # The handler runs on the client's thread, and must log to this job's record.
        context = contextvars.copy_context()
        client.subscribe_topic(self._topic, lambda event: context.run(self._handle_worker_event, event))
        self._exit_stack.callback(self._release_workers, client)
        return client

    @property
    def worker_count(self) -> int:
        return max(self._initial_worker_count, len(self._thread_counts))

    def _handle_worker_event(self, event: tuple[float, Sequence[Any]]) -> None:
        """Dispatch a (timestamp, message) that `worker.run_task` sent."""
        match event[1]:
            case ("log", level, text):
                logger.log(level, "%s", text)
            case ("progress", task_key, completed_items):
                if on_progress := self._progress_callbacks.get(task_key):
                    on_progress(completed_items)

    def _wait_for_workers(self) -> dict[str, int]:
        return wait_for_workers(self.client, self._worker_timeout, self._advice, self._raise_if_failed)

    def _refresh_workers(self) -> None:
        """Update the thread count of each worker. Any change is logged, and invalidates the cached arguments."""
        thread_counts = {
            address: min(thread_count, self.budget.thread_count)
            for address, thread_count in self._wait_for_workers().items()
        }
        if thread_counts == self._thread_counts:
            return
        message = f"Workers: {len(thread_counts)}, threads: {sum(thread_counts.values())}"
        if lost_addresses := self._thread_counts.keys() - thread_counts.keys():
            logger.warning(f"{message}; {len(lost_addresses)} left or failed")
        else:
            logger.info(message)
        self._thread_counts = thread_counts
        self._cached_arguments.clear()

    def _execute_map(
        self,
        function: Callable[..., Any],
        items: Sequence[Any],
        shared_arguments: tuple[Any, ...],
        size: PassSize,
        on_result: ResultCallback,
    ) -> None:
        update_progress = begin_pass(len(items), *size)
        pending_indices = dict.fromkeys(range(len(items)))  # an ordered set
        self._remaining_attempts = _MAX_ATTEMPTS
        while pending_indices:  # repeats after a stall, and to rebalance
            self._refresh_workers()
            slots = choose_slots(self._thread_counts, len(pending_indices))
            tasks = []
            item_indices_by_task = []
            for address, indices in _assign_items(list(pending_indices), slots, size):
                task_function = partial(run_map_task, function, [items[index] for index in indices])
                tasks.append(_PlannedTask(address, task_function, partial(update_progress, indices[0])))
                item_indices_by_task.append(indices)

            last_poll_time = time.monotonic()
            task_results = self._run_tasks(tasks, slots, shared_arguments, sum_results=False)
            with contextlib.suppress(_StalledPassError), contextlib.closing(task_results):
                for finished_task_count, (task_index, results) in enumerate(task_results, 1):
                    tasks[task_index].on_progress(len(results))
                    for item_index, result in zip(item_indices_by_task[task_index], results, strict=True):
                        on_result(item_index, result)
                        del pending_indices[item_index]
                    has_backlog = len(tasks) - finished_task_count > _REBALANCE_PENDING_TASKS_PER_SLOT * len(slots)
                    if has_backlog and time.monotonic() - last_poll_time > 1:
                        if len(self.client.nthreads()) >= _REBALANCE_WORKER_RATIO * len(self._thread_counts):
                            break
                        last_poll_time = time.monotonic()

    def _execute_sum(
        self,
        function: Callable[..., None],
        items: Sequence[Any],
        shape: tuple[int, ...],
        shared_arguments: tuple[Any, ...],
        size: PassSize,
    ) -> np.ndarray:
        self._remaining_attempts = _MAX_ATTEMPTS
        while True:  # repeats after a stall
            self._refresh_workers()
            slots = choose_slots(self._thread_counts, len(items))
            update_progress = begin_pass(len(items), *size)
            tasks = []
            for slot_index, item_slice in enumerate(split_range(len(items), len(slots))):
                task_function = partial(run_sum_task, function, items[item_slice], shape=shape)
                tasks.append(_PlannedTask(slots[slot_index], task_function, partial(update_progress, slot_index)))
            with contextlib.suppress(_StalledPassError):
                ((_, total),) = self._run_tasks(tasks, slots, shared_arguments, sum_results=True)
                return total

    def _run_tasks(
        self, tasks: Sequence[_PlannedTask], slots: list[str], shared_arguments: tuple[Any, ...], *, sum_results: bool
    ) -> Generator[tuple[int, Any]]:
        """Yield (task index, result) as `tasks` finish; with `sum_results`, yield only (0, their sum).

        Closing the generator cancels the unfinished tasks.
        """
        futures = self._submit_tasks(tasks, slots, shared_arguments, sum_results=sum_results)
        try:
            yield from self._iterate_results(futures)
        finally:
            self._progress_callbacks.clear()
            for future in futures:
                future.release()

    def _submit_tasks(
        self, tasks: Sequence[_PlannedTask], slots: list[str], shared_arguments: tuple[Any, ...], *, sum_results: bool
    ) -> list[Future]:
        """Submit `tasks` as one graph, and return a future for each, or with `sum_results` one for their sum."""
        graph = TaskGraph()
        addresses = list(dict.fromkeys(slots))
        # An argument with an `identity` is immutable and recurs in later passes, so the workers cache it.
        cacheable = {index: value for index, value in enumerate(shared_arguments) if hasattr(value, "identity")}
        transient_payload = SerializedPayload.from_value(
            [None if index in cacheable else value for index, value in enumerate(shared_arguments)]
        )
        payload_copies: list[Mapping[str, Any]] = []  # for each payload, its copy by worker address
        # The tasks of one slot must share a copy, because a file reader in it keeps its offset between them.
        if len(tasks) <= len(slots) and transient_payload.pickled_bytes.nbytes * len(tasks) < _MAX_INLINE_BYTES:
            payload_copies.append(dict.fromkeys(addresses, transient_payload))
        else:
            payload_copies.append(graph.broadcast_payload(transient_payload, addresses))
        new_arguments: dict[int, tuple[Any, dict[str, TaskRef]]] = {}  # value and copies, by id()
        for value in cacheable.values():
            copies = self._find_cached_copies(value, addresses)
            if copies is None:
                copies = graph.broadcast_payload(SerializedPayload.from_value(value), addresses)
                new_arguments[id(value)] = (value, copies)
            payload_copies.append(copies)

        slot_counts = Counter(slots)
        driver_identity = worker.get_process_identity()
        host_groups = _group_by_host(self._thread_counts)
        task_refs = []
        for address, task_function, on_progress in tasks:
            thread_count = self._thread_counts[address] // slot_counts[address]
            config = TaskConfig(
                self._topic,
                driver_identity,
                __version__,
                self.budget,
                thread_count,
                self.backend,
                host_groups[address].index(address),
                len(host_groups[address]),
                tuple(cacheable),
            )
            function_payload = SerializedPayload.from_value(task_function)
            argument_payloads = [copies[address] for copies in payload_copies]
            task_ref = graph.add_task(address, worker.run_task, config, function_payload, *argument_payloads)
            self._progress_callbacks[task_ref.key] = on_progress
            task_refs.append((address, task_ref))

        result_refs = [graph.reduce_sums(task_refs)] if sum_results else [task_ref for _, task_ref in task_refs]
        result_keys = [ref.key for ref in result_refs]
        copy_keys = [[ref.key for ref in copies.values()] for _, copies in new_arguments.values()]
        result_futures, *copy_futures = self.client.get(graph.to_dask_graph(), [result_keys, *copy_keys], sync=False)
        for (value, copies), futures in zip(new_arguments.values(), copy_futures, strict=True):
            self._cached_arguments[id(value)] = _CachedArgument(value, copies, futures)
        self._cached_arguments = dict(list(self._cached_arguments.items())[-_MAX_CACHED_ARGUMENTS:])
        return result_futures

    def _find_cached_copies(self, value: Any, addresses: list[str]) -> dict[str, TaskRef] | None:
        """Return the copies of `value` and mark it as recently used, or return None if any of `addresses` lacks one."""
        cached_argument = self._cached_arguments.get(id(value))
        if cached_argument is None or not cached_argument.copies.keys() >= set(addresses):
            return None
        self._cached_arguments[id(value)] = self._cached_arguments.pop(id(value))
        return cached_argument.copies

    def _iterate_results(self, futures: list[Future]) -> Iterator[tuple[int, Any]]:
        """Yield (index in `futures`, result) in order of completion, releasing each future."""
        finished_queue = queue.SimpleQueue[Future]()
        pending_indices = {future.key: index for index, future in enumerate(futures)}
        for future in futures:
            future.add_done_callback(finished_queue.put)
        while pending_indices:
            try:
                finished_futures = [finished_queue.get(timeout=1)]
            except queue.Empty:
                self._raise_if_stalled()
                continue
            finished_futures += [finished_queue.get() for _ in range(finished_queue.qsize())]
            for future, result in zip(finished_futures, self._gather_results(finished_futures), strict=True):
                future.release()
                yield pending_indices.pop(future.key), _detach_from_buffer(result)

    def _gather_results(self, futures: list[Future]) -> list[Any]:
        """Fetch the results of the finished `futures`, translating Dask's errors."""

        async def fetch_results() -> list[Any]:
            return await self.client.gather(futures, asynchronous=True)

        event_loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        transfer = asyncio.run_coroutine_threadsafe(fetch_results(), event_loop)
        try:
            while not wait([transfer], timeout=1).done:  # a result may be lost in transit, and recomputed
                self._raise_if_stalled()
            return transfer.result()
        except KilledWorker:
            # The task may not be the cause: if workers reach their wall time together, it fails on each in turn.
            self._remaining_attempts -= 1
            if self._remaining_attempts:
                raise _StalledPassError from None
            raise OocError(
                "One task killed every worker that ran it, most likely for lack of memory. "
                f"Give the workers more memory or fewer threads. {self._advice}".strip()
            ) from None
        except CancelledError as error:
            raise OocError(f"The Dask scheduler cancelled the job ({error}). Run the same command to resume.") from None
        finally:
            transfer.cancel()

    def _raise_if_stalled(self) -> None:
        """Raise _StalledPassError if a worker was lost and no task of ooc is running.

        Once a cluster has had no workers, Dask never gives a new worker the tasks that were assigned to a lost one.
        """
        if self._thread_counts.keys() - self._wait_for_workers().keys():
            with contextlib.suppress(OSError):
                if not any(KEY_MARKER in str(key) for keys in self.client.processing().values() for key in keys):
                    raise _StalledPassError

    def _release_workers(self, client: Client) -> None:
        """Free the job's memory on the workers, which may outlive it."""
        self._cached_arguments.clear()
        if client.status == "running":
            with contextlib.suppress(TimeoutError, CancelledError, OSError):
                client.unsubscribe_topic(self._topic)
                addresses = self._thread_counts.keys() & client.nthreads().keys()
                futures = [
                    client.submit(worker.clear_block_cache, self.backend, workers=address, pure=False)
                    for address in addresses
                ]
                for future in futures:
                    future.exception(timeout=2)

    def close(self) -> None:
        self._exit_stack.close()


def _assign_items(item_indices: list[int], slots: list[str], size: PassSize) -> Iterator[tuple[str, list[int]]]:
    """Split `item_indices` evenly among `slots`, and then into tasks. Yield each task's worker address and indices."""
    total_work, unit = size
    tasks_per_slot = _MAX_TASKS_PER_SLOT
    if unit == "genotypes":
        tasks_per_slot = min(round(total_work / len(slots) / _GENOTYPES_PER_TASK), _MAX_TASKS_PER_SLOT)
    for address, slot_slice in zip(slots, split_range(len(item_indices), len(slots)), strict=True):
        slot_indices = item_indices[slot_slice]
        for task_slice in split_range(len(slot_indices), tasks_per_slot):
            yield address, slot_indices[task_slice]


def _detach_from_buffer(result: Any) -> Any:
    """Copy `result` if it is an array over a network buffer that is read-only, or unaligned, which changes rounding."""
    return np.require(result, requirements=["W", "A"]) if isinstance(result, np.ndarray) else result
