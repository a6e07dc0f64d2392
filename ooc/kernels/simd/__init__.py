"""SIMD vectors and thread barriers for numba."""
