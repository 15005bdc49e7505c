"""The learned policy. Only the modules of this package import torch, which the base package lacks."""

from farm.records.extras import import_extra


def require_torch(needed_by: str) -> None:
    import_extra("torch", "learn", needed_by)
