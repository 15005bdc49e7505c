"""The targets. Each folder declares a `Target`, and holds its toolchain, runner and loader."""

from collections.abc import Mapping

from farm.targets import c, cuda, metal, opencl, wasm
from farm.workers.target import Capability, Target

TARGETS: Mapping[str, Target] = {
    target.name: target
    for target in (
        c.TARGET,
        cuda.TARGET,
        cuda.PTX_TARGET,
        opencl.TARGET,
        wasm.TARGET,
        metal.TARGET,
    )
}
HOST = c.TARGET  # the one whose kernels run in an ordinary process, on any machine


def names_with(capability: Capability) -> str:
    """The targets that have a capability, for a message."""
    *others, last = (name for name, target in TARGETS.items() if target.can(capability))
    return f"{', '.join(others)} and {last}" if others else last
