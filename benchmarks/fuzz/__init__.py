"""Seeded random pairs of an operator and a schedule, each compared with the evaluator."""
