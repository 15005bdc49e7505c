"""Whole models: a graph of operators with static shapes, and the passes over it."""
