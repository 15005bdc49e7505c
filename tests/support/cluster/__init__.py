"""Throw-away Ray clusters and Postgres servers in Linux namespaces, and the faults that are injected into them."""
