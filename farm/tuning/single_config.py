"""`farm run`: one config, called once on this machine and then checked, with no executor and no store."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from farm.records.candidate import Candidate, Shape, Value, assignments
from farm.records.data_sets import USUAL
from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, CheckJob, Job, MeasureJob
from farm.records.measurement import CandidateError, Measurement, WorkerError
from farm.records.passwords import without_passwords
from farm.search.space import Space
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem, checked_problems
from farm.spec.schema import suggestion
from farm.targets import names_with
from farm.targets.selection import emulated_arch, matches, no_device
from farm.tuning.measurer import Measurer
from farm.tuning.progress import set_aside_text
from farm.tuning.verification import Verifier
from farm.tuning.workloads import Workloads
from farm.workers.executors.messages import ClusterState, Done, Pool
from farm.workers.executors.placement import Placement
from farm.workers.locks import telling_of_waits
from farm.workers.node import Node
from farm.workers.scratch import Scratch
from farm.workers.target import Target

_MOST_WITNESSES = 16


def _value(name: str, text: str, listed: tuple[Value, ...]) -> Value:
    """The listed value that `text` spells. A number that is not listed may be tried too."""
    for value in listed:
        if text == str(value) or (isinstance(value, bool) and text.lower() in (str(value).lower(), str(int(value)))):
            return value
    with contextlib.suppress(ValueError):
        if type(listed[0]) is int:
            return int(text)
        if type(listed[0]) is float and math.isfinite(float(text)):
            return float(text)
    raise FarmError(f"--config gives {name} the value {text!r}; it takes {', '.join(map(str, listed[:20]))}")


def chosen_config(
    problem: Problem, device_type: DeviceType, space: Space, given: Mapping[str, str]
) -> dict[str, Value]:
    config = dict(space.default)
    for name, text in given.items():
        if name not in config:
            hint = suggestion(name, config) if config else "it has none"
            raise FarmError(f"--config names {name}, which is not a parameter of {problem.kernel.label}; {hint}")
        config[name] = _value(name, text, space.parameters[name].values)
    if broken := problem.broken_constraint(config, device_type):
        raise FarmError(f"{problem.kernel.label}: the config {assignments(config)} breaks the constraint {broken}")
    return config


def local_device_type(node: Node, target: Target, device: str | None) -> DeviceType:
    report = node.report()
    placement = Placement(target, [report])
    for candidate, device_type in placement.device_types(report):
        if matches(device, candidate.kind, candidate.name):
            return device_type
    raise no_device(target.name, device, ClusterState(placement.pools, 1, placement.problems(report)))


class InProcessWorker:
    """Runs a measurer's jobs on a node in this process, one at a time."""

    def __init__(self, node: Node, device_type: DeviceType) -> None:
        self._node, self._device, self.pools = node, device_type.device, {device_type.key: Pool(device_type, 1, 1)}

    async def run(self, device_type: str, job: Job) -> Done:
        assert isinstance(job, BuildJob | CheckJob)
        return Done(0, self._node.build(job) if isinstance(job, BuildJob) else self._node.verify(job, self._device), 0)


def _in_this_process(
    target: Target, job: MeasureJob, device_type: DeviceType, data: Path, checked: bool
) -> Measurement:
    from farm.workers.measure import measure

    for name in os.environ.keys() - without_passwords(os.environ).keys():
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        try:
            runner = target.runner(device_type.device.arch if device_type.device.is_simulated else None)
            return measure(runner, job, device_type.device, data, data if checked else None, Path(folder))[0]
        except CandidateError as error:
            return error.measurement()


