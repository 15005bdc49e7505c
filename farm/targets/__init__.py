"""The targets: each is a toolchain and a kind of device, which has a runner. Their modules load on first use."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

from farm.records.device import Device
from farm.targets.cuda import toolkit

if TYPE_CHECKING:
    from farm.workers.building import Toolchain
    from farm.workers.runner import Runner


@dataclass(frozen=True)
class Target:
    device_kind: str
    toolchain_module: str
    alignment: int  # that a kernel, and a transform of it, may assume of every buffer, in bytes
    # Whether a build is for the building node's own device, so that only nodes with that device can make it.
    native: bool = False
    # Whether a sandbox serves candidates until one fails. A GPU context is slow to make, and a kernel on
    # the GPU cannot touch the process; a CPU kernel can, so each gets a new one.
    reuse_sandbox: bool = False
    has_launches: bool = False  # whether kernels run as a grid of blocks
    preload: tuple[str, ...] = ()  # packages that are slow to import and may be missing
    environment: Mapping[str, str] = field(default_factory=dict)  # of its sandboxes; {scratch} is the node's folder
    # Why a device cannot load what the toolchain of that name builds, with the remedy; None if it can.
    objection: Callable[[str, Device], str | None] = lambda toolchain, device: None

    def toolchain(self) -> "Toolchain":
        return cast("Toolchain", importlib.import_module(self.toolchain_module))


def runner_module(device_kind: str) -> str:
    return {"cpu": "farm.targets.c.runner", "emulator": "farm.targets.cuda.emulator"}.get(
        device_kind, f"farm.targets.{device_kind}.runner"
    )


def runner(device_kind: str) -> "type[Runner]":
    return cast("type[Runner]", importlib.import_module(runner_module(device_kind)).RUNNER)


_CUDA = Target(
    "cuda", "farm.targets.cuda.toolchain", 16, reuse_sandbox=True, has_launches=True, objection=toolkit.objection
)
TARGETS: Mapping[str, Target] = {
    "c": Target("cpu", "farm.targets.c.toolchain", 64, native=True),
    "cuda": _CUDA,
    "ptx": replace(_CUDA, toolchain_module="farm.targets.cuda.ptx_toolchain"),
    # The device may be the CPU, so each candidate gets a new sandbox. The node has a build cache of its own.
    "opencl": Target(
        "opencl",
        "farm.targets.opencl.toolchain",
        16,
        native=True,
        has_launches=True,
        preload=("pyopencl",),
        environment={"PYOPENCL_NO_CACHE": "1", "POCL_KERNEL_CACHE": "0", "POCL_CACHE_DIR": "{scratch}/pocl"},
    ),
    "wasm": Target("wasm", "farm.targets.wasm.toolchain", 16, reuse_sandbox=True),
    "metal": Target("metal", "farm.targets.metal.toolchain", 16, has_launches=True),
}

_SIMD128 = {"vector_bytes": 16, "vector_registers": 16, "l1_bytes": 32 << 10, "l2_bytes": 512 << 10}
_MODEST_GPU = {"multiprocessors": 8, "shared_bytes": 32 << 10, "l2_bytes": 1 << 20}
_SM_80 = {"capability": 80, "multiprocessors": 108, "max_threads": 1024, "shared_bytes": 48 << 10, "l2_bytes": 4 << 20}
# By kind of device: what to generate code for where there is none to ask.
DEFAULT_LIMITS: Mapping[str, Mapping[str, int]] = {
    "cpu": _SIMD128,
    "cuda": _SM_80,
    "opencl": {**_MODEST_GPU, "max_threads": 256, "float64": 1},
    "wasm": _SIMD128,
    "metal": {**_MODEST_GPU, "max_threads": 512, "float64": 0},
}


def default_limits(target: str) -> Mapping[str, int]:
    return DEFAULT_LIMITS[TARGETS[target].device_kind]
