"""Inner loops of the iterative solvers."""
