"""The device that a target's code is made for."""

import contextlib
from collections.abc import Callable

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.models.options import CompileOptions
from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.spelling import option
from farm.targets import HOST, TARGETS
from farm.targets.selection import emulated_arch, matches
from farm.tuning.single_config import local_device_type
from farm.workers import host_cpu
from farm.workers.node import Node
from farm.workers.target import Target


def wanted_device(options: CompileOptions, target: str) -> str | None:
    return options.device if target == options.targets[0] else None


def local_device(options: CompileOptions, target: Target) -> Device | None:
    """Or the GPU that is to be emulated. Raises `FarmError` if the target cannot be built here."""
    wanted = wanted_device(options, target.name)
    if not target.can("native"):  # the host's compiler is quick to fail, and a driver builds when the model is opened
        target.toolchain().identify()
    if arch := emulated_arch(wanted, target):
        return target.runner(arch).devices(arch)[0]
    if target is HOST:
        if not matches(wanted, target.device_kind, (cpu := host_cpu.describe()).name):
            raise FarmError(
                f"{option('device', wanted, True)} is not this machine's {cpu.name}; compile for a CPU on that CPU"
            )
        return cpu
    if target.model and target.model.has_cpu_check:
        return None
    with contextlib.suppress(FarmError), contextlib.closing(Node(target)) as node:
        return local_device_type(node, target, wanted).device
    return None


def absent_device(options: CompileOptions, target: str, note: Callable[[str], None]) -> Device:
    """Where there is none here: the one that was last tuned on, or else a modest one."""
    wanted, kind = wanted_device(options, target), TARGETS[target].device_kind
    with Database(Location.parse(options.db), writable=False) as database:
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
        raise FarmError(f"{option('device', wanted, True)} matches no device for {target}, here or in the store")
    if arch := TARGETS[target].default_arch:
        note(f"note: there is no GPU here, so this is for {arch}; choose another with --device emulator:ARCH")
    return Device(kind, f"any {arch or target} device", arch, "", 0, TARGETS[target].default_limits)
