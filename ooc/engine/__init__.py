"""Running tasks on Dask within a memory budget."""
