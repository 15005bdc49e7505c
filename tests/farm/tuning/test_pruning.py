"""A winner keeps only the transforms that pay."""

import asyncio
import random

import pytest

from farm.records.candidate import Candidate
from farm.records.measurement import Measurement, Trial
from farm.tuning.pruning import pruned

GAINS = {"pays": 0.9, "pays_a_little": 0.97, "idle": 1.0, "costs": 1.05}


def prune(sequence, noise, evidence="measured"):
    generator = random.Random(0)

    def timed(candidate):
        time_ms = 1.0
        for name in set(candidate.transforms):
            time_ms *= GAINS[name]
        samples = tuple(time_ms * generator.gauss(1, noise) for _ in range(100 if noise else 1))
        return Trial(candidate, "confirm", Measurement("ok", samples), str(candidate), evidence=evidence)

    async def time(candidates, plan):
        return list(map(timed, candidates))

    return asyncio.run(pruned(timed(Candidate((), sequence)), time, 100)).candidate.transforms


@pytest.mark.parametrize(("noise", "evidence"), [(0.02, "measured"), (0, "estimated")])
def test_what_does_not_pay_goes(noise, evidence):
    assert prune(("idle", "pays", "costs", "pays_a_little"), noise, evidence) == ("pays", "pays_a_little")
    assert prune(("pays", "pays"), noise, evidence) == ("pays",)
    assert prune(("idle", "costs"), noise, evidence) == ()


def test_a_gain_that_noise_could_explain_is_none():
    assert prune(("pays_a_little",), 0.25) == ()
