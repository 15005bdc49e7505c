"""Says which limit of a GPU a launch exceeds. The driver would only say "invalid argument"."""

import math

from farm.records.device import Device
from farm.records.kernel import Launch
from farm.records.measurement import CandidateError, MisfitError


def require_fit(launch: Launch, device: Device, static_shared_bytes: int, most_threads: int) -> None:
    """`most_threads` is the largest block that the kernel's registers and directives allow."""
    geometry = launch.geometry
    assert geometry is not None
    for what, needed, limit in (
        ("bytes of shared memory", geometry.shared_bytes + static_shared_bytes, device.limits["shared_bytes"]),
        ("threads in a block", math.prod(geometry.block), most_threads),
        ("blocks along x", geometry.grid[0], 2**31 - 1),
        ("blocks along y or z", max(geometry.grid[1:]), 65535),
    ):
        if needed > limit:
            kind = CandidateError if what.startswith("blocks") else MisfitError
            raise kind("launch_error", f"needs {needed} {what}; the limit for it on this GPU is {limit}")


def require_room(name: str, nbytes: int, variable_bytes: int) -> None:
    if nbytes > variable_bytes:
        raise CandidateError("launch_error", f"{name} has {nbytes} bytes, but the module's variable {variable_bytes}")
