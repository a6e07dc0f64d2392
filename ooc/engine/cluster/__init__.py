"""The engine on Dask workers."""
