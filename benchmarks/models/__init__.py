"""Benchmarks of compiled ONNX models."""
