"""A measuring job from the inside of its sandbox: check, time, and check again."""

import contextlib
import dataclasses
import functools
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from records.device import Device
from records.job import Build, MeasureJob, Plan
from records.kernel import Arg, Method, Workload
from records.measurement import CandidateError, Measurement
from workers import energy, sampling
from workers.arrays import Bytes, dtype_of, expected_path, input_path, is_inexact, map_file, tolerance_path
from workers.check import Checker, poison
from workers.compare import Expectation, element_name
from workers.interruptions import RetakingTimer
from workers.runners import Loaded, Runner
from workers.sandbox import child
from workers.targets import runner as runner_of

TIMING_ATTEMPTS = 3
_COSTLY_CALL_MS = 5.0


@contextlib.contextmanager
def _blaming(owner: int) -> Iterator[None]:
    child.step(owner)
    try:
        yield
    except CandidateError as error:
        error.owner = owner
        raise


class _Session:
    """A runner with a workload's data on it."""

    def __init__(self, runner: Runner, checker: Checker) -> None:
        self.runner, self.checker = runner, checker
        self.expectations: dict[str, Expectation] = {}

    def load(self, owner: int, build: Build) -> Loaded:
        with _blaming(owner):
            return self.runner.load(build)

    def checked_call(self, owner: int, kernel: Loaded, second: bool) -> float:
        with child.waiting():
            self.checker.prepare(second)
        with _blaming(owner):
            time_ms = kernel.call()
            with child.waiting(owner):
                self.checker.inspect(self.expectations, kernel.unchecked)
        return time_ms

    def outputs_of(self, kernel: Loaded, second: bool) -> dict[str, Bytes]:
        self.checked_call(0, kernel, second)
        with child.waiting():
            return self.checker.outputs()


@contextlib.contextmanager
def open_session(device: Device, workload: Workload, data_folder: Path, folder: Path) -> Iterator[_Session]:
    with child.waiting():
        data = {arg.name: map_file(input_path(data_folder, arg)) for arg in workload.args if arg.has_data}
        runner = runner_of(device.kind)(device, workload, data, folder)
    with contextlib.closing(runner):
        yield _Session(runner, Checker(runner.buffers(), workload, data))


def _unknown_path(folder: Path, arg: Arg) -> Path:
    """Where a baseline that ran only a part of its launch says which bytes it did not settle."""
    return expected_path(folder, arg).with_suffix(".unknown")


def _expectation(arg: Arg, workload: Workload, folder: Path) -> Expectation:
    unknown = map_file(path).view(bool) if (path := _unknown_path(folder, arg)).exists() else None
    method = workload.method
    # Beside floats, an integer output is an index or a count, and a tolerance is not meant for it.
    if not is_inexact(arg.dtype) and any(other.is_output and is_inexact(other.dtype) for other in workload.args):
        method = dataclasses.replace(method, rtol=None, atol=None)
    method, expected = dataclasses.replace(method, atol=_atol(arg, method, folder)), expected_path(folder, arg)
    return Expectation(arg, map_file(expected), method, unknown, key=expected)


@functools.lru_cache(maxsize=256)
def _atol(arg: Arg, method: Method, folder: Path) -> float:
    """Working it out may take a sort of the whole output."""
    if (tolerance := tolerance_path(folder, arg)).exists():
        return float(tolerance.read_text())
    return Expectation(arg, map_file(expected_path(folder, arg)), method).atol


