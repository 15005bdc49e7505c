"""The functions that a node calls in its sandboxes.

They import their work when called, so that the node's own process loads neither NumPy nor a driver.
"""

import dataclasses
import importlib
import re
from pathlib import Path
from typing import Any, Literal

from farm.records.device import Device
from farm.records.digest import FileDigests
from farm.records.extras import import_extra
from farm.records.job import Build, BuildJob
from farm.records.measurement import CandidateError, Measurement
from farm.workers.target import Target

DeviceFunction = Literal["measure", "verify", "record_baseline", "sustain"]


def find_devices(target: Target, emulate: str | None) -> list[Device]:
    return [each for each in target.runner(emulate).devices(emulate) if not target.can_use or target.can_use(each)]


def require_health(target: Target, device: Device) -> None:
    target.runner().require_health(device)


def identify_toolchain(target: Target) -> str:
    from farm.workers.libraries import versions

    return ", ".join([target.toolchain().identify(), *versions(target.libraries)])


def version_of_extra(module: str, extra: str, needed_by: str) -> str:
    return str(getattr(import_extra(module, extra, needed_by), "__version__", ""))


def build(target: Target, job: BuildJob, folder: Path) -> Build | Measurement:
    from farm.workers.building.dependencies import recording

    try:
        with recording({} if job.recipe else job.macros) as reads:
            built = target.toolchain().build(job, folder)
        if job.recipe:
            from farm.workers.building.generated import with_formulas

            built = with_formulas(built, job, job.recipe)
        return dataclasses.replace(built, reads=job.base.reads if job.base else reads)
    except CandidateError as error:
        failure = error.measurement()  # returned, not raised: the sandbox is still good
    withheld, log = dict(job.withheld_macros), failure.error or ""
    missed = {name: withheld.pop(name) for name in job.withheld_macros if re.search(f"['\"]{name}['\"]", log)}
    if failure.status != "compile_error" or not missed:
        return failure
    (again := folder / "again").mkdir()
    second = build(target, dataclasses.replace(job, macros={**job.macros, **missed}, withheld_macros=withheld), again)
    return failure if isinstance(second, Measurement) and second.status == "compile_error" else second


def on_device(name: DeviceFunction, target: Target, emulate: str | None, *arguments: Any) -> Any:
    """Calls the function of that name in the module of that name, with the runner's class first."""
    return getattr(importlib.import_module(f"farm.workers.{name}"), name)(target.runner(emulate), *arguments)


def write_data(*arguments: Any) -> FileDigests:
    from farm.workers.workload import write_data

    return write_data(*arguments)


def write_data_set(*arguments: Any) -> str | None:
    from farm.workers.workload import write_data_set

    return write_data_set(*arguments)
