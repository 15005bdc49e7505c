"""Benchmarks of the PTX emulator and transforms, and of generated machine code."""
