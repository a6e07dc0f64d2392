"""The back end on an NVIDIA GPU. Only `--device gpu` imports it."""
