"""Expressions: immutable, shared, and kept in a simplified form."""
