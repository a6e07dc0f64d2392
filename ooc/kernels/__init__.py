"""numba and NumPy on one block. No I/O, no Dask."""
