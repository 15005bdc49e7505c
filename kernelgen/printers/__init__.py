"""Printers: from the last IR to source text."""
