"""Usual mistakes, planted in sound kernels. None of these mutants should win."""
