"""CUDA C++ and PTX, on an NVIDIA GPU or on the emulator."""

import dataclasses
from pathlib import Path

from farm.records.device import Device
from farm.workers.target import ModelSupport, Target


def _objection(toolchain: str, device: Device) -> str | None:
    from farm.targets.cuda.toolkit import objection  # it imports NumPy, which a query need not

    return objection(toolchain, device)


TARGET = Target(
    name="cuda",
    device_kind="cuda",
    toolchain_module="farm.targets.cuda.toolchain",
    runner_module="farm.targets.cuda.runner",
    loader_module="farm.targets.cuda.loader",
    capabilities=frozenset(
        {
            "launch",
            "launches",
            "cluster",
            "structs",
            "tensor_map",
            "shared_bytes",
            "symbol",
            "templates",
            "transforms",
            "timer",
            "energy",
            "cold_cache",
            "reuse_sandbox",
        }
    ),
    default_limits={
        "capability": 80,
        "multiprocessors": 108,
        "max_threads": 1024,
        "shared_bytes": 48 << 10,
        "l2_bytes": 4 << 20,
    },
    debug_flags=("-lineinfo",),
    language="cuda",
    suffix="cu",
    emulator_module="farm.targets.cuda.emulator",
    default_arch="sm_80",
    dispatcher=Path(__file__).with_name("dispatch.c.jinja"),
    model=ModelSupport(
        rank=1, runtime=Path(__file__).with_name("cuda.inc"), is_precompiled=True, takes_device_arrays=True
    ),
    objection=_objection,
    extra="cuda",
)
PTX_TARGET = dataclasses.replace(
    TARGET,
    name="ptx",
    toolchain_module="farm.targets.cuda.ptx_toolchain",
    capabilities=TARGET.capabilities - {"templates"},
    language=None,
    model=None,
)
