"""`farm run`: one config, called once on this machine, with no executor and no store."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.devices import emulated_arch, matches, no_device
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.spec.schema import suggestion
from farm.tuning.session import checked_problems
from farm.tuning.workloads import make_workload
from records.candidate import Candidate, Shape, Value, assignments
from records.device import Model
from records.errors import FarmError
from records.job import Build, MeasureJob
from records.measurement import CandidateError, Measurement, WorkerError
from search.space import Space
from workers.data import DataMaker
from workers.executors.messages import Roster
from workers.executors.placement import Placement
from workers.node import Node
from workers.scratch import Scratch
from workers.targets import TARGETS


def _value(name: str, text: str, listed: tuple[Value, ...]) -> Value:
    """The listed value that `text` spells. An integer that is not listed may be tried too."""
    for value in listed:
        if text == str(value) or (isinstance(value, bool) and text.lower() in (str(value).lower(), str(int(value)))):
            return value
    with contextlib.suppress(ValueError):
        if type(listed[0]) is int:
            return int(text)
    raise FarmError(f"--config gives {name} the value {text!r}; it takes {', '.join(map(str, listed[:20]))}")


def chosen_config(problem: Problem, model: Model, space: Space, given: Mapping[str, str]) -> dict[str, Value]:
    config = dict(space.default)
    for name, text in given.items():
        if name not in config:
            hint = suggestion(name, config) if config else "it has none"
            raise FarmError(f"--config names {name}, which is not a parameter of {problem.kernel.path}; {hint}")
        config[name] = _value(name, text, space.parameters[name].values)
    if broken := problem.broken_constraint(config, model):
        raise FarmError(f"{problem.kernel.path}: the config {assignments(config)} breaks the constraint {broken}")
    return config


def local_model(node: Node, target: str, device: str | None) -> Model:
    report = node.report()
    placement = Placement(TARGETS[target], [report])
    for candidate, model in placement.models(report):
        if matches(device, candidate.kind, candidate.name):
            return model
    raise no_device(target, device, Roster(placement.pools, 1, placement.problems(report)))


def _baseline(node: Node, problem: Problem, model: Model, space: Space) -> Build:
    built = node.build(problem.build_job(Candidate.of(space.default), model))
    if isinstance(built, Measurement):
        raise WorkerError(f"the default, which is the reference, does not build: {built.error}")
    return built


def _in_this_process(job: MeasureJob, model: Model, data: Path, checked: bool) -> Measurement:
    from workers.measure import measure

    with tempfile.TemporaryDirectory() as folder:
        try:
            return measure(job, model.device, data, data if checked else None, Path(folder))[0]
        except CandidateError as error:
            return error.measurement()


def run_once(
    path: Path,
    given: Mapping[str, str],
    sequence: tuple[str, ...],
    shape: Shape | None,
    device: str | None,
    debug: bool,
) -> dict[str, Any]:
    """Runs at the first shape that `shape` picks. With `debug`, in this very process and with no deadline."""
    kernel = Kernel(path)
    target = kernel.spec.target
    emulate = emulated_arch(device, target, kernel.device_kind)
    if sequence and kernel.device_kind != "cuda":
        raise FarmError(f"--transforms: only cuda and ptx kernels take them, and {path} is for {target}")
    problem = checked_problems(kernel, kernel.shapes(shape)[:1], on_this_machine=True)[0]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Scratch())).path
        node = stack.enter_context(contextlib.closing(Node(target, folder, show_output=True, emulate=emulate)))
        try:
            model = local_model(node, target, device)
            space = problem.space(model)
            config = chosen_config(problem, model, space, given)
            workload = make_workload(problem, stack.enter_context(contextlib.closing(DataMaker(folder))))
            with kernel.blamed():
                build_job = problem.build_job(Candidate.of(config, sequence), model, debuggable=debug)
            built = node.build(build_job)
            by_default = not kernel.has_reference and (config != space.default or bool(sequence)) and not debug
            baseline = _baseline(node, problem, model, space) if by_default else None
            checked = kernel.has_reference or baseline is not None
            if not isinstance(built, Build):
                result = built
            elif debug:
                result = _in_this_process(MeasureJob(workload, (built,), None), model, folder / workload.key, checked)
            else:
                (result,) = node.measure(MeasureJob(workload, (built,), None, baseline), model.device, checked)
        except WorkerError as error:
            raise FarmError(f"cannot run {problem}: {error}") from None
    return {
        "kernel": kernel.spec.name,
        "shape": problem.shape,
        "device": model.device.name,
        "config": config,
        "transforms": list(sequence),
        "status": result.status,
        "time_ms": result.time_ms,
        "evidence": model.device.evidence,
        "error": result.error,
        "compared": checked,
        "conditions": result.conditions,
    }
