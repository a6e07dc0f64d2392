"""Predictors fitted on GWAS summary statistics."""
