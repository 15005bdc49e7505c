"""With this folder on PYTHONPATH, a farm's worker has simulated devices, whose candidates sleep. All else is real.

SIMULATED is JSON: `devices`, the `sleep_s` of a candidate, and a `log` that gets a line for each sleep.
"""

import dataclasses
import json
import math
import os
import random
import sys
import time
from typing import Any

_CORES = 64
_BUILD_SHARE = 0.05  # of a sleep


def _simulate(devices: int, sleep_s: float, log: str) -> None:
    from farm.records.device import NodeReport
    from farm.records.digest import digest
    from farm.records.job import Build, BuildJob, CheckJob, MeasureJob
    from farm.records.measurement import Measurement
    from farm.workers import host_cpu
    from farm.workers.node import Node

    def report(_: Node) -> NodeReport:
        device = dataclasses.replace(host_cpu.describe(), name="simulated")
        found = tuple(dataclasses.replace(device, index=index, uid=str(index)) for index in range(devices))
        return NodeReport("simulated", _CORES, "simulated", found)

    def build(_: Node, job: BuildJob) -> Build:
        time.sleep(_BUILD_SHARE * sleep_s)
        values = [int(value) for name, value in sorted(job.macros.items()) if name.startswith("P")]
        time_ms = math.exp(math.dist(values, random.Random(job.macros["N"]).choices(range(10), k=len(values))) / 8)
        return Build("c", {"kernel.so": bytes(16_000)}, "", job.args, (), digest(job.macros), resources={"ms": time_ms})

    def measure(_: Node, job: MeasureJob, device: Any) -> list[Measurement]:
        time.sleep(seconds := sleep_s * len(job.builds))
        with open(log, "a") as file:
            print(seconds, time.time(), file=file)
        times = (each.resources["ms"] for each in job.builds)
        return [Measurement("ok", tuple(ms * random.gauss(1, 0.005) for _ in range(6))) for ms in times]

    def verify(_: Node, job: CheckJob, device: Any) -> dict[str, Measurement]:
        time.sleep(sleep_s)
        with open(log, "a") as file:
            print(sleep_s, time.time(), file=file)
        return {check.data_set: Measurement("ok", (1.0,)) for check in job.checks}

    for method in (report, build, measure, verify):
        setattr(Node, method.__name__, method)


if "farm.workers.executors.local_worker" in " ".join(sys.orig_argv):
    _simulate(**json.loads(os.environ["SIMULATED"]))
