"""The real scheduler, sampling rules and store, on a simulated node behind the executor interface."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import farm
from farm.records.candidate import Config
from farm.records.device import Device, DeviceType, NodeReport
from farm.records.digest import digest
from farm.records.job import Build, BuildJob, CheckJob, MeasureJob
from farm.records.measurement import Measurement
from farm.spec.loading import load_kernel
from farm.targets.c.runner import CpuRunner
from farm.tuning.options import SearchOptions
from farm.tuning.session import TuneOptions, tune
from farm.workers import host_cpu, sampling
from farm.workers.executors import OpenExecutor
from farm.workers.executors.local import LocalExecutor
from farm.workers.executors.messages import ClusterState, Done, Event, Pool, Request, Start, Submit
from tests.support.specs import write_toml

DEVICE = dataclasses.replace(host_cpu.describe(), name="simulated")


def write_spec(
    folder: Path, params: Mapping[str, Sequence[int]], constraints: Sequence[str] = (), **keys: object
) -> Path:
    """A spec of a trivial kernel whose code depends on every parameter."""
    terms = " + ".join(f"{name} * {3 + 2 * index}.0f" for index, name in enumerate(params))
    (folder / "trivial.c").write_text(f"volatile float sink;\nvoid f(float *y) {{ sink = {terms}; *y = 1; }}\n")
    keys |= {"name": "trivial", "target": "c", "source": "trivial.c", "entry": "f", "constraints": list(constraints)}
    keys.setdefault("args", [{"name": "y", "dtype": "float32", "shape": [1], "role": "out"}])
    write_toml(folder / "trivial.toml", **keys, params={name: list(values) for name, values in params.items()})
    return folder / "trivial.toml"


class SimulatedNode:
    """Does a `Node`'s jobs by a formula: `clock(macros)` is the milliseconds of one timed run."""

    def __init__(self, clock: Callable[[Config], float]) -> None:
        self._clock, self.timed_runs = clock, 0

    def build(self, job: BuildJob) -> Build:
        macros = {name: value for name, value in job.macros.items() if name != "FARM_THREADS"}
        return Build("c", {"kernel.so": bytes(16_000)}, "", job.args, (), digest(macros), resources=macros)

    def measure(self, job: MeasureJob, device: Device) -> list[Measurement]:
        assert job.plan is not None
        timers = [functools.partial(self._time, build.resources) for build in job.builds]
        results = sampling.take_samples(timers, job.plan, CpuRunner.MIN_SAMPLE_MS)
        return [Measurement("ok", tuple(samples)) for _, samples in results]

    def verify(self, job: CheckJob, device: Device) -> dict[str, Measurement]:
        return {check.data_set: Measurement("ok", (1.0,)) for check in job.checks}

    def _time(self, macros: Config, calls: int) -> float:
        self.timed_runs += calls
        return sum(self._clock(macros) for _ in range(calls)) / calls


class InlineExecutor:
    """Does each job as it is sent."""

    def __init__(self, node: SimulatedNode, start: Start, deliver: Callable[[Event], None], devices: int = 1) -> None:
        self.node, self.deliver, device_type = node, deliver, DeviceType(DEVICE, "simulated")
        deliver(ClusterState({device_type.key: Pool(device_type, devices, 2)}, 1, ()))

    def send(self, request: Request) -> None:
        match request:
            case Submit(job=BuildJob() as build):
                self.deliver(Done(request.ticket, self.node.build(build), 0))
            case Submit(job=MeasureJob() as measure):
                self.deliver(Done(request.ticket, self.node.measure(measure, DEVICE), 0))
            case Submit(job=CheckJob() as check):
                self.deliver(Done(request.ticket, self.node.verify(check, DEVICE), 0))

    def close(self) -> None:
        """It has no workers to end."""


class _ThreadWorker:
    name = "node"

    def __init__(self, node: SimulatedNode, devices: int, start: Start) -> None:
        own = tuple(dataclasses.replace(DEVICE, index=index, uid=f"device-{index}") for index in range(devices))
        self._node, self._threads = node, ThreadPoolExecutor(devices + 4)
        self._answers = {"report": NodeReport(self.name, 2, "simulated", own), "ping": set()}

    def call(self, method: str, *arguments: object) -> Future[object]:
        return self._threads.submit(getattr(self._node, method, lambda *_: self._answers.get(method)), *arguments)

    def stop(self) -> None:
        self._threads.shutdown(wait=False)

    kill = stop


def dispatched(node: SimulatedNode, devices: int) -> OpenExecutor:
    """The real dispatcher, with the node's jobs on threads."""
    return functools.partial(LocalExecutor, worker=functools.partial(_ThreadWorker, node, devices))


def simulate(spec: Path, node: SimulatedNode, trials: int, seed: int, db: Path) -> farm.Result:
    options = TuneOptions(db=db, open_executor=functools.partial(InlineExecutor, node))
    outcome = tune(load_kernel(spec), SearchOptions("auto", seed, trials=trials), options)
    if outcome.error:
        raise outcome.error
    return outcome.results[0]
