"""Spaces and strategies: ask and tell on plain values."""
