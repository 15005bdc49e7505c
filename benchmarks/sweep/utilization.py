"""How busy a sweep keeps simulated devices, and how many trials a second it can feed. All else is real."""

import dataclasses
import functools
import math
import random
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.report import benchmark, targets
from farm.records.device import NodeReport
from farm.records.measurement import Measurement
from farm.sweep.session import sweep
from farm.workers.executors.local import LocalExecutor
from tests.support.simulation import DEVICE, SimulatedNode, write_spec
from tests.support.specs import arrays, write_toml

_TASKS, _CORES = 8, 64
_BUILD_SHARE = 0.05  # of a sleep


def _time_ms(macros: Any) -> float:
    values = [value for name, value in sorted(macros.items()) if name.startswith("P")]
    return math.exp(math.dist(values, random.Random(macros["N"]).choices(range(10), k=len(values))) / 8)


class _SleepingWorker:
    """A worker whose devices sleep for each candidate."""

    name = "simulated"

    def __init__(self, devices: int, sleep_s: float) -> None:
        self._devices = tuple(dataclasses.replace(DEVICE, index=index, uid=str(index)) for index in range(devices))
        self._node, self._sleep_s, self._threads = SimulatedNode(_time_ms), sleep_s, ThreadPoolExecutor(4 * _CORES)
        self.sleeps: list[tuple[float, float]] = []  # each one's length and end

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._serve, method, *arguments)

    def _serve(self, method: str, job: Any = None, device: Any = None) -> Any:
        if method == "build":
            time.sleep(_BUILD_SHARE * self._sleep_s)
            return self._node.build(job)
        if device is None:
            return NodeReport(self.name, _CORES, "simulated", self._devices) if method == "report" else set()
        time.sleep(seconds := self._sleep_s * (len(job.builds) if method == "measure" else 1))
        self.sleeps.append((seconds, time.monotonic()))
        if method == "verify":
            return self._node.verify(job, device)
        times = (_time_ms(build.resources) for build in job.builds)
        return [Measurement("ok", tuple(ms * random.gauss(1, 0.005) for _ in range(6))) for ms in times]

    def kill(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    stop = kill


def _sweep(devices: int, sleep_s: float, time_s: float, strategy: str) -> tuple[float, float, float]:
    """The busy share of the sweep's whole time, that time, and the trials a second over its middle half."""
    with tempfile.TemporaryDirectory() as name:
        folder, worker, began = Path(name), _SleepingWorker(devices, sleep_s), time.monotonic()
        (folder / "reference.py").write_text("def twice(x):\n    return 2 * x\n")
        shapes, params = [{"N": size + 1} for size in range(_TASKS)], {f"P{at}": range(10) for at in range(8)}
        spec = write_spec(folder, params, shapes=shapes, args=arrays("yx", ["N"]), reference="reference.py:twice")
        write_toml(path := folder / "sweep.toml", specs=[spec.name], time=time_s, strategy=strategy)
        executor = functools.partial(LocalExecutor, worker=lambda _: worker)
        summary = sweep(path, None, str(folder / "farm.db"), folder, False, began, executor)
        wall_s = time.monotonic() - began
    if [each.verdict for each in summary["results"]] != ["new"] * _TASKS:
        raise SystemExit(f"the sweep left tasks unfinished: {summary['problems']}")
    middle = sum(0.25 < (ended - began) / wall_s < 0.75 for _, ended in worker.sleeps)
    return sum(seconds for seconds, _ in worker.sleeps) / devices / wall_s, wall_s, middle / (wall_s / 2)


@benchmark
def main(seconds: float = 300, devices: list[int] | None = None) -> None:
    """--seconds is the time of each sweep whose candidates sleep."""
    for count in devices or (1, 8, 32):
        busy, wall_s, rate = _sweep(count, 2, seconds, "auto")
        print(f"{count} devices, 2 s a candidate: {busy:.1%} busy over {wall_s:.0f} s; {rate:.1f} trials a second")
        targets.at_least(f"busy share of {count}", busy, 0.9)
        targets.at_most("wall time over the budget", wall_s / seconds, 1)
    for strategy in ("auto", "random"):
        print(f"32 devices that take no time, {strategy}: {_sweep(32, 0, 60, strategy)[2]:.0f} trials a second")
