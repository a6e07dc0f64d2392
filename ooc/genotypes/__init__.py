"""Genotypes as blocks: the store, conversion, selection, scaling and products."""
