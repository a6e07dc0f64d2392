"""The per-process cache of genotype blocks between passes."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

_MIN_LOADS_TO_CACHE = 3  # caching costs about one extra read, which is a net loss with only two passes
_MIN_CACHED_FRACTION = 0.25  # of a dataset. Caching less would fill the memory and save few reads


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


@dataclass
class _DatasetEntry[Array]:
    """The cached arrays and access history of one dataset, by block index. Times are ticks of a logical clock."""

    arrays: dict[int, Array] = field(default_factory=dict)
    load_counts: Counter[int] = field(default_factory=Counter)
    access_times: dict[int, int] = field(default_factory=dict)
    last_access_time: int = 0
    was_evicted_as_idle: bool = False
    is_reused: bool = False  # see `BlockCache.expect_reuse`


class BlockCache[Array: _Sized]:
    """Caches the blocks of datasets that are read in repeated passes, up to `max_bytes` in total.

    Passes are cyclic, so LRU would evict the block that is needed next. Instead a dataset caches the blocks that fit
    and streams the rest, and only other datasets' blocks are evicted for it. A dataset is also evicted if it was idle
    for a whole pass over another, but only once: being cached again shows that it is still in use.
    """

    def __init__(self, min_loads_to_cache: int = _MIN_LOADS_TO_CACHE) -> None:
        self._min_loads_to_cache = min_loads_to_cache
        self._lock = threading.Lock()
        self.max_bytes = 0
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._entries: dict[Hashable, _DatasetEntry[Array]] = {}
            self._cached_bytes = 0
            self._clock = 0

    def expect_reuse(self, key: Hashable) -> None:
        """Cache the blocks of the dataset `key` from their next load, because many passes over it will follow."""
        with self._lock:
            self._entries.setdefault(key, _DatasetEntry()).is_reused = True

    def get_all(self, key: Hashable, indices: Sequence[int]) -> list[Array] | None:
        """Return the blocks `indices` of the dataset `key` if all are cached, and otherwise None."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or not all(index in entry.arrays for index in indices):
                return None
            self._clock += 1
            entry.last_access_time = self._clock
            entry.access_times |= dict.fromkeys(indices, self._clock)
            return [entry.arrays[index] for index in indices]

    def get_or_load(self, key: Hashable, index: int, load: Callable[[], Array], total_bytes: int = 0) -> Array:
        """Return block `index` of the dataset `key`, calling `load` on a miss. `total_bytes` is the dataset's size."""
        with self._lock:
            entry = self._entries.setdefault(key, _DatasetEntry())
            previous_access_time = entry.access_times.get(index, 0)
            self._clock += 1
            entry.access_times[index] = entry.last_access_time = self._clock
            if index in entry.arrays:
                return entry.arrays[index]
            entry.load_counts[index] += 1
            is_reused = entry.is_reused or entry.load_counts[index] >= self._min_loads_to_cache
            should_cache = is_reused and self.max_bytes >= _MIN_CACHED_FRACTION * total_bytes
            if should_cache:
                self._evict_idle_datasets(previous_access_time)
        array = load()
        if should_cache:
            with self._lock:
                for other_entry in self._entries.values():
                    if other_entry is not entry:
                        self._evict_blocks(other_entry, self.max_bytes - array.nbytes)
                if index not in entry.arrays and self._cached_bytes + array.nbytes <= self.max_bytes:
                    entry.arrays[index] = array
                    self._cached_bytes += array.nbytes
        return array

    def _evict_idle_datasets(self, idle_since: int) -> None:
        for entry in self._entries.values():
            if entry.arrays and entry.last_access_time < idle_since and not entry.was_evicted_as_idle:
                entry.was_evicted_as_idle = True
                self._evict_blocks(entry, 0)

    def _evict_blocks(self, entry: _DatasetEntry[Array], target_bytes: int) -> None:
        """Evict blocks of `entry` until the whole cache holds at most `target_bytes`, or `entry` is empty."""
        while entry.arrays and self._cached_bytes > target_bytes:
            _, array = entry.arrays.popitem()
            self._cached_bytes -= array.nbytes


BLOCK_CACHE: BlockCache[np.ndarray] = BlockCache()
