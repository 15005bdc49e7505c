"""The CPUs that `--cpu` names: what code for each is scheduled for, and what builds it."""

import dataclasses
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.spec.schema import suggestion
from farm.targets import HOST
from farm.targets.c import toolchain as c_toolchain
from farm.workers import host_cpu

_V2 = "x86_64 sse2 ssse3 sse4_1 sse4_2 popcnt"
_V3 = f"{_V2} avx avx2 fma f16c bmi1 bmi2 abm movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"


class CpuLevel(NamedTuple):
    """An instruction set, and the smallest L2 cache that is usual with it."""

    name: str
    flags: tuple[str, ...]
    arch: str  # as a `Device` has it
    l2_bytes: int

    @property
    def machine(self) -> str:
        return self.arch.split()[0]

    @property
    def device(self) -> Device:
        """It is this machine's CPU, and so shares its winners, where that has the same vectors."""
        vectors, here = host_cpu.vectors_of(self.arch.split()), host_cpu.describe()
        if vectors == host_cpu.vectors_of(here.arch.split()) and not host_cpu.lacking(self.arch):
            name = here.name
        else:
            name = self.name
        limits = {**HOST.default_limits, **vectors.limits, "l2_bytes": self.l2_bytes}
        return dataclasses.replace(here, name=name, arch=self.arch, limits=limits)


# The best first.
LEVELS = {
    level.name: level
    for level in (
        CpuLevel("x86-64-v4-vnni", ("-march=x86-64-v4", "-mavx512vnni"), f"{_V4} avx512_vnni", 1 << 20),
        CpuLevel("x86-64-v4", ("-march=x86-64-v4",), _V4, 1 << 20),
        CpuLevel("x86-64-v3", ("-march=x86-64-v3",), _V3, 512 << 10),
        CpuLevel("x86-64-v2", ("-march=x86-64-v2",), _V2, 256 << 10),
        CpuLevel("x86-64", ("-march=x86-64",), "x86_64 sse2", 256 << 10),
        CpuLevel("aarch64", ("-march=armv8-a",), "aarch64 asimd", 512 << 10),
    )
}


def levels_named(words: Sequence[str]) -> tuple[CpuLevel, ...]:
    """The best first."""
    names = {word.lower().replace("_", "-") for word in words}
    if unknown := sorted(names.difference(LEVELS)):
        raise FarmError(f"--cpu {unknown[0]!r} is not a CPU for models; {suggestion(unknown[0], list(LEVELS))}")
    levels = tuple(level for name, level in LEVELS.items() if name in names)
    if levels and levels[0].machine != levels[-1].machine:
        raise FarmError(
            f"--cpu: one library cannot hold code for both {levels[0].name} and {levels[-1].name}; "
            "compile each to its own folder"
        )
    return levels


def cross_compiler(levels: Sequence[CpuLevel]) -> str | None:
    """The usual name of the compiler for their architecture, unless that is this machine's."""
    return f"{levels[0].machine}-linux-gnu-gcc" if levels and levels[0].machine != platform.machine() else None


def compiler_for(levels: Sequence[CpuLevel]) -> tuple[str, ...]:
    """The farm's own, if CC has made that one for their architecture."""
    own = c_toolchain.compiler()
    if (name := cross_compiler(levels)) is None:
        return own
    if subprocess.run([*own, "-dumpmachine"], capture_output=True, text=True).stdout.startswith(levels[0].machine):
        return own
    if shutil.which(name) is None:
        package = re.sub("(.*)-gcc", r"gcc-\1", name).replace("_", "-")
        raise FarmError(f"--cpu {levels[0].name} needs {name}; install it (on Debian, {package}), or name one in CC")
    return (name,)
