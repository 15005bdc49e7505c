"""Specs: reading one, checking it, and turning it into the values that the search and the workers take."""
