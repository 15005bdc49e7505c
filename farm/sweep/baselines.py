"""The binaries that stand for the last sweep, when a winner is timed side by side with it."""

import dataclasses
import re
from collections.abc import Sequence

from farm.db.sweeps import SweepStorage
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.job import Build, BuildJob
from farm.records.kernel import Arg
from farm.records.sweep_result import SweepResult
from farm.records.task import Winner
from farm.spec.problem import Problem
from farm.tuning.measurer import Measurer
from farm.workers.building.source import defines

_MAIN = re.compile(r"kernel\.(c|cpp|cu|cl|metal|ptx\.in)")
_BUILT_ALIKE = ("entry", "flags", "macro_prefix", "launch", "launches", "args")  # keys of a spec


def _signature(args: Sequence[Arg]) -> list[object]:
    return [(arg.name, arg.dtype, arg.role, arg.role == "scratch" or arg.shape, arg.symbol) for arg in args]


def _old_source_job(
    problem: Problem, device_type: DeviceType, last: SweepResult, stored: Build, wanted: Candidate
) -> BuildJob | None:
    """The last sweep's source at another config, if today's spec would build it as that sweep did."""
    if not problem.kernel.target.takes_specs or problem.kernel.dynamic:
        return None
    spec = problem.task(device_type).spec
    if last.toolchain != device_type.toolchain or any(last.spec.get(key) != spec.get(key) for key in _BUILT_ALIKE):
        return None
    job = problem.build_job(wanted, device_type)
    threads = {"FARM_THREADS": stored.threads} if "FARM_THREADS" in job.macros else {}
    header = defines({**job.macros, **problem.kernel.macros.of(last.trial.candidate.config)[0], **threads})
    mains = [text for name, text in stored.files.items() if _MAIN.fullmatch(name) and text.startswith(header)]
    files = {name: text.removeprefix(header) for name, text in stored.files.items() if not name.startswith("kernel.")}
    sources = mains and dataclasses.replace(job.sources, main=mains[0].removeprefix(header), files=files)
    return dataclasses.replace(job, sources=sources) if sources else None


async def of_another_task(
    measurer: Measurer,
    storage: SweepStorage,
    problem: Problem,
    device_type: DeviceType,
    last: SweepResult,
    winner: Winner,
) -> list[Build]:
    """The last winner's stored binary comes first. None at all if that cannot run on today's data."""
    method, build, stored = problem.kernel.method, winner.build, storage.build_of(last)
    # The copy of a kernel that counts its own cycles is not stored.
    if method.timer == "cycles" or last.spec["measure"]["threads"] != problem.kernel.spec.measure.threads:
        return []
    if last.spec["measure"].get("objective", "time") != method.objective:
        return []
    if stored is None or stored.target != build.target or _signature(stored.args) != _signature(build.args):
        return []
    found = [dataclasses.replace(stored, support=build.support)]
    # On a shared machine the best config changes with the neighbours, so the last sweep's may flatter today's source.
    wanted = winner.trial.candidate
    had_lost = wanted.values != last.trial.candidate.values and storage.had_timed(last, wanted)
    if had_lost and (job := _old_source_job(problem, device_type, last, stored, wanted)):
        found += [built] if isinstance(built := await measurer.run(job), Build) else []
    return found
