"""Configs that a user names: called once on this machine and then checked, with no executor and no store."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.records.candidate import Candidate, Shape, Value
from farm.records.data_sets import USUAL
from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, CheckJob, Job, MeasureJob, SamplingPlan
from farm.records.measurement import CandidateError, Measurement, WorkerError
from farm.records.passwords import without_passwords
from farm.search.space import Space
from farm.spec.kernel import Kernel
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem, checked_problems
from farm.spec.schema import suggestion
from farm.targets import names_with
from farm.targets.selection import emulated_arch, matches, no_device
from farm.text.configs import GivenConfig, config_text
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


def _value(name: str, readings: Sequence[str], listed: tuple[Value, ...]) -> Value:
    """The listed value that a reading spells. A number that is not listed may be tried too."""
    for text, value in itertools.product(readings, listed):
        if text == str(value) or (isinstance(value, bool) and text.lower() in (str(value).lower(), str(int(value)))):
            return value
    kinds, text = set(map(type, listed)), readings[0]
    with contextlib.suppress(ValueError):
        if float in kinds and math.isfinite(number := float(text)):
            return next((value for value in listed if value == number), number)
        if int in kinds:
            return int(text)
    raise FarmError(f"--config gives {name} the value {text!r}; it takes {', '.join(map(str, listed[:20]))}")


def chosen_config(problem: Problem, device_type: DeviceType, space: Space, given: GivenConfig) -> dict[str, Value]:
    config = dict(space.default)
    for name, readings in given.readings.items():
        if name not in config:
            hint = suggestion(name, config) if config else "it has none"
            raise FarmError(f"--config names {name}, which is not a parameter of {problem.kernel.label}; {hint}")
        config[name] = _value(name, readings, space.parameters[name].values)
    if broken := problem.broken_constraint(config, device_type):
        raise FarmError(f"{problem.kernel.label}: the config {config_text(config)} breaks the constraint {broken}")
    return config


def check_transforms(kernel: Kernel, given: GivenConfig) -> None:
    if given.transforms and not kernel.target.can("transforms"):
        takers = names_with("transforms")
        raise FarmError(
            f"--transforms: only {takers} kernels take them, and {kernel.label} is for {kernel.target.name}"
        )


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

    async def run(self, device_type: str, job: Job, kernel: str) -> Done:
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


@dataclass
class Checked:
    """A config after one call and a winner's checks."""

    config: dict[str, Value]
    transforms: tuple[str, ...]
    measurement: Measurement
    build: Build | None = None
    checked_on: list[str] = field(default_factory=lambda: [USUAL])


