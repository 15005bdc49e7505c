"""Recorded results: reading them from files, storing them, and searching them again."""
