"""The targets. Each folder declares a `Target`, and holds its toolchain, runner and loader."""

import importlib
from collections.abc import Mapping

from farm.workers.target import Capability, Target

_FOLDERS = ["c", "cuda", "opencl", "wasm", "metal", "triton", "python"]

TARGETS: Mapping[str, Target] = {
    each.name: each
    for folder in _FOLDERS
    for each in vars(importlib.import_module(f"{__name__}.{folder}")).values()
    if isinstance(each, Target)
}
HOST = TARGETS["c"]  # the one whose kernels run in an ordinary process, on any machine


def names_with(capability: Capability) -> str:
    """The targets that have a capability, for a message."""
    *others, last = (name for name, target in TARGETS.items() if target.can(capability) and target.takes_specs)
    return f"{', '.join(others)} and {last}" if others else last
