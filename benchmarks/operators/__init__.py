"""Benchmarks of tuned and generated operators, beside libraries and other compilers."""
