"""Readers of published weights and GWAS results."""
