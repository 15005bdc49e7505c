"""`farm show`: what one config of a spec comes to. It builds and stores nothing."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farm.records.candidate import Candidate, Shape
from farm.records.device import Device, DeviceType
from farm.records.errors import FarmError
from farm.records.job import BuildJob
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.spec.schema import suggestion
from farm.targets import HOST
from farm.targets.selection import emulated_arch, matches
from farm.text.configs import GivenConfig
from farm.tuning.single_config import check_transforms, chosen_config, local_device_type
from farm.workers import host_cpu
from farm.workers.building.generated import schedule_of, sparse_kernel
from farm.workers.building.source import defines
from farm.workers.node import Node
from farm.workers.target import Target
from kernelgen.compiler import deep_recursion, programs, source_of
from kernelgen.errors import ScheduleError
from kernelgen.ir.text import program_text
from kernelgen.schedule.steps import as_text


def _device_type(target: Target, device: str | None, note: Callable[[str], None]) -> DeviceType:
    if arch := emulated_arch(device, target):
        return DeviceType(target.runner(arch).devices(arch)[0], "")
    if target is HOST and matches(device, target.device_kind, (cpu := host_cpu.describe()).name):
        return DeviceType(cpu, "")
    try:
        with contextlib.closing(Node(target)) as node:
            return local_device_type(node, target, device)
    except FarmError:
        if device is not None:
            raise
    if arch := target.default_arch:
        note(f"note: there is no GPU here, so this is for {arch}; choose another with --device emulator:ARCH")
        return DeviceType(target.runner(arch).devices(arch)[0], "")
    kind = target.device_kind
    note(f"note: no {kind} device can be used here, so this is for a modest one; `farm doctor` says why")
    return DeviceType(Device(kind, f"any {kind} device", "", "", sys.maxsize, target.default_limits), "")


def _generated(job: BuildJob, after: str | None) -> dict[str, str | None]:
    assert job.recipe is not None
    if own := sparse_kernel(job, job.recipe):
        return {"schedule": None, "ir": None, "source": own.source(job.entry, job.macros).text}
    steps, state = schedule_of(job, job.recipe)
    every = dict(programs(state))
    if (wanted := (after or list(every)[-1]).lower()) not in every:
        raise FarmError(f"--ir {after}: this schedule has no such pass; {suggestion(wanted, every)}")
    return {"schedule": as_text(steps), "ir": program_text(every[wanted]), "source": source_of(state, job.entry).text}


def show(
    path: Path,
    given: GivenConfig,
    shape: Shape | None,
    device: str | None,
    after: str | None,
    note: Callable[[str], None],
) -> dict[str, Any]:
    """At the first shape that `shape` picks. A hand-written kernel has neither a schedule nor IR."""
    check_transforms(kernel := load_kernel(path), given)
    if given.transforms:
        note("note: transforms change the PTX that is made from this source, so they do not show here")
    problem = Problem(kernel, kernel.shapes(shape)[0])
    space = problem.space(device_type := _device_type(kernel.target, device, note))
    config = chosen_config(problem, device_type, space, given)
    with kernel.blamed(), deep_recursion():
        job = problem.build_job(Candidate.of(config), device_type)
        written = {
            "schedule": None,
            "ir": None,
            "source": (defines({} if kernel.target.can("keywords") else job.macros) + job.sources.main).decode(
                errors="replace"
            ),
        }
        try:
            texts = _generated(job, after) if job.recipe else written
        except ScheduleError as error:
            raise FarmError(f"schedule: {error}") from None
    return {
        "kernel": kernel.spec.name,
        "shape": problem.shape,
        "device": device_type.device.name,
        "config": config,
        "params": {name: list(each.values) for name, each in space.parameters.items()},
        "constraints": [each.text for each in problem.constraints(device_type)],
        **texts,
    }
