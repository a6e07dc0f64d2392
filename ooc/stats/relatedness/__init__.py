"""Pairwise relationships, kinship and families."""
