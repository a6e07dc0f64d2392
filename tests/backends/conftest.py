"""The GPU back end: on a GPU if there is one, or else in Triton's interpreter."""

import importlib.util
import os

import pytest

from tests.conftest import skip_or_fail


@pytest.fixture(scope="module")
def gpu_backend():
    if not importlib.util.find_spec("torch"):
        skip_or_fail("the extra ooc[gpu] is not installed")
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined, here and in worker processes
    from ooc.backends.gpu.backend import GpuBackend

    backend = GpuBackend()
    backend.select_device(0, 1)
    yield backend
    backend.clear_cache()
