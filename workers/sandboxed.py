"""The functions that a node calls in its sandboxes.

They import their work when called, so that the node's own process loads neither NumPy nor a driver.
"""

import dataclasses
from pathlib import Path
from typing import Any

from farm.records.device import Device
from farm.records.digest import FileDigests
from farm.records.extras import import_extra
from farm.records.job import Build, BuildJob
from farm.records.measurement import CandidateError, Measurement
from farm.targets import TARGETS, runner


def find_devices(device_kind: str, arch: str | None) -> list[Device]:
    return runner(device_kind).devices(arch)


def require_health(device: Device) -> None:
    runner(device.kind).require_health(device)


def identify_toolchain(target: str) -> str:
    return TARGETS[target].toolchain().identify()


def version_of_extra(module: str, extra: str, needed_by: str) -> str:
    return str(getattr(import_extra(module, extra, needed_by), "__version__", ""))


def build(job: BuildJob, folder: Path) -> Build | Measurement:
    from farm.workers.building.dependencies import recording

    try:
        with recording({} if job.recipe else job.macros) as reads:
            built = TARGETS[job.target].toolchain().build(job, folder)
        return dataclasses.replace(built, reads=job.base.reads if job.base else reads)
    except CandidateError as error:
        return error.measurement()  # returned, not raised: the sandbox is still good


def measure(*arguments: Any) -> list[Measurement]:
    from farm.workers.measure import measure

    return measure(*arguments)


def verify(*arguments: Any) -> list[Measurement]:
    from farm.workers.verify import verify

    return verify(*arguments)


def record_baseline(*arguments: Any) -> None:
    from farm.workers.baseline import record_baseline

    record_baseline(*arguments)


def sustain(*arguments: Any) -> dict[str, Any]:
    from farm.workers.sustain import sustain

    return sustain(*arguments)


def write_data(*arguments: Any) -> FileDigests:
    from farm.workers.workload import write_data

    return write_data(*arguments)


def write_data_set(*arguments: Any) -> str | None:
    from farm.workers.workload import write_data_set

    return write_data_set(*arguments)
