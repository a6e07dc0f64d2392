"""Prediction error variances of a GBLUP, as a quadratic form in a sample's genotypes."""
