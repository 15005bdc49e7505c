"""Derived spaces: rules that read an operator's structure, and turn a config into a schedule."""
