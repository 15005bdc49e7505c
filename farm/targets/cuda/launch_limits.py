"""Says which limit of a GPU a launch exceeds. The driver would only say "invalid argument"."""

import math
from collections.abc import Callable

from farm.records.device import Device
from farm.records.kernel import Extent, Geometry, Launch
from farm.records.measurement import CandidateError, MisfitError
from ptxopt.occupancy import ClusterRules

FIRST_WITH_CLUSTERS = 90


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


def require_together(
    geometry: Geometry, device: Device, rules: ClusterRules, most_resident: Callable[[Extent | None], int]
) -> None:
    """For the blocks that must be resident at once: a cluster's, or a cooperative grid's.

    `most_resident` gives how many blocks the GPU holds, if they are in clusters of this size.
    """
    cluster = geometry.cluster or rules.declared
    if cluster and device.limits["capability"] < FIRST_WITH_CLUSTERS:
        raise MisfitError("launch_error", f"a cluster needs sm_{FIRST_WITH_CLUSTERS} or newer, not {device.arch}")
    if objection := rules.objection(geometry.grid, geometry.cluster):
        raise MisfitError("launch_error", objection)
    if cluster or geometry.cooperative:
        what, extent = ("cooperative grid", geometry.grid) if geometry.cooperative else ("cluster", cluster or ())
        if (needed := math.prod(extent)) > (limit := most_resident(cluster)):
            raise MisfitError(
                "launch_error",
                f"its {what} needs {needed} blocks resident at once; the limit for it on this GPU is {limit}",
            )


def require_room(name: str, nbytes: int, variable_bytes: int) -> None:
    if nbytes > variable_bytes:
        raise CandidateError("launch_error", f"{name} has {nbytes} bytes, but the module's variable {variable_bytes}")
