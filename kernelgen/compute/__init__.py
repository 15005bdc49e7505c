"""Compute definitions: what an operator computes, with no word of how."""
