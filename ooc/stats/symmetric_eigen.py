"""Eigendecompositions of float32 matrices that run concurrently. SciPy's wrappers hold the GIL; NumPy uses float64."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numba.extending import get_cython_function_address


@functools.cache
def _load_ssyevd() -> Callable[..., None]:
    address = get_cython_function_address("scipy.linalg.cython_lapack", "ssyevd")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 11)(address)


def diagonalize_in_place(matrix: np.ndarray, *, with_vectors: bool) -> np.ndarray:
    """Return the ascending eigenvalues of the symmetric, C-contiguous float32 `matrix`, which is overwritten.

    If `with_vectors` is set, its rows become the eigenvectors, and the workspace is twice its size.
    """
    assert matrix.dtype == np.float32 and matrix.flags.carray and matrix.shape == (len(matrix),) * 2
    size = len(matrix)
    eigenvalues = np.empty(size, np.float32)
    work = np.empty(1 + 128 * size + (2 * size**2 if with_vectors else 0), np.float32)  # for blocks of 64 columns
    integer_work = np.empty(3 + 5 * size, np.intc)
    status = ctypes.c_int()
    _load_ssyevd()(
        b"V" if with_vectors else b"N",
        b"L",
        ctypes.byref(ctypes.c_int(size)),
        matrix.ctypes.data,
        ctypes.byref(ctypes.c_int(max(size, 1))),
        eigenvalues.ctypes.data,
        work.ctypes.data,
        ctypes.byref(ctypes.c_int(len(work))),
        integer_work.ctypes.data,
        ctypes.byref(ctypes.c_int(len(integer_work))),
        ctypes.byref(status),
    )
    if status.value:
        raise np.linalg.LinAlgError(f"LAPACK's ssyevd returned status {status.value} for {size} rows.")
    return eigenvalues
