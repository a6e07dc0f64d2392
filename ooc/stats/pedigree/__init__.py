"""Relationships from a pedigree, alone or combined with genotypes."""