def measure(
    job: MeasureJob, device: Device, data_folder: Path, expected_folder: Path | None, folder: Path
) -> list[Measurement]:
    """Measure every build of the job, or raise `CandidateError` for the first that fails."""
    workload = job.workload
    with open_session(device, workload, data_folder, folder) as session:
        if expected_folder is not None:
            session.expectations = {
                arg.name: _expectation(arg, workload, expected_folder) for arg in workload.args if arg.is_output
            }
        kernels, first_ms = [], []
        for owner, build in enumerate(job.builds):
            kernels.append(session.load(owner, build))
            if job.plan and job.plan.decoy and device.evidence == "measured":
                with child.waiting():
                    session.checker.prepare_decoy()
                with _blaming(owner):
                    kernels[owner].call()
            first_ms.append(session.checked_call(owner, kernels[owner], second=False))
        if job.plan is None or device.evidence == "estimated":  # an estimate is the same every time
            return [
                Measurement("ok", (time_ms,), conditions=dict(kernel.conditions))
                for kernel, time_ms in zip(kernels, first_ms, strict=True)
            ]

        # A slow candidate may well be the frugal one.
        plan = dataclasses.replace(job.plan, best_ms=None) if workload.method.objective == "energy" else job.plan
        results, conditions = _time(session.runner, kernels, plan, first_ms)
        if len(kernels) == 1:
            with _blaming(0), child.waiting(0):
                session.checker.inspect(session.expectations, {})  # what the timed calls left
        else:
            session.checker.forget()  # damage cannot be traced to one of several builds
        for owner, (samples, _) in enumerate(results):
            # A kernel that works only once would look very fast, and its first output would still be there.
            # A loser cannot win without being checked again as a finalist, so a costly one is spared this.
            if min(samples) < _COSTLY_CALL_MS or not sampling.is_loser(samples, plan.best_ms):
                session.checked_call(owner, kernels[owner], second=True)
        if workload.method.objective == "energy":
            runs = [functools.partial(_run, owner, kernel) for owner, kernel in enumerate(kernels)]
            for (_, its), joules in zip(results, energy.joules_per_call(runs, device, plan.min_samples), strict=True):
                its["joules"] = joules
    return [Measurement("ok", tuple(samples), conditions={**conditions, **its}) for samples, its in results]


def _run(owner: int, kernel: Loaded, calls: int) -> tuple[int, float]:
    with _blaming(owner):
        return kernel.run(calls)


def _time(
    runner: Runner, kernels: list[Loaded], plan: Plan, first_ms: list[float]
) -> tuple[list[tuple[list[float], dict[str, Any]]], dict[str, Any]]:
    """Each build's samples with its own conditions, and the conditions of them all."""

    def timer(owner: int, calls: int) -> float:
        with _blaming(owner):
            return kernels[owner].time(calls)

    plain = [functools.partial(timer, owner) for owner in range(len(kernels))]
    thaws: list[int] = []
    signal.signal(signal.SIGCONT, lambda number, _: thaws.append(number))
    for attempt in range(1, TIMING_ATTEMPTS + 1):
        retaking = [RetakingTimer(each, plan) for each in plain if runner.RUNS_ON_THIS_THREAD]
        with runner.timing() as conditions:
            thaws.clear()
            taken = sampling.take_samples(retaking or plain, plan, runner.MIN_SAMPLE_MS, first_ms)
        if thaws:
            conditions["disturbed"] = "the process was stopped while it was timed"
        conditions["attempts"] = attempt
        if "disturbed" not in conditions:
            break
    return [
        (samples, {"calls_per_sample": calls, **(retaking[owner].conditions(samples) if retaking else {})})
        for owner, (calls, samples) in enumerate(taken)
    ], conditions


def record_baseline(
    build: Build, workload: Workload, device: Device, data_folder: Path, expected_folder: Path, folder: Path
) -> None:
    """Write a build's outputs as the expected ones, once they have passed what can be checked without any."""
    with open_session(device, workload, data_folder, folder) as session:
        kernel = session.load(0, build)
        outputs = [arg for arg in workload.args if arg.is_output]
        first = {name: content.copy() for name, content in session.outputs_of(kernel, second=False).items()}
        second = session.outputs_of(kernel, second=True)
        with _blaming(0), child.waiting(0):
            for arg in outputs:
                settled = np.ones(arg.nbytes, bool)
                if (unknown := kernel.unchecked.get(arg.name)) is not None:
                    unknown.tofile(_unknown_path(expected_folder, arg))
                    settled = ~unknown
                _reject_unfit_baseline(arg, first[arg.name] * settled, second[arg.name] * settled)
                first[arg.name].tofile(expected_path(expected_folder, arg))


def _reject_unfit_baseline(arg: Arg, first: Bytes, second: Bytes) -> None:
    if not arg.has_data:
        width = poison(arg, False).size
        untouched = (first == poison(arg, False)[0]) & (second == poison(arg, True)[0])
        if (unwritten := untouched.reshape(-1, width).all(axis=1)).any():
            raise CandidateError(
                "wrong_result",
                f"{element_name(arg, int(unwritten.argmax()))} was not written, nor were {unwritten.sum() - 1} "
                f'other elements; if that is meant, give {arg.name} a `fill` or the role "inout"',
            )
    if is_inexact(arg.dtype) and (nans := np.isnan(first.view(dtype_of(arg.dtype)))).any():
        raise CandidateError(
            "wrong_result",
            f"{element_name(arg, int(nans.argmax()))} is NaN; if the inputs are to blame, give them a `range`",
        )
