"""Lowering: from scheduled stages to loop IR."""
