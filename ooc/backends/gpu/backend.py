"""`Backend` on one GPU for each process."""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from ooc.backends.block_cache import BLOCK_CACHE
from ooc.backends.gpu.device import Device, count_devices, translate_memory_errors
from ooc.backends.gpu.packed import PackedGenotypes, PackedStripe, ScaledGenotypes, ScaledStripe
from ooc.backends.protocol import StripeSource
from ooc.kernels.blocks import Block, BlockMoments, as_float32
from ooc.kernels.gpu import pair_distances
from ooc.kernels.gpu.fixed_point import PANEL_WIDTH
from ooc.kernels.products import king

_BYTES_PER_CODE_AND_COLUMN = 96  # of a product's sums or weights, with temporaries

_device: Device | None = None
_device_lock = threading.Lock()


def _get_device() -> Device:
    assert _device is not None, "call select_device first"
    return _device


def _load_stripe(stripes: StripeSource, index: int) -> PackedStripe:
    """Return stripe `index` from the device's cache, or read and upload it."""
    device = _get_device()
    return device.cache.get_or_load(
        stripes.key, index, lambda: PackedStripe.from_block(stripes[index], device), stripes.nbytes
    )


def _load_stripes(stripe_indices: Sequence[int], stripes: StripeSource) -> Iterator[PackedStripe]:
    """Yield the stripes from the device's cache, or read and upload about one batch of them at a time."""
    device = _get_device()
    stripe_bytes = stripes.nbytes * (stripes.get_variant_slice(0).stop / len(stripes.center))
    load_stripe = functools.partial(_load_stripe, stripes)
    for batch in itertools.batched(stripe_indices, max(1, int(device.batch_bytes / 2 / stripe_bytes))):  # noqa: B911
        yield from device.cache.get_all(stripes.key, batch) or stripes.map_indices(load_stripe, batch)


def _group_stripes(
    stripe_indices: Sequence[int], stripes: StripeSource, column_count: int
) -> Iterator[list[PackedStripe]]:
    """Group consecutive stripes of one encoding, as many as one product of `column_count` columns can take."""
    device = _get_device()
    cached_stripes = device.cache.get_all(stripes.key, stripe_indices)
    bytes_per_code = _BYTES_PER_CODE_AND_COLUMN * max(column_count, PANEL_WIDTH)
    group: list[PackedStripe] = []
    group_bytes = 0
    for stripe in cached_stripes or _load_stripes(stripe_indices, stripes):
        stripe_bytes = bytes_per_code * stripe.variant_count * stripe.encoding.code_count
        if not cached_stripes:
            stripe_bytes += stripe.nbytes
        if group and (stripe.encoding != group[0].encoding or group_bytes + stripe_bytes > device.batch_bytes):
            yield group
            group = []
            group_bytes = 0
        group.append(stripe)
        group_bytes += stripe_bytes
    yield group


