"""The device that a target's code is made for."""

import contextlib
from collections.abc import Callable

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.models.options import CompileOptions
from farm.records.device import Device
from farm.records.errors import FarmError
from farm.targets import TARGETS, default_limits, runner
from farm.targets.selection import emulated_arch, matches
from farm.tuning.run import local_model
from farm.workers.node import Node

_STAND_IN = "sm_80"


def wanted_device(order: CompileOptions, target: str) -> str | None:
    return order.device if target == order.targets[0] else None


def local_device(order: CompileOptions, target: str) -> Device | None:
    """Or the GPU that is to be emulated. Raises `FarmError` if the target cannot be built here."""
    wanted, kind = wanted_device(order, target), TARGETS[target].device_kind
    if target not in ("c", "opencl"):  # the one is quick to fail, and the other is built when the model is opened
        TARGETS[target].toolchain().identify()
    if arch := emulated_arch(wanted, target, kind):
        return runner("emulator").devices(arch)[0]
    if kind == "cpu":
        if not matches(wanted, kind, (cpu := runner("cpu").devices(None)[0]).name):
            raise FarmError(f"--device {wanted!r} is not this machine's {cpu.name}; compile for a CPU on that CPU")
        return cpu
    if kind == "metal":
        return None
    with contextlib.suppress(FarmError), contextlib.closing(Node(target)) as node:
        return local_model(node, target, wanted).device
    return None


def absent_device(order: CompileOptions, target: str, note: Callable[[str], None]) -> Device:
    """Where there is none here: the one that was last tuned on, or else a modest one."""
    wanted, kind = wanted_device(order, target), TARGETS[target].device_kind
    with Database(Location.parse(order.db), writable=False) as database:
        rows = [
            row
            for row in queries.tasks_with_winners(database)
            if row["target"] == target and row["evidence"] == "measured"
        ]
    if fit := [row for row in rows if matches(wanted, row["device_kind"], row["device"])]:
        row = max(fit, key=lambda row: row["last_run_id"])
        note(f"note: there is no device for {target} here, so its code is for the store's {row['device']}")
        return Device(kind, row["device"], row["arch"], row["driver"], 0, row["limits"])
    if wanted is not None and wanted.strip().lower() != kind:
        raise FarmError(f"--device {wanted!r} matches no device for {target}, here or in the store")
    if kind == "cuda":
        note(f"note: there is no GPU here, so this is for {_STAND_IN}; choose another with --device emulator:ARCH")
    arch = _STAND_IN if kind == "cuda" else ""
    return Device(kind, f"any {arch or target} device", arch, "", 0, default_limits(target))
