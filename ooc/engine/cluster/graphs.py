"""One pass as a Dask graph in which every task is assigned to a worker.

Arguments are broadcast, and sums are reduced, along binary trees: no process sends or receives more than a few copies,
however many workers there are.
"""

import itertools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from ooc.engine.cluster import worker

KEY_MARKER = "-ooc-"  # a substring of every task key


def choose_slots(thread_counts: Mapping[str, int], item_count: int) -> list[str]:
    """Return the sorted worker addresses of up to `item_count` slots, and at least one, chosen round-robin.

    `thread_counts` has the number of slots at each address.
    """
    all_slots = sorted(
        (thread_index, address)
        for address, thread_count in thread_counts.items()
        for thread_index in range(thread_count)
    )
    return sorted(address for _, address in all_slots[: max(item_count, 1)])


class TaskGraph:
    """A builder of one pass's graph."""

    def __init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._tasks: dict[str, Task] = {}
        self._worker_addresses: dict[str, list[str]] = {}  # by task key

    def add_task(self, worker_address: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        key = f"{function.__name__}{KEY_MARKER}{self._name}-{len(self._tasks)}"
        self._tasks[key] = Task(key, function, *arguments)
        self._worker_addresses[key] = [worker_address]
        return TaskRef(key)

    def broadcast_payload(self, payload: worker.SerializedPayload, addresses: Sequence[str]) -> dict[str, TaskRef]:
        """Add tasks that copy `payload` to each of `addresses`, and return the copies by address."""
        copies: list[TaskRef] = []
        for index, address in enumerate(addresses):
            source = copies[(index - 1) // 2] if index else payload  # the parent in a binary tree
            copies.append(self.add_task(address, worker.forward_payload, source))
        return dict(zip(addresses, copies, strict=True))

    def reduce_sums(self, partial_sums: Sequence[tuple[str, TaskRef]]) -> TaskRef:
        """Add tasks that total `partial_sums`, each (worker address, array): first on each worker, then pairwise."""
        terms_by_address: dict[str, list[tuple[str, TaskRef]]] = {}
        for address, array_ref in partial_sums:
            terms_by_address.setdefault(address, []).append((address, array_ref))
        sums = [self._add_sum_task(terms) for terms in terms_by_address.values()]
        while len(sums) > 1:
            sums = [self._add_sum_task(pair) for pair in itertools.batched(sums, 2, strict=False)]
        _, total_ref = sums[0]
        return total_ref

    def _add_sum_task(self, terms: Sequence[tuple[str, TaskRef]]) -> tuple[str, TaskRef]:
        """Return (worker address, sum) for `terms`, which are added on the worker of the first."""
        if len(terms) == 1:
            return terms[0]
        address, _ = terms[0]
        return address, self.add_task(address, worker.sum_arrays, *(array_ref for _, array_ref in terms))

    def to_dask_graph(self) -> HighLevelGraph:
        """Return the graph. Tasks start in insertion order, and run on another worker if the assigned one is lost."""
        priorities = {key: -index for index, key in enumerate(self._tasks)}
        annotations = {"workers": self._worker_addresses.get, "allow_other_workers": True, "priority": priorities.get}
        layer = MaterializedLayer(self._tasks, annotations=annotations)
        return HighLevelGraph({self._name: layer}, {self._name: set()})
