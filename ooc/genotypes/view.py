"""Define `Genotypes`: a scaled selection of a source's samples and variants, with passes over it."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd

from ooc.backends.partition import split_range
from ooc.backends.protocol import Backend
from ooc.engine.base import Engine, PassSize
from ooc.engine.binding import EngineBinding
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import get_driver_thread_count, use_engine
from ooc.engine.tasks import send_heartbeat
from ooc.engine.thread_pool import add_arrays
from ooc.genotypes.selection import Selector, find_sample_indices, find_variant_indices
from ooc.genotypes.source import BlockSource
from ooc.genotypes.stripes import Stripes
from ooc.kernels.blocks import as_float32

if TYPE_CHECKING:
    import dask.array

_MAX_STREAMED_TASKS = 256  # of `map_and_sum_stripes`, each of which returns a partial sum
_TASKS_PER_SLOT = 4
_StripeItem = tuple[int, list[np.ndarray]]  # a stripe index, and its rows of each per-variant array
type DaskArray = dask.array.Array  # an alias is not evaluated when a notebook shows the signature


def _apply_to_stripe[T](item: _StripeItem, function: Callable[..., T], stripes: Stripes, *shared_arguments: Any) -> T:
    stripe_index, variant_arrays = item
    return function(stripes[stripe_index], *variant_arrays, *shared_arguments)


def _accumulate_stripe(
    item: _StripeItem, out: np.ndarray, function: Callable[..., None], stripes: Stripes, *shared_arguments: Any
) -> None:
    stripe_index, variant_arrays = item
    function(stripes[stripe_index], *variant_arrays, out, *shared_arguments)


def _map_and_accumulate_stripes[T](
    items: Sequence[_StripeItem], function: Callable[..., T], shape: tuple[int, ...], stripes: Stripes, *arguments: Any
) -> tuple[list[T], np.ndarray]:
    out = np.zeros(shape)
    results = []
    for stripe_index, variant_arrays in items:
        results.append(function(stripes[stripe_index], *variant_arrays, out, *arguments))
        send_heartbeat(len(results) / len(items))
    return results, out


def _correlate_stripes(stripe_indices: range, backend: Backend, stripes: Stripes, columns: np.ndarray) -> np.ndarray:
    return backend.correlate(stripe_indices, stripes, columns)


def _add_product(item: tuple[range, np.ndarray], out: np.ndarray, backend: Backend, stripes: Stripes) -> None:
    stripe_indices, weights = item
    backend.add_product(stripe_indices, stripes, weights, out)


def _add_gram_product(
    item: tuple[range, np.ndarray | None], out: np.ndarray, backend: Backend, stripes: Stripes, columns: np.ndarray
) -> None:
    stripe_indices, variant_mask = item
    backend.add_gram_product(stripe_indices, stripes, columns, variant_mask, out)


def _decode_stripe(stripes: Stripes, stripe_index: int) -> np.ndarray:
    return stripes[stripe_index].decode(np.nan)


@dataclass(frozen=True, eq=False, repr=False)
class Genotypes:
    """A lazy (samples, variants) matrix Z = (copies of ALT - center) * scale, with 0 for a missing call.

    Selecting and scaling read no genotypes. Until it is scaled, Z holds the copies of ALT.
    """

    source: BlockSource
    sample_indices: np.ndarray
    variant_indices: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    _binding: EngineBinding = field(default_factory=EngineBinding)  # shared with all derived views
    _is_streamed: bool = False  # see `stream`

    @classmethod
    def from_source(cls, source: BlockSource) -> Self:
        """Return an unscaled view of all samples and variants of `source`."""
        variant_count = len(source.variants)
        return cls(
            source,
            np.arange(len(source.samples)),
            np.arange(variant_count),
            np.zeros(variant_count),
            np.ones(variant_count),
        )

    def __repr__(self) -> str:
        return f"<Genotypes: {self.n_samples:,} samples x {self.n_variants:,} variants from {self.source.name}>"

    @property
    def n_samples(self) -> int:
        return len(self.sample_indices)

    @property
    def n_variants(self) -> int:
        return len(self.variant_indices)

    @property
    def ploidy(self) -> int:
        """The copies of a chromosome in a sample. Unscaled genotypes are the copies of ALT times 2 / ploidy."""
        return self.source.ploidy

    @property
    def has_all_samples(self) -> bool:
        """Whether the selection is all samples of the source, in the source's order."""
        return np.array_equal(self.sample_indices, np.arange(len(self.source.samples)))

    @cached_property
    def samples(self) -> pd.DataFrame:
        """The table of selected samples, with the columns FID, IID and sex."""
        return self.source.samples.iloc[self.sample_indices].reset_index(drop=True)

    @cached_property
    def variants(self) -> pd.DataFrame:
        """The table of selected variants, with the columns chrom, pos, id, ref and alt."""
        table = self.source.variants
        return table if self.n_variants == len(table) else table.iloc[self.variant_indices].reset_index(drop=True)

    @cached_property
    def stripes(self) -> Stripes:
        """The sequence of blocks, for tasks that iterate over them in a custom order."""
        sample_indices = None if self.has_all_samples else self.sample_indices
        reader, reader_indices, is_streamed = self.source.select_reader(self.variant_indices, self._is_streamed)
        return Stripes(
            reader,
            sample_indices,
            self.n_samples,
            self.variant_indices,
            self.center,
            self.scale,
            reader_indices,
            is_streamed,
        )

    def stream(self, is_streamed: bool = True) -> Self:
        """Return a view that, like its selections, decodes the original files in each pass instead of converting them.

        This suits a job of one pass. A store, or an earlier conversion of the selected variants, is still used.
        """
        if is_streamed == self._is_streamed:
            return self
        return replace(self, _is_streamed=is_streamed)

    def select(self, samples: Selector = slice(None), variants: Selector = slice(None)) -> Self:
        """Return a view of `samples` and `variants`, each given as IDs, a mask, indices or a slice.

        Samples come in the order given, and may be a DataFrame of IID and FID. Variants keep their order and scaling.
        """
        sample_indices = find_sample_indices(samples, self.n_samples, lambda: self.samples)
        variant_indices = find_variant_indices(variants, self.n_variants, lambda: self.variants)
        if (np.diff(variant_indices) <= 0).any():
            raise ValueError("Variants must be selected in ascending order, each once.")
        return type(self)(
            self.source,
            self.sample_indices[sample_indices],
            self.variant_indices[variant_indices],
            self.center[variant_indices],
            self.scale[variant_indices],
            self._binding,
            self._is_streamed,
        )

    def get_source_view(self) -> Self:
        """Return an unscaled view of all samples and variants of the source, bound to the same engine."""
        return self.from_source(self.source).bind_engine(self._binding)

    def with_scaling(self, center: np.ndarray, scale: np.ndarray) -> Self:
        """Return a view whose scaling is replaced by `center` and `scale`, both of shape (variants,)."""
        return replace(self, center=np.array(center, float), scale=np.array(scale, float))

    def standardised(self, frequency: np.ndarray) -> Self:
        """Return a view of z = (x - 2p) / sqrt(4p(1 - p) / ploidy), for ALT's `frequency` p; 0 if monomorphic."""
        variance = 4 * frequency * (1 - frequency) / self.ploidy
        scale = np.divide(1, np.sqrt(variance), out=np.zeros(self.n_variants), where=variance > 0)
        return self.with_scaling(np.nan_to_num(2 * frequency), scale)

    def bind_engine(self, binding: EngineBinding) -> Self:
        """Return a copy that, like the views derived from it, uses the engine of `binding` until its job ends."""
        bound = copy.copy(self)  # unlike `replace`, keeps the cached tables and stripes
        object.__setattr__(bound, "_binding", binding)
        return bound

    def use_engine(self) -> AbstractContextManager[Engine]:
        """Return a context manager for the bound engine, or for the ambient one if no running job is bound."""
        engine = self._binding.engine
        return use_engine() if engine is None else nullcontext(engine)

    def get_memory_budget(self) -> MemoryBudget:
        """Return the engine's current memory budget."""
        with self.use_engine() as engine:
            return engine.budget

    def get_column_width(self) -> int:
        """Return the number of columns that the back end multiplies at once. Batch sizes should be multiples of it."""
        with self.use_engine() as engine:
            return engine.backend.column_width

    def map_stripes[T](
        self, function: Callable[..., T], *shared_arguments: Any, by_variant: Sequence[np.ndarray] = ()
    ) -> list[T]:
        """Return `function(block, *variant_arrays, *shared_arguments)` for each stripe, in one pass.

        `variant_arrays` are the stripe's rows of each array in `by_variant`.
        """
        with self.use_engine() as engine:
            return engine.map(
                _apply_to_stripe,
                self._split_by_stripe(by_variant),
                function,
                self.stripes,
                *shared_arguments,
                size=self.pass_size,
            )

    def sum_stripes(
        self,
        function: Callable[..., None],
        shape: tuple[int, ...],
        *shared_arguments: Any,
        by_variant: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Return a float64 array `out` of `shape`, accumulated in one pass.

        For each stripe, `function(block, *variant_arrays, out, *shared_arguments)` adds to `out`. `variant_arrays` are
        the stripe's rows of each array in `by_variant`.
        """
        with self.use_engine() as engine:
            items = self._split_by_stripe(by_variant)
            return engine.sum(
                _accumulate_stripe, items, shape, function, self.stripes, *shared_arguments, size=self.pass_size
            )

    def map_and_sum_stripes[T](
        self,
        function: Callable[..., T],
        shape: tuple[int, ...],
        *shared_arguments: Any,
        by_variant: Sequence[np.ndarray] = (),
    ) -> tuple[list[T], np.ndarray]:
        """Return the value of `function` for each stripe, and the sum that `sum_stripes` returns, in one pass."""
        with self.use_engine() as engine:
            items = self._split_by_stripe(by_variant)
            affordable_count = engine.budget.work_bytes // (16 * int(np.prod(shape)))
            # A stream's stripes take long, and some of its formats are read fastest in order.
            max_task_count = _MAX_STREAMED_TASKS if self.stripes.is_streamed else _TASKS_PER_SLOT * engine.slot_count
            task_count = max(engine.slot_count, min(max_task_count, affordable_count))
            tasks = [items[item_slice] for item_slice in split_range(len(items), task_count)]
            outputs = engine.map(
                _map_and_accumulate_stripes,
                tasks,
                function,
                shape,
                self.stripes,
                *shared_arguments,
                size=self.pass_size,
            )
            total = np.zeros(shape)
            add_arrays(total, [partial_sum for _, partial_sum in outputs], get_driver_thread_count())
        return [result for results, _ in outputs for result in results], total

    @property
    def pass_size(self) -> PassSize:
        """The amount of work in one pass and its unit, for progress reports."""
        return self.n_samples * self.n_variants, "genotypes"

    def _split_by_stripe(self, by_variant: Sequence[np.ndarray]) -> list[_StripeItem]:
        stripes = self.stripes
        return [
            (index, [array[stripes.get_variant_slice(index)] for array in by_variant]) for index in range(len(stripes))
        ]

    def _split_stripes(self, engine: Engine) -> list[range]:
        """Return the stripe indices of each task of a product.

        One task for each worker lets the back end balance its threads, however few stripes there are. Stripes that
        are read in every pass get a task each, so that no thread waits for another's read.
        """
        stripes = self.stripes
        is_cached = not stripes.is_streamed and stripes.nbytes <= engine.worker_count * engine.budget.block_cache_bytes
        has_worker_tasks = engine.backend.is_exclusive or (is_cached and engine.budget.thread_count > 1)
        indices = range(len(stripes))
        task_count = engine.worker_count if has_worker_tasks else len(indices)
        return [indices[part] for part in split_range(len(indices), task_count) if indices]

    def _split_by_task(self, engine: Engine, by_variant: np.ndarray | None) -> list[tuple[range, Any]]:
        """Return the stripe indices of each task of a product, with their rows of `by_variant` if it is given."""
        offsets = self.stripes.offsets
        return [
            (indices, None if by_variant is None else by_variant[offsets[indices.start] : offsets[indices.stop]])
            for indices in self._split_stripes(engine)
        ]

    def correlate(self, columns: np.ndarray, order: Literal["C", "F"] = "C") -> np.ndarray:
        """Return Z'V as float64 (variants, k) in the memory layout `order`, for V = `columns` of shape (samples, k)."""
        self._check_row_count(columns, self.n_samples)
        out = np.empty((self.n_variants, columns.shape[1]), order=order)
        if not self.n_variants:
            return out
        with self.use_engine() as engine:
            backend = engine.backend
            tasks = self._split_stripes(engine)
            column_bytes = 4 * self.n_samples + 8 * self.n_variants
            for batch in engine.budget.split_into_batches(columns.shape[1], column_bytes, backend.column_width):
                products = engine.map(
                    _correlate_stripes, tasks, backend, self.stripes, as_float32(columns[:, batch]), size=self.pass_size
                )
                if products[0].shape == out.shape:
                    return np.require(products[0], requirements=[order, "W"])
                np.concatenate(products, out=out[:, batch])
        return out

    def combine(self, weights: np.ndarray) -> np.ndarray:
        """Return ZW as float64 (samples, k), for W = `weights` of shape (variants, k). Rows of zeros cost little."""
        self._check_row_count(weights, self.n_variants)

        def run_pass(engine: Engine, batch: slice, shape: tuple[int, int]) -> np.ndarray:
            items = self._split_by_task(engine, as_float32(weights[:, batch]))
            return engine.sum(_add_product, items, shape, engine.backend, self.stripes, size=self.pass_size)

        return self._sum_in_batches(weights.shape[1], run_pass)

    def compute_gram_product(self, columns: np.ndarray, variant_mask: np.ndarray | None = None) -> np.ndarray:
        """Return ZZ'V as float64 (samples, k), for V = `columns` of shape (samples, k), reading the genotypes once.

        With `variant_mask`, bool (variants, k), each column's Z has only the variants of that column of the mask.
        """
        self._check_row_count(columns, self.n_samples)

        def run_pass(engine: Engine, batch: slice, shape: tuple[int, int]) -> np.ndarray:
            items = self._split_by_task(engine, None if variant_mask is None else variant_mask[:, batch])
            shared_arguments = engine.backend, self.stripes, as_float32(columns[:, batch])
            return engine.sum(_add_gram_product, items, shape, *shared_arguments, size=self.pass_size)

        return self._sum_in_batches(columns.shape[1], run_pass)

    def _sum_in_batches(
        self, column_count: int, run_pass: Callable[[Engine, slice, tuple[int, int]], np.ndarray]
    ) -> np.ndarray:
        """Return a (samples, column_count) sum, in as few passes as the budget allows. Each thread holds a copy."""
        with self.use_engine() as engine:
            column_bytes = self.n_samples * (8 * engine.budget.thread_count + 4) + 4 * self.n_variants
            batches = engine.budget.split_into_batches(column_count, column_bytes, engine.backend.column_width)
            if len(batches) == 1:
                return run_pass(engine, batches[0], (self.n_samples, column_count))
            out = np.empty((self.n_samples, column_count))
            for batch in batches:
                out[:, batch] = run_pass(engine, batch, (self.n_samples, batch.stop - batch.start))
            return out

    @staticmethod
    def _check_row_count(matrix: np.ndarray, row_count: int) -> None:
        if matrix.ndim != 2 or len(matrix) != row_count:  # the kernels do not check bounds
            raise ValueError(f"Expected a matrix with {row_count} rows, not one of shape {matrix.shape}.")

    def to_dask(self) -> DaskArray:
        """Return a lazy float32 (variants, samples) array of Z, with NaN for missing calls."""
        import dask
        import dask.array

        stripes = dask.delayed(self.stripes, traverse=False)
        lengths = np.diff(self.stripes.offsets).tolist()
        return dask.array.concatenate(
            [
                dask.array.from_delayed(
                    dask.delayed(_decode_stripe)(stripes, index), (length, self.n_samples), np.float32
                )
                for index, length in enumerate(lengths)
            ]
        )
