"""The standard operators as formulas. Each module has a table, `RULES`, which `definitions` gathers."""
