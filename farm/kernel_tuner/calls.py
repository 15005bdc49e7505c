"""Single calls of a script's kernel on this machine, outside any search."""

import contextlib
import dataclasses
import pickle
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from farm.kernel_tuner.errors import ArgumentError
from farm.kernel_tuner.script import Script, ScriptKernel
from farm.records.candidate import Candidate, Config
from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.records.job import Build, MeasureJob
from farm.records.kernel import Workload
from farm.records.measurement import Measurement, WorkerError
from farm.spec.problem import Problem, checked_problems
from farm.targets import TARGETS
from farm.targets.selection import emulated_arch
from farm.text.options import chosen_device
from farm.tuning.interruptible import Interruptible
from farm.tuning.measurer import Measurer
from farm.tuning.single_config import InProcessWorker, local_device_type
from farm.tuning.verification import Verifier
from farm.tuning.workloads import Workloads
from farm.workers.arrays import Array, expected_path
from farm.workers.node import Node
from farm.workers.scratch import Scratch
from farm.workers.workload import write_data

Outputs = dict[str, Array]

BUILD_TIMEOUT_S = 600.0
_FIRST_TIMEOUT_S = 120.0
_LEAST_TIMEOUT_S, _TIMEOUT = 10.0, 50  # the second in multiples of the slowest call so far


class Caller:
    """Calls configs with every array that is not const writable, and returns what they leave there."""

    def __init__(self, script: Script, node: Node, folder: Path, device_type: DeviceType) -> None:
        self._node, self._folder, self.device_type = node, folder, device_type
        self.threads = device_type.device.cores if script.source.has_threads else 1
        self.slowest_s = 0.0
        buffers = script.arguments.buffers
        self.writable = [each for each in buffers if not each.is_const] or buffers
        args = {each.name: {"role": "inout"} for each in self.writable}
        spec = script.spec(args, script.first, measure={"build_timeout_s": BUILD_TIMEOUT_S, "threads": self.threads})
        # As for a `verify` function, the outputs are taken whole, whatever they hold.
        kernel = ScriptKernel(script, spec, script.first, has_verify=True)
        (self._problem,) = checked_problems(kernel, [{}], on_this_machine=True)
        self.space = self._problem.space(device_type)

    @property
    def timeout_s(self) -> float:
        """A script sets none, and other contents may make a kernel wait for ever."""
        return min(max(_LEAST_TIMEOUT_S, _TIMEOUT * self.slowest_s), 3600) if self.slowest_s else _FIRST_TIMEOUT_S

    def call(self, config: Config, replaced: Mapping[str, Array] | None = None) -> Outputs | Measurement:
        """Or the failure. `replaced` has other contents for some arrays."""
        problem = self._problem
        if isinstance(
            built := self._node.build(problem.build_job(Candidate.of(config), self.device_type)), Measurement
        ):
            return built
        method = dataclasses.replace(problem.kernel.method, timeout_s=self.timeout_s)
        workload, source = Workload(uuid.uuid4().hex, problem.args, method), problem.data_source
        write_data(
            workload, source._replace(supplied={**source.supplied, **(replaced or {})}), self._folder / workload.key
        )
        try:
            began = time.monotonic()
            recorded = self._node.record(MeasureJob(workload, (built,), None, built), self.device_type.device)
            if isinstance(recorded, Measurement):
                return recorded
            self.slowest_s = max(self.slowest_s, time.monotonic() - began)
            return {arg.name: pickle.loads(expected_path(recorded, arg).read_bytes()) for arg in workload.compared}
        finally:
            self._node.forget(workload.key)
            shutil.rmtree(self._folder / workload.key)

    def rejection(self, problem: Problem, config: Config) -> Measurement | None:
        """Checks a config on all data sets, as a search does its winner."""
        found: list[Measurement | None] = []

        async def check() -> None:
            with contextlib.closing(Workloads(self._folder, self._node.forget)) as workloads:
                worker = InProcessWorker(self._node, self.device_type)
                measurer = Measurer(worker, problem, self.device_type, workloads)
                default, candidate = Candidate.of(problem.space(self.device_type).default), Candidate.of(config)
                baseline, built = await measurer.build(default), await measurer.build(candidate)
                if not (isinstance(baseline, Build) and isinstance(built, Build)):
                    raise WorkerError("a config that was measured no longer builds")

                async def judge() -> tuple[Candidate, Build]:
                    return default, baseline

                measurer.judge_by(default, baseline)
                await (verifier := Verifier(measurer, judge)).check(candidate, built, self.slowest_s)
                found.append(verifier.rejection(built.code))

        (loop := Interruptible()).run(check)
        if loop.interrupted:
            raise KeyboardInterrupt
        return found[0]


@contextlib.contextmanager
def open_caller(script: Script) -> Iterator[Caller]:
    target, device = TARGETS[script.source.target], script.given["device"]
    wanted = chosen_device(device if isinstance(device, str) else None)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Scratch())).path
        node = Node(target, folder, emulate=emulated_arch(wanted, target))
        stack.enter_context(contextlib.closing(node))
        try:
            device_type = local_device_type(node, target, wanted)
            if device and not isinstance(device, str) and wanted is None:
                devices = node.report().devices
                if device not in range(len(devices)):
                    raise ArgumentError(f"device: there is no device {device}; this machine has {len(devices)}")
                device_type = dataclasses.replace(device_type, device=devices[device])
            yield Caller(script, node, folder, device_type)
        except WorkerError as error:
            raise FarmError(f"cannot run {script.kernel_name}: {error}") from None
