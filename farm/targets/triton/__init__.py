"""Triton kernels, which are compiled ahead of time and then run as any other PTX, on a GPU or on the emulator."""

import dataclasses

from farm.targets import cuda

TARGET = dataclasses.replace(
    cuda.TARGET,
    name="triton",
    toolchain_module="farm.targets.triton.toolchain",
    loader_module=None,
    capabilities=frozenset({"transforms", "reuse_sandbox"}),
    language=None,
    dispatcher=None,
    model=None,
    takes_specs=False,
    objection=None,
    extra="triton",
    preload=("triton",),
    environment={"TRITON_CACHE_DIR": "{scratch}/triton"},  # the node has a build cache of its own
)
