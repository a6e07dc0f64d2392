"""The hardware that multiplies genotypes by thin matrices."""
