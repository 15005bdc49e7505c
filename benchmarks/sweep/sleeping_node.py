"""A node whose GPUs are simulated: they sleep for each candidate. Ray's workers run `install` as they start."""

import functools
import math
import os
import random
import time
from typing import Any

from farm.records.device import Device, NodeReport
from farm.records.digest import digest
from farm.records.job import Build, BuildJob, CheckJob, MeasureJob
from farm.records.measurement import Measurement, WorkerError
from farm.workers.node import Node

GPUS, CORES, SLEEP_S, LOG = "SIMULATED_GPUS", "SIMULATED_CORES", "SIMULATED_SLEEP_S", "SIMULATED_LOG"  # variables
_BUILD_SHARE = 0.05  # of a sleep
_BINARY_BYTES = 16_000


def _time_ms(macros: Any) -> float:
    """Each shape has its own optimum, near that of the others."""
    values = [value for name, value in sorted(macros.items()) if name.startswith("P")]
    shifts = random.Random(macros["N"]).choices((-1, 0, 0, 1), k=len(values))
    return math.exp(math.dist(values, [1 + 3 * at % 8 + shift for at, shift in enumerate(shifts)]) / 8)


@functools.cache
def _log() -> int:
    return os.open(os.environ[LOG], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class SleepingNode(Node):
    """It logs when each job on a device began and ended. Its data arrives as any node's does."""

    def report(self) -> NodeReport:
        gpus = range(int(os.environ[GPUS]))
        devices = tuple(Device("cpu", "simulated", "none", "", 1 << 34, {}, index=at, uid=str(at)) for at in gpus)
        return NodeReport("simulated", int(os.environ[CORES]), "simulated", devices)

    def ping(self) -> set[str]:
        return set()

    def build(self, job: BuildJob) -> Build:
        time.sleep(_BUILD_SHARE * float(os.environ[SLEEP_S]))
        macros = {name: value for name, value in job.macros.items() if name != "FARM_THREADS"}
        return Build("c", {"kernel.so": os.urandom(_BINARY_BYTES)}, "", job.args, (), digest(macros), resources=macros)

    def measure(self, job: MeasureJob, device: Device) -> list[Measurement]:
        _occupy(self, job, len(job.builds))
        times = (_time_ms(build.resources) for build in job.builds)
        return [Measurement("ok", tuple(ms * random.gauss(1, 0.005) for _ in range(6))) for ms in times]

    def verify(self, job: CheckJob, device: Device) -> dict[str, Measurement]:
        _occupy(self, job, 1)
        return {check.data_set: Measurement("ok", (1.0,)) for check in job.checks}


def _occupy(node: Node, job: MeasureJob | CheckJob, sleeps: int) -> None:
    began = time.time()
    for _ in range(sleeps):
        if job.serial in node._cancelled:
            raise WorkerError("cancelled")
        time.sleep(float(os.environ[SLEEP_S]))
    os.write(_log(), f"{began} {time.time()}\n".encode())


def install() -> None:
    for method in ("report", "ping", "build", "measure", "verify"):
        setattr(Node, method, getattr(SleepingNode, method))
