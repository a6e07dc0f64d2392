"""Splits, nesting, tuning, stacking and metrics."""
