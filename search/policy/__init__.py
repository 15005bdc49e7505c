"""The learned policy. Only the modules of this package import torch, which the base package lacks."""

import importlib.util

from records.errors import FarmError


def require_torch(needed_by: str) -> None:
    try:
        found = importlib.util.find_spec("torch")
    except ImportError:
        found = None
    if found is None:
        raise FarmError(f"{needed_by} needs torch; install it with `pip install 'kernelfarm[learn]'`")
