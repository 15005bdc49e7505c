"""What `--device` picks."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.targets import TARGETS
from farm.workers.target import Target
from ptxopt.emulator.architectures import ARCHITECTURES

if TYPE_CHECKING:
    from farm.workers.executors.messages import ClusterState


_KINDS = {"emulator", *(target.device_kind for target in TARGETS.values())}


def matches(wanted: str | None, kind: str, name: str) -> bool:
    """`wanted` is a kind of device, or whole words of a name that follow each other, in any letter case."""
    if wanted is None:
        return True
    wanted = wanted.strip().casefold()
    return wanted == kind if wanted in _KINDS else _words(wanted) != " " and _words(wanted) in _words(name)


def picked(wanted: str | None, target: Target, devices: Sequence[Device]) -> list[Device]:
    """Those that `wanted` matches. Unless it is given, the target's fallback is picked only for lack of others."""
    found = [each for each in devices if matches(wanted, each.kind, each.name)]
    return [each for each in found if wanted or each.kind != target.fallback_kind] or found


def _words(text: str) -> str:
    """With a space before and after each."""
    return "".join(f" {word}" for word in re.findall(r"[^\W_]+", text.casefold())) + " "


def emulated_arch(wanted: str | None, target: Target) -> str | None:
    """The architecture that `wanted` asks to emulate, if it does. Raises if it cannot run the target."""
    wanted_kind, _, arch = (wanted or "").strip().lower().partition(":")
    if wanted_kind in _KINDS - {target.device_kind, target.fallback_kind, "emulator" if target.emulator_module else None}:
        raise FarmError(f"--device {wanted} cannot run the target {target.name!r}; use --device {target.device_kind}")
    if wanted_kind != "emulator":
        return None
    if arch not in ARCHITECTURES:
        raise FarmError(f"--device {wanted} is unknown; write emulator:ARCH, with one of {', '.join(ARCHITECTURES)}")
    return arch


def no_device(target: str, wanted: str | None, cluster_state: "ClusterState") -> FarmError:
    if names := sorted({pool.device_type.device.name for pool in cluster_state.pools.values()}):
        return FarmError(f"--device {wanted!r} matches none of the devices for {target}: {'; '.join(names)}")
    causes = "".join(f"\n  {problem}" for problem in cluster_state.problems) or "\n  no node offers Ray a CPU or a GPU"
    return FarmError(f"cannot build and run {target} kernels:{causes}\n`farm doctor` shows what is installed.")
