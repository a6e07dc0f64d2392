"""Traits, covariates and their design matrix."""
