"""The targets: each is a toolchain and a runner. Their modules load on first use."""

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
    runner_module: str
    alignment: int  # of every buffer that the runner passes, in bytes
    # Whether a build is for the building node's own CPU, so that only nodes with that CPU can make it.
    native: bool = False
    # Whether a sandbox serves candidates until one fails. A GPU context is slow to make, and a kernel on
    # the GPU cannot touch the process; a CPU kernel can, so each gets a new one.
    reuse_sandbox: bool = False

    def toolchain(self) -> "Toolchain":
        return cast("Toolchain", importlib.import_module(self.toolchain_module))

    def runner(self) -> "type[Runner]":
        return cast("type[Runner]", importlib.import_module(self.runner_module).RUNNER)


TARGETS: Mapping[str, Target] = {
    "c": Target("cpu", "workers.toolchains.c", "workers.runners.cpu", 64, native=True),
    "cuda": Target("cuda", "workers.toolchains.cuda", "workers.runners.cuda", 256, reuse_sandbox=True),
    "ptx": Target("cuda", "workers.toolchains.ptx", "workers.runners.cuda", 256, reuse_sandbox=True),
}
