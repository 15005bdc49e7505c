"""A measuring job from the inside of its sandbox: check, time, and check again."""

import dataclasses
import functools
import signal
from pathlib import Path
from typing import Any

from farm.records.device import Device
from farm.records.job import MeasureJob, SamplingPlan
from farm.records.measurement import Measurement
from farm.workers import energy, sampling
from farm.workers.interruptions import RetakingTimer
from farm.workers.runner import Loaded, Runner
from farm.workers.sandbox import child
from farm.workers.session import blaming, open_session

TIMING_ATTEMPTS = 3
_COSTLY_CALL_MS = 5.0


def measure(
    runner: type[Runner], job: MeasureJob, device: Device, data_folder: Path, expected_folder: Path | None, folder: Path
) -> list[Measurement]:
    """Measure every build of the job, or raise `CandidateError` for the first that fails."""
    workload = job.workload
    with open_session(runner, device, workload, job.builds, data_folder, folder) as session:
        if expected_folder is not None:
            with child.waiting():
                session.expect(expected_folder)
        kernels, first_ms = [], []
        for owner, build in enumerate(job.builds):
            kernels.append(session.load(owner, build))
            first_ms.append(session.checked_call(owner, kernels[owner], second=False))
            if kernels[owner].compiles_at_first:
                first_ms[owner] = session.checked_call(owner, kernels[owner], second=True)
        if job.plan is None or device.evidence == "estimated":  # an estimate is the same every time
            return [
                Measurement("ok", (time_ms,), conditions=dict(kernel.conditions))
                for kernel, time_ms in zip(kernels, first_ms, strict=True)
            ]

        # A slow candidate may well be the frugal one.
        plan = dataclasses.replace(job.plan, best_ms=None) if workload.method.objective == "energy" else job.plan
        results, conditions = _time(session.runner, kernels, plan, first_ms)
        if len(kernels) == 1:
            with blaming(0), child.waiting(0):
                session.inspect(kernels[0])  # what the timed calls left
        else:
            session.checker.forget()  # damage cannot be traced to one of several builds
        for owner, (samples, _) in enumerate(results):
            # A kernel that works only once would look very fast, and its first output would still be there.
            # A loser cannot win without being checked again as a finalist, so a costly one is spared this.
            if min(samples) < _COSTLY_CALL_MS or not sampling.is_loser(samples, plan.best_ms):
                session.checked_call(owner, kernels[owner], second=True)
        if workload.method.objective == "energy" and (sensors := session.runner.sensors()):
            runs = [functools.partial(_run, owner, kernel) for owner, kernel in enumerate(kernels)]
            for (_, its), joules in zip(results, energy.joules_per_call(runs, sensors, plan.min_samples), strict=True):
                its["joules"] = joules
    return [
        Measurement("ok", tuple(samples), conditions={**conditions, **kernel.conditions, **its})
        for kernel, (samples, its) in zip(kernels, results, strict=True)
    ]


def _run(owner: int, kernel: Loaded, calls: int) -> tuple[int, float]:
    with blaming(owner):
        return kernel.run(calls)


def _time(
    runner: Runner, kernels: list[Loaded], plan: SamplingPlan, first_ms: list[float]
) -> tuple[list[tuple[list[float], dict[str, Any]]], dict[str, Any]]:
    """Each build's samples with its own conditions, and the conditions of them all."""

    def timer(owner: int, calls: int) -> float:
        with blaming(owner):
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
