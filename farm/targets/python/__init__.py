"""Any Python function: on the CPU, on an NVIDIA GPU, or with its Triton kernels on the emulator."""

import dataclasses
from collections.abc import Collection
from typing import Literal

from farm.records.device import Device
from farm.targets import cuda, triton
from farm.workers.target import Target

ArrayKind = Literal["numpy", "torch", "cupy", "cuda"]

TARGET = Target(
    name="python",
    device_kind="cuda",
    fallback_kind="cpu",
    toolchain_module="farm.targets.python.toolchain",
    runner_module="farm.targets.python.runner",
    loader_module="farm.targets.python.loader",
    emulator_module="farm.triton.function_runner",
    capabilities=frozenset(
        {"keywords", "timer", "energy", "threads", "cold_cache", "fence", "native", "reuse_sandbox"}
    ),
    default_limits=cuda.TARGET.default_limits,
    debug_flags=(),
    environment=triton.TARGET.environment,
    libraries=("numpy",),
)

# Slow to import, and known to start no driver then. The children of a process that has started one cannot use a GPU.
_PRELOADED = ("torch", "triton", "cupy", "numba", "scipy")


def _torch_can_use(device: Device) -> bool:
    import torch

    return not device.is_gpu or torch.cuda.is_available()


def target_for(arrays: ArrayKind, libraries: Collection[str]) -> Target:
    """As it is for a function that takes such arrays, and imports these packages."""
    own = {"numpy", *libraries, *([] if arrays == "cuda" else [arrays])}
    target = dataclasses.replace(
        TARGET,
        libraries=tuple(sorted(own)),
        preload=(*(name for name in _PRELOADED if name in own), "farm.targets.python.cpu"),
        emulator_module=TARGET.emulator_module if arrays == "torch" else None,
    )
    if arrays == "torch":
        return dataclasses.replace(target, can_use=_torch_can_use)
    kind, module = ("cpu", "cpu") if arrays == "numpy" else ("cuda", "gpu")
    return dataclasses.replace(target, device_kind=kind, fallback_kind=None, runner_module=f"{__name__}.{module}")
