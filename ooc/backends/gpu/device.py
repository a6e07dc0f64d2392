"""The GPU of this process, and the division of its memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
import triton

from ooc.backends.block_cache import BlockCache
from ooc.errors import InputError, OocError

_MIN_COMPUTE_CAPABILITY = (8, 0)  # for Triton's int8 products
# Fractions of the memory that is free when the device is opened. The remainder is for the thin matrices.
_CACHE_FRACTION = 0.7
_BATCH_FRACTION = 0.1
_INTERPRETER_BYTES = 2**28
# Of one result. PyTorch rounds page-locked allocations up to a power of 2 and keeps them, outside the memory budget.
_MAX_PINNED_BYTES = 2**28


def count_devices() -> int:
    """Return the number of visible GPUs, or 1 in Triton's interpreter. Raise InputError if there is none."""
    if triton.knobs.runtime.interpret:
        return 1
    if not torch.cuda.is_available():
        raise InputError(
            "--device gpu: PyTorch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return torch.cuda.device_count()


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise OocError, with advice, in place of PyTorch's OutOfMemoryError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise OocError(
            "The GPU ran out of memory. Stop other programs on it, or lower --memory for smaller batches."
        ) from None


class Device:
    """One GPU, or the host in Triton's interpreter, with the stripes that it keeps between passes."""

    def __init__(self, index: int, process_count: int) -> None:
        """Open GPU `index`, whose memory `process_count` processes share."""
        if triton.knobs.runtime.interpret:
            self._device = torch.device("cpu")
            free_bytes = _INTERPRETER_BYTES
        else:
            self._device = torch.device("cuda", index)
            if torch.cuda.get_device_capability(index) < _MIN_COMPUTE_CAPABILITY:
                raise InputError(
                    f"--device gpu needs compute capability 8.0 or later, which {torch.cuda.get_device_name(index)} "
                    "lacks. Use --device cpu."
                )
            free_bytes, total_bytes = torch.cuda.mem_get_info(index)
            free_bytes = min(free_bytes, total_bytes // process_count)
        self.cache: BlockCache[Any] = BlockCache(min_loads_to_cache=1)
        self.cache.max_bytes = int(_CACHE_FRACTION * free_bytes)
        self.batch_bytes = int(_BATCH_FRACTION * free_bytes)  # for stripes outside the cache, or for decoded ones
        self._lock = threading.RLock()

    @contextmanager
    def acquire(self) -> Iterator[Self]:
        """Give the calling thread exclusive use of the device, so that memory does not grow with the thread count."""
        device = self._device if self._device.type == "cuda" else -1
        with translate_memory_errors(), self._lock, torch.cuda.device(device):
            yield self

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self._device)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        """Return `tensor` in host memory: up to `_MAX_PINNED_BYTES`, in page-locked memory that PyTorch reuses."""
        is_pinned = self._device.type == "cuda" and tensor.nbytes <= _MAX_PINNED_BYTES
        host_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=is_pinned)
        return host_tensor.copy_(tensor).numpy()

    def release_memory(self) -> None:
        self.cache.clear()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.accelerator.empty_host_cache()
