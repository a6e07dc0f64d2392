"""Folds and their nesting."""
