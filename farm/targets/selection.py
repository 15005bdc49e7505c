"""What `--device` picks."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.spelling import DeviceFromEnvironment, option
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


def device_name(wanted: str | None) -> str | None:
    """For a command that takes a device's own name. A kind of device, which FARM_DEVICE may hold, is none."""
    return None if isinstance(wanted, DeviceFromEnvironment) and is_kind(wanted) else wanted


def is_kind(wanted: str) -> bool:
    return wanted.partition(":")[0].strip().casefold() in _KINDS


def _words(text: str) -> str:
    """With a space before and after each."""
    return "".join(f" {word}" for word in re.findall(r"[^\W_]+", text.casefold())) + " "


def needs_gpu(wanted: str | None, target: Target) -> bool:
    """Whether a node that is started for the target must have one."""
    kind = wanted.partition(":")[0].strip().casefold() if wanted and is_kind(wanted) else None
    return (kind or target.device_kind) == "cuda" or (target.device_kind == "opencl" and bool(wanted) and not kind)


def accelerator_type(wanted: str | None, known: Sequence[str]) -> str | None:
    """Ray's name for the GPUs that `wanted` names: the known one that says the same, less, or else more."""
    if wanted is None or is_kind(wanted):
        return None
    within = [name for name in known if _words(name) in _words(wanted)]
    around = [name for name in known if _words(wanted) in _words(name)]
    spelled = "-".join(re.findall(r"[^\W_]+", re.sub("(?i)^\\s*nvidia\\b", "", wanted)))
    return max(within, key=len, default=None) or min(around, key=len, default=spelled) or None


def emulated_arch(wanted: str | None, target: Target) -> str | None:
    """The architecture that `wanted` asks to emulate, if it does. Raises if it cannot run the target."""
    wanted_kind, _, arch = (wanted or "").strip().lower().partition(":")
    able = {target.device_kind, target.fallback_kind, "emulator" if target.emulator_module else None}
    if wanted_kind in _KINDS - able:
        what = "a function with this kind of `arrays`" if target.can("keywords") else f"the target {target.name!r}"
        raise FarmError(f"{option('device', wanted)} cannot run {what}; use {option('device', target.device_kind)}")
    if wanted_kind != "emulator":
        return None
    if arch not in ARCHITECTURES:
        raise FarmError(
            f"{option('device', wanted)} is unknown; write emulator:ARCH, with one of {', '.join(ARCHITECTURES)}"
        )
    return arch


def with_advice(problem: str) -> str:
    """A node's problem, and the options that get around it: a node does not know how its user spells them."""
    if "no GPU: NVIDIA's driver" not in problem:
        return problem
    return f"{problem}; use {option('address')} for a GPU cluster, or {option('device', 'emulator:sm_90')}"


def arch_to_check(wanted: str | None) -> str:
    """For `farm check`, which emulates. Unless an emulator is named, that of this machine's GPU, or else sm_80."""
    if arch := emulated_arch(
        wanted if (wanted or "").strip().lower().startswith("emulator") else None, TARGETS["cuda"]
    ):
        return arch
    if wanted is not None and not isinstance(wanted, DeviceFromEnvironment):
        raise FarmError(
            f"--device {wanted}: a script is checked on the emulator; write emulator:ARCH, as in emulator:sm_80"
        )
    try:
        gpus = TARGETS["cuda"].runner(None).devices(None)
    except FarmError:
        gpus = []
    return next((each.arch for each in gpus if each.arch in ARCHITECTURES), "sm_80")


def no_device(target: str, wanted: str | None, cluster_state: "ClusterState") -> FarmError:
    if names := sorted({pool.device_type.device.name for pool in cluster_state.pools.values()}):
        return FarmError(
            f"{option('device', wanted, True)} matches none of the devices for {target}: {'; '.join(names)}"
        )
    causes = "".join(f"\n  {with_advice(problem)}" for problem in cluster_state.problems)
    causes = causes or "\n  no node offers Ray a CPU or a GPU"
    asked = f" for {option('device', wanted)}" * isinstance(wanted, DeviceFromEnvironment)
    return FarmError(f"cannot build and run {target} kernels{asked}:{causes}\n`farm doctor` shows what is installed.")
