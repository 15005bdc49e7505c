"""Benchmarks of tuning and checking Triton kernels."""
