"""Choosing the winner under noise, with the real tuner and a simulated clock."""

import asyncio
import dataclasses
import itertools
import random
import uuid

import pytest

import farm
from farm.records.candidate import Candidate
from farm.records.measurement import Measurement, Trial
from farm.tuning.race import race
from tests.support import noise
from tests.support.simulation import SimulatedNode, simulate, write_spec


@pytest.mark.parametrize("seed", range(3))
def test_finds_a_5_percent_gain_under_5_percent_noise(seed):
    verdict, _ = noise.contest(seed)
    assert verdict.found
    assert abs(verdict.error) < 0.01
    assert verdict.runs <= 3000


def tune(tmp_path, count, clock):
    return simulate(write_spec(tmp_path, {"X": range(count)}), SimulatedNode(clock), count, 0, tmp_path / "farm.db")


def test_a_lucky_first_trial_neither_wins_nor_is_reported(tmp_path):
    calls = {}

    def clock(config):
        calls[config["X"]] = calls.get(config["X"], 0) + 1
        return {1: 0.9 if calls[config["X"]] < 9 else 1.1, 2: 0.95}.get(config["X"], 1.0)

    result = tune(tmp_path, 5, clock)
    assert (result.config, result.time_ms, result.default_time_ms) == ({"X": 2}, pytest.approx(0.95), 1.0)


def test_a_first_trial_that_shared_its_core_still_reaches_the_race(tmp_path):
    class Shared(SimulatedNode):
        def measure(self, job, device):
            found = super().measure(job, device)
            if job.plan.best_ms is None or job.builds[0].resources != {"X": 1}:
                return found
            return [Measurement("ok", (90.0,), conditions={"interrupted": 2 / 3})]

    node = Shared(lambda config: [50.0, 30.0, 40.0][config["X"]])
    result = simulate(write_spec(tmp_path, {"X": range(3)}), node, 3, 0, tmp_path / "farm.db")
    assert (result.config, result.time_ms) == ({"X": 1}, 30)


def test_the_speed_up_is_never_below_one(tmp_path):
    generator = random.Random(1)
    assert tune(tmp_path, 20, lambda _: generator.gauss(1, 0.05)).speedup >= 1


def test_a_lead_within_the_noise_leaves_the_default_the_winner(tmp_path):
    noises = [itertools.cycle([0.9, 1.0, 1.1]) for _ in range(2)]
    result = tune(tmp_path, 2, lambda config: next(noises[config["X"]]) * [1.0, 0.995][config["X"]])
    assert result.config == {"X": 0}


def test_an_estimate_has_no_noise_to_lose_a_small_lead_in():
    async def retime(trials, plan):
        return list(trials)

    async def settle(trial):
        return trial

    default, faster = (
        Trial(Candidate.of({"X": x}), "search", Measurement("ok", (time_ms,)), str(x), evidence="estimated")
        for x, time_ms in enumerate((1.0, 0.98))
    )
    assert asyncio.run(race([faster], default, retime, settle, 100)) == (faster, default)


def test_a_round_in_a_slow_spell_is_repeated(tmp_path):
    calls = []

    def clock(config):
        calls.append(config)
        in_spell = 15 <= len(calls) <= 30  # the search takes 14 calls, and the first round 20
        return [2.0, 2.4][config["X"]] if in_spell else [1.05, 1.0][config["X"]]

    assert tune(tmp_path, 2, clock).config == {"X": 1}


def test_a_run_that_gets_no_winner_hides_no_earlier_one(tmp_path):
    def stop(config):
        raise ZeroDivisionError

    earlier = tune(tmp_path, 2, lambda config: 2.0 - config["X"])
    with pytest.raises(ZeroDivisionError):
        simulate(write_spec(tmp_path, {"X": [2, 0]}), SimulatedNode(stop), 1, 0, tmp_path / "farm.db")
    assert farm.best(db=tmp_path / "farm.db") == [earlier]


def test_a_source_that_never_builds_alike_still_gets_a_winner(tmp_path):
    class Stamping(SimulatedNode):
        def build(self, job):
            return dataclasses.replace(super().build(job), code=uuid.uuid4().hex)

    for _ in range(2):
        node = Stamping(lambda config: 1 - config["X"] / 50)
        assert simulate(write_spec(tmp_path, {"X": range(3)}), node, 3, 0, tmp_path / "farm.db").config == {"X": 2}
