"""Readers of VCF, BCF and VCF Zarr."""
