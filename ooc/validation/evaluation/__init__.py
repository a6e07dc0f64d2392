"""Accuracy metrics and tests on held-out predictions."""
