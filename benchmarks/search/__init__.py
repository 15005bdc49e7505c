"""Benchmarks of search strategies, on recorded and synthetic spaces."""
