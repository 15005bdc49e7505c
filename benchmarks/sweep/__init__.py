"""Benchmarks of sweeps: allocating time, keeping devices busy, finding regressions and surviving faults."""
