"""Packing, unpacking and counting calls and dosages."""
