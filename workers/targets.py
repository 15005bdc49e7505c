"""The targets: each is a toolchain and a kind of device, which has a runner. Their modules load on first use."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from workers.runners import Runner
    from workers.toolchains import Toolchain


@dataclass(frozen=True)
class Target:
    device_kind: str
    toolchain_module: str
    alignment: int  # that a kernel, and a transform of it, may assume of every buffer, in bytes
    # Whether a build is for the building node's own CPU, so that only nodes with that CPU can make it.
    native: bool = False
    # Whether a sandbox serves candidates until one fails. A GPU context is slow to make, and a kernel on
    # the GPU cannot touch the process; a CPU kernel can, so each gets a new one.
    reuse_sandbox: bool = False

    def toolchain(self) -> "Toolchain":
        return cast("Toolchain", importlib.import_module(self.toolchain_module))


def runner_module(device_kind: str) -> str:
    return f"workers.runners.{device_kind}"


def runner(device_kind: str) -> "type[Runner]":
    return cast("type[Runner]", importlib.import_module(runner_module(device_kind)).RUNNER)


TARGETS: Mapping[str, Target] = {
    "c": Target("cpu", "workers.toolchains.c", 64, native=True),
    "cuda": Target("cuda", "workers.toolchains.cuda", 16, reuse_sandbox=True),
    "ptx": Target("cuda", "workers.toolchains.ptx", 16, reuse_sandbox=True),
}
