"""Combining models on their inner predictions."""
