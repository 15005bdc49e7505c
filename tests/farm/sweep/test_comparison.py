"""The verdict on a night's winner, with made-up machines whose noise is known."""

import asyncio
import dataclasses
import random

import pytest

from farm.records.candidate import Candidate
from farm.records.device import Device, DeviceType
from farm.records.measurement import Measurement, Trial
from farm.records.sweep_result import Finding, SweepResult
from farm.records.task import Task, Winner
from farm.sweep.comparison import Comparison, changes, noise_of

CANDIDATE = Candidate.of({"X": 1})


class Machine:
    """Stands in for `Confirmation`. Each timing takes the next of `speeds`, and then the last for ever."""

    def __init__(self, time_ms, scatter, speeds, seed=0):
        self._time_ms, self._scatter, self._speeds = time_ms, scatter, list(speeds)
        self._generator, self.trials = random.Random(seed), []

    async def time(self, candidates, plan, guests=()):
        speed = self._speeds.pop(0) if self._speeds[1:] else self._speeds[0]
        ours, *theirs = (
            Measurement("ok", tuple(ms / speed * self._generator.gauss(1, self._scatter) for _ in range(40)))
            for ms in (self._time_ms, *guests)
        )
        self.trials.append(Trial(CANDIDATE, "confirm", ours, "code"))
        return self.trials[-1:], theirs

    async def recheck(self, candidate, budget_ms):
        return (await self.time([candidate], None))[0][0]


def night_on(machine):
    trial = asyncio.run(machine.recheck(CANDIDATE, 0))
    return SweepResult(1, "v1", "gcc 12", "550", {}, trial, Finding("new", noise=noise_of([trial.measurement])))


def verdict(last, machine, baseline_ms=None):
    winner = Winner(asyncio.run(machine.recheck(CANDIDATE, 0)), None, None)
    return asyncio.run(
        Comparison(machine, winner, [night_on(last)], 0.05, 0).finding([baseline_ms] if baseline_ms else [])
    ).verdict


@pytest.mark.parametrize("seed", range(10))
def test_side_by_side_it_sees_through_drift(seed):
    def tonight(time_ms, speed):
        return verdict(Machine(1, 0.04, [1]), Machine(time_ms, 0.04, [speed], seed), baseline_ms=1)

    assert [tonight(1.15, 1.3), tonight(1.03, 0.8), tonight(0.85, 0.8)] == ["regression", "same", "gain"]


def test_against_the_stored_time():
    quiet = 0.002
    assert verdict(Machine(1, quiet, [1]), Machine(1.15, quiet, [1])) == "regression"
    assert verdict(Machine(1, quiet, [1]), Machine(1.04, quiet, [1])) == "same"
    assert verdict(Machine(1, quiet, [1]), Machine(1, quiet, [0.8, 0.8, 1])) == "same"  # a slow spell that passes
    assert verdict(Machine(1, 0.04, [1]), Machine(1, 0.04, [0.85])) == "same"  # a shared machine
    assert verdict(Machine(1, quiet, [1]), Machine(1, quiet, [0.8]), baseline_ms=1) == "regression"  # a slower driver


def test_it_names_what_changed():
    last = night_on(Machine(1, 0, [1]))
    task = Task("k", "v1", "cuda", {}, DeviceType(device := Device("cuda", "GPU", "sm_90", "550", 1, {}), "gcc 12"), {})
    assert changes(task, last, is_allowed=True) == {}
    other = dataclasses.replace(
        task, version="v2", device_type=DeviceType(dataclasses.replace(device, driver="560"), "gcc 13")
    )
    assert changes(other, last, is_allowed=False) == {
        "source": ["v1", "v2"],
        "toolchain": ["gcc 12", "gcc 13"],
        "driver": ["550", "560"],
        "space": [{"X": 1}, None],
    }
