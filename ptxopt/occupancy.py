"""How many threads a multiprocessor's registers hold, and how a kernel's blocks may be clustered."""

import math
from dataclasses import dataclass

from ptxopt.syntax import Function

# It has four register files, each of which holds whole warps and hands out registers in eights.
_FILES, _REGISTERS_IN_A_FILE, _GRANULE = 4, 16384, 8
MAX_THREADS = 1024
MAX_CLUSTER = 8  # blocks, on every GPU that has clusters


def warps_that_fit(registers: int) -> int:
    return _FILES * (_REGISTERS_IN_A_FILE // (32 * -(-max(registers, 1) // _GRANULE) * _GRANULE))


def most_threads(registers: int) -> int:
    """The largest block that can be launched when each thread has so many registers."""
    return min(MAX_THREADS, 32 * warps_that_fit(registers))


@dataclass(frozen=True)
class ClusterRules:
    """What a kernel says of its clusters, by `__cluster_dims__` and `__launch_bounds__`."""

    declared: tuple[int, int, int] | None = None
    is_needed: bool = False  # it cannot be launched without a cluster's size, declared or given
    most_blocks: int = MAX_CLUSTER

    @classmethod
    def of(cls, kernel: Function) -> "ClusterRules":
        required, most = kernel.directive("reqnctapercluster"), kernel.directive("maxclusterrank")
        x, y, z = (*(required.numbers if required else ()), 1, 1, 1)[:3]
        is_needed = kernel.directive("explicitcluster") is not None
        return cls((x, y, z) if required else None, is_needed, min((MAX_CLUSTER, *(most.numbers if most else ()))))

    def objection(self, grid: tuple[int, int, int], given: tuple[int, int, int] | None) -> str | None:
        """Why the kernel cannot be launched with this grid and this cluster."""
        if not (cluster := given or self.declared):
            return "the kernel must be launched in clusters; give the launch a `cluster`" if self.is_needed else None
        if self.declared not in (None, cluster):
            return f"the cluster {cluster} is not the {self.declared} that the kernel's __cluster_dims__ requires"
        if math.prod(cluster) > self.most_blocks:
            return f"needs {math.prod(cluster)} blocks in a cluster; the limit for it is {self.most_blocks}"
        if any(blocks % each for blocks, each in zip(grid, cluster, strict=True)):
            return f"the grid {grid} is not a multiple of the cluster {cluster}"
        return None
