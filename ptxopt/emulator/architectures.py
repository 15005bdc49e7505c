"""The GPUs that estimates are for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ptxopt.occupancy import warps_that_fit


@dataclass(frozen=True)
class Architecture:
    """Rounded figures of one well-known GPU of the architecture."""

    multiprocessors: int
    gigahertz: float
    gigabytes_per_s: int
    l2_mebibytes: int
    shared_kibibytes: int  # the most for one block
    warps: int  # that a multiprocessor holds
    blocks: int
    fp32_lanes: int
    fp64_lanes: int
    tensor_lanes: int  # products of 16-bit elements in a cycle, summed in 32 bits by mma.sync
    warpgroup_lanes: int = 0  # the same, by wgmma

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """On one multiprocessor."""
        warps = math.ceil(threads / 32)
        by_shared = (self.shared_kibibytes + 1) * 1024 // (shared_bytes + 1024)
        return max(1, min(self.blocks, self.warps // warps, warps_that_fit(registers) // warps, by_shared))


ARCHITECTURES: Mapping[str, Architecture] = {
    "sm_75": Architecture(40, 1.59, 320, 4, 64, 32, 16, 64, 2, 512),  # T4
    "sm_80": Architecture(108, 1.41, 1555, 40, 163, 64, 32, 64, 32, 1024),  # A100
    "sm_86": Architecture(82, 1.70, 936, 6, 99, 48, 16, 128, 2, 256),  # RTX 3090
    "sm_89": Architecture(128, 2.52, 1008, 72, 99, 48, 24, 128, 2, 256),  # RTX 4090
    "sm_90": Architecture(132, 1.98, 3350, 50, 227, 64, 32, 128, 64, 1280, 2048),  # H100
    "sm_100": Architecture(148, 1.97, 8000, 126, 227, 64, 32, 128, 64, 1024),  # B200
    "sm_120": Architecture(170, 2.41, 1792, 96, 99, 48, 24, 128, 2, 256),  # RTX 5090
}
