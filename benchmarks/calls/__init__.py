"""Benchmarks of what a call of a winner costs the host."""