class _Run:
    def __init__(
        self, node: Node, problem: Problem, device_type: DeviceType, folder: Path, note: Callable[[str], None]
    ) -> None:
        self._node, self._problem, self._device_type, self._folder, self._note = (
            node,
            problem,
            device_type,
            folder,
            note,
        )
        self.space, self._workloads = problem.space(device_type), Workloads(folder, node.forget)
        self._measurer = Measurer(InProcessWorker(node, device_type), problem, device_type, self._workloads)
        self.checked_on = [USUAL]

    async def judge(self, candidate: Candidate, debug: bool) -> Measurement:
        kernel, default = self._problem.kernel, Candidate.of(self.space.default)
        with contextlib.closing(self._workloads):
            async with self._workloads.use(self._problem) as usual:
                with kernel.blamed():
                    built = self._node.build(self._problem.build_job(candidate, self._device_type, debuggable=debug))
                if isinstance(built, Measurement):
                    return built
                job = MeasureJob(usual.workload, (built,), None)
                if debug:
                    return _in_this_process(
                        kernel.target, job, self._device_type, self._folder / usual.workload.key, kernel.has_reference
                    )
                if not kernel.has_reference:
                    if isinstance(baseline := await self._measurer.build(default), Measurement):
                        raise WorkerError(f"the default, which is the reference, does not build: {baseline.error}")
                    self._measurer.judge_by(default, baseline)
                    job = dataclasses.replace(job, baseline=built if candidate == default else baseline)
                began, (result,) = time.monotonic(), self._node.measure(job, self._device_type.device)
                if result.status != "ok":
                    return self._measurer.judged(result, built)
                return await self._rejection(candidate, built, time.monotonic() - began) or result

    async def _rejection(self, candidate: Candidate, build: Build, trial_s: float) -> Measurement | None:
        """As in a search. What this config and the default both fail, the default's neighbours may yet pass."""
        await (verifier := Verifier(self._measurer, self._default)).check(candidate, build, trial_s)
        usual = self.space.default
        neighbours = (
            usual | {name: value} for name, each in self.space.parameters.items() for value in each.values[:8]
        )
        for config in itertools.islice(
            (each for each in neighbours if each != usual and each in self.space), _MOST_WITNESSES
        ):
            if verifier.rejection(build.code) or not verifier.has_doubts(build.code):
                break
            if isinstance(other := await self._measurer.build(Candidate.of(config)), Build):
                await verifier.check(Candidate.of(config), other, trial_s)
        if (rejection := verifier.rejection(build.code)) is None:
            self.checked_on = list(verifier.coverage(build.code).passed)
            for name, failure in verifier.failures(build.code).items():
                self._note(f"warning: {set_aside_text(name, failure)}")
        return rejection

    async def _default(self) -> tuple[Candidate, Build] | None:
        built = await self._measurer.build(default := Candidate.of(self.space.default))
        return (default, built) if isinstance(built, Build) else None


def run_once(
    path: Path,
    given: Mapping[str, str],
    sequence: tuple[str, ...],
    shape: Shape | None,
    device: str | None,
    debug: bool,
    note: Callable[[str], None],
) -> dict[str, Any]:
    """Runs at the first shape that `shape` picks. With `debug`, only once, in this process and with no deadline."""
    kernel = load_kernel(path)
    target = kernel.target
    emulate = emulated_arch(device, target)
    if sequence and not target.can("transforms"):
        raise FarmError(
            f"--transforms: only {names_with('transforms')} kernels take them, and {path} is for {target.name}"
        )
    problem = checked_problems(kernel, kernel.shapes(shape)[:1], on_this_machine=True)[0]
    for warning in kernel.warnings:
        note(f"warning: {warning}")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Scratch())).path
        node = stack.enter_context(contextlib.closing(Node(target, folder, show_output=True, emulate=emulate)))
        stack.enter_context(telling_of_waits(note))
        try:
            run = _Run(node, problem, device_type := local_device_type(node, target, device), folder, note)
            config = chosen_config(problem, device_type, run.space, given)
            # Not `asyncio.run`, which would put off Ctrl-C until the node's call returns.
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                result = loop.run_until_complete(run.judge(Candidate.of(config, sequence), debug))
        except WorkerError as error:
            raise FarmError(f"cannot run {problem}: {error}") from None
    return {
        "kernel": kernel.spec.name,
        "shape": problem.shape,
        "device": device_type.device.name,
        "config": config,
        "transforms": list(sequence),
        "status": result.status,
        "time_ms": result.time_ms,
        "evidence": device_type.device.evidence,
        "error": result.error,
        "compared": kernel.has_reference or (not debug and (config != run.space.default or bool(sequence))),
        "checked_on": run.checked_on,
        "conditions": result.conditions,
    }
