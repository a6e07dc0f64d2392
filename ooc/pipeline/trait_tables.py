"""Per-trait result tables that grow in segments, and move to a temporary file when they exceed their memory limit."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd


class TraitTables(Mapping[str, pd.DataFrame]):
    """Maps each of `trait_names` to a table: the columns of `variants`, then that trait's numeric statistics.

    Statistics beyond `max_bytes` go to an unnamed file in `directory`, and are read again on each access.
    """

    variants: pd.DataFrame  # must be set before a table is read

    def __init__(self, trait_names: Iterable[str], max_bytes: int, directory: Path | None) -> None:
        # By trait and column, each segment's values or their offset in the file.
        self._segments: dict[str, dict[str, list[np.ndarray | int]]] = {name: {} for name in trait_names}
        self._available_bytes = max_bytes
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()

    def append_rows(self, trait_name: str, statistics: Mapping[str, np.ndarray]) -> None:
        """Append the columns `statistics`, which describe the next variants, to the table of `trait_name`."""
        for column_name, values in statistics.items():
            self._segments[trait_name].setdefault(column_name, []).append(self._store_values(values))

    def _store_values(self, values: np.ndarray) -> np.ndarray | int:
        if values.nbytes <= self._available_bytes:
            self._available_bytes -= values.nbytes
            return values.copy()  # a view would retain the statistics of other columns
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 (open as long as this object)
            weakref.finalize(self, self._file.close)
        with self._file_lock:
            offset = self._file.seek(0, 2)
            np.save(self._file, values)
        return offset

    def _load_values(self, segment: np.ndarray | int) -> np.ndarray:
        if isinstance(segment, np.ndarray):
            return segment
        assert self._file is not None
        with self._file_lock:
            self._file.seek(segment)
            return np.load(self._file)

    def read_column(self, trait_name: str, column_name: str) -> np.ndarray:
        """Return one statistic of `trait_name` for all variants."""
        return np.concatenate([self._load_values(segment) for segment in self._segments[trait_name][column_name]])

    def __getitem__(self, trait_name: str) -> pd.DataFrame:
        return self.variants.assign(**{name: self.read_column(trait_name, name) for name in self._segments[trait_name]})

    def __iter__(self) -> Iterator[str]:
        return iter(self._segments)

    def __len__(self) -> int:
        return len(self._segments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a dict, since the file cannot be pickled."""
        return dict, (list(self.items()),)