class LocalRun:
    """Builds, checks and times configs of one problem, on one device of this machine."""

    def __init__(
        self, node: Node, problem: Problem, device_type: DeviceType, folder: Path, note: Callable[[str], None]
    ) -> None:
        self._node, self.problem, self._device_type, self._folder = node, problem, device_type, folder
        self._note, self.device = functools.cache(note), device_type.device  # several configs may have the same to say
        self.subject = {"kernel": problem.kernel.spec.name, "shape": problem.shape, "device": self.device.name}
        self.space, self._workloads = problem.space(device_type), Workloads(folder, node.forget)
        self._measurer = Measurer(InProcessWorker(node, device_type), problem, device_type, self._workloads)
        self._baseline: Build | None = None
        # Not `asyncio.run`, which would put off Ctrl-C until the node's call returns.
        self._loop = asyncio.new_event_loop()

    def close(self) -> None:
        with contextlib.closing(self._loop):
            self._workloads.close()

    def config(self, given: GivenConfig) -> dict[str, Value]:
        return chosen_config(self.problem, self._device_type, self.space, given)

    def build(self, config: dict[str, Value]) -> None:
        """Into the cache. Several threads may call it."""
        with contextlib.suppress(FarmError):  # `check` will say so
            self._node.build(self.problem.build_job(Candidate.of(config), self._device_type))

    def check(
        self, config: dict[str, Value], transforms: tuple[str, ...], debug: bool = False, with_lines: bool = False
    ) -> Checked:
        checked = self._loop.run_until_complete(self._check(config, transforms, debug, debug or with_lines))
        if read := checked.measurement.conditions.get("harmless_read"):
            self._note(f"warning: {read}; the outputs do not depend on it")
        return checked

    def time(self, builds: Sequence[Build], plan: SamplingPlan) -> list[Measurement]:
        """Of builds that were checked, interleaved. Energy is not measured, even where it is the objective."""

        async def measure() -> list[Measurement]:
            async with self._workloads.use(self.problem) as usual:
                method = dataclasses.replace(usual.workload.method, objective="time")
                workload = dataclasses.replace(usual.workload, method=method)
                return self._node.measure(MeasureJob(workload, tuple(builds), plan, self._baseline), self.device)

        return self._loop.run_until_complete(measure())

    async def _check(
        self, config: dict[str, Value], transforms: tuple[str, ...], debug: bool, with_lines: bool
    ) -> Checked:
        kernel, default = self.problem.kernel, Candidate.of(self.space.default)
        candidate, checked = Candidate.of(config, transforms), functools.partial(Checked, config, transforms)
        async with self._workloads.use(self.problem) as usual:
            with kernel.blamed():
                built = self._node.build(self.problem.build_job(candidate, self._device_type, debuggable=with_lines))
            if isinstance(built, Measurement):
                return checked(built)
            built = self.problem.fitted(built, config, self._device_type)
            job = MeasureJob(usual.workload, (built,), None)
            if debug:
                data = self._folder / usual.workload.key
                return checked(_in_this_process(kernel.target, job, self._device_type, data, kernel.has_reference))
            if not kernel.has_reference:
                if isinstance(baseline := await self._measurer.build(default), Measurement):
                    raise WorkerError(f"the default, which is the reference, does not build: {baseline.error}")
                self._measurer.judge_by(default, baseline)
                self._baseline = baseline
                job = dataclasses.replace(job, baseline=built if candidate == default else baseline)
            began, (result,) = time.monotonic(), self._node.measure(job, self.device)
            if result.status != "ok":
                return checked(self._measurer.judged(result, built), built)
            verifier = await self._verified(candidate, built, time.monotonic() - began)
        if rejection := verifier.rejection(built.code):
            return checked(rejection, built)
        for name, failure in verifier.failures(built.code).items():
            self._note(f"warning: {set_aside_text(name, failure)}")
        return checked(result, built, list(verifier.coverage(built.code).passed))

    async def _verified(self, candidate: Candidate, build: Build, trial_s: float) -> Verifier:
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
        return verifier

    async def _default(self) -> tuple[Candidate, Build] | None:
        built = await self._measurer.build(default := Candidate.of(self.space.default))
        return (default, built) if isinstance(built, Build) else None


@contextlib.contextmanager
def local_run(
    path: Path,
    given: Sequence[GivenConfig],
    shape: Shape | None,
    device: str | None,
    note: Callable[[str], None],
    show_output: bool,
) -> Iterator[LocalRun]:
    """At the first shape that `shape` picks."""
    kernel = load_kernel(path)
    target = kernel.target
    emulate = emulated_arch(device, target)
    for each in given:
        check_transforms(kernel, each)
    problem = checked_problems(kernel, kernel.shapes(shape)[:1], on_this_machine=True)[0]
    for warning in kernel.warnings:
        note(f"warning: {warning}")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Scratch())).path
        node = stack.enter_context(contextlib.closing(Node(target, folder, show_output=show_output, emulate=emulate)))
        stack.enter_context(telling_of_waits(note))
        try:
            run = LocalRun(node, problem, local_device_type(node, target, device), folder, note)
            yield stack.enter_context(contextlib.closing(run))
        except WorkerError as error:
            raise FarmError(f"cannot run {problem}: {error}") from None


def run_once(
    path: Path, given: GivenConfig, shape: Shape | None, device: str | None, debug: bool, note: Callable[[str], None]
) -> dict[str, Any]:
    """With `debug`, the config is called only once, in this process and with no deadline."""
    with local_run(path, [given], shape, device, note, show_output=True) as run:
        checked = run.check(run.config(given), given.transforms, debug)
    result, is_default = checked.measurement, checked.config == run.space.default and not given.transforms
    return {
        **run.subject,
        "config": checked.config,
        "transforms": list(given.transforms),
        "status": result.status,
        "time_ms": result.time_ms,
        "evidence": run.device.evidence,
        "error": result.error,
        "compared": run.problem.kernel.has_reference or not (debug or is_default),
        "checked_on": checked.checked_on,
        "conditions": result.conditions,
    }
