"""Quality control and Bayesian regression for GWAS summary statistics."""
