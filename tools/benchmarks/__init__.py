"""Benchmarks of ooc against peer programs. `tools/bench` runs this package; rows.py defines the benchmarks."""
