"""Bayesian regression with a mixture-of-normals prior."""
