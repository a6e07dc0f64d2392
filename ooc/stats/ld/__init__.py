"""Linkage disequilibrium."""
