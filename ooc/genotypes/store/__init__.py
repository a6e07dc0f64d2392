"""The Zarr store: reading, writing, conversion and its cache."""
