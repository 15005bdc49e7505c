import math
import random

import pytest

from farm.records.measurement import Measurement
from farm.tuning.side_by_side import Rounds
from tests.support.project import ROOT


def contest(seed, ratio):
    """On a machine whose speed wanders, that is often interrupted, and on which each load has a luck of its own."""
    generator, true_ms = random.Random(seed), {"a": 1.0, "b": ratio}

    def time_round(codes, samples):
        luck, taken, speed = {code: generator.gauss(1, 0.03) for code in codes}, {code: [] for code in codes}, 1
        for _ in range(samples):
            speed = generator.uniform(1, 2) if generator.random() < 0.15 else speed
            for code in codes:
                interruption = generator.expovariate(1) * (generator.random() < 0.1)
                taken[code].append(true_ms[code] * luck[code] * speed * generator.gauss(1, 0.05) + interruption)
        return [Measurement("ok", tuple(taken[code])) for code in codes]

    (rounds := Rounds(true_ms)).run(time_round)
    return rounds.difference("a", "b")


def test_noise_is_not_called_real_and_a_tenth_is():
    assert sum(contest(seed, 1).is_real for seed in range(100)) <= 1
    found = [contest(seed, 1.1) for seed in range(100)]
    assert all(each.is_real and each.middle > 0 for each in found)
    assert sum(abs(each.middle - math.log(1.1)) > each.margin for each in found) <= 2


def test_a_build_that_fails_later_drops_out():
    calls = []

    def time_round(codes, samples):
        calls.append(codes)
        fails = {"b"} if len(calls) == 3 else set()
        return [Measurement("crash") if code in fails else Measurement("ok", (1.0,) * samples) for code in codes]

    (rounds := Rounds(dict.fromkeys("abc", 1.0))).run(time_round)
    assert ([rounds.pooled(code).status for code in "abc"], sorted(calls[-1])) == (["ok", "crash", "ok"], ["a", "c"])
    assert not rounds.difference("a", "c").is_real


def test_on_the_cpu(project, farm_here):
    spec = project.spec(params={"MICROSECONDS": [400, 600, "no such"], "UNUSED": ["a", "Tile<4, 8>"]})
    configs = ["default", '{"MICROSECONDS": 600}', "UNUSED='Tile<4, 8>'", "MICROSECONDS=no such"]
    found = farm_here("compare", spec, *(f"--config={each}" for each in configs), status=1)
    assert [each["status"] for each in found["configs"]] == ["ok", "ok", "ok", "compile_error"]
    slower, identical, faster = found["comparisons"]
    assert [each["verdict"] for each in (slower, identical, faster)] == ["slower", "identical", "faster"]
    assert slower["interval"][0] <= slower["ratio"] == pytest.approx(1.5, rel=0.1)
    assert "at least twice" in farm_here("compare", spec, "--config", "default", status=2)
    assert not (project.folder / "farm.db").exists()


def test_the_emulator_gives_estimates_and_takes_pasted_transforms(project):
    command = ["compare", ROOT / "configs/stencil_cuda.toml", "--shape", "H=8,W=64", "--config", "default"]
    printed = project.farm(
        *command, "--config", "cache_cg", "st_cache_wt", env={"FARM_DEVICE": "emulator:sm_90"}
    ).stdout
    assert ("#2 is estimated at" in printed, "cache_cg st_cache_wt" in printed, "registers" in printed) == (True,) * 3
    assert ("measured" in printed, "real" in printed) == (False, False)