def _upload_scaling(stripe_indices: Sequence[int], stripes: StripeSource) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the centers and the scales of the variants of `stripe_indices`, each as float64 (variants, 1)."""
    first_slice = stripes.get_variant_slice(stripe_indices[0])
    variants: slice | np.ndarray = slice(first_slice.start, stripes.get_variant_slice(stripe_indices[-1]).stop)
    if stripe_indices[-1] - stripe_indices[0] >= len(stripe_indices):
        variants = np.r_[*map(stripes.get_variant_slice, stripe_indices)]
    device = _get_device()
    return device.upload(stripes.center[variants, None]), device.upload(stripes.scale[variants, None])


def _iterate_matrices(
    stripe_indices: Sequence[int], stripes: StripeSource, column_count: int
) -> Iterator[tuple[ScaledGenotypes, slice]]:
    """Yield Z in parts, each with its variant range among the variants of `stripe_indices`."""
    center, scale = _upload_scaling(stripe_indices, stripes)
    start = 0
    for group in _group_stripes(stripe_indices, stripes, column_count):
        variants = slice(start, start + sum(stripe.variant_count for stripe in group))
        packed = PackedGenotypes.from_stripes(group, _get_device())
        yield ScaledGenotypes(packed, center[variants], scale[variants]), variants
        start = variants.stop


def _download_sum(terms: Iterable[torch.Tensor]) -> np.ndarray:
    return _get_device().download(functools.reduce(torch.Tensor.add_, terms))


@dataclass(frozen=True)
class GpuBackend:
    """Implements `Backend` with one task for each worker, whose threads read the stripes that are not on the GPU."""

    column_width: ClassVar[int] = PANEL_WIDTH
    host_bytes: ClassVar[int] = 1500 * 10**6
    is_exclusive: ClassVar[bool] = True

    def select_device(self, host_rank: int, host_worker_count: int) -> None:
        global _device
        with _device_lock:
            if _device is None:
                device_count = count_devices()
                _device = Device(host_rank % device_count, process_count=-(-host_worker_count // device_count))

    def correlate(self, stripe_indices: Sequence[int], stripes: StripeSource, columns: np.ndarray) -> np.ndarray:
        with _get_device().acquire() as device:
            device_columns = device.upload(columns)
            parts = _iterate_matrices(stripe_indices, stripes, columns.shape[1])
            return device.download(torch.cat([matrix.correlate(device_columns) for matrix, _ in parts]))

    def add_product(
        self, stripe_indices: Sequence[int], stripes: StripeSource, weights: np.ndarray, out: np.ndarray
    ) -> None:
        with _get_device().acquire() as device:
            parts = _iterate_matrices(stripe_indices, stripes, weights.shape[1])
            terms = (matrix.combine(device.upload(weights[variants])) for matrix, variants in parts)
            stripes.add_arrays(out, [_download_sum(terms)])

    def add_gram_product(
        self,
        stripe_indices: Sequence[int],
        stripes: StripeSource,
        columns: np.ndarray,
        variant_mask: np.ndarray | None,
        out: np.ndarray,
    ) -> None:
        with _get_device().acquire() as device:
            device_columns = device.upload(columns)

            def multiply_part(matrix: ScaledGenotypes, variants: slice) -> torch.Tensor:
                weights = matrix.correlate(device_columns)
                if variant_mask is not None:
                    weights *= device.upload(variant_mask[variants])
                return matrix.combine(weights)

            parts = _iterate_matrices(stripe_indices, stripes, columns.shape[1])
            stripes.add_arrays(out, [_download_sum(itertools.starmap(multiply_part, parts))])

    def compute_moments(
        self, block: Block, columns: np.ndarray, square_indices: Sequence[int] | None = None
    ) -> BlockMoments:
        with _get_device().acquire() as device:
            device_columns = device.upload(as_float32(columns))
            moments = device_columns.new_zeros(3, block.n_variants, columns.shape[1], dtype=torch.float64)
            for samples, values, is_missing in ScaledStripe.from_block(block, device).iterate_tiles():
                moments += torch.stack([values, values.square(), is_missing]) @ device_columns[samples]
            return BlockMoments(*moments.cpu().numpy())

    def add_scores(self, weighted_blocks: Sequence[tuple[Block, np.ndarray, np.ndarray]], out: np.ndarray) -> None:
        with _get_device().acquire() as device:

            def score_block(block: Block, alt_weights: np.ndarray, missing_scores: np.ndarray) -> torch.Tensor:
                packed = PackedGenotypes.from_stripes([PackedStripe.from_block(block, device)], device)
                return packed.sum_by_sample(device.upload(alt_weights).double(), device.upload(missing_scores).double())

            out += _download_sum(itertools.starmap(score_block, weighted_blocks))

    def compute_variant_gram(self, block: Block) -> np.ndarray:
        with _get_device().acquire() as device:
            return ScaledStripe.from_block(block, device).compute_gram()

    def compute_stripe_gram(self, stripe_index: int, stripes: StripeSource) -> np.ndarray:
        with translate_memory_errors():  # without the lock, so that threads read and upload concurrently
            packed = _load_stripe(stripes, stripe_index)
        with _get_device().acquire() as device:
            center, scale = _upload_scaling([stripe_index], stripes)
            return ScaledStripe(packed, center[:, 0], scale[:, 0], device).compute_gram()

    def compute_gram_tile(self, block_pairs: Iterable[tuple[Block, Block]], diagonal_offset: int) -> np.ndarray:
        total: torch.Tensor | None = None
        for rows, columns in block_pairs:
            with _get_device().acquire() as device:
                term = (
                    ScaledStripe.from_block(rows, device).decode().T @ ScaledStripe.from_block(columns, device).decode()
                )
                total = term.double() if total is None else total.add_(term)
        assert total is not None, "block_pairs is empty"
        return total.float().cpu().numpy()

    def add_king_distances(
        self, block_pairs: Iterable[tuple[Block, Block]], diagonal_offset: int, out: np.ndarray, include_calls: bool
    ) -> None:
        code_distances = king.compute_code_distances(include_calls)
        total: torch.Tensor | None = None
        for blocks in block_pairs:
            with _get_device().acquire() as device:
                rows, columns = (PackedStripe.from_block(block, device).rows for block in blocks)
                if total is None:
                    total = rows.new_zeros(rows.shape[1], columns.shape[1], dtype=torch.int32)
                pair_distances.add_distances(rows, columns, code_distances, total)
        if total is not None:
            panels = total.view(-1, king.ROWS_PER_PANEL, total.shape[1]).transpose(1, 2)
            out += panels[: out.shape[0], : out.shape[1]].contiguous().cpu().numpy()

    def clear_cache(self) -> None:
        BLOCK_CACHE.clear()
        if _device is not None:
            _device.release_memory()
