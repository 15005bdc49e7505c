"""Fuzzers: seeded random operators, schedules, ONNX graphs, PTX transforms and expressions, each with its check."""
