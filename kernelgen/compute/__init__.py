"""Compute definitions: what an operator computes, apart from any schedule."""
