"""Resource limits and the memory budget."""
