"""Benchmarks of tuning: checks, noise, start-up, and costs as the store grows."""
